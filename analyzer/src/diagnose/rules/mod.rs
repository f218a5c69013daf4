//! The rules. To add one, write its file and add a line to the registry below.

mod columns;

use crate::diagnose::finding::{Finding, Severity};
use crate::model::facts::{Facts, Lacking, Track};
use crate::present::plot::Plot;
use crate::support::guard;

/// Findings, of which a healthy run has none; or what the trace lacks for a judgement.
pub type Verdict = Result<Vec<Finding>, Lacking>;

/// Where a cause's symptom may lie.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Reach {
    Anywhere,
    SamePlace,
}

/// Which ranks of a distributed run must show a fault.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Scope {
    /// For facts, which one rank is enough to prove.
    AnyRank,
    /// For judgements of noisy series, which one rank of many could get wrong by chance.
    MostRanks,
    /// The rule compares the ranks itself, and is asked once.
    AcrossRanks,
}

pub struct Rule {
    pub id: &'static str,
    check: fn(&Facts) -> Verdict,
    pub scope: Scope,
    /// Without these, it is not checked.
    pub columns: &'static [columns::Group],
    /// Shows the evidence of a finding that has no chart of its own.
    pub plot: Plot,
    /// The rules whose findings this fault can bring about anywhere in the model.
    pub causes: &'static [&'static [&'static str]],
    /// Those that it can bring about only where it is itself.
    pub causes_in_place: &'static [&'static str],
    pub about: About,
}

/// A rule's explanation, for `analyze explain` and for the docs.
pub struct About {
    pub meaning: &'static str,
    /// How it is decided.
    pub method: &'static str,
    /// The healthy runs that look like it.
    pub quiet: &'static str,
    /// Usual causes, and their fixes.
    pub remedies: &'static [&'static str],
    /// Whether, or with which calls, the tch front end records what it needs.
    pub with_tch: &'static str,
}

/// What nearly any fault does to the loss.
const LOSS: &[&str] = &["flat-loss", "rising-loss", "loss-spike", "class-imbalance", "overfitting"];
/// What follows when numbers grow too large.
const RUNAWAY: &[&str] =
    &["exploding-gradient", "non-finite", "skipped-steps", "dead-units", "saturated-units", "loss-imbalance"];
/// What follows when no gradient passes.
const STILLNESS: &[&str] = &["zero-gradient", "vanishing-gradient", "stalled-weights", "lr-too-low", "lost-updates"];

/// For a rule that needs the level of chance to tell an error from a note, or from nothing.
fn judge_losses(facts: &Facts, least_steps: usize, judge: fn(&Facts, &Track) -> Option<Finding>) -> Verdict {
    facts.need_loss()?;
    facts.need_steps(least_steps)?;
    let findings: Vec<_> = facts.tracks.iter().filter_map(|track| judge(facts, track)).collect();
    if findings.iter().all(|finding| finding.severity == Severity::Note) {
        facts.need_columns_for_chance()?;
    }
    Ok(findings)
}

impl Rule {
    pub fn apply(&self, facts: &Facts) -> Verdict {
        facts.need_columns(self.columns.iter().copied().flatten())?;
        guard::caught(|| (self.check)(facts))
            .unwrap_or_else(|| Err("it failed on this trace's rows; please report that, with the trace".into()))
    }

    pub fn reach(&self, symptom: &str) -> Option<Reach> {
        let in_place = self.causes_in_place.contains(&symptom).then_some(Reach::SamePlace);
        let anywhere = symptom != self.id && self.causes.iter().any(|group| group.contains(&symptom));
        anywhere.then_some(Reach::Anywhere).or(in_place)
    }
}

mod bad_init;
mod batch_mixing;
mod class_imbalance;
pub mod crashed;
mod dead_units;
mod discarded_gradient;
mod double_softmax;
mod duplicate_batch;
mod eval_leak;
mod exploding_gradient;
mod flat_loss;
mod input_scale;
mod label_conflict;
mod loss_broadcast;
mod loss_imbalance;
mod loss_spike;
mod lost_updates;
mod lr_too_high;
mod lr_too_low;
mod missing_gradient;
mod no_valid_targets;
mod non_finite;
mod not_in_optimizer;
mod optimizer_reset;
mod over_clipping;
mod overfitting;
mod rank_divergence;
mod rank_duplicate_data;
mod rising_loss;
mod rng_replay;
mod saturated_units;
mod skipped_steps;
mod stale_gradient;
mod stalled_weights;
mod train_eval_mode;
mod unshuffled_data;
mod vanishing_gradient;
mod zero_gradient;

/// Among findings that began together, this is the order: data and wiring, then rates and initial
/// weights, then gradients and units, then the loss, and last the crash.
pub const ALL: &[Rule] = &[
    rank_duplicate_data::RULE,
    rank_divergence::RULE,
    no_valid_targets::RULE,
    rng_replay::RULE,
    duplicate_batch::RULE,
    unshuffled_data::RULE,
    label_conflict::RULE,
    eval_leak::RULE,
    loss_broadcast::RULE,
    double_softmax::RULE,
    batch_mixing::RULE,
    not_in_optimizer::RULE,
    discarded_gradient::RULE,
    missing_gradient::RULE,
    stale_gradient::RULE,
    train_eval_mode::RULE,
    input_scale::RULE,
    optimizer_reset::RULE,
    bad_init::RULE,
    lost_updates::RULE,
    lr_too_high::RULE,
    skipped_steps::RULE,
    loss_imbalance::RULE,
    exploding_gradient::RULE,
    saturated_units::RULE,
    over_clipping::RULE,
    dead_units::RULE,
    vanishing_gradient::RULE,
    zero_gradient::RULE,
    lr_too_low::RULE,
    stalled_weights::RULE,
    non_finite::RULE,
    class_imbalance::RULE,
    loss_spike::RULE,
    rising_loss::RULE,
    overfitting::RULE,
    flat_loss::RULE,
    crashed::RULE,
];

pub const CRASHED: &str = crashed::RULE.id;

pub fn by_id(id: &str) -> Option<&'static Rule> {
    ALL.iter().find(|rule| rule.id == id)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_symptom_is_a_rule() {
        for rule in ALL {
            for symptom in rule.causes.iter().copied().flatten().chain(rule.causes_in_place) {
                assert!(by_id(symptom).is_some(), "{} names {symptom}", rule.id);
            }
        }
    }
}
