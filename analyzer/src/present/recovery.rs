//! What `analyze recover` saved, and what it could not.

use std::path::Path;

use super::text::labelled;
use crate::model::gaps;
use crate::support::words::{Bytes, counted, listed, printable, span, spans};
use crate::trace::recover::Recovery;

pub fn recovery(recovery: &Recovery, output: &Path) -> String {
    let rows = |count: u64| counted(count as usize, "row");
    let steps = recovery.steps.first().zip(recovery.steps.last());
    let steps = steps.map_or("no step".into(), |(first, last)| span(*first, *last));
    let gaps = gaps(recovery.steps.range(..=recovery.sparse_from.unwrap_or(u64::MAX)).copied());
    let unfinished = "the run did not end, so its last seconds never reached the file";
    let losses = [
        (!gaps.is_empty()).then(|| format!("every row of {}", spans(&gaps))),
        (recovery.lost.cut_bytes > 0)
            .then(|| format!("{} at the end, which were cut off", Bytes(recovery.lost.cut_bytes))),
        (recovery.dropped_rows() > 0)
            .then(|| format!("{} that the disk or the device did not deliver", rows(recovery.dropped_rows()))),
        (!recovery.incomplete_columns.is_empty()).then(|| {
            let columns = listed(&recovery.incomplete_columns);
            format!("values of {columns}, which cannot be decoded, or have another type in each file")
        }),
    ];
    let mut lines =
        vec![format!("recovered {}, of {steps}, to {}", rows(recovery.rows), printable(&output.display().to_string()))];
    lines.extend(
        recovery.damage.iter().cloned().chain(losses.into_iter().flatten()).map(|loss| labelled("lost", &loss)),
    );
    lines.extend((lines.len() == 1).then(|| labelled("lost", "nothing that was written")));
    lines.extend((recovery.was_journal && !recovery.has_ended).then(|| labelled("end", unfinished)));
    lines.join("\n") + "\n"
}
