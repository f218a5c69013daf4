//! A run can be judged while it grows.

use std::fs;

use super::report::Report;
use crate::model::{ALL_STEPS, Loader};
use crate::trace::Reader;
use crate::trace::test_files::{fixture, frame_ends};

/// Follows a golden journal frame by frame, until the finished trace replaces it. Returns the number of steps, and
/// the rules of the warnings and errors, after each poll.
fn alarms_as_it_grows(golden: &str) -> Vec<(u64, Vec<&'static str>)> {
    let (golden, folder) = (fixture(golden), tempfile::tempdir().unwrap());
    for name in ["killed.parquet.private", "whole.parquet.private"].into_iter().filter(|own| golden.join(own).exists())
    {
        fs::copy(golden.join(name), folder.path().join(name)).unwrap();
    }
    let [journal, finished] = ["killed.parquet", "whole.parquet"].map(|name| fs::read(golden.join(name)).unwrap());
    let path = folder.path().join("trace.parquet");
    let (mut reader, mut loader) = (Reader::new(std::slice::from_ref(&path)), None);
    let judge = |bytes: &[u8]| {
        fs::write(&path, bytes).unwrap();
        let traces = reader.poll().unwrap();
        let loader = loader.get_or_insert_with(|| Loader::start(&traces, &ALL_STEPS, 0).unwrap());
        loader.poll(&traces).unwrap();
        let (report, _) = Report::of(loader.clone().snapshot().unwrap(), None, |_| true);
        let alarms = report.findings.iter().filter(|finding| finding.is_alarm());
        (report.run.steps, alarms.map(|finding| finding.rule.as_str()).collect())
    };
    frame_ends(&journal).into_iter().map(|end| &journal[..end]).chain([&finished[..]]).map(judge).collect()
}

#[test]
fn a_nan_is_reported_as_soon_as_its_step_arrives() {
    let polls = alarms_as_it_grows("tests/golden");
    let (finished, of_the_journal) = polls.split_last().unwrap();
    let (before, after): (Vec<_>, Vec<_>) = of_the_journal.iter().partition(|(steps, _)| *steps <= 9);
    assert!(before.len() > 1 && before.iter().all(|(_, alarms)| alarms.is_empty()), "{polls:?}");
    assert!(!after.is_empty() && after.iter().all(|(_, alarms)| *alarms == ["non-finite"]), "{polls:?}");
    // This finished trace is another recording, so nothing of the journal may be left.
    assert_eq!(*finished, (12, vec!["stale-gradient"]));
}

#[test]
fn findings_that_need_the_private_file_appear_too() {
    let polls = alarms_as_it_grows("tests/golden/2");
    let all = (24, vec!["input-scale", "bad-init", "eval-leak"]);
    assert_eq!((&polls[0], &polls[2..]), (&(0, vec![]), &[all.clone(), all][..]));
}
