//! Trains a small classifier on handwritten digits, healthy unless `--fault` breaks it.

use anyhow::Result;
use clap::{Parser, ValueEnum};
use tch::nn::{self, Module};
use tch::{Device, Kind, Reduction, Tensor};
use traintape_samples::{Recording, digits, shuffled_batches, weights_hash};

const WIDTH: i64 = 64;

/// Each is named after the rule that should find it.
#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Fault {
    /// One image of batch 60 holds a NaN.
    NonFinite,
    /// Twelve sigmoid layers under plain SGD.
    VanishingGradient,
    /// Five sine layers, without the initialisation that they need.
    ExplodingGradient,
    /// The features are detached before the head.
    MissingGradient,
    /// The features are rounded, and rounding has no slope.
    ZeroGradient,
    /// Adam's epsilon is 1e8 where 1e-8 was meant.
    StalledWeights,
    /// Adam at a rate of 1.
    LrTooHigh,
    /// Adam at a rate of 1e-7.
    LrTooLow,
    /// The model is given noise in place of the images.
    FlatLoss,
    /// The gradients' sign is flipped.
    RisingLoss,
    /// The reconstruction error is summed, not averaged, and weighted by 100.
    LossImbalance,
    /// The batch iterator never advances.
    DuplicateBatch,
}

#[derive(Parser)]
struct Arguments {
    /// What to break.
    #[arg(long)]
    fault: Option<Fault>,
    #[command(flatten)]
    recording: Recording,
}

fn main() -> Result<()> {
    let Arguments { fault, recording } = Arguments::parse();
    let has = |wanted| fault == Some(wanted);
    tch::manual_seed(recording.seed);
    let device = Device::cuda_if_available();
    let (images, labels) = digits(device)?;

    let store = nn::VarStore::new(device);
    let recorder = recording.start(&store)?;
    let linear = |name: &str, from, to| {
        let path = name.split('.').fold(store.root(), |path, part| path / part);
        recorder.layer(name, nn::linear(path, from, to, Default::default()))
    };
    let (activation, depth): (fn(&Tensor) -> Tensor, _) = match fault {
        Some(Fault::VanishingGradient) => (Tensor::sigmoid, 12),
        Some(Fault::ExplodingGradient) => (|x| (x * 30.0).sin(), 5),
        _ => (Tensor::relu, 3),
    };
    let encoder = (0..depth)
        .fold(nn::seq(), |layers, at| layers.add(linear(&format!("encoder.{at}"), WIDTH, WIDTH)).add_fn(activation));
    let (encoder, head, decoder) =
        (recorder.layer("encoder", encoder), linear("head", WIDTH, 10), linear("decoder", WIDTH, 64));

    let mut optimizer = match fault {
        Some(Fault::VanishingGradient | Fault::ExplodingGradient) => {
            recorder.optimizer(nn::Sgd::default(), &store, 0.05)?
        }
        Some(Fault::LrTooHigh) => recorder.optimizer(nn::Adam::default(), &store, 1.0)?,
        Some(Fault::LrTooLow) => recorder.optimizer(nn::Adam::default(), &store, 1e-7)?,
        Some(Fault::StalledWeights) => recorder.optimizer(nn::Adam::default().eps(1e8), &store, 2e-3)?,
        _ => recorder.optimizer(nn::Adam::default(), &store, 2e-3)?,
    };

    for (step, mut batch) in shuffled_batches(images.size()[0], 32, device).take(recording.steps).enumerate() {
        if has(Fault::DuplicateBatch) {
            batch = Tensor::arange(32, (Kind::Int64, device));
        }
        let (mut x, y) = (images.index_select(0, &batch), labels.index_select(0, &batch));
        if has(Fault::NonFinite) && step == 60 {
            _ = x.get(3).get(20).fill_(f64::NAN);
        }
        if has(Fault::FlatLoss) {
            x = x.rand_like();
        }
        recorder.batch(&[&x], &[&y]);

        let features = match encoder.forward(&x) {
            features if has(Fault::MissingGradient) => features.detach(),
            features if has(Fault::ZeroGradient) => features.round(),
            features => features,
        };
        let class = recorder.cross_entropy_for_logits(&head.forward(&features), &y);
        let (reduction, weight) =
            if has(Fault::LossImbalance) { (Reduction::Sum, 100.0) } else { (Reduction::Mean, 1.0) };
        let pixels = recorder.mse_loss(&decoder.forward(&features), &x, reduction);
        let loss = recorder.term("class", &class) + recorder.term("pixels", &pixels) * weight;

        optimizer.zero_grad();
        optimizer.backward(&loss);
        for variable in optimizer.trainable_variables().iter().filter(|_| has(Fault::RisingLoss)) {
            _ = variable.grad().neg_();
        }
        optimizer.step();
    }
    println!("trained on {device:?}; weights {:016x}", weights_hash(&store)?);
    Ok(recorder.finish()?)
}
