//! Tells what a file is by its first bytes.

use traintape_schemas::{journal, privacy};

use super::problem::GIVE_THE_TRACE;
use super::store::Store;
use super::{Problem, bundle};

const PARQUET_MAGIC: &[u8] = b"PAR1";

#[derive(Clone, Copy, PartialEq)]
pub enum Format {
    Parquet,
    Journal,
    Zip,
}

fn not_a_trace(head: &[u8]) -> Problem {
    let text = String::from_utf8_lossy(head).trim_start_matches(['\u{feff}', ' ', '\n', '\r', '\t']).to_lowercase();
    let (what, remedy) = if text.starts_with("version https://git-lfs") {
        ("a Git LFS pointer", "run `git lfs pull` to fetch the file itself")
    } else if text.starts_with('<') {
        ("an HTML web page", "the download failed or needs a login, so fetch the file again")
    } else if head.starts_with(&[0x1f, 0x8b]) {
        ("a gzip archive", "unpack it first")
    } else if head.starts_with(privacy::file::MAGIC) {
        ("a trace's private file", "give the trace that is in the same folder, and never share this file")
    } else if head.starts_with(b"PARE") {
        ("an encrypted Parquet file", "save it without encryption")
    } else if head.iter().all(|byte| !byte.is_ascii_control() || byte.is_ascii_whitespace()) {
        ("a text file", GIVE_THE_TRACE)
    } else {
        ("a binary file of an unknown type", GIVE_THE_TRACE)
    };
    Problem::NotATrace { what, remedy }
}

pub fn format(store: &Store) -> Result<Format, Problem> {
    let head = store.bytes(0..store.size().min(64))?;
    match head.strip_prefix(&journal::MAGIC[..7]) {
        _ if head.is_empty() => Err(Problem::Empty),
        _ if head.starts_with(journal::MAGIC) => Ok(Format::Journal),
        _ if head.starts_with(PARQUET_MAGIC) => Ok(Format::Parquet),
        _ if head.starts_with(bundle::MAGIC) => Ok(Format::Zip),
        _ if journal::MAGIC.starts_with(&head) || PARQUET_MAGIC.starts_with(&head) => Err(Problem::CutOff("first row")),
        Some([version @ b'2'..=b'9', ..]) => Err(Problem::Newer((version - b'0').into())),
        _ => Err(not_a_trace(&head)),
    }
}
