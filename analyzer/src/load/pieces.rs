//! Puts the pieces of a resumed run in order, and decides which steps of each count.

use std::collections::{BTreeMap, BTreeSet};

use traintape_schemas::{Kind, Row, column, detail, name};

use super::table::Table;
use super::{Error, Problem, Trace, limits};
use crate::progress::Progress;
use crate::run::widened;
use crate::words::{listed, span};

/// Which run a trace is of, and which part of it.
#[derive(Default)]
pub struct Outline {
    pub run: Option<String>,
    /// By rank.
    first_steps: BTreeMap<u32, u64>,
    last_step: u64,
    /// When its recording began, if it tells.
    time: Option<f64>,
}

impl Outline {
    fn note(&mut self, rank: u32, step: u64) {
        self.first_steps.entry(rank).and_modify(|first| *first = step.min(*first)).or_insert(step);
        self.last_step = self.last_step.max(step);
    }

    fn of_table(table: Table) -> Self {
        let (mut outline, mut noted) = (Self::default(), None);
        for (row, step, _) in table.keys() {
            let key = (table.rank(row), step);
            if noted.replace(key) != Some(key) {
                outline.run = outline.run.take().or_else(|| table.run(row).map(Into::into));
                outline.note(key.0, step);
            }
        }
        outline
    }

    pub fn of(trace: &Trace, progress: &Progress) -> Result<Self, Error> {
        let mut outline = Self::default();
        let add = |part: Self| {
            outline.run = outline.run.take().or(part.run);
            part.first_steps.into_iter().for_each(|(rank, step)| outline.note(rank, step));
            outline.last_step = outline.last_step.max(part.last_step);
            limits::RANKS.check(outline.first_steps.len()).map_err(|problem| trace.error(problem))
        };
        trace.scan(&[column::RUN, column::RANK, column::STEP, column::KIND], None, progress, Self::of_table, add)?;
        if outline.first_steps.is_empty() { Err(trace.error(Problem::NoRows)) } else { Ok(outline) }
    }

    fn read_time(&mut self, trace: &Trace) -> Result<(), Error> {
        let visit = |_: &str, _, row: Row| {
            let start = row.detail.filter(|_| &*row.name == name::START);
            self.time = self.time.or_else(|| serde_json::from_str::<detail::Start>(&start?).ok()?.time);
            Ok(())
        };
        trace.rows(|_, kind| kind == Kind::Run, visit).map(drop)
    }
}

/// By the time at which each began, since a run may go back to an earlier checkpoint; else by their first steps.
pub fn put_in_order(traces: &mut [(Trace, Outline)]) -> Result<(), Error> {
    traces.sort_by_key(|(trace, outline)| (outline.first_steps.values().min().copied(), trace.modified));
    let mut ranks = BTreeSet::new();
    if traces.iter().flat_map(|(_, outline)| outline.first_steps.keys()).all(|rank| ranks.insert(*rank)) {
        return Ok(()); // No rank has several pieces.
    }
    traces.iter_mut().try_for_each(|(trace, outline)| outline.read_time(trace))?;
    if traces.iter().all(|(_, outline)| outline.time.is_some()) {
        let time = |(_, outline): &(Trace, Outline)| outline.time.unwrap_or_default();
        traces.sort_by(|left, right| time(left).total_cmp(&time(right)));
    }
    Ok(())
}

/// Ends each piece where a later one begins. Returns a remark on the steps that this costs.
pub fn hand_over(traces: &mut [(Trace, Outline)]) -> Option<String> {
    let (mut next_starts, mut given_up, mut files) = (BTreeMap::<u32, u64>::new(), None, Vec::new());
    for (trace, outline) in traces.iter_mut().rev() {
        for (&rank, &first) in &outline.first_steps {
            let end = next_starts.get(&rank).copied();
            trace.ends.extend(end.map(|end| (rank, end)));
            next_starts.insert(rank, end.map_or(first, |end| end.min(first)));
            if let Some(end) = end.filter(|end| *end <= outline.last_step) {
                given_up = widened(widened(given_up, end.max(first)), outline.last_step);
                files.push(trace.file_name());
            }
        }
    }
    files.sort();
    files.dedup();
    given_up.map(|(first, last)| format!("{} of {}, which the run went back on", span(first, last), listed(files)))
}
