//! The one record from which every statistic is finished, whichever kernel made it.

use traintape_schemas::Stats;

/// A summary of some elements. The floats cover the finite ones, and are 0 without any.
///
/// It holds means rather than sums of squares, so that nothing overflows before the elements do.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Moments {
    pub(crate) finite: u64,
    pub(crate) nans: u64,
    pub(crate) positive_infs: u64,
    pub(crate) negative_infs: u64,
    pub(crate) zeros: u64,
    pub(crate) mean: f64,
    pub(crate) std: f64,
    pub(crate) mean_abs: f64,
    pub(crate) min: f64,
    pub(crate) max: f64,
}

/// The library's takes as long as the kernel does for a thousand elements, and is seldom needed.
#[inline(always)]
fn hypot(left: f64, right: f64) -> f64 {
    let square = left * left + right * right;
    if (1e-280..1e280).contains(&square) { square.sqrt() } else { left.hypot(right) }
}

impl Moments {
    /// The moments of a single number.
    pub fn of(value: f64) -> Self {
        let finite = if value.is_finite() { value } else { 0.0 };
        Self {
            finite: value.is_finite().into(),
            nans: value.is_nan().into(),
            positive_infs: (value == f64::INFINITY).into(),
            negative_infs: (value == f64::NEG_INFINITY).into(),
            zeros: (value == 0.0).into(),
            mean: finite,
            std: 0.0,
            mean_abs: finite.abs(),
            min: finite,
            max: finite,
        }
    }

    /// The moments of both sets of elements together.
    #[inline]
    pub fn merge(self, other: Self) -> Self {
        let floats = match (self.finite, other.finite) {
            (_, 0) => self,
            (0, _) => other,
            (left, right) => {
                let total = (left + right) as f64;
                let (left, right) = (left as f64 / total, right as f64 / total);
                let balance = (left * right).sqrt();
                let within = hypot(self.std * left.sqrt(), other.std * right.sqrt());
                Self {
                    mean: self.mean * left + other.mean * right,
                    std: hypot(within, self.mean * balance - other.mean * balance),
                    mean_abs: self.mean_abs * left + other.mean_abs * right,
                    min: self.min.min(other.min),
                    max: self.max.max(other.max),
                    ..self
                }
            }
        };
        Self {
            finite: self.finite + other.finite,
            nans: self.nans + other.nans,
            positive_infs: self.positive_infs + other.positive_infs,
            negative_infs: self.negative_infs + other.negative_infs,
            zeros: self.zeros + other.zeros,
            ..floats
        }
    }

    /// The moments of `times` copies of the elements.
    pub fn repeated(self, times: u64) -> Self {
        Self {
            finite: self.finite * times,
            nans: self.nans * times,
            positive_infs: self.positive_infs * times,
            negative_infs: self.negative_infs * times,
            zeros: self.zeros * times,
            ..self
        }
    }

    /// The moments with further zeros, such as those that a sparse tensor leaves out.
    pub fn padded_to(self, numel: u64) -> Self {
        self.merge(Self::of(0.0).repeated(numel.saturating_sub(self.numel())))
    }

    /// The moments of the elements times a positive factor.
    pub(crate) fn scaled(self, factor: f64) -> Self {
        Self {
            mean: self.mean * factor,
            std: self.std * factor,
            mean_abs: self.mean_abs * factor,
            min: self.min * factor,
            max: self.max * factor,
            ..self
        }
    }

    pub(crate) fn numel(&self) -> u64 {
        self.finite + self.nans + self.positive_infs + self.negative_infs
    }

    /// The sum of all elements, non-finite ones included; of a scalar, its value.
    pub fn sum(&self) -> f64 {
        match (self.nans, self.positive_infs, self.negative_infs) {
            (0, 0, 0) => self.stats().mean * self.finite as f64,
            (0, _, 0) => f64::INFINITY,
            (0, 0, _) => f64::NEG_INFINITY,
            _ => f64::NAN,
        }
    }

    /// The statistics as the trace stores them.
    pub fn stats(&self) -> Stats {
        // Equal elements have exactly their own mean and no spread, whatever the sums rounded to.
        let (mean, std) = if self.min == self.max { (self.min, 0.0) } else { (self.mean, self.std) };
        Stats {
            l2: hypot(mean, std) * (self.finite as f64).sqrt(),
            mean,
            std,
            min: self.min,
            max: self.max,
            mean_abs: self.mean_abs,
            numel: self.numel(),
            nan_count: self.nans,
            inf_count: self.positive_infs + self.negative_infs,
            zero_count: self.zeros,
        }
    }
}
