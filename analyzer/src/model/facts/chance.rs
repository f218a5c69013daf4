//! The loss of a model that ignores its input.

use std::collections::HashMap;

use serde::{Deserialize, Serialize};
use traintape_schemas::roles::NameRole;
use traintape_schemas::{Kind, Role};

use super::Trend;
use super::samples::{class_fractions, classes_of, has_integer_targets};
use crate::model::{Criterion, Pass, Run, SampleCounts, Series, median};
use crate::support::words::Num;

/// How near to chance a loss must be to count as being there.
const MARGIN: f64 = 0.05;

#[derive(Clone, Debug)]
pub struct Chance {
    /// The loss function's own mean, by step.
    pub loss: Series,
    pub trend: Trend,
    /// ln(classes), or the targets' variance.
    pub level: f64,
    pub classes: Option<u64>,
    /// The entropy of the class frequencies, where those are known.
    pub prior: Option<f64>,
    pub largest_class: Option<f64>,
}

/// How the samples are spread over the classes that occur.
#[derive(Serialize, Deserialize)]
struct ClassCounts {
    classes: u64,
    entropy: f64,
    /// The fraction of the most frequent one.
    largest: Option<f64>,
}

/// The chance level of one call, and its number of classes.
fn level_of(run: &Run, criterion: &Criterion) -> Option<(f64, Option<u64>)> {
    match criterion.function.as_str() {
        // The mean divides by the classes' weights, so it is ln(classes) for an even guess whatever they are.
        _ if criterion.is_over_classes()
            && (!criterion.how.is_weighted || criterion.how.reduction.as_deref() == Some("mean")) =>
        {
            let by_shape = || {
                let shape =
                    &run.layout(Role::Operand, &criterion.function, criterion.call, 0, &criterion.result)?.shape;
                Some(*shape.get(1).or(shape.first())? as u64).filter(|_| criterion.function != "linear_cross_entropy")
            };
            let classes = criterion.how.classes.or_else(by_shape)?;
            (classes > 1).then(|| ((classes as f64).ln(), Some(classes)))
        }
        // Targets that are all alike, as a GAN's are, have no chance level. With weights, it is not known.
        "binary_cross_entropy" | "binary_cross_entropy_with_logits" if !criterion.how.is_weighted => {
            criterion.target.filter(|target| {
                target.min == 0.0 && target.max == 1.0 && target.std > 0.99 * (target.mean * (1.0 - target.mean)).sqrt()
            })?;
            Some((2f64.ln(), Some(2)))
        }
        "mse_loss" => criterion.target.filter(|target| target.std > 0.0).map(|target| (target.std.powi(2), None)),
        _ => None,
    }
}

/// The batch's classes, unless the loss has other targets, as a contrastive loss does.
fn classes_in_the_loss<'a>(run: &Run, pass: &'a Pass) -> Option<&'a [u64]> {
    let distinct = pass.tallies.values().next().and_then(|tally| tally.distinct);
    // One of the batch's may be ignored.
    let fits =
        |classes: &&[u64]| distinct.is_none_or(|own| (class_fractions(*classes).len() as f64 - own).abs() <= 1.0);
    classes_of(run, pass).filter(fits)
}

impl Chance {
    /// For each loss function that has one, classification first. Where none of PyTorch's
    /// was seen, integer targets make `fallbacks` that start at ln(classes) count as cross-entropy.
    pub fn all<'a>(
        run: &Run,
        counts: &SampleCounts,
        passes: &[&Pass],
        fallbacks: impl Iterator<Item = &'a Series>,
    ) -> Vec<Self> {
        let mut calls: HashMap<(&str, u32), Vec<(u64, &Criterion)>> = HashMap::new();
        for pass in passes {
            for criterion in &pass.criteria {
                calls.entry((&criterion.function, criterion.call)).or_default().push((pass.step, criterion));
            }
        }
        // The front end names a loss that a module returns after the module's class, or else "model".
        let is_opaque = |function: &str| function == "model" || function.starts_with(char::is_uppercase);
        if calls.keys().all(|(function, _)| is_opaque(function)) {
            return fallbacks
                .filter_map(|loss| Self::by_targets(run, passes, loss).or_else(|| Self::by_pairs(run, passes, loss)))
                .collect();
        }
        let mut calls: Vec<_> = calls.into_iter().collect();
        calls.sort_by_key(|((function, call), _)| (*function == "mse_loss", *function, *call));
        let mut all: Vec<_> = calls.iter().filter_map(|(_, calls)| Self::by_calls(run, calls)).collect();
        // Weights are there to make the classes' frequencies worthless.
        let is_weighted = calls.iter().any(|(_, calls)| calls[0].1.how.is_weighted);
        if let Some(main) = all.first_mut().filter(|main| main.classes.is_some() && !is_weighted) {
            main.find_prior(run, counts, passes);
        }
        all
    }

    fn find_prior(&mut self, run: &Run, counts: &SampleCounts, passes: &[&Pass]) {
        let entropy = |fractions: &[f64]| {
            -fractions.iter().filter(|fraction| **fraction > 0.0).map(|fraction| fraction * fraction.ln()).sum::<f64>()
        };
        let count = || {
            let fractions = class_fractions(passes.iter().filter_map(|pass| classes_in_the_loss(run, pass)).flatten());
            ClassCounts {
                classes: fractions.len() as u64,
                entropy: entropy(&fractions),
                largest: fractions.first().copied(),
            }
        };
        let counts = passes.first().and_then(|first| counts.get(&format!("classes from pass {}", first.id), count));
        let counts = counts.filter(|counts| counts.classes > 1 && Some(counts.classes) <= self.classes);
        let calls = || passes.iter().filter_map(|pass| pass.criteria.first());
        let ones: Series = calls()
            .filter(|call| NameRole::BinaryLoss.is_suggested_by(&call.function))
            .filter_map(|call| Some((0, call.target.filter(|target| !target.is_withheld())?.mean)))
            .collect();
        let tallied: Series =
            passes.iter().filter_map(|pass| Some((0, pass.tallies.values().next()?.entropy_of_the_data()?))).collect();
        (self.prior, self.largest_class) = match (ones.mean(), counts) {
            (Some(ones), _) => (Some(entropy(&[ones, 1.0 - ones])), Some(ones.max(1.0 - ones))),
            (None, Some(counts)) => (Some(counts.entropy), counts.largest),
            (None, None) => (tallied.mean(), None),
        };
        self.prior = self.prior.filter(|prior| *prior > 0.0);
    }

    /// The loss of the best guess that ignores the input.
    pub fn floor(&self) -> f64 {
        self.prior.map_or(self.level, |prior| prior.min(self.level))
    }

    fn by_calls(run: &Run, calls: &[(u64, &Criterion)]) -> Option<Self> {
        let late = &calls[calls.len() / 2..];
        let levels: Vec<_> = late
            .iter()
            .step_by(late.len().div_ceil(200))
            .filter_map(|(_, criterion)| level_of(run, criterion))
            .collect();
        let loss = Series::averaging(calls.iter().map(|(step, criterion)| (*step, criterion.mean())));
        Some(Self {
            trend: Trend::of(&loss)?,
            loss,
            level: median(levels.iter().map(|level| level.0))?,
            classes: levels.first()?.1,
            prior: None,
            largest_class: None,
        })
    }

    fn by_targets(run: &Run, passes: &[&Pass], loss: &Series) -> Option<Self> {
        let highest =
            passes.iter().filter_map(|pass| pass.targets.first()).map(|target| target.point.max).reduce(f64::max)?;
        let level = (highest + 1.0).ln();
        let starts_there = (loss.first()?.1 / level - 1.0).abs() < 2.0 * MARGIN;
        let chance = Self {
            loss: loss.clone(),
            trend: Trend::of(loss)?,
            level,
            classes: Some(highest as u64 + 1),
            prior: None,
            largest_class: None,
        };
        (has_integer_targets(run, passes.first()?) && starts_there).then_some(chance)
    }

    /// A contrastive loss picks each sample's partner from its batch. It is known by ending at ln(batch size).
    fn by_pairs(run: &Run, passes: &[&Pass], loss: &Series) -> Option<Self> {
        let first = passes.first().filter(|first| first.targets.is_empty())?;
        let (samples, trend) = (first.sample_count(), Trend::of(loss)?);
        let encoder = run.parameters.first()?.module();
        let runs_twice = run.training_sites(Kind::Output).any(|site| site.module == encoder && site.call > 0);
        let level = (samples as f64).ln();
        let ends_there = (trend.end / level - 1.0).abs() < MARGIN / 2.0;
        let classes = Some(samples as u64);
        (runs_twice && ends_there).then(|| Self {
            loss: loss.clone(),
            trend,
            level,
            classes,
            prior: None,
            largest_class: None,
        })
    }

    /// Whether the run ends no better than chance.
    pub fn is_not_beaten(&self) -> bool {
        if self.floor() >= (1.0 - MARGIN) * self.level {
            // A regression's level is only an estimate, and its loss is noisier.
            let longer = self
                .loss
                .finite()
                .last_fraction(0.4)
                .mean()
                .filter(|_| self.classes.is_none() && !self.trend.has_fallen);
            return self.trend.end.max(longer.unwrap_or(0.0)) >= self.level * (1.0 - MARGIN);
        }
        // With skewed classes the median batch is an easy one, and the first gains are small.
        self.loss.finite().last_fraction(0.2).mean() >= Some(self.floor() * (1.0 - MARGIN / 4.0))
    }

    /// Whether the run ends at chance, neither better nor worse.
    pub fn is_met(&self) -> bool {
        self.is_not_beaten() && self.trend.end <= self.level * (1.0 + 2.0 * MARGIN) + self.trend.resolution()
    }

    pub fn describe(&self) -> String {
        match self.floor() < (1.0 - MARGIN) * self.level {
            true => format!("the entropy of the class frequencies, {}", Num(self.floor())),
            false => self.describe_even(),
        }
    }

    /// "ln(10) = 2.3", or "the targets' variance, 4.1".
    pub fn describe_even(&self) -> String {
        match self.classes {
            Some(classes) => format!("ln({classes}) = {}", Num(self.level)),
            None => format!("the targets' variance, {}", Num(self.level)),
        }
    }
}
