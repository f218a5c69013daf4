//! On systems other than Unix, the guard caps only the memory.

use std::io::{self, Write};
use std::time::Duration;

use super::COULD_NOT;

pub fn refuse(line: &str) -> ! {
    io::stderr().write_all(line.as_bytes()).ok();
    std::process::exit(COULD_NOT.into())
}

pub fn prepare() {}

pub fn limit_processor_time(_: Option<u64>) {}

pub fn processor_time() -> Duration {
    Duration::ZERO
}

pub fn memory() -> Option<u64> {
    None
}
