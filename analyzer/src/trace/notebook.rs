//! What a bundle holds in place of the private file: counts that follow from the samples, and the verdicts of
//! rules that need exact numbers.
//!
//! Judging a run gives these notes along with the findings. A run that has lost its exact numbers is judged with them.

use std::collections::BTreeMap;

use serde_json::Value;
use traintape_schemas::detail::{Counts, Found, Verdict};
use traintape_schemas::{Kind, Row, name};

/// What a note is about.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Subject {
    /// The id of the trace that the run ends with. One trace ends several runs if it has ranks, or was rolled back.
    pub trace: u64,
    pub rank: u32,
    /// The run's first and last step.
    pub steps: (u64, u64),
    /// What was counted, or the rule that judged.
    pub topic: String,
}

#[derive(Clone, Debug)]
pub struct NotedVerdict {
    pub findings: Vec<Found>,
    /// Whether the rounded numbers lead to another verdict, so that a bundle must store this one.
    pub is_needed: bool,
}

#[derive(Clone, Debug, Default)]
pub struct Notebook {
    pub counts: BTreeMap<Subject, Value>,
    pub verdicts: BTreeMap<Subject, NotedVerdict>,
}

impl Notebook {
    pub fn holds(kind: Kind, name: &str) -> bool {
        kind == Kind::Run && [name::COUNTS, name::VERDICT].contains(&name)
    }

    /// Takes in a row that it [holds](Self::holds).
    pub fn read(&mut self, trace: u64, rank: u32, name: &str, detail: &str) {
        let subject = |steps, topic| Subject { trace, rank, steps, topic };
        if name == name::COUNTS {
            let stored = serde_json::from_str(detail).ok();
            self.counts.extend(stored.map(|Counts { of, steps, counts }| (subject(steps, of), counts)));
        } else if let Ok(Verdict { rule, steps, findings }) = serde_json::from_str(detail) {
            self.verdicts.insert(subject(steps, rule), NotedVerdict { findings, is_needed: true });
        }
    }

    /// The rows for a bundle's copy of a trace, each with its rank.
    pub fn rows(&self, trace: u64) -> impl Iterator<Item = (u32, Row)> {
        let counts = self.counts.iter().map(|(subject, counts)| {
            let detail = Counts { of: subject.topic.clone(), steps: subject.steps, counts: counts.clone() };
            (subject, Row::new(Kind::Run, name::COUNTS).with_detail(&detail))
        });
        let verdicts = self.verdicts.iter().filter(|(_, verdict)| verdict.is_needed).map(|(subject, verdict)| {
            let (rule, findings) = (subject.topic.clone(), verdict.findings.clone());
            let detail = Verdict { rule, steps: subject.steps, findings };
            (subject, Row::new(Kind::Run, name::VERDICT).with_detail(&detail))
        });
        counts.chain(verdicts).filter(move |(subject, _)| subject.trace == trace).map(|(own, row)| (own.rank, row))
    }

    /// Where both have a note on one subject, the `later` one stays.
    pub fn merge(&mut self, later: Self) {
        self.counts.extend(later.counts);
        self.verdicts.extend(later.verdicts);
    }
}
