//! A resumed run as it stood before each rollback, with the steps that were then discarded.

use super::{Trace, Traces, pieces};

/// All rollbacks together read about this many rows of what went before them, beyond the piece just before each.
const ROWS_OF_HISTORY: u64 = 8_000_000;

pub struct Rollback {
    /// The run up to the end of the discarded steps.
    pub abandoned: Traces,
    /// The run that was kept, from the same piece on, to hold the other against.
    pub kept: Traces,
    pub first_step: u64,
    pub last_step: u64,
    /// The steps from which the run resumed afterwards, in order.
    pub resumed_from: Vec<u64>,
}

fn view(files: Vec<Trace>) -> Traces {
    Traces { files, skipped: Vec::new(), inputs: Vec::new(), lacks_a_part: false }
}

impl Traces {
    /// In the order in which they happened.
    pub fn rollbacks(&self) -> Vec<Rollback> {
        let attempts = pieces::attempts(&self.files);
        let first_step = |attempt: &&[Trace]| attempt.iter().map(|trace| trace.outline.first_step()).min().unwrap_or(0);
        let rollback = |at: usize| {
            let (first, last_step) = pieces::discarded_steps(attempts[at])?;
            let (mut from, mut rows, mut begins) = (at, 0, first_step(&attempts[at]));
            while from > 0 && (begins >= first_step(&attempts[at]) || rows < ROWS_OF_HISTORY / attempts.len() as u64) {
                from -= 1;
                rows += attempts[from].iter().map(|trace| trace.rows).sum::<u64>();
                begins = begins.min(first_step(&attempts[from]));
            }
            let mut abandoned = attempts[from..=at].concat();
            pieces::hand_over(&mut abandoned);
            let mut kept = attempts[from..].concat();
            kept.retain(|trace| trace.outline.first_step() <= last_step);
            let resumed_from = attempts[at + 1..].iter().map(first_step).collect();
            Some(Rollback { abandoned: view(abandoned), kept: view(kept), first_step: first, last_step, resumed_from })
        };
        (0..attempts.len()).filter_map(rollback).collect()
    }
}
