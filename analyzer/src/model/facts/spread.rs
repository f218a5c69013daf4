//! The mean and the standard deviation of one tensor over several passes.

use crate::model::Point;

#[derive(Clone, Copy, Debug)]
pub struct Spread {
    pub mean: f64,
    pub std: f64,
}

impl Spread {
    /// `None` if the tensors are constant, or if none has its statistics.
    pub fn of<'a>(points: impl IntoIterator<Item = &'a Point>) -> Option<Self> {
        let known = points.into_iter().filter(|point| point.is_finite() && !point.is_withheld());
        let all = known.copied().reduce(Point::merged).filter(|all| all.std > 0.0)?;
        Some(Self { mean: all.mean, std: all.std })
    }

    /// The larger standard deviation over the smaller.
    pub fn stretch(self, other: Self) -> f64 {
        (self.std / other.std).max(other.std / self.std)
    }

    /// The distance between the means, in the larger standard deviation.
    pub fn shift(self, other: Self) -> f64 {
        (self.mean - other.mean).abs() / self.std.max(other.std)
    }
}

impl std::fmt::Display for Spread {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        use crate::support::words::Num;
        // A mean that is tiny beside the spread is 0 but for chance.
        let mean = if self.mean.abs() < 0.01 * self.std { 0.0 } else { self.mean };
        write!(out, "a mean of {} and a standard deviation of {}", Num(mean), Num(self.std))
    }
}
