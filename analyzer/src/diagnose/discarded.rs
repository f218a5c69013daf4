//! Finds the faults in steps that a rollback discarded, which are often why the user rolled back.
//!
//! The run is judged as it stood when it was abandoned. What the steps that were kept show too is left to them.

use std::ops::RangeInclusive;
use std::sync::Arc;

use crate::diagnose::causes;
use crate::diagnose::effects::Onset;
use crate::diagnose::finding::{Discarded, Finding};
use crate::diagnose::ranks::Checked;
use crate::diagnose::rule::Rule;
use crate::diagnose::trials;
use crate::support::words::span;
use crate::trace::{Error, Notebook, Rollback, Traces};

/// Onsets are estimates, and may differ by this many steps between two tries.
const SLACK_STEPS: u64 = 3;

/// Whether a `known` finding already tells of one that was `found` before the run resumed from a step.
fn tells_of(known: &Finding, found: &Finding, resumed_from: u64) -> bool {
    let overlaps =
        known.first_step <= found.last_step + SLACK_STEPS && found.first_step <= known.last_step + SLACK_STEPS;
    let is_in_the_same_place = found.places.first().is_none_or(|origin| known.places.contains(origin));
    let is_the_same = overlaps && (is_in_the_same_place || found.first_step < resumed_from);
    known.rule == found.rule && known.is_alarm() && is_the_same
}

/// A run that is cut short may look stuck, or wrecked by a spike, and then recover. So a finding does not count if
/// the kept steps show it too when they are cut there, or if it was already plain before the rollback's step.
fn drop_what_was_outgrown(
    found: &mut Vec<Finding>,
    rollback: &Rollback,
    last_step: u64,
    notes: &mut Notebook,
) -> Result<(), Error> {
    for last in [Some(last_step), rollback.first_step.checked_sub(1)].into_iter().flatten() {
        let is_suspect = |finding: &Finding| finding.first_step <= last;
        let suspects = found.iter().filter(|finding| is_suspect(finding));
        let suspects: Vec<_> = suspects.map(|finding| finding.rule.rule()).collect();
        if suspects.is_empty() {
            break;
        }
        let Checked { findings: shown, notes: taken, .. } =
            trials::check(&rollback.kept.load(&(0..=last), 0)?, &suspects);
        notes.merge(taken);
        let is_shown = |finding: &Finding| shown.iter().any(|own| tells_of(own, finding, rollback.first_step));
        found.retain(|finding| !(is_suspect(finding) && is_shown(finding)));
    }
    Ok(())
}

fn of_rollback(
    rollback: &Rollback,
    steps: &RangeInclusive<u64>,
    rules: &[&Rule],
    known: &[&Finding],
    notes: &mut Notebook,
) -> Result<Vec<Finding>, Error> {
    let (first_step, last_step) = (rollback.first_step, rollback.last_step.min(*steps.end()));
    let job = rollback.abandoned.load(&(0..=last_step), 0)?;
    let Checked { findings: mut found, notes: taken, .. } = trials::check(&job, rules);
    notes.merge(taken);
    found.retain(|finding| {
        finding.is_alarm()
            && finding.last_step >= first_step.max(*steps.start())
            && !known.iter().any(|known| tells_of(known, finding, first_step))
    });
    drop_what_was_outgrown(&mut found, rollback, last_step, notes)?;
    let (mut found, run) = (causes::arrange(found), Arc::new(job.into_pooled()));
    for finding in &mut found {
        let reaches_it = |step: &u64| *step <= finding.first_step.max(first_step);
        let resumed_from = rollback.resumed_from.iter().copied().find(reaches_it).unwrap_or(first_step);
        finding.message[0] += &match finding.caused_by {
            Some(_) => ", in the discarded steps".into(),
            None => format!("; this was in steps that were discarded when the run resumed from step {resumed_from}"),
        };
        finding.message.push(format!(
            "the rollback discarded {}, which the summary leaves out",
            span(first_step, rollback.last_step)
        ));
        finding.discarded =
            Some(Discarded { resumed_from, first_step, last_step: rollback.last_step, run: run.clone() });
    }
    Ok(found)
}

/// The warnings and errors within `steps` that those of the `kept` steps do not tell of, each cause with its symptoms.
pub fn findings(
    traces: &Traces,
    steps: &RangeInclusive<u64>,
    rules: &[&Rule],
    kept: &[Finding],
    notes: &mut Notebook,
) -> Result<Vec<Finding>, Error> {
    // The rules about a run's end see the ends of its earlier pieces themselves.
    let rules: Vec<_> = rules.iter().copied().filter(|rule| rule.effects.onset != Onset::AtTheEnd).collect();
    let mut all = Vec::new();
    for rollback in traces.rollbacks() {
        if rollback.first_step <= *steps.end() && rollback.last_step >= *steps.start() {
            let found = of_rollback(&rollback, steps, &rules, &kept.iter().chain(&all).collect::<Vec<_>>(), notes)?;
            all.extend(found);
        }
    }
    Ok(all)
}
