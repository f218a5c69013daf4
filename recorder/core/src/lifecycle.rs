//! How a recording begins and ends.

use std::collections::BTreeMap;
use std::hash::{BuildHasher, RandomState};
use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicU64;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock};
use std::time::{SystemTime, UNIX_EPOCH};

use traintape_schemas::detail::{self, End};
use traintape_schemas::privacy::Key;
use traintape_schemas::privacy::file::Header;
use traintape_schemas::{FORMAT_VERSION, Kind, Row, name};

use crate::state::{Sink, State};
use crate::writer::{self, LONGEST_CLOSE, Turn, Writer};
use crate::{Error, Options, Summary, exit, lock};

/// A recording. After [`finish`](Self::finish) it ignores what it is told.
pub struct Recorder {
    pub(crate) state: Arc<Mutex<State>>,
    pub(crate) options: Options,
    pub(crate) own_nanoseconds: AtomicU64,
    start: detail::Start,
    /// From when it has a file.
    closer: OnceLock<Arc<Closer>>,
}

/// What it takes to finish a recording, from any thread.
pub(crate) struct Closer {
    state: Arc<Mutex<State>>,
    /// Whoever comes second waits here, or it might end the process before the file is finished.
    turn: Mutex<()>,
    process: u32,
    run: String,
    start_step: u64,
    path: PathBuf,
    moved_aside: Option<PathBuf>,
    is_continued: bool,
}

/// Seconds since 1970, to the millisecond.
fn now() -> Option<f64> {
    SystemTime::now().duration_since(UNIX_EPOCH).ok().map(|since| since.as_millis() as f64 / 1e3)
}

fn fresh_state(options: &Options, start: &detail::Start) -> State {
    let mut state = State::new(options, Row::new(Kind::Run, name::START).with_detail(start));
    // So that even a run that is killed at once has its first row.
    state.ledger.release_all();
    state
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
            time: now(),
        };
        let state = Arc::new(Mutex::new(fresh_state(&options, &start)));
        Ok(Self { state, options, own_nanoseconds: 0.into(), start, closer: OnceLock::new() })
    }

    /// Claims the path and starts the writer. Without a `run` id, a recording that starts after
    /// step 0 continues the run that was last recorded there, and any other makes one up.
    pub fn open(&self, path: &Path, run: Option<String>, rank: u32) -> Result<(), Error> {
        self.open_with_key(path, run, rank, None)
    }

    /// Likewise, with the key that the ranks have agreed on. Without one, it takes that of the run's
    /// other files in the folder.
    pub fn open_with_key(&self, path: &Path, run: Option<String>, rank: u32, key: Option<Key>) -> Result<(), Error> {
        let mut state = self.state();
        let Sink::Waiting(kept) = &mut state.sink else { return Ok(()) };
        let refusal = |source| Error::Path { path: path.into(), source };
        let (new_key, turn) = (Key::random().map_err(refusal)?, Turn::at(path));
        let start_step = self.options.start_step;
        let earlier = (start_step > 0).then(|| writer::run_at(path)).flatten();
        let run = run.or(earlier.clone());
        let key = key.or_else(|| writer::key_of(run.as_ref()?, path)).unwrap_or(new_key);
        let (run, claim) = (run.unwrap_or_else(new_run_id), writer::claim(path, &turn).map_err(refusal)?);
        let closer = Arc::new(Closer {
            state: self.state.clone(),
            turn: Mutex::default(),
            process: std::process::id(),
            is_continued: earlier.as_ref() == Some(&run),
            run: run.clone(),
            start_step,
            path: claim.path.clone(),
            moved_aside: claim.moved_aside.clone(),
        });
        let shared = Arc::downgrade(&self.state);
        let collect = move || shared.upgrade().iter().for_each(|state| lock(state).hand_over());
        let header = Header { run, rank, time: self.start.time, key };
        let writer = Writer::start(claim, header, self.options.max_size, collect).map_err(refusal)?;
        drop(turn);
        writer.send(std::mem::take(kept));
        state.sink = Sink::Writing(writer);
        state.hand_over();
        drop(state);
        exit::register(self.closer.get_or_init(|| closer), self.options.close_on_signals);
        Ok(())
    }

    /// Starts afresh, if there is no file yet. `versions` names the libraries that have been loaded meanwhile.
    pub fn forget(&self, mut versions: BTreeMap<String, String>) {
        let mut state = self.state();
        if matches!(state.sink, Sink::Waiting(_)) {
            versions.extend(self.start.versions.clone());
            *state = fresh_state(&self.options, &detail::Start { versions, ..self.start.clone() });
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
        self.closer.get().map(|closer| closer.path.as_path())
    }

    /// The run's id, once it has a file.
    pub fn run_id(&self) -> Option<&str> {
        self.closer.get().map(|closer| closer.run.as_str())
    }

    /// Whether this is a forked child of the process that owns the file.
    pub fn is_inherited(&self) -> bool {
        self.closer.get().is_some_and(|closer| closer.is_inherited())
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
        written.recv_timeout(LONGEST_CLOSE).ok();
    }

    /// Leaves the ending to the process's exit, which is under way, so that the trace gets its status. False
    /// if that cannot be known here.
    pub fn finish_at_exit(&self) -> bool {
        let Some(closer) = self.closer.get().filter(|closer| !closer.is_inherited() && exit::sees_exit_status()) else {
            return false;
        };
        // The interpreter may yet crash as it shuts down.
        self.flush();
        std::mem::forget(closer.clone());
        true
    }

    /// Ends the recording and makes the file plain Parquet, within a few seconds whatever the disk
    /// does. `None` if it has no file, has ended already, or [is inherited](Self::is_inherited).
    pub fn finish(&self, end: End) -> Option<Summary> {
        let closer = self.closer.get().filter(|closer| !closer.is_inherited())?;
        let summary = closer.finish(end);
        exit::unregister(closer);
        exit::yield_to_signal();
        summary
    }
}

/// Refuses a path that holds anything but a trace, as [`Recorder::open`] would.
pub fn check_path(path: &Path) -> Result<(), Error> {
    writer::check_path(path).map_err(|source| Error::Path { path: path.into(), source })
}

/// The process's id keeps forked children apart, which inherit the hasher's keys.
fn new_run_id() -> String {
    format!("{:016x}", RandomState::new().hash_one((std::process::id(), SystemTime::now())))
}

impl Closer {
    pub fn is_inherited(&self) -> bool {
        std::process::id() != self.process
    }

    pub fn finish(&self, mut end: End) -> Option<Summary> {
        end.time = now();
        let _turn = lock(&self.turn);
        let mut state = lock(&self.state);
        let Sink::Writing(writer) = std::mem::replace(&mut state.sink, Sink::Ended) else { return None };
        state.ledger.drain();
        end.dropped_rows = state.ledger.lost_rows;
        state.ledger.add_last(Row::new(Kind::Run, name::END));
        let (rows, steps) = (state.ledger.take_rows(), state.ledger.steps() - self.start_step);
        let avoidable_cost = state.threads.trainer(None).schedule.avoidable_cost();
        // The writer takes this lock when it comes for rows.
        drop(state);
        let closed = writer.finish(rows, end);
        Some(Summary {
            path: closed.displaced_to.unwrap_or_else(|| self.path.clone()),
            steps,
            moved_aside: self.moved_aside.clone(),
            write_error: closed.error,
            is_parquet: closed.is_parquet,
            is_continued: self.is_continued,
            avoidable_cost,
        })
    }
}
