//! Sizes by depth: a row for each layer, and a line for the start, the middle and the end of the run.

use std::ops::Range;

use anyhow::Result;
use plotters::prelude::*;
use traintape_schemas::Kind;

use super::axis::Axis;
use super::canvas::{self, ALARM, Canvas, GRID, INK, LABEL, MARGIN, MUTED, PALETTE, TOP, WIDTH, short_name};
use super::like_layers;
use super::marks::Marks;
use super::timeline::BOTTOM;
use crate::model::facts::Flow;
use crate::model::{Parameter, Run, Series};
use crate::support::words::span;

const ROW_HEIGHT: i32 = 17;

/// Layers from top to bottom, with as many names as can be read.
pub struct Rows {
    count: usize,
    /// Where the names end.
    pub left: i32,
}

impl Rows {
    pub fn draw(canvas: &Canvas, marks: &Marks, names: &[&str]) -> Result<Self> {
        let stride = names.len().div_ceil(((BOTTOM - TOP) / ROW_HEIGHT) as usize).max(1);
        let pen = canvas::Pen { size: 15, ..LABEL }.right();
        // Counted from the end, so that the output's layer has a name, as the input's has.
        let shown = (0..names.len())
            .filter(|&row| row == 0 || (row >= stride && (names.len() - 1 - row).is_multiple_of(stride)));
        let widest = shown.clone().map(|row| pen.width(&short_name(names[row]))).max().unwrap_or(0);
        let rows = Self { count: names.len(), left: MARGIN + widest + 14 };
        for row in shown {
            let colour = if marks.names(names[row]) { ALARM } else { INK };
            pen.coloured(colour).write(canvas, &short_name(names[row]), (rows.left - 12, rows.centre(row)))?;
        }
        for row in (0..names.len()).filter(|&row| marks.names(names[row])) {
            let (top, bottom) = rows.edges(row);
            canvas
                .draw(&Rectangle::new([(rows.left - 6, top), (rows.left - 2, bottom.max(top + 2))], ALARM.filled()))?;
        }
        if names.iter().any(|name| marks.names(name)) {
            LABEL.coloured(ALARM).right().write(
                canvas,
                &format!("in red: the location of {}", marks.rules()),
                (WIDTH - MARGIN, 24),
            )?;
        }
        Ok(rows)
    }

    pub fn edges(&self, row: usize) -> (i32, i32) {
        let edge = |row: usize| TOP + (row as i64 * i64::from(BOTTOM - TOP) / self.count.max(1) as i64) as i32;
        (edge(row), edge(row + 1))
    }

    fn centre(&self, row: usize) -> i32 {
        let (top, bottom) = self.edges(row);
        (top + bottom) / 2
    }
}

/// The trainable matrices; or all trainable parameters, if there are few.
pub fn shown_parameters(run: &Run) -> Vec<&Parameter> {
    let trainable = || {
        run.parameters
            .iter()
            .filter(|parameter| parameter.grads.iter().any(|point| parameter.is_trainable_at(point.step)))
    };
    let has_matrices = trainable().filter(|parameter| parameter.is_matrix()).count() > 1;
    trainable().filter(|parameter| parameter.is_matrix() || !has_matrices).collect()
}

/// The first step, and a tenth of the finite steps from the middle and from the end.
fn periods(layers: &[(&str, Series)]) -> Vec<(u64, u64)> {
    let steps: std::collections::BTreeSet<u64> =
        layers.iter().flat_map(|(_, series)| series.iter().map(|(step, _)| step)).collect();
    let steps: Vec<u64> = steps.into_iter().collect();
    let width = steps.len().div_ceil(10);
    let spans = [(0, 1), ((steps.len() - width) / 2, width), (steps.len() - width, width)];
    let mut periods: Vec<_> = spans
        .into_iter()
        .filter_map(|(from, width)| Some((*steps.get(from)?, *steps.get(from + width.max(1) - 1)?)))
        .collect();
    periods.dedup();
    periods
}

fn profile(canvas: &Canvas, marks: &Marks, layers: &[(&str, Series)], quantity: &str, absent: &str) -> Result<()> {
    let line =
        |(from, to)| (span(from, to), layers.iter().map(|(_, series)| series.within(from..=to).median()).collect());
    let names: Vec<_> = layers.iter().map(|(name, _)| *name).collect();
    levels(canvas, marks, &names, periods(layers).into_iter().map(line).collect(), quantity, absent)
}

/// Draws labelled lines, each with a level for each layer.
pub fn levels(
    canvas: &Canvas,
    marks: &Marks,
    layers: &[&str],
    lines: Vec<(String, Vec<Option<f64>>)>,
    quantity: &str,
    absent: &str,
) -> Result<()> {
    let groups = like_layers::groups(layers);
    let order = groups.concat();
    let in_order = |(label, line): (String, Vec<Option<f64>>)| (label, order.iter().map(|at| line[*at]).collect());
    let (labels, lines): (Vec<_>, Vec<Vec<_>>) = lines.into_iter().map(in_order).unzip();
    let rows = Rows::draw(canvas, marks, &Vec::from_iter(order.iter().map(|at| layers[*at])))?;
    let axis = Axis::log(lines.iter().flatten().flatten().copied(), (rows.left, WIDTH - MARGIN));
    for (x, label) in axis.ticks(90) {
        canvas::line(canvas, vec![(x, TOP), (x, BOTTOM)], GRID, 1)?;
        LABEL.centred().write(canvas, &label, (x, BOTTOM + 16))?;
    }
    let mut spans: Vec<Range<usize>> = Vec::new();
    for group in &groups {
        let first = spans.last().map_or(0, |span| span.end);
        canvas::line(canvas, vec![(axis.from, rows.edges(first).0), (axis.to, rows.edges(first).0)], GRID, 1)?;
        spans.push(first..first + group.len());
    }
    let grouping = if groups.len() > 1 { "; like layers are grouped" } else { "" };
    LABEL.coloured(MUTED).centred().write(
        canvas,
        &format!("{quantity}, on a log scale{grouping}"),
        ((axis.from + axis.to) / 2, BOTTOM + 38),
    )?;
    canvas.draw(&Rectangle::new([(axis.from, TOP), (axis.to, BOTTOM)], MUTED))?;

    let is_roomy = layers.len() as i32 * ROW_HEIGHT <= BOTTOM - TOP;
    for (line, colour) in lines.iter().zip(PALETTE) {
        let points: Vec<_> = line
            .iter()
            .enumerate()
            .map(|(row, level)| level.map(|level| (axis.pixel(level), rows.centre(row))))
            .collect();
        // With hundreds of layers of several kinds, a line is all zigzag; dots show the bands.
        let stretches = spans.iter().flat_map(|span| points[span.clone()].split(Option::is_none));
        for stretch in stretches.filter(|_| layers.len() <= 100 || groups.len() > 1) {
            canvas::line(canvas, stretch.iter().flatten().copied().collect(), colour, if is_roomy { 2 } else { 1 })?;
        }
        points
            .iter()
            .flatten()
            .try_for_each(|&point| canvas.draw(&Circle::new(point, if is_roomy { 4 } else { 2 }, colour.filled())))?;
    }
    let mut last_note = TOP - ROW_HEIGHT;
    for (row, level) in lines.last().map_or(vec![None; layers.len()], Clone::clone).into_iter().enumerate() {
        if level.is_none_or(|level| level == 0.0) && rows.centre(row) >= last_note + ROW_HEIGHT {
            last_note = rows.centre(row);
            LABEL.coloured(MUTED).write(
                canvas,
                if level.is_some() { "exactly 0" } else { absent },
                (axis.from + 12, last_note),
            )?;
        }
    }
    canvas::legend(canvas, labels.into_iter().zip(PALETTE))
}

pub fn gradient_norms(run: &Run) -> Vec<(&str, Series)> {
    shown_parameters(run).into_iter().map(|layer| (layer.name.as_str(), layer.grad_norms())).collect()
}

pub fn output_scales(run: &Run) -> Vec<(&str, Series)> {
    let flow = Flow::of(run);
    let scales = |module: &str| Some(flow.of_module(module)?.sites(Kind::Output).next()?.scales());
    flow.leaves.iter().filter_map(|module| Some((*module, scales(module)?))).collect()
}

pub fn gradients(run: &Run, marks: &Marks, canvas: &Canvas) -> Result<()> {
    canvas::title(
        canvas,
        "Gradient norm by depth",
        "Layers run from the input (top) to the output (bottom). A steady slope means vanishing or exploding gradients.",
    )?;
    let layers = gradient_norms(run);
    if layers.is_empty() {
        return canvas::say_empty(canvas, "The trace has no gradients.");
    }
    profile(canvas, marks, &layers, "L2 norm of the gradient", "no finite gradient")
}

pub fn activations(run: &Run, marks: &Marks, canvas: &Canvas) -> Result<()> {
    canvas::title(
        canvas,
        "Activation scale by depth",
        "Layers run from the input (top) to the output (bottom). Healthy activations are roughly between 0.1 and 10.",
    )?;
    let layers = output_scales(run);
    if layers.is_empty() {
        return canvas::say_empty(canvas, "The trace has no activations.");
    }
    profile(canvas, marks, &layers, "root mean square of the output", "no finite output")
}
