//! The three active checks.

use tch::nn::{self, Module, ModuleT, VarStore};
use tch::{Device, Kind, Tensor};
use traintape::{Recorder, check_batch_independence, check_differentiable, check_gradient_flow};
use traintape_samples::{digits, weights_hash};

type Between = fn(&Tensor) -> Tensor;

fn model(store: &VarStore, between: Between) -> impl Fn(&[Tensor], bool) -> Vec<Tensor> + use<> {
    let (recorder, root) = (Recorder::off(), store.root());
    let body = recorder.layer("body", nn::linear(&root / "body", 64, 8, Default::default()));
    let norm = recorder.layer_t("norm", nn::batch_norm1d(&root / "norm", 8, Default::default()));
    let head = recorder.layer("head", nn::linear(&root / "head", 8, 10, Default::default()));
    move |inputs, train| {
        let features = norm.forward_t(&body.forward(&inputs[0]), train).dropout(0.5, train);
        vec![head.forward(&between(&features)).softmax(1, Kind::Float), features]
    }
}

fn images() -> Tensor {
    digits(Device::Cpu).unwrap().0.narrow(0, 0, 6)
}

/// `tests/recorder/test_checks.py` has the same cases.
#[test]
fn the_tolerance_follows_the_dtype() {
    let cases =
        [(Kind::Float, 4e-6, 2e-5), (Kind::Half, 1.0 / 512.0, 1.0 / 128.0), (Kind::BFloat16, 1.0 / 64.0, 1.0 / 16.0)];
    for (kind, within, beyond) in cases {
        for leak in [within, beyond] {
            let forward = |inputs: &[Tensor], _| vec![&inputs[0] + inputs[0].roll(1, 0) * leak];
            let check =
                check_batch_independence(&[], forward, &[&Tensor::eye_m(3, 4, (kind, Device::Cpu))], 0).unwrap();
            assert_eq!(check.passed(), leak == within, "{kind:?}, {leak}");
        }
    }
}

#[test]
fn a_gradient_whose_square_is_too_small_for_float32_still_flows() {
    let forward = |inputs: &[Tensor], _| vec![&inputs[0] * 1e-30];
    check_gradient_flow(&[], forward, &[&Tensor::ones([2, 3], (Kind::Float, Device::Cpu))]).unwrap().assert_passed();
}

/// The only test that draws random numbers, since the generator is the process's.
#[test]
fn the_checks_name_culprits_and_change_nothing() {
    let (store, images) = (VarStore::new(Device::Cpu), images());
    let sound = model(&store, Tensor::tanh);
    sound(&[images.copy()], true)[0].get(0).get(0).backward();
    let loss = sound(&[images.copy()], true)[0].get(0).get(0);
    let state = || {
        let gradients: Vec<f64> =
            store.trainable_variables().iter().map(|own| own.grad().norm().double_value(&[])).collect();
        (weights_hash(&store).unwrap(), gradients, Tensor::rand([], (Kind::Float, Device::Cpu)).double_value(&[]))
    };
    tch::manual_seed(1);
    let before = state();
    tch::manual_seed(1);
    let differentiable = check_differentiable(&loss, &[&store]).unwrap();
    differentiable.assert_passed();
    check_gradient_flow(&[&store], &sound, &[&images]).unwrap().assert_passed();
    check_batch_independence(&[&store], &sound, &[&images], 2).unwrap().assert_passed();
    assert_eq!(state(), before);
    assert!(differentiable.to_string().contains("6 of 6 variables had gradients already"));
    loss.backward();

    let store = VarStore::new(Device::Cpu);
    let cut = model(&store, Tensor::detach);
    let missing = check_differentiable(&cut(&[images.copy()], true)[0].get(0).get(0), &[&store]).unwrap();
    assert_eq!(missing.culprits(), ["body.bias", "body.weight", "norm.bias", "norm.weight"]);
    assert!(
        missing
            .to_string()
            .starts_with("check_differentiable: FAILED\n  variable     gradient norm\n  body.bias    none")
    );
    let flow = check_gradient_flow(&[&store], &cut, &[&images]).unwrap();
    assert_eq!(flow.culprits(), ["norm", "body", "input[0]", "output[1]"]);
    assert_eq!(flow.notes()[0], "the gradient stops between norm and head");
    let panic = std::panic::catch_unwind(|| flow.assert_passed()).unwrap_err();
    assert!(panic.downcast_ref::<String>().unwrap().contains("failed at norm, body"));

    let mixers: [Between; 2] = [|x| x.softmax(0, Kind::Float), |x| x.tr().reshape([6, 8])];
    for mixer in mixers {
        let store = VarStore::new(Device::Cpu);
        let check = check_batch_independence(&[&store], model(&store, mixer), &[&images], 0).unwrap();
        assert_eq!(check.notes(), ["samples first mix just before module head"]);
    }
    let single = check_batch_independence(&[&store], &cut, &[&images.narrow(0, 0, 1)], 0).unwrap_err();
    assert!(single.to_string().contains("at least two"));

    let store = VarStore::new(Device::Cpu);
    let table = nn::embedding(store.root() / "table", 17, 4, Default::default());
    let tokens = (images * 16.0).to_kind(Kind::Int64);
    for (axis, culprits) in [(1, &[][..]), (0, &["sum"][..])] {
        let sum = Recorder::off().layer("sum", nn::func(move |x| x.cumsum(axis, Kind::Float)));
        let forward = |inputs: &[Tensor], _| vec![inputs[0].apply(&table).apply(&sum)];
        assert_eq!(check_batch_independence(&[&store], forward, &[&tokens], 0).unwrap().culprits(), culprits);
    }
}
