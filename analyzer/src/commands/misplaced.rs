//! Corrects or explains a command's name that was typed where a trace's path is expected.

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use anyhow::{Result, bail};
use clap::Command;

/// Turns `analyze help` and `analyze help share` into `--help`, unless a trace has that name.
pub fn with_help_as_a_flag(mut arguments: Vec<OsString>) -> Vec<OsString> {
    if arguments.get(1).is_some_and(|first| first == "help") && !Path::new("help").exists() {
        arguments.remove(1);
        arguments.push("--help".into());
    }
    arguments
}

/// Fails if one of the `words` is no file, and is a command's name or nearly that.
pub fn ensure_no_command(words: &[PathBuf], analyze: &Command) -> Result<()> {
    const LEAST_LIKENESS: f64 = 0.7;
    for word in words.iter().filter(|word| !word.exists()).map(|word| word.to_string_lossy()) {
        if word == "help" {
            bail!("for help, run `analyze --help`, or `analyze COMMAND --help`");
        }
        for name in analyze.get_subcommands().map(Command::get_name) {
            if word == name {
                bail!("`{name}` is a command, and must come first, before any path or option: analyze {name} ...");
            }
            if strsim::normalized_damerau_levenshtein(&word, name) >= LEAST_LIKENESS {
                bail!("there is no file or command named `{word}`; did you mean `analyze {name}`?");
            }
        }
    }
    Ok(())
}
