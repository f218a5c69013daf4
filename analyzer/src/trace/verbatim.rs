//! A run's tables with all that they hold, also the columns and the kinds of rows that this version does not know.

use std::fs::File;
use std::ops::Range;
use std::sync::Arc;

use polars::prelude::{ArrowDataType, ArrowField, ArrowTimeUnit};
use polars_arrow::array::Array;
use polars_parquet::parquet::schema::Repetition;
use polars_parquet::parquet::schema::types::{ParquetType, PhysicalType};
use polars_parquet::read::schema::parquet_to_arrow_schema;
use traintape_schemas::column;
use traintape_schemas::seal::{self, Verdict};

use super::parquet::{self, Parquet};
use super::parts::{Contents, Lost};
use super::scan::Request;
use super::store::Store;
use super::table::Table;
use super::{Error, Trace, Traces};
use crate::support::progress::Progress;

/// The type of a column that is not the format's.
pub struct OtherField {
    pub field: ArrowField,
    /// For values that are copied as plain bytes, what they mean: a UUID, JSON, a half or a long decimal.
    pub stored: Option<ParquetType>,
}

impl OtherField {
    pub(super) fn of_text(name: &str) -> Self {
        Self { field: ArrowField::new(name.into(), ArrowDataType::Utf8View, true), stored: None }
    }

    /// Only the `hint` from a file's Arrow schema tells a duration from a number, or a time's zone.
    pub(super) fn of(stored: &ParquetType, hint: Option<&ArrowField>) -> Self {
        use ArrowDataType::*;
        let plain = parquet::decoded(|| Ok(parquet_to_arrow_schema(std::slice::from_ref(stored))));
        let plain = plain.ok().and_then(|schema| schema.into_iter().next()).map_or(Null, |(_, field)| field.dtype);
        let dtype = match (hint.map(|hint| &hint.dtype), plain) {
            // Parquet has no seconds, and stores those as milliseconds.
            (Some(Timestamp(ArrowTimeUnit::Second, zone)), Timestamp(unit, _)) => Timestamp(unit, zone.clone()),
            (Some(hinted @ (Duration(_) | Timestamp(..) | Null)), _) => hinted.clone(),
            (_, plain) => plain,
        };
        let is_nullable = stored.get_field_info().repetition != Repetition::Required;
        let field = |dtype| ArrowField::new(stored.name().into(), dtype, is_nullable);
        let ParquetType::PrimitiveType(mut primitive) = stored.clone() else {
            return Self { field: field(dtype), stored: None };
        };
        let bytes = match (primitive.physical_type, &dtype) {
            (
                PhysicalType::FixedLenByteArray(size),
                FixedSizeBinary(_) | Float16 | Decimal(39.., _) | Decimal256(..),
            ) => FixedSizeBinary(size),
            (PhysicalType::ByteArray, BinaryView) => BinaryView,
            _ => return Self { field: field(dtype), stored: None },
        };
        primitive.field_info.repetition = Repetition::Optional;
        Self { field: field(bytes), stored: Some(ParquetType::PrimitiveType(primitive)) }
    }
}

/// The values of such a column.
#[derive(Clone)]
pub struct OtherColumn {
    pub name: String,
    /// `None` if they cannot be decoded.
    pub values: Option<Box<dyn Array>>,
}

impl OtherColumn {
    pub fn sliced(&self, rows: &Range<usize>) -> Self {
        let values = self.values.as_ref().map(|values| values.sliced(rows.start, rows.len()));
        Self { name: self.name.clone(), values }
    }
}

/// Only `recover` seals a file that the recorder's own encoder did not write.
pub fn is_a_recovered_copy(file: File) -> bool {
    let check = || -> Option<bool> {
        let store = Store::new(file).ok()?;
        let verdict = seal::verify(&mut store.clone(), parquet::footer_range(&store).ok()?).ok()?;
        Some(verdict != Verdict::Unsealed && !Parquet::open(store, None).ok()?.is_from_the_recorder())
    };
    check().unwrap_or(false)
}

impl Traces {
    /// One trace for each table, though that may hold several pieces.
    fn tables(&self) -> impl Iterator<Item = &Trace> {
        let is_first = |(at, trace): &(usize, &Trace)| {
            self.files[..*at].iter().all(|earlier| !Arc::ptr_eq(&earlier.sources, &trace.sources))
        };
        self.files.iter().enumerate().filter(is_first).map(|(_, trace)| trace)
    }

    /// Whether its pieces could still be told apart if they were in one table.
    pub fn fits_one_table(&self) -> bool {
        let has_starts = |trace: &Trace| trace.outline.ranks.values().all(|own| !own.starts.is_empty());
        self.files.iter().all(|trace| trace.ends.is_empty()) || self.files.iter().all(has_starts)
    }

    /// The columns beyond the format's, each with the type that the first file with values in it has.
    pub fn other_fields(&self) -> Vec<OtherField> {
        let mut fields: Vec<OtherField> = Vec::new();
        for source in self.tables().flat_map(|trace| trace.sources.iter()) {
            let own = match source.parts.sound.first().map(|part| &part.contents) {
                Some(Contents::Group(file, _)) => file.other_fields(),
                Some(Contents::Frame(store)) => {
                    Parquet::open(store.clone(), None).map(|frame| frame.other_fields()).unwrap_or_default()
                }
                None => Vec::new(),
            };
            for other in own {
                match fields.iter_mut().find(|known| known.field.name == other.field.name) {
                    Some(known) if known.field.dtype == ArrowDataType::Null => *known = other,
                    Some(_) => {}
                    None => fields.push(other),
                }
            }
        }
        fields
    }

    /// Visits every sound row, in the order in which they are stored.
    pub fn read_verbatim<E: From<Error>>(&self, mut visit: impl FnMut(Table) -> Result<(), E>) -> Result<Lost, E> {
        let request = Request { with_other_columns: true, ..Request::of(&column::ALL) };
        let (mut lost, progress) = (Lost::default(), Progress::new("reading", self.rows()));
        for trace in self.tables() {
            let mut undecodable = Lost::default();
            trace.read(request, &mut undecodable, &progress, |table| table, &mut visit)?;
            lost.add(&trace.lost(undecodable));
        }
        Ok(lost)
    }
}
