//! The recorder that front ends report to. Any thread may call it: a device's backward pass runs
//! on a thread of its own.

use std::collections::BTreeMap;
use std::fmt;
use std::hash::{BuildHasher, RandomState};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use traintape_schemas::detail::{self, End, Holding, Layout};
use traintape_schemas::{FORMAT_VERSION, Kind, Role, Row, Text, name};

use crate::descriptions::Descriptions;
use crate::event::{Ending, Event, Observation, Source};
use crate::ledger::Ledger;
use crate::pass::Passes;
use crate::schedule::Schedule;
use crate::writer::Writer;
use crate::{Backward, Component, Entry, Error, Options, Pass, Reading, Samples, Site, Step};

/// At this many finished rows, they go to the writer without waiting for it to come for them.
const HANDOVER_ROWS: usize = 16_384;

/// One tensor of a batch.
#[derive(Clone, Debug)]
pub struct BatchTensor {
    /// Its statistics.
    pub reading: Reading,
    /// Its samples' fingerprints.
    pub samples: Samples,
    /// [`Role::Reused`] or [`Role::Computed`], if it is either.
    pub role: Option<Role>,
}

/// What a recording came to. It displays as the line that ends one.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Summary {
    /// Where the trace is.
    pub path: PathBuf,
    /// The steps recorded, an unfinished last one included.
    pub steps: u64,
    /// Where the file that stood at the path before was moved.
    pub moved_aside: Option<PathBuf>,
    /// Why the trace is incomplete, if it is.
    pub write_error: Option<String>,
}

impl fmt::Display for Summary {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let path = self.path.display().to_string();
        let plural = if self.steps == 1 { "" } else { "s" };
        write!(out, "traintape: recorded {} step{plural} to {path}", self.steps)?;
        if let Some(earlier) = &self.moved_aside {
            write!(out, " (the earlier file is now {})", earlier.display())?;
        }
        if let Some(error) = &self.write_error {
            write!(out, " (incomplete: {error})")?;
        }
        let is_plain = path.chars().all(|letter| letter.is_alphanumeric() || "/._-:".contains(letter));
        let quoted = if is_plain { path } else { format!("'{}'", path.replace('\'', r"'\''")) };
        write!(out, "; next: analyze {quoted}")
    }
}

struct State {
    ledger: Ledger,
    passes: Passes,
    schedule: Schedule,
    descriptions: Descriptions,
    /// The loss scale of the backward pass under way.
    scale: Option<Reading>,
    reached_a_pass: bool,
    /// `None` once the recording has ended.
    writer: Option<Writer>,
}

impl State {
    fn push(&mut self, event: Event) {
        let Some(writer) = &self.writer else { return };
        self.ledger.push(event);
        if self.ledger.rows_ready() >= HANDOVER_ROWS {
            writer.send(self.ledger.take_rows());
        }
    }

    fn observe(&mut self, row: Row, pass: Option<&Pass>, source: Source) {
        self.push(Event::Observed(Observation::new(row, source).within(pass)));
    }

    fn describe_tensor(
        &mut self,
        role: Role,
        subject: &Row,
        pass: Option<&Pass>,
        layout: &Layout,
        holding: Option<Holding>,
    ) {
        if let Some(row) = self.descriptions.of_tensor(role, subject, layout, holding) {
            self.observe(row, pass, Source::Nothing);
        }
    }

    fn describe(&mut self, row: Row) {
        if self.descriptions.is_news(&row) {
            self.observe(row, None, Source::Nothing);
        }
    }
}

fn lock(state: &Mutex<State>) -> MutexGuard<'_, State> {
    state.lock().unwrap_or_else(PoisonError::into_inner)
}

fn site_row(kind: Kind, site: &Site) -> Row {
    Row { call: Some(site.call), index: Some(site.index), ..Row::new(kind, site.name.clone()) }
}

/// Keeps a user's scalar from passing for the recorder's own.
fn unreserved(scalar: &str) -> Text {
    match scalar {
        name::LOSS | name::LR => format!("{}{scalar}", name::LOGGED_PREFIX).into(),
        _ => scalar.into(),
    }
}

/// A recording. After [`finish`](Self::finish) it ignores what it is told.
pub struct Recorder {
    state: Arc<Mutex<State>>,
    options: Options,
    path: PathBuf,
    process: u32,
}

impl Recorder {
    /// Claims the path and starts the writer. `versions` names the front end's libraries.
    pub fn start(
        path: &Path,
        options: Options,
        front_end: &str,
        mut versions: BTreeMap<String, String>,
    ) -> Result<Self, Error> {
        options.validate()?;
        let state = Arc::new(Mutex::new(State {
            ledger: Ledger::new(options.start_step),
            passes: Passes::default(),
            schedule: Schedule::new(options.every, options.start_step),
            descriptions: Descriptions::default(),
            scale: None,
            reached_a_pass: false,
            writer: None,
        }));
        let run = options.run_id.clone().unwrap_or_else(|| format!("{:016x}", RandomState::new().hash_one(())));
        let shared = Arc::downgrade(&state);
        let collect = move || {
            let Some(state) = shared.upgrade() else { return };
            let state = &mut *lock(&state);
            if let Some(writer) = &state.writer {
                writer.send(state.ledger.take_rows());
            }
        };
        let writer = Writer::start(path, run, options.rank, collect)
            .map_err(|source| Error::Path { path: path.into(), source })?;
        let path = writer.path().to_owned();

        versions.insert("traintape".into(), env!("CARGO_PKG_VERSION").into());
        let start = detail::Start {
            format: FORMAT_VERSION,
            front_end: front_end.into(),
            versions,
            options: options.describe(),
        };
        lock(&state).writer = Some(writer);
        lock(&state).describe(Row::new(Kind::Run, name::START).with_detail(&start));
        Ok(Self { state, options, path, process: std::process::id() })
    }

    fn state(&self) -> MutexGuard<'_, State> {
        lock(&self.state)
    }

    /// The options that it was started with.
    pub fn options(&self) -> &Options {
        &self.options
    }

    /// Where the trace is, which is a numbered name if another run holds the one asked for.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Describes a module.
    pub fn module(&self, name: &Text, module: &detail::Module) {
        self.state().describe(Row::new(Kind::Module, name.clone()).with_detail(module));
    }

    /// Describes an optimizer.
    pub fn optimizer(&self, name: &Text, optimizer: &detail::Optimizer) {
        self.state().describe(Row::new(Kind::Optimizer, name.clone()).with_detail(optimizer));
    }

    /// Says in the trace that a signal could not be observed.
    pub fn unseen(&self, unseen: &detail::Unseen) {
        self.state().observe(Row::new(Kind::Run, name::UNSEEN).with_detail(unseen), None, Source::Nothing);
    }

    /// A parameter as it is before its first step.
    pub fn initial_weight(&self, name: &Text, holding: Holding, reading: Reading) {
        let row = Row::new(Kind::InitialWeight, name.clone());
        let mut state = self.state();
        state.describe_tensor(Role::Weight, &row, None, reading.layout(), Some(holding));
        state.observe(row, None, Source::Tensor { reading, scale: None });
    }

    /// An outermost call of `module`. Returns its pass, and whether the call begins it.
    pub fn enter(&self, module: &Text, entry: Entry) -> (Pass, bool) {
        let mut state = self.state();
        let in_next_step = entry.differentiable || state.passes.step_has_begun();
        let detailed = if in_next_step { state.schedule.next_is_due() } else { state.schedule.last_was_due() };
        let (pass, begins) = state.passes.enter(entry, detailed);
        if begins {
            state.observe(Row::new(Kind::Pass, module.clone()), Some(&pass), Source::Nothing);
        }
        (pass, begins)
    }

    /// Makes the next call begin a new pass, because there is a new batch.
    pub fn end_pass(&self) {
        self.state().passes.close();
    }

    /// Whether a pass is under way, which further calls would join.
    pub fn is_in_pass(&self) -> bool {
        self.state().passes.is_open()
    }

    /// Marks the coming passes as an evaluation of this name, or ends the mark. Returns the mark
    /// that it replaces.
    pub fn mark_evaluation(&self, evaluation: Option<String>) -> Option<String> {
        self.state().passes.mark(evaluation)
    }

    /// The pass that a loss, with or without a gradient, would be counted to now.
    pub fn current_pass(&self, differentiable: bool) -> Option<Pass> {
        self.state().passes.source(differentiable)
    }

    /// A pass's [inputs](name::INPUTS) or [targets](name::TARGETS).
    pub fn batch(&self, pass: &Pass, part: &str, tensors: Vec<BatchTensor>) {
        let mut state = self.state();
        for (BatchTensor { reading, samples, role }, index) in tensors.into_iter().zip(0..) {
            let row = Row { index: Some(index), role, ..Row::new(Kind::Batch, part) };
            state.describe_tensor(Role::Batch, &row, Some(pass), reading.layout(), None);
            state.observe(row, Some(pass), Source::Batch { reading, samples });
        }
    }

    /// A module's input or output.
    pub fn activation(&self, site: &Site, reading: Reading) {
        let row = site_row(site.side, site);
        let role = if site.side == Kind::Input { Role::Input } else { Role::Output };
        let mut state = self.state();
        state.describe_tensor(role, &row, Some(&site.pass), reading.layout(), None);
        state.observe(row, Some(&site.pass), Source::Tensor { reading, scale: None });
    }

    /// What a loss function returned in a pass, and the prediction and target that it was given.
    pub fn criterion(
        &self,
        pass: &Pass,
        function: &str,
        how: &detail::Criterion,
        loss: Reading,
        operands: [Option<Reading>; 2],
    ) {
        pass.facts().has_loss = true;
        let call = Some(pass.count_call(&format!("{function}()").into(), false));
        let mut state = self.state();
        for (operand, index) in operands.into_iter().zip(0..) {
            let Some(reading) = operand else { continue };
            let row = Row { call, index: Some(index), ..Row::new(Kind::Operand, function) };
            state.describe_tensor(Role::Operand, &row, Some(pass), reading.layout(), None);
            state.observe(row, Some(pass), Source::Tensor { reading, scale: None });
        }
        let row = Row { call, ..Row::new(Kind::Criterion, function) };
        state.observe(row.with_detail(how), Some(pass), Source::Scalar(loss));
    }

    /// A scalar that the user logs.
    pub fn log(&self, name: &str, reading: Reading) {
        let row = Row { role: Some(Role::Logged), ..Row::new(Kind::Scalar, unreserved(name)) };
        self.state().observe(row, None, Source::Scalar(reading));
    }

    /// A backward pass begins.
    pub fn begin_backward(&self, backward: Backward) {
        let mut state = self.state();
        (state.scale, state.reached_a_pass) = (backward.scale.clone(), false);
        state.push(Event::Backward(backward));
    }

    /// The backward pass under way has reached a forward pass, which makes that one training.
    pub fn reach(&self, pass: &Pass) {
        pass.facts().reached_by_backward = true;
        self.state().reached_a_pass = true;
    }

    /// The gradient at a module's input or output.
    pub fn gradient(&self, site: &Site, reading: Reading) {
        self.reach(&site.pass);
        let kind = if site.side == Kind::Input { Kind::GradInput } else { Kind::GradOutput };
        let mut state = self.state();
        let scale = state.scale.clone();
        state.observe(site_row(kind, site), Some(&site.pass), Source::Tensor { reading, scale });
    }

    /// The backward pass is over; `components` are the terms of its root.
    pub fn end_backward(&self, mut components: Vec<Component>) {
        let mut state = self.state();
        // A loss that was cut off from the model still makes the pass before it a training pass.
        if let Some(pass) = state.passes.source(true).filter(|_| !state.reached_a_pass) {
            pass.facts().reached_by_backward = true;
        }
        state.passes.close();
        for component in &mut components {
            component.name = unreserved(&component.name);
        }
        state.push(Event::Components(components));
    }

    /// Starts to collect what goes with a step of this optimizer, or of a loop without one.
    pub fn begin_step(&self, optimizer: Option<&Text>) -> Step {
        Step::new(optimizer.cloned(), self.state().schedule.plan(optimizer))
    }

    /// Ends a step. False if it hung on changed weights, and they are known not to have changed.
    pub fn end_step(&self, step: Step) -> bool {
        let Step { optimizer, ending, observations, layouts, .. } = step;
        let mut state = self.state();
        if ending.happened() == Some(false) {
            return false;
        }
        if !matches!(ending, Ending::Unfinished) {
            state.schedule.count(optimizer.as_ref());
            state.passes.end_step();
        }
        for (role, name, layout, holding) in layouts {
            state.describe_tensor(role, &Row::new(Kind::Tensor, name), None, &layout, holding);
        }
        state.push(Event::Step { optimizer, ending, observations });
        true
    }

    /// Ends the recording and makes the file plain Parquet. `None` if it has ended already, or in
    /// a forked child, whose parent owns the file.
    pub fn finish(&self, mut end: End) -> Option<Summary> {
        if std::process::id() != self.process {
            return None;
        }
        let mut state = self.state();
        let writer = state.writer.take()?;
        state.ledger.drain();
        end.dropped_rows = state.ledger.lost_rows + writer.dropped_rows();
        let row = Row::new(Kind::Run, name::END).with_detail(&end);
        state.ledger.push(Event::Observed(Observation::new(row, Source::Nothing)));
        state.ledger.drain();
        let (rows, steps) = (state.ledger.take_rows(), state.ledger.steps() - self.options.start_step);
        // The writer takes this lock when it comes for rows.
        drop(state);
        let moved_aside = writer.moved_aside().map(Path::to_owned);
        let write_error = writer.finish(rows).err().map(|error| error.to_string());
        Some(Summary { path: self.path.clone(), steps, moved_aside, write_error })
    }
}
