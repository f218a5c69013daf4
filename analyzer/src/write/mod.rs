//! The files that commands write.

mod draft;
mod trace;

pub use draft::Draft;
pub use trace::{TraceCopy, damage};
