//! Counts the memory in use, and caps it.

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use super::system::{self, refuse};

static ALLOCATED: AtomicU64 = AtomicU64::new(0);
static MOST_MEMORY: AtomicU64 = AtomicU64::new(u64::MAX);

pub fn allocated() -> u64 {
    ALLOCATED.load(Relaxed)
}

/// The cap is never above the machine's memory.
pub fn cap(bytes: u64) {
    MOST_MEMORY.store(bytes.min(system::memory().unwrap_or(u64::MAX)), Relaxed);
}

/// The system's allocator, except that it ends the process with a message, instead of aborting or swamping the machine.
pub struct CappedAllocator;

impl CappedAllocator {
    #[inline]
    fn grow(bytes: usize, allocate: impl FnOnce() -> *mut u8) -> *mut u8 {
        let fits = ALLOCATED.fetch_add(bytes as u64, Relaxed).saturating_add(bytes as u64) <= MOST_MEMORY.load(Relaxed);
        let block = if fits { allocate() } else { std::ptr::null_mut() };
        if block.is_null() {
            refuse(
                "analyze: this trace needs more memory than the machine has, or than a trace of its size is allowed; \
                 copy or download it again in case it is damaged, or analyze fewer of its files\n",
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
