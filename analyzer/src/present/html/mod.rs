//! The report as one page that needs nothing beside it.

use base64::prelude::{BASE64_STANDARD, Engine};

use super::overview::{overview, provenance};
use super::verdict::Verdict;
use crate::diagnose::finding::Finding;
use crate::diagnose::report::Report;
use crate::diagnose::rules;
use crate::model::Run;
use crate::present::layer_table::{self, Layer};
use crate::present::plot::Picture;
use crate::support::words::{Count, Num, label, listed, printable, shape, span};

const STYLE: &str = include_str!("page.css");
const SCRIPT: &str = include_str!("page.js");
/// Whatever the page may come to hold, it fetches nothing.
const POLICY: &str = "default-src 'none'; img-src data:; style-src 'unsafe-inline'; script-src 'unsafe-inline'; \
                      base-uri 'none'; form-action 'none'";
/// A browser takes many seconds to lay out ten thousand rows. The others show as they are sorted or filtered for.
const MOST_SHOWN: u64 = 1000;
const COLUMNS: [(&str, bool); 11] = [
    ("#", true),
    ("Layer", false),
    ("Class", false),
    ("Output shape", false),
    ("Parameters", true),
    ("Output RMS", true),
    ("Weight norm", true),
    ("Gradient norm", true),
    ("Update ratio", true),
    ("First NaN/Inf", true),
    ("Named by", false),
];

fn inert(text: &str) -> String {
    let escapes = [('&', "&amp;"), ('<', "&lt;"), ('>', "&gt;"), ('"', "&quot;"), ('\'', "&#39;")];
    escapes.iter().fold(printable(text), |text, (letter, entity)| text.replace(*letter, entity))
}

fn items(lines: impl IntoIterator<Item = String>) -> String {
    let items: String = lines.into_iter().map(|line| format!("<li>{line}</li>\n")).collect();
    if items.is_empty() { items } else { format!("<ul>\n{items}</ul>\n") }
}

fn title(finding: &Finding) -> String {
    format!("<span class=\"tag {0}\">{0}[{1}]</span> {2}", finding.severity, finding.rule, inert(&finding.message[0]))
}

fn evidence(finding: &Finding) -> String {
    let lines = items(finding.message[1..].iter().map(|line| inert(line)));
    format!("{lines}<p><b>Hint:</b> {}</p>\n", inert(&finding.hint))
}

fn about(finding: &Finding) -> String {
    let Some(about) = rules::by_id(finding.rule).map(|rule| &rule.about) else { return String::new() };
    let remedies = items(about.remedies.iter().map(|remedy| inert(remedy)));
    let (meaning, method) = (inert(about.meaning), inert(about.method));
    format!("<details><summary>About this rule</summary><p>{meaning} {method}</p>\n{remedies}</details>\n")
}

/// A cause, with the symptoms that follow it.
fn card(findings: &[Finding], pictures: &[Picture]) -> String {
    let cause = &findings[0];
    let mut scope = vec![span(cause.first_step, cause.last_step)];
    scope.extend((!cause.places.is_empty()).then(|| inert(&listed(&cause.places))));
    let picture = cause.picture.as_ref().filter(|name| pictures.iter().any(|picture| picture.name == **name));
    scope.extend(picture.map(|name| format!("<a href=\"#plot-{name}\">see the plot</a>")));
    let symptom = |symptom: &Finding| {
        format!("<details><summary>Led to {}</summary>\n{}</details>\n", title(symptom), evidence(symptom))
    };
    format!(
        "<article class=\"{}\">\n<h3>{}</h3>\n<p class=\"faint\">{}</p>\n{}{}{}</article>\n",
        cause.severity,
        title(cause),
        scope.join(" · "),
        evidence(cause),
        findings[1..].iter().map(symptom).collect::<String>(),
        about(cause),
    )
}

fn findings(report: &Report, pictures: &[Picture]) -> String {
    let cards: String =
        report.findings.chunk_by(|_, next| next.caused_by.is_some()).map(|group| card(group, pictures)).collect();
    let summary = overview(&report.run, |remark| &remark.public).into_iter().chain(provenance(&report.run));
    let summary: String =
        summary.map(|(label, value)| format!("<dt>{label}</dt><dd>{}</dd>\n", inert(&value))).collect();
    let unchecked =
        items(report.unchecked().iter().map(|(reason, rules)| format!("{}: {}", rules.join(", "), inert(reason))));
    let unchecked = match report.not_checked.len() {
        0 => String::new(),
        count => format!(
            "<details><summary>Not checked: {count} of {} rules</summary>\n{unchecked}</details>\n",
            report.rules.len()
        ),
    };
    format!("<section id=\"findings\">\n{cards}<dl>\n{summary}</dl>\n{unchecked}</section>\n")
}

fn plots(report: &Report, pictures: &[Picture]) -> String {
    let mut pictures: Vec<_> = pictures.iter().collect();
    let cause_of =
        |picture: &Picture| report.findings.iter().position(|own| own.picture.as_ref() == Some(&picture.name));
    pictures.sort_by_key(|picture| cause_of(picture).unwrap_or(usize::MAX));
    let image = |Picture { name, png }: &Picture| {
        let (words, png) = (name.replace('-', " "), BASE64_STANDARD.encode(png));
        format!("<img id=\"plot-{name}\" alt=\"Plot: {words}\" src=\"data:image/png;base64,{png}\">\n")
    };
    let mut images: String = pictures.into_iter().map(image).collect();
    if images.is_empty() {
        images += "<p>This page has none; <code>analyze</code> draws them from the trace.</p>\n";
    }
    format!("<section id=\"plots\">\n<h2>Plots</h2>\n{images}</section>\n")
}

fn row((layer, number): (&Layer, u64)) -> String {
    let text = |text: &str| format!("<td>{}</td>", inert(text));
    let sortable = |cell: Option<(f64, String)>| match cell {
        Some((value, text)) => format!("<td class=\"number\" data-value=\"{value:e}\">{text}</td>"),
        None => "<td></td>".into(),
    };
    let count = |count: Option<u64>| sortable(count.map(|count| (count as f64, Count(count).to_string())));
    let size =
        |size: Option<f64>| sortable(size.filter(|size| size.is_finite()).map(|size| (size, Num(size).to_string())));
    let cells = [
        count(Some(number)),
        text(label(layer.name)),
        text(layer.class),
        text(&layer.output_shape.map(shape).unwrap_or_default()),
        count(layer.elements),
        size(layer.output),
        size(layer.weight),
        size(layer.gradient),
        size(layer.update_ratio),
        sortable(layer.non_finite_at.map(|step| (step as f64, span(step, step)))),
        text(&Vec::from_iter(layer.rules.iter().copied()).join(", ")),
    ];
    let named = if layer.rules.is_empty() { "" } else { " class=\"named\"" };
    format!("<tr{named}{}>{}</tr>\n", if number > MOST_SHOWN { " hidden" } else { "" }, cells.concat())
}

fn layers(report: &Report, run: &Run) -> String {
    let layers = layer_table::layers(run, &report.findings);
    if layers.is_empty() {
        return "<section id=\"layers\">\n<h2>Layers</h2>\n<p>The trace has no layers.</p>\n</section>\n".into();
    }
    let headings = COLUMNS.map(|(heading, is_number)| {
        format!("<th{}><button>{heading}</button></th>", if is_number { " class=\"number\"" } else { "" })
    });
    let rank = if report.run.ranks.len() > 1 { format!(", on rank {}", run.rank) } else { String::new() };
    format!(
        "<section id=\"layers\">\n<h2>Layers</h2>\n\
         <p class=\"faint\">In the order in which they returned{rank}. Sizes are medians over the last tenth of the \
         finite steps; the update ratio is a step's change over the weight. A heading sorts by its column.</p>\n\
         <p><input type=\"search\" aria-label=\"Filter\" \
         placeholder=\"Filter by name, class or rule; * matches anything\"> <output class=\"faint\"></output></p>\n\
         <div class=\"scroll\"><table data-most-shown=\"{MOST_SHOWN}\">\n<thead><tr>{}</tr></thead>\n\
         <tbody>\n{}</tbody>\n</table></div>\n</section>\n",
        headings.concat(),
        layers.iter().zip(1..).map(row).collect::<String>(),
    )
}

pub fn html(report: &Report, run: &Run, pictures: &[Picture]) -> String {
    let (tab, heading) = match Verdict::of(report) {
        Verdict::Fault(cause) => (cause.rule, title(cause)),
        Verdict::Unsure(words, rest) => (words, format!("{words}{}", inert(&rest))),
        Verdict::Healthy(words, rest) => (words, format!("<span class=\"tag healthy\">{words}</span>{rest}")),
    };
    format!(
        "<!DOCTYPE html>\n<html lang=\"en\">\n<meta charset=\"utf-8\">\n\
         <meta http-equiv=\"Content-Security-Policy\" content=\"{POLICY}\">\n\
         <meta name=\"viewport\" content=\"width=device-width, initial-scale=1\">\n\
         <title>traintape: {tab}</title>\n<link rel=\"icon\" href=\"data:,\">\n<style>\n{STYLE}</style>\n\
         <nav><b>traintape</b> <a href=\"#findings\">Findings</a> <a href=\"#plots\">Plots</a> \
         <a href=\"#layers\">Layers</a></nav>\n<h1>{heading}</h1>\n{}{}{}<script>\n{SCRIPT}</script>\n</html>\n",
        findings(report, pictures),
        plots(report, pictures),
        layers(report, run),
    )
}
