//! Float inputs far from the scale that the first layer can take.

use traintape_schemas::Role;

use super::{About, LOSS, RUNAWAY, Rule, STILLNESS, Scope, Verdict, columns};
use crate::diagnose::finding::{Finding, Severity};
use crate::model::facts::layers::is_norm;
use crate::model::facts::samples::has_integer_inputs;
use crate::model::facts::{Facts, Layer, NO_PRIVATE_FILE};
use crate::model::{Point, Series, median};
use crate::present::plot::Plot;
use crate::support::words::{Num, module};

pub const RULE: Rule = Rule {
    id: "input-scale",
    check,
    scope: Scope::AnyRank,
    columns: &[columns::NORMS, columns::SIZES, columns::MOMENTS, columns::DESCRIPTIONS],
    plot: Plot::ActivationByDepth,
    causes: &[LOSS, RUNAWAY, STILLNESS, &["bad-init", "lr-too-high", "over-clipping"]],
    causes_in_place: &[],
    about: About {
        meaning: "Float inputs are far from the size of about 1 that the first layer is made for.",
        method: "The first weighted layer's input has a typical size above 20 and gives a large output, or its whole \
                 range is below 0.01.",
        quiet: "Token ids, and a model that normalises first. It is a note if a norm layer follows and the run learns.",
        remedies: &[
            "Pixels run to 255: divide them.",
            "Features are in their own units: standardise each.",
            "Inputs are scaled twice.",
        ],
        with_tch: "With wrapped layers",
    },
};

/// Initialisers assume inputs of about 1. Bytes that were never divided by 255 have about 100.
const LARGE: f64 = 20.0;
/// A first layer whose output is below this was made for such inputs.
const LARGE_OUTPUT: f64 = 5.0;
/// Bytes that were divided by 255 twice stay below this.
const TINY: f64 = 0.01;
/// A run that loses this share of its loss has coped, where a norm layer follows.
const COPES: f64 = 0.5;

fn is_off_scale(point: &Point) -> bool {
    point.rms() > LARGE || (point.max - point.min < TINY && point.std > 0.0)
}

/// What the first layer is given, or the batches where that was not observed.
fn inputs(facts: &Facts, layer: &Layer) -> Option<Vec<Point>> {
    let run = facts.run;
    let Some(site) = layer.input else {
        let is_unseen =
            facts.flow().leaves.iter().all(|leaf| leaf.is_empty()) && !is_norm(run, run.parameters.first()?.module());
        let passes = run
            .training_passes()
            .filter(|pass| is_unseen && !has_integer_inputs(run, pass) && !facts.tracks[0].has_learned());
        return Some(passes.filter_map(|pass| Some(pass.inputs.first()?.point)).collect());
    };
    let layout = run.layout(Role::Input, layer.module, site.call, site.index, site.points.first()?)?;
    layout.dtype.contains("float").then(|| site.points.clone())
}

fn judge(facts: &Facts, layer: &Layer) -> Option<Finding> {
    let (run, track) = (facts.run, facts.track_of(layer.weight)?);
    let points = inputs(facts, layer)?;
    let flags: Series = points
        .iter()
        .filter(|point| point.is_finite() && !point.is_withheld())
        .map(|point| (point.step, f64::from(is_off_scale(point))))
        .collect();
    // One odd batch is a spike's matter.
    let is_lasting = |from: usize| {
        2.0 * flags.0[from..].iter().map(|flag| flag.1).sum::<f64>() > (flags.len() - from) as f64
            && flags.len() - from >= flags.len().min(3)
    };
    let first = flags
        .0
        .iter()
        .position(|flag| flag.1 > 0.0 && flags.within(flag.0..).head(10).mean() > Some(0.5))
        .filter(|&first| is_lasting(first))?;
    let since = flags.0[first].0;
    let point = points.iter().find(|point| point.step == since)?;
    let is_large = point.rms() > LARGE;
    let output = layer.output.and_then(|site| site.at(since).first()).map(Point::rms);
    let gain = layer.weight.weight_before(since)?.rms() * layer.fan_in()?.sqrt();
    if (is_large && output.is_some_and(|output| output < LARGE_OUTPUT)) || (!is_large && gain * point.std > TINY) {
        return None;
    }
    let is_absorbed =
        layer.next.is_some_and(|next| is_norm(run, next)) && track.gain() > COPES && since == track.first_step();
    let size = median(
        points.iter().filter(|point| point.step >= since).map(|point| if is_large { point.rms() } else { point.std }),
    )?;
    let what =
        if is_large { format!("have a typical size of {}", Num(size)) } else { format!("vary by only {}", Num(size)) };
    let when = if since > track.first_step() { format!("from step {since} on, ") } else { String::new() };
    let finding = Finding::new(
        if is_absorbed { Severity::Note } else { Severity::Warning },
        run.since(since),
        format!("{when}the inputs {what}, where {} expects about 1", module(layer.module)),
    )
    .at([layer.module])
    .line(format!("they run from {} to {}, with a mean of {}", Num(point.min), Num(point.max), Num(point.mean)))
    .lines(output.map(|output| format!("that layer's output has a typical size of {}", Num(output))))
    .evidence("size", size)
    .chart(
        "The typical size of the first layer's input",
        [
            ("root mean square", points.iter().map(|point| (point.step, point.rms())).collect::<Series>()),
            ("expected", points.iter().map(|point| (point.step, 1.0)).collect()),
        ],
    )
    .hint(if is_large {
        "standardise each feature to a mean of 0 and a spread of 1; divide pixels by 255"
    } else {
        "standardise the inputs, and check that they are not scaled twice, as by ToTensor() and then / 255"
    });
    Some(finding)
}

fn check(facts: &Facts) -> Verdict {
    let first = facts
        .layers()
        .iter()
        .find(|layer| layer.input.is_some())
        .or(facts.layers().first())
        .ok_or("the trace has no layer with a weight matrix")?;
    facts.need_descriptions()?;
    if inputs(facts, first).is_some_and(|points| !points.is_empty() && points.iter().all(Point::is_withheld)) {
        return Err(NO_PRIVATE_FILE.into());
    }
    Ok(judge(facts, first).into_iter().collect())
}
