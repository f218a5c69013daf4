//! Copies what is sound of a trace into plain Parquet, and counts the rest.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use anyhow::{Context, Result, bail};
use traintape_schemas::{Kind, detail, name};

use crate::trace::write::{Draft, Output, TableCopy, damage};
use crate::trace::{Lost, Table, Traces};

#[derive(Default)]
pub struct Recovery {
    pub rows: u64,
    /// Those that have any row.
    pub steps: BTreeSet<u64>,
    pub lost: Lost,
    /// The user's own columns that lost values.
    pub incomplete_columns: Vec<String>,
    /// What the copy says of the original's damage.
    pub damage: Vec<String>,
    /// The step from which the recorder left whole steps out on purpose.
    pub sparse_from: Option<u64>,
    pub has_ended: bool,
    pub was_journal: bool,
    /// By rank, the rows that the recorder says that it dropped.
    dropped: BTreeMap<u32, u64>,
    /// The lowest rank, whose notes a report shows, with its first step and its run.
    first: Option<(u32, u64, Option<String>)>,
}

impl Recovery {
    pub fn dropped_rows(&self) -> u64 {
        self.dropped.values().fold(0, |sum, rows| sum.saturating_add(*rows))
    }

    fn count(&mut self, table: &Table) {
        self.rows += table.len() as u64;
        for (row, step, kind) in table.keys() {
            let rank = table.rank(row);
            if !kind.is_description() && self.steps.last() != Some(&step) {
                self.steps.insert(step);
            }
            if self.first.as_ref().is_none_or(|first| (rank, step) < (first.0, first.1)) {
                self.first = Some((rank, step, table.run(row).map(Into::into)));
            }
            if (kind, table.name(row)) == (Kind::Run, name::THINNED_SCALARS) {
                self.sparse_from = Some(self.sparse_from.unwrap_or(step).min(step));
            }
            let text = || table.record(row, step, kind).detail.unwrap_or_default();
            let dropped = match (kind, table.name(row)) {
                (Kind::Run, name::END) => {
                    self.has_ended = true;
                    serde_json::from_str(text()).map(|end: detail::End| end.dropped_rows)
                }
                (Kind::Run, name::DROPPED) => serde_json::from_str(text()).map(|dropped: detail::Dropped| dropped.rows),
                _ => continue,
            };
            let known = self.dropped.entry(rank).or_default();
            *known = dropped.unwrap_or(0).max(*known);
        }
    }
}

pub fn recover(traces: &Traces, output: &Path) -> Result<Recovery> {
    if !traces.fits_one_table() {
        bail!("these files of a resumed run have no `start` rows, so they cannot be joined; recover one at a time");
    }
    let mut draft = Draft::new(output, &traces.inputs)?;
    Output::RecoveredTrace.ensure_replaceable(output)?;
    let failure = draft.failure();
    let mut copy = TableCopy::new(draft.file(), traces).context(failure.clone())?;
    let was_journal = traces.files.iter().any(|trace| trace.is_journal);
    let mut recovery = Recovery { was_journal, ..Recovery::default() };
    recovery.lost = traces.read_verbatim(|table| {
        recovery.count(&table);
        copy.push(table).with_context(|| failure.clone())
    })?;
    let Some((rank, step, run)) = &recovery.first else {
        bail!("{}: it contains no rows of a trace, so there is nothing to recover", traces.files[0].path.display());
    };
    recovery.damage = damage(&recovery.lost, traces);
    for reason in recovery.damage.iter().cloned() {
        let note = serde_json::to_string(&detail::Unseen { signal: name::LEFT_OUT.into(), reason })?;
        copy.push(Table::of_note(run.as_deref(), *rank, *step, &note)?).context(failure.clone())?;
    }
    recovery.incomplete_columns = copy.finish().context(failure)?;
    draft.publish().map(|()| recovery)
}
