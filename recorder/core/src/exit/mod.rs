//! Finishes the open recordings of a process that ends without doing so: by a signal, by a call to
//! `exit`, or by a panic that aborts.

#[cfg(not(unix))]
#[path = "other.rs"]
mod system;
#[cfg(unix)]
#[path = "unix.rs"]
mod system;

use std::sync::{Arc, Mutex, MutexGuard, Weak, mpsc};
use std::time::{Duration, Instant};

use traintape_schemas::detail::End;

pub(crate) use system::{sees_exit_status, spawn, yield_to_signal};

use crate::lifecycle::Closer;
use crate::writer::LONGEST_CLOSE;
use crate::{lock, say};

/// Closing bounds its own wait for the disk. This also bounds a wait for a lock that is never let go.
const LONGEST_WAIT: Duration = LONGEST_CLOSE.saturating_add(Duration::from_secs(1));

struct Open {
    closer: Weak<Closer>,
    on_signals: bool,
}

/// The recordings of this process, less those that it has inherited by a fork.
fn open() -> MutexGuard<'static, Vec<Open>> {
    static OPEN: Mutex<Vec<Open>> = Mutex::new(Vec::new());
    let mut open = lock(&OPEN);
    open.retain(|open| open.closer.upgrade().is_some_and(|closer| !closer.is_inherited()));
    open
}

fn adjust_handlers(open: &[Open]) {
    system::catch_exit(!open.is_empty());
    system::catch_signals(open.iter().any(|open| open.on_signals));
}

pub(crate) fn register(closer: &Arc<Closer>, on_signals: bool) {
    let mut open = open();
    open.push(Open { closer: Arc::downgrade(closer), on_signals });
    // Without a watcher, such an end leaves the journal, as a kill does.
    if system::watch(finish_all).is_ok() {
        adjust_handlers(&open);
    }
}

pub(crate) fn unregister(closer: &Closer) {
    let mut open = open();
    open.retain(|open| !std::ptr::eq(open.closer.as_ptr(), closer));
    adjust_handlers(&open);
}

/// Catches a signal again that the program has just given back its default action.
pub fn catch_signals() {
    adjust_handlers(&open());
}

/// Finishes each open recording of this process, and waits a bounded time for that.
pub fn finish_all(end: End) {
    let deadline = Instant::now() + LONGEST_WAIT;
    let closers: Vec<_> = open().iter().filter_map(|open| open.closer.upgrade()).collect();
    let (working, all_done) = mpsc::channel::<()>();
    for closer in closers {
        let (end, working) = (end.clone(), working.clone());
        let finish = move || {
            closer.finish(end).inspect(|summary| say(summary));
            drop(working);
        };
        spawn("traintape-closer", finish).ok();
    }
    drop(working);
    all_done.recv_timeout(deadline.saturating_duration_since(Instant::now())).ok();
}
