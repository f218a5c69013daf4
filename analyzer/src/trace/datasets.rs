//! Joins the files that are parts of one table, as Spark, Dask and others save it.
//!
//! Names say little, since a rank's or a piece's own file may be saved again under any. So it goes by the rows.

use std::collections::{BTreeMap, HashMap};

use traintape_schemas::column;

use super::Trace;
use super::outline::RankOutline;

/// Each rank's rows, by the file that has them.
fn by_rank(files: &[Trace]) -> impl Iterator<Item = Vec<&RankOutline>> {
    let mut ranks: BTreeMap<u32, Vec<_>> = BTreeMap::new();
    for (rank, own) in files.iter().flat_map(|file| &file.outline.ranks) {
        ranks.entry(*rank).or_default().push(own);
    }
    ranks.into_values()
}

/// Whether each file holds recordings of its own, which no other file continues.
fn are_pieces(files: &[Trace]) -> bool {
    let of_a_rank = |own: Vec<&RankOutline>| {
        let mut starts: Vec<_> = own.iter().flat_map(|own| &own.starts).collect();
        starts.sort_by_key(|start| (start.step, start.time.map(f64::to_bits)));
        let all_starts = starts.len();
        starts.dedup();
        let mut files_by_step: HashMap<u64, (usize, usize)> = HashMap::new();
        for (file, step) in
            own.iter().enumerate().flat_map(|(at, own)| own.loss_steps.iter().map(move |step| (at, step)))
        {
            let (count, last) = files_by_step.entry(*step).or_insert((1, file));
            (*count, *last) = (*count + usize::from(*last != file), file);
        }
        // Pieces that were cut down may have no start. Then a step is in more files than there are starts.
        let repeat_steps = files_by_step.values().any(|(count, _)| *count > starts.len().max(1));
        repeat_steps || (starts.len() == all_starts && own.iter().all(|own| own.opens_with_start))
    };
    files.iter().all(|file| !file.outline.ranks.is_empty()) && by_rank(files).all(of_a_rank)
}

fn lacks_a_start(files: &[Trace]) -> bool {
    by_rank(files).any(|own| own.iter().all(|own| own.starts.is_empty()))
}

/// Takes the files of one run, and returns its tables.
pub fn join_parts(files: Vec<Trace>) -> Vec<Trace> {
    let (mut tables, mut folders) = (Vec::new(), BTreeMap::<_, Vec<Trace>>::new());
    for file in files {
        let ranks = &file.outline.ranks;
        let is_whole = file.has_column(column::ORDER) && !ranks.is_empty() && ranks.values().all(RankOutline::is_whole);
        if file.is_from_the_recorder() || is_whole {
            tables.push(file);
        } else {
            folders.entry(file.root()).or_default().push(file);
        }
    }
    let mut groups: Vec<_> = folders.into_values().collect();
    if groups.iter().any(|group| lacks_a_start(group)) {
        groups = vec![groups.into_iter().flatten().collect()];
    }
    for group in groups {
        if are_pieces(&group) { tables.extend(group) } else { tables.extend(Trace::joined(group)) }
    }
    tables
}
