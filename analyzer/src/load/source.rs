//! Tells what a file is, and reads a trace in pieces of bounded size.

use std::fs::File;
use std::io::{BufReader, Cursor, Read, Seek, SeekFrom};
use std::panic::{self, AssertUnwindSafe};
use std::path::Path;

use polars::io::mmap::MmapBytesReader;
use polars::prelude::*;
use traintape_schemas::journal::{self, Frames};

use super::{Problem, RECORD_ONE};

const PARQUET_MAGIC: &[u8; 4] = b"PAR1";
const ROWS_AT_ONCE: usize = 1 << 18;

type Columns<'a> = Option<&'a [&'a str]>;

/// How the reading of a file went.
#[derive(Default)]
pub struct Reading {
    /// The run is still going, or was killed.
    pub is_journal: bool,
    /// The parts that failed their checks.
    pub skipped: Vec<String>,
}

fn foreign(head: &[u8]) -> Problem {
    let text = String::from_utf8_lossy(head).trim_start_matches(['\u{feff}', ' ', '\n', '\r', '\t']).to_lowercase();
    let (what, remedy) = if text.starts_with("version https://git-lfs") {
        ("a Git LFS pointer", "run `git lfs pull` to fetch the file itself")
    } else if text.starts_with('<') {
        ("a web page", "the download failed or needs a login, so fetch the file again")
    } else if head.starts_with(b"PK") {
        ("a zip archive or a PyTorch checkpoint", "if it holds a trace, unpack that first")
    } else if head.starts_with(&[0x1f, 0x8b]) {
        ("a gzip archive", "unpack it first")
    } else if head.iter().all(|byte| !byte.is_ascii_control() || byte.is_ascii_whitespace()) {
        ("a text file", RECORD_ONE)
    } else {
        ("some other binary file", RECORD_ONE)
    };
    Problem::Foreign { what, remedy }
}

/// Hands a trace's rows to `visit`, a table at a time, with all columns or with those it has of some.
pub fn read(
    path: &Path,
    columns: Columns,
    mut visit: impl FnMut(&DataFrame) -> Result<(), Problem>,
) -> Result<Reading, Problem> {
    let mut file = File::open(path)?;
    let mut head = Vec::new();
    file.by_ref().take(64).read_to_end(&mut head)?;
    if head.is_empty() {
        Err(Problem::Empty)
    } else if head.starts_with(journal::MAGIC) {
        file.seek(SeekFrom::Start(journal::MAGIC.len() as u64))?;
        read_journal(file, columns, &mut visit)
    } else if head.starts_with(PARQUET_MAGIC) {
        let mut tail = [0; 4];
        file.seek(SeekFrom::End(-4))?;
        file.read_exact(&mut tail)?;
        if &tail != PARQUET_MAGIC || head.len() < 12 {
            return Err(Problem::CutOff);
        }
        read_parquet(|| file.try_clone(), columns, &mut visit).map(|()| Reading::default())
    } else {
        Err(foreign(&head))
    }
}

/// Exact for Parquet, and from its size for a journal.
pub fn estimate_rows(path: &Path) -> u64 {
    const BYTES_OF_A_ROW: u64 = 16;
    let exact = decoded(|| ParquetReader::new(File::open(path)?).num_rows());
    exact.map_or_else(|_| path.metadata().map_or(0, |found| found.len() / BYTES_OF_A_ROW), |rows| rows as u64)
}

fn read_journal(
    file: File,
    columns: Columns,
    visit: &mut impl FnMut(&DataFrame) -> Result<(), Problem>,
) -> Result<Reading, Problem> {
    let mut skipped = Vec::new();
    for (frame, number) in Frames::new(BufReader::new(file)).zip(1..) {
        match frame {
            Ok(payload) => read_parquet(|| Ok(Cursor::new(&payload[..])), columns, visit)?,
            Err(journal::Error::CutOff) => {}
            Err(journal::Error::Io(error)) => return Err(error.into()),
            Err(journal::Error::DamagedPayload) => skipped.push(format!("part {number} of the file is damaged")),
            Err(journal::Error::DamagedHeader) => skipped.push(format!("the file is damaged from part {number} on")),
        }
    }
    Ok(Reading { is_journal: true, skipped })
}

fn read_parquet<R: MmapBytesReader>(
    open: impl Fn() -> std::io::Result<R>,
    columns: Columns,
    visit: &mut impl FnMut(&DataFrame) -> Result<(), Problem>,
) -> Result<(), Problem> {
    let metadata = decoded(|| ParquetReader::new(open()?).get_metadata().cloned())?;
    let is_there = |name: &&&str| metadata.schema().fields().iter().any(|field| field.name() == **name);
    let columns: Option<Vec<String>> =
        columns.map(|names| names.iter().filter(is_there).map(|&name| name.into()).collect());
    for start in (0..metadata.num_rows.max(1)).step_by(ROWS_AT_ONCE) {
        visit(&decoded(|| {
            // The other strategies revisit every earlier row group for each slice.
            let mut reader = ParquetReader::new(open()?).read_parallel(ParallelStrategy::RowGroups);
            reader.set_metadata(metadata.clone());
            reader.with_columns(columns.clone()).with_slice(Some((start, ROWS_AT_ONCE))).finish()
        })?)?;
    }
    Ok(())
}

/// polars answers some damage with an error and some with a panic.
pub(super) fn decoded<T>(decode: impl FnOnce() -> PolarsResult<T>) -> Result<T, Problem> {
    let hook = panic::take_hook();
    panic::set_hook(Box::new(|_| {}));
    let result = panic::catch_unwind(AssertUnwindSafe(decode));
    panic::set_hook(hook);
    match result {
        Ok(result) => {
            result.map_err(|error| Problem::Damaged(error.to_string().lines().next().unwrap_or_default().into()))
        }
        Err(_) => Err(Problem::Damaged("its pages cannot be decoded".into())),
    }
}
