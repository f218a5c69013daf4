//! The one way into the recorder's Python code: it takes the recording's lock, hides the recorder from PyTorch's
//! compiler and overrides, and keeps its errors out of training. It runs some thirty times per step, so it is native.

use std::cell::Cell;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Instant;

use pyo3::exceptions::PyException;
use pyo3::panic::PanicException;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyList, PyTuple};
use pyo3::{PyTraverseError, PyVisit, intern};

use crate::recorder::Recorder;

/// In seconds. An observer may run the user's logger, which may wait for the thread that waits for the lock.
const LONGEST_WAIT: u32 = 10;

thread_local! {
    /// The address of the guard that this thread is inside of, or 0.
    static ENTERED: Cell<usize> = const { Cell::new(0) };
    static IS_TIMED: Cell<bool> = const { Cell::new(false) };
}

/// The parts of `traintape._torch` that the guard needs.
#[derive(FromPyObject)]
struct Torch {
    set_frame_callback: Py<PyAny>,
    without_overrides: Py<PyAny>,
    has_function_mode: Py<PyAny>,
    is_symbolic: Py<PyAny>,
    #[pyo3(attribute("SYMBOLIC_HINTS"))]
    symbolic_hints: Vec<Py<PyAny>>,
}

/// Whether any of these functions returns something true.
pub fn any_holds(py: Python<'_>, checks: &[Py<PyAny>]) -> PyResult<bool> {
    for check in checks {
        if check.bind(py).call0()?.is_truthy()? {
            return Ok(true);
        }
    }
    Ok(false)
}

/// PyO3 resumes a panic that it meets as a Python exception. This makes an exception of it again.
fn without_unwinding<T>(work: impl FnOnce() -> PyResult<T>) -> PyResult<T> {
    catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(|panic| {
        let message = panic.downcast_ref::<String>().map(String::as_str).or_else(|| panic.downcast_ref().copied());
        Err(PanicException::new_err(message.unwrap_or("the native code panicked").to_owned()))
    })
}

#[pyclass(frozen)]
pub struct Guard {
    is_active: AtomicBool,
    core: Py<Recorder>,
    /// The Python half, with the methods `is_paused` and `absorbs`.
    policy: Py<PyAny>,
    /// Empty unless some thread has paused recording.
    pauses: Py<PyList>,
    /// A `threading.RLock`.
    lock: Py<PyAny>,
    torch: Torch,
}

impl Guard {
    fn address(&self) -> usize {
        std::ptr::from_ref(self).addr()
    }

    fn is_recording(&self, py: Python<'_>) -> PyResult<bool> {
        let is_paused = || self.policy.bind(py).call_method0(intern!(py, "is_paused"))?.is_truthy();
        Ok(self.is_active.load(Relaxed) && (self.pauses.bind(py).is_empty() || !is_paused()?))
    }

    /// Counts the work as the recorder's own time, unless it lies within other such work.
    fn timed<T>(&self, work: impl FnOnce() -> PyResult<T>) -> PyResult<T> {
        let began = (!IS_TIMED.replace(true)).then(Instant::now);
        let result = without_unwinding(work);
        if let Some(began) = began {
            IS_TIMED.set(false);
            self.core.get().0.add_own_time(began.elapsed());
        }
        result
    }

    /// Does some work for `observer`. `None` if it failed, and the policy lets training go on.
    fn attempt<T>(&self, observer: &Bound<'_, PyAny>, work: impl FnOnce() -> PyResult<T>) -> PyResult<Option<T>> {
        let py = observer.py();
        self.timed(work).map(Some).or_else(|error| {
            let absorbs = self.policy.bind(py).call_method1(intern!(py, "absorbs"), (observer, error.value(py)))?;
            if absorbs.is_truthy()? { Ok(None) } else { Err(error) }
        })
    }

    fn without_overrides<T>(&self, py: Python<'_>, work: impl FnOnce() -> PyResult<T>) -> PyResult<T> {
        let switch = self.torch.without_overrides.bind(py).call0()?;
        switch.call_method0(intern!(py, "__enter__"))?;
        let result = without_unwinding(work);
        switch.call_method1(intern!(py, "__exit__"), (py.None(), py.None(), py.None()))?;
        result
    }

    fn while_locked<T>(&self, py: Python<'_>, work: impl FnOnce() -> PyResult<Option<T>>) -> PyResult<Option<T>> {
        let lock = self.lock.bind(py);
        if !lock.call_method1(intern!(py, "acquire"), (true, LONGEST_WAIT))?.is_truthy()? {
            return Ok(None);
        }
        let outer = ENTERED.replace(self.address());
        let result = without_unwinding(work);
        ENTERED.set(outer);
        lock.call_method0(intern!(py, "release"))?;
        result
    }

    /// Does `work` inside the guard. `None` if the recording has ended, or if tensors are being traced.
    fn enter<T>(&self, py: Python<'_>, work: impl FnOnce() -> PyResult<T>) -> PyResult<Option<T>> {
        // Between two compiled regions, the compiler would otherwise compile the recorder's code.
        let set_frame_callback = self.torch.set_frame_callback.bind(py);
        let callback = set_frame_callback.call1((py.None(),))?;
        let result = self.while_locked(py, || {
            let is_symbolic =
                any_holds(py, &self.torch.symbolic_hints)? && self.torch.is_symbolic.bind(py).call0()?.is_truthy()?;
            (self.is_active.load(Relaxed) && !is_symbolic).then(|| self.without_overrides(py, work)).transpose()
        });
        set_frame_callback.call1((callback,))?;
        result
    }

    /// Does native work for `observer`, which needs no lock and which the compiler cannot see. False if the work
    /// declines by returning that.
    pub fn run_natively(&self, observer: &Bound<'_, PyAny>, work: impl FnOnce() -> PyResult<bool>) -> PyResult<bool> {
        let py = observer.py();
        let guarded = || {
            let has_function_mode = self.torch.has_function_mode.bind(py).call0()?.is_truthy()?;
            if has_function_mode { self.without_overrides(py, work) } else { work() }
        };
        Ok(!self.is_recording(py)? || self.attempt(observer, guarded)? != Some(false))
    }

    /// Calls each subscriber with the event. An error that the policy does not absorb is raised after the last one.
    pub fn deliver(&self, event: &Bound<'_, PyAny>, subscribers: &Bound<'_, PyTuple>) -> PyResult<()> {
        let py = event.py();
        let call_each = || {
            let mut first_error = None;
            for subscriber in subscribers {
                match self.attempt(&subscriber, || subscriber.call1((event,))) {
                    Err(error) if error.is_instance_of::<PyException>(py) => first_error = first_error.or(Some(error)),
                    Err(interrupt) => return Err(interrupt),
                    Ok(_) => {}
                }
            }
            first_error.map_or(Ok(()), Err)
        };
        if !self.is_recording(py)? {
            Ok(())
        } else if ENTERED.get() == self.address() {
            call_each()
        } else {
            self.enter(py, call_each).map(drop)
        }
    }
}

#[pymethods]
impl Guard {
    #[new]
    fn new(core: Py<Recorder>, policy: Py<PyAny>, pauses: Py<PyList>, lock: Py<PyAny>, torch: Torch) -> Self {
        Self { is_active: true.into(), core, policy, pauses, lock, torch }
    }

    fn __traverse__(&self, visit: PyVisit<'_>) -> Result<(), PyTraverseError> {
        visit.call(&self.policy)
    }

    /// From now on, no observer runs.
    fn deactivate(&self) {
        self.is_active.store(false, Relaxed);
    }

    /// Calls `observer` inside the guard. `None` if it failed, or if nothing is being recorded now.
    #[pyo3(signature = (observer, /, *arguments, **keywords))]
    pub fn run<'py>(
        &self,
        observer: &Bound<'py, PyAny>,
        arguments: &Bound<'py, PyTuple>,
        keywords: Option<&Bound<'py, PyDict>>,
    ) -> PyResult<Option<Bound<'py, PyAny>>> {
        let py = observer.py();
        if !self.is_recording(py)? {
            return Ok(None);
        }
        self.attempt(observer, || self.enter(py, || observer.call(arguments, keywords))).map(Option::flatten)
    }
}

/// Guards a native function, which needs no lock and which the compiler cannot see.
#[pyclass(frozen)]
pub struct NativeHook {
    guard: Py<Guard>,
    native: Py<PyAny>,
    /// Runs inside the guard for the calls that `native` declines by returning something false.
    fallback: Option<Py<PyAny>>,
}

#[pymethods]
impl NativeHook {
    #[new]
    fn new(guard: Py<Guard>, native: Py<PyAny>, fallback: Option<Py<PyAny>>) -> Self {
        Self { guard, native, fallback }
    }

    fn __traverse__(&self, visit: PyVisit<'_>) -> Result<(), PyTraverseError> {
        visit.call(&self.guard).and(visit.call(&self.native)).and(visit.call(&self.fallback))
    }

    #[pyo3(signature = (*arguments))]
    fn __call__(&self, arguments: &Bound<'_, PyTuple>) -> PyResult<()> {
        let py = arguments.py();
        let (guard, native) = (self.guard.get(), self.native.bind(py));
        match (guard.run_natively(native, || native.call1(arguments)?.is_truthy())?, &self.fallback) {
            (false, Some(fallback)) => guard.run(fallback.bind(py), arguments, None).map(drop),
            _ => Ok(()),
        }
    }
}
