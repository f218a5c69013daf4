//! One run's view of its trace's [`Notebook`].

use serde::Serialize;
use serde::de::DeserializeOwned;
use traintape_schemas::detail::Found;

use crate::trace::{Notebook, Subject};

/// The notes on one run.
#[derive(Clone, Debug, Default)]
pub struct Notes {
    pub notebook: Notebook,
    pub rank: u32,
    pub steps: (u64, u64),
    /// Whether the run has its samples' fingerprints.
    pub has_samples: bool,
    /// Whether it was loaded as it may be posted, after it was judged with all its numbers.
    pub is_posted: bool,
}

impl Notes {
    fn subject(&self, of: &str) -> Subject {
        (self.rank, self.steps, of.into())
    }

    /// What `count` finds in the samples' fingerprints; or without those, what it found where they were.
    pub fn counted<T: Serialize + DeserializeOwned>(&self, of: &str, count: impl FnOnce() -> T) -> Option<T> {
        if !self.has_samples {
            return serde_json::from_value(self.notebook.counts(&self.subject(of))?).ok();
        }
        let counts = count();
        if let Ok(value) = serde_json::to_value(&counts) {
            self.notebook.note_counts(self.subject(of), value);
        }
        Some(counts)
    }

    /// Takes what a rule has `found`. Returns what it found with all numbers, if that is something else.
    pub fn overruling(&self, rule: &str, found: Vec<Found>) -> Option<Vec<Found>> {
        self.notebook.overruling(self.subject(rule), found, self.is_posted)
    }
}
