//! Reads a traintape trace and names what went wrong in training.
//!
//! Data flows one way: files are loaded into a run's series, rules turn series into findings,
//! findings are ordered by cause, and renderers turn the report into text, JSON, a page and plots.
//!
//! The `analyze` command is the product; this library serves it, and its API may change in any
//! release.

mod causes;
pub mod cli;
mod compare;
mod discarded;
mod endings;
mod facts;
mod finding;
pub mod guard;
mod layer_table;
mod load;
mod parallel;
mod plot;
mod progress;
mod ranks;
mod recover;
mod remark;
mod render;
mod report;
mod rules;
mod run;
mod share;
mod show;
mod summary;
mod words;
mod write;
