//! The recorder and its options.

use std::collections::BTreeMap;
use std::fmt::{self, Debug};
use std::path::Path;
use std::sync::{Arc, Weak};

use tch::Tensor;
use tch::nn::{Module, ModuleT, OptimizerConfig, VarStore};
use traintape_core::{self as core, Options, Reading};
use traintape_schemas::detail::Probe;
use traintape_schemas::name;

use crate::session::Session;
use crate::{Error, Layer, LayerT, Optimizer, Tap, check_batch_independence, check_gradient_flow};

/// The options of a [`Recorder`].
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Builder {
    options: Options,
    strict: bool,
    run_id: Option<String>,
}

impl Builder {
    /// Takes tensor statistics at each Nth step only. Losses, rates and batches are always taken.
    pub fn every(mut self, steps: u64) -> Self {
        self.options.every = steps;
        self
    }

    /// Records only the layers and variables that match this glob or another given here.
    pub fn include(mut self, glob: &str) -> Self {
        self.options.include.push(glob.into());
        self
    }

    /// Leaves out the layers and variables that match this glob.
    pub fn exclude(mut self, glob: &str) -> Self {
        self.options.exclude.push(glob.into());
        self
    }

    /// False keeps no copy of the weights, and so measures no updates.
    pub fn updates(mut self, measured: bool) -> Self {
        self.options.updates = measured;
        self
    }

    /// The size in bytes near which tensor rows are kept for ever fewer steps; 2 GB by default.
    pub fn max_size(mut self, bytes: u64) -> Self {
        self.options.max_size = bytes;
        self
    }

    /// Panics on an error inside the recorder, rather than warn once and go on.
    pub fn strict(mut self, strict: bool) -> Self {
        self.strict = strict;
        self
    }

    /// Finishes the file at SIGTERM, SIGINT (Ctrl-C) and SIGHUP, and then lets the signal end the
    /// process. A signal that the program handles or ignores is left alone.
    pub fn close_on_signals(mut self, close: bool) -> Self {
        self.options.close_on_signals = close;
        self
    }

    /// The run's id, which the pieces of a resumed run share.
    pub fn run_id(mut self, id: &str) -> Self {
        self.run_id = Some(id.into());
        self
    }

    /// The number of the first step. Above 0, and without an id, it continues the run at the path.
    pub fn start_step(mut self, step: u64) -> Self {
        self.options.start_step = step;
        self
    }

    /// Starts to record. An earlier trace at `path` is moved to a numbered name.
    pub fn start(self, store: &VarStore, path: impl AsRef<Path>) -> Result<Recorder, Error> {
        let versions = BTreeMap::from([("tch".to_owned(), TCH_VERSION.to_owned())]);
        let open = |core: core::Recorder| core.open(path.as_ref(), self.run_id, 0).map(|()| core);
        let core = core::Recorder::new(self.options, "tch", versions)
            .and_then(open)
            .map_err(|error| Error::Start(error.to_string()))?;
        let session = Arc::new(Session::new(core, self.strict));
        session.state().variables.add(store, Some(""));
        if cfg!(panic = "abort") {
            close_before_abort(Arc::downgrade(&session));
        }
        Ok(Recorder { session })
    }
}

/// A panic that aborts drops nothing.
fn close_before_abort(session: Weak<Session>) {
    let earlier = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        earlier(panic);
        if let Some(session) = session.upgrade() {
            core::finish_all(session.end_by_panic());
        }
    }));
}

/// The series that this crate is built for; tch does not tell its version.
const TCH_VERSION: &str = "0.27";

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

    /// Runs [`check_gradient_flow`] and [`check_batch_independence`] on a batch, and stores their
    /// results in the trace. The next backward pass adds which variables it reaches.
    pub fn probe(&self, forward: impl Fn(&[Tensor], bool) -> Vec<Tensor>, inputs: &[&Tensor]) {
        let Some(stores) = self.session.observe(|state| Ok(state.variables.stores())) else { return };
        let stores: Vec<_> = stores.iter().collect();
        let checks = [
            ("gradient_flow", check_gradient_flow(&stores, &forward, inputs)),
            (name::BATCH_INDEPENDENCE, check_batch_independence(&stores, &forward, inputs, 0)),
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
