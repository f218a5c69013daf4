//! One component of the loss that drowns the others, or one that never changes.

use super::{About, LOSS, Rule, Scope, Verdict, columns};
use crate::diagnose::finding::{Finding, Severity};
use crate::model::facts::{Facts, Track, Trend};
use crate::model::{Series, median};
use crate::present::plot::Plot;
use crate::support::words::{Num, counted, listed};

pub const RULE: Rule = Rule {
    id: "loss-imbalance",
    check,
    scope: Scope::MostRanks,
    columns: &[columns::VALUES, columns::DESCRIPTIONS],
    plot: Plot::Loss,
    causes: &[LOSS, &["exploding-gradient", "non-finite", "dead-units", "over-clipping"]],
    causes_in_place: &[],
    about: About {
        meaning: "One term of the loss drowns the others, or one is always 0 or constant.",
        method: "As weighted, one term is a hundred times another that does not improve, or a thousand times one that \
                 does. Or a term never changes while the others do.",
        quiet: "A small regulariser.",
        remedies: &[
            "One term is summed and the others are averaged: use one reduction.",
            "Targets are in large units: standardise them.",
            "A term compares a tensor with itself, or its mask selects nothing.",
        ],
        with_tch: "With `recorder.term`",
    },
};

const LEAST_STEPS: usize = 5;
/// A term this many times smaller than another has no say in the weights that they share.
const DROWNED: f64 = 1e3;
/// A smaller gap is enough if the small term also fails to improve.
const OUTWEIGHED: f64 = 1e2;
/// Objectives have about this size or more. A term that was scaled below it was meant to be small.
const ORDINARY: f64 = 0.05;
/// A penalty on the weights hardly varies from batch to batch, where an objective does.
const SMOOTH: f64 = 0.01;
/// A term that varies by less than this share of the loss varies by rounding alone.
const ROUNDING: f64 = 1e-6;

fn size(series: &Series) -> f64 {
    median(series.finite().values().map(f64::abs)).unwrap_or(0.0)
}

/// Whether a term is a classification loss that is left at chance, whatever its weight.
fn is_left_at_chance(track: &Track, term: &Series) -> bool {
    track.chances.iter().filter(|chance| chance.classes.is_some() && chance.is_not_beaten()).any(|chance| {
        let weights: Series =
            term.iter().filter_map(|(step, value)| Some((step, value / chance.loss.at(step)?))).collect();
        weights.len() >= 10 * LEAST_STEPS
            && weights.median().is_some_and(|weight| weights.values().all(|own| (own / weight - 1.0).abs() < 1e-3))
    })
}

/// A penalty that is far too large crushes the weights within steps, and is small from then on.
fn opening_size(series: &Series) -> f64 {
    size(&series.head(LEAST_STEPS))
}

fn drowning(facts: &Facts, track: &Track, size: fn(&Series) -> f64) -> Option<Finding> {
    let (loud, loud_series) = track.components.iter().max_by(|left, right| size(&left.1).total_cmp(&size(&right.1)))?;
    let loud_size = size(loud_series);
    let is_drowned = |series: &Series| {
        let (own, gain) = (size(series), Trend::of(series).map_or(0.0, |trend| trend.gain()));
        let is_penalty = series.noise() / own < SMOOTH * loud_series.noise() / loud_size;
        let is_objective = (own >= ORDINARY && !is_penalty) || is_left_at_chance(track, series);
        own > 0.0
            && series.finite().len() >= LEAST_STEPS
            && is_objective
            && loud_size / own > if gain < 0.5 { OUTWEIGHED } else { DROWNED }
    };
    let drowned: Vec<_> = track.components.iter().filter(|(_, series)| is_drowned(series)).collect();
    let (quiet, quiet_size) =
        drowned.iter().map(|(name, series)| (name, size(series))).max_by(|left, right| left.1.total_cmp(&right.1))?;
    let ratio = loud_size / quiet_size;
    let since = loud_series.iter().find(|(_, value)| value.abs() > quiet_size * OUTWEIGHED)?.0;
    let headline = format!("the loss term {loud} is {} times the size of {quiet}", Num(ratio));
    let finding = Finding::new(Severity::Warning, facts.run.since(since), headline)
        .at([loud])
        .at(drowned.iter().map(|(name, _)| name))
        .line(format!("as weighted, {loud} is typically {} and {quiet} is {}", Num(loud_size), Num(quiet_size)))
        .evidence("ratio", ratio)
        .hint(format!(
            "weight the terms so that they are of a size, and check whether {loud} is summed where the others are \
             averaged"
        ));
    Some(finding)
}

fn constant(facts: &Facts, track: &Track) -> Option<Finding> {
    let largest = track.loss.finite().values().map(f64::abs).fold(0.0, f64::max).min(1e3 * size(&track.loss));
    let never_changes = |series: &Series| {
        series.len() >= 2 * LEAST_STEPS
            && series
                .values()
                .all(|value| (value - series.0[0].1).abs() <= (ROUNDING * largest).min(1e3 * ROUNDING * value.abs()))
    };
    let stuck: Vec<_> = track.components.iter().filter(|(_, series)| never_changes(series)).collect();
    // If the whole loss is constant, the fault is not a term's.
    let (_, series) = stuck.first().filter(|_| stuck.len() < track.components.len())?;
    let ((since, value), names) = (series.first()?, stuck.iter().map(|(name, _)| name));
    let headline = format!(
        "the loss term {} is {} at all {}, and so teaches nothing",
        listed(names.clone()),
        Num(value),
        counted(series.len(), "step")
    );
    let finding =
        Finding::new(Severity::Warning, facts.run.since(since), headline).at(names).evidence("value", value).hint(
            "check its weight, that its mask selects anything, that it does not compare a tensor with itself, and \
             that it depends on the model",
        );
    Some(finding)
}

fn check(facts: &Facts) -> Verdict {
    facts.need_loss()?;
    if facts.run.components.is_empty() {
        let remedy = if facts.run.is_from_tch() {
            "name them with recorder.term(...)"
        } else {
            "if it has any, return them in a dict, or keep each in a variable"
        };
        return Err(format!("the loss has no named terms; {remedy}"));
    }
    facts.need_steps(LEAST_STEPS)?;
    Ok(facts
        .tracks
        .iter()
        .flat_map(|track| {
            let is_untrained = track.chance().is_some_and(|chance| chance.classes.is_some() && chance.is_not_beaten())
                && track.steps.len() >= 10 * LEAST_STEPS;
            let at_first = || drowning(facts, track, opening_size).filter(|_| is_untrained);
            [drowning(facts, track, size).or_else(at_first), constant(facts, track)]
        })
        .flatten()
        .collect())
}
