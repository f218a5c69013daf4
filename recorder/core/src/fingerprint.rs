//! Fingerprints of batches, which come out the same on every device.
//!
//! A sequence's fingerprint is the wrapping sum of `mix(word + (position + 1) * GOLDEN)` over its
//! words. A sum can be taken in any order and in parallel, as a streaming hash cannot. A sample's
//! words are the bits of its elements; a tensor's words are the fingerprints of its samples.
//!
//! Zeros at the end of a row of token ids are padding, and are left out. So a text has one fingerprint,
//! however long the others in its batch are.

use crate::kernel::parallel::{Parts, part_length};
use crate::kernel::{DType, Element, HostTensor, Isa, Job, with_element};

/// The step between positions: 2^64 divided by the golden ratio.
pub const GOLDEN: u64 = 0x9E37_79B9_7F4A_7C15;
/// The shift and the multiplier of each round of `mix`, which is SplitMix64's finalizer.
pub const ROUNDS: [(u32, u64); 3] = [(30, 0xBF58_476D_1CE4_E5B9), (27, 0x94D0_49BB_1331_11EB), (31, 1)];

#[inline(always)]
fn mixed_sum(words: impl Iterator<Item = u64>, first_position: u64) -> u64 {
    let (mut sum, mut salt) = (0u64, first_position.wrapping_mul(GOLDEN));
    for word in words {
        salt = salt.wrapping_add(GOLDEN);
        let mut mixed = word.wrapping_add(salt);
        for (shift, multiplier) in ROUNDS {
            mixed = (mixed ^ (mixed >> shift)).wrapping_mul(multiplier);
        }
        sum = sum.wrapping_add(mixed);
    }
    sum
}

/// The fingerprint of a sequence of words, such as other fingerprints.
pub fn combine(words: impl IntoIterator<Item = u64>) -> u64 {
    mixed_sum(words.into_iter(), 0)
}

/// Adds a run of elements, which may start and end within a sample, to the samples' sums.
struct AddRun<'a, E> {
    run: &'a [E],
    start: usize,
    sample_size: usize,
    sums: &'a mut [u64],
}

impl<E: Element> Job for AddRun<'_, E> {
    type Output = ();

    #[inline(always)]
    fn run<S: pulp::Simd>(mut self, _: S) {
        while !self.run.is_empty() {
            let (sample, position) = (self.start / self.sample_size, self.start % self.sample_size);
            let (part, rest) = self.run.split_at(self.run.len().min(self.sample_size - position));
            let sum = mixed_sum(part.iter().map(|element| element.bits()), position as u64);
            self.sums[sample] = self.sums[sample].wrapping_add(sum);
            (self.run, self.start) = (rest, self.start + part.len());
        }
    }
}

fn of_token_rows(tensor: &HostTensor, width: usize) -> Vec<u64> {
    let mut words = Vec::with_capacity(tensor.numel());
    with_element!(tensor.dtype(), E => tensor.for_each_run::<E>(|run| words.extend(run.iter().map(|id| id.bits()))));
    let length = |row: &[u64]| row.iter().rposition(|&word| word != 0).map_or(0, |last| last + 1);
    words.chunks(width).map(|row| combine(row[..length(row)].iter().copied())).collect()
}

/// The fingerprint of each slice along the first axis. A tensor without axes is one sample.
pub fn of_samples(tensor: &HostTensor, isa: Isa) -> Vec<u64> {
    if let (DType::Int32 | DType::Int64, &[_, width @ (1..)]) = (tensor.dtype(), &Vec::from_iter(tensor.shape())[..]) {
        return of_token_rows(tensor, width);
    }
    let mut sums = vec![0; tensor.shape().next().unwrap_or(1)];
    let sample_size = tensor.shape().skip(1).product();
    with_element!(tensor.dtype(), E => match tensor.contiguous::<E>().as_deref() {
        Some([]) => {}
        Some(elements) => {
            let (samples, mut parts) = (part_length(elements.len()).div_ceil(sample_size), Parts::new());
            parts.add(elements.len(), elements.chunks(samples * sample_size).zip(sums.chunks_mut(samples)));
            parts.work(|(run, sums)| isa.run(AddRun { run, start: 0, sample_size, sums })).for_each(drop);
        }
        None => {
            let mut start = 0;
            tensor.for_each_run::<E>(|run| {
                isa.run(AddRun { run, start, sample_size, sums: &mut sums });
                start += run.len();
            });
        }
    });
    sums
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::kernel::DType;

    fn samples(elements: &[i64], shape: &[usize], strides: &[usize]) -> Vec<u64> {
        let tensor = HostTensor::new(bytemuck::cast_slice(elements), DType::Int64, shape, strides).unwrap();
        let best = of_samples(&tensor, Isa::Best);
        assert_eq!(best, of_samples(&tensor, Isa::Portable));
        best
    }

    #[test]
    fn a_zero_gives_the_first_output_of_splitmix64() {
        assert_eq!(combine([0]), 0xE220_A839_7B1D_CDAF);
    }

    #[test]
    fn pairs_and_order_do_not_cancel() {
        assert_ne!(combine([1, 2, 2]), combine([1, 3, 3]));
        assert_ne!(combine([1, 2]), combine([2, 1]));
    }

    #[test]
    fn zeros_at_the_end_of_token_ids_are_padding() {
        assert_eq!(samples(&[0, 7, 0, 0, 0, 0, 0, 0], &[2, 4], &[4, 1]), [combine([0, 7]), combine([])]);
        assert_eq!(samples(&[0, 7], &[2], &[1]), [combine([0]), combine([7])]);
    }

    #[test]
    fn logical_order_counts_and_memory_order_does_not() {
        let (rows, columns) = (70, 90);
        let by_rows: Vec<i64> = (0..rows * columns).map(|at| at as i64).collect();
        let by_columns: Vec<i64> = (0..rows * columns).map(|at| (at % rows * columns + at / rows) as i64).collect();
        let expected: Vec<u64> = by_rows.chunks(columns).map(|row| combine(row.iter().map(|&x| x as u64))).collect();
        assert_eq!(samples(&by_rows, &[rows, columns, 1], &[columns, 1, 1]), expected);
        assert_eq!(samples(&by_columns, &[rows, columns, 1], &[1, rows, 1]), expected);
        assert_eq!(samples(&by_columns, &[rows, columns], &[1, rows]), expected);
    }
}
