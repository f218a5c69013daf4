//! Splits a trace into the parts that pass its checks: row groups, or a journal's frames.

use std::collections::BTreeSet;
use std::io::BufReader;
use std::ops::Range;
use std::sync::Arc;

use traintape_schemas::journal::{self, Frames};
use traintape_schemas::seal::{self, Verdict};

use super::Problem;
use super::parquet::{self, Parquet};
use super::partitions::Partition;
use super::source::Location;
use super::store::Store;
use crate::support::remark::Remark;
use crate::support::words::{Count, counted};

/// What could not be read of a file.
#[derive(Clone, Debug, Default)]
pub struct Lost {
    /// A journal's last frame, which was being written.
    pub cut_bytes: u64,
    pub damaged_bytes: u64,
    /// A journal's damaged frames do not tell theirs.
    pub damaged_rows: u64,
    /// Its values could not be checked.
    pub has_damaged_seal: bool,
    /// All this in words, for a list of what was skipped.
    pub remarks: Vec<Remark>,
}

impl Lost {
    pub(super) fn add(&mut self, other: &Self) {
        self.cut_bytes += other.cut_bytes;
        self.damaged_bytes += other.damaged_bytes;
        self.damaged_rows += other.damaged_rows;
        self.has_damaged_seal |= other.has_damaged_seal;
    }

    /// Adds the remarks, for a file with `rows` rows.
    pub(super) fn described(mut self, file: &str, rows: u64) -> Self {
        let mut remark = |before: String, after: &str| {
            self.remarks.push(Remark::naming(file, "the trace", |file| format!("{before} of {file}, {after}")));
        };
        if self.has_damaged_seal {
            remark("the checksums".into(), "which are damaged, so its values could not be verified");
        }
        if self.damaged_rows > 0 {
            remark(
                format!("{} of the {}", Count(self.damaged_rows), counted(rows as usize, "row")),
                "which are damaged",
            );
        } else if self.damaged_bytes > 0 {
            remark(counted(self.damaged_bytes as usize, "byte"), "which are damaged");
        }
        if self.cut_bytes > 0 {
            remark(
                format!("{} at the end", counted(self.cut_bytes as usize, "byte")),
                "from a write that did not finish",
            );
        }
        self
    }
}

#[derive(Clone)]
pub enum Contents {
    Group(Arc<Parquet>, usize),
    /// Opened only when it is read, as the footers of all frames would take much memory.
    Frame(Store),
}

#[derive(Clone)]
pub struct Part {
    pub contents: Contents,
    /// The rows before it, and its own.
    pub position: u64,
    pub rows: u64,
    pub bytes: u64,
}

/// A journal's last sound frame, after which a later reading goes on.
#[derive(Clone)]
struct LastFrame {
    bytes: Range<u64>,
    /// It has the hash of the frame's contents.
    header: Vec<u8>,
    damaged_bytes_before: u64,
}

#[derive(Clone, Default)]
pub struct Parts {
    pub sound: Vec<Part>,
    /// Those of damaged row groups too.
    pub rows: u64,
    /// The format's columns that it has.
    pub columns: BTreeSet<&'static str>,
    pub lost: Lost,
    pub partition: Partition,
    /// If so, it holds one recording, and no other file has rows of that.
    pub is_from_the_recorder: bool,
    last_frame: Option<LastFrame>,
}

impl Parts {
    fn push(&mut self, contents: Contents, rows: u64, bytes: u64) {
        self.sound.push(Part { contents, position: self.rows, rows, bytes });
        self.rows += rows;
    }

    pub fn of_parquet(store: Store, location: &Location) -> Result<Self, Problem> {
        let verdict = seal::verify(&mut store.clone(), parquet::footer_range(&store)?)?;
        if verdict == Verdict::DamagedFooter {
            return Err(Problem::damaged("its footer fails its checksum"));
        }
        let file = Arc::new(Parquet::open(store, Some(location))?);
        let has_damaged_seal =
            verdict == Verdict::DamagedSeal || (verdict == Verdict::Unsealed && file.is_from_the_recorder());
        let damaged = if let Verdict::Checked(damaged) = verdict { damaged } else { Vec::new() };
        let lost = Lost { has_damaged_seal, ..Lost::default() };
        let (partition, is_from_the_recorder) = (file.partition.clone(), file.is_from_the_recorder());
        let mut parts =
            Self { columns: file.columns().collect(), lost, partition, is_from_the_recorder, ..Self::default() };
        for group in 0..file.groups() {
            let is_damaged = file.byte_ranges(group).any(|own| {
                damaged
                    .get(damaged.partition_point(|block| block.end <= own.start))
                    .is_some_and(|block| block.start < own.end)
            });
            let (rows, bytes) = (file.rows(group), file.byte_ranges(group).map(|own| own.end - own.start).sum());
            if is_damaged {
                parts.rows += rows;
                parts.lost.damaged_rows += rows;
                parts.lost.damaged_bytes += bytes;
            } else {
                parts.push(Contents::Group(file.clone(), group), rows, bytes);
            }
        }
        Ok(parts)
    }

    /// Whether these are a journal's frames, and `store` still holds the last of them in the same place.
    pub fn are_still_in(&self, store: &Store) -> bool {
        self.last_frame.as_ref().is_some_and(|LastFrame { bytes, header, .. }| {
            let found = store.bytes(bytes.start..bytes.start + header.len() as u64);
            bytes.end <= store.size() && found.is_ok_and(|found| found == *header)
        })
    }

    /// Takes over the `earlier` frames if the journal has only grown since, and reads the bytes after them.
    pub fn of_journal(store: Store, earlier: Option<&Self>) -> Result<Self, Problem> {
        let earlier = earlier.filter(|earlier| earlier.are_still_in(&store)).cloned();
        let mut parts = earlier.unwrap_or(Self { is_from_the_recorder: true, ..Self::default() });
        for part in &mut parts.sound {
            if let Contents::Frame(frame) = &mut part.contents {
                *frame = frame.within(&store);
            }
        }
        // What followed the last sound frame is read again, since the recorder may have completed or removed it.
        let last = parts.last_frame.as_ref().map(|last| (last.bytes.end, last.damaged_bytes_before));
        let (offset, damaged_bytes) = last.unwrap_or((journal::MAGIC.len() as u64, 0));
        parts.lost = Lost { damaged_bytes, ..Lost::default() };
        let mut frames = Frames::new(BufReader::new(store.part(offset..store.size())?));
        while let (start, Some(frame)) = (offset + frames.offset(), frames.next()) {
            let end = offset + frames.offset();
            match frame {
                Ok(payload) => parts.add_frame(&store, start..end, payload.len() as u64)?,
                Err(journal::Error::CutOff) => parts.lost.cut_bytes = end - start,
                Err(journal::Error::DamagedHeader | journal::Error::DamagedPayload) => {
                    parts.lost.damaged_bytes += end - start
                }
                Err(journal::Error::Io(error)) => return Err(error.into()),
            }
        }
        Ok(parts)
    }

    fn add_frame(&mut self, journal: &Store, bytes: Range<u64>, payload_size: u64) -> Result<(), Problem> {
        let (size, payload_start) = (bytes.end - bytes.start, bytes.end - payload_size);
        let payload = journal.part(payload_start..bytes.end)?;
        match Parquet::open(payload.clone(), None) {
            Ok(file) => {
                self.columns.extend(file.columns());
                self.push(Contents::Frame(payload), (0..file.groups()).map(|group| file.rows(group)).sum(), size);
                let header = journal.bytes(bytes.start..payload_start)?;
                self.last_frame = Some(LastFrame { bytes, header, damaged_bytes_before: self.lost.damaged_bytes });
            }
            Err(Problem::Damaged(_) | Problem::CutOff(_)) => self.lost.damaged_bytes += size,
            Err(problem) => return Err(problem),
        }
        Ok(())
    }
}
