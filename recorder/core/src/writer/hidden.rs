//! A file in the making beside a trace, such as `.trace.parquet.partial`, and how it takes the trace's place.

use std::ffi::OsString;
use std::fs::{self, File, OpenOptions};
use std::io;
use std::path::{Path, PathBuf};
use std::time::Duration;

use super::claim::{create_first_free, is_at};

/// A virus scanner or a reader may have a file open for a moment, which stops a rename on an SMB share.
const RENAME_PAUSES: [Duration; 3] = [Duration::ZERO, Duration::from_millis(20), Duration::from_millis(200)];

fn beside(trace: &Path, ending: &str) -> PathBuf {
    let name: OsString = [".".as_ref(), trace.file_name().unwrap_or_default(), ending.as_ref()].into_iter().collect();
    trace.with_file_name(name)
}

/// The name of a hidden file from when it is whole. A later run never just deletes that.
pub(super) fn whole_beside(trace: &Path) -> PathBuf {
    beside(trace, ".whole")
}

/// Goes by what is there afterwards, since a network's file system may report a rename as failed that it has made.
fn rename(from: &Path, to: &Path) -> io::Result<()> {
    let (size, mut renamed) = (fs::metadata(from)?.len(), Ok(()));
    for pause in RENAME_PAUSES {
        std::thread::sleep(pause);
        renamed = fs::rename(from, to);
        if (renamed.is_ok() || !from.exists()) && fs::metadata(to).is_ok_and(|moved| moved.len() == size) {
            return Ok(());
        }
    }
    renamed.and(Err(io::Error::other("a renamed file is not under its new name")))
}

/// It is removed when dropped. Where a live trace has been deleted, a later run takes over its
/// hidden names too, so a name is touched only while it still leads to this file.
pub(super) struct Hidden {
    /// Until it is made whole.
    file: Option<File>,
    path: PathBuf,
}

impl Hidden {
    /// Removes what a killed run has left under this name, and returns the name.
    pub fn clear(trace: &Path, ending: &str) -> PathBuf {
        let path = beside(trace, ending);
        fs::remove_file(&path).ok();
        path
    }

    pub fn create(trace: &Path, ending: &str) -> io::Result<Self> {
        let (file, path) =
            create_first_free(&Self::clear(trace, ending), 0, OpenOptions::new().read(true).write(true))?;
        Ok(Self { file: Some(file), path })
    }

    pub fn file(&self) -> io::Result<&File> {
        self.file.as_ref().ok_or_else(|| io::ErrorKind::NotFound.into())
    }

    pub fn is_in_place(&self) -> bool {
        self.file.as_ref().is_some_and(|file| is_at(file, &self.path))
    }

    pub fn remove(&self) {
        if self.is_in_place() {
            fs::remove_file(&self.path).ok();
        }
    }

    /// Closes it and renames it, which shows that this file system can rename before the trace is put at stake.
    pub fn make_whole(&mut self, trace: &Path) -> io::Result<Whole> {
        if !self.is_in_place() {
            return Err(io::ErrorKind::NotFound.into());
        }
        // A forked child has it open too.
        self.file.take().iter().for_each(|file| _ = file.unlock());
        let whole = whole_beside(trace);
        rename(&self.path, &whole).inspect_err(|_| _ = fs::remove_file(&self.path)).map(|()| Whole(whole))
    }
}

impl Drop for Hidden {
    fn drop(&mut self) {
        self.remove();
    }
}

/// A closed copy of a trace.
pub(super) struct Whole(PathBuf);

impl Whole {
    /// Puts it in the place of the trace, which must be closed too. Returns where it is then: under its hidden name
    /// still, if the trace has vanished and nothing can be put there. After an error, the trace is as it was.
    pub fn replace(self, trace: &Path) -> io::Result<PathBuf> {
        let Err(error) = rename(&self.0, trace) else { return Ok(trace.into()) };
        if trace.exists() {
            fs::remove_file(&self.0).ok();
            return Err(error);
        }
        // Linux before 6.17 deletes the target of a rename that fails on an SMB share.
        let Ok(mut copy) = File::create_new(trace) else { return Ok(self.0) };
        let copied = File::open(&self.0).and_then(|mut whole| io::copy(&mut whole, &mut copy));
        let copied = copied.and_then(|size| copy.sync_data().map(|()| size));
        drop(copy);
        if copied.is_ok_and(|size| fs::metadata(trace).is_ok_and(|copy| copy.len() == size)) {
            fs::remove_file(&self.0).ok();
            Ok(trace.into())
        } else {
            fs::remove_file(trace).ok();
            Ok(self.0)
        }
    }
}
