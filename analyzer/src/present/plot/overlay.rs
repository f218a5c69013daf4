//! Two runs over each other.

use std::collections::{HashMap, HashSet};

use anyhow::Result;

use super::axis::Axis;
use super::canvas::{self, Canvas, INK, PALETTE};
use super::marks::Marks;
use super::timeline::Timeline;
use super::{Picture, Sketch, depth, paint_all};
use crate::diagnose::compare::{Comparison, SIDES};
use crate::model::facts::{Facts, Track};
use crate::model::{Run, Series};
use crate::support::words::{Num, span};

type OfTrack = for<'a> fn(&'a Track) -> &'a Series;
type ByLayer = fn(&Run) -> Vec<(&str, Series)>;

/// Each with its file's name, its title and what it shows.
const OVER_STEPS: [(&str, &str, &str, OfTrack); 4] = [
    ("loss", "Loss", "The loss at each step", |track| &track.loss),
    ("gradient-norm", "Gradient norm", "The norm of all gradients together", |track| &track.gradient_norm),
    (
        "update-ratio",
        "Update-to-weight ratio",
        "The weight update per step relative to the weight, as the median over layers",
        |track| &track.update_ratio,
    ),
    ("learning-rate", "Learning rate", "The highest learning rate of any parameter group", |track| &track.rate),
];
const BY_DEPTH: [(&str, &str, &str, ByLayer); 2] = [
    ("gradient-by-depth", "Gradient norm by depth", "L2 norm of the gradient", depth::gradient_norms),
    ("activation-by-depth", "Activation scale by depth", "root mean square of the output", depth::output_scales),
];

fn timeline([good, bad]: &[Run; 2]) -> Timeline {
    Timeline::between(good.first_step().min(bad.first_step()), good.last_step().max(bad.last_step()))
}

fn over_steps(
    runs: &[Run; 2],
    curves: [Vec<&Series>; 2],
    words: [&str; 2],
    marks: &Marks,
    canvas: &Canvas,
) -> Result<()> {
    let (timeline, all) = (timeline(runs), || curves.iter().flatten());
    let axis = Axis::fitting(all().flat_map(|series| series.values()), timeline.height());
    canvas::title(canvas, words[0], &format!("{}{}", words[1], if axis.is_log() { ", on a log scale" } else { "" }))?;
    if all().all(|series| series.is_empty()) {
        return canvas::say_empty(canvas, "Neither trace has data for this plot.");
    }
    canvas::legend(canvas, SIDES.map(String::from).into_iter().zip(PALETTE).chain(marks.legend()))?;
    marks.shade(canvas, &timeline)?;
    timeline.grid(canvas, &axis)?;
    // The first is wider, so that it shows where the second covers it.
    for ((curves, colour), width) in curves.iter().zip(PALETTE).zip([2, 1]) {
        curves.iter().try_for_each(|series| timeline.series(canvas, &axis, series, colour, width))?;
    }
    marks.flag(canvas, &timeline, true)?;
    timeline.label_steps(canvas)
}

fn by_depth(
    layers: [Vec<(&str, Series)>; 2],
    comparison: &Comparison,
    words: [&str; 2],
    marks: &Marks,
    canvas: &Canvas,
) -> Result<()> {
    // From the first difference on, since the steps before it would only dilute it.
    let first = comparison.differences.first_difference.as_ref().map_or(comparison.first_step, |first| first.step);
    let steps = first..=comparison.last_step;
    canvas::title(
        canvas,
        words[0],
        &format!(
            "Layers run from the input (top) to the output (bottom). Values are medians over {}.",
            span(first, comparison.last_step)
        ),
    )?;
    let mut seen = HashSet::new();
    let longer_first = if layers[1].len() > layers[0].len() { [1, 0] } else { [0, 1] };
    let names: Vec<&str> = longer_first
        .iter()
        .flat_map(|side| &layers[*side])
        .map(|(name, _)| *name)
        .filter(|name| seen.insert(*name))
        .collect();
    if names.is_empty() {
        return canvas::say_empty(canvas, "Neither trace has data for this plot.");
    }
    let line = |(side, layers): (&str, &Vec<(&str, Series)>)| {
        let levels: HashMap<_, _> =
            layers.iter().map(|(name, series)| (*name, series.within(steps.clone()).median())).collect();
        (side.to_owned(), names.iter().map(|name| levels.get(name).copied().flatten()).collect())
    };
    depth::levels(
        canvas,
        marks,
        &names,
        SIDES.into_iter().zip(&layers).map(line).collect(),
        words[1],
        "missing or not finite in BAD",
    )
}

fn distance(runs: &[Run; 2], comparison: &Comparison, marks: &Marks, canvas: &Canvas) -> Result<()> {
    /// Nearer than this is the same for any float, and further is another tensor altogether.
    const SHOWN: (f64, f64) = (1e-16, 2.0);
    let subtitle = "The relative difference at each step, on a log scale with zero at the bottom edge";
    canvas::title(canvas, "Difference between the runs", subtitle)?;
    let (differences, timeline) = (&comparison.differences, timeline(runs));
    let shown = |distance: f64| if distance < SHOWN.0 { 0.0 } else { distance.min(SHOWN.1) };
    let curves = [
        ("the tensor that differs most", &differences.distances, PALETTE[5]),
        ("the loss", &differences.loss_distances, INK),
    ]
    .map(|(name, all, colour)| (name, Series::from_iter(all.iter().map(|(step, own)| (step, shown(own)))), colour));
    let values = curves.iter().flat_map(|(_, distances, _)| distances.values());
    let axis = Axis::log(values.chain([differences.tolerance, 1e-7, 1.0]), timeline.height());
    timeline.grid(canvas, &axis)?;
    let limit =
        (differences.tolerance > 0.0).then(|| (format!("tolerance: {}", Num(differences.tolerance)), PALETTE[2]));
    if let Some((_, colour)) = limit {
        let y = axis.pixel(differences.tolerance);
        canvas::line(canvas, vec![(timeline.steps.from, y), (timeline.steps.to, y)], colour, 2)?;
    }
    canvas::legend(canvas, curves.iter().map(|(name, _, colour)| (name.to_string(), *colour)).chain(limit))?;
    curves.iter().try_for_each(|(_, distances, colour)| timeline.series(canvas, &axis, distances, *colour, 2))?;
    marks.flag(canvas, &timeline, true)?;
    timeline.label_steps(canvas)
}

pub fn draw_both(runs: &[Run; 2], comparison: &Comparison) -> Result<Vec<Picture>> {
    let first = comparison.differences.first_difference.as_ref();
    let marks = &Marks::of_difference(&runs[1], first.map(|first| (first.step, first.name.as_str())));
    let tracks = &runs.each_ref().map(|run| Facts::new(run, &[]).tracks);
    let mut sketches = vec![Sketch::new("distance", |canvas| distance(runs, comparison, marks, canvas))];
    for (name, title, what, series) in OVER_STEPS {
        let curves = move || tracks.each_ref().map(|tracks| tracks.iter().map(series).collect());
        sketches.push(Sketch::new(name, move |canvas| over_steps(runs, curves(), [title, what], marks, canvas)));
    }
    for (name, title, what, layers) in BY_DEPTH {
        let layers = move || runs.each_ref().map(layers);
        sketches.push(Sketch::new(name, move |canvas| by_depth(layers(), comparison, [title, what], marks, canvas)));
    }
    paint_all(sketches)
}
