//! From a run to a report.

mod causes;
pub mod compare;
mod discarded;
pub mod finding;
mod ranks;
pub mod report;
pub mod rules;
