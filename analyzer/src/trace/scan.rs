//! One reading of a file's row groups or frames, as tables of bounded size.

use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering};

use polars_arrow::bitmap::Bitmap;
use traintape_schemas::{Kind, column};

use super::Problem;
use super::parquet::Parquet;
use super::parts::{Contents, Part};
use super::source::Source;
use super::table::Table;

/// Chooses rows by their step and kind. The others' columns are not decoded.
pub type Choice<'a> = &'a (dyn Fn(u64, Kind) -> bool + Sync);

#[derive(Clone, Copy)]
pub struct Request<'a> {
    pub columns: &'a [&'a str],
    pub choice: Option<Choice<'a>>,
    /// The position of the first row that is wanted.
    pub from: u64,
    /// The piece of each row of the table, and the piece that is wanted.
    pub piece: Option<(&'a [u16], u16)>,
    /// Whether to decode the columns that are not the format's too. It cannot go with a choice of rows.
    pub with_other_columns: bool,
}

impl<'a> Request<'a> {
    /// For some columns of all rows.
    pub fn of(columns: &'a [&'a str]) -> Self {
        Self { columns, choice: None, from: 0, piece: None, with_other_columns: false }
    }
}

pub struct Scan<'a> {
    pub source: &'a Source,
    request: Request<'a>,
    /// The rows of the table's files before this one.
    offset: u64,
    decoded_bytes: AtomicU64,
}

impl<'a> Scan<'a> {
    pub fn new(source: &'a Source, offset: u64, request: Request<'a>) -> Self {
        Self { source, request, offset, decoded_bytes: AtomicU64::new(0) }
    }

    fn charge(&self, bytes: u64) -> Result<(), Problem> {
        self.source.expansion.bytes.check(self.decoded_bytes.fetch_add(bytes, Ordering::Relaxed) + bytes)
    }

    /// Which of some rows of the table are wanted, by their position and their piece; `None` if all are.
    fn wanted(&self, rows: Range<u64>) -> Option<Bitmap> {
        let Request { from, piece, .. } = self.request;
        let is_owned = |row: u64| piece.is_none_or(|(owners, piece)| owners.get(row as usize) == Some(&piece));
        (piece.is_some() || rows.start < from).then(|| rows.map(|row| row >= from && is_owned(row)).collect())
    }

    /// Hands a part's tables to `emit`, each with the number of rows that it was chosen from.
    pub fn read(&self, part: &Part, mut emit: impl FnMut(Table, u64) -> bool) -> Result<(), Problem> {
        let Request { columns, choice, with_other_columns, .. } = self.request;
        let mut position = self.offset + part.position;
        if self.wanted(position..position + part.rows).is_some_and(|wanted| wanted.set_bits() == 0) {
            return Ok(());
        }
        let frame;
        let (file, groups) = match &part.contents {
            Contents::Group(file, group) => (&**file, *group..group + 1),
            Contents::Frame(store) => {
                frame = Parquet::open(store.clone(), None)?;
                (&frame, 0..frame.groups())
            }
        };
        for number in groups {
            let group = file.group(number, columns)?;
            self.charge(group.unpacked_bytes)?;
            let others = with_other_columns.then(|| file.other_columns(number, |bytes| self.charge(bytes)));
            let others = others.transpose()?.unwrap_or_default();
            for slice in group.slices() {
                let chosen = |choice: Choice| -> Result<Bitmap, Problem> {
                    let keys = Table::new(&group.decode(&[column::STEP, column::KIND], &slice, None)?, position)?;
                    Ok((0..slice.len())
                        .map(|row| keys.key(row).is_some_and(|(step, kind)| choice(step, kind)))
                        .collect())
                };
                let masks = [choice.map(chosen).transpose()?, self.wanted(position..position + slice.len() as u64)];
                let mask = masks.into_iter().flatten().reduce(|left, right| &left & &right);
                let mut table = match mask.filter(|mask| mask.unset_bits() > 0) {
                    Some(mask) if mask.set_bits() == 0 => Table::new(&[], position)?,
                    mask => Table::new(&group.decode(columns, &slice, mask.as_ref())?, position)?,
                };
                table.others = others.iter().map(|other| other.sliced(&slice)).collect();
                self.charge(table.repeated_bytes())?;
                position += slice.len() as u64;
                if !emit(table, slice.len() as u64) {
                    return Ok(());
                }
            }
        }
        Ok(())
    }
}
