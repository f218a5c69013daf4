//! Host memory that the kernel reads its tables from and writes its results to.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use super::driver::{Current, Result};

/// A mebibyte, which lasts a large model for several steps.
const SLAB_WORDS: usize = 1 << 17;

struct Slab {
    words: &'static [AtomicU64],
    address: u64,
}

/// A stretch of a slab. It must be kept until the device is done with it.
pub(super) struct Piece {
    pub words: &'static [AtomicU64],
    /// As the device knows it.
    pub address: u64,
    _slab: Arc<Slab>,
}

impl Piece {
    pub fn write(&self, words: impl IntoIterator<Item = u64>) {
        self.words.iter().zip(words).for_each(|(own, word)| own.store(word, Relaxed));
    }

    pub fn read(&self) -> impl Iterator<Item = u64> {
        self.words.iter().map(|word| word.load(Relaxed))
    }
}

/// Hands out one slab piece by piece, and then takes the smallest that fits of which no piece is left.
#[derive(Default)]
pub(super) struct Slabs {
    /// The last is being handed out.
    slabs: Vec<Arc<Slab>>,
    used: usize,
}

impl Slabs {
    pub fn take(&mut self, current: &Current, words: usize) -> Result<Piece> {
        if self.slabs.last().is_none_or(|slab| self.used + words > slab.words.len()) {
            let free = |(at, slab): (usize, &mut Arc<Slab>)| Some((Arc::get_mut(slab)?.words.len(), at));
            let fitting = self.slabs.iter_mut().enumerate().filter_map(free).filter(|&(size, _)| size >= words);
            let slab = match fitting.min().map(|(_, at)| at) {
                Some(at) => self.slabs.swap_remove(at),
                None => {
                    let (words, address) = current.allocate_mapped(words.next_power_of_two().max(SLAB_WORDS))?;
                    Arc::new(Slab { words, address })
                }
            };
            self.slabs.push(slab);
            self.used = 0;
        }
        let (slab, start) = (self.slabs[self.slabs.len() - 1].clone(), self.used);
        self.used += words.next_multiple_of(2);
        let address = slab.address + (start * size_of::<u64>()) as u64;
        Ok(Piece { words: &slab.words[start..start + words], address, _slab: slab })
    }

    /// A piece that holds these words.
    pub fn holding(&mut self, current: &Current, words: &[u64]) -> Result<Piece> {
        self.take(current, words.len()).inspect(|piece| piece.write(words.iter().copied()))
    }
}
