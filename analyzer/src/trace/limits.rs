//! What a file may ask of the analyzer. `docs/limits.md` gives the reasons.

use std::fmt;

use super::Problem;

const MIB: u64 = 1 << 20;
const GIB: u64 = 1 << 30;

/// The most that there may be of something.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Limit {
    pub most: u64,
    what: &'static str,
}

pub const FOOTER_BYTES: Limit = Limit { most: 64 * MIB, what: "bytes in a Parquet footer" };
pub const COLUMNS: Limit = Limit { most: 1024, what: "columns" };
pub const GROUP_ROWS: Limit = Limit { most: 1 << 24, what: "rows in a row group" };
pub const GROUP_BYTES: Limit = Limit { most: GIB, what: "bytes in a row group" };
pub const PAGE_BYTES: Limit = Limit { most: GIB, what: "bytes in a page" };
pub const NAME_BYTES: Limit = Limit { most: 4096, what: "bytes in a name" };
pub const DETAIL_BYTES: Limit = Limit { most: 16 * MIB, what: "bytes in a row's detail" };
pub const NAMES: Limit = Limit { most: 500_000, what: "distinct names" };
pub const OPTIMIZERS: Limit = Limit { most: 10_000, what: "optimizers" };
pub const RANKS: Limit = Limit { most: 65_536, what: "ranks" };
pub const PIECES: Limit = Limit { most: 1024, what: "pieces of a resumed run in one table" };
pub const STEP: Limit = Limit { most: 1 << 53, what: "for a step number, which also must not be negative" };
pub const ZIP_ENTRIES: Limit = Limit { most: 20_000, what: "entries in a zip" };

/// How far a zip of `size` bytes may expand.
pub fn unzipped_bytes(size: u64) -> Limit {
    Limit { most: 256 * MIB + size.saturating_mul(100), what: "unpacked bytes for a zip of its size" }
}

/// How far a trace may expand when it is decoded.
#[derive(Clone, Copy, Debug)]
pub struct Expansion {
    pub rows: Limit,
    pub bytes: Limit,
}

impl Expansion {
    /// For a trace that takes `size` bytes on the disk, as one of `count` in its zip.
    pub fn of(size: u64, count: u64) -> Self {
        let most = |base: u64, for_a_byte: u64| (base / count.max(1)).saturating_add(size.saturating_mul(for_a_byte));
        Self {
            rows: Limit { most: most(1 << 24, 16), what: "rows for a file of its size" },
            bytes: Limit { most: most(2 * GIB, 1024), what: "decoded bytes for a file of its size" },
        }
    }
}

impl Limit {
    pub fn check(self, count: impl TryInto<u64>) -> Result<(), Problem> {
        if count.try_into().is_ok_and(|count| count <= self.most) { Ok(()) } else { Err(Problem::OverLimit(self)) }
    }
}

impl fmt::Display for Limit {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(out, "{} {}", crate::support::words::Count(self.most), self.what)
    }
}
