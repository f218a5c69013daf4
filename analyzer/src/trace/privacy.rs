//! Reads a trace with more than it holds, from its private file; or with less, as it may be posted.

use std::collections::BTreeMap;
use std::sync::Arc;

use polars::prelude::PlHashMap as HashMap;
use serde_json::Value;
use traintape_schemas::privacy::file::{Exact, Reader};
use traintape_schemas::privacy::{Audience, Key, Precision, Redactor};
use traintape_schemas::{FORMAT_VERSION, Kind, Row, column, detail, name};

use super::{Error, Problem, Trace, Traces};
use crate::support::guard;

/// One for each rank of a trace.
#[derive(Clone)]
pub struct Redactors {
    key: Key,
    ranks: BTreeMap<u32, Redactor>,
}

impl Redactors {
    fn of(&mut self, rank: u32) -> &mut Redactor {
        self.ranks.entry(rank).or_insert_with(|| Redactor::new(self.key, Audience::Post))
    }
}

/// Puts back what the recorder kept out of one trace.
pub struct Restorer<'a> {
    trace: &'a Trace,
    /// By rank, and then by order. It is empty for a rank whose private file is not at hand.
    ranks: BTreeMap<u32, HashMap<u64, Exact>>,
    key: Option<Key>,
}

/// How the rows of one trace are changed as they are read.
pub enum Lens<'a> {
    Private(Restorer<'a>),
    Posted(Redactors),
}

impl Restorer<'_> {
    fn open(&mut self, run: Option<&str>, rank: u32, time: Option<f64>) {
        let trace = self.trace;
        if self.ranks.contains_key(&rank) || trace.sources[0].zip.is_some() || !trace.has_column(column::ORDER) {
            return;
        }
        // Beside the file that a link leads to, beside the link, and within a folder of parts.
        let paths = [trace.origin.canonicalize().ok(), Some(trace.origin.clone()), Some(trace.origin.join("part"))];
        let found = paths.iter().flatten().find_map(|path| {
            Reader::find(path, |own| (own.rank, own.time) == (rank, time) && run.is_none_or(|run| own.run == run))
        });
        let rows = self.ranks.entry(rank).or_default();
        if let Some(found) = found {
            guard::allow_for(found.path.metadata().map_or(0, |file| file.len()));
            self.key.get_or_insert(found.header.key);
            rows.extend(found.rows().map(|exact| (exact.order, exact)));
        }
    }

    fn restore(&mut self, run: Option<&str>, rank: u32, row: &mut Row) {
        if is_start(row.kind, &row.name) {
            let start = row.detail.as_ref().and_then(|start| serde_json::from_str::<detail::Start>(start).ok());
            return self.open(run, rank, start.and_then(|start| start.time));
        }
        let exact = self.ranks.get_mut(&rank).and_then(|rows| rows.remove(&row.order));
        if let Some((exact, key)) = exact.zip(self.key) {
            exact.restore(row, &key);
        }
    }
}

fn is_start(kind: Kind, name: &str) -> bool {
    kind == Kind::Run && name == name::START
}

/// Its fingerprints have the meaning of today's format now.
fn in_todays_format(start: &str) -> Option<String> {
    let mut start: serde_json::Map<String, Value> = serde_json::from_str(start).ok()?;
    start.insert("format".into(), FORMAT_VERSION.into());
    serde_json::to_string(&start).ok()
}

impl<'a> Lens<'a> {
    /// `key` is that of the run's other files, so that all fingerprints can be compared.
    pub fn of(trace: &'a Trace, key: Option<Key>) -> Self {
        if let Some(redactors) = &trace.redactors {
            return Self::Posted(Redactors::clone(redactors));
        }
        let mut restorer = Restorer { trace, ranks: BTreeMap::new(), key };
        // The recorder's own file begins with its start row. Any other has an outline.
        for (&rank, own) in &trace.outline.ranks {
            own.starts.iter().for_each(|start| restorer.open(trace.outline.run.as_deref(), rank, start.time));
        }
        Self::Private(restorer)
    }

    pub fn key(&self) -> Option<Key> {
        if let Self::Private(restorer) = self { restorer.key } else { None }
    }

    /// Whether it may change a row. Most it does not, and need not be copied for it.
    pub fn concerns(&self, rank: u32, kind: Kind, name: &str, order: u64) -> bool {
        let has_row = |restorer: &Restorer| restorer.ranks.get(&rank).is_some_and(|rows| rows.contains_key(&order));
        match self {
            _ if !Precision::applies_to(kind) => is_start(kind, name),
            Self::Private(restorer) => has_row(restorer),
            Self::Posted(_) => true,
        }
    }

    pub fn apply(&mut self, run: Option<&str>, rank: u32, row: &mut Row) {
        match self {
            Self::Private(restorer) => restorer.restore(run, rank, row),
            Self::Posted(_) if is_start(row.kind, &row.name) => {
                row.detail = row.detail.as_deref().and_then(in_todays_format).map(Into::into);
            }
            Self::Posted(redactors) => _ = redactors.of(rank).redact(row),
        }
    }
}

impl Traces {
    /// The same run as it may be posted, whatever version recorded it. Its fingerprints are under a key that is
    /// never stored. It shares its notes with this one, so judge this one first.
    pub fn posted(&self) -> Result<Self, Error> {
        let key = Key::random().map_err(|error| self.files[0].error(Problem::from(error)))?;
        let surveyed = |trace: &Trace| {
            let mut redactors = Redactors { key, ranks: BTreeMap::new() };
            let survey = |_: &str, rank, row: Row| -> Result<(), Error> {
                redactors.of(rank).survey(&row);
                Ok(())
            };
            trace.stored_rows(|_, kind| Redactor::surveys(kind), survey)?;
            Ok(Trace { redactors: Some(Arc::new(redactors)), ..trace.clone() })
        };
        let files = self.files.iter().map(surveyed).collect::<Result<_, Error>>()?;
        Ok(Self { files, skipped: self.skipped.clone(), inputs: self.inputs.clone(), ..*self })
    }
}
