//! A convolutional classifier of handwritten digits, with accumulation, clipping and evaluation.
//! The lines with `recorder` in them are all that recording adds.

use anyhow::Result;
use clap::Parser;
use tch::nn::{self, ModuleT};
use tch::{Device, Tensor};
use traintape_samples::{Recording, digits, shuffled_batches, weights_hash};

const TRAINING: i64 = 1500;
const ACCUMULATED: usize = 2;

fn main() -> Result<()> {
    let recording = Recording::parse();
    tch::manual_seed(recording.seed);
    let device = Device::cuda_if_available();
    let (images, labels) = digits(device)?;
    let images = images.view([-1, 1, 8, 8]);
    let held_out = [&images, &labels].map(|all| all.slice(0, TRAINING, None, 1));

    let store = nn::VarStore::new(device);
    let recorder = recording.start(&store)?;
    let (root, padded) = (store.root(), nn::ConvConfig { padding: 1, ..Default::default() });
    let net = nn::seq_t()
        .add(recorder.layer("first", nn::conv2d(&root / "first", 1, 8, 3, padded)))
        .add(recorder.layer_t("norm", nn::batch_norm2d(&root / "norm", 8, Default::default())))
        .add_fn(|x| x.relu().max_pool2d_default(2)) // (batch, 8, 4, 4)
        .add(recorder.layer("second", nn::conv2d(&root / "second", 8, 16, 3, padded)))
        .add_fn_t(|x, train| x.relu().flat_view().dropout(0.1, train))
        .add(recorder.layer("head", nn::linear(&root / "head", 256, 10, Default::default())));
    let mut optimizer = recorder.optimizer(nn::Adam::default(), &store, 3e-3)?;
    recorder.probe(|inputs, train| vec![net.forward_t(&inputs[0], train)], &[&images.narrow(0, 0, 8)]);
    let loss_of = |x: &Tensor, y: &Tensor, train| {
        recorder.batch(&[x], &[y]);
        recorder.cross_entropy_for_logits(&net.forward_t(x, train), y)
    };

    let mut batches = shuffled_batches(TRAINING, 20, device);
    for step in 1..=recording.steps {
        optimizer.zero_grad();
        for batch in batches.by_ref().take(ACCUMULATED) {
            let loss = loss_of(&images.index_select(0, &batch), &labels.index_select(0, &batch), true);
            optimizer.backward(&(loss / ACCUMULATED as f64));
        }
        optimizer.clip_grad_norm(1.0);
        optimizer.step();
        if step % 25 == 0 {
            let loss = recorder.eval("val", || loss_of(&held_out[0], &held_out[1], false));
            println!("step {step}: validation loss {:.4}", loss.double_value(&[]));
        }
    }
    println!("trained on {device:?}; weights {:016x}", weights_hash(&store)?);
    Ok(recorder.finish()?)
}
