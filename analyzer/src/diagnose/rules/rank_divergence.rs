//! Replicas whose weights or reduced gradients differ.

use super::{About, LOSS, Rule, Scope, Verdict, columns};
use crate::diagnose::finding::{Finding, Severity};
use crate::model::facts::Facts;
use crate::model::facts::replicas::{begin_apart, common, distance, split_the_model};
use crate::model::{Parameter, Run, Series};
use crate::present::plot::Plot;
use crate::support::words::{Num, listed, some_of};

pub const RULE: Rule = Rule {
    id: "rank-divergence",
    check,
    scope: Scope::AcrossRanks,
    columns: &[columns::NORMS, columns::MOMENTS, columns::DESCRIPTIONS],
    plot: Plot::Loss,
    causes: &[LOSS, &["train-eval-mode", "non-finite"]],
    causes_in_place: &[],
    about: About {
        meaning: "Replicas of one model have different weights.",
        method: "The norm and the mean of each whole parameter are compared with the first rank's. It is an error if \
                 they differ from some step to the end. Their first weights and their gradients tell why.",
        quiet: "Shards, buffers, and ranks that split the model. Replicas that are averaged now and then get a note.",
        remedies: &[
            "The model is called as `ddp.module(x)`, or is not wrapped: call the wrapper.",
            "The last backward pass of a step runs under no_sync(): leave that first.",
            "One rank alone steps a scheduler, clips or loads weights: do it on all.",
        ],
        with_tch: "No: tch has no distributed training",
    },
};

/// How far a weight is apart on two ranks, at each step.
fn gaps(own: &Parameter, theirs: &Parameter) -> Series {
    own.weights.iter().filter_map(|point| Some((point.step, distance(point, theirs.weight_at(point.step)?)))).collect()
}

fn judge(first: &Run, other: &Run) -> Option<Finding> {
    let pairs = common(first, other);
    let all: Vec<_> = pairs.iter().map(|(own, theirs)| (*own, *theirs, gaps(own, theirs))).collect();
    let worst = Series::highest_of(all.iter().flat_map(|(.., gaps)| gaps.iter()));
    let apart = worst.final_stretch(|gap| gap > 0.0);
    let (since, _) = apart.first()?;
    let drifted: Vec<_> = all.iter().filter(|(.., gaps)| gaps.last().is_some_and(|(_, gap)| gap > 0.0)).collect();
    let (own, theirs, _) = drifted.first()?;
    let names = || drifted.iter().map(|(parameter, ..)| &parameter.name);
    // Local SGD lets replicas drift, and averages them now and then.
    let is_averaged = worst.within(..since).values().any(|gap| gap > 0.0);
    let gradients_differ =
        own.grad_at(since).zip(theirs.grad_at(since)).is_some_and(|(own, theirs)| distance(own, theirs) > 0.0);
    let (line, hint) = if begin_apart(own, theirs) {
        (
            "they differ from the start",
            "wrap the whole model in DistributedDataParallel, which copies rank 0's weights, and add or re-initialise \
             no layer afterwards",
        )
    } else if gradients_differ {
        (
            "their gradients differ too, so those are not averaged",
            "call the DistributedDataParallel wrapper, not its .module, and leave no_sync() before the last backward \
             pass of a step",
        )
    } else {
        (
            "their gradients agree, so the updates differ",
            "give every rank the same rate, scheduler steps, clipping and optimizer state, and change weights on all \
             ranks or on none",
        )
    };
    let how_many = some_of(drifted.len(), pairs.len(), "parameter");
    let headline = format!("{how_many} differ between ranks {} and {}, from step {since} on", first.rank, other.rank);
    let finding =
        Finding::new(if is_averaged { Severity::Note } else { Severity::Error }, since..=apart.last()?.0, headline)
            .at(names())
            .line(line)
            .line(format!(
                "they are {}; by the end the gap is at least {} of a weight's size",
                listed(names()),
                Num(apart.last()?.1)
            ))
            .evidence("parameters", drifted.len())
            .evidence("gap", apart.last()?.1)
            .chart("The largest gap between the ranks' weights, over their size", [("gap", worst)])
            .hint(hint);
    Some(Finding { ranks: vec![first.rank, other.rank], ..finding })
}

fn check(facts: &Facts) -> Verdict {
    facts.need_ranks()?;
    facts.need_gradients()?;
    let others = facts.ranks[1..].iter().filter(|other| !split_the_model(facts.run, other));
    let mut findings: Vec<_> = others.filter_map(|other| judge(facts.run, other)).collect();
    findings.sort_by_key(|finding| finding.first_step);
    let mut ranks: Vec<_> = findings.iter().flat_map(|finding| finding.ranks.clone()).collect();
    ranks.sort_unstable();
    ranks.dedup();
    Ok(findings.into_iter().next().map(|finding| Finding { ranks, ..finding }).into_iter().collect())
}
