//! Makes the bytes of traces, and reads real ones, for tests.

use std::io::Cursor;
use std::path::{Path, PathBuf};

use traintape_schemas::{Row, TraceWriter, journal};

use super::{Error, Traces};

/// A file in the repository.
pub fn fixture(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("..").join(path)
}

/// A trace's rows as they are stored.
pub fn rows_of(path: &Path) -> Vec<Row> {
    let mut rows = Vec::new();
    let keep = |_: &str, _, row| {
        rows.push(row);
        Ok::<_, Error>(())
    };
    Traces::open(&[path.into()]).unwrap().files[0].stored_rows(|_, _| true, keep).unwrap();
    rows
}

/// A closed trace of a run and a rank.
pub fn closed_as((run, rank): (&str, u32), rows: &[Row]) -> Vec<u8> {
    let mut writer = TraceWriter::new(Cursor::new(Vec::new())).unwrap();
    writer.write(run, rank, rows).unwrap();
    writer.finish().unwrap();
    writer.file().get_ref().clone()
}

pub fn closed(rows: &[Row]) -> Vec<u8> {
    closed_as(("run", 0), rows)
}

/// A journal of a run and a rank, and where each of its frames ends.
pub fn journal_as(owner: (&str, u32), frames: &[impl AsRef<[Row]>]) -> (Vec<u8>, Vec<usize>) {
    let (mut bytes, mut ends) = (journal::MAGIC.to_vec(), Vec::new());
    for rows in frames {
        journal::write_frame(&mut bytes, &closed_as(owner, rows.as_ref())).unwrap();
        ends.push(bytes.len());
    }
    (bytes, ends)
}

pub fn journal(frames: &[impl AsRef<[Row]>]) -> (Vec<u8>, Vec<usize>) {
    journal_as(("run", 0), frames)
}

/// Where each whole frame of a journal or a private file ends.
pub fn frame_ends(file: &[u8]) -> Vec<usize> {
    let mut frames = journal::Frames::new(&file[journal::MAGIC.len()..]);
    std::iter::from_fn(|| frames.next()?.ok().map(|_| journal::MAGIC.len() + frames.offset() as usize)).collect()
}
