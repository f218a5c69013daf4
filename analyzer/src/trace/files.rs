//! Which files make up the run.

use std::fs::File;
use std::io::Cursor;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use super::limits::Expansion;
use super::outline::Outline;
use super::sniff::{self, Format};
use super::source::{Location, Source};
use super::store::Store;
use super::{Error, Problem, Trace, Traces, bundle, datasets, folders, pieces, untangle};
use crate::support::guard;
use crate::support::progress::Progress;
use crate::support::remark::Remark;
use crate::support::words::{counted, listed};

/// Smaller files are read into memory and closed, since a table may have more parts than can be open at once.
const SMALL_BYTES: u64 = 1 << 18;

/// What one path holds: a trace, or those of a folder or a zip.
type Found = Vec<Result<Trace, Error>>;

fn in_file(path: &Path, given: &Path) -> Result<Found, Problem> {
    // Opening a pipe would wait for its writer.
    let metadata = path.metadata()?;
    if !metadata.is_file() {
        return Err(Problem::Foreign { what: "a pipe, a device or a folder", remedy: "give the trace as a file" });
    }
    let mut store = Store::new(File::open(path)?)?;
    guard::allow_for(store.size());
    if store.size() <= SMALL_BYTES {
        store = Store::new(Cursor::new(store.bytes(0..store.size())?))?;
    }
    in_store(path, given, store, metadata.modified().ok())
}

pub(super) fn in_store(path: &Path, given: &Path, store: Store, time: Option<SystemTime>) -> Result<Found, Problem> {
    if sniff::format(&store)? != Format::Zip {
        let (location, expansion) = (Location { path: path.into(), given, zip: None }, Expansion::of(store.size(), 1));
        return Ok(vec![Source::open(location, store, expansion).map(|source| Trace::of(source, time))]);
    }
    let open = |entry: bundle::Entry| {
        let shown = PathBuf::from(format!("{}/{}", path.display(), entry.name.replace('\\', "/")));
        let store = entry.contents.map_err(|problem| Error::new(&shown, problem))?;
        let source = Source::open(Location { path: shown, given, zip: Some(path) }, store, entry.expansion)?;
        Ok(Trace::of(source, entry.modified))
    };
    Ok(bundle::traces(&store)?.into_iter().map(open).collect())
}

/// Adds the files on the disk that it opens to `inputs`.
fn in_path(path: &Path, inputs: &mut Vec<PathBuf>) -> Result<Found, Problem> {
    if path.to_string_lossy().contains("://") && !path.exists() {
        return Err(Problem::Address);
    }
    if !path.is_dir() {
        inputs.push(path.into());
        return in_file(path, path);
    }
    let files = folders::traces_in(path)?;
    inputs.extend(files.iter().cloned());
    let open = |file: &PathBuf| in_file(file, path).unwrap_or_else(|problem| vec![Err(Error::new(file, problem))]);
    if files.is_empty() { Err(Problem::NoTraces) } else { Ok(files.iter().flat_map(open).collect()) }
}

/// What was found and is not used.
#[derive(Default)]
struct LeftOut {
    errors: Vec<Error>,
    other_runs: Vec<String>,
}

/// The files of the latest run among some. A part of a table may have no row that tells its run.
fn latest(found: Found, progress: &Progress, left_out: &mut LeftOut) -> Result<Vec<Trace>, Error> {
    let (mut traces, mut errors) = (Vec::new(), Vec::new());
    let outlined = |trace: Trace| Ok(Trace { outline: Outline::of(&trace, progress)?, ..trace });
    for trace in found {
        match trace.and_then(outlined) {
            Ok(trace) if trace.outline.ranks.is_empty() && trace.is_from_the_recorder() => {
                errors.push(trace.error(Problem::NoRows))
            }
            Ok(trace) => traces.push(trace),
            Err(error) => errors.push(error),
        }
    }
    let has_rows = |trace: &Trace| !trace.outline.ranks.is_empty();
    let Some(newest) = traces.iter().filter(|trace| has_rows(trace)).max_by_key(|trace| trace.modified) else {
        return errors.into_iter().next().map_or(Ok(traces), Err);
    };
    let (run, root) = (newest.outline.run.clone(), newest.root());
    let is_other = |trace: &mut Trace| if has_rows(trace) { trace.outline.run != run } else { trace.root() != root };
    left_out.other_runs.extend(traces.extract_if(.., is_other).map(|other| other.file_name()));
    left_out.errors.extend(errors);
    Ok(traces)
}

impl LeftOut {
    fn remarks(&self) -> Vec<Remark> {
        let damaged = self.errors.iter().map(|error| Remark { local: error.to_string(), public: error.without_path() });
        let others = (!self.other_runs.is_empty()).then(|| {
            let words = |names: &str| format!("{} of earlier runs{names}", counted(self.other_runs.len(), "file"));
            Remark::naming(&format!(": {}", listed(&self.other_runs)), "", words)
        });
        damaged.chain(others).collect()
    }
}

pub fn of_one_run(paths: &[PathBuf]) -> Result<Traces, Error> {
    let (mut inputs, mut found) = (Vec::new(), Vec::new());
    let progress = Progress::new("verifying", paths.len() as u64);
    // A shell's `parts/*` also brings the files that lie beside a table's parts.
    let has_others = paths.iter().any(|path| !folders::is_bookkeeping(path));
    for path in paths.iter().filter(|path| !(has_others && folders::is_bookkeeping(path))) {
        found.push(in_path(path, &mut inputs).map_err(|problem| Error::new(path, problem))?);
        progress.advance(1);
    }
    drop(progress);
    if let [[Ok(only)]] = found.iter().map(Vec::as_slice).collect::<Vec<_>>()[..]
        && only.is_from_the_recorder()
    {
        return Ok(Traces { files: vec![only.clone()], skipped: Vec::new(), inputs, lacks_a_part: false });
    }

    let progress = Progress::new("sorting", found.iter().flatten().flatten().map(|trace| trace.rows).sum());
    let (mut files, mut left_out) = (Vec::new(), LeftOut::default());
    for found in found {
        files.extend(latest(found, &progress, &mut left_out)?);
    }
    let mut with_rows = files.iter().filter(|file| !file.outline.ranks.is_empty());
    let first = with_rows.next().ok_or_else(|| files[0].error(Problem::NoRows))?;
    if let Some(other) = with_rows.find(|file| file.outline.run != first.outline.run) {
        return Err(other.error(Problem::OtherRunThan(first.path.clone())));
    }

    let (mut traces, mut skipped, mut lacks_a_part) = (Vec::new(), left_out.remarks(), false);
    for table in datasets::join_parts(files).into_iter().filter(|table| !table.outline.ranks.is_empty()) {
        lacks_a_part |=
            table.is_in_parts() && left_out.errors.iter().any(|error| error.is_damage_within(&table.root()));
        traces.extend(untangle::pieces(table, &progress, &mut skipped)?);
    }
    skipped.extend(pieces::drop_copies(&mut traces));
    pieces::put_in_order(&mut traces);
    pieces::hand_over(&mut traces);
    Ok(Traces { files: traces, skipped, inputs, lacks_a_part })
}
