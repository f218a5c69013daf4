//! The seal: hashes of a closed trace, in bytes that Parquet readers pass over.
//!
//! It lies between the body, which is all that comes before it, and the footer. It holds a hash of
//! each block of the body, a hash of the footer, the body's length, a hash of all those, and
//! [`MAGIC`]. A tool that saves the table again sheds it, so it is never stale.

use std::io::{self, Read, Seek, SeekFrom, Write};
use std::ops::Range;

use xxhash_rust::xxh3::{Xxh3Default, xxh3_64};

/// The last bytes of a seal.
pub const MAGIC: &[u8; 8] = b"TTSEAL01";
/// What the recorder puts in the footer's `created_by`. A closed file that has it must have a seal.
pub const CREATED_BY: &str = concat!("traintape version ", env!("CARGO_PKG_VERSION"));

const BLOCK: u64 = 1 << 16;
/// The footer's hash, the body's length, the seal's hash and the magic.
const FIXED_BYTES: u64 = 32;

fn read_range(file: &mut (impl Read + Seek), range: Range<u64>) -> io::Result<Vec<u8>> {
    file.seek(SeekFrom::Start(range.start))?;
    let mut bytes = vec![0; usize::try_from(range.end - range.start).map_err(io::Error::other)?];
    file.read_exact(&mut bytes).map(|()| bytes)
}

/// Where a Parquet file's footer lies, with the length and the magic that end it.
pub fn footer_range(file: &mut (impl Read + Seek)) -> io::Result<Option<Range<u64>>> {
    let end = file.seek(SeekFrom::End(0))?;
    let Some(tail) = end.checked_sub(8) else { return Ok(None) };
    let [a, b, c, d, b'P', b'A', b'R', b'1'] = read_range(file, tail..end)?[..] else { return Ok(None) };
    Ok(tail.checked_sub(u32::from_le_bytes([a, b, c, d]).into()).filter(|start| *start >= 4).map(|start| start..end))
}

/// Hashes a Parquet file while it is written, so that sealing it takes no time.
pub struct Sealer<F> {
    file: F,
    hashes: Vec<u64>,
    block: Xxh3Default,
    written: u64,
}

impl<F> Sealer<F> {
    /// Takes an empty file that can be read as well as written.
    pub fn new(file: F) -> Self {
        Self { file, hashes: Vec::new(), block: Xxh3Default::new(), written: 0 }
    }

    /// The file.
    pub fn get_ref(&self) -> &F {
        &self.file
    }
}

impl<F: Write> Write for Sealer<F> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let count = self.file.write(bytes)?;
        let mut rest = &bytes[..count];
        while !rest.is_empty() {
            let (own, later) = rest.split_at(rest.len().min((BLOCK - self.written % BLOCK) as usize));
            self.block.update(own);
            self.written += own.len() as u64;
            if self.written.is_multiple_of(BLOCK) {
                self.hashes.push(std::mem::take(&mut self.block).digest());
            }
            rest = later;
        }
        Ok(count)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.file.flush()
    }
}

impl<F: Read + Write + Seek> Sealer<F> {
    /// Puts the seal in front of the footer. Call it once, when the footer has been written.
    pub fn seal(&mut self) -> io::Result<()> {
        let footer = footer_range(&mut self.file)?.ok_or_else(|| io::Error::other("the file has no Parquet footer"))?;
        let (body, mut words) = (footer.start, std::mem::take(&mut self.hashes));
        words.truncate((body / BLOCK) as usize);
        let tail = read_range(&mut self.file, body - body % BLOCK..footer.end)?;
        let (last_block, footer) = tail.split_at((body % BLOCK) as usize);
        words.extend((!last_block.is_empty()).then(|| xxh3_64(last_block)));
        words.extend([xxh3_64(footer), body]);
        let words: Vec<u8> = words.into_iter().flat_map(u64::to_le_bytes).collect();
        self.file.seek(SeekFrom::Start(body))?;
        self.file.write_all(&[&words[..], &xxh3_64(&words).to_le_bytes(), MAGIC, footer].concat())?;
        self.file.flush()
    }
}

/// What a file's seal says of it.
#[derive(Debug, PartialEq, Eq)]
pub enum Verdict {
    /// It has none.
    Unsealed,
    /// The seal fails its own check, and so says nothing.
    DamagedSeal,
    /// The footer is not the one that was sealed.
    DamagedFooter,
    /// The body is as it was sealed, but for these bytes, which are in order.
    Checked(Vec<Range<u64>>),
}

/// Holds a file against its seal. `footer` is its [`footer_range`].
pub fn verify(file: &mut (impl Read + Seek), footer: Range<u64>) -> io::Result<Verdict> {
    let Some(fixed_start) = footer.start.checked_sub(FIXED_BYTES) else { return Ok(Verdict::Unsealed) };
    let fixed = read_range(file, fixed_start..footer.start)?;
    let (words, _) = fixed.as_chunks();
    let [footer_hash, body, own_hash] = [0, 1, 2].map(|at| u64::from_le_bytes(words[at]));
    let failed = if &words[3] == MAGIC { Verdict::DamagedSeal } else { Verdict::Unsealed };
    if body.checked_add(body.div_ceil(BLOCK) * 8) != Some(fixed_start) {
        return Ok(failed);
    }
    let hashed = read_range(file, body..fixed_start + 16)?;
    if xxh3_64(&hashed) != own_hash {
        return Ok(failed);
    }
    if xxh3_64(&read_range(file, footer)?) != footer_hash {
        return Ok(Verdict::DamagedFooter);
    }
    file.rewind()?;
    let (mut damaged, mut block) = (Vec::new(), vec![0; BLOCK as usize]);
    for (start, hash) in (0..body).step_by(BLOCK as usize).zip(hashed.as_chunks().0) {
        let block = &mut block[..BLOCK.min(body - start) as usize];
        file.read_exact(block)?;
        if xxh3_64(block).to_le_bytes() != *hash {
            damaged.push(start..start + block.len() as u64);
        }
    }
    Ok(Verdict::Checked(damaged))
}

#[cfg(test)]
mod tests {
    use std::io::Cursor;

    use proptest::prelude::*;

    use super::*;

    const FOOTER: &[u8] = b"footer\x06\0\0\0PAR1";

    fn sealed(body: usize, piece: usize) -> Vec<u8> {
        let bytes: Vec<u8> = (0..body).map(|at| (at % 251) as u8).chain(FOOTER.iter().copied()).collect();
        let mut sealer = Sealer::new(Cursor::new(Vec::new()));
        bytes.chunks(piece).for_each(|piece| sealer.write_all(piece).unwrap());
        sealer.seal().unwrap();
        let sealed = sealer.file.into_inner();
        assert!(sealed.starts_with(&bytes[..body]) && sealed.ends_with(FOOTER));
        sealed
    }

    fn verdict(bytes: &[u8]) -> Verdict {
        let mut file = Cursor::new(bytes);
        let footer = footer_range(&mut file).unwrap().unwrap();
        verify(&mut file, footer).unwrap()
    }

    proptest! {
        #![proptest_config(ProptestConfig::with_cases(32))]
        #[test]
        fn damage_to_the_body_is_found_in_its_block(
            body in prop_oneof![4..200_000usize, 65_520..65_540usize],
            piece in 100..100_000usize,
            at in any::<prop::sample::Index>(),
        ) {
            let (mut bytes, at) = (sealed(body, piece), at.index(body) as u64);
            prop_assert_eq!(verdict(&bytes), Verdict::Checked(Vec::new()));
            bytes[at as usize] ^= 1;
            let block = at - at % BLOCK..(body as u64).min(at - at % BLOCK + BLOCK);
            prop_assert_eq!(verdict(&bytes), Verdict::Checked([block].into()));
        }
    }

    #[test]
    fn damage_to_the_seal_or_the_footer_is_told_apart() {
        let whole = sealed(BLOCK as usize, 1000);
        for at in BLOCK as usize..whole.len() - 8 {
            let mut bytes = whole.clone();
            bytes[at] ^= 1;
            let expected = match at - BLOCK as usize {
                ..32 => Verdict::DamagedSeal,
                // The seal's own hash shows that it is one, without the magic.
                32..40 => Verdict::Checked(Vec::new()),
                _ => Verdict::DamagedFooter,
            };
            assert_eq!(verdict(&bytes), expected, "at {at}");
        }
    }

    #[test]
    fn a_file_without_a_seal_is_not_damaged() {
        assert_eq!(verdict(&[&[7; 100], FOOTER].concat()), Verdict::Unsealed);
    }
}
