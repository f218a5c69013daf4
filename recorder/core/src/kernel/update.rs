//! A weight's moments, those of its change, and the refresh of its snapshot, in one pass.

use pulp::Simd;

use super::block::{block_moments, completed};
use super::element::Float;
use super::parallel::{Parts, part_length};
use super::tensor::elements;
use super::{BLOCK, Element, HostTensor, Isa, Job, quick, with_element};
use crate::Moments;

/// Of a weight and of its change.
type Both = (Moments, Moments);

fn merged(left: Both, right: Both) -> Both {
    (left.0.merge(right.0), left.1.merge(right.1))
}

struct MeasureUpdate<'a, E> {
    weights: &'a [u8],
    snapshot: &'a mut [E],
}

/// For `f32`, whose snapshot needs no widening: memory is read while the sums are taken.
#[inline(always)]
fn of_singles<S: Simd>(simd: S, new: &[f32], snapshot: &mut [f32], change: &mut [f32]) -> Both {
    let (weight, update) = quick::refresh(simd, new, snapshot, change);
    (completed(weight, new), completed(update, change))
}

impl<E: Element> Job for MeasureUpdate<'_, E> {
    type Output = Both;

    #[inline(always)]
    fn run<S: Simd>(self, simd: S) -> Both {
        let (mut total, mut wide_new, mut wide_old) = (Both::default(), Vec::new(), Vec::new());
        let mut change = vec![E::Wide::default(); self.snapshot.len().min(BLOCK)];
        for (block, snapshot) in self.weights.chunks(BLOCK * size_of::<E>()).zip(self.snapshot.chunks_mut(BLOCK)) {
            let block: &[E] = &elements(block);
            let change = &mut change[..block.len()];
            if size_of::<E>() == size_of::<f32>() && E::Wide::as_singles(change).is_some() {
                let (snapshot, change) = (bytemuck::cast_slice_mut(snapshot), bytemuck::cast_slice_mut(change));
                total = merged(total, of_singles(simd, bytemuck::cast_slice(block), snapshot, change));
                continue;
            }
            let (new, old) = (E::widen(block, &mut wide_new), E::widen(snapshot, &mut wide_old));
            for ((change, &new), &old) in change.iter_mut().zip(new).zip(old) {
                *change = new - old;
            }
            snapshot.copy_from_slice(block);
            total = merged(total, (block_moments::<_, _, false>(simd, new), block_moments::<_, _, true>(simd, change)));
        }
        total
    }
}

/// The moments of each weight and of its change since its snapshot, which becomes a copy of it.
///
/// A snapshot must be laid out as its weight is. `None`, with the snapshot untouched, if the weight
/// has gaps or overlaps in memory, or the snapshot has another size or is misaligned.
pub fn measure_updates<'a>(
    weights: impl IntoIterator<Item = (&'a HostTensor<'a>, &'a mut [u8])>,
    isa: Isa,
) -> Vec<Option<Both>> {
    let mut parts = Parts::new();
    let add = |(weight, snapshot): (&'a HostTensor, &'a mut [u8])| {
        let (dtype, elements) = (weight.dtype(), weight.numel());
        let is_aligned = snapshot.as_ptr().addr().is_multiple_of(dtype.size());
        let bytes = weight.dense().filter(|bytes| bytes.len() == snapshot.len() && (is_aligned || bytes.is_empty()))?;
        let length = part_length(elements) * dtype.size();
        Some(parts.add(elements, bytes.chunks(length).zip(snapshot.chunks_mut(length)).map(|pair| (dtype, pair))))
    };
    let counts: Vec<Option<usize>> = weights.into_iter().map(add).collect();
    let mut results = parts.work(|(dtype, (weights, snapshot))| {
        with_element!(dtype, E => isa.run(MeasureUpdate::<E> {
            weights,
            snapshot: bytemuck::cast_slice_mut(snapshot),
        }))
    });
    counts.into_iter().map(|count| Some(results.by_ref().take(count?).fold(Both::default(), merged))).collect()
}
