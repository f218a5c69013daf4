//! Puts causes before their symptoms.

use crate::diagnose::finding::{Finding, Severity};
use crate::diagnose::rules::{self, Reach};

/// Onsets are estimates: within this many steps, or this share of the later one, they are a tie.
const SLACK_STEPS: u64 = 3;
const SLACK_SHARE: f64 = 0.05;
/// A loss that is flat throughout was not yet meant to have fallen in this first share of the run.
const OPENING: f64 = 0.2;

fn began_no_later(cause: &Finding, symptom: &Finding) -> bool {
    let slack = match symptom.rule {
        // Its step is exact, and what a spike can bring about must have begun well before to be its cause.
        // Saturation shows in the forward pass, and so before the loss of the same step.
        "loss-spike"
            if cause.rule != "saturated-units"
                && rules::by_id(symptom.rule).is_some_and(|spike| spike.reach(cause.rule).is_some()) =>
        {
            return cause.first_step + SLACK_STEPS < symptom.first_step;
        }
        "loss-spike" => 0,
        "flat-loss" | "class-imbalance" => {
            SLACK_STEPS.max(((symptom.last_step - symptom.first_step) as f64 * OPENING) as u64)
        }
        _ => SLACK_STEPS.max((cause.first_step as f64 * SLACK_SHARE) as u64),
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
    if symptom.rule == rules::CRASHED {
        return cause.is_alarm() && rules::crashed::follows(symptom, cause);
    }
    let reach = rules::by_id(cause.rule).and_then(|rule| rule.reach(symptom.rule));
    let is_near = |reach| reach == Reach::Anywhere || share_a_place(cause, symptom);
    cause.severity > Severity::Note && began_no_later(cause, symptom) && reach.is_some_and(is_near)
}

/// Orders findings, which come in the registry's order, and fills in `caused_by`.
pub fn arrange(mut waiting: Vec<Finding>) -> Vec<Finding> {
    let mut arranged = Vec::new();
    while !waiting.is_empty() {
        // Where two could each explain the other, the registry's order decides.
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

    fn arranged(findings: &[(&'static str, Severity, u64)]) -> Vec<(&'static str, Option<&'static str>)> {
        let finding =
            |&(rule, severity, step): &(_, _, u64)| Finding { rule, ..Finding::new(severity, step..=500, "") };
        arrange(findings.iter().map(finding).collect())
            .into_iter()
            .map(|finding| (finding.rule, finding.caused_by))
            .collect()
    }

    #[test]
    fn a_symptom_follows_its_cause() {
        let found = arranged(&[("lr-too-high", Severity::Error, 0), ("non-finite", Severity::Error, 9)]);
        assert_eq!(found, [("lr-too-high", None), ("non-finite", Some("lr-too-high"))]);
    }

    #[test]
    fn what_began_later_caused_nothing_that_began_earlier() {
        let found = arranged(&[("lr-too-low", Severity::Warning, 200), ("flat-loss", Severity::Warning, 0)]);
        assert_eq!(found, [("flat-loss", None), ("lr-too-low", None)]);
    }

    #[test]
    fn a_note_causes_nothing_and_comes_last() {
        let found = arranged(&[("missing-gradient", Severity::Note, 0), ("flat-loss", Severity::Warning, 50)]);
        assert_eq!(found, [("flat-loss", None), ("missing-gradient", None)]);
    }
}
