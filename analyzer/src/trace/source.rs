//! One file, on the disk or in a zip, that holds a trace or a part of one.

use std::path::{Path, PathBuf};

use super::limits::Expansion;
use super::partitions::is_named_like_a_part;
use super::parts::Parts;
use super::sniff::{self, Format};
use super::store::Store;
use super::{Error, Problem};

pub struct Location<'a> {
    /// In a zip, it is the zip's path and then the entry's name.
    pub path: PathBuf,
    /// The file or folder that the user gave.
    pub given: &'a Path,
    pub zip: Option<&'a Path>,
}

pub struct Source {
    pub path: PathBuf,
    pub zip: Option<PathBuf>,
    pub is_journal: bool,
    pub store: Store,
    pub parts: Parts,
    pub expansion: Expansion,
}

impl Source {
    /// `earlier` is the same file as it was last opened.
    pub fn open(location: Location, store: Store, expansion: Expansion, earlier: Option<&Self>) -> Result<Self, Error> {
        let open = || {
            let format = sniff::format(&store)?;
            let parts = match format {
                Format::Parquet => Parts::of_parquet(store.clone(), &location)?,
                Format::Journal => Parts::of_journal(store.clone(), earlier.map(|earlier| &earlier.parts))?,
                Format::Zip => {
                    return Err(Problem::NotATrace {
                        what: "a zip inside a zip",
                        remedy: "unpack the outer zip first",
                    });
                }
            };
            expansion.rows.check(parts.rows)?;
            match (parts.sound.is_empty(), parts.lost.damaged_bytes, format) {
                (true, 1.., _) => Err(Problem::damaged("no part of it passes its checksum")),
                (true, _, Format::Journal) => Err(Problem::NoRowsYet),
                _ => Ok((parts, format == Format::Journal)),
            }
        };
        let (parts, is_journal) = open().map_err(|problem| Error::new(&location.path, problem))?;
        Ok(Self { path: location.path, zip: location.zip.map(Into::into), is_journal, store, parts, expansion })
    }

    /// The folder of the table that it may be a part of.
    pub fn root(&self) -> PathBuf {
        self.parts.partition.root(&self.path)
    }

    /// Whether its path shows that it lies in a table's folder.
    pub fn looks_like_a_part(&self) -> bool {
        let is_in_a_table = is_named_like_a_part(&self.path) || !self.parts.partition.constants.is_empty();
        is_in_a_table && !self.parts.is_from_the_recorder
    }
}
