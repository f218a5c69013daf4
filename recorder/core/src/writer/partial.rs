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

use super::claim::reserve_numbered;
use super::hidden::Hidden;
use super::journal::Journal;

/// Taken from the start, so that a full disk still has room to say how the run ended.
const RESERVE: usize = 1 << 14;
/// A disk that is busy with a checkpoint can take much longer, and will get to it by itself.
const LONGEST_SYNC: Duration = Duration::from_secs(1);

pub(super) struct Partial {
    hidden: Hidden,
    /// From the first rows on.
    writer: Option<TraceWriter<File>>,
    is_given_up: bool,
}

impl Partial {
    pub fn create(trace: &Path) -> io::Result<Self> {
        Ok(Self { hidden: Hidden::create(trace, ".partial")?, writer: None, is_given_up: false })
    }

    pub fn is_given_up(&self) -> bool {
        self.is_given_up
    }

    pub fn write(&mut self, batch: &RecordBatch) -> io::Result<()> {
        if self.is_given_up {
            return Ok(());
        }
        if self.writer.is_none() {
            let mut file = self.hidden.file.try_clone()?;
            file.write_all(&[0; RESERVE]).ok();
            file.rewind()?;
            self.writer = Some(TraceWriter::new(file)?);
        }
        self.writer.iter_mut().try_for_each(|writer| writer.write_batch(batch)).map_err(cause)
    }

    /// Leaves its room to the journal, but for the reserve.
    pub fn give_up(&mut self) {
        if !std::mem::replace(&mut self.is_given_up, true) {
            self.writer = None;
            self.hidden.file.set_len(RESERVE as u64).ok();
        }
    }

    pub fn free_reserve(&mut self) {
        self.give_up();
        self.hidden.file.set_len(0).ok();
    }

    pub fn remove(&self) {
        self.hidden.remove();
    }

    pub fn start_again(&mut self) -> io::Result<()> {
        self.is_given_up = false;
        self.hidden.file.rewind()
    }

    /// Writes the footer, and puts the file in the journal's place. Returns another path, if another
    /// run has taken that place.
    pub fn finish(&mut self, journal: &Journal) -> io::Result<Option<PathBuf>> {
        let mut writer = self.writer.take().ok_or_else(|| io::Error::other("no row could be written"))?;
        let mut file = &self.hidden.file;
        // What is left of the reserve would stand after the footer.
        self.hidden.file.set_len(file.stream_position()?)?;
        writer.finish().map_err(cause)?;
        sync(file.try_clone()?)?;
        if self.hidden.is_in_place() && (journal.is_in_place() || !journal.path().exists()) {
            return self.hidden.rename(journal.path()).map(|()| None);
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
    thread::Builder::new().name("traintape-sync".into()).spawn(move || answer.send(file.sync_data()))?;
    synced.recv_timeout(LONGEST_SYNC).unwrap_or(Ok(()))
}
