//! The statistics in one row.

use traintape_schemas::privacy::Precision;

/// One tensor at one moment. Its floats are NaN where it has no finite element.
#[derive(Clone, Copy, Debug, Default)]
pub struct Point {
    pub step: u64,
    pub order: u64,
    pub pass: u64,
    pub l2: f64,
    pub mean: f64,
    pub std: f64,
    pub min: f64,
    pub max: f64,
    /// `None` for a gradient that is missing.
    pub numel: Option<u64>,
    pub nans: u64,
    pub infs: u64,
    pub zeros: u64,
    /// Less than exact for raw data, where the private file is not at hand.
    pub precision: Precision,
}

impl Point {
    pub fn when(&self) -> (u64, u64) {
        (self.step, self.order)
    }

    pub fn exists(&self) -> bool {
        self.numel.is_some()
    }

    pub fn count(&self) -> u64 {
        self.numel.unwrap_or(0)
    }

    pub fn is_finite(&self) -> bool {
        self.nans == 0 && self.infs == 0
    }

    pub fn is_zero(&self) -> bool {
        self.l2 == 0.0 && self.is_finite()
    }

    /// The norm, if the tensor exists and is finite throughout.
    pub fn norm(&self) -> Option<f64> {
        (self.is_finite() && self.l2.is_finite()).then_some(self.l2)
    }

    /// The statistics of this shard and another together.
    pub fn merged(self, other: Self) -> Self {
        let finite = |point: &Self| point.count().saturating_sub(point.nans).saturating_sub(point.infs) as f64;
        let (left, right) = (finite(&self), finite(&other));
        let floats = if left > 0.0 && right > 0.0 {
            let (left, right) = (left / (left + right), right / (left + right));
            let within = (self.std * left.sqrt()).hypot(other.std * right.sqrt());
            Self {
                l2: self.l2.hypot(other.l2),
                mean: self.mean * left + other.mean * right,
                std: within.hypot((self.mean - other.mean) * (left * right).sqrt()),
                min: self.min.min(other.min),
                max: self.max.max(other.max),
                ..self
            }
        } else if right > 0.0 {
            Self { order: self.order, ..other }
        } else {
            self
        };
        let numel = self.numel.or(other.numel).map(|_| self.count().saturating_add(other.count()));
        Self {
            numel,
            nans: self.nans.saturating_add(other.nans),
            infs: self.infs.saturating_add(other.infs),
            zeros: self.zeros.saturating_add(other.zeros),
            ..floats
        }
    }

    pub fn is_withheld(&self) -> bool {
        self.precision == Precision::Withheld
    }

    /// Its statistics as a trace with that precision has them.
    pub fn at(self, precision: Precision) -> Self {
        let [l2, mean, std] = [self.l2, self.mean, self.std].map(|moment| precision.of_moment(moment));
        let [min, max] = [self.min, self.max].map(|extreme| precision.of_extreme(extreme));
        Self { l2, mean, std, min, max, zeros: precision.of_zeros(self.zeros, self.count()), precision, ..self }
    }

    /// The size of a typical element.
    pub fn rms(&self) -> f64 {
        self.l2 / (self.count().max(1) as f64).sqrt()
    }
}
