//! The folders depend one way: each uses only those before it.

use std::fs;
use std::path::{Path, PathBuf};

const FOLDERS: [&str; 6] = ["support", "trace", "model", "diagnose", "present", "commands"];

fn sources_in(folder: &Path) -> Vec<PathBuf> {
    let paths = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    let sources = paths.flat_map(|path| if path.is_dir() { sources_in(&path) } else { vec![path] });
    sources.filter(|path| path.extension().is_some_and(|extension| extension == "rs")).collect()
}

/// The first word of each path in the text that follows `crate::`, which may be a group in braces.
fn first_words(paths: &str) -> Vec<&str> {
    let word_at = |at: usize| {
        let rest = paths[at..].trim_start();
        &rest[..rest.find(|letter: char| !letter.is_alphanumeric() && letter != '_').unwrap_or(rest.len())]
    };
    let (mut words, mut depth) = (vec![word_at(0)], 0);
    for (at, letter) in paths.char_indices() {
        depth += i32::from(letter == '{') - i32::from(letter == '}');
        match (depth, letter) {
            (0, _) => break,
            (1, '{' | ',') => words.push(word_at(at + 1)),
            _ => {}
        }
    }
    words
}

/// The folders that a source names by a path from the crate's root, or by one that climbs there with `super`.
fn folders_used(source: &str) -> Vec<&'static str> {
    let code = Vec::from_iter(source.lines().filter(|line| !line.trim_start().starts_with("//"))).join("\n");
    let starts = ["crate::", "super::"].into_iter().flat_map(|prefix| code.split(prefix).skip(1));
    let words = Vec::from_iter(starts.flat_map(first_words));
    FOLDERS.into_iter().filter(|folder| words.contains(folder)).collect()
}

#[test]
fn every_way_to_name_a_folder_is_seen() {
    let source =
        "use crate::{\n    model::{commands, Run},\n    trace,\n};\n// crate::diagnose\nsuper::super::present::text();";
    assert_eq!(folders_used(source), ["trace", "model", "present"]);
}

#[test]
fn no_folder_uses_a_later_one() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("src");
    for folder in fs::read_dir(&root).unwrap().map(|entry| entry.unwrap().path()).filter(|path| path.is_dir()) {
        let place = FOLDERS.iter().position(|name| folder.ends_with(name));
        let later = &FOLDERS[place.unwrap_or_else(|| panic!("give {} a place in FOLDERS", folder.display())) + 1..];
        for path in sources_in(&folder) {
            let mut used = folders_used(&fs::read_to_string(&path).unwrap());
            used.retain(|folder| later.contains(folder));
            assert!(used.is_empty(), "{} uses {used:?}, but a folder may use only those before it", path.display());
        }
    }
}
