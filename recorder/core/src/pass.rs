//! Where one forward pass ends and the next begins, and what a pass was for.

use std::sync::{Arc, Mutex, MutexGuard};

use traintape_schemas::detail::{self, Loader};
use traintape_schemas::{Kind, Phase, Row, Text, name};

use crate::{HashMap, HashSet, digest, lock};

/// What a front end knows at an outermost module call.
#[derive(Clone, Copy, Debug)]
pub struct Entry {
    /// Whether gradients are enabled.
    pub differentiable: bool,
    /// Whether the module is in training mode.
    pub training: bool,
    /// Whether an input was computed by an earlier differentiable call.
    pub chained: bool,
}

#[derive(Debug, Default)]
pub(crate) struct Facts {
    pub reached_by_backward: bool,
    pub has_loss: bool,
    /// A later pass that could be the training pass has begun.
    pub superseded: bool,
    pub loader: Option<Loader>,
    place: Option<(u32, Option<String>)>,
    /// Its `pass` row, if that had to go out before its place was known.
    pub early_row: Option<Row>,
    /// The shape of its batch's first input.
    pub input_shape: Vec<usize>,
    /// By the digest of a module's name and of whether it is recomputed.
    calls: HashMap<u64, u32>,
    /// The dropout and norm layers that ran, as [`Pass::note_mode`] was told.
    modes: Vec<(Text, bool, bool)>,
}

#[derive(Debug)]
struct Shared {
    id: u64,
    thread: u32,
    entry: Entry,
    evaluation: Option<String>,
    detailed: bool,
    facts: Mutex<Facts>,
}

/// A forward pass. Its rows share it, since its phase is known only afterwards.
#[derive(Clone, Debug)]
pub struct Pass(Arc<Shared>);

/// One tensor of one call of a module.
#[derive(Clone, Debug)]
pub struct Site {
    /// The pass that made the call.
    pub pass: Pass,
    /// [`Kind::Input`] or [`Kind::Output`].
    pub side: Kind,
    /// The module's name.
    pub name: Text,
    /// Which call of the module in this pass.
    pub call: u32,
    /// Which of the call's inputs or outputs.
    pub index: u32,
}

impl Pass {
    /// The pass's number in the run.
    pub fn id(&self) -> u64 {
        self.0.id
    }

    pub(crate) fn thread(&self) -> u32 {
        self.0.thread
    }

    /// Whether tensor statistics are due in this pass.
    pub fn is_detailed(&self) -> bool {
        self.0.detailed
    }

    /// Whether gradients were enabled as it began.
    pub fn is_differentiable(&self) -> bool {
        self.0.entry.differentiable
    }

    /// Numbers a call of a module. Recomputed calls are counted apart, so that they get the
    /// numbers of the calls that they repeat.
    pub fn count_call(&self, module: &Text, recomputed: bool) -> u32 {
        let mut facts = self.facts();
        let calls = facts.calls.entry(digest((module, recomputed))).or_default();
        *calls += 1;
        *calls - 1
    }

    /// Notes the loader that the pass's batch came from.
    pub fn set_loader(&self, loader: Loader) {
        self.facts().loader = Some(loader);
    }

    /// Whether its batch came from a loader.
    pub fn has_loader(&self) -> bool {
        self.facts().loader.is_some()
    }

    /// Notes the [place](detail::Pass::place) of an evaluation, and the split that the program named there.
    pub fn set_place(&self, place: u32, split: Option<String>) {
        self.facts().place = Some((place, split));
    }

    /// Notes the mode of a layer whose result depends on it. It `is_alone` if its caller is in the other.
    pub fn note_mode(&self, module: &Text, training: bool, is_alone: bool) {
        let (mut facts, mode) = (self.facts(), (module.clone(), training, is_alone));
        if !facts.modes.contains(&mode) {
            facts.modes.push(mode);
        }
    }

    /// A row for each mode that layers ran in.
    pub(crate) fn mode_rows(&self) -> Vec<Row> {
        let facts = self.facts();
        let names = |training, is_alone| {
            let modes = facts.modes.iter().filter(|mode| (mode.1, mode.2) == (training, is_alone));
            modes.map(|mode| mode.0.to_string()).collect()
        };
        let row = |(name, training)| {
            let mode = detail::Mode { modules: names(training, false), alone: names(training, true) };
            (mode != detail::Mode::default()).then(|| Row::new(Kind::Mode, name).with_detail(&mode))
        };
        [(name::TRAINING, true), (name::EVAL, false)].into_iter().filter_map(row).collect()
    }

    pub(crate) fn facts(&self) -> MutexGuard<'_, Facts> {
        lock(&self.0.facts)
    }

    pub(crate) fn describe(&self) -> detail::Pass {
        let facts = self.facts();
        let (place, split) = facts.place.clone().unzip();
        detail::Pass {
            evaluation: self.0.evaluation.clone(),
            loader: facts.loader,
            place,
            split: split.flatten(),
            differentiable: self.0.entry.differentiable,
            thread: Some(self.0.thread).filter(|thread| *thread > 0),
        }
    }

    /// Its `pass` row once more, if its place has become known since.
    pub(crate) fn amended_row(&self) -> Option<Row> {
        let mut facts = self.facts();
        let has_place = facts.place.is_some();
        let row = facts.early_row.take_if(|_| has_place)?;
        drop(facts);
        Some(row.with_detail(&self.describe()))
    }

    /// The pass's phase. While a backward may still come, the latest pass counts as training if
    /// it looks like it.
    pub(crate) fn phase(&self, training_loaders: &mut HashSet<u32>, backward_may_come: bool) -> Phase {
        let facts = self.facts();
        let loader = facts.loader.map(|loader| loader.id);
        if facts.reached_by_backward {
            training_loaders.extend(loader);
            return Phase::Train;
        }
        let other_loader = loader.is_some_and(|id| !training_loaders.is_empty() && !training_loaders.contains(&id));
        let Entry { differentiable, training, .. } = self.0.entry;
        if self.0.evaluation.is_some() || other_loader {
            Phase::Eval
        } else if backward_may_come && differentiable && training && !facts.superseded {
            Phase::Train
        } else if facts.has_loss {
            Phase::Eval
        } else {
            Phase::Other
        }
    }
}

/// Groups one thread's outermost calls into passes. A pass lasts until a loss, a backward, a step or a new
/// batch. Calls with and without gradients go to separate passes, which may interleave, as a
/// student's and a teacher's do.
#[derive(Debug, Default)]
pub(crate) struct Passes {
    differentiable: Option<Pass>,
    without_gradients: Option<Pass>,
    latest: Option<Pass>,
    /// The latest differentiable pass since the last step.
    candidate: Option<Pass>,
    evaluation: Option<String>,
}

impl Passes {
    /// The pass that a call belongs to, and whether the call begins it. A new one gets this `id`.
    pub fn enter(&mut self, id: u64, thread: u32, entry: Entry, detailed: bool) -> (Pass, bool) {
        let slot = if entry.differentiable { &mut self.differentiable } else { &mut self.without_gradients };
        let open = slot.clone().filter(|pass| entry.chained || !pass.facts().has_loss);
        let begins = open.is_none();
        let pass = open.unwrap_or_else(|| {
            let evaluation = self.evaluation.clone();
            Pass(Arc::new(Shared { id, thread, entry, evaluation, detailed, facts: Mutex::default() }))
        });
        *slot = Some(pass.clone());
        self.latest = Some(pass.clone());
        if begins
            && entry.differentiable
            && let Some(earlier) = self.candidate.replace(pass.clone())
        {
            earlier.facts().superseded = true;
        }
        (pass, begins)
    }

    /// The pass that a loss or a backward most likely follows from.
    pub fn source(&self, differentiable: bool) -> Option<Pass> {
        self.candidate.clone().filter(|_| differentiable).or_else(|| self.latest.clone())
    }

    /// Whether a pass that may turn out to be training has begun since the last step.
    pub fn step_has_begun(&self) -> bool {
        self.candidate.is_some()
    }

    pub fn is_open(&self) -> bool {
        self.differentiable.is_some() || self.without_gradients.is_some()
    }

    /// Makes the next call begin a new pass.
    pub fn close(&mut self) {
        (self.differentiable, self.without_gradients) = (None, None);
    }

    pub fn end_step(&mut self) {
        self.close();
        (self.candidate, self.latest) = (None, None);
    }

    /// Names the evaluation that later passes belong to, and returns the name before.
    pub fn mark(&mut self, evaluation: Option<String>) -> Option<String> {
        self.close();
        std::mem::replace(&mut self.evaluation, evaluation)
    }
}
