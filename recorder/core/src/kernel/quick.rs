//! The moments of a block of ordinary `f32`s, summed in `f32`, which is three times as fast as
//! [`block`](super::block). A lane adds up few enough elements to stay within 1e-6.

use pulp::Simd;

use crate::Moments;

/// Within these mean squares, no square that matters overflows or underflows.
const ORDINARY: std::ops::RangeInclusive<f64> = 1e-30..=1e30;
/// With a mean above this many times the spread, the variance would cancel.
const FAR_FROM_ZERO: f64 = 1.5;

#[derive(Clone, Copy)]
struct Lanes<S: Simd> {
    sum: S::f32s,
    squares: S::f32s,
    magnitudes: S::f32s,
    min: S::f32s,
    max: S::f32s,
    zeros: S::u32s,
}

impl<S: Simd> Lanes<S> {
    #[inline(always)]
    fn new(simd: S, first: f32) -> Self {
        let (zero, first) = (simd.splat_f32s(0.0), simd.splat_f32s(first));
        Self { sum: zero, squares: zero, magnitudes: zero, min: first, max: first, zeros: simd.splat_u32s(0) }
    }

    #[inline(always)]
    fn add<const MAGNITUDES: bool>(&mut self, simd: S, x: S::f32s) {
        self.sum = simd.add_f32s(self.sum, x);
        self.squares = simd.mul_add_e_f32s(x, x, self.squares);
        if MAGNITUDES {
            self.magnitudes = simd.add_f32s(self.magnitudes, simd.abs_f32s(x));
        }
        self.min = simd.min_f32s(self.min, x);
        self.max = simd.max_f32s(self.max, x);
        let is_zero = simd.equal_f32s(x, simd.splat_f32s(0.0));
        self.zeros = simd.add_u32s(self.zeros, simd.select_u32s(is_zero, simd.splat_u32s(1), simd.splat_u32s(0)));
    }
}

#[inline(always)]
fn total<S: Simd>(vectors: [S::f32s; 2]) -> f64 {
    bytemuck::cast_slice::<_, f32>(&vectors).iter().map(|&lane| f64::from(lane)).sum()
}

/// The sum and the sum of squares of the elements less `origin`.
#[inline(always)]
fn sums_around<S: Simd>(simd: S, pairs: &[[S::f32s; 2]], origin: f32) -> (f64, f64) {
    let (origin, zero) = (simd.splat_f32s(origin), simd.splat_f32s(0.0));
    let (mut sums, mut squares) = ([zero; 2], [zero; 2]);
    for pair in pairs {
        for half in 0..2 {
            let offset = simd.sub_f32s(pair[half], origin);
            sums[half] = simd.add_f32s(sums[half], offset);
            squares[half] = simd.mul_add_e_f32s(offset, offset, squares[half]);
        }
    }
    (total::<S>(sums), total::<S>(squares))
}

/// The vectors that a block is made of, two by two, and the elements that are left over.
#[inline(always)]
fn pairs_of<S: Simd>(block: &[f32]) -> (&[[S::f32s; 2]], &[f32]) {
    let pairs = S::as_simd_f32s(block).0.as_chunks().0;
    (pairs, &block[size_of_val(pairs) / size_of::<f32>()..])
}

/// The moments of all but the last few elements, which it returns. `None` for a block that is not
/// finite, or not of an ordinary size. `mean_abs` is taken only with `MAGNITUDES`.
#[inline(always)]
pub(super) fn moments<S: Simd, const MAGNITUDES: bool>(simd: S, block: &[f32]) -> Option<(Moments, &[f32])> {
    // Fewer lanes would each add up too many elements.
    let (pairs, rest) =
        Some(pairs_of::<S>(block)).filter(|(pairs, _)| !pairs.is_empty() && size_of::<S::f32s>() >= 16)?;
    let mut lanes = [Lanes::new(simd, block[0]); 2];
    for pair in pairs {
        lanes[0].add::<MAGNITUDES>(simd, pair[0]);
        lanes[1].add::<MAGNITUDES>(simd, pair[1]);
    }
    let finite = (block.len() - rest.len()) as u64;
    let zeros = bytemuck::cast_slice::<_, u32>(&lanes.map(|own| own.zeros)).iter().sum::<u32>().into();
    let count = finite as f64;
    let (mut mean, square) =
        (total::<S>(lanes.map(|own| own.sum)) / count, total::<S>(lanes.map(|own| own.squares)) / count);
    (ORDINARY.contains(&square) || zeros == finite).then_some(())?;
    let mut variance = square - mean * mean;
    if mean * mean > FAR_FROM_ZERO * FAR_FROM_ZERO * variance {
        let origin = mean as f32;
        let (sum, squares) = sums_around(simd, pairs, origin);
        (mean, variance) = (f64::from(origin) + sum / count, squares / count - (sum / count).powi(2));
        // The deviations' squares may have underflowed.
        (variance >= *ORDINARY.start()).then_some(())?;
    }
    let moments = Moments {
        finite,
        zeros,
        mean,
        std: variance.max(0.0).sqrt(),
        mean_abs: total::<S>(lanes.map(|own| own.magnitudes)) / count,
        min: simd.reduce_min_f32s(simd.min_f32s(lanes[0].min, lanes[1].min)).into(),
        max: simd.reduce_max_f32s(simd.max_f32s(lanes[0].max, lanes[1].max)).into(),
        ..Moments::default()
    };
    Some((moments, rest))
}
