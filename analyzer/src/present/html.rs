//! The report as one page that needs nothing beside it.
//!
//! The markup is in `templates/page.html`, which escapes every value. Text from a trace also goes
//! through the filter `printable` there, since escaping leaves the characters that reorder text.

use askama::Template;
use base64::prelude::{BASE64_STANDARD, Engine};

use super::layer_table::{self, Layer};
use super::overview::{overview, provenance};
use super::plot::Picture;
use super::verdict::Verdict;
use crate::diagnose::finding::Finding;
use crate::diagnose::report::Report;
use crate::diagnose::rule::About;
use crate::model::Run;
use crate::support::words::{Count, Num, label, listed, shape, span};

/// A browser takes many seconds to lay out ten thousand rows. The others show as they are sorted or filtered for.
const MOST_SHOWN: usize = 1000;

mod filters {
    #[askama::filter_fn]
    pub fn printable(text: impl std::fmt::Display, _: &dyn askama::Values) -> askama::Result<String> {
        Ok(crate::support::words::printable(&text.to_string()))
    }
}

#[derive(Template)]
#[template(path = "page.html")]
struct Page<'a> {
    report: &'a Report,
    verdict: Verdict<'a>,
    cards: Vec<Card<'a>>,
    summary: Vec<(&'static str, String)>,
    images: Vec<Image<'a>>,
    rows: Vec<Row>,
    /// The rank that the layers are from, in a run that has several.
    rank: Option<u32>,
}

/// A cause, with the symptoms that follow it.
struct Card<'a> {
    cause: &'a Finding,
    symptoms: &'a [Finding],
    /// Its steps and places.
    scope: String,
    /// The name of the picture that shows its evidence.
    plot: Option<&'a str>,
    about: &'static About,
}

struct Image<'a> {
    name: &'a str,
    base64: String,
}

struct Row {
    cells: [Cell; 11],
    has_findings: bool,
}

#[derive(Default)]
struct Cell {
    text: String,
    /// What a number is sorted by, since its text is rounded.
    value: Option<String>,
}

impl Cell {
    fn text(text: impl Into<String>) -> Self {
        Self { text: text.into(), value: None }
    }

    fn number(value: f64, text: impl ToString) -> Self {
        Self { text: text.to_string(), value: Some(format!("{value:e}")) }
    }

    fn count(count: Option<u64>) -> Self {
        count.map(|count| Self::number(count as f64, Count(count))).unwrap_or_default()
    }

    fn size(size: Option<f64>) -> Self {
        size.filter(|size| size.is_finite()).map(|size| Self::number(size, Num(size))).unwrap_or_default()
    }
}

fn cards<'a>(findings: &'a [Finding], pictures: &'a [Picture]) -> Vec<Card<'a>> {
    let (mut cards, mut position) = (Vec::new(), 0);
    for group in findings.chunk_by(|_, next| next.caused_by.is_some()) {
        let cause = &group[0];
        let places = if cause.places.is_empty() { String::new() } else { format!(" · {}", listed(&cause.places)) };
        cards.push(Card {
            cause,
            symptoms: &group[1..],
            scope: span(cause.first_step, cause.last_step) + &places,
            plot: pictures.iter().find(|own| own.findings.contains(&position)).map(|own| own.name.as_str()),
            about: &cause.rule.rule().about,
        });
        position += group.len();
    }
    cards
}

/// Those that show evidence come first, in the order of their findings.
fn images(pictures: &[Picture]) -> Vec<Image<'_>> {
    let mut pictures: Vec<_> = pictures.iter().collect();
    pictures.sort_by_key(|picture| picture.findings.first().copied().unwrap_or(usize::MAX));
    pictures.into_iter().map(|own| Image { name: &own.name, base64: BASE64_STANDARD.encode(&own.png) }).collect()
}

/// In the order of the template's headings.
fn row((layer, number): (&Layer, u64)) -> Row {
    let cells = [
        Cell::count(Some(number)),
        Cell::text(label(layer.name)),
        Cell::text(layer.class),
        Cell::text(layer.output_shape.map(shape).unwrap_or_default()),
        Cell::count(layer.elements),
        Cell::size(layer.output),
        Cell::size(layer.weight),
        Cell::size(layer.gradient),
        Cell::size(layer.update_ratio),
        layer.non_finite_at.map(|step| Cell::number(step as f64, span(step, step))).unwrap_or_default(),
        Cell::text(Vec::from_iter(layer.rules.iter().copied()).join(", ")),
    ];
    Row { cells, has_findings: !layer.rules.is_empty() }
}

pub fn html(report: &Report, run: &Run, pictures: &[Picture]) -> askama::Result<String> {
    let page = Page {
        report,
        verdict: Verdict::of(report),
        cards: cards(&report.findings, pictures),
        summary: overview(&report.run, |remark| &remark.public).into_iter().chain(provenance(&report.run)).collect(),
        images: images(pictures),
        rows: layer_table::layers(run, &report.findings).iter().zip(1..).map(row).collect(),
        rank: (report.run.ranks.len() > 1).then_some(run.rank),
    };
    page.render()
}
