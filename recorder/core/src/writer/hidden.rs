//! A file in the making beside a trace, such as `.trace.parquet.partial`.

use std::ffi::OsString;
use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use super::claim::is_at;

/// It is removed when dropped. Where a live trace has been deleted, a later run takes over its
/// hidden names too, so a name is touched only while it still leads to this file.
pub(super) struct Hidden {
    pub file: File,
    path: PathBuf,
}

impl Hidden {
    /// Removes what a killed run has left under this name, and returns the name.
    pub fn clear(trace: &Path, ending: &str) -> PathBuf {
        let name: OsString =
            [".".as_ref(), trace.file_name().unwrap_or_default(), ending.as_ref()].into_iter().collect();
        let path = trace.with_file_name(name);
        fs::remove_file(&path).ok();
        path
    }

    pub fn create(trace: &Path, ending: &str) -> io::Result<Self> {
        let path = Self::clear(trace, ending);
        Ok(Self { file: File::create_new(&path)?, path })
    }

    pub fn is_in_place(&self) -> bool {
        is_at(&self.file, &self.path)
    }

    pub fn rename(&self, to: &Path) -> io::Result<()> {
        if self.is_in_place() { fs::rename(&self.path, to) } else { Err(io::ErrorKind::NotFound.into()) }
    }

    pub fn remove(&self) {
        if self.is_in_place() {
            fs::remove_file(&self.path).ok();
        }
    }
}

impl Drop for Hidden {
    fn drop(&mut self) {
        self.remove();
    }
}
