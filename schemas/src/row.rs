//! One observation, as the recorder hands it to the writer.

use std::sync::Arc;

use crate::privacy::Precision;
use crate::{Kind, Phase, Role};

/// A string that many rows share.
pub type Text = Arc<str>;

/// The statistics of one tensor. The floats cover its finite elements, and mean nothing without any.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[allow(missing_docs, reason = "each field is the column of the same name")]
pub struct Stats {
    pub l2: f64,
    pub mean: f64,
    pub std: f64,
    pub min: f64,
    pub max: f64,
    pub mean_abs: f64,
    pub numel: u64,
    pub nan_count: u64,
    pub inf_count: u64,
    pub zero_count: u64,
}

impl Stats {
    /// The number of elements that are neither NaN nor infinite.
    pub fn finite_count(&self) -> u64 {
        self.numel.saturating_sub(self.nan_count).saturating_sub(self.inf_count)
    }
}

/// Rounds to the 24 bits of an `f32` but keeps the range of an `f64`. The zeroed bytes compress
/// to nothing, so a statistic costs what an `f32` would, and cannot overflow or underflow.
pub(crate) fn as_stored(value: f64) -> f64 {
    const DROPPED_BITS: u32 = f64::MANTISSA_DIGITS - f32::MANTISSA_DIGITS;
    let nearest = f64::from_bits(value.to_bits().wrapping_add(1 << (DROPPED_BITS - 1)) >> DROPPED_BITS << DROPPED_BITS);
    if nearest.is_finite() { nearest } else { value.clamp(f64::MIN, f64::MAX) }
}

/// A row of the trace, less the run and rank, which are the same throughout a file.
#[derive(Clone, Debug, PartialEq)]
#[allow(missing_docs, reason = "each field is the column of the same name")]
pub struct Row {
    pub step: u64,
    pub order: u64,
    pub pass: Option<u64>,
    pub phase: Option<Phase>,
    pub backward: Option<u32>,
    pub optimizer: Option<Text>,
    pub kind: Kind,
    pub name: Text,
    pub role: Option<Role>,
    pub call: Option<u32>,
    pub index: Option<u32>,
    pub stats: Option<Stats>,
    /// It is stored in `detail`.
    pub precision: Precision,
    pub value: Option<f64>,
    pub fingerprint: Option<u64>,
    pub samples: Option<Arc<[u64]>>,
    pub detail: Option<Text>,
}

impl Row {
    /// A row with nothing but its kind and name.
    pub fn new(kind: Kind, name: impl Into<Text>) -> Self {
        Self {
            step: 0,
            order: 0,
            pass: None,
            phase: None,
            backward: None,
            optimizer: None,
            kind,
            name: name.into(),
            role: None,
            call: None,
            index: None,
            stats: None,
            precision: Precision::Exact,
            value: None,
            fingerprint: None,
            samples: None,
            detail: None,
        }
    }

    /// Whether it describes the run as a whole, and so is kept where other rows are let go.
    pub fn is_lasting(&self) -> bool {
        self.kind.is_description() && self.pass.is_none()
    }

    /// Whether it gives the layout of a module's input or output. Where shapes vary, each step has such rows.
    pub fn describes_an_activation(&self) -> bool {
        self.kind == Kind::Tensor && matches!(self.role, Some(Role::Input | Role::Output))
    }

    /// The same row with one of the [`detail`](crate::detail) objects.
    pub fn with_detail(mut self, detail: &impl serde::Serialize) -> Self {
        self.detail = serde_json::to_string(detail).ok().map(Text::from);
        self
    }
}

#[cfg(test)]
mod tests {
    use super::as_stored;

    #[test]
    fn rounding_keeps_every_f32_and_the_range_of_f64() {
        for exact in [0.0, -0.1, f32::MAX, f32::MIN_POSITIVE, 1e-45] {
            assert_eq!(as_stored(exact.into()), f64::from(exact));
        }
        for beyond in [1e300, -1e-300, f64::MAX] {
            assert!((as_stored(beyond) / beyond - 1.0).abs() < 6e-8);
        }
    }
}
