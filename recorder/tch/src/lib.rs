//! A flight recorder for neural network training with [tch].
//!
//! ```no_run
//! use tch::nn::{self, Module};
//!
//! # fn main() -> Result<(), traintape::Error> {
//! # let batches: Vec<(tch::Tensor, tch::Tensor)> = Vec::new();
//! let store = nn::VarStore::new(tch::Device::cuda_if_available());
//! let recorder = traintape::Recorder::new(&store, "trace.parquet")?;
//! let net = nn::seq()
//!     .add(recorder.layer("hidden", nn::linear(store.root() / "hidden", 64, 128, Default::default())))
//!     .add_fn(|x| x.relu())
//!     .add(recorder.layer("head", nn::linear(store.root() / "head", 128, 10, Default::default())));
//! let mut optimizer = recorder.optimizer(nn::Adam::default(), &store, 1e-3)?;
//! for (images, labels) in &batches {
//!     recorder.batch(&[images], &[labels]);
//!     optimizer.backward_step(&recorder.cross_entropy_for_logits(&net.forward(images), labels));
//! }
//! # Ok(())
//! # }
//! ```
//!
//! Then run `analyze trace.parquet`.

mod batch;
mod builder;
mod checks;
mod frozen;
mod layer;
mod libtorch;
mod losses;
mod measure;
mod optimizer;
mod recorder;
mod session;
mod snapshots;
mod taps;
mod variables;

pub use builder::Builder;
pub use checks::{Check, check_batch_independence, check_differentiable, check_gradient_flow};
pub use layer::{Layer, LayerT, Tap};
pub use optimizer::Optimizer;
pub use recorder::Recorder;

/// Why a recorder or an optimizer could not be built, a check be made, or a trace be finished.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The path cannot be written, or an option makes no sense.
    #[error("{0}")]
    Start(String),
    /// The trace is incomplete; what was written is kept.
    #[error("the trace is incomplete: {0}")]
    Write(String),
    /// A check cannot be made on what it was given.
    #[error("{0}")]
    Check(String),
    /// libtorch refused.
    #[error(transparent)]
    Torch(#[from] tch::TchError),
}
