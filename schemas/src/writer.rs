//! Writes a closed trace: Parquet with a seal.

use std::io::{self, Read, Seek, Write};

use arrow_array::RecordBatch;
use parquet::arrow::ArrowWriter;
use parquet::file::properties::WriterProperties;

use crate::Row;
use crate::encode::{options_from, record_batch};
use crate::seal::{self, Sealer};

/// The file is a trace once [`finish`](Self::finish) has returned.
pub struct TraceWriter<F: Write>(ArrowWriter<Sealer<F>>);

impl<F: Read + Write + Seek + Send> TraceWriter<F> {
    /// Takes an empty file that can be read as well as written.
    pub fn new(file: F) -> io::Result<Self> {
        let schema = record_batch("", 0, &[]).map_err(io::Error::other)?.schema();
        let options = options_from(WriterProperties::builder().set_created_by(seal::CREATED_BY.into()));
        Ok(Self(ArrowWriter::try_new_with_options(Sealer::new(file), schema, options)?))
    }

    /// Adds rows of one run and rank.
    pub fn write(&mut self, run: &str, rank: u32, rows: &[Row]) -> io::Result<()> {
        self.write_batch(&record_batch(run, rank, rows).map_err(io::Error::other)?)
    }

    /// Adds rows that are already a [`record_batch`].
    pub fn write_batch(&mut self, batch: &RecordBatch) -> io::Result<()> {
        Ok(self.0.write(batch)?)
    }

    /// The bytes written so far, and an estimate of those that wait.
    pub fn size(&self) -> u64 {
        (self.0.bytes_written() + self.0.in_progress_size()) as u64
    }

    /// Writes the last rows, the seal and the footer.
    pub fn finish(&mut self) -> io::Result<()> {
        self.0.finish()?;
        self.0.inner_mut().seal()
    }

    /// The file.
    pub fn file(&self) -> &F {
        self.0.inner().get_ref()
    }
}
