//! The summary as labelled lines, for the formats that people read.

use traintape_schemas::name::LEFT_OUT;

use crate::model::Thinned;
use crate::model::endings;
use crate::model::summary::{Ends, Summary};
use crate::support::remark::Remark;
use crate::support::words::{Count, Num, counted, listed, span, spans};

fn ends(ends: &Ends) -> String {
    format!("{} → {}", Num(ends.first), Num(ends.last))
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
        let pooled = if run.ranks.len() > 1 { "; the loss is their mean" } else { "" };
        lines.push(("ranks", listed(run.ranks.iter().map(u32::to_string)) + pooled));
    }
    for loss in &run.losses {
        lines.push((
            "loss",
            ends(&loss.ends) + &loss.optimizer.as_ref().map(|name| format!(" ({name})")).unwrap_or_default(),
        ));
    }
    if let Some(norm) = &run.gradient_norm {
        let largest: Vec<_> =
            run.largest_gradients.iter().map(|module| format!("{} ({})", module.name, Num(module.value))).collect();
        let largest = if largest.is_empty() { String::new() } else { format!("; largest in {}", largest.join(", ")) };
        lines.push(("gradient norm", ends(norm) + &largest));
    }
    let of_all = |count: usize| format!("{} of {}", Count(count as u64), Count(run.parameters as u64));
    let updated = run.parameters_updated.map(|count| format!(", {} updated", of_all(count))).unwrap_or_default();
    lines.push(("parameters", format!("{} with a gradient{updated}", of_all(run.parameters_with_gradient))));
    if let (Some(largest), Some(mean)) = (&run.largest_change, run.mean_change) {
        lines.push(("change a step", format!("largest {} ({}), mean {}", Num(largest.value), largest.name, Num(mean))));
    }
    if run.batches > 0 {
        lines.push((
            "batches",
            format!("{} distinct of {}", Count(run.distinct_batches as u64), Count(run.batches as u64)),
        ));
    }
    lines.extend((run.every > 1).then(|| ("measured", format!("tensors at one in {} steps", Count(run.every)))));
    let Thinned { samples, tensors, batches, scalars } = run.thinned;
    let thinned = [("samples", samples), ("tensors", tensors), ("batches", batches), ("scalars", scalars)];
    let thinned = thinned.into_iter().filter_map(|(rows, step)| Some(format!("{rows} from step {} on", step?)));
    let thinned = Some(thinned.collect::<Vec<_>>().join(", ")).filter(|thinned| !thinned.is_empty());
    lines.extend(
        thinned.map(|thinned| ("thinned", format!("to stay within max_size, ever fewer steps have {thinned}"))),
    );
    let label = |signal: &str| if signal == LEFT_OUT { LEFT_OUT } else { "not observed" };
    lines.extend(run.unseen.iter().map(|unseen| (label(&unseen.signal), unseen.reason.clone())));
    lines.extend(run.skipped.iter().map(|part| ("skipped", wording(part).clone())));
    if run.dropped_rows > 0 {
        lines.push((
            "lost",
            format!("{} that the disk or the device did not deliver", counted(run.dropped_rows as usize, "row")),
        ));
    }
    lines
}

/// What recorded the run and what read it, for readers who have neither at hand.
pub fn provenance(run: &Summary) -> Vec<(&'static str, String)> {
    let versions: Vec<_> = run.versions.iter().map(|(library, version)| format!("{library} {version}")).collect();
    let recorded = (!versions.is_empty()).then(|| ("recorded with", versions.join(", ")));
    recorded.into_iter().chain([("analyzed with", format!("traintape {}", env!("CARGO_PKG_VERSION")))]).collect()
}
