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

#[pyfunction]
pub fn key_of(run: &str, path: PathBuf) -> Option<String> {
    traintape_core::key_of(run, &path).map(Into::into)
}

/// The bytes in a text such as "500MB". `None` if it is not a size.
#[pyfunction(name = "parse_size")]
pub fn bytes_in(text: &str) -> Option<u64> {
    match parse_size::parse_size(text) {
        Err(parse_size::Error::PosOverflow) => Some(u64::MAX),
        parsed => parsed.ok(),
    }
}

#[pyfunction]
pub fn check_path(path: PathBuf) -> PyResult<()> {
    traintape_core::check_path(&path).map_err(crate::recorder::refusal)
}
