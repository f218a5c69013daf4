//! Reads a CPU tensor's memory in place.
#![allow(unsafe_code)]

use tch::{Device, Kind, Tensor};
use traintape_core::kernel::{DType, HostTensor, byte_span};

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

fn unsigned(sizes: Vec<i64>) -> Option<Vec<usize>> {
    sizes.into_iter().map(|size| size.try_into().ok()).collect()
}

/// `None` unless the tensor is plain, strided and on the CPU.
pub(super) fn view(tensor: &Tensor) -> Option<HostTensor<'_>> {
    if tensor.device() != Device::Cpu || tensor.is_sparse() || tensor.is_mkldnn() || tensor.is_neg() {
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

/// A copy of a weight that nothing else can reach.
#[derive(Debug)]
pub(crate) struct Snapshot(Tensor);

impl Snapshot {
    pub fn of(weight: &Tensor) -> Result<Self, tch::TchError> {
        let mut snapshot = Self(weight.f_detach()?.f_empty_like()?);
        snapshot.refresh(weight)?;
        Ok(snapshot)
    }

    /// False once the weight has been moved, cast or resized.
    pub fn fits(&self, weight: &Tensor) -> bool {
        (self.0.size(), self.0.kind(), self.0.device()) == (weight.size(), weight.kind(), weight.device())
    }

    pub fn refresh(&mut self, weight: &Tensor) -> Result<(), tch::TchError> {
        self.0.f_copy_(&weight.f_detach()?)
    }

    /// The weight less the snapshot, in `kind`.
    pub(super) fn change(&self, weight: &Tensor, kind: Kind) -> Result<Tensor, tch::TchError> {
        weight.f_detach()?.f_to_kind(kind)?.f_sub(&self.0.f_to_kind(kind)?)
    }

    /// Its memory, if it is on the CPU and laid out as `weight` is.
    pub(super) fn bytes(&mut self, weight: &Tensor) -> Option<&mut [u8]> {
        let length = self.0.numel() * view(&self.0)?.dtype().size();
        let usable = length > 0 && self.fits(weight) && self.0.stride() == weight.stride();
        // SAFETY: `empty_like` made the tensor dense, and only this struct refers to its storage.
        usable.then(|| unsafe { std::slice::from_raw_parts_mut(self.0.data_ptr().cast(), length) })
    }
}
