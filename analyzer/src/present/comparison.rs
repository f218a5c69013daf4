//! A comparison for a terminal.

use anstyle::{AnsiColor, Style};

use super::plot::PlotFile;
use super::table::table;
use super::text::{BOLD, FAINT, GOOD, labelled, title, wrote_plots};
use crate::diagnose::compare::{Cause, Change, Comparison, Contrast, Difference, SIDES, Why};
use crate::model::Series;
use crate::model::endings;
use crate::model::summary::Summary;
use crate::support::words::{Count, Num, counted, listed, module, printable, span};

const DIFFERENT: Style = AnsiColor::Red.on_default().bold();
const MOST_CHANGES: usize = 20;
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

/// Where a seed may be all that parted the runs, the answer lies in how they behave.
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
        (None, None) => format!("; the runs behave alike, within a factor of {STRIKING}"),
    }
}

fn opening(comparison: &Comparison) -> Vec<String> {
    let (parting, steps) = (&comparison.parting, span(comparison.first_step, comparison.last_step));
    let indented = |line: &String| format!("  {}", printable(line));
    let tolerance = Num(parting.tolerance);
    let Some(first) = &parting.first_difference else {
        let peak = |distances: &Series| distances.peak().map_or(0.0, |(_, distance)| distance);
        let (tensors, loss) = (peak(&parting.distances), peak(&parting.loss_distances));
        let how = match tensors {
            0.0 => "exactly".into(),
            _ if parting.allows_for_growth => "but for rounding".into(),
            _ => format!("within {tolerance}"),
        };
        let detail =
            format!("  the loss differs by at most {} of its size, and a tensor by {}", Num(loss), Num(tensors));
        let compared = parting.distances.len() as u64;
        let is_sparse = compared < comparison.last_step - comparison.first_step;
        let some = if is_sparse { format!("the {} that both have of ", Count(compared)) } else { String::new() };
        let agreement = match compared {
            0 => "the runs have no step to compare".into(),
            _ => format!("the runs agree {how} over {some}{steps}"),
        };
        let verdict = match comparison.ended_early.as_ref().map(|end| (end.reason, printable(&end.message))) {
            Some((Why::Crashed, crash)) => {
                vec![format!("{DIFFERENT}{crash}{DIFFERENT:#}"), format!("  up to there, {agreement}")]
            }
            Some((Why::Finished | Why::Unfinished, shorter)) => {
                vec![format!("{GOOD}{agreement}{GOOD:#}"), format!("  {shorter}")]
            }
            Some((Why::Stopped, stop)) => vec![format!("{BOLD}{agreement}, but {stop}{BOLD:#}")],
            None => vec![format!("{GOOD}{agreement}{GOOD:#}")],
        };
        return verdict.into_iter().chain((tensors > 0.0).then_some(detail)).collect();
    };
    let headline = printable(&(first.message[0].clone() + &beyond_the_seed(comparison, first)));
    let mut lines = vec![format!("{DIFFERENT}{headline}{DIFFERENT:#}")];
    lines.extend(first.message[1..].iter().map(indented));
    lines.extend(parting.first_within_tolerance.iter().map(|slight| {
        let by =
            slight.distance.filter(|by| *by >= f64::EPSILON).map(|by| format!(" by {}", Num(by))).unwrap_or_default();
        format!(
            "  they first differ at step {}{by}, within the tolerance of {tolerance}; --tolerance sets another",
            slight.step
        )
    }));
    let is_from_the_start = first.step == comparison.first_step && first.cause == Cause::Computation;
    let is_slight = parting.tolerance == 0.0 && first.distance.is_some_and(|distance| distance < 1e-2);
    if is_from_the_start && is_slight && !comparison.changes.iter().any(Change::alters_updates) {
        lines
            .push("  other hardware or a lower precision can differ by as much; --tolerance 1e-2 looks past it".into());
    }
    for other in &parting.other_differences {
        lines.push(format!("{BOLD}also{BOLD:#}, {}", printable(&other.message[0])));
        lines.extend(other.message[1..].iter().map(indented));
    }
    lines.extend(comparison.ended_early.iter().map(|end| format!("{BOLD}also{BOLD:#}, {}", printable(&end.message))));
    lines
}

fn run_line(run: &Summary) -> String {
    let losses = run.losses.iter().map(|loss| format!("; loss {} → {}", Num(loss.ends.first), Num(loss.ends.last)));
    let steps = if run.first_step > 0 {
        span(run.first_step, run.steps.saturating_sub(1))
    } else {
        counted(run.steps as usize, "step")
    };
    steps + &endings::all(&run.endings) + &losses.collect::<String>()
}

fn change_line(change: &Change) -> String {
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
    labelled(change.topic.into(), &line)
}

fn contrast_row(contrast: &Contrast) -> Vec<String> {
    let (steps, levels) = (
        span(contrast.first_step, contrast.last_step),
        [contrast.good, contrast.bad].map(|level| Num(level).to_string()),
    );
    [module(&contrast.name), contrast.quantity.into(), times(contrast), steps].into_iter().chain(levels).collect()
}

pub fn comparison(comparison: &Comparison, plots: &[PlotFile]) -> String {
    let mut lines = opening(comparison);
    lines.push(String::new());
    for (side, run) in SIDES.iter().zip([&comparison.good, &comparison.bad]) {
        lines.push(labelled(side, &run_line(run)));
        lines.extend(run.skipped.iter().map(|part| labelled("  skipped", &part.local)));
    }
    lines.extend(comparison.changes.iter().take(MOST_CHANGES).map(change_line));
    match comparison.changes.len() {
        0 => lines.push(labelled("set-up", "the same structure, settings and versions")),
        1..=MOST_CHANGES => {}
        all => lines
            .push(labelled("", &format!("and {} more; --format json lists all", Count((all - MOST_CHANGES) as u64)))),
    }
    if !comparison.new_findings.is_empty() {
        lines.push(format!("\n{FAINT}found only in BAD:{FAINT:#}"));
        lines.extend(comparison.new_findings.iter().map(|finding| format!("  {}", title(finding))));
    }
    if !comparison.most_different.is_empty() {
        let rows: Vec<_> = comparison.most_different.iter().map(contrast_row).collect();
        lines.push(format!("\n{FAINT}most different:{FAINT:#}"));
        lines.extend(
            table(&["name", "median", "in BAD", "over", SIDES[0], SIDES[1]], &rows, 4)
                .iter()
                .map(|line| format!("  {line}")),
        );
    }
    lines.join("\n") + "\n" + &wrote_plots(plots)
}
