//! Trials: models that one recording trained in turn, as in a sweep or in cross-validation.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::ops::RangeInclusive;

use serde::Serialize;
use traintape_schemas::Phase;
use traintape_schemas::detail::End;

use super::{Parameter, Pass, Point, Run, SampleCounts, Series, Site, median, parent, within};

/// A step that changes the layers by this fraction of their size, and by ten times the usual, has drawn
/// or loaded them anew.
pub const REDRAWN: f64 = 0.3;
/// Models that take turns faster than this are parts of one algorithm, such as the inner loops of meta-learning.
const LEAST_USUAL_STEPS: f64 = 8.0;
/// A model that begins with less than this fraction of the first one's loss has been trained before.
const HEAD_START: f64 = 0.6;
/// With fewer turns, such a model may be of another task, or in a later phase of its own trial.
const LEAST_TURNS: usize = 6;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub struct Trial {
    /// From 1 on.
    pub number: usize,
    pub first_step: u64,
    pub last_step: u64,
}

/// The trials of a run, and which of them each module belongs to.
pub struct Trials<'a> {
    /// Empty for a run that trains one model, or several together.
    pub all: Vec<Trial>,
    /// By a module's name, the trials that train something in it, or that call it first.
    owners: HashMap<&'a str, HashSet<usize>>,
}

/// A module, and each one around it but the root.
fn lineage(name: &str) -> impl Iterator<Item = &str> {
    std::iter::successors(Some(name), |name| Some(parent(name)).filter(|parent| !parent.is_empty()))
}

/// The steps at which a parameter moves or gets a new gradient. The last gradient stays after training has ended.
fn active_steps(parameter: &Parameter) -> Option<(u64, u64)> {
    let mut gradients: Vec<_> = parameter.grads.iter().filter(|own| own.exists() && !own.is_zero()).collect();
    gradients.dedup_by_key(|gradient| gradient.l2.to_bits());
    let moves = parameter.updates.iter().filter(|own| !own.is_zero());
    let mut steps: BTreeSet<_> = moves.chain(gradients).map(|point| point.step).collect();
    // What happened after the last measured step, such as loading the best checkpoint, shows only at the next.
    if parameter.state_at(*steps.last()?).is_some_and(|state| state.optimizer.is_none()) {
        steps.pop_last();
    }
    Some((*steps.first()?, *steps.last()?))
}

/// The first steps of spans that begin after all earlier ones have ended.
pub fn handovers(mut spans: Vec<(u64, u64)>) -> Vec<u64> {
    spans.sort_unstable();
    let (mut handovers, mut until) = (Vec::new(), None);
    for (first, last) in spans {
        handovers.extend(until.filter(|until| *until < first).map(|_| first));
        until = until.max(Some(last));
    }
    handovers
}

/// The steps from which other models train, and the earlier ones never again.
fn changes_of_model(run: &Run) -> Vec<u64> {
    let active: Vec<_> = run.parameters.iter().filter_map(|own| Some((own, active_steps(own)?))).collect();
    let trained: HashSet<_> = active.iter().flat_map(|(own, _)| lineage(&own.name)).collect();
    // A frozen backbone may serve all trials. A model may also have had its turn between two measured steps.
    let unmeasured = run.parameters.iter().filter(|own| own.grads.is_empty() && own.is_held());
    let unmeasured: HashSet<_> = unmeasured.flat_map(|own| lineage(&own.name)).collect();
    let is_model = |name: &str| name.is_empty() || trained.contains(name) || unmeasured.contains(name);
    let mut calls: HashMap<&str, (u64, u64)> = HashMap::new();
    for pass in run.training_passes().filter(|pass| is_model(&pass.module)) {
        calls.entry(&pass.module).or_insert((pass.step, pass.step)).1 = pass.step;
    }
    handovers(calls.into_values().chain(active.iter().map(|(_, span)| *span)).collect())
}

/// The later steps at which an optimizer begins without state.
fn new_optimizers(run: &Run) -> Vec<u64> {
    let counts = run.optimizer_steps.values().flat_map(Series::iter);
    counts.filter(|&(step, count)| count <= 1.0 && step > run.first_step()).map(|(step, _)| step).collect()
}

/// The steps at which the same model begins with other weights and with a new optimizer.
fn restarts(run: &Run) -> Vec<u64> {
    const LATER_STEPS: u64 = 5;
    let fresh = new_optimizers(run);
    if fresh.is_empty() {
        return Vec::new();
    }
    let layers = run.parameters.iter().filter(|own| own.is_matrix() && own.is_held());
    let ratios = layers.flat_map(|layer| layer.update_ratios().0).filter(|(_, ratio)| *ratio > 0.0);
    let ratios = Series::combining(ratios, |ratios| median(ratios.iter().copied()).unwrap_or(0.0));
    let is_redrawn = |step: &u64| {
        let usual = ratios.within(step + 1..=step + LATER_STEPS).median();
        ratios.at(*step).zip(usual).is_some_and(|(own, usual)| own > REDRAWN.max(10.0 * usual))
    };
    fresh.into_iter().filter(is_redrawn).collect()
}

/// Whether the later ones begin with what the earlier ones have learned, as the rounds of federated learning do.
fn builds_on_each_other(run: &Run, starts: &[u64]) -> bool {
    let opening = |start: &u64| run.loss.within(*start..=start + 2).finite().median();
    let turns = Vec::from_iter(starts.iter().copied().chain(new_optimizers(run)).collect::<BTreeSet<_>>());
    let (early, late) = turns.split_at(turns.len() / 2);
    let (first, later) = (early.iter().find_map(opening), late.iter().filter_map(opening).reduce(f64::max));
    turns.len() >= LEAST_TURNS
        && first.zip(later).is_some_and(|(first, later)| first > 0.0 && later < HEAD_START * first)
}

impl<'a> Trials<'a> {
    /// A bundle may lack the steps that show where a trial begins, so those are noted in `counts`.
    pub fn of(run: &'a Run, counts: &SampleCounts) -> Self {
        let find = || [changes_of_model(run), restarts(run)].concat();
        let mut starts = counts.noted_or("trials", find, Vec::is_empty);
        starts.retain(|start| run.first_step() < *start && *start <= run.last_step());
        starts.push(run.first_step());
        starts.sort_unstable();
        starts.dedup();
        let ends = starts[1..].iter().map(|next| next - 1).chain([run.last_step()]);
        let trial = |((&first_step, last_step), number)| Trial { number, first_step, last_step };
        let mut all: Vec<_> = starts.iter().zip(ends).zip(1..).map(trial).collect();
        let usual_steps = median(all.iter().map(|trial| (trial.last_step - trial.first_step + 1) as f64));
        if all.len() < 2 || usual_steps < Some(LEAST_USUAL_STEPS) || builds_on_each_other(run, &starts) {
            all.clear();
            return Self { all, owners: HashMap::new() };
        }
        let number_at = |step: u64| starts.partition_point(|start| *start <= step);
        let mut owners: HashMap<&str, HashSet<usize>> = HashMap::new();
        for (parameter, (first, last)) in run.parameters.iter().filter_map(|own| Some((own, active_steps(own)?))) {
            let numbers = number_at(first)..=number_at(last);
            lineage(&parameter.name).for_each(|name| owners.entry(name).or_default().extend(numbers.clone()));
        }
        for pass in run.training_passes() {
            owners.entry(&pass.module).or_default().insert(number_at(pass.step));
        }
        Self { all, owners }
    }

    fn owns(&self, trial: Trial, name: &str) -> bool {
        let owners = lineage(name).chain([""]).find_map(|name| self.owners.get(name));
        owners.is_none_or(|owners| owners.contains(&trial.number))
    }

    /// One trial of a rank, as if it had been recorded alone.
    pub fn cut(&self, run: &Run, trial: Trial) -> Run {
        let steps = || trial.first_step..=trial.last_step;
        let (is_first, is_last) = (trial.number == 1, trial.number == self.all.len());
        let by_name = |all: &BTreeMap<String, Series>| cut_series(all, steps());
        let sites = run.sites.iter().filter_map(|site| {
            let points = Some(cut_points(&site.points, steps())).filter(|points| !points.is_empty())?;
            Some(Site { module: site.module.clone(), points, ..*site })
        });
        let buffers = run.buffers.iter().filter(|(name, _)| self.owns(trial, name));
        let parameters = run.parameters.iter().filter(|own| self.owns(trial, &own.name));
        let parameters: Vec<_> = parameters.filter_map(|own| cut_parameter(own, steps())).collect();
        let sites: Vec<_> = sites.collect();
        let modules = run.modules.iter().filter(|(name, _)| self.owns(trial, name));
        let called = sites.iter().filter_map(|site| run.modules.get_key_value(&site.module));
        let holders: HashSet<_> = parameters.iter().filter_map(Parameter::optimizer).collect();
        let optimizers = run.optimizers.iter().filter(|(name, _)| holders.is_empty() || holders.contains(&name[..]));
        let mut notes = run.notes.clone();
        notes.subject.steps = (trial.first_step, trial.last_step);
        let later_starts = run.starts.iter().copied().filter(|start| steps().contains(start));
        let mut starts: Vec<_> = [trial.first_step].into_iter().filter(|_| !is_first).chain(later_starts).collect();
        starts.dedup();
        let mut cut = Run {
            rank: run.rank,
            origin: if is_first { run.origin } else { trial.first_step },
            starts,
            backwards: run.backwards_within(steps()).to_vec(),
            generator: run.generator.iter().copied().filter(|state| steps().contains(&state.step)).collect(),
            optimizer_steps: by_name(&run.optimizer_steps),
            units_off: by_name(&run.units_off),
            probes: if is_first { run.probes.clone() } else { Vec::new() },
            id: run.id.clone(),
            start: run.start.clone(),
            end: if is_last { run.end.clone() } else { Some(End::default()) },
            end_step: if is_last { run.end_step } else { Some(trial.last_step) },
            earlier_ends: run.earlier_ends.iter().filter(|(step, _)| steps().contains(step)).cloned().collect(),
            dropped_rows: run.dropped_rows,
            unseen: run.unseen.clone(),
            thinned: run.thinned,
            notes,
            is_journal: run.is_journal,
            is_damaged: run.is_damaged,
            absent_columns: run.absent_columns.clone(),
            span: Some((trial.first_step, trial.last_step)),
            gaps: run.gaps.iter().copied().filter(|(first, _)| steps().contains(first)).collect(),
            steps: within(&run.steps, steps(), |step| step.number).to_vec(),
            passes: self.cut_passes(run, trial),
            loss: run.loss.within(steps()),
            roots: run.roots.within(steps()),
            components: by_name(&run.components),
            rates: cut_series(&run.rates, steps()),
            logged: by_name(&run.logged),
            signals: run.signals.within(steps()),
            has_flat_shards: run.has_flat_shards,
            buffers: buffers.map(|(name, points)| (name.clone(), cut_points(points, steps()))).collect(),
            modules: modules.chain(called).map(|(name, module)| (name.clone(), module.clone())).collect(),
            optimizers: optimizers.map(|(name, optimizer)| (name.clone(), optimizer.clone())).collect(),
            descriptions: run.descriptions.clone(),
            parameters,
            sites,
        };
        cut.sort_by_execution();
        cut
    }

    /// An evaluation before a model's first step is stored with the last step of the model before it.
    fn cut_passes(&self, run: &Run, trial: Trial) -> Vec<Pass> {
        let earlier = self.all.get(trial.number.wrapping_sub(2));
        let first = earlier.into_iter().flat_map(|earlier| {
            let is_new = |pass: &&Pass| self.owns(trial, &pass.module) && !self.owns(*earlier, &pass.module);
            run.passes_of(earlier.last_step).iter().filter(is_new)
        });
        let is_own =
            |pass: &&Pass| pass.phase == Phase::Train || pass.step < trial.last_step || self.owns(trial, &pass.module);
        let own = within(&run.passes, trial.first_step..=trial.last_step, |pass| pass.step).iter().filter(is_own);
        first.map(|pass| Pass { step: trial.first_step, order: 0, ..pass.clone() }).chain(own.cloned()).collect()
    }
}

fn cut_points(points: &[Point], steps: RangeInclusive<u64>) -> Vec<Point> {
    within(points, steps, |point| point.step).to_vec()
}

fn cut_series<K: Clone + Ord>(all: &BTreeMap<K, Series>, steps: RangeInclusive<u64>) -> BTreeMap<K, Series> {
    let cut = all.iter().map(|(key, series)| (key, series.within(steps.clone())));
    cut.filter(|(_, series)| !series.is_empty()).map(|(key, series)| (key.clone(), series)).collect()
}

/// `None` if it has no row in those steps.
fn cut_parameter(whole: &Parameter, steps: RangeInclusive<u64>) -> Option<Parameter> {
    let (first, last) = (*steps.start(), *steps.end());
    let (weights, grads) = (cut_points(&whole.weights, steps.clone()), cut_points(&whole.grads, steps.clone()));
    if weights.is_empty() && grads.is_empty() {
        return None;
    }
    // If an earlier trial trained it too, the first update is the jump from one trial to the other.
    let is_inherited = whole.updates.iter().any(|update| update.step < first && !update.is_zero());
    let updated = first + u64::from(is_inherited)..=last;
    Some(Parameter {
        name: whole.name.clone(),
        descriptions: whole.descriptions.iter().filter(|own| own.step <= last).cloned().collect(),
        initial: if is_inherited { weights.first().copied() } else { whole.initial },
        updates: cut_points(&whole.updates, updated.clone()),
        mean_changes: within(&whole.mean_changes, updated, |(step, _)| *step).to_vec(),
        weights,
        grads,
    })
}
