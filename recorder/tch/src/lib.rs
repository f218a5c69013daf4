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
//!     optimizer.backward_step(&net.forward(images).cross_entropy_for_logits(labels));
//! }
//! # Ok(())
//! # }
//! ```
//!
//! Then run `analyze trace.parquet`.

mod batch;
mod layer;
mod measure;
mod optimizer;
mod recorder;
mod session;
mod taps;
mod variables;

pub use layer::{Layer, LayerT, Tap};
pub use optimizer::Optimizer;
pub use recorder::{Builder, Recorder};

/// Why a recorder or an optimizer could not be built, or a trace could not be finished.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The path cannot be written, or an option makes no sense.
    #[error("{0}")]
    Start(String),
    /// The trace is incomplete; what was written is kept.
    #[error("the trace is incomplete: {0}")]
    Write(String),
    /// libtorch refused.
    #[error(transparent)]
    Torch(#[from] tch::TchError),
}
