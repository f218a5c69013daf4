//! The one answer to "is it learning?", which all rules share.

use super::{Chance, Reward, Trend};
use crate::model::Series;

/// A loss that falls by less than this fraction has barely moved.
const BARELY: f64 = 0.05;
/// A loss that ends this fraction above its start, and beyond its noise, has risen.
const RISEN: f64 = 0.1;
/// The fractions of the loss that are gone at each [`Degree`].
const GONE: [(f64, Degree); 3] = [(0.98, Degree::Fully), (0.8, Degree::Mostly), (0.5, Degree::Well)];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum State {
    /// The loss ends as NaN or Inf.
    Diverged,
    /// It ends above where it began.
    Worse,
    /// It ends no better than guessing.
    AtChance,
    /// It fell beyond its noise, and to below chance where that is known.
    Learning,
    /// It did not fall, but lies well below chance: the model had learned before the recording began.
    Plateau,
    /// It is flat, and there is no chance level to judge it by, as is usual for adversarial and policy losses.
    Unknown,
}

/// How much there is behind a model that is learning, or that has reached a plateau.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Degree {
    Somewhat,
    /// Whatever looked wrong, the run has coped with it.
    Well,
    /// The task is solved, so confident units and small updates are to be expected.
    Mostly,
    /// The loss has nothing left to say.
    Fully,
}

impl Degree {
    fn of(gone: f64) -> Self {
        GONE.into_iter().find(|(bar, _)| gone > *bar).map_or(Self::Somewhat, |(_, degree)| degree)
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Learning {
    pub state: State,
    /// Against the first loss while it is learning, and against chance on a plateau.
    pub degree: Degree,
    /// Whether the loss fell noticeably, even if only down to chance.
    pub has_moved: bool,
}

impl Learning {
    /// `loss` must lack the steps that a loss scaler skipped.
    pub fn of(loss: &Series, trend: Option<&Trend>, chance: Option<&Chance>) -> Self {
        let gone = trend.map_or(0.0, Trend::fraction_gone);
        let below_chance = Degree::of(chance.map_or(0.0, |chance| 1.0 - chance.trend.end / chance.level));
        let is_at_chance = chance.is_some_and(Chance::is_not_beaten);
        let is_learning = match chance {
            Some(chance) if chance.classes.is_some() => (gone > 0.0 || chance.trend.has_fallen) && !is_at_chance,
            // A regression's chance level is only an estimate.
            _ => gone > if is_at_chance { BARELY } else { 0.0 },
        };
        let has_risen = |trend: &Trend| trend.end - trend.start > trend.resolution().max(RISEN * trend.start.abs());
        let (state, degree) = match loss.last() {
            Some((_, last)) if !last.is_finite() => (State::Diverged, Degree::Somewhat),
            _ if is_learning => (State::Learning, Degree::of(gone)),
            _ if trend.is_some_and(has_risen) => (State::Worse, Degree::Somewhat),
            _ if is_at_chance => (State::AtChance, Degree::Somewhat),
            _ if below_chance >= Degree::Well => (State::Plateau, below_chance),
            _ => (State::Unknown, Degree::Somewhat),
        };
        Self { state, degree, has_moved: gone > BARELY }
    }

    /// For a policy, whose loss counts only if it ends as NaN or Inf.
    pub fn by_reward(self, reward: Option<&Reward>) -> Self {
        let (state, degree) = match self.state {
            State::Diverged => (State::Diverged, Degree::Somewhat),
            _ if reward.is_some_and(Reward::has_risen) => (State::Learning, Degree::Well),
            _ if reward.is_some_and(Reward::has_fallen) => (State::Worse, Degree::Somewhat),
            _ => (State::Unknown, Degree::Somewhat),
        };
        Self { state, degree, has_moved: state == State::Learning }
    }

    /// For a run whose evaluation loss has fallen, which the noise of its training batches may hide.
    pub fn by_evaluation(self) -> Self {
        let is_hidden = matches!(self.state, State::Plateau | State::Unknown);
        if is_hidden { Self { state: State::Learning, ..self } } else { self }
    }

    /// Of a series alone, such as one term of the loss, or a stretch of it.
    pub fn of_series(loss: &Series) -> Self {
        Self::of(loss, Trend::of(loss).as_ref(), None)
    }

    /// Whether the loss fell to below chance while it was recorded.
    pub fn has_learned(self) -> bool {
        self.state == State::Learning
    }

    /// Whether it ends above where it began, or is no longer a number.
    pub fn has_risen(self) -> bool {
        matches!(self.state, State::Worse | State::Diverged)
    }

    /// Whether the model has got this far, during the recording or before it.
    pub fn has_reached(self, degree: Degree) -> bool {
        matches!(self.state, State::Learning | State::Plateau) && self.degree >= degree
    }
}
