//! Gradient norm by layer and step.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use plotters::prelude::*;

use super::axis::Axis;
use super::canvas::{self, ALARM, Canvas, LABEL, MUTED, TOP, WIDTH};
use super::depth::{Rows, shown_parameters};
use super::marks::Marks;
use super::timeline::{BOTTOM, Timeline};
use crate::model::{Point, Run};

const RIGHT: i32 = WIDTH - 110;
const MISSING: RGBColor = RGBColor(215, 215, 215);
/// Stops along the viridis scale, by Stéfan van der Walt and Nathaniel Smith.
const RAMP: [[f64; 3]; 5] =
    [[68.0, 1.0, 84.0], [59.0, 82.0, 139.0], [33.0, 145.0, 140.0], [94.0, 201.0, 98.0], [253.0, 231.0, 37.0]];

fn ramp(fraction: f64) -> RGBColor {
    let position = fraction * (RAMP.len() - 1) as f64;
    let stop = (position as usize).min(RAMP.len() - 2);
    let [red, green, blue] = [0, 1, 2]
        .map(|part| (RAMP[stop][part] + (RAMP[stop + 1][part] - RAMP[stop][part]) * (position - stop as f64)) as u8);
    RGBColor(red, green, blue)
}

/// Orders what may share a pixel: missing, then norms, then not finite. The highest is shown.
fn height(point: &Point) -> f64 {
    if point.exists() { point.norm().unwrap_or(if point.is_finite() { 0.0 } else { f64::INFINITY }) } else { -1.0 }
}

pub fn draw(run: &Run, marks: &Marks, canvas: &Canvas) -> Result<()> {
    canvas::title(
        canvas,
        "Gradient norm by layer and step",
        "Layers run from the input (top) to the output (bottom). A pixel that covers several values shows the largest.",
    )?;
    let layers = shown_parameters(run);
    if layers.is_empty() {
        return canvas::say_empty(canvas, "The trace has no gradients.");
    }
    let rows = Rows::draw(canvas, marks, &layers.iter().map(|layer| layer.name.as_str()).collect::<Vec<_>>())?;
    let timeline =
        Timeline { steps: Axis::steps(run.first_step(), run.last_step(), (rows.left, RIGHT)), ..Timeline::of(run) };
    let scale = Axis::log(layers.iter().flat_map(|layer| &layer.grads).map(height), (BOTTOM, TOP));

    let mut lines: BTreeMap<i32, (i32, BTreeMap<i32, f64>)> = BTreeMap::new();
    for (row, layer) in layers.iter().enumerate() {
        let (top, bottom) = rows.edges(row);
        let (end, cells) = lines.entry(top).or_default();
        *end = bottom.max(top + 1);
        for point in &layer.grads {
            let cell = cells.entry(timeline.column(point.step).0).or_insert(f64::MIN);
            *cell = cell.max(height(point));
        }
    }
    let mut specials = BTreeSet::new();
    for (top, (bottom, cells)) in lines {
        // A cell lasts until the next, since not every step is measured, and the last is as wide as the others.
        let width =
            cells.keys().zip(cells.keys().skip(1)).map(|(left, right)| right - left).next_back().unwrap_or(RIGHT);
        let end = cells.keys().next_back().map(|last| (last + width + 1).min(RIGHT));
        for ((&left, &height), right) in cells.iter().zip(cells.keys().copied().skip(1).chain(end)) {
            let special = [height < 0.0, height == 0.0, height.is_infinite()].iter().position(|&applies| applies);
            specials.extend(special);
            let colour =
                special.map_or_else(|| ramp(scale.fraction(height)), |special| [MISSING, BLACK, ALARM][special]);
            canvas.draw(&Rectangle::new([(left, top), (right, bottom)], colour.filled()))?;
        }
    }
    let meanings = [("no gradient", MISSING), ("exactly 0", BLACK), ("NaN or Inf", ALARM)];
    canvas::legend(canvas, specials.into_iter().map(|special| (meanings[special].0.into(), meanings[special].1)))?;

    for y in TOP..BOTTOM {
        canvas::line(
            canvas,
            vec![(RIGHT + 14, y), (RIGHT + 30, y)],
            ramp(f64::from(BOTTOM - y) / f64::from(BOTTOM - TOP)),
            1,
        )?;
    }
    scale.ticks(44).iter().try_for_each(|(y, label)| LABEL.write(canvas, label, (RIGHT + 36, *y)))?;
    LABEL.coloured(MUTED).write(canvas, "L2 norm", (RIGHT + 14, TOP - 14))?;
    timeline.frame(canvas)?;
    marks.flag(canvas, &timeline, true)?;
    timeline.label_steps(canvas)
}
