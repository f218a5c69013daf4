//! Training with dropout or batch norm in eval mode, or evaluating with them in train mode.

use std::cell::LazyCell;
use std::collections::{HashMap, HashSet};

use traintape_schemas::Phase;
use traintape_schemas::detail::Mode;

use super::{About, LOSS, RUNAWAY, Rule, Scope, Verdict, columns};
use crate::diagnose::finding::{Finding, Severity};
use crate::model::facts::layers::is_norm;
use crate::model::facts::{Facts, Flow, Track};
use crate::model::{Pass, Run, Series};
use crate::present::plot::Plot;
use crate::support::words::{listed, module, some_of};

pub const RULE: Rule = Rule {
    id: "train-eval-mode",
    check,
    scope: Scope::AnyRank,
    columns: &[columns::DESCRIPTIONS, columns::PASSES],
    plot: Plot::Loss,
    causes: &[LOSS, RUNAWAY, &["lr-too-high"]],
    causes_in_place: &[],
    about: About {
        meaning: "The run trains with dropout or batch norm in eval mode, or evaluates with them in train mode.",
        method: "Each pass notes the modes of its dropout and norm layers. In training, only layers of a part that is \
                 being trained count.",
        quiet: "Frozen parts, dropout with p = 0, layers that were set to another mode than the module around them, \
                and an extra pass in eval mode.",
        remedies: &[
            "model.train() is missing after an evaluation, or after from_pretrained().",
            "model.eval() is missing before one; no_grad() does not change the mode.",
        ],
        with_tch: "With `recorder.layer_t`",
    },
};

const LEAST_STEPS: usize = 2;

fn modules(mode: &Option<std::sync::Arc<Mode>>) -> impl Iterator<Item = &String> {
    mode.iter().flat_map(|mode| &mode.modules)
}

/// Tells whether a layer belongs to a part that a track trains: its own weights or, if it has none,
/// those of the nearest module around it that has any.
fn trained_parts<'a>(run: &'a Run, track: &Track) -> impl Fn(&str) -> bool + use<'a> {
    let trained: HashSet<&str> = track
        .parameters
        .iter()
        .filter(|parameter| parameter.is_trainable_at(run.last_step()))
        .map(|parameter| parameter.name.as_str())
        .collect();
    let mut parts: HashMap<&str, bool> = HashMap::new();
    for parameter in &run.parameters {
        let is_trained = trained.contains(parameter.name.as_str());
        Flow::ancestors(&parameter.name).for_each(|part| *parts.entry(part).or_default() |= is_trained);
    }
    move |layer| {
        [layer]
            .into_iter()
            .chain(Flow::ancestors(layer))
            .find_map(|part| parts.get(part))
            .is_some_and(|is_trained| *is_trained)
    }
}

fn effects<T: AsRef<str>>(run: &Run, layers: &[T], on_dropout: &str, on_norms: &str) -> String {
    let (norms, dropouts): (Vec<_>, Vec<_>) = layers.iter().partition(|layer| is_norm(run, layer.as_ref()));
    let parts = [(on_dropout, dropouts), (on_norms, norms)].into_iter().filter(|(_, layers)| !layers.is_empty());
    parts
        .map(|(effect, layers)| format!("{effect} in {}", listed(layers.iter().map(|layer| module(layer.as_ref())))))
        .collect::<Vec<_>>()
        .join("; ")
}

fn training_in_eval_mode(facts: &Facts, track: &Track) -> Option<Finding> {
    let is_trained = trained_parts(facts.run, track);
    // A pass in eval mode beside one in train mode makes adversarial examples, or the like.
    let wrong = |passes: &[&'_ Pass]| -> Vec<String> {
        let also_right =
            LazyCell::new(|| passes.iter().flat_map(|pass| modules(&pass.in_training_mode)).collect::<HashSet<_>>());
        passes
            .iter()
            .flat_map(|pass| modules(&pass.in_eval_mode))
            .filter(|layer| is_trained(layer) && !also_right.contains(layer))
            .cloned()
            .collect()
    };
    let steps = || track.passes.chunk_by(|left, right| left.step == right.step);
    let counts: Series = steps().map(|passes| (passes[0].step, wrong(passes).len() as f64)).collect();
    let affected = counts.filter(|_, count| count > 0.0);
    let ((since, _), (until, _)) =
        (affected.first()?, affected.last().filter(|_| affected.len() >= LEAST_STEPS.min(counts.len()))?);
    let layers = wrong(steps().find(|passes| passes[0].step == since)?);
    let hint = match since > track.first_step() {
        true => "call model.train() again after each evaluation",
        false => "call model.train() before training; a model from from_pretrained() starts in eval mode",
    };
    let headline =
        format!("{} train in eval mode, from step {since} on", some_of(affected.len(), counts.len(), "step"));
    let finding = Finding::new(Severity::Warning, since..=until, headline)
        .at(&layers)
        .line(effects(facts.run, &layers, "dropout is off", "batch norm uses fixed statistics"))
        .evidence("steps", affected.len())
        .chart("The trained dropout and norm layers that are in eval mode", [("layers", counts)])
        .hint(hint);
    Some(finding)
}

fn evaluating_in_training_mode(facts: &Facts) -> Option<Finding> {
    let run = facts.run;
    let training_loaders: HashSet<_> = run.training_passes().filter_map(|pass| Some(pass.detail.loader?.id)).collect();
    // A second look at a training batch, or one that the loop drops, is no evaluation.
    let is_on_training_batch = |pass: &Pass| {
        let mut near = (pass.step..=pass.step + 1)
            .flat_map(|step| run.passes_of(step))
            .filter(|other| other.phase == Phase::Train);
        let is_dropped = pass.detail.differentiable
            && pass.detail.loader.is_some_and(|loader| training_loaders.contains(&loader.id));
        pass.detail.evaluation.is_none()
            && (is_dropped
                || near.any(|other| other.fingerprint().is_some() && other.fingerprint() == pass.fingerprint()))
    };
    let evaluations = || run.passes.iter().filter(|pass| pass.phase == Phase::Eval && !is_on_training_batch(pass));
    let is_wrong = |pass: &&Pass| modules(&pass.in_training_mode).next().is_some();
    let wrong: Vec<_> = evaluations().filter(is_wrong).collect();
    let (first, last) = (wrong.first()?, wrong.last()?);
    // A lone pass with gradients is more likely a trial of the model.
    if wrong.len() < 2 && first.detail.differentiable {
        return None;
    }
    let layers: Vec<_> = modules(&first.in_training_mode).collect();
    let headline = format!(
        "{} run in train mode, the first at step {}",
        some_of(wrong.len(), evaluations().count(), "evaluation batch"),
        first.step
    );
    let counts =
        Series::averaging(evaluations().map(|pass| (pass.step, modules(&pass.in_training_mode).count() as f64)));
    let finding = Finding::new(Severity::Warning, first.step..=last.step, headline)
        .at(&layers)
        .line(effects(run, &layers, "dropout is on", "batch norm learns from the evaluation's data"))
        .evidence("batches", wrong.len())
        .chart("The dropout and norm layers that are in train mode during evaluation", [("layers", counts)])
        .hint(
            "call model.eval() before evaluating, and model.train() afterwards; no_grad() does not change the mode, \
             and F.dropout needs training=self.training",
        );
    Some(finding)
}

fn check(facts: &Facts) -> Verdict {
    facts.need_steps(1)?;
    if facts.run.passes.iter().all(|pass| pass.in_eval_mode.is_none() && pass.in_training_mode.is_none()) {
        facts.need_activations()?;
    }
    let in_training = facts.tracks.iter().find_map(|track| training_in_eval_mode(facts, track));
    Ok(in_training.into_iter().chain(evaluating_in_training_mode(facts)).collect())
}
