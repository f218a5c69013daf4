//! A gradient that grows with depth or with time, or that dwarfs the weights.

use super::{About, LOSS, RUNAWAY, Rule, STILLNESS, Scope, Verdict, columns};
use crate::diagnose::finding::{Finding, Severity};
use crate::model::facts::{Facts, Scaling, Track};
use crate::model::{Parameter, Series};
use crate::present::plot::Plot;
use crate::support::words::Num;

pub const RULE: Rule = Rule {
    id: "exploding-gradient",
    check,
    scope: Scope::MostRanks,
    columns: &[columns::NORMS, columns::VALUES],
    plot: Plot::GradientByDepth,
    causes: &[LOSS, RUNAWAY, STILLNESS, &["over-clipping"]],
    causes_in_place: &[],
    about: About {
        meaning: "The gradient grows without bound, with depth, sequence or time, or dwarfs the weights.",
        method: "It grows thousandsfold on its way back through the layers. Or its first step overwrites a weight. Or \
                 its norm grows a thousandfold over the run.",
        quiet: "A large gradient that training absorbs.",
        remedies: &[
            "A deep or recurrent network has no norm layers: add them, use an LSTM or a GRU, and clip.",
            "The loss is summed, or its targets are large: average, and standardise.",
        ],
        with_tch: "Yes",
    },
};

/// Growth from the last layer back that no healthy network shows.
const AMPLIFIED: f64 = 3e3;
/// Growth over the run's early level that ordinary sharpening does not reach.
const GROWN: f64 = 1e3;
/// A gradient this many times its weight makes an ordinary rate overwrite the weight.
pub(super) const DWARFING: f64 = 10.0;
/// Under an optimizer that normalises, the size must be absurd to matter by itself.
const ABSURD: f64 = 1e8;
/// A run that goes on to lose this share of its loss has absorbed a large gradient.
const ABSORBED: f64 = 0.5;
const HINT: &str = "clip the gradient's norm (clip_grad_norm_), add norm layers, and check the scale of the initial \
                    weights, the inputs and the targets";

fn largest<'a>(track: &Track<'a>, size: impl Fn(&Parameter) -> Option<f64>) -> Option<(&'a Parameter, f64)> {
    track
        .layers
        .iter()
        .filter_map(|layer| Some((*layer, size(layer)?)))
        .max_by(|left, right| left.1.total_cmp(&right.1))
}

/// The layer whose first gradient is largest against its weight, and that ratio.
pub(super) fn first_gradient_ratio<'a>(track: &Track<'a>, from: u64) -> Option<(&'a Parameter, f64)> {
    largest(track, |layer| layer.grad_ratios().within(from..).first().map(|(_, ratio)| ratio))
}

fn with_depth(facts: &Facts, track: &Track) -> Option<Finding> {
    // The opening steps, since the explosion often destroys its own evidence.
    let early = |layer: &Parameter| layer.grad_norms().head(5).median();
    let last = *track.layers.last()?;
    let last_norm = track
        .layers
        .iter()
        .rev()
        .take(track.layers.len().div_ceil(8))
        .filter_map(|layer| early(layer))
        .reduce(f64::max)?;
    let (first, first_norm) = largest(track, early)?;
    let growth = first_norm / last_norm;
    let is_large = first.grad_ratios().head(5).median()? > 1.0;
    let lasts = first.grad_norms().median()? > last.grad_norms().median()? * AMPLIFIED;
    if !(last_norm > 0.0 && growth > AMPLIFIED && is_large && (lasts || track.gain() < ABSORBED)) {
        return None;
    }
    let headline =
        format!("the gradient grows {}-fold on its way back from {} to {}", Num(growth), last.name, first.name);
    let finding =
        Finding::new(Severity::by_outcome(track.has_learned()), facts.run.since(track.first_step()), headline)
            .at([&first.name])
            .line(format!(
                "in the first steps its norm is {} at the end of the model and {} there",
                Num(last_norm),
                Num(first_norm)
            ))
            .evidence("growth", growth)
            .evidence("gradient_norm", first_norm)
            .hint(format!("{HINT}; in a recurrent network, use an LSTM or GRU, or shorter sequences"));
    Some(finding)
}

fn against_weights(facts: &Facts, track: &Track) -> Option<Finding> {
    let (layer, ratio) = first_gradient_ratio(track, 0)?;
    let update = layer.update_ratios().first().map(|(_, ratio)| ratio);
    let overwrites =
        track.scaling == Scaling::Proportional && ratio > DWARFING && update.is_none_or(|update| update > 0.5);
    let has_recovered = track.has_learned() && track.gain() > ABSORBED && track.loss.values().all(f64::is_finite);
    if !(ratio > ABSURD || (overwrites && !has_recovered)) {
        return None;
    }
    let headline =
        format!("the gradient of {} is {} times the size of its weight at the first step", layer.name, Num(ratio));
    let finding =
        Finding::new(Severity::by_outcome(track.has_learned()), facts.run.since(track.first_step()), headline)
            .at([&layer.name])
            .lines(track.gradient_norm.first().map(|(_, norm)| format!("the norm of all gradients is {}", Num(norm))))
            .lines(update.map(|update| format!("that step changes the weight by {} times its size", Num(update))))
            .evidence("gradient_to_weight", ratio)
            .hint(HINT);
    Some(finding)
}

fn with_time(facts: &Facts, track: &Track) -> Option<Finding> {
    let broke_at = track.loss.iter().find(|(_, loss)| !loss.is_finite()).map(|(step, _)| step);
    let norms = track.gradient_norm.within(..broke_at.unwrap_or(u64::MAX)).filter(|_, norm| norm > 0.0);
    // The highest early level, since a gradient that starts near zero has to grow.
    let usual = norms.head((norms.len() / 10).clamp(1, 50)).peak()?.1.min(norms.head(3).peak()?.1 * 10.0);
    let final_level = if broke_at.is_some() { norms.tail(3).peak()?.1 } else { norms.last_share(0.1).median()? };
    if final_level < usual * GROWN || (broke_at.is_none() && track.gain() > ABSORBED) {
        return None;
    }
    let (peak_step, peak) = norms.peak()?;
    let climb: Series = norms.within(..=peak_step).final_stretch(|norm| norm > usual * 3.0);
    let since = climb.first()?.0;
    let (layer, _) = largest(track, |layer| layer.grad_at(peak_step)?.norm())?;
    let headline =
        format!("the gradient's norm grows from {} to {} between steps {since} and {peak_step}", Num(usual), Num(peak));
    let finding = Finding::new(Severity::by_outcome(track.has_learned()), facts.run.since(since), headline)
        .at([&layer.name])
        .line(format!("it is largest in {}", layer.name))
        .evidence("usual_norm", usual)
        .evidence("peak_norm", peak)
        .hint(format!("lower the learning rate, or {HINT}"));
    Some(finding)
}

fn check(facts: &Facts) -> Verdict {
    facts.need_gradients()?;
    let judge =
        |track| with_depth(facts, track).or_else(|| against_weights(facts, track)).or_else(|| with_time(facts, track));
    Ok(facts.tracks.iter().filter_map(judge).collect())
}
