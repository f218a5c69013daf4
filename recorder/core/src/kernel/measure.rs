//! The moments of whole tensors.

use std::marker::PhantomData;

use pulp::Simd;

use super::block::block_moments;
use super::parallel::{Parts, part_length};
use super::tensor::elements;
use super::{BLOCK, DType, Element, HostTensor, Isa, Job, with_element};
use crate::Moments;

struct Measure<'a, E>(&'a [u8], PhantomData<E>);

impl<E: Element> Job for Measure<'_, E> {
    type Output = Moments;

    #[inline(always)]
    fn run<S: Simd>(self, simd: S) -> Moments {
        let (mut total, mut wide) = (Moments::default(), Vec::new());
        for block in self.0.chunks(BLOCK * size_of::<E>()) {
            total = total.merge(block_moments::<_, _, false>(simd, E::widen(&elements(block), &mut wide)));
        }
        total
    }
}

pub(super) fn dense_moments(dtype: DType, bytes: &[u8], isa: Isa) -> Moments {
    with_element!(dtype, E => isa.run(Measure::<E>(bytes, PhantomData)))
}

enum Part<'a> {
    Dense(DType, &'a [u8]),
    /// A whole tensor with gaps or overlaps in memory.
    Strided(&'a HostTensor<'a>),
}

impl Part<'_> {
    fn measure(self, isa: Isa) -> Moments {
        match self {
            Self::Dense(dtype, bytes) => dense_moments(dtype, bytes, isa),
            Self::Strided(tensor) => {
                let ((distinct, copies), mut total) = (tensor.in_memory_order(), Moments::default());
                with_element!(tensor.dtype(), E => {
                    distinct.for_each_run::<E>(|run| total = total.merge(dense_moments(tensor.dtype(), bytemuck::cast_slice(run), isa)));
                });
                total.repeated(copies)
            }
        }
    }
}

/// The moments of tensors with any strides, less their mean absolute values.
pub fn measure_all<'a>(tensors: impl IntoIterator<Item = &'a HostTensor<'a>>, isa: Isa) -> Vec<Moments> {
    let mut parts = Parts::new();
    let add = |tensor: &'a HostTensor| {
        let (dtype, elements) = (tensor.dtype(), tensor.numel());
        let Some(bytes) = tensor.dense() else { return parts.add(elements, [Part::Strided(tensor)].into_iter()) };
        parts.add(elements, bytes.chunks(part_length(elements) * dtype.size()).map(|part| Part::Dense(dtype, part)))
    };
    let counts: Vec<usize> = tensors.into_iter().map(add).collect();
    let mut results = parts.work(|part| part.measure(isa));
    counts.into_iter().map(|count| results.by_ref().take(count).fold(Moments::default(), Moments::merge)).collect()
}

/// Like [`measure_all`], of one tensor.
pub fn measure(tensor: &HostTensor, isa: Isa) -> Moments {
    match tensor.dense() {
        Some(bytes) if part_length(tensor.numel()) >= tensor.numel() => dense_moments(tensor.dtype(), bytes, isa),
        _ => measure_all([tensor], isa)[0],
    }
}
