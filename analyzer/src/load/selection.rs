//! Which steps of a long run keep their tensor rows, so that time and memory stay bounded.
//!
//! Scalars, batches and events are always loaded. Rules cope with gaps, as under `every=N`.

use std::collections::{BTreeMap, BTreeSet};

use traintape_schemas::{Kind, Role, column, name};

use super::records::Record;
use crate::run::{Series, median};

/// A rank with more tensor rows than this is thinned to about as many.
const ROWS_OF_A_RANK: u64 = 2_000_000;
/// And so are all ranks together.
const ROWS_OF_ALL: u64 = 16_000_000;
/// The first steps with a NaN or Inf, of each kind of row, that are kept.
const SPOILT_STEPS: usize = 3;
/// A loss or a gradient this many times its neighbours' is a spike.
const SPIKE: f64 = 2.0;

/// What the first reading needs.
pub const COLUMNS: [&str; 8] = [
    column::RANK,
    column::STEP,
    column::KIND,
    column::NAME,
    column::ROLE,
    column::NAN_COUNT,
    column::INF_COUNT,
    column::VALUE,
];

/// Whether files with this many rows each may need thinning, and so a first reading.
pub fn may_be_needed(rows: impl Iterator<Item = u64> + Clone) -> bool {
    rows.clone().any(|rows| rows > ROWS_OF_A_RANK) || rows.sum::<u64>() > ROWS_OF_ALL
}

/// What a first reading finds out.
#[derive(Default)]
pub struct Survey {
    /// By step, over all ranks.
    rows: BTreeMap<u64, u64>,
    /// The step and count of the latest rows, which spares most rows the map.
    latest: (u64, u64),
    ranks: BTreeSet<u32>,
    spoilt: BTreeMap<Kind, BTreeSet<u64>>,
    skipped: BTreeSet<u64>,
    /// The largest loss, and the largest gradient norm, by step.
    peaks: [BTreeMap<u64, f64>; 2],
}

impl Survey {
    pub fn add(&mut self, record: &Record) {
        let step = record.point.step;
        if !record.point.is_finite() {
            self.spoilt.entry(record.kind).or_default().insert(step);
        }
        if record.kind.is_of_a_tensor() {
            if self.latest.0 != step {
                self.count_latest();
            }
            self.latest = (step, self.latest.1 + 1);
            return;
        }
        self.ranks.insert(record.rank);
        self.skipped.extend((record.role == Some(Role::Skipped)).then_some(step));
        let which = [(Kind::Scalar, name::LOSS), (Kind::Signal, name::GRAD_AFTER)]
            .iter()
            .position(|own| *own == (record.kind, record.name));
        if let Some((which, value)) = which.zip(record.value) {
            let peak = self.peaks[which].entry(step).or_insert(value);
            *peak = peak.max(value);
        }
    }

    fn count_latest(&mut self) {
        if let (step, rows @ 1..) = std::mem::take(&mut self.latest) {
            *self.rows.entry(step).or_default() += rows;
        }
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

    /// The steps to keep, and how many had tensor rows.
    pub fn select(mut self) -> (BTreeSet<u64>, usize) {
        self.count_latest();
        let (rows, budget) =
            (self.rows.values().sum::<u64>(), (ROWS_OF_A_RANK * self.ranks.len().max(1) as u64).min(ROWS_OF_ALL));
        if rows <= budget {
            return (self.rows.keys().copied().collect(), self.rows.len());
        }
        let steps: Vec<u64> = self.rows.keys().copied().collect();
        let room = ((steps.len() as f64 * budget as f64 / rows as f64) as usize).max(32);
        let around = |step: u64| {
            let at = steps.partition_point(|own| *own < step);
            &steps[at.saturating_sub(1)..steps.len().min(at + 2)]
        };
        let ends = steps.iter().take(room / 8).chain(steps.iter().rev().take(room / 8));
        // In pairs, so that optimizers that take turns are both seen.
        let regular = steps.chunks(2).step_by(steps.len().div_ceil(room * 5 / 8)).flatten();
        let spoilt = self.spoilt.values().flat_map(|steps| steps.difference(&self.skipped).take(SPOILT_STEPS)).copied();
        let events = spoilt.chain(self.spikes().into_iter().take(room / 24)).flat_map(around);
        (ends.chain(regular).chain(events).copied().collect(), steps.len())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn survey(steps: u64, rows_of_a_step: u64) -> Survey {
        let losses = (0..steps).map(|step| (step, if step == 4321 { 9.0 } else { 1.0 })).collect();
        Survey {
            rows: (0..steps).map(|step| (step, rows_of_a_step)).collect(),
            peaks: [losses, BTreeMap::new()],
            ..Survey::default()
        }
    }

    #[test]
    fn a_long_run_keeps_its_ends_its_spike_and_its_first_nan_within_the_budget() {
        let mut survey = survey(70_000, 1500);
        survey.spoilt.insert(Kind::Grad, (0..5).chain(60_001..70_000).collect());
        survey.skipped.extend(0..5);
        let (kept, all) = survey.select();
        assert!([0, 1, 4320, 4321, 4322, 60_000, 60_001, 69_999].iter().all(|step| kept.contains(step)));
        assert!(all == 70_000 && (1000..=ROWS_OF_A_RANK / 1500).contains(&(kept.len() as u64)));
    }

    #[test]
    fn a_run_that_fits_is_kept_whole() {
        assert_eq!(survey(1000, 1500).select().0.len(), 1000);
    }
}
