//! The files that commands write.

mod draft;
mod replacing;
mod table;
mod trace;

pub use draft::Draft;
pub use replacing::Output;
pub use table::TableCopy;
pub use trace::{TraceCopy, damage};
