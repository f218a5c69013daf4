//! Gradients that an optimizer consumed, and consumes again because nothing cleared them.

use super::{About, LOSS, RUNAWAY, Rule, STILLNESS, Scope, Verdict, columns};
use crate::diagnose::finding::{Finding, Severity};
use crate::model::facts::Facts;
use crate::model::{Run, Series};
use crate::present::plot::Plot;
use crate::support::words::{Num, some_of};

pub const RULE: Rule = Rule {
    id: "stale-gradient",
    check,
    scope: Scope::AnyRank,
    columns: &[columns::VALUES, columns::BACKWARDS],
    plot: Plot::Loss,
    causes: &[LOSS, RUNAWAY, STILLNESS, &["lr-too-high", "over-clipping"]],
    causes_in_place: &[],
    about: About {
        meaning: "An optimizer consumes gradients again, because nothing has cleared them.",
        method: "Between two steps of an optimizer, the norm of its gradients is not 0 before any of the backward \
                 passes.",
        quiet: "Accumulation within a step, a GAN's other network, master copies, and clearing to zeros.",
        remedies: &[
            "zero_grad() is missing, lacks its parentheses, or is called once an epoch.",
            "It is called for one optimizer of several.",
        ],
        with_tch: "Yes",
    },
};

const LEAST_STEPS: usize = 2;

/// For each step of an optimizer but its first, the least norm that it carried into a backward
/// pass since its step before. Anything that clears its gradients in between makes that 0.
fn carried(run: &Run, optimizer: &str) -> Series {
    let steps: Vec<u64> = run.steps.iter().filter(|step| step.optimizer == optimizer).map(|step| step.number).collect();
    let between = |pair: &[u64]| {
        let norms = || {
            run.backwards_within(pair[0] + 1..=pair[1])
                .iter()
                .filter(|backward| !backward.is_repeat)
                .filter_map(|backward| backward.norms.get(optimizer))
        };
        // Master copies get their gradients by hand, and what they held before is overwritten.
        norms().find(|norms| norms.before != norms.after)?;
        Some((pair[1], norms().filter_map(|norms| norms.before).filter(|norm| !norm.is_nan()).reduce(f64::min)?))
    };
    steps.windows(2).filter_map(between).collect()
}

fn judge(run: &Run, optimizer: &str) -> Option<Finding> {
    let carried = carried(run, optimizer);
    let stale = carried.filter(|_, norm| norm > 0.0);
    let ((since, first), (until, last)) = (stale.first()?, stale.last().filter(|_| stale.len() >= LEAST_STEPS)?);
    let whose = if run.optimizers.len() > 1 { format!(" of {optimizer}") } else { String::new() };
    let how_many = some_of(stale.len(), carried.len() + 1, "step");
    let held = run.parameters.iter().filter(|parameter| parameter.optimizer().unwrap_or_default() == optimizer);
    let finding = Finding::new(
        Severity::Error,
        since..=until,
        format!(
            "the gradients{whose} are not cleared: {how_many} add to those of the step before, from step {since} on"
        ),
    )
    .at(held.map(|parameter| &parameter.name))
    .line(format!(
        "their norm before the backward pass is {} at step {since} and {} at step {until}, where it should be 0",
        Num(first),
        Num(last)
    ))
    .evidence("steps", stale.len())
    .evidence("carried_norm", last)
    .chart("The gradient norm that each step takes over from the one before", [("carried over", carried)])
    .hint(
        "call optimizer.zero_grad() once for each step(), for every optimizer, and mind the parentheses; a module's \
         zero_grad() clears only that module",
    );
    Some(finding)
}

fn check(facts: &Facts) -> Verdict {
    facts.need_backward_norms()?;
    facts.need_steps(LEAST_STEPS + 1)?;
    Ok(facts.run.stepping().into_iter().filter_map(|optimizer| judge(facts.run, optimizer)).take(1).collect())
}
