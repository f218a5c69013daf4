//! What may be posted, and what stays on the user's machine.
//!
//! People attach a trace as it is, so nothing in it may give a sample away. The [`Redactor`] takes
//! that out of each row, both as a run is recorded and as `analyze` makes something to post. What it
//! takes out of a recording goes to the [private file](file).

pub mod file;
mod key;
mod precision;
mod provenance;
mod redactor;
mod survey;
#[cfg(test)]
mod tests;

pub use key::Key;
pub use precision::{Precision, two_digits};
pub use redactor::{Audience, Redactor};

/// With fewer samples in a batch, its statistics are too nearly those of each.
const LEAST_SAMPLES: u64 = 8;
/// With fewer elements, even two digits of a tensor's statistics may tell what they are.
const LEAST_ELEMENTS: u64 = 16;

type HashMap<K, V> = std::collections::HashMap<K, V, foldhash::fast::RandomState>;
type HashSet<K> = std::collections::HashSet<K, foldhash::fast::RandomState>;
