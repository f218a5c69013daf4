//! Updates too small to matter, from the start or since a schedule collapsed.

use super::{About, LOSS, Rule, Scope, Verdict, columns};
use crate::diagnose::finding::{Finding, Severity};
use crate::model::facts::{Facts, Scaling, Track};
use crate::model::{Parameter, Series};
use crate::present::plot::Plot;
use crate::support::words::{Num, Percent, counted};

pub const RULE: Rule = Rule {
    id: "lr-too-low",
    check,
    scope: Scope::MostRanks,
    columns: &[columns::NORMS, columns::VALUES],
    plot: Plot::UpdateRatio,
    causes: &[LOSS, &["stalled-weights"]],
    causes_in_place: &[],
    about: About {
        meaning: "Updates are too small to matter, from the start or since a schedule collapsed.",
        method: "The fastest layer changes by less than 3e-6 of its size a step, or by less than 3e-4 while the loss \
                 stays at chance. Or the rate has fallen a thousandfold before 60% of the run.",
        quiet: "A warm-up, decay at the end, and fine-tuning that learns.",
        remedies: &[
            "A rate meant for Adam is given to SGD.",
            "A scheduler that counts epochs is stepped for each batch.",
            "A warm-up's scheduler is never stepped.",
        ],
        with_tch: "Yes",
    },
};

const LEAST_STEPS: usize = 10;
/// An update-to-weight ratio below that of the gentlest fine-tuning.
const NEGLIGIBLE: f64 = 3e-6;
/// One too small for a model that is still at chance, given enough steps to tell.
const SLOW_FROM_SCRATCH: f64 = 3e-4;
const STEPS_TO_TELL: usize = 50;
/// A loss that falls by less than this share has barely moved.
const BARELY: f64 = 0.05;
/// A rate at this share of its peak has collapsed.
const COLLAPSED: f64 = 1e-3;
/// Decay over a last share of the run that is smaller than this is ordinary.
const EARLY: f64 = 0.4;
/// A run that has lost this share of its loss has little left to learn.
const CONVERGED: f64 = 0.9;

/// The median ratio of the update that a layer got, or should have got if that is larger, since
/// an update that goes missing is not the rate's fault.
fn pace(facts: &Facts, layer: &Parameter, since: u64) -> Option<f64> {
    let run = facts.run;
    let measured = layer.update_ratios().filter(|step, _| step >= since && run.is_applied(step)).median()?;
    let (scaling, rates) = (Scaling::of(run, layer), run.rate_of(layer));
    let expected =
        layer.grads.iter().filter(|point| point.step >= since && point.norm().is_some()).filter_map(|point| {
            Some((
                point.step,
                scaling.expected_update(rates?.at(point.step)?, point)? / layer.weight_before(point.step)?.norm()?,
            ))
        });
    // Adam's steps shrink to a tenth of the rate once gradients are noisy.
    Some(expected.collect::<Series>().median().map_or(measured, |expected| measured.max(expected / 10.0)))
}

fn fastest<'a>(facts: &Facts, track: &Track<'a>, since: u64) -> Option<(&'a Parameter, f64)> {
    track
        .layers
        .iter()
        .filter_map(|layer| Some((*layer, pace(facts, layer, since)?)))
        .max_by(|left, right| left.1.total_cmp(&right.1))
}

fn from_the_start(facts: &Facts, track: &Track) -> Option<Finding> {
    let (layer, ratio) = fastest(facts, track, 0)?;
    let rates = track.rate.last_share(0.25);
    let is_warming_up = rates.first().zip(rates.last()).is_some_and(|(earlier, last)| last.1 > earlier.1);
    let is_at_chance = track.chance().is_some_and(|chance| chance.is_not_beaten());
    let is_slow =
        ratio < NEGLIGIBLE || (ratio < SLOW_FROM_SCRATCH && is_at_chance && track.steps.len() >= STEPS_TO_TELL);
    let has_gradient = track.gradient_norm.median().is_some_and(|norm| norm > 0.0);
    // A run resumed at convergence has small gradients, and so small updates, at any rate.
    let is_converged = track.chance().is_some_and(|chance| chance.trend.end < chance.level * (1.0 - CONVERGED))
        && track.scaling != Scaling::Normalised;
    // No rate gives exactly nothing, unless it is 0.
    let is_stalled = ratio == 0.0 && track.rate.median() > Some(0.0) && track.scaling == Scaling::Unknown;
    if !is_slow || is_stalled || is_warming_up || !has_gradient || is_converged || track.gain() > BARELY {
        return None;
    }
    let (rate, trend) = (track.rate.median(), track.trend.as_ref()?);
    let cause = rate.map_or(String::new(), |rate| format!("at a rate of {}, ", Num(rate)));
    let headline = format!("{cause}even the fastest layer changes by only {} of its size a step", Num(ratio));
    let finding = Finding::new(Severity::Error, facts.run.since(track.first_step()), headline)
        .at(track.layers.iter().map(|layer| &layer.name))
        .line(format!("that layer is {}; healthy training is near 0.001", layer.name))
        .line(format!(
            "{} goes from {} to {} in {}",
            track.loss_name(),
            Num(trend.start),
            Num(trend.end),
            counted(track.steps.len(), "step")
        ))
        .evidence("update_ratio", ratio)
        .evidence("rate", rate)
        .hint(match rate {
            Some(rate) if rate > 0.0 && ratio > 0.0 => format!(
                "raise the learning rate: try {}",
                Num(10f64.powf((rate * 3e-3 / ratio).log10().round().min(0.0)))
            ),
            _ => "raise the learning rate; if a scheduler sets it, check that it is stepped".into(),
        });
    Some(finding)
}

fn since_a_collapse(facts: &Facts, track: &Track) -> Option<Finding> {
    let (_, peak) = track.rate.peak()?;
    let collapsed = track.rate.final_stretch(|rate| rate < peak * COLLAPSED);
    let share = collapsed.len() as f64 / track.rate.len() as f64;
    let (collapse, _) = collapsed.first().filter(|_| share > EARLY && track.gain() < CONVERGED)?;
    let (_, ratio) = fastest(facts, track, collapse).filter(|(_, ratio)| *ratio < 10.0 * NEGLIGIBLE)?;
    // The fault began when the rate began to fall.
    let since = track.rate.final_stretch(|rate| rate < peak / 2.0).first()?.0;
    let (last, end) = (track.rate.last()?.1, track.trend.as_ref()?.end);
    let headline = format!(
        "the learning rate falls from step {since} on, and has collapsed by step {collapse}: from {} to {} at the end",
        Num(peak),
        Num(last)
    );
    let finding = Finding::new(Severity::Warning, facts.run.since(since), headline)
        .line(format!(
            "for the last {} of the run, no layer changes by more than {} of its size a step",
            Percent(share),
            Num(ratio)
        ))
        .line(format!("{} stays at {}", track.loss_name(), Num(end)))
        .evidence("peak_rate", peak)
        .evidence("rate", last)
        .evidence("update_ratio", ratio)
        .hint(
            "check the scheduler: one that counts epochs may be stepped for each batch, or its total number of steps \
             may be too small",
        );
    Some(finding)
}

fn check(facts: &Facts) -> Verdict {
    facts.need_loss()?;
    facts.need_updates()?;
    facts.need_steps(LEAST_STEPS)?;
    Ok(facts
        .tracks
        .iter()
        .filter_map(|track| since_a_collapse(facts, track).or_else(|| from_the_start(facts, track)))
        .collect())
}
