//! Puts together what ranks have measured on their shards, so that no rule meets a number of one shard.

use std::collections::{BTreeMap, HashMap};

use super::{Backward, Parameter, Run, Series};

/// Gives each rank the statistics of whole parameters, and the norms of whole gradients.
pub fn merge(ranks: &mut [Run]) {
    // The stages of a pipeline may use the same names for different parameters.
    let mut stages: BTreeMap<Option<u64>, Vec<&mut Run>> = BTreeMap::new();
    for run in ranks.iter_mut().filter(|run| run.is_sharded()) {
        stages.entry(run.stage()).or_default().push(run);
    }
    for mut ranks in stages.into_values() {
        let holders = holders_of_each_shard(&ranks);
        let summed: Vec<_> =
            holders.iter().map(|group| Summed::over(group.distinct.iter().map(|&at| &*ranks[at]))).collect();
        merge_parameters(&mut ranks);
        for (group, summed) in holders.iter().zip(summed) {
            let backwards = summed.counting_replicas_once(ranks[group.all[0]]);
            group.all.iter().for_each(|&at| replace_norms(ranks[at], &backwards));
        }
    }
}

/// The positions of the ranks that share the same parameters, and of one rank for each set of shards.
#[derive(Default)]
struct Holders {
    all: Vec<usize>,
    distinct: Vec<usize>,
}

fn holders_of_each_shard(ranks: &[&mut Run]) -> Vec<Holders> {
    let mut by_names: BTreeMap<Vec<&str>, BTreeMap<_, Vec<usize>>> = BTreeMap::new();
    for (at, run) in ranks.iter().enumerate() {
        let shards: BTreeMap<_, _> = run.parameters.iter().map(|own| (own.name.as_str(), own.shard())).collect();
        let (names, shards): (_, Vec<Option<u32>>) = shards.into_iter().unzip();
        by_names.entry(names).or_default().entry(shards).or_default().push(at);
    }
    let holders = |by_shards: BTreeMap<_, Vec<usize>>| Holders {
        distinct: by_shards.values().map(|replicas| replicas[0]).collect(),
        all: by_shards.into_values().flatten().collect(),
    };
    by_names.into_values().map(holders).collect()
}

fn merge_parameters(ranks: &mut [&mut Run]) {
    let mut shards: HashMap<&str, BTreeMap<u32, &Parameter>> = HashMap::new();
    for parameter in ranks.iter().flat_map(|run| &run.parameters).filter(|parameter| !parameter.is_empty()) {
        if let Some(shard) = parameter.shard() {
            shards.entry(&parameter.name).or_default().entry(shard).or_insert(parameter);
        }
    }
    let whole = |parts: BTreeMap<u32, &Parameter>| {
        let mut parts = parts.into_values();
        let mut whole = parts.next()?.clone();
        parts.for_each(|part| whole.merge(part));
        whole.take_whole_shape();
        Some((whole.name.clone(), whole))
    };
    let merged: HashMap<_, _> = shards.into_values().filter_map(whole).collect();
    for run in ranks {
        run.has_flat_shards = run.parameters.iter().any(Parameter::is_flattened);
        // Of a parameter that lies with ranks whose files were not given, nothing is known.
        let whole = |own: Parameter| if own.shard().is_some() { merged.get(&own.name).cloned() } else { Some(own) };
        run.parameters = std::mem::take(&mut run.parameters).into_iter().filter_map(whole).collect();
    }
}

/// A backward pass's step, and its number in that step.
type When = (u64, usize);

fn numbered(backwards: &[Backward]) -> impl Iterator<Item = (When, &Backward)> {
    let steps = backwards.chunk_by(|left, right| left.step == right.step);
    steps.flat_map(|step| step.iter().enumerate().map(|(number, backward)| ((backward.step, number), backward)))
}

fn gradient_norms(run: &Run) -> impl Iterator<Item = (u64, f64)> {
    run.parameters.iter().flat_map(|parameter| parameter.grad_norms().0)
}

/// The norms of several ranks' gradients together. A parameter that is not sharded counts once for each rank.
struct Summed {
    backwards: BTreeMap<When, Backward>,
    at_steps: Series,
}

impl Summed {
    /// Backward passes that a rank lacks are left out.
    fn over<'a>(mut ranks: impl Iterator<Item = &'a Run> + Clone) -> Self {
        let at_steps = Series::norm_of(ranks.clone().flat_map(gradient_norms));
        let first = ranks.next().into_iter().flat_map(|run| numbered(&run.backwards));
        let mut backwards: BTreeMap<_, _> = first.map(|(when, backward)| (when, backward.clone())).collect();
        let both = |own: Option<f64>, theirs: Option<f64>| Some(own?.hypot(theirs?));
        for run in ranks {
            let theirs: HashMap<_, _> = numbered(&run.backwards).collect();
            for (when, backward) in &mut backwards {
                for (optimizer, own) in &mut backward.norms {
                    let theirs = theirs.get(when).and_then(|theirs| theirs.norms.get(optimizer)).copied();
                    let theirs = theirs.unwrap_or_default();
                    (own.before, own.after) = (both(own.before, theirs.before), both(own.after, theirs.after));
                }
            }
        }
        Self { backwards, at_steps }
    }

    /// The gradients at the latest measured step tell how much too large the sums are. Clipping does not change that.
    fn counting_replicas_once(mut self, merged: &Run) -> BTreeMap<When, Backward> {
        let (whole, mut factor) = (Series::norm_of(gradient_norms(merged)), 1.0);
        for backward in self.backwards.values_mut() {
            let measured = whole.at(backward.step).zip(self.at_steps.at(backward.step));
            factor = measured.map(|(whole, summed)| whole / summed).filter(|own| own.is_normal()).unwrap_or(factor);
            for norms in backward.norms.values_mut() {
                [&mut norms.before, &mut norms.after].into_iter().flatten().for_each(|norm| *norm *= factor);
            }
        }
        self.backwards
    }
}

fn replace_norms(run: &mut Run, merged: &BTreeMap<When, Backward>) {
    let with_merged = |(when, own): (When, &Backward)| Backward {
        norms: merged.get(&when).map(|merged| merged.norms.clone()).unwrap_or_default(),
        ..*own
    };
    run.backwards = numbered(&run.backwards).map(with_merged).collect();
}
