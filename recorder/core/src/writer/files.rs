//! The two files of a run: the journal at the trace's path, which survives a kill, and the final
//! Parquet file beside it, which replaces the journal at the end.

use std::ffi::OsString;
use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use parquet::arrow::ArrowWriter;
use traintape_schemas::{Row, journal};

use super::encode::{record_batch, writer_options};

pub(super) struct Files {
    run: String,
    rank: u32,
    path: PathBuf,
    journal: File,
    partial_path: PathBuf,
    partial: ArrowWriter<File>,
}

impl Files {
    pub fn create(mut journal: File, path: &Path, run: String, rank: u32) -> io::Result<Self> {
        // The program may change its working directory before the run ends.
        let path = std::path::absolute(path)?;
        let hidden: OsString =
            [".".as_ref(), path.file_name().unwrap_or_default(), ".partial".as_ref()].into_iter().collect();
        let partial_path = path.with_file_name(hidden);
        let schema = record_batch(&run, rank, &[]).map_err(io::Error::other)?.schema();
        let partial = ArrowWriter::try_new_with_options(File::create(&partial_path)?, schema, writer_options())?;
        journal.write_all(journal::MAGIC)?;
        Ok(Self { run, rank, path, journal, partial_path, partial })
    }

    pub fn append(&mut self, rows: &[Row]) -> io::Result<()> {
        let batch = record_batch(&self.run, self.rank, rows).map_err(io::Error::other)?;
        let mut frame = ArrowWriter::try_new_with_options(Vec::new(), batch.schema(), writer_options())?;
        frame.write(&batch)?;
        journal::write_frame(&mut self.journal, &frame.into_inner()?)?;
        Ok(self.partial.write(&batch)?)
    }

    /// Puts the final file in the journal's place.
    pub fn close(&mut self) -> io::Result<()> {
        self.partial.finish()?;
        self.partial.inner().sync_data()?;
        fs::rename(&self.partial_path, &self.path)
    }

    /// Gives up the final file. The journal stays, with all that was written.
    pub fn abandon(&self) {
        fs::remove_file(&self.partial_path).ok();
    }
}
