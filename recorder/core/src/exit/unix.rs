//! The signal handler and the exit handler. Neither may do much, so each wakes a thread that waits on a pipe.
#![allow(unsafe_code)]

use std::ffi::c_int;
use std::io::{self, Read};
use std::os::fd::IntoRawFd;
use std::sync::Once;
use std::sync::atomic::{AtomicBool, AtomicI32, AtomicU32, Ordering::SeqCst};
use std::time::Duration;
use std::{mem, process, ptr, thread};

use traintape_schemas::detail::{End, Reason};

const SIGNALS: [(c_int, &str); 3] = [(libc::SIGTERM, "SIGTERM"), (libc::SIGINT, "SIGINT"), (libc::SIGHUP, "SIGHUP")];
/// Goes through the pipe in place of a signal's number.
const EXIT: c_int = 0;
/// The handler holds its thread, which the signal would have ended. But that thread may hold a lock
/// that closing needs, the allocator's among them, so after this long it is let go.
const LONGEST_HOLD: Duration = Duration::from_millis(500);
const POLL: Duration = Duration::from_millis(2);

/// The process that the watcher lives in. A forked child inherits these statics, but not the thread.
static WATCHED: AtomicU32 = AtomicU32::new(0);
static PIPE: AtomicI32 = AtomicI32::new(-1);
static IS_SIGNALLED: AtomicBool = AtomicBool::new(false);
static IS_EXIT_CAUGHT: AtomicBool = AtomicBool::new(false);
/// Negative while it is not known.
static STATUS: AtomicI32 = AtomicI32::new(-1);

fn is_watched() -> bool {
    WATCHED.load(SeqCst) == process::id()
}

/// Starts a thread that takes no signal: those stay with the program's own threads, and a write
/// beyond the limit on a file's size fails, where it would have ended the process.
pub(crate) fn spawn(name: &str, work: impl FnOnce() + Send + 'static) -> io::Result<()> {
    // SAFETY: both sets are plain data, and only this thread's mask changes, until it is put back.
    unsafe {
        let (mut blocked, mut before) = (mem::zeroed(), mem::zeroed());
        libc::sigfillset(&mut blocked);
        for fault in [libc::SIGSEGV, libc::SIGBUS, libc::SIGFPE, libc::SIGILL] {
            libc::sigdelset(&mut blocked, fault);
        }
        libc::pthread_sigmask(libc::SIG_BLOCK, &blocked, &mut before);
        let spawned = thread::Builder::new().name(name.into()).spawn(work);
        libc::pthread_sigmask(libc::SIG_SETMASK, &before, ptr::null_mut());
        spawned.map(drop)
    }
}

/// Starts this process's watcher, unless it has one.
pub(super) fn watch(finish_all: fn(End)) -> io::Result<()> {
    if is_watched() {
        return Ok(());
    }
    let (mut reader, writer) = io::pipe()?;
    spawn("traintape-watcher", move || {
        let mut cause = [0];
        while reader.read_exact(&mut cause).is_ok() {
            if let Some(&(signal, name)) = SIGNALS.iter().find(|(signal, _)| *signal == c_int::from(cause[0])) {
                finish_all(End { reason: Reason::Signal, signal: Some(name.into()), ..End::default() });
                die_of(signal);
            } else {
                let status = Some(STATUS.load(SeqCst)).filter(|status| *status >= 0);
                finish_all(End { reason: Reason::Exit, status, ..End::default() });
                IS_EXIT_CAUGHT.store(false, SeqCst);
            }
        }
    })?;
    PIPE.store(writer.into_raw_fd(), SeqCst);
    IS_SIGNALLED.store(false, SeqCst);
    WATCHED.store(process::id(), SeqCst);
    static AT_EXIT: Once = Once::new();
    AT_EXIT.call_once(register_exit_handler);
    Ok(())
}

/// Only glibc tells an exit handler the status.
pub(crate) fn sees_exit_status() -> bool {
    cfg!(all(target_os = "linux", target_env = "gnu")) && is_watched()
}

#[cfg(all(target_os = "linux", target_env = "gnu"))]
fn register_exit_handler() {
    use std::ffi::c_void;
    unsafe extern "C" {
        fn on_exit(handler: extern "C" fn(c_int, *mut c_void), argument: *mut c_void) -> c_int;
    }
    extern "C" fn with_status(status: c_int, _: *mut c_void) {
        STATUS.store(status & 0xFF, SeqCst);
        at_exit();
    }
    // SAFETY: the handler ignores its argument, and does not unwind.
    unsafe { on_exit(with_status, ptr::null_mut()) };
}

#[cfg(not(all(target_os = "linux", target_env = "gnu")))]
fn register_exit_handler() {
    // SAFETY: the function takes nothing, and does not unwind.
    unsafe { libc::atexit(at_exit) };
}

fn wake_watcher(cause: c_int) -> bool {
    // SAFETY: one byte is read from a local.
    is_watched() && unsafe { libc::write(PIPE.load(SeqCst), ptr::from_ref(&(cause as u8)).cast(), 1) } == 1
}

fn wait_until(longest: Duration, is_over: impl Fn() -> bool) {
    (0..longest.as_millis() / POLL.as_millis()).take_while(|_| !is_over()).for_each(|_| thread::sleep(POLL));
}

/// Keeps a thread that was let go from ending the process with a status of its own.
pub(crate) fn yield_to_signal() {
    wait_until(2 * super::LONGEST_WAIT, || !(IS_SIGNALLED.load(SeqCst) && is_watched()));
}

pub(super) fn catch_exit(is_wanted: bool) {
    IS_EXIT_CAUGHT.store(is_wanted, SeqCst);
}

extern "C" fn at_exit() {
    if IS_EXIT_CAUGHT.load(SeqCst) && wake_watcher(EXIT) {
        wait_until(super::LONGEST_WAIT, || !IS_EXIT_CAUGHT.load(SeqCst));
    }
    yield_to_signal();
}

extern "C" fn on_signal(signal: c_int) {
    // A handler that was installed later may pass the signal on to this one, and still means to survive it.
    if action(signal) != handler() {
        return;
    }
    let errno = errno::errno();
    if is_watched() && IS_SIGNALLED.swap(true, SeqCst) {
        // Schedulers and launchers send several.
    } else if wake_watcher(signal) {
        wait_until(LONGEST_HOLD, || false);
    } else {
        die_of(signal);
    }
    errno::set_errno(errno);
}

fn handler() -> libc::sighandler_t {
    on_signal as extern "C" fn(c_int) as libc::sighandler_t
}

fn action(signal: c_int) -> libc::sighandler_t {
    // SAFETY: without a new action, this only fills in plain data.
    unsafe {
        let mut current: libc::sigaction = mem::zeroed();
        libc::sigaction(signal, ptr::null(), &mut current);
        current.sa_sigaction
    }
}

fn set_action(signal: c_int, handler: libc::sighandler_t) {
    // SAFETY: the handler is the default or `on_signal`, which makes only calls that are safe in a handler.
    unsafe {
        let mut action: libc::sigaction = mem::zeroed();
        (action.sa_sigaction, action.sa_flags) = (handler, libc::SA_RESTART);
        libc::sigaction(signal, &action, ptr::null_mut());
    }
}

fn die_of(signal: c_int) {
    set_action(signal, libc::SIG_DFL);
    // SAFETY: the set is plain data, and the process is meant to end.
    unsafe {
        let mut own = mem::zeroed();
        libc::sigemptyset(&mut own);
        libc::sigaddset(&mut own, signal);
        libc::pthread_sigmask(libc::SIG_UNBLOCK, &own, ptr::null_mut());
        libc::raise(signal);
    }
}

/// Takes the signals that have their default action, or gives them back. Any other action stays.
pub(super) fn catch_signals(is_wanted: bool) {
    // For a container's first process, the default action is none.
    let is_wanted = is_wanted && process::id() != 1;
    let (from, to) = if is_wanted { (libc::SIG_DFL, handler()) } else { (handler(), libc::SIG_DFL) };
    SIGNALS.iter().filter(|(signal, _)| action(*signal) == from).for_each(|(signal, _)| set_action(*signal, to));
}
