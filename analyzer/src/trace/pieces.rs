//! Puts the pieces of a resumed run in order, and decides which steps of each count.

use std::collections::{BTreeMap, BTreeSet};

use super::{Trace, widened};
use crate::support::remark::Remark;
use crate::support::words::{listed, span};

/// By the time at which each began, since a run may go back to an earlier checkpoint; else by their first steps.
pub fn put_in_order(traces: &mut [Trace]) {
    traces.sort_by_key(|trace| (trace.outline.first_step(), trace.modified));
    if attempts(traces).len() > 1 && traces.iter().all(|trace| trace.outline.time().is_some()) {
        let time = |trace: &Trace| trace.outline.time().unwrap_or_default();
        traces.sort_by(|left, right| time(left).total_cmp(&time(right)));
    }
}

/// Keeps the fullest of several copies of a recording, which would pass for a run that was resumed.
pub fn drop_copies(traces: &mut Vec<Trace>) -> Option<Remark> {
    let (mut kept, mut copies) = (Vec::<Trace>::new(), Vec::new());
    for mut trace in traces.drain(..) {
        match kept.iter_mut().find(|known| known.outline.is_of_the_same_recording(&trace.outline)) {
            Some(known) => {
                if (trace.rows, trace.modified) > (known.rows, known.modified) {
                    std::mem::swap(known, &mut trace);
                }
                copies.push(trace.file_name());
            }
            None => kept.push(trace),
        }
    }
    *traces = kept;
    let words = |files: &str| format!("{files}, because the same recording is in another file");
    (!copies.is_empty()).then(|| Remark::naming(&listed(copies), "a copy", words))
}

/// Splits traces that are in order wherever the job was started again, so that no rank is twice in an attempt.
pub fn attempts(traces: &[Trace]) -> Vec<&[Trace]> {
    let (mut attempts, mut first, mut ranks) = (Vec::new(), 0, BTreeSet::new());
    for (at, trace) in traces.iter().enumerate() {
        if trace.outline.ranks.keys().any(|rank| ranks.contains(rank)) {
            attempts.push(&traces[first..at]);
            (first, ranks) = (at, BTreeSet::new());
        }
        ranks.extend(trace.outline.ranks.keys().copied());
    }
    attempts.push(&traces[first..]);
    attempts
}

/// Numbers each rank's pieces, and ends each piece where a later one begins.
pub fn hand_over(traces: &mut [Trace]) {
    let mut counts = BTreeMap::<u32, u64>::new();
    for trace in traces.iter_mut() {
        let numbered = |&rank: &u32| (rank, *counts.entry(rank).and_modify(|number| *number += 1).or_default());
        trace.piece_numbers = trace.outline.ranks.keys().map(numbered).collect();
    }
    let mut next_starts = BTreeMap::<u32, u64>::new();
    for trace in traces.iter_mut().rev() {
        trace.ends.clear();
        for (&rank, own) in &trace.outline.ranks {
            let end = next_starts.get(&rank).copied();
            trace.ends.extend(end.map(|end| (rank, end)));
            next_starts.insert(rank, end.map_or(own.first_step, |end| end.min(own.first_step)));
        }
    }
}

/// The first and the last step of these pieces that later ones replaced.
pub fn discarded_steps(traces: &[Trace]) -> Option<(u64, u64)> {
    let of_a_trace = |trace: &Trace| -> Vec<u64> {
        let ranks = trace.ends.iter().filter_map(|(rank, end)| Some((*end, trace.outline.ranks.get(rank)?)));
        ranks
            .filter(|(end, own)| *end <= own.last_step)
            .flat_map(|(end, own)| [end.max(own.first_step), own.last_step])
            .collect()
    };
    traces.iter().flat_map(of_a_trace).fold(None, widened)
}

pub fn remark_on_discarded_steps(traces: &[Trace]) -> Option<Remark> {
    let (first, last) = discarded_steps(traces)?;
    let cut = || traces.iter().filter(|trace| discarded_steps(std::slice::from_ref(trace)).is_some());
    let files: BTreeSet<_> = cut().map(Trace::file_name).collect();
    let resumed: BTreeSet<_> = cut().flat_map(|trace| trace.ends.values().copied()).collect();
    let (steps, resumed) = (span(first, last), listed(resumed.into_iter().map(|step| span(step, step))));
    let words = |files: &str| format!("{steps}{files}, discarded when the run resumed from {resumed}");
    Some(Remark::naming(&format!(" of {}", listed(files)), "", words))
}
