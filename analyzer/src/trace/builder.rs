//! Sorts rows, which may come in any order, into a run's series.

use std::collections::BTreeMap;
use std::sync::Arc;

use polars::prelude::{PlHashMap as HashMap, PlHashSet as HashSet};
use serde::de::DeserializeOwned;
use traintape_schemas::detail;
use traintape_schemas::{Kind, Phase, Role, Text, name, signals};

use super::table::Record;
use super::{Problem, limits};
use crate::model::{
    Backward, BatchTensor, Criterion, Described, GeneratorState, Measurement, Parameter, Pass, Point, Run, Series,
    Site, Step, gaps,
};

fn parsed<T: DeserializeOwned + Default>(record: &Record) -> T {
    record.detail.and_then(|detail| serde_json::from_str(detail).ok()).unwrap_or_default()
}

/// Like `entry`, without copying the name for each row.
fn named<'a, T: Default>(map: &'a mut HashMap<String, T>, name: &str) -> &'a mut T {
    if !map.contains_key(name) {
        map.insert(name.to_owned(), T::default());
    }
    map.get_mut(name).expect("it was just inserted")
}

/// A step, and an order within it.
type When = (u64, u64);
/// A site's kind, call and index, and whether it is of training passes.
type SiteKey = (Kind, u32, u32, bool);
/// A scalar's kind, role, name, optimizer and index.
type ScalarKey = (Kind, Option<Role>, String, String, u32);

#[derive(Default)]
pub struct Builder {
    run: Run,
    backwards: BTreeMap<(u64, u32), Backward>,
    /// Most passes of a run have the same.
    modes: HashMap<String, Arc<detail::Mode>>,
    parameters: HashMap<String, Parameter>,
    buffers: HashMap<String, Vec<Point>>,
    sites: HashMap<String, HashMap<SiteKey, Vec<Point>>>,
    scalars: HashMap<ScalarKey, Vec<(u64, u64, f64)>>,
    /// The names of signals, and of the modules and optimizers that they were measured at.
    signal_names: HashSet<Text>,
    passes: BTreeMap<(u64, u64), Pass>,
    steps: Vec<(u64, Step)>,
    stepping: HashMap<String, ()>,
    modules: HashMap<String, Vec<(When, detail::Module)>>,
    optimizers: Vec<(When, String, detail::Optimizer)>,
    /// The rows that the recorder gave up, by piece.
    dropped: BTreeMap<u64, u64>,
    /// By piece, the step from which the recorder left whole steps out on purpose.
    sparse_from: BTreeMap<u64, Option<u64>>,
    /// The steps that have rows, with repeats.
    held_steps: Vec<u64>,
    last_start: Option<When>,
    last_end: Option<When>,
}

impl Builder {
    /// `piece` counts the files of a resumed run.
    pub fn add(&mut self, record: Record, piece: u64) -> Result<(), Problem> {
        let point = record.point;
        if !record.kind.is_description() && self.held_steps.last() != Some(&point.step) {
            self.held_steps.push(point.step);
        }
        match record.kind {
            Kind::Input | Kind::Output | Kind::GradInput | Kind::GradOutput => {
                let key =
                    (record.kind, record.call, record.index, record.phase.is_none_or(|phase| phase == Phase::Train));
                named(&mut self.sites, record.name).entry(key).or_default().push(point);
            }
            Kind::InitialWeight => {
                let initial = &mut named(&mut self.parameters, record.name).initial;
                *initial = initial.filter(|earlier| earlier.step < point.step).or(Some(point));
            }
            Kind::Weight => named(&mut self.parameters, record.name).weights.push(point),
            Kind::Grad => named(&mut self.parameters, record.name).grads.push(point),
            Kind::Update => {
                let parameter = named(&mut self.parameters, record.name);
                parameter.updates.push(point);
                parameter.mean_changes.extend(record.mean_abs.map(|mean_abs| (point.step, mean_abs)));
            }
            Kind::Buffer => named(&mut self.buffers, record.name).push(point),
            Kind::Signal => self.add_signal(&record),
            Kind::Backward => self.add_backward(&record),
            Kind::Scalar => self.add_scalar(&record),
            Kind::Units if record.phase.is_none_or(|phase| phase == Phase::Train) => self.add_scalar(&record),
            Kind::Units => {}
            Kind::Probe => self.run.probes.push((point.order, record.name.into(), parsed(&record))),
            Kind::Pass | Kind::Batch | Kind::Criterion | Kind::Operand | Kind::Mode => self.add_to_pass(&record, piece),
            Kind::Step => {
                let step = Step {
                    number: point.step,
                    optimizer: record.name.into(),
                    is_skipped: record.role == Some(Role::Skipped),
                };
                self.steps.push((point.order, step));
                named(&mut self.stepping, record.name);
            }
            Kind::Module => named(&mut self.modules, record.name).push((point.when(), parsed(&record))),
            Kind::Optimizer => self.optimizers.push((point.when(), record.name.into(), parsed(&record))),
            Kind::Tensor => self.add_description(&record),
            Kind::Run => self.add_run_row(&record, piece),
        }
        let names =
            self.sites.len().max(self.modules.len()) + self.parameters.len() + self.buffers.len() + self.scalars.len();
        limits::OPTIMIZERS.check(self.stepping.len())?;
        limits::NAMES.check(names.max(self.signal_names.len()))
    }

    /// Takes the `end` row of a piece that a later one continues, even if its step was discarded.
    pub fn add_earlier_end(&mut self, record: &Record) {
        self.run.earlier_ends.push((record.point.step, parsed(record)));
    }

    fn add_scalar(&mut self, record: &Record) {
        let optimizer = record.optimizer.filter(|_| record.role.is_none() && record.name == name::LR);
        let key = (record.kind, record.role, record.name.into(), optimizer.unwrap_or_default().into(), record.index);
        self.scalars
            .entry(key)
            .or_default()
            .extend(record.value.map(|value| (record.point.step, record.point.order, value)));
    }

    fn add_backward(&mut self, record: &Record) {
        let step = record.point.step;
        let backward =
            self.backwards.entry((step, record.backward)).or_insert(Backward { step, ..Backward::default() });
        backward.is_repeat = record.role == Some(Role::Repeat);
        self.add_scalar(&Record { role: None, ..*record });
    }

    /// One copy of a name for all the measurements that have it.
    fn shared(&mut self, name: &str) -> Text {
        self.signal_names.get_or_insert_with(name, |name| name.into()).clone()
    }

    fn add_signal(&mut self, record: &Record) {
        let (signal, module) = signals::split_row_name(record.name);
        self.shared(signal);
        let measurement = Measurement {
            step: record.point.step,
            order: record.point.order,
            pass: record.point.pass,
            phase: record.phase,
            call: record.call,
            module: module.map(|module| self.shared(module)),
            backward: record.backward,
            optimizer: record.optimizer.map(|optimizer| self.shared(optimizer)),
            role: record.role,
            value: record.value.filter(|_| !record.point.is_withheld()),
            fingerprint: record.fingerprint,
        };
        self.run.signals.add(signal, measurement);
    }

    /// Copies the signals that rules read together with a backward pass, a forward pass or an optimizer to those.
    fn attach_signals(&mut self) {
        let Self { run, backwards, passes, .. } = self;
        run.signals.sort();
        let optimizer_of = |own: &Measurement| own.optimizer.as_deref().unwrap_or_default().to_owned();
        for signal in [signals::GRAD_BEFORE, signals::GRAD_AFTER] {
            for own @ &Measurement { step, .. } in run.signals.of(signal) {
                let backward =
                    backwards.entry((step, own.backward)).or_insert(Backward { step, ..Backward::default() });
                let norms = backward.norms.entry(optimizer_of(own)).or_default();
                let norm = if signal == signals::GRAD_BEFORE { &mut norms.before } else { &mut norms.after };
                *norm = Some(own.value.unwrap_or(f64::NAN));
            }
        }
        for signal in [signals::VALID_TARGETS, signals::TARGET_ENTROPY] {
            for own in run.signals.of(signal) {
                let pass = passes.entry((own.step, own.pass)).or_insert_with(|| Pass::new(own.step, own.pass));
                let tally = pass.tallies.entry(own.call).or_default();
                *if signal == signals::VALID_TARGETS { &mut tally.valid } else { &mut tally.entropy } = own.value;
            }
        }
        for own in run.signals.of(signals::OPTIMIZER_STEPS) {
            run.optimizer_steps.entry(optimizer_of(own)).or_default().0.extend(own.value.map(|age| (own.step, age)));
        }
        let generator_state = |own: &Measurement| {
            let is_set = own.role == Some(Role::Set);
            let fingerprint = own.fingerprint.filter(|_| is_set || own.phase == Some(Phase::Train))?;
            Some(GeneratorState { step: own.step, order: own.order, is_set, fingerprint })
        };
        run.generator = run.signals.of(signals::GENERATOR).iter().filter_map(generator_state).collect();
    }

    fn add_to_pass(&mut self, record: &Record, piece: u64) {
        let point = record.point;
        let pass = self.passes.entry((point.step, point.pass)).or_insert_with(|| Pass::new(point.step, point.pass));
        // The later a row was written, the more was known of its pass.
        if point.order >= pass.last_order {
            (pass.last_order, pass.phase) = (point.order, record.phase.unwrap_or(Phase::Train));
        }
        match record.kind {
            Kind::Pass => {
                (pass.module, pass.detail, pass.order) = (record.name.into(), parsed(record), point.order);
                // Each piece counts its epochs from 0.
                pass.detail.loader.iter_mut().for_each(|loader| loader.epoch = loader.epoch.wrapping_add(piece << 32));
            }
            Kind::Mode => {
                let detail = record.detail.unwrap_or_default();
                if !self.modes.contains_key(detail) {
                    self.modes.insert(detail.into(), Arc::new(parsed(record)));
                }
                *if record.name == name::EVAL { &mut pass.in_eval_mode } else { &mut pass.in_training_mode } =
                    self.modes.get(detail).cloned();
            }
            Kind::Batch => {
                let samples = record.samples.words().unwrap_or_default();
                let tensor = BatchTensor {
                    index: record.index,
                    point,
                    role: record.role,
                    fingerprint: record.fingerprint,
                    // Version 1 has no key, and no count but that of its fingerprints.
                    is_keyed: record.value.is_some(),
                    sample_count: record.value.map_or(samples.len(), |count| count as usize),
                    samples,
                };
                if record.name == name::TARGETS { pass.targets.push(tensor) } else { pass.inputs.push(tensor) }
            }
            _ => {
                let known =
                    pass.criteria.iter().position(|known| (&*known.function, known.call) == (record.name, record.call));
                let at = known.unwrap_or_else(|| {
                    pass.criteria.push(Criterion {
                        function: record.name.into(),
                        call: record.call,
                        ..Criterion::default()
                    });
                    pass.criteria.len() - 1
                });
                let criterion = &mut pass.criteria[at];
                match (record.kind, record.index) {
                    (Kind::Criterion, _) => {
                        (criterion.result, criterion.value, criterion.how) =
                            (point, record.value.unwrap_or(f64::NAN), parsed(record))
                    }
                    (_, 0) => criterion.prediction = Some(point),
                    _ => criterion.target = Some(point),
                }
            }
        }
    }

    fn add_description(&mut self, record: &Record) {
        let Some(role) = record.role else { return };
        let described =
            Described { step: record.point.step, order: record.point.order, call: record.call, tensor: parsed(record) };
        match role {
            Role::Weight => named(&mut self.parameters, record.name).descriptions.push(described),
            _ => self.run.descriptions.entry((role, record.name.into(), record.index)).or_default().push(described),
        }
    }

    fn add_run_row(&mut self, record: &Record, piece: u64) {
        let when = Some((record.point.step, record.point.order));
        let dropped = self.dropped.entry(piece).or_default();
        *dropped = match record.name {
            name::DROPPED => parsed::<detail::Dropped>(record).rows,
            name::END => parsed::<detail::End>(record).dropped_rows,
            _ => 0,
        }
        .max(*dropped);
        let since = |first: &mut Option<u64>| *first = Some(first.unwrap_or(u64::MAX).min(record.point.step));
        match record.name {
            name::START => {
                self.run.starts.push(record.point.step);
                if when >= self.last_start {
                    (self.last_start, self.run.start) = (when, parsed(record));
                }
            }
            name::END if when >= self.last_end => {
                let untold = detail::End { reason: detail::Reason::Unknown, ..detail::End::default() };
                (self.last_end, self.run.end) = (when, Some(record.detail.map_or(untold, |_| parsed(record))));
            }
            name::THINNED_SAMPLES => since(&mut self.run.thinned.samples),
            name::THINNED => since(&mut self.run.thinned.tensors),
            name::THINNED_BATCHES => since(&mut self.run.thinned.batches),
            name::THINNED_SCALARS => {
                since(&mut self.run.thinned.scalars);
                since(self.sparse_from.entry(piece).or_default());
            }
            name::UNSEEN => self.run.unseen.push(parsed(record)),
            _ => {}
        }
    }

    /// No step after `last_wanted` was added.
    pub fn finish(mut self, last_wanted: u64) -> Run {
        self.attach_signals();
        let in_order = |points: &mut Vec<Point>| points.sort_by_key(Point::when);
        let Self { mut run, mut steps, mut optimizers, mut held_steps, .. } = self;
        if self.last_end < self.last_start {
            run.end = None;
        }
        run.end_step = self.last_end.map(|(step, _)| step).filter(|step| run.end.is_some() && *step <= last_wanted);
        run.earlier_ends.retain(|(step, _)| *step <= last_wanted);
        run.dropped_rows = self.dropped.into_values().fold(0, u64::saturating_add);
        run.span = held_steps.iter().min().copied().zip(held_steps.iter().max().copied());
        // After a disk has failed, only the end tells how far the run went.
        let end = self.last_end.filter(|_| run.end.as_ref().is_some_and(|end| end.dropped_rows > 0));
        held_steps.extend(end.map(|(step, _)| step.min(last_wanted) + 1));
        held_steps.sort_unstable();
        run.starts.sort_unstable();
        let is_on_purpose = |&(first, last): &(u64, u64)| {
            let lasts_until = |from: u64| !run.starts.iter().any(|start| from < *start && *start <= last + 1);
            self.sparse_from.values().flatten().any(|&from| from <= first && lasts_until(from))
        };
        run.gaps = gaps(held_steps).into_iter().filter(|gap| !is_on_purpose(gap)).collect();
        run.unseen.sort_by(|left, right| (&left.signal, &left.reason).cmp(&(&right.signal, &right.reason)));
        run.unseen.dedup();
        run.descriptions
            .values_mut()
            .for_each(|history| history.sort_by_key(|described| (described.step, described.order)));

        steps.sort_by_key(|(order, step)| (step.number, *order));
        run.steps = steps.into_iter().map(|(_, step)| step).collect();
        for (name, mut history) in self.modules {
            history.sort_by_key(|(when, _)| *when);
            // It counts as kept in evaluation mode only if it never left that.
            let in_eval_mode = history.iter().all(|(_, module)| module.in_eval_mode);
            run.modules.extend(history.pop().map(|(_, module)| (name, detail::Module { in_eval_mode, ..module })));
        }
        run.backwards = self.backwards.into_values().collect();
        run.probes.sort_by_key(|(order, ..)| *order);
        optimizers.sort_by_key(|(when, ..)| *when);
        run.optimizers = optimizers.into_iter().map(|(_, name, optimizer)| (name, optimizer)).collect();
        run.passes = self.passes.into_values().map(Pass::settled).collect();

        for (name, mut parameter) in self.parameters {
            [&mut parameter.weights, &mut parameter.grads, &mut parameter.updates].into_iter().for_each(in_order);
            parameter.mean_changes.sort_by_key(|(step, _)| *step);
            parameter.descriptions.sort_by_key(|described| (described.step, described.order));
            run.parameters.push(Parameter { name, ..parameter });
        }
        for (name, mut points) in self.buffers {
            in_order(&mut points);
            run.buffers.insert(name, points);
        }
        for (name, sites) in self.sites {
            for ((kind, call, index, is_training), mut points) in sites {
                in_order(&mut points);
                run.sites.push(Site { kind, module: name.clone(), call, index, is_training, points });
            }
        }
        for ((kind, role, name, optimizer, index), mut values) in self.scalars {
            values.sort_by_key(|&(step, order, _)| (step, order));
            let series: Series = values.into_iter().map(|(step, _, value)| (step, value)).collect();
            match (kind, role, name.as_str()) {
                (Kind::Backward, ..) => run.roots = series,
                (Kind::Units, ..) => _ = run.units_off.insert(name, series),
                (_, Some(Role::Component), _) => _ = run.components.insert(name, series),
                (_, None, name::LOSS) => run.loss = series,
                (_, None, name::LR) => _ = run.rates.insert((optimizer, index), series),
                _ => _ = run.logged.insert(name, series),
            }
        }
        run.sort_by_execution();
        run
    }
}
