//! Reductions in torch ops, for any device. None of them makes the host wait.
//!
//! Each returns 64-bit words, as [`traintape_core::device`] lays them out.

use tch::{Device, Kind, TchError, Tensor};
use traintape_core::device::CHUNK;
use traintape_core::fingerprint::{GOLDEN, ROUNDS};

type Result<T> = std::result::Result<T, TchError>;

pub(super) fn working_kind(tensor: &Tensor) -> Kind {
    let is_wide = matches!(tensor.kind(), Kind::Double | Kind::Int | Kind::Int64);
    if is_wide && tensor.device() != Device::Mps { Kind::Double } else { Kind::Float }
}

pub(super) fn moments(tensor: &Tensor) -> Result<Vec<Tensor>> {
    if tensor.numel() == 0 {
        return Ok(Vec::new());
    }
    let kind = working_kind(tensor);
    let chunks = tensor.f_reshape([-1])?.f_split(CHUNK as i64, 0)?;
    chunks.iter().map(|chunk| record(&chunk.f_to_kind(kind)?, kind)?.f_view_dtype(Kind::Int64)).collect()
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

pub(super) fn fingerprints(tensor: &Tensor) -> Result<Vec<Tensor>> {
    let (count, options) = (sample_count(tensor), (Kind::Int64, tensor.device()));
    if tensor.numel() == 0 {
        return Ok(vec![Tensor::f_zeros([count], options)?]);
    }
    let (integer, mask) = match tensor.kind().elt_size_in_bytes() {
        1 => (Kind::Uint8, 0xFF),
        2 => (Kind::Int16, 0xFFFF),
        4 => (Kind::Int, 0xFFFF_FFFF),
        _ => (Kind::Int64, -1),
    };
    let width = tensor.numel() as i64 / count;
    let bits = tensor.f_reshape([-1])?.f_contiguous()?.f_view_dtype(integer)?.f_reshape([count, width])?;
    let salt = Tensor::f_arange_start(1, width + 1, options)?.f_mul_scalar(GOLDEN as i64)?;
    let sum = |chunk: &Tensor| {
        let mut words = chunk.f_to_kind(Kind::Int64)?.f_bitwise_and(mask)?.f_add(&salt)?;
        for (shift, multiplier) in ROUNDS {
            // The mask makes the shift a logical one.
            let shifted = words
                .f_bitwise_right_shift_tensor_scalar(i64::from(shift))?
                .f_bitwise_and((u64::MAX >> shift) as i64)?;
            words = words.f_bitwise_xor_tensor(&shifted)?.f_mul_scalar(multiplier as i64)?;
        }
        words.f_sum_dim_intlist(1, false, Kind::Int64)
    };
    bits.f_split((CHUNK as i64 / width).max(1), 0)?.iter().map(sum).collect()
}

/// A byte for each unit, eight to a word.
pub(super) fn units_on(tensor: &Tensor, axis: i64) -> Result<Tensor> {
    let units = tensor.size()[axis as usize];
    let on =
        tensor.f_ne(0)?.f_transpose(0, axis)?.f_reshape([units, -1])?.f_any_dim(1, false)?.f_to_kind(Kind::Uint8)?;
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
