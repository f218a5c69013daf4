//! A strided tensor in a CUDA device's memory.

use std::borrow::Cow;

use strum::{EnumIter, EnumString, IntoStaticStr};
use traintape_schemas::detail::Layout;

/// An element type, named as PyTorch names it. The kernel numbers them in this order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, EnumIter, EnumString, IntoStaticStr)]
#[strum(serialize_all = "lowercase")]
#[allow(missing_docs, reason = "the names say it all")]
pub enum DType {
    Float32,
    Bfloat16,
    Float16,
    Float64,
    #[strum(serialize = "float8_e4m3fn")]
    Float8E4m3fn,
    #[strum(serialize = "float8_e5m2")]
    Float8E5m2,
    Int8,
    Int16,
    Int32,
    Int64,
    Bool,
    Uint8,
    Uint16,
    Uint32,
    Uint64,
}

impl DType {
    /// The bytes in one element.
    pub fn size(self) -> usize {
        match self {
            Self::Float8E4m3fn | Self::Float8E5m2 | Self::Int8 | Self::Bool | Self::Uint8 => 1,
            Self::Bfloat16 | Self::Float16 | Self::Int16 | Self::Uint16 => 2,
            Self::Float32 | Self::Int32 | Self::Uint32 => 4,
            Self::Float64 | Self::Int64 | Self::Uint64 => 8,
        }
    }
}

/// Where the program's next op on a device would run.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Stream {
    /// The device's ordinal.
    pub device: usize,
    /// The `cudaStream_t`, which is 0 for the default stream.
    pub handle: usize,
}

/// The memory that a tensor is a view of.
#[derive(Clone, Copy, Debug)]
pub struct Storage {
    /// Its start on the device.
    pub address: u64,
    /// Its length.
    pub bytes: usize,
}

/// A tensor that the kernel can read.
#[derive(Clone, Debug)]
pub struct Tensor {
    pub(super) stream: Stream,
    pub(super) address: u64,
    pub(super) dtype: DType,
    pub(super) shape: Vec<usize>,
    pub(super) strides: Vec<usize>,
}

impl Tensor {
    /// The offset and the strides are in elements. `None` if an element is misaligned or outside the storage.
    ///
    /// # Safety
    /// The stream must be alive for as long as the result is, and the storage until the work that has been put
    /// on that stream by then is done. That is what an op of the framework's needs too.
    #[allow(unsafe_code)]
    pub unsafe fn new(
        stream: Stream,
        storage: Storage,
        offset: usize,
        dtype: DType,
        shape: Vec<usize>,
        strides: Vec<usize>,
    ) -> Option<Self> {
        let numel = shape.iter().try_fold(1, |count: usize, &size| count.checked_mul(size))?;
        let span = crate::kernel::byte_span(crate::kernel::DType::Uint8, &shape, &strides)?;
        let end = offset.checked_add(span)?.checked_mul(dtype.size())?;
        let is_inside = storage.address != 0 && end <= storage.bytes;
        let is_readable = numel == 0 || (is_inside && storage.address.is_multiple_of(dtype.size() as u64));
        let address = storage.address.checked_add((offset * dtype.size()) as u64)?;
        (is_readable && shape.len() == strides.len()).then_some(Self { stream, address, dtype, shape, strides })
    }

    pub(super) fn numel(&self) -> usize {
        self.shape.iter().product()
    }

    /// Each axis's size and stride, outermost first.
    pub(super) fn axes(&self) -> impl DoubleEndedIterator<Item = (usize, usize)> {
        self.shape.iter().copied().zip(self.strides.iter().copied())
    }

    pub(super) fn layout(&self, device: impl Into<Cow<'static, str>>) -> Layout {
        let dtype: &'static str = self.dtype.into();
        Layout { shape: self.shape.clone(), dtype: dtype.into(), device: device.into() }
    }
}
