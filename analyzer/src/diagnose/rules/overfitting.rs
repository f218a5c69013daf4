//! A validation loss that rises while the training loss falls.

use super::{About, Rule, Scope, Verdict, columns};
use crate::diagnose::finding::{Finding, Severity};
use crate::model::facts::{Evaluation, Facts};
use crate::model::{Series, quantile};
use crate::present::plot::Plot;
use crate::support::words::{Num, Percent};

pub const RULE: Rule = Rule {
    id: "overfitting",
    check,
    scope: Scope::MostRanks,
    columns: &[columns::VALUES],
    plot: Plot::Loss,
    causes: &[],
    causes_in_place: &[],
    about: About {
        meaning: "The validation loss rises while the training loss falls.",
        method: "It ends 15% above its best stretch, beyond its noise, while the training loss has gone on falling. \
                 Evaluations are found without any logging; otherwise a logged val_loss serves.",
        quiet: "A gap that holds steady, and the slow creep of a model that has solved its task.",
        remedies: &["Stop at the best step.", "Add data, augmentation, dropout or weight decay."],
        with_tch: "With `recorder.eval`",
    },
};

const LEAST_EVALUATIONS: usize = 4;
/// The rise over the best level that counts, as a share of that level.
const RISE: f64 = 0.15;
/// And as a share of the first training loss, since a converged model's confidence creeps up harmlessly.
const RISE_OF_START: f64 = 0.08;
/// The share by which the training loss must have fallen meanwhile.
const FALL: f64 = 0.15;
/// Long stretches are tried at this many places within their width.
const FINEST: usize = 200;

fn judge(facts: &Facts, evaluation: &Evaluation) -> Option<Finding> {
    let (track, loss) = (facts.tracks.first().filter(|_| facts.tracks.len() == 1)?, evaluation.loss.finite());
    let width = (loss.len() / 6).max(2);
    let stretches: Series = loss
        .0
        .windows(width)
        .step_by(width.div_ceil(FINEST))
        .map(|points| (points[width / 2].0, points.iter().map(|point| point.1).sum::<f64>() / width as f64))
        .collect();
    let (around, level) = stretches.trough()?;
    let (best_step, best) = loss.trough()?;
    // The lowest of the last few, so that one bad evaluation does not count.
    let (end, start) = (
        quantile(loss.tail(width).values(), 0.25)?,
        track.chance().map_or(track.loss.first()?.1, |chance| chance.loss.first().map_or(0.0, |first| first.1)),
    );
    let has_risen = end - level
        > (RISE * level.abs()).max(RISE_OF_START * start.abs().min(10.0 * level.abs())).max(3.0 * loss.noise());
    let training = track.loss.finite();
    let near = (training.len() / 10).max(3);
    let (then, now) = (training.within(..=around).tail(near).mean()?, training.tail(near).mean()?);
    let in_own_units = track.chance().map_or(now, |chance| chance.trend.end);
    if !has_risen || then - now < FALL * then.abs() || in_own_units >= end || loss.len() < LEAST_EVALUATIONS {
        return None;
    }
    let last = loss.last()?.1;
    let headline = format!(
        "the loss of {} is best at step {best_step}, and then rises from {} to {}",
        evaluation.title(),
        Num(best),
        Num(last)
    );
    let finding = Finding::new(Severity::Warning, facts.run.since(best_step), headline)
        .line(format!(
            "meanwhile the training loss falls by {}, from {} to {}",
            Percent((then - now) / then.abs()),
            Num(then),
            Num(now)
        ))
        .evidence("best_step", best_step)
        .evidence("best_loss", best)
        .evidence("last_loss", last)
        .hint(format!("stop near step {best_step}, or add data, augmentation, dropout or weight decay"));
    Some(finding)
}

fn check(facts: &Facts) -> Verdict {
    facts.need_loss()?;
    match facts.evaluations().iter().map(|evaluation| evaluation.loss.len()).max() {
        None | Some(0) => {
            Err("the trace has no validation loss; evaluate while recording, or log one as val_loss".into())
        }
        Some(..LEAST_EVALUATIONS) => Err(format!("it needs at least {LEAST_EVALUATIONS} evaluations")),
        _ => Ok(facts.evaluations().iter().filter_map(|evaluation| judge(facts, evaluation)).take(1).collect()),
    }
}
