//! Spreads work over the framework's own OpenMP threads. Threads of ours would have to fight those
//! for the cores, since they spin for a while after each operation. All of the kernels' `unsafe`
//! is here.
#![allow(unsafe_code)]

use std::ffi::{c_int, c_uint, c_void};
use std::panic::{self, AssertUnwindSafe};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Mutex, OnceLock, PoisonError};

/// With fewer elements in all, waking other threads does not pay.
const LEAST_SHARED: usize = 1 << 15;
/// The most elements that one thread takes at a time.
const PART: usize = 1 << 17;

type Task = unsafe extern "C" fn(*mut c_void);
type Start = unsafe extern "C" fn(Task, *mut c_void, c_uint, c_uint);
type Ask = unsafe extern "C" fn() -> c_int;

/// GNU's entry points, which Intel's and LLVM's runtimes have too.
struct OpenMp {
    parallel: Start,
    max_threads: Ask,
    thread_number: Ask,
}

/// A forked child has lost its parent's threads, and would wait for them for ever.
static IS_FORKED: AtomicBool = AtomicBool::new(false);

#[cfg(target_os = "linux")]
fn find() -> Option<OpenMp> {
    extern "C" fn in_child() {
        IS_FORKED.store(true, Relaxed);
    }
    // SAFETY: the names are C strings, and a runtime that exports them gives them these signatures.
    unsafe {
        let found = [c"GOMP_parallel", c"omp_get_max_threads", c"omp_get_thread_num"]
            .map(|name| libc::dlsym(libc::RTLD_DEFAULT, name.as_ptr()));
        let is_usable =
            found.iter().all(|symbol| !symbol.is_null()) && libc::pthread_atfork(None, None, Some(in_child)) == 0;
        is_usable.then(|| OpenMp {
            parallel: std::mem::transmute::<*mut c_void, Start>(found[0]),
            max_threads: std::mem::transmute::<*mut c_void, Ask>(found[1]),
            thread_number: std::mem::transmute::<*mut c_void, Ask>(found[2]),
        })
    }
}

#[cfg(not(target_os = "linux"))]
fn find() -> Option<OpenMp> {
    None
}

/// The runtime and its number of threads, if that is more than one.
fn team() -> Option<(&'static OpenMp, usize)> {
    static RUNTIME: OnceLock<Option<OpenMp>> = OnceLock::new();
    let runtime = RUNTIME.get_or_init(find).as_ref().filter(|_| !IS_FORKED.load(Relaxed))?;
    // SAFETY: it only reads a setting.
    let threads = unsafe { (runtime.max_threads)() };
    (threads > 1).then_some((runtime, threads as usize))
}

impl OpenMp {
    /// Runs `work` on each thread of the team, with that thread's number.
    fn on_each_thread(&self, work: impl Fn(usize) + Sync) {
        unsafe extern "C" fn task(work: *mut c_void) {
            // SAFETY: `work` points to the reference below, which outlives the parallel region.
            let work = unsafe { *work.cast::<&(dyn Fn() + Sync)>() };
            // A panic must not cross into C. The part that it left undone is missed afterwards.
            panic::catch_unwind(AssertUnwindSafe(work)).ok();
        }
        // SAFETY: it only reads the calling thread's number.
        let numbered: &(dyn Fn() + Sync) = &|| work(unsafe { (self.thread_number)() } as usize);
        // SAFETY: `task` reads its argument as what it is given, and the call returns once all threads have.
        unsafe { (self.parallel)(task, (&raw const numbered).cast_mut().cast(), 0, 0) }
    }
}

/// The length of the parts that so many elements are cut into. It does not depend on the threads,
/// and so neither do the results. There is an even number of parts, which two threads share fairly.
pub(crate) fn part_length(elements: usize) -> usize {
    const WHOLE_VECTORS: usize = 64;
    let parts = if elements < LEAST_SHARED { 1 } else { elements.div_ceil(PART).next_multiple_of(2) };
    elements.div_ceil(parts).next_multiple_of(WHOLE_VECTORS).max(1)
}

enum Progress<P, R> {
    Waiting(P),
    Begun,
    Done(R),
}

/// On a cache line of its own, since threads write to neighbours.
#[repr(align(64))]
struct Slot<P, R> {
    /// Where in its tensor the part lies, from 0 to 1.
    place: f32,
    progress: Mutex<Progress<P, R>>,
}

/// Parts of tensors, to be worked on together.
pub(crate) struct Parts<P, R> {
    slots: Vec<Slot<P, R>>,
    elements: usize,
}

impl<P: Send, R: Send> Parts<P, R> {
    pub fn new() -> Self {
        Self { slots: Vec::new(), elements: 0 }
    }

    /// Adds the parts of a tensor with so many elements, and returns how many they are.
    pub fn add(&mut self, elements: usize, parts: impl ExactSizeIterator<Item = P>) -> usize {
        let count = parts.len();
        self.elements += elements;
        self.slots.extend(
            parts.enumerate().map(|(at, part)| Slot {
                place: at as f32 / count as f32,
                progress: Mutex::new(Progress::Waiting(part)),
            }),
        );
        count
    }

    /// Each part's result, in order.
    pub fn work(self, work: impl Fn(P) -> R + Sync) -> impl Iterator<Item = R> {
        let take_up = |slot: &Slot<P, R>| {
            let Ok(mut progress) = slot.progress.try_lock() else { return };
            *progress = match std::mem::replace(&mut *progress, Progress::Begun) {
                Progress::Waiting(part) => Progress::Done(work(part)),
                other => other,
            };
        };
        if let Some((runtime, threads)) = (self.elements >= LEAST_SHARED && self.slots.len() > 1).then(team).flatten() {
            runtime.on_each_thread(|own| {
                // The framework gives each thread one stretch of a tensor, which is still in that core's cache.
                self.slots.iter().filter(|slot| (slot.place * threads as f32) as usize == own).for_each(take_up);
                self.slots.iter().rev().for_each(take_up);
            });
        }
        self.slots.into_iter().map(move |slot| {
            match slot.progress.into_inner().unwrap_or_else(PoisonError::into_inner) {
                Progress::Waiting(part) => work(part),
                Progress::Begun => panic!("a kernel panicked"),
                Progress::Done(result) => result,
            }
        })
    }
}
