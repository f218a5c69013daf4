//! Runs the checks on a batch, and stores what they measure in the trace.

use tch::Tensor;
use traintape_schemas::name;
use traintape_schemas::probe::Probe;

use super::{Check, check_batch_independence, check_gradient_flow};
use crate::session::without_panics;
use crate::{Error, Recorder};

impl Recorder {
    /// Runs [`check_gradient_flow`] and [`check_batch_independence`] on a batch, and stores their
    /// measurements in the trace. The next backward pass adds which variables it reaches.
    pub fn probe(&self, forward: impl Fn(&[Tensor], bool) -> Vec<Tensor>, inputs: &[&Tensor]) {
        let Some(stores) = self.session.observe(|state| Ok(state.variables.stores())) else { return };
        let stores: Vec<_> = stores.iter().collect();
        // tch's own `no_grad` would leave gradients off after a panic.
        let _mode = tch::no_grad_guard();
        let guarded = |check: &dyn Fn() -> Result<Check, Error>| match self.session.strict {
            true => check(),
            false => without_panics(|| Ok(check()))?,
        };
        let checks = [
            (name::GRADIENT_FLOW, guarded(&|| check_gradient_flow(&stores, &forward, inputs))),
            (name::BATCH_INDEPENDENCE, guarded(&|| check_batch_independence(&stores, &forward, inputs, 0))),
        ];
        for (name, check) in checks {
            let result = match check {
                Ok(check) => Probe::measured(check.measurements),
                Err(Error::Check(reason)) => Probe::skipped(reason),
                Err(_) => Probe::skipped("an operation of the check failed in libtorch"),
            };
            self.session.core.probe(name, &result);
        }
        self.session.state().is_probing = true;
    }
}
