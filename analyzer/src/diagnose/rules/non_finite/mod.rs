//! The first NaN or Inf that does harm, and where it was born.

mod origin;
mod trail;

use traintape_schemas::detail::Reason;
use traintape_schemas::{Kind, Phase, column, signals};

use super::{About, LOSS, Rule, STILLNESS, Scope, Verdict};
use crate::diagnose::finding::{Finding, Severity};
use crate::model::facts::Facts;
use crate::model::{Point, Run};
use crate::present::plot::Plot;
use crate::support::words::some_of;

pub const RULE: Rule = Rule {
    id: "non-finite",
    check,
    scope: Scope::AnyRank,
    columns: &[],
    plot: Plot::GradientHeatMap,
    causes: &[LOSS, STILLNESS, &["missing-gradient", "skipped-steps", "dead-units", "rank-divergence"]],
    causes_in_place: &[],
    about: About {
        meaning: "A NaN or Inf reaches a loss, a gradient, a weight or a running statistic.",
        method: "It takes the first step with such harm, even an unfinished one, and follows it in execution order to \
                 the first NaN or Inf that no module absorbed.",
        quiet: "-inf in masks, overflows that a scaler skips, and values that are masked before they reach anything.",
        remedies: &[
            "The data has missing values, or a constant column is divided by its spread.",
            "log, sqrt or a division meets 0: add an epsilon. torch.where does not shield a gradient.",
            "A softmax runs over a fully masked row.",
            "Adam's eps rounds to 0 in float16.",
        ],
        with_tch: "Yes",
    },
};

/// A scaler is there to skip the odd overflow. A loss that is lost this often is a fault.
const TOLERATED_SKIPS: f64 = 0.1;

/// What a non-finite value reached first. Within a step, they happen in this order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Harm {
    /// The model's output, in a pass that ended the run.
    Output,
    Loss,
    Gradient,
    Buffer,
    Weight,
    EvaluationLoss,
}

/// The first point that is non-finite in a new way. A mask or a table of scores may hold
/// infinities from the start.
fn first_spoilt<'a>(points: &'a [Point], initial: Option<&'a Point>) -> Option<&'a Point> {
    let meant = initial.map_or(0, |initial| initial.infs);
    points.iter().find(|point| point.nans > 0 || point.infs > meant)
}

fn first_harm(run: &Run) -> Option<(u64, Harm)> {
    let lost = run.loss.iter().chain(run.roots.iter()).filter(|(_, loss)| !loss.is_finite()).map(|(step, _)| step);
    let is_often =
        run.loss.values().filter(|loss| !loss.is_finite()).count() as f64 > TOLERATED_SKIPS * run.loss.len() as f64;
    let mut harms: Vec<_> =
        lost.filter(|&step| is_often || !run.is_skipped(step)).map(|step| (step, Harm::Loss)).collect();
    let given_up = run.signals.series(signals::UNFINISHED_LOSS).into_iter().flat_map(|losses| losses.0);
    harms.extend(given_up.filter(|(_, loss)| !loss.is_finite()).map(|(step, _)| (step, Harm::Loss)));
    for parameter in &run.parameters {
        let gradient = parameter
            .grads
            .iter()
            .find(|point| !point.is_finite() && !run.is_skipped(point.step) && was_unscaled(run, point.step));
        harms.extend(gradient.map(|point| (point.step, Harm::Gradient)));
        harms.extend(
            first_spoilt(&parameter.weights, parameter.initial.as_ref()).map(|point| (point.step, Harm::Weight)),
        );
    }
    for (name, points) in &run.buffers {
        let initial = points.first().filter(|_| !name.contains("running_"));
        harms.extend(first_spoilt(points, initial).map(|point| (point.step, Harm::Buffer)));
    }
    for pass in &run.passes {
        let has_lost_loss =
            pass.criteria.iter().any(|criterion| criterion.result.count() == 1 && !criterion.result.is_finite());
        match pass.phase {
            // Otherwise the backward pass shows whether it mattered.
            Phase::Train if has_lost_loss && run.roots.at(pass.step).is_none() => harms.push((pass.step, Harm::Loss)),
            Phase::Eval if has_lost_loss => harms.push((pass.step, Harm::EvaluationLoss)),
            _ => {}
        }
    }
    let last = run.last_step();
    let broke_off = run.step(last).is_empty() || run.end.as_ref().is_some_and(|end| end.reason != Reason::Finished);
    let last_output = run
        .sites
        .iter()
        .filter(|site| site.kind == Kind::Output)
        .flat_map(|site| site.at(last))
        .max_by_key(|point| point.order);
    if broke_off && run.roots.at(last).is_none() && last_output.is_some_and(|point| point.nans > 0) {
        harms.push((last, Harm::Output));
    }
    harms.into_iter().min()
}

/// False for a run's last, unfinished step under a scaler, which might yet have skipped it.
fn was_unscaled(run: &Run, step: u64) -> bool {
    let is_known_to_be_applied = !run.step(step).is_empty() && !run.absent_columns.contains(&column::ROLE);
    is_known_to_be_applied || run.signals.of(signals::LOSS_SCALE).is_empty()
}

fn spread(run: &Run, step: u64) -> Option<String> {
    let is_reached = |points: &[Point]| points.iter().any(|point| point.step == step && !point.is_finite());
    let reached = run
        .parameters
        .iter()
        .filter(|parameter| is_reached(&parameter.grads) || is_reached(&parameter.weights))
        .count();
    let loss = run
        .loss
        .iter()
        .find(|&(at, loss)| at >= step && !loss.is_finite())
        .map(|(at, _)| format!("the loss at step {at}"));
    let parameters = (reached > 0).then(|| some_of(reached, run.parameters.len(), "parameter"));
    let parts: Vec<_> = parameters.into_iter().chain(loss).collect();
    (!parts.is_empty()).then(|| format!("from there it reached {}", parts.join(", and ")))
}

fn check(facts: &Facts) -> Verdict {
    let run = facts.run;
    if run.span.is_none() {
        return Err("the trace has no steps".into());
    }
    let Some((step, harm)) = first_harm(run) else {
        return facts.need_columns(&[column::NAN_COUNT, column::INF_COUNT]).map(|()| vec![]);
    };
    let origin = origin::find(facts, step, harm);
    let what = if origin.point.is_some_and(|point| point.nans == 0) { "Inf" } else { "NaN" };
    let last_loss = run.loss.iter().rfind(|(_, loss)| !loss.is_finite()).map(|(at, _)| at);
    let last_weight = run
        .parameters
        .iter()
        .filter_map(|parameter| parameter.weights.iter().rfind(|point| point.nans > 0))
        .map(|point| point.step)
        .max();
    let trains_on = harm == Harm::EvaluationLoss && last_loss.is_none();
    let severity = if trains_on { Severity::Warning } else { Severity::Error };
    let steps = step..=last_loss.max(last_weight).unwrap_or(step).max(step);
    let finding = Finding::new(severity, steps, format!("{what} first appears at step {step}, {}", origin.phrase))
        .at(&origin.places)
        .lines(origin.lines)
        .lines(spread(run, step))
        .lines(trains_on.then(|| "it reached the loss of a pass that was not trained on".into()))
        .evidence("origin", origin.stage)
        .evidence("nan_count", origin.point.map(|point| point.nans))
        .evidence("inf_count", origin.point.map(|point| point.infs))
        .hint(origin.hint);
    // Under DDP, one rank's NaN reaches the gradients of all.
    let is_born_here = ["batch", "forward", "loss"].contains(&origin.stage) || origin.is_seen_in_backward;
    Ok(vec![Finding { remoteness: u8::from(!is_born_here), ..finding }])
}
