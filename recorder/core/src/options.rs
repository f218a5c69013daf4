//! What the user may choose about a recording.

use std::collections::BTreeMap;

use serde_json::{Value, json};
use wildmatch::WildMatch;

use crate::Error;

/// Integers above this do not survive a re-save by pandas.
const LARGEST_START_STEP: u64 = 1 << 52;
/// Less would not hold a first step.
const LEAST_SIZE: u64 = 100_000;

/// Which steps get tensor statistics.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Every {
    /// The first steps, those after a sign of harm, and as many others as 2% of the time allow.
    Auto,
    /// Each Nth.
    #[serde(untagged)]
    Steps(u64),
}

/// The options that all front ends share.
#[derive(Clone, Debug, serde::Deserialize)]
#[serde(default)]
pub struct Options {
    /// Which steps get tensor statistics.
    pub every: Every,
    /// Globs of the names to record; all names if empty.
    pub include: Vec<String>,
    /// Globs of the names to leave out.
    pub exclude: Vec<String>,
    /// Whether to keep a copy of the weights, to measure their updates.
    pub updates: bool,
    /// The number of the first step.
    pub start_step: u64,
    /// The most bytes that a rank's files take together, at any time.
    pub max_size: u64,
    /// Whether the front end collects each step's [`Outcome`](crate::Outcome).
    pub outcomes: bool,
    /// Whether SIGTERM, SIGINT and SIGHUP finish the file first, where they would end the process.
    pub close_on_signals: bool,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            every: Every::Steps(1),
            include: vec![],
            exclude: vec![],
            updates: true,
            start_step: 0,
            max_size: 2_000_000_000,
            outcomes: false,
            close_on_signals: false,
        }
    }
}

impl Options {
    pub(crate) fn validate(&self) -> Result<(), Error> {
        if self.every == Every::Steps(0) {
            return Err(Error::Option("`every` is 0; use 1 to record each step, or N for each Nth".into()));
        }
        if self.max_size < LEAST_SIZE {
            return Err(Error::Option(format!("`max_size` is {} bytes; use at least {LEAST_SIZE}", self.max_size)));
        }
        if self.start_step > LARGEST_START_STEP {
            return Err(Error::Option(format!("`start_step` is too large; use at most {LARGEST_START_STEP}")));
        }
        Ok(())
    }

    /// Whether the globs let a name through. A glob that matches a module covers all within it.
    pub fn selects(&self, name: &str) -> bool {
        let matches = |glob: &String| {
            let glob = WildMatch::new(glob);
            glob.matches(name) || name.match_indices('.').any(|(dot, _)| glob.matches(&name[..dot]))
        };
        (self.include.is_empty() || self.include.iter().any(matches)) && !self.exclude.iter().any(matches)
    }

    pub(crate) fn describe(&self) -> BTreeMap<String, Value> {
        [
            ("every", json!(self.every)),
            ("include", json!(self.include)),
            ("exclude", json!(self.exclude)),
            ("updates", json!(self.updates)),
            ("max_size", json!(self.max_size)),
            ("start_step", json!(self.start_step)),
        ]
        .into_iter()
        .map(|(option, value)| (option.to_owned(), value))
        .collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_glob_covers_what_its_module_holds() {
        let options = Options { include: vec!["encoder".into()], exclude: vec!["*.bias".into()], ..Options::default() };
        assert!(options.selects("encoder"));
        assert!(options.selects("encoder.0.weight"));
        assert!(!options.selects("encoder.0.bias"));
        assert!(!options.selects("encoder2.weight"));
    }
}
