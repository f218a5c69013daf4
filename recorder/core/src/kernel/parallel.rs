//! Spreads a large tensor over the framework's own OpenMP threads. Threads of ours would have to
//! fight those for the cores, since they spin for a while after each operation. All of this
//! crate's `unsafe` is here.
#![allow(unsafe_code)]

use std::ffi::{c_int, c_uint, c_void};
use std::panic::{self, AssertUnwindSafe};
use std::sync::{Mutex, OnceLock, PoisonError};

type Task = unsafe extern "C" fn(*mut c_void);

/// GNU's entry points, which Intel's and LLVM's runtimes have too.
struct OpenMp {
    parallel: unsafe extern "C" fn(Task, *mut c_void, c_uint, c_uint),
    max_threads: unsafe extern "C" fn() -> c_int,
}

#[cfg(target_os = "linux")]
fn find() -> Option<OpenMp> {
    // SAFETY: the names are C strings, and a runtime that exports them gives them these signatures.
    unsafe {
        let [parallel, max_threads] =
            [c"GOMP_parallel", c"omp_get_max_threads"].map(|name| libc::dlsym(libc::RTLD_DEFAULT, name.as_ptr()));
        (!parallel.is_null() && !max_threads.is_null()).then(|| OpenMp {
            parallel: std::mem::transmute::<*mut c_void, unsafe extern "C" fn(Task, *mut c_void, c_uint, c_uint)>(
                parallel,
            ),
            max_threads: std::mem::transmute::<*mut c_void, unsafe extern "C" fn() -> c_int>(max_threads),
        })
    }
}

#[cfg(not(target_os = "linux"))]
fn find() -> Option<OpenMp> {
    None
}

/// Runs `work` on each thread of the team, or on this one alone where there is none.
fn on_each_thread(work: &(dyn Fn() + Sync)) {
    static RUNTIME: OnceLock<Option<(OpenMp, u32)>> = OnceLock::new();
    unsafe extern "C" fn task(work: *mut c_void) {
        // SAFETY: `work` points to the reference below, which outlives the parallel region.
        let work = unsafe { *work.cast::<&(dyn Fn() + Sync)>() };
        // A panic must not cross into C. The part that it left undone is missed afterwards.
        panic::catch_unwind(AssertUnwindSafe(work)).ok();
    }
    let runtime = RUNTIME.get_or_init(|| find().map(|found| (found, std::process::id())));
    // A forked child has lost its parent's threads, and would wait for them for ever.
    // SAFETY: `task` reads its argument as what it is given, and the call returns once all threads have.
    match runtime
        .as_ref()
        .filter(|(found, process)| *process == std::process::id() && unsafe { (found.max_threads)() } > 1)
    {
        Some((found, _)) => unsafe { (found.parallel)(task, (&raw const work).cast_mut().cast(), 0, 0) },
        None => work(),
    }
}

/// Each part's result, in order, so that their sum does not depend on the threads.
pub(super) fn map<P: Send, R: Send>(
    parts: impl ExactSizeIterator<Item = P> + Send,
    work: impl Fn(P) -> R + Sync,
) -> Vec<R> {
    let count = parts.len();
    if count < 2 {
        return parts.map(work).collect();
    }
    let (waiting, done) = (Mutex::new(parts.enumerate()), Mutex::new(Vec::with_capacity(count)));
    on_each_thread(&|| {
        let next = || waiting.lock().unwrap_or_else(PoisonError::into_inner).next();
        let own: Vec<_> = std::iter::from_fn(next).map(|(at, part)| (at, work(part))).collect();
        done.lock().unwrap_or_else(PoisonError::into_inner).extend(own);
    });
    let mut done = done.into_inner().unwrap_or_else(PoisonError::into_inner);
    assert_eq!(done.len(), count, "a kernel panicked");
    done.sort_unstable_by_key(|(at, _)| *at);
    done.into_iter().map(|(_, result)| result).collect()
}
