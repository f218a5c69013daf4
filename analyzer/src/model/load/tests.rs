//! A run that is followed while it grows must look the same as one that is loaded afresh.

use std::fs;
use std::io::Write;
use std::path::{Path, PathBuf};

use tempfile::TempDir;
use traintape_schemas::signals::{Scope, Sharing, Signal};
use traintape_schemas::{Phase, Row, detail, name};

use super::*;
use crate::trace::Reader;
use crate::trace::test_files::{closed, closed_as, fixture, frame_ends, journal, journal_as, rows_of};

const TRACE: &str = "trace.parquet";
const PRIVATE: &str = "trace.parquet.private";

/// All that a job holds, as text, so that NaN equals NaN.
fn printed(job: Result<Job, Error>) -> String {
    let job = match job {
        Ok(job) => job,
        Err(error) => return error.to_string(),
    };
    let mut text = format!("{:?}", job.skipped);
    for mut run in job.ranks {
        let mut descriptions = Vec::from_iter(run.descriptions.drain().map(|entry| format!("{entry:?}")));
        descriptions.sort();
        // Each opening of a file gives it another id.
        run.notes.subject.trace = 0;
        text += &format!("{descriptions:?}{run:?}");
    }
    text
}

/// Follows the files in a folder of its own.
struct Follower {
    folder: TempDir,
    paths: [PathBuf; 1],
    reader: Reader,
    loader: Option<Loader>,
    rows_of_a_rank: u64,
}

impl Follower {
    /// `given` is the path that the user gave, within the folder.
    fn of(given: &str) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let paths = [folder.path().join(given)];
        Self { reader: Reader::new(&paths), folder, paths, loader: None, rows_of_a_rank: 1 << 20 }
    }

    fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    /// Appends what the file lacks of `bytes`.
    fn grow(&self, name: &str, bytes: &[u8]) {
        let mut file = fs::File::options().create(true).append(true).open(self.path(name)).unwrap();
        file.write_all(&bytes[file.metadata().unwrap().len() as usize..]).unwrap();
    }

    /// Renames a new file over the old one, as the recorder does.
    fn replace(&self, name: &str, bytes: &[u8]) {
        fs::write(self.path(".new"), bytes).unwrap();
        fs::rename(self.path(".new"), self.path(name)).unwrap();
    }

    fn start(&self, traces: &Traces) -> Result<Loader, Error> {
        let mut selector = Selector::new(&ALL_STEPS);
        selector.rows_of_a_rank = self.rows_of_a_rank;
        Loader::with_selector(traces, selector, Ranks::new(&ALL_STEPS, 0))
    }

    fn poll_unchecked(&mut self) -> Result<u64, Error> {
        let traces = self.reader.poll()?;
        if let Some(loader) = &mut self.loader {
            return loader.poll(&traces);
        }
        self.loader = Some(self.start(&traces)?);
        Ok(traces.rows())
    }

    /// Holds the outcome against a fresh load. Returns the number of rows that were read.
    #[track_caller]
    fn poll(&mut self) -> Result<usize, String> {
        let rows = self.poll_unchecked();
        let followed = printed(rows.clone().and_then(|_| self.loader.clone().unwrap().snapshot()));
        let fresh = printed(Traces::open(&self.paths).and_then(|traces| self.start(&traces)?.snapshot()));
        let same = followed.bytes().zip(fresh.bytes()).take_while(|(left, right)| left == right).count();
        let around = |text: &str| String::from_iter(text.chars().skip(same.saturating_sub(200)).take(400));
        assert!(followed == fresh, "followed: {}\nfresh: {}", around(&followed), around(&fresh));
        rows.map(|rows| rows as usize).map_err(|error| error.to_string())
    }

    fn job(&self) -> Job {
        self.loader.clone().unwrap().snapshot().unwrap()
    }
}

fn golden(name: &str) -> Vec<u8> {
    fs::read(golden_path(name)).unwrap()
}

fn golden_path(name: &str) -> PathBuf {
    fixture("tests/golden").join(name)
}

fn by_step(rows: &[Row]) -> Vec<&[Row]> {
    rows.chunk_by(|row, next| row.step == next.step).collect()
}

fn has_samples(job: &Job) -> bool {
    job.ranks[0].training_passes().all(|pass| !pass.inputs[0].samples.is_empty())
}

#[test]
fn a_killed_runs_journal_is_read_once_as_it_grows_and_then_replaced_by_another_trace() {
    for folder in [Path::new(""), Path::new("2")] {
        let name = |file: &str| folder.join(file).to_str().unwrap().to_owned();
        let (mut follower, bytes) = (Follower::of(TRACE), golden(&name("killed.parquet")));
        assert!(follower.poll().unwrap_err().contains("no such file"));
        follower.grow(PRIVATE, &golden("2/killed.parquet.private"));
        let around_ends = frame_ends(&bytes).into_iter().flat_map(|end| [end - 1, end, end + 7, end + 17]);
        let mut rows = 0;
        for length in [0, 4, 8].into_iter().chain(around_ends).chain([bytes.len()]) {
            follower.grow(TRACE, &bytes[..length.min(bytes.len())]);
            rows += follower.poll().unwrap_or(0);
        }
        assert_eq!(rows, rows_of(&golden_path(&name("killed.parquet"))).len());
        assert!(has_samples(&follower.job()) && !follower.job().ranks[0].is_complete());

        follower.replace(PRIVATE, &golden("2/whole.parquet.private"));
        follower.replace(TRACE, &golden(&name("whole.parquet")));
        follower.poll().unwrap();
        assert!(has_samples(&follower.job()) && follower.job().ranks[0].is_complete());
        assert_eq!(follower.poll(), Ok(0));
    }
}

#[test]
fn frames_that_were_read_are_not_touched_again() {
    let (mut follower, rows) = (Follower::of(""), rows_of(&golden_path("whole.parquet")));
    let journals = [0, 1].map(|rank| (format!("rank{rank}.parquet"), journal_as(("run", rank), &by_step(&rows))));
    journals.iter().for_each(|(name, (bytes, ends))| follower.grow(name, &bytes[..ends[5]]));
    follower.poll().unwrap();
    for (name, (bytes, ends)) in &journals {
        let mut wiped = bytes.clone();
        wiped[ends[0]..ends[4]].fill(0);
        fs::write(follower.path(name), wiped).unwrap();
    }
    follower.poll_unchecked().unwrap();
    let followed = printed(Ok(follower.job()));
    journals.iter().for_each(|(name, (bytes, _))| follower.replace(name, bytes));
    assert!(followed == printed(Traces::open(&follower.paths).unwrap().load_all()));
}

#[test]
fn only_the_new_rows_of_a_compacted_journal_and_of_the_final_file_are_read() {
    let (mut follower, rows) = (Follower::of(TRACE), rows_of(&golden_path("2/whole.parquet")));
    let run = Traces::open(&[golden_path("2/whole.parquet")]).unwrap().load_all().unwrap().ranks[0].id.clone().unwrap();
    follower.grow(PRIVATE, &golden("2/whole.parquet.private"));
    follower.grow(TRACE, &journal_as((&run, 0), &[&rows[..100], &rows[100..200], &rows[200..300]]).0);
    assert_eq!(follower.poll(), Ok(300));
    follower.replace(TRACE, &journal_as((&run, 0), &[&rows[..350], &rows[350..400]]).0);
    assert_eq!(follower.poll(), Ok(100));
    follower.replace(TRACE, &closed_as((&run, 0), &rows));
    assert_eq!(follower.poll(), Ok(rows.len() - 400));
    assert!(has_samples(&follower.job()));
}

#[test]
fn a_file_that_does_not_begin_with_the_same_rows_is_read_from_its_start() {
    let rows = rows_of(&golden_path("whole.parquet"));
    let restarted = Row { detail: Some(r#"{"format": 1, "time": 5}"#.into()), ..rows[0].clone() };
    // The disk was full, so the journal lacks rows that the final file has; another recording; and a shorter file.
    let others = [[&rows[..50], &rows[60..]].concat(), [&[restarted], &rows[1..]].concat(), rows[..150].to_vec()];
    for other in others {
        for is_in_place in [false, true] {
            let mut follower = Follower::of(TRACE);
            follower.grow(TRACE, &journal(&[&rows[..100], &rows[100..200]]).0);
            follower.poll().unwrap();
            let bytes = journal(&[&other[..120], &other[120..]]).0;
            if is_in_place {
                fs::write(follower.path(TRACE), bytes).unwrap()
            } else {
                follower.replace(TRACE, &bytes)
            }
            assert_eq!(follower.poll(), Ok(other.len()));
        }
    }
}

#[test]
fn a_torn_frame_may_be_taken_back_and_a_damaged_one_is_skipped() {
    let (mut follower, rows) = (Follower::of(TRACE), rows_of(&golden_path("whole.parquet")));
    let frames = by_step(&rows);
    let (mut bytes, ends) = journal(&frames);
    follower.grow(TRACE, &[&bytes[..ends[1]], &bytes[ends[5]..ends[5] + 900]].concat());
    follower.poll().unwrap();
    bytes[ends[3] + 1] ^= 1;
    for (length, rows) in [(ends[2], frames[2].len()), (ends[4] + 5, frames[3].len()), (ends[5], frames[5].len())] {
        fs::write(follower.path(TRACE), &bytes[..length]).unwrap();
        assert_eq!(follower.poll(), Ok(rows));
    }
    assert!(follower.job().ranks[0].is_damaged);
}

#[test]
fn the_private_file_may_lag_behind_come_late_and_vanish() {
    let (bytes, private) = (golden("2/killed.parquet"), golden("2/killed.parquet.private"));
    let (ends, private_ends) = (frame_ends(&bytes), frame_ends(&private));
    let all_rows = rows_of(&golden_path("2/killed.parquet")).len();
    let (mut follower, mut rows) = (Follower::of(TRACE), 0);
    // In the recorder's order, each row is read once.
    follower.grow(PRIVATE, &private[..private_ends[0]]);
    for (end, private_end) in ends.iter().zip(&private_ends) {
        follower.grow(TRACE, &bytes[..*end]);
        rows += follower.poll().unwrap();
        for length in [private_end - 1, *private_end].into_iter().filter(|length| *length > private_ends[0]) {
            follower.grow(PRIVATE, &private[..length]);
            rows += follower.poll().unwrap();
        }
    }
    assert!(rows == all_rows && follower.job().ranks[0].notes.has_samples);

    fs::remove_file(follower.path(PRIVATE)).unwrap();
    assert_eq!(follower.poll(), Ok(all_rows));
    assert!(!follower.job().ranks[0].notes.has_samples);
    follower.grow(PRIVATE, &private);
    assert_eq!(follower.poll(), Ok(all_rows));
    assert!(has_samples(&follower.job()));
}

#[test]
fn ranks_and_resumed_pieces_may_appear_later_and_files_may_vanish() {
    let (mut follower, rows) = (Follower::of(""), rows_of(&golden_path("whole.parquet")));
    let frames = by_step(&rows);
    let count = |frames: &[&[Row]]| frames.iter().map(|rows| rows.len()).sum::<usize>();
    let ranks = |follower: &Follower| Vec::from_iter(follower.job().ranks.iter().map(|run| run.rank));
    assert!(follower.poll().unwrap_err().contains("no trace"));
    let [(first, first_ends), (second, second_ends)] = [1, 0].map(|rank| journal_as(("run", rank), &frames));
    follower.grow("b.parquet", &first[..first_ends[3]]);
    follower.grow("a.parquet", &second[..8]);
    assert_eq!((follower.poll(), ranks(&follower)), (Ok(count(&frames[..4])), vec![1]));
    follower.grow("a.parquet", &second[..second_ends[7]]);
    assert_eq!((follower.poll(), ranks(&follower)), (Ok(count(&frames[..8])), vec![0, 1]));
    follower.grow("b.parquet", &first[..first_ends[7]]);
    assert_eq!(follower.poll(), Ok(count(&frames[4..8])));

    let start = Row { step: 5, ..Row::new(Kind::Run, name::START).with_detail(&detail::Start::default()) };
    let (resumed, ends) = journal_as(("run", 0), &[&[&[start][..]], &frames[5..]].concat());
    follower.grow("c.parquet", &resumed[..ends[1]]);
    follower.poll().unwrap();
    assert_eq!((&follower.job().ranks[0].starts[..], follower.job().ranks[0].last_step()), (&[0, 5][..], 5));
    follower.grow("c.parquet", &resumed);
    assert_eq!(follower.poll(), Ok(count(&frames[6..])));

    fs::remove_file(follower.path("b.parquet")).unwrap();
    follower.poll().unwrap();
    assert_eq!(ranks(&follower), [0]);
    ["a.parquet", "c.parquet"].into_iter().for_each(|name| fs::remove_file(follower.path(name)).unwrap());
    assert!(follower.poll().is_err());
    assert_eq!(follower.job().ranks[0].last_step(), 11, "the last state stays at hand");
}

#[test]
fn a_trace_that_vanishes_for_a_moment_is_followed_on() {
    let (mut follower, rows) = (Follower::of(TRACE), rows_of(&golden_path("whole.parquet")));
    follower.grow(TRACE, &journal(&[&rows[..100]]).0);
    follower.poll().unwrap();
    fs::remove_file(follower.path(TRACE)).unwrap();
    assert!(follower.poll().unwrap_err().contains("no such file"));
    follower.replace(TRACE, &closed(&rows));
    assert_eq!(follower.poll(), Ok(rows.len() - 100));
}

#[test]
fn a_long_run_drops_tensors_as_it_grows_and_reads_no_row_twice() {
    let rows = rows_of(&fixture("samples/traces/healthy.parquet"));
    let mut follower = Follower { rows_of_a_rank: rows.len() as u64 / 5, ..Follower::of(TRACE) };
    // Frames end in the middle of steps.
    let (bytes, ends) = journal(&Vec::from_iter(rows.chunks(rows.len() / 12 + 1)));
    let mut read = 0;
    for end in ends {
        follower.grow(TRACE, &bytes[..end]);
        read += follower.poll().unwrap();
    }
    let run = &follower.job().ranks[0];
    assert!(2 * run.parameters[0].grads.len() < run.loss.len());
    assert_eq!(read, rows.len());

    follower.rows_of_a_rank *= 2;
    follower.loader.as_mut().unwrap().selector.rows_of_a_rank *= 2;
    assert_eq!(follower.poll(), Ok(rows.len()), "a step that was left out is wanted now");
}

#[test]
fn a_signal_keeps_its_pass_its_call_and_its_module() {
    let expert_load = Signal { name: "expert_load", scope: Scope::Call, sharing: Sharing::Always, meaning: "" };
    let row = |order, name, pass, call| Row {
        order,
        pass: Some(pass),
        phase: Some(Phase::Eval),
        call: Some(call),
        value: Some(order as f64),
        ..Row::new(Kind::Signal, name)
    };
    let mut follower = Follower::of(TRACE);
    follower.grow(TRACE, &closed(&[row(2, "expert_load/moe.gate", 8, 3), row(1, "expert_load/", 7, 0)]));
    follower.poll().unwrap();
    let job = follower.job();
    let loaded = job.ranks[0].signals.of(expert_load).iter();
    let loaded = loaded.map(|own| (own.pass, own.phase, own.call, own.module.as_deref(), own.value));
    let eval = Some(Phase::Eval);
    assert_eq!(Vec::from_iter(loaded), [(7, eval, 0, Some(""), Some(1.0)), (8, eval, 3, Some("moe.gate"), Some(2.0))]);
}
