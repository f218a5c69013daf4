//! Recording does not panic into training, make sparse tensors dense, keep things alive or use up the memory.

use std::fs::{self, File};
use std::path::Path;
use std::process::Command;
use std::sync::{Arc, Barrier, Mutex};
use std::{env, thread};

use parquet::file::reader::SerializedFileReader;
use parquet::record::Field;
use tch::nn::{self, Module, OptimizerConfig, VarStore};
use tch::{Device, Kind, Layout, Tensor};
use tempfile::TempDir;
use traintape::Recorder;

const FLOAT: (Kind, Device) = (Kind::Float, Device::Cpu);
/// Held by the tests that take much memory, since one of them looks at the process's.
static MEMORY: Mutex<()> = Mutex::new(());

/// One column of a kind of row.
fn column(path: &Path, kind: &str, wanted: &str) -> Vec<Field> {
    let rows = SerializedFileReader::new(File::open(path).unwrap()).unwrap().into_iter().map(Result::unwrap);
    rows.filter_map(|row| {
        let field = |column: &str| row.get_column_iter().find(|(own, _)| *own == column).unwrap().1.clone();
        (field("kind") == Field::Str(kind.into())).then(|| field(wanted))
    })
    .collect()
}

fn start(store: &VarStore, strict: bool) -> (TempDir, Recorder) {
    let folder = tempfile::tempdir().unwrap();
    let recorder = Recorder::builder().strict(strict).start(store, folder.path().join("trace.parquet")).unwrap();
    (folder, recorder)
}

fn finished(recorder: Recorder, kind: &str, wanted: &str) -> Vec<Field> {
    let path = recorder.path().unwrap().to_owned();
    recorder.finish().unwrap();
    column(&path, kind, wanted)
}

#[test]
fn sparse_inputs_are_measured_as_they_are() {
    // Dense, it would take 256 GB.
    let shape = [1 << 16, 1 << 20];
    let indices = Tensor::from_slice(&[0i64, 5, 7, 9]).view([2, 2]);
    let coordinates =
        Tensor::sparse_coo_tensor_indices_size(&indices, &Tensor::from_slice(&[3f32, 4.0]), shape, FLOAT, false);
    for input in [coordinates.to_sparse(Some(Layout::SparseCsr), None::<&[i64]>, None), coordinates] {
        let store = VarStore::new(Device::Cpu);
        let (_folder, recorder) = start(&store, true);
        let weight = store.root().ones("weight", &[shape[1], 1]);
        let layer = recorder.layer("product", nn::func(move |x| x.mm(&weight)));
        let mut optimizer = recorder.optimizer(nn::Sgd::default(), &store, 0.1).unwrap();
        optimizer.backward_step(&layer.forward(&input).sum(None));
        assert_eq!(finished(recorder, "input", "l2"), [Field::Double(5.0)]);
    }
}

#[test]
fn what_cannot_be_measured_or_probed_does_not_stop_training() {
    let store = VarStore::new(Device::Cpu);
    let (_folder, recorder) = start(&store, false);
    let layer = recorder.layer("head", nn::linear(store.root() / "head", 2, 1, Default::default()));
    let identity = recorder.layer("identity", nn::func(Tensor::shallow_clone));
    let mut optimizer = recorder.optimizer(nn::Sgd::default(), &store, 0.1).unwrap();
    let x = Tensor::arange(8, FLOAT).view([4, 2]);
    let (rows, strides) = (Tensor::from_slice(&[3i64, 5]).view([2, 1]), Tensor::from_slice(&[1i64, 1]).view([2, 1]));
    let nested = x.view(-1).internal_nested_view_from_buffer(&rows, &strides, &Tensor::from_slice(&[0i64, 3]));
    for odd in [Tensor::new(), nested] {
        recorder.batch(&[&odd], &[]);
        recorder.log_tensor("odd", &odd);
        _ = recorder.criterion("cross_entropy", identity.forward(&odd), [&odd, &odd], tch::Reduction::Mean);
    }
    recorder.probe(|inputs, _| vec![layer.forward(&inputs[0].tr())], &[&x]);
    optimizer.backward_step(&layer.forward(&x).sum(None));
    assert_eq!(finished(recorder, "update", "name").len(), 2);
}

#[test]
fn batches_activations_and_stores_are_not_kept_alive() {
    let _alone = MEMORY.lock();
    let first = VarStore::new(Device::Cpu);
    let (_folder, recorder) = start(&first, true);
    let store = VarStore::new(Device::Cpu);
    let layer = recorder.layer("head", nn::linear(store.root() / "head", 2, 1, Default::default()));
    recorder
        .optimizer(nn::Sgd::default(), &store, 0.1)
        .unwrap()
        .backward_step(&layer.forward(&Tensor::ones([4, 2], FLOAT)).sum(None));

    if let Some(before) = bytes_of("VmRSS:") {
        let batch = Tensor::ones([1 << 25, 2], FLOAT);
        drop((layer.forward(&batch), batch));
        assert!(bytes_of("VmRSS:").unwrap() < before + (100 << 20), "the batch takes 256 MB, and the output 128");
    }
    let variables = Arc::downgrade(&store.variables_);
    drop((store, layer));
    assert_eq!(variables.strong_count(), 0);
}

#[test]
fn a_deep_graph_is_freed() {
    const DEPTH: usize = 50_000;
    let _alone = MEMORY.lock();
    let store = VarStore::new(Device::Cpu);
    let (_folder, recorder) = start(&store, true);
    let cell = recorder.layer("cell", nn::func(Tensor::tanh));
    let mut optimizer = recorder.optimizer(nn::Sgd::default(), &store, 0.1).unwrap();
    let weight = store.root().ones("weight", &[2]);
    optimizer.backward_step(&(0..DEPTH).fold(&weight * 1.0, |state, _| cell.forward(&state)).sum(None));
    assert_eq!(finished(recorder, "update", "name").len(), 1);
}

#[test]
fn a_call_in_another_thread_is_no_part_of_this_threads_call() {
    let store = VarStore::new(Device::Cpu);
    let (_folder, recorder) = start(&store, true);
    let (barrier, x) = (Barrier::new(2), || Tensor::ones([2, 2], FLOAT));
    let waiting = nn::func(|x| {
        barrier.wait();
        barrier.wait();
        x.tanh()
    });
    let (training, serving) = (recorder.layer("training", waiting), recorder.tap("serving"));
    thread::scope(|scope| {
        scope.spawn(|| {
            barrier.wait();
            _ = tch::no_grad(|| serving.forward(&x()));
            barrier.wait();
        });
        _ = training.forward(&x());
    });
    let passes = finished(recorder, "output", "pass");
    assert!(passes.len() == 2 && passes[0] != passes[1], "{passes:?}");
}

fn bytes_of(key: &str) -> Option<u64> {
    let status = fs::read_to_string("/proc/self/status").ok()?;
    Some(status.lines().find_map(|line| line.strip_prefix(key))?.split_whitespace().next()?.parse::<u64>().ok()? << 10)
}

const WEIGHTS: u64 = 64 << 20;

/// Trains, and prints the most address space that it took. Its last batch takes `rows` MB.
fn train(rows: i64) {
    let store = VarStore::new(Device::Cpu);
    let recorder = env::var("TRACE").ok().map(|path| Recorder::builder().strict(true).start(&store, path).unwrap());
    let weights: Vec<_> = (0..4).map(|at| store.root().ones(&at.to_string(), &[WEIGHTS as i64 / 16])).collect();
    let mut step: Box<dyn FnMut(&Tensor)> = match &recorder {
        Some(recorder) => {
            let mut optimizer = recorder.optimizer(nn::Adam::default(), &store, 0.1).unwrap();
            Box::new(move |loss| optimizer.backward_step(loss))
        }
        None => {
            let mut optimizer = nn::Adam::default().build(&store, 0.1).unwrap();
            Box::new(move |loss| optimizer.backward_step(loss))
        }
    };
    for last in [1, rows] {
        let loss = weights.iter().map(|weight| weight.sum(None)).reduce(|sum, term| sum + term).unwrap();
        drop(Tensor::empty([last, 1 << 18], FLOAT));
        step(&loss);
    }
    println!("peak={}=", bytes_of("VmPeak:").unwrap());
}

#[test]
#[cfg(target_os = "linux")]
fn a_run_that_fits_without_the_recorder_fits_with_it() {
    if let Ok(rows) = env::var("ROWS") {
        return train(rows.parse().unwrap());
    }
    let run = |rows: u64, limit: &str, trace: Option<&Path>| {
        let mut command = Command::new("sh");
        command.args(["-c", r#"ulimit -v "$0" && exec "$@""#, limit]).arg(env::current_exe().unwrap());
        command.args(["--nocapture", "a_run_that_fits"]).envs(trace.map(|path| ("TRACE", path)));
        // Otherwise each thread reserves address space, and freed tensors may stay in the heap.
        let allocator = [("MALLOC_ARENA_MAX", "1"), ("MALLOC_MMAP_THRESHOLD_", "1000000"), ("OMP_NUM_THREADS", "1")];
        let done = command.envs(allocator).env("ROWS", rows.to_string()).output().unwrap();
        assert!(done.status.success(), "{}", String::from_utf8_lossy(&done.stderr));
        let printed = String::from_utf8(done.stdout).unwrap();
        printed.split("peak=").nth(1).unwrap().split('=').next().unwrap().parse::<u64>().unwrap()
    };
    // The peak is the optimizer's, or a later batch's, which leaves room during the steps.
    for (rows, updates) in [(1, 0), (512, 8)] {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("trace.parquet");
        let limit = run(rows, "unlimited", None) + WEIGHTS / 2;
        run(rows, &(limit >> 10).to_string(), Some(&path));
        assert_eq!((column(&path, "weight", "name").len(), column(&path, "update", "name").len()), (8, updates));
        let is_said = column(&path, "run", "detail").iter().any(|detail| detail.to_string().contains("no memory"));
        assert_eq!(is_said, updates == 0);
    }
}
