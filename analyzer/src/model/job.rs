//! The ranks of a run together. Most runs have one.

use std::collections::{BTreeMap, HashMap, HashSet};

use super::{Ending, Parameter, Run, Series, widened};
use crate::support::remark::Remark;

pub struct Job {
    /// In order, and never empty. Each has the merged statistics of sharded parameters.
    pub ranks: Vec<Run>,
    /// Files and parts of files that were left out, and why.
    pub skipped: Vec<Remark>,
}

fn merge_shards(ranks: &mut [Run]) {
    let mut shards: HashMap<&str, BTreeMap<u32, &Parameter>> = HashMap::new();
    for parameter in ranks.iter().flat_map(|run| &run.parameters) {
        if let Some(shard) = parameter.shard() {
            shards.entry(&parameter.name).or_default().entry(shard).or_insert(parameter);
        }
    }
    let whole = |parts: BTreeMap<u32, &Parameter>| {
        let mut parts = parts.into_values();
        let mut whole = parts.next()?.clone();
        parts.for_each(|part| whole.merge(part));
        Some((whole.name.clone(), whole))
    };
    let merged: HashMap<_, _> = shards.into_values().filter_map(whole).collect();
    for parameter in ranks.iter_mut().flat_map(|run| &mut run.parameters) {
        if let Some(whole) = merged.get(&parameter.name) {
            *parameter = whole.clone();
        }
    }
}

impl Job {
    pub fn new(mut ranks: Vec<Run>, skipped: Vec<Remark>) -> Self {
        if ranks.is_empty() {
            ranks.push(Run::default());
        }
        merge_shards(&mut ranks);
        Self { ranks, skipped }
    }

    /// The first rank, with the mean of all ranks' losses and the parameters of other stages.
    pub fn into_pooled(self) -> Run {
        // The run has ended only if every rank has, and it is the first failure that matters.
        let first = Ending::all(&self.ranks).into_iter().next().filter(|first| first.end.is_some());
        let end = first.and_then(|first| self.ranks.iter().find(|run| run.rank == first.ranks[0])?.end.clone());
        let mut ranks = self.ranks.into_iter();
        let mut pooled = Run { end, ..ranks.next().unwrap_or_default() };
        let mut names: HashSet<String> = pooled.parameters.iter().map(|parameter| parameter.name.clone()).collect();
        let has_others = ranks.len() > 0;
        for run in ranks {
            pooled.loss.0.extend(run.loss.0);
            run.components
                .into_iter()
                .for_each(|(name, term)| pooled.components.entry(name).or_default().0.extend(term.0));
            pooled
                .parameters
                .extend(run.parameters.into_iter().filter(|parameter| names.insert(parameter.name.clone())));
            pooled.span = run.span.map_or(pooled.span, |(first, last)| widened(widened(pooled.span, first), last));
            pooled.dropped_rows = pooled.dropped_rows.saturating_add(run.dropped_rows);
        }
        for series in [&mut pooled.loss].into_iter().chain(pooled.components.values_mut()).filter(|_| has_others) {
            *series = Series::averaging(series.iter());
        }
        pooled
    }
}
