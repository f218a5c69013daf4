//! Puts a difference into words, with what the traces show of its reason.

use std::collections::{HashMap, HashSet};

use traintape_schemas::{Kind, Phase, name};

use super::pairs::{Pair, Values, can_compare_fingerprints, can_compare_samples, differ};
use super::{Cause, SIDES};
use crate::model::{BatchTensor, Parameter, Pass, Run};
use crate::support::words::{Num, Percent, counted, module, shape, told_apart};

/// Two draws of n elements have standard deviations within a few times 1/sqrt(n) of each other.
const SAMPLING_ERRORS: f64 = 6.0;

pub fn in_each([good, bad]: [impl std::fmt::Display; 2]) -> String {
    format!("{good} in {} and {bad} in {}", SIDES[0], SIDES[1])
}

/// Whether two batches hold the same samples.
pub fn is_permuted(both: [&BatchTensor; 2]) -> bool {
    let [mut good, mut bad] = both.map(|tensor| tensor.samples.clone());
    good.sort_unstable();
    bad.sort_unstable();
    !good.is_empty() && good == bad
}

fn subject(pair: &Pair) -> String {
    let (name, module) = (pair.name, module(pair.name));
    match pair.kind {
        Kind::Input => format!("the input of {module}"),
        Kind::Output => format!("the output of {module}"),
        Kind::GradInput => format!("the gradient at the input of {module}"),
        Kind::GradOutput => format!("the gradient at the output of {module}"),
        Kind::Grad => format!("the gradient of {name}"),
        Kind::Weight => format!("{name} after the step"),
        Kind::Update => format!("the update of {name}"),
        Kind::Buffer => format!("the buffer {name}"),
        Kind::Batch => format!("the batch's {name}"),
        Kind::Criterion => format!("the result of {name}"),
        Kind::Scalar if pair.cause == Cause::LearningRate => "the learning rate".into(),
        Kind::Scalar if name == name::LOSS => "the loss".into(),
        Kind::Scalar => format!("the loss term {name}"),
        _ => name.into(),
    }
}

fn parameter<'a>(run: &'a Run, name: &str) -> Option<&'a Parameter> {
    run.parameters.iter().find(|parameter| parameter.name == name)
}

fn headline(pair: &Pair, is_first: bool) -> String {
    let (subject, step) = (subject(pair), pair.step);
    let (first_or_also, also) = if is_first { ("first", "") } else { ("also", "also ") };
    let during = if pair.is_evaluation { " during an evaluation" } else { "" };
    let runs_differ = format!("the runs {first_or_also} differ at step {step}{during}");
    match (pair.cause, pair.values) {
        (Cause::Structure, Values::OnlyIn(side)) => {
            format!("the models {also}differ: only {} has {subject}", SIDES[side])
        }
        (Cause::Structure, _) => {
            let shapes = pair.runs.map(|run| Some(shape(&parameter(run, pair.name)?.layout()?.shape)));
            let shapes = in_each(shapes.map(|shape| shape.unwrap_or("of a different size".into())));
            format!("the models {also}differ: {subject} is {shapes}")
        }
        (Cause::InitialWeights, _) => {
            format!("the initial weights {also}differ before step {step}, starting with {subject}")
        }
        (Cause::Data, _) => format!("{runs_differ}, in the data: {subject}"),
        (Cause::LearningRate, _) => {
            format!("{runs_differ}, in the learning rate: it is {}", in_each(told_apart(pair.gap.values)))
        }
        (Cause::Drift, _) => {
            format!("the runs drift apart because of rounding errors, which show in the loss from step {step} on")
        }
        (_, Values::OnlyIn(side)) => format!("{runs_differ}: {subject} is missing in {}", SIDES[1 - side]),
        _ => format!("{runs_differ}, in {subject}"),
    }
}

fn measurement(pair: &Pair) -> Option<String> {
    let (gap, is_plain) = (
        pair.gap,
        matches!(pair.values, Values::OnlyIn(_))
            || matches!(pair.cause, Cause::LearningRate | Cause::Structure | Cause::InitialWeights),
    );
    let size = match gap.distance {
        distance if !distance.is_finite() || distance < f64::EPSILON => String::new(),
        distance @ 1e-3.. => format!(", a relative difference of {}", Percent(distance)),
        distance => format!(", a relative difference of {}", Num(distance)),
    };
    (gap.distance > 0.0 && !is_plain)
        .then(|| format!("its {} is {}{size}", gap.statistic, in_each(told_apart(gap.values))))
}

fn about_initial_weights([good, bad]: [&Run; 2]) -> String {
    let theirs: HashMap<_, _> = bad.parameters.iter().filter_map(|own| Some((&own.name, own.initial?))).collect();
    let both = good.parameters.iter().filter_map(|own| Some((&own.name, own.initial?, *theirs.get(&own.name)?)));
    let differing: Vec<_> = both.clone().filter(|(_, good, bad)| (good.l2, good.mean) != (bad.l2, bad.mean)).collect();
    let rescaled = differing.iter().find(|(_, good, bad)| {
        (good.rms() / bad.rms()).ln().abs() > SAMPLING_ERRORS / (good.count().min(bad.count()) as f64).sqrt()
    });
    let count = format!("{} of {} differ", differing.len(), counted(both.count(), "parameter"));
    match rescaled {
        _ if good.first_step() != bad.first_step() => {
            "the run that starts later did not resume with the weights that the other run had at that step".into()
        }
        Some((name, good, bad)) => {
            format!(
                "{count}, by more than a different seed explains: the RMS of {name} is {}",
                in_each([good, bad].map(|point| Num(point.rms())))
            )
        }
        None => format!("{count} but have the same scale, which a different seed would explain"),
    }
}

fn about_batch(pair: &Pair, both: [&BatchTensor; 2]) -> Option<String> {
    let [own, theirs] = both;
    if own.sample_count != theirs.sample_count && own.is_keyed == theirs.is_keyed {
        return Some(format!("it has {}", in_each(both.map(|tensor| counted(tensor.sample_count, "sample")))));
    }
    if !can_compare_samples(pair.runs, both) {
        return None;
    }
    if pair.name == name::TARGETS {
        let how = if is_permuted(both) { "the same targets in a different order" } else { "different targets" };
        return Some(format!("the inputs are the same, but BAD gives them {how}"));
    }
    if is_permuted(both) {
        return Some("both batches have the same samples, in a different order".into());
    }
    let twin = |pass: &'_ Pass| pass.inputs.iter().position(|tensor| tensor.index == own.index);
    let seen = || pair.runs[0].passes.iter().filter_map(|pass| Some((pass.step, &pass.inputs[twin(pass)?])));
    if let Some((step, _)) = seen().find(|(_, tensor)| tensor.samples == theirs.samples) {
        return Some(format!("BAD's batch is the one that GOOD has at step {step}"));
    }
    let changed = own.samples.iter().zip(&theirs.samples).filter(|(own, theirs)| own != theirs).count();
    let mut unknown: HashSet<_> = theirs.samples.iter().collect();
    let distinct = unknown.len();
    seen().flat_map(|(_, tensor)| &tensor.samples).for_each(|sample| _ = unknown.remove(sample));
    Some(match (distinct - unknown.len(), counted(distinct, "sample")) {
        _ if distinct == 0 => return None,
        _ if 2 * changed < own.samples.len() || (changed < own.samples.len() && changed == unknown.len()) => {
            format!("it differs in {changed} of its {}", counted(own.samples.len(), "sample"))
        }
        (0, all) => {
            format!("none of BAD's {all} appears in GOOD: the data, its preprocessing or its augmentation differs")
        }
        (known, all) => {
            format!(
                "the data comes in a different order: {known} of the {all} in BAD's batch are in other batches of GOOD"
            )
        }
    })
}

fn is_in_eval_mode(run: &Run, step: u64, name: &str) -> bool {
    let modes = run.passes_of(step).iter().take(1).filter_map(|pass| pass.in_eval_mode.as_ref());
    modes.flat_map(|mode| mode.modules.iter().chain(&mode.alone)).any(|module| module == name)
}

/// Where the runs last agreed, before an input or an output.
fn last_agreement(pair: &Pair) -> Option<String> {
    let forward = pair.runs[0].sites.iter().filter(|site| matches!(site.kind, Kind::Input | Kind::Output));
    let points = forward.flat_map(|site| site.at(pair.step).iter().map(move |point| (point.order, site)));
    let (_, site) = points.filter(|(order, _)| *order < pair.order).max_by_key(|(order, _)| *order)?;
    Some(match (site.kind, pair.kind) {
        (Kind::Input, Kind::Output) if site.module == pair.name => {
            "its input is the same in both runs: look at its code and its arguments".into()
        }
        (kind, _) => format!(
            "the {} of {} is still the same in both runs: look at the code that runs after it",
            <&str>::from(kind),
            module(&site.module)
        ),
    })
}

fn about_forward(pair: &Pair) -> Vec<String> {
    let classes = pair.runs.map(|run| run.class_of(pair.name));
    let modes = pair
        .runs
        .map(|run| if is_in_eval_mode(run, pair.step, pair.name) { "in evaluation mode" } else { "in training mode" });
    let states = pair.runs.map(|run| run.generator.iter().find(|state| state.step == pair.step && !state.is_set));
    let are_reseeded = matches!(states, [Some(good), Some(bad)] if good.fingerprint != bad.fingerprint);
    if pair.kind == Kind::Output && classes[0] != classes[1] && !classes.contains(&"") {
        return vec![format!("its class is {}", in_each(classes))];
    }
    if pair.kind == Kind::Output && modes[0] != modes[1] {
        return vec![format!("it runs {}", in_each(modes))];
    }
    let line = "the random generators' states differ at the start of the pass, so dropout and noise differ too";
    let reseeded = (are_reseeded && can_compare_fingerprints(pair.runs)).then(|| line.into());
    last_agreement(pair).into_iter().chain(reseeded).collect()
}

fn about_computation(pair: &Pair) -> Vec<String> {
    let has_tensors = pair.runs.iter().all(|run| run.parameters.iter().any(|own| own.weight_at(pair.step).is_some()));
    let line = match pair.kind {
        Kind::Input | Kind::Output => return about_forward(pair),
        _ if !has_tensors => "one of the traces has no tensors for this step, so the difference may have begun earlier",
        Kind::Criterion | Kind::Scalar => {
            "the model's outputs are the same: look at the loss's targets, arguments, terms and weights"
        }
        Kind::GradOutput if matches!(pair.values, Values::OnlyIn(_)) => {
            "the forward pass is the same: look for a detach or a no_grad just before or after it, or for frozen layers"
        }
        Kind::GradInput | Kind::GradOutput => {
            "the forward pass is the same: look at how the loss is scaled, and at hooks, detach and custom backward \
             functions"
        }
        Kind::Grad => {
            "the activations and their gradients are the same: look at gradient clipping, zero_grad, gradient \
             accumulation, frozen layers, penalties and the other ranks"
        }
        Kind::Weight | Kind::Update => {
            "the gradients are the same: look at the optimizer's settings and state, and at what else changes the \
             weights"
        }
        _ => return Vec::new(),
    };
    vec![line.into()]
}

/// Statistics do not show samples or targets that have swapped places, and a tiny batch has none.
fn doubt_about_the_data(pair: &Pair) -> Option<String> {
    let [good, bad] = pair.runs.map(|run| run.passes_of(pair.step).iter().find(|pass| pass.phase == Phase::Train));
    let both = [good?.inputs.first()?, bad?.inputs.first()?];
    let is_in_a_pass = matches!(pair.kind, Kind::Input | Kind::Output | Kind::Criterion);
    (is_in_a_pass && differ(pair.runs, both).is_none() && !good?.is_reused()).then(|| {
        let how = if both.iter().any(|own| own.point.is_withheld()) {
            "could not be compared"
        } else {
            "have the same statistics"
        };
        format!("the batches {how}; to rule out the data, keep each trace beside its .private file")
    })
}

/// A headline, and then the evidence.
pub fn message(pair: &Pair, has_ranks: bool, is_first: bool) -> Vec<String> {
    let rank = if has_ranks { format!(", on rank {}", pair.runs[0].rank) } else { String::new() };
    let reasons = match (pair.cause, pair.values) {
        (Cause::InitialWeights, _) => vec![about_initial_weights(pair.runs)],
        (Cause::Data, Values::Batches(both)) => about_batch(pair, both).into_iter().collect(),
        (Cause::Computation, _) => about_computation(pair).into_iter().chain(doubt_about_the_data(pair)).collect(),
        (Cause::Drift, _) => {
            vec!["the losses separate gradually; all but a very small change to the program would cause a jump".into()]
        }
        _ => Vec::new(),
    };
    [headline(pair, is_first) + &rank].into_iter().chain(measurement(pair)).chain(reasons).collect()
}
