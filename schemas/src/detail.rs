//! The JSON objects in the `detail` column. Readers ignore fields that they do not know, and take
//! defaults for those that are missing.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::roles::{ModuleRole, OptimizerFamily};

/// The libraries whose [versions](Start::versions) are recorded if the program has imported them.
pub const TRAINING_LIBRARIES: &str = "\
    accelerate bitsandbytes deepspeed diffusers lightning peft pytorch_lightning sentence_transformers \
    stable_baselines3 timm torch_geometric torchvision transformers trl";

/// How a run began.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Start {
    /// The [format version](crate::FORMAT_VERSION).
    pub format: u32,
    /// The framework that was recorded, such as `pytorch` or `tch`.
    pub front_end: String,
    /// The version of each library involved, the recorder's among them.
    pub versions: BTreeMap<String, String>,
    /// The recorder's options.
    pub options: BTreeMap<String, Value>,
    /// Seconds since 1970. It orders the pieces of a resumed run.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub time: Option<f64>,
}

/// Why a run ended.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Reason {
    /// The program closed the recorder.
    #[default]
    Finished,
    /// The program asked to exit.
    Exit,
    /// An exception or a panic.
    Exception,
    /// A signal that ends the process, as a scheduler sends before it pre-empts a job.
    Signal,
    /// A reason from a later version of the format.
    #[serde(other)]
    Unknown,
}

/// How a run ended.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct End {
    /// Why.
    pub reason: Reason,
    /// The exception's type. Its message is left out, as it may hold paths or data.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub exception: Option<String>,
    /// The innermost recorded module that the exception came through.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub module: Option<String>,
    /// The signal's name, such as `SIGTERM`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub signal: Option<String>,
    /// The status that the program asked to exit with, where that is known.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub status: Option<i32>,
    /// Seconds since 1970. It tells which rank failed first.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub time: Option<f64>,
    /// Rows given up because the disk or the device failed, or did not keep up.
    pub dropped_rows: u64,
}

/// Rows that the disk did not take, so that a run that is killed later still tells of them.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Dropped {
    /// How many so far, in this file. [`End::dropped_rows`] includes them.
    pub rows: u64,
}

/// Something that the recorder could not observe.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Unseen {
    /// The signal that is missing, such as `activations` or `updates`.
    pub signal: String,
    /// Why, in words for the user.
    pub reason: String,
}

/// A module.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Module {
    /// The name of its class.
    pub class: String,
    /// Whether it is in evaluation mode at the end of steps.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub in_eval_mode: bool,
    /// All its roles, if the front end knows its class. Read them with [`has_role`](Self::has_role).
    #[serde(skip_serializing_if = "Option::is_none")]
    pub roles: Option<Vec<ModuleRole>>,
    /// The number of inputs that one output unit sums over, for a layer that multiplies by a matrix.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub fan_in: Option<u64>,
}

impl Module {
    /// Whether it has a role: by its stored roles, or without those by the name of its class.
    pub fn has_role(&self, role: ModuleRole) -> bool {
        self.roles.as_ref().map_or_else(|| role.is_suggested_by(&self.class), |roles| roles.contains(&role))
    }
}

/// The shape and type of a tensor, and where it lives.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(default)]
pub struct Layout {
    /// The size of each axis.
    pub shape: Vec<usize>,
    /// PyTorch's name for the element type, such as `float32`.
    pub dtype: std::borrow::Cow<'static, str>,
    /// Such as `cpu` or `cuda:0`.
    pub device: std::borrow::Cow<'static, str>,
}

/// Whether a parameter is trained, and by which optimizer.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(default)]
pub struct ParameterState {
    /// False for a frozen parameter.
    pub requires_grad: bool,
    /// The optimizer that holds it.
    pub optimizer: Option<String>,
    /// Its parameter group in that optimizer.
    pub group: Option<u32>,
    /// Which part of a sharded parameter this rank holds. The layout and all statistics are the part's.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub shard: Option<u32>,
    /// The shape of the whole parameter, if it is sharded or its gradient lies in a flat buffer.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub whole_shape: Option<Vec<usize>>,
}

/// A tensor.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Tensor {
    /// Its layout.
    #[serde(flatten)]
    pub layout: Layout,
    /// For parameters only.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub parameter: Option<ParameterState>,
}

/// An optimizer.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Optimizer {
    /// The name of its class.
    pub class: String,
    /// Its family, if the front end knows its class. Read it with [`family`](Self::family).
    #[serde(skip_serializing_if = "Option::is_none")]
    pub family: Option<OptimizerFamily>,
    /// The settings of each parameter group, except the learning rate, which is a scalar of each step.
    pub groups: Vec<BTreeMap<String, Value>>,
}

impl Optimizer {
    /// The stored family, or without one the family that the name of its class suggests.
    pub fn family(&self) -> OptimizerFamily {
        self.family.unwrap_or_else(|| OptimizerFamily::guess(&self.class))
    }
}

/// How a loss function was called.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Criterion {
    /// `mean`, `sum`, `none`, or another of the framework's words.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reduction: Option<String>,
    /// The target that stands for "no target".
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ignore_index: Option<i64>,
    /// The number of classes, if the prediction is sharded, so that its layout may not show them all.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub classes: Option<u64>,
    /// Whether it was given weights for classes or elements.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub is_weighted: bool,
}

/// The data loader that a batch came from.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Loader {
    /// Loaders are numbered in the order of their first use.
    pub id: u32,
    /// How many times it had been started before.
    pub epoch: u64,
    /// The batches in one epoch, where the loader knows.
    pub batches: Option<u64>,
    /// The samples in a full batch, where the loader knows.
    pub batch_size: Option<u64>,
}

/// A forward pass.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Pass {
    /// The name that the user gave to this evaluation.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub evaluation: Option<String>,
    /// Where its batch came from.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub loader: Option<Loader>,
    /// Without a loader and gradients: a number for the place in the program where its loss was computed.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub place: Option<u32>,
    /// A word such as `train` or `val` that a variable held at that place.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub split: Option<String>,
    /// Whether gradients were enabled.
    pub differentiable: bool,
    /// As in [`Step`].
    #[serde(skip_serializing_if = "Option::is_none")]
    pub thread: Option<u32>,
}

/// The end of a step.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Step {
    /// Threads with models of their own are numbered. The first has no number.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub thread: Option<u32>,
}

/// The layers of a `mode` row.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Mode {
    /// Those whose caller is in the same mode, in the order in which they ran.
    pub modules: Vec<String>,
    /// Those whose caller is in the other mode, so that they were set one by one.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub alone: Vec<String>,
}

/// How sparse some rows have become, as the trace nears its largest size.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Thinned {
    /// One in this many measured steps is kept; `None` once none is.
    pub every: Option<u64>,
}

/// Counts that follow from the samples' fingerprints, which a bundle holds in their place.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Counts {
    /// What was counted.
    pub of: String,
    /// The first and the last step of the run that was counted in.
    pub steps: (u64, u64),
    /// Numbers and booleans, in a shape that goes by `of`.
    pub counts: Value,
}

/// What a rule found where the exact numbers were, if those of a bundle would lead it elsewhere.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Verdict {
    /// The rule's id.
    pub rule: String,
    /// The first and the last step of the run that was judged.
    pub steps: (u64, u64),
    /// None, if the run is free of that fault.
    pub findings: Vec<Found>,
}

/// One finding of a [`Verdict`]. It has no words, since those would quote the numbers.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Found {
    /// `note`, `warning` or `error`.
    pub severity: String,
    /// Its first and its last step.
    pub steps: (u64, u64),
    /// Modules and parameters, the origin first.
    pub places: Vec<String>,
    /// The ranks that show it, in a run that has several.
    pub ranks: Vec<u32>,
}
