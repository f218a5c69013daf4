//! The line that ends a recording.

use std::fmt;
use std::path::PathBuf;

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
            write!(out, " (incomplete: {error})")?;
        }
        // The rules that compare ranks need all their files, and of a folder `analyze` takes the latest run.
        let is_rank = self.path.file_stem().is_some_and(|stem| stem.to_string_lossy().contains(".rank"));
        let folder = self.path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(".".as_ref());
        let path = if is_rank { folder.display().to_string() } else { path };
        let is_plain = path.chars().all(|letter| letter.is_alphanumeric() || "/._-:".contains(letter));
        let quoted = if is_plain { path } else { format!("'{}'", path.replace('\'', r"'\''")) };
        write!(out, "; next: analyze {quoted}")
    }
}
