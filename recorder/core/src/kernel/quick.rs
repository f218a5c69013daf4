//! The moments of a block of ordinary `f32`s, summed in `f32`, which is three times as fast as
//! [`block`](super::block). A lane adds up few enough elements to stay within 1e-6.
//!
//! Results cover a block's whole vectors, and nothing of a block that is not finite or not of an
//! ordinary size.

use pulp::Simd;

use crate::Moments;

/// Within these mean squares, no square that matters overflows or underflows.
const ORDINARY: std::ops::RangeInclusive<f64> = 1e-30..=1e30;
/// With a mean above this many times the spread, the variance would cancel.
const FAR_FROM_ZERO: f64 = 1.5;
/// The vectors that a lane adds up before its sums are carried over.
const RUN: usize = 128;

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
    fn new(simd: S) -> Self {
        let zero = simd.splat_f32s(0.0);
        let (min, max) = (simd.splat_f32s(f32::INFINITY), simd.splat_f32s(f32::NEG_INFINITY));
        Self { sum: zero, squares: zero, magnitudes: zero, min, max, zeros: simd.splat_u32s(0) }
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
        let less_one = simd.select_u32s(is_zero, simd.splat_u32s(u32::MAX), simd.splat_u32s(0));
        self.zeros = simd.sub_u32s(self.zeros, less_one);
    }

    #[inline(always)]
    fn merge(&mut self, simd: S, other: Self) {
        self.sum = simd.add_f32s(self.sum, other.sum);
        self.squares = simd.add_f32s(self.squares, other.squares);
        self.magnitudes = simd.add_f32s(self.magnitudes, other.magnitudes);
        self.min = simd.min_f32s(self.min, other.min);
        self.max = simd.max_f32s(self.max, other.max);
        self.zeros = simd.add_u32s(self.zeros, other.zeros);
    }

    /// `pairs` is what has been added.
    #[inline(always)]
    fn finish(self, simd: S, pairs: &[[S::f32s; 2]]) -> Moments {
        let finite = (size_of_val(pairs) / size_of::<f32>()) as u64;
        let zeros = bytemuck::cast_slice::<_, u32>(&[self.zeros]).iter().sum::<u32>().into();
        let share = (finite as f64).recip();
        let mut mean = total(simd, self.sum) * share;
        let square = total(simd, self.squares) * share;
        if finite == 0 || !(ORDINARY.contains(&square) || zeros == finite) {
            return Moments::default();
        }
        let mut variance = square - mean * mean;
        if mean * mean > FAR_FROM_ZERO * FAR_FROM_ZERO * variance {
            let origin = mean as f32;
            let (sum, squares) = sums_around(simd, pairs, origin);
            (mean, variance) = (f64::from(origin) + sum * share, squares * share - (sum * share).powi(2));
            // The deviations' squares may have underflowed.
            if variance < *ORDINARY.start() {
                return Moments::default();
            }
        }
        Moments {
            finite,
            zeros,
            mean,
            std: variance.max(0.0).sqrt(),
            mean_abs: total(simd, self.magnitudes) * share,
            min: simd.reduce_min_f32s(self.min).into(),
            max: simd.reduce_max_f32s(self.max).into(),
            ..Moments::default()
        }
    }
}

#[inline(always)]
fn total<S: Simd>(simd: S, vector: S::f32s) -> f64 {
    simd.reduce_sum_f32s(vector).into()
}

/// The sum and the sum of squares of the elements less `origin`.
#[inline(always)]
fn sums_around<S: Simd>(simd: S, pairs: &[[S::f32s; 2]], origin: f32) -> (f64, f64) {
    let (origin, zero) = (simd.splat_f32s(origin), simd.splat_f32s(0.0));
    let mut totals = (0.0, 0.0);
    for run in pairs.chunks(RUN) {
        let (mut sums, mut squares) = ([zero; 2], [zero; 2]);
        for pair in run {
            for half in 0..2 {
                let offset = simd.sub_f32s(pair[half], origin);
                sums[half] = simd.add_f32s(sums[half], offset);
                squares[half] = simd.mul_add_e_f32s(offset, offset, squares[half]);
            }
        }
        totals.0 += total(simd, simd.add_f32s(sums[0], sums[1]));
        totals.1 += total(simd, simd.add_f32s(squares[0], squares[1]));
    }
    totals
}

/// The vectors that a block is made of, two by two. None where there are no vectors to speak of.
#[inline(always)]
fn pairs_of<S: Simd>(block: &[f32]) -> &[[S::f32s; 2]] {
    if size_of::<S::f32s>() >= 16 { S::as_simd_f32s(block).0.as_chunks().0 } else { &[] }
}

/// `mean_abs` is taken only with `MAGNITUDES`.
#[inline(always)]
pub(super) fn moments<S: Simd, const MAGNITUDES: bool>(simd: S, block: &[f32]) -> Moments {
    let (pairs, mut all) = (pairs_of::<S>(block), Lanes::new(simd));
    for run in pairs.chunks(RUN) {
        let mut lanes = [Lanes::new(simd); 2];
        for pair in run {
            lanes[0].add::<MAGNITUDES>(simd, pair[0]);
            lanes[1].add::<MAGNITUDES>(simd, pair[1]);
        }
        all.merge(simd, lanes[0]);
        all.merge(simd, lanes[1]);
    }
    all.finish(simd, pairs)
}

/// Fills `change` with `new` less `snapshot`, and then `snapshot` with `new`. Returns the moments
/// of `new` and of `change`.
#[inline(always)]
pub(super) fn refresh<S: Simd>(simd: S, new: &[f32], snapshot: &mut [f32], change: &mut [f32]) -> (Moments, Moments) {
    let pairs = pairs_of::<S>(new);
    let (mut weight, mut update) = (Lanes::new(simd), Lanes::new(simd));
    let outputs = S::as_mut_simd_f32s(snapshot).0.chunks_mut(RUN).zip(S::as_mut_simd_f32s(change).0.chunks_mut(RUN));
    for (new, (snapshot, change)) in pairs.as_flattened().chunks(RUN).zip(outputs) {
        let mut lanes = [Lanes::new(simd); 2];
        for ((&new, old), change) in new.iter().zip(snapshot).zip(change) {
            let difference = simd.sub_f32s(new, *old);
            (*change, *old) = (difference, new);
            lanes[0].add::<false>(simd, new);
            lanes[1].add::<true>(simd, difference);
        }
        weight.merge(simd, lanes[0]);
        update.merge(simd, lanes[1]);
    }
    for at in size_of_val(pairs) / size_of::<f32>()..new.len() {
        (change[at], snapshot[at]) = (new[at] - snapshot[at], new[at]);
    }
    (weight.finish(simd, pairs), update.finish(simd, pairs_of::<S>(change)))
}
