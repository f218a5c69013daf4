//! Which files make up the run.

use std::fs::File;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use super::limits::Expansion;
use super::pieces::{self, Outline};
use super::sniff::{self, Format};
use super::store::Store;
use super::{Error, Problem, Trace, bundle};
use crate::guard;
use crate::progress::Progress;
use crate::words::{counted, listed};

/// What one path holds: a trace, or those of a folder or a zip.
type Found = Vec<Result<Trace, Error>>;

fn in_file(path: &Path) -> Result<Found, Problem> {
    // Opening a pipe would wait for its writer.
    let metadata = path.metadata()?;
    if !metadata.is_file() {
        return Err(Problem::Foreign { what: "a pipe, a device or a folder", remedy: "give the trace as a file" });
    }
    let store = Store::new(File::open(path)?)?;
    guard::allow_for(store.size());
    in_store(path, store, metadata.modified().ok())
}

pub(super) fn in_store(path: &Path, store: Store, modified: Option<SystemTime>) -> Result<Found, Problem> {
    if sniff::format(&store)? != Format::Zip {
        let expansion = Expansion::of(store.size(), 1);
        return Ok(vec![Trace::open(path.into(), path, store, modified, expansion)]);
    }
    let open = |entry: bundle::Entry| {
        let shown = PathBuf::from(format!("{}/{}", path.display(), entry.name));
        let store = entry.contents.map_err(|problem| Error::new(&shown, problem))?;
        Trace::open(shown, path, store, entry.modified, entry.expansion)
    };
    Ok(bundle::traces(&store)?.into_iter().map(open).collect())
}

fn in_folder(folder: &Path) -> Result<Found, Problem> {
    let paths = folder.read_dir()?.flatten().map(|entry| entry.path());
    let mut paths: Vec<_> = paths.filter(|path| bundle::names_a_trace(&path.to_string_lossy())).collect();
    paths.sort();
    let open = |path: &PathBuf| in_file(path).unwrap_or_else(|problem| vec![Err(Error::new(path, problem))]);
    if paths.is_empty() { Err(Problem::NoTraces) } else { Ok(paths.iter().flat_map(open).collect()) }
}

fn find(paths: &[PathBuf]) -> Result<Vec<Found>, Error> {
    let progress = Progress::new("verifying", paths.len() as u64);
    let find = |path: &PathBuf| {
        let found = if path.is_dir() { in_folder(path) } else { in_file(path) };
        progress.advance(1);
        found.map_err(|problem| Error::new(path, problem))
    };
    paths.iter().map(find).collect()
}

/// The traces of the latest run among some, with a remark on each of the others.
fn latest(found: Found, progress: &Progress, remarks: &mut Vec<String>) -> Result<Vec<(Trace, Outline)>, Error> {
    let (mut traces, mut errors) = (Vec::new(), Vec::new());
    for trace in found {
        match trace.and_then(|trace| Outline::of(&trace, progress).map(|outline| (trace, outline))) {
            Ok(outlined) => traces.push(outlined),
            Err(error) => errors.push(error),
        }
    }
    let Some(run) = traces.iter().max_by_key(|(trace, _)| trace.modified).map(|(_, outline)| outline.run.clone())
    else {
        return errors.into_iter().next().map_or(Ok(traces), Err);
    };
    remarks.extend(errors.iter().map(Error::to_string));
    let others: Vec<_> = traces.extract_if(.., |(_, outline)| outline.run != run).collect();
    if !others.is_empty() {
        let names = others.iter().map(|(other, _)| other.file_name());
        remarks.push(format!("{} of earlier runs: {}", counted(others.len(), "file"), listed(names)));
    }
    Ok(traces)
}

/// The run's traces in the order in which they began, and what was left out.
pub fn of_one_run(paths: &[PathBuf]) -> Result<(Vec<Trace>, Vec<String>), Error> {
    let found = find(paths)?;
    if found.iter().flatten().count() == 1 {
        return Ok((found.into_iter().flatten().collect::<Result<_, _>>()?, Vec::new()));
    }
    let progress = Progress::new("sorting", found.iter().flatten().flatten().map(|trace| trace.rows).sum());
    let (mut traces, mut remarks) = (Vec::new(), Vec::new());
    for found in found {
        traces.extend(latest(found, &progress, &mut remarks)?);
    }
    if let Some((other, _)) = traces.iter().find(|(_, outline)| outline.run != traces[0].1.run) {
        return Err(other.error(Problem::OtherRunThan(traces[0].0.path.clone())));
    }
    pieces::put_in_order(&mut traces)?;
    remarks.extend(pieces::hand_over(&mut traces));
    Ok((traces.into_iter().map(|(trace, _)| trace).collect(), remarks))
}
