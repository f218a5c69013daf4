//! A tanh, sigmoid or softmax pinned at its ends.

use traintape_schemas::Kind;

use super::{About, LOSS, Rule, STILLNESS, Scope, Verdict, columns};
use crate::diagnose::finding::{Finding, Severity};
use crate::model::facts::Facts;
use crate::model::{Point, Series, Site};
use crate::present::plot::Plot;
use crate::support::words::{Num, Percent, listed, module};

pub const RULE: Rule = Rule {
    id: "saturated-units",
    check,
    scope: Scope::MostRanks,
    columns: &[columns::VALUES, columns::NORMS, columns::SIZES, columns::MOMENTS, columns::DESCRIPTIONS],
    plot: Plot::ActivationByDepth,
    causes: &[LOSS, STILLNESS],
    causes_in_place: &[],
    about: About {
        meaning: "A tanh, sigmoid or softmax is pinned at its ends, so that no gradient passes.",
        method: "The mean and the norm of its output give its mean slope. It is a finding if that stays below a tenth \
                 of the steepest. Functions are recognised by the next layer's input.",
        quiet: "A confident output layer, and units that harden in a run that has solved its task. Gates inside a \
                fused LSTM or attention kernel are not seen.",
        remedies: &[
            "Its input is not normalised, or its weights are too large.",
            "Attention scores are not divided by the square root of the head's size.",
        ],
        with_tch: "With wrapped layers",
    },
};

const LEAST_STEPS: usize = 3;
/// A mean slope below this share of the function's steepest lets little gradient pass.
const FLAT: f64 = 0.1;
/// A run that has lost this share of its loss has made its units confident.
const SOLVED: f64 = 0.8;
/// An input of this typical size pins any of these functions.
const PINNING: f64 = 3.0;

#[derive(Clone, Copy, PartialEq, strum::Display)]
#[strum(serialize_all = "lowercase")]
enum Squash {
    Tanh,
    Sigmoid,
    Softmax,
}

impl Squash {
    /// The mean slope as a share of the steepest, which the first two moments of the output give.
    fn slope(self, output: &Point) -> f64 {
        let square = output.rms().powi(2);
        match self {
            Self::Tanh => 1.0 - square,
            Self::Sigmoid => 4.0 * (output.mean - square),
            Self::Softmax => 1.0 - square / output.mean,
        }
    }

    /// By the module's class; or, for a function called in between, by the range of a layer's input.
    fn of(facts: &Facts, site: &Site, before: Option<&str>) -> Option<Self> {
        let (class, last) = (facts.run.class_of(&site.module), site.points.iter().rfind(|point| point.is_finite())?);
        if site.kind == Kind::Output {
            let is_recurrent =
                ["RNN", "GRU", "RNNCell", "GRUCell"].contains(&class) && site.index == 0 && last.min < 0.0;
            let kinds = [
                (class.ends_with("Tanh") || is_recurrent, Self::Tanh),
                (class == "Sigmoid", Self::Sigmoid),
                (class == "Softmax", Self::Softmax),
            ];
            return kinds.into_iter().find_map(|(applies, kind)| applies.then_some(kind));
        }
        let flow = facts.flow();
        let is_computed = before.is_some_and(|before| !flow.was_fed(&site.module, before, last.step))
            && last.max <= 1.0
            && last.max >= 0.99
            && last.min >= -1.0;
        let gets_gradient = flow.points(&site.module, Kind::GradInput, last.step).next().is_some();
        let is_driven = flow.points(before?, Kind::Output, last.step).any(|output| output.rms() > PINNING);
        // A step function or a straight-through estimator has exact values only.
        let is_exact = (last.rms() - 1.0).abs() < 1e-7 || (last.mean - last.rms().powi(2)).abs() < 1e-7;
        (is_computed && gets_gradient && (is_driven || !is_exact)).then_some(match last.min {
            ..0.0 => Self::Tanh,
            _ if class.contains("Dropout") && last.mean < 0.3 => Self::Softmax,
            _ => Self::Sigmoid,
        })
    }
}

struct Pinned<'a> {
    since: u64,
    /// The module that the function is, or comes after.
    place: &'a str,
    side: Kind,
    squash: Squash,
    slope: f64,
    slopes: Series,
}

fn check(facts: &Facts) -> Verdict {
    facts.need_activations()?;
    facts.need_descriptions()?;
    facts.need_steps(LEAST_STEPS)?;
    let (run, flow) = (facts.run, facts.flow());
    let last_layer = facts.layers().iter().rev().find_map(|layer| flow.place(layer.module));
    let has_learned = facts.tracks.iter().any(|track| track.has_learned() || track.label.is_some());
    let is_solved = facts.tracks.iter().all(|track| track.gain() > SOLVED);
    let mut pinned = Vec::new();
    // An output layer is right to be confident, unless it is confidently wrong.
    for (at, leaf) in flow.leaves.iter().enumerate().filter(|(at, _)| Some(*at) <= last_layer || !has_learned) {
        let before = at.checked_sub(1).map(|at| flow.leaves[at]);
        let sites = [Kind::Input, Kind::Output].into_iter().filter_map(|kind| flow.of_module(leaf)?.sites(kind).next());
        for (site, squash) in sites.filter_map(|site| Some((site, Squash::of(facts, site, before)?))) {
            let slopes: Series = site
                .points
                .iter()
                .filter(|point| point.is_finite())
                .map(|point| (point.step, squash.slope(point).max(0.0)))
                .collect();
            let flat = slopes.final_stretch(|slope| slope < 1.5 * FLAT);
            let is_lasting = flat.len() >= LEAST_STEPS.max(slopes.len() / 5) && flat.median() < Some(FLAT);
            if is_lasting && (!is_solved || flat.len() == slopes.len()) {
                let place = if site.kind == Kind::Input { before.unwrap_or(leaf) } else { leaf };
                let (since, slope) = (flat.0[0].0, flat.median().unwrap_or(0.0));
                pinned.push(Pinned { since, place, side: site.kind, squash, slope, slopes });
            }
        }
    }
    let Some(Pinned { since, place, side, squash, slope, .. }) = pinned.iter().min_by_key(|pinned| pinned.since) else {
        return Ok(vec![]);
    };
    let input = flow
        .points(place, if *side == Kind::Input { Kind::Output } else { Kind::Input }, *since)
        .next()
        .map(Point::rms);
    let headline = format!(
        "the {squash} {} {} is pinned at its ends, from step {since} on: it passes {} of the gradient that it could",
        if *side == Kind::Input { "after" } else { "in" },
        module(place),
        Percent(*slope)
    );
    let finding = Finding::new(Severity::by_outcome(has_learned), run.since(*since), headline)
        .at([place])
        .at(pinned.iter().map(|pinned| pinned.place))
        .lines(input.map(|input| format!("its input has a typical size of {}", Num(input))))
        .lines((pinned.len() > 1).then(|| format!("pinned are {}", listed(pinned.iter().map(|pinned| pinned.place)))))
        .evidence("slope", *slope)
        .chart(
            "The mean slope, as a share of the steepest",
            pinned.iter().map(|pinned| (pinned.place, pinned.slopes.clone())),
        )
        .hint(
            "scale its input down to about 1: normalise it, use smaller initial weights, and divide attention scores \
             by the square root of the head's size",
        );
    Ok(vec![finding])
}
