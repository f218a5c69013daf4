//! What a report says of something that it skipped.

use std::fmt;

use serde::{Serialize, Serializer};

/// Has two wordings, since what gets posted must name none of the user's files.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Remark {
    /// For the user's own terminal, and for JSON.
    pub local: String,
    /// For Markdown and HTML.
    pub public: String,
}

impl Remark {
    /// `words` makes a sentence around the files' names, or around what stands in for them.
    pub fn naming(files: &str, stand_in: &str, words: impl Fn(&str) -> String) -> Self {
        Self { local: words(files), public: words(stand_in) }
    }

    /// One that names no file.
    pub fn plain(text: impl Into<String>) -> Self {
        let local = text.into();
        Self { public: local.clone(), local }
    }
}

impl fmt::Display for Remark {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str(&self.local)
    }
}

impl Serialize for Remark {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(&self.local)
    }
}
