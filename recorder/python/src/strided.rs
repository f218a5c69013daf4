//! Where a plain, strided tensor's elements lie, on any device.

use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyString, PyTuple};
use smallvec::SmallVec;

use crate::host::is_plain_strided;
use crate::stable_abi::Handle;

/// A number for each axis.
pub type Sizes = SmallVec<[usize; 4]>;

/// Keeps the memory alive, and tells where it is.
enum Owner<'py> {
    Tensor(Handle<'py>),
    Storage(Bound<'py, PyAny>),
}

pub struct Strided<'py, D> {
    pub dtype: D,
    pub shape: Sizes,
    /// In elements, as is the offset in the storage.
    pub strides: Sizes,
    pub offset: usize,
    owner: Owner<'py>,
}

/// By position, which is much quicker than the general way to read a sequence.
fn sizes(tuple: Bound<'_, PyAny>) -> Option<Sizes> {
    tuple.cast::<PyTuple>().ok()?.iter_borrowed().map(|size| size.extract().ok()).collect()
}

impl<'py, D: Copy> Strided<'py, D> {
    /// `is_there` is an attribute such as `is_cpu`, and `dtypes` pairs PyTorch's with a kernel's. `None` for every
    /// other tensor, including those that raise when asked for their memory.
    pub fn new(tensor: &Bound<'py, PyAny>, is_there: &Bound<'_, PyString>, dtypes: &[(Py<PyAny>, D)]) -> Option<Self> {
        let py = tensor.py();
        let dtype = is_plain_strided(tensor, is_there).then(|| tensor.getattr(intern!(py, "dtype")).ok())??;
        let dtype = dtypes.iter().find(|(known, _)| dtype.is(known))?.1;
        if let Some(handle) = Handle::of(tensor) {
            let (shape, strides, offset) = handle.geometry()?;
            return Some(Self { dtype, shape, strides, offset, owner: Owner::Tensor(handle) });
        }
        let call = |name| tensor.call_method0(name).ok();
        Some(Self {
            dtype,
            shape: sizes(tensor.getattr(intern!(py, "shape")).ok()?)?,
            strides: sizes(call(intern!(py, "stride"))?)?,
            offset: call(intern!(py, "storage_offset"))?.extract().ok()?,
            owner: Owner::Storage(call(intern!(py, "untyped_storage"))?),
        })
    }

    /// The storage's start and length. Some of the calls in `new` let other threads run, which may give the tensor
    /// other memory. So this is asked just before the read, by calls that keep the GIL.
    pub fn storage(&self, element_bytes: usize) -> Option<(usize, usize)> {
        match &self.owner {
            Owner::Tensor(handle) => handle.storage(element_bytes),
            Owner::Storage(storage) => {
                let ask = |name| storage.call_method0(name).ok()?.extract().ok();
                Some((ask(intern!(storage.py(), "data_ptr"))?, ask(intern!(storage.py(), "nbytes"))?))
            }
        }
    }
}
