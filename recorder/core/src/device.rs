//! How numbers that torch ops have reduced on a device reach their readings.
//!
//! A front end's reducer leaves a few 64-bit words on the device for each tensor, and notes in a
//! [`Manifest`] what they are. It copies a step's words to the host at once, and delivers them
//! when they have arrived.
//!
//! The reducer cuts a tensor into chunks of [`CHUNK`] elements, and gives a record of ten floats
//! for each: `unit`, the largest finite magnitude; then, of the finite elements divided by `unit`,
//! the sum, the sum of squared deviations from their mean, and the sum of magnitudes; the least
//! and the greatest finite element; and the counts of NaN, +Inf, -Inf and zeros.

use traintape_schemas::detail::Layout;

use crate::{Moments, Reading, Samples};

/// Elements per record. Counts up to this are exact in `f32`, which is all that some devices have,
/// and it bounds the reducer's temporary memory.
pub const CHUNK: usize = 1 << 24;

const RECORD_FLOATS: usize = 10;

/// The floats that a record is made of.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Precision {
    /// `f32`, two to a word.
    Single,
    /// `f64`.
    Double,
}

#[derive(Debug)]
enum Slot {
    Moments { reading: Reading, elements: usize, precision: Precision, repeats: u64 },
    Samples { samples: Samples, count: usize },
}

impl Slot {
    fn words(&self) -> usize {
        match self {
            Self::Moments { elements, precision: Precision::Single, .. } => {
                elements.div_ceil(CHUNK) * RECORD_FLOATS / 2
            }
            Self::Moments { elements, .. } => elements.div_ceil(CHUNK) * RECORD_FLOATS,
            Self::Samples { count, .. } => *count,
        }
    }

    fn settle(&self, words: Option<&[i64]>) {
        match self {
            Self::Moments { reading, elements, precision, repeats } => {
                let numel = reading.layout().shape.iter().product::<usize>() as u64;
                let moments = words.map(|words| decode(words, *elements, *precision));
                reading.cell().settle(moments.map(|moments| moments.repeated(*repeats).padded_to(numel)));
            }
            Self::Samples { samples, .. } => {
                samples.cell().settle(words.map(|words| bytemuck::cast_slice(words).into()))
            }
        }
    }
}

fn decode(words: &[i64], elements: usize, precision: Precision) -> Moments {
    let floats: Vec<f64> = match precision {
        Precision::Single => bytemuck::cast_slice::<_, f32>(words).iter().map(|&float| float.into()).collect(),
        Precision::Double => bytemuck::cast_slice(words).to_vec(),
    };
    let sizes = (0..elements).step_by(CHUNK).map(|start| CHUNK.min(elements - start) as u64);
    floats
        .as_chunks()
        .0
        .iter()
        .zip(sizes)
        .map(|(record, size)| chunk_moments(record, size))
        .fold(Moments::default(), Moments::merge)
}

fn chunk_moments(record: &[f64; RECORD_FLOATS], size: u64) -> Moments {
    let [unit, sum, deviations, magnitudes, min, max, counts @ ..] = *record;
    let [nans, positive_infs, negative_infs, zeros] = counts.map(|count| count as u64);
    let finite = size.saturating_sub(nans + positive_infs + negative_infs);
    let counted = Moments { finite, nans, positive_infs, negative_infs, zeros, ..Moments::default() };
    if finite == 0 {
        return counted;
    }
    let count = finite as f64;
    let std = (deviations / count).sqrt() * unit;
    Moments { mean: sum / count * unit, std, mean_abs: magnitudes / count * unit, min, max, ..counted }
}

/// The list of what one copy from a device holds. If it is dropped undelivered, its readings
/// count as lost, so that the rows behind them need not wait.
#[derive(Debug, Default)]
pub struct Manifest {
    slots: Vec<Slot>,
}

impl Manifest {
    /// Notes the records of `elements` elements. Any further elements of the layout are zeros,
    /// as those that a sparse tensor does not store.
    pub fn expect_moments(&mut self, layout: Layout, elements: usize, precision: Precision) -> Reading {
        let reading = Reading::pending(layout);
        self.slots.push(Slot::Moments { reading: reading.clone(), elements, precision, repeats: 1 });
        reading
    }

    /// Says that the tensor noted last has each of those elements so many times, as an expanded one does.
    pub fn repeat_last(&mut self, times: u64) {
        if let Some(Slot::Moments { repeats, .. }) = self.slots.last_mut() {
            *repeats = times;
        }
    }

    /// Notes the fingerprints of `count` samples, a word each.
    pub fn expect_samples(&mut self, count: usize) -> Samples {
        let samples = Samples::pending();
        self.slots.push(Slot::Samples { samples: samples.clone(), count });
        samples
    }

    /// Fills the readings. Words of another length than was noted are a lost copy.
    pub fn deliver(self, mut words: &[i64]) {
        if words.len() == self.slots.iter().map(Slot::words).sum::<usize>() {
            for slot in &self.slots {
                slot.settle(words.split_off(..slot.words()));
            }
        }
    }
}

impl Drop for Manifest {
    fn drop(&mut self) {
        self.slots.iter().for_each(|slot| slot.settle(None));
    }
}
