//! Finds the traces in a folder, and in those of its folders that hold a table's parts.

use std::io;
use std::path::{Path, PathBuf};

use super::bundle::names_a_trace;
use super::partitions::{FolderColumn, is_named_like_a_part};

/// Links may lead in a circle.
const DEEPEST: usize = 12;
/// How many levels of folders may be named by a value alone. Any folder could be one, so the search is shallow.
const DEEPEST_BY_VALUE: usize = 2;

fn name(path: &Path) -> String {
    path.file_name().unwrap_or_default().to_string_lossy().into_owned()
}

/// Whether it is a trace's private file, or one of those that Spark and Dask put beside a table's parts.
pub fn is_bookkeeping(path: &Path) -> bool {
    let name = name(path);
    ["_SUCCESS", "_metadata", "_common_metadata"].contains(&name.as_str())
        || [".crc", ".private"].iter().any(|ending| name.ends_with(ending))
}

fn search(folder: &Path, depth: usize, depth_by_value: usize, found: &mut Vec<PathBuf>) -> io::Result<()> {
    let paths = folder.read_dir()?.flatten().map(|entry| entry.path());
    let (folders, mut files): (Vec<_>, Vec<_>) = paths.partition(|path| path.is_dir());
    files.retain(|file| names_a_trace(&name(file)) && (depth_by_value == 0 || is_named_like_a_part(file)));
    // A folder with traces of its own is a run's, and other runs or data sets may lie below it.
    let has_own_traces = !files.iter().all(|file| is_named_like_a_part(file))
        || folders.iter().any(|folder| names_a_trace(&name(folder)));
    found.extend(files);
    for inner in folders.iter().filter(|_| depth < DEEPEST) {
        let (name, is_search_open) = (name(inner), !has_own_traces && depth_by_value < DEEPEST_BY_VALUE);
        let by_value = match FolderColumn::of_folder(&name) {
            Some(constant) if constant.is_of_the_format() || !has_own_traces => false,
            None if names_a_trace(&name) && depth_by_value == 0 => false,
            None if is_search_open && !name.starts_with(['.', '_']) => true,
            _ => continue,
        };
        let searched = search(inner, depth + 1, depth_by_value + usize::from(by_value), found);
        searched.or_else(|error| if by_value { Ok(()) } else { Err(error) })?;
    }
    Ok(())
}

/// By their paths.
pub fn traces_in(folder: &Path) -> io::Result<Vec<PathBuf>> {
    let mut found = Vec::new();
    search(folder, 0, 0, &mut found)?;
    found.sort();
    Ok(found)
}
