//! What every other folder may use, and that knows nothing of training.

pub mod guard;
pub(crate) mod parallel;
pub(crate) mod progress;
pub(crate) mod remark;
pub(crate) mod words;
