//! Clipping that leaves updates too small to learn.

use traintape_schemas::signals;

use super::{About, LOSS, Rule, STILLNESS, Scope, Verdict, columns};
use crate::diagnose::finding::{Finding, Severity};
use crate::model::Series;
use crate::model::facts::{Facts, Track, Trend};
use crate::present::plot::Plot;
use crate::support::words::Num;

pub const RULE: Rule = Rule {
    id: "over-clipping",
    check,
    scope: Scope::MostRanks,
    columns: &[columns::NORMS, columns::VALUES, columns::BACKWARDS],
    plot: Plot::UpdateRatio,
    causes: &[LOSS, STILLNESS],
    causes_in_place: &[],
    about: About {
        meaning: "Clipping leaves updates too small to learn.",
        method: "At each step, less than 2% of the gradient's norm is left between the backward pass and the \
                 optimizer. The updates must be small too, and the loss must hardly fall.",
        quiet: "Clipping at every step of a run that learns.",
        remedies: &[
            "Scaled gradients are clipped: call scaler.unscale_(optimizer) first.",
            "The threshold is far too small, or is 0 where off is meant.",
        ],
        with_tch: "Yes",
    },
};

const LEAST_STEPS: usize = 5;
/// Healthy runs are often clipped at each step, but to no less than this share.
const CRUSHED: f64 = 0.02;
/// An update-to-weight ratio too small for a model that still has most to learn.
const SLOW: f64 = 3e-4;
/// A run that loses this share of its loss while it is clipped learns all the same.
const LEARNS: f64 = 0.3;

fn judge(facts: &Facts, track: &Track) -> Option<Finding> {
    let run = facts.run;
    let unclipped = |step: u64| {
        let last = run.backwards_within(step..=step).iter().rfind(|backward| !backward.is_repeat)?;
        run.step(step)
            .iter()
            .filter_map(|part| last.norms.get(&part.optimizer)?.after)
            .reduce(f64::hypot)
            .filter(|norm| *norm > 0.0)
    };
    let kept: Series =
        track.gradient_norm.iter().filter_map(|(step, norm)| Some((step, norm / unclipped(step)?))).collect();
    let is_sharded = track.parameters.iter().any(|parameter| parameter.shard().is_some());
    let crushed = kept.final_stretch(|share| share < CRUSHED * if is_sharded { facts.ranks.len() as f64 } else { 1.0 });
    let (since, _) = crushed.first().filter(|_| crushed.len() >= LEAST_STEPS)?;
    let (share, update) = (crushed.median()?, track.update_ratio.within(since..).median());
    let gain = Trend::of(&track.loss.within(since..))?.gain();
    let threshold = run.signals.at(signals::CLIP_NORM, since);
    // Zeros that no clipping made were cleared.
    if gain > LEARNS || update.is_some_and(|update| update > SLOW) || (share == 0.0 && threshold != Some(0.0)) {
        return None;
    }
    let before: Series = crushed.iter().filter_map(|(step, _)| Some((step, unclipped(step)?))).collect();
    let after = track.gradient_norm.within(since..);
    let hint = match run.signals.series(signals::LOSS_SCALE).as_ref().and_then(Series::median) {
        Some(scale) if scale > 1.0 => format!(
            "the gradients carry a loss scale of {} when they are clipped: call scaler.unscale_(optimizer) first",
            Num(scale)
        ),
        _ => "raise the clipping threshold to about the usual norm, so that it cuts only outliers".into(),
    };
    let headline = format!(
        "clipping cuts the gradient's norm from {} to {} at each step from {since} on",
        Num(before.median()?),
        Num(after.median()?)
    );
    let finding = Finding::new(Severity::Error, run.since(since), headline)
        .lines(
            update.map(|update| format!("that leaves a typical layer a change of {} of its size a step", Num(update))),
        )
        .lines(threshold.map(|threshold| format!("the threshold is {}", Num(threshold))))
        .evidence("share_kept", share)
        .evidence("update_ratio", update)
        .chart("The gradient's norm", [("after the backward pass", before), ("at the step", after)])
        .hint(hint);
    Some(finding)
}

fn check(facts: &Facts) -> Verdict {
    facts.need_backward_norms()?;
    facts.need_steps(LEAST_STEPS)?;
    Ok(facts.tracks.iter().filter_map(|track| judge(facts, track)).collect())
}
