//! The exact numbers that a trace's private files hold, waiting for their rows.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::path::PathBuf;

use polars::prelude::PlHashMap as HashMap;
use traintape_schemas::privacy::Key;
use traintape_schemas::privacy::file::{Exact, Header, Reader};
use traintape_schemas::{Row, column};

use super::Trace;
use crate::support::guard;

/// One rank's private file, which need not be at hand.
#[derive(Clone, Default)]
struct PrivateFile {
    /// The run and the start time that tell which file is the rank's own.
    run: Option<String>,
    time: Option<f64>,
    /// The file's key, and how many of its bytes have been read.
    found: Option<(Key, u64)>,
    /// By order.
    rows: HashMap<u64, Exact>,
}

#[derive(Clone)]
pub struct PrivateRows {
    /// The trace's file or folder; `None` if it cannot have a private file.
    origin: Option<PathBuf>,
    ranks: BTreeMap<u32, PrivateFile>,
    key: Option<Key>,
    /// The highest order of a row that has been passed on.
    passed: Option<u64>,
}

impl PrivateRows {
    pub fn of(trace: &Trace, key: Option<Key>) -> Self {
        let can_have_one = trace.sources[0].zip.is_none() && trace.has_column(column::ORDER);
        let origin = can_have_one.then(|| trace.origin.clone());
        let mut rows = Self { origin, ranks: BTreeMap::new(), key, passed: None };
        // The recorder's own file begins with its start row. Any other has an outline.
        for (&rank, own) in &trace.outline.ranks {
            own.starts.iter().for_each(|start| rows.open(trace.outline.run.as_deref(), rank, start.time));
        }
        rows
    }

    pub fn key(&self) -> Option<Key> {
        self.key
    }

    /// Looks for the private file of a rank whose recording began at `time`.
    pub fn open(&mut self, run: Option<&str>, rank: u32, time: Option<f64>) {
        if let Entry::Vacant(entry) = self.ranks.entry(rank) {
            entry.insert(PrivateFile { run: run.map(Into::into), time, ..PrivateFile::default() });
            self.read_on(rank);
        }
    }

    /// Reads what is new in a rank's file. Returns false if rows that have been passed on would now be different.
    fn read_on(&mut self, rank: u32) -> bool {
        let (Some(origin), Some(file)) = (&self.origin, self.ranks.get_mut(&rank)) else { return true };
        let is_own = |own: &Header| {
            (own.rank, own.time) == (rank, file.time) && file.run.as_ref().is_none_or(|run| own.run == *run)
        };
        // Beside the file that a link leads to, beside the link, and within a folder of parts.
        let paths = [origin.canonicalize().ok(), Some(origin.clone()), Some(origin.join("part"))];
        let Some(mut reader) = paths.iter().flatten().find_map(|path| Reader::find(path, is_own)) else {
            return file.found.is_none();
        };
        let (key, size) = (reader.header.key, reader.path.metadata().map_or(0, |metadata| metadata.len()));
        guard::allow_for(size);
        if let Some((known, offset)) = file.found
            && (known != key || size < offset || reader.seek(offset).is_err())
        {
            return false;
        }
        let mut is_in_time = true;
        for exact in reader.rows() {
            is_in_time &= Some(exact.order) > self.passed;
            file.rows.insert(exact.order, exact);
        }
        file.found = Some((key, reader.offset()));
        self.key.get_or_insert(key);
        is_in_time
    }

    /// Reads what is new in all its files. Returns false if rows that have been passed on would now be different.
    pub fn refresh(&mut self) -> bool {
        Vec::from_iter(self.ranks.keys().copied()).into_iter().all(|rank| self.read_on(rank))
    }

    pub fn has(&self, rank: u32, order: u64) -> bool {
        self.ranks.get(&rank).is_some_and(|file| file.rows.contains_key(&order))
    }

    pub fn take(&mut self, rank: u32, order: u64) -> Option<Exact> {
        self.ranks.get_mut(&rank)?.rows.remove(&order)
    }

    pub fn restore(&mut self, rank: u32, row: &mut Row) {
        if let Some((exact, key)) = self.take(rank, row.order).zip(self.key) {
            exact.restore(row, &key);
        }
    }

    /// Notes that the rows up to an order have been passed on, with their exact numbers or without.
    pub fn note_passed(&mut self, order: Option<u64>) {
        self.passed = self.passed.max(order);
    }

    /// Frees the memory of the numbers that were used; and of all others too, unless `more_rows_may_come`.
    pub fn free_memory(&mut self, more_rows_may_come: bool) {
        for file in self.ranks.values_mut() {
            if !more_rows_may_come {
                file.rows.clear();
            }
            file.rows.shrink_to_fit();
        }
    }
}
