//! Hands events to their subscribers. An event that has none is never built.

use pyo3::prelude::*;
use pyo3::types::{PyDict, PyList, PyTuple};
use pyo3::{PyTraverseError, PyVisit, intern};

use crate::guard::Guard;

#[pyclass(frozen)]
pub struct Emitter {
    guard: Py<Guard>,
    /// A list of subscribers for each class of event.
    subscribers: Py<PyDict>,
}

#[pymethods]
impl Emitter {
    #[new]
    fn new(guard: Py<Guard>, subscribers: Py<PyDict>) -> Self {
        Self { guard, subscribers }
    }

    fn __traverse__(&self, visit: PyVisit<'_>) -> Result<(), PyTraverseError> {
        visit.call(&self.guard).and(visit.call(&self.subscribers))
    }

    /// `kind` is a named tuple's class.
    #[pyo3(signature = (kind, /, *fields, **keywords))]
    fn emit<'py>(
        &self,
        kind: &Bound<'py, PyAny>,
        fields: &Bound<'py, PyTuple>,
        keywords: Option<&Bound<'py, PyDict>>,
    ) -> PyResult<()> {
        let py = kind.py();
        let Some(subscribers) = self.subscribers.bind(py).get_item(kind)? else { return Ok(()) };
        // A copy, since a subscriber may unsubscribe.
        let subscribers = subscribers.cast::<PyList>()?.to_tuple();
        if subscribers.is_empty() {
            return Ok(());
        }
        let event = match keywords {
            // The class's own `__new__` is Python code, and is only needed to place keywords.
            None => py.get_type::<PyTuple>().call_method1(intern!(py, "__new__"), (kind, fields))?,
            Some(_) => kind.call(fields, keywords)?,
        };
        self.guard.get().deliver(&event, &subscribers)
    }
}
