//! A loss scaler that skips a large share of steps, or whose scale collapses.

use traintape_schemas::signals;

use super::{About, LOSS, Rule, STILLNESS, Scope, Verdict, columns};
use crate::diagnose::finding::{Finding, Severity};
use crate::model::Series;
use crate::model::facts::Facts;
use crate::present::plot::Plot;
use crate::support::words::{Num, some_of};

pub const RULE: Rule = Rule {
    id: "skipped-steps",
    check,
    scope: Scope::AnyRank,
    columns: &[columns::VALUES, columns::DESCRIPTIONS],
    plot: Plot::Loss,
    causes: &[LOSS, STILLNESS],
    causes_in_place: &[],
    about: About {
        meaning: "The loss scaler skips a large share of steps, or its scale collapses.",
        method: "After the first step that goes through, more than 15% are skipped. Or the scale falls below 1.",
        quiet: "Calibration at the start, and the skip after each growth.",
        remedies: &[
            "A gradient is NaN at any scale: look for sqrt or log at 0.",
            "The scaler grows too fast, or is built anew: use its defaults.",
            "float16 overflows: use bfloat16.",
        ],
        with_tch: "No: tch has no loss scaler",
    },
};

/// The default scaler skips one step in 2,000.
const LARGE_SHARE: f64 = 0.15;
const LEAST_SKIPS: usize = 4;
/// Below this, scaling shrinks the gradients that it is there to keep from underflowing.
const COLLAPSED: f64 = 1.0;

fn check(facts: &Facts) -> Verdict {
    let run = facts.run;
    let Some(scales) = run.signals.series(signals::LOSS_SCALE) else { return Ok(vec![]) };
    let scales = Series::averaging(scales.iter());
    // Calibration lowers the scale at each skip, until a step goes through.
    let is_calibrating = |at: usize| {
        run.is_skipped(scales.0[at].0)
            && scales.0[at].1 >= COLLAPSED
            && scales.0.get(at + 1).is_none_or(|next| next.1 < scales.0[at].1)
    };
    let settled = (0..scales.len()).take_while(|&at| is_calibrating(at)).count();
    let has_collapsed = scales.last().is_some_and(|(_, scale)| scale < COLLAPSED)
        && scales.first().is_some_and(|(_, scale)| scale > COLLAPSED);
    let steps = &scales.0
        [if has_collapsed && scales.0.get(settled).is_none_or(|next| run.is_skipped(next.0)) { 0 } else { settled }..];
    let skips: Vec<u64> = steps.iter().map(|(step, _)| *step).filter(|&step| run.is_skipped(step)).collect();
    // From the skip on after which they are that frequent for good.
    let is_frequent = |&(at, &step): &(usize, &u64)| {
        let share = |skips: usize, steps: u64| skips as f64 / steps as f64 > LARGE_SHARE;
        skips.get(at + LEAST_SKIPS - 1).is_some_and(|&later| {
            share(LEAST_SKIPS, later - step + 1) && share(skips.len() - at, run.last_step() - step + 1)
        })
    };
    let onset =
        skips.iter().enumerate().find(is_frequent).or(skips.iter().enumerate().next().filter(|_| has_collapsed));
    let (Some((at, &since)), Some(&until), Some((_, last))) = (onset, skips.last(), scales.last()) else {
        return Ok(vec![]);
    };
    let (first, due) = (scales.at(since).unwrap_or(last), scales.within(since..).len());
    let headline = format!("the loss scaler skips {}, from step {since} on", some_of(skips.len() - at, due, "step"));
    let hint = match has_collapsed {
        true => {
            "the gradients are not finite at any scale: look for sqrt, log or a division at 0, or an overflow in \
             float16, and try bfloat16"
        }
        false => {
            "leave the scaler's growth settings at their defaults, build it once, and call update() after each step; \
             or use bfloat16, which needs no scaler"
        }
    };
    let finding =
        Finding::new(if has_collapsed { Severity::Error } else { Severity::Warning }, since..=until, headline)
            .line(format!("its scale is {} there and {} at the end", Num(first), Num(last)))
            .evidence("skipped", skips.len() - at)
            .evidence("last_scale", last)
            .chart("The loss scale", [("scale", scales.clone())])
            .hint(hint);
    Ok(vec![finding])
}
