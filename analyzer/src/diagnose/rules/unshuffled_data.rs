//! Batches that each hold a class or two, in order.

use std::collections::HashMap;

use serde::{Deserialize, Serialize};

use super::{About, LOSS, Rule, Scope, Verdict, columns};
use crate::diagnose::finding::{Finding, Severity};
use crate::model::facts::samples::{class_shares, classes_of, for_a_chart};
use crate::model::facts::{Facts, Track};
use crate::model::{Pass, Series};
use crate::present::plot::Plot;
use crate::support::words::{Num, Percent, counted};

pub const RULE: Rule = Rule {
    id: "unshuffled-data",
    check,
    scope: Scope::AnyRank,
    columns: &[columns::BATCHES, columns::DESCRIPTIONS, columns::SIZES],
    plot: Plot::Loss,
    causes: &[LOSS, &["dead-units", "saturated-units", "lr-too-high", "exploding-gradient"]],
    causes_in_place: &[],
    about: About {
        meaning: "The data comes sorted by class, so that each batch holds a class or two.",
        method: "It compares the chance that two samples of a step are of one class with that chance over the whole \
                 run. Halfway from well mixed to pure is an error.",
        quiet: "Skewed classes that are well mixed. A fixed order of mixed batches is a note.",
        remedies: &[
            "shuffle=True is missing, or a sampler replaces it.",
            "A stream's shuffle buffer is smaller than one class: shuffle the files first.",
        ],
        with_tch: "With `recorder.batch`",
    },
};

const LEAST_STEPS: usize = 6;
/// How far from well mixed (0) towards one class a batch (1) the batches must be.
const SORTED: f64 = 0.5;
/// Smaller batches are joined into groups of this many samples.
const GROUP: usize = 8;

/// The chance that two different samples of a group are of one class.
fn purity(group: &[u64]) -> f64 {
    let count = group.len() as f64;
    (class_shares(group).iter().map(|share| share * share).sum::<f64>() * count - 1.0) / (count - 1.0)
}

/// The classes in batches that are sorted by them, from the step at which that begins.
#[derive(Serialize, Deserialize)]
struct Sorted {
    since: u64,
    classes: usize,
    /// The median, and by step.
    in_a_batch: f64,
    in_each_batch: Vec<(u64, f64)>,
    /// The mean [`purity`].
    purity: f64,
}

fn sorted(facts: &Facts) -> Option<Sorted> {
    // The targets of networks that take turns say real or fake, and nothing of the data.
    let track = &facts.tracks[0];
    let is_data = |pass: &&&Pass| track.label.is_none() || pass.detail.loader.is_some();
    let batches: Vec<_> =
        track.passes.iter().filter(is_data).filter_map(|pass| Some((*pass, classes_of(facts.run, pass)?))).collect();
    if batches.len() < LEAST_STEPS {
        return None;
    }
    let shares = class_shares(batches.iter().flat_map(|(_, classes)| *classes));
    let mixed: f64 = shares.iter().map(|share| share * share).sum();
    // With accumulation, it is the step that must be mixed.
    let mut groups: Vec<(u64, Vec<u64>)> = Vec::new();
    for (pass, classes) in &batches {
        match groups.last_mut().filter(|(step, group)| *step == pass.step || group.len() < GROUP) {
            Some((_, group)) => group.extend(*classes),
            None => groups.push((pass.step, classes.to_vec())),
        }
    }
    groups.retain(|(_, group)| group.len() >= GROUP);
    let purities: Series = groups.iter().map(|(step, group)| (*step, purity(group))).collect();
    let level = |purities: &Series| Some((purities.mean()? - mixed) / (1.0 - mixed));
    let (first_loader, classes) =
        (batches[0].0.detail.loader, facts.tracks.iter().find_map(|track| track.chance()?.classes));
    // So few steps that the first class has not run out.
    let is_still_the_first = shares.len() == 1
        && classes > Some(2)
        && first_loader.is_some_and(|loader| loader.batches > Some(batches.len() as u64));
    if purities.len() < 3 || !(is_still_the_first || level(&purities.last_share(0.5))? > SORTED) {
        return None;
    }
    let is_sorted = |window: &[(u64, f64)]| {
        is_still_the_first || level(&Series(window.to_vec())) > Some(SORTED) && window[0].1 > mixed + 0.1
    };
    let since = purities.0.windows(3).find(|window| is_sorted(window))?[0].0;
    let distinct: Series = groups.iter().map(|(step, group)| (*step, class_shares(group).len() as f64)).collect();
    Some(Sorted {
        since,
        classes: classes.map_or(shares.len(), |classes| classes as usize),
        in_a_batch: distinct.within(since..).median()?,
        in_each_batch: for_a_chart(&distinct),
        purity: purities.within(since..).mean()?,
    })
}

fn by_class(facts: &Facts, Sorted { since, classes, in_a_batch, in_each_batch, purity }: Sorted) -> Finding {
    let headline = format!(
        "the data comes sorted by class: a typical batch holds {} of {}",
        Num(in_a_batch),
        counted(classes, "class")
    );
    Finding::new(Severity::Error, facts.run.since(since), headline)
        .line(format!("from step {since} on, two samples of a batch are of one class {} of the time", Percent(purity)))
        .evidence("classes_in_a_batch", in_a_batch)
        .chart(
            "The classes in each batch",
            [
                ("in the data", in_each_batch.iter().map(|(step, _)| (*step, classes as f64)).collect()),
                ("in the batch", Series(in_each_batch)),
            ],
        )
        .hint(
            "pass shuffle=True to the DataLoader, or shuffle the samples before each epoch; a stream needs a buffer \
             larger than one class",
        )
}

fn fixed_order(facts: &Facts, track: &Track) -> Option<Finding> {
    let batches: Vec<_> = track.passes.iter().filter_map(|pass| Some((pass.step, pass.fingerprint()?))).collect();
    let mut successors = HashMap::new();
    let pairs = batches.windows(2).filter(|pair| pair[0].1 != pair[1].1);
    let again: Vec<_> =
        pairs.filter_map(|pair| Some((pair[0].0, successors.insert(pair[0].1, pair[1].1)? == pair[1].1))).collect();
    (again.len() >= successors.len() && successors.len() > 2 && again.iter().all(|(_, is_same)| *is_same)).then(|| {
        Finding::new(
            Severity::Note,
            facts.run.since(again[0].0),
            format!("each epoch has the same {} in the same order", counted(successors.len(), "batch")),
        )
        .evidence("batches", successors.len())
        .hint("shuffling usually helps a little: pass shuffle=True, and call set_epoch() on a DistributedSampler")
    })
}

fn check(facts: &Facts) -> Verdict {
    facts.need_batches()?;
    facts.need_steps(LEAST_STEPS)?;
    let sorted = facts.counted("classes in each batch", || sorted(facts));
    let note = || fixed_order(facts, &facts.tracks[0]);
    match sorted {
        Ok(sorted) => Ok(sorted.map(|sorted| by_class(facts, sorted)).or_else(note).into_iter().collect()),
        Err(lacking) => note().map(|note| vec![note]).ok_or(lacking),
    }
}
