//! The guard's calls to a Unix system.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use super::COULD_NOT;

/// Each rank's trace stays open.
const MOST_OPEN_FILES: libc::rlim_t = 1 << 16;

/// Neither allocates nor locks, so that the allocator and signal handlers can call it.
pub fn refuse(line: &str) -> ! {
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

extern "C" fn on_signal(signal: libc::c_int) {
    refuse(if signal == libc::SIGXCPU {
        "analyze: this trace needs more processor time than a trace of its size is allowed; copy or download it again \
         in case it is damaged, or choose fewer rules with --only\n"
    } else {
        "analyze: the analyzer crashed while decoding the trace, which is most likely damaged; copy or download it \
         again\n"
    })
}

/// Catches the signals of a crash and of the limit on processor time, and allows many open files.
pub fn prepare() {
    for signal in [libc::SIGSEGV, libc::SIGBUS, libc::SIGXCPU] {
        // SAFETY: all zeros are a valid `sigaction`, and the handler only writes and exits.
        unsafe {
            let mut action: libc::sigaction = std::mem::zeroed();
            action.sa_sigaction = on_signal as extern "C" fn(libc::c_int) as usize;
            action.sa_flags = libc::SA_ONSTACK;
            libc::sigaction(signal, &action, std::ptr::null_mut());
        }
    }
    set_soft_limit(libc::RLIMIT_NOFILE as _, |hard| hard.min(MOST_OPEN_FILES));
}

/// `choose` is given the hard limit.
fn set_soft_limit(resource: libc::c_int, choose: impl FnOnce(libc::rlim_t) -> libc::rlim_t) {
    let mut limit = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
    // SAFETY: both calls get a valid `rlimit`.
    unsafe {
        if libc::getrlimit(resource as _, &mut limit) == 0 {
            limit.rlim_cur = choose(limit.rlim_max);
            libc::setrlimit(resource as _, &limit);
        }
    }
}

/// Limits the processor time that the process has used in all, or with `None` lifts that limit.
pub fn limit_processor_time(seconds: Option<u64>) {
    // At the hard limit, the process is killed without a message.
    set_soft_limit(libc::RLIMIT_CPU as _, |hard| {
        let highest = if hard == libc::RLIM_INFINITY { hard } else { hard.saturating_sub(1).max(1) };
        seconds.map_or(highest, |seconds| highest.min(seconds as libc::rlim_t))
    });
}

/// The processor time that all threads have used so far.
pub fn processor_time() -> Duration {
    // SAFETY: all zeros are a valid `timespec`, and the call gets a pointer to it.
    let time = unsafe {
        let mut time: libc::timespec = std::mem::zeroed();
        libc::clock_gettime(libc::CLOCK_PROCESS_CPUTIME_ID, &mut time);
        time
    };
    Duration::new(time.tv_sec as u64, time.tv_nsec as u32)
}

/// The machine's memory in bytes.
pub fn memory() -> Option<u64> {
    // SAFETY: `sysconf` has no preconditions.
    let [pages, size] = [libc::_SC_PHYS_PAGES, libc::_SC_PAGESIZE].map(|name| unsafe { libc::sysconf(name) });
    u64::try_from(pages).ok()?.checked_mul(size.try_into().ok()?)
}
