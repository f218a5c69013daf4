//! The names of the trace's columns.

/// The run's id, which all ranks share.
pub const RUN: &str = "run";
/// The process's rank in a distributed run.
pub const RANK: &str = "rank";
/// The step, from 0.
pub const STEP: &str = "step";
/// Execution order within a file.
pub const ORDER: &str = "order";
/// The forward pass, counted over the file.
pub const PASS: &str = "pass";
/// A [`Phase`](crate::Phase).
pub const PHASE: &str = "phase";
/// The backward pass, counted within the step.
pub const BACKWARD: &str = "backward";
/// The optimizer whose step this is.
pub const OPTIMIZER: &str = "optimizer";
/// A [`Kind`](crate::Kind).
pub const KIND: &str = "kind";
/// The module, parameter or scalar.
pub const NAME: &str = "name";
/// A [`Role`](crate::Role).
pub const ROLE: &str = "role";
/// Which call of a module within a pass, or which logging of a scalar within a step.
pub const CALL: &str = "call";
/// Which tensor of a call or batch, or which parameter group.
pub const INDEX: &str = "index";
/// The Euclidean norm of the finite elements.
pub const L2: &str = "l2";
/// The mean of the finite elements.
pub const MEAN: &str = "mean";
/// The population standard deviation of the finite elements.
pub const STD: &str = "std";
/// The least finite element.
pub const MIN: &str = "min";
/// The greatest finite element.
pub const MAX: &str = "max";
/// The mean absolute value of an update's finite elements.
pub const MEAN_ABS: &str = "mean_abs";
/// The number of elements; null for a missing tensor.
pub const NUMEL: &str = "numel";
/// The number of NaN elements.
pub const NAN_COUNT: &str = "nan_count";
/// The number of infinite elements.
pub const INF_COUNT: &str = "inf_count";
/// The number of elements that are exactly zero.
pub const ZERO_COUNT: &str = "zero_count";
/// A scalar's value, or the number of a batch tensor's samples.
pub const VALUE: &str = "value";
/// A batch tensor's fingerprint under the run's key: 8 bytes, little-endian.
pub const FINGERPRINT: &str = "fingerprint";
/// In version 1, the fingerprints of a batch tensor's samples, 8 bytes each.
pub const SAMPLES: &str = "samples";
/// A JSON object from [`detail`](crate::detail).
pub const DETAIL: &str = "detail";

/// Every column, in the recorder's order.
pub const ALL: [&str; 27] = [
    RUN,
    RANK,
    STEP,
    ORDER,
    PASS,
    PHASE,
    BACKWARD,
    OPTIMIZER,
    KIND,
    NAME,
    ROLE,
    CALL,
    INDEX,
    L2,
    MEAN,
    STD,
    MIN,
    MAX,
    MEAN_ABS,
    NUMEL,
    NAN_COUNT,
    INF_COUNT,
    ZERO_COUNT,
    VALUE,
    FINGERPRINT,
    SAMPLES,
    DETAIL,
];
/// Those that a trace must have.
pub const REQUIRED: [&str; 3] = [STEP, KIND, NAME];
/// The statistics of a tensor's finite elements.
pub const STATISTICS: [&str; 5] = [L2, MEAN, STD, MIN, MAX];
/// The counts of a tensor's elements.
pub const COUNTS: [&str; 4] = [NUMEL, NAN_COUNT, INF_COUNT, ZERO_COUNT];
