//! Puts causes before their symptoms, by the effects that their rules declare.

use super::effects::Onset;
use super::finding::{Finding, Severity};

/// Onsets are estimates: within this many steps, or this fraction of the later one, they are a tie.
const SLACK_STEPS: u64 = 3;
const SLACK_FRACTION: f64 = 0.05;
/// A loss that is flat throughout was not yet meant to have fallen in this first fraction of the run.
const OPENING: f64 = 0.2;

fn can_cause(cause: &Finding, symptom: &Finding) -> bool {
    cause.rule != symptom.rule && cause.effects.can_lead_to(&symptom.effects)
}

fn began_no_later(cause: &Finding, symptom: &Finding) -> bool {
    let slack = match symptom.effects.onset {
        // What such a symptom can itself bring about must have begun well before it, to be its cause.
        Onset::Exact if cause.effects.onset != Onset::InForwardPass && can_cause(symptom, cause) => {
            return cause.first_step + SLACK_STEPS < symptom.first_step;
        }
        Onset::Exact => 0,
        Onset::Throughout => SLACK_STEPS.max(((symptom.last_step - symptom.first_step) as f64 * OPENING) as u64),
        _ => SLACK_STEPS.max((cause.first_step as f64 * SLACK_FRACTION) as u64),
    };
    cause.first_step <= symptom.first_step.saturating_add(slack)
}

fn share_a_place(cause: &Finding, symptom: &Finding) -> bool {
    let within = |inner: &str, outer: &str| {
        inner.strip_prefix(outer).is_some_and(|rest| rest.is_empty() || rest.starts_with('.'))
    };
    // The origin alone is enough to go by, and keeps this linear.
    let touches = |origin: Option<&String>, others: &[String]| {
        origin.is_none_or(|origin| others.iter().any(|other| within(origin, other) || within(other, origin)))
    };
    touches(cause.places.first(), &symptom.places) || touches(symptom.places.first(), &cause.places)
}

fn explains(cause: &Finding, symptom: &Finding) -> bool {
    let is_in_time = match symptom.effects.onset {
        Onset::AtTheEnd => cause.last_step + SLACK_STEPS >= symptom.first_step,
        _ => began_no_later(cause, symptom),
    };
    let is_near = || !(cause.effects.is_local && symptom.effects.is_local) || share_a_place(cause, symptom);
    cause.is_alarm() && can_cause(cause, symptom) && is_in_time && is_near()
}

/// Orders findings, and fills in `caused_by`.
pub fn arrange(mut findings: Vec<Finding>) -> Vec<Finding> {
    findings.sort_by_key(Finding::trial_number);
    let trials = findings.chunk_by(|left, right| left.trial_number() == right.trial_number());
    let arranged: Vec<_> = trials.flat_map(|own| arrange_within_a_trial(own.to_vec())).collect();
    // No trial's note may come before another's fault.
    let mut groups: Vec<_> = arranged.chunk_by(|_, next| next.caused_by.is_some()).collect();
    groups.sort_by_key(|group| group[0].trial.is_some() && !group[0].is_alarm());
    groups.concat()
}

fn arrange_within_a_trial(mut waiting: Vec<Finding>) -> Vec<Finding> {
    // A finding may show more than its rule does, or less.
    waiting.sort_by_key(|finding| {
        let declared = finding.rule.rule().effects;
        (declared.leaves_training_alone(), declared.depth().max(finding.effects.depth()), finding.rule)
    });
    let mut arranged = Vec::new();
    while !waiting.is_empty() {
        // Where two could each explain the other, the one that was sorted first is the cause.
        let is_explained = |at: usize| {
            let mut others = waiting.iter().enumerate().filter(|(other, _)| *other != at);
            others.any(|(other, cause)| explains(cause, &waiting[at]) && (other < at || !explains(&waiting[at], cause)))
        };
        let mut leaders: Vec<usize> = (0..waiting.len()).filter(|&at| !is_explained(at)).collect();
        if leaders.iter().any(|&at| waiting[at].severity > Severity::Note) {
            leaders.retain(|&at| waiting[at].severity > Severity::Note);
        }
        let earliest = leaders.iter().map(|&at| &waiting[at]).min_by_key(|finding| finding.first_step);
        let leader = earliest.and_then(|earliest| leaders.iter().find(|&&at| began_no_later(&waiting[at], earliest)));

        let mut next_cause = arranged.len();
        arranged.push(waiting.remove(leader.copied().unwrap_or(0)));
        while let Some(cause) = arranged.get(next_cause).cloned() {
            let symptoms = waiting.extract_if(.., |symptom| explains(&cause, symptom));
            arranged.extend(symptoms.map(|symptom| Finding { caused_by: Some(cause.rule), ..symptom }));
            next_cause += 1;
        }
    }
    arranged
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::diagnose::rules::RuleId::{self, *};

    fn error(rule: RuleId, first_step: u64) -> Finding {
        rule.rule().finding(Severity::Error, first_step..=500, "")
    }

    fn arranged<const N: usize>(findings: [Finding; N]) -> Vec<(RuleId, Option<RuleId>)> {
        arrange(findings.into()).into_iter().map(|finding| (finding.rule, finding.caused_by)).collect()
    }

    #[test]
    fn a_symptom_follows_its_cause() {
        let found = arranged([error(NonFinite, 9), error(LrTooHigh, 0)]);
        assert_eq!(found, [(LrTooHigh, None), (NonFinite, Some(LrTooHigh))]);
    }

    #[test]
    fn what_began_later_caused_nothing_that_began_earlier() {
        assert_eq!(arranged([error(LrTooLow, 200), error(FlatLoss, 0)]), [(FlatLoss, None), (LrTooLow, None)]);
    }

    #[test]
    fn a_note_causes_nothing_and_comes_last() {
        let note = Finding { severity: Severity::Note, ..error(MissingGradient, 0) };
        assert_eq!(arranged([note, error(FlatLoss, 50)]), [(FlatLoss, None), (MissingGradient, None)]);
    }

    #[test]
    fn of_two_that_could_explain_each_other_the_one_nearer_to_the_data_leads() {
        let found = arranged([error(RisingLoss, 0), error(ExplodingGradient, 0)]);
        assert_eq!(found, [(ExplodingGradient, None), (RisingLoss, Some(ExplodingGradient))]);
        for symptom in [SaturatedUnits, DeadUnits] {
            assert_eq!(arranged([error(symptom, 9), error(ClassImbalance, 0)])[1], (symptom, Some(ClassImbalance)));
        }
    }

    #[test]
    fn a_fault_that_leaves_training_alone_follows_those_that_harm_it() {
        assert_eq!(arranged([error(EvalLeak, 0), error(LabelConflict, 0)]), [(LabelConflict, None), (EvalLeak, None)]);
    }

    #[test]
    fn local_faults_are_related_only_in_the_same_layers() {
        let stalled = |layer| error(StalledWeights, 0).at([layer]);
        let zero = || error(ZeroGradient, 0).at(["encoder"]);
        assert_eq!(arranged([zero(), stalled("encoder.weight")])[1], (StalledWeights, Some(ZeroGradient)));
        assert_eq!(arranged([zero(), stalled("decoder.weight")])[1], (StalledWeights, None));
    }

    #[test]
    fn a_spike_explains_what_begins_with_it_unless_that_shows_in_the_forward_pass() {
        assert_eq!(arranged([error(DeadUnits, 49), error(LossSpike, 50)])[0], (LossSpike, None));
        assert_eq!(arranged([error(DeadUnits, 40), error(LossSpike, 50)])[0], (DeadUnits, None));
        assert_eq!(arranged([error(SaturatedUnits, 50), error(LossSpike, 50)])[0], (SaturatedUnits, None));
    }

    #[test]
    fn only_a_fault_that_lasts_until_a_crash_explains_it() {
        let nan = |last_step| Finding { last_step, ..error(NonFinite, 10) };
        assert_eq!(arranged([nan(499), error(Crashed, 500)])[1], (Crashed, Some(NonFinite)));
        assert_eq!(arranged([nan(20), error(Crashed, 500)])[1], (Crashed, None));
    }
}
