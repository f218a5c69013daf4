//! The hooks on autograd nodes that take gradients, without any Python code.

use pyo3::prelude::*;
use pyo3::{PyTraverseError, PyVisit, ffi};

use crate::activations::{Activations, Tap};

/// Hides an object from Python's collector. A deep model has thousands of hooks, which live for a whole step. The
/// collector would take them for long-lived, and go through all of the program's objects every few dozen steps.
#[allow(unsafe_code)]
fn untrack(object: &Bound<'_, PyAny>) {
    // SAFETY: the object is of a type that the collector knows, and such an object need not be tracked.
    unsafe {
        if ffi::PyObject_GC_IsTracked(object.as_ptr()) != 0 {
            ffi::PyObject_GC_UnTrack(object.as_ptr().cast());
        }
    }
}

/// Takes the gradient of a node's output with this number. Nothing that it refers to leads back to a graph.
#[pyclass(frozen)]
pub struct GradientHook {
    activations: Py<Activations>,
    tap: Tap,
    number: usize,
}

impl GradientHook {
    pub fn untracked(self, py: Python<'_>) -> PyResult<Bound<'_, PyAny>> {
        Bound::new(py, self).map(Bound::into_any).inspect(untrack)
    }
}

#[pymethods]
impl GradientHook {
    #[new]
    pub fn new(activations: Py<Activations>, tap: Tap, number: usize) -> Self {
        Self { activations, tap, number }
    }

    fn __call__(&self, gradients: &Bound<'_, PyAny>) -> PyResult<()> {
        let activations = self.activations.bind(gradients.py());
        let take = || activations.get().take(&self.tap, &gradients.get_item(self.number)?).map(|()| true);
        activations.get().guard.get().run_natively(activations, take).map(drop)
    }
}

/// Stands in for the Python function that puts a hook into a node's table, and makes a handle to remove it by.
/// A [`GradientHook`] is never removed, and needs no handle.
#[pyclass(frozen)]
pub struct HookRegistrar {
    original: Py<PyAny>,
    /// Makes a dict that later hooks' handles can refer to weakly.
    new_table: Py<PyAny>,
    /// Before Python 3.14, a dict has itself tracked again when it gets a hook of the program's.
    may_untrack: bool,
}

#[pymethods]
impl HookRegistrar {
    #[new]
    fn new(py: Python<'_>, original: Py<PyAny>, new_table: Py<PyAny>) -> Self {
        Self { original, new_table, may_untrack: py.version_info() < (3, 14) }
    }

    fn __traverse__(&self, visit: PyVisit<'_>) -> Result<(), PyTraverseError> {
        visit.call(&self.original).and(visit.call(&self.new_table))
    }

    fn __call__<'py>(&self, table: &Bound<'py, PyAny>, hook: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyAny>> {
        let py = table.py();
        if !(table.is_none() && hook.is_exact_instance_of::<GradientHook>()) {
            return self.original.bind(py).call1((table, hook));
        }
        let table = self.new_table.bind(py).call0()?;
        // Handles number their hooks from 0.
        table.set_item(-1, hook)?;
        if self.may_untrack {
            untrack(&table);
        }
        Ok((table, py.None()).into_pyobject(py)?.into_any())
    }
}
