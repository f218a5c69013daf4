//! The two files of a run, and what becomes of rows that the disk does not take.
//!
//! The journal comes first: at a failure the final file is given up, and the journal gets its room.
//! Rows that still do not fit are counted, and later ones are tried all the same.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use traintape_schemas::detail::{Dropped, End};
use traintape_schemas::encode::record_batch;
use traintape_schemas::{Kind, Row, name};

use super::frames;
use super::journal::Journal;
use super::partial::Partial;
use super::trouble::Trouble;

/// From a journal up to this size, a final file that was given up is made anew within a second or two.
const LARGEST_REBUILT: u64 = 16 << 20;
/// Bounds the descriptions that wait for a failing disk.
const MOST_UNWRITTEN: usize = 100_000;

pub(super) struct Files {
    run: String,
    rank: u32,
    journal: Journal,
    partial: Partial,
    trouble: Arc<Trouble>,
    /// Descriptions that the disk has not taken yet. Later rows would make no sense without them.
    unwritten: Vec<Row>,
    /// The count of dropped rows that the journal holds.
    counted: u64,
    is_failing: bool,
}

impl Files {
    pub fn create(
        file: File,
        path: &Path,
        run: String,
        rank: u32,
        max_size: u64,
        trouble: Arc<Trouble>,
    ) -> io::Result<Self> {
        // The program may change its working directory before the run ends.
        let path = fs::canonicalize(path)?;
        let partial = Partial::create(&path)?;
        let journal = Journal::create(file, path, max_size)?;
        Ok(Self { run, rank, journal, partial, trouble, unwritten: Vec::new(), counted: 0, is_failing: false })
    }

    /// The journal's size, which the final file does not exceed.
    pub fn size(&self) -> u64 {
        self.journal.size()
    }

    pub fn append(&mut self, mut rows: Vec<Row>) {
        rows.splice(..0, self.unwritten.drain(..));
        let was_failing = self.is_failing;
        if rows.is_empty() || self.write_with_count(&rows).is_ok() {
            return;
        }
        // The last room on the disk goes to as many whole steps as fit.
        let mut rest = &rows[..];
        let mut steps = if was_failing { 0 } else { rest.chunk_by(|one, next| one.step == next.step).count() / 2 };
        while steps > 0 && !rest.is_empty() {
            let length = rest.chunk_by(|one, next| one.step == next.step).take(steps).map(<[Row]>::len).sum();
            if self.write_with_count(&rest[..length]).is_ok() {
                rest = &rest[length..];
            }
            steps /= 2;
        }
        self.unwritten = rest.iter().filter(|row| row.is_lasting()).take(MOST_UNWRITTEN).cloned().collect();
        self.trouble.count_dropped(rest.len() - self.unwritten.len());
    }

    /// Writes rows, and with them the count of dropped ones if that has grown.
    fn write_with_count(&mut self, rows: &[Row]) -> io::Result<()> {
        let dropped = self.trouble.dropped_rows();
        let Some(last) = rows.last().filter(|_| dropped > self.counted) else { return self.write(rows) };
        let count = Row::new(Kind::Run, name::DROPPED).with_detail(&Dropped { rows: dropped });
        self.write(&[rows, &[Row { step: last.step, order: last.order, ..count }]].concat())?;
        self.counted = dropped;
        Ok(())
    }

    fn write(&mut self, rows: &[Row]) -> io::Result<()> {
        let batch = record_batch(&self.run, self.rank, rows).map_err(io::Error::other)?;
        let payload = frames::encode(std::slice::from_ref(&batch))?;
        let mut journaled = self.journal.append(&payload);
        if let Err(error) = &journaled
            && !self.partial.is_given_up()
        {
            self.fail(error);
            journaled = self.journal.append(&payload);
        }
        self.is_failing = journaled.is_err();
        if let Err(error) = self.partial.write(&batch) {
            self.fail(&error);
        }
        journaled
    }

    fn fail(&mut self, error: &io::Error) {
        self.trouble.report(&error.to_string());
        self.partial.give_up();
    }

    /// Writes the row that ends the run, if there is one, and makes the trace plain Parquet. Returns
    /// its path if that has changed. After an error, the journal stays.
    pub fn close(&mut self, end: Option<(Row, End)>) -> io::Result<Option<PathBuf>> {
        self.journal.stop_compacting();
        self.append(Vec::new());
        self.trouble.count_dropped(std::mem::take(&mut self.unwritten).len());
        let dropped = self.trouble.dropped_rows();
        let end = end.map(|(row, end)| row.with_detail(&End { dropped_rows: end.dropped_rows + dropped, ..end }));
        let mut unwritten = end.filter(|row| self.write(std::slice::from_ref(row)).is_err());
        if let Some(row) = unwritten.take() {
            self.partial.free_reserve();
            unwritten = self.write(std::slice::from_ref(&row)).is_err().then_some(row);
        }
        let rebuilt = if self.partial.is_given_up() { self.rebuild(unwritten.as_slice()) } else { Ok(()) };
        rebuilt.and_then(|()| self.partial.finish(&self.journal)).inspect_err(|_| self.partial.remove())
    }

    fn rebuild(&mut self, last_rows: &[Row]) -> io::Result<()> {
        if self.journal.size() > LARGEST_REBUILT {
            return Err(io::Error::other("the final file was given up"));
        }
        let last = record_batch(&self.run, self.rank, last_rows).map_err(io::Error::other)?;
        self.partial.start_again()?;
        for payload in frames::payloads(self.journal.read()?)?.chain([frames::encode(&[last])]) {
            frames::decode(payload?)?.iter().try_for_each(|batch| self.partial.write(batch))?;
        }
        Ok(())
    }
}
