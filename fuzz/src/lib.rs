//! The analyzer's own parsers, compiled from their files, since its crate would bring polars along.

#![allow(dead_code, reason = "the analyzer uses the rest")]

#[path = "../../analyzer/src/load/bundle.rs"]
pub mod bundle;
#[path = "../../analyzer/src/load/limits.rs"]
mod limits;
#[path = "../../analyzer/src/load/problem.rs"]
mod problem;
#[path = "../../analyzer/src/load/store.rs"]
pub mod store;
#[path = "../../analyzer/src/load/thrift.rs"]
pub mod thrift;
#[path = "../../analyzer/src/words.rs"]
mod words;

use problem::Problem;
