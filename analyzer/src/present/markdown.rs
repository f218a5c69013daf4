//! The report as the text of an issue.

use super::overview::{overview, provenance};
use super::verdict::Verdict;
use crate::diagnose::finding::Finding;
use crate::diagnose::report::Report;
use crate::present::plot::Picture;
use crate::support::words::{counted, printable};

/// Invisible. GitHub looks for mentions, references and addresses after it has undone the escapes.
const WORD_JOINER: &str = "&#8288;";

fn escape(text: &str) -> String {
    let letters: Vec<char> = printable(text).chars().collect();
    let mut escaped = String::new();
    for (at, &letter) in letters.iter().enumerate() {
        let (before, next) = (&letters[..at], letters.get(at + 1).copied().unwrap_or(' '));
        let is_after_www = || before.len() >= 3 && before[at - 3..].iter().all(|own| matches!(own, 'w' | 'W'));
        match letter {
            '<' => escaped += "&lt;",
            '>' => escaped += "&gt;",
            '&' => escaped += "&amp;",
            '\\' | '`' | '*' | '[' | ']' | '|' | '~' | '$' => escaped.extend(['\\', letter]),
            // Within a word it opens no emphasis, and names stay as they can be searched for.
            '_' if !before.last().is_some_and(|own| own.is_alphanumeric()) => escaped += "\\_",
            '@' | '#' => escaped += &format!("\\{letter}{WORD_JOINER}"),
            ':' if next != ' ' => escaped += &format!(":{WORD_JOINER}"),
            '.' if is_after_www() => escaped += &format!("{WORD_JOINER}."),
            // At the start of an item, these would begin a list or a rule.
            '-' | '+' if at == 0 => escaped.extend(['\\', letter]),
            '.' | ')' if next == ' ' && before.iter().all(char::is_ascii_digit) => escaped.extend(['\\', letter]),
            ' ' if at == 0 => escaped += "&#32;",
            _ => escaped.push(letter),
        }
    }
    escaped
}

fn title(finding: &Finding) -> String {
    format!("**{}[{}]**: {}", finding.severity, finding.rule, escape(&finding.message[0]))
}

fn finding_lines(finding: &Finding) -> Vec<String> {
    if finding.caused_by.is_some() {
        return vec![format!("- led to {}", title(finding))];
    }
    let evidence = finding.message[1..].iter().map(|line| format!("- {}", escape(line)));
    let hint = format!("- **hint**: {}", escape(&finding.hint));
    [String::new(), title(finding), String::new()].into_iter().chain(evidence).chain([hint]).collect()
}

/// It shows the `pictures`, which must lie in `plots/` beside it.
pub fn markdown(report: &Report, pictures: &[Picture]) -> String {
    let first_line = match Verdict::of(report) {
        Verdict::Fault(cause) => title(cause),
        Verdict::Unsure(words, rest) | Verdict::Healthy(words, rest) => {
            let space = if rest.starts_with(' ') { " " } else { "" };
            format!("**{words}**{space}{}", escape(rest.trim_start()))
        }
    };
    let mut lines = vec![first_line, String::new(), "| Run | |".into(), "|---|---|".into()];
    let summary = overview(&report.run, |remark| &remark.public).into_iter().chain(provenance(&report.run));
    lines.extend(summary.map(|(label, value)| format!("| {label} | {} |", escape(&value))));
    if !report.findings.is_empty() {
        lines.extend([String::new(), "### Findings".into()]);
        lines.extend(report.findings.iter().flat_map(finding_lines));
    }
    if !report.not_checked.is_empty() {
        let count = counted(report.not_checked.len(), "rule");
        lines.push(format!("\n<details><summary>Not checked: {count}</summary>\n"));
        lines.extend(
            report.unchecked().iter().map(|(reason, rules)| format!("- {}: {}", rules.join(", "), escape(reason))),
        );
        lines.push("\n</details>".into());
    }
    lines.extend((!pictures.is_empty()).then(|| "\n### Plots".into()));
    lines.extend(pictures.iter().map(|picture| format!("\n![{}](plots/{})", picture.name, picture.file_name())));
    lines.join("\n") + "\n"
}

#[cfg(test)]
mod tests {
    use super::escape;

    #[test]
    fn ordinary_names_stay_as_they_are() {
        let text = "layers.0.self_attn.in_proj_weight: 1e-3 (kaiming_normal_)";
        assert_eq!(escape(text), text);
    }

    #[test]
    fn nobody_is_mentioned_and_nothing_is_linked() {
        assert_eq!(escape("@a #1 http://b www.c"), "\\@&#8288;a \\#&#8288;1 http:&#8288;//b www&#8288;.c");
    }
}
