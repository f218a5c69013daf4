//! A report's first line, which answers the question that the reader came with.

use traintape_schemas::detail::End;

use super::ending;
use crate::finding::{Finding, Severity};
use crate::report::Report;
use crate::run::{Ending, is_failure};
use crate::summary::Summary;
use crate::words::{counted, spans};

pub enum Verdict<'a> {
    Fault(&'a Finding),
    /// The words to stress, and the rest of the line, which may hold a trace's names.
    Unsure(&'static str, String),
    Healthy(&'static str, String),
}

/// Whoever presses Ctrl-C knows why the run ended.
fn is_interrupt(end: &End) -> bool {
    end.exception.as_deref() == Some("KeyboardInterrupt") || end.signal.as_deref() == Some("SIGINT")
}

/// The exception that was the run's first failure. A rank without an end may have failed before it.
fn crash(endings: &[Ending]) -> Option<String> {
    let (first, end) = endings.iter().find_map(|ending| Some((ending, ending.end.as_ref()?)))?;
    let exception = ending::exception(end).filter(|_| !is_interrupt(end))?;
    Some(match endings {
        [_] => exception,
        [killed @ Ending { end: None, .. }, ..] => {
            format!("{} did not end, and {} raised {exception}", ending::ranks(killed), ending::ranks(first))
        }
        _ => format!("{exception} on {}", ending::ranks(first)),
    })
}

/// What cut the run short, other than a crash.
fn stop(endings: &[Ending]) -> Option<String> {
    let first = endings.first()?;
    let who = if endings.len() > 1 { ending::ranks(first) } else { "the run".into() };
    let Some(end) = &first.end else {
        return Some(if endings.len() > 1 { who + " did not end" } else { who + " was killed, or is still going" });
    };
    ending::cause(end).filter(|_| is_failure(end) && !is_interrupt(end)).map(|cause| format!("{who} ended by {cause}"))
}

/// What may hide a fault.
fn hole(run: &Summary) -> Option<String> {
    if run.is_damaged {
        Some("parts of the trace are damaged".into())
    } else if !run.gaps.is_empty() {
        Some(format!("the trace lacks {}", spans(&run.gaps)))
    } else {
        (run.dropped_rows > 0).then(|| format!("the trace lacks {}", counted(run.dropped_rows as usize, "row")))
    }
}

impl<'a> Verdict<'a> {
    pub fn of(report: &'a Report) -> Self {
        if let Some(cause) = report.findings.first().filter(|finding| finding.severity > Severity::Note) {
            return Self::Fault(cause);
        }
        let (run, steps) = (&report.run, counted(report.run.steps_held() as usize, "step"));
        if let Some(crash) = crash(&run.endings) {
            return Self::Unsure("the run crashed", format!(": {crash}; no fault found in its {steps}"));
        }
        let doubts: Vec<_> = [hole(run), stop(&run.endings)].into_iter().flatten().collect();
        let further: String = doubts.iter().map(|doubt| format!(", and {doubt}")).collect();
        if run.steps == 0 {
            Self::Unsure("nothing to judge", format!(": the trace holds no training step{further}"))
        } else if report.not_checked.len() * 2 > report.rules {
            Self::Unsure("no fault found", format!(", but most rules could not be checked{further}"))
        } else if doubts.is_empty() {
            Self::Healthy("no fault found", format!(" in {steps}"))
        } else {
            Self::Unsure("no fault found", format!(" in {steps}, but {}", doubts.join(", and ")))
        }
    }
}
