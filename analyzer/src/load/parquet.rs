//! Decodes a Parquet file's row groups with polars, once the sizes and offsets that they claim are checked.

use std::io::Cursor;
use std::ops::Range;

use polars::prelude::{ArrowDataType, ArrowField, PolarsResult, Series};
use polars_arrow::bitmap::Bitmap;
use polars_buffer::Buffer;
use polars_parquet::parquet::read::deserialize_metadata;
use polars_parquet::read::schema::parquet_to_arrow_schema;
use polars_parquet::read::{
    BasicDecompressor, ColumnChunkMetadata, FileMetadata, Filter, PageReader, ParquetType, column_iter_to_arrays,
};
use polars_parquet_format::PageHeader;
use polars_parquet_format::thrift::protocol::TCompactInputProtocol;
use traintape_schemas::{column, seal};

use super::store::Store;
use super::{Problem, limits, thrift};
use crate::guard;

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

pub fn footer_range(store: &Store) -> Result<Range<u64>, Problem> {
    let footer = seal::footer_range(&mut store.clone())?.ok_or(Problem::CutOff("Parquet footer"))?;
    limits::FOOTER_BYTES.check(footer.end - footer.start).map(|()| footer)
}

impl Parquet {
    pub fn open(store: Store) -> Result<Self, Problem> {
        let footer = store.bytes(footer_range(&store)?)?;
        thrift::check_footer(&footer)?;
        let metadata = decoded(|| Ok(deserialize_metadata(Buffer::from_vec(footer))?))?;
        let file = Self { fields: decoded(|| Ok(fields(&metadata)))?, store, metadata };
        if let Some(lacking) = column::REQUIRED.into_iter().find(|name| !file.columns().any(|own| own == *name)) {
            return Err(Problem::LacksColumn(lacking));
        }
        for group in 0..file.groups() {
            limits::GROUP_ROWS.check(file.rows(group))?;
            let sizes = file.byte_ranges(group).map(|bytes| bytes.end - bytes.start);
            limits::GROUP_BYTES.check(sizes.fold(0, u64::saturating_add))?;
        }
        if (0..file.groups()).map(|group| file.rows(group)).sum::<u64>() != file.metadata.num_rows as u64 {
            return Err(Problem::damaged("its footer disagrees with itself on the number of rows"));
        }
        Ok(file)
    }

    pub fn is_from_the_recorder(&self) -> bool {
        self.metadata.created_by.as_ref().is_some_and(|writer| writer.starts_with("traintape "))
    }

    pub fn columns(&self) -> impl Iterator<Item = &'static str> {
        self.fields.iter().map(|(name, _)| *name)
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
        self.chunks(group).map(|(.., chunk)| chunk.byte_range())
    }

    /// Reads and checks those of `columns` that the file has.
    pub fn group(&self, group: usize, columns: &[&str]) -> Result<Group<'_>, Problem> {
        let rows = self.rows(group) as usize;
        let mut read = Group { rows, slice_rows: SLICE_ROWS.start, unpacked_bytes: 0, chunks: Vec::new() };
        for (name, field, metadata) in self.chunks(group).filter(|(name, ..)| rows > 0 && columns.contains(name)) {
            if metadata.num_values() != rows as i64 {
                return Err(Problem::damaged("a column has more or fewer values than there are rows"));
            }
            let bytes = Buffer::from_vec(self.store.bytes(metadata.byte_range())?);
            read.check_pages(&bytes)?;
            read.chunks.push(Chunk { name, field, metadata, bytes });
        }
        Ok(read)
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
}

impl Group<'_> {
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
                let pages = PageReader::new(Cursor::new(chunk.bytes.clone()), chunk.metadata, Vec::new(), usize::MAX);
                let (arrays, _) = column_iter_to_arrays(
                    vec![BasicDecompressor::new(pages, Vec::new())],
                    vec![&chunk.metadata.descriptor().descriptor.primitive_type],
                    chunk.field.clone(),
                    Some(filter.clone()),
                )?;
                Series::try_from((chunk.field, arrays))
            })?;
            let is_whole = series.len() == filter.num_rows(self.rows);
            is_whole.then_some((chunk.name, series)).ok_or_else(|| Problem::damaged("a page lacks values"))
        };
        self.chunks.iter().filter(|chunk| columns.contains(&chunk.name)).map(decode).collect()
    }
}
