//! A bounds-checked view of a strided tensor in host memory.

use std::borrow::Cow;

use smallvec::SmallVec;

use super::{BLOCK, DType, Element};

#[derive(Clone, Copy, Debug)]
struct Axis {
    size: usize,
    stride: usize,
}

/// Few tensors have so many axes that this allocates.
type Axes = SmallVec<[Axis; 4]>;

/// The bytes from a tensor's first element to the end of its last, or `None` on overflow.
pub fn byte_span(dtype: DType, shape: &[usize], strides: &[usize]) -> Option<usize> {
    if shape.contains(&0) {
        return Some(0);
    }
    let reach = |total: usize, (size, stride): (&usize, &usize)| total.checked_add((size - 1).checked_mul(*stride)?);
    shape.iter().zip(strides).try_fold(1, reach)?.checked_mul(dtype.size())
}

/// A copy if they are misaligned, as weights that are mapped from a checkpoint's file may be.
#[inline(always)]
pub(super) fn elements<E: Element>(bytes: &[u8]) -> Cow<'_, [E]> {
    bytemuck::try_cast_slice(bytes).map_or_else(|_| bytemuck::pod_collect_to_vec(bytes).into(), Cow::Borrowed)
}

/// A tensor that the kernels can read.
#[derive(Clone, Debug)]
pub struct HostTensor<'a> {
    bytes: &'a [u8],
    dtype: DType,
    axes: Axes,
}

impl<'a> HostTensor<'a> {
    /// A view of `bytes`, with strides in elements. `None` if they are too few.
    pub fn new(bytes: &'a [u8], dtype: DType, shape: &[usize], strides: &[usize]) -> Option<Self> {
        let bytes = bytes.get(..byte_span(dtype, shape, strides)?)?;
        let axes = shape.iter().zip(strides).map(|(&size, &stride)| Axis { size, stride }).collect();
        (shape.len() == strides.len()).then_some(Self { bytes, dtype, axes })
    }

    /// The element type.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// The size of each axis.
    pub fn shape(&self) -> impl Iterator<Item = usize> {
        self.axes.iter().map(|axis| axis.size)
    }

    pub(crate) fn numel(&self) -> usize {
        self.shape().fold(1, usize::saturating_mul)
    }

    /// Its memory, if the elements fill that in whatever order, without gaps or overlaps.
    pub(super) fn dense(&self) -> Option<&'a [u8]> {
        let is_dense = self.bytes.len() / self.dtype.size() == self.numel()
            && (self.is_contiguous() || matches!(self.in_memory_order(), (sorted, 1) if sorted.is_contiguous()));
        is_dense.then_some(self.bytes)
    }

    pub(super) fn is_contiguous(&self) -> bool {
        let mut inner = self.axes.iter().rev().filter(|axis| axis.size > 1);
        self.bytes.is_empty()
            || inner.try_fold(1, |stride, axis| (axis.stride == stride).then(|| stride * axis.size)).is_some()
    }

    /// A hash of the bytes that it spans, for a tensor that is known to lie on the host in one piece.
    pub fn hash_of_memory(&self) -> u64 {
        xxhash_rust::xxh3::xxh3_64(self.bytes)
    }

    /// An axis's size and stride.
    pub(super) fn axis(&self, at: usize) -> Option<(usize, usize)> {
        self.axes.get(at).map(|axis| (axis.size, axis.stride))
    }

    /// The same elements, less expanded axes and ordered as in memory, and the copies left out.
    pub(super) fn in_memory_order(&self) -> (Self, u64) {
        let (expanded, mut axes): (Axes, Axes) =
            self.axes.iter().copied().partition(|axis| axis.stride == 0 && axis.size > 0);
        axes.sort_by_key(|axis: &Axis| std::cmp::Reverse(axis.stride));
        (Self { axes, ..*self }, expanded.iter().map(|axis: &Axis| axis.size as u64).product())
    }

    /// The elements, if they lie in memory one after the other in logical order.
    pub(crate) fn contiguous<E: Element>(&self) -> Option<Cow<'a, [E]>> {
        self.is_contiguous().then(|| elements(self.bytes))
    }

    /// Visits all elements in logical order: at once if they are contiguous, or else gathered
    /// into blocks.
    pub(crate) fn for_each_run<E: Element>(&self, mut visit: impl FnMut(&[E])) {
        if let Some(elements) = self.contiguous() {
            return visit(&elements);
        }
        let mut block = Vec::with_capacity(BLOCK);
        gather(&elements(self.bytes), &self.axes, &mut block, &mut visit);
        visit(&block);
    }
}

fn gather<E: Element>(memory: &[E], axes: &[Axis], block: &mut Vec<E>, visit: &mut impl FnMut(&[E])) {
    let Some((axis, inner)) = axes.split_first() else { return };
    if !inner.is_empty() {
        return (0..axis.size).for_each(|at| gather(&memory[at * axis.stride..], inner, block, visit));
    }
    let mut start = 0;
    while start < axis.size {
        let end = axis.size.min(start + BLOCK - block.len());
        match axis.stride {
            1 => block.extend_from_slice(&memory[start..end]),
            stride => block.extend((start..end).map(|at| memory[at * stride])),
        }
        start = end;
        if block.len() == BLOCK {
            visit(block);
            block.clear();
        }
    }
}
