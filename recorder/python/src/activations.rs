//! A module call's tensors: their statistics, their units, and the taps for their gradients.
//!
//! No lock is held while Python runs, since that may let another thread in.

use std::collections::HashMap;
use std::sync::atomic::{AtomicIsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use pyo3::prelude::*;
use pyo3::types::{PyDict, PyWeakrefReference};
use pyo3::{PyTraverseError, PyVisit, intern};
use smallvec::SmallVec;
use traintape_core::{self as core, Site, lock};
use traintape_schemas::Kind;

use crate::gradient_hooks::GradientHook;
use crate::graphs::limit_nesting;
use crate::guard::Guard;
use crate::host::{is_grad_enabled, is_plain_tensor};
use crate::measure::{Reading, Samples};
use crate::objects::attributes;
use crate::recorder::{Pass, Recorder};
use crate::views::SoleViews;

/// Bounds what is remembered of a pass with a long recurrence.
const MOST_SEEN: usize = 4096;

struct Sites {
    pass: core::Pass,
    sites: Mutex<SmallVec<[Site; 2]>>,
}

/// All the sites that one tensor fills, so that its gradient is measured once.
#[pyclass(frozen, from_py_object)]
#[derive(Clone)]
pub struct Tap(Arc<Sites>);

#[pymethods]
impl Tap {
    #[new]
    fn new(pass: &Pass) -> Self {
        Self::of(&pass.0)
    }
}

impl Tap {
    fn of(pass: &core::Pass) -> Self {
        Self(Arc::new(Sites { pass: pass.clone(), sites: Mutex::default() }))
    }
}

/// Recognises a tensor later on, and keeps nothing alive.
enum Identity {
    /// Its empty `__dict__`, which no other tensor can have. A weak reference would make `swap_tensors` fail.
    Attributes(Py<PyDict>),
    /// For a computed tensor with attributes, as a wrapper subclass has. Nobody swaps those.
    Weak(Py<PyWeakrefReference>),
}

impl Identity {
    fn of(tensor: &Bound<'_, PyAny>, attributes: Bound<'_, PyDict>) -> PyResult<Option<Self>> {
        if attributes.is_empty() {
            return Ok(Some(Self::Attributes(attributes.unbind())));
        }
        let is_computed = !tensor.getattr(intern!(tensor.py(), "grad_fn"))?.is_none();
        is_computed.then(|| Ok(Self::Weak(PyWeakrefReference::new(tensor)?.unbind()))).transpose()
    }

    fn is(&self, tensor: &Bound<'_, PyAny>, attributes: &Bound<'_, PyDict>) -> bool {
        match self {
            Self::Attributes(own) => own.is(attributes),
            Self::Weak(own) => own.bind(tensor.py()).upgrade().is_some_and(|own| own.is(tensor)),
        }
    }
}

/// A tensor that has been recorded within this outermost call. However many modules get it, it is measured once.
struct Seen {
    identity: Identity,
    version: i64,
    pass: u64,
    reading: Option<core::Reading>,
    tap: Option<Tap>,
}

/// Inference tensors keep no version, and so are measured each time.
fn version(tensor: &Bound<'_, PyAny>, requires_grad: bool) -> PyResult<Option<i64>> {
    let py = tensor.py();
    if !requires_grad && tensor.call_method0(intern!(py, "is_inference"))?.is_truthy()? {
        return Ok(None);
    }
    Ok(tensor.getattr(intern!(py, "_version")).and_then(|version| version.extract()).ok())
}

/// An input or an output of a module call.
pub struct TensorAtSite<'a, 'py> {
    pub tensor: &'a Bound<'py, PyAny>,
    pub site: Site,
    /// The axis that runs over units, where the module's class tells.
    pub unit_axis: Option<i64>,
    /// A checkpoint's recomputation is tapped, and not measured again.
    pub is_recomputed: bool,
    /// Its reading, if the caller has just taken one.
    pub known: Option<core::Reading>,
}

#[pyclass(frozen)]
pub struct Activations {
    core: Py<Recorder>,
    pub guard: Py<Guard>,
    /// The Python half, for torch ops, leaves and watched views.
    helper: Py<PyAny>,
    sole_views: Option<Py<SoleViews>>,
    /// By the address of each tensor's `__dict__`.
    seen: Mutex<HashMap<usize, Seen, foldhash::fast::RandomState>>,
    /// The backward passes that are under way.
    listeners: AtomicIsize,
}

impl Activations {
    fn measure(&self, tensor: &Bound<'_, PyAny>) -> PyResult<Option<core::Reading>> {
        let reading = match crate::measure::read(tensor) {
            None => {
                self.helper.bind(tensor.py()).call_method1(intern!(tensor.py(), "measure"), (tensor,))?.extract()?
            }
            in_place => in_place,
        };
        Ok(reading.map(|reading: Reading| reading.0))
    }

    /// Hooks a plain, computed tensor itself, which spares most tensors a Python frame and its guard.
    fn attach(own: &Py<Self>, tensor: &Bound<'_, PyAny>, pass: &core::Pass) -> PyResult<Tap> {
        let (py, this) = (tensor.py(), own.get());
        let tap = Tap::of(pass);
        let (helper, node) = (this.helper.bind(py), tensor.getattr(intern!(py, "grad_fn"))?);
        // PyTorch makes the type of extensions' nodes at its first use.
        limit_nesting(&node.get_type());
        let hooked = if !is_plain_tensor(tensor) || node.is_none() {
            None
        } else if tensor.getattr(intern!(py, "_base"))?.is_none() {
            Some((node, tensor.clone()))
        } else if let Some(base) = this.sole_views.as_ref().map_or(Ok(None), |views| views.get().base_of(tensor))? {
            Some((base.getattr(intern!(py, "grad_fn"))?, base)).inspect(|(node, _)| limit_nesting(&node.get_type()))
        } else {
            None
        };
        if let Some((node, result)) = hooked {
            let number = result.getattr(intern!(py, "output_nr"))?.extract()?;
            let hook = GradientHook::new(own.clone_ref(py), tap.clone(), number).untracked(py)?;
            node.call_method1(intern!(py, "register_prehook"), (hook,))?;
        } else {
            helper.call_method1(intern!(py, "attach"), (tensor, tap.clone()))?;
        }
        Ok(tap)
    }

    pub fn record(own: &Py<Self>, found: TensorAtSite) -> PyResult<()> {
        let this = own.get();
        let TensorAtSite { tensor, site, unit_axis, is_recomputed, known } = found;
        let (py, core, pass) = (tensor.py(), &this.core.get().0, site.pass.id());
        let requires_grad = tensor.getattr(intern!(py, "requires_grad"))?.is_truthy()?;
        let (version, attributes) = (version(tensor, requires_grad)?, attributes(tensor)?);
        let key = attributes.as_ptr().addr();
        let seen = lock(&this.seen).remove(&key);
        let is_it =
            |seen: &Seen| (Some(seen.version), seen.pass) == (version, pass) && seen.identity.is(tensor, &attributes);
        let (mut reading, mut tap) = seen.filter(is_it).map_or((known, None), |seen| (seen.reading, seen.tap));
        if reading.is_none() && !is_recomputed {
            reading = this.measure(tensor)?;
        }
        if let Some(reading) = reading.as_ref().filter(|_| !is_recomputed) {
            core.activation(&site, reading.clone());
            let axis = unit_axis.filter(|_| requires_grad && site.side == Kind::Input);
            if let Some(axis) = axis.filter(|_| core.is_rectified(&site, reading)) {
                let units = this.helper.bind(py).call_method1(intern!(py, "units"), (tensor, axis))?;
                if let Some((on, count)) = units.extract::<Option<(Samples, usize)>>()? {
                    core.units(&site, on.0, count);
                }
            }
        }
        if requires_grad && is_grad_enabled(py)? {
            let attached = tap.take().map_or_else(|| Self::attach(own, tensor, &site.pass), Ok)?;
            lock(&attached.0.sites).push(site);
            tap = Some(attached);
        }
        if lock(&this.seen).len() >= MOST_SEEN {
            this.forget();
        }
        if let Some((version, identity)) = version.zip(Identity::of(tensor, attributes)?) {
            let _replaced = lock(&this.seen).insert(key, Seen { identity, version, pass, reading, tap });
        }
        Ok(())
    }

    pub fn take(&self, Tap(tap): &Tap, gradient: &Bound<'_, PyAny>) -> PyResult<()> {
        if gradient.is_none() || self.listeners.load(Relaxed) == 0 {
            return Ok(());
        }
        let (core, has_sites) = (&self.core.get().0, !lock(&tap.sites).is_empty());
        core.reach(&tap.pass);
        if let Some(reading) = has_sites.then(|| self.measure(gradient)).transpose()?.flatten() {
            // A tensor is first one module's output and then the next one's input.
            lock(&tap.sites).iter().rev().for_each(|site| core.gradient(site, reading.clone()));
        }
        Ok(())
    }
}

#[pymethods]
impl Activations {
    #[new]
    fn new(core: Py<Recorder>, guard: Py<Guard>, helper: Py<PyAny>, sole_views: Option<Py<SoleViews>>) -> Self {
        Self { core, guard, helper, sole_views, seen: Mutex::default(), listeners: 0.into() }
    }

    fn __traverse__(&self, visit: PyVisit<'_>) -> Result<(), PyTraverseError> {
        visit.call(&self.guard).and(visit.call(&self.helper))
    }

    /// Each tensor is measured again, even if it seems to be unchanged.
    fn forget(&self) {
        let _forgotten = std::mem::take(&mut *lock(&self.seen));
    }

    /// Gradients are taken only in the program's own backward passes, and not in a gradient penalty's.
    fn listen(&self, is_listening: bool) {
        self.listeners.fetch_add(if is_listening { 1 } else { -1 }, Relaxed);
    }
}
