//! What bears on a recording's beginning and end, besides the recorder's own methods.

use std::path::PathBuf;

use pyo3::prelude::*;

#[pyfunction]
pub fn catch_signals() {
    traintape_core::catch_signals();
}

#[pyfunction]
pub fn run_at(path: PathBuf) -> Option<String> {
    traintape_core::run_at(&path)
}
