//! What has gone wrong with a trace's disk, as the writer and the training thread both find it.

use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use crate::say;

pub(super) struct Trouble {
    path: PathBuf,
    first: OnceLock<String>,
    dropped: AtomicU64,
}

impl Trouble {
    pub fn new(path: &Path) -> Self {
        Self { path: path.into(), first: OnceLock::new(), dropped: AtomicU64::new(0) }
    }

    /// Warns, the first time.
    pub fn report(&self, cause: &str) {
        if self.first.set(cause.into()).is_ok() {
            let path = self.path.display();
            say(format_args!(
                "traintape: cannot write {path}: {cause}; training goes on, and what was written is kept"
            ));
        }
    }

    pub fn cause(&self) -> Option<&str> {
        self.first.get().map(String::as_str)
    }

    pub fn count_dropped(&self, rows: usize) {
        self.dropped.fetch_add(rows as u64, Relaxed);
    }

    pub fn dropped_rows(&self) -> u64 {
        self.dropped.load(Relaxed)
    }
}
