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

#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Source {
    Named,
    Loader(u32),
    /// A loader that is built anew each time, or none, is known by its place in the step and its length.
    Place(usize, Option<u64>),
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
        let mut steps_of: HashMap<u32, HashSet<u64>> = HashMap::new();
        for pass in passes() {
            pass.detail.loader.iter().for_each(|loader| _ = steps_of.entry(loader.id).or_default().insert(pass.step));
        }
        // One word alone may be any variable's, such as that of the script's mode.
        let has_splits = passes().filter_map(|pass| pass.detail.split.as_deref()).collect::<HashSet<_>>().len() > 1;
        let mut groups: BTreeMap<_, Vec<&Pass>> = BTreeMap::new();
        for of_step in passes().collect::<Vec<_>>().chunk_by(|left, right| left.step == right.step) {
            let sources = of_step.chunk_by(|left, right| {
                let (left, right) = (&left.detail, &right.detail);
                (left.loader, left.place) == (right.loader, right.place)
                    && (left.loader.is_some() || of_step.len() > FEW)
            });
            for (place, passes) in sources.enumerate() {
                for pass in passes {
                    let name =
                        pass.detail.evaluation.as_deref().or(pass.detail.split.as_deref().filter(|_| has_splits));
                    let source = match pass.detail.loader {
                        _ if name.is_some() => Source::Named,
                        Some(loader) if steps_of[&loader.id].len() > 1 => Source::Loader(loader.id),
                        Some(loader) => Source::Place(place, loader.batches),
                        None => Source::Place(place, None),
                    };
                    groups.entry((name, source, &pass.module)).or_default().push(pass);
                }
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
        if all.iter().all(|evaluation| evaluation.loss.len() < 2) {
            let logged = run.logged.iter().filter(|(name, _)| NameRole::ValidationLoss.is_suggested_by(name));
            all.extend(logged.map(|(name, loss)| Self {
                name: name.clone(),
                passes: Vec::new(),
                loss: Series::averaging(loss.iter()),
            }));
        }
        all
    }
}
