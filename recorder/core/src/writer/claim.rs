//! Takes a trace's path for a new run without ever losing an earlier one.

use std::ffi::OsString;
use std::fs::{self, File, OpenOptions, TryLockError};
use std::io;
use std::path::{Path, PathBuf};

/// An empty file, locked for as long as it is open.
pub(crate) struct Claim {
    pub file: File,
    pub path: PathBuf,
    pub moved_aside: Option<PathBuf>,
}

/// A finished file at `path` is moved to a numbered name. If a live run holds it, the new run
/// takes the numbered name instead.
pub(crate) fn claim(path: &Path) -> io::Result<Claim> {
    if fs::metadata(path).is_ok_and(|found| !found.is_file() && !found.is_dir()) {
        return Err(io::Error::other("it is not a regular file"));
    }
    let mut moved_aside = None;
    loop {
        let file = match OpenOptions::new().append(true).create(true).open(path) {
            // An earlier trace may be read-only, and can be moved aside all the same.
            Err(error) if error.kind() == io::ErrorKind::PermissionDenied && path.is_file() => File::open(path)?,
            opened => opened?,
        };
        if !lock(&file) {
            let (file, path) = reserve_numbered(path)?;
            return Ok(Claim { file, path, moved_aside });
        }
        if !is_at(&file, path) {
            continue; // Another run moved it between the opening and the locking.
        }
        let found = file.metadata()?;
        if found.len() == 0 && !found.permissions().readonly() {
            return Ok(Claim { file, path: path.into(), moved_aside });
        }
        let (_placeholder, numbered) = reserve_numbered(path)?;
        fs::rename(path, &numbered)?;
        moved_aside = Some(numbered);
    }
}

/// False only if another run holds the lock; some network file systems have no locks at all.
fn lock(file: &File) -> bool {
    !matches!(file.try_lock(), Err(TryLockError::WouldBlock))
}

#[cfg(unix)]
pub(super) fn is_at(file: &File, path: &Path) -> bool {
    use std::os::unix::fs::MetadataExt;
    let identity = |found: io::Result<fs::Metadata>| found.ok().map(|found| (found.dev(), found.ino()));
    identity(file.metadata()) == identity(fs::metadata(path))
}

#[cfg(not(unix))]
pub(super) fn is_at(_: &File, path: &Path) -> bool {
    path.exists()
}

/// Creates and locks the first of `trace.1.parquet`, `trace.2.parquet`, ... that is free.
pub(super) fn reserve_numbered(path: &Path) -> io::Result<(File, PathBuf)> {
    let mut number = 0u64;
    loop {
        number += 1;
        let mut extension = OsString::from(number.to_string());
        if let Some(own) = path.extension() {
            extension.push(".");
            extension.push(own);
        }
        let numbered = path.with_extension(extension);
        match OpenOptions::new().append(true).create_new(true).open(&numbered) {
            Ok(file) if lock(&file) => return Ok((file, numbered)),
            Err(error) if error.kind() != io::ErrorKind::AlreadyExists => return Err(error),
            _ => {}
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn finished_traces_are_moved_aside_in_turn() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("trace.parquet");
        for (contents, numbered) in [("first", "trace.1.parquet"), ("second", "trace.2.parquet")] {
            fs::write(&path, contents).unwrap();
            let claim = claim(&path).unwrap();
            assert_eq!((&claim.path, claim.moved_aside), (&path, Some(folder.path().join(numbered))));
            assert_eq!(fs::read_to_string(folder.path().join(numbered)).unwrap(), contents);
        }
    }

    #[test]
    fn a_live_trace_keeps_its_path() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("trace.parquet");
        let live = claim(&path).unwrap();
        let late = claim(&path).unwrap();
        assert_eq!((live.path, late.path, late.moved_aside), (path, folder.path().join("trace.1.parquet"), None));
    }
}
