//! Evaluation samples that were also trained on.

use std::collections::{BTreeSet, HashMap, HashSet};

use super::{About, Rule, Scope, Verdict, columns};
use crate::facts::samples::{has_integer_inputs, may_coincide, samples_of};
use crate::facts::{Evaluation, Facts};
use crate::finding::{Finding, Severity};
use crate::plot::Plot;
use crate::run::{Pass, Series};
use crate::words::{Percent, hex, some_of};

pub const RULE: Rule = Rule {
    id: "eval-leak",
    check,
    scope: Scope::AnyRank,
    columns: &[columns::BATCHES, columns::DESCRIPTIONS, columns::SIZES],
    plot: Plot::Loss,
    causes: &[],
    causes_in_place: &[],
    about: About {
        meaning: "Samples of an evaluation were also trained on, so that it flatters the model.",
        method: "Evaluation samples are looked up among the training samples by fingerprint. From 3% on it is a \
                 warning, unless the share is what a sample of the training set would have.",
        quiet: "Evaluating on the training set is a note, and so are splits that cannot be told apart. Augmented \
                copies are not recognised.",
        remedies: &[
            "The data is oversampled or windowed before it is split: split first.",
            "The split is drawn twice with different seeds: draw it once.",
        ],
        with_tch: "With `recorder.batch` and `recorder.eval`",
    },
};

/// Real data sets have a few duplicates.
const LEAST_SHARE: f64 = 0.03;
const LEAST_SAMPLES: usize = 3;
/// From this share on, the evaluation is of the training set itself.
const ALL: f64 = 0.9;

struct Training {
    /// The step at which each sample was first trained on.
    first_steps: HashMap<u64, u64>,
    /// The share of the training set that the run has gone through.
    coverage: f64,
    /// The share of samples that have a twin in their own batch or epoch.
    twins: f64,
}

fn training(passes: &[&Pass]) -> Training {
    let (mut first_steps, mut were_seen, mut twins) = (HashMap::new(), Vec::new(), 0);
    let (mut epoch, mut in_epoch) = (None, HashSet::new());
    for pass in passes {
        let own_epoch = pass.detail.loader.map(|loader| (loader.id, loader.epoch));
        if own_epoch.is_none() || std::mem::replace(&mut epoch, own_epoch) != own_epoch {
            in_epoch.clear();
        }
        for sample in samples_of(pass).unwrap_or_default() {
            were_seen.push(*first_steps.entry(sample).or_insert(pass.step) < pass.step);
            twins += usize::from(!in_epoch.insert(sample));
        }
    }
    // How often the latest samples were old ones is the chance that any sample of the set has been seen.
    let late = &were_seen[were_seen.len() - were_seen.len() / 10..];
    let by_returns = late.iter().filter(|was_seen| **was_seen).count() as f64 / late.len().max(1) as f64;
    // A trace that begins in mid-run has only the end of its first epoch, which overlaps with the next.
    let loader = passes.first().and_then(|pass| pass.detail.loader);
    let first = passes.iter().take_while(|pass| passes[0].step > 0 && pass.detail.loader == loader).count();
    let by_loader = loader
        .and_then(|loader| loader.batches)
        .map_or(0.0, |batches| first.max(passes.len() - first) as f64 / batches as f64);
    let coverage = if twins == 0 { by_returns.max(by_loader.min(1.0)) } else { by_returns };
    Training { first_steps, coverage, twins: twins as f64 / were_seen.len().max(1) as f64 }
}

fn judge(facts: &Facts, training: &Training, evaluation: &Evaluation) -> Option<Finding> {
    // Later folds train on what this one held out.
    let until =
        facts.tracks[0].steps.iter().skip(1).find(|&&step| facts.begins_anew(step)).or(facts.tracks[0].steps.last())?;
    let all: BTreeSet<u64> = evaluation
        .passes
        .iter()
        .filter(|pass| pass.step < *until || Some(until) == facts.tracks[0].steps.last() && pass.step <= *until + 1)
        .filter_map(|pass| samples_of(pass))
        .flatten()
        .collect();
    let leaked: Vec<_> = all.iter().filter_map(|sample| Some((*training.first_steps.get(sample)?, *sample))).collect();
    let (share, &(trained_at, example)) = (leaked.len() as f64 / all.len() as f64, leaked.iter().min()?);
    if share < LEAST_SHARE || leaked.len() < LEAST_SAMPLES {
        return None;
    }
    let share_of = |pass: &Pass| {
        samples_of(pass).map(|samples| {
            samples.iter().filter(|sample| training.first_steps.contains_key(sample)).count() as f64
                / samples.len() as f64
        })
    };
    let shares: Vec<_> = evaluation.passes.iter().filter_map(|pass| Some((pass.step, share_of(pass)?))).collect();
    // One loop may go over training batches and held-out ones in turn.
    let is_two_splits = evaluation.passes[0].detail.loader.is_none()
        && shares.iter().all(|(_, share)| *share < LEAST_SHARE || *share > ALL * training.coverage);
    let by_nature = may_coincide(facts.run, evaluation.passes[0])
        && (training.twins > 0.0
            || (evaluation.passes[0].detail.loader.is_none() && has_integer_inputs(facts.run, evaluation.passes[0])));
    let noise = 3.0 * (training.coverage * (1.0 - training.coverage) / all.len() as f64).sqrt();
    let is_training_set = share > ALL * training.coverage - noise || is_two_splits;
    let (severity, hint) = match (is_training_set, by_nature) {
        (true, _) => (
            Severity::Note,
            "this measures the fit to the training set; for generalisation, evaluate on samples that are held out",
        ),
        (_, true) => {
            (Severity::Note, "inputs this short may coincide by nature; otherwise remove duplicates before splitting")
        }
        _ => (
            Severity::Warning,
            "split before any oversampling, windowing or shuffling, with one fixed seed, and remove duplicates across \
             the splits",
        ),
    };
    let headline = format!(
        "{} of the samples of {} were also trained on: {}",
        Percent(share),
        evaluation.title(),
        some_of(leaked.len(), all.len(), "sample")
    );
    let finding = Finding::new(severity, facts.run.since(trained_at), headline)
        .line(format!(
            "one is the sample {}, trained on at step {trained_at}{}",
            hex(example),
            facts.how_to_find_a_sample()
        ))
        .evidence("share", share)
        .evidence("sample", hex(example))
        .chart(
            "The share of evaluation samples that the run trains on",
            [(&evaluation.name, Series::averaging(shares))],
        )
        .hint(hint);
    Some(finding)
}

fn check(facts: &Facts) -> Verdict {
    facts.need_batches()?;
    let evaluations: Vec<_> = facts
        .evaluations()
        .iter()
        .filter(|evaluation| evaluation.passes.iter().any(|pass| samples_of(pass).is_some()))
        .collect();
    if evaluations.is_empty() {
        return Err("the trace has no evaluation samples; evaluate while recording".into());
    }
    let passes = &facts.tracks[0].passes;
    let first_model: Vec<_> = passes
        .iter()
        .copied()
        .take_while(|pass| pass.step == passes[0].step || !facts.begins_anew(pass.step))
        .collect();
    let training = training(&first_model);
    let findings = evaluations.into_iter().filter_map(|evaluation| judge(facts, &training, evaluation));
    Ok(findings.rev().max_by_key(|finding| finding.severity).into_iter().collect())
}
