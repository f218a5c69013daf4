//! Without POSIX signals, a process that is ended leaves its journal.

use std::{io, thread};

use traintape_schemas::detail::End;

pub(crate) fn spawn(name: &str, work: impl FnOnce() + Send + 'static) -> io::Result<()> {
    thread::Builder::new().name(name.into()).spawn(work).map(drop)
}

pub(crate) fn yield_to_signal() {}

pub(crate) fn sees_exit_status() -> bool {
    false
}

pub(super) fn watch(_finish_all: fn(End)) -> io::Result<()> {
    Ok(())
}

pub(super) fn catch_exit(_is_wanted: bool) {}

pub(super) fn catch_signals(_is_wanted: bool) {}
