//! What `analyze recover` saved, and what it could not.

use std::path::Path;

use super::overview::dropped_rows;
use super::table::labelled;
use crate::model::gaps;
use crate::support::words::{Bytes, counted, listed, printable, span, spans};
use crate::trace::recover::Recovery;

pub fn recovery(recovery: &Recovery, output: &Path) -> String {
    let steps = recovery.steps.first().zip(recovery.steps.last());
    let steps = steps.map_or("no steps".into(), |(first, last)| span(*first, *last));
    let gaps = gaps(recovery.steps.range(..=recovery.sparse_from.unwrap_or(u64::MAX)).copied());
    let losses = [
        (!gaps.is_empty()).then(|| format!("every row of {}", spans(&gaps))),
        (recovery.lost.cut_bytes > 0)
            .then(|| format!("{} at the end, which were cut off", Bytes(recovery.lost.cut_bytes))),
        (recovery.dropped_rows() > 0).then(|| dropped_rows(recovery.dropped_rows())),
        (!recovery.incomplete_columns.is_empty()).then(|| {
            let columns = listed(&recovery.incomplete_columns);
            format!("values of {columns}, which cannot be decoded or have different types in different files")
        }),
    ];
    let losses = recovery.damage.iter().cloned().chain(losses.into_iter().flatten());
    let mut details: Vec<_> = losses.map(|loss| ("lost", loss)).collect();
    if details.is_empty() {
        details.push(("lost", "nothing that had been written".into()));
    }
    if recovery.was_journal && !recovery.has_ended {
        details.push(("end", "the run did not finish, so its last few seconds were never written".into()));
    }
    let (rows, output) = (counted(recovery.rows as usize, "row"), printable(&output.display().to_string()));
    format!("recovered {rows} ({steps}) to {output}\n{}\n", labelled(&details).join("\n"))
}
