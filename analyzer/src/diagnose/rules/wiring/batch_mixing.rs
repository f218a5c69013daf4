//! One sample's output depends on another sample's input.

use traintape_schemas::name;

use crate::diagnose::rule::prelude::*;

pub const RULE: Rule = Rule {
    id: RuleId::BatchMixing,
    check,
    scope: Scope::AnyRank,
    needs: &[Need::Probe],
    needs_to_rule_out: &[],
    effects: Effects::NONE.producing(&[Effect::ScarceSignal, Effect::WorseLoss]).showing(&[Effect::MixedSamples]),
    plot: Plot::Loss,
    about: About {
        meaning: "One sample's output depends on the inputs of other samples in its batch.",
        method: "The probe changes one sample of the first batch, and then all the others. It finds the first module \
                 in which some output element changes both times.",
        quiet: "Batch norm, models that take the sequence as their first axis, and matrices of similarities between \
                samples.",
        remedies: &[
            "An RNN or a transformer layer lacks batch_first=True.",
            "view or reshape is used where permute is needed.",
            "A softmax, a mean or a norm runs over axis 0, which is the batch.",
        ],
    },
};

fn check(facts: &Facts) -> Verdict {
    let run = facts.run;
    let results =
        || run.probes.iter().filter(|(_, check, _)| check == name::BATCH_INDEPENDENCE).map(|(.., result)| result);
    if results().all(|result| result.passed.is_none()) {
        return Err(match results().find_map(|result| result.notes.first()) {
            Some(reason) => format!("the probe could not tell: {reason}"),
            None => Need::Probe.lacking(facts),
        });
    }
    let finding = results().find(|result| result.passed == Some(false)).map(|result| {
        let place = result.notes.first().map(|note| format!(": {note}")).unwrap_or_default();
        RULE.finding(
            Severity::Error,
            run.since(run.first_step()),
            format!("one sample's output depends on other samples{place}"),
        )
        .at(&result.culprits)
        .line("the probe changed one sample of the first batch, and then the others, with batch norm switched off")
        .hint(
            "look in that module for a missing batch_first=True, a view or reshape where permute is needed, or a \
             softmax, mean or norm over axis 0",
        )
    });
    Ok(finding.into_iter().collect())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::diagnose::kit::*;

    fn probed(passed: bool) -> TestRun {
        let probe = crate::model::probes::ProbeResult {
            passed: Some(passed),
            culprits: vec!["fc2".into()],
            notes: vec!["first in fc2".into()],
        };
        TestRun::healthy(1).edit(|run| run.probes.push((0, name::BATCH_INDEPENDENCE.into(), probe)))
    }

    #[test]
    fn the_probes_result_decides() {
        assert_fires(&RULE, "mixed", probed(false));
        assert_quiet(&RULE, probed(true));
    }
}
