//! A first reading of a long run, which finds the steps whose tensors matter most.
//!
//! As a run grows, a step that was once left out is hardly ever chosen again. So a loader that follows the run can
//! drop tensors, and seldom has to read any a second time.

use std::collections::{BTreeMap, BTreeSet};

use traintape_schemas::{Kind, Role, column, name, signals};

use crate::model::{Series, median};
use crate::trace::{Record, Table};

/// The steps at each end of the run that are kept, however many rows they have.
const LEAST_AT_AN_END: usize = 4;
/// Likewise for the evenly spaced steps.
const LEAST_REGULAR: f64 = 20.0;
/// The first steps with a NaN or Inf, of each kind of row, that are kept.
const NON_FINITE_STEPS: usize = 3;
/// A loss or a gradient this many times its neighbours' is a spike.
const SPIKE: f64 = 2.0;
/// The first and the last steps at which more gradients or updates vanish, that are kept.
const ONSETS: usize = 4;

/// What the first reading needs.
pub const COLUMNS: [&str; 10] = [
    column::RANK,
    column::STEP,
    column::KIND,
    column::NAME,
    column::ROLE,
    column::NUMEL,
    column::NAN_COUNT,
    column::INF_COUNT,
    column::ZERO_COUNT,
    column::VALUE,
];

/// A step's tensor rows, over all ranks.
#[derive(Clone, Copy, Default)]
struct TensorRows {
    rows: u64,
    /// The gradients and updates that are missing or all zeros.
    missing_or_zero: u64,
}

/// What a first reading finds out.
#[derive(Clone, Default)]
pub struct Survey {
    tensor_rows: BTreeMap<u64, TensorRows>,
    /// The step and counts of the latest rows, which spares most rows the map.
    latest: (u64, TensorRows),
    ranks: BTreeSet<u32>,
    non_finite: BTreeMap<Kind, BTreeSet<u64>>,
    skipped: BTreeSet<u64>,
    /// The largest loss, and the largest gradient norm, by step.
    peaks: [BTreeMap<u64, f64>; 2],
}

impl Survey {
    pub fn add(&mut self, table: &Table, row: usize, step: u64, kind: Kind) {
        if !table.is_finite(row) {
            self.non_finite.entry(kind).or_default().insert(step);
        }
        if !kind.is_of_a_tensor() {
            return self.add_event(&table.record(row, step, kind));
        }
        if self.latest.0 != step {
            let latest = std::mem::replace(&mut self.latest, (step, TensorRows::default()));
            self.count(latest);
        }
        self.latest.1.rows += 1;
        self.latest.1.missing_or_zero +=
            u64::from(matches!(kind, Kind::Grad | Kind::Update) && table.is_missing_or_zero(row));
    }

    fn add_event(&mut self, record: &Record) {
        self.ranks.insert(record.rank);
        self.skipped.extend((record.role == Some(Role::Skipped)).then_some(record.point.step));
        let which = [(Kind::Scalar, name::LOSS), (Kind::Signal, signals::GRAD_AFTER.name)]
            .iter()
            .position(|own| *own == (record.kind, record.name));
        if let Some((which, value)) = which.zip(record.value) {
            self.raise_peak(which, (record.point.step, value));
        }
    }

    fn raise_peak(&mut self, which: usize, (step, value): (u64, f64)) {
        self.peaks[which].entry(step).and_modify(|peak| *peak = peak.max(value)).or_insert(value);
    }

    fn count(&mut self, (step, more): (u64, TensorRows)) {
        if more.rows > 0 {
            let counts = self.tensor_rows.entry(step).or_default();
            *counts = TensorRows {
                rows: counts.rows + more.rows,
                missing_or_zero: counts.missing_or_zero + more.missing_or_zero,
            };
        }
    }

    pub fn merge(&mut self, other: Self) {
        other.tensor_rows.into_iter().chain([other.latest]).for_each(|counts| self.count(counts));
        self.ranks.extend(other.ranks);
        self.skipped.extend(other.skipped);
        for (kind, steps) in other.non_finite {
            self.non_finite.entry(kind).or_default().extend(steps);
        }
        for (which, peaks) in other.peaks.into_iter().enumerate() {
            peaks.into_iter().for_each(|peak| self.raise_peak(which, peak));
        }
    }

    /// The first and the last steps at which more gradients or updates are missing or zero than in the two steps before.
    fn onsets(&self) -> Vec<u64> {
        let applied = self.tensor_rows.iter().filter(|(step, _)| !self.skipped.contains(step));
        let missing_or_zero: Vec<_> = applied.map(|(step, counts)| (*step, counts.missing_or_zero)).collect();
        let rises =
            missing_or_zero.windows(3).filter(|three| three[2].1 > three[0].1.max(three[1].1)).map(|three| three[2].0);
        rises.clone().take(ONSETS).chain(rises.rev().take(ONSETS)).collect()
    }

    /// The steps that stand out most from those before them, the most striking first.
    fn spikes(&self) -> Vec<u64> {
        const NEIGHBOURS: usize = 16;
        let mut spikes = Vec::new();
        for peaks in &self.peaks {
            let series: Series = peaks.iter().map(|(step, value)| (*step, value.abs())).collect();
            let excess = |window: &[(u64, f64)]| {
                Some((
                    window[NEIGHBOURS].1 / median(window[..NEIGHBOURS].iter().map(|point| point.1))?,
                    window[NEIGHBOURS].0,
                ))
            };
            spikes.extend(series.0.windows(NEIGHBOURS + 1).filter_map(excess).filter(|(excess, _)| *excess > SPIKE));
        }
        spikes.sort_by(|left, right| right.0.total_cmp(&left.0));
        spikes.into_iter().map(|(_, step)| step).collect()
    }

    pub fn rank_count(&self) -> usize {
        self.ranks.len()
    }

    /// The steps that have tensor rows.
    pub fn steps(&self) -> impl ExactSizeIterator<Item = u64> {
        self.tensor_rows.keys().copied()
    }

    /// The steps of the first `groups` that fit in `room` rows, and of at least `least` groups.
    fn fitting<'a>(&self, groups: impl Iterator<Item = &'a [u64]>, room: u64, least: usize) -> Vec<u64> {
        let mut rows = 0;
        let fits = |(count, group): &(usize, &[u64])| {
            rows += group.iter().map(|step| self.tensor_rows[step].rows).sum::<u64>();
            *count < least || rows <= room
        };
        groups.enumerate().take_while(fits).flat_map(|(_, group)| group).copied().collect()
    }

    /// The steps to keep. Each end and the spikes get an eighth of `budget` rows, and evenly spaced steps get the rest.
    pub fn select(&self, budget: u64) -> BTreeSet<u64> {
        let (steps, rows) =
            (Vec::from_iter(self.steps()), self.tensor_rows.values().map(|counts| counts.rows).sum::<u64>());
        if rows <= budget {
            return steps.into_iter().collect();
        }
        let around = |step: u64| {
            let at = steps.partition_point(|own| *own < step);
            &steps[at.saturating_sub(1)..steps.len().min(at + 2)]
        };
        let first = self.fitting(steps.chunks(1), budget / 8, LEAST_AT_AN_END);
        let last = self.fitting(steps.rchunks(1), budget / 8, LEAST_AT_AN_END);
        let spikes = self.fitting(self.spikes().into_iter().map(around), budget / 8, 1);
        // With their bits reversed, the numbers below any bound are evenly spread, and a lower bound picks among them.
        // Steps are taken in pairs, so that optimizers that take turns are both seen.
        let fraction = (0.625 * budget as f64 / rows as f64).max(LEAST_REGULAR / steps.len() as f64);
        let is_regular = |pair: u32| f64::from(pair.reverse_bits()) < fraction * f64::from(u32::MAX);
        let regular = steps.chunks(2).zip(0..).filter(|(_, pair)| is_regular(*pair)).flat_map(|(pair, _)| pair);
        let non_finite =
            self.non_finite.values().flat_map(|steps| steps.difference(&self.skipped).take(NON_FINITE_STEPS)).copied();
        let events = non_finite.chain(self.onsets()).flat_map(around);
        regular.chain(events).copied().chain(first).chain(last).chain(spikes).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const BUDGET: u64 = 2_000_000;

    fn survey(steps: u64, rows_of_a_step: u64) -> Survey {
        let losses = (0..steps).map(|step| (step, if step == 4321 { 9.0 } else { 1.0 })).collect();
        Survey {
            tensor_rows: (0..steps)
                .map(|step| (step, TensorRows { rows: rows_of_a_step, missing_or_zero: 0 }))
                .collect(),
            peaks: [losses, BTreeMap::new()],
            ..Survey::default()
        }
    }

    #[test]
    fn a_long_run_keeps_its_ends_its_spike_and_its_first_nan_within_the_budget() {
        let mut survey = survey(70_000, 1500);
        survey.non_finite.insert(Kind::Grad, (0..5).chain(60_001..70_000).collect());
        survey.skipped.extend(0..5);
        let (kept, all) = (survey.select(BUDGET), survey.steps().len());
        assert!([0, 1, 4320, 4321, 4322, 60_000, 60_001, 69_999].iter().all(|step| kept.contains(step)));
        assert!(all == 70_000 && (1000..=BUDGET / 1500).contains(&(kept.len() as u64)));
    }

    #[test]
    fn a_step_that_was_left_out_stays_out_as_the_run_grows() {
        let lengths = [1400, 1401, 2000, 4400, 4401, 9000];
        let kept = lengths.map(|length| survey(length, 1500).select(BUDGET));
        for (length, pair) in lengths.into_iter().zip(kept.windows(2)) {
            assert!(pair[0].len() < length as usize && pair[1].range(..length).all(|step| pair[0].contains(step)));
        }
    }

    #[test]
    fn a_run_that_fits_is_kept_whole() {
        assert_eq!(survey(1000, 1500).select(BUDGET).len(), 1000);
    }
}
