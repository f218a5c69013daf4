//! What a bundle holds in place of the private file: counts that follow from the samples, and the verdicts of
//! rules that need exact numbers.
//!
//! They are noted down whenever a run is judged with all its numbers, and looked up when it is judged without.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use serde_json::Value;
use traintape_schemas::detail::{Counts, Found, Verdict};
use traintape_schemas::{Kind, Row, name};

/// A rank, the first and the last step of its run, and what was counted or which rule judged.
pub type Subject = (u32, (u64, u64), String);

#[derive(Debug, Default)]
struct Entries {
    counts: BTreeMap<Subject, Value>,
    /// Each with whether the rounded numbers lead to another, so that it must be stored.
    verdicts: BTreeMap<Subject, (Vec<Found>, bool)>,
}

/// The notes on the runs that end with one trace. There are several where it has ranks, or was rolled back.
#[derive(Clone, Debug, Default)]
pub struct Notebook(Arc<Mutex<Entries>>);

impl Notebook {
    fn entries(&self) -> MutexGuard<'_, Entries> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn holds(kind: Kind, name: &str) -> bool {
        kind == Kind::Run && [name::COUNTS, name::VERDICT].contains(&name)
    }

    /// Takes in a row that it [holds](Self::holds).
    pub fn read(&self, rank: u32, name: &str, detail: &str) {
        if name == name::COUNTS {
            let stored = serde_json::from_str(detail).ok();
            self.entries().counts.extend(stored.map(|Counts { of, steps, counts }| ((rank, steps, of), counts)));
        } else if let Ok(Verdict { rule, steps, findings }) = serde_json::from_str(detail) {
            self.entries().verdicts.insert((rank, steps, rule), (findings, true));
        }
    }

    /// The rows for a bundle, each with its rank.
    pub fn rows(&self) -> Vec<(u32, Row)> {
        let entries = self.entries();
        let counts = entries.counts.clone().into_iter().map(|((rank, steps, of), counts)| {
            (rank, Row::new(Kind::Run, name::COUNTS).with_detail(&Counts { of, steps, counts }))
        });
        let verdicts = entries.verdicts.clone().into_iter().filter(|(_, (_, is_needed))| *is_needed);
        let verdicts = verdicts.map(|((rank, steps, rule), (findings, _))| {
            (rank, Row::new(Kind::Run, name::VERDICT).with_detail(&Verdict { rule, steps, findings }))
        });
        counts.chain(verdicts).collect()
    }

    pub fn counts(&self, subject: &Subject) -> Option<Value> {
        self.entries().counts.get(subject).cloned()
    }

    pub fn note_counts(&self, subject: Subject, counts: Value) {
        self.entries().counts.insert(subject, counts);
    }

    /// Takes what a rule has `found`, in a run that `is_posted` or that has all its numbers. Returns what the rule
    /// found with all numbers, if that is something else.
    pub fn overruling(&self, subject: Subject, found: Vec<Found>, is_posted: bool) -> Option<Vec<Found>> {
        let gist = |found: &[Found]| {
            Vec::from_iter(found.iter().map(|own| (own.severity.clone(), own.places.first().cloned())))
        };
        let mut entries = self.entries();
        match entries.verdicts.get_mut(&subject) {
            Some((known, is_needed)) if is_posted || *is_needed => {
                let differs = gist(known) != gist(&found);
                *is_needed |= differs;
                differs.then(|| known.clone())
            }
            _ => {
                entries.verdicts.insert(subject, (found, false));
                None
            }
        }
    }
}
