//! A layer's tensors: their statistics, their units, and the hooks that take their gradients.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use tch::{TchError, Tensor};
use traintape_core::{Reading, Site, lock};

use crate::libtorch::{self, Form, Weak};
use crate::session::{Session, State, without_panics};

type Result<T> = std::result::Result<T, TchError>;

/// The gradient that has reached a leaf, if any has.
pub(crate) fn gradient(leaf: &Tensor) -> Option<Tensor> {
    leaf.f_grad().ok().filter(Tensor::defined)
}

/// A tensor to go on with in a leaf's place. A leaf outlives its graph, so hooks would pile up on it.
pub(crate) fn stand_in(tensor: &Tensor) -> Result<Option<Tensor>> {
    let is_needed = libtorch::form(tensor) == Form::Strided
        && tensor.requires_grad()
        && tensor.f_is_leaf()?
        && libtorch::is_grad_enabled();
    is_needed.then(|| tensor.f_alias()).transpose()
}

/// Bounds what is remembered of a long recurrence or evaluation.
const MOST_SEEN: usize = 4096;

/// A tensor that has been recorded. However many layers get it in a pass, it is measured once.
struct Seen {
    tensor: Weak,
    version: Option<u64>,
    pass: u64,
    reading: Reading,
    /// All the sites that it fills, if it is hooked.
    sites: Option<Arc<Mutex<Vec<Site>>>>,
}

impl Seen {
    fn is(&self, tensor: &Tensor, site: &Site) -> bool {
        let is_unchanged = self.version.is_some() && self.version == libtorch::version(tensor);
        self.tensor.is(tensor) && is_unchanged && self.pass == site.pass.id()
    }
}

#[derive(Default)]
pub(crate) struct Taps {
    /// By each tensor's identity.
    seen: HashMap<usize, Seen>,
    /// False outside the backward passes that the recorder is told of.
    is_listening: bool,
    /// A hook has nobody to return it to.
    failure: Option<TchError>,
}

impl Taps {
    pub fn begin_backward(&mut self) {
        self.seen.clear();
        self.is_listening = true;
    }

    pub fn end_backward(&mut self) -> Result<()> {
        self.is_listening = false;
        self.failure.take().map_or(Ok(()), Err)
    }
}

impl Session {
    /// Hands `take` a reading of the gradient at a computed tensor, in each recorded backward pass.
    pub fn listen(
        self: &Arc<Self>,
        tensor: &Tensor,
        take: impl Fn(&Self, Reading) + Send + Sync + 'static,
    ) -> Result<()> {
        let session = Arc::downgrade(self);
        libtorch::on_gradient(tensor, move |gradient| {
            let Some(session) = session.upgrade() else { return };
            let mut state = session.state();
            match state.taps.is_listening.then(|| without_panics(|| state.meter.tensor(gradient))) {
                Some(Ok(reading)) => take(&session, reading),
                Some(Err(error)) => state.taps.failure = Some(error),
                None => {}
            }
        })
    }

    /// Records the tensor at a site. `unit_axis` is the axis that runs over units, where that is known.
    pub fn record(
        self: &Arc<Self>,
        state: &mut State,
        site: Site,
        tensor: &Tensor,
        unit_axis: Option<i64>,
    ) -> Result<()> {
        let identity = libtorch::identity(tensor);
        let (reading, mut sites) = match state.taps.seen.remove(&identity).filter(|seen| seen.is(tensor, &site)) {
            Some(seen) => (seen.reading, seen.sites),
            None => (state.meter.tensor(tensor)?, None),
        };
        self.core.activation(&site, reading.clone());
        let has_units = tensor.requires_grad() && libtorch::form(tensor) == Form::Strided && tensor.dim() > 1;
        if let Some(axis) = unit_axis.filter(|_| has_units && self.core.is_rectified(&site, &reading)) {
            let axis = axis.rem_euclid(tensor.dim() as i64) as usize;
            self.core.units(&site, state.meter.units(tensor, axis)?, tensor.size()[axis] as usize);
        }
        if sites.is_none() && tensor.requires_grad() && !tensor.f_is_leaf()? && libtorch::is_grad_enabled() {
            let filled = sites.insert(Arc::default()).clone();
            self.listen(tensor, move |session, reading| {
                lock(&filled).iter().rev().for_each(|site| session.core.gradient(site, reading.clone()));
            })?;
        }
        let (version, pass) = (libtorch::version(tensor), site.pass.id());
        if let Some(sites) = &sites {
            lock(sites).push(site);
        }
        if state.taps.seen.len() >= MOST_SEEN {
            state.taps.seen.clear();
        }
        let seen = Weak::to_tensor(tensor).map(|tensor| (identity, Seen { tensor, version, pass, reading, sites }));
        state.taps.seen.extend(seen);
        Ok(())
    }
}
