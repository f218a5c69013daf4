//! A stretch of bytes that several threads can read.
//!
//! Nothing is mapped into memory, where a file that shrinks would end the process. The file stays
//! open, since a recorder that is still running replaces the one at its path.

use std::io::{self, Read, Seek, SeekFrom};
use std::ops::Range;
use std::sync::{Arc, Mutex, PoisonError};

trait Medium: Read + Seek + Send {}

impl<T: Read + Seek + Send> Medium for T {}

#[derive(Clone)]
pub struct Store {
    medium: Arc<Mutex<dyn Medium>>,
    start: u64,
    size: u64,
    position: u64,
}

impl Store {
    /// The bytes that `medium` has now.
    pub fn new(mut medium: impl Read + Seek + Send + 'static) -> io::Result<Self> {
        let size = medium.seek(SeekFrom::End(0))?;
        Ok(Self { medium: Arc::new(Mutex::new(medium)), start: 0, size, position: 0 })
    }

    pub fn size(&self) -> u64 {
        self.size
    }

    pub fn part(&self, range: Range<u64>) -> io::Result<Self> {
        let size = range.end.checked_sub(range.start).filter(|_| range.end <= self.size);
        let size = size.ok_or(io::ErrorKind::UnexpectedEof)?;
        Ok(Self { medium: self.medium.clone(), start: self.start + range.start, size, position: 0 })
    }

    /// The same stretch of the file that `reopened` reads.
    pub fn within(&self, reopened: &Self) -> Self {
        Self { medium: reopened.medium.clone(), ..*self }
    }

    pub fn bytes(&self, range: Range<u64>) -> io::Result<Vec<u8>> {
        let mut part = self.part(range)?;
        let mut bytes = vec![0; usize::try_from(part.size).map_err(io::Error::other)?];
        part.read_exact(&mut bytes).map(|()| bytes)
    }
}

impl Read for Store {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let room = self.size.saturating_sub(self.position).min(buffer.len() as u64) as usize;
        if room == 0 {
            return Ok(0);
        }
        let mut medium = self.medium.lock().unwrap_or_else(PoisonError::into_inner);
        medium.seek(SeekFrom::Start(self.start + self.position))?;
        let count = medium.read(&mut buffer[..room])?;
        self.position += count as u64;
        Ok(count)
    }
}

impl Seek for Store {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        let position = match to {
            SeekFrom::Start(position) => Some(position),
            SeekFrom::End(by) => self.size.checked_add_signed(by),
            SeekFrom::Current(by) => self.position.checked_add_signed(by),
        };
        self.position = position.ok_or(io::ErrorKind::InvalidInput)?;
        Ok(self.position)
    }
}
