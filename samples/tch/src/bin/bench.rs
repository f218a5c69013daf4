//! The workloads of `make bench` in tch. For each number that it reads, it takes that many steps
//! and prints the seconds.

use std::path::PathBuf;
use std::time::Instant;

use anyhow::Result;
use clap::{Parser, ValueEnum};
use tch::nn::{self, ModuleT, Path, SequentialT};
use tch::{Device, Kind, Tensor};
use traintape::Recorder;
use traintape_samples::{linear, transformer_block};

const FLOATS: (Kind, Device) = (Kind::Float, Device::Cpu);
const INTEGERS: (Kind, Device) = (Kind::Int64, Device::Cpu);

type Build = fn(&Recorder, &Path) -> SequentialT;

#[derive(Clone, Copy, ValueEnum)]
enum Workload {
    Mlp,
    Resnet,
    Transformer,
}

#[derive(Clone, Copy, ValueEnum)]
enum Watcher {
    Bare,
    Traintape,
}

#[derive(Parser)]
struct Arguments {
    workload: Workload,
    watcher: Watcher,
    output: PathBuf,
}

fn mlp(recorder: &Recorder, root: &Path) -> SequentialT {
    let hidden =
        |layers: SequentialT, (name, from)| layers.add(linear(recorder, root / name, from, 256)).add_fn(Tensor::relu);
    [("first", 784), ("second", 256)].into_iter().fold(nn::seq_t(), hidden).add(linear(
        recorder,
        root / "head",
        256,
        10,
    ))
}

fn normed_convolution(recorder: &Recorder, path: Path, [from, to, size, stride]: [i64; 4]) -> SequentialT {
    let name = |part| path.components().chain([part]).collect::<Vec<_>>().join(".");
    let config = nn::ConvConfig { stride, padding: size / 2, bias: false, ..Default::default() };
    nn::seq_t()
        .add(recorder.layer(&name("conv"), nn::conv2d(&path / "conv", from, to, size, config)))
        .add(recorder.layer_t(&name("norm"), nn::batch_norm2d(&path / "norm", to, Default::default())))
}

fn resnet(recorder: &Recorder, root: &Path) -> SequentialT {
    let mut net =
        normed_convolution(recorder, root / "stem", [3, 64, 7, 2]).add_fn(|x| x.relu().max_pool2d(3, 2, 1, 1, false));
    for (at, pair) in [64, 64, 64, 128, 128, 256, 256, 512, 512].windows(2).enumerate() {
        let (path, from, to) = (root / at, pair[0], pair[1]);
        let first = normed_convolution(recorder, &path / "first", [from, to, 3, to / from]);
        let second = normed_convolution(recorder, &path / "second", [to, to, 3, 1]);
        let skip =
            if from == to { nn::seq_t() } else { normed_convolution(recorder, &path / "skip", [from, to, 1, 2]) };
        net = net.add_fn_t(move |x, train| {
            (x.apply_t(&first, train).relu().apply_t(&second, train) + x.apply_t(&skip, train)).relu()
        });
    }
    net.add_fn(|x| x.mean_dim([2, 3].as_slice(), false, None)).add(linear(recorder, root / "head", 512, 1000))
}

fn transformer(recorder: &Recorder, root: &Path) -> SequentialT {
    let tokens =
        nn::seq_t().add(recorder.layer("tokens", nn::embedding(root / "tokens", 1000, 384, Default::default())));
    let blocks = (0..6).fold(tokens, |net, at| net.add(transformer_block(recorder, root / at, 384, 6)));
    blocks.add(linear(recorder, root / "head", 384, 1000)).add_fn(|x| x.flatten(0, 1))
}

fn main() -> Result<()> {
    let Arguments { workload, watcher, output } = Arguments::parse();
    let store = nn::VarStore::new(Device::Cpu);
    let recorder = match watcher {
        Watcher::Bare => Recorder::off(),
        Watcher::Traintape => Recorder::new(&store, output)?,
    };
    let (build, batch): (Build, fn() -> _) = match workload {
        Workload::Mlp => (mlp, || (Tensor::randn([128, 784], FLOATS), Tensor::randint(10, [128], INTEGERS))),
        Workload::Resnet => {
            (resnet, || (Tensor::randn([32, 3, 64, 64], FLOATS), Tensor::randint(1000, [32], INTEGERS)))
        }
        Workload::Transformer => {
            (transformer, || (Tensor::randint(1000, [16, 128], INTEGERS), Tensor::randint(1000, [2048], INTEGERS)))
        }
    };
    let (net, batches) = (build(&recorder, &store.root()), Vec::from_iter(std::iter::repeat_with(batch).take(32)));
    let mut batches = batches.iter().cycle();
    let mut optimizer = recorder.optimizer(nn::AdamW::default(), &store, 1e-4)?;
    for line in std::io::stdin().lines() {
        let (steps, began) = (line?.parse()?, Instant::now());
        for (inputs, targets) in batches.by_ref().take(steps) {
            recorder.batch(&[inputs], &[targets]);
            optimizer.backward_step(&recorder.cross_entropy_for_logits(&net.forward_t(inputs, true), targets));
        }
        println!("{}", began.elapsed().as_secs_f64());
    }
    Ok(recorder.finish()?)
}
