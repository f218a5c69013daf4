//! One renderer for each format of the report.

pub mod explanation;
mod overview;
mod text;

pub use text::text;

use crate::report::Report;

pub fn json(report: &Report) -> serde_json::Result<String> {
    Ok(serde_json::to_string_pretty(report)? + "\n")
}
