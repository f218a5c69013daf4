use std::collections::VecDeque;
use std::fs::File;
use std::path::Path;
use std::sync::{Condvar, Mutex};
use std::thread::{self, ThreadId};
use std::time::Duration;

use parquet::file::reader::SerializedFileReader;
use parquet::record::Field;
use tch::nn::{self, Module};

use super::*;
use crate::Recorder;

/// Holds each copy back until the test opens it, and hands out garbage meanwhile.
#[derive(Default)]
struct LateLink {
    state: Mutex<LateState>,
    opened: Condvar,
    /// Whether every step counts as a long one. Otherwise none does, however slow the machine.
    has_long_steps: bool,
}

#[derive(Default)]
struct LateState {
    is_open: bool,
    under_way: VecDeque<Tensor>,
    sizes: Vec<usize>,
    waiters: Vec<ThreadId>,
}

impl LateLink {
    fn open(&self) {
        self.state.lock().unwrap().is_open = true;
        self.opened.notify_all();
    }
}

impl Link for LateLink {
    fn longest_wait(&self) -> Duration {
        if self.has_long_steps { Duration::ZERO } else { Duration::MAX }
    }

    fn start(&self, words: Tensor) -> Result<Tensor, TchError> {
        let garbage = words.full_like(-1);
        let mut state = self.state.lock().unwrap();
        state.sizes.push(words.numel());
        state.under_way.push_back(words);
        Ok(garbage)
    }

    fn wait(&self, mut started: Tensor) -> Result<Tensor, TchError> {
        let mut state = self.opened.wait_while(self.state.lock().unwrap(), |state| !state.is_open).unwrap();
        state.waiters.push(thread::current().id());
        started.copy_(&state.under_way.pop_front().unwrap());
        Ok(started)
    }
}

/// The same numbers on every call, whatever other tests draw from libtorch's generator.
fn wave(shape: &[i64], phase: f64) -> Tensor {
    let positions = Tensor::arange(shape.iter().product::<i64>(), (Kind::Double, Device::Cpu));
    (positions.square() * 0.37 + phase).sin().reshape(shape).to_kind(Kind::Float)
}

fn awkward_tensors() -> Vec<Tensor> {
    let x = wave(&[37, 300], 0.0);
    let special = Tensor::from_slice(&[1.0, f32::NAN, f32::INFINITY, f32::NEG_INFINITY, 0.0, -3.0]);
    let mut tensors =
        vec![&x + 100.0, &x * 1e-30, &x * 1e30, x.tr(), x.slice(1, 1, 200, 3), x.get(0).expand([4, 300], false)];
    tensors.extend([x.gt(0.0), x.get(0).get(1), x.narrow(0, 0, 0), special.full_like(f64::NAN), special]);
    let kinds = [Kind::Half, Kind::BFloat16, Kind::Double, Kind::Int8, Kind::Int16, Kind::Int, Kind::Int64];
    tensors.extend(kinds.map(|kind| (&x * 100.0).to_kind(kind)));
    tensors
}

#[track_caller]
fn assert_close(found: f64, expected: f64, scale: f64) {
    assert!((found - expected).abs() <= 1e-5 * scale.abs(), "{found} is not {expected}");
}

fn assert_agrees_with_the_cpu_kernel(mut meter: Meter, device: Device) {
    for tensor in awkward_tensors() {
        let moved = tensor.to_device(device);
        let (reading, samples) = (meter.tensor(&moved).unwrap(), meter.samples(&moved).unwrap());
        meter.drain().unwrap();
        let found = reading.moments().unwrap().stats();
        let expected = Meter::default().tensor(&tensor).unwrap().moments().unwrap().stats();
        assert_eq!(
            (found.numel, found.nan_count, found.inf_count, found.zero_count, found.min, found.max),
            (expected.numel, expected.nan_count, expected.inf_count, expected.zero_count, expected.min, expected.max),
        );
        assert_close(found.l2, expected.l2, expected.l2);
        assert_close(found.std, expected.std, expected.std);
        // The CPU kernel takes it for updates only.
        let wide = tensor.to_kind(Kind::Double);
        let mean_abs =
            wide.masked_select(&wide.isfinite()).abs().mean(None).nan_to_num(0.0, None, None).double_value(&[]);
        assert_close(found.mean, expected.mean, mean_abs);
        assert_close(found.mean_abs, mean_abs, mean_abs);
        assert_eq!(samples.fingerprints(), Meter::default().samples(&tensor).unwrap().fingerprints());
    }
}

#[test]
fn the_device_reducer_agrees_with_the_cpu_kernel() {
    let link = Arc::new(LateLink::default());
    link.open();
    assert_agrees_with_the_cpu_kernel(Meter { simulated: Some(link), ..Meter::default() }, Device::Cpu);
}

#[test]
fn small_pieces_give_the_same_numbers() {
    let link = Arc::new(LateLink::default());
    link.open();
    let meter = Meter { simulated: Some(link), piece_size: PieceSize(250), ..Meter::default() };
    assert_agrees_with_the_cpu_kernel(meter, Device::Cpu);
}

#[test]
fn a_cuda_error_is_no_panic() {
    let missing = Device::Cuda(tch::Cuda::device_count() as usize);
    assert!(missing.wait(Tensor::from(1i64)).is_err());
    assert_eq!(crate::libtorch::free_bytes(missing), None);
    assert!(tch::Cuda::is_available() || current_stream(missing).is_none());
}

const STEPS: usize = 6;

fn train(path: &Path, device: Device, link: Option<Arc<LateLink>>) -> Recorder {
    train_with(path, device, Meter { simulated: link.map(|link| link as Arc<dyn Link>), ..Meter::default() })
}

fn train_with(path: &Path, device: Device, meter: Meter) -> Recorder {
    let store = nn::VarStore::new(device);
    let recorder = Recorder::new(&store, path).unwrap();
    recorder.session.state().meter = meter;
    let linear = |name: &str, from, to| {
        let mut layer =
            nn::linear(store.root() / name, from, to, nn::LinearConfig { bias: false, ..Default::default() });
        tch::no_grad(|| layer.ws.copy_(&(wave(&[to, from], 1.0) * 0.1)));
        recorder.layer(name, layer)
    };
    let net = nn::seq().add(linear("hidden", 64, 256)).add_fn(Tensor::tanh).add(linear("head", 256, 1));
    let mut optimizer = recorder.optimizer(nn::Sgd::default(), &store, 0.01).unwrap();
    for step in 0..STEPS {
        let (x, y) = (wave(&[32, 64], step as f64).to(device), wave(&[32, 1], 2.0).to(device));
        recorder.batch(&[&x], &[&y]);
        optimizer.backward_step(&net.forward(&x).mse_loss(&y, tch::Reduction::Mean));
    }
    recorder
}

/// Each row's step, kind, name and samples' fingerprints, and its norm.
fn norms(path: &Path) -> Vec<(String, f64)> {
    let mut private = traintape_schemas::privacy::file::Reader::find(path, |_| true).unwrap();
    let samples: HashMap<_, _> = private.rows().map(|exact| (exact.order.to_string(), exact.samples)).collect();
    let rows = SerializedFileReader::new(File::open(path).unwrap()).unwrap().into_iter();
    rows.filter_map(|row| {
        let row: HashMap<_, _> = row.unwrap().into_columns().into_iter().collect();
        let Field::Double(l2) = row["l2"] else { return None };
        (row["name"] != Field::Str(traintape_schemas::signals::MEMORY.name.into())).then_some(())?;
        let key = ["step", "kind", "name"].map(|column| row[column].to_string()).join(" ");
        Some((format!("{key} {:?}", samples.get(&row["order"].to_string())), l2))
    })
    .collect()
}

fn assert_same_trace_as_on_the_cpu(path: &Path) {
    let reference = path.with_file_name("cpu.parquet");
    train(&reference, Device::Cpu, None).finish().unwrap();
    let (found, expected) = (norms(path), norms(&reference));
    assert!(expected.len() > 15 * STEPS && found.len() == expected.len());
    for (found, expected) in found.iter().zip(&expected) {
        assert_eq!(found.0, expected.0);
        assert_close(found.1, expected.1, expected.1);
    }
}

#[test]
fn the_device_reducer_finds_the_cpus_units_and_classes() {
    let link = Arc::new(LateLink::default());
    link.open();
    assert_finds_units_and_classes(Meter::default());
    assert_finds_units_and_classes(Meter { simulated: Some(link), ..Meter::default() });
}

fn assert_finds_units_and_classes(mut meter: Meter) {
    let maps = Tensor::arange(2 * 11 * 3, (Kind::Float, Device::Cpu))
        .view([2, 11, 3])
        .remainder(33)
        .f_sub_scalar(20)
        .unwrap()
        .relu();
    let targets = Tensor::from_slice(&[0i64, 2, -100, 2]);
    let (units, tally) = (meter.units(&maps, 1).unwrap(), meter.classes(&targets, 3, -100).unwrap());
    meter.drain().unwrap();
    let on: Vec<u8> = units.fingerprints().unwrap().iter().flat_map(|word| word.to_ne_bytes()).collect();
    assert_eq!(on[..11], [0, 0, 0, 0, 0, 0, 0, 1, 1, 1, 1]);
    for (reading, expected) in tally.iter().zip([3.0, 2.0, 0.636_514]) {
        assert!((reading.moments().unwrap().stats().mean - expected).abs() < 1e-5);
    }
}

#[cfg(target_os = "linux")]
#[test]
#[allow(unsafe_code)]
fn the_cuda_kernel_does_all_that_on_the_stand_in_for_the_driver() {
    if tch::Cuda::is_available() {
        return; // A process has one driver, and `cuda_agrees_with_the_cpu` needs the real one.
    }
    let folder = tempfile::tempdir().unwrap();
    let (driver, path) = (folder.path().join("driver.so"), folder.path().join("cuda.parquet"));
    let builder = concat!(env!("CARGO_MANIFEST_DIR"), "/../../tests/programs/cuda_stand_in.py");
    assert!(std::process::Command::new("python3").arg(builder).arg(&driver).status().unwrap().success());
    // SAFETY: it is the library that was just built, and these are its functions' types.
    let library = unsafe { libloading::Library::new(&driver) }.unwrap();
    unsafe { library.get::<extern "C" fn()>(b"stand_in_be_prompt") }.unwrap()();
    let breaches = unsafe { library.get::<extern "C" fn() -> *const u8>(b"stand_in_breaches") }.unwrap();
    let link = Arc::new(LateLink::default());
    link.open();
    let meter = || Meter { simulated: Some(link.clone()), simulated_driver: Some(driver.clone()), ..Meter::default() };

    // Torch ops take each dtype's first tensor, and none after that.
    assert_agrees_with_the_cpu_kernel(meter(), Device::Cpu);
    link.state.lock().unwrap().sizes.clear();
    assert_finds_units_and_classes(meter());
    train_with(&path, Device::Cpu, meter()).finish().unwrap();
    assert_eq!(link.state.lock().unwrap().sizes, [0; 0]);
    assert_same_trace_as_on_the_cpu(&path);
    assert_agrees_with_the_cpu_kernel(meter(), Device::Cpu);
    assert_eq!(unsafe { *breaches() }, 0, "the stand-in has noted a breach of the driver's rules");
}

#[test]
fn training_never_waits_and_makes_one_small_copy_a_step() {
    let folder = tempfile::tempdir().unwrap();
    let (path, link) = (folder.path().join("late.parquet"), Arc::new(LateLink::default()));
    // Nothing arrives until all the steps are over, so a wait would hang here.
    let recorder = train(&path, Device::Cpu, Some(link.clone()));
    let sizes = link.state.lock().unwrap().sizes.clone();
    link.open();
    recorder.finish().unwrap();

    assert_eq!(sizes.len(), STEPS);
    assert!(sizes.iter().all(|&words| words < 200), "{sizes:?}");
    assert!(!link.state.lock().unwrap().waiters.contains(&thread::current().id()));
    assert_same_trace_as_on_the_cpu(&path);
}

#[test]
fn a_long_step_sends_its_numbers_before_it_ends() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("long.parquet");
    let link = Arc::new(LateLink { has_long_steps: true, ..LateLink::default() });
    link.open();
    train(&path, Device::Cpu, Some(link.clone())).finish().unwrap();
    assert!(link.state.lock().unwrap().sizes.len() > 10 * STEPS);
    assert_same_trace_as_on_the_cpu(&path);
}

#[test]
#[ignore = "needs a CUDA GPU; `make test` runs it where there is one"]
fn cuda_agrees_with_the_cpu() {
    assert_agrees_with_the_cpu_kernel(Meter::default(), Device::Cuda(0));
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("cuda.parquet");
    train(&path, Device::Cuda(0), None).finish().unwrap();
    assert_same_trace_as_on_the_cpu(&path);
}
