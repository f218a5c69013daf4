//! The journal: what a trace's path holds until the run ends.
//!
//! After [`MAGIC`] come frames, each a 16-byte header and a self-contained Parquet file. The
//! header holds the payload's length (`u32`), a check of that length (`u32`) and a hash of the
//! payload (`u64`), little-endian. The length has its own check so that a damaged length is not
//! mistaken for a file that was cut off.

use std::io::{self, Read, Write};

use xxhash_rust::xxh3::xxh3_64;

/// The first bytes of a journal.
pub const MAGIC: &[u8; 8] = b"TTJOURN1";

const HEADER_BYTES: usize = 16;

/// Why some of a journal's bytes give no frame.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The last frame is incomplete, as after a kill or while the run goes on.
    #[error("the last frame is cut off")]
    CutOff,
    /// A frame's header fails its check; reading goes on at the next one that passes.
    #[error("a frame's header is damaged")]
    DamagedHeader,
    /// A frame's payload fails its check; the frames after it can still be read.
    #[error("a frame's contents are damaged")]
    DamagedPayload,
    /// The file could not be read.
    #[error(transparent)]
    Io(#[from] io::Error),
}

fn length_check(length: [u8; 4]) -> [u8; 4] {
    (xxh3_64(&length) as u32).to_le_bytes()
}

/// The bytes that a frame takes.
pub fn frame_size(payload: &[u8]) -> u64 {
    (HEADER_BYTES + payload.len()) as u64
}

/// Appends one frame.
pub fn write_frame(out: &mut impl Write, payload: &[u8]) -> io::Result<()> {
    let length = u32::try_from(payload.len()).map_err(io::Error::other)?.to_le_bytes();
    let hash = xxh3_64(payload).to_le_bytes();
    out.write_all(&[&length[..], &length_check(length), &hash, payload].concat())
}

/// The payloads of a journal, from a reader that stands just after [`MAGIC`].
pub struct Frames<R> {
    reader: R,
    read: u64,
    /// The header at which a search past damage has stopped.
    found: Option<Vec<u8>>,
    ended: bool,
}

/// The payload's length, if it passes its check.
fn checked_length(header: &[u8]) -> Option<usize> {
    let [length, check, ..] = header.as_chunks::<4>().0 else { return None };
    (*check == length_check(*length)).then(|| u32::from_le_bytes(*length) as usize)
}

impl<R: Read> Frames<R> {
    /// Starts at the reader's position.
    pub fn new(reader: R) -> Self {
        Self { reader, read: 0, found: None, ended: false }
    }

    /// The bytes that the items so far have covered.
    pub fn offset(&self) -> u64 {
        self.read - self.found.as_ref().map_or(0, Vec::len) as u64
    }

    /// Grows with the bytes that are really there, so that a false length allocates nothing.
    fn read_up_to(&mut self, length: usize) -> io::Result<Vec<u8>> {
        let mut bytes = Vec::new();
        self.read += self.reader.by_ref().take(length as u64).read_to_end(&mut bytes)? as u64;
        Ok(bytes)
    }

    /// Moves on a byte at a time, to the next header that passes its check or to the end.
    fn search(&mut self, mut header: Vec<u8>) -> io::Result<()> {
        while checked_length(&header).is_none() {
            header.rotate_left(1);
            match self.reader.read_exact(&mut header[HEADER_BYTES - 1..]) {
                Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => return Ok(()),
                read => self.read += read.map(|()| 1)?,
            }
        }
        self.found = Some(header);
        Ok(())
    }

    fn read_frame(&mut self) -> Result<Option<Vec<u8>>, Error> {
        let header = self.found.take().map_or_else(|| self.read_up_to(HEADER_BYTES), Ok)?;
        if header.len() < HEADER_BYTES {
            return if header.is_empty() { Ok(None) } else { Err(Error::CutOff) };
        }
        let Some(length) = checked_length(&header) else {
            self.search(header)?;
            return Err(Error::DamagedHeader);
        };
        let payload = self.read_up_to(length)?;
        if payload.len() < length {
            Err(Error::CutOff)
        } else if header[8..] != xxh3_64(&payload).to_le_bytes() {
            Err(Error::DamagedPayload)
        } else {
            Ok(Some(payload))
        }
    }
}

impl<R: Read> Iterator for Frames<R> {
    type Item = Result<Vec<u8>, Error>;

    fn next(&mut self) -> Option<Self::Item> {
        if self.ended {
            return None;
        }
        let frame = self.read_frame();
        self.ended = matches!(frame, Ok(None) | Err(Error::CutOff | Error::Io(_)));
        frame.transpose()
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn journal(payloads: &[Vec<u8>]) -> Vec<u8> {
        let mut bytes = Vec::new();
        for payload in payloads {
            write_frame(&mut bytes, payload).unwrap();
        }
        bytes
    }

    proptest! {
        #[test]
        fn a_cut_journal_gives_its_whole_frames(
            payloads in prop::collection::vec(prop::collection::vec(any::<u8>(), 0..40), 0..6),
            share in 0.0..=1.0,
        ) {
            let bytes = journal(&payloads);
            let cut = (bytes.len() as f64 * share) as usize;
            let whole = (0..=payloads.len()).rfind(|&n| journal(&payloads[..n]).len() <= cut).unwrap();
            let frames: Vec<_> = Frames::new(&bytes[..cut]).collect();
            let read: Vec<_> = frames.iter().flatten().cloned().collect();
            prop_assert_eq!(&read[..], &payloads[..whole]);
            let cut_inside_a_frame = journal(&payloads[..whole]).len() < cut;
            prop_assert_eq!(matches!(frames.last(), Some(Err(Error::CutOff))), cut_inside_a_frame);
        }
    }

    #[test]
    fn a_damaged_payload_costs_one_frame() {
        let mut bytes = journal(&[vec![1; 9], vec![2; 9]]);
        bytes[HEADER_BYTES + 3] ^= 1;
        let frames: Vec<_> = Frames::new(&bytes[..]).collect();
        assert!(matches!(&frames[..], [Err(Error::DamagedPayload), Ok(second)] if second == &[2; 9]));
    }

    #[test]
    fn a_damaged_length_is_not_taken_for_a_cut_and_costs_one_frame() {
        let mut bytes = journal(&[vec![1; 9], vec![2; 9]]);
        bytes[2] ^= 1;
        let mut frames = Frames::new(&bytes[..]);
        assert!(matches!(frames.next(), Some(Err(Error::DamagedHeader))));
        assert_eq!(frames.offset(), HEADER_BYTES as u64 + 9);
        assert!(matches!(&frames.collect::<Vec<_>>()[..], [Ok(second)] if second == &[2; 9]));
    }
}
