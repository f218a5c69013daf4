//! The two files of a run: the journal at the trace's path, which survives a kill, and the final
//! Parquet file beside it, which replaces the journal at the end.

use std::ffi::OsString;
use std::fs::{self, File};
use std::io::{self, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};
use std::thread::{self, JoinHandle};

use parquet::arrow::ArrowWriter;
use traintape_schemas::encode::{record_batch, writer_options};
use traintape_schemas::{Row, journal};

use super::compact::{compact, frame};

/// About what a frame's footer and page headers take.
const FRAME_OVERHEAD: u64 = 4096;
/// The journal is compacted whenever that overhead has grown by this part of the trace's largest size.
const WASTED_PART: u64 = 16;

pub(super) struct Files {
    run: String,
    rank: u32,
    path: PathBuf,
    journal: File,
    journal_size: u64,
    partial: ArrowWriter<File>,
    /// The frames to write before the next compaction, and between two.
    frames_left: u64,
    frames_between: u64,
    /// A thread that compacts the journal up to a length.
    compacting: Option<(u64, JoinHandle<io::Result<File>>)>,
}

/// `.trace.parquet.partial`, or the like.
fn hidden(path: &Path, ending: &str) -> PathBuf {
    let name: OsString = [".".as_ref(), path.file_name().unwrap_or_default(), ending.as_ref()].into_iter().collect();
    path.with_file_name(name)
}

const PARTIAL: &str = ".partial";
const COMPACTED: &str = ".compacted";

impl Files {
    pub fn create(mut journal: File, path: &Path, run: String, rank: u32, max_size: u64) -> io::Result<Self> {
        // The program may change its working directory before the run ends.
        let path = std::path::absolute(path)?;
        let schema = record_batch(&run, rank, &[]).map_err(io::Error::other)?.schema();
        let partial =
            ArrowWriter::try_new_with_options(File::create(hidden(&path, PARTIAL))?, schema, writer_options())?;
        journal.write_all(journal::MAGIC)?;
        let (journal_size, frames_between) =
            (journal::MAGIC.len() as u64, (max_size / WASTED_PART / FRAME_OVERHEAD).max(16));
        Ok(Self {
            run,
            rank,
            path,
            journal,
            journal_size,
            partial,
            frames_left: frames_between,
            frames_between,
            compacting: None,
        })
    }

    /// The journal's size, which the final file does not exceed.
    pub fn size(&self) -> u64 {
        self.journal_size
    }

    pub fn append(&mut self, rows: &[Row]) -> io::Result<()> {
        if rows.is_empty() {
            return Ok(());
        }
        let batch = record_batch(&self.run, self.rank, rows).map_err(io::Error::other)?;
        journal::write_frame(&mut self.journal, &frame(std::slice::from_ref(&batch))?)?;
        self.journal_size = self.journal.stream_position()?;
        self.frames_left = self.frames_left.saturating_sub(1);
        if self.advance_compaction().is_err() {
            // The journal is still whole, only larger than it need be.
            fs::remove_file(hidden(&self.path, COMPACTED)).ok();
        }
        Ok(self.partial.write(&batch)?)
    }

    /// Compaction has a thread of its own, so that rows keep reaching the disk meanwhile.
    fn advance_compaction(&mut self) -> io::Result<()> {
        let target = hidden(&self.path, COMPACTED);
        if let Some((length, thread)) = self.compacting.take_if(|(_, thread)| thread.is_finished()) {
            let mut compacted = thread.join().map_err(|_| io::Error::other("compaction panicked"))??;
            let mut rest = File::open(&self.path)?;
            rest.seek(SeekFrom::Start(length))?;
            io::copy(&mut rest, &mut compacted)?;
            compacted.try_lock().ok();
            let size = compacted.stream_position()?;
            fs::rename(target, &self.path)?;
            (self.journal, self.journal_size) = (compacted, size);
        } else if self.frames_left == 0 && self.compacting.is_none() {
            self.frames_left = self.frames_between;
            let (source, length, mut compacted) = (File::open(&self.path)?, self.journal_size, File::create(target)?);
            let work = move || {
                compact(source, length, &mut compacted).and_then(|()| compacted.sync_data()).map(|()| compacted)
            };
            self.compacting = Some((length, thread::Builder::new().name("traintape-compactor".into()).spawn(work)?));
        }
        Ok(())
    }

    /// Puts the final file in the journal's place.
    pub fn close(&mut self) -> io::Result<()> {
        fs::remove_file(hidden(&self.path, COMPACTED)).ok();
        self.partial.finish()?;
        self.partial.inner().sync_data()?;
        fs::rename(hidden(&self.path, PARTIAL), &self.path)
    }

    /// Gives up the final file. The journal stays, with all that was written.
    pub fn abandon(&self) {
        for ending in [PARTIAL, COMPACTED] {
            fs::remove_file(hidden(&self.path, ending)).ok();
        }
    }
}

#[cfg(test)]
mod tests {
    use parquet::file::reader::{FileReader, SerializedFileReader};
    use parquet::record::RowAccessor;
    use parquet::record::reader::RowIter;
    use traintape_schemas::Kind;

    use super::*;

    #[test]
    fn compaction_shrinks_the_journal_and_keeps_its_rows_and_its_lock() {
        let folder = tempfile::tempdir().unwrap();
        let claim = crate::writer::claim::claim(&folder.path().join("trace.parquet")).unwrap();
        let mut files = Files::create(claim.file, &claim.path, "run".into(), 0, 0).unwrap();
        for step in 0..100 {
            files.append(&[Row { step, ..Row::new(Kind::Step, "Adam") }]).unwrap();
            while files.compacting.as_ref().is_some_and(|(_, thread)| !thread.is_finished()) {
                thread::yield_now();
            }
        }
        let bytes = fs::read(&claim.path).unwrap();
        let frames: Vec<_> = journal::Frames::new(&bytes[journal::MAGIC.len()..]).map(Result::unwrap).collect();
        assert!(frames.len() < 20 && files.size() == bytes.len() as u64);
        let rows = frames.into_iter().flat_map(|frame| {
            RowIter::from_file_into(
                Box::new(SerializedFileReader::new(bytes::Bytes::from(frame)).unwrap()) as Box<dyn FileReader>
            )
        });
        assert!(rows.map(|row| row.unwrap().get_long(2).unwrap()).eq(0..100));
        assert!(File::open(&claim.path).unwrap().try_lock().is_err());
    }
}
