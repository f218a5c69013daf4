//! The private file, which lies beside a trace and holds what the [`Redactor`](super::Redactor) took out.
//!
//! After [`MAGIC`] come a [journal's frames](crate::journal), so that it survives a kill. Each holds
//! JSON under zstd: the first a [`Header`], and the others a [`Frame`].

use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::{self, BufReader, Read};
use std::path::{Path, PathBuf};

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::{Key, Precision};
use crate::Row;
use crate::journal::Frames;
use crate::row::as_stored;

/// The first bytes of a private file.
pub const MAGIC: &[u8; 8] = b"TTPRIVT1";
/// What its name has after the trace's.
pub const EXTENSION: &str = "private";
/// More than the recorder puts into a frame.
const LARGEST_FRAME: u64 = 1 << 30;

/// Which trace it belongs to. That does not go by names, since people rename traces.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Header {
    /// The run's id.
    pub run: String,
    /// The rank.
    pub rank: u32,
    /// The `time` of the trace's `start` row.
    pub time: Option<f64>,
    /// The key to the trace's fingerprints.
    pub key: Key,
}

/// What was written at one time.
#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Frame {
    /// In the order of the trace.
    pub rows: Vec<Exact>,
}

/// What the trace lacks of one row.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Exact {
    /// The row's place in the trace.
    pub order: u64,
    /// Its `l2`, `mean`, `std`, `min` and `max`, if it has a finite element.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub statistics: Option<[f64; 5]>,
    /// Its `zero_count`.
    pub zeros: u64,
    /// Its `value`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub value: Option<f64>,
    /// A batch tensor's fingerprint, under no key.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub fingerprint: Option<u64>,
    /// Its samples' fingerprints.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub samples: Vec<u64>,
}

impl Exact {
    pub(super) fn of(row: &Row) -> Self {
        let finite = row.stats.filter(|stats| stats.finite_count() > 0);
        let statistics = finite.map(|stats| [stats.l2, stats.mean, stats.std, stats.min, stats.max].map(as_stored));
        Self {
            order: row.order,
            // JSON has no NaN.
            statistics: statistics.filter(|statistics| statistics.iter().all(|statistic| statistic.is_finite())),
            zeros: row.stats.map_or(0, |stats| stats.zero_count),
            value: row.value,
            fingerprint: row.fingerprint,
            samples: row.samples.as_deref().unwrap_or_default().into(),
        }
    }

    /// Puts it back into its row. A batch's fingerprint is under `key` then, and tied to nothing else.
    pub fn restore(self, row: &mut Row, key: &Key) {
        if let Some(stats) = &mut row.stats {
            [stats.l2, stats.mean, stats.std, stats.min, stats.max] = self.statistics.unwrap_or([f64::NAN; 5]);
            stats.zero_count = self.zeros;
        }
        (row.value, row.precision, row.detail) = (self.value, Precision::Exact, None);
        row.fingerprint = self.fingerprint.map(|fingerprint| key.hash(&[fingerprint]));
        row.samples = (!self.samples.is_empty()).then(|| self.samples.into());
    }

    /// Undoes the error in the last bit that reading JSON may make.
    fn mended(self) -> Self {
        Self { statistics: self.statistics.map(|statistics| statistics.map(as_stored)), ..self }
    }
}

/// The usual name of a trace's private file.
pub fn beside(trace: &Path) -> PathBuf {
    trace.with_added_extension(EXTENSION)
}

/// The payload of a frame, from a [`Header`] or a [`Frame`].
pub fn encode(contents: &impl Serialize) -> io::Result<Vec<u8>> {
    zstd::encode_all(&serde_json::to_vec(contents)?[..], 1)
}

fn decode<T: DeserializeOwned>(payload: &[u8]) -> Option<T> {
    let mut json = Vec::new();
    zstd::Decoder::new(payload).ok()?.take(LARGEST_FRAME).read_to_end(&mut json).ok()?;
    serde_json::from_slice(&json).ok()
}

/// A private file, opened for reading.
pub struct Reader {
    /// Where it is.
    pub path: PathBuf,
    /// Its first frame.
    pub header: Header,
    frames: Frames<BufReader<File>>,
}

impl Reader {
    /// `None` for any other file, and for another user's.
    fn open(path: PathBuf) -> Option<Self> {
        let (mut file, mut magic) = (BufReader::new(path.is_file().then(|| File::open(&path).ok())??), [0; 8]);
        file.read_exact(&mut magic).ok().filter(|()| magic == *MAGIC)?;
        let mut frames = Frames::new(file);
        Some(Self { path, header: decode(&frames.next()?.ok()?)?, frames })
    }

    /// The private file in a trace's folder that is `wanted`: under the usual name, or else under any.
    pub fn find(trace: &Path, wanted: impl Fn(&Header) -> bool) -> Option<Self> {
        let folder = trace.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(".".as_ref());
        let others = std::iter::once_with(|| fs::read_dir(folder)).flatten().flatten().flatten();
        let others = others.map(|entry| entry.path()).filter(|path| path.extension() == Some(OsStr::new(EXTENSION)));
        [beside(trace)].into_iter().chain(others).filter_map(Self::open).find(|found| wanted(&found.header))
    }

    /// The rows of its sound frames. Without the others, the trace's own numbers stand.
    pub fn rows(self) -> impl Iterator<Item = Exact> {
        let frames = self.frames.flatten().filter_map(|payload| decode::<Frame>(&payload));
        frames.flat_map(|frame| frame.rows).map(Exact::mended)
    }
}
