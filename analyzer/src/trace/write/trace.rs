//! Writes rows that were read as a closed trace, which says what it lacks.

use std::fs::File;
use std::io;

use traintape_schemas::{Kind, Row, TraceWriter, column, detail, name};

use crate::support::words::{Bytes, counted};
use crate::trace::{Lost, Trace, Traces};

const ROWS_AT_ONCE: usize = 8192;

/// What a copy must say of its original's damage, since it gets checksums of its own. It names no file.
pub fn damage(lost: &Lost, originals: &Traces) -> Vec<String> {
    let part = originals.lacks_a_part.then(|| "part files of the original, which were damaged".into());
    let own = match (lost.damaged_rows, lost.damaged_bytes) {
        (0, 0) if !lost.has_damaged_seal => None,
        (0, 0) => Some("the original's checksums, which were damaged, so its values could not be verified".into()),
        (0, bytes) => Some(format!("{} of the original, which were damaged", Bytes(bytes))),
        (rows, _) => Some(format!("{} of the original, which were damaged", counted(rows as usize, "row"))),
    };
    own.into_iter().chain(part).collect()
}

pub struct TraceCopy<'a> {
    writer: TraceWriter<&'a mut File>,
    /// Of the rows that wait.
    run: String,
    rank: u32,
    waiting: Vec<Row>,
    /// The lowest rank, whose notes a report shows, and its first step.
    first: Option<(u32, u64)>,
}

impl<'a> TraceCopy<'a> {
    /// A column that the `original` lacks stays out, or its counts would read as zeros. The notes need `detail`.
    pub fn new(file: &'a mut File, original: &Trace) -> io::Result<Self> {
        let writer = TraceWriter::with_columns(file, |name| name == column::DETAIL || original.has_column(name))?;
        Ok(Self { writer, run: String::new(), rank: 0, waiting: Vec::new(), first: None })
    }

    fn flush(&mut self) -> io::Result<()> {
        self.writer.write(&self.run, self.rank, &self.waiting)?;
        self.waiting.clear();
        Ok(())
    }

    pub fn push(&mut self, run: &str, rank: u32, row: Row) -> io::Result<()> {
        if (run, rank) != (&self.run, self.rank) || self.waiting.len() >= ROWS_AT_ONCE {
            self.flush()?;
            (self.run, self.rank) = (run.into(), rank);
        }
        self.first = Some(self.first.unwrap_or((rank, row.step)).min((rank, row.step)));
        self.waiting.push(row);
        Ok(())
    }

    /// Adds a row for each thing that was left out. Returns the lowest rank, if there was any row.
    pub fn finish(mut self, left_out: impl IntoIterator<Item = String>) -> io::Result<Option<u32>> {
        for ((rank, step), reason) in self.first.into_iter().cycle().zip(left_out) {
            let note = Row::new(Kind::Run, name::UNSEEN)
                .with_detail(&detail::Unseen { signal: name::LEFT_OUT.into(), reason });
            self.push(&self.run.clone(), rank, Row { step, ..note })?;
        }
        self.flush()?;
        self.writer.finish()?;
        Ok(self.first.map(|(rank, _)| rank))
    }
}
