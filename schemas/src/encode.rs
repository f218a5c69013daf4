//! Rows as Arrow arrays, and how Parquet stores them.

use std::sync::Arc;

use arrow_array::{ArrayRef, BinaryArray, Float64Array, Int32Array, Int64Array, RecordBatch, StringArray};
use arrow_schema::ArrowError;
use parquet::arrow::arrow_writer::ArrowWriterOptions;
use parquet::basic::{Compression, Encoding, ZstdLevel};
use parquet::file::properties::{EnabledStatistics, WriterProperties, WriterPropertiesBuilder};

use crate::privacy::Precision;
use crate::row::as_stored;
use crate::{Kind, Row, Stats, column};

/// Large enough to compress well, small enough to bound the writer's and a reader's memory.
pub(crate) const ROW_GROUP_ROWS: usize = 1 << 17;

const STATISTICS: [&str; 6] = [column::L2, column::MEAN, column::STD, column::MIN, column::MAX, column::MEAN_ABS];

/// One run's and rank's rows, with all columns.
pub fn record_batch(run: &str, rank: u32, rows: &[Row]) -> Result<RecordBatch, ArrowError> {
    let long = |get: &dyn Fn(&Row) -> Option<u64>| -> ArrayRef {
        Arc::new(rows.iter().map(|row| get(row).map(|number| number as i64)).collect::<Int64Array>())
    };
    let short = |get: &dyn Fn(&Row) -> Option<u32>| -> ArrayRef {
        Arc::new(rows.iter().map(|row| get(row).map(|number| number as i32)).collect::<Int32Array>())
    };
    let text = |get: fn(&Row) -> Option<&str>| -> ArrayRef { Arc::new(rows.iter().map(get).collect::<StringArray>()) };
    let float =
        |get: &dyn Fn(&Row) -> Option<f64>| -> ArrayRef { Arc::new(rows.iter().map(get).collect::<Float64Array>()) };
    let binary = |get: fn(&Row) -> Option<&[u64]>| -> ArrayRef {
        let bytes = |words: &[u64]| words.iter().flat_map(|word| word.to_le_bytes()).collect::<Vec<_>>();
        Arc::new(rows.iter().map(|row| get(row).map(bytes)).collect::<BinaryArray>())
    };
    let told = |row: &Row| row.stats.filter(|_| row.precision != Precision::Withheld);
    let finite = |row: &Row| told(row).filter(|stats| stats.finite_count() > 0);
    // A number that has been rounded to two digits is stored so that it prints as two.
    let statistic = |get: fn(&Stats) -> f64, rounded_from: Precision| {
        let stored = |row: &Row, value| if row.precision < rounded_from { as_stored(value) } else { value };
        float(&|row| finite(row).map(|stats| stored(row, get(&stats))))
    };
    let count = |get: fn(&Stats) -> u64| long(&|row| row.stats.as_ref().map(get));

    let columns = [
        (column::RUN, Arc::new(StringArray::from_iter_values(rows.iter().map(|_| run))) as ArrayRef),
        (column::RANK, short(&|_| Some(rank))),
        (column::STEP, long(&|row| Some(row.step))),
        (column::ORDER, long(&|row| Some(row.order))),
        (column::PASS, long(&|row| row.pass)),
        (column::PHASE, text(|row| row.phase.map(Into::into))),
        (column::BACKWARD, short(&|row| row.backward)),
        (column::OPTIMIZER, text(|row| row.optimizer.as_deref())),
        (column::KIND, text(|row| Some(row.kind.into()))),
        (column::NAME, text(|row| Some(&row.name))),
        (column::ROLE, text(|row| row.role.map(Into::into))),
        (column::CALL, short(&|row| row.call)),
        (column::INDEX, short(&|row| row.index)),
        (column::L2, statistic(|stats| stats.l2, Precision::Rounded)),
        (column::MEAN, statistic(|stats| stats.mean, Precision::Rounded)),
        (column::STD, statistic(|stats| stats.std, Precision::Rounded)),
        (column::MIN, statistic(|stats| stats.min, Precision::RoundedExtremes)),
        (column::MAX, statistic(|stats| stats.max, Precision::RoundedExtremes)),
        (
            column::MEAN_ABS,
            float(&|row| finite(row).filter(|_| row.kind == Kind::Update).map(|stats| as_stored(stats.mean_abs))),
        ),
        (column::NUMEL, count(|stats| stats.numel)),
        (column::NAN_COUNT, count(|stats| stats.nan_count)),
        (column::INF_COUNT, count(|stats| stats.inf_count)),
        (column::ZERO_COUNT, long(&|row| told(row).map(|stats| stats.zero_count))),
        (column::VALUE, float(&|row| row.value)),
        (column::FINGERPRINT, binary(|row| row.fingerprint.as_ref().map(std::slice::from_ref))),
        (column::SAMPLES, binary(|row| row.samples.as_deref())),
        (column::DETAIL, text(|row| row.precision.detail().or(row.detail.as_deref()))),
    ];
    RecordBatch::try_from_iter_with_nullable(columns.map(|(name, array)| (name, array, true)))
}

/// The codec, encodings and row groups that keep a trace small.
pub fn writer_options() -> ArrowWriterOptions {
    options_from(WriterProperties::builder(), ROW_GROUP_ROWS)
}

pub(crate) fn options_from(properties: WriterPropertiesBuilder, group_rows: usize) -> ArrowWriterOptions {
    let mut properties = properties
        .set_compression(Compression::ZSTD(ZstdLevel::default()))
        .set_max_row_group_row_count(Some(group_rows))
        .set_statistics_enabled(EnabledStatistics::None)
        .set_column_statistics_enabled(column::STEP.into(), EnabledStatistics::Chunk)
        .set_offset_index_disabled(true);
    let split = STATISTICS.into_iter().chain([column::VALUE]).map(|name| (name, Encoding::BYTE_STREAM_SPLIT));
    let others = [
        (column::ORDER, Encoding::DELTA_BINARY_PACKED),
        (column::FINGERPRINT, Encoding::PLAIN),
        (column::SAMPLES, Encoding::PLAIN),
    ];
    for (name, encoding) in split.chain(others) {
        properties =
            properties.set_column_dictionary_enabled(name.into(), false).set_column_encoding(name.into(), encoding);
    }
    ArrowWriterOptions::new().with_properties(properties.build()).with_skip_arrow_metadata(true)
}
