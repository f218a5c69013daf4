//! What earlier runs have left at a trace's path.

use std::fs::{self, File};
use std::io::Read;
use std::path::Path;

use bytes::Bytes;
use parquet::file::reader::{ChunkReader, FileReader, SerializedFileReader};
use parquet::record::Field;
use traintape_schemas::privacy::Key;
use traintape_schemas::privacy::file::Reader;
use traintape_schemas::{column, detail, journal};

use super::claim::is_numbered;
use super::frames::payloads;
use super::hidden::whole_beside;
use super::turn::folder_of;

/// The file of one recording.
#[derive(Debug, PartialEq)]
pub(super) struct Piece {
    pub run: String,
    rank: u32,
    /// When it began.
    time: Option<f64>,
}

/// It may be any file, and Parquet's reader panics on some.
fn read<T>(path: &Path, read: impl Fn(&dyn Fn() -> Option<File>) -> Option<T>) -> Option<T> {
    let open = || path.is_file().then(|| File::open(path).ok())?;
    std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| read(&open))).ok()?
}

impl Piece {
    fn of_first_row(table: impl ChunkReader + 'static) -> Option<Self> {
        let table = SerializedFileReader::new(table).ok()?;
        let (mut run, mut rank, mut time) = (None, 0, None);
        for (name, field) in table.get_row_iter(None).ok()?.with_batch_size(1).next()?.ok()?.into_columns() {
            match (name.as_str(), field) {
                (column::RUN, Field::Str(id)) => run = Some(id),
                (column::RANK, Field::Int(number)) => rank = number as u32,
                (column::DETAIL, Field::Str(text)) => {
                    time = serde_json::from_str(&text).ok().and_then(|start: detail::Start| start.time)
                }
                _ => {}
            }
        }
        Some(Self { run: run?, rank, time })
    }

    /// Of a closed trace or a journal.
    pub fn at(path: &Path) -> Option<Self> {
        read(path, |open| match payloads(open()?) {
            Ok(mut payloads) => Self::of_first_row(Bytes::from(payloads.next()?.ok()?)),
            Err(_) => Self::of_first_row(open()?),
        })
    }

    pub fn private_file(&self, trace: &Path) -> Option<Reader> {
        Reader::find(trace, |header| (&header.run, header.rank, header.time) == (&self.run, self.rank, self.time))
    }
}

/// Whether a file is something other than a trace. A trace that a crash has cut off, or left as zeros, is one still.
pub(super) fn is_foreign(path: &Path) -> bool {
    const PARQUET: &[u8] = b"PAR1";
    let mut head = Vec::new();
    if File::open(path).and_then(|file| file.take(journal::MAGIC.len() as u64).read_to_end(&mut head)).is_err() {
        return false;
    }
    if !head.starts_with(PARQUET) {
        let without_version = &head[..head.len().min(journal::MAGIC.len() - 1)];
        return !journal::MAGIC.starts_with(without_version) && head.iter().any(|&byte| byte != 0);
    }
    let lacks_a_column = read(path, |open| {
        let table = SerializedFileReader::new(open()?).ok()?;
        let columns = table.metadata().file_metadata().schema_descr().columns();
        Some(!column::REQUIRED.iter().all(|name| columns.iter().any(|own| own.name() == *name)))
    });
    lacks_a_column.unwrap_or(false)
}

/// The id of the run that was last recorded to `path`. Its latest piece has a numbered name, if the path was locked
/// or could not be renamed.
pub fn run_at(path: &Path) -> Option<String> {
    let named = Piece::at(path).or_else(|| Piece::at(&whole_beside(path)))?;
    let others = fs::read_dir(folder_of(path)).into_iter().flatten().flatten().map(|entry| entry.path());
    let later =
        |latest: Piece, piece: Piece| if latest.time.is_some() && piece.time > latest.time { piece } else { latest };
    Some(others.filter(|other| is_numbered(other, path)).filter_map(|other| Piece::at(&other)).fold(named, later).run)
}

/// The key that another rank or an earlier piece of a run has, in the folder of `path`.
pub fn key_of(run: &str, path: &Path) -> Option<Key> {
    let path = fs::canonicalize(path).unwrap_or_else(|_| path.into());
    Reader::find(&path, |header| header.run == run).map(|found| found.header.key)
}
