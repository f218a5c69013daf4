//! Looks at the program's objects without running any of their code.

use pyo3::exceptions::PyAttributeError;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyDict, PyList, PyString, PyType};
use pyo3::{ffi, intern};

fn own_dict<'py>(object: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyAny>> {
    static GET: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
    let py = object.py();
    let get = GET.get_or_try_init(py, || py.get_type::<PyAny>().getattr("__getattribute__").map(Bound::unbind))?;
    get.bind(py).call1((object, intern!(py, "__dict__")))
}

/// The `__dict__` of a tensor, a module or an optimizer, whatever its class does about attributes.
#[allow(unsafe_code)]
pub fn attributes<'py>(object: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyDict>> {
    // SAFETY: it takes any object, and returns a new reference, or null with an exception set.
    let found = unsafe {
        Bound::from_owned_ptr_or_err(object.py(), ffi::PyObject_GenericGetDict(object.as_ptr(), std::ptr::null_mut()))
    };
    Ok(found?.cast_into()?)
}

/// Like `attributes`, for any object. One without a `__dict__` gets an empty one.
#[pyfunction(name = "attributes")]
pub fn attributes_or_empty<'py>(object: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyAny>> {
    let py = object.py();
    match own_dict(object) {
        Err(error) if error.is_instance_of::<PyAttributeError>(py) => Ok(PyDict::new(py).into_any()),
        found => found,
    }
}

/// An entry that must be there.
pub fn entry<'py>(dict: &Bound<'py, PyDict>, name: &Bound<'py, PyString>) -> PyResult<Bound<'py, PyAny>> {
    dict.get_item(name)?.ok_or_else(|| pyo3::exceptions::PyKeyError::new_err(name.clone().unbind()))
}

/// The live objects of a class. No other thread may run while the list of all objects exists: one that is
/// building a tuple fails if anything else refers to that.
#[pyfunction]
pub fn instances<'py>(kind: &Bound<'py, PyType>) -> PyResult<Vec<Bound<'py, PyAny>>> {
    let everything = kind.py().import("gc")?.call_method0("get_objects")?.cast_into::<PyList>()?;
    Ok(everything.iter().filter(|object| object.get_type().is_subclass(kind).unwrap_or(false)).collect())
}
