//! Runs the checks on a batch, and stores what they find in the trace.

use tch::Tensor;
use traintape_schemas::detail::Probe;
use traintape_schemas::name;

use super::{Check, check_batch_independence, check_gradient_flow};
use crate::session::without_panics;
use crate::{Error, Recorder};

impl Recorder {
    /// Runs [`check_gradient_flow`] and [`check_batch_independence`] on a batch, and stores their
    /// results in the trace. The next backward pass adds which variables it reaches.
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
                Ok(check) => {
                    let layers = check.culprits().iter().filter(|culprit| !culprit.contains(['[', '('])).cloned();
                    // An output that depends on nothing mixes nothing.
                    let passed =
                        check.passed() || (name == name::BATCH_INDEPENDENCE && check.culprits()[0].contains('['));
                    Probe { passed: Some(passed), culprits: layers.collect(), notes: check.notes().into() }
                }
                Err(Error::Check(reason)) => Probe { notes: vec![reason], ..Probe::default() },
                Err(_) => {
                    Probe { notes: vec!["libtorch refused an operation of the check's".into()], ..Probe::default() }
                }
            };
            self.session.core.probe(name, &result);
        }
        self.session.state().is_probing = true;
    }
}
