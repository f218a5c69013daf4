//! From files to a [`Run`].

mod builder;
mod records;
mod source;

use std::io;
use std::path::PathBuf;

use traintape_schemas::FORMAT_VERSION;

use crate::run::Run;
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

/// Loads the files of one run.
pub fn load(paths: &[PathBuf]) -> Result<Run, Error> {
    let mut builder = Builder::default();
    for path in paths {
        let before = builder.rows();
        let read = source::read(path, |frame| records::for_each(frame, |record| builder.add(record)));
        let checked = read.and_then(|reading| match (builder.rows() > before, reading.is_journal) {
            (true, _) => Ok(reading),
            (false, true) => Err(Problem::NoRowsYet),
            (false, false) => Err(Problem::NoRows),
        });
        builder.note_source(checked.map_err(|problem| Error { path: path.clone(), problem })?);
    }
    Ok(builder.finish())
}
