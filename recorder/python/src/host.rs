//! Reads a PyTorch CPU tensor's memory in place.
#![allow(unsafe_code)]

use pyo3::intern;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::PyString;
use strum::IntoEnumIterator;
use traintape_core::kernel::{DType, HostTensor, byte_span};

use crate::strided::Strided;

/// The objects of `torch` that a tensor's properties are compared with.
struct Torch {
    plain_types: [Py<PyAny>; 2],
    strided: Py<PyAny>,
    is_grad_enabled: Py<PyAny>,
    dtypes: Vec<(Py<PyAny>, DType)>,
}

impl Torch {
    fn get(py: Python<'_>) -> PyResult<&Self> {
        static TORCH: PyOnceLock<Torch> = PyOnceLock::new();
        TORCH.get_or_try_init(py, || {
            let torch = py.import("torch")?;
            let known = |dtype: DType| Some((torch.getattr(<&str>::from(dtype)).ok()?.unbind(), dtype));
            Ok(Self {
                plain_types: [torch.getattr("Tensor")?.unbind(), torch.getattr("nn")?.getattr("Parameter")?.unbind()],
                strided: torch.getattr("strided")?.unbind(),
                is_grad_enabled: torch.getattr("is_grad_enabled")?.unbind(),
                dtypes: DType::iter().filter_map(known).collect(),
            })
        })
    }
}

/// Whether it is a tensor or a parameter, and of no subclass.
pub fn is_plain_tensor(object: &Bound<'_, PyAny>) -> bool {
    Torch::get(object.py()).is_ok_and(|torch| torch.plain_types.iter().any(|plain| object.get_type().is(plain)))
}

/// Unlike `isinstance`, it never asks the object for its `__class__`.
#[pyfunction]
pub fn is_tensor(object: &Bound<'_, PyAny>) -> PyResult<bool> {
    let [tensor, _] = &Torch::get(object.py())?.plain_types;
    object.get_type().is_subclass(tensor.bind(object.py()))
}

pub fn is_grad_enabled(py: Python<'_>) -> PyResult<bool> {
    Torch::get(py)?.is_grad_enabled.bind(py).call0()?.is_truthy()
}

/// Whether a tensor's memory holds its values as its strides say. `is_there` is an attribute such as `is_cpu`.
pub fn is_plain_strided(tensor: &Bound<'_, PyAny>, is_there: &Bound<'_, PyString>) -> bool {
    let py = tensor.py();
    let check = || -> PyResult<bool> {
        Ok(tensor.getattr(is_there)?.is_truthy()?
            && tensor.getattr(intern!(py, "layout"))?.is(&Torch::get(py)?.strided)
            && !tensor.getattr(intern!(py, "is_nested"))?.is_truthy()?
            && !tensor.call_method0(intern!(py, "is_neg"))?.is_truthy()?)
    };
    is_plain_tensor(tensor) && check().unwrap_or(false)
}

/// A plain, strided CPU tensor.
pub struct Located<'py> {
    tensor: Strided<'py, DType>,
    /// From its first element to the end of its last.
    bytes: usize,
}

impl<'py> Located<'py> {
    pub fn new(tensor: &Bound<'py, PyAny>) -> Option<Self> {
        let py = tensor.py();
        let tensor = Strided::new(tensor, intern!(py, "is_cpu"), &Torch::get(py).ok()?.dtypes)?;
        Some(Self { bytes: byte_span(tensor.dtype, &tensor.shape, &tensor.strides)?, tensor })
    }

    /// Where the elements begin, if they all lie within the storage.
    fn address(&self) -> Option<usize> {
        let size = self.tensor.dtype.size();
        let ((start, capacity), offset) = (self.tensor.storage(size)?, self.tensor.offset.checked_mul(size)?);
        (start != 0 && offset.checked_add(self.bytes)? <= capacity).then(|| start + offset)
    }

    /// The tensor as the kernels read it. No Python code may run until it has been read.
    pub fn view(&self) -> Option<HostTensor<'_>> {
        let bytes = match self.bytes {
            0 => &[],
            // SAFETY: these bytes lie in a storage that `self` keeps alive. The caller holds the GIL, and
            // passes no tensor that another thread works on, so nothing resizes it meanwhile.
            length => unsafe { std::slice::from_raw_parts(self.address()? as *const u8, length) },
        };
        HostTensor::new(bytes, self.tensor.dtype, &self.tensor.shape, &self.tensor.strides)
    }

    /// The memory of a snapshot of `weight`, if it is laid out alike and apart from it.
    pub fn as_snapshot_of(&mut self, weight: &Self) -> Option<&mut [u8]> {
        let (own, other) = (&self.tensor, &weight.tensor);
        let alike = (own.dtype, &own.shape, &own.strides) == (other.dtype, &other.shape, &other.strides);
        let address = (alike && self.bytes > 0).then(|| self.address())??;
        let is_apart = address.abs_diff(weight.address()?) >= self.bytes;
        // SAFETY: as in `view`; and a snapshot is the recorder's own copy, which no other view overlaps.
        is_apart.then(|| unsafe { std::slice::from_raw_parts_mut(address as *mut u8, self.bytes) })
    }
}
