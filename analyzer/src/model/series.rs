//! Numbers by step.

use std::ops::{Bound, RangeBounds};

/// The value below which a `fraction` of the values lie. NaN does not count.
pub fn quantile(values: impl IntoIterator<Item = f64>, fraction: f64) -> Option<f64> {
    let mut values: Vec<f64> = values.into_iter().filter(|value| !value.is_nan()).collect();
    let at = (values.len().checked_sub(1)? as f64 * fraction).round() as usize;
    Some(*values.select_nth_unstable_by(at, f64::total_cmp).1)
}

pub fn median(values: impl IntoIterator<Item = f64>) -> Option<f64> {
    quantile(values, 0.5)
}

/// Steps and values, in step order.
#[derive(Clone, Debug, Default)]
pub struct Series(pub Vec<(u64, f64)>);

impl FromIterator<(u64, f64)> for Series {
    fn from_iter<I: IntoIterator<Item = (u64, f64)>>(points: I) -> Self {
        Self(points.into_iter().collect())
    }
}

impl Series {
    /// Makes one value of all that each step has, in whatever order they come.
    pub fn combining(points: impl IntoIterator<Item = (u64, f64)>, combine: impl Fn(&[f64]) -> f64) -> Self {
        let mut by_step = std::collections::BTreeMap::<u64, Vec<f64>>::new();
        for (step, value) in points {
            by_step.entry(step).or_default().push(value);
        }
        by_step.into_iter().map(|(step, values)| (step, combine(&values))).collect()
    }

    pub fn averaging(points: impl IntoIterator<Item = (u64, f64)>) -> Self {
        Self::combining(points, |values| values.iter().sum::<f64>() / values.len() as f64)
    }

    /// The highest of each step's values, none of which is negative.
    pub fn highest_of(points: impl IntoIterator<Item = (u64, f64)>) -> Self {
        Self::combining(points, |values| values.iter().copied().fold(0.0, f64::max))
    }

    /// The Euclidean norm of each step's values.
    pub fn norm_of(points: impl IntoIterator<Item = (u64, f64)>) -> Self {
        Self::combining(points, |values| values.iter().copied().fold(0.0, f64::hypot))
    }

    pub fn len(&self) -> usize {
        self.0.len()
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn iter(&self) -> impl DoubleEndedIterator<Item = (u64, f64)> + ExactSizeIterator + Clone {
        self.0.iter().copied()
    }

    pub fn values(&self) -> impl DoubleEndedIterator<Item = f64> + ExactSizeIterator + Clone {
        self.iter().map(|(_, value)| value)
    }

    pub fn first(&self) -> Option<(u64, f64)> {
        self.0.first().copied()
    }

    pub fn last(&self) -> Option<(u64, f64)> {
        self.0.last().copied()
    }

    pub fn at(&self, step: u64) -> Option<f64> {
        self.0.get(self.0.partition_point(|point| point.0 < step)).filter(|point| point.0 == step).map(|point| point.1)
    }

    pub fn filter(&self, keep: impl Fn(u64, f64) -> bool) -> Self {
        self.iter().filter(|&(step, value)| keep(step, value)).collect()
    }

    pub fn finite(&self) -> Self {
        self.filter(|_, value| value.is_finite())
    }

    pub fn within(&self, steps: impl RangeBounds<u64>) -> Self {
        let (from, until) = ((steps.start_bound(), Bound::Unbounded), (Bound::Unbounded, steps.end_bound()));
        let later = &self.0[self.0.partition_point(|point| !RangeBounds::<u64>::contains(&from, &point.0))..];
        Self(later[..later.partition_point(|point| RangeBounds::<u64>::contains(&until, &point.0))].to_vec())
    }

    pub fn head(&self, count: usize) -> Self {
        self.iter().take(count).collect()
    }

    pub fn tail(&self, count: usize) -> Self {
        self.iter().skip(self.len().saturating_sub(count)).collect()
    }

    /// The last `fraction` of the points, and at least one.
    pub fn last_fraction(&self, fraction: f64) -> Self {
        self.tail(((self.len() as f64 * fraction) as usize).max(1))
    }

    pub fn median(&self) -> Option<f64> {
        median(self.values())
    }

    pub fn mean(&self) -> Option<f64> {
        (!self.is_empty()).then(|| self.values().sum::<f64>() / self.len() as f64)
    }

    /// The highest point.
    pub fn peak(&self) -> Option<(u64, f64)> {
        self.iter().rev().filter(|point| !point.1.is_nan()).max_by(|left, right| left.1.total_cmp(&right.1))
    }

    /// The lowest point.
    pub fn trough(&self) -> Option<(u64, f64)> {
        self.iter().filter(|point| !point.1.is_nan()).min_by(|left, right| left.1.total_cmp(&right.1))
    }

    /// The points from the last one that fails `holds` on, that one left out.
    pub fn final_stretch(&self, holds: impl Fn(f64) -> bool) -> Self {
        self.tail(self.values().rev().take_while(|&value| holds(value)).count())
    }

    /// The standard deviation of a point around its neighbours, unmoved by trends and outliers.
    pub fn noise(&self) -> f64 {
        // For normal noise, the median absolute second difference is 0.6745 * sqrt(6) deviations.
        const TO_DEVIATION: f64 = 1.0 / 1.652;
        let bends = self.0.windows(3).map(|three| (three[0].1 - 2.0 * three[1].1 + three[2].1).abs());
        median(bends).unwrap_or(0.0) * TO_DEVIATION
    }

    /// One point for each `width` in turn: the first step, and what `level` makes of them.
    pub fn blocks(&self, width: usize, level: impl Fn(&Self) -> Option<f64>) -> Self {
        self.0
            .chunks_exact(width.max(1))
            .filter_map(|block| Some((block[0].0, level(&Self(block.to_vec()))?)))
            .collect()
    }
}
