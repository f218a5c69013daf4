//! The journal at the trace's path, which survives a kill at any moment.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};
use std::thread::{self, JoinHandle};

use traintape_schemas::journal;

use super::claim::is_at;
use super::frames::compact;
use super::hidden::Hidden;

/// About what a frame's footer and page headers take.
const FRAME_OVERHEAD: u64 = 4096;
/// The journal is compacted whenever that overhead has grown by this part of the trace's largest size.
const WASTED_PART: u64 = 16;
const COMPACTED: &str = ".compacted";

/// It has a thread of its own, so that rows keep reaching the disk meanwhile.
struct Compaction {
    /// How much of the journal it covers.
    length: u64,
    into: Hidden,
    thread: JoinHandle<io::Result<()>>,
}

pub(super) struct Journal {
    file: File,
    path: PathBuf,
    /// Where the last whole frame ends.
    size: u64,
    /// Whether a failed write may have left bytes beyond that.
    is_torn: bool,
    /// The frames to write before the next compaction, and between two.
    frames_left: u64,
    frames_between: u64,
    compaction: Option<Compaction>,
}

impl Journal {
    pub fn create(mut file: File, path: PathBuf, max_size: u64) -> io::Result<Self> {
        Hidden::clear(&path, COMPACTED);
        file.write_all(journal::MAGIC)?;
        let (size, frames) = (journal::MAGIC.len() as u64, (max_size / WASTED_PART / FRAME_OVERHEAD).max(16));
        Ok(Self { file, path, size, is_torn: false, frames_left: frames, frames_between: frames, compaction: None })
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn size(&self) -> u64 {
        self.size
    }

    /// False once someone has moved or deleted it.
    pub fn is_in_place(&self) -> bool {
        is_at(&self.file, &self.path)
    }

    /// Its whole frames so far, from the first byte.
    pub fn read(&self) -> io::Result<io::Take<File>> {
        let file = File::open(&self.path)?;
        if self.is_in_place() { Ok(file.take(self.size)) } else { Err(io::ErrorKind::NotFound.into()) }
    }

    /// Writes a frame whole, or not at all.
    pub fn append(&mut self, payload: &[u8]) -> io::Result<()> {
        self.mend()?;
        match journal::write_frame(&mut self.file, payload).and_then(|()| self.file.stream_position()) {
            Ok(size) => self.size = size,
            Err(error) => {
                (self.is_torn, self.compaction) = (true, None);
                self.mend().ok();
                return Err(error);
            }
        }
        self.frames_left = self.frames_left.saturating_sub(1);
        // If this fails, the journal is still whole, only larger than it need be.
        self.advance_compaction().ok();
        Ok(())
    }

    /// A torn frame would hide all that come after it.
    fn mend(&mut self) -> io::Result<()> {
        if self.is_torn {
            self.file.set_len(self.size)?;
            self.file.seek(SeekFrom::Start(self.size))?;
            self.is_torn = false;
        }
        Ok(())
    }

    fn advance_compaction(&mut self) -> io::Result<()> {
        if let Some(Compaction { length, into, thread }) = self.compaction.take_if(|own| own.thread.is_finished()) {
            thread.join().map_err(|_| io::Error::other("compaction panicked"))??;
            let (mut rest, mut file) = (self.read()?.into_inner(), into.file.try_clone()?);
            rest.seek(SeekFrom::Start(length))?;
            io::copy(&mut rest, &mut file)?;
            file.try_lock().ok();
            let size = file.stream_position()?;
            into.rename(&self.path)?;
            (self.file, self.size) = (file, size);
        } else if self.frames_left == 0 && self.compaction.is_none() {
            self.frames_left = self.frames_between;
            let (source, into) = (self.read()?, Hidden::create(&self.path, COMPACTED)?);
            let mut file = into.file.try_clone()?;
            let work = move || compact(source, &mut file).and_then(|()| file.sync_data());
            let thread = thread::Builder::new().name("traintape-compactor".into()).spawn(work)?;
            self.compaction = Some(Compaction { length: self.size, into, thread });
        }
        Ok(())
    }

    pub fn stop_compacting(&mut self) {
        (self.compaction, self.frames_left) = (None, u64::MAX);
    }
}

#[cfg(test)]
mod tests {
    use traintape_schemas::encode::record_batch;
    use traintape_schemas::{Kind, Row};

    use super::*;
    use crate::writer::tests::steps_in;
    use crate::writer::{claim, frames};

    #[test]
    fn compaction_shrinks_the_journal_and_keeps_its_rows_and_its_lock() {
        let folder = tempfile::tempdir().unwrap();
        let claim = claim(&folder.path().join("trace.parquet")).unwrap();
        let mut journal = Journal::create(claim.file, claim.path.clone(), 0).unwrap();
        for step in 0..100 {
            let batch = record_batch("run", 0, &[Row { step, ..Row::new(Kind::Step, "Adam") }]).unwrap();
            journal.append(&frames::encode(&[batch]).unwrap()).unwrap();
            while journal.compaction.as_ref().is_some_and(|compaction| !compaction.thread.is_finished()) {
                thread::yield_now();
            }
        }
        let bytes = std::fs::read(&claim.path).unwrap();
        assert!(frames::payloads(&bytes[..]).unwrap().count() < 20 && journal.size() == bytes.len() as u64);
        assert_eq!(steps_in(&bytes), Vec::from_iter(0..100));
        assert!(File::open(&claim.path).unwrap().try_lock().is_err());
    }
}
