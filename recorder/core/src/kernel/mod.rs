//! Statistics of tensors in host memory, in one pass over each.
//!
//! A tensor is read block by block. Whatever a block needs beyond one loop (widening, dropping
//! non-finite elements, subtracting the snapshot) happens while it is in the first-level cache.

mod block;
mod element;
mod parallel;
mod quick;
mod tally;
mod tensor;
#[cfg(test)]
mod tests;

use pulp::{Arch, Scalar, Simd, WithSimd};

pub use element::DType;
pub(crate) use element::{Element, with_element};
pub use tally::{tally_classes, units_on};
pub use tensor::{HostTensor, byte_span};

use crate::Moments;
use block::block_moments;

/// Elements per block: 16 KiB of `f32`, so that three blocks fit a first-level cache.
pub(crate) const BLOCK: usize = 4096;
/// Elements that one thread takes at a time. With fewer than two parts, waking others does not pay.
const PART: usize = 8 * BLOCK;

/// The instructions that the kernels use.
#[derive(Clone, Copy, Debug, Default)]
pub enum Isa {
    /// The widest SIMD that this processor has.
    #[default]
    Best,
    /// Only what every processor of this architecture has.
    Portable,
}

/// Work that is compiled once for each instruction set. All that it calls must be inlined.
pub(crate) trait Job {
    type Output;
    fn run<S: Simd>(self, simd: S) -> Self::Output;
}

struct Dispatched<J>(J);

impl<J: Job> WithSimd for Dispatched<J> {
    type Output = J::Output;

    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) -> J::Output {
        self.0.run(simd)
    }
}

impl Isa {
    pub(crate) fn run<J: Job>(self, job: J) -> J::Output {
        match self {
            Self::Best => Arch::new().dispatch(Dispatched(job)),
            Self::Portable => job.run(Scalar::new()),
        }
    }
}

struct Measure<'a, E>(&'a [E]);

impl<E: Element> Job for Measure<'_, E> {
    type Output = Moments;

    #[inline(always)]
    fn run<S: Simd>(self, simd: S) -> Moments {
        let (mut total, mut wide) = (Moments::default(), Vec::new());
        for block in self.0.chunks(BLOCK) {
            total = total.merge(block_moments::<_, _, false>(simd, E::widen(block, &mut wide)));
        }
        total
    }
}

struct MeasureUpdate<'a, E> {
    weights: &'a [E],
    snapshot: &'a mut [E],
}

impl<E: Element> Job for MeasureUpdate<'_, E> {
    type Output = (Moments, Moments);

    #[inline(always)]
    fn run<S: Simd>(self, simd: S) -> Self::Output {
        let (mut weight, mut update) = (Moments::default(), Moments::default());
        let (mut wide_new, mut wide_old) = (Vec::new(), Vec::new());
        let mut change = vec![E::Wide::default(); self.weights.len().min(BLOCK)];
        for (block, snapshot) in self.weights.chunks(BLOCK).zip(self.snapshot.chunks_mut(BLOCK)) {
            let (new, old) = (E::widen(block, &mut wide_new), E::widen(snapshot, &mut wide_old));
            for ((change, &new), &old) in change.iter_mut().zip(new).zip(old) {
                *change = new - old;
            }
            snapshot.copy_from_slice(block);
            weight = weight.merge(block_moments::<_, _, false>(simd, new));
            update = update.merge(block_moments::<_, _, true>(simd, &change[..block.len()]));
        }
        (weight, update)
    }
}

/// The moments of a tensor with any strides, less its mean absolute value.
pub fn measure(tensor: &HostTensor, isa: Isa) -> Moments {
    let (distinct, copies) = tensor.in_memory_order();
    let mut total = Moments::default();
    with_element!(tensor.dtype(), E => distinct.for_each_run::<E>(|run| {
        total = parallel::map(run.chunks(PART), |part| isa.run(Measure(part))).into_iter().fold(total, Moments::merge);
    }));
    total.repeated(copies)
}

/// The moments of a weight and of its change since `snapshot`, which becomes a copy of it.
///
/// The snapshot must be laid out as the weight is. `None`, with the snapshot untouched, if the
/// weight has gaps or overlaps in memory, or the snapshot has another size.
pub fn measure_update(weight: &HostTensor, snapshot: &mut [u8], isa: Isa) -> Option<(Moments, Moments)> {
    let (distinct, 1) = weight.in_memory_order() else { return None };
    with_element!(weight.dtype(), E => {
        let weights = distinct.contiguous::<E>()?;
        let snapshot = bytemuck::try_cast_slice_mut::<u8, E>(snapshot).ok()?;
        (weights.len() == snapshot.len()).then_some(())?;
        let parts = weights.chunks(PART).zip(snapshot.chunks_mut(PART));
        let parts = parallel::map(parts, |(weights, snapshot)| isa.run(MeasureUpdate { weights, snapshot }));
        Some(parts.into_iter().fold(Default::default(), |all: (Moments, Moments), part| (all.0.merge(part.0), all.1.merge(part.1))))
    })
}
