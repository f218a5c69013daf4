//! Reads a PyTorch CPU tensor's memory in place.
#![allow(unsafe_code)]

use pyo3::intern;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyString, PyTuple};
use strum::IntoEnumIterator;
use traintape_core::kernel::{DType, HostTensor, byte_span};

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

/// By position, which is much quicker than the general way to read a sequence.
pub fn sizes(tuple: Bound<'_, PyAny>) -> Option<Vec<usize>> {
    tuple.cast::<PyTuple>().ok()?.iter_borrowed().map(|size| size.extract().ok()).collect()
}

/// A plain, strided CPU tensor's place in its storage.
pub struct Located<'py> {
    /// Keeps the memory alive.
    storage: Bound<'py, PyAny>,
    offset: usize,
    bytes: usize,
    dtype: DType,
    shape: Vec<usize>,
    strides: Vec<usize>,
}

impl<'py> Located<'py> {
    /// `None` for every other tensor, including those that raise when asked for their memory.
    pub fn new(tensor: &Bound<'py, PyAny>) -> Option<Self> {
        let py = tensor.py();
        let torch = Torch::get(py).ok()?;
        let attribute = |name| tensor.getattr(name).ok();
        let call = |name| tensor.call_method0(name).ok();
        if !is_plain_strided(tensor, intern!(py, "is_cpu")) {
            return None;
        }
        let dtype = attribute(intern!(py, "dtype"))?;
        let dtype = torch.dtypes.iter().find(|(known, _)| dtype.is(known))?.1;
        let shape = sizes(attribute(intern!(py, "shape"))?)?;
        let strides = sizes(call(intern!(py, "stride"))?)?;
        let offset = call(intern!(py, "storage_offset"))?.extract::<usize>().ok()?.checked_mul(dtype.size())?;
        let storage = call(intern!(py, "untyped_storage"))?;
        Some(Self { storage, offset, bytes: byte_span(dtype, &shape, &strides)?, dtype, shape, strides })
    }

    /// Where the elements begin, if they all lie within the storage. Some of the calls in `new` let other
    /// threads run, which may give the tensor other memory. So the storage itself is asked, just before the
    /// read, by calls that keep the GIL.
    fn address(&self) -> Option<usize> {
        let py = self.storage.py();
        let ask = |name| self.storage.call_method0(name).ok()?.extract::<usize>().ok();
        let (start, capacity) = (ask(intern!(py, "data_ptr"))?, ask(intern!(py, "nbytes"))?);
        (start != 0 && self.offset.checked_add(self.bytes)? <= capacity).then(|| start + self.offset)
    }

    /// The tensor as the kernels read it. No Python code may run until it has been read.
    pub fn view(&self) -> Option<HostTensor<'_>> {
        let bytes = match self.bytes {
            0 => &[],
            // SAFETY: these bytes lie in a storage that `self` keeps alive. The caller holds the GIL, and
            // passes no tensor that another thread works on, so nothing resizes it meanwhile.
            length => unsafe { std::slice::from_raw_parts(self.address()? as *const u8, length) },
        };
        HostTensor::new(bytes, self.dtype, &self.shape, &self.strides)
    }

    /// The memory of a snapshot of `weight`, if it is laid out alike and apart from it.
    pub fn as_snapshot_of(&mut self, weight: &Self) -> Option<&mut [u8]> {
        let alike = (self.dtype, &self.shape, &self.strides) == (weight.dtype, &weight.shape, &weight.strides);
        let address = (alike && self.bytes > 0 && !self.storage.is(&weight.storage)).then(|| self.address())??;
        // SAFETY: as in `view`; and a snapshot is the recorder's own copy, which no other view overlaps.
        Some(unsafe { std::slice::from_raw_parts_mut(address as *mut u8, self.bytes) })
    }
}
