//! The gradients that hooks take, against values worked out by hand.

use std::fs::File;

use parquet::file::reader::SerializedFileReader;
use parquet::record::{Field, Row};
use tch::nn::{self, Module, VarStore};
use tch::{Device, Kind, Tensor};
use traintape::Recorder;

const STEPS: usize = 3;

/// A column of one kind of row of one name, step by step.
fn numbers(rows: &[Row], kind: &str, name: &str, wanted: &str) -> Vec<f64> {
    let number = |row: &Row| {
        let field = |column: &str| row.get_column_iter().find(|(own, _)| *own == column).unwrap().1.clone();
        let is_it = [field("kind"), field("name")] == [kind, name].map(|text| Field::Str(text.into()));
        if let (true, Field::Double(number)) = (is_it, field(wanted)) { Some(number) } else { None }
    };
    rows.iter().filter_map(number).collect()
}

fn means(rows: &[Row], kind: &str, name: &str) -> Vec<f64> {
    numbers(rows, kind, name, "mean")
}

fn finished(recorder: Recorder) -> Vec<Row> {
    let path = recorder.path().unwrap().to_owned();
    recorder.finish().unwrap();
    SerializedFileReader::new(File::open(path).unwrap()).unwrap().into_iter().map(Result::unwrap).collect()
}

/// Trains on the sum of what `then` makes of a layer's output. The layer adds up its two inputs,
/// which are the ones of one leaf at every step.
fn train(shape: &[i64], then: impl Fn(&Recorder, Tensor) -> Tensor) -> Vec<Row> {
    let (folder, store) = (tempfile::tempdir().unwrap(), VarStore::new(Device::Cpu));
    let path = folder.path().join("trace.parquet");
    let recorder = Recorder::builder().strict(true).start(&store, &path).unwrap();
    let config = nn::LinearConfig { ws_init: nn::Init::Const(1.0), bs_init: Some(nn::Init::Const(0.0)), bias: true };
    let layer = recorder.layer("sum", nn::linear(store.root() / "sum", 2, 1, config));
    let mut optimizer = recorder.optimizer(nn::Sgd::default(), &store, 0.0).unwrap();
    let leaf = Tensor::ones(shape, (Kind::Float, Device::Cpu)).set_requires_grad(true);
    for _ in 0..STEPS {
        optimizer.backward_step(&then(&recorder, layer.forward(&leaf)).sum(None));
    }
    finished(recorder)
}

#[test]
fn an_output_that_is_changed_in_place_keeps_its_own_numbers() {
    // With three axes, a linear layer's output is a view. With fewer samples, the trace would withhold it.
    for shape in [&[8, 2][..], &[8, 3, 2]] {
        let rows = train(shape, |recorder, mut output| output.g_mul_scalar_(3.0).apply(&recorder.tap("tripled")));
        for (kind, name, expected) in [
            ("output", "sum", 2.0),
            ("output", "tripled", 6.0),
            ("grad_output", "tripled", 1.0),
            ("grad_output", "sum", 3.0),
            ("grad_input", "sum", 3.0),
        ] {
            assert_eq!(means(&rows, kind, name), [expected; STEPS], "{kind} of {name} in {shape:?}");
        }
    }
}

#[test]
fn a_tensor_with_several_uses_gets_the_gradient_of_all() {
    let rows = train(&[4, 3, 2], |recorder, output| output.apply(&recorder.tap("same")) * 2 + output * 5);
    assert_eq!(means(&rows, "grad_output", "sum"), [7.0; STEPS]);
    assert_eq!(means(&rows, "grad_output", "same"), [7.0; STEPS]);
}

#[test]
fn a_clipped_step_records_the_clipped_gradient_and_a_logged_tensor_its_mean() {
    let (folder, store) = (tempfile::tempdir().unwrap(), VarStore::new(Device::Cpu));
    let weight = store.root().zeros("weight", &[2]);
    let recorder = Recorder::builder().strict(true).start(&store, folder.path().join("trace.parquet")).unwrap();
    let mut optimizer = recorder.optimizer(nn::Sgd::default(), &store, 1.0).unwrap();
    for _ in 0..STEPS {
        optimizer.backward_step_clip(&weight.dot(&Tensor::from_slice(&[10f32, 1.0])), 2.0);
        recorder.log_tensor("place", &weight);
    }
    let rows = finished(recorder);
    assert_eq!(numbers(&rows, "grad", "weight", "max"), [2.0; STEPS]);
    assert_eq!(numbers(&rows, "scalar", "place", "value"), [-1.5, -3.0, -4.5]);
}
