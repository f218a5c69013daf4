//! A gradient that decays on its way back, until the early layers do not learn.

use super::{About, LOSS, Rule, Scope, Verdict, columns};
use crate::diagnose::finding::{Finding, Severity};
use crate::model::facts::{Facts, Track};
use crate::model::{Parameter, Series};
use crate::present::plot::Plot;
use crate::support::words::{Num, counted, listed};

pub const RULE: Rule = Rule {
    id: "vanishing-gradient",
    check,
    scope: Scope::MostRanks,
    columns: &[columns::NORMS],
    plot: Plot::GradientByDepth,
    causes: &[LOSS, &["lr-too-low"]],
    causes_in_place: &["stalled-weights", "zero-gradient"],
    about: About {
        meaning: "The gradient decays layer by layer, until the early layers do not learn.",
        method: "Over the second half of the run, it shrinks a thousandfold from the last layers back, and those \
                 before stand still or the loss does not fall. A decay within one layer must be a millionfold.",
        quiet: "Small gradients at convergence, and branches that start at zero and wake up.",
        remedies: &[
            "Many sigmoid or tanh layers: use ReLU or GELU.",
            "A deep stack has no residual connections or norm layers: add them.",
        ],
        with_tch: "Yes",
    },
};

/// Healthy networks keep their layers' gradients within a few hundredfold of each other.
const DECAYED: f64 = 1e-3;
/// A single hop, such as a gate that starts small, must lose this much to count.
const DECAYED_AT_ONCE: f64 = 1e-6;
/// A decay is gradual if no single layer makes up more than this share of its decades.
const LARGEST_HOP: f64 = 0.6;
/// At this update-to-weight ratio, a layer needs 100,000 steps to change by its own size.
const NOT_LEARNING: f64 = 1e-5;
/// The decay must hold over this last share of the run, so that branches may wake up first.
const LASTING: f64 = 0.5;

fn late_norm(layer: &Parameter) -> Option<f64> {
    layer.grad_norms().last_share(LASTING).median()
}

fn judge(facts: &Facts, track: &Track) -> Option<Finding> {
    let profile: Vec<(&Parameter, f64)> =
        track.layers.iter().filter_map(|layer| Some((*layer, late_norm(layer)?))).collect();
    let top =
        (profile.len() / 2..profile.len()).max_by(|&left, &right| profile[left].1.total_cmp(&profile[right].1))?;
    let (last, last_norm) = profile[top];
    // Exact zeros are the end of a decay only if it can be seen before them.
    let slope: Vec<_> = profile[..=top].iter().copied().skip_while(|(_, norm)| *norm == 0.0).collect();
    let &(first, first_norm) = slope.first()?;
    let decay = first_norm / last_norm;
    let largest_hop = slope.windows(2).map(|pair| pair[0].1 / pair[1].1).filter(|hop| *hop > 0.0).fold(1.0, f64::min);
    let is_gradual = largest_hop.ln() / decay.ln() <= LARGEST_HOP;
    let starved: Vec<_> =
        profile[..top].iter().filter(|(_, norm)| *norm < last_norm * DECAYED).map(|(layer, _)| *layer).collect();

    let update = first.update_ratios().last_share(LASTING).median();
    let is_still = update.map_or(!track.has_learned(), |ratio| ratio < NOT_LEARNING);
    let is_vanishing = if is_gradual {
        decay < DECAYED && (is_still || !track.has_learned())
    } else {
        decay < DECAYED_AT_ONCE && is_still
    };
    if !is_vanishing {
        return None;
    }
    let last_norms = last.grad_norms();
    let decays: Series =
        first.grad_norms().iter().filter_map(|(step, norm)| Some((step, norm / last_norms.at(step)?))).collect();
    let since = decays.iter().find(|(_, decay)| *decay < DECAYED * 10.0).map_or(track.first_step(), |(step, _)| step);
    let hops = slope.len() - 1;
    let headline = format!(
        "the gradient shrinks {}-fold over {}, from {} back to {}",
        Num(decay.recip()),
        counted(hops, "layer"),
        last.name,
        first.name
    );
    let finding = Finding::new(Severity::by_outcome(track.has_learned()), facts.run.since(since), headline)
        .at(starved.iter().map(|layer| &layer.name))
        .line(format!(
            "its norm is {} at the end and {} at the start: a factor of {} a layer",
            Num(last_norm),
            Num(first_norm),
            Num(decay.powf(1.0 / hops as f64))
        ))
        .lines(update.map(|ratio| format!("{} changes by {} of its size a step", first.name, Num(ratio))))
        .line(format!("starved: {}", listed(starved.iter().map(|layer| &layer.name))))
        .evidence("decay", decay)
        .evidence("first_layer_norm", first_norm)
        .evidence("last_layer_norm", last_norm)
        .evidence("first_layer_update_ratio", update)
        .hint(
            "add residual connections or norm layers, use ReLU or GELU in place of sigmoid and tanh, and initialise \
             for that activation (kaiming_normal_)",
        );
    Some(finding)
}

fn check(facts: &Facts) -> Verdict {
    facts.need_gradients()?;
    facts.need_steps(3)?;
    Ok(facts.tracks.iter().filter_map(|track| judge(facts, track)).collect())
}
