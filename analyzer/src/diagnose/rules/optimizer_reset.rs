//! An optimizer whose state starts again, over and over.

use super::{About, LOSS, Rule, Scope, Verdict, columns};
use crate::diagnose::finding::{Finding, Severity};
use crate::model::facts::Facts;
use crate::model::{Series, median};
use crate::present::plot::Plot;
use crate::support::words::counted;

pub const RULE: Rule = Rule {
    id: "optimizer-reset",
    check,
    scope: Scope::AnyRank,
    columns: &[columns::VALUES, columns::RATES],
    plot: Plot::UpdateRatio,
    causes: &[LOSS, &["dead-units"]],
    causes_in_place: &[],
    about: About {
        meaning: "An optimizer's state starts again, over and over.",
        method: "The count of steps in its state returns to 1 three times or more.",
        quiet: "A change of optimizer between phases, a resumed run, a new model for each fold, and optimizers \
                without state.",
        remedies: &[
            "The optimizer is built inside the loop: build it once.",
            "It is built anew to change the rate: use a scheduler.",
        ],
        with_tch: "Yes",
    },
};

/// Fewer are changes between phases.
const LEAST_RESETS: usize = 3;

fn judge(facts: &Facts, optimizer: &str, ages: &Series) -> Option<Finding> {
    let run = facts.run;
    let ages = ages.filter(|step, _| !run.is_skipped(step));
    let is_reset = |pair: &&[(u64, f64)]| pair[1].1 <= pair[0].1.min(1.0) && !facts.begins_anew(pair[1].0);
    let resets: Vec<u64> = ages.0.windows(2).filter(is_reset).map(|pair| pair[1].0).collect();
    let (&since, &until) = (resets.first()?, resets.last().filter(|_| resets.len() >= LEAST_RESETS)?);
    let period = median(resets.windows(2).map(|pair| (pair[1] - pair[0]) as f64))? as usize;
    let headline = format!(
        "the state of {optimizer} starts again {}, every {}",
        counted(resets.len(), "time"),
        if period == 1 { "step".into() } else { counted(period, "step") }
    );
    let finding = Finding::new(Severity::Warning, since..=until, headline)
        .line(format!(
            "the first time is at step {since}; its momentum and its estimates of the gradients' size are lost each \
             time"
        ))
        .evidence("resets", resets.len())
        .chart("The steps that the optimizer's state has seen", [(optimizer, ages.clone())])
        .hint(
            "build the optimizer once, outside the loop; to change the rate, use a scheduler or set \
             param_groups[0]['lr']",
        );
    Some(finding)
}

fn check(facts: &Facts) -> Verdict {
    facts.need_steps(LEAST_RESETS + 1)?;
    Ok(facts.run.optimizer_steps.iter().filter_map(|(optimizer, ages)| judge(facts, optimizer, ages)).take(1).collect())
}
