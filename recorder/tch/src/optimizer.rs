//! An optimizer that reports its steps. tch's own shows neither its rate nor when it steps.

use std::cell::Cell;
use std::collections::{BTreeMap, BTreeSet};
use std::fmt::{self, Debug};
use std::sync::Arc;

use serde_json::Value;
use tch::nn::{self, OptimizerConfig, VarStore};
use tch::{TchError, Tensor};
use traintape_core::{Place, Reading};
use traintape_schemas::{Text, detail, signals};

use crate::layer::class_name;
use crate::session::Session;

/// The fields of a configuration, which tch shows through `Debug` alone.
fn settings(config: &impl Debug) -> BTreeMap<String, Value> {
    let text = format!("{config:?}");
    let fields = text.split(['{', ',', '}']).filter_map(|field| field.split_once(':'));
    let name = |field: &str| if field == "wd" { "weight_decay".to_owned() } else { field.to_owned() };
    fields.filter_map(|(field, value)| Some((name(field.trim()), value.trim().parse().ok()?))).collect()
}

/// Stands in for [`nn::Optimizer`], with the same methods. From
/// [`Recorder::optimizer`](crate::Recorder::optimizer).
pub struct Optimizer {
    inner: nn::Optimizer,
    session: Arc<Session>,
    name: Text,
    store: usize,
    rate: f64,
    group_rates: BTreeMap<usize, f64>,
    /// The steps that its state has seen; `None` if it keeps no state.
    steps: Option<u64>,
    clip_norm: Cell<Option<f64>>,
}

impl Debug for Optimizer {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.debug_struct("Optimizer").field("name", &self.name).field("rate", &self.rate).finish_non_exhaustive()
    }
}

impl Optimizer {
    pub(crate) fn new<C: OptimizerConfig + Debug>(
        session: &Arc<Session>,
        config: C,
        store: &VarStore,
        rate: f64,
    ) -> Result<Self, TchError> {
        let detail =
            detail::Optimizer { class: class_name::<C>().into(), family: None, groups: vec![settings(&config)] };
        let inner = config.build(store, rate)?;
        let variables = &mut session.state().variables;
        let store = variables.add(store, None);
        variables.snapshots.expect_state();
        let name = variables.name_optimizer(store, &detail.class);
        session.core.optimizer(&name, &detail);
        let is_stateless =
            detail.class == "Sgd" && detail.groups[0].get("momentum").and_then(Value::as_f64) == Some(0.0);
        Ok(Self {
            steps: (!is_stateless).then_some(0),
            clip_norm: Cell::default(),
            inner,
            session: session.clone(),
            name,
            store,
            rate,
            group_rates: BTreeMap::new(),
        })
    }

    /// Clears the gradients, runs the backward pass and steps.
    pub fn backward_step(&mut self, loss: &Tensor) {
        self.zero_grad();
        self.backward(loss);
        self.take_step(true);
    }

    /// Like [`backward_step`](Self::backward_step), clamping each gradient element to `max`.
    pub fn backward_step_clip(&mut self, loss: &Tensor, max: f64) {
        self.backward_and(loss, |optimizer| optimizer.clip_grad_value(max));
    }

    /// Like [`backward_step`](Self::backward_step), clipping the gradients' norm to `max`.
    pub fn backward_step_clip_norm(&mut self, loss: &Tensor, max: f64) {
        self.backward_and(loss, |optimizer| optimizer.clip_grad_norm(max));
    }

    fn backward_and(&mut self, loss: &Tensor, clip: impl FnOnce(&Self)) {
        self.zero_grad();
        self.backward(loss);
        clip(self);
        self.step();
    }

    /// Clears the gradients.
    pub fn zero_grad(&mut self) {
        self.inner.zero_grad();
    }

    /// Use it in place of `loss.backward()`, as when accumulating gradients.
    pub fn backward(&self, loss: &Tensor) {
        let session = &self.session;
        session.observe(|state| session.begin_backward(state, loss));
        loss.backward();
        session.observe(|state| session.end_backward(state));
    }

    /// Clamps each gradient element to `max`.
    pub fn clip_grad_value(&self, max: f64) {
        self.inner.clip_grad_value(max);
    }

    /// Clips the gradients' norm to `max`.
    pub fn clip_grad_norm(&self, max: f64) {
        self.clip_norm.set(Some(max));
        self.inner.clip_grad_norm(max);
    }

    /// Updates the weights, and ends a step of the trace.
    pub fn step(&mut self) {
        self.take_step(false);
    }

    fn take_step(&mut self, are_gradients_untouched: bool) {
        let core = &self.session.core;
        let mut step = core.begin_step(Some(&self.name));
        self.steps = self.steps.map(|steps| steps + 1);
        for (signal, value) in [
            (signals::OPTIMIZER_STEPS, self.steps.map(|steps| steps as f64)),
            (signals::CLIP_NORM, self.clip_norm.take()),
        ] {
            let Some(reading) = value.map(Reading::of_number) else { continue };
            core.signal(signal, Place::Step(&mut step), reading).expect("it is a signal of steps");
        }
        let variables = self.session.observe(|state| {
            let variables = state.variables.select(core, Some(self.store));
            let groups: BTreeSet<u32> =
                variables.iter().filter_map(|variable| variable.holding.as_ref()?.group).collect();
            for group in groups {
                step.rate(group, Reading::of_number(*self.group_rates.get(&(group as usize)).unwrap_or(&self.rate)));
            }
            state.variables.introduce(core, &mut state.meter, &variables)?;
            state.variables.gradients(&mut step, &mut state.meter, &variables, are_gradients_untouched)?;
            state.variables.snapshots.borrow(core, &variables, step.is_detailed());
            Ok(variables)
        });
        self.inner.step();
        self.session.observe(|state| {
            let measured = state.variables.weights(&mut step, &mut state.meter, &variables.unwrap_or_default());
            state.variables.snapshots.give_back();
            core.end_step(step);
            state.has_gradients = false;
            state.meter.send().and(measured)
        });
    }

    /// Sets the learning rate of all groups.
    pub fn set_lr(&mut self, lr: f64) {
        self.inner.set_lr(lr);
        self.rate = lr;
        self.group_rates.clear();
    }

    /// Sets the learning rate of one group.
    pub fn set_lr_group(&mut self, group: usize, lr: f64) {
        self.inner.set_lr_group(group, lr);
        self.group_rates.insert(group, lr);
    }

    /// Sets the momentum of all groups.
    pub fn set_momentum(&mut self, momentum: f64) {
        self.inner.set_momentum(momentum);
    }

    /// Sets the momentum of one group.
    pub fn set_momentum_group(&mut self, group: usize, momentum: f64) {
        self.inner.set_momentum_group(group, momentum);
    }

    /// Sets the weight decay of all groups.
    pub fn set_weight_decay(&mut self, weight_decay: f64) {
        self.inner.set_weight_decay(weight_decay);
    }

    /// Sets the weight decay of one group.
    pub fn set_weight_decay_group(&mut self, group: usize, weight_decay: f64) {
        self.inner.set_weight_decay_group(group, weight_decay);
    }

    /// The variables that it updates.
    pub fn trainable_variables(&self) -> Vec<Tensor> {
        self.inner.trainable_variables()
    }
}
