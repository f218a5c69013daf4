//! A loss whose prediction and target broadcast against each other.

use traintape_schemas::{Role, signals};

use super::{About, LOSS, Rule, Scope, Verdict, columns};
use crate::diagnose::finding::{Finding, Severity};
use crate::model::facts::Facts;
use crate::model::{Criterion, Run};
use crate::present::plot::Plot;

pub const RULE: Rule = Rule {
    id: "loss-broadcast",
    check,
    scope: Scope::AnyRank,
    columns: &[columns::DESCRIPTIONS, columns::PASSES],
    plot: Plot::Loss,
    causes: &[LOSS, &["dead-units", "loss-imbalance", "lr-too-high", "saturated-units"]],
    causes_in_place: &[],
    about: About {
        meaning: "A loss's prediction and target broadcast against each other, as (N, 1) and (N) do, so that the \
                  model learns only the mean.",
        method: "The broadcast of a loss function's operands is larger than either. For a loss that is written by \
                 hand, the first step's graph has an N by N difference between N predictions and a constant.",
        quiet: "A scalar target, and pairwise losses that add an axis on purpose.",
        remedies: &["The last layer gives (N, 1): squeeze it, or unsqueeze the target."],
        with_tch: "With the recorder's loss functions",
    },
};

const ELEMENTWISE: [&str; 7] =
    ["mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss", "poisson_nll_loss", "kl_div", "soft_margin_loss"];
const HINT: &str = "give both one shape, with prediction.squeeze(-1) or target.unsqueeze(-1); as it is, the best that \
                    the model can do is to predict the mean";

fn shown(shape: &[usize]) -> String {
    format!("({})", shape.iter().map(usize::to_string).collect::<Vec<_>>().join(", "))
}

/// The shapes of the prediction, the target and their broadcast, if that is larger than either.
fn shapes<'a>(run: &'a Run, call: &Criterion) -> Option<(&'a [usize], &'a [usize], Vec<usize>)> {
    let shape = |index, point| Some(&run.layout(Role::Operand, &call.function, call.call, index, point)?.shape[..]);
    let (prediction, target) = (shape(0, call.prediction.as_ref()?)?, shape(1, call.target.as_ref()?)?);
    let from_the_end = |shape: &[usize], axis: usize| shape.len().checked_sub(axis + 1).map_or(1, |at| shape[at]);
    let both: Vec<_> = (0..prediction.len().max(target.len()))
        .rev()
        .map(|axis| from_the_end(prediction, axis).max(from_the_end(target, axis)))
        .collect();
    let size = |shape: &[usize]| shape.iter().fold(1usize, |size, axis| size.saturating_mul(*axis));
    (size(&both) > size(prediction).max(size(target))).then_some((prediction, target, both))
}

fn check(facts: &Facts) -> Verdict {
    let run = facts.run;
    if let Some((step, size)) = run.signals.series(signals::BROADCAST).and_then(|sizes| sizes.first()) {
        let headline = format!(
            "the loss subtracts {size} targets from {size} predictions crosswise, into a table of {size} by {size}"
        );
        let finding = Finding::new(Severity::Error, run.since(step), headline)
            .line("one of them has the shape (N, 1), and the other (N)");
        return Ok(vec![finding.evidence("samples", size).hint(HINT)]);
    }
    facts.need_criteria()?;
    facts.need_descriptions()?;
    let calls = run.passes.iter().flat_map(|pass| pass.criteria.iter().map(move |call| (pass, call)));
    let mut spread = calls
        .filter(|(_, call)| ELEMENTWISE.contains(&call.function.as_str()))
        .filter_map(|(pass, call)| Some((pass, call, shapes(run, call)?)));
    let finding = spread.next().map(|(pass, call, (prediction, target, both))| {
        let is_trained_on = pass.phase == traintape_schemas::Phase::Train
            || spread.any(|(pass, ..)| pass.phase == traintape_schemas::Phase::Train);
        let headline = format!(
            "{} compares a prediction of shape {} with a target of shape {}",
            call.function,
            shown(prediction),
            shown(target)
        );
        Finding::new(if is_trained_on { Severity::Error } else { Severity::Warning }, run.since(pass.step), headline)
            .line(format!("they broadcast to {}, so each prediction is held against every target", shown(&both)))
            .lines((!is_trained_on).then(|| "it happens in evaluation only".into()))
            .evidence("prediction", prediction)
            .evidence("target", target)
            .hint(HINT)
    });
    Ok(finding.into_iter().collect())
}
