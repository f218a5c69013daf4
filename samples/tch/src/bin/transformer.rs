//! A small transformer that reads a handwritten digit row by row. The lines with `recorder` in
//! them are all that recording adds.

use anyhow::Result;
use clap::Parser;
use tch::nn::{self, Module};
use tch::{Device, Kind, Tensor};
use traintape::Recorder;
use traintape_samples::{Recording, digits, shuffled_batches, weights_hash};

const WIDTH: i64 = 32;
const HEADS: i64 = 4;
const ROWS: i64 = 8;

fn block(recorder: &Recorder, path: nn::Path, name: &str) -> impl Module + use<> {
    let linear = |part, from, to| {
        recorder.layer(&format!("{name}.{part}"), nn::linear(&path / part, from, to, Default::default()))
    };
    let norm =
        |part| recorder.layer(&format!("{name}.{part}"), nn::layer_norm(&path / part, vec![WIDTH], Default::default()));
    let (first_norm, qkv, merge) = (norm("norm1"), linear("qkv", WIDTH, 3 * WIDTH), linear("merge", WIDTH, WIDTH));
    let (second_norm, up, down) = (norm("norm2"), linear("up", WIDTH, 2 * WIDTH), linear("down", 2 * WIDTH, WIDTH));
    nn::func(move |x| {
        // (3, batch, heads, rows, width of a head)
        let parts = x.apply(&first_norm).apply(&qkv).view([-1, ROWS, 3, HEADS, WIDTH / HEADS]).permute([2, 0, 3, 1, 4]);
        let scores = parts.get(0).matmul(&parts.get(1).transpose(-2, -1)) / ((WIDTH / HEADS) as f64).sqrt();
        let x = x + scores
            .softmax(-1, Kind::Float)
            .matmul(&parts.get(2))
            .transpose(1, 2)
            .reshape([-1, ROWS, WIDTH])
            .apply(&merge);
        &x + x.apply(&second_norm).apply(&up).gelu("none").apply(&down)
    })
}

fn main() -> Result<()> {
    let recording = Recording::parse();
    tch::manual_seed(recording.seed);
    let device = Device::cuda_if_available();
    let (images, labels) = digits(device)?;

    let store = nn::VarStore::new(device);
    let recorder = recording.start(&store)?;
    let root = store.root();
    let positions = root.randn("positions", &[ROWS, WIDTH], 0.0, 0.5);
    let net = nn::seq()
        .add(recorder.layer("embed", nn::linear(&root / "embed", 8, WIDTH, Default::default())))
        .add_fn(move |x| x + &positions)
        .add(block(&recorder, &root / "block0", "block0"))
        .add(block(&recorder, &root / "block1", "block1"))
        .add_fn(|x| x.mean_dim(1, false, Kind::Float).layer_norm::<Tensor>([WIDTH], None, None, 1e-5, false))
        .add(recorder.layer("head", nn::linear(&root / "head", WIDTH, 10, Default::default())));
    let mut optimizer = recorder.optimizer(nn::AdamW::default(), &store, 0.0)?;

    for (batch, step) in shuffled_batches(images.size()[0], 32, device).take(recording.steps).zip(1..) {
        let (x, y) = (images.index_select(0, &batch).view([-1, ROWS, 8]), labels.index_select(0, &batch));
        recorder.batch(&[&x], &[&y]);
        optimizer.set_lr(3e-3 * (f64::from(step) / 20.0).min(1.0));
        optimizer.backward_step_clip_norm(&recorder.cross_entropy_for_logits(&net.forward(&x), &y), 1.0);
    }
    println!("trained on {device:?}; weights {:016x}", weights_hash(&store)?);
    Ok(recorder.finish()?)
}
