//! Stretches of steps.

use std::ops::RangeInclusive;

pub const ALL_STEPS: RangeInclusive<u64> = 0..=u64::MAX;

/// Those of some items, which are in step order, that lie within `steps`.
pub fn within<T>(items: &[T], steps: RangeInclusive<u64>, step_of: impl Fn(&T) -> u64) -> &[T] {
    let later = &items[items.partition_point(|item| step_of(item) < *steps.start())..];
    &later[..later.partition_point(|item| step_of(item) <= *steps.end())]
}

/// A first and a last step, moved apart to take in another.
pub fn widened(span: Option<(u64, u64)>, step: u64) -> Option<(u64, u64)> {
    Some(span.map_or((step, step), |(first, last)| (first.min(step), last.max(step))))
}

/// The stretches that steps in order leave out, each by its first and its last step.
pub fn gaps(steps: impl IntoIterator<Item = u64>) -> Vec<(u64, u64)> {
    let mut before = None;
    let gap = |step: u64| before.replace(step).filter(|before| before + 1 < step).map(|before| (before + 1, step - 1));
    steps.into_iter().filter_map(gap).collect()
}
