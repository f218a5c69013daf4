//! A layer most of whose units are off for every sample, and stay so.

use std::collections::HashSet;

use traintape_schemas::Kind;

use super::{About, LOSS, Rule, STILLNESS, Scope, Verdict, columns};
use crate::diagnose::finding::{Finding, Severity};
use crate::model::Series;
use crate::model::facts::Facts;
use crate::present::plot::Plot;
use crate::support::words::{Percent, counted, listed, module};

pub const RULE: Rule = Rule {
    id: "dead-units",
    check,
    scope: Scope::MostRanks,
    columns: &[columns::VALUES, columns::SIZES, columns::PASSES],
    plot: Plot::ActivationByDepth,
    causes: &[LOSS, STILLNESS],
    causes_in_place: &[],
    about: About {
        meaning: "Most of a layer's units are off for every sample, and stay so.",
        method: "A rectified unit counts as off after 16 batches without a non-zero value. It is a finding if 70% \
                 stay off to the end, or 90% in a run that has solved its task.",
        quiet: "ReLU's ordinary sparsity.",
        remedies: &[
            "A large update has pushed the biases down: lower the rate, or warm up.",
            "Biases start negative.",
            "Use LeakyReLU or GELU, whose units can recover.",
        ],
        with_tch: "With wrapped layers",
    },
};

const LEAST_STEPS: usize = 8;
/// Healthy training leaves up to about half of a narrow layer's units off.
const MOST: f64 = 0.7;
/// A run that has lost this share of its loss needed no more units, unless nearly all are off.
const SOLVED: f64 = 0.8;
const NEARLY_ALL: f64 = 0.9;
/// The recorder counts a unit as off after this many calls, so it died that long before.
const DELAY: usize = 16;

/// The leaf whose output a layer is given, and the layer with weights before that.
fn makers<'a>(facts: &Facts<'a>, layers: &HashSet<&str>, reader: &str, step: u64) -> Vec<&'a str> {
    let flow = facts.flow();
    let earlier = &flow.leaves[..flow.place(reader).unwrap_or(flow.leaves.len())];
    let rectifier = earlier.iter().rev().take(3).find(|leaf| facts.run.class_of(leaf).contains("ReLU"));
    let layer = earlier
        .iter()
        .rev()
        .find(|leaf| layers.contains(*leaf) && flow.points(leaf, Kind::Output, step).next().is_some());
    rectifier.into_iter().chain(layer).copied().collect()
}

/// Whether the leaf before a layer gave live units, so that something else, such as rounding, made the zeros.
fn were_alive(facts: &Facts, reader: &str, step: u64) -> bool {
    let flow = facts.flow();
    let Some(got) = flow.points(reader, Kind::Input, step).next() else { return false };
    // Other heads may have read the same tensor in between.
    let earlier = flow.leaves[..flow.place(reader).unwrap_or(0)].iter().rev().take(3);
    let given =
        earlier.filter_map(|leaf| flow.points(leaf, Kind::Output, step).next()).find(|given| given.numel == got.numel);
    given.is_some_and(|given| given.min == 0.0 && (given.zeros as f64) < MOST * given.count() as f64)
}

fn check(facts: &Facts) -> Verdict {
    let run = facts.run;
    facts.need_activations()?;
    facts.need_steps(LEAST_STEPS)?;
    let is_solved = facts.tracks.iter().all(|track| track.gain() > SOLVED);
    let bar = if is_solved { NEARLY_ALL } else { MOST };
    let dead = |(reader, shares): (&'_ String, &Series)| {
        let stretch = shares.final_stretch(|share| share > MOST);
        let began = (shares.len() - stretch.len()).saturating_sub(DELAY);
        (stretch.len() >= LEAST_STEPS && stretch.median()? > bar && !were_alive(facts, reader, stretch.first()?.0))
            .then(|| (shares.0[began].0, reader.clone(), stretch.last().map_or(0.0, |last| last.1)))
    };
    let mut layers: Vec<_> = run.units_off.iter().filter_map(dead).collect();
    layers.sort_by_key(|(since, reader, _)| (*since, facts.flow().place(reader)));
    let Some((since, reader, share)) = layers.first() else { return Ok(vec![]) };
    let with_weights = facts.layers().iter().map(|layer| layer.module).collect();
    let makers: Vec<_> = layers
        .iter()
        .map(|(_, reader, _)| makers(facts, &with_weights, reader, run.units_off[reader].0[0].0))
        .collect();
    let place = makers[0].last().map_or(format!("before {}", module(reader)), |layer| format!("of {}", module(layer)));
    let severity = Severity::by_outcome(facts.tracks.iter().all(|track| track.has_learned()));
    let finding = Finding::new(
        severity,
        run.since(*since),
        format!("{} of the units {place} are off for every sample, from step {since} on", Percent(*share)),
    )
    .at(makers.iter().flatten())
    .at(layers.iter().map(|(_, reader, _)| reader))
    .lines((layers.len() > 1).then(|| {
        format!(
            "{} in all get such an input: {}",
            counted(layers.len(), "layer"),
            listed(layers.iter().map(|(_, reader, _)| reader))
        )
    }))
    .evidence("share", *share)
    .chart(
        "The share of units that have been off for 16 batches",
        layers.iter().map(|(_, reader, _)| (format!("into {}", module(reader)), run.units_off[reader].clone())),
    )
    .hint("look for a large negative bias or a large update just before; lower the rate, or use LeakyReLU or GELU");
    Ok(vec![finding])
}
