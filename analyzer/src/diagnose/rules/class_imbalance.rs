//! Classes so skewed that the loss sits at the prior's entropy.

use super::{About, Rule, Scope, Verdict, columns};
use crate::diagnose::finding::{Finding, Severity};
use crate::model::facts::{Facts, Track};
use crate::present::plot::Plot;
use crate::support::words::{Num, Percent};

pub const RULE: Rule = Rule {
    id: "class-imbalance",
    check,
    scope: Scope::MostRanks,
    columns: &[columns::VALUES, columns::DESCRIPTIONS, columns::BATCHES, columns::SIZES],
    plot: Plot::Loss,
    causes: &[&["flat-loss", "dead-units", "overfitting"]],
    causes_in_place: &[],
    about: About {
        meaning: "Classes are so skewed that the model learns their shares and nothing more.",
        method: "The targets' entropy is below 60% of an even distribution's, and the loss ends near that entropy.",
        quiet: "Skew in a run that learns, such as text.",
        remedies: &["Weight the loss by class, or sample the rare classes more often."],
        with_tch: "With the recorder's loss functions",
    },
};

/// A healthy model learns the prior first, and may rest there for a while.
const LEAST_STEPS: usize = 50;
/// A prior whose entropy is below this share of an even one's is skewed.
const SKEWED: f64 = 0.6;
/// How near to that entropy the loss must end. The rare classes make it noisy.
const NEAR: std::ops::Range<f64> = 0.75..1.5;

fn check(facts: &Facts) -> Verdict {
    facts.need_criteria()?;
    facts.need_descriptions()?;
    facts.need_steps(LEAST_STEPS)?;
    let judge = |track: &Track| {
        let chance = track.chance().filter(|_| track.label.is_none())?;
        let prior = chance.prior.filter(|prior| *prior > 0.0 && *prior < SKEWED * chance.level)?;
        // The mean, since a median batch holds no rare class at all.
        let end = chance.loss.finite().last_share(0.4).mean().filter(|end| NEAR.contains(&(end / prior)))?;
        let largest = chance
            .largest_class
            .map(|share| format!("{} of the targets are of one class, and ", Percent(share)))
            .unwrap_or_default();
        let headline = format!("{largest}the loss sits at {}, which the classes' shares alone give", Num(end));
        let finding = Finding::new(Severity::Warning, facts.run.since(track.first_step()), headline)
            .line(format!("their entropy is {}, where even classes would have {}", Num(prior), chance.describe_even()))
            .evidence("entropy", prior)
            .evidence("last_loss", end)
            .evidence("largest_class", chance.largest_class)
            .hint(
                "weight the loss by class (weight= or pos_weight=), or sample the rare classes more often; judge by \
                 recall, not accuracy",
            );
        Some(finding)
    };
    let lacks_prior =
        |track: &Track| track.chance().is_some_and(|chance| chance.classes.is_some() && chance.prior.is_none());
    if facts.tracks.iter().any(lacks_prior) && facts.need_batches().is_ok() {
        facts.counted("samples", || ())?;
    }
    Ok(facts.tracks.iter().filter_map(judge).collect())
}
