//! A recorded tch run ends on the same weights as a bare one.

use tch::nn::{self, ModuleT, OptimizerConfig, VarStore};
use tch::{Device, Tensor};
use traintape::Recorder;
use traintape_samples::{digits, shuffled_batches, weights_hash};

fn named(recorder: Option<&Recorder>, name: &str, layer: impl ModuleT + 'static) -> Box<dyn ModuleT> {
    match recorder {
        Some(recorder) => Box::new(recorder.layer_t(name, layer)),
        None => Box::new(layer),
    }
}

/// Has what could upset a tap: a tensor with several uses, a view, an op in place, and dropout.
fn loss_function(store: &VarStore, recorder: Option<&Recorder>) -> impl Fn(&Tensor, &Tensor) -> [Tensor; 2] + use<> {
    let root = store.root();
    let padded = nn::ConvConfig { padding: 1, ..Default::default() };
    let stem = named(recorder, "stem", nn::conv2d(&root / "stem", 1, 8, 3, padded));
    let norm = named(recorder, "norm", nn::batch_norm2d(&root / "norm", 8, Default::default()));
    let branch = named(recorder, "branch", nn::conv2d(&root / "branch", 8, 8, 3, padded));
    let gate = named(recorder, "gate", nn::func(|x| x * x.sigmoid() + x.tanh()));
    let flatten = named(recorder, "flatten", nn::func_t(|x, train| x.flat_view().dropout(0.2, train)));
    let head = named(recorder, "head", nn::linear(&root / "head", 512, 10, Default::default()));
    move |images, labels| {
        let x = norm.forward_t(&stem.forward_t(&images.view([-1, 1, 8, 8]), true), true).relu_();
        let mixed = &x + branch.forward_t(&x, true) + gate.forward_t(&x, true);
        [head.forward_t(&flatten.forward_t(&mixed, true), true).cross_entropy_for_logits(labels), x.abs().mean(None)]
    }
}

fn train(trace: Option<&std::path::Path>) -> u64 {
    tch::manual_seed(0);
    let (images, labels) = digits(Device::Cpu).unwrap();
    let store = VarStore::new(Device::Cpu);
    let recorder = trace.map(|path| Recorder::builder().strict(true).start(&store, path).unwrap());
    let losses = loss_function(&store, recorder.as_ref());
    let batches = shuffled_batches(1797, 32, Device::Cpu).take(20);
    let losses = batches.map(|batch| losses(&images.index_select(0, &batch), &labels.index_select(0, &batch)));
    if let Some(recorder) = &recorder {
        let mut optimizer = recorder.optimizer(nn::AdamW::default(), &store, 1e-2).unwrap();
        for [error, penalty] in losses {
            let loss = recorder.term("error", &error) + recorder.term("penalty", &penalty) * 0.1;
            optimizer.backward_step_clip_norm(&loss, 1.0);
        }
    } else {
        let mut optimizer = nn::AdamW::default().build(&store, 1e-2).unwrap();
        losses.for_each(|[error, penalty]| optimizer.backward_step_clip_norm(&(error + penalty * 0.1), 1.0));
    }
    weights_hash(&store).unwrap()
}

#[test]
fn recording_changes_no_bit() {
    let path = std::path::Path::new(env!("CARGO_TARGET_TMPDIR")).join("same-bits.parquet");
    std::fs::remove_file(&path).ok();
    assert_eq!(train(Some(&path)), train(None));
    assert!(path.metadata().unwrap().len() > 20_000, "the run was not recorded");
}
