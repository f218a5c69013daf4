//! Where a loss began and ended, and whether the difference is more than noise.

use crate::model::Series;

/// A difference counts from this many standard errors on. It is high because many windows are tried.
const SIGNIFICANT: f64 = 4.0;
/// A smaller fall is no learning, however smooth the curve.
const LEAST_FALL: f64 = 0.01;

#[derive(Clone, Debug)]
pub struct Trend {
    /// The level of the first steps.
    pub start: f64,
    /// The level of the last steps.
    pub end: f64,
    /// Where the lowest stretch began, and its level.
    pub best: (u64, f64),
    /// The standard deviation of one step's value.
    pub noise: f64,
    /// The steps in each stretch.
    pub width: usize,
    /// Whether the lowest stretch lies below the start beyond noise.
    pub has_fallen: bool,
}

impl Trend {
    /// `None` without a finite value.
    pub fn of(series: &Series) -> Option<Self> {
        let series = series.finite();
        let (noise, width) = (series.noise(), (series.len() / 10).max(series.len().min(9) / 3).max(1));
        let end = series.tail(width).median()?;
        let last = (series.tail(width).first()?.0, end);
        let best = series.blocks(width, Series::median).trough().filter(|best| best.1 < end).unwrap_or(last);
        // What the first steps add to the first loss is a jump, and no start to fall from.
        let first = series.first()?.1;
        let unless_a_jump = |level: f64| if level > first + SIGNIFICANT * noise { first } else { level };
        // A short head catches a fall that is over within steps, and a long one a slight, slow fall.
        let falls_from = |head: usize| {
            let (start, late) = (
                unless_a_jump(series.head(head).mean()?),
                if head > width { series.tail(head).mean()? } else { best.1 },
            );
            let error = noise * (1.0 / head as f64 + 1.5 / head.max(width) as f64).sqrt();
            (start - late > (SIGNIFICANT * error).max(LEAST_FALL * start.abs())).then_some(start)
        };
        let fall = [1, 3, width, series.len() / 3].into_iter().find_map(falls_from);
        // Where the first few steps differ from the first stretch only by noise, the stretch is the better level.
        let (opening, stretch) = (series.head(3).median()?, series.head(width.max(3)).median()?);
        let level = if (opening - stretch).abs() < 2.0 * noise { stretch } else { opening };
        let start = fall.unwrap_or(unless_a_jump(level));
        Some(Self { start, end, best, noise, width, has_fallen: fall.is_some() })
    }

    /// The least difference between two stretches' levels that is more than noise.
    pub fn resolution(&self) -> f64 {
        SIGNIFICANT * self.noise * (3.0 / self.width as f64).sqrt()
    }

    /// The fraction of its starting value that the loss has lost by the end.
    pub(super) fn fraction_gone(&self) -> f64 {
        if self.has_fallen { (self.start - self.end) / self.start.abs().max(f64::MIN_POSITIVE) } else { 0.0 }
    }
}
