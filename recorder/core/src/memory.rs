//! The process's resident memory.

use std::time::{Duration, Instant};

/// Asking the system takes longer than measuring a small model, so steps this close share an answer.
const FRESH: Duration = Duration::from_millis(50);

#[derive(Default)]
pub(crate) struct Memory(Option<(Instant, Option<f64>)>);

impl Memory {
    pub fn resident_bytes(&mut self) -> Option<f64> {
        self.0.take_if(|(asked, _)| asked.elapsed() > FRESH);
        let ask = || (Instant::now(), memory_stats::memory_stats().map(|memory| memory.physical_mem as f64));
        self.0.get_or_insert_with(ask).1
    }
}
