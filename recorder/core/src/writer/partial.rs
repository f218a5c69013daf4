//! The final Parquet file, which grows beside the journal and takes its place at the end.

use std::fs::File;
use std::io::{self, Seek, Write};
use std::path::{Path, PathBuf};
use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use arrow_array::RecordBatch;
use parquet::errors::ParquetError;
use traintape_schemas::TraceWriter;

use super::budget::Budget;
use super::claim::reserve_numbered;
use super::hidden::Hidden;
use super::journal::Journal;
use super::turn::Turn;

/// A disk that is busy with a checkpoint can take much longer, and will get to it by itself.
const LONGEST_SYNC: Duration = Duration::from_secs(1);

pub(super) struct Partial {
    hidden: Hidden,
    /// From the first rows on.
    writer: Option<TraceWriter<File>>,
    is_given_up: bool,
    budget: Budget,
}

impl Partial {
    pub fn create(trace: &Path, budget: Budget) -> io::Result<Self> {
        Ok(Self { hidden: Hidden::create(trace, ".partial")?, writer: None, is_given_up: false, budget })
    }

    pub fn is_given_up(&self) -> bool {
        self.is_given_up
    }

    pub fn write(&mut self, batch: &RecordBatch) -> io::Result<()> {
        if self.is_given_up {
            return Ok(());
        }
        if self.writer.is_none() {
            let mut file = self.hidden.file()?.try_clone()?;
            file.write_all(&vec![0; self.budget.reserve() as usize]).ok();
            file.rewind()?;
            let start = if self.budget.is_small() { TraceWriter::in_one_group } else { TraceWriter::new };
            self.writer = Some(start(file)?);
        }
        self.writer.iter_mut().try_for_each(|writer| writer.write_batch(batch)).map_err(cause)
    }

    /// Leaves its room to the journal, but for the reserve.
    pub fn give_up(&mut self) {
        if !std::mem::replace(&mut self.is_given_up, true) {
            self.writer = None;
            self.hidden.file().and_then(|file| file.set_len(self.budget.reserve())).ok();
        }
    }

    pub fn free_reserve(&mut self) {
        self.give_up();
        self.hidden.file().and_then(|file| file.set_len(0)).ok();
    }

    pub fn remove(&self) {
        self.hidden.remove();
    }

    pub fn start_again(&mut self) -> io::Result<()> {
        self.is_given_up = false;
        self.hidden.file()?.rewind()
    }

    /// Writes the footer, and puts the file in the journal's place. Returns another path, if another
    /// run has taken that place, or nothing can be put there.
    pub fn finish(&mut self, journal: &mut Journal) -> io::Result<Option<PathBuf>> {
        let mut writer = self.writer.take().ok_or_else(|| io::Error::other("no row could be written"))?;
        let mut file = self.hidden.file()?;
        // What is left of the reserve would stand after the footer.
        self.hidden.file()?.set_len(file.stream_position()?)?;
        writer.finish().map_err(cause)?;
        drop(writer);
        sync(file.try_clone()?)?;
        let _turn = Turn::at(journal.path());
        if self.hidden.is_in_place() && (journal.is_in_place() || !journal.path().exists()) {
            let location = journal.replace_by(&mut self.hidden)?;
            return Ok((location != journal.path()).then_some(location));
        }
        let (mut copy, numbered) = reserve_numbered(journal.path())?;
        file.rewind()?;
        io::copy(&mut file, &mut copy).map(|_| Some(numbered))
    }
}

/// The system's own error, where the Parquet writer has wrapped one.
fn cause(error: io::Error) -> io::Error {
    match error.downcast() {
        Ok(ParquetError::External(inner)) => io::Error::other(inner),
        Ok(other) => other.into(),
        Err(error) => error,
    }
}

/// Some file systems report a failed write only here.
fn sync(file: File) -> io::Result<()> {
    let (answer, synced) = mpsc::channel();
    let sync_and_close = move || {
        let synced = file.sync_data();
        drop(file);
        answer.send(synced)
    };
    thread::Builder::new().name("traintape-sync".into()).spawn(sync_and_close)?;
    synced.recv_timeout(LONGEST_SYNC).unwrap_or(Ok(()))
}
