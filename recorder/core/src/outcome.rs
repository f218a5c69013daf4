//! What a step came to, for a front end that acts on it while training goes on.

use std::collections::BTreeMap;

use traintape_schemas::{Kind, Phase, Role, Row, Text, name};

use crate::HashMap;
use crate::spikes::Spikes;

/// A step whose numbers have all arrived.
#[derive(Clone, Debug, Default)]
pub struct Outcome {
    /// Its number.
    pub step: u64,
    /// Its training passes.
    pub passes: Vec<u64>,
    /// Its scalars by name, and its norms as `kind/name`.
    pub values: BTreeMap<String, f64>,
    /// What a NaN or Inf reached in it, in words, unless a scaler skipped the step.
    pub harm: Option<String>,
}

/// Reads finished rows, and sums up each step.
#[derive(Default)]
pub(crate) struct Outcomes {
    /// Whether a front end collects them. Harm is noticed either way.
    pub are_wanted: bool,
    pub first_harm: Option<u64>,
    /// Set at any harm and at any spike, until it is taken.
    pub has_sign_of_harm: bool,
    spikes: Spikes,
    current: Outcome,
    ended: Vec<Outcome>,
    /// Masks and tables of scores may hold infinities from the start.
    meant_infinities: HashMap<Text, u64>,
}

impl Outcomes {
    pub fn read(&mut self, row: &Row) {
        if row.kind == Kind::Pass && row.phase == Some(Phase::Train) {
            self.current.passes.extend(row.pass);
        }
        let Some(stats) = &row.stats else { return };
        self.has_sign_of_harm |= self.spikes.is_shown_by(row);
        let is_finite = stats.finite_count() == stats.numel;
        let harm = match row.kind {
            _ if is_finite => None,
            Kind::Scalar if &*row.name == name::LOSS => Some("the loss".to_owned()),
            Kind::Grad => Some(format!("the gradient of {}", row.name)),
            Kind::InitialWeight | Kind::Weight | Kind::Buffer => {
                let may_be_meant =
                    row.kind == Kind::InitialWeight || (row.kind == Kind::Buffer && !row.name.contains("running_"));
                let meant = self.meant_infinities.entry(row.name.clone()).or_insert(if may_be_meant {
                    stats.inf_count
                } else {
                    0
                });
                (stats.nan_count > 0 || stats.inf_count > *meant).then(|| row.name.to_string())
            }
            _ => None,
        };
        self.current.harm = self.current.harm.take().or(harm);
        if self.are_wanted {
            let norm = if is_finite { stats.l2 } else { f64::NAN };
            let is_first_call = row.phase == Some(Phase::Train) && (row.call, row.index) == (Some(0), Some(0));
            let entry = match (row.kind, row.index) {
                (Kind::Scalar, Some(group @ 1..)) => row.value.map(|rate| (format!("{}/{group}", row.name), rate)),
                (Kind::Scalar, _) if row.role != Some(Role::Logged) => {
                    row.value.map(|value| (row.name.to_string(), value))
                }
                (Kind::Output | Kind::GradOutput, _) if !is_first_call || row.name.is_empty() => None,
                (Kind::Output | Kind::GradOutput | Kind::Grad | Kind::Weight | Kind::Update, _) => {
                    Some((format!("{}/{}", <&str>::from(row.kind), row.name), norm))
                }
                _ => None,
            };
            self.current.values.extend(entry);
        }
    }

    /// Takes in how many of the parameters that a step has looked at have no gradient.
    pub fn count_missing_gradients(&mut self, optimizer: Option<&Text>, is_detailed: bool, missing: usize) {
        self.has_sign_of_harm |= self.spikes.has_lost_gradients(optimizer, is_detailed, missing);
    }

    /// One optimizer's part in a step is over.
    pub fn end(&mut self, step: u64, is_skipped: bool) {
        let mut outcome = Outcome { step, ..std::mem::take(&mut self.current) };
        outcome.harm = outcome.harm.filter(|_| !is_skipped);
        self.has_sign_of_harm |= outcome.harm.is_some();
        self.first_harm = self.first_harm.or(outcome.harm.as_ref().map(|_| step));
        if self.are_wanted {
            self.ended.push(outcome);
        }
    }

    pub fn take(&mut self) -> Vec<Outcome> {
        std::mem::take(&mut self.ended)
    }
}
