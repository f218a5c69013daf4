//! Evaluations: those that were seen, and those that the program only logged.

use std::collections::{BTreeMap, HashMap, HashSet};

use traintape_schemas::Phase;
use traintape_schemas::roles::NameRole;

use super::objective::Objective;
use crate::model::{Pass, Point, Run, Series, Site, within};

/// The passes of one model over one loader, or under one name.
pub struct Evaluation<'a> {
    pub name: String,
    pub passes: Vec<&'a Pass>,
    /// The mean over each step's passes.
    pub loss: Series,
    /// The loss functions that it is of, where the training loss is something else.
    pub functions: Option<String>,
}

/// A step with at most this many evaluations without a loader takes each for a whole split.
const FEW: usize = 2;
/// A logged loss that is always within this fraction of a measured one is the same loss.
const SAME_LOSS: f64 = 0.15;

#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Source {
    Named,
    Loader(u32),
    /// A loader that is built anew each time, or none, is known by its place in the step and its length.
    Place(usize, Option<u64>),
}

/// One step's passes, by the model and the split that they are of. A loop may run several models on each batch.
fn sources_in<'a>(of_step: &[&'a Pass]) -> Vec<Vec<&'a Pass>> {
    let (mut places, mut sources) = (HashMap::new(), Vec::<Vec<&Pass>>::new());
    for &pass in of_step {
        let loader = pass.detail.loader.map(|loader| (loader.id, loader.epoch));
        let alone = (loader.is_none() && of_step.len() <= FEW).then_some(pass.id);
        let place = *places.entry((&pass.module, loader, pass.detail.place, alone)).or_insert(sources.len());
        sources.resize_with(places.len(), Vec::new);
        sources[place].push(pass);
    }
    sources
}

/// The mean over each step's samples.
fn mean_loss(passes: &[&Pass], objective: &Objective) -> Series {
    let samples = |pass: &Pass| pass.targets.first().map_or(pass.sample_count(), |own| own.sample_count).max(1) as f64;
    let of_step = |passes: &[&Pass]| {
        let weighed = passes.iter().filter_map(|pass| Some((objective.value_in(pass)? * samples(pass), samples(pass))));
        let (total, samples) = weighed.reduce(|sums, own| (sums.0 + own.0, sums.1 + own.1))?;
        Some((passes[0].step, total / samples))
    };
    passes.chunk_by(|left, right| left.step == right.step).filter_map(of_step).collect()
}

/// The passes with a loss and no backward pass, less those that are part of training: a teacher's or a reference
/// model's, and those that update batch norm's statistics.
fn evaluating_passes(run: &Run) -> Vec<&Pass> {
    let loaders: HashSet<_> = run.training_passes().filter_map(|pass| Some(pass.detail.loader?.id)).collect();
    let is_from_training = |pass: &Pass| pass.detail.loader.map(|loader| loaders.contains(&loader.id));
    let accompanies_training = |pass: &&Pass| {
        let is_within_its_step = run.step(pass.step).last().is_some_and(|end| pass.order < end.order);
        let near = within(&run.passes, pass.step..=pass.step + 1, |own| own.step).iter();
        let mut near = near.filter(|own| own.phase == Phase::Train && pass.shares_its_input_with(own));
        // A batch goes to the first pass that gets it, so a student that runs after its teacher shows no loader.
        near.any(|own| match own.module == pass.module {
            true => is_within_its_step && is_from_training(pass) != Some(false),
            false => own.detail.loader.is_none() || is_from_training(pass) != Some(false),
        })
    };
    let all = run.passes.iter().filter(|pass| pass.phase == Phase::Eval);
    let (companions, mut rest): (Vec<_>, Vec<_>) =
        all.partition(|pass| pass.detail.evaluation.is_none() && accompanies_training(pass));
    let references: HashSet<_> = companions.iter().map(|pass| &pass.module).collect();
    rest.dedup_by(|pass, earlier| {
        let is_a_second_look = earlier.detail.loader.is_some() && pass.detail.loader.is_none();
        is_a_second_look && references.contains(&pass.module) && pass.shares_its_input_with(earlier)
    });
    rest.retain(|pass| {
        let looks_like_training = pass.detail.differentiable && pass.in_training_mode.is_some();
        pass.detail.evaluation.is_some() || !(looks_like_training && is_from_training(pass) == Some(true))
    });
    rest
}

/// Leaves out a sanity check, which goes over only the first batches before training begins.
fn without_sanity_check<'a>(run: &Run, mut passes: Vec<&'a Pass>) -> Vec<&'a Pass> {
    let first = run.training_passes().next().map(|pass| (pass.step, pass.order));
    let early = passes.iter().take_while(|pass| Some((pass.step, pass.order)) < first).count();
    let next = passes[early..].chunk_by(|left, right| left.step == right.step).next().map_or(0, <[_]>::len);
    if early < next && passes[0].detail.loader.is_some() {
        passes.drain(..early);
    }
    passes
}

/// Gives a logged loss to the evaluation that it is of, and returns which that is. The program may weigh batches
/// otherwise, or cover all ranks. If `may_differ`, it may also be another function of the outputs, as DPO's is.
fn adopt(evaluations: &mut [Evaluation], logged: &Series, may_differ: bool) -> Option<usize> {
    let at_its_steps = evaluations.iter().enumerate().filter_map(|(at, evaluation)| {
        let apart = evaluation.loss.iter().filter_map(|(step, own)| Some((logged.at(step)? / own - 1.0).abs()));
        let apart: Vec<_> = apart.map(|apart| if apart.is_nan() { 0.0 } else { apart }).collect();
        (2 * apart.len() >= evaluation.loss.len().max(1)).then_some((at, apart))
    });
    let candidates: Vec<_> = at_its_steps.collect();
    let near = candidates.iter().filter(|(_, apart)| apart.iter().all(|apart| *apart < SAME_LOSS));
    let near = near.map(|(at, apart)| (*at, apart.iter().sum::<f64>() / apart.len() as f64));
    if let Some((at, _)) = near.min_by(|left, right| left.1.total_cmp(&right.1)) {
        evaluations[at].loss.0.iter_mut().for_each(|(step, own)| *own = logged.at(*step).unwrap_or(*own));
        evaluations[at].functions = None;
        return Some(at);
    }
    let (at, _) = candidates.iter().max_by_key(|(_, apart)| apart.len()).filter(|_| may_differ)?;
    (evaluations[*at].loss, evaluations[*at].functions) = (logged.clone(), None);
    Some(*at)
}

impl<'a> Evaluation<'a> {
    /// As it reads in a sentence.
    pub fn title(&self) -> &str {
        if self.name == "evaluation" { "the evaluation" } else { &self.name }
    }

    /// Those of a site's points that are of its passes.
    pub fn points_of<'b>(&self, site: &'b Site) -> impl Iterator<Item = &'b Point> {
        let own: HashSet<_> = self.passes.iter().map(|pass| (pass.step, pass.id)).collect();
        site.points.iter().filter(move |point| own.contains(&(point.step, point.pass)))
    }

    /// Whether its loss ends below where it began, beyond its noise.
    pub fn has_improved(&self) -> bool {
        const LEAST_FALL: f64 = 0.005;
        let Some(((_, first), (_, last))) = self.loss.first().zip(self.loss.last()) else { return false };
        // Batches that are drawn at random differ by luck, and two values do not show by how much.
        let is_comparable = self.loss.len() > 3 || self.passes.iter().all(|pass| pass.detail.loader.is_some());
        is_comparable && first - last > (LEAST_FALL * first.abs()).max(3.0 * self.loss.noise())
    }

    /// "the loss of the evaluation", or the name under which it was logged.
    pub fn loss_name(&self) -> String {
        if self.passes.is_empty() { self.name.clone() } else { format!("the loss of {}", self.title()) }
    }

    pub fn all(run: &'a Run) -> Vec<Self> {
        let all_passes = evaluating_passes(run);
        let by_step = all_passes.chunk_by(|left, right| left.step == right.step);
        let mut stretches: Vec<_> =
            by_step.flat_map(|of_step| sources_in(of_step).into_iter().enumerate()).map(|own| (own, None)).collect();
        // A loader that is built anew, as after a resume, is known again by its first batch.
        let (mut ids, mut steps_of) = (HashMap::new(), HashMap::<u32, HashSet<u64>>::new());
        for ((_, passes), id) in &mut stretches {
            let Some(loader) = passes[0].detail.loader else { continue };
            let known = passes[0].fingerprint().map(|first| *ids.entry((first, loader.batches)).or_insert(loader.id));
            steps_of.entry(*id.insert(known.unwrap_or(loader.id))).or_default().insert(passes[0].step);
        }
        // One word alone may be any variable's, such as that of the script's mode.
        let has_splits =
            all_passes.iter().filter_map(|pass| pass.detail.split.as_deref()).collect::<HashSet<_>>().len() > 1;
        let mut groups: BTreeMap<_, Vec<&Pass>> = BTreeMap::new();
        for ((place, passes), id) in stretches {
            for pass in passes {
                let name = pass.detail.evaluation.as_deref().or(pass.detail.split.as_deref().filter(|_| has_splits));
                let source = match id {
                    _ if name.is_some() => Source::Named,
                    Some(id) if steps_of[&id].len() > 1 => Source::Loader(id),
                    _ => Source::Place(place, pass.detail.loader.and_then(|loader| loader.batches)),
                };
                groups.entry((name, source, &pass.module)).or_default().push(pass);
            }
        }
        let (training, mut all) = (Objective::of_training(run), Vec::new());
        for ((name, ..), passes) in groups {
            let passes = without_sanity_check(run, passes);
            let name = || name.unwrap_or_default().to_owned();
            let Some(first) = passes.iter().find(|pass| !pass.criteria.is_empty()) else {
                all.push(Self { name: name(), passes, loss: Series::default(), functions: None });
                continue;
            };
            all.extend(training.as_evaluated_in(first).iter().map(|objective| {
                let (loss, functions) = (mean_loss(&passes, objective), objective.name_unless_whole());
                Self { name: name(), passes: passes.clone(), loss, functions }
            }));
        }
        let are_several = all.len() > 1;
        for (unnamed, number) in all.iter_mut().zip(1..).filter(|(own, _)| own.name.is_empty()) {
            unnamed.name = if are_several { format!("evaluation {number}") } else { "evaluation".into() };
        }
        let logged = || run.logged.iter().filter(|(name, _)| NameRole::ValidationLoss.is_suggested_by(name));
        let adopted = logged().filter_map(|(_, loss)| adopt(&mut all, &Series::averaging(loss.iter()), false)).count();
        // The shortest name is most likely that of the total.
        if let Some((_, loss)) = logged().min_by_key(|(name, _)| name.len()).filter(|_| adopted == 0) {
            adopt(&mut all, &Series::averaging(loss.iter()), true);
        }
        if all.iter().all(|evaluation| evaluation.loss.len() < 2) {
            let is_new = |loss: &Series| loss.len() > 1 || all.iter().all(|own| own.loss.last() != loss.last());
            let new: Vec<_> = logged().filter(|(_, loss)| is_new(loss)).collect();
            all.extend(new.into_iter().map(|(name, loss)| Self {
                name: name.clone(),
                passes: Vec::new(),
                functions: None,
                loss: Series::averaging(loss.iter()),
            }));
        }
        all
    }
}
