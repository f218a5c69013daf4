//! Matches the observations of one run with those of another.

use std::collections::HashMap;

use traintape_schemas::{Kind, Phase, name};

use super::Cause;
use super::distance::{self, Gap};
use super::setup::paired_optimizers;
use crate::model::{BatchTensor, Parameter, Pass, Point, Run, Series, Site, within};

/// A gradient is measured against at least this fraction of the step's whole gradient. One that should
/// be 0, as of a bias before a norm layer, is all rounding error.
const LEAST_GRADIENT: f64 = 1e-2;
/// An update is a difference of weights, and has their rounding errors.
const LEAST_UPDATE: f64 = 1e-1;
/// Below this fraction of the whole, a gradient is rounding error, which Adam makes a full-sized update of.
const NOISE_GRADIENT: f64 = 1e-6;

#[derive(Clone, Copy)]
pub enum Values<'a> {
    /// The gap tells all.
    Measured,
    Batches([&'a BatchTensor; 2]),
    /// The side that has it.
    OnlyIn(usize),
}

/// One observation in both runs.
#[derive(Clone, Copy)]
pub struct Pair<'a> {
    pub runs: [&'a Run; 2],
    pub step: u64,
    /// Its place in the good run's execution.
    pub order: u64,
    pub kind: Kind,
    pub name: &'a str,
    pub cause: Cause,
    pub is_evaluation: bool,
    pub values: Values<'a>,
    pub gap: Gap,
    /// It differs in a way that may do no harm: one run lacks it, or only its fingerprint shows it.
    pub is_suspect: bool,
}

impl Pair<'_> {
    /// Sorts in execution order. The stage places scalars, and the rows of a file that has lost its order.
    pub fn when(&self) -> (u64, u64, u8, u32) {
        let stage = match self.kind {
            Kind::InitialWeight => 0,
            Kind::Batch => 1,
            Kind::Input | Kind::Output => 2,
            Kind::Criterion => 3,
            Kind::Scalar if self.cause != Cause::LearningRate => 4 + u8::from(self.name == name::LOSS),
            Kind::GradOutput | Kind::GradInput => 6,
            Kind::Grad => 7,
            Kind::Scalar => 8,
            _ => 9,
        };
        (self.step, self.order, stage, self.runs[0].rank)
    }
}

/// The items of each step that both lists have.
fn by_step<T>([good, bad]: [&[T]; 2], step: fn(&T) -> u64) -> impl Iterator<Item = [&[T]; 2]> {
    good.chunk_by(move |left, right| step(left) == step(right)).filter_map(move |own| {
        let theirs = within(bad, step(&own[0])..=step(&own[0]), step);
        (!theirs.is_empty()).then_some([own, theirs])
    })
}

fn zipped<T>(lists: [&[T]; 2], step: fn(&T) -> u64) -> impl Iterator<Item = [&T; 2]> {
    by_step(lists, step).flat_map(|[good, bad]| good.iter().zip(bad).map(Into::into))
}

/// Whether two batches' samples have fingerprints that can be compared.
pub fn can_compare_samples(runs: [&Run; 2], [good, bad]: [&BatchTensor; 2]) -> bool {
    // Version 1 counts the padding of token ids, and takes each flattened target for a sample.
    let may_be_tokens = |own: &BatchTensor| {
        own.point.count() > own.sample_count as u64 && own.point.min.fract() == 0.0 && own.point.max.fract() == 0.0
    };
    let are_alike = good.is_keyed == bad.is_keyed
        || (good.sample_count == bad.sample_count && !may_be_tokens(good) && !may_be_tokens(bad));
    can_compare_fingerprints(runs) && are_alike && !good.samples.is_empty() && !bad.samples.is_empty()
}

/// Whether two batches differ in any bit; `None` where only their statistics can tell.
pub fn differ(runs: [&Run; 2], both @ [good, bad]: [&BatchTensor; 2]) -> Option<bool> {
    if can_compare_samples(runs, both) {
        return Some(good.samples != bad.samples);
    }
    let are_plain = can_compare_fingerprints(runs) && !good.is_keyed && !bad.is_keyed;
    Some(good.fingerprint? != bad.fingerprint?).filter(|_| are_plain)
}

/// Anonymizing gives each bundle fingerprints of its own.
pub fn can_compare_fingerprints(runs: [&Run; 2]) -> bool {
    !runs.iter().any(|run| run.is_anonymized())
}

pub struct Walk<'a, F> {
    runs: [&'a Run; 2],
    visit: F,
    /// By step, the order of the last row of its training passes, and of the first changed weight.
    forward_ends: HashMap<u64, u64>,
    update_starts: HashMap<u64, u64>,
}

impl<'a, F: FnMut(Pair<'a>)> Walk<'a, F> {
    /// Visits all pairs, in no particular order.
    pub fn over(runs: [&'a Run; 2], visit: F) {
        let mut walk = Self { runs, visit, forward_ends: HashMap::new(), update_starts: HashMap::new() };
        walk.passes();
        walk.sites();
        walk.parameters();
        walk.scalars();
    }

    fn pair(&self, kind: Kind, name: &'a str, (step, order): (u64, u64), values: Values<'a>, gap: Gap) -> Pair<'a> {
        let (runs, cause) = (self.runs, Cause::Computation);
        Pair { runs, step, order, kind, name, cause, is_evaluation: false, values, gap, is_suspect: false }
    }

    fn tensors(&self, kind: Kind, name: &'a str, points: [&'a Point; 2], least_norm: f64) -> Pair<'a> {
        self.pair(kind, name, points[0].when(), Values::Measured, distance::of_tensors(points, least_norm))
    }

    fn only_in(&self, side: usize, kind: Kind, name: &'a str, when: (u64, u64)) -> Pair<'a> {
        Pair { is_suspect: true, ..self.pair(kind, name, when, Values::OnlyIn(side), distance::of_numbers([0.0; 2])) }
    }

    fn note_forward(&mut self, step: u64, order: u64) {
        let end = self.forward_ends.entry(step).or_default();
        *end = order.max(*end);
    }

    /// A run that was cut short has only a part of its last step.
    fn is_whole(&self, step: u64) -> bool {
        self.runs.iter().all(|run| !run.step(step).is_empty() || run.steps.is_empty())
    }

    fn passes(&mut self) {
        for of_step in by_step(self.runs.map(|run| &run.passes[..]), |pass| pass.step) {
            for phase in [Phase::Train, Phase::Eval, Phase::Other] {
                let [good, bad] =
                    of_step.map(|passes| Vec::from_iter(passes.iter().filter(|pass| pass.phase == phase)));
                if phase == Phase::Train || good.len() == bad.len() {
                    good.into_iter().zip(bad).for_each(|passes| self.pass(passes.into()));
                }
            }
        }
    }

    fn pass(&mut self, [good, bad]: [&'a Pass; 2]) {
        let is_evaluation = good.phase == Phase::Eval;
        if good.phase == Phase::Train {
            self.note_forward(good.step, good.last_order);
        }
        for (part, own, theirs) in
            [(name::INPUTS, &good.inputs, &bad.inputs), (name::TARGETS, &good.targets, &bad.targets)]
        {
            for (own, theirs) in own.iter().zip(theirs) {
                let mut pair =
                    Pair { is_evaluation, ..self.tensors(Kind::Batch, part, [&own.point, &theirs.point], 0.0) };
                if own.is_data() && theirs.is_data() {
                    // The batch was there before the pass, even if its targets were first seen at the loss.
                    pair.order = good.order;
                    (pair.cause, pair.values) = (Cause::Data, Values::Batches([own, theirs]));
                    pair.is_suspect = differ(self.runs, [own, theirs]) == Some(true);
                }
                (self.visit)(pair);
            }
        }
        for (own, theirs) in
            good.criteria.iter().zip(&bad.criteria).filter(|(own, theirs)| own.function == theirs.function)
        {
            let gap = distance::of_numbers([own.value, theirs.value]);
            let pair = self.pair(Kind::Criterion, &own.function, (good.step, own.result.order), Values::Measured, gap);
            (self.visit)(Pair { is_evaluation, ..pair });
        }
    }

    fn sites(&mut self) {
        let [good, bad] = self.runs;
        let key = |site: &'a Site| (site.kind, site.module.as_str(), site.call, site.index, site.is_training);
        let theirs: HashMap<_, _> = bad.sites.iter().map(|site| (key(site), site)).collect();
        for site in &good.sites {
            let twin = theirs.get(&key(site)).copied();
            twin.into_iter().for_each(|twin| self.site([site, twin]));
            // Front ends differ in where they can see a gradient.
            let is_gradient = site.kind == Kind::GradOutput && good.start.front_end == bad.start.front_end;
            let output = theirs.get(&(Kind::Output, &site.module, site.call, site.index, true)).filter(|_| is_gradient);
            let is_lost = |point: &&Point| {
                output.is_some_and(|output| !output.at(point.step).is_empty())
                    && twin.is_none_or(|twin| twin.at(point.step).is_empty())
                    && !bad.step(point.step).is_empty()
            };
            if let Some(point) = site.points.iter().find(is_lost) {
                let pair = self.only_in(0, site.kind, &site.module, point.when());
                (self.visit)(pair);
            }
        }
    }

    fn site(&mut self, sites: [&'a Site; 2]) {
        let site = sites[0];
        let of_steps = by_step(sites.map(|site| &site.points[..]), |point| point.step);
        for [good, bad] in of_steps.filter(|[good, bad]| site.is_training || good.len() == bad.len()) {
            let passes = if site.is_training { &[] } else { self.runs[0].passes_of(good[0].step) };
            for (own, theirs) in good.iter().zip(bad) {
                let mut pair = self.tensors(site.kind, &site.module, [own, theirs], 0.0);
                let pass = passes.binary_search_by_key(&own.pass, |pass| pass.id);
                pair.is_evaluation = pass.is_ok_and(|at| passes[at].phase == Phase::Eval);
                // Without batches, the model's input is all that shows the data.
                if site.kind == Kind::Input
                    && site.module.is_empty()
                    && self.runs.iter().any(|run| run.passes.is_empty())
                {
                    pair.cause = Cause::Data;
                }
                if site.is_training && matches!(site.kind, Kind::Input | Kind::Output) {
                    self.note_forward(own.step, own.order);
                }
                (self.visit)(pair);
            }
        }
    }

    fn parameters(&mut self) {
        let by_name = self.runs.map(|run| -> HashMap<&str, &Parameter> {
            run.parameters.iter().map(|parameter| (parameter.name.as_str(), parameter)).collect()
        });
        let first_step = self.runs[0].first_step().max(self.runs[1].first_step());
        let whole = Series::norm_of(self.runs[0].parameters.iter().flat_map(|parameter| parameter.grad_norms().0));
        let selection = |run: &'a Run| ["include", "exclude"].map(|option| run.start.options.get(option));
        let are_all_there =
            selection(self.runs[0]) == selection(self.runs[1]) && by_name.iter().all(|all| !all.is_empty());
        for (side, run) in self.runs.into_iter().enumerate() {
            for parameter in &run.parameters {
                match by_name[1 - side].get(parameter.name.as_str()) {
                    Some(twin) if side == 0 => self.parameter([parameter, twin], first_step, &whole),
                    None if are_all_there => {
                        let pair = self.only_in(side, Kind::InitialWeight, &parameter.name, (first_step, 0));
                        (self.visit)(Pair { cause: Cause::Structure, ..pair });
                    }
                    _ => {}
                }
            }
        }
        for (name, own) in &self.runs[0].buffers {
            let theirs = self.runs[1].buffers.get(name).map_or(&[][..], Vec::as_slice);
            for points in zipped([own, theirs], |point| point.step) {
                let pair = self.tensors(Kind::Buffer, name, points, 0.0);
                (self.visit)(pair);
            }
        }
    }

    fn parameter(&mut self, both: [&'a Parameter; 2], first_step: u64, whole_gradient: &Series) {
        let (own, name) = (both[0], both[0].name.as_str());
        // A resumed run should begin where the other was at that step.
        let at_start = |parameter: &'a Parameter| match &parameter.initial {
            Some(initial) if initial.step >= first_step => Some(initial),
            _ => parameter.weight_at(first_step.checked_sub(1)?),
        };
        if let [Some(good), Some(bad)] = both.map(at_start) {
            let cause = if good.count() == bad.count() { Cause::InitialWeights } else { Cause::Structure };
            let pair = self.tensors(Kind::InitialWeight, name, [good, bad], 0.0);
            // A parameter that joins later has its place in that step.
            let (step, order) = if good.step > first_step { good.when() } else { (first_step, 0) };
            (self.visit)(Pair { step, order, cause, ..pair });
        }
        let whole = |step| whole_gradient.at(step).unwrap_or(0.0);
        let is_noise = |point: &Point| point.l2 > 0.0 && point.l2 < NOISE_GRADIENT * whole(point.step);
        let follows_noise = own.grads.first().is_some_and(is_noise) && own.grads.last().is_some_and(is_noise);
        for kind in [Kind::Grad, Kind::Weight, Kind::Update] {
            let lists = both.map(|parameter| match kind {
                Kind::Grad => &parameter.grads[..],
                Kind::Weight => &parameter.weights,
                _ => &parameter.updates,
            });
            for points in zipped(lists, |point| point.step) {
                let (step, order) = points[0].when();
                let least_norm = match kind {
                    Kind::Grad => LEAST_GRADIENT * whole(step),
                    _ if follows_noise => f64::MAX,
                    Kind::Update => LEAST_UPDATE * own.weight_at(step).and_then(Point::norm).unwrap_or(0.0),
                    _ => 0.0,
                };
                if kind != Kind::Grad {
                    let start = self.update_starts.entry(step).or_insert(order);
                    *start = order.min(*start);
                }
                let mut pair = self.tensors(kind, name, points, least_norm);
                if points[0].exists() != points[1].exists() {
                    pair.values = Values::OnlyIn(usize::from(points[1].exists()));
                }
                if self.is_whole(step) {
                    (self.visit)(pair);
                }
            }
        }
    }

    /// Logged scalars are left out: they are often times, and never reach the weights.
    fn scalars(&mut self) {
        let [good, bad] = self.runs;
        let mut all = vec![(name::LOSS, Cause::Computation, [&good.loss, &bad.loss])];
        for (name, own) in &good.components {
            all.extend(bad.components.get(name).map(|theirs| (name.as_str(), Cause::Computation, [own, theirs])));
        }
        let optimizers: HashMap<_, _> = paired_optimizers(self.runs).into_iter().map(Into::into).collect();
        for ((optimizer, group), own) in &good.rates {
            let twin = optimizers.get(optimizer.as_str()).copied().unwrap_or(optimizer);
            all.extend(
                bad.rates.get(&(twin.into(), *group)).map(|theirs| (name::LR, Cause::LearningRate, [own, theirs])),
            );
        }
        for (name, cause, both) in all {
            for [&(step, own), &(_, theirs)] in zipped(both.map(|series| &series.0[..]), |point| point.0) {
                let order = match cause {
                    Cause::LearningRate => self.update_starts.get(&step).copied().unwrap_or(u64::MAX),
                    _ => self.forward_ends.get(&step).copied().unwrap_or(0),
                };
                let pair =
                    self.pair(Kind::Scalar, name, (step, order), Values::Measured, distance::of_numbers([own, theirs]));
                if self.is_whole(step) {
                    (self.visit)(Pair { cause, ..pair });
                }
            }
        }
    }
}
