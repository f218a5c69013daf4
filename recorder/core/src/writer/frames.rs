//! A journal's frames as tables: making them, reading them back, and merging the small ones.

use std::fs::File;
use std::io::{self, BufReader, Read, Write};

use arrow_array::RecordBatch;
use bytes::Bytes;
use parquet::arrow::ArrowWriter;
use parquet::arrow::arrow_reader::ParquetRecordBatchReaderBuilder;
use traintape_schemas::encode::writer_options;
use traintape_schemas::journal::{self, Frames};

/// A frame of this size is not worth merging, and merged ones end at it.
const LARGE_FRAME: usize = 1 << 20;
const MOST_MERGED_ROWS: usize = 1 << 17;

pub(super) fn encode(batches: &[RecordBatch]) -> io::Result<Vec<u8>> {
    let Some(first) = batches.first() else { return Ok(Vec::new()) };
    let mut frame = ArrowWriter::try_new_with_options(Vec::new(), first.schema(), writer_options())?;
    batches.iter().try_for_each(|batch| frame.write(batch))?;
    Ok(frame.into_inner()?)
}

pub(super) fn decode(payload: Vec<u8>) -> io::Result<Vec<RecordBatch>> {
    let batches = ParquetRecordBatchReaderBuilder::try_new(Bytes::from(payload))?.build()?;
    batches.map(|batch| batch.map_err(io::Error::other)).collect()
}

/// The payloads of a journal, from its first byte.
pub(super) fn payloads(journal: impl Read) -> io::Result<impl Iterator<Item = io::Result<Vec<u8>>>> {
    let (mut reader, mut magic) = (BufReader::new(journal), [0; journal::MAGIC.len()]);
    reader.read_exact(&mut magic)?;
    if magic != *journal::MAGIC {
        return Err(io::ErrorKind::InvalidData.into());
    }
    Ok(Frames::new(reader).map(|payload| payload.map_err(io::Error::other)))
}

/// Copies a journal with its small frames merged. Each has a footer of some kilobytes, and one a
/// second would fill gigabytes in a run of weeks.
pub(super) fn compact(journal: impl Read, into: &mut File) -> io::Result<()> {
    into.write_all(journal::MAGIC)?;
    let (mut waiting, mut rows) = (Vec::new(), 0);
    let flush = |waiting: &mut Vec<RecordBatch>, into: &mut File| match encode(&std::mem::take(waiting))? {
        merged if merged.is_empty() => Ok(()),
        merged => journal::write_frame(into, &merged),
    };
    for payload in payloads(journal)? {
        let payload = payload?;
        if payload.len() >= LARGE_FRAME || rows >= MOST_MERGED_ROWS {
            flush(&mut waiting, into)?;
            rows = 0;
        }
        if payload.len() >= LARGE_FRAME {
            journal::write_frame(into, &payload)?;
            continue;
        }
        for batch in decode(payload)? {
            // A batch of few rows takes as much memory as one of many.
            rows += batch.num_rows().max(MOST_MERGED_ROWS / 1024);
            waiting.push(batch);
        }
    }
    flush(&mut waiting, into)
}
