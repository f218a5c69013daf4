//! From files to a [`Job`].

mod builder;
mod files;
mod records;
mod source;

use std::collections::BTreeMap;
use std::io;
use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};

use traintape_schemas::{FORMAT_VERSION, Kind};

use crate::run::{Job, Run};
use builder::Builder;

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

/// Loads a range of steps from the files of one run, or from the latest run in a folder.
pub fn load(paths: &[PathBuf], steps: &RangeInclusive<u64>) -> Result<Job, Error> {
    let (pieces, mut skipped) = files::pieces(paths)?;
    let mut builders: BTreeMap<u32, Builder> = BTreeMap::new();
    let (mut id, mut span, mut is_journal) = (None::<String>, None::<(u64, u64)>, false);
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
            let is_wanted = steps.contains(&step)
                || record.kind == Kind::Run
                || (record.kind.is_description() && step < *steps.start());
            if is_wanted && !is_superseded {
                builders.entry(record.rank).or_default().add(record, number)
            } else {
                Ok(())
            }
        };
        let reading = source::read(&piece.path, None, |frame| records::for_each(frame, &mut add));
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
