//! Ranks the layers and scalars that behave most differently, which needs no step to agree.

use std::collections::{HashMap, HashSet};
use std::ops::RangeInclusive;

use serde::Serialize;
use traintape_schemas::{Kind, name};

use crate::model::facts::{Evaluation, Flow};
use crate::model::{Point, Run, Series, quantile};

/// The steps are cut into this many stretches, so that a difference in one of them shows.
const STRETCHES: u64 = 4;
/// Two medians must lie this many of their standard errors apart.
const STANDARD_ERRORS: f64 = 3.0;
/// Nearer levels are not worth a line.
const LEAST_FACTOR: f64 = 1.1;
const MOST_LAYERS: usize = 8;
const MOST_SCALARS: usize = 4;

/// One quantity's medians, over the stretch in which they differ most.
#[derive(Debug, Serialize)]
pub struct Contrast {
    /// The kind of the rows that it comes from.
    pub kind: &'static str,
    pub name: String,
    pub quantity: &'static str,
    /// NaN, which JSON shows as null, where most steps are not finite.
    pub good: f64,
    pub bad: f64,
    /// The larger over the smaller. Infinite, and so null, where one is 0 or not finite.
    pub factor: f64,
    pub first_step: u64,
    pub last_step: u64,
}

struct Quantity {
    kind: Kind,
    name: String,
    label: &'static str,
    series: Series,
}

/// A missing tensor counts as 0.
fn sizes(points: &[Point], size: fn(&Point) -> f64) -> Series {
    let size = |point: &Point| if point.count() == 0 { 0.0 } else { point.norm().map_or(f64::NAN, |_| size(point)) };
    points.iter().map(|point| (point.step, size(point))).collect()
}

fn of_layers(run: &Run) -> Vec<Quantity> {
    let (flow, mut all) = (Flow::of(run), Vec::new());
    for &leaf in &flow.leaves {
        let output = flow.of_module(leaf).and_then(|calls| calls.sites(Kind::Output).next());
        let series = output.map(|site| sizes(&site.points, Point::rms)).unwrap_or_default();
        all.push(Quantity { kind: Kind::Output, name: leaf.into(), label: "output RMS", series });
    }
    // The gradient of a bias may be all rounding error, and its weight shows what befalls it.
    let has_matrices = run.parameters.iter().any(|parameter| parameter.is_matrix());
    for parameter in run.parameters.iter().filter(|parameter| parameter.is_matrix() || !has_matrices) {
        let quantities = [
            (Kind::Grad, "gradient norm", &parameter.grads),
            (Kind::Update, "update norm", &parameter.updates),
            (Kind::Weight, "weight norm", &parameter.weights),
        ];
        all.extend(quantities.map(|(kind, label, points)| {
            let series = sizes(points, |point| point.l2).filter(|step, _| !run.is_skipped(step));
            Quantity { kind, name: parameter.name.clone(), label, series }
        }));
    }
    all
}

fn of_scalars(run: &Run) -> Vec<Quantity> {
    let rate = Series::highest_of(run.rates.values().flat_map(Series::iter));
    let named = [(name::LOSS.into(), "value", run.loss.clone()), (name::LR.into(), "value", rate)];
    let terms = run.components.iter().map(|(name, series)| (name.clone(), "term of the loss", series.clone()));
    let logged = run.logged.iter().map(|(name, series)| (name.clone(), "logged value", series.clone()));
    let evaluations = Evaluation::all(run).into_iter().map(|evaluation| (evaluation.name, "loss", evaluation.loss));
    let all = named.into_iter().chain(terms).chain(logged).chain(evaluations);
    all.map(|(name, label, series)| Quantity { kind: Kind::Scalar, name, label, series }).collect()
}

/// The median, and its standard error.
fn level(series: &Series, steps: RangeInclusive<u64>) -> Option<(f64, f64)> {
    let all = series.within(steps);
    let finite = all.finite();
    if 2 * finite.len() < all.len() {
        return Some((f64::NAN, 0.0));
    }
    // A median's error is 1.25 times a mean's, and the quartiles lie 1.35 deviations apart.
    let spread = (quantile(finite.values(), 0.75)? - quantile(finite.values(), 0.25)?) / 1.35;
    Some((finite.median()?, 1.25 * spread.min(finite.noise()) / (finite.len() as f64).sqrt()))
}

fn contrast(own: &Quantity, theirs: &Series, stretch: &RangeInclusive<u64>) -> Option<Contrast> {
    let ((good, good_error), (bad, bad_error)) =
        (level(&own.series, stretch.clone())?, level(theirs, stretch.clone())?);
    let apart = (good - bad).abs();
    let factor = match (good.is_nan(), bad.is_nan()) {
        (false, false) if apart > STANDARD_ERRORS * good_error.hypot(bad_error) => {
            1.0 + apart / good.abs().min(bad.abs())
        }
        (true, false) | (false, true) => f64::INFINITY,
        _ => return None,
    };
    let (kind, name, quantity) = (own.kind.into(), own.name.clone(), own.label);
    let (first_step, last_step) = stretch.clone().into_inner();
    (factor >= LEAST_FACTOR).then_some(Contrast { kind, name, quantity, good, bad, factor, first_step, last_step })
}

/// The greatest contrast of each name. Among equals, the earlier comes first.
fn ranked([good, bad]: [Vec<Quantity>; 2], stretches: &[RangeInclusive<u64>], most: usize) -> Vec<Contrast> {
    let theirs: HashMap<_, _> = bad.iter().map(|own| ((&own.name, own.label), &own.series)).collect();
    let twins = good.iter().filter_map(|own| Some((own, *theirs.get(&(&own.name, own.label))?)));
    let mut all: Vec<_> = twins
        .flat_map(|(own, theirs)| stretches.iter().filter_map(move |stretch| contrast(own, theirs, stretch)))
        .collect();
    all.sort_by(|left, right| right.factor.total_cmp(&left.factor).then(left.first_step.cmp(&right.first_step)));
    let mut seen = HashSet::new();
    all.into_iter().filter(|contrast| seen.insert(contrast.name.clone())).take(most).collect()
}

/// The layers, and then the scalars.
pub fn most_different(runs: &[Run; 2], steps: RangeInclusive<u64>) -> Vec<Contrast> {
    /// Shorter stretches have no median to speak of.
    const LEAST_STEPS: u64 = 8;
    let (first, count) = (*steps.start(), (steps.end() - steps.start()).saturating_add(1));
    let width = count.div_ceil((count / LEAST_STEPS).clamp(1, STRETCHES));
    let stretch =
        |number: u64| first + number * width..=(first + number * width).saturating_add(width - 1).min(*steps.end());
    let stretches: Vec<_> = (0..count.div_ceil(width)).map(stretch).collect();
    let mut all = ranked(runs.each_ref().map(of_layers), &stretches, MOST_LAYERS);
    all.extend(ranked(runs.each_ref().map(of_scalars), &stretches, MOST_SCALARS));
    all
}
