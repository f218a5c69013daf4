//! Fills readings with what the kernel has written to the host.
//!
//! The memory starts out with a mark in each word, so nobody asks the driver what has arrived. That would fail
//! on a device that has failed, and could spoil the capture of a graph.

use std::sync::Mutex;

use bytemuck::{Pod, Zeroable};

use super::mapped::Piece;
use crate::{Moments, Reading, Samples, lock};

pub(super) const MARK: u64 = 0x7A3C_91E5_D04B_86F1;

/// kernel.cu declares this and the next two structs too.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Sums {
    origin: f64,
    sum: f64,
    squares: f64,
    magnitudes: f64,
    low: f64,
    high: f64,
    zeros: u32,
    nans: u32,
    positive_infs: u32,
    negative_infs: u32,
    level: i64,
}

impl Sums {
    fn moments(&self, elements: u64) -> Moments {
        let [zeros, nans, positive_infs, negative_infs] =
            [self.zeros, self.nans, self.positive_infs, self.negative_infs].map(u64::from);
        let finite = elements.saturating_sub(nans + positive_infs + negative_infs);
        let counted = Moments { finite, nans, positive_infs, negative_infs, zeros, ..Moments::default() };
        if finite == 0 {
            return counted;
        }
        let (count, unit) = (finite as f64, 2f64.powi(600 * self.level.signum() as i32));
        let offset = self.sum / count;
        Moments {
            mean: (self.origin / unit + offset) * unit,
            std: (self.squares / count - offset * offset).max(0.0).sqrt() * unit,
            mean_abs: self.magnitudes / count * unit,
            min: self.low,
            max: self.high,
            ..counted
        }
    }
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Tally {
    valid: f64,
    distinct: f64,
    weighted_logs: f64,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Parcel {
    from: u64,
    to: u64,
    content: u32,
    count: u32,
}

/// Results that wait in device memory. If it is dropped before they arrive, they count as lost.
pub(super) struct Pending {
    pub address: u64,
    pub content: Content,
}

pub(super) enum Content {
    /// An expanded tensor has more elements than were read.
    Sums {
        reading: Reading,
        blocks: u32,
        elements: u32,
    },
    Words {
        samples: Samples,
        count: u32,
    },
    /// Of four classes each.
    Tally {
        readings: [Reading; 3],
        vectors: u32,
    },
}

impl Pending {
    /// Of the result on the host.
    pub fn words(&self) -> usize {
        match self.content {
            Content::Sums { .. } => size_of::<Sums>() / size_of::<u64>(),
            Content::Words { count, .. } => count as usize,
            Content::Tally { .. } => size_of::<Tally>() / size_of::<u64>(),
        }
    }

    pub fn parcel(&self, to: u64) -> Parcel {
        let (content, count) = match self.content {
            Content::Sums { blocks, .. } => (0, blocks),
            Content::Words { count, .. } => (1, count),
            Content::Tally { vectors, .. } => (2, vectors),
        };
        Parcel { from: self.address, to, content, count }
    }

    fn settle(&self, words: Option<&[u64]>) {
        match &self.content {
            Content::Sums { reading, elements, .. } => reading.cell().settle(words.map(|words| {
                let (read, numel) = (u64::from(*elements), reading.layout().shape.iter().product::<usize>() as u64);
                bytemuck::cast_slice::<_, Sums>(words)[0].moments(read).repeated(numel / read)
            })),
            Content::Words { samples, .. } => samples.cell().settle(words.map(Into::into)),
            Content::Tally { readings, .. } => {
                let numbers = words.map(|words| {
                    let Tally { valid, distinct, weighted_logs } = bytemuck::cast_slice(words)[0];
                    [valid, distinct, if distinct > 1.0 { valid.ln() - weighted_logs / valid } else { 0.0 }]
                });
                for (at, reading) in readings.iter().enumerate() {
                    reading.cell().settle(numbers.map(|numbers| Moments::of(numbers[at])));
                }
            }
        }
    }
}

impl Drop for Pending {
    fn drop(&mut self) {
        self.settle(None);
    }
}

/// What one launch of `gather` brings.
pub(super) struct Shipment {
    pub contents: Vec<Pending>,
    pub destination: Piece,
    /// What that launch and the earlier ones on its stream read.
    pub _tables: Vec<Piece>,
}

impl Shipment {
    fn deliver_if_complete(&self) -> bool {
        let words: Option<Vec<u64>> = self.destination.read().map(|word| (word != MARK).then_some(word)).collect();
        let Some(mut words) = words.as_deref() else { return false };
        self.contents.iter().for_each(|pending| pending.settle(words.split_off(..pending.words())));
        true
    }
}

/// Its lock is never held during a call to the driver, which may hang.
static UNDER_WAY: Mutex<Vec<Shipment>> = Mutex::new(Vec::new());

pub(super) fn expect(shipment: Shipment) {
    lock(&UNDER_WAY).push(shipment);
}

/// Fills the readings whose numbers have arrived. True if no others are under way.
pub(super) fn receive() -> bool {
    let mut under_way = lock(&UNDER_WAY);
    under_way.retain(|shipment| !shipment.deliver_if_complete());
    under_way.is_empty()
}

/// Counts all that is under way as lost. Its memory is never used again, since the device may still write to it.
pub(super) fn abandon() {
    for mut shipment in std::mem::take(&mut *lock(&UNDER_WAY)) {
        shipment.contents.clear();
        std::mem::forget(shipment);
    }
}
