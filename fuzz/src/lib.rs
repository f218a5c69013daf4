//! The analyzer's own parsers, compiled from their files, since its crate would bring polars along.

#![allow(dead_code, reason = "the analyzer uses the rest")]

#[path = "../../analyzer/src/trace/bundle.rs"]
pub mod bundle;
#[path = "../../analyzer/src/trace/limits.rs"]
mod limits;
#[path = "../../analyzer/src/trace/problem.rs"]
mod problem;
#[path = "../../analyzer/src/trace/store.rs"]
pub mod store;
#[path = "../../analyzer/src/trace/thrift.rs"]
pub mod thrift;
#[path = "../../analyzer/src/support/words.rs"]
pub mod words;

mod support {
    pub use crate::words;
}

use problem::Problem;
