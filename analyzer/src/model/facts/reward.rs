//! The reward that a program logs. Policy training is judged by it, and not by its loss.

use traintape_schemas::roles::NameRole;

use super::Trend;
use crate::model::{Run, Series, quantile};

const LEAST_VALUES: usize = 5;
/// Values are smoothed until their noise is this fraction of their range. A library's running mean needs none.
const SMOOTH: f64 = 0.03;
/// A running mean over episodes wanders with little noise, so a change must also be this fraction of the level.
const LEAST_CHANGE: f64 = 0.2;
/// A reward that was learned has fallen once this fraction of the gain is lost.
const LOST: f64 = 0.5;

pub struct Reward<'a> {
    pub name: &'a str,
    /// The mean of each step's values.
    pub values: Series,
    pub start: f64,
    pub end: f64,
    /// Where the highest stretch began, and its level.
    pub best: (u64, f64),
    /// The least change that is more than noise.
    pub resolution: f64,
    /// Three in four of its last values are no higher than this, and neither is its end.
    late_high: f64,
}

impl<'a> Reward<'a> {
    /// The one that is logged most often. Among those, the one with the shortest name is most likely the total.
    pub fn name_in(run: &'a Run) -> Option<&'a str> {
        let rewards = run.logged.iter().filter(|(name, _)| NameRole::Reward.is_suggested_by(name));
        rewards.max_by_key(|(name, values)| (values.len(), std::cmp::Reverse(name.len()))).map(|(name, _)| &name[..])
    }

    pub fn of(run: &'a Run) -> Option<Self> {
        let name = Self::name_in(run)?;
        let values = Series::averaging(run.logged[name].finite().iter());
        let trend = Trend::of(&values).filter(|_| values.len() >= LEAST_VALUES)?;
        let range = values.peak()?.1 - values.trough()?.1;
        let width = ((trend.noise / (SMOOTH * range)).powi(2) as usize).clamp(1, (values.len() / 10).max(1));
        let (start, end) = (values.head(width).median()?, values.tail(width).median()?);
        Some(Self {
            name,
            start,
            end,
            best: values.blocks(width.max(3), Series::median).peak()?,
            resolution: trend.resolution(),
            late_high: quantile(values.tail(width.max(values.len() / 5)).values(), 0.75)?.max(end),
            values,
        })
    }

    /// Whether one level lies clearly above another.
    pub fn exceeds(&self, high: f64, low: f64) -> bool {
        high - low > self.resolution.max(LEAST_CHANGE * high.abs().max(low.abs()))
    }

    pub fn is_below_its_start(&self) -> bool {
        self.exceeds(self.start, self.late_high)
    }

    /// Whether it has stayed below its start, or has lost most of what it had gained.
    pub fn has_fallen(&self) -> bool {
        let (best, gain) = (self.best.1, self.best.1 - self.start);
        let has_collapsed = self.exceeds(best, self.late_high) && best - self.late_high > LOST * gain;
        self.is_below_its_start() || (self.exceeds(best, self.start) && has_collapsed)
    }

    pub fn has_risen(&self) -> bool {
        self.exceeds(self.end, self.start) && !self.has_fallen()
    }
}
