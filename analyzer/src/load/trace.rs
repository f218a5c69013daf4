//! One trace, whatever holds it, read in tables of bounded size.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::SystemTime;

use polars_arrow::bitmap::Bitmap;
use traintape_schemas::{Kind, Row, column};

use super::limits::Expansion;
use super::parquet::Parquet;
use super::parts::{Contents, Lost, Part, Parts};
use super::sniff::{self, Format};
use super::store::Store;
use super::table::Table;
use super::{Error, Problem};
use crate::parallel;
use crate::progress::Progress;

/// Chooses rows by their step and kind. The others' columns are not decoded.
pub type Choice<'a> = &'a (dyn Fn(u64, Kind) -> bool + Sync);

pub struct Trace {
    /// For messages. In a zip, it is the zip's path and then the entry's name.
    pub path: PathBuf,
    /// The file on the disk.
    pub origin: PathBuf,
    /// The run is still going, or was killed.
    pub is_journal: bool,
    pub rows: u64,
    pub size: u64,
    pub(super) modified: Option<SystemTime>,
    /// For each rank in it, the step at which a later piece takes over.
    pub(super) ends: BTreeMap<u32, u64>,
    pub(super) parts: Parts,
    expansion: Expansion,
}

/// One reading of a trace.
struct Scan<'a> {
    columns: &'a [&'a str],
    choice: Option<Choice<'a>>,
    expansion: Expansion,
    decoded_bytes: AtomicU64,
}

impl Scan<'_> {
    fn charge(&self, bytes: u64) -> Result<(), Problem> {
        self.expansion.bytes.check(self.decoded_bytes.fetch_add(bytes, Ordering::Relaxed) + bytes)
    }

    /// Hands a part's tables to `emit`, each with the number of rows that it was chosen from.
    fn read(&self, part: &Part, mut emit: impl FnMut(Table, u64) -> bool) -> Result<(), Problem> {
        let frame;
        let (file, groups) = match &part.contents {
            Contents::Group(file, group) => (&**file, *group..group + 1),
            Contents::Frame(store) => {
                frame = Parquet::open(store.clone())?;
                (&frame, 0..frame.groups())
            }
        };
        let mut position = part.position;
        for group in groups {
            let group = file.group(group, self.columns)?;
            self.charge(group.unpacked_bytes)?;
            for slice in group.slices() {
                let mask = |choice: Choice| -> Result<Bitmap, Problem> {
                    let keys = Table::new(&group.decode(&[column::STEP, column::KIND], &slice, None)?, position)?;
                    Ok((0..slice.len())
                        .map(|row| keys.key(row).is_some_and(|(step, kind)| choice(step, kind)))
                        .collect())
                };
                let mask = self.choice.map(mask).transpose()?.filter(|mask| mask.unset_bits() > 0);
                let table = match mask {
                    Some(mask) if mask.set_bits() == 0 => Table::new(&[], position)?,
                    mask => Table::new(&group.decode(self.columns, &slice, mask.as_ref())?, position)?,
                };
                self.charge(table.repeated_bytes())?;
                position += slice.len() as u64;
                if !emit(table, slice.len() as u64) {
                    return Ok(());
                }
            }
        }
        Ok(())
    }
}

enum Outcome<T> {
    Read { digest: T, rows: u64 },
    Failed { problem: Problem, rows: u64, bytes: u64 },
}

impl Trace {
    pub(super) fn open(
        path: PathBuf,
        origin: &Path,
        store: Store,
        modified: Option<SystemTime>,
        expansion: Expansion,
    ) -> Result<Self, Error> {
        let size = store.size();
        let open = || {
            let format = sniff::format(&store)?;
            let parts = match format {
                Format::Parquet => Parts::of_parquet(store)?,
                Format::Journal => Parts::of_journal(store)?,
                Format::Zip => {
                    return Err(Problem::Foreign { what: "a zip within a zip", remedy: "unpack the outer one" });
                }
            };
            expansion.rows.check(parts.rows)?;
            match (parts.sound.is_empty(), parts.lost.damaged_bytes, format) {
                (true, 1.., _) => Err(Problem::damaged("no part of it passes its checksum")),
                (true, _, Format::Journal) => Err(Problem::NoRowsYet),
                _ => Ok((parts, format == Format::Journal)),
            }
        };
        let (parts, is_journal) = open().map_err(|problem| Error::new(&path, problem))?;
        let (origin, rows, ends) = (origin.into(), parts.rows, BTreeMap::new());
        Ok(Self { path, origin, is_journal, rows, size, modified, ends, parts, expansion })
    }

    pub(super) fn file_name(&self) -> String {
        self.path.file_name().unwrap_or_default().to_string_lossy().into_owned()
    }

    pub(super) fn error(&self, problem: Problem) -> Error {
        Error::new(&self.path, problem)
    }

    /// Whether a later piece of a resumed run began at that step or before it.
    pub fn is_superseded(&self, rank: u32, step: u64) -> bool {
        self.ends.get(&rank).is_some_and(|end| step >= *end)
    }

    pub fn has_column(&self, name: &str) -> bool {
        self.parts.columns.contains(name)
    }

    /// Decodes some columns on several threads, where `digest` gets each table, and visits what it
    /// makes of them in the file's order. Parts that are damaged are skipped, unless all are.
    pub(super) fn scan<T: Send, E: From<Error>>(
        &self,
        columns: &[&str],
        choice: Option<Choice>,
        progress: &Progress,
        digest: impl Fn(Table) -> T + Sync,
        mut visit: impl FnMut(T) -> Result<(), E>,
    ) -> Result<Lost, E> {
        let scan = Scan { columns, choice, expansion: self.expansion, decoded_bytes: AtomicU64::new(0) };
        let work = |part: &Part, emit: &mut dyn FnMut(Outcome<T>) -> bool| {
            let mut rows_left = part.rows;
            let read = scan.read(part, |table, rows| {
                rows_left = rows_left.saturating_sub(rows);
                emit(Outcome::Read { digest: digest(table), rows })
            });
            if let Err(problem) = read {
                emit(Outcome::Failed { problem, rows: rows_left, bytes: part.bytes });
            }
        };
        let mut lost = self.parts.lost.clone();
        parallel::in_order(&self.parts.sound, work, |outcome| match outcome {
            Outcome::Read { digest, rows } => {
                progress.advance(rows);
                visit(digest)
            }
            Outcome::Failed { problem: Problem::Damaged(_), rows, bytes } if lost.damaged_rows + rows < self.rows => {
                lost.damaged_rows += rows;
                lost.damaged_bytes += bytes;
                Ok(())
            }
            Outcome::Failed { problem, .. } => Err(self.error(problem).into()),
        })?;
        Ok(lost.described(&self.file_name(), self.rows))
    }

    /// Visits the rows that are wanted, each with its run and rank, in the file's order.
    pub fn rows<E: From<Error>>(
        &self,
        is_wanted: impl Fn(u64, Kind) -> bool + Sync,
        mut visit: impl FnMut(&str, u32, Row) -> Result<(), E>,
    ) -> Result<Lost, E> {
        // The start row is decoded in any case, for the format's version.
        let choice = |step, kind| kind == Kind::Run || is_wanted(step, kind);
        let visit_all = |table: Table| {
            table.keys().filter(|&(_, step, kind)| kind != Kind::Run || is_wanted(step, kind)).try_for_each(
                |(row, step, kind)| {
                    visit(table.run(row).unwrap_or_default(), table.rank(row), table.row(row, step, kind))
                },
            )
        };
        self.scan(&column::ALL, Some(&choice), &Progress::new("reading", self.rows), |table| table, visit_all)
    }
}
