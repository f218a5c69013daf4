//! One run's part of a [`Notebook`].

use std::cell::RefCell;
use std::sync::Arc;

use serde::Serialize;
use serde::de::DeserializeOwned;
use traintape_schemas::detail::Found;

use crate::trace::{Notebook, NotedVerdict, Subject};

/// What was noted down when the run was judged with all its numbers. Empty for a trace as it was recorded.
#[derive(Clone, Debug, Default)]
pub struct Notes {
    pub notebook: Arc<Notebook>,
    /// The run, with no topic.
    pub subject: Subject,
    /// Whether the run has its samples' fingerprints.
    pub has_samples: bool,
}

impl Notes {
    pub fn subject(&self, topic: &str) -> Subject {
        Subject { topic: topic.into(), ..self.subject }
    }

    /// The verdict that counts when a rule has `found` something: the noted one if there is one.
    /// Also returns whether that overrules the rule.
    pub fn verdict(&self, rule: &str, found: Vec<Found>) -> (NotedVerdict, bool) {
        let Some(noted) = self.notebook.verdicts.get(&self.subject(rule)) else {
            return (NotedVerdict { findings: found, is_needed: false }, false);
        };
        let gist = |found: &[Found]| {
            Vec::from_iter(found.iter().map(|own| (own.severity.clone(), own.places.first().cloned())))
        };
        let differs = gist(&noted.findings) != gist(&found);
        (NotedVerdict { findings: noted.findings.clone(), is_needed: noted.is_needed || differs }, differs)
    }
}

/// Gives the counts that follow from a run's samples, and keeps those that it gave.
pub struct SampleCounts<'a> {
    notes: &'a Notes,
    given: RefCell<Notebook>,
}

impl<'a> SampleCounts<'a> {
    pub fn new(notes: &'a Notes) -> Self {
        Self { notes, given: RefCell::default() }
    }

    /// What `count` finds in the samples' fingerprints; or without those, what it found where they were.
    pub fn get<T: Serialize + DeserializeOwned>(&self, topic: &str, count: impl FnOnce() -> T) -> Option<T> {
        let subject = self.notes.subject(topic);
        let counts = match self.notes.has_samples {
            true => count(),
            false => T::deserialize(self.notes.notebook.counts.get(&subject)?).ok()?,
        };
        self.given.borrow_mut().counts.extend(serde_json::to_value(&counts).map(|value| (subject, value)));
        Some(counts)
    }

    /// What was noted of a topic, or else what `find` gives. That is noted, unless it `is_usual`.
    pub fn noted_or<T>(&self, topic: &str, find: impl FnOnce() -> T, is_usual: fn(&T) -> bool) -> T
    where
        T: Serialize + DeserializeOwned,
    {
        let subject = self.notes.subject(topic);
        let noted = self.notes.notebook.counts.get(&subject).and_then(|noted| T::deserialize(noted).ok());
        let found = noted.unwrap_or_else(find);
        if !is_usual(&found) {
            self.given.borrow_mut().counts.extend(serde_json::to_value(&found).map(|value| (subject, value)));
        }
        found
    }

    pub fn into_notebook(self) -> Notebook {
        self.given.into_inner()
    }
}
