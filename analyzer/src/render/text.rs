//! The report for a terminal.

use anstyle::{AnsiColor, Style};

use super::overview::overview;
use crate::finding::{Finding, Severity};
use crate::report::Report;
use crate::words::{counted, printable};

const BOLD: Style = Style::new().bold();
const FAINT: Style = Style::new().dimmed();
const GOOD: Style = AnsiColor::Green.on_default().bold();

fn title(finding: &Finding) -> String {
    let colour = match finding.severity {
        Severity::Error => AnsiColor::Red,
        Severity::Warning => AnsiColor::Yellow,
        Severity::Note => AnsiColor::Cyan,
    };
    let style = colour.on_default().bold();
    format!("{style}{}[{}]{style:#}: {}", finding.severity, finding.rule, printable(&finding.message[0]))
}

/// The first line, which answers the question that the reader came with.
fn verdict(report: &Report) -> String {
    match report.findings.first().filter(|finding| finding.severity > Severity::Note) {
        Some(cause) => title(cause),
        None if report.run.steps == 0 => format!("{BOLD}nothing to judge{BOLD:#}: the trace holds no training step"),
        None if report.not_checked.len() * 2 > report.rules => {
            format!("{BOLD}no fault found{BOLD:#}, but most rules could not be checked")
        }
        None => format!(
            "{GOOD}no fault found{GOOD:#} in {}",
            counted((report.run.steps - report.run.first_step) as usize, "step")
        ),
    }
}

fn finding_lines(finding: &Finding) -> Vec<String> {
    if finding.caused_by.is_some() {
        return vec![format!("  {FAINT}led to{FAINT:#} {}", title(finding))];
    }
    let mut lines = vec![String::new(), title(finding)];
    lines.extend(finding.message[1..].iter().map(|line| format!("  {}", printable(line))));
    lines.push(format!("  {BOLD}hint{BOLD:#}: {}", printable(&finding.hint)));
    lines.extend(
        finding.plot.iter().map(|plot| format!("  {FAINT}plot{FAINT:#}: {}", printable(&plot.display().to_string()))),
    );
    lines
}

pub fn text(report: &Report) -> String {
    let mut lines = vec![verdict(report), String::new()];
    lines.extend(
        overview(&report.run).iter().map(|(label, value)| format!("  {FAINT}{label:15}{FAINT:#}{}", printable(value))),
    );
    lines.extend(report.findings.iter().flat_map(finding_lines));

    let mut by_reason: Vec<(&str, Vec<&str>)> = Vec::new();
    for skipped in &report.not_checked {
        match by_reason.iter_mut().find(|(reason, _)| *reason == skipped.reason) {
            Some((_, rules)) => rules.push(skipped.rule),
            None => by_reason.push((&skipped.reason, vec![skipped.rule])),
        }
    }
    if !by_reason.is_empty() {
        lines.extend([String::new(), format!("{FAINT}not checked:{FAINT:#}")]);
        lines.extend(
            by_reason
                .iter()
                .map(|(reason, rules)| format!("  {FAINT}{}: {}{FAINT:#}", rules.join(", "), printable(reason))),
        );
    }
    if let Some(folder) = report.plots.first().and_then(|plot| plot.parent()) {
        let folder = printable(&folder.join("").display().to_string());
        lines.extend([String::new(), format!("wrote {} to {folder}", counted(report.plots.len(), "plot"))]);
    }
    lines.join("\n") + "\n"
}
