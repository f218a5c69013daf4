//! Asks PyTorch's stable C interface where a tensor's elements lie. That is several times as quick as asking through
//! Python, and possible from PyTorch 2.14 on. The functions are looked up at run time, so nothing links libtorch.
#![allow(unsafe_code)]

use std::ffi::c_void;
use std::marker::PhantomData;
use std::path::PathBuf;
use std::ptr::{null, null_mut};

use libloading::Library;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;

use crate::strided::Sizes;

/// Each takes an object, writes its answer, and returns 0 if it has one.
type Ask<T> = unsafe extern "C" fn(*mut c_void, *mut T) -> i32;

/// As `torch/csrc/stable/c/shim.h` and `torch/csrc/inductor/aoti_torch/c/shim.h` declare them.
struct Functions {
    from_python: Ask<*mut c_void>,
    delete: unsafe extern "C" fn(*mut c_void) -> i32,
    dimensions: Ask<i64>,
    sizes: Ask<*const i64>,
    strides: Ask<*const i64>,
    dtype: Ask<i32>,
    storage_offset: Ask<i64>,
    storage_bytes: Ask<i64>,
    first_element: Ask<*mut c_void>,
    _library: Library,
}

impl Functions {
    fn find(py: Python<'_>) -> Option<Self> {
        let path: PathBuf = py.import("torch._C").ok()?.getattr("__file__").ok()?.extract().ok()?;
        // SAFETY: the library is loaded already, and the interface's signatures never change.
        unsafe {
            let library = Library::new(path).ok()?;
            Some(Self {
                from_python: *library.get(b"torch_tensor_from_pyobject").ok()?,
                delete: *library.get(b"aoti_torch_delete_tensor_object").ok()?,
                dimensions: *library.get(b"aoti_torch_get_dim").ok()?,
                sizes: *library.get(b"aoti_torch_get_sizes").ok()?,
                strides: *library.get(b"aoti_torch_get_strides").ok()?,
                dtype: *library.get(b"aoti_torch_get_dtype").ok()?,
                storage_offset: *library.get(b"aoti_torch_get_storage_offset").ok()?,
                storage_bytes: *library.get(b"aoti_torch_get_storage_size").ok()?,
                first_element: *library.get(b"aoti_torch_get_data_ptr").ok()?,
                _library: library,
            })
        }
    }
}

/// A reference to a tensor. No method lets another Python thread run.
pub struct Handle<'py> {
    functions: &'static Functions,
    raw: *mut c_void,
    dtype: i32,
    _gil: PhantomData<Python<'py>>,
}

impl<'py> Handle<'py> {
    /// `None` if this PyTorch lacks the interface. `tensor` must be of no subclass, whose code could run.
    pub fn of(tensor: &Bound<'py, PyAny>) -> Option<Self> {
        static FUNCTIONS: PyOnceLock<Option<Functions>> = PyOnceLock::new();
        let functions = FUNCTIONS.get_or_init(tensor.py(), || Functions::find(tensor.py())).as_ref()?;
        let mut raw = null_mut();
        // SAFETY: it checks the object's type, and the GIL is held.
        let status = unsafe { (functions.from_python)(tensor.as_ptr().cast(), &raw mut raw) };
        let mut handle = (status == 0).then(|| Self { functions, raw, dtype: 0, _gil: PhantomData })?;
        handle.dtype = handle.ask(functions.dtype, 0)?;
        Some(handle)
    }

    fn ask<T>(&self, function: Ask<T>, mut answer: T) -> Option<T> {
        // SAFETY: the handle is alive, and `T` is the type that the function writes.
        (unsafe { function(self.raw, &raw mut answer) } == 0).then_some(answer)
    }

    fn count(&self, function: Ask<i64>) -> Option<usize> {
        self.ask(function, 0)?.try_into().ok()
    }

    /// The shape, the strides and the offset in the storage.
    pub fn geometry(&self) -> Option<(Sizes, Sizes, usize)> {
        let functions = self.functions;
        let dimensions = self.count(functions.dimensions)?;
        let for_each_axis = |function: Ask<*const i64>| {
            let numbers = self.ask(function, null())?;
            // SAFETY: the tensor has a size and a stride for each axis.
            (0..dimensions).map(|axis| unsafe { *numbers.add(axis) }.try_into().ok()).collect::<Option<_>>()
        };
        Some((
            for_each_axis(functions.sizes)?,
            for_each_axis(functions.strides)?,
            self.count(functions.storage_offset)?,
        ))
    }

    /// The start and the length of its storage now. `None` if it has none, or has been cast meanwhile.
    pub fn storage(&self, element_bytes: usize) -> Option<(usize, usize)> {
        let functions = self.functions;
        self.ask(functions.dtype, 0).filter(|dtype| *dtype == self.dtype)?;
        let offset = self.count(functions.storage_offset)?.checked_mul(element_bytes)?;
        let first = self.ask(functions.first_element, null_mut())?.expose_provenance();
        // An empty tensor has no first element, wherever it lies.
        Some((first.saturating_sub(offset), self.count(functions.storage_bytes)?))
    }
}

impl Drop for Handle<'_> {
    fn drop(&mut self) {
        // SAFETY: the handle is ours, and is not used again.
        unsafe { (self.functions.delete)(self.raw) };
    }
}
