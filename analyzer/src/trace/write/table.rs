//! Writes tables that were read verbatim as one sealed Parquet file, with the user's own columns too.

use std::collections::BTreeSet;
use std::fs::File;

use anyhow::{Context, Result};
use polars::prelude::{ArrowDataType, ArrowField, ArrowSchema, CompatLevel};
use polars_arrow::array::{Array, PrimitiveArray, new_null_array};
use polars_arrow::compute::concatenate::concatenate;
use polars_arrow::record_batch::RecordBatchT;
use polars_parquet::write::{
    CompressionOptions, FileWriter, KeyValue, SchemaDescriptor, StatisticsOptions, Version, WriteOptions,
    get_dtype_encoding, row_group_iter, schema_to_metadata_key, to_parquet_type,
};
use traintape_schemas::column;
use traintape_schemas::seal::Sealer;

use crate::support::guard;
use crate::trace::{Table, Traces};

const GROUP_ROWS: usize = 1 << 17;
/// The format stores these in 32 bits, and a [`Table`] reads all integers as 64.
const NARROW: [&str; 4] = [column::RANK, column::BACKWARD, column::CALL, column::INDEX];

pub struct TableCopy<'a> {
    writer: FileWriter<Sealer<&'a mut File>>,
    /// How many of the columns, from the first, are the format's.
    format_columns: usize,
    /// By column.
    waiting: Vec<Vec<Box<dyn Array>>>,
    waiting_rows: usize,
    /// The user's columns that lost values: they cannot be decoded, or their type differs from file to file.
    incomplete: BTreeSet<String>,
}

fn format_field(name: &str) -> Option<ArrowField> {
    let dtype = Table::dtype(name)?.to_arrow(CompatLevel::newest());
    Some(ArrowField::new(name.into(), if NARROW.contains(&name) { ArrowDataType::Int32 } else { dtype }, true))
}

fn format_values(table: &Table, name: &str) -> Option<Box<dyn Array>> {
    let values = table.array(name)?;
    match values.as_any().downcast_ref::<PrimitiveArray<i64>>().filter(|_| NARROW.contains(&name)) {
        Some(wide) => Some(wide.iter().map(|value| i32::try_from(*value?).ok()).collect::<PrimitiveArray<_>>().boxed()),
        None => Some(values.to_boxed()),
    }
}

/// For the footer, if Parquet's own types do not say all. Many tools cannot take the views that polars reads text as.
fn arrow_schema(schema: &ArrowSchema) -> Option<KeyValue> {
    use ArrowDataType::*;
    let without_views = |field: &ArrowField| {
        let dtype = match &field.dtype {
            Utf8View => Utf8,
            BinaryView => Binary,
            other => other.clone(),
        };
        (field.name.clone(), ArrowField::new(field.name.clone(), dtype, true))
    };
    let is_needed = schema.iter_values().any(|field| matches!(field.dtype, Duration(_) | Timestamp(_, Some(_))));
    is_needed.then(|| schema_to_metadata_key(&schema.iter_values().map(without_views).collect()))
}

impl<'a> TableCopy<'a> {
    /// A column that the `originals` lack stays out, or its counts would read as zeros. The notes need `detail`.
    pub fn new(file: &'a mut File, originals: &Traces) -> Result<Self> {
        let is_wanted = |name: &&str| *name == column::DETAIL || originals.files.iter().any(|own| own.has_column(name));
        let mut fields: Vec<_> = column::ALL.into_iter().filter(is_wanted).filter_map(format_field).collect();
        let (format_columns, mut incomplete) = (fields.len(), BTreeSet::new());
        let mut types = fields.iter().map(to_parquet_type).collect::<Result<Vec<_>, _>>()?;
        for other in originals.other_fields() {
            let field = ArrowField::new(other.field.name, other.field.dtype, true);
            match other.stored.or_else(|| guard::caught(|| to_parquet_type(&field).ok())?) {
                Some(stored) if fields.iter().all(|known| known.name != field.name) => {
                    fields.push(field);
                    types.push(stored);
                }
                _ => _ = incomplete.insert(field.name.to_string()),
            }
        }
        let waiting = fields.iter().map(|_| Vec::new()).collect();
        let schema = ArrowSchema::from_iter(fields.into_iter().map(|field| (field.name.clone(), field)));
        let (statistics, compression) = (StatisticsOptions::empty(), CompressionOptions::Zstd(None));
        let options = WriteOptions { statistics, version: Version::V1, compression, data_page_size: None };
        let writer = FileWriter::new_with_parquet_schema(
            Sealer::new(file),
            schema,
            SchemaDescriptor::new("schema".into(), types),
            options,
        );
        Ok(Self { writer, format_columns, waiting, waiting_rows: 0, incomplete })
    }

    pub fn push(&mut self, mut table: Table) -> Result<()> {
        let mut others = std::mem::take(&mut table.others);
        for (at, (field, waiting)) in self.writer.schema().iter_values().zip(&mut self.waiting).enumerate() {
            let fitting = others.iter().position(|other| {
                other.name == field.name.as_str()
                    && other.values.as_ref().is_some_and(|own| *own.dtype() == field.dtype)
            });
            let values = match fitting {
                _ if at < self.format_columns => format_values(&table, &field.name),
                Some(position) => others.swap_remove(position).values,
                None => None,
            };
            waiting.push(values.unwrap_or_else(|| new_null_array(field.dtype.clone(), table.len())));
        }
        others.retain(|other| other.values.as_ref().is_none_or(|values| values.null_count() < values.len()));
        self.incomplete.extend(others.into_iter().map(|other| other.name));
        self.waiting_rows += table.len();
        if self.waiting_rows >= GROUP_ROWS { self.flush() } else { Ok(()) }
    }

    fn flush(&mut self) -> Result<()> {
        let rows = std::mem::take(&mut self.waiting_rows);
        if rows == 0 {
            return Ok(());
        }
        let joined = |slices: &mut Vec<Box<dyn Array>>| {
            concatenate(&std::mem::take(slices).iter().map(AsRef::as_ref).collect::<Vec<_>>())
        };
        let arrays = self.waiting.iter_mut().map(joined).collect::<Result<Vec<_>, _>>()?;
        let schema = self.writer.schema().clone();
        let encodings: Vec<_> = schema.iter_values().map(|field| get_dtype_encoding(&field.dtype)).collect();
        let (batch, fields) =
            (RecordBatchT::try_new(rows, schema.into(), arrays)?, self.writer.parquet_schema().fields());
        let group = row_group_iter(batch, encodings.into(), fields.to_vec(), self.writer.options());
        Ok(guard::caught(|| self.writer.write(rows as u64, group)).context("a column's type cannot be written")??)
    }

    /// Returns the user's columns that lost values.
    pub fn finish(mut self) -> Result<Vec<String>> {
        self.flush()?;
        self.writer.end(Some(Vec::from_iter(arrow_schema(self.writer.schema()))))?;
        self.writer.into_inner().seal()?;
        Ok(self.incomplete.into_iter().collect())
    }
}
