//! What a front end observes around an optimizer's step.

use std::sync::Arc;

use traintape_schemas::detail::ParameterState;
use traintape_schemas::{Kind, Role, Row, Text, name};

use crate::Reading;
use crate::event::{Ending, Observation, Source};
use crate::schedule::Plan;

/// A step in the making, from [`Recorder::begin_step`](crate::Recorder::begin_step).
#[derive(Debug)]
pub struct Step {
    pub(crate) optimizer: Option<Text>,
    pub(crate) ending: Ending,
    pub(crate) observations: Vec<Observation>,
    pub(crate) checks: Vec<Observation>,
    pub(crate) layouts: Vec<(Role, Text, Reading, Option<Arc<ParameterState>>)>,
    pub(crate) plan: Plan,
}

impl Step {
    pub(crate) fn new(optimizer: Option<Text>, plan: Plan) -> Self {
        let ending = Ending::Certain { skipped: None };
        Self { optimizer, ending, observations: Vec::new(), checks: Vec::new(), layouts: Vec::new(), plan }
    }

    /// Whether weights, updates and buffers are due at this step. At other steps, gradients are only
    /// checked for NaN and Inf.
    pub fn is_detailed(&self) -> bool {
        self.plan.measure
    }

    /// Whether the snapshots must be current after this step, because the next one is detailed.
    pub fn prepares_next(&self) -> bool {
        self.plan.prepare
    }

    fn tensor(&mut self, kind: Kind, name: &Text, reading: Reading, scale: Option<Reading>) {
        self.observations.push(Observation::new(Row::new(kind, name.clone()), Source::Tensor { reading, scale }));
    }

    /// The gradient that the optimizer consumes, with the loss scale that it still carries.
    pub fn gradient(&mut self, name: &Text, reading: Option<Reading>, scale: Option<Reading>) {
        let source = reading.map_or(Source::Nothing, |reading| Source::Tensor { reading, scale });
        let list = if self.plan.measure { &mut self.observations } else { &mut self.checks };
        list.push(Observation::new(Row::new(Kind::Grad, name.clone()), source));
    }

    /// A parameter after the step, and its change if that was measured.
    pub fn weight(&mut self, name: &Text, parameter: Arc<ParameterState>, weight: Reading, update: Option<Reading>) {
        self.layouts.push((Role::Weight, name.clone(), weight.clone(), Some(parameter)));
        self.tensor(Kind::Weight, name, weight, None);
        update.into_iter().for_each(|update| self.update(name, update));
    }

    /// A parameter's change in the step.
    pub fn update(&mut self, name: &Text, update: Reading) {
        if self.plan.is_prepared {
            self.tensor(Kind::Update, name, update, None);
        }
    }

    /// A buffer after the step.
    pub fn buffer(&mut self, name: &Text, reading: Reading) {
        self.layouts.push((Role::Buffer, name.clone(), reading.clone(), None));
        self.tensor(Kind::Buffer, name, reading, None);
    }

    /// The learning rate of a parameter group.
    pub fn rate(&mut self, group: u32, reading: Reading) {
        let row = Row { index: Some(group), ..Row::new(Kind::Scalar, name::LR) };
        self.observations.push(Observation::new(row, Source::Scalar(reading)));
    }

    /// Marks the step as skipped by a loss scaler, unless `flag` is 0.
    pub fn skipped_if(&mut self, flag: Reading) {
        self.ending = Ending::Certain { skipped: Some(flag) };
    }

    /// Makes this a step only if one of `updates` is not zero, for loops without an optimizer.
    pub fn only_if_changed(&mut self, updates: Vec<Reading>) {
        self.ending = Ending::IfChanged(updates);
    }

    /// Says that the run ended before the optimizer stepped.
    pub fn unfinished(&mut self) {
        self.ending = Ending::Unfinished;
    }
}
