//! Reads a traintape trace and names what went wrong in training.
//!
//! Data flows one way: files are loaded into a run's series, rules turn series into findings,
//! findings are ordered by cause, and renderers turn the report into text, JSON, a page and plots.
//!
//! The `analyze` command is the product; this library serves it, and its API may change in any
//! release.

pub mod commands;
mod diagnose;
#[cfg(test)]
mod layering;
mod model;
mod present;
pub mod support;
mod trace;
