//! Writes a closed trace: Parquet with a seal.

use std::io::{self, Read, Seek, Write};

use arrow_array::RecordBatch;
use parquet::arrow::ArrowWriter;
use parquet::file::properties::WriterProperties;

use crate::Row;
use crate::encode::{ROW_GROUP_ROWS, options_from, record_batch};
use crate::seal::{self, Sealer};

/// The file is a trace once [`finish`](Self::finish) has returned.
pub struct TraceWriter<F: Write> {
    parquet: ArrowWriter<Sealer<F>>,
    /// The positions of the columns that it writes.
    columns: Vec<usize>,
}

impl<F: Read + Write + Seek + Send> TraceWriter<F> {
    /// Takes an empty file that can be read as well as written.
    pub fn new(file: F) -> io::Result<Self> {
        Self::with_columns(file, |_| true)
    }

    /// Like [`new`](Self::new), with only the columns that are `wanted`.
    pub fn with_columns(file: F, wanted: impl Fn(&str) -> bool) -> io::Result<Self> {
        Self::with_groups(file, wanted, ROW_GROUP_ROWS)
    }

    /// Like [`new`](Self::new), for a small trace, which waits in memory as one row group until it is finished.
    pub fn in_one_group(file: F) -> io::Result<Self> {
        Self::with_groups(file, |_| true, 1 << 24)
    }

    fn with_groups(file: F, wanted: impl Fn(&str) -> bool, group_rows: usize) -> io::Result<Self> {
        let all = record_batch("", 0, &[]).map_err(io::Error::other)?.schema();
        let columns: Vec<_> = (0..all.fields().len()).filter(|&at| wanted(all.field(at).name())).collect();
        let schema = all.project(&columns).map_err(io::Error::other)?.into();
        let options = options_from(WriterProperties::builder().set_created_by(seal::CREATED_BY.into()), group_rows);
        Ok(Self { parquet: ArrowWriter::try_new_with_options(Sealer::new(file), schema, options)?, columns })
    }

    /// Adds rows of one run and rank.
    pub fn write(&mut self, run: &str, rank: u32, rows: &[Row]) -> io::Result<()> {
        self.write_batch(&record_batch(run, rank, rows).map_err(io::Error::other)?)
    }

    /// Adds rows that are already a [`record_batch`].
    pub fn write_batch(&mut self, batch: &RecordBatch) -> io::Result<()> {
        Ok(self.parquet.write(&batch.project(&self.columns).map_err(io::Error::other)?)?)
    }

    /// The bytes written so far, and an estimate of those that wait.
    pub fn size(&self) -> u64 {
        (self.parquet.bytes_written() + self.parquet.in_progress_size()) as u64
    }

    /// Writes the last rows, the seal and the footer.
    pub fn finish(&mut self) -> io::Result<()> {
        self.parquet.finish()?;
        self.parquet.inner_mut().seal()
    }

    /// The file.
    pub fn file(&self) -> &F {
        self.parquet.inner().get_ref()
    }
}
