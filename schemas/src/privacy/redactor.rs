//! Takes out of a row what would give a sample away.

use std::collections::BTreeMap;

use super::file::Exact;
use super::provenance::{Provenance, Signature, signature};
use super::{HashMap, HashSet, Key, Precision};
use crate::{Kind, Phase, Role, Row, Text, detail, name};

/// With fewer samples in a batch, its statistics are too nearly those of each.
const LEAST_SAMPLES: u64 = 8;
/// With fewer elements, even two digits of a tensor's statistics may tell what they are.
const LEAST_ELEMENTS: u64 = 16;
/// The statistics of so few numbers are those numbers. Of a prediction, they give the target, with the loss.
const MOST_SPELLED_OUT: u64 = 4;

const MOST_TARGETS: usize = 16;

/// Who gets the rows.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Audience {
    /// The trace as it is recorded.
    Trace,
    /// A bundle or a page, which is made to be posted. It has no exact minimum or maximum of the data.
    Post,
}

/// The first tensor of a batch's inputs or targets.
#[derive(Clone, Copy)]
struct First {
    numel: u64,
    samples: Option<u64>,
}

#[derive(Clone, Default)]
struct Pass {
    /// The inputs' and the targets'.
    first: [Option<First>; 2],
    batch_size: Option<u64>,
    /// Of the batch's tensors, and of the loss functions' targets.
    batch: Vec<Signature>,
    targets: Vec<Signature>,
    /// The sums of its inputs' fingerprints: of those with few elements, and of the others.
    inputs: [Option<u64>; 2],
}

/// Serves the rows of one rank of one trace. It must [`survey`](Self::survey) rows before it
/// [`redact`](Self::redact)s them, as many at once as there are. It takes what it has not been shown
/// for the worst.
#[derive(Clone)]
pub struct Redactor {
    key: Key,
    audience: Audience,
    provenance: Provenance,
    /// By pass; in a trace without those, by step.
    passes: BTreeMap<u64, Pass>,
    /// The layouts of batches, by whether they are targets and by their number of elements.
    layouts: HashMap<(bool, u64), detail::Layout>,
    /// The modules and loss functions that have had a tensor with a short first axis, and its number of elements.
    of_few_samples: HashSet<(Text, u64)>,
    /// The sizes of the targets that are [spelled out](MOST_SPELLED_OUT), in any pass.
    short_targets: HashSet<u64>,
    /// For other passes and for training: the latest inputs, and the step since which they have not changed.
    streaks: [Option<(u64, u64)>; 2],
}

fn pass_of(row: &Row) -> u64 {
    row.pass.unwrap_or(row.step)
}

fn parsed<T: serde::de::DeserializeOwned>(row: &Row) -> Option<T> {
    serde_json::from_str(row.detail.as_ref()?).ok()
}

fn numel(row: &Row) -> u64 {
    row.stats.map_or(0, |stats| stats.numel)
}

fn size_of_layout(layout: &detail::Layout) -> u64 {
    layout.shape.iter().fold(1, |numel, &size| numel.saturating_mul(size as u64))
}

/// Version 1 has only the samples' fingerprints to count.
fn sample_count(row: &Row) -> Option<u64> {
    row.value.map(|count| count as u64).or(row.samples.as_ref().map(|samples| samples.len() as u64))
}

impl Redactor {
    /// Batches' fingerprints are stored under `key`.
    pub fn new(key: Key, audience: Audience) -> Self {
        Self {
            key,
            audience,
            provenance: Provenance::default(),
            passes: BTreeMap::new(),
            layouts: HashMap::default(),
            of_few_samples: HashSet::default(),
            short_targets: HashSet::default(),
            streaks: [None; 2],
        }
    }

    /// Whether rows of a kind tell [`survey`](Self::survey) anything.
    pub fn surveys(kind: Kind) -> bool {
        use Kind::*;
        matches!(kind, Batch | Operand | Pass | Tensor | InitialWeight | GradInput | GradOutput)
    }

    /// Takes in what a row tells of its pass and of the model. Rows may come in any order.
    pub fn survey(&mut self, row: &Row) {
        let (is_first, is_target) = (row.index.unwrap_or(0) == 0, &*row.name == name::TARGETS);
        match row.kind {
            Kind::Tensor if row.role == Some(Role::Batch) && is_first => {
                let Some(detail::Tensor { layout, .. }) = parsed(row) else { return };
                let known = self.layouts.entry((is_target, size_of_layout(&layout))).or_insert_with(|| layout.clone());
                if layout.shape < known.shape {
                    *known = layout;
                }
            }
            Kind::Tensor if matches!(row.role, Some(Role::Input | Role::Output | Role::Operand)) => {
                let Some(detail::Tensor { layout, .. }) = parsed(row) else { return };
                if layout.shape.first().is_some_and(|&size| (size as u64) < LEAST_SAMPLES) {
                    self.of_few_samples.insert((row.name.clone(), size_of_layout(&layout)));
                }
            }
            Kind::Pass => {
                let loader = parsed(row).and_then(|pass: detail::Pass| pass.loader);
                self.passes.entry(pass_of(row)).or_default().batch_size = loader.and_then(|loader| loader.batch_size);
            }
            Kind::Batch => {
                let pass = self.passes.entry(pass_of(row)).or_default();
                pass.batch.extend(signature(row));
                if is_first {
                    pass.first[usize::from(is_target)] = Some(First { numel: numel(row), samples: sample_count(row) });
                }
                if is_target {
                    self.short_targets.extend(Some(numel(row)).filter(|numel| *numel <= MOST_SPELLED_OUT));
                } else if let Some(fingerprint) = row.fingerprint.filter(|_| row.role != Some(Role::Computed)) {
                    let sum = pass.inputs[usize::from(numel(row) >= LEAST_ELEMENTS)].get_or_insert(0);
                    *sum = sum.wrapping_add(fingerprint);
                }
            }
            Kind::Operand if !is_first => {
                let pass = self.passes.entry(pass_of(row)).or_default();
                // A pass may call a loss function thousands of times.
                let own = signature(row).unwrap_or([numel(row), 0, 0]);
                pass.targets.extend((pass.targets.len() < MOST_TARGETS && !pass.targets.contains(&own)).then_some(own));
                self.short_targets.extend(Some(numel(row)).filter(|numel| *numel <= MOST_SPELLED_OUT));
            }
            _ => self.provenance.note_weights(row),
        }
    }

    /// Keeps what it knows of the latest passes only, which may have further rows.
    pub fn forget_old_passes(&mut self) {
        const KEPT: usize = 64;
        while self.passes.len() > KEPT {
            self.passes.pop_first();
        }
    }

    /// The fewest samples that a pass may have had.
    fn samples_in(&self, pass: &Pass) -> u64 {
        let layout = |is_target: bool| self.layouts.get(&(is_target, pass.first[usize::from(is_target)]?.numel));
        let count = |is_target: bool| {
            let first_axis = || Some(layout(is_target)?.shape.first().map_or(1, |&size| size as u64));
            pass.first[usize::from(is_target)].map(|first| first.samples.or_else(first_axis).unwrap_or(0))
        };
        // Token ids may have time as their first axis, unless each row has one target.
        let has_a_target_each = pass.first[1].is_some_and(|targets| Some(targets.numel) == count(false));
        let second_axis = layout(false).and_then(|layout| match layout.shape[..] {
            [_, second] if layout.dtype.contains("int") && !has_a_target_each => Some(second as u64),
            _ => None,
        });
        [count(true), pass.batch_size.or(second_axis)].into_iter().flatten().fold(count(false).unwrap_or(0), u64::min)
    }

    /// Whether a tensor that is not the whole batch may be a few of its samples, as a loop over those makes it.
    fn is_a_part(&self, row: &Row, pass: &Pass, samples: u64) -> bool {
        let is_one_input = pass.first[0].is_some_and(|inputs| inputs.numel == numel(row).saturating_mul(samples));
        numel(row) < LEAST_SAMPLES
            || self.of_few_samples.contains(&(row.name.clone(), numel(row)))
            || (is_one_input && row.kind != Kind::Operand)
    }

    fn precision_of(&mut self, row: &Row) -> Precision {
        let is_prediction = row.kind == Kind::Operand && row.index == Some(0);
        let is_computed = match row.kind {
            Kind::Input | Kind::Output => self.provenance.is_computed(row),
            Kind::Operand => is_prediction && self.provenance.is_computed(row),
            Kind::Units => self.provenance.is_of_a_computed_input(row),
            Kind::Batch => false,
            // The count of valid targets is a length, as a shape is.
            Kind::Signal if name::TARGET_TALLY[1..].contains(&&*row.name) => false,
            _ => return Precision::Exact,
        };
        let unknown = Pass::default();
        let (pass, numel) = (self.passes.get(&pass_of(row)).unwrap_or(&unknown), numel(row));
        // A program may swap a loss function's operands.
        let may_be_raw = !is_computed && (!is_prediction || pass.targets.iter().any(|[size, ..]| *size == numel));
        let is_among = |known: &[Signature]| signature(row).is_some_and(|signature| known.contains(&signature));
        let is_raw = may_be_raw || is_among(&pass.batch) || is_among(&pass.targets);
        if !is_raw && (numel > MOST_SPELLED_OUT || !self.short_targets.contains(&numel)) {
            return Precision::Exact;
        }
        let (samples, is_a_number) = (self.samples_in(pass), matches!(row.kind, Kind::Units | Kind::Signal));
        let is_a_part =
            !is_a_number && row.kind != Kind::Batch && !is_among(&pass.batch) && self.is_a_part(row, pass, samples);
        match (samples < LEAST_SAMPLES || is_a_part, is_a_number) {
            (true, true)
                if row.kind == Kind::Signal && pass.targets.iter().any(|[size, ..]| *size >= LEAST_ELEMENTS) =>
            {
                Precision::Rounded
            }
            (true, _) if numel < LEAST_ELEMENTS => Precision::Withheld,
            (true, _) => Precision::Rounded,
            // With one number in a sample, the greatest is a whole sample.
            (false, false) if is_raw && (self.audience == Audience::Post || numel == samples) => {
                Precision::RoundedExtremes
            }
            (false, _) => Precision::Exact,
        }
    }

    /// A token or a label has few values. If each had one fingerprint, the trace would be a cipher of the
    /// data, which counting breaks. So it is tied to its pass's longer inputs; and without any, it shows no
    /// more than that the inputs have not changed since the pass before.
    fn tie_of(&mut self, row: &Row) -> [u64; 2] {
        match self.passes.get(&pass_of(row)).map_or([None; 2], |pass| pass.inputs) {
            [_, Some(long)] => [long, u64::MAX],
            [Some(short), None] => {
                let streak = &mut self.streaks[usize::from(row.phase == Some(Phase::Train))];
                streak.take_if(|(latest, _)| *latest != short);
                (*streak.get_or_insert((short, row.step))).into()
            }
            [None, None] => [row.order, row.step],
        }
    }

    /// Makes a row safe to post. Returns what it took out, if anything.
    pub fn redact(&mut self, row: &mut Row) -> Option<Exact> {
        let precision = self.precision_of(row);
        if precision <= row.precision && row.kind != Kind::Batch {
            return None;
        }
        let exact = Exact::of(row);
        if row.kind == Kind::Batch {
            (row.value, row.samples) = (sample_count(row).map(|count| count as f64), None);
            row.fingerprint = row.fingerprint.map(|fingerprint| match precision {
                Precision::Withheld => {
                    let [inputs, since] = self.tie_of(row);
                    self.key.hash(&[fingerprint, inputs, since, (&*row.name == name::TARGETS).into()])
                }
                _ => self.key.hash(&[fingerprint]),
            });
        }
        precision.max(row.precision).apply(row);
        Some(exact)
    }
}
