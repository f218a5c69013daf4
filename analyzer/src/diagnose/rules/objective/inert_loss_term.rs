//! A term of the loss that sends no gradient to the weights that are stepped.

use std::collections::BTreeMap;

use traintape_schemas::signals;

use crate::diagnose::rule::prelude::*;
use crate::model::{Measurement, Series};
use crate::support::words::listed;

pub const RULE: Rule = Rule {
    id: RuleId::InertLossTerm,
    check,
    scope: Scope::AnyRank,
    needs: &[Need::LossTerms, Need::Signal(signals::TERM_REACHES)],
    needs_to_rule_out: &[],
    effects: Effects::NONE.producing(&[Effect::MissingGradient, Effect::WorseLoss]),
    plot: Plot::Loss,
    about: About {
        meaning: "A term of the loss sends no gradient to the weights that are being stepped.",
        method: "At the first steps with a set of terms, and now and then afterwards, each term's autograd graph is \
                 followed to its weights. Another term reaches a weight of an optimizer that then steps, and this one \
                 never does.",
        quiet: "A term that is switched on later, and constants. A term without any graph is not recognised.",
        remedies: &[
            "A generator's step detaches the fake, as the discriminator's step does.",
            "The features for an auxiliary loss are computed under no_grad.",
        ],
    },
};

const LEAST_STEPS: usize = 2;

fn check(facts: &Facts) -> Verdict {
    let run = facts.run;
    let (measured, mut findings) = (run.signals.of(signals::TERM_REACHES), Vec::new());
    let reaches = |own: &Measurement| own.value > Some(0.0);
    // An optimizer that never steps is a fault of its own.
    let all_step = run.optimizers.keys().all(|name| run.steps.iter().any(|step| step.optimizer == *name));
    for track in facts.tracks.iter().filter(|_| all_step) {
        let mut by_term: BTreeMap<&str, Vec<(u64, f64)>> = BTreeMap::new();
        // A term may be meant for an optimizer that steps after the same backward passes, but less often.
        let most = track.steps.iter().map(|step| run.step(*step).len()).max();
        let steps = measured.chunk_by(|left, right| left.step == right.step);
        let steps = steps.filter(|own| Some(run.step(own[0].step).len()) == most);
        // Where no term reaches a weight, the optimizer holds copies or shards of them.
        for own in steps.filter(|own| track.steps.contains(&own[0].step) && own.iter().any(reaches)).flatten() {
            by_term
                .entry(own.module.as_deref().unwrap_or_default())
                .or_default()
                .push((own.step, f64::from(reaches(own))));
        }
        let by_term = by_term.into_iter().map(|(name, values)| (name, Series::highest_of(values)));
        let (inert, others): (Vec<_>, Vec<_>) = by_term.partition(|(_, own)| own.values().all(|own| own == 0.0));
        let Some((name, steps)) = inert.iter().find(|(_, steps)| steps.len() >= LEAST_STEPS) else { continue };
        let since = steps.0[0].0;
        let optimizers = listed(run.step(since).iter().map(|step| &step.optimizer));
        let finding = RULE
            .finding(Severity::Warning, run.since(since), format!("the loss term {name} sends no gradient to the weights of {optimizers}"))
            .at([name])
            .line(format!("they are trained by {} alone", listed(others.iter().map(|(name, _)| name))))
            .evidence("terms", inert.len())
            .hint("look for .detach(), .data or no_grad between those weights and that term; in a GAN, detach the fake only in the discriminator's step");
        findings.push(finding);
    }
    Ok(findings)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::diagnose::kit::*;

    fn reaching(main: f64, other: fn(u64) -> f64) -> TestRun {
        let measured = |step, name: &str, value| Measurement {
            step,
            module: Some(name.into()),
            value: Some(value),
            ..Measurement::default()
        };
        TestRun::healthy(80).loss_term("fit", |_| 1.0).loss_term("adversarial", |_| 1.0).edit(|run| {
            for step in [0, 1, 63] {
                run.signals.add(signals::TERM_REACHES.name, measured(step, "fit", main));
                run.signals.add(signals::TERM_REACHES.name, measured(step, "adversarial", other(step)));
            }
        })
    }

    #[test]
    fn a_term_that_reaches_nothing_fires() {
        assert_fires(&RULE, "detached", reaching(1.0, |_| 0.0));
    }

    #[test]
    fn a_term_that_is_switched_on_later_and_copied_weights_stay_quiet() {
        assert_quiet(&RULE, reaching(1.0, |step| f64::from(step > 10)));
        assert_quiet(&RULE, reaching(0.0, |_| 0.0));
    }
}
