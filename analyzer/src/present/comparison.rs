//! A comparison for a terminal.

use anstyle::{AnsiColor, Style};

use super::plot::PlotFile;
use super::table::{labelled, table};
use super::text::{BOLD, FAINT, GOOD, title, wrote_plots};
use crate::diagnose::compare::{Cause, Change, Comparison, Contrast, Difference, EndReason, SIDES};
use crate::model::Series;
use crate::model::endings;
use crate::model::summary::Summary;
use crate::support::words::{Count, Num, counted, listed, module, printable, span};

const DIFFERENT: Style = AnsiColor::Red.on_default().bold();
const MOST_CHANGES_SHOWN: usize = 20;
/// Healthy runs under different seeds stay within this factor of each other.
const STRIKING: f64 = 3.0;

fn times(contrast: &Contrast) -> String {
    match (contrast.good, contrast.bad) {
        (_, bad) if bad.is_nan() => "not finite".into(),
        (good, _) if good.is_nan() => "finite".into(),
        (_, 0.0) => "0".into(),
        (good, bad) if good * bad.signum() <= 0.0 => if bad > good { "higher" } else { "lower" }.into(),
        (good, bad) => {
            format!("{} times {}", Num(contrast.factor), if bad.abs() > good.abs() { "larger" } else { "smaller" })
        }
    }
}

/// If the runs may differ only by their seeds, what matters is whether they behave differently.
fn beyond_the_seed(comparison: &Comparison, first: &Difference) -> String {
    if first.step != comparison.first_step && first.cause != Cause::Drift
        || !matches!(first.cause, Cause::InitialWeights | Cause::Data | Cause::Drift)
    {
        return String::new();
    }
    let most = comparison.most_different.iter().rev().max_by(|left, right| left.factor.total_cmp(&right.factor));
    match (comparison.new_findings.first(), most.filter(|most| most.factor >= STRIKING)) {
        (Some(finding), _) => format!("; only BAD has {}[{}]", finding.severity, finding.rule),
        (None, Some(most)) => format!("; in BAD, the {} of {} is {}", most.quantity, module(&most.name), times(most)),
        (None, None) => format!("; otherwise the runs behave the same, within a factor of {STRIKING}"),
    }
}

fn opening(comparison: &Comparison) -> Vec<String> {
    let (differences, steps) = (&comparison.differences, span(comparison.first_step, comparison.last_step));
    let indented = |line: &String| format!("  {}", printable(line));
    let tolerance = Num(differences.tolerance);
    let Some(first) = &differences.first_difference else {
        let peak = |distances: &Series| distances.peak().map_or(0.0, |(_, distance)| distance);
        let (tensors, loss) = (peak(&differences.distances), peak(&differences.loss_distances));
        let how = match tensors {
            0.0 => "exactly".into(),
            _ if differences.allows_for_growth => "except for rounding errors".into(),
            _ => format!("within a tolerance of {tolerance}"),
        };
        let detail =
            format!("  the largest relative difference is {} in the loss, and {} in a tensor", Num(loss), Num(tensors));
        let compared = differences.distances.len() as u64;
        let is_sparse = compared < comparison.last_step - comparison.first_step;
        let some =
            if is_sparse { format!(" (only {} of them in both traces)", Count(compared)) } else { String::new() };
        let agreement = match compared {
            0 => "the runs have no steps to compare".into(),
            _ => format!("the runs agree {how} over {steps}{some}"),
        };
        let verdict = match comparison.ended_early.as_ref().map(|end| (end.reason, printable(&end.message))) {
            Some((EndReason::Crashed, crash)) => {
                vec![format!("{DIFFERENT}{crash}{DIFFERENT:#}"), format!("  until then, {agreement}")]
            }
            Some((EndReason::Finished | EndReason::Unfinished, shorter)) => {
                vec![format!("{GOOD}{agreement}{GOOD:#}"), format!("  {shorter}")]
            }
            Some((EndReason::Stopped, stop)) => vec![format!("{BOLD}{agreement}, but {stop}{BOLD:#}")],
            None => vec![format!("{GOOD}{agreement}{GOOD:#}")],
        };
        return verdict.into_iter().chain((tensors > 0.0).then_some(detail)).collect();
    };
    let headline = printable(&(first.message[0].clone() + &beyond_the_seed(comparison, first)));
    let mut lines = vec![format!("{DIFFERENT}{headline}{DIFFERENT:#}")];
    lines.extend(first.message[1..].iter().map(indented));
    lines.extend(differences.first_within_tolerance.iter().map(|slight| {
        let by =
            slight.distance.filter(|by| *by >= f64::EPSILON).map(|by| format!(" of {}", Num(by))).unwrap_or_default();
        format!(
            "  a smaller difference{by} at step {} is within the tolerance of {tolerance}; --tolerance changes that",
            slight.step
        )
    }));
    let is_from_the_start = first.step == comparison.first_step && first.cause == Cause::Computation;
    let is_slight = differences.tolerance == 0.0 && first.distance.is_some_and(|distance| distance < 1e-2);
    if is_from_the_start && is_slight && !comparison.changes.iter().any(Change::alters_updates) {
        lines.push(
            "  other hardware or a lower precision can cause this much; use --tolerance 1e-2 to ignore it".into(),
        );
    }
    for other in &differences.other_differences {
        lines.push(format!("{BOLD}{}{BOLD:#}", printable(&other.message[0])));
        lines.extend(other.message[1..].iter().map(indented));
    }
    lines.extend(comparison.ended_early.iter().map(|end| format!("{BOLD}also{BOLD:#}, {}", printable(&end.message))));
    lines
}

fn run_line(run: &Summary) -> String {
    let losses = run.curves.losses.iter().map(|loss| format!("; loss {}", super::curves::ends(&loss.smoothed)));
    let steps = if run.first_step > 0 {
        span(run.first_step, run.steps.saturating_sub(1))
    } else {
        counted(run.steps as usize, "step")
    };
    steps + &endings::all(&run.endings) + &losses.collect::<String>()
}

fn change_line(change: &Change) -> (&'static str, String) {
    let places = listed(change.places.iter().map(|place| module(place)));
    let line = match (&change.good, &change.bad) {
        (Some(value), None) | (None, Some(value)) => {
            let side = SIDES[usize::from(change.bad.is_some())];
            format!(
                "only {side} has {} ({value})",
                if change.places.is_empty() { format!("a {}", change.what) } else { places }
            )
        }
        (good, bad) => {
            let of = if change.places.is_empty() { String::new() } else { format!(" of {places}") };
            format!(
                "{}{of}: {} → {}",
                change.what,
                good.as_deref().unwrap_or_default(),
                bad.as_deref().unwrap_or_default()
            )
        }
    };
    (change.topic.into(), line)
}

fn contrast_row(contrast: &Contrast) -> Vec<String> {
    let (steps, levels) = (
        span(contrast.first_step, contrast.last_step),
        [contrast.good, contrast.bad].map(|level| Num(level).to_string()),
    );
    [module(&contrast.name), contrast.quantity.into(), times(contrast), steps].into_iter().chain(levels).collect()
}

/// The two runs, and how their setups differ.
fn summary(comparison: &Comparison) -> Vec<(&'static str, String)> {
    let mut rows = Vec::new();
    for (side, run) in SIDES.into_iter().zip([&comparison.good, &comparison.bad]) {
        rows.push((side, run_line(run)));
        rows.extend(run.skipped.iter().map(|part| ("  skipped", part.local.clone())));
    }
    rows.extend(comparison.changes.iter().take(MOST_CHANGES_SHOWN).map(change_line));
    match comparison.changes.len() {
        0 => rows.push(("setup", "the same structure, settings and versions".into())),
        1..=MOST_CHANGES_SHOWN => {}
        all => {
            let more = Count((all - MOST_CHANGES_SHOWN) as u64);
            rows.push(("", format!("and {more} more; --format json lists them all")));
        }
    }
    rows
}

pub fn comparison(comparison: &Comparison, plots: &[PlotFile]) -> String {
    let mut lines = opening(comparison);
    lines.push(String::new());
    lines.extend(labelled(&summary(comparison)));
    if !comparison.new_findings.is_empty() {
        lines.push(format!("\n{FAINT}found only in BAD:{FAINT:#}"));
        lines.extend(comparison.new_findings.iter().map(|finding| format!("  {}", title(finding))));
    }
    if !comparison.most_different.is_empty() {
        let rows: Vec<_> = comparison.most_different.iter().map(contrast_row).collect();
        lines.push(format!("\n{FAINT}largest differences:{FAINT:#}"));
        lines.extend(
            table(&["name", "median of", "in BAD", "over", SIDES[0], SIDES[1]], &rows, 4)
                .iter()
                .map(|line| format!("  {line}")),
        );
    }
    lines.join("\n") + "\n" + &wrote_plots(plots)
}
