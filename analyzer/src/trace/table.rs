//! Reads a table's rows, whatever types another tool has saved its columns with.

use polars::prelude::{DataType, NamedFrom, PolarsResult, Series};
use polars_arrow::array::{Array, BinaryViewArray, PrimitiveArray, StaticArray, Utf8ViewArray};
use serde::de::DeserializeOwned;
use serde_json::Value;
use traintape_schemas::privacy::Precision;
use traintape_schemas::{FORMAT_VERSION, Kind, Phase, Role, Row, Stats, column, name};

use super::parquet::decoded;
use super::verbatim::OtherColumn;
use super::{Point, Problem, limits};

/// Larger counts are no tensor's, and would overflow in sums.
const LARGEST_COUNT: u64 = 1 << 53;

/// A row of a kind that this analyzer knows.
#[derive(Clone, Copy)]
pub struct Record<'a> {
    pub run: Option<&'a str>,
    pub rank: u32,
    pub backward: u32,
    pub kind: Kind,
    pub name: &'a str,
    pub phase: Option<Phase>,
    pub role: Option<Role>,
    pub optimizer: Option<&'a str>,
    pub call: u32,
    pub index: u32,
    pub point: Point,
    pub mean_abs: Option<f64>,
    pub value: Option<f64>,
    pub fingerprint: Option<u64>,
    pub samples: Samples<'a>,
    pub detail: Option<&'a str>,
}

/// The fingerprints of a batch's samples.
#[derive(Clone, Copy)]
pub enum Samples<'a> {
    /// In a trace of version 1.
    Stored(Option<&'a [u8]>),
    Restored(Option<&'a [u64]>),
}

impl Samples<'_> {
    pub fn words(self) -> Option<Vec<u64>> {
        match self {
            Self::Stored(bytes) => Some(bytes?.as_chunks().0.iter().copied().map(u64::from_le_bytes).collect()),
            Self::Restored(words) => words.map(Into::into),
        }
    }
}

impl<'a> Record<'a> {
    /// Its `detail`, or the default if that is missing or malformed.
    pub fn parsed_detail<T: DeserializeOwned + Default>(&self) -> T {
        self.detail.and_then(|detail| serde_json::from_str(detail).ok()).unwrap_or_default()
    }

    /// With the numbers that its `row` has been given since.
    pub fn adjusted_to(self, row: &'a Row) -> Self {
        let point = Point { precision: row.precision, ..self.point };
        let point = row.stats.map_or(point, |Stats { l2, mean, std, min, max, zero_count: zeros, .. }| Point {
            l2,
            mean,
            std,
            min,
            max,
            zeros,
            ..point
        });
        let (samples, detail) = (Samples::Restored(row.samples.as_deref()), row.detail.as_deref());
        Self { point, value: row.value, fingerprint: row.fingerprint, samples, detail, ..self }
    }
}

/// `None` where the table lacks it, or it is null throughout.
#[derive(Clone)]
struct Column<A>(Option<A>);

impl<A: StaticArray> Column<A> {
    fn of(columns: &[(&str, Series)], name: &str, dtype: &DataType) -> Result<Self, Problem> {
        let Some((_, series)) = columns.iter().find(|(own, series)| *own == name && series.null_count() < series.len())
        else {
            return Ok(Self(None));
        };
        let cast = || -> PolarsResult<_> {
            let cast = series.cast(dtype)?.rechunk();
            Ok((cast.chunks()[0].as_any().downcast_ref::<A>().cloned(), cast.null_count() > series.null_count()))
        };
        match decoded(cast)? {
            (_, true) if name == column::STEP && series.dtype().is_primitive_numeric() => {
                Err(Problem::OverLimit(limits::STEP))
            }
            (array, _) => Ok(Self(array)),
        }
    }

    #[inline]
    fn get(&self, row: usize) -> Option<A::ValueT<'_>> {
        self.0.as_ref()?.get(row)
    }
}

type Texts = Column<Utf8ViewArray>;
type Bytes = Column<BinaryViewArray>;
type Integers = Column<PrimitiveArray<i64>>;
type Floats = Column<PrimitiveArray<f64>>;

impl Integers {
    #[inline]
    fn count(&self, row: usize) -> Option<u64> {
        self.get(row).and_then(|count| u64::try_from(count).ok()).map(|count| count.min(LARGEST_COUNT))
    }

    #[inline]
    fn small(&self, row: usize) -> Option<u32> {
        self.get(row)?.try_into().ok()
    }
}

impl Texts {
    fn longest(&self) -> u32 {
        self.0.iter().flat_map(|array| array.views().iter()).map(|view| view.length).max().unwrap_or(0)
    }
}

/// Declares the table's columns, and how each is filled.
macro_rules! table {
    ($($type:ident, $dtype:ident: $($field:ident = $column:ident),*;)*) => {
        #[derive(Clone)]
        pub struct Table {
            /// Where its first row is in its file, which is the order of rows that have no other.
            position: u64,
            rows: usize,
            /// Empty unless they were asked for.
            pub others: Vec<OtherColumn>,
            $($($field: $type,)*)*
        }

        impl Table {
            fn of(columns: &[(&str, Series)], position: u64) -> Result<Self, Problem> {
                Ok(Self {
                    position,
                    rows: columns.first().map_or(0, |(_, series)| series.len()),
                    others: Vec::new(),
                    $($($field: Column::of(columns, column::$column, &DataType::$dtype)?,)*)*
                })
            }

            /// The type that a column of the format is read as.
            pub fn dtype(name: &str) -> Option<DataType> {
                match name {
                    $($(column::$column)|* => Some(DataType::$dtype),)*
                    _ => None,
                }
            }

            /// A column of the format, unless it is null throughout.
            pub fn array(&self, name: &str) -> Option<&dyn Array> {
                match name {
                    $($(column::$column => self.$field.0.as_ref().map(|array| array as &dyn Array),)*)*
                    _ => None,
                }
            }

            /// The columns that have a value in some row.
            pub fn filled(&self) -> impl Iterator<Item = &'static str> {
                [$($(self.$field.0.as_ref().map(|_| column::$column),)*)*].into_iter().flatten()
            }
        }
    };
}

table! {
    Texts, String: run = RUN, kind = KIND, name = NAME, phase = PHASE;
    Texts, String: role = ROLE, optimizer = OPTIMIZER, detail = DETAIL;
    Integers, Int64: rank = RANK, backward = BACKWARD, step = STEP, order = ORDER;
    Integers, Int64: pass = PASS, call = CALL, index = INDEX;
    Integers, Int64: numel = NUMEL, nans = NAN_COUNT, infs = INF_COUNT, zeros = ZERO_COUNT;
    Floats, Float64: l2 = L2, mean = MEAN, std = STD, min = MIN, max = MAX, mean_abs = MEAN_ABS, value = VALUE;
    Bytes, Binary: fingerprint = FINGERPRINT, samples = SAMPLES;
}

/// Read apart from the rest of the start row, which a later version may have changed.
fn major_version(start: &str) -> Option<u64> {
    match serde_json::from_str::<Value>(start).ok()?.get("format")? {
        Value::String(version) => version.split('.').next()?.parse().ok(),
        version => Some(version.as_f64()? as u64),
    }
}

impl Table {
    /// Takes columns of one length, and holds them against the limits and the format's version.
    pub fn new(columns: &[(&str, Series)], position: u64) -> Result<Self, Problem> {
        let table = Self::of(columns, position)?;
        limits::NAME_BYTES.check(table.name.longest().max(table.run.longest()).max(table.optimizer.longest()))?;
        limits::DETAIL_BYTES.check(table.detail.longest())?;
        for row in 0..table.len() {
            table.step.get(row).map_or(Ok(()), |step| limits::STEP.check(step))?;
            if table.detail.get(row).is_some() && table.key(row).is_some_and(|(_, kind)| kind == Kind::Run) {
                let version = table.detail.get(row).filter(|_| table.name(row) == name::START).and_then(major_version);
                if let Some(newer) = version.filter(|version| *version > FORMAT_VERSION.into()) {
                    return Err(Problem::Newer(newer));
                }
            }
        }
        Ok(table)
    }

    /// One `unseen` row.
    pub fn of_note(run: Option<&str>, rank: u32, step: u64, detail: &str) -> Result<Self, Problem> {
        let texts = [
            (column::RUN, run),
            (column::KIND, Some(Kind::Run.into())),
            (column::NAME, Some(name::UNSEEN)),
            (column::DETAIL, Some(detail)),
        ];
        let texts = texts.map(|(name, text)| (name, Series::new(name.into(), [text])));
        let numbers = [(column::RANK, rank.into()), (column::STEP, step as i64), (column::ORDER, 0)];
        let numbers = numbers.map(|(name, number)| (name, Series::new(name.into(), [number])));
        Self::of(&[&texts[..], &numbers].concat(), 0)
    }

    pub fn len(&self) -> usize {
        self.rows
    }

    /// What its details and samples take once each row has its own copy.
    pub fn repeated_bytes(&self) -> u64 {
        let detail = self.detail.0.as_ref().map_or(0, Utf8ViewArray::total_bytes_len);
        (detail + self.samples.0.as_ref().map_or(0, BinaryViewArray::total_bytes_len)) as u64
    }

    /// A row's step and kind, if it has a step and its kind is known.
    #[inline]
    pub fn key(&self, row: usize) -> Option<(u64, Kind)> {
        Some((self.step.get(row)? as u64, self.kind.get(row)?.parse().ok()?))
    }

    /// The rows that have a [`key`](Self::key), with it.
    pub fn keys(&self) -> impl Iterator<Item = (usize, u64, Kind)> {
        (0..self.len()).filter_map(|row| self.key(row).map(|(step, kind)| (row, step, kind)))
    }

    pub fn run(&self, row: usize) -> Option<&str> {
        self.run.get(row)
    }

    pub fn rank(&self, row: usize) -> u32 {
        self.rank.small(row).unwrap_or(0)
    }

    /// Where a row is stored in its table, if no rows were passed over.
    pub fn position(&self, row: usize) -> u64 {
        self.position + row as u64
    }

    #[inline]
    pub fn order(&self, row: usize) -> u64 {
        self.order.count(row).unwrap_or(self.position(row))
    }

    pub fn last_order(&self) -> Option<u64> {
        (0..self.len()).map(|row| self.order(row)).max()
    }

    /// The time that a `start` or an `end` row gives.
    pub fn time(&self, row: usize) -> Option<f64> {
        serde_json::from_str::<Value>(self.detail.get(row)?).ok()?.get("time")?.as_f64()
    }

    pub fn name(&self, row: usize) -> &str {
        self.name.get(row).unwrap_or_default()
    }

    #[inline]
    pub fn is_finite(&self, row: usize) -> bool {
        self.nans.get(row).unwrap_or(0) == 0 && self.infs.get(row).unwrap_or(0) == 0
    }

    /// Whether its tensor is missing or all zeros.
    #[inline]
    pub fn is_missing_or_zero(&self, row: usize) -> bool {
        self.numel.get(row) == self.zeros.get(row)
    }

    fn point(&self, row: usize, step: u64, kind: Kind) -> Point {
        let float = |column: &Floats| column.get(row).unwrap_or(f64::NAN);
        let [nans, infs, zeros] = [&self.nans, &self.infs, &self.zeros].map(|column| column.count(row));
        // With its size cut away, another statistic still shows that there was a tensor.
        let numel = self.numel.count(row).or_else(|| self.l2.get(row).map(|_| 1).or(nans.max(infs).max(zeros)));
        let [nans, infs, zeros] = [nans, infs, zeros].map(Option::unwrap_or_default);
        Point {
            step,
            order: self.order(row),
            pass: self.pass.count(row).unwrap_or(u64::MAX),
            l2: float(&self.l2),
            mean: float(&self.mean),
            std: float(&self.std),
            min: float(&self.min),
            max: float(&self.max),
            numel: numel.map(|numel| numel.max(nans + infs).max(zeros)),
            nans,
            infs,
            zeros,
            precision: Precision::of(kind, self.detail.get(row)),
        }
    }

    pub fn record(&self, row: usize, step: u64, kind: Kind) -> Record<'_> {
        let point = self.point(row, step, kind);
        let is_a_number = matches!(kind, Kind::Scalar | Kind::Signal | Kind::Criterion | Kind::Backward);
        // pandas saves NaN as null. The count says which it was; without one, no scalar lacks a value otherwise.
        let lacks_its_count = kind == Kind::Scalar && self.value.0.is_some() && self.nans.0.is_none();
        let was_nan = (point.nans > 0 && is_a_number) || lacks_its_count;
        Record {
            run: self.run(row),
            rank: self.rank(row),
            backward: self.backward.small(row).unwrap_or(0),
            kind,
            name: self.name(row),
            phase: self.phase.get(row).map(|phase| phase.parse().unwrap_or(Phase::Other)),
            role: self.role.get(row).and_then(|role| role.parse().ok()),
            optimizer: self.optimizer.get(row),
            call: self.call.small(row).unwrap_or(0),
            index: self.index.small(row).unwrap_or(0),
            mean_abs: self.mean_abs.get(row),
            value: self.value.get(row).or(was_nan.then_some(f64::NAN)),
            fingerprint: self.fingerprint.get(row).and_then(|bytes| bytes.try_into().ok()).map(u64::from_le_bytes),
            samples: Samples::Stored(self.samples.get(row)),
            detail: self.detail.get(row),
            point,
        }
    }

    /// A row as the recorder had it, with its nulls.
    pub fn row(&self, row: usize, step: u64, kind: Kind) -> Row {
        let record = self.record(row, step, kind);
        let Point { order, l2, mean, std, min, max, numel, nans, infs, zeros, .. } = record.point;
        let mean_abs = record.mean_abs.unwrap_or(f64::NAN);
        let stats = |numel| Stats {
            l2,
            mean,
            std,
            min,
            max,
            mean_abs,
            numel,
            nan_count: nans,
            inf_count: infs,
            zero_count: zeros,
        };
        Row {
            step,
            order,
            pass: self.pass.count(row),
            phase: record.phase,
            backward: self.backward.small(row),
            optimizer: record.optimizer.map(Into::into),
            kind,
            name: record.name.into(),
            role: record.role,
            call: self.call.small(row),
            index: self.index.small(row),
            stats: numel.map(stats),
            precision: record.point.precision,
            value: record.value,
            fingerprint: record.fingerprint,
            samples: record.samples.words().map(Into::into),
            detail: record.detail.map(Into::into),
        }
    }
}
