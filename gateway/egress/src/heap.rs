//! Measures how much memory a piece of work takes or gives back.

use std::{
    alloc::{GlobalAlloc, Layout},
    cell::Cell,
    hint::black_box,
};

use mimalloc::MiMalloc;

thread_local! {
    /// What this thread has allocated, less what it has freed. Only differences mean anything.
    static NET_BYTES: Cell<isize> = const { Cell::new(0) };
}

/// mimalloc, with a count for each thread. A program that runs a gateway must make it
/// its `#[global_allocator]`.
pub struct CountingAllocator;

// SAFETY: Each call is passed on to `MiMalloc` as it is, and counting neither allocates nor panics.
unsafe impl GlobalAlloc for CountingAllocator {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        count(layout.size(), 0);
        // SAFETY: The caller's promises are those that `MiMalloc` needs.
        unsafe { MiMalloc.alloc(layout) }
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        count(layout.size(), 0);
        // SAFETY: As above.
        unsafe { MiMalloc.alloc_zeroed(layout) }
    }

    unsafe fn realloc(&self, block: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        count(size, layout.size());
        // SAFETY: As above.
        unsafe { MiMalloc.realloc(block, layout, size) }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        count(0, layout.size());
        // SAFETY: As above.
        unsafe { MiMalloc.dealloc(block, layout) }
    }
}

#[inline]
fn count(taken: usize, freed: usize) {
    NET_BYTES.set(NET_BYTES.get().wrapping_add_unsigned(taken).wrapping_sub_unsigned(freed));
}

/// Does `work`, and says by how many bytes it grew the heap.
pub fn measure<T>(work: impl FnOnce() -> T) -> (T, isize) {
    let before = NET_BYTES.get();
    let outcome = work();
    (outcome, NET_BYTES.get().wrapping_sub(before))
}

pub fn is_counted() -> bool {
    measure(|| black_box(Box::new(0_u8))).1 > 0
}
