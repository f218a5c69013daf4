//! A random generator that returns to an earlier state during training.

use std::collections::HashMap;

use traintape_schemas::Phase;

use super::{About, LOSS, Rule, Scope, Verdict, columns};
use crate::diagnose::finding::{Finding, Severity};
use crate::model::facts::Facts;
use crate::model::{GeneratorState, Run, Series};
use crate::present::plot::Plot;
use crate::support::words::{counted, some_of};

pub const RULE: Rule = Rule {
    id: "rng-replay",
    check,
    scope: Scope::AnyRank,
    columns: &[columns::BATCHES, columns::DESCRIPTIONS],
    plot: Plot::BatchRepeats,
    causes: &[LOSS, &["duplicate-batch"]],
    causes_in_place: &[],
    about: About {
        meaning: "PyTorch's random generator returns to an earlier state, so that dropout, noise or the order of \
                  samples repeats.",
        method: "The generator's state is hashed at each training pass, at each backward pass, and whenever the \
                 program sets it. It is a warning if two steps or more make a draw that an earlier step made.",
        quiet: "Replays within a step, as for checkpointing. A generator that is never used, or that is saved and \
                restored around an evaluation.",
        remedies: &[
            "manual_seed() is called in the loop, or at each epoch: call it once.",
            "An evaluation sets a seed: wrap it in torch.random.fork_rng(), or give it a Generator of its own.",
        ],
        with_tch: "No: tch has no getter for the generator's state",
    },
};

const LEAST_REPLAYS: usize = 2;

/// Whether training drew numbers between two states, rather than an evaluation or a seed changing them.
fn is_a_draw(run: &Run, from: &GeneratorState, to: &GeneratorState) -> bool {
    let passes = run.passes_of(from.step).iter().chain(run.passes_of(to.step));
    let mut between = passes.filter(|pass| {
        (from.step, from.order) < (pass.step, pass.order) && (pass.step, pass.order) < (to.step, to.order)
    });
    !to.is_set
        && from.fingerprint != to.fingerprint
        && between.all(|pass| pass.phase == Phase::Train || pass.phase == Phase::Other && pass.step == to.step)
}

fn check(facts: &Facts) -> Verdict {
    let run = facts.run;
    if run.generator.is_empty() {
        return Err(if run.is_from_tch() {
            "tch does not show its generator's state"
        } else {
            "the trace has no generator states"
        }
        .into());
    }
    let beginnings: Vec<u64> =
        run.steps.iter().map(|step| step.number).filter(|&step| facts.begins_anew(step)).collect();
    let (mut first_steps, mut replays, mut origins) = (HashMap::new(), Vec::new(), Vec::new());
    for pair in run.generator.windows(2).filter(|pair| is_a_draw(run, &pair[0], &pair[1])) {
        // A resumed run, or another trial, may start from the first seed again.
        let (step, piece) = (pair[1].step, beginnings.partition_point(|&start| start <= pair[1].step));
        let earlier = *first_steps.entry((piece, pair[0].fingerprint, pair[1].fingerprint)).or_insert(step);
        origins.push((step, earlier as f64));
        // Within a step, a replay is meant: for checkpoints, or to give two passes the same dropout.
        replays.extend((earlier < step).then_some((step, earlier)));
    }
    replays.dedup_by_key(|(step, _)| *step);
    let (Some(&(step, earlier)), Some(&(until, _))) =
        (replays.first(), replays.last().filter(|_| replays.len() >= LEAST_REPLAYS))
    else {
        return Ok(vec![]);
    };
    let since = if step == earlier + 1 { earlier } else { step };
    let seeds = run.generator.iter().filter(|state| state.is_set && state.step + 1 >= since).count();
    let headline = format!("the random generator repeats itself: step {step} draws the numbers of step {earlier}");
    let finding = Finding::new(Severity::Warning, since..=until, headline)
        .line(format!(
            "{} do so, and get the same dropout, noise or order of samples",
            some_of(replays.len(), facts.tracks.iter().map(|track| track.steps.len()).sum(), "step")
        ))
        .lines((seeds > 0).then(|| format!("the program sets its state {} from there on", counted(seeds, "time"))))
        .evidence("steps", replays.len())
        .chart(
            "The step at which each step's random numbers were first drawn",
            [("first drawn at", Series::averaging(origins))],
        )
        .hint(
            "seed once, before training; code that needs fixed numbers, such as an evaluation, should use a \
             torch.Generator of its own or torch.random.fork_rng()",
        );
    Ok(vec![finding])
}
