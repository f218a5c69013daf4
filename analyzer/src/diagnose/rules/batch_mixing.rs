//! One sample's output depends on another sample's input.

use traintape_schemas::name;

use super::{About, LOSS, Rule, Scope, Verdict, columns};
use crate::diagnose::finding::{Finding, Severity};
use crate::model::facts::Facts;
use crate::present::plot::Plot;

pub const RULE: Rule = Rule {
    id: "batch-mixing",
    check,
    scope: Scope::AnyRank,
    columns: &[columns::DESCRIPTIONS],
    plot: Plot::Loss,
    causes: &[LOSS, &["dead-units", "lr-too-low", "vanishing-gradient"]],
    causes_in_place: &[],
    about: About {
        meaning: "One sample's output depends on another sample's input.",
        method: "The probe changes one sample of the first batch, and then all the others, and finds the first module \
                 in which an element changes with both.",
        quiet: "Batch norm, sequence-first models, and tables of similarities between samples.",
        remedies: &[
            "An RNN or a transformer lacks batch_first=True.",
            "view or reshape stands where permute is meant.",
            "A softmax, a mean or a norm runs over axis 0.",
        ],
        with_tch: "With `recorder.probe`",
    },
};

fn check(facts: &Facts) -> Verdict {
    let run = facts.run;
    let results =
        || run.probes.iter().filter(|(_, check, _)| check == name::BATCH_INDEPENDENCE).map(|(.., result)| result);
    if results().all(|result| result.passed.is_none()) {
        return Err(match results().find_map(|result| result.notes.first()) {
            Some(reason) => format!("the probe could not tell: {reason}"),
            None if run.is_from_tch() => "it needs a probe; call recorder.probe(...) before training".into(),
            None => "it needs a probe; record with probe=True or --probe".into(),
        });
    }
    let finding = results().find(|result| result.passed == Some(false)).map(|result| {
        let place = result.notes.first().map(|note| format!(": {note}")).unwrap_or_default();
        Finding::new(
            Severity::Error,
            run.since(run.first_step()),
            format!("one sample's output depends on other samples{place}"),
        )
        .at(&result.culprits)
        .line("the probe changed one sample of the first batch, and then the others, with batch norm set aside")
        .hint(
            "look there for batch_first left out, a view or reshape where permute is meant, or a softmax, mean or \
             norm over axis 0",
        )
    });
    Ok(finding.into_iter().collect())
}
