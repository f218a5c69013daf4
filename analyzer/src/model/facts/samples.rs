//! The samples and classes of batches, by their fingerprints.

use std::collections::HashMap;

use traintape_schemas::roles::NameRole;
use traintape_schemas::{Role, name};

use crate::model::{BatchTensor, Pass, Run, Series};

/// With fewer elements, two samples may be alike without being the same.
const DISTINCTIVE: u64 = 16;

/// A fingerprint for each sample, over all its inputs. `None` where the first axis is not known to run over samples.
pub fn samples_of(pass: &Pass) -> Option<Vec<u64>> {
    let first =
        pass.inputs.first().filter(|first| first.is_data() && !first.has_many_nans() && !first.samples.is_empty())?;
    let count = first.samples.len();
    let fits_loader = pass.detail.loader.and_then(|loader| loader.batch_size).map(|size| count as u64 <= size);
    let fits_targets =
        pass.targets.first().is_none_or(|targets| targets.samples.is_empty() || targets.samples.len() == count);
    fits_loader.unwrap_or(fits_targets).then_some(())?;
    let others = || pass.inputs[1..].iter().filter(|other| other.is_data() && other.samples.len() == count);
    Some(
        (0..count)
            .map(|at| others().fold(first.samples[at], |all, other| all.rotate_left(23) ^ other.samples[at]))
            .collect(),
    )
}

/// A fingerprint for each sample's target, if that came from the data.
pub fn targets_of(pass: &Pass) -> Option<&[u64]> {
    pass.targets
        .first()
        .filter(|targets| targets.is_data() && !targets.samples.is_empty())
        .map(|targets| &targets.samples[..])
}

fn holds_integers(run: &Run, part: &str, tensor: &BatchTensor) -> bool {
    let layout = run.layout(Role::Batch, part, 0, tensor.index, &tensor.point);
    layout.is_some_and(|layout| layout.dtype.contains("int") || layout.dtype == "bool")
}

pub fn has_integer_inputs(run: &Run, pass: &Pass) -> bool {
    pass.inputs.first().is_some_and(|inputs| holds_integers(run, name::INPUTS, inputs))
}

pub fn has_integer_targets(run: &Run, pass: &Pass) -> bool {
    pass.targets.first().is_some_and(|targets| holds_integers(run, name::TARGETS, targets))
}

/// Whether unrelated samples may have the same input, as short texts and rows of a few columns do.
pub fn may_coincide(run: &Run, pass: &Pass) -> bool {
    let Some(inputs) = pass.inputs.first() else { return true };
    let point = &inputs.point;
    let is_indicators = point.min == 0.0
        && (point.mean - point.rms().powi(2)).abs() < 1e-6
        && point.count() / (inputs.samples.len().max(1) as u64) < 16 * DISTINCTIVE;
    has_integer_inputs(run, pass) && point.max != 255.0
        || is_indicators
        || point.count() < DISTINCTIVE * inputs.samples.len() as u64
}

pub fn is_regression(pass: &Pass) -> bool {
    let is_over_classes = |function: &str| NameRole::CrossEntropy.is_suggested_by(function) || function == "nll_loss";
    !pass.criteria.is_empty() && !pass.criteria.iter().any(|call| is_over_classes(&call.function))
}

/// Each sample's class: its target, if that is one integer, or a 0 or a 1, or one-hot.
pub fn classes_of<'a>(run: &Run, pass: &'a Pass) -> Option<&'a [u64]> {
    let (classes, point) = (targets_of(pass)?, &pass.targets[0].point);
    let is_single = point.count() == classes.len() as u64;
    // A regression's targets may happen to be 0 and 1, as rewards are.
    let is_binary = !is_regression(pass)
        && point.min >= 0.0
        && point.count() - point.zeros == (point.mean * point.count() as f64).round() as u64
        && point.max <= 1.0;
    let is_one_hot = is_binary && point.count() - point.zeros == classes.len() as u64;
    ((is_single && (is_binary || has_integer_targets(run, pass))) || is_one_hot).then_some(classes)
}

/// Each class's fraction of these samples, the largest first.
pub fn class_fractions<'a>(classes: impl IntoIterator<Item = &'a u64>) -> Vec<f64> {
    let mut counts = HashMap::<u64, u64>::new();
    classes.into_iter().for_each(|class| *counts.entry(*class).or_default() += 1);
    let total = counts.values().sum::<u64>() as f64;
    let mut fractions: Vec<f64> = counts.into_values().map(|count| count as f64 / total).collect();
    fractions.sort_by(|left, right| right.total_cmp(left));
    fractions
}

/// A series of counts in a size that a bundle can hold: at most a point for each pixel of its chart.
pub fn for_a_chart(series: &Series) -> Vec<(u64, f64)> {
    const MOST_POINTS: usize = 1000;
    let mean = |points: &[(u64, f64)]| points.iter().map(|(_, value)| value).sum::<f64>() / points.len() as f64;
    series.0.chunks(series.len().div_ceil(MOST_POINTS).max(1)).map(|points| (points[0].0, mean(points))).collect()
}
