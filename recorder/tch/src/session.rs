//! What a recorder shares with its layers and optimizers.

use std::collections::HashMap;
use std::panic::{self, AssertUnwindSafe};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock};
use std::thread::{self, ThreadId};

use tch::{TchError, Tensor};
use traintape_core::{self as core, Backward, BatchTensor, Component, Entry, Pass, Reading, Site};
use traintape_schemas::detail::{End, Reason, Unseen};
use traintape_schemas::probe::{Measurements, Probe};
use traintape_schemas::{Kind, Text, name, signals};

use crate::batch::Batches;
use crate::libtorch::is_grad_enabled;
use crate::measure::Meter;
use crate::taps::{self, Taps};
use crate::variables::Variables;

type Result<T> = std::result::Result<T, TchError>;

/// The last resort, since many of tch's functions panic where libtorch refuses.
pub(crate) fn without_panics<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    panic::catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(|_| Err(TchError::Torch("it panicked".into())))
}

/// A term of the coming loss.
struct Term {
    name: Text,
    value: Reading,
    /// Filled by the backward pass; `None` for a constant.
    weight: Option<Arc<OnceLock<Reading>>>,
}

/// A layer's call, between its input and its output.
pub(crate) struct Call {
    pass: Pass,
    name: Text,
    /// `None` if its tensors are not recorded.
    number: Option<u32>,
}

impl Call {
    pub fn note_mode(&self, training: bool) {
        self.pass.note_mode(&self.name, training, false);
    }
}

#[derive(Default)]
pub(crate) struct State {
    pub meter: Meter,
    pub variables: Variables,
    /// A backward pass has run since the last step.
    pub has_gradients: bool,
    /// One of the recorder's loss functions has run in this evaluation.
    pub has_seen_criterion: bool,
    /// The next backward pass is to say which variables it reaches.
    pub is_probing: bool,
    pub taps: Taps,
    batches: Batches,
    declared: Option<[Vec<BatchTensor>; 2]>,
    is_told_of_batches: bool,
    terms: Vec<Term>,
    /// The layers that each thread is calling, outermost first.
    stacks: HashMap<ThreadId, Vec<(Text, Pass)>>,
    has_begun: bool,
    has_warned: bool,
    is_closed: bool,
}

impl State {
    fn innermost_call(&self) -> Option<&(Text, Pass)> {
        self.stacks.get(&thread::current().id())?.last()
    }
}

pub(crate) struct Session {
    pub core: core::Recorder,
    state: Mutex<State>,
    pub strict: bool,
}

impl Session {
    pub fn new(core: core::Recorder, strict: bool) -> Self {
        Self { core, state: Mutex::default(), strict }
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        core::lock(&self.state)
    }

    /// Runs an observation. If it fails, training goes on without it.
    pub fn observe<T>(&self, observe: impl FnOnce(&mut State) -> Result<T>) -> Option<T> {
        let mut state = self.state();
        if state.is_closed || crate::checks::watch::is_on() {
            return None;
        }
        let error = match without_panics(|| observe(&mut state)) {
            Ok(observed) => return Some(observed),
            Err(error) => error,
        };
        assert!(!self.strict || thread::panicking(), "traintape: {error}");
        if !std::mem::replace(&mut state.has_warned, true) {
            let cause = error.to_string();
            let cause = cause.lines().next().unwrap_or_default();
            core::say(format_args!("traintape: an observation was dropped, and training goes on ({cause})"));
            self.core.unseen(&Unseen {
                signal: "observation".into(),
                reason: "libtorch refused an operation of the recorder's".into(),
            });
        }
        None
    }

    pub fn declare_batch(&self, state: &mut State, inputs: &[&Tensor], targets: &[&Tensor]) -> Result<()> {
        let training = is_grad_enabled();
        let mut measure = |part, tensors| state.batches.measure(&mut state.meter, part, tensors, training);
        state.declared = Some([measure(name::INPUTS, inputs)?, measure(name::TARGETS, targets)?]);
        state.is_told_of_batches = true;
        self.core.end_pass();
        Ok(())
    }

    fn write_declared(&self, state: &mut State, pass: &Pass) {
        for (part, tensors) in
            [name::INPUTS, name::TARGETS].into_iter().zip(state.declared.take().into_iter().flatten())
        {
            self.core.batch(pass, part, tensors);
        }
    }

    /// The pass of an outermost call.
    fn enter(&self, state: &mut State, layer: &Text, input: Option<&Tensor>, training: bool) -> Result<Pass> {
        let differentiable = is_grad_enabled();
        state.variables.review();
        if differentiable && !std::mem::replace(&mut state.has_begun, true) {
            let variables = state.variables.select(&self.core, None);
            state.variables.introduce(&self.core, &mut state.meter, &variables)?;
        }
        let chained = input.is_some_and(Tensor::requires_grad);
        let (pass, begins) = self.core.enter(layer, Entry { differentiable, training, chained });
        self.write_declared(state, &pass);
        if let Some(input) = input.filter(|_| begins && !state.is_told_of_batches) {
            let tensors = state.batches.measure(&mut state.meter, name::INPUTS, &[input], differentiable)?;
            self.core.batch(&pass, name::INPUTS, tensors);
        }
        Ok(pass)
    }

    /// The pass that a loss follows from; one of its own, if no layer is recorded.
    pub fn pass_of_loss(&self, state: &mut State, differentiable: bool) -> Result<Pass> {
        match self.core.current_pass(differentiable).filter(|_| state.declared.is_none() || self.core.is_in_pass()) {
            Some(pass) => {
                self.write_declared(state, &pass);
                Ok(pass)
            }
            None => self.enter(state, &Text::default(), None, differentiable),
        }
    }

    pub fn begin_call(&self, state: &mut State, layer: &Text, input: Option<&Tensor>, training: bool) -> Result<Call> {
        let pass = match state.innermost_call() {
            Some((_, pass)) => pass.clone(),
            None => self.enter(state, layer, input, training)?,
        };
        let number = (pass.is_detailed() && self.core.options().selects(layer)).then(|| pass.count_call(layer, false));
        state.stacks.entry(thread::current().id()).or_default().push((layer.clone(), pass.clone()));
        Ok(Call { pass, name: layer.clone(), number })
    }

    /// Records a call's tensor. Returns the one to use in its place, which it does only where it
    /// `may_replace` it, and only for a leaf.
    fn at_side(
        self: &Arc<Self>,
        state: &mut State,
        (call, side): (&Call, Kind),
        tensor: &Tensor,
        unit_axis: Option<i64>,
        may_replace: bool,
    ) -> Result<Option<Tensor>> {
        let Some(number) = call.number else { return Ok(None) };
        let site = Site { pass: call.pass.clone(), side, name: call.name.clone(), call: number, index: 0 };
        let stand_in = if may_replace { taps::stand_in(tensor)? } else { None };
        self.record(state, site, stand_in.as_ref().unwrap_or(tensor), unit_axis)?;
        Ok(stand_in)
    }

    /// Returns the tensor to use in the input's place, if any.
    ///
    /// A stand-in sums the gradients of the layer's uses of its input before those of any other use.
    /// That order would change bits, unless the layer is one of tch's own, which have a `unit_axis`.
    pub fn input(
        self: &Arc<Self>,
        state: &mut State,
        call: &Call,
        input: &Tensor,
        unit_axis: Option<i64>,
    ) -> Result<Option<Tensor>> {
        self.at_side(state, (call, Kind::Input), input, unit_axis, unit_axis.is_some())
    }

    /// Returns the tensor to use in the output's place, if any. `is_new` is false where the layer
    /// returned its input, which may have other uses.
    pub fn end_call(
        self: &Arc<Self>,
        state: &mut State,
        call: &Call,
        output: &Tensor,
        is_new: bool,
    ) -> Result<Option<Tensor>> {
        let thread = thread::current().id();
        if state.stacks.get_mut(&thread).is_some_and(|stack| stack.pop().is_none() || stack.is_empty()) {
            state.stacks.remove(&thread);
        }
        self.at_side(state, (call, Kind::Output), output, None, is_new)
    }

    /// Returns an alias, so that other uses of the term add nothing to its weight.
    pub fn term(self: &Arc<Self>, state: &mut State, name: &str, term: &Tensor) -> Result<Option<Tensor>> {
        if !is_grad_enabled() {
            return Ok(None);
        }
        let (alias, weight) = (term.f_alias()?, term.requires_grad().then(Arc::<OnceLock<_>>::default));
        if let Some(weight) = weight.clone() {
            self.listen(&alias, move |_, reading| _ = weight.set(reading))?;
        }
        state.terms.push(Term { name: name.into(), value: state.meter.tensor(term)?, weight });
        Ok(Some(alias))
    }

    pub fn evaluation_loss(&self, state: &mut State, loss: &Tensor) -> Result<()> {
        if state.has_seen_criterion {
            return Ok(());
        }
        let pass = match self.core.is_in_pass() {
            true => self.pass_of_loss(state, false)?,
            false => self.enter(state, &Text::default(), None, false)?,
        };
        self.core.criterion(&pass, name::LOSS, &Default::default(), state.meter.tensor(loss)?, [None, None]);
        Ok(())
    }

    pub fn begin_backward(&self, state: &mut State, loss: &Tensor) -> Result<()> {
        self.pass_of_loss(state, true)?;
        self.core.begin_backward(Backward { roots: vec![state.meter.tensor(loss)?], ..Backward::default() });
        state.has_gradients = true;
        state.taps.begin_backward();
        state.variables.review();
        state.variables.gradient_norms(&self.core, &mut state.meter, signals::GRAD_BEFORE)
    }

    pub fn end_backward(&self, state: &mut State) -> Result<()> {
        let tapped = state.taps.end_backward();
        // A term that this backward pass did not reach is no part of its loss.
        let reached = |Term { name, value, weight }| {
            let gradient = weight.map_or(Some(None), |weight| weight.get().cloned().map(Some))?;
            Some(Component { name, value: Some(value), gradient })
        };
        self.core.end_backward(state.terms.drain(..).filter_map(reached).collect());
        if std::mem::take(&mut state.is_probing) {
            let measurements = Measurements::WithoutGradient(state.variables.without_gradient(&self.core));
            self.core.probe(name::DIFFERENTIABLE, &Probe::measured(measurements));
        }
        state.variables.gradient_norms(&self.core, &mut state.meter, signals::GRAD_AFTER).and(tapped)
    }

    /// The panicking thread may hold the lock.
    pub fn end_by_panic(&self) -> End {
        let module = match self.state.try_lock() {
            Ok(state) => state.innermost_call().map(|(layer, _)| layer.to_string()),
            Err(_) => None,
        };
        End { reason: Reason::Exception, exception: Some("panic".into()), module, ..End::default() }
    }

    /// Keeps the unfinished step and finishes the file. `None` if that has been done, and in a forked child.
    pub fn close(&self) -> Option<core::Summary> {
        if self.core.is_inherited() {
            return None;
        }
        self.state.clear_poison();
        let end = if thread::panicking() { self.end_by_panic() } else { End::default() };
        self.observe(|state| {
            if state.has_gradients {
                let mut step = self.core.begin_step(None);
                step.unfinished();
                let variables = state.variables.select(&self.core, None);
                state.variables.gradients(&mut step, &mut state.meter, &variables, false)?;
                self.core.end_step(step);
            }
            Ok(())
        });
        self.observe(|state| state.meter.drain());
        *self.state() = State { is_closed: true, ..State::default() };
        self.core.finish(end).inspect(|summary| core::say(summary))
    }
}
