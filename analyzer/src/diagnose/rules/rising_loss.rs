//! A loss that climbs beyond its noise and stays up.

use super::{About, RUNAWAY, Rule, STILLNESS, Scope, Verdict, columns, judge_losses};
use crate::diagnose::finding::{Finding, Severity};
use crate::model::facts::{Facts, Track, Trend};
use crate::model::{Series, quantile};
use crate::present::plot::Plot;
use crate::support::words::Num;

pub const RULE: Rule = Rule {
    id: "rising-loss",
    check,
    scope: Scope::MostRanks,
    columns: &[columns::VALUES],
    plot: Plot::Loss,
    causes: &[RUNAWAY, STILLNESS, &["flat-loss", "loss-spike"]],
    causes_in_place: &[],
    about: About {
        meaning: "The loss climbs beyond its noise, and stays up.",
        method: "Its last stretch lies above its lowest by more than noise and by a fifth. An error needs a second \
                 sign: it is worse than chance, or it or the weights run away.",
        quiet: "Without a second sign it is a note, since a Q-learning loss often climbs.",
        remedies: &["The sign of the loss or of the update is wrong.", "The optimizer has maximize=True."],
        with_tch: "Yes",
    },
};

const LEAST_STEPS: usize = 8;
/// A climb must be this share of the loss's own scale, or a converged loss's wobble would count.
const LEAST_CLIMB: f64 = 0.2;
/// This multiple of chance is beyond what an untrained model gives.
const WORSE_THAN_CHANCE: f64 = 1.05;
const WORSE_THAN_THE_MEAN: f64 = 1.5;
/// Growth of the loss, or of the weights' norm, that no moving target explains.
const RUNAWAY_LOSS: f64 = 1e4;
const RUNAWAY_WEIGHTS: f64 = 10.0;

/// Not so in Q-learning, whose targets drift away from the predictions.
fn has_fixed_targets(track: &Track) -> bool {
    let sizes: Series =
        track.passes.iter().filter_map(|pass| Some((pass.step, pass.criteria.first()?.target?.rms()))).collect();
    let third = sizes.len().div_ceil(3);
    sizes
        .head(third)
        .mean()
        .zip(sizes.tail(third).mean())
        .is_some_and(|(early, late)| (late / early - 1.0).abs() < 0.15)
}

fn second_sign(track: &Track, trend: &Trend, low: f64) -> Option<String> {
    let worse = track.chances.iter().find(|chance| {
        let room = if chance.classes.is_some() {
            WORSE_THAN_CHANCE
        } else if has_fixed_targets(track) {
            WORSE_THAN_THE_MEAN
        } else {
            4.0 * WORSE_THAN_THE_MEAN
        };
        let own = &chance.trend;
        own.end > chance.level * room
            && own.end - own.best.1.min(own.start)
                > (LEAST_CLIMB * own.start).min(own.resolution().max(0.05 * own.start))
    });
    if let Some(chance) = worse.filter(|_| track.label.is_none()) {
        return Some(format!(
            "the loss function gives {}, which is worse than chance: {}",
            Num(chance.trend.end),
            chance.describe()
        ));
    }
    let weights = Series::norm_of(track.parameters.iter().flat_map(|parameter| parameter.weight_norms().0));
    let (first, last) = (weights.first().map_or(0.0, |point| point.1), weights.last().map_or(0.0, |point| point.1));
    if first > 0.0 && last > first * RUNAWAY_WEIGHTS {
        return Some(format!("the weights' norm runs away too, from {} to {}", Num(first), Num(last)));
    }
    (trend.end > RUNAWAY_LOSS * trend.start.abs().max(low.abs())).then(|| "it grows without bound".into())
}

fn judge(facts: &Facts, track: &Track) -> Option<Finding> {
    let (trend, loss) = (track.trend.as_ref()?, track.loss.finite());
    let (low_step, low) = if trend.best.1 < trend.start { trend.best } else { (track.first_step(), trend.start) };
    // The noise at the bottom, since a loss that explodes is noisy in proportion.
    let noise = loss.within(low_step..).head(trend.width.max(LEAST_STEPS)).noise().min(trend.noise);
    // From chance, the first steps uphill are as slow as the first steps down would be.
    let least = if !trend.has_fallen && track.chance().is_some_and(|chance| chance.classes.is_some()) {
        LEAST_CLIMB / 5.0
    } else {
        LEAST_CLIMB
    };
    let margin = (Trend { noise, ..trend.clone() }).resolution().max(least * trend.start.abs().max(low.abs()));
    let stays_up = quantile(loss.tail(trend.width.max(3)).values(), 0.25)? > low + margin;
    if !stays_up || loss.len() < LEAST_STEPS / 2 {
        return None;
    }
    let climb = loss.within(low_step..).final_stretch(|loss| loss > low + 2.0 * noise);
    let since = if trend.has_fallen { climb.first().map_or(low_step, |(step, _)| step) } else { track.first_step() };
    let sign = second_sign(track, trend, low);
    let (severity, hint) = match sign {
        Some(_) => (
            Severity::Error,
            "check the sign of the loss and of the update (maximize=True, `+=` where `-=` is meant), then lower the \
             learning rate",
        ),
        None => (
            Severity::Note,
            "a loss with a moving target, as in Q-learning or a GAN, often climbs; otherwise check the rate and what \
             changed in the data at that step",
        ),
    };
    let headline =
        format!("{} climbs from {} to {}, from step {since} on", track.loss_name(), Num(low), Num(trend.end));
    let finding = Finding::new(severity, facts.run.since(since), headline)
        .lines(sign)
        .evidence("lowest_loss", low)
        .evidence("last_loss", trend.end)
        .hint(hint);
    Some(finding)
}

fn check(facts: &Facts) -> Verdict {
    judge_losses(facts, LEAST_STEPS, judge)
}
