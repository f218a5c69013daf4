//! Decodes a Parquet file's row groups with polars, once the sizes and offsets that they claim are checked.

use std::io::Cursor;
use std::ops::Range;

use polars::prelude::{ArrowDataType, ArrowField, DataType, NamedFrom, PolarsResult, Series};
use polars_arrow::array::{Array, Utf8ViewArray};
use polars_arrow::bitmap::Bitmap;
use polars_arrow::compute::concatenate::concatenate;
use polars_buffer::Buffer;
use polars_parquet::parquet::read::deserialize_metadata;
use polars_parquet::read::schema::{infer_schema, parquet_to_arrow_schema};
use polars_parquet::read::{
    BasicDecompressor, ColumnChunkMetadata, FileMetadata, Filter, PageReader, ParquetType, column_iter_to_arrays,
};
use polars_parquet_format::PageHeader;
use polars_parquet_format::thrift::protocol::TCompactInputProtocol;
use traintape_schemas::{column, seal};

use super::partitions::{FolderColumn, Partition};
use super::source::Location;
use super::store::Store;
use super::table::Table;
use super::verbatim::{OtherColumn, OtherField};
use super::{Problem, limits, thrift};
use crate::support::guard;

/// The rows that are decoded at once. It grows with the pages, since a page is unpacked for each slice of it.
const SLICE_ROWS: Range<usize> = 1 << 17..1 << 20;
/// A header may hold the page's least and greatest value.
const PAGE_HEADER_BYTES: usize = 64 << 20;

/// polars answers some damage with an error and some with a panic.
pub fn decoded<T>(decode: impl FnOnce() -> PolarsResult<T>) -> Result<T, Problem> {
    guard::caught(decode).and_then(Result::ok).ok_or_else(|| Problem::damaged("it cannot be decoded"))
}

pub struct Parquet {
    store: Store,
    metadata: FileMetadata,
    /// The format's columns that it has, in a type that can stand for the format's.
    fields: Vec<(&'static str, ArrowField)>,
    pub partition: Partition,
}

/// Key-value metadata is passed over, as it may be stale.
fn fields(metadata: &FileMetadata) -> Vec<(&'static str, ArrowField)> {
    let field = |name: &'static str| {
        let found = metadata.schema().fields().iter().find(|field| field.name() == name)?;
        matches!(found, ParquetType::PrimitiveType(_)).then_some(())?;
        let field = parquet_to_arrow_schema(std::slice::from_ref(found)).into_iter().next()?.1;
        use ArrowDataType::*;
        let is_number = matches!(field.dtype, Int8 | Int16 | Int32 | Int64 | UInt8 | UInt16 | UInt32 | UInt64);
        let is_usable =
            is_number || matches!(field.dtype, Float32 | Float64 | Utf8View | BinaryView | Null | FixedSizeBinary(8));
        // Narrow integers are stored as 32 bits, and this build of polars has no series of them.
        let dtype = if matches!(field.dtype, Int8 | Int16 | UInt8 | UInt16) { Int32 } else { field.dtype };
        is_usable.then(|| (name, ArrowField::new(name.into(), dtype, field.is_nullable)))
    };
    column::ALL.into_iter().filter_map(field).collect()
}

/// Some writers give a dictionary's offset as 0 where they mean none.
fn byte_range(chunk: &ColumnChunkMetadata) -> Range<u64> {
    let start = chunk.dictionary_page_offset().filter(|offset| *offset != 0).unwrap_or(chunk.data_page_offset()) as u64;
    start..start.saturating_add(chunk.compressed_size() as u64)
}

/// A partition's value for some rows. pandas makes floats of integers that may be null, so `3.0` is a step too.
fn repeated(constant: &FolderColumn, rows: usize) -> Option<(&'static str, Series)> {
    let (name, text) = (column::ALL.into_iter().find(|name| *name == constant.column)?, constant.value.as_deref()?);
    let one = match Table::dtype(name)? {
        DataType::String => Series::new(name.into(), [text]),
        _ => Series::new(name.into(), [text.parse::<f64>().ok().filter(|number| !number.is_nan())?]),
    };
    Some((name, one.new_from_index(0, rows)))
}

fn pages(bytes: &Buffer<u8>, chunk: &ColumnChunkMetadata) -> BasicDecompressor {
    BasicDecompressor::new(PageReader::new(Cursor::new(bytes.clone()), chunk, Vec::new(), usize::MAX), Vec::new())
}

pub fn footer_range(store: &Store) -> Result<Range<u64>, Problem> {
    let footer = seal::footer_range(&mut store.clone())?.ok_or(Problem::CutOff("Parquet footer"))?;
    limits::FOOTER_BYTES.check(footer.end - footer.start).map(|()| footer)
}

impl Parquet {
    /// A journal's frame has no `location`.
    pub fn open(store: Store, location: Option<&Location>) -> Result<Self, Problem> {
        let footer = thrift::check_footer(&store.bytes(footer_range(&store)?)?)?;
        let metadata = decoded(|| Ok(deserialize_metadata(Buffer::from_vec(footer))?))?;
        let has_column = |name: &str| metadata.schema().fields().iter().any(|field| field.name() == name);
        let partition = location.map(|at| Partition::of(&at.path, at.given, has_column)).unwrap_or_default();
        let file = Self { fields: decoded(|| Ok(fields(&metadata)))?, store, metadata, partition };
        if let Some(lacking) = column::REQUIRED.into_iter().find(|name| !file.columns().any(|own| own == *name)) {
            return Err(Problem::LacksColumn(lacking));
        }
        for group in 0..file.groups() {
            limits::GROUP_ROWS.check(file.rows(group))?;
            let sizes = file.byte_ranges(group).map(|bytes| bytes.end - bytes.start);
            limits::GROUP_BYTES.check(sizes.fold(0, u64::saturating_add))?;
        }
        if (0..file.groups()).map(|group| file.rows(group)).sum::<u64>() != file.metadata.num_rows as u64 {
            return Err(Problem::damaged("the row counts in its footer do not add up"));
        }
        Ok(file)
    }

    pub fn is_from_the_recorder(&self) -> bool {
        self.metadata.created_by.as_ref().is_some_and(|writer| writer.starts_with("traintape "))
    }

    pub fn columns(&self) -> impl Iterator<Item = &'static str> {
        let is_constant = |name: &&str| self.partition.constants.iter().any(|constant| constant.column == *name);
        self.fields.iter().map(|(name, _)| *name).chain(column::ALL.into_iter().filter(is_constant))
    }

    pub fn groups(&self) -> usize {
        self.metadata.row_groups.len()
    }

    pub fn rows(&self, group: usize) -> u64 {
        self.metadata.row_groups[group].num_rows() as u64
    }

    fn chunks(&self, group: usize) -> impl Iterator<Item = (&'static str, &ArrowField, &ColumnChunkMetadata)> {
        let group = &self.metadata.row_groups[group];
        self.fields
            .iter()
            .filter_map(|(name, field)| Some((*name, field, group.columns_under_root_iter(name)?.next()?)))
    }

    /// Where a row group's columns of the format lie.
    pub fn byte_ranges(&self, group: usize) -> impl Iterator<Item = Range<u64>> {
        self.chunks(group).map(|(.., chunk)| byte_range(chunk))
    }

    /// Reads and checks those of `columns` that the file has.
    pub fn group(&self, group: usize, columns: &[&str]) -> Result<Group<'_>, Problem> {
        let rows = self.rows(group) as usize;
        let mut read = Group::new(rows);
        read.constants.extend(self.partition.constants.iter().filter(|own| columns.contains(&own.column.as_str())));
        for (name, field, metadata) in self.chunks(group).filter(|(name, ..)| rows > 0 && columns.contains(name)) {
            if metadata.num_values() != rows as i64 {
                return Err(Problem::damaged("a column has more or fewer values than there are rows"));
            }
            let bytes = Buffer::from_vec(self.store.bytes(byte_range(metadata))?);
            read.check_pages(&bytes)?;
            read.chunks.push(Chunk { name, field, metadata, bytes });
        }
        Ok(read)
    }

    /// Its columns beyond the format's.
    pub fn other_fields(&self) -> Vec<OtherField> {
        let hints = decoded(|| infer_schema(&self.metadata)).unwrap_or_default();
        let stored = self.metadata.schema().fields().iter();
        let stored = stored.filter(|stored| self.fields.iter().all(|(name, _)| *name != stored.name()));
        let constants = self.partition.constants.iter().filter(|constant| !constant.is_of_the_format());
        let stored = stored.map(|stored| OtherField::of(stored, hints.get(stored.name())));
        stored.chain(constants.map(|constant| OtherField::of_text(&constant.column))).collect()
    }

    fn other_column(
        &self,
        group: usize,
        field: &ArrowField,
        charge: impl Fn(u64) -> Result<(), Problem>,
    ) -> Result<Box<dyn Array>, Problem> {
        let rows = self.rows(group) as usize;
        if let Some(constant) = self.partition.constants.iter().find(|constant| constant.column == field.name.as_str())
        {
            return Ok(Utf8ViewArray::from_slice(vec![constant.value.as_deref(); rows]).boxed());
        }
        let (mut leaves, mut types) = (Vec::new(), Vec::new());
        for chunk in self.metadata.row_groups[group].columns_under_root_iter(&field.name).into_iter().flatten() {
            limits::GROUP_BYTES.check(chunk.compressed_size())?;
            let bytes = Buffer::from_vec(self.store.bytes(byte_range(chunk))?);
            let mut values = Group::new(chunk.num_values() as usize);
            values.check_pages(&bytes)?;
            charge(values.unpacked_bytes)?;
            leaves.push(pages(&bytes, chunk));
            types.push(&chunk.descriptor().descriptor.primitive_type);
        }
        let values = decoded(|| {
            let (arrays, _) = column_iter_to_arrays(leaves, types, field.clone(), Some(Filter::Range(0..rows)))?;
            concatenate(&arrays.iter().map(AsRef::as_ref).collect::<Vec<_>>())
        })?;
        if values.len() == rows { Ok(values) } else { Err(Problem::damaged("a page has too few values")) }
    }

    /// Decodes a row group's columns beyond the format's. `charge` is told how far they expand.
    pub fn other_columns(
        &self,
        group: usize,
        charge: impl Fn(u64) -> Result<(), Problem>,
    ) -> Result<Vec<OtherColumn>, Problem> {
        let decode = |OtherField { field, .. }| match self.other_column(group, &field, &charge) {
            Err(Problem::Damaged(_)) => Ok(OtherColumn { name: field.name.to_string(), values: None }),
            values => Ok(OtherColumn { name: field.name.to_string(), values: Some(values?) }),
        };
        self.other_fields().into_iter().map(decode).collect()
    }
}

/// One column of a row group.
struct Chunk<'a> {
    name: &'static str,
    field: &'a ArrowField,
    metadata: &'a ColumnChunkMetadata,
    bytes: Buffer<u8>,
}

pub struct Group<'a> {
    rows: usize,
    slice_rows: usize,
    pub unpacked_bytes: u64,
    chunks: Vec<Chunk<'a>>,
    constants: Vec<&'a FolderColumn>,
}

impl Group<'_> {
    fn new(rows: usize) -> Self {
        Self { rows, slice_rows: SLICE_ROWS.start, unpacked_bytes: 0, chunks: Vec::new(), constants: Vec::new() }
    }

    fn check_pages(&mut self, mut rest: &[u8]) -> Result<(), Problem> {
        let malformed = || Problem::damaged("a page is malformed");
        let count = |claimed: i32| usize::try_from(claimed).map_err(|_| malformed());
        let mut rows_left = self.rows;
        while rows_left > 0 {
            let header =
                PageHeader::read_from_in_protocol(&mut TCompactInputProtocol::new(&mut rest, PAGE_HEADER_BYTES));
            let header = header.map_err(|_| malformed())?;
            let page = rest.split_off(..count(header.compressed_page_size)?).ok_or_else(malformed)?;
            if header.crc.is_some_and(|crc| crc as u32 != crc32fast::hash(page)) {
                return Err(Problem::damaged("a page fails its checksum"));
            }
            let size = count(header.uncompressed_page_size)?;
            limits::PAGE_BYTES.check(size)?;
            self.unpacked_bytes += size.max(page.len()) as u64;
            let rows = match (header.dictionary_page_header, header.data_page_header, header.data_page_header_v2) {
                (Some(dictionary), None, None) if count(dictionary.num_values)? <= size => 0,
                (None, Some(data), None) => count(data.num_values)?,
                (None, None, Some(data)) => count(data.num_values)?,
                _ => return Err(malformed()),
            };
            rows_left = rows_left.checked_sub(rows).ok_or_else(malformed)?;
            self.slice_rows = self.slice_rows.max(rows.min(SLICE_ROWS.end));
        }
        Ok(())
    }

    pub fn slices(&self) -> impl Iterator<Item = Range<usize>> {
        (0..self.rows).step_by(self.slice_rows).map(|start| start..self.rows.min(start + self.slice_rows))
    }

    /// Those of `columns` that were read, for a slice, or for its rows that are set in `mask`.
    pub fn decode(
        &self,
        columns: &[&str],
        slice: &Range<usize>,
        mask: Option<&Bitmap>,
    ) -> Result<Vec<(&'static str, Series)>, Problem> {
        let filter = mask.map_or(Filter::Range(slice.clone()), |mask| {
            let mut whole = polars_arrow::bitmap::BitmapBuilder::with_capacity(self.rows);
            whole.extend_constant(slice.start, false);
            whole.extend_from_bitmap(mask);
            whole.extend_constant(self.rows - slice.end, false);
            Filter::Mask(whole.freeze())
        });
        let decode = |chunk: &Chunk| {
            let series = decoded(|| {
                let (arrays, _) = column_iter_to_arrays(
                    vec![pages(&chunk.bytes, chunk.metadata)],
                    vec![&chunk.metadata.descriptor().descriptor.primitive_type],
                    chunk.field.clone(),
                    Some(filter.clone()),
                )?;
                Series::try_from((chunk.field, arrays))
            })?;
            let is_whole = series.len() == filter.num_rows(self.rows);
            is_whole.then_some((chunk.name, series)).ok_or_else(|| Problem::damaged("a page has too few values"))
        };
        let constants = self.constants.iter().filter(|constant| columns.contains(&constant.column.as_str()));
        let constants = constants.filter_map(|constant| repeated(constant, filter.num_rows(self.rows)));
        self.chunks.iter().filter(|chunk| columns.contains(&chunk.name)).map(decode).chain(constants.map(Ok)).collect()
    }
}
