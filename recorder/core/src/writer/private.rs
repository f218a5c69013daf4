//! Writes the private file beside a trace.

use std::fs::{self, OpenOptions};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use traintape_schemas::journal;
use traintape_schemas::privacy::file::{self, Exact, Frame, Header};

use super::claim::create_first_free;
use super::frame_file::FrameFile;

pub(super) struct Private {
    frames: FrameFile,
    path: PathBuf,
}

impl Private {
    /// A file under the usual name stays, since its trace may only have been renamed.
    pub fn create(trace: &Path, header: &Header) -> io::Result<Self> {
        let mut options = OpenOptions::new();
        #[cfg(unix)]
        std::os::unix::fs::OpenOptionsExt::mode(&mut options, 0o600);
        let (file, path) = create_first_free(&file::beside(trace), 0, options.append(true))?;
        // On an SMB share, a lock would keep `analyze` from reading.
        file.unlock().ok();
        let mut private = Self { frames: FrameFile::new(file, file::MAGIC.len() as u64), path };
        let begun =
            private.frames.file.write_all(file::MAGIC).and_then(|()| private.frames.append(&file::encode(header)?));
        begun.inspect_err(|_| private.remove()).map(|()| private)
    }

    pub fn remove(&self) {
        fs::remove_file(&self.path).ok();
    }

    pub fn size(&self) -> u64 {
        self.frames.size()
    }

    /// Writes as many of the first rows as keep the file within `limit`.
    pub fn append(&mut self, rows: Vec<Exact>, limit: u64) -> io::Result<()> {
        let mut frame = Frame { rows };
        while !frame.rows.is_empty() {
            let payload = file::encode(&frame)?;
            if self.size() + journal::frame_size(&payload) <= limit {
                return self.frames.append(&payload);
            }
            frame.rows.truncate(frame.rows.len() / 2);
        }
        Ok(())
    }
}
