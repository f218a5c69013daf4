//! The rules. To add one, write its file and add a line to the registry below.

use crate::facts::{Facts, Lacking};
use crate::finding::{Finding, NotChecked};

/// Findings, of which a healthy run has none; or what the trace lacks for a judgement.
pub type Verdict = Result<Vec<Finding>, Lacking>;

/// Where a cause's symptom may lie.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Reach {
    Anywhere,
    SamePlace,
}

pub struct Rule {
    pub id: &'static str,
    pub check: fn(&Facts) -> Verdict,
    /// The rules whose findings this fault can bring about anywhere in the model.
    pub causes: &'static [&'static str],
    /// Those that it can bring about only where it is itself.
    pub causes_in_place: &'static [&'static str],
}

impl Rule {
    pub fn reach(&self, symptom: &str) -> Option<Reach> {
        let in_place = self.causes_in_place.contains(&symptom).then_some(Reach::SamePlace);
        self.causes.contains(&symptom).then_some(Reach::Anywhere).or(in_place)
    }
}

mod duplicate_batch;
mod exploding_gradient;
mod flat_loss;
mod loss_imbalance;
mod lr_too_high;
mod lr_too_low;
mod missing_gradient;
mod non_finite;
mod rising_loss;
mod stalled_weights;
mod vanishing_gradient;
mod zero_gradient;

/// Among findings that began together, this is the order: data and wiring, then rates and initial
/// weights, then gradients and units, then the loss.
pub const ALL: &[Rule] = &[
    duplicate_batch::RULE,
    missing_gradient::RULE,
    lr_too_high::RULE,
    loss_imbalance::RULE,
    exploding_gradient::RULE,
    vanishing_gradient::RULE,
    zero_gradient::RULE,
    lr_too_low::RULE,
    stalled_weights::RULE,
    non_finite::RULE,
    rising_loss::RULE,
    flat_loss::RULE,
];

pub fn by_id(id: &str) -> Option<&'static Rule> {
    ALL.iter().find(|rule| rule.id == id)
}

pub fn check_all(facts: &Facts) -> (Vec<Finding>, Vec<NotChecked>) {
    let (mut findings, mut not_checked) = (Vec::new(), Vec::new());
    for rule in ALL {
        match (rule.check)(facts) {
            Ok(found) => findings.extend(found.into_iter().map(|finding| Finding { rule: rule.id, ..finding })),
            Err(reason) => not_checked.push(NotChecked { rule: rule.id, reason }),
        }
    }
    (findings, not_checked)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_symptom_is_another_rule() {
        for rule in ALL {
            for symptom in rule.causes.iter().chain(rule.causes_in_place) {
                assert!(by_id(symptom).is_some() && *symptom != rule.id, "{} names {symptom}", rule.id);
            }
        }
    }
}
