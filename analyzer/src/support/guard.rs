//! The last line of defence against a file that gets past the loader's checks: whatever it
//! brings about, the process ends with one line and exit status 2.
//!
//! This is the analyzer's only `unsafe` code.

#![allow(unsafe_code)]

use std::alloc::{GlobalAlloc, Layout, System};
use std::io::{self, Write};
use std::panic::{self, AssertUnwindSafe};
use std::process::ExitCode;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Mutex, PoisonError};

use crate::commands::COULD_NOT;
use crate::support::words::printable;

/// Any job may take this much, and more for each byte of its files.
const MEMORY: u64 = 3 << 30;
const MEMORY_FOR_A_BYTE: u64 = 64;
const PROCESSOR_SECONDS: u64 = 120;
const BYTES_FOR_A_SECOND: u64 = 100_000;

static IS_UP: AtomicBool = AtomicBool::new(false);
static INPUT_BYTES: AtomicU64 = AtomicU64::new(0);
static ALLOCATED: AtomicU64 = AtomicU64::new(0);
static MOST_MEMORY: AtomicU64 = AtomicU64::new(MEMORY);
static FIRST_PANIC: Mutex<Option<String>> = Mutex::new(None);

/// The system's allocator, which ends the process where that would abort or swamp the machine.
pub struct CappedAllocator;

impl CappedAllocator {
    #[inline]
    fn grow(bytes: usize, allocate: impl FnOnce() -> *mut u8) -> *mut u8 {
        let fits = ALLOCATED.fetch_add(bytes as u64, Relaxed).saturating_add(bytes as u64) <= MOST_MEMORY.load(Relaxed);
        let block = if fits { allocate() } else { std::ptr::null_mut() };
        if block.is_null() {
            refuse(
                "analyze: the trace needs more memory than there is, or than the limit for its size; fetch it again \
                 in case it is damaged, or give fewer of its files\n",
            );
        }
        block
    }
}

// SAFETY: each method hands its arguments to `System`, and returns what that returns.
unsafe impl GlobalAlloc for CappedAllocator {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        Self::grow(layout.size(), || unsafe { System.alloc(layout) })
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        Self::grow(layout.size(), || unsafe { System.alloc_zeroed(layout) })
    }

    unsafe fn realloc(&self, block: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        ALLOCATED.fetch_sub(layout.size() as u64, Relaxed);
        Self::grow(size, || unsafe { System.realloc(block, layout, size) })
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        ALLOCATED.fetch_sub(layout.size() as u64, Relaxed);
        unsafe { System.dealloc(block, layout) }
    }
}

/// Neither allocates nor locks, so that the allocator and signal handlers can call it.
#[cfg(unix)]
fn refuse(line: &str) -> ! {
    static HAS_SPOKEN: AtomicBool = AtomicBool::new(false);
    // SAFETY: the pointer and length are a string's, and all three calls are safe in a signal handler.
    unsafe {
        while HAS_SPOKEN.swap(true, Relaxed) {
            libc::pause();
        }
        libc::write(libc::STDERR_FILENO, line.as_ptr().cast(), line.len());
        libc::_exit(COULD_NOT.into())
    }
}

#[cfg(not(unix))]
fn refuse(line: &str) -> ! {
    io::stderr().write_all(line.as_bytes()).ok();
    std::process::exit(COULD_NOT.into())
}

#[cfg(unix)]
mod system {
    use super::refuse;

    extern "C" fn on_signal(signal: libc::c_int) {
        refuse(if signal == libc::SIGXCPU {
            "analyze: the trace needs more processor time than the limit for its size; fetch it again in case it is \
             damaged, or pick rules with --only\n"
        } else {
            "analyze: decoding the trace crashed, so it is most likely damaged; copy or download it again\n"
        })
    }

    pub fn catch_signals() {
        for signal in [libc::SIGSEGV, libc::SIGBUS, libc::SIGXCPU] {
            // SAFETY: all zeros are a valid `sigaction`, and the handler only writes and exits.
            unsafe {
                let mut action: libc::sigaction = std::mem::zeroed();
                action.sa_sigaction = on_signal as extern "C" fn(libc::c_int) as usize;
                action.sa_flags = libc::SA_ONSTACK;
                libc::sigaction(signal, &action, std::ptr::null_mut());
            }
        }
    }

    /// Sets the soft limits on processor time and, since each rank's trace stays open, on open files.
    pub fn set_limits(seconds: u64) {
        for (resource, wanted) in [(libc::RLIMIT_CPU, seconds), (libc::RLIMIT_NOFILE, 1 << 16)] {
            let mut limit = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
            // SAFETY: both calls get a valid `rlimit`.
            unsafe {
                if libc::getrlimit(resource, &mut limit) == 0 {
                    // At the hard limit on time, the process is killed without a word.
                    limit.rlim_cur = limit.rlim_max.saturating_sub(1).max(1).min(wanted as libc::rlim_t);
                    libc::setrlimit(resource, &limit);
                }
            }
        }
    }

    pub fn memory() -> Option<u64> {
        // SAFETY: `sysconf` has no preconditions.
        let [pages, size] = [libc::_SC_PHYS_PAGES, libc::_SC_PAGESIZE].map(|name| unsafe { libc::sysconf(name) });
        u64::try_from(pages).ok()?.checked_mul(size.try_into().ok()?)
    }
}

#[cfg(not(unix))]
mod system {
    pub fn catch_signals() {}

    pub fn set_limits(_: u64) {}

    pub fn memory() -> Option<u64> {
        None
    }
}

/// Widens the limits on memory and time for a file that is to be read.
pub(crate) fn allow_for(bytes: u64) {
    if !IS_UP.load(Relaxed) {
        return;
    }
    let input = INPUT_BYTES.fetch_add(bytes, Relaxed).saturating_add(bytes);
    let memory = MEMORY.saturating_add(input.saturating_mul(MEMORY_FOR_A_BYTE));
    MOST_MEMORY.store(memory.min(system::memory().unwrap_or(u64::MAX)), Relaxed);
    system::set_limits(PROCESSOR_SECONDS + input / BYTES_FOR_A_SECOND);
}

fn take_panic() -> Option<String> {
    FIRST_PANIC.lock().unwrap_or_else(PoisonError::into_inner).take()
}

/// What `work` returns, or `None` if it panics.
pub(crate) fn caught<T>(work: impl FnOnce() -> T) -> Option<T> {
    panic::catch_unwind(AssertUnwindSafe(work)).inspect_err(|_| _ = take_panic()).ok()
}

/// Runs the command with the guards up.
pub fn run(command: fn() -> ExitCode) -> ExitCode {
    IS_UP.store(true, Relaxed);
    system::catch_signals();
    let usual = panic::take_hook();
    panic::set_hook(Box::new(move |panic| {
        FIRST_PANIC.lock().unwrap_or_else(PoisonError::into_inner).get_or_insert_with(|| panic.to_string());
        if std::env::var_os("TRAINTAPE_DEBUG").is_some() {
            usual(panic);
        }
    }));
    panic::catch_unwind(command).unwrap_or_else(|_| {
        let cause = printable(&take_panic().unwrap_or_default().replace('\n', " "));
        writeln!(io::stderr(), "analyze: an internal error ({cause}); please report it, with the trace").ok();
        COULD_NOT.into()
    })
}
