//! A lock on a trace's folder, so that recorders take turns in renaming and creating its files.
//!
//! A file's own lock cannot serve for that: on an SMB share, a file must be closed to be renamed.

use std::fs::{File, TryLockError};
use std::path::Path;
use std::time::{Duration, Instant};

/// A turn takes milliseconds, so a lock that is held for longer is a dead node's or another program's.
const LONGEST_WAIT: Duration = Duration::from_secs(1);

/// Where folders cannot be locked, nobody waits.
pub(crate) struct Turn(Option<File>);

impl Turn {
    pub fn at(trace: &Path) -> Self {
        let (folder, began) = (File::open(folder_of(trace)).ok(), Instant::now());
        let is_taken = |folder: &File| matches!(folder.try_lock(), Err(TryLockError::WouldBlock));
        while folder.as_ref().is_some_and(is_taken) && began.elapsed() < LONGEST_WAIT {
            std::thread::sleep(Duration::from_millis(2));
        }
        Self(folder)
    }
}

impl Drop for Turn {
    /// Closing would not do, since a child that was forked meanwhile has the folder open too.
    fn drop(&mut self) {
        self.0.iter().for_each(|folder| _ = folder.unlock());
    }
}

pub(super) fn folder_of(trace: &Path) -> &Path {
    trace.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(".".as_ref())
}
