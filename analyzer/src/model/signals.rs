//! A run's [signals](traintape_schemas::signals), each measurement with the place where it was taken.

use std::collections::BTreeMap;

use traintape_schemas::signals::Signal;
use traintape_schemas::{Phase, Role, Text};

use super::{Series, within};

/// One measurement of a signal. Fields that are outside the signal's scope keep their defaults.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Measurement {
    pub step: u64,
    pub order: u64,
    /// The [id](super::Pass::id) of its forward pass.
    pub pass: u64,
    pub phase: Option<Phase>,
    /// Which call of `module` in the pass; without a module, which measurement in the pass.
    pub call: u32,
    pub module: Option<Text>,
    /// Which backward pass in the step.
    pub backward: u32,
    pub optimizer: Option<Text>,
    pub role: Option<Role>,
    /// `None` if the value is withheld, and the private file is not at hand.
    pub value: Option<f64>,
    pub fingerprint: Option<u64>,
}

/// The measurements by the signal's name, in execution order.
#[derive(Clone, Debug, Default)]
pub struct Signals(BTreeMap<String, Vec<Measurement>>);

impl Signals {
    pub fn add(&mut self, signal: &str, measurement: Measurement) {
        match self.0.get_mut(signal) {
            Some(measurements) => measurements.push(measurement),
            None => _ = self.0.insert(signal.into(), vec![measurement]),
        }
    }

    /// Restores the execution order, after measurements were added in another.
    pub(super) fn sort(&mut self) {
        self.0.values_mut().for_each(|measurements| measurements.sort_by_key(|own| (own.step, own.order)));
    }

    /// What `cut` leaves of each signal's measurements.
    pub(super) fn cut(&self, cut: impl Fn(&[Measurement]) -> Vec<Measurement>) -> Self {
        let cut = self.0.iter().map(|(name, all)| (name.clone(), cut(all)));
        Self(cut.filter(|(_, measurements)| !measurements.is_empty()).collect())
    }

    pub fn of(&self, signal: Signal) -> &[Measurement] {
        self.0.get(signal.name).map_or(&[], Vec::as_slice)
    }

    /// All values of a signal by step, or `None` if it was never measured.
    pub fn series(&self, signal: Signal) -> Option<Series> {
        Some(self.0.get(signal.name)?.iter().filter_map(|own| Some((own.step, own.value?))).collect())
    }

    /// The first value of a signal in a step.
    pub fn at(&self, signal: Signal, step: u64) -> Option<f64> {
        within(self.of(signal), step..=step, |own| own.step).iter().find_map(|own| own.value)
    }
}
