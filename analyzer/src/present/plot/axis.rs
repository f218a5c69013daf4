//! Maps values to pixels. plotters' own log axis drops ticks below 2e-16 and hangs on an empty
//! range, and those are the runs that people bring.

use crate::support::words::{Count, Num};

#[derive(Clone, Copy, PartialEq, Eq)]
enum Scale {
    Linear,
    Log,
    Steps,
}

#[derive(Clone, Copy)]
pub struct Axis {
    scale: Scale,
    /// Logarithms, on a log scale.
    low: f64,
    high: f64,
    pub from: i32,
    pub to: i32,
}

fn extent(values: impl Iterator<Item = f64>) -> Option<(f64, f64)> {
    values
        .filter(|value| value.is_finite())
        .map(|value| (value, value))
        .reduce(|all, one| (all.0.min(one.0), all.1.max(one.1)))
}

/// 1, 2 or 5 times a power of ten, and at least `least`.
fn round_step(least: f64) -> f64 {
    let power = 10f64.powf(least.log10().floor());
    [1.0, 2.0, 5.0].into_iter().map(|factor| factor * power).find(|&step| step >= least).unwrap_or(10.0 * power)
}

impl Axis {
    fn padded(scale: Scale, (low, high): (f64, f64), least_span: f64, (from, to): (i32, i32)) -> Self {
        let pad = ((least_span - (high - low)) / 2.0).max((high - low) * 0.05);
        Self { scale, low: low - pad, high: high + pad, from, to }
    }

    pub fn steps(first: u64, last: u64, (from, to): (i32, i32)) -> Self {
        Self { scale: Scale::Steps, low: first as f64 - 0.5, high: last as f64 + 0.5, from, to }
    }

    /// At least a decade wide. Zeros lie on its low end.
    pub fn log(values: impl Iterator<Item = f64>, pixels: (i32, i32)) -> Self {
        Self::padded(Scale::Log, extent(values.map(f64::log10)).unwrap_or((-1.0, 0.0)), 1.0, pixels)
    }

    /// Logarithmic if no value is negative and they span more than a decade.
    pub fn fitting(values: impl Iterator<Item = f64> + Clone, pixels: (i32, i32)) -> Self {
        let (low, high) = extent(values.clone().map(|value| value.clamp(-1e300, 1e300))).unwrap_or((0.0, 1.0));
        match extent(values.clone().filter(|value| *value > 0.0)) {
            Some((least, most)) if low >= 0.0 && most > 10.0 * least => Self::log(values, pixels),
            _ => Self::padded(
                Scale::Linear,
                (low, high),
                (high.abs() * 0.1).max(if low == high && high == 0.0 { 1.0 } else { 0.0 }),
                pixels,
            ),
        }
    }

    pub fn is_log(&self) -> bool {
        self.scale == Scale::Log
    }

    /// Where a value lies between the ends, from 0 to 1.
    pub fn fraction(&self, value: f64) -> f64 {
        let value = if self.is_log() { value.max(0.0).log10() } else { value };
        ((value - self.low) / (self.high - self.low)).clamp(0.0, 1.0)
    }

    pub fn pixel(&self, value: f64) -> i32 {
        self.from + (self.fraction(value) * f64::from(self.to - self.from)).round() as i32
    }

    /// Labelled positions, at least `spacing` pixels apart.
    pub fn ticks(&self, spacing: i32) -> Vec<(i32, String)> {
        let least = (self.high - self.low) * f64::from(spacing) / f64::from((self.to - self.from).abs().max(1));
        let step = if self.scale == Scale::Linear { round_step(least) } else { round_step(least.max(1.0)) };
        let multiples = ((self.low / step).floor() as i64..=(self.high / step).ceil() as i64)
            .take(100)
            .map(|multiple| multiple as f64 * step);
        let values: Vec<f64> = match self.scale {
            Scale::Log => {
                let within_decade: &[f64] = if least < 0.25 { &[1.0, 2.0, 5.0] } else { &[1.0] };
                multiples
                    .flat_map(|decade| within_decade.iter().map(move |factor| factor * 10f64.powf(decade)))
                    .collect()
            }
            _ => multiples.collect(),
        };
        let label = |value: f64| {
            if self.scale == Scale::Steps { Count(value as u64).to_string() } else { Num(value).to_string() }
        };
        values
            .into_iter()
            .filter(|&value| self.fraction(value) > 0.0 && self.fraction(value) < 1.0)
            .map(|value| (self.pixel(value), label(value)))
            .collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn labels(axis: Axis) -> Vec<String> {
        axis.ticks(100).into_iter().map(|(_, label)| label).collect()
    }

    #[test]
    fn a_log_axis_has_ticks_at_any_magnitude() {
        assert_eq!(
            labels(Axis::log([1e-40, 0.0, 1e-20, f64::NAN].into_iter(), (0, 500))),
            ["1e-40", "1e-35", "1e-30", "1e-25", "1e-20"]
        );
    }

    #[test]
    fn an_axis_of_no_values_or_of_one_still_has_ticks() {
        for values in [&[][..], &[0.0], &[f64::INFINITY], &[2.5, 2.5], &[-1e308, 1e308]] {
            assert!(!labels(Axis::fitting(values.iter().copied(), (0, 500))).is_empty(), "{values:?}");
        }
    }
}
