//! A report's first line, which answers the question that the reader came with.

use crate::finding::{Finding, Severity};
use crate::report::Report;
use crate::words::counted;

pub enum Verdict<'a> {
    Fault(&'a Finding),
    /// The words to stress, and the rest of the line.
    Unsure(&'static str, String),
    Healthy(&'static str, String),
}

impl<'a> Verdict<'a> {
    pub fn of(report: &'a Report) -> Self {
        let steps = report.run.steps.saturating_sub(report.run.first_step);
        match report.findings.first().filter(|finding| finding.severity > Severity::Note) {
            Some(cause) => Self::Fault(cause),
            None if report.run.steps == 0 => {
                Self::Unsure("nothing to judge", ": the trace holds no training step".into())
            }
            None if report.not_checked.len() * 2 > report.rules => {
                Self::Unsure("no fault found", ", but most rules could not be checked".into())
            }
            None => Self::Healthy("no fault found", format!(" in {}", counted(steps as usize, "step"))),
        }
    }
}
