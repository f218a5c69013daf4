//! How much each layer changes per step, relative to its size.

use anyhow::Result;
use plotters::prelude::*;

use super::axis::Axis;
use super::canvas::{self, Canvas, INK, PALETTE, short_name};
use super::depth::shown_parameters;
use super::marks::Marks;
use super::timeline::Timeline;
use crate::model::{Run, Series, median};
use crate::support::words::counted;

const USUAL: [f64; 2] = [1e-4, 1e-2];
const USUAL_WASH: RGBColor = RGBColor(228, 243, 232);
const OTHERS: RGBColor = RGBColor(200, 200, 200);
const MOST_NAMED: usize = 6;
/// Further lines would add time, and nothing to see.
const MOST_DRAWN: usize = 60;

pub fn draw(run: &Run, marks: &Marks, canvas: &Canvas) -> Result<()> {
    canvas::title(
        canvas,
        "Update-to-weight ratio",
        "The norm of the weight update per step, divided by the norm of the weight, on a log scale with zero at the bottom edge",
    )?;
    let ratios = shown_parameters(run)
        .into_iter()
        .map(|layer| (&layer.name, layer.update_ratios().filter(|step, _| !run.is_skipped(step))));
    let mut layers: Vec<_> = ratios.filter(|(_, ratios)| !ratios.is_empty()).collect();
    if layers.is_empty() {
        return canvas::say_empty(canvas, "The trace has no finite weight updates.");
    }
    let timeline = Timeline::of(run);
    let axis = Axis::log(layers.iter().flat_map(|(_, ratios)| ratios.values()).chain(USUAL), timeline.height());
    canvas.draw(&Rectangle::new(
        [(timeline.steps.from, axis.pixel(USUAL[1])), (timeline.steps.to, axis.pixel(USUAL[0]))],
        USUAL_WASH.filled(),
    ))?;
    marks.shade(canvas, &timeline)?;
    timeline.grid(canvas, &axis)?;

    let mut named: Vec<(String, Series, RGBColor)> = Vec::new();
    if layers.len() <= MOST_NAMED {
        named
            .extend(layers.into_iter().zip(PALETTE).map(|((name, ratios), colour)| (short_name(name), ratios, colour)));
    } else {
        layers.sort_by_cached_key(|(_, ratios)| ratios.median().unwrap_or(0.0).to_bits());
        for (_, ratios) in layers.iter().step_by(layers.len().div_ceil(MOST_DRAWN)) {
            timeline.series(canvas, &axis, ratios, OTHERS, 1)?;
        }
        let typical = Series::combining(layers.iter().flat_map(|(_, ratios)| ratios.iter()), |all| {
            median(all.iter().copied()).unwrap_or(0.0)
        });
        named.push((format!("median of {}", counted(layers.len(), "layer")), typical, INK));
        for (which, (name, ratios), colour) in
            [("largest", &layers[layers.len() - 1], PALETTE[1]), ("smallest", &layers[0], PALETTE[0])]
        {
            named.push((format!("{which}: {}", short_name(name)), ratios.clone(), colour));
        }
    }
    named.iter().try_for_each(|(_, ratios, colour)| timeline.series(canvas, &axis, ratios, *colour, 1))?;
    let entries = named.into_iter().map(|(name, _, colour)| (name, colour));
    canvas::legend(canvas, [("typical range".into(), USUAL_WASH)].into_iter().chain(entries).chain(marks.legend()))?;
    marks.flag(canvas, &timeline, true)?;
    timeline.label_steps(canvas)
}
