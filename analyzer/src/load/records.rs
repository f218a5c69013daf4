//! Reads a table's rows, whatever types another tool has saved its columns with.

use polars::prelude::*;
use traintape_schemas::{Kind, Phase, Role, column};

use super::Problem;
use super::source::decoded;
use crate::run::Point;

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
    pub samples: Option<&'a [u8]>,
    pub detail: Option<&'a str>,
}

/// A column as one array of the given type; all null if the table lacks it.
fn typed(frame: &DataFrame, name: &str, dtype: &DataType) -> Result<Series, Problem> {
    match frame.column(name) {
        Ok(found) => decoded(|| Ok(found.as_materialized_series().cast(dtype)?.rechunk())),
        Err(_) => Ok(Series::full_null(name.into(), frame.height(), dtype)),
    }
}

/// Binds each name to a column's array.
macro_rules! arrays {
    ($frame:ident, $dtype:ident, $downcast:ident: $($name:ident = $column:ident),*) => {$(
        let $name = typed($frame, column::$column, &DataType::$dtype)?;
        let $name = decoded(|| $name.$downcast())?.downcast_as_array();
    )*};
}

/// Visits the rows whose step and kind are wanted.
pub fn for_each(
    frame: &DataFrame,
    mut is_wanted: impl FnMut(u64, Kind) -> bool,
    mut visit: impl FnMut(Record) -> Result<(), Problem>,
) -> Result<(), Problem> {
    if let Some(lacking) =
        [column::STEP, column::KIND, column::NAME].into_iter().find(|name| frame.column(name).is_err())
    {
        return Err(Problem::LacksColumn(lacking));
    }
    if frame.height() == 0 {
        return Ok(());
    }
    arrays!(frame, String, str: run = RUN, kind = KIND, name = NAME, phase = PHASE, role = ROLE, optimizer = OPTIMIZER, detail = DETAIL);
    arrays!(frame, UInt64, u64: rank = RANK, backward = BACKWARD, step = STEP, order = ORDER, pass = PASS, call = CALL, index = INDEX);
    arrays!(frame, UInt64, u64: numel = NUMEL, nans = NAN_COUNT, infs = INF_COUNT, zeros = ZERO_COUNT);
    arrays!(frame, Float64, f64: l2 = L2, mean = MEAN, std = STD, min = MIN, max = MAX, mean_abs = MEAN_ABS, value = VALUE);
    arrays!(frame, Binary, binary: fingerprint = FINGERPRINT, samples = SAMPLES);

    for row in 0..frame.height() {
        let (Some(kind), Some(step)) = (kind.get(row).and_then(|kind| kind.parse().ok()), step.get(row)) else {
            continue;
        };
        if !is_wanted(step, kind) {
            continue;
        }
        let point = Point {
            step,
            order: order.get(row).unwrap_or(0),
            pass: pass.get(row).unwrap_or(u64::MAX),
            l2: l2.get(row).unwrap_or(f64::NAN),
            mean: mean.get(row).unwrap_or(f64::NAN),
            std: std.get(row).unwrap_or(f64::NAN),
            min: min.get(row).unwrap_or(f64::NAN),
            max: max.get(row).unwrap_or(f64::NAN),
            // With the counts cut away, a norm still shows that there was a tensor.
            numel: numel.get(row).or(l2.get(row).map(|_| 1)),
            nans: nans.get(row).unwrap_or(0),
            infs: infs.get(row).unwrap_or(0),
            zeros: zeros.get(row).unwrap_or(0),
        };
        visit(Record {
            run: run.get(row),
            rank: rank.get(row).unwrap_or(0) as u32,
            backward: backward.get(row).unwrap_or(0) as u32,
            kind,
            name: name.get(row).unwrap_or_default(),
            phase: phase.get(row).and_then(|phase| phase.parse().ok()),
            role: role.get(row).and_then(|role| role.parse().ok()),
            optimizer: optimizer.get(row),
            call: call.get(row).unwrap_or(0) as u32,
            index: index.get(row).unwrap_or(0) as u32,
            mean_abs: mean_abs.get(row),
            // pandas saves NaN as null; the count says which it was.
            value: value.get(row).or((point.nans > 0).then_some(f64::NAN)),
            fingerprint: fingerprint.get(row).and_then(|bytes| bytes.try_into().ok()).map(u64::from_le_bytes),
            samples: samples.get(row),
            detail: detail.get(row),
            point,
        })?;
    }
    Ok(())
}
