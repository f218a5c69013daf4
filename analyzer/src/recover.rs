//! Copies what is sound of a trace into plain Parquet, and counts the rest.

use std::collections::BTreeSet;
use std::path::Path;

use anyhow::{Context, Result, bail};
use traintape_schemas::{Kind, Row, detail, name};

use crate::load::{Lost, Traces};
use crate::write::{Draft, TraceCopy, damage};

#[derive(Default)]
pub struct Recovery {
    pub rows: u64,
    /// Those that have any row.
    pub steps: BTreeSet<u64>,
    pub lost: Lost,
    /// The rows that the recorder says that it gave up.
    pub dropped_rows: u64,
    /// The rows of kinds that this version does not know.
    pub foreign_rows: u64,
    pub has_ended: bool,
    pub was_journal: bool,
}

impl Recovery {
    fn count(&mut self, row: &Row) {
        self.rows += 1;
        if !row.kind.is_description() && self.steps.last() != Some(&row.step) {
            self.steps.insert(row.step);
        }
        let text = row.detail.as_deref().unwrap_or_default();
        let dropped = match (row.kind, &*row.name) {
            (Kind::Run, name::END) => {
                self.has_ended = true;
                serde_json::from_str(text).map(|end: detail::End| end.dropped_rows)
            }
            (Kind::Run, name::DROPPED) => serde_json::from_str(text).map(|dropped: detail::Dropped| dropped.rows),
            _ => return,
        };
        self.dropped_rows = self.dropped_rows.max(dropped.unwrap_or(0));
    }
}

pub fn recover(traces: &Traces, output: &Path) -> Result<Recovery> {
    let [trace] = &traces.files[..] else {
        bail!("that holds {} traces; recover one file at a time", traces.files.len());
    };
    let mut draft = Draft::new(output, std::slice::from_ref(&trace.origin))?;
    let failure = draft.failure();
    let mut copy = TraceCopy::new(draft.file(), trace).context(failure.clone())?;
    let mut recovery = Recovery { was_journal: trace.is_journal, ..Recovery::default() };
    recovery.lost = trace.rows(
        |_, _| true,
        |run, rank, row| {
            recovery.count(&row);
            copy.push(run, rank, row).with_context(|| failure.clone())
        },
    )?;
    if copy.finish(damage(&recovery.lost)).context(failure)?.is_none() {
        bail!("{}: none of its rows is a trace's, so there is nothing to recover", trace.path.display());
    }
    recovery.foreign_rows = trace.rows.saturating_sub(recovery.rows + recovery.lost.damaged_rows);
    draft.publish().map(|()| recovery)
}
