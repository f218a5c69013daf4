//! What front ends report to the recorder. Any thread may do so: a device's backward pass runs on a
//! thread of its own.

use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use traintape_schemas::detail::{self, ParameterState};
use traintape_schemas::probe::Probe;
use traintape_schemas::{Kind, Role, Row, Text, name, signals};

use crate::event::{Ending, Event, Source};
use crate::pace::Timing;
use crate::{Backward, Component, Entry, Outcome, Pass, Reading, Recorder, Samples, Site, Step, digest};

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

fn site_row(kind: Kind, site: &Site) -> Row {
    Row { call: Some(site.call), index: Some(site.index), ..Row::new(kind, site.name.clone()) }
}

/// Targets are often flattened for the loss, to one for each token or pixel, perhaps less the first. A sample is an
/// example all the same.
fn slices_in_a_sample(targets: &[usize], inputs: &[usize]) -> usize {
    let (&[slices, ..], &[samples, length, ref rest @ ..]) = (targets, inputs) else { return 1 };
    let places = [length, length.saturating_sub(1), rest.iter().product()];
    places.into_iter().find(|&places| places > 0 && samples * places == slices).unwrap_or(1)
}

/// Keeps a user's scalar from passing for the recorder's own.
fn unreserved(scalar: &str) -> Text {
    match scalar {
        name::LOSS | name::LR => format!("{}{scalar}", name::LOGGED_PREFIX).into(),
        _ => scalar.into(),
    }
}

impl Recorder {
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

    /// Stores the result of an active check.
    pub fn probe(&self, check: &str, result: &Probe) {
        self.state().describe(Row::new(Kind::Probe, check).with_detail(result));
    }

    /// A parameter as it is before its first step.
    pub fn initial_weight(&self, name: &Text, parameter: ParameterState, reading: Reading) {
        let row = Row::new(Kind::InitialWeight, name.clone());
        let mut state = self.state();
        state.describe_tensor(Role::Weight, &row, None, reading.layout(), Some(&parameter));
        state.observe(row, None, Source::Tensor { reading, scale: None });
    }

    /// From now on, what the calling thread reports is of the passes and steps of this number. All threads begin
    /// with 0. Those that train different models need different numbers.
    pub fn assign_thread(&self, number: u32) {
        self.state().threads.assign(number);
    }

    /// An outermost call of `module`. Returns its pass, and whether the call begins it.
    pub fn enter(&self, module: &Text, entry: Entry) -> (Pass, bool) {
        let mut state = self.state();
        let (pass, begins) = state.threads.enter(entry, &self.options);
        if begins {
            state.observe(Row::new(Kind::Pass, module.clone()), Some(&pass), Source::Nothing);
        }
        (pass, begins)
    }

    /// Whether a training pass that began now would be detailed.
    pub fn next_is_detailed(&self) -> bool {
        self.state().threads.trainer(None).schedule.next_is_due()
    }

    /// Makes the next call begin a new pass, because there is a new batch.
    pub fn end_pass(&self) {
        self.state().threads.passes().close();
    }

    /// Whether a pass is under way, which further calls would join.
    pub fn is_in_pass(&self) -> bool {
        self.state().threads.passes().is_open()
    }

    /// Marks the coming passes as an evaluation of this name, or ends the mark. Returns the mark
    /// that it replaces.
    pub fn mark_evaluation(&self, evaluation: Option<String>) -> Option<String> {
        self.state().threads.passes().mark(evaluation)
    }

    /// The pass that a loss, with or without a gradient, would be counted to now.
    pub fn current_pass(&self, differentiable: bool) -> Option<Pass> {
        self.state().threads.passes().source(differentiable)
    }

    /// A pass's [inputs](name::INPUTS) or [targets](name::TARGETS).
    pub fn batch(&self, pass: &Pass, part: &str, tensors: Vec<BatchTensor>) {
        let mut state = self.state();
        for (BatchTensor { reading, samples, role }, index) in tensors.into_iter().zip(0..) {
            let row = Row { index: Some(index), role, ..Row::new(Kind::Batch, part) };
            state.describe_tensor(Role::Batch, &row, Some(pass), reading.layout(), None);
            let shape = &reading.layout().shape;
            let slices = if part == name::TARGETS { slices_in_a_sample(shape, &pass.facts().input_shape) } else { 1 };
            if (part, index) == (name::INPUTS, 0) {
                pass.facts().input_shape.clone_from(shape);
            }
            state.observe(row, Some(pass), Source::Batch { reading, samples, slices });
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

    /// Describes a module's input that cannot be measured.
    pub fn describe_input(&self, site: &Site, layout: &detail::Layout) {
        self.state().describe_tensor(Role::Input, &site_row(site.side, site), Some(&site.pass), layout, None);
    }

    /// Whether a layer's input has looked rectified, so that its [`units`](Self::units) are due.
    pub fn is_rectified(&self, site: &Site, input: &Reading) -> bool {
        (site.call, site.index) == (0, 0) && self.state().rectified.is(&site.name, input)
    }

    /// Which of the `count` units of a layer's input are on.
    pub fn units(&self, site: &Site, on: Samples, count: usize) {
        self.state().observe(site_row(Kind::Units, site), Some(&site.pass), Source::Units { on, count });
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
        let trainer = state.threads.trainer(None);
        (trainer.scale, trainer.reached_a_pass) = (backward.scale.clone(), false);
        trainer.reached_sites.clear();
        state.push(Event::Backward(backward));
    }

    /// The backward pass under way has reached a forward pass, which makes that one training.
    pub fn reach(&self, pass: &Pass) {
        pass.facts().reached_by_backward = true;
        self.state().threads.trainer(Some(pass)).reached_a_pass = true;
    }

    /// The gradient at a module's input or output.
    pub fn gradient(&self, site: &Site, reading: Reading) {
        self.reach(&site.pass);
        let kind = if site.side == Kind::Input { Kind::GradInput } else { Kind::GradOutput };
        let mut state = self.state();
        let trainer = state.threads.trainer(Some(&site.pass));
        if !trainer.reached_sites.insert(digest((site.pass.id(), kind, &site.name, site.call, site.index))) {
            return;
        }
        let scale = trainer.scale.clone();
        state.observe(site_row(kind, site), Some(&site.pass), Source::Tensor { reading, scale });
    }

    /// The backward pass is over; `components` are the terms of its root.
    pub fn end_backward(&self, mut components: Vec<Component>) {
        let mut state = self.state();
        let has_reached_a_pass = state.threads.trainer(None).reached_a_pass;
        // A loss that was cut off from the model still makes the pass before it a training pass.
        if let Some(pass) = state.threads.passes().source(true).filter(|_| !has_reached_a_pass) {
            pass.facts().reached_by_backward = true;
        }
        state.threads.passes().close();
        for component in &mut components {
            component.name = unreserved(&component.name);
        }
        state.push(Event::BackwardEnded { terms: components, has_reached_a_pass });
    }

    /// Starts to collect what goes with a step of this optimizer, or of a loop without one.
    pub fn begin_step(&self, optimizer: Option<&Text>) -> Step {
        Step::new(optimizer.cloned(), self.state().threads.trainer(None).schedule.plan(optimizer))
    }

    /// Ends a step. False if it hung on changed weights, and they are known not to have changed.
    pub fn end_step(&self, mut step: Step) -> bool {
        let mut state = self.state();
        if let Some(bytes) = step.is_detailed().then(|| state.memory.resident_bytes()).flatten() {
            step.add_signal(signals::MEMORY, None, Reading::of_number(bytes));
        }
        let Step { optimizer, ending, observations, checks, layouts, plan } = step;
        if ending.happened() == Some(false) {
            return false;
        }
        if !matches!(ending, Ending::Unfinished) {
            let own = Duration::from_nanos(self.own_nanoseconds.load(Relaxed)).as_secs_f64();
            let clocks = Timing { total: state.ledger.seconds(Instant::now()), own };
            state.threads.trainer(None).schedule.count(optimizer.as_ref(), plan, clocks);
            state.threads.passes().end_step();
        }
        for (role, name, reading, parameter) in layouts {
            state.describe_tensor(role, &Row::new(Kind::Tensor, name), None, reading.layout(), parameter.as_deref());
        }
        let thread = state.threads.number(None);
        state.push(Event::Step { thread, optimizer, ending, observations, checks });
        true
    }

    /// Time that the front end has spent on recording.
    pub fn add_own_time(&self, time: Duration) {
        self.own_nanoseconds.fetch_add(time.as_nanos() as u64, Relaxed);
    }

    /// The steps whose numbers have arrived since the last call, if they are [wanted](crate::Options::outcomes).
    pub fn take_outcomes(&self) -> Vec<Outcome> {
        self.state().ledger.outcomes.take()
    }
}
