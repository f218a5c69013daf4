//! How much of its statistics a row keeps.

use crate::{Kind, Row};

/// From all to nothing. The counts of elements, NaNs and Infs are always exact.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Precision {
    /// Nothing is rounded.
    #[default]
    Exact,
    /// The minimum and the maximum have two digits.
    RoundedExtremes,
    /// All statistics and the count of zeros have two digits.
    Rounded,
    /// They are null.
    Withheld,
}

/// Rounds to two significant digits.
pub fn two_digits(value: f64) -> f64 {
    // Through text, since a product with a power of ten is not always the nearest float.
    format!("{value:.1e}").parse().ok().filter(|rounded: &f64| rounded.is_finite()).unwrap_or(value)
}

impl Precision {
    /// The `detail` of a row that is not exact.
    pub fn detail(self) -> Option<&'static str> {
        match self {
            Self::Exact => None,
            Self::RoundedExtremes => Some(r#"{"precision":"rounded_extremes"}"#),
            Self::Rounded => Some(r#"{"precision":"rounded"}"#),
            Self::Withheld => Some(r#"{"precision":"withheld"}"#),
        }
    }

    /// Whether rows of a kind may be of raw data.
    pub fn applies_to(kind: Kind) -> bool {
        matches!(
            kind,
            Kind::Batch | Kind::Operand | Kind::Input | Kind::Output | Kind::Units | Kind::Signal | Kind::Buffer
        )
    }

    /// What a row's `detail` says.
    pub fn of(kind: Kind, detail: Option<&str>) -> Self {
        #[derive(serde::Deserialize)]
        struct Detail<'a> {
            precision: &'a str,
        }
        let Some(detail) = detail.filter(|_| Self::applies_to(kind)) else { return Self::Exact };
        // A language model has this in every other row.
        if Some(detail) == Self::RoundedExtremes.detail() {
            return Self::RoundedExtremes;
        }
        match serde_json::from_str(detail).ok() {
            Some(Detail { precision: "rounded_extremes" }) => Self::RoundedExtremes,
            Some(Detail { precision: "rounded" }) => Self::Rounded,
            Some(Detail { precision: "withheld" }) => Self::Withheld,
            _ => Self::Exact,
        }
    }

    /// What is left of a minimum or a maximum.
    pub fn of_extreme(self, value: f64) -> f64 {
        match self {
            Self::Exact => value,
            Self::RoundedExtremes | Self::Rounded => two_digits(crate::row::as_stored(value)),
            Self::Withheld => f64::NAN,
        }
    }

    /// What is left of a norm, a mean or a standard deviation.
    pub fn of_moment(self, value: f64) -> f64 {
        if self == Self::RoundedExtremes { value } else { self.of_extreme(value) }
    }

    /// What is left of the count of zeros among `numel` elements.
    pub fn of_zeros(self, zeros: u64, numel: u64) -> u64 {
        match self {
            Self::Withheld => 0,
            // Rounding must not make a tensor look all zero.
            Self::Rounded if zeros < numel => (two_digits(zeros as f64) as u64).min(numel - 1),
            _ => zeros,
        }
    }

    pub(super) fn apply(self, row: &mut Row) {
        if let Some(stats) = &mut row.stats {
            for moment in [&mut stats.l2, &mut stats.mean, &mut stats.std, &mut stats.mean_abs] {
                *moment = self.of_moment(*moment);
            }
            (stats.min, stats.max) = (self.of_extreme(stats.min), self.of_extreme(stats.max));
            stats.zero_count = self.of_zeros(stats.zero_count, stats.numel);
        }
        // A batch's value is the number of its samples, and its fingerprint is under the key.
        if row.kind != Kind::Batch {
            row.value = row.value.filter(|_| self != Self::Withheld).map(|value| self.of_moment(value));
            row.fingerprint = row.fingerprint.filter(|_| self != Self::Withheld);
        }
        row.precision = self;
    }
}
