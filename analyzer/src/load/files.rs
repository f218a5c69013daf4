//! Which files make up the run, and in what order.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use traintape_schemas::column;

use super::{Error, Problem, records, source};
use crate::words::{counted, listed};

/// One file of a run.
pub struct Piece {
    pub path: PathBuf,
    /// For each rank in it, the step at which a later piece takes over.
    pub ends: BTreeMap<u32, u64>,
}

struct Outline {
    path: PathBuf,
    run: Option<String>,
    /// By rank.
    first_steps: BTreeMap<u32, u64>,
    modified: Option<SystemTime>,
}

fn outline(path: &Path) -> Result<Outline, Error> {
    let modified = path.metadata().and_then(|found| found.modified()).ok();
    let mut outline = Outline { path: path.into(), run: None, first_steps: BTreeMap::new(), modified };
    let keys = [column::RUN, column::RANK, column::STEP, column::KIND, column::NAME];
    let mut is_first = true;
    let read = source::read(path, Some(&keys), |frame| {
        records::for_each(
            frame,
            |_, kind| !kind.is_of_a_tensor() || std::mem::take(&mut is_first),
            |record| {
                outline.run = outline.run.take().or_else(|| record.run.map(Into::into));
                let first = outline.first_steps.entry(record.rank).or_insert(u64::MAX);
                *first = record.point.step.min(*first);
                Ok(())
            },
        )
    });
    read.map(|_| outline).map_err(|problem| Error::new(path, problem))
}

/// The traces of a folder's latest run, and a line on what else is there.
fn latest_in(folder: &Path, remarks: &mut Vec<String>) -> Result<Vec<Outline>, Error> {
    let entries = folder.read_dir().map_err(|error| Error::new(folder, error.into()))?;
    let is_parquet =
        |path: &PathBuf| path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("parquet"));
    let mut paths: Vec<_> = entries.flatten().map(|entry| entry.path()).filter(is_parquet).collect();
    paths.sort();
    let (mut traces, mut others) = (Vec::new(), Vec::new());
    for path in &paths {
        match outline(path) {
            Ok(found) => traces.push(found),
            Err(error) if paths.len() == 1 => return Err(error),
            Err(error) => remarks.push(error.to_string()),
        }
    }
    let latest =
        traces.iter().max_by_key(|trace| trace.modified).ok_or_else(|| Error::new(folder, Problem::NoTraces))?;
    let run = latest.run.clone();
    others.extend(traces.extract_if(.., |trace| trace.run != run));
    if !others.is_empty() {
        let names = others.iter().map(|other| other.path.file_name().unwrap_or_default().to_string_lossy());
        remarks.push(format!("{} of earlier runs: {}", counted(others.len(), "file"), listed(names)));
    }
    Ok(traces)
}

/// The run's files in the order in which they began, and what was left out.
pub fn pieces(paths: &[PathBuf]) -> Result<(Vec<Piece>, Vec<String>), Error> {
    if let [path] = paths
        && !path.is_dir()
    {
        return Ok((vec![Piece { path: path.clone(), ends: BTreeMap::new() }], Vec::new()));
    }
    let (mut outlines, mut remarks) = (Vec::new(), Vec::new());
    for path in paths {
        outlines.extend(if path.is_dir() { latest_in(path, &mut remarks)? } else { vec![outline(path)?] });
    }
    if let Some(other) = outlines.iter().find(|other| other.run != outlines[0].run) {
        return Err(Error::new(&other.path, Problem::OtherRunThan(outlines[0].path.clone())));
    }
    outlines.sort_by_key(|outline| (outline.first_steps.values().min().copied(), outline.modified));
    let piece = |(at, outline): (usize, &Outline)| {
        let next_start =
            |rank: &u32| Some((*rank, *outlines[at + 1..].iter().find_map(|later| later.first_steps.get(rank))?));
        Piece { path: outline.path.clone(), ends: outline.first_steps.keys().filter_map(next_start).collect() }
    };
    Ok((outlines.iter().enumerate().map(piece).collect(), remarks))
}
