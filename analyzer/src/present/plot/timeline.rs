//! A panel with steps along the bottom.

use anyhow::Result;
use plotters::prelude::*;

use super::axis::Axis;
use super::canvas::{self, Canvas, GRID, HEIGHT, LABEL, MARGIN, MUTED, TOP, WIDTH};
use crate::model::{Run, Series};

pub const LEFT: i32 = 96;
/// Points at least this many pixels apart are drawn as dots too.
const DOT_SPACING: usize = 16;
pub const BOTTOM: i32 = HEIGHT - 56;

#[derive(Clone, Copy)]
pub struct Timeline {
    pub steps: Axis,
    pub top: i32,
    pub bottom: i32,
}

/// The first, lowest, highest and last point of each pixel column, so that no spike is lost.
fn thinned(points: &[(i32, i32)]) -> Vec<(i32, i32)> {
    let extremes = |column: &[(i32, i32)]| {
        [column.first(), column.iter().min(), column.iter().max(), column.last()].map(|point| point.copied())
    };
    let mut kept: Vec<_> = points.chunk_by(|left, right| left.0 == right.0).flat_map(extremes).flatten().collect();
    kept.dedup();
    kept
}

impl Timeline {
    /// One that fills the page.
    pub fn of(run: &Run) -> Self {
        Self::between(run.first_step(), run.last_step())
    }

    pub fn between(first: u64, last: u64) -> Self {
        Self { steps: Axis::steps(first, last, (LEFT, WIDTH - MARGIN)), top: TOP, bottom: BOTTOM }
    }

    pub fn height(&self) -> (i32, i32) {
        (self.bottom, self.top)
    }

    /// The pixels from a step's left edge to its right.
    pub fn column(&self, step: u64) -> (i32, i32) {
        (self.steps.pixel(step as f64 - 0.5), self.steps.pixel(step as f64 + 0.5))
    }

    pub fn grid(&self, canvas: &Canvas, values: &Axis) -> Result<()> {
        for (x, _) in self.steps.ticks(110) {
            canvas::line(canvas, vec![(x, self.top), (x, self.bottom)], GRID, 1)?;
        }
        for (y, label) in values.ticks(34) {
            canvas::line(canvas, vec![(self.steps.from, y), (self.steps.to, y)], GRID, 1)?;
            LABEL.right().write(canvas, &label, (self.steps.from - 8, y))?;
        }
        self.frame(canvas)
    }

    pub fn frame(&self, canvas: &Canvas) -> Result<()> {
        Ok(canvas.draw(&Rectangle::new([(self.steps.from, self.top), (self.steps.to, self.bottom)], MUTED))?)
    }

    pub fn label_steps(&self, canvas: &Canvas) -> Result<()> {
        for (x, label) in self.steps.ticks(110) {
            LABEL.centred().write(canvas, &label, (x, self.bottom + 16))?;
        }
        LABEL.coloured(MUTED).centred().write(canvas, "step", ((self.steps.from + self.steps.to) / 2, self.bottom + 38))
    }

    /// Draws a series, with gaps where it is not finite, and dots where it is sparse.
    pub fn series(&self, canvas: &Canvas, values: &Axis, series: &Series, colour: RGBColor, width: u32) -> Result<()> {
        let spread = series
            .first()
            .zip(series.last())
            .map(|ends| [ends.0, ends.1].map(|(step, _)| self.steps.pixel(step as f64)));
        let is_sparse = spread.is_some_and(|[left, right]| (right - left) as usize >= DOT_SPACING * (series.len() - 1));
        for stretch in series.0.split(|(_, value)| !value.is_finite()) {
            let points: Vec<_> =
                stretch.iter().map(|&(step, value)| (self.steps.pixel(step as f64), values.pixel(value))).collect();
            if is_sparse || points.len() == 1 {
                points.iter().try_for_each(|&point| canvas.draw(&Circle::new(point, 3, colour.filled())))?;
            }
            canvas::line(canvas, thinned(&points), colour, width)?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::thinned;

    #[test]
    fn thinning_keeps_a_spike_of_one_step() {
        let points: Vec<_> =
            (0..100_000).map(|step| (step / 100, if step == 54_321 { 7 } else { 300 + step % 5 })).collect();
        let kept = thinned(&points);
        assert!(kept.contains(&(543, 7)) && kept.len() <= 4_000);
    }
}
