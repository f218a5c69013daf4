//! Which batches are new, and which came before.

use std::collections::{BTreeSet, HashMap};

use anyhow::Result;
use plotters::prelude::*;

use super::axis::Axis;
use super::canvas::{self, Canvas, PALETTE};
use super::marks::Marks;
use super::timeline::Timeline;
use crate::model::Run;
use crate::support::words::Count;

pub fn draw(run: &Run, marks: &Marks, canvas: &Canvas) -> Result<()> {
    let subtitle = "The step at which each step's batch was first seen. A diagonal means new data, a sawtooth means \
                    epochs, and a flat line means one repeated batch.";
    canvas::title(canvas, "Repeated batches", subtitle)?;
    let timeline = Timeline::of(run);
    let origins = Axis::steps(run.first_step(), run.last_step(), (timeline.bottom - 6, timeline.top + 6));
    let mut first_seen = HashMap::new();
    let batches: BTreeSet<(u64, u64)> =
        run.training_passes().filter_map(|pass| Some((pass.step, pass.fingerprint()?))).collect();
    if batches.is_empty() {
        return canvas::say_empty(canvas, "The trace has no batches.");
    }
    let mut dots = BTreeSet::new();
    for &(step, fingerprint) in &batches {
        let origin = *first_seen.entry(fingerprint).or_insert(step);
        dots.insert((origin < step, timeline.steps.pixel(step as f64), origins.pixel(origin as f64)));
    }
    marks.shade(canvas, &timeline)?;
    timeline.grid(canvas, &origins)?;
    for (is_repeat, x, y) in dots {
        canvas.draw(&Circle::new(
            (x, y),
            if batches.len() < 200 { 4 } else { 2 },
            PALETTE[usize::from(is_repeat)].filled(),
        ))?;
    }
    let counts = [("new", first_seen.len()), ("seen before", batches.len() - first_seen.len())];
    canvas::legend(
        canvas,
        counts
            .map(|(what, count)| format!("{what}: {}", Count(count as u64)))
            .into_iter()
            .zip(PALETTE)
            .chain(marks.legend()),
    )?;
    marks.flag(canvas, &timeline, true)?;
    timeline.label_steps(canvas)
}
