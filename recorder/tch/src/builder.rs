//! A recorder's options, and its start.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::{Arc, Weak};

use tch::nn::VarStore;
use traintape_core::{self as core, Every, Options};

use crate::session::Session;
use crate::{Error, Recorder};

/// The series that this crate is built for; tch does not tell its version.
const TCH_VERSION: &str = "0.27";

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
        self.options.every = Every::Steps(steps);
        self
    }

    /// Takes tensor statistics at the first steps, after any sign of harm, and otherwise as often as 2% of the
    /// training's time allows.
    pub fn every_auto(mut self) -> Self {
        self.options.every = Every::Auto;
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
