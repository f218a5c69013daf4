//! The line that ends a recording.

use std::fmt;
use std::io::{self, Write};
use std::path::PathBuf;

const NOTABLE_COST: f64 = 0.1;

/// What a recording came to. It displays as the line that ends one.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Summary {
    /// Where the trace is.
    pub path: PathBuf,
    /// The steps recorded, an unfinished last one included.
    pub steps: u64,
    /// Where the file that stood at the path before was moved.
    pub moved_aside: Option<PathBuf>,
    /// Why the trace is incomplete, if it is.
    pub write_error: Option<String>,
    /// False if the trace has stayed a journal.
    pub is_parquet: bool,
    /// Whether it continues the run that was last recorded to its path.
    pub is_continued: bool,
    /// The recorder's own time over the rest of the steps' time, if [`Every::Auto`](crate::Every) could lower it.
    pub avoidable_cost: Option<f64>,
}

/// Writes a line to stderr. In one write, so that ranks' lines do not run into each other; and
/// without the panic of `eprintln!`, since stderr may be a file on a full disk.
pub fn say(line: impl fmt::Display) {
    io::stderr().write_all(format!("{line}\n").as_bytes()).ok();
}

impl fmt::Display for Summary {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let path = self.path.display().to_string();
        let plural = if self.steps == 1 { "" } else { "s" };
        write!(out, "traintape: recorded {} step{plural} to {path}", self.steps)?;
        if let Some(earlier) = &self.moved_aside {
            write!(out, " (the earlier file is now {})", earlier.display())?;
        }
        if let Some(error) = &self.write_error {
            let remedy = if self.is_parquet { "" } else { "; `analyze recover` makes it plain Parquet" };
            write!(out, " (incomplete: {error}{remedy})")?;
        }
        if let Some(cost) = self.avoidable_cost.filter(|cost| *cost > NOTABLE_COST) {
            write!(
                out,
                r#" (recording added at least {:.0}% to the CPU's time; every="auto" costs less)"#,
                100.0 * cost
            )?;
        }
        // Of a folder, `analyze` takes all the files of the latest run.
        let is_rank = self.path.file_stem().is_some_and(|stem| stem.to_string_lossy().contains(".rank"));
        let folder = self.path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(".".as_ref());
        let path = if is_rank || self.is_continued { folder.display().to_string() } else { path };
        let is_plain = path.chars().all(|letter| letter.is_alphanumeric() || "/._-:".contains(letter));
        let quoted = if is_plain { path } else { format!("'{}'", path.replace('\'', r"'\''")) };
        write!(out, "; next: analyze {quoted}")
    }
}
