//! The summary as labelled lines, for the formats that people read.

use traintape_schemas::name::{BATCH_INDEPENDENCE, LEFT_OUT};

use super::curves::{self, ends};
use crate::model::Thinned;
use crate::model::endings;
use crate::model::probes::{Checked, ONLY_ALONG_AXIS_1};
use crate::model::summary::Summary;
use crate::support::remark::Remark;
use crate::support::words::{Count, Num, counted, listed, module, some_of, span, spans};

/// As in "56 trainable, all with a gradient, 50 updated; 39 frozen".
fn parameters(run: &Summary) -> String {
    let trainable = run.parameters - run.parameters_frozen;
    let how_many = |count: usize| match count {
        0 => "none".into(),
        _ if count == trainable => "all".into(),
        _ => Count(count as u64).to_string(),
    };
    let mut text = format!("{} trainable", Count(trainable as u64));
    if trainable > 0 {
        text += &format!(", {} with a gradient", how_many(run.parameters_with_gradient));
        text.extend(run.parameters_updated.map(|count| format!(", {} updated", how_many(count))));
    }
    text.extend((run.parameters_frozen > 0).then(|| format!("; {} frozen", Count(run.parameters_frozen as u64))));
    text.extend((run.parameters_aside > 0).then(|| format!("; {} not trained", Count(run.parameters_aside as u64))));
    text
}

fn thinned(Thinned { samples, tensors, batches, scalars }: Thinned) -> Option<String> {
    let kinds = [("samples", samples), ("tensors", tensors), ("batches", batches), ("scalars", scalars)];
    let kinds: Vec<_> =
        kinds.into_iter().filter_map(|(rows, step)| Some(format!("{rows} (from step {})", step?))).collect();
    (!kinds.is_empty()).then(|| format!("to stay within max_size, only some steps have their {}", listed(kinds)))
}

/// One line for the checks that passed, and one for each of the others.
fn probe(checks: &[Checked]) -> Vec<String> {
    let name = |own: &Checked| own.check.replace('_', " ");
    let is_qualified = |own: &Checked| {
        own.check == BATCH_INDEPENDENCE && own.result.notes.iter().any(|note| note == ONLY_ALONG_AXIS_1)
    };
    let (passed, others): (Vec<_>, Vec<_>) =
        checks.iter().partition(|own| own.result.passed == Some(true) && !is_qualified(own));
    let line = |own: &Checked| match (own.result.passed, own.result.notes.first()) {
        (None, reason) => {
            format!("{} was not checked{}", name(own), reason.map_or(String::new(), |why| format!(": {why}")))
        }
        (Some(true), Some(note)) => format!("{} passed, but {note}", name(own)),
        (_, Some(note)) => format!("{} failed: {note}", name(own)),
        _ if own.check == BATCH_INDEPENDENCE => format!("{} failed: samples mix", name(own)),
        _ => format!(
            "{} failed: no gradient reaches {}",
            name(own),
            listed(own.result.culprits.iter().map(|name| module(name)))
        ),
    };
    let passed = (!passed.is_empty()).then(|| format!("passed: {}", listed(passed.into_iter().map(name))));
    passed.into_iter().chain(others.into_iter().map(line)).collect()
}

/// `wording` picks the words for the user's terminal, or those that name no file.
pub fn overview(run: &Summary, wording: fn(&Remark) -> &String) -> Vec<(&'static str, String)> {
    let from = if run.first_step > 0 { format!(", from step {}", run.first_step) } else { String::new() };
    let mut lines = vec![("steps", format!("{}{from}{}", Count(run.steps_held()), endings::all(&run.endings)))];
    if !run.resumed.is_empty() {
        lines.push(("resumed", format!("at {}", listed(run.resumed.iter().map(|&step| span(step, step))))));
    }
    lines.extend((!run.gaps.is_empty()).then(|| ("missing", spans(&run.gaps))));
    if run.ranks != [0] {
        let pooled = if run.ranks.len() > 1 { "; the loss is the mean over the ranks" } else { "" };
        lines.push(("ranks", listed(run.ranks.iter().map(u32::to_string)) + pooled));
    }
    lines.extend(curves::lines(run));
    if let Some(norm) = &run.gradient_norm {
        let largest: Vec<_> =
            run.largest_gradients.iter().map(|own| format!("{} ({})", module(&own.name), Num(own.value))).collect();
        let largest = if largest.is_empty() {
            String::new()
        } else {
            format!("; its median is largest in {}", largest.join(", "))
        };
        match &run.clipping {
            None => lines.push(("gradient norm", ends(norm) + &largest)),
            Some(own) => {
                let (before, how_often) = (ends(&own.norm_before), some_of(own.steps_cut, own.steps, "step"));
                let clipped = match own.steps_cut {
                    0 => format!("{before}, never above the clipping threshold of {}", Num(own.threshold)),
                    _ => format!("{before} before clipping, which cut it to {} in {how_often}", Num(own.threshold)),
                };
                lines.push(("gradient norm", clipped));
                lines.push(("after clipping", ends(norm) + &largest));
            }
        }
    }
    lines.push(("parameters", parameters(run)));
    if let (Some(largest), Some(mean)) = (&run.largest_change, run.mean_change) {
        let update =
            format!("{} per element on average, and at most {} (in {})", Num(mean), Num(largest.value), largest.name);
        lines.push(("weight update per step", update));
    }
    if run.batches > 0 {
        let (all, distinct) = (Count(run.batches as u64), Count(run.distinct_batches as u64));
        lines.push(("batches", format!("{all} in total, {distinct} distinct")));
    }
    lines.extend(probe(&run.probe).into_iter().map(|line| ("probe", line)));
    match run.every {
        Some(0 | 1) => {}
        Some(steps) => lines.push(("tensors", format!("measured every {} steps", Count(steps)))),
        None => lines.push(("tensors", "measured at the first steps, after spikes, and at intervals".into())),
    }
    lines.extend(thinned(run.thinned).map(|thinned| ("thinned", thinned)));
    let label = |signal: &str| if signal == LEFT_OUT { LEFT_OUT } else { "not observed" };
    lines.extend(run.unseen.iter().map(|unseen| (label(&unseen.signal), unseen.reason.clone())));
    lines.extend(run.skipped.iter().map(|part| ("skipped", wording(part).clone())));
    lines.extend((run.dropped_rows > 0).then(|| ("lost", dropped_rows(run.dropped_rows))));
    lines
}

pub fn dropped_rows(count: u64) -> String {
    format!("{} that could not be written to the disk or read from the device", counted(count as usize, "row"))
}

/// What recorded the run and what read it, for readers who have neither at hand.
pub fn provenance(run: &Summary) -> Vec<(&'static str, String)> {
    let versions: Vec<_> = run.versions.iter().map(|(library, version)| format!("{library} {version}")).collect();
    let recorded = (!versions.is_empty()).then(|| ("recorded with", versions.join(", ")));
    recorded.into_iter().chain([("analyzed with", format!("traintape {}", env!("CARGO_PKG_VERSION")))]).collect()
}
