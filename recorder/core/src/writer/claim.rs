//! Takes a trace's path for a new run without ever losing an earlier one.

use std::fs::{self, File, OpenOptions, TryLockError};
use std::io;
use std::path::{Path, PathBuf};

use traintape_schemas::privacy;

use super::earlier::{Piece, is_foreign};
use super::hidden::whole_beside;
use super::turn::Turn;

/// An empty file, locked for as long as it is open.
pub(crate) struct Claim {
    pub file: File,
    pub path: PathBuf,
    pub moved_aside: Option<PathBuf>,
}

/// Refuses a path that holds anything but a trace.
pub(crate) fn check_path(path: &Path) -> io::Result<()> {
    if fs::metadata(path).is_ok_and(|found| !found.is_file() && !found.is_dir()) {
        Err(io::Error::other("it is not a regular file"))
    } else if is_foreign(path) {
        Err(io::Error::new(io::ErrorKind::AlreadyExists, "that file is not a trace"))
    } else {
        Ok(())
    }
}

/// A finished trace at `path` is moved to a numbered name. If a live run holds it, or it cannot be
/// moved, the new run takes the numbered name instead.
pub(crate) fn claim(path: &Path, _: &Turn) -> io::Result<Claim> {
    check_path(path)?;
    rescue(path);
    let mut moved_aside = None;
    loop {
        let (file, is_writable) = match OpenOptions::new().append(true).create(true).open(path) {
            // An earlier trace may be read-only, and can be moved aside all the same.
            Err(_) if path.is_file() => (File::open(path)?, false),
            opened => (opened?, true),
        };
        if lock(&file) {
            if !is_at(&file, path) {
                continue; // Another run moved it between the opening and the locking.
            }
            let found = file.metadata()?;
            if found.len() == 0 && is_writable && !found.permissions().readonly() {
                return Ok(Claim { file, path: path.into(), moved_aside });
            }
            drop(file);
            if let Ok(numbered) = move_aside(path, path) {
                moved_aside = Some(numbered);
                continue;
            }
        }
        let (file, path) = reserve_numbered(path)?;
        return Ok(Claim { file, path, moved_aside });
    }
}

/// Gives a closed trace one of the numbered names of `path`, and takes its private file along.
fn move_aside(trace: &Path, path: &Path) -> io::Result<PathBuf> {
    let private = Piece::at(trace).and_then(|piece| piece.private_file(path)).map(|found| found.path);
    // The empty file keeps the name from other machines' runs. It is closed at once.
    let numbered = reserve_numbered(path)?.1;
    if let Err(error) = fs::rename(trace, &numbered)
        && !fs::metadata(&numbered).is_ok_and(|moved| moved.len() > 0)
    {
        fs::remove_file(&numbered).ok();
        return Err(error);
    }
    let beside = privacy::file::beside(&numbered);
    if let Some(private) = private.filter(|_| !beside.exists()) {
        fs::rename(private, beside).ok(); // It is found under any name.
    }
    Ok(numbered)
}

/// A run that was killed while it replaced its journal has left a whole copy, which may be the only one.
fn rescue(path: &Path) {
    let whole = whole_beside(path);
    let Some(piece) = Piece::at(&whole) else { return };
    if Piece::at(path) == Some(piece) {
        fs::remove_file(whole).ok();
    } else if path.exists() {
        move_aside(&whole, path).ok();
    } else {
        fs::rename(whole, path).ok();
    }
}

/// False only if another run holds the lock; some network file systems have no locks at all.
pub(super) fn lock(file: &File) -> bool {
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

/// `trace.1.parquet`, `trace.2.parquet`, ...
fn numbered(path: &Path, number: u64) -> PathBuf {
    let numbered = path.with_extension(number.to_string());
    path.extension().map_or(numbered.clone(), |own| numbered.with_added_extension(own))
}

/// Whether a file has one of the numbered names of `path`.
pub(super) fn is_numbered(file: &Path, path: &Path) -> bool {
    let name = file.file_name().unwrap_or_default();
    let text = name.to_string_lossy();
    let mut numbers = text.rsplit('.').take(2).filter_map(|part| part.parse().ok());
    numbers.any(|number| numbered(path, number).file_name() == Some(name))
}

/// Creates a file at `path` if `first` is 0 and that is free, or else under the first numbered name that is.
pub(super) fn create_first_free(path: &Path, first: u64, options: &mut OpenOptions) -> io::Result<(File, PathBuf)> {
    let mut number = first;
    loop {
        let path = if number == 0 { path.into() } else { numbered(path, number) };
        match options.create_new(true).open(&path) {
            Ok(file) if lock(&file) => return Ok((file, path)),
            Err(error) if error.kind() != io::ErrorKind::AlreadyExists => return Err(error),
            _ => number += 1,
        }
    }
}

pub(super) fn reserve_numbered(path: &Path) -> io::Result<(File, PathBuf)> {
    create_first_free(path, 1, OpenOptions::new().append(true))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn finished_traces_are_moved_aside_in_turn() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("trace.parquet");
        for (contents, numbered) in [("TTJOURN1 first", "trace.1.parquet"), ("PAR1 second", "trace.2.parquet")] {
            fs::write(&path, contents).unwrap();
            let claim = claim(&path, &Turn::at(&path)).unwrap();
            assert_eq!((&claim.path, claim.moved_aside), (&path, Some(folder.path().join(numbered))));
            assert_eq!(fs::read_to_string(folder.path().join(numbered)).unwrap(), contents);
        }
    }

    #[test]
    fn a_live_trace_keeps_its_path() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("trace.parquet");
        let live = claim(&path, &Turn::at(&path)).unwrap();
        let late = claim(&path, &Turn::at(&path)).unwrap();
        assert_eq!((live.path, late.path, late.moved_aside), (path, folder.path().join("trace.1.parquet"), None));
    }
}
