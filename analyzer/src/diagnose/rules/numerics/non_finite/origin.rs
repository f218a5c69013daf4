//! Names the place where a step's NaN or Inf was born, with the evidence and a hint.

use traintape_schemas::{Kind, column};

use super::Harm;
use super::trail::{Event, first_lasting, is_mask};
use crate::model::facts::{Facts, Flow};
use crate::model::{Point, Run, Series, Site, parent};
use crate::support::words::{Count, Num, counted, listed, module};

#[derive(Default)]
pub struct Origin {
    /// `batch`, `forward`, `loss`, `backward`, `optimizer`, `weights` or `unknown`.
    pub stage: &'static str,
    /// Whether a gradient at an activation showed it, which no other rank can have put there.
    pub is_seen_in_backward: bool,
    pub phrase: String,
    pub places: Vec<String>,
    pub point: Option<Point>,
    pub lines: Vec<String>,
    pub hint: String,
}

fn tally(point: &Point) -> String {
    let counts = [(point.nans, "NaN"), (point.infs, "Inf")].into_iter().filter(|(count, _)| *count > 0);
    let counts: Vec<_> = counts.map(|(count, what)| format!("{} {what}", Count(count))).collect();
    format!("{} in {}", counts.join(" and "), counted(point.count() as usize, "element"))
}

fn in_batch(run: &Run, step: u64, pass: Option<u64>) -> Option<Origin> {
    let passes = run.passes_of(step).iter().filter(|own| pass.is_none_or(|pass| own.id == pass));
    let mut tensors = passes.flat_map(|pass| {
        let inputs = pass.inputs.iter().map(|tensor| ("inputs", tensor));
        inputs.chain(pass.targets.iter().map(|tensor| ("targets", tensor)))
    });
    let (part, tensor) = tensors.find(|(part, tensor)| {
        tensor.is_data() && !tensor.point.is_finite() && (*part == "targets" || !is_mask(&tensor.point))
    })?;
    Some(Origin {
        stage: "batch",
        phrase: format!("in the batch's {part}"),
        point: Some(tensor.point),
        lines: vec![format!("the {part} have {} before the model sees them", tally(&tensor.point))],
        hint: "look for missing values in the data, and for preprocessing that divides by 0, such as the standard \
               deviation of a constant column"
            .into(),
        ..Origin::default()
    })
}

fn in_initial_weights(run: &Run) -> Option<Origin> {
    let non_finite: Vec<_> =
        run.parameters.iter().filter(|parameter| parameter.initial.is_some_and(|point| point.nans > 0)).collect();
    let point = non_finite.first()?.initial?;
    let places: Vec<String> = non_finite.iter().map(|parameter| parameter.name.clone()).collect();
    Some(Origin {
        stage: "weights",
        is_seen_in_backward: false,
        phrase: format!("in the initial weights of {}", listed(&places)),
        lines: vec![format!("{} has {} before any training", places[0], tally(&point))],
        hint: "initialise parameters made with torch.empty or torch.Tensor(n), and check the checkpoint that was \
               loaded"
            .into(),
        point: Some(point),
        places,
    })
}

/// The nearest module around this one that was seen to run.
fn enclosing<'a>(flow: &Flow, inner: &'a str) -> &'a str {
    Flow::ancestors(inner).find(|outer| flow.of_module(outer).is_some()).unwrap_or_default()
}

/// Inside a compiled graph only some layers are recorded, so a value may come from anything between two of them.
fn between_layers(facts: &Facts, step: u64, (site, point): Event) -> Option<Origin> {
    let (run, name) = (facts.run, site.module.as_str());
    run.why_unseen("activations")?;
    let forward = run.sites.iter().filter(|own| matches!(own.kind, Kind::Input | Kind::Output));
    let events = forward.flat_map(|own| own.at(step).iter().map(move |point| (own, point)));
    let earlier = events.filter(|(_, own)| own.pass == point.pass && own.order < point.order);
    let (last, last_point) = earlier.max_by_key(|(_, own)| own.order)?;
    let before = last.module.as_str();
    let is_around = |outer: &str, inner| Flow::ancestors(inner).any(|own| own == outer);
    if last.kind != Kind::Output || !last_point.is_finite() || before == name || is_around(name, before) {
        return None;
    }
    let outer = Flow::ancestors(name).find(|outer| is_around(outer, before))?;
    let (side, next) = match site.kind {
        Kind::Input => ("input", module(name).to_string()),
        _ => ("output", format!("the output of {}", module(name))),
    };
    let span = format!("between {} and {next}", module(before));
    Some(Origin {
        stage: "forward",
        phrase: format!("in the forward pass of {}, {span}", module(outer)),
        places: [outer, before, name].into_iter().filter(|place| !place.is_empty()).map(String::from).collect(),
        point: Some(*point),
        lines: vec![format!(
            "the output of {} is {}, but the {side} of {} has {}",
            module(before),
            finite(last_point),
            module(name),
            tally(point)
        )],
        hint: format!(
            "look {span} for log, sqrt, exp, a division by 0, or a softmax over a fully masked row; modules inside a \
             compiled graph are all recorded with --eager"
        ),
        ..Origin::default()
    })
}

fn in_forward(facts: &Facts, step: u64, (site, point): Event) -> Origin {
    let (flow, name) = (facts.flow(), site.module.as_str());
    let base = Origin { stage: "forward", point: Some(*point), ..Origin::default() };
    let between = || between_layers(facts, step, (site, point));
    if site.kind == Kind::Input {
        let outer = enclosing(flow, name);
        let given = name.is_empty().then(|| Origin {
            stage: "batch",
            phrase: format!("in the input of {}", module(name)),
            lines: vec![format!("it has {}, but the batch was finite when it was loaded", tally(point))],
            hint: "look at what is done to the batch before the model gets it, such as a division by its standard \
                   deviation"
                .into(),
            point: Some(*point),
            ..Origin::default()
        });
        return in_batch(facts.run, step, Some(point.pass)).or(given).or_else(between).unwrap_or_else(|| Origin {
            phrase: format!("in the forward pass of {}, just before {}", module(outer), module(name)),
            places: vec![outer.into(), name.into()],
            lines: vec![format!(
                "every module before it returned finite values, but the input of {} has {}",
                module(name),
                tally(point)
            )],
            hint: format!("look for log, sqrt, a power or a division in the code that leads up to {}", module(name)),
            ..base
        });
    }
    let inputs = flow.of_module(name).into_iter().flat_map(|calls| calls.points(Kind::Input, step));
    let input = inputs
        .filter(|input| input.order < point.order && input.is_finite())
        .max_by_key(|input| (input.pass, input.count()));
    if let Some(origin) = input.is_none().then(between).flatten() {
        return origin;
    }
    let range = input.map(|input| format!("its input is {}; ", finite(input)));
    let is_huge = input.is_some_and(|input| input.max.max(-input.min) > 1e4);
    Origin {
        phrase: format!("in the forward pass of {}", module(name)),
        places: vec![name.into()],
        lines: vec![format!("{}its output has {}", range.unwrap_or_default(), tally(point))],
        hint: match is_huge {
            true => {
                "its input is so large that it overflows: find what lets the activations grow, or compute in a wider \
                 dtype"
            }
            false => {
                "look in this module for log, sqrt or a power of a negative number, exp of a large number, a division \
                 by 0, or a softmax over a fully masked row"
            }
        }
        .into(),
        ..base
    }
}

fn finite(point: &Point) -> String {
    if point.is_withheld() { "finite".into() } else { format!("finite ({} to {})", Num(point.min), Num(point.max)) }
}

fn in_loss(run: &Run, step: u64) -> Origin {
    let criterion =
        run.passes_of(step).iter().flat_map(|pass| &pass.criteria).find(|criterion| !criterion.result.is_finite());
    let non_finite = |series: &Series| series.at(step).is_some_and(|value| !value.is_finite());
    let terms: Vec<_> = run.components.iter().filter(|(_, series)| non_finite(series)).map(|(name, _)| name).collect();
    let given = criterion
        .into_iter()
        .flat_map(|criterion| [("prediction", criterion.prediction), ("target", criterion.target)]);
    let operands = given.filter_map(|(what, point)| match point? {
        point if point.is_finite() => Some(format!("its {what} is {}", finite(&point))),
        point => Some(format!("its {what} has {}", tally(&point))),
    });
    let operands = operands.collect::<Vec<_>>().join("; ");
    let infinite = run.loss.at(step).filter(|loss| loss.is_infinite()).map(|_| Point { infs: 1, ..Point::default() });
    Origin {
        stage: "loss",
        phrase: criterion
            .map_or("in the loss".into(), |criterion| format!("in the loss function {}", criterion.function)),
        point: criterion.map(|criterion| criterion.result).or(infinite),
        lines: [
            (!operands.is_empty()).then_some(operands),
            (!terms.is_empty()).then(|| format!("the terms affected: {}", listed(terms))),
        ]
        .into_iter()
        .flatten()
        .collect(),
        hint: "look in the loss for log(0), a division by 0 or a mean over no elements; prefer the loss functions \
               that take logits"
            .into(),
        ..Origin::default()
    }
}

fn in_backward(facts: &Facts, step: u64, (site, point): Event) -> Origin {
    let flow = facts.flow();
    let base = Origin { stage: "backward", is_seen_in_backward: true, point: Some(*point), ..Origin::default() };
    // Several modules may share the tensor; the one whose backward pass ran last made it.
    let made_it = |candidate: &&Site| {
        candidate
            .at(step)
            .iter()
            .any(|own| own.order.abs_diff(point.order) < 8 && (own.nans, own.infs) == (point.nans, point.infs))
    };
    let incoming = |candidate: &Site| {
        let finite = flow
            .points(&candidate.module, Kind::GradOutput, step)
            .filter(|own| own.is_finite() && own.order < point.order);
        finite.max_by_key(|own| own.order).copied()
    };
    let makers =
        facts.run.training_sites(Kind::GradInput).filter(made_it).filter_map(|maker| Some((maker, incoming(maker)?)));
    let Some((maker, incoming)) = makers.max_by_key(|(_, incoming)| incoming.order) else {
        let (name, outer) = (&site.module, enclosing(flow, &site.module));
        return Origin {
            phrase: format!("in the backward pass, just after {}", module(name)),
            places: if outer.is_empty() { vec![name.clone()] } else { vec![outer.into(), name.clone()] },
            lines: vec![format!(
                "the loss is finite, but the gradient at the output of {} has {}",
                module(name),
                tally(point)
            )],
            hint: format!(
                "look for sqrt, log, a power, a norm or a division at 0 in the code that uses the output of {}; \
                 torch.where does not keep a NaN in the unused branch out of the gradient",
                module(name)
            ),
            ..base
        };
    };
    let lowest = flow.points(&maker.module, Kind::Output, step).map(|output| output.min).reduce(f64::min);
    Origin {
        phrase: format!("in the backward pass of {}", module(&maker.module)),
        places: vec![maker.module.clone()],
        lines: vec![format!(
            "the gradient at its output is finite (norm {}), but the gradient at its input has {}",
            Num(incoming.l2),
            tally(point)
        )],
        hint: format!(
            "look for sqrt, log or a division at 0 in this module, and add an epsilon{}",
            lowest.map(|lowest| format!("; the minimum of its output was {}", Num(lowest))).unwrap_or_default()
        ),
        ..base
    }
}

const NO_LAYERS: &str = "the trace has no layer's tensors for this step, which would tell where it arose";
const RECORD_EVERY_STEP: &str =
    "record again with the same seed and with every=1; until then, look for log, sqrt or a division at 0";

/// Whether other steps have layers' tensors, and this one has none.
fn is_skipped_by_every(run: &Run, step: u64) -> bool {
    !run.sites.is_empty() && run.sites.iter().all(|site| site.at(step).is_empty())
}

/// For a value that first shows in a gradient, a weight or a buffer.
fn in_state(run: &Run, step: u64, harm: Harm) -> Origin {
    let non_finite: Vec<(&str, &Point)> = match harm {
        Harm::Buffer => run
            .buffers
            .iter()
            .filter_map(|(name, points)| Some((name.as_str(), points.iter().find(|point| point.step == step)?)))
            .collect(),
        Harm::Weight => run
            .parameters
            .iter()
            .filter_map(|parameter| Some((parameter.name.as_str(), parameter.weight_at(step)?)))
            .collect(),
        _ => run
            .parameters
            .iter()
            .rev()
            .filter_map(|parameter| Some((parameter.name.as_str(), parameter.grad_at(step)?)))
            .collect(),
    };
    let (names, points): (Vec<&str>, Vec<&Point>) =
        non_finite.into_iter().filter(|(_, point)| !point.is_finite()).unzip();
    let (first, counts) =
        (names.first().copied().unwrap_or_default(), points.first().map(|point| tally(point)).unwrap_or_default());
    let (stage, phrase, line, hint) = match harm {
        Harm::Buffer => (
            "forward",
            format!("in the running statistic {first}"),
            format!("it has {counts}, and will corrupt every evaluation"),
            "a batch overflowed or had a single sample; check this layer's inputs, and reset its statistics",
        ),
        Harm::Weight => (
            "optimizer",
            "in the optimizer's step".into(),
            format!("the gradients were finite, but {first} has {counts} afterwards"),
            "with float16 weights an epsilon of 1e-8 rounds to 0, so keep them in float32 and use autocast; otherwise \
             check the learning rate and the optimizer's settings",
        ),
        _ if is_skipped_by_every(run, step) => (
            "backward",
            format!("in the backward pass, between the loss and {}", module(parent(first))),
            format!("the loss is finite, but the gradient of {first} has {counts}; {NO_LAYERS}"),
            RECORD_EVERY_STEP,
        ),
        _ => (
            "backward",
            format!("in the backward pass of {}", module(parent(first))),
            format!("the loss is finite, but the gradient of {first} has {counts}"),
            "look for sqrt, log, a norm or a division at 0 where this parameter or its module's output is used",
        ),
    };
    let places = (harm == Harm::Gradient).then(|| parent(first)).into_iter().chain(names).map(String::from).collect();
    Origin {
        stage,
        is_seen_in_backward: false,
        phrase,
        places,
        point: points.first().map(|point| **point),
        lines: vec![line],
        hint: hint.into(),
    }
}

fn unknown(phrase: &str, line: &str, hint: &str) -> Origin {
    Origin { stage: "unknown", phrase: phrase.into(), lines: vec![line.into()], hint: hint.into(), ..Origin::default() }
}

/// Where the trace lacks what it would take to name a place, since any guess would blame an innocent one.
fn out_of_sight(run: &Run, step: u64, harm: Harm) -> Option<Origin> {
    let at_step = || run.sites.iter().flat_map(|site| site.at(step));
    let mut criteria = run.passes_of(step).iter().flat_map(|pass| &pass.criteria);
    let is_in_the_loss = matches!(harm, Harm::Loss | Harm::EvaluationLoss);
    if step > 0 && step == run.first_step() && !run.starts.contains(&step) {
        let line = "the steps before were cut away, so it may have arisen in any of them";
        Some(unknown("where the trace begins", line, "analyze the whole trace"))
    } else if run.absent_columns.contains(&column::ORDER) && at_step().any(|point| point.nans > 0) {
        let line = "the trace has no `order` column, which would tell where it arose";
        Some(unknown("in one of the layers", line, "analyze the trace as it was recorded"))
    } else if is_in_the_loss && at_step().next().is_none() && criteria.all(|own| own.prediction.is_none()) {
        let hint = match is_skipped_by_every(run, step) {
            true => RECORD_EVERY_STEP,
            false => {
                "record again with the same seed, with every=1 and without torch.compile; until then, look for log, \
                 sqrt or a division at 0"
            }
        };
        Some(unknown("in the loss or on the way there", NO_LAYERS, hint))
    } else {
        None
    }
}

pub fn find(facts: &Facts, step: u64, harm: Harm) -> Origin {
    let run = facts.run;
    let forward = |in_training| first_lasting(facts, step, [Kind::Input, Kind::Output], in_training);
    let from = |event| in_forward(facts, step, event);
    let unseen = || out_of_sight(run, step, harm).map(|unknown| in_batch(run, step, None).unwrap_or(unknown));
    let found = in_initial_weights(run).or_else(unseen).or_else(|| match harm {
        Harm::Output | Harm::Loss | Harm::EvaluationLoss => {
            let event =
                forward(harm != Harm::EvaluationLoss).or_else(|| forward(false).filter(|_| harm == Harm::Output));
            Some(event.map(from).or_else(|| in_batch(run, step, None)).unwrap_or_else(|| in_loss(run, step)))
        }
        // A NaN that is masked on the way to the loss still spoils the gradients behind it.
        Harm::Gradient => forward(true).filter(|(_, point)| point.nans > 0).map(from).or_else(|| {
            let event = first_lasting(facts, step, [Kind::GradOutput, Kind::GradInput], true)?;
            Some(in_backward(facts, step, event))
        }),
        Harm::Buffer => forward(true).map(from),
        Harm::Weight => None,
    });
    found.unwrap_or_else(|| in_state(run, step, harm))
}
