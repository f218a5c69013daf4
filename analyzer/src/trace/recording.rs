//! One recording of a rank or of several, whatever files hold it.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::SystemTime;

use traintape_schemas::{Kind, Row, column};

use super::outline::Outline;
use super::parts::{Lost, Part};
use super::privacy::{Lens, Redactors};
use super::scan::{Choice, Request, Scan};
use super::source::Source;
use super::table::Table;
use super::untangle::Owners;
use super::{Error, Problem};
use crate::model::Notebook;
use crate::support::parallel;
use crate::support::progress::Progress;

#[derive(Clone)]
pub struct Trace {
    /// For messages. In a zip, it is the zip's path and then the entry's name.
    pub path: PathBuf,
    /// The file on the disk, or the folder of its parts.
    pub origin: PathBuf,
    /// The run is still going, or was killed.
    pub is_journal: bool,
    pub rows: u64,
    pub size: u64,
    pub(super) modified: Option<SystemTime>,
    /// For each rank in it, the step at which a later piece takes over.
    pub(super) ends: BTreeMap<u32, u64>,
    /// Empty for a file of the recorder's that is read alone.
    pub(super) outline: Outline,
    /// The files of its table.
    pub(super) sources: Arc<[Arc<Source>]>,
    /// Where the table holds several pieces: each row's piece, and its own.
    pub(super) piece: Option<(Arc<Owners>, u16)>,
    /// If it is read as it may be posted. They have surveyed all its rows.
    pub(super) redactors: Option<Arc<Redactors>>,
    pub notebook: Notebook,
}

enum Outcome<T> {
    Read { digest: T, rows: u64 },
    Failed { source: usize, problem: Problem, rows: u64, bytes: u64 },
}

/// Sorts `part-9` before `part-10`, which keeps the rows of a table without `order` in their order.
fn natural_order(path: &Path) -> Vec<(usize, String)> {
    let letters: Vec<char> = path.to_string_lossy().chars().collect();
    let runs = letters.chunk_by(|left, right| left.is_ascii_digit() == right.is_ascii_digit());
    runs.map(|run| (if run[0].is_ascii_digit() { run.len() } else { 0 }, run.iter().collect())).collect()
}

fn name_of(path: &Path) -> String {
    path.file_name().unwrap_or(path.as_os_str()).to_string_lossy().into_owned()
}

/// Where the files that go with a table are put: beside its folder, as tools take all within that for its parts.
fn origin_of_parts(source: &Source) -> PathBuf {
    let root = source.root();
    source.zip.clone().unwrap_or(if root.file_name().is_some() { root } else { root.join("trace") })
}

impl Trace {
    pub(super) fn of(source: Source, modified: Option<SystemTime>) -> Self {
        let own = || source.zip.as_ref().unwrap_or(&source.path).clone();
        Self {
            path: source.path.clone(),
            origin: if source.looks_like_a_part() { origin_of_parts(&source) } else { own() },
            is_journal: source.is_journal,
            rows: source.parts.rows,
            size: source.size,
            modified,
            ends: BTreeMap::new(),
            outline: Outline::default(),
            sources: [Arc::new(source)].into(),
            piece: None,
            redactors: None,
            notebook: Notebook::default(),
        }
    }

    /// The table that some files are the parts of.
    pub(super) fn joined(mut parts: Vec<Self>) -> Option<Self> {
        parts.sort_by_cached_key(|part| natural_order(&part.path));
        let sources: Arc<[_]> = parts.iter().flat_map(|part| part.sources.iter().cloned()).collect();
        let mut whole = parts.into_iter().reduce(|mut whole, part| {
            (whole.rows, whole.size) = (whole.rows + part.rows, whole.size + part.size);
            whole.modified = whole.modified.max(part.modified);
            whole.outline.merge(part.outline);
            whole
        })?;
        if sources.len() > 1 {
            let root = Some(whole.root()).filter(|root| *root != Path::new(""));
            (whole.path, whole.origin) = (root.unwrap_or(".".into()), origin_of_parts(&sources[0]));
        }
        Some(Self { sources, ..whole })
    }

    /// The pieces of its table.
    pub(super) fn divided(self, owners: Owners, count: u16) -> impl Iterator<Item = Self> {
        let owners = Arc::new(owners);
        (0..count).map(move |piece| {
            let rows = owners.iter().filter(|owner| **owner == piece).count() as u64;
            let size = (self.size as f64 * rows as f64 / self.rows as f64) as u64;
            Self { rows, size, piece: Some((owners.clone(), piece)), notebook: Notebook::default(), ..self.clone() }
        })
    }

    pub(super) fn root(&self) -> PathBuf {
        self.sources[0].root()
    }

    pub(super) fn is_in_parts(&self) -> bool {
        self.sources.len() > 1 || self.sources[0].looks_like_a_part()
    }

    pub(super) fn is_from_the_recorder(&self) -> bool {
        self.sources[0].parts.is_from_the_recorder
    }

    pub(super) fn file_name(&self) -> String {
        name_of(&self.path)
    }

    pub(super) fn error(&self, problem: Problem) -> Error {
        Error::new(&self.path, problem)
    }

    /// Whether a later piece of a resumed run began at that step or before it.
    pub fn is_superseded(&self, rank: u32, step: u64) -> bool {
        self.ends.get(&rank).is_some_and(|end| step >= *end)
    }

    pub fn has_column(&self, name: &str) -> bool {
        self.sources.iter().any(|source| source.parts.columns.contains(name))
    }

    /// Decodes some columns on several threads, where `digest` gets each table, and visits what it
    /// makes of them in the file's order. Parts that are damaged are skipped, unless all are.
    pub(super) fn scan<T: Send, E: From<Error>>(
        &self,
        columns: &[&str],
        choice: Option<Choice>,
        progress: &Progress,
        digest: impl Fn(Table) -> T + Sync,
        visit: impl FnMut(T) -> Result<(), E>,
    ) -> Result<Lost, E> {
        let piece = self.piece.as_ref().map(|(owners, piece)| (owners.as_slice(), *piece));
        self.read(Request { columns, choice, piece, with_other_columns: false }, progress, digest, visit)
    }

    pub(super) fn read<T: Send, E: From<Error>>(
        &self,
        request: Request,
        progress: &Progress,
        digest: impl Fn(Table) -> T + Sync,
        mut visit: impl FnMut(T) -> Result<(), E>,
    ) -> Result<Lost, E> {
        let (mut scans, mut parts, mut all_rows) = (Vec::new(), Vec::new(), 0);
        for (at, source) in self.sources.iter().enumerate() {
            scans.push(Scan::new(source, all_rows, request));
            parts.extend(source.parts.sound.iter().map(|part| (at, part)));
            all_rows += source.parts.rows;
        }
        let work = |&(source, part): &(usize, &Part), emit: &mut dyn FnMut(Outcome<T>) -> bool| {
            let mut rows_left = part.rows;
            let read = scans[source].read(part, |table, rows| {
                rows_left = rows_left.saturating_sub(rows);
                emit(Outcome::Read { digest: digest(table), rows })
            });
            if let Err(problem) = read {
                emit(Outcome::Failed { source, problem, rows: rows_left, bytes: part.bytes });
            }
        };
        let mut lost = Lost::default();
        self.sources.iter().for_each(|source| lost.add(&source.parts.lost));
        parallel::in_order(&parts, work, |outcome| match outcome {
            Outcome::Read { digest, rows } => {
                progress.advance(rows);
                visit(digest)
            }
            Outcome::Failed { problem: Problem::Damaged(_), rows, bytes, .. }
                if lost.damaged_rows + rows < all_rows =>
            {
                lost.damaged_rows += rows;
                lost.damaged_bytes += bytes;
                Ok(())
            }
            Outcome::Failed { source, problem, .. } => Err(Error::new(&scans[source].source.path, problem).into()),
        })?;
        Ok(lost.described(&self.file_name(), all_rows))
    }

    /// Visits the rows that are wanted, each with its run and rank, in the file's order: with what its private file
    /// has of them, or as they may be [posted](super::Traces::posted).
    pub fn rows<E: From<Error>>(
        &self,
        is_wanted: impl Fn(u64, Kind) -> bool + Sync,
        mut visit: impl FnMut(&str, u32, Row) -> Result<(), E>,
    ) -> Result<Lost, E> {
        let mut lens = Lens::of(self, None);
        let adjusted = |run: &str, rank, mut row: Row| {
            if lens.concerns(rank, row.kind, &row.name, row.order) {
                lens.apply(Some(run).filter(|run| !run.is_empty()), rank, &mut row);
            }
            if is_wanted(row.step, row.kind) { visit(run, rank, row) } else { Ok(()) }
        };
        // The start row tells which private file is its own.
        self.stored_rows(|step, kind| kind == Kind::Run || is_wanted(step, kind), adjusted)
    }

    pub(super) fn stored_rows<E: From<Error>>(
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
