//! A loss that never improved beyond its noise.

use super::{About, Rule, Scope, Verdict, columns, judge_losses};
use crate::diagnose::finding::{Finding, Severity};
use crate::model::Point;
use crate::model::facts::{Facts, Track, Trend};
use crate::present::plot::Plot;
use crate::support::words::{Num, counted};

pub const RULE: Rule = Rule {
    id: "flat-loss",
    check,
    scope: Scope::MostRanks,
    columns: &[columns::VALUES],
    plot: Plot::Loss,
    causes: &[],
    causes_in_place: &[],
    about: About {
        meaning: "The loss never improves beyond its noise.",
        method: "An error needs a second sign: it sits at chance (the classes' entropy, or the targets' variance), it \
                 is all but constant, or nothing moves.",
        quiet: "A plateau after learning, and too few steps. Without a second sign it is a note, since adversarial, \
                policy and diffusion losses are often flat.",
        remedies: &[
            "Targets do not belong to their inputs.",
            "The inputs carry no signal: look at a batch as the model gets it.",
            "Try to overfit one batch, to tell the data from the model.",
        ],
        with_tch: "Yes",
    },
};

/// With fewer steps, even a healthy loss may not have started to fall.
const LEAST_STEPS: usize = 30;
/// A healthy model can sit at chance for a while before it finds a first feature.
const STEPS_AT_CHANCE: usize = 80;
/// A loss that varies by less than this share of itself is all but constant.
const CONSTANT: f64 = 1e-4;
/// A loss this far below chance was learned before the recording began.
const LEARNED_BEFORE: f64 = 0.5;

/// What makes a flat loss a fault, rather than the nature of the objective.
fn second_sign(facts: &Facts, track: &Track, trend: &Trend) -> Option<String> {
    if let Some(chance) =
        track.chance().filter(|chance| chance.is_met() && track.loss.len() >= STEPS_AT_CHANCE && track.label.is_none())
    {
        return Some(format!(
            "the loss function gives {}, which is chance: {}",
            Num(chance.trend.end),
            chance.describe()
        ));
    }
    let range = track.loss.finite().peak()?.1 - track.loss.finite().trough()?.1;
    if range <= CONSTANT * trend.end.abs()
        && track.chance().is_none_or(|chance| chance.trend.end > chance.level * LEARNED_BEFORE)
    {
        return Some(format!("it is all but constant: its whole range is {}", Num(range)));
    }
    let is_still = |points: &[Point]| points.iter().all(|point| !point.exists() || point.is_zero());
    let parameters = &facts.run.parameters;
    let nothing_moves = parameters.iter().any(|parameter| !parameter.updates.is_empty())
        && parameters.iter().all(|parameter| is_still(&parameter.updates));
    nothing_moves.then(|| "no weight ever changes".into())
}

fn judge(facts: &Facts, track: &Track) -> Option<Finding> {
    let trend = track.trend.as_ref().filter(|_| track.loss.finite().len() >= LEAST_STEPS)?;
    let sign = second_sign(facts, track, trend);
    // Falling to chance only unlearns the initial weights.
    let sits_at_chance = sign.is_some()
        && track.chance().is_some_and(|chance| {
            let later = Trend::of(&chance.loss.last_share(0.6));
            chance.is_met()
                && chance.trend.best.1 > chance.floor() * 0.9
                && later.is_some_and(|later| !later.has_fallen)
        });
    let has_risen = trend.end - trend.start > trend.resolution().max(0.1 * trend.start.abs());
    let learned_before = track.chance().is_some_and(|chance| chance.trend.end < chance.level * LEARNED_BEFORE);
    if !sits_at_chance && (trend.has_fallen || has_risen || (learned_before && sign.is_none())) {
        return None;
    }
    let what = if trend.has_fallen { "never gets past chance" } else { "never improves" };
    let headline = format!(
        "{} {what}: {} at the start and {} after {}",
        track.loss_name(),
        Num(trend.start),
        Num(trend.end),
        counted(track.steps.len(), "step")
    );
    let (severity, hint) = match sign {
        Some(_) => (
            Severity::Error,
            "check that each target belongs to its input (shuffled apart? shifted?), that the inputs carry the \
             signal, and that the model can overfit a single batch",
        ),
        None => (
            Severity::Note,
            "adversarial, policy and diffusion losses are often flat, and so is a model that has converged; otherwise \
             try to overfit a single batch",
        ),
    };
    let finding = Finding::new(severity, facts.run.since(track.first_step()), headline)
        .lines(sign)
        .line(format!("its noise from step to step is {}", Num(trend.noise)))
        .evidence("first_loss", trend.start)
        .evidence("last_loss", trend.end)
        .evidence("noise", trend.noise)
        .evidence("chance", track.chance().map(|chance| chance.level))
        .hint(hint);
    Some(finding)
}

fn check(facts: &Facts) -> Verdict {
    judge_losses(facts, LEAST_STEPS, judge)
}
