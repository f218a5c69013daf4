use proptest::prelude::*;
use strum::IntoEnumIterator;
use traintape_schemas::Stats;

use super::*;
use crate::Moments;

const BOTH: [Isa; 2] = [Isa::Best, Isa::Portable];

/// Roughly normal numbers, the same on every run.
fn noise(count: usize, mean: f64, spread: f64) -> Vec<f64> {
    let uniform = |seed: usize| crate::fingerprint::combine([seed as u64]) as f64 / u64::MAX as f64 - 0.5;
    (0..count).map(|at| mean + spread * (0..12).map(|term| uniform(at * 12 + term)).sum::<f64>()).collect()
}

fn vector<E: Element>(elements: &[E], dtype: DType) -> HostTensor<'_> {
    HostTensor::new(bytemuck::cast_slice(elements), dtype, &[elements.len()], &[1]).unwrap()
}

#[track_caller]
fn assert_matches_reference(stats: Stats, elements: &[f64]) {
    let count = |matches: fn(&f64) -> bool| elements.iter().filter(|element| matches(element)).count() as u64;
    assert_eq!(
        (stats.numel, stats.nan_count, stats.inf_count, stats.zero_count),
        (count(|_| true), count(|x| x.is_nan()), count(|x| x.is_infinite()), count(|x| *x == 0.0)),
    );
    let finite: Vec<f64> = elements.iter().copied().filter(|x| x.is_finite()).collect();
    let unit = finite.iter().fold(f64::MIN_POSITIVE, |largest, x| largest.max(x.abs()));
    let average =
        |of: &dyn Fn(f64) -> f64| finite.iter().map(|x| of(x / unit)).sum::<f64>() / finite.len().max(1) as f64;
    let mean = average(&|x| x);
    for (name, found, expected) in [
        ("mean", stats.mean, mean),
        ("std", stats.std, average(&|x| (x - mean).powi(2)).sqrt()),
        ("l2", stats.l2, (average(&|x| x * x) * finite.len() as f64).sqrt()),
    ] {
        let error = (found / unit - expected).abs();
        // A mean near 0 is right against the elements' size, as any sum of floats is.
        let size = if name == "mean" { expected.abs().max(0.01 * average(&f64::abs)) } else { expected };
        assert!(error <= 1e-5 * size + 1e-13, "{name} is {found}, not {}", expected * unit);
    }
    assert_eq!(stats.min, finite.iter().copied().reduce(f64::min).unwrap_or(0.0));
    assert_eq!(stats.max, finite.iter().copied().reduce(f64::max).unwrap_or(0.0));
}

fn widened<E: Element>(elements: &[E]) -> Vec<f64> {
    E::widen(elements, &mut Vec::new()).iter().map(|&element| element.into()).collect()
}

#[test]
fn f32_is_right_at_large_means_and_extreme_magnitudes() {
    for (mean, spread) in
        [(0.0, 1.0), (100.0, 1.0), (0.0, 1e-30), (1e-28, 1e-30), (0.0, 1e30), (1e32, 1e30), (0.0, 1e-42)]
    {
        let elements: Vec<f32> = noise(100_001, mean, spread).into_iter().map(|x| x as f32).collect();
        for isa in BOTH {
            assert_matches_reference(measure(&vector(&elements, DType::Float32), isa).stats(), &widened(&elements));
        }
    }
}

#[test]
fn f32_is_right_where_rounding_errors_all_point_one_way() {
    for period in 2..12 {
        for value in noise(40, 1.0, 0.3) {
            let elements: Vec<f32> =
                (0..3 * BLOCK).map(|at| if at / 16 % period == 0 { 0.0 } else { value as f32 }).collect();
            assert_matches_reference(
                measure(&vector(&elements, DType::Float32), Isa::Best).stats(),
                &widened(&elements),
            );
        }
    }
}

#[test]
fn f64_is_right_where_its_squares_are_out_of_range() {
    for spread in [1e-300, 1e300] {
        let elements = noise(9_000, spread, spread);
        assert_matches_reference(measure(&vector(&elements, DType::Float64), Isa::Best).stats(), &elements);
    }
}

#[test]
fn narrow_types_widen_to_their_values() {
    assert_eq!(widened(&[half::bf16::from_f32(-1.5), half::bf16::INFINITY]), [-1.5, f64::INFINITY]);
    assert_eq!(widened(&[half::f16::from_f32(0.25), half::f16::MAX]), [0.25, 65504.0]);
    assert_eq!(widened(&[i8::MIN, 7]), [-128.0, 7.0]);
    assert_eq!(widened(&[i32::MAX]), [2_147_483_647.0]);
}

#[test]
fn equal_elements_have_no_spread() {
    let stats = measure(&vector(&[0.1f32; 10_001], DType::Float32), Isa::Best).stats();
    assert_eq!((stats.mean, stats.std), (f64::from(0.1f32), 0.0));
}

#[test]
fn an_update_is_measured_and_the_snapshot_refreshed() {
    let old: Vec<f32> = noise(100_003, 1.0, 0.1).into_iter().map(|x| x as f32).collect();
    let new: Vec<f32> = old.iter().enumerate().map(|(at, x)| x + (at % 3) as f32 * 1e-4).collect();
    let change: Vec<f64> = new.iter().zip(&old).map(|(&new, &old)| f64::from(new) - f64::from(old)).collect();
    for isa in BOTH {
        let mut snapshot = old.clone();
        let tensor = vector(&new, DType::Float32);
        let (weight, update) = measure_updates([(&tensor, bytemuck::cast_slice_mut(&mut snapshot))], isa)[0].unwrap();
        assert_matches_reference(weight.stats(), &widened(&new));
        assert_matches_reference(update.stats(), &change);
        let mean_abs = change.iter().map(|x| x.abs()).sum::<f64>() / change.len() as f64;
        assert!((update.stats().mean_abs / mean_abs - 1.0).abs() < 1e-5);
        assert_eq!(snapshot, new);
    }
}

#[test]
fn tensors_that_are_measured_together_keep_their_own_numbers() {
    let all: Vec<f32> = noise(300_000, 0.5, 1.0).into_iter().map(|x| x as f32).collect();
    let pieces = [&all[..0], &all[..7], &all[..], &all[3..40_000]];
    let mut tensors: Vec<_> = pieces.iter().map(|piece| vector(piece, DType::Float32)).collect();
    tensors.insert(2, HostTensor::new(bytemuck::cast_slice(&all), DType::Float32, &[1000], &[3]).unwrap());
    let mut expected: Vec<_> = pieces.map(widened).into();
    expected.insert(2, all.iter().step_by(3).take(1000).map(|&x| x.into()).collect());
    let mut snapshots: Vec<_> = expected.iter().map(|elements| vec![0f32; elements.len()]).collect();
    let bytes = snapshots.iter_mut().map(|snapshot| bytemuck::cast_slice_mut(snapshot));
    let updates = measure_updates(tensors.iter().zip(bytes), Isa::Best);
    for (at, moments) in measure_all(&tensors, Isa::Best).into_iter().enumerate() {
        assert_matches_reference(moments.stats(), &expected[at]);
        // The one with gaps is left to the caller. From zeros, a change is the weight itself.
        assert_eq!(updates[at].is_none(), at == 2);
        for (weight, update) in updates[at].iter() {
            assert_matches_reference(weight.stats(), &expected[at]);
            assert_matches_reference(update.stats(), &expected[at]);
        }
    }
}

#[test]
fn an_update_that_is_tiny_or_not_finite_is_measured() {
    for (old, new) in [(0.0, 1e-25), (1.0, f32::NAN), (f32::INFINITY, 1.0)] {
        let (mut snapshot, mut weights) = (vec![0f32; 5000], vec![0f32; 5000]);
        (snapshot[100], weights[100]) = (old, new);
        let change: Vec<f64> = weights.iter().zip(&snapshot).map(|(new, old)| (new - old).into()).collect();
        let tensor = vector(&weights, DType::Float32);
        let (weight, update) =
            measure_updates([(&tensor, bytemuck::cast_slice_mut(&mut snapshot))], Isa::Best)[0].unwrap();
        assert_matches_reference(weight.stats(), &widened(&weights));
        assert_matches_reference(update.stats(), &change);
        assert_eq!(snapshot[100].to_bits(), new.to_bits());
    }
}

#[test]
fn an_empty_tensor_needs_no_aligned_memory() {
    for dtype in DType::iter() {
        let tensor = HostTensor::new(&[], dtype, &[3, 0], &[1, 1]).unwrap();
        assert_eq!([measure(&tensor, Isa::Best), measure_all([&tensor], Isa::Best)[0]], [Moments::default(); 2]);
        assert_eq!(measure_updates([(&tensor, &mut [][..])], Isa::Best), [Some(Default::default())]);
        assert_eq!(crate::fingerprint::of_samples(&tensor, Isa::Best), [0; 3]);
        assert_eq!(units_on(&tensor, 0, Isa::Best), None);
    }
}

#[test]
fn a_view_beyond_its_memory_is_refused() {
    let memory = [0f32; 6];
    let bytes = bytemuck::cast_slice(&memory);
    assert!(HostTensor::new(bytes, DType::Float32, &[2, 3], &[3, 1]).is_some());
    assert!(HostTensor::new(bytes, DType::Float32, &[2, 3], &[4, 1]).is_none());
    assert!(HostTensor::new(bytes, DType::Float32, &[3], &[usize::MAX]).is_none());
}

#[test]
fn a_misaligned_weight_is_read_like_any_other() {
    let weights = Vec::from_iter((0..10_000).map(|at| (at as f32).sin()));
    let mut memory = vec![0f32; weights.len() + 1];
    let shifted = &mut bytemuck::cast_slice_mut::<_, u8>(&mut memory)[1..=size_of_val(&weights[..])];
    shifted.copy_from_slice(bytemuck::cast_slice(&weights));
    let read = |bytes| {
        let (tensor, mut snapshot) = (HostTensor::new(bytes, DType::Float32, &[10_000], &[1]).unwrap(), [1f32; 10_000]);
        let both = measure_updates([(&tensor, bytemuck::cast_slice_mut(&mut snapshot))], Isa::Best)[0].unwrap();
        assert_eq!(snapshot[..], weights);
        [measure(&tensor, Isa::Best), both.0, both.1].map(|moments| moments.stats())
    };
    assert_eq!(read(shifted), read(bytemuck::cast_slice(&weights)));
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: prop::test_runner::RngSeed::Fixed(1), ..Default::default() })]

    #[test]
    fn any_bits_in_any_layout_match_the_reference(
        dtype in prop::sample::select(DType::iter().collect::<Vec<_>>()),
        axes in prop::collection::vec((0usize..30, 0usize..40), 0..4),
        seed: u64,
    ) {
        let (shape, strides): (Vec<_>, Vec<_>) = axes.iter().copied().unzip();
        let memory: Vec<u64> = (0..4000).map(|at| crate::fingerprint::combine([seed, at])).collect();
        let tensor = HostTensor::new(bytemuck::cast_slice(&memory), dtype, &shape, &strides).unwrap();
        let offsets = axes.iter().fold(vec![0], |offsets: Vec<usize>, &(size, stride)| {
            offsets.iter().flat_map(|offset| (0..size).map(move |at| offset + at * stride)).collect()
        });
        let elements = with_element!(dtype, E => {
            let memory: &[E] = bytemuck::cast_slice(&memory);
            widened(&offsets.iter().map(|&offset| memory[offset]).collect::<Vec<_>>())
        });
        // Near the top of f64 the norm itself is out of range.
        prop_assume!(elements.iter().all(|x| !x.is_finite() || x.abs() < 1e305));
        for isa in BOTH {
            assert_matches_reference(measure(&tensor, isa).stats(), &elements);
        }
    }
}
