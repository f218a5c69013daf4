//! What can go wrong in the core.

use std::io;
use std::path::PathBuf;

use traintape_schemas::signals::Signal;

/// Why the recorder refused a call.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The trace's path cannot be used.
    #[error("cannot record to {}: {source}; {}", path.display(), remedy(source))]
    Path {
        /// The path as the user gave it.
        path: PathBuf,
        /// What the system said.
        source: io::Error,
    },
    /// An option has a value that makes no sense.
    #[error("{0}")]
    Option(String),
    /// A signal was recorded at a place that does not fit its declaration.
    #[error("the signal {} must be recorded at its declared scope, which is {}", .0.name, <&str>::from(.0.scope))]
    Scope(Signal),
}

fn remedy(error: &io::Error) -> &'static str {
    match error.kind() {
        io::ErrorKind::NotFound => "create its folder first, or choose another path",
        io::ErrorKind::AlreadyExists => "choose another path, such as trace.parquet",
        io::ErrorKind::IsADirectory => "name a file in that folder, such as trace.parquet",
        io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded => "free some space, or choose another disk",
        io::ErrorKind::InvalidFilename => "choose a shorter name",
        _ => "choose a path in a folder that you can write to",
    }
}
