//! The run that every test starts from: SGD trains a classifier with four linear layers, and it learns.

use std::hash::{DefaultHasher, Hash, Hasher};

use traintape_schemas::detail::{self, Layout, Loader, ParameterState};
use traintape_schemas::{Kind, Phase, Role, name};

use crate::model::{
    Backward, BatchTensor, Criterion, Described, GeneratorState, Parameter, Pass, Point, Run, Series, Site, Step,
};

/// Each has a weight of 32 by 32, and each but the last is followed by a ReLU, `act1` to `act3`.
pub const LAYERS: [&str; 4] = ["fc1", "fc2", "fc3", "head"];
pub const BATCH: u64 = 16;
pub(super) const WIDTH: u64 = 32;
pub(super) const CLASSES: u64 = 10;
pub(super) const OPTIMIZER: &str = "SGD";
const BATCHES_IN_AN_EPOCH: u64 = 20;

pub(super) fn hashed(value: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}

/// A fixed number between -1 and 1 for each step, without a pattern.
pub fn noise(step: u64) -> f64 {
    ((step as f64 + 1.0).powi(2) * 0.618_033_988_75).fract() * 2.0 - 1.0
}

/// The statistics of a tensor of 1,024 elements with a normal distribution.
pub fn normal(mean: f64, std: f64) -> Point {
    let (numel, min, max) = (Some(WIDTH * WIDTH), mean - 3.0 * std, mean + 3.0 * std);
    let zeros = if (mean, std) == (0.0, 0.0) { WIDTH * WIDTH } else { 0 };
    Point { l2: mean.hypot(std) * WIDTH as f64, mean, std, min, max, numel, zeros, ..Point::default() }
}

/// The samples of a step, from a data set of 320 that is shuffled for each epoch.
pub fn sample_ids(step: u64) -> Vec<u64> {
    const STRIDES: [u64; 7] = [7, 11, 13, 17, 19, 23, 29];
    let (epoch, first) = (step / BATCHES_IN_AN_EPOCH, step % BATCHES_IN_AN_EPOCH * BATCH);
    let id = |at: u64| (at * STRIDES[epoch as usize % STRIDES.len()] + epoch) % (BATCH * BATCHES_IN_AN_EPOCH);
    (first..first + BATCH).map(id).collect()
}

pub(super) fn described(shape: &[u64], dtype: &'static str, parameter: Option<ParameterState>) -> Vec<Described> {
    let shape = shape.iter().map(|size| *size as usize).collect();
    let layout = Layout { shape, dtype: dtype.into(), device: "cpu".into() };
    vec![Described { step: 0, order: 0, call: 0, tensor: detail::Tensor { layout, parameter } }]
}

pub(super) fn batch_tensor(step: u64, point: Point, samples: Vec<u64>) -> Vec<BatchTensor> {
    let (point, fingerprint, sample_count) = (Point { step, ..point }, Some(hashed(&samples)), samples.len());
    vec![BatchTensor { index: 0, point, role: None, fingerprint, is_keyed: true, sample_count, samples }]
}

/// The modules in the order in which they run, with their classes.
fn modules() -> Vec<(String, &'static str)> {
    let pairs =
        LAYERS.iter().zip(1..).flat_map(|(layer, at)| [(layer.to_string(), "Linear"), (format!("act{at}"), "ReLU")]);
    pairs.take(2 * LAYERS.len() - 1).collect()
}

fn sites(steps: u64) -> Vec<Site> {
    let forward = modules().into_iter().flat_map(|(module, _)| [(module.clone(), Kind::Input), (module, Kind::Output)]);
    let backward = modules()
        .into_iter()
        .rev()
        .flat_map(|(module, _)| [(module.clone(), Kind::GradOutput), (module, Kind::GradInput)]);
    let site = |((module, kind), order): ((String, Kind), u64)| {
        let std = if matches!(kind, Kind::Input | Kind::Output) { 1.0 } else { 0.01 };
        let points = (0..steps).map(|step| Point { step, order, pass: step, ..normal(0.0, std) }).collect();
        Site { kind, module, call: 0, index: 0, is_training: true, points }
    };
    forward.chain(backward).zip(1..).map(site).collect()
}

fn parameter(layer: &str, steps: u64) -> Parameter {
    let state = ParameterState {
        requires_grad: true,
        optimizer: Some(OPTIMIZER.into()),
        group: Some(0),
        ..ParameterState::default()
    };
    let points = || (0..steps).map(|step| Point { step, ..Point::default() }).collect();
    Parameter {
        name: format!("{layer}.weight"),
        descriptions: described(&[WIDTH, WIDTH], "float32", Some(state)),
        weights: points(),
        grads: points(),
        updates: points(),
        ..Parameter::default()
    }
}

fn pass(step: u64) -> Pass {
    let (epoch, batches) = (step / BATCHES_IN_AN_EPOCH, Some(BATCHES_IN_AN_EPOCH));
    let loader = Some(Loader { id: 0, epoch, batches, batch_size: Some(BATCH) });
    let criterion = Criterion {
        function: "cross_entropy".into(),
        result: Point { step, numel: Some(1), ..Point::default() },
        prediction: Some(Point { step, ..normal(0.0, 1.0) }),
        target: Some(Point { step, numel: Some(BATCH), ..normal(4.5, 1.5) }),
        ..Criterion::default()
    };
    let detail = detail::Pass { loader, differentiable: true, ..Default::default() };
    Pass { phase: Phase::Train, detail, criteria: vec![criterion], ..Pass::new(step, step) }
}

pub struct TestRun {
    pub(super) run: Run,
}

impl TestRun {
    pub fn healthy(steps: u64) -> Self {
        let generator = |step: u64| {
            [0, 1].map(|order| GeneratorState { step, order: order * 99, is_set: false, fingerprint: step + order })
        };
        let optimizer = detail::Optimizer { class: OPTIMIZER.into(), ..Default::default() };
        let mut run = Run {
            span: Some((0, steps - 1)),
            starts: vec![0],
            steps: (0..steps)
                .map(|number| Step { number, order: 0, optimizer: OPTIMIZER.into(), is_skipped: false, thread: 0 })
                .collect(),
            backwards: (0..steps).map(|step| Backward { step, ..Backward::default() }).collect(),
            generator: (0..steps).flat_map(generator).collect(),
            passes: (0..steps).map(pass).collect(),
            parameters: LAYERS.iter().map(|layer| parameter(layer, steps)).collect(),
            sites: sites(steps),
            optimizers: [(OPTIMIZER.into(), optimizer)].into(),
            ..Run::default()
        };
        run.notes.has_samples = true;
        for (role, name, index, shape, dtype) in [
            (Role::Operand, "cross_entropy", 0, &[BATCH, CLASSES][..], "float32"),
            (Role::Operand, "cross_entropy", 1, &[BATCH], "int64"),
            (Role::Batch, name::INPUTS, 0, &[BATCH, 2 * WIDTH], "float32"),
            (Role::Batch, name::TARGETS, 0, &[BATCH], "int64"),
            (Role::Input, LAYERS[0], 0, &[BATCH, 2 * WIDTH], "float32"),
        ] {
            run.descriptions.insert((role, name.into(), index), described(shape, dtype, None));
        }
        modules()
            .into_iter()
            .fold(Self { run }, |own, (module, class)| own.class(&module, class))
            .loss(|step| (0.2 + 2.1 * (-(step as f64) / 20.0).exp()) * (1.0 + 0.02 * noise(step)))
            .learning_rate(|_| 0.1)
            .weights(&LAYERS, |step| normal(0.0, 0.1 + 5e-5 * step as f64))
            .gradients(&LAYERS, |step| 0.1 + 0.01 * noise(step))
            .updates(&LAYERS, |step| 0.01 + 0.001 * noise(step))
            .backward_norms(|step| (0.0, 0.2 + 0.02 * noise(step)))
            .batches(sample_ids, |_, id| id / 3 % CLASSES)
    }

    pub(super) fn series(&self, value: impl Fn(u64) -> f64) -> Series {
        (0..=self.run.last_step()).map(|step| (step, value(step))).collect()
    }
}
