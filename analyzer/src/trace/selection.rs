//! Which steps of a long run keep their tensor rows, so that time and memory stay bounded.
//!
//! Scalars, batches and events are always loaded. Rules cope with gaps, as under `every=N`.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::RangeInclusive;

use polars::prelude::PlHashSet;
use traintape_schemas::{Kind, Role, column, name, signals};

use super::table::{Record, Table};
use super::{Error, Traces};
use crate::model::{Series, median};
use crate::support::progress::Progress;
use crate::support::words::Count;

/// A rank with more tensor rows than this is thinned to about as many.
const ROWS_OF_A_RANK: u64 = 2_000_000;
/// And so are all ranks together.
const ROWS_OF_ALL: u64 = 16_000_000;
/// The first steps with a NaN or Inf, of each kind of row, that are kept.
const SPOILT_STEPS: usize = 3;
/// A loss or a gradient this many times its neighbours' is a spike.
const SPIKE: f64 = 2.0;
/// The first and the last steps at which more gradients or updates vanish, that are kept.
const ONSETS: usize = 4;

/// What the first reading needs.
const COLUMNS: [&str; 10] = [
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

fn budget(ranks: u64) -> u64 {
    (ROWS_OF_A_RANK * ranks.max(1)).min(ROWS_OF_ALL)
}

pub struct Selection {
    kept: PlHashSet<u64>,
    /// Of the steps that were asked for, how many keep their tensor rows, and how many have any.
    counts: (usize, usize),
}

impl Selection {
    /// Reads a long run's cheap columns, to choose; a short run needs no choice.
    /// The steps that are asked for get room of their own, apart from those before them.
    pub fn of(traces: &Traces, steps: &RangeInclusive<u64>) -> Result<Option<Self>, Error> {
        // A file that a later one continues is a further piece of its rank.
        let ranks = traces.files.iter().filter(|trace| trace.ends.is_empty()).count() as u64;
        if traces.rows() <= budget(ranks) {
            return Ok(None);
        }
        let (mut surveys, progress) = (<[Survey; 2]>::default(), Progress::new("surveying", traces.rows()));
        for trace in &traces.files {
            let survey = |table: Table| {
                let mut surveys = <[Survey; 2]>::default();
                for (row, step, kind) in table.keys() {
                    if step <= *steps.end() && !trace.is_superseded(table.rank(row), step) {
                        surveys[usize::from(step >= *steps.start())].add(&table, row, step, kind);
                    }
                }
                surveys
            };
            let merge = |parts: [Survey; 2]| {
                surveys.iter_mut().zip(parts).for_each(|(survey, part)| survey.merge(part));
                Ok::<_, Error>(())
            };
            trace.scan(&COLUMNS, None, &progress, survey, merge)?;
        }
        let [(before, _), (kept, all)] = surveys.map(Survey::select);
        Ok(Some(Self { counts: (kept.len(), all), kept: before.into_iter().chain(kept).collect() }))
    }

    pub fn has(&self, step: u64) -> bool {
        self.kept.contains(&step)
    }

    pub fn remark(&self) -> Option<String> {
        let (kept, all) = (Count(self.counts.0 as u64), Count(self.counts.1 as u64));
        (kept.0 < all.0)
            .then(|| format!("the tensors of all but {kept} of {all} steps, for speed; --steps A..B looks closer"))
    }
}

/// A step's tensor rows, over all ranks.
#[derive(Clone, Copy, Default)]
struct Tally {
    rows: u64,
    /// The gradients and updates that are missing or all zeros.
    void: u64,
}

/// What a first reading finds out.
#[derive(Default)]
struct Survey {
    tallies: BTreeMap<u64, Tally>,
    /// The step and tally of the latest rows, which spares most rows the map.
    latest: (u64, Tally),
    ranks: BTreeSet<u32>,
    spoilt: BTreeMap<Kind, BTreeSet<u64>>,
    skipped: BTreeSet<u64>,
    /// The largest loss, and the largest gradient norm, by step.
    peaks: [BTreeMap<u64, f64>; 2],
}

impl Survey {
    fn add(&mut self, table: &Table, row: usize, step: u64, kind: Kind) {
        if !table.is_finite(row) {
            self.spoilt.entry(kind).or_default().insert(step);
        }
        if !kind.is_of_a_tensor() {
            return self.add_event(&table.record(row, step, kind));
        }
        if self.latest.0 != step {
            let latest = std::mem::replace(&mut self.latest, (step, Tally::default()));
            self.count(latest);
        }
        self.latest.1.rows += 1;
        self.latest.1.void += u64::from(matches!(kind, Kind::Grad | Kind::Update) && table.is_void(row));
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

    fn count(&mut self, (step, more): (u64, Tally)) {
        if more.rows > 0 {
            let tally = self.tallies.entry(step).or_default();
            *tally = Tally { rows: tally.rows + more.rows, void: tally.void + more.void };
        }
    }

    fn merge(&mut self, other: Self) {
        other.tallies.into_iter().chain([other.latest]).for_each(|tally| self.count(tally));
        self.ranks.extend(other.ranks);
        self.skipped.extend(other.skipped);
        for (kind, steps) in other.spoilt {
            self.spoilt.entry(kind).or_default().extend(steps);
        }
        for (which, peaks) in other.peaks.into_iter().enumerate() {
            peaks.into_iter().for_each(|peak| self.raise_peak(which, peak));
        }
    }

    /// The first and the last steps at which more gradients or updates are void than in the two steps before.
    fn onsets(&self) -> Vec<u64> {
        let applied = self.tallies.iter().filter(|(step, _)| !self.skipped.contains(step));
        let void: Vec<_> = applied.map(|(step, tally)| (*step, tally.void)).collect();
        let rises = void.windows(3).filter(|three| three[2].1 > three[0].1.max(three[1].1)).map(|three| three[2].0);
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

    /// The steps to keep, and how many had tensor rows.
    fn select(self) -> (BTreeSet<u64>, usize) {
        let rows: u64 = self.tallies.values().map(|tally| tally.rows).sum();
        let budget = budget(self.ranks.len() as u64);
        if rows <= budget {
            return (self.tallies.keys().copied().collect(), self.tallies.len());
        }
        let steps: Vec<u64> = self.tallies.keys().copied().collect();
        let room = ((steps.len() as f64 * budget as f64 / rows as f64) as usize).max(32);
        let around = |step: u64| {
            let at = steps.partition_point(|own| *own < step);
            &steps[at.saturating_sub(1)..steps.len().min(at + 2)]
        };
        let ends = steps.iter().take(room / 8).chain(steps.iter().rev().take(room / 8));
        // In pairs, so that optimizers that take turns are both seen.
        let regular = steps.chunks(2).step_by(steps.len().div_ceil(room * 5 / 8)).flatten();
        let spoilt = self.spoilt.values().flat_map(|steps| steps.difference(&self.skipped).take(SPOILT_STEPS)).copied();
        let events = spoilt.chain(self.onsets()).chain(self.spikes().into_iter().take(room / 24)).flat_map(around);
        (ends.chain(regular).chain(events).copied().collect(), steps.len())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn survey(steps: u64, rows_of_a_step: u64) -> Survey {
        let losses = (0..steps).map(|step| (step, if step == 4321 { 9.0 } else { 1.0 })).collect();
        Survey {
            tallies: (0..steps).map(|step| (step, Tally { rows: rows_of_a_step, void: 0 })).collect(),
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
