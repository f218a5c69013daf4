//! Evaluations: those that were seen, and those that the program only logged.

use std::collections::BTreeMap;

use traintape_schemas::Phase;

use crate::run::{Pass, Run, Series};

/// The passes of one model over one loader, or under one name.
pub struct Evaluation<'a> {
    pub name: String,
    pub passes: Vec<&'a Pass>,
    /// The mean over each step's passes.
    pub loss: Series,
}

fn is_a_validation_loss(name: &str) -> bool {
    let name = name.to_lowercase();
    let mut words = name.split(|letter: char| !letter.is_alphabetic());
    name.contains("loss") && words.any(|word| ["val", "valid", "validation", "eval", "test", "dev"].contains(&word))
}

impl<'a> Evaluation<'a> {
    /// As it reads in a sentence.
    pub fn title(&self) -> &str {
        if self.name == "evaluation" { "the evaluation" } else { &self.name }
    }

    pub fn all(run: &'a Run) -> Vec<Self> {
        let mut groups: BTreeMap<_, Vec<&Pass>> = BTreeMap::new();
        let mut place = (None, 0);
        for pass in run.passes.iter().filter(|pass| pass.phase == Phase::Eval) {
            // Without a loader or a name, a step's evaluations of a few fixed batches differ by their place.
            place = (Some(pass.step), if place.0 == Some(pass.step) { place.1 + 1 } else { 0 });
            let loader = pass.detail.loader.map(|loader| loader.id);
            let is_anonymous = loader.is_none() && pass.detail.evaluation.is_none();
            let is_one_of_few = is_anonymous
                && run.passes_of(pass.step).iter().filter(|own| own.phase == Phase::Eval).take(3).count() < 3;
            let key =
                (pass.detail.evaluation.as_deref(), loader, &pass.module, if is_one_of_few { place.1 } else { 0 });
            groups.entry(key).or_default().push(pass);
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
        if all.iter().all(|evaluation| evaluation.loss.is_empty()) {
            let logged = run.logged.iter().filter(|(name, _)| is_a_validation_loss(name));
            all.extend(logged.map(|(name, loss)| Self {
                name: name.clone(),
                passes: Vec::new(),
                loss: Series::averaging(loss.iter()),
            }));
        }
        all
    }
}
