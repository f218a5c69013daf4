//! A report's first line, which answers the question that the reader came with.

use super::overview::exception;
use crate::finding::{Finding, Severity};
use crate::report::Report;
use crate::words::counted;

/// Whoever presses Ctrl-C knows why the run ended.
const INTERRUPT: &str = "KeyboardInterrupt";

pub enum Verdict<'a> {
    Fault(&'a Finding),
    /// The words to stress, and the rest of the line, which may hold a trace's names.
    Unsure(&'static str, String),
    Healthy(&'static str, String),
}

impl<'a> Verdict<'a> {
    pub fn of(report: &'a Report) -> Self {
        let run = &report.run;
        let steps = counted(run.steps.saturating_sub(run.first_step) as usize, "step");
        let crash = run.end.as_ref().filter(|end| end.exception.as_deref() != Some(INTERRUPT)).and_then(exception);
        let but = |doubt| Self::Unsure("no fault found", format!(" in {steps}, but {doubt}"));
        match (report.findings.first().filter(|finding| finding.severity > Severity::Note), crash) {
            (Some(cause), _) => Self::Fault(cause),
            (None, Some(crash)) => Self::Unsure("the run crashed", format!(": {crash}; no fault found in its {steps}")),
            _ if run.steps == 0 => Self::Unsure("nothing to judge", ": the trace holds no training step".into()),
            _ if report.not_checked.len() * 2 > report.rules => {
                Self::Unsure("no fault found", ", but most rules could not be checked".into())
            }
            _ if run.is_damaged => but("parts of the trace are damaged"),
            _ if !run.complete => but("the run was killed, or is still going"),
            _ => Self::Healthy("no fault found", format!(" in {steps}")),
        }
    }
}
