//! How a recording begins and ends.

use std::collections::BTreeMap;
use std::hash::{BuildHasher, RandomState};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock};
use std::time::Duration;

use traintape_schemas::detail::{self, End};
use traintape_schemas::{FORMAT_VERSION, Kind, Row, name};

use crate::event::{Event, Observation, Source};
use crate::state::{Sink, State, lock};
use crate::writer::Writer;
use crate::{Error, Options, Summary};

const LONGEST_FLUSH: Duration = Duration::from_secs(10);

/// A recording. After [`finish`](Self::finish) it ignores what it is told.
pub struct Recorder {
    pub(crate) state: Arc<Mutex<State>>,
    pub(crate) options: Options,
    start: Row,
    path: OnceLock<PathBuf>,
    process: u32,
}

impl Recorder {
    /// A recording without a file yet. `versions` names the front end's libraries.
    pub fn new(options: Options, front_end: &str, mut versions: BTreeMap<String, String>) -> Result<Self, Error> {
        options.validate()?;
        versions.insert("traintape".into(), env!("CARGO_PKG_VERSION").into());
        let start = detail::Start {
            format: FORMAT_VERSION,
            front_end: front_end.into(),
            versions,
            options: options.describe(),
        };
        let start = Row::new(Kind::Run, name::START).with_detail(&start);
        let state = Arc::new(Mutex::new(State::new(&options, start.clone())));
        Ok(Self { state, options, start, path: OnceLock::new(), process: std::process::id() })
    }

    /// Claims the path and starts the writer. Without a `run` id, it makes one up.
    pub fn open(&self, path: &Path, run: Option<String>, rank: u32) -> Result<(), Error> {
        let mut state = self.state();
        let Sink::Waiting(kept) = &mut state.sink else { return Ok(()) };
        let run = run.unwrap_or_else(|| format!("{:016x}", RandomState::new().hash_one(())));
        let shared = Arc::downgrade(&self.state);
        let collect = move || shared.upgrade().iter().for_each(|state| lock(state).hand_over());
        let writer = Writer::start(path, run, rank, self.options.max_size, collect)
            .map_err(|source| Error::Path { path: path.into(), source })?;
        self.path.get_or_init(|| writer.path().into());
        writer.send(std::mem::take(kept));
        state.sink = Sink::Writing(writer);
        Ok(())
    }

    /// Starts afresh, if there is no file yet.
    pub fn forget(&self) {
        let mut state = self.state();
        if matches!(state.sink, Sink::Waiting(_)) {
            *state = State::new(&self.options, self.start.clone());
        }
    }

    pub(crate) fn state(&self) -> MutexGuard<'_, State> {
        lock(&self.state)
    }

    /// The options that it was started with.
    pub fn options(&self) -> &Options {
        &self.options
    }

    /// Where the trace is, which is a numbered name if another run holds the one asked for.
    pub fn path(&self) -> Option<&Path> {
        self.path.get().map(PathBuf::as_path)
    }

    /// Waits, for a bounded time, until the rows so far are in the file. Those of a step that has
    /// not ended go out on a best guess.
    pub fn flush(&self) {
        let mut state = self.state();
        state.ledger.release_all();
        state.hand_over();
        let Sink::Writing(writer) = &state.sink else { return };
        let written = writer.mark();
        drop(state);
        written.recv_timeout(LONGEST_FLUSH).ok();
    }

    /// Ends the recording and makes the file plain Parquet. `None` if it has no file, or in
    /// a forked child, whose parent owns the file.
    pub fn finish(&self, mut end: End) -> Option<Summary> {
        if std::process::id() != self.process {
            return None;
        }
        let mut state = self.state();
        let Sink::Writing(writer) = std::mem::replace(&mut state.sink, Sink::Ended) else { return None };
        state.ledger.drain();
        end.dropped_rows = state.ledger.lost_rows + writer.dropped_rows();
        let row = Row::new(Kind::Run, name::END).with_detail(&end);
        state.ledger.push(Event::Observed(Observation::new(row, Source::Nothing)));
        state.ledger.drain();
        let (rows, steps) = (state.ledger.take_rows(), state.ledger.steps() - self.options.start_step);
        // The writer takes this lock when it comes for rows.
        drop(state);
        let moved_aside = writer.moved_aside().map(Path::to_owned);
        let path = writer.path().to_owned();
        let write_error = writer.finish(rows).err().map(|error| error.to_string());
        Some(Summary { path, steps, moved_aside, write_error })
    }
}
