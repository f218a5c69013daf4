//! What a trace's rows tell of each pass's batch.

use std::collections::BTreeMap;

use super::provenance::{Signature, signature};
use super::{HashMap, HashSet, LEAST_ELEMENTS, LEAST_SAMPLES};
use crate::{Kind, Role, Row, Text, detail, name, signals};

/// A pass may call a loss function thousands of times.
const MOST_TARGETS: usize = 16;
/// The passes that may still have further rows, in a run that is being recorded.
const OPEN_PASSES: usize = 64;

/// The first tensor of a batch's inputs or targets.
#[derive(Clone, Copy)]
struct First {
    numel: u64,
    samples: Option<u64>,
}

#[derive(Clone, Default)]
pub(super) struct Pass {
    /// The inputs' and the targets'.
    first: [Option<First>; 2],
    batch_size: Option<u64>,
    /// The fewest targets that a loss function did not ignore.
    valid_targets: Option<u64>,
    /// Of the batch's tensors, and of the loss functions' targets.
    pub batch: Vec<Signature>,
    pub targets: Vec<Signature>,
    /// The sums of its inputs' fingerprints: of those with few elements, and of the others.
    pub short_inputs: Option<u64>,
    pub long_inputs: Option<u64>,
}

#[derive(Clone, Default)]
pub(super) struct Survey {
    /// By pass; in a trace without those, by step.
    passes: BTreeMap<u64, Pass>,
    unknown: Pass,
    /// The layouts of batches, by whether they are targets and by their number of elements.
    layouts: HashMap<(bool, u64), detail::Layout>,
    /// The modules and loss functions that have had a tensor with a short first axis, and its number of elements.
    of_few_samples: HashSet<(Text, u64)>,
    /// The numbers of elements that targets have had, up to [`LEAST_ELEMENTS`].
    short_targets: HashSet<u64>,
    /// Whether the model reads token ids.
    pub has_tokens: bool,
}

fn pass_of(row: &Row) -> u64 {
    row.pass.unwrap_or(row.step)
}

fn parsed<T: serde::de::DeserializeOwned>(row: &Row) -> Option<T> {
    serde_json::from_str(row.detail.as_ref()?).ok()
}

pub(super) fn numel(row: &Row) -> u64 {
    row.stats.map_or(0, |stats| stats.numel)
}

/// Version 1 has only the samples' fingerprints to count.
pub(super) fn sample_count(row: &Row) -> Option<u64> {
    row.value.map(|count| count as u64).or(row.samples.as_ref().map(|samples| samples.len() as u64))
}

fn holds_ids(layout: &detail::Layout) -> bool {
    ["int32", "int64"].contains(&&*layout.dtype)
}

impl Survey {
    pub fn add(&mut self, row: &Row) {
        let (is_first, is_target) = (row.index.unwrap_or(0) == 0, &*row.name == name::TARGETS);
        match row.kind {
            Kind::Tensor if row.role != Some(Role::Weight) && row.role != Some(Role::Buffer) => {
                parsed(row).into_iter().for_each(|tensor: detail::Tensor| self.add_layout(row, tensor.layout));
            }
            Kind::Pass => {
                let loader = parsed(row).and_then(|pass: detail::Pass| pass.loader);
                self.passes.entry(pass_of(row)).or_default().batch_size = loader.and_then(|loader| loader.batch_size);
            }
            Kind::Signal if &*row.name == signals::VALID_TARGETS.name => {
                let valid = &mut self.passes.entry(pass_of(row)).or_default().valid_targets;
                *valid =
                    valid.iter().copied().chain(row.value.map(|count| count as u64).filter(|&count| count > 0)).min();
            }
            Kind::Batch => {
                let pass = self.passes.entry(pass_of(row)).or_default();
                pass.batch.extend(signature(row));
                if is_first {
                    pass.first[usize::from(is_target)] = Some(First { numel: numel(row), samples: sample_count(row) });
                }
                if is_target {
                    self.short_targets.insert(numel(row).min(LEAST_ELEMENTS));
                } else if let Some(fingerprint) = row.fingerprint.filter(|_| row.role != Some(Role::Computed)) {
                    let sum = if numel(row) < LEAST_ELEMENTS { &mut pass.short_inputs } else { &mut pass.long_inputs };
                    *sum = Some(sum.unwrap_or(0).wrapping_add(fingerprint));
                }
            }
            Kind::Operand if !is_first => {
                let targets = &mut self.passes.entry(pass_of(row)).or_default().targets;
                let own = signature(row).unwrap_or([numel(row), 0, 0]);
                targets.extend((targets.len() < MOST_TARGETS && !targets.contains(&own)).then_some(own));
                self.short_targets.insert(numel(row).min(LEAST_ELEMENTS));
            }
            _ => {}
        }
    }

    fn add_layout(&mut self, row: &Row, layout: detail::Layout) {
        let (is_first, is_target) = (row.index.unwrap_or(0) == 0, &*row.name == name::TARGETS);
        let numel = layout.shape.iter().fold(1, |numel: u64, &size| numel.saturating_mul(size as u64));
        let is_an_input = row.role == Some(Role::Input) || (row.role == Some(Role::Batch) && !is_target);
        self.has_tokens |= is_an_input && holds_ids(&layout) && (is_first || layout.shape.len() == 2);
        if row.role != Some(Role::Batch) {
            let is_short = layout.shape.first().is_some_and(|&size| (size as u64) < LEAST_SAMPLES);
            self.of_few_samples.extend(is_short.then(|| (row.name.clone(), numel)));
        } else if is_first && self.layouts.get(&(is_target, numel)).is_none_or(|known| layout.shape < known.shape) {
            self.layouts.insert((is_target, numel), layout);
        }
    }

    pub fn forget_old_passes(&mut self) {
        while self.passes.len() > OPEN_PASSES {
            self.passes.pop_first();
        }
    }

    pub fn pass(&self, row: &Row) -> &Pass {
        self.passes.get(&pass_of(row)).unwrap_or(&self.unknown)
    }

    /// The fewest samples that a pass may have had.
    pub fn samples_in(&self, pass: &Pass) -> u64 {
        let layout = |is_target: bool| self.layouts.get(&(is_target, pass.first[usize::from(is_target)]?.numel));
        let count = |is_target: bool| {
            let first_axis = || Some(layout(is_target)?.shape.first().map_or(1, |&size| size as u64));
            pass.first[usize::from(is_target)].map(|first| first.samples.or_else(first_axis).unwrap_or(0))
        };
        // Token ids may have time as their first axis, unless each row has one target.
        let has_a_target_each = pass.first[1].is_some_and(|targets| Some(targets.numel) == count(false));
        let second_axis = layout(false).and_then(|layout| match layout.shape[..] {
            [_, second] if holds_ids(layout) && !has_a_target_each => Some(second as u64),
            _ => None,
        });
        let others = [count(true), pass.batch_size.or(second_axis), pass.valid_targets];
        others.into_iter().flatten().fold(count(false).unwrap_or(0), u64::min)
    }

    /// Whether a tensor that is not the whole batch may be a few of its samples, as a loop over those makes it.
    pub fn may_be_a_few_samples(&self, row: &Row, pass: &Pass) -> bool {
        let is_one_input = |inputs: First| inputs.numel == numel(row).saturating_mul(self.samples_in(pass));
        numel(row) < LEAST_SAMPLES
            || self.of_few_samples.contains(&(row.name.clone(), numel(row)))
            || (row.kind != Kind::Operand && pass.first[0].is_some_and(is_one_input))
    }

    /// Whether a tensor has a number for each target. A loss that is written by hand shows none.
    pub fn may_be_a_prediction(&self, row: &Row, pass: &Pass) -> bool {
        let has_targets = pass.first[1].is_some() || !pass.targets.is_empty();
        self.short_targets.contains(&numel(row)) || (!has_targets && numel(row) == self.samples_in(pass))
    }
}
