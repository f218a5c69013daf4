//! Reads a CPU tensor's memory in place.
#![allow(unsafe_code)]

use tch::{Device, Kind, Tensor};
use traintape_core::kernel::{DType, HostTensor, byte_span};

use crate::libtorch::{Form, form};

pub(super) fn dtype(kind: Kind) -> Option<DType> {
    Some(match kind {
        Kind::Float => DType::Float32,
        Kind::Double => DType::Float64,
        Kind::Half => DType::Float16,
        Kind::BFloat16 => DType::Bfloat16,
        Kind::Bool => DType::Bool,
        Kind::Uint8 => DType::Uint8,
        Kind::Int8 => DType::Int8,
        Kind::Int16 => DType::Int16,
        Kind::Int => DType::Int32,
        Kind::Int64 => DType::Int64,
        _ => return None,
    })
}

pub(super) fn unsigned(sizes: Vec<i64>) -> Option<Vec<usize>> {
    sizes.into_iter().map(|size| size.try_into().ok()).collect()
}

/// `None` unless the tensor is plain, strided and on the CPU.
pub(super) fn view(tensor: &Tensor) -> Option<HostTensor<'_>> {
    if form(tensor) != Form::Strided || tensor.device() != Device::Cpu || tensor.is_neg() {
        return None;
    }
    let dtype = dtype(tensor.f_kind().ok()?)?;
    let (shape, strides) = (unsigned(tensor.size())?, unsigned(tensor.stride())?);
    let bytes = match (byte_span(dtype, &shape, &strides)?, tensor.data_ptr()) {
        (0, _) => &[],
        (_, address) if address.is_null() => return None,
        // SAFETY: libtorch keeps a strided tensor's elements within its storage, which lives as
        // long as the borrow of `tensor`.
        (length, address) => unsafe { std::slice::from_raw_parts(address.cast(), length) },
    };
    HostTensor::new(bytes, dtype, &shape, &strides)
}

/// A copy of a weight that the program cannot reach.
#[derive(Debug)]
pub(crate) struct Snapshot(Tensor);

impl Snapshot {
    pub fn of(weight: &Tensor) -> Result<Self, tch::TchError> {
        let mut snapshot = Self(weight.f_detach()?.f_empty_like()?);
        snapshot.refresh(weight)?;
        Ok(snapshot)
    }

    /// Of weights on one device. On the CPU they share one block, which goes back to the system as a
    /// whole; many small ones would leave holes in the heap.
    pub fn of_all(weights: &[&Tensor]) -> Result<Vec<Self>, tch::TchError> {
        let Some(first) = weights.first() else { return Ok(Vec::new()) };
        let kind = first.f_kind()?;
        let is_packed = |weight: &Tensor| {
            weight.device() == Device::Cpu && weight.is_contiguous() && weight.f_kind().ok() == Some(kind)
        };
        let count: usize = weights.iter().filter(|weight| is_packed(weight)).map(|weight| weight.numel()).sum();
        let (block, mut start) = (Tensor::f_empty([count as i64], (kind, Device::Cpu))?, 0);
        let copy = |weight: &&Tensor| {
            if !is_packed(weight) {
                return Self::of(weight);
            }
            let mut snapshot = Self(block.f_as_strided(weight.size(), weight.stride(), start)?);
            start += weight.numel() as i64;
            snapshot.refresh(weight).map(|()| snapshot)
        };
        weights.iter().map(copy).collect()
    }

    pub fn tensor(&self) -> &Tensor {
        &self.0
    }

    /// False once the weight has been moved, cast or resized.
    pub fn fits(&self, weight: &Tensor) -> bool {
        let layout = |tensor: &Tensor| (tensor.size(), tensor.f_kind().ok(), tensor.device());
        form(weight) == Form::Strided && layout(&self.0) == layout(weight)
    }

    pub fn refresh(&mut self, weight: &Tensor) -> Result<(), tch::TchError> {
        self.0.f_copy_(&weight.f_detach()?)
    }

    /// Its memory, if it is on the CPU and laid out as `weight` is.
    pub(super) fn bytes(&mut self, weight: &Tensor) -> Option<&mut [u8]> {
        let length = self.0.numel() * view(&self.0)?.dtype().size();
        let usable = length > 0 && self.fits(weight) && self.0.stride() == weight.stride();
        // SAFETY: the tensor was made dense, and only this struct refers to that stretch of memory.
        usable.then(|| unsafe { std::slice::from_raw_parts_mut(self.0.data_ptr().cast(), length) })
    }
}
