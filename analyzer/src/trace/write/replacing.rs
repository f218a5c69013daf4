//! A command overwrites nothing but what it wrote before, so that a mistyped name costs no file.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{BufReader, Read};
use std::path::Path;

use anyhow::{Result, bail};

use crate::trace;

/// How much of a text is searched for a sign of who wrote it.
const HEAD_BYTES: u64 = 1024;

#[derive(Clone, Copy)]
pub enum Output {
    Bundle,
    /// The key to an anonymized bundle's names.
    Key,
    Page,
    RecoveredTrace,
}

fn head(text: impl Read) -> Option<String> {
    let mut bytes = Vec::new();
    text.take(HEAD_BYTES).read_to_end(&mut bytes).ok()?;
    Some(String::from_utf8_lossy(&bytes).into_owned())
}

fn is_a_bundle(file: File) -> Option<bool> {
    let mut zip = zip::ZipArchive::new(BufReader::new(file)).ok()?;
    let has_report = zip.index_for_name("report.md").is_some();
    Some(has_report && head(zip.by_name("README.txt").ok()?)?.contains("`analyze share`"))
}

/// Each alias is numbered.
fn is_a_key(file: File) -> Option<bool> {
    let key: BTreeMap<String, String> = serde_json::from_reader(BufReader::new(file)).ok()?;
    Some(key.keys().all(|alias| alias.contains(|letter: char| letter.is_ascii_digit())))
}

impl Output {
    fn is_in(self, file: File) -> bool {
        match self {
            Self::Bundle => is_a_bundle(file).unwrap_or(false),
            Self::Key => is_a_key(file).unwrap_or(false),
            Self::Page => head(file).is_some_and(|head| head.contains("<title>traintape: ")),
            Self::RecoveredTrace => trace::is_a_recovered_copy(file),
        }
    }

    /// Fails if there is a file at the path that is neither empty nor such an output.
    pub fn ensure_replaceable(self, path: &Path) -> Result<()> {
        let is_taken = path.metadata().is_ok_and(|own| own.is_file() && own.len() > 0);
        if is_taken && !File::open(path).is_ok_and(|file| self.is_in(file)) {
            let what = match self {
                Self::Bundle => "a zip that `analyze share` wrote",
                Self::Key => "a key that `analyze share` wrote",
                Self::Page => "a page that `analyze` wrote",
                Self::RecoveredTrace => "a copy that `analyze recover` wrote",
            };
            let path = path.display();
            bail!("{path} exists and is not {what}, so it is never overwritten; choose another name, or remove it");
        }
        Ok(())
    }
}
