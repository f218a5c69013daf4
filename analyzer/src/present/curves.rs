//! The summary's lines about the losses, the learning rate and the logged scalars.

use traintape_schemas::roles::NameRole;

use crate::model::curves::{Curve, Ends};
use crate::model::summary::Summary;
use crate::support::words::{Count, Num, counted, span};

/// The JSON report has all trials, evaluations and logged scalars.
const MOST_TRIALS: usize = 10;
const MOST_CURVES: usize = 4;

pub fn ends(ends: &Ends) -> String {
    format!("{} → {}", Num(ends.first), Num(ends.last))
}

/// Its ends, or the one value of a curve that stays the same.
fn course(curve: &Curve) -> String {
    let is_constant = curve.values == 1 || (curve.lowest == curve.highest && curve.ends.last == curve.lowest);
    if is_constant { Num(curve.ends.last).to_string() } else { ends(&curve.ends) }
}

fn named(text: String, name: &str) -> String {
    if name.is_empty() { text } else { format!("{text} ({name})") }
}

fn evaluation(curve: &Curve) -> String {
    let name = Some(curve.name.clone()).filter(|name| name != "evaluation");
    let labels: Vec<_> = name.into_iter().chain(curve.functions.iter().map(|own| format!("{own} alone"))).collect();
    let text = named(course(curve), &labels.join(", "));
    let was_better = Num(curve.lowest).to_string() != Num(curve.ends.last).to_string();
    if was_better { format!("{text}, best {} at step {}", Num(curve.lowest), curve.lowest_step) } else { text }
}

fn learning_rate(curve: &Curve) -> String {
    let Ends { first, last } = curve.ends;
    let has_peak = curve.highest > first.max(last);
    let text =
        if has_peak { format!("{} → {} → {}", Num(first), Num(curve.highest), Num(last)) } else { course(curve) };
    named(text, &curve.name)
}

fn of_trial(curves: &[Curve], trial: Option<usize>) -> impl Iterator<Item = &Curve> + Clone {
    curves.iter().filter(move |curve| curve.trial == trial)
}

/// Those of a whole run, or of one trial.
fn labelled(run: &Summary, trial: Option<usize>) -> Vec<(&'static str, String)> {
    let curves = &run.curves;
    let losses = curves.losses.iter().filter(|loss| loss.trial == trial);
    let mut lines: Vec<_> =
        losses.map(|own| ("loss", named(ends(&own.smoothed), own.optimizer.as_deref().unwrap_or_default()))).collect();
    lines
        .extend(of_trial(&curves.evaluations, trial).take(MOST_CURVES).map(|own| ("evaluation loss", evaluation(own))));
    lines.extend(
        of_trial(&curves.rewards, trial)
            .map(|own| ("reward", named(course(own), if own.name == "reward" { "" } else { &own.name }))),
    );
    // Libraries log dozens of counters and timings, which say less than any metric.
    let logged = of_trial(&curves.logged, trial);
    let (count, is_metric) = (logged.clone().count(), |own: &&Curve| NameRole::Metric.is_suggested_by(&own.name));
    let shown: Vec<_> = logged.filter(|own| count <= MOST_CURVES || is_metric(own)).take(MOST_CURVES).collect();
    let mut texts: Vec<_> = shown.iter().map(|own| format!("{} {}", own.name, course(own))).collect();
    match count - shown.len() {
        0 => {}
        more if shown.is_empty() => texts.push(counted(more, "scalar")),
        more => texts.push(format!("{} more", Count(more as u64))),
    }
    lines.extend((count > 0).then(|| ("logged", texts.join("; "))));
    lines.extend(of_trial(&curves.learning_rates, trial).map(|own| ("learning rate", learning_rate(own))));
    lines
}

pub fn lines(run: &Summary) -> Vec<(&'static str, String)> {
    let mut lines = labelled(run, None);
    for trial in run.trials.iter().take(MOST_TRIALS) {
        let own = labelled(run, Some(trial.number));
        let parts: String = own.iter().map(|(label, text)| format!("; {label} {text}")).collect();
        let among = if trial.thread.is_some() { "among " } else { "" };
        lines.push(("trial", format!("{}, {among}{}{parts}", trial.number, span(trial.first_step, trial.last_step))));
    }
    let more = run.trials.len().saturating_sub(MOST_TRIALS);
    lines.extend((more > 0).then(|| ("trial", format!("and {} more", Count(more as u64)))));
    lines
}
