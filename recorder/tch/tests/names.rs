//! The public names and their signatures are kept for ever. Add; never change.

use std::path::Path;

use tch::nn::{self, Module, ModuleT, VarStore};
use tch::{Device, Kind, Reduction, Tensor};
use traintape::{Builder, Check, Error, Layer, LayerT, Optimizer, Recorder, Tap};

type Forward = fn(&[Tensor], bool) -> Vec<Tensor>;
type Checked = Result<Check, Error>;

/// Compiles only while each function has the signature that follows it.
macro_rules! pin {
    ($($($function:expr),+ => $signature:ty;)+) => { $($(const _: $signature = $function;)+)+ };
}

pin! {
    Recorder::builder => fn() -> Builder;
    Builder::every, Builder::max_size, Builder::start_step => fn(Builder, u64) -> Builder;
    Builder::include, Builder::exclude, Builder::run_id => fn(Builder, &str) -> Builder;
    Builder::updates, Builder::strict, Builder::close_on_signals => fn(Builder, bool) -> Builder;
    Builder::start => fn(Builder, &VarStore, String) -> Result<Recorder, Error>;

    Recorder::new => fn(&VarStore, String) -> Result<Recorder, Error>;
    Recorder::off => fn() -> Recorder;
    Recorder::path => fn(&Recorder) -> Option<&Path>;
    Recorder::run_id => fn(&Recorder) -> Option<&str>;
    Recorder::add_store => fn(&Recorder, &str, &VarStore);
    Recorder::optimizer => fn(&Recorder, nn::Adam, &VarStore, f64) -> Result<Optimizer, Error>;
    Recorder::layer => fn(&Recorder, &str, nn::Linear) -> Layer<nn::Linear>;
    Recorder::layer_t => fn(&Recorder, &str, nn::BatchNorm) -> LayerT<nn::BatchNorm>;
    Recorder::tap => fn(&Recorder, &str) -> Tap;
    Recorder::batch => fn(&Recorder, &[&Tensor], &[&Tensor]);
    Recorder::term => fn(&Recorder, &str, &Tensor) -> Tensor;
    Recorder::log => fn(&Recorder, &str, f64);
    Recorder::log_tensor => fn(&Recorder, &str, &Tensor);
    Recorder::eval => fn(&Recorder, &str, fn() -> Tensor) -> Tensor;
    Recorder::probe => fn(&Recorder, Forward, &[&Tensor]);
    Recorder::cross_entropy_for_logits, Recorder::nll_loss => fn(&Recorder, &Tensor, &Tensor) -> Tensor;
    Recorder::mse_loss, Recorder::binary_cross_entropy_with_logits
        => fn(&Recorder, &Tensor, &Tensor, Reduction) -> Tensor;
    Recorder::criterion => fn(&Recorder, &str, Tensor, [&Tensor; 2], Reduction) -> Tensor;
    Recorder::finish => fn(Recorder) -> Result<(), Error>;

    Module::forward => fn(&Layer<nn::Linear>, &Tensor) -> Tensor;
    ModuleT::forward_t => fn(&LayerT<nn::BatchNorm>, &Tensor, bool) -> Tensor;
    Module::forward => fn(&Tap, &Tensor) -> Tensor;
    |layer| layer.inner => fn(Layer<nn::Linear>) -> nn::Linear;
    |layer| layer.inner => fn(LayerT<nn::BatchNorm>) -> nn::BatchNorm;

    Optimizer::zero_grad, Optimizer::step => fn(&mut Optimizer);
    Optimizer::backward => fn(&Optimizer, &Tensor);
    Optimizer::backward_step => fn(&mut Optimizer, &Tensor);
    Optimizer::backward_step_clip, Optimizer::backward_step_clip_norm => fn(&mut Optimizer, &Tensor, f64);
    Optimizer::clip_grad_value, Optimizer::clip_grad_norm => fn(&Optimizer, f64);
    Optimizer::set_lr, Optimizer::set_momentum, Optimizer::set_weight_decay => fn(&mut Optimizer, f64);
    Optimizer::set_lr_group, Optimizer::set_momentum_group, Optimizer::set_weight_decay_group
        => fn(&mut Optimizer, usize, f64);
    Optimizer::trainable_variables => fn(&Optimizer) -> Vec<Tensor>;

    traintape::check_differentiable => fn(&Tensor, &[&VarStore]) -> Checked;
    traintape::check_gradient_flow => fn(&[&VarStore], Forward, &[&Tensor]) -> Checked;
    traintape::check_batch_independence => fn(&[&VarStore], Forward, &[&Tensor], usize) -> Checked;
    Check::passed => fn(&Check) -> bool;
    Check::culprits, Check::notes => fn(&Check) -> &[String];
    Check::assert_passed => fn(&Check);
    ToString::to_string => fn(&Check) -> String;

    Error::Start, Error::Write, Error::Check => fn(String) -> Error;
    Error::Torch, From::from => fn(tch::TchError) -> Error;
}

#[test]
fn a_recorder_that_is_off_has_no_trace_and_its_optimizer_trains() {
    let (store, recorder) = (VarStore::new(Device::Cpu), Recorder::off());
    let weight = store.root().zeros("weight", &[2]);
    let mut optimizer = recorder.optimizer(nn::Sgd::default(), &store, 1.0).unwrap();
    optimizer.backward_step(&weight.sum(Kind::Float));
    assert_eq!(Vec::<f32>::try_from(&weight).unwrap(), [-1.0, -1.0]);
    assert_eq!((recorder.path(), recorder.run_id()), (None, None));
    recorder.finish().unwrap();
}
