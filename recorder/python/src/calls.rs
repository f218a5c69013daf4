//! Module calls. Most are a known layer's, with plain tensors, within another recorded call. Those
//! begin and end here alone, since Python runs slowly once a matrix product has emptied the caches.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use pyo3::prelude::*;
use pyo3::types::{PyBool, PyDict, PyFloat, PyInt, PyList, PyString, PyTuple};
use pyo3::{PyTraverseError, PyVisit, intern};
use traintape_core::Site;
use traintape_schemas::{Kind, Text};

use crate::activations::{Activations, TensorAtSite};
use crate::guard::any_holds;
use crate::host::is_plain_tensor;
use crate::measure::Reading;
use crate::objects::attributes;
use crate::recorder::Pass;

/// What the hooks need to know of a module.
#[pyclass(frozen)]
pub struct Traits {
    name: Text,
    is_selected: bool,
    has_modes: bool,
    is_compiled: bool,
    unit_axis: Option<i64>,
}

#[pymethods]
impl Traits {
    #[new]
    fn new(name: &str, is_selected: bool, has_modes: bool, is_compiled: bool, unit_axis: Option<i64>) -> Self {
        Self { name: name.into(), is_selected, has_modes, is_compiled, unit_axis }
    }
}

#[pyclass(frozen)]
pub struct Call {
    #[pyo3(get)]
    module: Py<PyAny>,
    #[pyo3(get)]
    layer: Py<PyAny>,
    traits: Py<Traits>,
    #[pyo3(get, name = "pass_")]
    pass: Py<Pass>,
    /// Which call of the layer this is in its pass; `None` if its tensors are not recorded.
    #[pyo3(get)]
    number: Option<u32>,
    #[pyo3(get)]
    inputs: usize,
    #[pyo3(get)]
    is_recomputed: bool,
    has_inner_calls: AtomicBool,
}

#[pymethods]
impl Call {
    #[getter]
    fn has_inner_calls(&self) -> bool {
        self.has_inner_calls.load(Relaxed)
    }
}

#[pyclass(frozen)]
pub struct Calls {
    activations: Py<Activations>,
    /// The calls under way, outermost first, by thread.
    stacks: Py<PyDict>,
    /// By each module's address.
    layers: Py<PyDict>,
    /// The modules that belong to no recorded model, likewise.
    foreign: Py<PyDict>,
    /// The subscribers to every call's return. While there are any, each call ends in Python.
    return_subscribers: Py<PyList>,
    thread: Py<PyAny>,
    /// Functions that all return something false unless tensors are traced, transformed or watched by a mode.
    mode_checks: Vec<Py<PyAny>>,
    graph_task: Py<PyAny>,
}

fn top<'py>(stack: &Bound<'py, PyList>) -> PyResult<Option<Bound<'py, Call>>> {
    stack.len().checked_sub(1).map(|last| Ok(stack.get_item(last)?.cast_into()?)).transpose()
}

/// Wrappers have the name of their module, and one may lie within another.
fn is_within_compiled_wrapper(stack: &Bound<'_, PyList>, name: &Text) -> PyResult<bool> {
    for call in stack.iter().rev() {
        let outer = call.cast::<Call>()?.get().traits.get();
        if outer.name != *name || outer.is_compiled {
            return Ok(outer.name == *name);
        }
    }
    Ok(false)
}

/// Collects the tensors of a value as `tensors_in` does. False unless it is made of plain tensors, tuples and numbers.
fn collect_plain<'py>(value: Bound<'py, PyAny>, depth: usize, found: &mut Vec<Bound<'py, PyAny>>) -> bool {
    if is_plain_tensor(&value) {
        found.push(value);
        return true;
    }
    match value.cast_exact::<PyTuple>() {
        Ok(items) => depth > 0 && items.iter().all(|item| collect_plain(item, depth - 1, found)),
        Err(_) => {
            value.is_none()
                || value.is_exact_instance_of::<PyBool>()
                || value.is_exact_instance_of::<PyInt>()
                || value.is_exact_instance_of::<PyFloat>()
                || value.is_exact_instance_of::<PyString>()
        }
    }
}

fn plain_tensors<'py>(mut values: impl Iterator<Item = Bound<'py, PyAny>>) -> Option<Vec<Bound<'py, PyAny>>> {
    const DEEPEST: usize = 2;
    let mut found = Vec::new();
    values.all(|value| collect_plain(value, DEEPEST, &mut found)).then_some(found)
}

fn is_training(module: &Bound<'_, PyAny>) -> PyResult<bool> {
    attributes(module)?.get_item(intern!(module.py(), "training"))?.map_or(Ok(true), |mode| mode.is_truthy())
}

impl Calls {
    fn stack<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyList>> {
        let (stacks, thread) = (self.stacks.bind(py), self.thread.bind(py).call0()?);
        if let Some(stack) = stacks.get_item(&thread)? {
            return Ok(stack.cast_into()?);
        }
        let stack = PyList::empty(py);
        stacks.set_item(thread, &stack).map(|()| stack)
    }

    fn is_ordinary(&self, py: Python<'_>) -> PyResult<bool> {
        Ok(!any_holds(py, &self.mode_checks)? && self.graph_task.bind(py).call0()?.extract::<i64>()? == -1)
    }

    fn record_tensor(
        &self,
        call: &Call,
        side: Kind,
        index: usize,
        tensor: &Bound<'_, PyAny>,
        known: Option<Reading>,
    ) -> PyResult<()> {
        let (Some(number), traits) = (call.number, call.traits.get()) else { return Ok(()) };
        let site = Site {
            pass: call.pass.get().0.clone(),
            side,
            name: traits.name.clone(),
            call: number,
            index: index as u32,
        };
        let (unit_axis, is_recomputed, known) = (traits.unit_axis, call.is_recomputed, known.map(|known| known.0));
        Activations::record(&self.activations, TensorAtSite { tensor, site, unit_axis, is_recomputed, known })
    }
}

#[pymethods]
impl Calls {
    #[new]
    fn new(
        activations: Py<Activations>,
        stacks: Py<PyDict>,
        modules: (Py<PyDict>, Py<PyDict>),
        return_subscribers: Py<PyList>,
        thread: Py<PyAny>,
        mode_checks: Vec<Py<PyAny>>,
        graph_task: Py<PyAny>,
    ) -> Self {
        let (layers, foreign) = modules;
        Self { activations, stacks, layers, foreign, return_subscribers, thread, mode_checks, graph_task }
    }

    fn __traverse__(&self, visit: PyVisit<'_>) -> Result<(), PyTraverseError> {
        visit.call(&self.activations).and(visit.call(&self.foreign))?;
        visit.call(&self.stacks).and(visit.call(&self.layers)).and(visit.call(&self.return_subscribers))
    }

    /// Puts a call on this thread's stack, and records its inputs: now, since an in-place layer
    /// overwrites them. `known` is a reading of the first that has just been taken.
    fn begin<'py>(
        &self,
        module: Bound<'py, PyAny>,
        layer: Bound<'py, PyAny>,
        pass: Py<Pass>,
        inputs: Vec<Bound<'py, PyAny>>,
        is_recomputed: bool,
        mut known: Option<Reading>,
    ) -> PyResult<()> {
        let py = module.py();
        let stack = &self.stack(py)?;
        let traits = layer.getattr(intern!(py, "traits"))?.cast_into::<Traits>()?;
        let (caller, own, within) = (top(stack)?, traits.get(), &pass.get().0);
        let caller = caller.as_ref().map(Bound::get);
        // A compiled module's wrapper has recorded the call in its place.
        let is_stood_in_for = is_within_compiled_wrapper(stack, &own.name)?;
        let is_recorded = own.is_selected && within.is_detailed() && !is_stood_in_for;
        let number = is_recorded.then(|| within.count_call(&own.name, is_recomputed));
        caller.inspect(|caller| caller.has_inner_calls.store(true, Relaxed));
        if own.has_modes && !is_recomputed {
            let training = is_training(&module)?;
            let outer = caller.map(|caller| is_training(caller.module.bind(py))).transpose()?;
            within.note_mode(&own.name, training, outer == Some(!training));
        }
        let (module, layer, traits) = (module.unbind(), layer.unbind(), traits.unbind());
        let call = Call {
            module,
            layer,
            traits,
            pass,
            number,
            inputs: inputs.len(),
            is_recomputed,
            has_inner_calls: false.into(),
        };
        let call = Bound::new(py, call)?;
        stack.append(&call)?;
        inputs
            .iter()
            .enumerate()
            .try_for_each(|(index, input)| self.record_tensor(call.get(), Kind::Input, index, input, known.take()))
    }

    /// Records a call's outputs, or those of its inputs that came by keyword.
    fn record(&self, call: &Call, tensors: Vec<Bound<'_, PyAny>>, are_outputs: bool) -> PyResult<()> {
        let (side, first) = if are_outputs { (Kind::Output, 0) } else { (Kind::Input, call.inputs) };
        tensors.iter().zip(first..).try_for_each(|(tensor, index)| self.record_tensor(call, side, index, tensor, None))
    }

    /// Begins an ordinary inner call. False for any other.
    pub fn begin_inner<'py>(&self, module: &Bound<'py, PyAny>, arguments: &Bound<'py, PyTuple>) -> PyResult<bool> {
        let (py, address) = (module.py(), module.as_ptr().addr());
        let stack = self.stack(py)?;
        let Some(caller) = top(&stack)? else { return Ok(false) };
        let Some(layer) = self.layers.bind(py).get_item(address)? else {
            return self.foreign.bind(py).contains(address);
        };
        let Some(inputs) = plain_tensors(arguments.iter()) else { return Ok(false) };
        let is_outermost_again = stack.get_item(0)?.cast::<Call>()?.get().module.is(module);
        if is_outermost_again || !self.is_ordinary(py)? {
            return Ok(false);
        }
        self.begin(module.clone(), layer, caller.get().pass.clone_ref(py), inputs, false, None).map(|()| true)
    }

    /// Ends an ordinary inner call. False for any other. After an exception PyTorch's hook gets no `output`,
    /// and none either where PyTorch shows no `keywords`.
    #[pyo3(signature = (module, _arguments, keywords, output = None))]
    pub fn end_inner<'py>(
        &self,
        module: &Bound<'py, PyAny>,
        _arguments: &Bound<'py, PyAny>,
        keywords: &Bound<'py, PyAny>,
        output: Option<&Bound<'py, PyAny>>,
    ) -> PyResult<bool> {
        let stack = self.stack(module.py())?;
        let (Some(call), Some(output)) = (top(&stack)?, output) else { return Ok(false) };
        let call = call.get();
        if !call.module.is(module) {
            // A foreign module is on no stack.
            return Ok(stack.iter().all(|call| call.cast::<Call>().is_ok_and(|call| !call.get().module.is(module))));
        }
        let keywords =
            keywords.cast_exact::<PyDict>().ok().and_then(|own| plain_tensors(own.iter().map(|entry| entry.1)));
        let (Some(keywords), Some(outputs)) = (keywords, plain_tensors([output.clone()].into_iter())) else {
            return Ok(false);
        };
        if stack.len() == 1 || call.traits.get().is_compiled || !self.return_subscribers.bind(module.py()).is_empty() {
            return Ok(false);
        }
        stack.del_item(stack.len() - 1)?;
        self.record(call, keywords, false).and_then(|()| self.record(call, outputs, true)).map(|()| true)
    }
}
