//! What a recorder shares with its layers and optimizers.

use std::sync::{Mutex, MutexGuard, PoisonError};

use tch::{Device, Kind, TchError, Tensor};
use traintape_core::{self as core, Backward, BatchTensor, Component, Entry, Pass, Reading, Site};
use traintape_schemas::detail::{End, Probe, Reason, Unseen};
use traintape_schemas::{self as schemas, Text, name};

use crate::batch::Batches;
use crate::measure::Meter;
use crate::taps::{self, Taps};
use crate::variables::Variables;

type Result<T> = std::result::Result<T, TchError>;

/// A term of the coming loss, and the leaf that will hold its weight.
struct Term {
    name: Text,
    value: Reading,
    leaf: Option<Tensor>,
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
    taps: Taps,
    batches: Batches,
    declared: Option<[Vec<BatchTensor>; 2]>,
    is_told_of_batches: bool,
    terms: Vec<Term>,
    /// The layers that are being called, outermost first.
    stack: Vec<(Text, Pass)>,
    has_begun: bool,
    has_warned: bool,
    is_closed: bool,
}

/// tch has no getter for the gradient mode, so an op has to show it.
pub(crate) fn is_grad_enabled() -> Result<bool> {
    Ok(Tensor::f_zeros([0], (Kind::Float, Device::Cpu))?.f_set_requires_grad(true)?.f_neg()?.requires_grad())
}

pub(crate) struct Session {
    pub core: core::Recorder,
    state: Mutex<State>,
    strict: bool,
}

impl Session {
    pub fn new(core: core::Recorder, strict: bool) -> Self {
        Self { core, state: Mutex::default(), strict }
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Runs an observation. If it fails, training goes on without it.
    pub fn observe<T>(&self, observe: impl FnOnce(&mut State) -> Result<T>) -> Option<T> {
        let mut state = self.state();
        if state.is_closed || crate::checks::watch::is_on() {
            return None;
        }
        let error = match observe(&mut state) {
            Ok(observed) => return Some(observed),
            Err(error) => error,
        };
        assert!(!self.strict || std::thread::panicking(), "traintape: {error}");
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
        let training = is_grad_enabled()?;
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
        let differentiable = is_grad_enabled()?;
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
        let pass = match state.stack.last() {
            Some((_, pass)) => pass.clone(),
            None => self.enter(state, layer, input, training)?,
        };
        let number = (pass.is_detailed() && self.core.options().selects(layer)).then(|| pass.count_call(layer, false));
        state.stack.push((layer.clone(), pass.clone()));
        Ok(Call { pass, name: layer.clone(), number })
    }

    fn measure(
        &self,
        state: &mut State,
        call: &Call,
        side: schemas::Kind,
        tensor: &Tensor,
        unit_axis: Option<i64>,
    ) -> Result<Option<Site>> {
        let Some(number) = call.number else { return Ok(None) };
        let site = Site { pass: call.pass.clone(), side, name: call.name.clone(), call: number, index: 0 };
        let reading = state.meter.tensor(tensor)?;
        self.core.activation(&site, reading.clone());
        if let Some(axis) =
            unit_axis.filter(|_| tensor.requires_grad() && tensor.dim() > 1 && self.core.is_rectified(&site, &reading))
        {
            let axis = axis.rem_euclid(tensor.dim() as i64) as usize;
            self.core.units(&site, state.meter.units(tensor, axis)?, tensor.size()[axis] as usize);
        }
        Ok(Some(site))
    }

    /// Returns the tensor to use in the input's place, if any.
    ///
    /// A tap sums the gradients of the layer's uses of its input before those of any other use.
    /// That order would change bits, unless the layer is one of tch's own, which have a `unit_axis`.
    pub fn input(
        &self,
        state: &mut State,
        call: &Call,
        input: &Tensor,
        unit_axis: Option<i64>,
    ) -> Result<Option<Tensor>> {
        let reads_once = unit_axis.is_some();
        match self.measure(state, call, schemas::Kind::Input, input, unit_axis)? {
            Some(site) if !state.taps.share(input, &site) && reads_once => state.taps.tap(input, site),
            _ => Ok(None),
        }
    }

    /// Returns the tensor to use in the output's place, if any. `is_new` is false where the layer
    /// returned its input, which may have other uses.
    pub fn end_call(&self, state: &mut State, call: &Call, output: &Tensor, is_new: bool) -> Result<Option<Tensor>> {
        state.stack.pop();
        match self.measure(state, call, schemas::Kind::Output, output, None)? {
            Some(site) if !state.taps.share(output, &site) && is_new => state.taps.tap(output, site),
            _ => Ok(None),
        }
    }

    pub fn term(&self, state: &mut State, name: &str, term: &Tensor) -> Result<Option<Tensor>> {
        if !is_grad_enabled()? {
            return Ok(None);
        }
        let (sum, leaf) = taps::with_leaf(term)?.unzip();
        state.terms.push(Term { name: name.into(), value: state.meter.tensor(term)?, leaf });
        Ok(sum)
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
        state.variables.gradient_norms(&self.core, &mut state.meter, name::GRAD_BEFORE)
    }

    pub fn end_backward(&self, state: &mut State) -> Result<()> {
        for (tapped, gradient) in state.taps.take_reached() {
            let reading = state.meter.tensor(&gradient)?;
            tapped.sites.iter().rev().for_each(|site| self.core.gradient(site, reading.clone()));
        }
        let mut components = Vec::new();
        for Term { name, value, leaf } in std::mem::take(&mut state.terms) {
            // A term that this backward pass did not reach is no part of its loss.
            let weight = match leaf.as_ref().map(taps::gradient) {
                Some(None) => continue,
                weight => weight.flatten().map(|weight| state.meter.tensor(&weight)).transpose()?,
            };
            components.push(Component { name, value: Some(value), gradient: weight });
        }
        self.core.end_backward(components);
        if std::mem::take(&mut state.is_probing) {
            let culprits = state.variables.without_gradient(&self.core);
            self.core
                .probe("differentiable", &Probe { passed: Some(culprits.is_empty()), culprits, notes: Vec::new() });
        }
        state.variables.gradient_norms(&self.core, &mut state.meter, name::GRAD_AFTER)
    }

    /// The panicking thread may hold the lock.
    pub fn end_by_panic(&self) -> End {
        let module = match self.state.try_lock() {
            Ok(state) => state.stack.last().map(|(layer, _)| layer.to_string()),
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
        let end = if std::thread::panicking() { self.end_by_panic() } else { End::default() };
        self.observe(|state| {
            if state.has_gradients {
                let mut step = self.core.begin_step(None);
                step.unfinished();
                Variables::gradients(&mut step, &mut state.meter, &state.variables.select(&self.core, None))?;
                self.core.end_step(step);
            }
            Ok(())
        });
        self.observe(|state| state.meter.drain());
        *self.state() = State { is_closed: true, ..State::default() };
        self.core.finish(end).inspect(|summary| core::say(summary))
    }
}
