//! From files to a [`Job`].

mod builder;
mod bundle;
mod datasets;
mod files;
mod folders;
mod limits;
mod outline;
mod parquet;
mod partitions;
mod parts;
mod pieces;
mod privacy;
mod problem;
mod recording;
pub mod recover;
mod rollbacks;
mod scan;
mod selection;
mod sniff;
mod source;
mod store;
mod table;
#[cfg(test)]
mod tests;
mod thrift;
mod untangle;
mod verbatim;
pub mod write;

use std::collections::{BTreeMap, BTreeSet};
use std::ops::RangeInclusive;
use std::path::PathBuf;

use traintape_schemas::{Kind, column, name};

pub use parts::Lost;
pub use problem::Error;
pub use recording::Trace;
pub use rollbacks::Rollback;
pub use table::Table;
pub use verbatim::is_a_recovered_copy;

use crate::model::{ALL_STEPS, Job, Notebook, Notes, Run, widened};
use crate::support::progress::Progress;
use crate::support::remark::Remark;
use crate::support::words::listed;
use builder::Builder;
use privacy::Lens;
use problem::Problem;
use selection::Selection;
use table::Record;

/// The traces of one run.
pub struct Traces {
    /// In the order in which they began.
    pub files: Vec<Trace>,
    /// The files that were left out, and why.
    pub skipped: Vec<Remark>,
    /// Every file on the disk that was opened, whether it is used or not.
    pub inputs: Vec<PathBuf>,
    /// Whether one of a table's part files is too damaged to be read.
    pub lacks_a_part: bool,
}

/// Sorts the rows of a run's traces by rank.
#[derive(Default)]
struct Ranks {
    builders: BTreeMap<u32, Builder>,
    /// Of each rank's last piece.
    notebooks: BTreeMap<u32, (u64, Notebook)>,
    id: Option<String>,
    /// The first and the last step, whether they are wanted or not.
    span: Option<(u64, u64)>,
    filled: BTreeSet<&'static str>,
}

impl Ranks {
    fn add(
        &mut self,
        trace: &Trace,
        table: &Table,
        piece: u64,
        lens: &mut Lens,
        is_wanted: impl Fn(&Record) -> bool,
    ) -> Result<(), Problem> {
        self.filled.extend(table.filled());
        for (row, step, kind) in table.keys() {
            let record = table.record(row, step, kind);
            self.span = widened(self.span, step);
            match (record.run, &self.id) {
                (Some(own), None) => self.id = Some(own.into()),
                (Some(own), Some(known)) if own != known => return Err(Problem::OtherRun(own.into(), known.clone())),
                _ => {}
            }
            if (kind, record.name) == (Kind::Run, name::END) && trace.ends.contains_key(&record.rank) {
                self.builders.entry(record.rank).or_default().add_earlier_end(&record);
            }
            if Notebook::holds(kind, record.name) {
                trace.notebook.read(record.rank, record.name, record.detail.unwrap_or_default());
            }
            if is_wanted(&record) {
                let is_adjusted = lens.concerns(record.rank, kind, record.name, record.point.order);
                let mut adjusted = is_adjusted.then(|| table.row(row, step, kind));
                adjusted.iter_mut().for_each(|adjusted| lens.apply(record.run, record.rank, adjusted));
                if self.notebooks.get(&record.rank).is_none_or(|(known, _)| *known != piece) {
                    self.notebooks.insert(record.rank, (piece, trace.notebook.clone()));
                }
                let record = adjusted.as_ref().map_or(record, |adjusted| record.adjusted_to(adjusted));
                self.builders.entry(record.rank).or_default().add(record, piece)?;
            }
        }
        limits::RANKS.check(self.builders.len())
    }
}

impl Traces {
    /// Opens the files of one run. Of a folder or a zip, that is the latest.
    pub fn open(paths: &[PathBuf]) -> Result<Self, Error> {
        files::of_one_run(paths)
    }

    fn rows(&self) -> u64 {
        self.files.iter().map(|trace| trace.rows).sum()
    }

    /// The format's columns that a file lacks, and statistics that its writer left empty beside others.
    fn absent_columns(&self, filled: &BTreeSet<&str>) -> Vec<&'static str> {
        let has_statistics = column::STATISTICS.iter().any(|name| filled.contains(name));
        let is_absent = |name: &&str| {
            let is_due = column::STATISTICS.contains(name) || column::COUNTS.contains(name);
            self.files.iter().any(|trace| !trace.has_column(name))
                || (is_due && has_statistics && !filled.contains(name))
        };
        column::ALL.into_iter().filter(is_absent).collect()
    }

    pub fn remark_on_discarded_steps(&self) -> Option<Remark> {
        pieces::remark_on_discarded_steps(&self.files)
    }

    pub fn load_all(&self) -> Result<Job, Error> {
        self.load(&ALL_STEPS, 0)
    }

    /// Loads the run from step `from` to the end of `steps`.
    pub fn load(&self, steps: &RangeInclusive<u64>, from: u64) -> Result<Job, Error> {
        let selection = Selection::of(self, steps)?;
        let choice = selection.as_ref().map(|kept| move |step, kind: Kind| !kind.is_of_a_tensor() || kept.has(step));
        let (mut skipped, mut is_damaged) = (self.skipped.clone(), self.lacks_a_part);
        skipped.extend(self.remark_on_discarded_steps());
        skipped.extend(selection.as_ref().and_then(Selection::remark).map(Remark::plain));
        let (mut ranks, progress) = (Ranks::default(), Progress::new("reading", self.rows()));
        let mut key = None;
        for (trace, piece) in self.files.iter().zip(0..) {
            let mut lens = Lens::of(trace, key);
            let is_wanted = |&Record { rank, kind, point, .. }: &Record| {
                let is_in_range = (from..=*steps.end()).contains(&point.step)
                    || kind == Kind::Run
                    || (kind.is_description() && point.step < from);
                is_in_range && !trace.is_superseded(rank, point.step)
            };
            let add = |table: Table| {
                ranks.add(trace, &table, piece, &mut lens, is_wanted).map_err(|problem| trace.error(problem))
            };
            let choice = choice.as_ref().map(|choice| choice as scan::Choice);
            let lost = trace.scan(&column::ALL, choice, &progress, |table| table, add)?;
            key = key.or(lens.key());
            is_damaged |= lost.damaged_bytes > 0;
            skipped.extend(lost.remarks);
        }
        skipped.dedup();
        let (first, last) = ranks.span.ok_or_else(|| self.files[0].error(Problem::NoRows))?;
        if first > *steps.end() || last < *steps.start() {
            return Err(self.files[0].error(Problem::NoSuchSteps(first, last)));
        }
        let (absent_columns, is_journal) =
            (self.absent_columns(&ranks.filled), self.files.iter().any(|trace| trace.is_journal));
        if !absent_columns.is_empty() {
            skipped
                .push(Remark::plain(format!("what needs a column that the trace lacks: {}", listed(&absent_columns))));
        }
        let finish = |(rank, builder): (u32, Builder)| {
            let run = builder.finish(*steps.end());
            let notes = Notes {
                notebook: ranks.notebooks.remove(&rank).unwrap_or_default().1,
                rank,
                steps: run.span.unwrap_or_default(),
                has_samples: run.passes.iter().flat_map(|pass| &pass.inputs).any(|tensor| !tensor.samples.is_empty()),
                is_posted: self.files[0].redactors.is_some(),
            };
            let (id, absent_columns) = (ranks.id.clone(), absent_columns.clone());
            Run { rank, id, is_journal, is_damaged, absent_columns, notes, ..run }
        };
        Ok(Job::new(ranks.builders.into_iter().map(finish).collect(), skipped))
    }
}
