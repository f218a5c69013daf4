//! Holds the kernel against the CPU's, on a device's first use.
//!
//! It runs on a stream of its own and on memory of its own, so it waits for none of the program's work, and
//! cannot harm the program's tensors.

use std::time::{Duration, Instant};

use half::{bf16, f16};
use strum::IntoEnumIterator;

use super::driver::{Current, Handle, Result};
use super::gpu::{Gpu, Launcher};
use super::mapped::Piece;
use super::plan::Task;
use super::{DType, Stream, Tensor, results};
use crate::kernel::{self, HostTensor, Isa};
use crate::{Moments, Reading, Samples, fingerprint};

/// Enough for several blocks of each entry.
const ELEMENTS: usize = 18_000;
/// The device may be busy with other work.
const LONGEST_WAIT: Duration = Duration::from_secs(30);
const TOLERANCE: f64 = 1e-4;

/// An offset, a shape and strides: misaligned, rows with gaps, short samples, and neither dense nor in order.
const VIEWS: [(usize, &[usize], &[usize]); 4] =
    [(1, &[2, 8_999], &[8_999, 1]), (0, &[40, 200], &[400, 1]), (0, &[300, 3], &[3, 1]), (3, &[7, 5, 9], &[2, 0, 31])];

pub(super) fn agree(found: Moments, expected: Moments) -> bool {
    let exact =
        |own: Moments| (own.finite, own.nans, own.positive_infs, own.negative_infs, own.zeros, own.min, own.max);
    let (own, other) = (found.stats(), expected.stats());
    let is_close = |own: f64, other: f64| (own - other).abs() <= TOLERANCE * expected.mean.hypot(expected.std);
    exact(found) == exact(expected) && is_close(own.mean, other.mean) && is_close(own.std, other.std)
}

/// Elements on the host and their copy that the device can reach. Some are zero, and a few are not finite.
struct Data {
    dtype: kernel::DType,
    words: Vec<u64>,
    mapped: Piece,
}

impl Data {
    fn new(launcher: &mut Launcher, dtype: kernel::DType, seed: u64) -> Result<Self> {
        let mut words = vec![0; ELEMENTS * dtype.size() / size_of::<u64>()];
        for (at, element) in bytemuck::cast_slice_mut::<_, u8>(&mut words).chunks_mut(dtype.size()).enumerate() {
            let whole = if at % 3 == 2 { 0 } else { (fingerprint::combine([seed, at as u64]) % 200) as i64 - 60 };
            let value = [f32::NAN, f32::INFINITY, f32::NEG_INFINITY, 1e30].get(at.wrapping_sub(500)).copied();
            let value = value.filter(|_| seed == 0).unwrap_or(whole as f32 / 7.0);
            let bits = match dtype {
                kernel::DType::Float32 => value.to_bits().into(),
                kernel::DType::Bfloat16 => bf16::from_f32(value).to_bits().into(),
                kernel::DType::Float16 => f16::from_f32(value).to_bits().into(),
                kernel::DType::Float64 => f64::from(value).to_bits(),
                kernel::DType::Bool => (whole > 0).into(),
                kernel::DType::Int64 => whole.unsigned_abs(),
                _ => whole as u64,
            };
            element.copy_from_slice(&bits.to_le_bytes()[..dtype.size()]);
        }
        Ok(Self { dtype, mapped: launcher.slabs.holding(launcher.current, &words)?, words })
    }

    fn view(&self, (offset, shape, strides): (usize, &[usize], &[usize])) -> Option<(HostTensor<'_>, Tensor)> {
        let (start, dtype) = (offset * self.dtype.size(), <&str>::from(self.dtype).parse::<DType>().ok()?);
        let on_host = HostTensor::new(&bytemuck::cast_slice(&self.words)[start..], self.dtype, shape, strides)?;
        let (stream, address) = (Stream { device: 0, handle: 0 }, self.mapped.address + start as u64);
        Some((on_host, Tensor { stream, address, dtype, shape: shape.into(), strides: strides.into() }))
    }
}

/// What the kernel will find, and what it should.
#[derive(Default)]
struct Answers {
    moments: Vec<(Reading, Moments)>,
    words: Vec<(Option<Samples>, Option<Samples>)>,
    /// Pieces and what they should hold in the end. Only a snapshot may change.
    memory: Vec<(Piece, Vec<u64>)>,
}

impl Answers {
    fn ask(&mut self, launcher: &mut Launcher, dtype: kernel::DType) -> Result<()> {
        const REFUSED: &str = "it refused a tensor of its self-check";
        let [spoilt, clean, mut snapshot] = {
            let [spoilt, clean, snapshot] = [0, 1, 2].map(|seed| Data::new(launcher, dtype, seed));
            [spoilt?, clean?, snapshot?]
        };
        let views = VIEWS.iter().map(|&view| clean.view(view)).chain([spoilt.view(VIEWS[0])]);
        let (on_host, tensors): (Vec<_>, Vec<_>) = views.collect::<Option<_>>().ok_or(REFUSED)?;
        let mut tasks = tensors.iter().map(Task::of_tensor).collect::<Option<Vec<_>>>().ok_or(REFUSED)?;
        let (all, expected) = (Vec::from_iter(&tensors), kernel::measure_all(&on_host, Isa::Best));
        self.moments.push((launcher.moments(&all[..1], &mut tasks[..1], false)?.remove(0), expected[0]));
        self.moments.extend(launcher.moments(&all, &mut tasks, false)?.into_iter().zip(expected));
        for (on_host, tensor) in on_host.iter().zip(&tensors) {
            self.words.push((launcher.samples(tensor)?, Some(Samples::of_tensor(on_host))));
        }
        for axis in 0..2 {
            self.words.push((launcher.units(&tensors[2], axis)?, Samples::of_units(&on_host[2], axis)));
        }
        if let Some(expected) = kernel::tally_classes(&on_host[0], Some(0)) {
            let found = launcher.classes(&tensors[0], 201, Some(0))?.ok_or(REFUSED)?;
            self.moments.extend(found.into_iter().zip(expected.map(Moments::of)));
        }
        let whole = (0, &[ELEMENTS][..], &[1][..]);
        let ((weight, on_device), (_, copy)) = clean.view(whole).zip(snapshot.view(whole)).ok_or(REFUSED)?;
        let found = launcher.moments(&[&on_device], &mut [Task::of_update(&on_device, &copy).ok_or(REFUSED)?], true)?;
        let expected = kernel::measure_updates([(&weight, bytemuck::cast_slice_mut(&mut snapshot.words))], Isa::Best);
        self.moments.extend(found.into_iter().zip(<[_; 2]>::from(expected[0].ok_or(REFUSED)?)));
        self.memory.extend([spoilt, clean, snapshot].map(|data| (data.mapped, data.words)));
        Ok(())
    }

    fn are_right(&self) -> bool {
        let words = |samples: &Option<Samples>| samples.as_ref().and_then(Samples::fingerprints).cloned();
        self.moments.iter().all(|(found, expected)| found.moments().is_some_and(|found| agree(found, *expected)))
            && self.words.iter().all(|(found, expected)| words(found) == words(expected))
            && self.memory.iter().all(|(piece, expected)| piece.read().eq(expected.iter().copied()))
    }
}

fn run_on(gpu: &mut Gpu, current: &Current, stream: Handle) -> Result<()> {
    let (mut launcher, mut answers) = (gpu.on(current, stream)?, Answers::default());
    kernel::DType::iter().try_for_each(|dtype| answers.ask(&mut launcher, dtype))?;
    launcher.send()?;
    let deadline = Instant::now() + LONGEST_WAIT;
    while !current.is_idle(stream)? {
        if Instant::now() > deadline {
            return Err("its self-check did not finish".into());
        }
        std::thread::sleep(Duration::from_micros(200));
    }
    results::receive();
    gpu.retire(stream);
    if answers.are_right() { Ok(()) } else { Err("its self-check gave wrong results".into()) }
}

/// A device that fails it must not be used again.
pub(super) fn run(gpu: &mut Gpu, current: &Current) -> Result<()> {
    current.with_own_stream(|stream| run_on(gpu, current, stream))
}
