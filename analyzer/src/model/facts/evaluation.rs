//! Evaluations: those that were seen, and those that the program only logged.

use std::collections::{BTreeMap, HashMap, HashSet};

use traintape_schemas::Phase;
use traintape_schemas::roles::NameRole;

use crate::model::{Pass, Run, Series};

/// The passes of one model over one loader, or under one name.
pub struct Evaluation<'a> {
    pub name: String,
    pub passes: Vec<&'a Pass>,
    /// The mean over each step's passes.
    pub loss: Series,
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

/// The stretches of one step's passes that are of one split each.
fn sources_in<'a, 'b>(of_step: &'b [&'a Pass]) -> impl Iterator<Item = &'b [&'a Pass]> {
    of_step.chunk_by(|left, right| {
        let (left, right) = (&left.detail, &right.detail);
        (left.loader, left.place) == (right.loader, right.place) && (left.loader.is_some() || of_step.len() > FEW)
    })
}

/// Gives a logged loss to the evaluation that it is of. The program may weigh batches otherwise, or cover all ranks.
fn adopt(evaluations: &mut [Evaluation], logged: &Series) {
    let candidates = evaluations.iter_mut().filter_map(|evaluation| {
        let apart = evaluation.loss.iter().filter_map(|(step, own)| Some((logged.at(step)? / own - 1.0).abs()));
        let apart: Vec<_> = apart.collect();
        let is_near = 2 * apart.len() >= evaluation.loss.len().max(1) && apart.iter().all(|apart| *apart < SAME_LOSS);
        is_near.then(|| (apart.iter().sum::<f64>() / apart.len() as f64, evaluation))
    });
    if let Some((_, evaluation)) = candidates.min_by(|left, right| left.0.total_cmp(&right.0)) {
        evaluation.loss.0.iter_mut().for_each(|(step, own)| *own = logged.at(*step).unwrap_or(*own));
    }
}

impl<'a> Evaluation<'a> {
    /// As it reads in a sentence.
    pub fn title(&self) -> &str {
        if self.name == "evaluation" { "the evaluation" } else { &self.name }
    }

    /// "the loss of the evaluation", or the name under which it was logged.
    pub fn loss_name(&self) -> String {
        if self.passes.is_empty() { self.name.clone() } else { format!("the loss of {}", self.title()) }
    }

    pub fn all(run: &'a Run) -> Vec<Self> {
        let passes = || run.passes.iter().filter(|pass| pass.phase == Phase::Eval);
        let all_passes: Vec<_> = passes().collect();
        let by_step = all_passes.chunk_by(|left, right| left.step == right.step);
        let mut stretches: Vec<_> =
            by_step.flat_map(|of_step| sources_in(of_step).enumerate()).map(|own| (own, None)).collect();
        // A loader that is built anew, as after a resume, is known again by its first batch.
        let (mut ids, mut steps_of) = (HashMap::new(), HashMap::<u32, HashSet<u64>>::new());
        for ((_, passes), id) in &mut stretches {
            let Some(loader) = passes[0].detail.loader else { continue };
            let known = passes[0].fingerprint().map(|first| *ids.entry((first, loader.batches)).or_insert(loader.id));
            steps_of.entry(*id.insert(known.unwrap_or(loader.id))).or_default().insert(passes[0].step);
        }
        // One word alone may be any variable's, such as that of the script's mode.
        let has_splits = passes().filter_map(|pass| pass.detail.split.as_deref()).collect::<HashSet<_>>().len() > 1;
        let mut groups: BTreeMap<_, Vec<&Pass>> = BTreeMap::new();
        for ((place, passes), id) in stretches {
            for &pass in passes {
                let name = pass.detail.evaluation.as_deref().or(pass.detail.split.as_deref().filter(|_| has_splits));
                let source = match id {
                    _ if name.is_some() => Source::Named,
                    Some(id) if steps_of[&id].len() > 1 => Source::Loader(id),
                    _ => Source::Place(place, pass.detail.loader.and_then(|loader| loader.batches)),
                };
                groups.entry((name, source, &pass.module)).or_default().push(pass);
            }
        }
        let are_several = groups.len() > 1;
        let seen = groups.into_iter().zip(1..).map(|(((name, ..), passes), number)| {
            let weighed = passes.iter().filter(|pass| !pass.criteria.is_empty()).map(|pass| {
                (
                    pass.step,
                    pass.criteria.iter().map(|criterion| criterion.mean()).sum::<f64>(),
                    pass.sample_count().max(1) as f64,
                )
            });
            let sum = |points: Vec<(u64, f64)>| Series::combining(points, |values| values.iter().sum());
            let totals = sum(weighed.clone().map(|(step, loss, samples)| (step, loss * samples)).collect());
            let samples = sum(weighed.map(|(step, _, samples)| (step, samples)).collect());
            let loss =
                totals.iter().zip(samples.values()).map(|((step, total), samples)| (step, total / samples)).collect();
            let name = name.map_or_else(
                || if are_several { format!("evaluation {number}") } else { "evaluation".into() },
                Into::into,
            );
            Self { name, passes, loss }
        });
        let mut all: Vec<_> = seen.collect();
        let logged = || run.logged.iter().filter(|(name, _)| NameRole::ValidationLoss.is_suggested_by(name));
        logged().for_each(|(_, loss)| adopt(&mut all, &Series::averaging(loss.iter())));
        if all.iter().all(|evaluation| evaluation.loss.len() < 2) {
            let is_new = |loss: &Series| loss.len() > 1 || all.iter().all(|own| own.loss.last() != loss.last());
            let new: Vec<_> = logged().filter(|(_, loss)| is_new(loss)).collect();
            all.extend(new.into_iter().map(|(name, loss)| Self {
                name: name.clone(),
                passes: Vec::new(),
                loss: Series::averaging(loss.iter()),
            }));
        }
        all
    }
}
