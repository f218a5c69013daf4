//! Free memory, and what snapshots need of it.

use pyo3::prelude::*;
use traintape_core::room;

#[pyfunction]
pub fn free_host_bytes() -> Option<u64> {
    room::free_host_bytes()
}

#[pyfunction]
pub fn needed_to_keep(size: u64) -> u64 {
    room::needed_to_keep(size)
}

#[pyfunction]
pub fn needed_to_borrow(size: u64, stateless: u64) -> u64 {
    room::needed_to_borrow(size, stateless)
}
