//! The native half of `_capture/direct_calls.py`: a module call that reports itself, without PyTorch's hooks.

use pyo3::prelude::*;
use pyo3::types::{PyDict, PyString, PyTuple};
use pyo3::{PyTraverseError, PyVisit};

use crate::calls::Calls;
use crate::guard::Guard;
use crate::objects::attributes;

/// The parts of `traintape._torch` that are about the hooks.
#[derive(FromPyObject)]
struct Torch {
    set_frame_callback: Py<PyAny>,
    #[pyo3(attribute("HOOKS_OF_A_MODULE"))]
    own_hooks: Vec<Py<PyString>>,
    #[pyo3(attribute("GLOBAL_HOOKS"))]
    global_hooks: Vec<Py<PyAny>>,
    #[pyo3(attribute("HOOKS_SHOW_KEYWORDS"))]
    hooks_show_keywords: bool,
}

#[pyclass(frozen)]
pub struct DirectCalls {
    guard: Py<Guard>,
    calls: Py<Calls>,
    /// Ends a call that is not ordinary.
    after_call: Py<PyAny>,
    torch: Torch,
}

#[pymethods]
impl DirectCalls {
    #[new]
    fn new(guard: Py<Guard>, calls: Py<Calls>, after_call: Py<PyAny>, torch: Torch) -> Self {
        Self { guard, calls, after_call, torch }
    }

    fn __traverse__(&self, visit: PyVisit<'_>) -> Result<(), PyTraverseError> {
        visit.call(&self.guard).and(visit.call(&self.calls)).and(visit.call(&self.after_call))
    }

    /// Whether the call runs under the compiler, or has other hooks, which may change what it gets and returns.
    fn needs_hooks(&self, module: &Bound<'_, PyAny>) -> PyResult<bool> {
        let py = module.py();
        let set_frame_callback = self.torch.set_frame_callback.bind(py);
        let callback = set_frame_callback.call1((py.None(),))?;
        if !callback.is_none() {
            return set_frame_callback.call1((callback,)).map(|_| true);
        }
        let Ok(own) = attributes(module) else { return Ok(true) };
        for (name, global) in self.torch.own_hooks.iter().zip(&self.torch.global_hooks) {
            if global.is_truthy(py)? || own.get_item(name)?.map_or(Ok(true), |table| table.is_truthy())? {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Begins an ordinary inner call. False for any other.
    fn begin_inner<'py>(&self, module: &Bound<'py, PyAny>, arguments: &Bound<'py, PyTuple>) -> PyResult<bool> {
        let begin = || self.calls.get().begin_inner(module, arguments);
        Ok(!self.needs_hooks(module)? && self.guard.get().run_natively(self.calls.bind(module.py()), begin)?)
    }

    fn end<'py>(
        &self,
        module: &Bound<'py, PyAny>,
        arguments: &Bound<'py, PyAny>,
        keywords: &Bound<'py, PyAny>,
        output: &Bound<'py, PyAny>,
    ) -> PyResult<()> {
        let (py, guard) = (module.py(), self.guard.get());
        // A step's rows must not depend on how its calls were seen.
        let keywords = if self.torch.hooks_show_keywords { keywords } else { &PyDict::new(py).into_any() };
        let end = || self.calls.get().end_inner(module, arguments, keywords, Some(output));
        if !guard.run_natively(self.calls.bind(py), end)? {
            guard.run(self.after_call.bind(py), &PyTuple::new(py, [module, arguments, keywords, output])?, None)?;
        }
        Ok(())
    }
}
