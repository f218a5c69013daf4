//! Merges a journal's small frames. Each has a footer of some kilobytes, and one a second would
//! fill gigabytes in a run of weeks.

use std::fs::File;
use std::io::{self, BufReader, Read, Write};

use arrow_array::RecordBatch;
use parquet::arrow::ArrowWriter;
use parquet::arrow::arrow_reader::ParquetRecordBatchReaderBuilder;
use traintape_schemas::encode::writer_options;
use traintape_schemas::journal::{self, Frames};

/// A frame of this size is not worth merging, and merged ones end at it.
const LARGE_FRAME: usize = 1 << 20;
const MOST_MERGED_ROWS: usize = 1 << 17;

pub(super) fn frame(batches: &[RecordBatch]) -> io::Result<Vec<u8>> {
    let Some(first) = batches.first() else { return Ok(Vec::new()) };
    let mut frame = ArrowWriter::try_new_with_options(Vec::new(), first.schema(), writer_options())?;
    batches.iter().try_for_each(|batch| frame.write(batch))?;
    Ok(frame.into_inner()?)
}

/// Copies the first `length` bytes of a journal, which are whole frames, with the small ones merged.
pub(super) fn compact(journal: File, length: u64, into: &mut File) -> io::Result<()> {
    let mut reader = BufReader::new(journal.take(length));
    let mut magic = *journal::MAGIC;
    reader.read_exact(&mut magic)?;
    into.write_all(&magic)?;
    let (mut waiting, mut rows) = (Vec::new(), 0);
    let flush = |waiting: &mut Vec<RecordBatch>, into: &mut File| match frame(&std::mem::take(waiting))? {
        merged if merged.is_empty() => Ok(()),
        merged => journal::write_frame(into, &merged),
    };
    for payload in Frames::new(reader) {
        let payload = payload.map_err(io::Error::other)?;
        if payload.len() >= LARGE_FRAME || rows >= MOST_MERGED_ROWS {
            flush(&mut waiting, into)?;
            rows = 0;
        }
        if payload.len() >= LARGE_FRAME {
            journal::write_frame(into, &payload)?;
            continue;
        }
        for batch in ParquetRecordBatchReaderBuilder::try_new(bytes::Bytes::from(payload))?.build()? {
            let batch = batch.map_err(io::Error::other)?;
            // A batch of few rows takes as much memory as one of many.
            rows += batch.num_rows().max(MOST_MERGED_ROWS / 1024);
            waiting.push(batch);
        }
    }
    flush(&mut waiting, into)
}
