//! Hands a CUDA tensor to the core's kernel.
#![allow(unsafe_code)]

use tch::Tensor;
use traintape_core::cuda::{self, Stream};

use super::dtype_name;
use super::host::unsigned;
use crate::libtorch;

/// `None` unless the tensor is plain and strided. `stream` must be the current one of its device.
pub(super) fn view(tensor: &Tensor, stream: Stream) -> Option<cuda::Tensor> {
    let (storage, offset) = libtorch::storage(tensor).filter(|_| !tensor.is_neg())?;
    let dtype = dtype_name(tensor.f_kind().ok()?).parse().ok()?;
    let (shape, strides) = (unsigned(tensor.size())?, unsigned(tensor.stride())?);
    // SAFETY: the tensor and the stream are those that a torch op would use now, and libtorch gives freed memory
    // only to later work on that stream.
    unsafe { cuda::Tensor::new(stream, storage, offset, dtype, shape, strides) }
}
