//! Rows as Arrow arrays, and how Parquet stores them.

use std::sync::Arc;

use arrow_array::{ArrayRef, BinaryArray, Float64Array, Int32Array, Int64Array, RecordBatch, StringArray};
use arrow_schema::ArrowError;
use parquet::arrow::arrow_writer::ArrowWriterOptions;
use parquet::basic::{Compression, Encoding, ZstdLevel};
use parquet::file::properties::{EnabledStatistics, WriterProperties, WriterPropertiesBuilder};

use crate::{Kind, Row, Stats, column};

/// Large enough to compress well, small enough to bound the writer's and a reader's memory.
const ROW_GROUP_ROWS: usize = 1 << 17;

const STATISTICS: [&str; 6] = [column::L2, column::MEAN, column::STD, column::MIN, column::MAX, column::MEAN_ABS];

/// Rounds to the 24 bits of an `f32` but keeps the range of an `f64`. The zeroed bytes compress
/// to nothing, so a statistic costs what an `f32` would, and cannot overflow or underflow.
fn rounded(value: f64) -> f64 {
    const DROPPED_BITS: u32 = f64::MANTISSA_DIGITS - f32::MANTISSA_DIGITS;
    let nearest = f64::from_bits(value.to_bits().wrapping_add(1 << (DROPPED_BITS - 1)) >> DROPPED_BITS << DROPPED_BITS);
    if nearest.is_finite() { nearest } else { value.clamp(f64::MIN, f64::MAX) }
}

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
    let finite = |row: &Row| row.stats.filter(|stats| stats.finite_count() > 0);
    let statistic = |get: fn(&Stats) -> f64| float(&|row| finite(row).map(|stats| rounded(get(&stats))));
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
        (column::L2, statistic(|stats| stats.l2)),
        (column::MEAN, statistic(|stats| stats.mean)),
        (column::STD, statistic(|stats| stats.std)),
        (column::MIN, statistic(|stats| stats.min)),
        (column::MAX, statistic(|stats| stats.max)),
        (
            column::MEAN_ABS,
            float(&|row| finite(row).filter(|_| row.kind == Kind::Update).map(|stats| rounded(stats.mean_abs))),
        ),
        (column::NUMEL, count(|stats| stats.numel)),
        (column::NAN_COUNT, count(|stats| stats.nan_count)),
        (column::INF_COUNT, count(|stats| stats.inf_count)),
        (column::ZERO_COUNT, count(|stats| stats.zero_count)),
        (column::VALUE, float(&|row| row.value)),
        (column::FINGERPRINT, binary(|row| row.fingerprint.as_ref().map(std::slice::from_ref))),
        (column::SAMPLES, binary(|row| row.samples.as_deref())),
        (column::DETAIL, text(|row| row.detail.as_deref())),
    ];
    RecordBatch::try_from_iter_with_nullable(columns.map(|(name, array)| (name, array, true)))
}

/// The codec, encodings and row groups that keep a trace small.
pub fn writer_options() -> ArrowWriterOptions {
    options_from(WriterProperties::builder())
}

pub(crate) fn options_from(properties: WriterPropertiesBuilder) -> ArrowWriterOptions {
    let mut properties = properties
        .set_compression(Compression::ZSTD(ZstdLevel::default()))
        .set_max_row_group_row_count(Some(ROW_GROUP_ROWS))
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

#[cfg(test)]
mod tests {
    use super::rounded;

    #[test]
    fn rounding_keeps_every_f32_and_the_range_of_f64() {
        for exact in [0.0, -0.1, f32::MAX, f32::MIN_POSITIVE, 1e-45] {
            assert_eq!(rounded(exact.into()), f64::from(exact));
        }
        for beyond in [1e300, -1e-300, f64::MAX] {
            assert!((rounded(beyond) / beyond - 1.0).abs() < 6e-8);
        }
    }
}
