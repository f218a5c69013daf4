//! Reads a traintape trace and names what went wrong in training.
//!
//! Data flows one way: files are loaded into a run's series, rules turn series into findings,
//! findings are ordered by cause, and renderers turn the report into text, JSON and plots.
//!
//! The `analyze` command is the product; this library serves it, and its API may change in any
//! release.

mod causes;
pub mod cli;
mod facts;
mod finding;
pub mod guard;
mod load;
mod parallel;
mod plot;
mod ranks;
mod render;
mod report;
mod rules;
mod run;
mod summary;
mod words;
