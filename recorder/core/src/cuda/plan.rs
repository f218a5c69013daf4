//! Divides a tensor among the kernel's threads. kernel.cu declares the same structs, and explains their fields.
//!
//! A plan is `None` for a tensor that the kernel does not take: one without elements, with over 2^32 of them,
//! or with more than six axes that cannot be joined.

use std::cmp::Reverse;

use bytemuck::{Pod, Zeroable};

use super::{DType, Tensor};

pub(super) const THREADS: usize = 256;
const MOST_AXES: usize = 6;
/// Leaves a thread's index room to pass the last element.
const MOST_ELEMENTS: usize = u32::MAX as usize - (1 << 16);
const VECTOR_BYTES: usize = 16;
const VECTORS_PER_RUN: usize = 4;
/// Keeps the stretches of runs a whole number of 128-byte cache lines apart.
const RUNS_PER_LINE: usize = 8;
/// The blocks of `read_tensors` that a processor runs at once.
const RESIDENT_BLOCKS: usize = 4;
/// Tensors of unequal sizes need several waves of blocks to keep all processors busy to the end.
const WAVES_OF_MANY: usize = 8;
/// Of elements that are loaded one by one.
const ELEMENTS_PER_THREAD: usize = 16;
const UNIT_ELEMENTS_PER_THREAD: usize = 64;
const TARGETS_PER_THREAD: usize = 16;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct View {
    address: u64,
    strides: [u64; MOST_AXES],
    sizes: [u32; MOST_AXES],
    rank: u32,
    pub elements: u32,
    dtype: u32,
    element_size: u32,
}

impl View {
    /// Visits the elements in the order of these axes, of which the outermost comes first.
    fn along(tensor: &Tensor, axes: impl DoubleEndedIterator<Item = (usize, usize)>) -> Option<Self> {
        let element_size = tensor.dtype.size();
        let mut view = Self { address: tensor.address, elements: 1, dtype: tensor.dtype as u32, ..Self::zeroed() };
        (view.element_size, view.sizes[0], view.strides[0]) = (element_size as u32, 1, element_size as u64);
        let mut rank = 0;
        for (size, stride) in axes.rev().filter(|&(size, _)| size != 1) {
            let (size, stride) = (u32::try_from(size).ok()?, (stride * element_size) as u64);
            view.elements = view.elements.checked_mul(size)?;
            if rank > 0 && view.strides[rank - 1] * u64::from(view.sizes[rank - 1]) == stride {
                view.sizes[rank - 1] *= size;
            } else {
                (*view.sizes.get_mut(rank)?, view.strides[rank]) = (size, stride);
                rank += 1;
            }
        }
        view.rank = rank.max(1) as u32;
        (1..=MOST_ELEMENTS).contains(&(view.elements as usize)).then_some(view)
    }

    /// Visits each element of an expanded tensor once.
    fn in_memory_order(tensor: &Tensor) -> Option<Self> {
        let mut axes: Vec<_> = tensor.axes().filter(|&(size, stride)| stride != 0 || size == 0).collect();
        axes.sort_by_key(|&(_, stride)| Reverse(stride));
        Self::along(tensor, axes.into_iter())
    }

    fn has_dense_rows(&self) -> bool {
        self.strides[0] == u64::from(self.element_size)
    }
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Task {
    pub view: View,
    snapshot: u64,
    pub results: u64,
    head: u32,
    runs: u32,
    first_block: u32,
    pub blocks: u32,
}

impl Task {
    pub fn of_tensor(tensor: &Tensor) -> Option<Self> {
        let view = View::in_memory_order(tensor)?;
        let mut task = Self { view, ..Self::zeroed() };
        let (size, elements) = (tensor.dtype.size(), view.elements as usize);
        let head = (view.address.next_multiple_of(VECTOR_BYTES as u64) - view.address) as usize / size;
        let row_bytes = u64::from(view.sizes[0]) * size as u64;
        let are_rows_aligned = [view.address, row_bytes]
            .iter()
            .chain(&view.strides[1..])
            .all(|bytes| bytes.is_multiple_of(VECTOR_BYTES as u64));
        let is_float = matches!(tensor.dtype, DType::Float32 | DType::Bfloat16 | DType::Float16);
        if is_float && view.has_dense_rows() && (view.rank == 1 || are_rows_aligned) {
            let runs = elements.saturating_sub(head) * size / (VECTOR_BYTES * VECTORS_PER_RUN);
            (task.head, task.runs) = (head as u32, (runs - runs % RUNS_PER_LINE) as u32);
        }
        Some(task)
    }

    /// `None` also unless the two are dense, laid out alike, and apart in memory.
    pub fn of_update(weight: &Tensor, snapshot: &Tensor) -> Option<Self> {
        let task = Self::of_tensor(weight)?;
        let is_dense =
            task.view.rank == 1 && task.view.has_dense_rows() && task.view.elements as usize == weight.numel();
        let is_alike = (weight.stream, weight.dtype, &weight.shape)
            == (snapshot.stream, snapshot.dtype, &snapshot.shape)
            && weight.axes().zip(snapshot.axes()).all(|(own, other)| own == other || own.0 == 1);
        let distance = weight.address.abs_diff(snapshot.address);
        let runs = if distance.is_multiple_of(VECTOR_BYTES as u64) { task.runs } else { 0 };
        let is_apart = distance >= (weight.numel() * weight.dtype.size()) as u64;
        (is_dense && is_alike && is_apart).then_some(Self { snapshot: snapshot.address, runs, ..task })
    }

    /// Gives the tasks of one launch their blocks, and returns the number of all.
    pub fn share_blocks(tasks: &mut [Self], processors: usize) -> usize {
        let most_blocks = processors * RESIDENT_BLOCKS * if tasks.len() == 1 { 1 } else { WAVES_OF_MANY };
        let per_block = tasks.iter().map(|task| task.view.elements as usize).sum::<usize>().div_ceil(most_blocks);
        tasks.iter_mut().fold(0, |first, task| {
            let elements = task.view.elements as usize;
            let threads = if task.runs > 0 { task.runs as usize } else { elements.div_ceil(ELEMENTS_PER_THREAD) };
            let blocks = elements.div_ceil(per_block).min(threads.div_ceil(THREADS));
            (task.first_block, task.blocks) = (first as u32, blocks as u32);
            first + blocks
        })
    }
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Tasks {
    pub only: Task,
    pub table: u64,
    pub count: u64,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Samples {
    view: View,
    pub results: u64,
    pub count: u32,
    width: u32,
    blocks_per_sample: u32,
    is_padded: u32,
}

impl Samples {
    /// With its number of blocks, as the other jobs.
    pub fn of(tensor: &Tensor) -> Option<(Self, usize)> {
        let view = View::along(tensor, tensor.axes())?;
        let count = tensor.shape.first().copied().unwrap_or(1);
        let width = view.elements as usize / count;
        let is_padded = matches!(tensor.dtype, DType::Int32 | DType::Int64) && tensor.shape.len() == 2;
        let (blocks_per_sample, blocks) = match width.div_ceil(THREADS * ELEMENTS_PER_THREAD) {
            _ if width <= ELEMENTS_PER_THREAD => (0, count.div_ceil(THREADS)),
            _ if is_padded => (1, count),
            each => (each as u32, count * each),
        };
        let (count, width, is_padded) = (count as u32, width as u32, is_padded.into());
        Some((Self { view, results: 0, count, width, blocks_per_sample, is_padded }, blocks))
    }
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Units {
    view: View,
    pub results: u64,
    pub count: u32,
    width: u32,
    threads_per_unit: u32,
    are_adjacent: u32,
}

impl Units {
    pub fn of(tensor: &Tensor, axis: usize) -> Option<(Self, usize)> {
        let (count, stride) = tensor.axes().nth(axis).filter(|_| tensor.numel() > 0)?;
        let mut axes: Vec<_> = tensor.axes().collect();
        axes.remove(axis);
        axes.retain(|&(_, stride)| stride != 0);
        axes.sort_by_key(|&(_, stride)| Reverse(stride));
        let view = View::along(tensor, [(count, stride)].into_iter().chain(axes))?;
        let width = view.elements / count as u32;
        let threads_per_unit = width.div_ceil(UNIT_ELEMENTS_PER_THREAD as u32);
        let blocks = (count * threads_per_unit as usize).div_ceil(THREADS);
        let (count, are_adjacent) = (count as u32, (stride == 1).into());
        Some((Self { view, results: 0, count, width, threads_per_unit, are_adjacent }, blocks))
    }
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Classes {
    view: View,
    pub results: u64,
    ignored: i64,
    pub count: u32,
    has_ignored: u32,
}

impl Classes {
    pub fn of(targets: &Tensor, classes: usize, ignored: Option<i64>) -> Option<(Self, usize)> {
        let view = View::along(targets, targets.axes()).filter(|_| targets.dtype == DType::Int64 && classes > 0)?;
        let (count, has_ignored) = (classes.try_into().ok()?, ignored.is_some().into());
        let blocks = (view.elements as usize).div_ceil(THREADS * TARGETS_PER_THREAD);
        Some((Self { view, results: 0, ignored: ignored.unwrap_or(0), count, has_ignored }, blocks))
    }
}
