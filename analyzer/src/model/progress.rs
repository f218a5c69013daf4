//! Whether a run is learning, with the numbers that show it.

use crate::model::curves::Ends;
use crate::model::facts::samples::has_integer_targets;
use crate::model::facts::{Degree, Facts, State, Track};
use crate::model::{Pass, Point};

/// With fewer steps, even a healthy loss may not have started to fall.
pub const STEPS_TO_TELL: usize = 30;

#[derive(Clone, Copy, Debug)]
pub enum Progress {
    LossFalls(Ends),
    EvaluationLossFalls(Ends),
    RewardRises(Ends),
    /// The training loss falls, and no evaluation's does.
    EvaluationLossStays,
    /// A loss that is written by hand ends where a squared error would for a model that ignores its input.
    NearTheVariance,
    /// Its steps alternate with those of another loss, as in a GAN. Such losses are not meant to fall.
    TakesTurns,
    TooEarly,
    /// Well below chance level.
    Plateau,
    Flat,
    Worse,
}

fn ends_near_the_variance(facts: &Facts, track: &Track) -> bool {
    let is_regression = |pass: &&&Pass| pass.criteria.is_empty() && !has_integer_targets(facts.run, pass);
    let targets =
        track.passes.iter().rev().take(STEPS_TO_TELL).filter(is_regression).filter_map(|own| own.targets.first());
    let variance = targets.map(|own| own.point).reduce(Point::merged).map(|all| all.std.powi(2));
    variance.zip(track.trend.as_ref()).is_some_and(|(variance, trend)| (0.9..1.4).contains(&(trend.end / variance)))
}

impl Progress {
    pub fn of(facts: &Facts, track: &Track, smoothed_loss: Ends) -> Self {
        let begins_within = |own: &Track, other: &Track| {
            other.first_step() < own.first_step() && Some(&own.first_step()) < other.steps.last()
        };
        let takes_turns = facts.tracks.iter().any(|other| begins_within(track, other) || begins_within(other, track));
        let has_fallen = track.trend.as_ref().is_some_and(|trend| trend.has_fallen && trend.end < trend.start);
        let improved = facts.evaluations().iter().rfind(|own| own.has_improved()).and_then(|own| Ends::of(&own.loss));
        let curves = facts.evaluations().iter().filter(|own| own.loss.len() > 1).filter_map(|own| Ends::of(&own.loss));
        let most_fallen = curves.min_by(|left, right| (left.last - left.first).total_cmp(&(right.last - right.first)));
        let stays =
            most_fallen.is_some_and(|ends| ends.last >= ends.first) && !track.learning.has_reached(Degree::Mostly);
        match (track.learning.state, &facts.reward, improved) {
            (State::Learning, Some(reward), _) if track.is_policy => {
                Self::RewardRises(Ends { first: reward.start, last: reward.end })
            }
            _ if track.is_policy => Self::TooEarly,
            _ if takes_turns => Self::TakesTurns,
            (State::Learning, ..) if ends_near_the_variance(facts, track) => Self::NearTheVariance,
            (State::Learning, ..) if stays => Self::EvaluationLossStays,
            (State::Learning, ..) if has_fallen => Self::LossFalls(smoothed_loss),
            (State::Learning, _, Some(ends)) => Self::EvaluationLossFalls(ends),
            _ if track.steps.len() < STEPS_TO_TELL => Self::TooEarly,
            (State::Plateau, ..) => Self::Plateau,
            (State::Worse | State::Diverged, ..) => Self::Worse,
            _ => Self::Flat,
        }
    }
}
