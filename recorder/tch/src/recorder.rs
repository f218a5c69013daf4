//! What a program tells its recorder.

use std::collections::BTreeMap;
use std::fmt::{self, Debug};
use std::path::Path;
use std::sync::Arc;

use tch::Tensor;
use tch::nn::{Module, ModuleT, OptimizerConfig, VarStore};
use traintape_core::{self as core, Options, Reading};

use crate::session::Session;
use crate::{Builder, Error, Layer, LayerT, Optimizer, Tap};

/// Records training until it is finished or dropped, or the program panics or exits. After that,
/// its layers and optimizers go on working, unrecorded.
#[must_use = "recording ends when the recorder is dropped"]
pub struct Recorder {
    pub(crate) session: Arc<Session>,
}

impl Debug for Recorder {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.debug_struct("Recorder").field("path", &self.path()).finish_non_exhaustive()
    }
}

impl Recorder {
    /// Starts to record the variables of `store`, those made later included, with default options.
    pub fn new(store: &VarStore, path: impl AsRef<Path>) -> Result<Self, Error> {
        Self::builder().start(store, path)
    }

    /// Lets options be chosen first.
    pub fn builder() -> Builder {
        Builder::default()
    }

    /// One that records nothing, for a program that records only on request. Its layers still
    /// give their names to the checks.
    pub fn off() -> Self {
        let core =
            core::Recorder::new(Options::default(), "tch", BTreeMap::new()).expect("the default options are valid");
        let recorder = Self { session: Arc::new(Session::new(core, false)) };
        recorder.session.close();
        recorder
    }

    /// Where the trace is: a numbered name, if another run holds the one asked for.
    pub fn path(&self) -> Option<&Path> {
        self.session.core.path()
    }

    /// The run's id. Give it to the recording that continues this one.
    pub fn run_id(&self) -> Option<&str> {
        self.session.core.run_id()
    }

    /// Records a further store, such as a GAN's other network, with `prefix` before its names.
    pub fn add_store(&self, prefix: &str, store: &VarStore) {
        self.session.state().variables.add(store, Some(prefix));
    }

    /// Use it in place of `config.build(store, lr)`.
    pub fn optimizer(
        &self,
        config: impl OptimizerConfig + Debug,
        store: &VarStore,
        lr: f64,
    ) -> Result<Optimizer, Error> {
        Ok(Optimizer::new(&self.session, config, store, lr)?)
    }

    /// Records a layer's input and output, and the gradients at both. Name it as its variables'
    /// path is named, so that the analyzer can tell that they belong together.
    pub fn layer<M: Module>(&self, name: &str, layer: M) -> Layer<M> {
        Layer::new(&self.session, name, layer)
    }

    /// Like [`layer`](Self::layer), for one that has a training mode. The mode is recorded for
    /// batch norm, and for a layer with `dropout` in its name.
    pub fn layer_t<M: ModuleT>(&self, name: &str, layer: M) -> LayerT<M> {
        LayerT::new(&self.session, name, layer)
    }

    /// Names a point in a computation: `let h = h.relu().apply(&tap);`.
    pub fn tap(&self, name: &str) -> Tap {
        Tap::new(&self.session, name)
    }

    /// Says what the next forward pass's batch is. Without this call, the batch is the input of
    /// the first recorded layer, and has no targets.
    pub fn batch(&self, inputs: &[&Tensor], targets: &[&Tensor]) {
        self.session.observe(|state| self.session.declare_batch(state, inputs, targets));
    }

    /// Names a term of the loss. Build the loss from what this returns, and its weight is found:
    /// `recorder.term("error", &error) + recorder.term("kl", &kl) * 0.1`.
    #[must_use = "build the loss from the returned tensor"]
    pub fn term(&self, name: &str, term: &Tensor) -> Tensor {
        self.session
            .observe(|state| self.session.term(state, name, term))
            .flatten()
            .unwrap_or_else(|| term.shallow_clone())
    }

    /// Records a number at the current step.
    pub fn log(&self, name: &str, value: f64) {
        self.session.core.log(name, Reading::of_number(value));
    }

    /// Records a tensor's mean at the current step, without waiting for its device.
    pub fn log_tensor(&self, name: &str, value: &Tensor) {
        self.session.observe(|state| state.meter.tensor(value).map(|reading| self.session.core.log(name, reading)));
    }

    /// Runs one batch of an evaluation without gradients, and records the loss that it returns.
    pub fn eval(&self, name: &str, loss: impl FnOnce() -> Tensor) -> Tensor {
        let outer = self.session.core.mark_evaluation(Some(name.into()));
        self.session.state().has_seen_criterion = false;
        let loss = tch::no_grad(|| {
            let loss = loss();
            self.session.observe(|state| self.session.evaluation_loss(state, &loss));
            loss
        });
        self.session.core.mark_evaluation(outer);
        loss
    }

    /// Ends the recording, as dropping does, and tells whether the whole trace was written.
    pub fn finish(self) -> Result<(), Error> {
        self.session.close().and_then(|summary| summary.write_error).map_or(Ok(()), |error| Err(Error::Write(error)))
    }
}

impl Drop for Recorder {
    fn drop(&mut self) {
        self.session.close();
    }
}
