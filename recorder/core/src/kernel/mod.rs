//! Statistics of tensors in host memory, in one pass over each.
//!
//! A tensor is read block by block. Whatever a block needs beyond one loop (widening, dropping
//! non-finite elements, subtracting the snapshot) happens while it is in the first-level cache.

mod block;
mod element;
mod tally;
mod tensor;
#[cfg(test)]
mod tests;

use pulp::{Arch, Simd, WithSimd};

pub use element::DType;
pub(crate) use element::{Element, with_element};
pub use tally::{tally_classes, units_on};
pub use tensor::{HostTensor, byte_span};

use crate::Moments;
use block::block_moments;

/// Elements per block: 16 KiB of `f32`, so that three blocks fit a first-level cache.
pub(crate) const BLOCK: usize = 4096;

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
    fn run(self) -> Self::Output;
}

struct Dispatched<J>(J);

impl<J: Job> WithSimd for Dispatched<J> {
    type Output = J::Output;

    #[inline(always)]
    fn with_simd<S: Simd>(self, _: S) -> J::Output {
        self.0.run()
    }
}

impl Isa {
    pub(crate) fn run<J: Job>(self, job: J) -> J::Output {
        match self {
            Self::Best => Arch::new().dispatch(Dispatched(job)),
            Self::Portable => job.run(),
        }
    }
}

struct Measure<'a, E>(&'a [E]);

impl<E: Element> Job for Measure<'_, E> {
    type Output = Moments;

    #[inline(always)]
    fn run(self) -> Moments {
        let (mut total, mut wide) = (Moments::default(), Vec::new());
        for block in self.0.chunks(BLOCK) {
            total = total.merge(block_moments(E::widen(block, &mut wide)));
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
    fn run(self) -> Self::Output {
        let (mut weight, mut update) = (Moments::default(), Moments::default());
        let (mut wide_new, mut wide_old) = (Vec::new(), Vec::new());
        let mut change = vec![E::Wide::default(); self.weights.len().min(BLOCK)];
        for (block, snapshot) in self.weights.chunks(BLOCK).zip(self.snapshot.chunks_mut(BLOCK)) {
            let (new, old) = (E::widen(block, &mut wide_new), E::widen(snapshot, &mut wide_old));
            for ((change, &new), &old) in change.iter_mut().zip(new).zip(old) {
                *change = new - old;
            }
            snapshot.copy_from_slice(block);
            weight = weight.merge(block_moments(new));
            update = update.merge(block_moments(&change[..block.len()]));
        }
        (weight, update)
    }
}

/// The moments of a tensor with any strides.
pub fn measure(tensor: &HostTensor, isa: Isa) -> Moments {
    let (distinct, copies) = tensor.in_memory_order();
    let mut total = Moments::default();
    with_element!(tensor.dtype(), E => distinct.for_each_run::<E>(|run| total = total.merge(isa.run(Measure(run)))));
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
        (weights.len() == snapshot.len()).then(|| isa.run(MeasureUpdate { weights, snapshot }))
    })
}
