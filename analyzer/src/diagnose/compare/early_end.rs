//! Which of two runs ended before its time, and why.

use serde::Serialize;

use super::SIDES;
use crate::diagnose::report::Report;
use crate::diagnose::rules::RuleId;
use crate::model::endings;
use crate::model::is_failure;
use crate::support::words::counted;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum EndReason {
    Crashed,
    /// By a signal or Ctrl-C.
    Stopped,
    /// It has no end: it was killed, or is still running.
    Unfinished,
    /// It was meant to be shorter.
    Finished,
}

#[derive(Debug, Serialize)]
pub struct EarlyEnd {
    /// `good` or `bad`.
    pub run: String,
    pub reason: EndReason,
    /// As in its summary, and in the other run's.
    pub steps: u64,
    pub other_steps: u64,
    pub message: String,
}

/// What the finding of a crash says after its subject.
fn crash(report: &Report) -> Option<&str> {
    let finding = report.findings.iter().find(|own| own.rule == RuleId::Crashed && own.is_alarm())?;
    Some(finding.message[0].trim_start_matches("the run "))
}

impl EarlyEnd {
    /// A run that crashed, unless both did so alike; or else the shorter one.
    pub fn of(reports: [&Report; 2]) -> Option<Self> {
        let (steps, crashes) = (reports.map(|report| report.run.steps), reports.map(crash));
        let side = match crashes {
            [None, Some(_)] => 1,
            [Some(_), None] => 0,
            _ if steps[0] != steps[1] => usize::from(steps[1] < steps[0]),
            [good, bad] => (good != bad).then_some(1)?,
        };
        let (name, taken) = (SIDES[side], counted(steps[side] as usize, "step"));
        let (reason, what) = match (crashes[side], reports[side].run.endings.first().map(|ending| &ending.end)) {
            (Some(crash), _) => (EndReason::Crashed, crash.into()),
            (_, Some(None)) => {
                (EndReason::Unfinished, format!("ends early, after {taken}: it was killed or is still running"))
            }
            (_, Some(Some(end))) if is_failure(end) => (
                EndReason::Stopped,
                format!("was stopped early by {}, after {taken}", endings::cause(end).unwrap_or_default()),
            ),
            _ => (EndReason::Finished, format!("finished earlier, after {taken}")),
        };
        let message = format!("{name} {what}");
        Some(Self { run: name.to_lowercase(), reason, steps: steps[side], other_steps: steps[1 - side], message })
    }
}
