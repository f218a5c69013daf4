//! A file that grows by whole frames, as the journal and the private file do.

use std::fs::File;
use std::io::{self, Seek, SeekFrom};

use traintape_schemas::journal;

pub(super) struct FrameFile {
    pub file: File,
    /// Where the last whole frame ends.
    size: u64,
    /// Whether a failed write may have left bytes beyond that.
    is_torn: bool,
}

impl FrameFile {
    /// `file` stands at the end of `size` sound bytes.
    pub fn new(file: File, size: u64) -> Self {
        Self { file, size, is_torn: false }
    }

    pub fn size(&self) -> u64 {
        self.size
    }

    /// Writes a frame whole, or not at all.
    pub fn append(&mut self, payload: &[u8]) -> io::Result<()> {
        self.mend()?;
        if let Err(error) = journal::write_frame(&mut self.file, payload) {
            self.is_torn = true;
            self.mend().ok();
            return Err(error);
        }
        self.size += journal::frame_size(payload);
        Ok(())
    }

    /// A torn frame would hide all that come after it.
    fn mend(&mut self) -> io::Result<()> {
        if self.is_torn {
            self.file.set_len(self.size)?;
            self.file.seek(SeekFrom::Start(self.size))?;
            self.is_torn = false;
        }
        Ok(())
    }
}
