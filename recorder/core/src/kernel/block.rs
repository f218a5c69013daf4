//! The moments of one block of floats.

use pulp::Simd;

use super::element::Float;
use super::quick;
use crate::Moments;

/// Independent accumulators, which the compiler turns into vector registers.
const LANES: usize = 16;

/// Within these magnitudes, squares and their sums keep full precision in `f64`.
const SQUARABLE: std::ops::RangeInclusive<f64> = 1e-130..=1e130;

struct Lanes<F> {
    sum: [f64; LANES],
    squares: [f64; LANES],
    magnitudes: [f64; LANES],
    min: [F; LANES],
    max: [F; LANES],
    zeros: [u32; LANES],
}

impl<F: Float> Lanes<F> {
    #[inline(always)]
    fn add(&mut self, lane: usize, element: F, origin: f64) {
        let wide: f64 = element.into();
        let offset = wide - origin;
        self.sum[lane] += offset;
        self.squares[lane] += offset * offset;
        self.magnitudes[lane] += wide.abs();
        self.min[lane] = if element < self.min[lane] { element } else { self.min[lane] };
        self.max[lane] = if element > self.max[lane] { element } else { self.max[lane] };
        self.zeros[lane] += u32::from(element == F::default());
    }
}

/// Sums in `f64`, where no `f32` can overflow, and around the first element, so that a large mean
/// does not cancel the spread. A non-finite element makes `mean_abs` non-finite.
#[inline(always)]
fn assuming_finite<F: Float>(block: &[F]) -> Moments {
    let Some(&first) = block.first() else { return Moments::default() };
    let origin: f64 = first.into();
    let mut lanes = Lanes {
        sum: [0.0; LANES],
        squares: [0.0; LANES],
        magnitudes: [0.0; LANES],
        min: [first; LANES],
        max: [first; LANES],
        zeros: [0; LANES],
    };
    let (vectors, tail) = block.as_chunks::<LANES>();
    for vector in vectors {
        for (lane, &element) in vector.iter().enumerate() {
            lanes.add(lane, element, origin);
        }
    }
    for (lane, &element) in tail.iter().enumerate() {
        lanes.add(lane, element, origin);
    }
    let count = block.len() as f64;
    let offset = lanes.sum.iter().sum::<f64>() / count;
    Moments {
        finite: block.len() as u64,
        zeros: lanes.zeros.iter().sum::<u32>().into(),
        mean: origin + offset,
        std: (lanes.squares.iter().sum::<f64>() / count - offset * offset).max(0.0).sqrt(),
        mean_abs: lanes.magnitudes.iter().sum::<f64>() / count,
        min: lanes.min.into_iter().map(Into::into).fold(origin, f64::min),
        max: lanes.max.into_iter().map(Into::into).fold(origin, f64::max),
        ..Moments::default()
    }
}

/// For blocks with non-finite elements, or with `f64` elements whose squares leave `f64`.
#[cold]
fn carefully<F: Float>(block: &[F]) -> Moments {
    let elements = || block.iter().map(|&element| element.into());
    let count = |matches: fn(f64) -> bool| elements().filter(|&element| matches(element)).count() as u64;
    let finite = || elements().filter(|element: &f64| element.is_finite());
    let unit = finite().fold(f64::MIN_POSITIVE, |largest, element| largest.max(element.abs()));
    let in_units: Vec<f64> = finite().map(|element| element / unit).collect();
    Moments {
        nans: count(f64::is_nan),
        positive_infs: count(|element| element == f64::INFINITY),
        negative_infs: count(|element| element == f64::NEG_INFINITY),
        zeros: count(|element| element == 0.0),
        min: finite().reduce(f64::min).unwrap_or(0.0),
        max: finite().reduce(f64::max).unwrap_or(0.0),
        ..assuming_finite(&in_units).scaled(unit)
    }
}

#[inline(always)]
fn in_double_precision<F: Float>(block: &[F]) -> Moments {
    let moments = assuming_finite(block);
    if SQUARABLE.contains(&moments.mean_abs) || moments.zeros == moments.finite { moments } else { carefully(block) }
}

/// `mean_abs` holds only with `MAGNITUDES`.
#[inline(always)]
pub(super) fn block_moments<S: Simd, F: Float, const MAGNITUDES: bool>(simd: S, block: &[F]) -> Moments {
    // No closure, which would be compiled without the processor's wider instructions.
    let Some(singles) = F::as_singles(block) else { return in_double_precision(block) };
    completed(quick::moments::<S, MAGNITUDES>(simd, singles), singles)
}

/// The moments of a block, given those of as many of its first elements as [`quick`] could take.
#[inline(always)]
pub(super) fn completed(first: Moments, block: &[f32]) -> Moments {
    match &block[first.finite as usize..] {
        [] => first,
        rest => first.merge(in_double_precision(rest)),
    }
}
