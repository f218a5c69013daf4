//! The series that a finding rests on.

use anyhow::Result;

use super::axis::Axis;
use super::canvas::{self, Canvas, PALETTE, short_name};
use super::marks::Marks;
use super::timeline::Timeline;
use crate::diagnose::finding::Finding;
use crate::model::Run;

pub fn draw(run: &Run, finding: &Finding, marks: &Marks, canvas: &Canvas) -> Result<()> {
    let Some(chart) = &finding.chart else { return Ok(()) };
    let (timeline, curves) = (Timeline::of(run), || chart.curves.iter().zip(PALETTE));
    let axis = Axis::fitting(curves().flat_map(|((_, curve), _)| curve.values()).chain([0.0]), timeline.height());
    let scale = if axis.is_log() { ", on a log scale with zero at the bottom edge" } else { "" };
    canvas::title(canvas, &chart.title, &format!("The evidence for {}{scale}", finding.rule))?;
    canvas::legend(canvas, curves().map(|((name, _), colour)| (short_name(name), colour)).chain(marks.legend()))?;
    marks.shade(canvas, &timeline)?;
    timeline.grid(canvas, &axis)?;
    curves().try_for_each(|((_, curve), colour)| timeline.series(canvas, &axis, curve, colour, 2))?;
    marks.flag(canvas, &timeline, true)?;
    timeline.label_steps(canvas)
}
