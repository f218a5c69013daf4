//! From files to a [`Job`].

mod builder;
mod files;
mod progress;
mod records;
mod selection;
mod source;

use std::collections::{BTreeMap, HashSet};
use std::io;
use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};

use traintape_schemas::{FORMAT_VERSION, Kind};

use crate::run::{Job, Run};
use crate::words::Count;
use builder::Builder;
use files::Piece;
use progress::Progress;
use selection::Survey;

const RECORD_ONE: &str = "give the file that the recorder named when training ended";

/// Why a file cannot be analyzed, and what to do about it.
#[derive(Debug, thiserror::Error)]
pub enum Problem {
    #[error("no such file; {RECORD_ONE}")]
    Missing,
    #[error("cannot be read ({0}); check the path and its permissions")]
    Unreadable(io::Error),
    #[error("the file is empty; if it was copied or downloaded, fetch it again, or else record the run again")]
    Empty,
    #[error("this is {what}, not a trace; {remedy}")]
    Foreign { what: &'static str, remedy: &'static str },
    #[error("this Parquet file has no `{0}` column, so it is not a trace; {RECORD_ONE}")]
    LacksColumn(&'static str),
    #[error("none of its rows is a trace's; {RECORD_ONE}")]
    NoRows,
    #[error(
        "the run was killed, or has just begun, and has written no rows; analyze it once it has run for a few seconds"
    )]
    NoRowsYet,
    #[error("the file is cut off before its Parquet footer; copy or download it again")]
    CutOff,
    #[error("the file is damaged ({0}); copy or download it again")]
    Damaged(String),
    #[error("its format is version {0}, and this analyzer reads version {FORMAT_VERSION}; upgrade traintape")]
    Newer(u32),
    #[error("it holds run {0}, and the rows before it are of run {1}; analyze one run at a time")]
    OtherRun(String, String),
    #[error("it is of another run than {}; analyze one run at a time", .0.display())]
    OtherRunThan(PathBuf),
    #[error("this folder holds no trace; {RECORD_ONE}")]
    NoTraces,
    #[error("it has no step in that range; its steps are {0} to {1}")]
    NoSuchSteps(u64, u64),
}

impl From<io::Error> for Problem {
    fn from(error: io::Error) -> Self {
        if error.kind() == io::ErrorKind::NotFound { Self::Missing } else { Self::Unreadable(error) }
    }
}

#[derive(Debug, thiserror::Error)]
#[error("{}: {problem}", path.display())]
pub struct Error {
    path: PathBuf,
    problem: Problem,
}

impl Error {
    fn new(path: &Path, problem: Problem) -> Self {
        Self { path: path.into(), problem }
    }
}

/// Reads a long run's cheap columns once beforehand, to choose the steps whose tensors are loaded.
/// The steps that are asked for get room of their own, apart from those before them.
fn survey(pieces: &[Piece], steps: &RangeInclusive<u64>, progress: &mut Progress) -> Result<[Survey; 2], Error> {
    let mut surveys: [Survey; 2] = Default::default();
    for piece in pieces {
        let mut add = |record: records::Record| {
            if record.point.step <= *steps.end() {
                surveys[usize::from(steps.contains(&record.point.step))].add(&record);
            }
            Ok(())
        };
        let read = source::read(&piece.path, Some(&selection::COLUMNS), |frame| {
            progress.advance(frame.height());
            records::for_each(frame, |_, _| true, &mut add)
        });
        read.map_err(|problem| Error::new(&piece.path, problem))?;
    }
    Ok(surveys)
}

/// Loads the files of one run, or the latest run in a folder, from step `from` to the end of `steps`.
pub fn load(paths: &[PathBuf], steps: &RangeInclusive<u64>, from: u64) -> Result<Job, Error> {
    let (pieces, mut skipped) = files::pieces(paths)?;
    let rows: Vec<u64> = pieces.iter().map(|piece| source::estimate_rows(&piece.path)).collect();
    let is_long = selection::may_be_needed(rows.iter().copied());
    let mut progress = Progress::new(rows.iter().sum::<u64>() * (1 + u64::from(is_long)));
    let selections = if is_long { Some(survey(&pieces, steps, &mut progress)?.map(Survey::select)) } else { None };
    if let Some([_, (kept, all)]) = selections.as_ref().filter(|[_, (kept, all)]| kept.len() < *all) {
        let (kept, all) = (Count(kept.len() as u64), Count(*all as u64));
        skipped.push(format!("the tensors of all but {kept} of {all} steps, for speed; --steps A..B looks closer"));
    }
    let kept: Option<HashSet<u64>> = selections.map(|both| both.into_iter().flat_map(|(kept, _)| kept).collect());
    let mut builders: BTreeMap<u32, Builder> = BTreeMap::new();
    let (mut id, mut span, mut is_journal) = (None::<String>, None::<(u64, u64)>, false);
    // Rows come step by step, so the last answer nearly always holds.
    let mut last = (u64::MAX, true);
    let mut is_kept = |step: u64| {
        if step != last.0 {
            last = (step, kept.as_ref().is_none_or(|kept| kept.contains(&step)));
        }
        last.1
    };
    for (piece, number) in pieces.iter().zip(0..) {
        let mut has_rows = false;
        let mut add = |record: records::Record| {
            let step = record.point.step;
            has_rows = true;
            span = Some(span.map_or((step, step), |(first, last)| (first.min(step), last.max(step))));
            match (record.run, &id) {
                (Some(own), None) => id = Some(own.into()),
                (Some(own), Some(known)) if own != known => return Err(Problem::OtherRun(own.into(), known.clone())),
                _ => {}
            }
            let is_superseded = piece.ends.get(&record.rank).is_some_and(|end| step >= *end);
            let is_wanted = (from..=*steps.end()).contains(&step)
                || record.kind == Kind::Run
                || (record.kind.is_description() && step < from);
            if is_wanted && !is_superseded {
                builders.entry(record.rank).or_default().add(record, number)
            } else {
                Ok(())
            }
        };
        let reading = source::read(&piece.path, None, |frame| {
            progress.advance(frame.height());
            records::for_each(frame, |step, kind| !kind.is_of_a_tensor() || is_kept(step), &mut add)
        });
        let reading = reading.map_err(|problem| Error::new(&piece.path, problem))?;
        if !has_rows {
            return Err(Error::new(&piece.path, if reading.is_journal { Problem::NoRowsYet } else { Problem::NoRows }));
        }
        is_journal |= reading.is_journal;
        skipped.extend(reading.skipped);
    }
    if let Some((first, last)) = span.filter(|(first, last)| first > steps.end() || last < steps.start()) {
        return Err(Error::new(&paths[0], Problem::NoSuchSteps(first, last)));
    }
    let ranks =
        builders.into_iter().map(|(rank, builder)| Run { rank, id: id.clone(), is_journal, ..builder.finish() });
    Ok(Job::new(ranks.collect(), pieces.into_iter().map(|piece| piece.path).collect(), skipped))
}
