//! How far two observations are apart, relative to their size.

use crate::model::Point;

/// The statistic in which two tensors differ most.
#[derive(Clone, Copy)]
pub struct Gap {
    pub statistic: &'static str,
    pub values: [f64; 2],
    /// Infinite where they differ in kind rather than in degree.
    pub distance: f64,
}

fn gap(statistic: &'static str, values: [f64; 2], scale: f64) -> Gap {
    let distance = match values {
        [left, right] if left == right || (left.is_nan() && right.is_nan()) => 0.0,
        // Halved, so that the largest floats do not overflow; and never so small as to pass for agreement.
        [left, right] if left.is_finite() && right.is_finite() => {
            ((left / 2.0 - right / 2.0).abs() / scale * 2.0).max(f64::MIN_POSITIVE)
        }
        _ => f64::INFINITY,
    };
    Gap { statistic, values, distance }
}

pub fn of_numbers(values: [f64; 2]) -> Gap {
    gap("value", values, values[0].abs().max(values[1].abs()))
}

/// A tensor whose norm is below `least_norm` is measured against that, since its rounding errors are not its own.
pub fn of_tensors(points: [&Point; 2], least_norm: f64) -> Gap {
    // One run may have its private file, and the other not.
    let precision = points[0].precision.max(points[1].precision);
    let points = points.map(|point| point.at(precision));
    let both = |statistic: fn(&Point) -> f64| points.each_ref().map(statistic);
    let counts = [
        ("number of elements", both(|point| point.count() as f64)),
        ("number of NaN", both(|point| point.nans as f64)),
        ("number of Inf", both(|point| point.infs as f64)),
    ];
    if let Some((statistic, values)) = counts.into_iter().find(|(_, [left, right])| left != right) {
        return Gap { statistic, values, distance: f64::INFINITY };
    }
    let largest = |values: [f64; 2]| values[0].abs().max(values[1].abs());
    let norm = largest(both(|point| point.l2)).max(least_norm);
    // A mean near 0 is known only as well as the elements are.
    let typical = norm / (points[0].count().max(1) as f64).sqrt();
    let extreme = largest(both(|point| point.min)).max(largest(both(|point| point.max))).max(typical);
    let gaps = [
        gap("minimum", both(|point| point.min), extreme),
        gap("maximum", both(|point| point.max), extreme),
        gap("standard deviation", both(|point| point.std), typical),
        gap("mean", both(|point| point.mean), typical),
        gap("norm", both(|point| point.l2), norm),
    ];
    // A column that one file lacks is no difference.
    let known = gaps.into_iter().filter(|gap| !gap.values.iter().any(|value| value.is_nan()));
    known.max_by(|left, right| left.distance.total_cmp(&right.distance)).unwrap_or(gap("norm", [0.0; 2], 1.0))
}

#[cfg(test)]
mod tests {
    use super::*;

    const POINT: Point = Point {
        step: 0,
        order: 0,
        pass: 0,
        l2: 10.0,
        mean: 1e-9,
        std: 1.0,
        min: -3.0,
        max: 3.0,
        numel: Some(100),
        nans: 0,
        infs: 0,
        zeros: 0,
        precision: traintape_schemas::privacy::Precision::Exact,
    };

    #[test]
    fn a_mean_near_zero_is_held_against_the_elements() {
        assert!(of_tensors([&POINT, &Point { mean: -1e-9, ..POINT }], 0.0).distance < 1e-8);
    }

    #[test]
    fn nan_agrees_with_nan_and_with_nothing_else() {
        assert_eq!(of_numbers([f64::NAN; 2]).distance, 0.0);
        assert_eq!(of_numbers([1.0, f64::NAN]).distance, f64::INFINITY);
        assert_eq!(of_numbers([f64::MAX, f64::MIN]).distance, 2.0);
        assert_eq!(of_tensors([&POINT, &Point { nans: 1, ..POINT }], 0.0).statistic, "number of NaN");
    }
}
