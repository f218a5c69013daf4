//! Reductions in torch ops, for any device. None of them makes the host wait.
//!
//! Each returns 64-bit words, as [`traintape_core::device`] lays them out.

use tch::{Device, Kind, TchError, Tensor};
use traintape_core::device::CHUNK;
use traintape_core::fingerprint::{GOLDEN, ROUNDS};

use super::pieces::{ranges, stretch};

type Result<T> = std::result::Result<T, TchError>;

pub(super) fn working_kind(tensor: &Tensor) -> Kind {
    let is_wide = matches!(tensor.f_kind(), Ok(Kind::Double | Kind::Int | Kind::Int64));
    if is_wide && tensor.device() != Device::Mps { Kind::Double } else { Kind::Float }
}

/// Of a tensor, or of its difference from another, in pieces of at most `most` elements.
pub(super) fn moments(tensor: &Tensor, minus: Option<&Tensor>, most: i64) -> Result<Vec<Tensor>> {
    let kind = working_kind(tensor);
    let piece = |range| {
        let mut values = stretch(tensor, range)?.f_to_kind(kind)?;
        if let Some(minus) = minus {
            values = values.f_sub(&stretch(minus, range)?.f_to_kind(kind)?)?;
        }
        record(&values, kind)
    };
    let chunk = |(start, stop)| {
        let mut records = ranges(start, stop, most).map(piece).collect::<Result<Vec<_>>>()?;
        let record = if records.len() == 1 { records.remove(0) } else { merged(&records, most, stop - start, kind)? };
        record.f_view_dtype(Kind::Int64)
    };
    ranges(0, tensor.numel() as i64, CHUNK as i64).map(chunk).collect()
}

/// The record of several pieces, with `count` elements together. All but the last have `size`.
fn merged(records: &[Tensor], size: i64, count: i64, kind: Kind) -> Result<Tensor> {
    let table = Tensor::f_stack(records, 0)?;
    let (column, pieces) = (|at| table.f_select(1, at), records.len() as i64);
    let finite = table.f_narrow(1, 6, 3)?.f_sum_dim_intlist(1, false, kind)?.f_neg()?.f_add_scalar(size)?;
    _ = finite.f_narrow(0, pieces - 1, 1)?.f_sub_scalar_(pieces * size - count)?;
    let unit = column(0)?.f_max()?;
    let scales = column(0)?.f_div(&unit)?;
    let totals = column(1)?.f_mul(&scales)?;
    let total = totals.f_sum(kind)?;
    let mean = total.f_div(&finite.f_sum(kind)?.f_clamp_min(1)?)?;
    let between = totals.f_div(&finite.f_clamp_min(1)?)?.f_sub(&mean)?.f_square()?.f_mul(&finite)?;
    let deviations = column(2)?.f_mul(&scales.f_square()?)?.f_add(&between)?.f_sum(kind)?;
    let magnitudes = column(3)?.f_mul(&scales)?.f_sum(kind)?;
    let moments = [unit, total, deviations, magnitudes, column(4)?.f_min()?, column(5)?.f_max()?];
    Tensor::f_cat(&[Tensor::f_stack(&moments, 0)?, table.f_narrow(1, 6, 4)?.f_sum_dim_intlist(0, false, kind)?], 0)
}

fn record(x: &Tensor, kind: Kind) -> Result<Tensor> {
    let finite = x.f_abs()?.f_lt(f64::INFINITY)?;
    let finite_or = |values: &Tensor, other: f64| values.f_where_scalarother(&finite, other);
    let (low, high) = (finite_or(x, f64::INFINITY)?.f_min()?, finite_or(x, f64::NEG_INFINITY)?.f_max()?);
    // In units of the largest magnitude, squares neither overflow at 1e30 nor vanish at 1e-30.
    let tiny = if kind == Kind::Double { f64::MIN_POSITIVE } else { f32::MIN_POSITIVE.into() };
    let unit = low.f_neg()?.f_maximum(&high)?.f_clamp_min(tiny)?;
    let y = finite_or(x, 0.0)?.f_div(&unit)?;
    let count = |mask: &Tensor| mask.f_sum(Kind::Int64)?.f_to_kind(kind);
    let total = y.f_sum(kind)?;
    let deviations = finite_or(&y.f_sub(&total.f_div(&count(&finite)?)?)?, 0.0)?.f_square()?.f_sum(kind)?;
    let mut record = vec![unit, total, deviations, y.f_abs()?.f_sum(kind)?, low, high, count(&x.f_isnan()?)?];
    for value in [f64::INFINITY, f64::NEG_INFINITY, 0.0] {
        record.push(count(&x.f_eq(value)?)?);
    }
    Tensor::f_stack(&record, 0)
}

pub(super) fn sample_count(tensor: &Tensor) -> i64 {
    tensor.size().first().copied().unwrap_or(1)
}

/// The elements as integers, in `rows` rows, and the mask that undoes their sign's extension.
fn bits(tensor: &Tensor, rows: i64) -> Result<(Tensor, i64)> {
    let (integer, mask) = match tensor.f_kind()?.elt_size_in_bytes() {
        1 => (Kind::Uint8, 0xFF),
        2 => (Kind::Int16, 0xFFFF),
        4 => (Kind::Int, 0xFFFF_FFFF),
        _ => (Kind::Int64, -1),
    };
    Ok((tensor.f_reshape([-1])?.f_contiguous()?.f_view_dtype(integer)?.f_reshape([rows, -1])?, mask))
}

/// A word for each row. `positions` count the elements of a sample from 1.
fn hashed(bits: &Tensor, mask: i64, positions: &Tensor) -> Result<Tensor> {
    mixed(bits, mask, positions)?.f_sum_dim_intlist(1, false, Kind::Int64)
}

fn mixed(bits: &Tensor, mask: i64, positions: &Tensor) -> Result<Tensor> {
    let mut words = bits.f_to_kind(Kind::Int64)?.f_bitwise_and(mask)?.f_add(&positions.f_mul_scalar(GOLDEN as i64)?)?;
    for (shift, multiplier) in ROUNDS {
        // The mask makes the shift a logical one.
        let shifted =
            words.f_bitwise_right_shift_tensor_scalar(i64::from(shift))?.f_bitwise_and((u64::MAX >> shift) as i64)?;
        words = words.f_bitwise_xor_tensor(&shifted)?.f_mul_scalar(multiplier as i64)?;
    }
    Ok(words)
}

pub(super) fn fingerprints(tensor: &Tensor, most: i64) -> Result<Vec<Tensor>> {
    let (count, options) = (sample_count(tensor), (Kind::Int64, tensor.device()));
    if tensor.numel() == 0 {
        return Ok(vec![Tensor::f_zeros([count], options)?]);
    }
    let ((bits, mask), width) = (bits(tensor, count)?, tensor.numel() as i64 / count);
    let of_samples = |rows: &Tensor| {
        let positions = |start: i64, stop: i64| Tensor::f_arange_start(start + 1, stop + 1, options);
        // Zeros at the end of a row of token ids are padding.
        let length = || rows.f_ne(0)?.f_mul(&positions(0, width)?)?.f_amax(1, true);
        let lengths =
            (tensor.dim() == 2 && matches!(tensor.kind(), Kind::Int | Kind::Int64)).then(length).transpose()?;
        let block = |(start, stop)| {
            let (bits, positions) = (rows.f_narrow(1, start, stop - start)?, positions(start, stop)?);
            let Some(lengths) = &lengths else { return hashed(&bits, mask, &positions) };
            mixed(&bits, mask, &positions)?.f_mul(&positions.f_le_tensor(lengths)?)?.f_sum_dim_intlist(
                1,
                false,
                Kind::Int64,
            )
        };
        ranges(most, width, most).try_fold(block((0, most.min(width)))?, |sum, range| sum.f_add(&block(range)?))
    };
    bits.f_split((most / width).max(1), 0)?.iter().map(of_samples).collect()
}

/// Of the elements that a sparse tensor stores, and their places. `indices` are coalesced coordinates.
pub(super) fn sparse_fingerprints(shape: &[i64], indices: &Tensor, values: &Tensor) -> Result<Tensor> {
    let options = (Kind::Int64, values.device());
    let sums = Tensor::f_zeros([shape.first().copied().unwrap_or(1)], options)?;
    if values.numel() == 0 || indices.numel() == 0 {
        return Ok(sums);
    }
    let (axes, entries) = indices.size2()?;
    let ((bits, mask), width) = (bits(values, entries)?, values.numel() as i64 / entries);
    let mut places = Tensor::f_zeros([entries], options)?;
    for (axis, &length) in (1..axes).zip(&shape[1..]) {
        places = places.f_mul_scalar(length)?.f_add(&indices.f_get(axis)?)?;
    }
    let positions =
        places.f_mul_scalar(width)?.f_unsqueeze(1)?.f_add(&Tensor::f_arange_start(1, width + 1, options)?)?;
    sums.f_index_add(0, &indices.f_get(0)?, &hashed(&bits, mask, &positions)?)
}

/// A byte for each unit, eight to a word.
pub(super) fn units_on(tensor: &Tensor, axis: i64, most: i64) -> Result<Tensor> {
    let units = tensor.size()[axis as usize];
    let groups = tensor.f_transpose(0, axis)?.f_split((most * units / tensor.numel().max(1) as i64).max(1), 0)?;
    let flags = |group: &Tensor| group.f_ne(0)?.f_flatten(1, -1)?.f_any_dim(1, false);
    let on = Tensor::f_cat(&groups.iter().map(flags).collect::<Result<Vec<_>>>()?, 0)?.f_to_kind(Kind::Uint8)?;
    on.f_constant_pad_nd([0, (-units).rem_euclid(8)])?.f_view_dtype(Kind::Int64)
}

/// The count of valid targets, the classes among them, and their entropy.
pub(super) fn tally_classes(targets: &Tensor, classes: i64, ignored: i64) -> Result<[Tensor; 3]> {
    let targets = targets.f_reshape([-1])?;
    let counts = Tensor::f_zeros([classes], (Kind::Int64, targets.device()))?;
    let counts =
        counts.f_scatter_add(0, &targets.f_clamp(0, classes - 1)?, &targets.f_ne(ignored)?.f_to_kind(Kind::Int64)?)?;
    let valid = counts.f_sum(Kind::Float)?;
    let shares = counts.f_div(&valid.f_clamp_min(1)?)?;
    Ok([valid, counts.f_gt(0)?.f_sum(Kind::Float)?, shares.f_xlogy(&shares)?.f_sum(Kind::Float)?.f_neg()?])
}
