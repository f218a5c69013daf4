//! The ranks of a run together. Most runs have one.

use std::collections::{HashMap, HashSet};

use super::{Ending, Parameter, Run, Series, shards, widened};
use crate::support::remark::Remark;

pub struct Job {
    /// In order, and never empty. Each has the merged statistics of sharded parameters.
    pub ranks: Vec<Run>,
    /// Files and parts of files that were left out, and why.
    pub skipped: Vec<Remark>,
}

/// Only the last stage of a pipeline computes the loss, and all stages train on it.
fn share_loss_among_stages(ranks: &mut [Run]) {
    let lacks_loss = |run: &Run| run.loss.is_empty() && (run.is_an_earlier_stage() || run.stage().is_some());
    if ranks.iter().any(lacks_loss) {
        let loss = Series::averaging(ranks.iter().flat_map(|run| run.loss.iter()));
        for run in ranks.iter_mut().filter(|run| lacks_loss(run)) {
            run.loss = loss.clone();
        }
    }
}

impl Job {
    pub fn new(mut ranks: Vec<Run>, skipped: Vec<Remark>) -> Self {
        if ranks.is_empty() {
            ranks.push(Run::default());
        }
        shards::merge(&mut ranks);
        share_loss_among_stages(&mut ranks);
        Self { ranks, skipped }
    }

    /// The first rank, with the mean of all ranks' losses and the parameters of other stages.
    pub fn into_pooled(self) -> Run {
        // The run has ended only if every rank has, and it is the first failure that matters.
        let first = Ending::all(&self.ranks).into_iter().next().filter(|first| first.end.is_some());
        let end = first.and_then(|first| self.ranks.iter().find(|run| run.rank == first.ranks[0])?.end.clone());
        let mut ranks = self.ranks.into_iter();
        let mut pooled = Run { end, ..ranks.next().unwrap_or_default() };
        let first_stage = pooled.stage();
        let mut stages_by_name: HashMap<String, HashSet<Option<u64>>> =
            pooled.parameters.iter().map(|parameter| (parameter.name.clone(), [first_stage].into())).collect();
        let has_others = ranks.len() > 0;
        for run in ranks {
            let stage = run.stage();
            pooled.loss.0.extend(run.loss.0);
            run.components
                .into_iter()
                .for_each(|(name, term)| pooled.components.entry(name).or_default().0.extend(term.0));
            for own in run.parameters {
                let stages = stages_by_name.entry(own.name.clone()).or_default();
                if stages.insert(stage) {
                    let taken_by_another = stage.filter(|_| stages.len() > 1);
                    let name = taken_by_another.map_or(own.name.clone(), |stage| format!("stage{stage}.{}", own.name));
                    pooled.parameters.push(Parameter { name, ..own });
                }
            }
            pooled.span = run.span.map_or(pooled.span, |(first, last)| widened(widened(pooled.span, first), last));
            pooled.dropped_rows = pooled.dropped_rows.saturating_add(run.dropped_rows);
        }
        for series in [&mut pooled.loss].into_iter().chain(pooled.components.values_mut()).filter(|_| has_others) {
            *series = Series::averaging(series.iter());
        }
        pooled
    }
}
