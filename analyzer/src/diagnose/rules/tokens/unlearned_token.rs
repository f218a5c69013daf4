//! A token that ends the samples, and is never a target.

use traintape_schemas::signals;

use crate::diagnose::needs::NO_PRIVATE_FILE;
use crate::diagnose::rule::prelude::*;
use crate::support::words::Percent;

pub const RULE: Rule = Rule {
    id: RuleId::UnlearnedToken,
    check,
    scope: Scope::AnyRank,
    needs: &[Need::Tokens(signals::MASKED_ENDS)],
    needs_to_rule_out: &[],
    effects: Effects::NONE,
    plot: Plot::Loss,
    about: About {
        meaning: "The token that ends the samples is never a target, so the model does not learn to stop.",
        method: "The model is called with `input_ids`, `attention_mask` and `labels`. In its first padded batches, half \
                 of the samples or more end with the padding token, whose label is masked although the one before is \
                 not.",
        quiet: "Masked prompts, and padding that is masked by its position.",
        remedies: &[
            "The tokenizer pads with its end-of-text token, and the collator masks every label that equals it.",
        ],
    },
};

const MOST: f64 = 0.5;

fn check(facts: &Facts) -> Verdict {
    if facts.run.signals.of(signals::MASKED_ENDS).is_empty() {
        return Ok(vec![]);
    }
    let fractions = facts.run.signals.series(signals::MASKED_ENDS).unwrap_or_default();
    // A batch without padding counts as 0.
    let (_, fraction) = fractions.peak().ok_or(NO_PRIVATE_FILE)?;
    let finding = (fraction >= MOST).then(|| {
        let headline = "the token that ends the samples is masked in the labels, so the model never learns to stop";
        RULE.finding(Severity::Warning, facts.run.since(facts.run.first_step()), headline)
            .line(format!("it is also the padding token; this holds for {} of the samples of a batch", Percent(fraction)))
            .evidence("share", fraction)
            .hint("give the tokenizer a padding token of its own, or mask the labels by attention_mask and not by token id")
    });
    Ok(Vec::from_iter(finding))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::diagnose::kit::*;

    #[test]
    fn it_fires_if_most_samples_lose_their_end() {
        assert_fires(&RULE, "masked", TestRun::healthy(10).signal(signals::MASKED_ENDS, |_| 0.9));
        assert_quiet(&RULE, TestRun::healthy(10).signal(signals::MASKED_ENDS, |_| 0.1));
    }
}
