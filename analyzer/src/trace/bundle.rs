//! Finds the traces in a zip. An entry's name is only ever shown; it is never a path on the disk.

use std::io::{self, BufReader, Read, Write};
use std::time::{Duration, SystemTime};

use tempfile::SpooledTempFile;
use zip::result::ZipError;
use zip::{CompressionMethod, ZipArchive};

use super::Problem;
use super::limits::{self, Expansion};
use super::store::Store;

pub const MAGIC: &[u8] = b"PK";

/// What is unpacked beyond this goes to a temporary file without a name.
const IN_MEMORY: usize = 64 << 20;

type Archive = ZipArchive<BufReader<Store>>;

pub struct Entry {
    pub name: String,
    /// Good for comparing entries only, as a zip has no time zone.
    pub modified: Option<SystemTime>,
    pub expansion: Expansion,
    pub contents: Result<Store, Problem>,
}

/// Hidden files are left out: macOS puts a `._trace.parquet` beside each file that it zips or copies.
/// So are Spark's unfinished parts and Delta Lake's log.
pub fn names_a_trace(path: &str) -> bool {
    let mut names = path.rsplit(['/', '\\']);
    let name = names.next().unwrap_or_default();
    let is_bookkeeping = names.any(|folder| ["_temporary", "_delta_log"].contains(&folder));
    !is_bookkeeping && !name.starts_with("._") && name.to_ascii_lowercase().ends_with(".parquet")
}

fn problem(error: ZipError) -> Problem {
    match error {
        ZipError::UnsupportedArchive(_) | ZipError::CompressionMethodNotSupported(_) => Problem::UnsupportedZip,
        error => Problem::Damaged(error.to_string()),
    }
}

/// Reads an entry to its end, which verifies its checksum.
fn copy(archive: &mut Archive, index: usize, into: &mut impl Write) -> Result<(), Problem> {
    let entry = archive.by_index(index).map_err(problem)?;
    let (size, mut copied, mut buffer) = (entry.size(), 0, vec![0; 1 << 16]);
    let mut entry = entry.take(size.saturating_add(1));
    loop {
        match entry.read(&mut buffer) {
            Ok(0) if copied == size => return Ok(()),
            Ok(0) | Err(_) => return Err(Problem::damaged("it fails the zip's checksum")),
            Ok(count) => {
                into.write_all(&buffer[..count]).map_err(|error| Problem::CannotUnpack(error.into()))?;
                copied += count as u64;
            }
        }
    }
}

/// Where an entry's verified bytes are.
enum Place {
    InZip(Store),
    Unpacked(u64, u64),
}

fn place(archive: &mut Archive, index: usize, zip: &Store, unpacked: &mut SpooledTempFile) -> Result<Place, Problem> {
    let (method, start, size) = {
        let entry = archive.by_index_raw(index).map_err(problem)?;
        (entry.compression(), entry.data_start(), entry.size())
    };
    if let (CompressionMethod::Stored, Some(start)) = (method, start) {
        copy(archive, index, &mut io::sink())?;
        return Ok(Place::InZip(zip.part(start..start.saturating_add(size))?));
    }
    if method != CompressionMethod::Deflated {
        return Err(Problem::UnsupportedZip);
    }
    let start = io::Seek::stream_position(unpacked)?;
    copy(archive, index, unpacked).map(|()| Place::Unpacked(start, size))
}

/// The entries that are named like traces, by name.
pub fn traces(zip: &Store) -> Result<Vec<Entry>, Problem> {
    let mut archive = ZipArchive::new(BufReader::new(zip.clone())).map_err(|error| match error {
        ZipError::InvalidArchive(_) => Problem::CutOff("list of zipped files, or that list is damaged"),
        error => problem(error),
    })?;
    limits::ZIP_ENTRIES.check(archive.len())?;
    let (mut found, mut size, mut packed_size) = (Vec::new(), 0u64, 0u64);
    for index in 0..archive.len() {
        let entry = archive.by_index_data(index).map_err(problem)?;
        let name = entry.name().map_or_else(|_| String::from_utf8_lossy(entry.name_raw()).into_owned(), Into::into);
        if names_a_trace(&name) && !entry.is_symlink() {
            let modified =
                entry.last_modified().map(|time| u64::from(time.datepart()) << 16 | u64::from(time.timepart()));
            (size, packed_size) =
                (size.saturating_add(entry.size()), packed_size.saturating_add(entry.compressed_size()));
            found.push((name, index, modified, entry.compressed_size()));
        }
    }
    limits::unzipped_bytes(zip.size()).check(size)?;
    if packed_size > zip.size() {
        return Err(Problem::damaged("its entries overlap"));
    }
    if found.is_empty() {
        let remedy = "a trace in a zip needs a name that ends in .parquet";
        return Err(Problem::NotATrace { what: "a PyTorch checkpoint or a zip of other files", remedy });
    }
    found.sort();
    let mut unpacked = SpooledTempFile::new(IN_MEMORY);
    let places: Vec<_> = found.iter().map(|(_, index, ..)| place(&mut archive, *index, zip, &mut unpacked)).collect();
    let (unpacked, count) = (Store::new(unpacked)?, found.len() as u64);
    let entries = found.into_iter().zip(places).map(|((name, _, modified, packed_size), place)| Entry {
        name,
        modified: modified.map(|ticks| SystemTime::UNIX_EPOCH + Duration::from_secs(ticks)),
        expansion: Expansion::of(packed_size, count),
        contents: place.and_then(|place| match place {
            Place::InZip(store) => Ok(store),
            Place::Unpacked(start, size) => Ok(unpacked.part(start..start + size)?),
        }),
    });
    Ok(entries.collect())
}
