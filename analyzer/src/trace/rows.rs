//! Reads a trace's rows on several threads, and skips the parts that are damaged.

use traintape_schemas::{Kind, Row, column};

use super::parts::{Lost, Part};
use super::privacy::Adjuster;
use super::scan::{Request, Scan};
use super::{Error, Problem, Table, Trace};
use crate::support::parallel;
use crate::support::progress::Progress;

enum Outcome<T> {
    Read { digest: T, rows: u64 },
    Failed { source: usize, problem: Problem, rows: u64, bytes: u64 },
}

impl Trace {
    /// For some columns of all its own rows.
    pub(super) fn request<'a>(&'a self, columns: &'a [&'a str]) -> Request<'a> {
        Request {
            piece: self.piece.as_ref().map(|(owners, piece)| (owners.as_slice(), *piece)),
            ..Request::of(columns)
        }
    }

    /// What could not be read: the parts that failed their checksums, and those that were `undecodable`.
    pub(super) fn lost(&self, mut undecodable: Lost) -> Lost {
        self.sources.iter().for_each(|source| undecodable.add(&source.parts.lost));
        undecodable.described(&self.file_name(), self.sources.iter().map(|source| source.parts.rows).sum())
    }

    /// [Reads](Self::read) some columns of the rows from a position on, with no account of what is lost.
    pub fn scan<T: Send, E: From<Error>>(
        &self,
        columns: &[&str],
        from: u64,
        progress: &Progress,
        digest: impl Fn(Table) -> T + Sync,
        visit: impl FnMut(T) -> Result<(), E>,
    ) -> Result<(), E> {
        if from > 0 && from == self.rows {
            return Ok(());
        }
        self.read(Request { from, ..self.request(columns) }, &mut Lost::default(), progress, digest, visit)
    }

    /// Decodes rows on several threads, where `digest` gets each table, and visits the digests in the file's order.
    /// Parts that cannot be decoded are skipped and added to `undecodable`, unless nothing else is left.
    pub(super) fn read<T: Send, E: From<Error>>(
        &self,
        request: Request,
        undecodable: &mut Lost,
        progress: &Progress,
        digest: impl Fn(Table) -> T + Sync,
        mut visit: impl FnMut(T) -> Result<(), E>,
    ) -> Result<(), E> {
        let (mut scans, mut parts, mut all_rows) = (Vec::new(), Vec::new(), 0);
        for (at, source) in self.sources.iter().enumerate() {
            scans.push(Scan::new(source, all_rows, request));
            let unread = source.parts.sound.iter().filter(|part| all_rows + part.position + part.rows > request.from);
            parts.extend(unread.map(|part| (at, part)));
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
        let damaged_rows: u64 = self.sources.iter().map(|source| source.parts.lost.damaged_rows).sum();
        parallel::in_order(&parts, work, |outcome| match outcome {
            Outcome::Read { digest, rows } => {
                progress.advance(rows);
                visit(digest)
            }
            Outcome::Failed { problem: Problem::Damaged(_), rows, bytes, .. }
                if damaged_rows + undecodable.damaged_rows + rows < all_rows =>
            {
                undecodable.damaged_rows += rows;
                undecodable.damaged_bytes += bytes;
                Ok(())
            }
            Outcome::Failed { source, problem, .. } => Err(Error::new(&scans[source].source.path, problem).into()),
        })
    }

    /// Visits the rows that are wanted, each with its run and rank, in the file's order: with what its private file
    /// has of them, or as they may be [posted](super::Traces::posted).
    pub fn rows<E: From<Error>>(
        &self,
        is_wanted: impl Fn(u64, Kind) -> bool + Sync,
        mut visit: impl FnMut(&str, u32, Row) -> Result<(), E>,
    ) -> Result<Lost, E> {
        let mut adjuster = Adjuster::of(self, None);
        let adjusted = |run: &str, rank, mut row: Row| {
            if adjuster.concerns(rank, row.kind, &row.name, row.order) {
                adjuster.apply(Some(run).filter(|run| !run.is_empty()), rank, &mut row);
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
        let (request, mut undecodable) =
            (Request { choice: Some(&choice), ..self.request(&column::ALL) }, Lost::default());
        self.read(request, &mut undecodable, &Progress::new("reading", self.rows), |table| table, visit_all)?;
        Ok(self.lost(undecodable))
    }
}
