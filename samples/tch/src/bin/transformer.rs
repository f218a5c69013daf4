//! A small transformer that reads a handwritten digit row by row. The lines with `recorder` in
//! them are all that recording adds.

use anyhow::Result;
use clap::Parser;
use tch::nn::{self, Module};
use tch::{Device, Kind, Tensor};
use traintape_samples::{Recording, digits, linear, shuffled_batches, transformer_block, weights_hash};

const WIDTH: i64 = 32;
const HEADS: i64 = 4;
const ROWS: i64 = 8;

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
        .add(linear(&recorder, &root / "embed", 8, WIDTH))
        .add_fn(move |x| x + &positions)
        .add(transformer_block(&recorder, &root / "block0", WIDTH, HEADS))
        .add(transformer_block(&recorder, &root / "block1", WIDTH, HEADS))
        .add_fn(|x| x.mean_dim(1, false, Kind::Float).layer_norm::<Tensor>([WIDTH], None, None, 1e-5, false))
        .add(linear(&recorder, &root / "head", WIDTH, 10));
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
