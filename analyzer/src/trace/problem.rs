//! Why a file cannot be analyzed, and what to do about it.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use traintape_schemas::FORMAT_VERSION;

use super::limits::Limit;

pub const RECORD_ONE: &str = "give the file that the recorder named when training ended";

#[derive(Clone, Debug, thiserror::Error)]
pub enum Problem {
    #[error("no such file; {RECORD_ONE}")]
    Missing,
    #[error("this is an address, and analyze reads only local files; download the trace, and give that file's path")]
    Address,
    #[error("cannot be read ({0}); check the path and its permissions")]
    Unreadable(Arc<io::Error>),
    #[error("the file is empty; if it was copied or downloaded, fetch it again, or else record the run again")]
    Empty,
    #[error("this is {what}, not a trace; {remedy}")]
    Foreign { what: &'static str, remedy: &'static str },
    #[error("this Parquet file has no `{0}` column, so it is not a trace; {RECORD_ONE}")]
    LacksColumn(&'static str),
    #[error("none of its rows is a trace's; {RECORD_ONE}")]
    NoRows,
    #[error(
        "the run has written no rows: it has just begun, was killed at once, or its disk was full; analyze it once it \
         has run for a few seconds"
    )]
    NoRowsYet,
    #[error("the file is cut off before its {0}; copy or download it again")]
    CutOff(&'static str),
    #[error("the file is damaged ({0}); copy or download it again")]
    Damaged(String),
    #[error("it is beyond the limit of {0}; fetch it again in case it is damaged, or save a smaller part of it")]
    Beyond(Limit),
    #[error("its format is version {0}, and this analyzer reads version {FORMAT_VERSION}; upgrade traintape")]
    Newer(u64),
    #[error("it holds run {0}, and the rows before it are of run {1}; analyze one run at a time")]
    OtherRun(String, String),
    #[error("it is of another run than {}; analyze one run at a time, or two with `analyze compare`", .0.display())]
    OtherRunThan(PathBuf),
    #[error("this folder holds no trace; {RECORD_ONE}")]
    NoTraces,
    #[error("it is encrypted, or packed by a method other than Deflate; unpack the zip first")]
    Packed,
    #[error("it cannot be unpacked into a temporary file ({0}); set TMPDIR to a folder with room, or unpack the zip")]
    NoRoom(Arc<io::Error>),
    #[error("it has no step in that range; its steps are {0} to {1}")]
    NoSuchSteps(u64, u64),
}

impl Problem {
    pub fn damaged(how: &str) -> Self {
        Self::Damaged(how.into())
    }
}

impl From<io::Error> for Problem {
    fn from(error: io::Error) -> Self {
        match error.kind() {
            io::ErrorKind::NotFound => Self::Missing,
            io::ErrorKind::UnexpectedEof => Self::damaged("it ends too early"),
            _ => Self::Unreadable(error.into()),
        }
    }
}

#[derive(Clone, Debug, thiserror::Error)]
#[error("{}: {problem}", path.display())]
pub struct Error {
    path: PathBuf,
    problem: Problem,
}

impl Error {
    pub(super) fn new(path: &Path, problem: impl Into<Problem>) -> Self {
        Self { path: path.into(), problem: problem.into() }
    }

    /// For a file that was skipped, in a text that gets posted.
    pub(super) fn without_path(&self) -> String {
        match &self.problem {
            // The system's words may name the temporary folder.
            Problem::NoRoom(error) => format!("a file: {}", Problem::NoRoom(Arc::new(error.kind().into()))),
            problem => format!("a file: {problem}"),
        }
    }

    pub(super) fn is_damage_within(&self, folder: &Path) -> bool {
        self.path.starts_with(folder)
            && matches!(self.problem, Problem::Damaged(_) | Problem::CutOff(_) | Problem::Empty)
    }
}
