//! Counting what the whole process does and holds.

use crate::support::{PAGE, PATIENCE};
use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;
use std::{fs, thread};

struct Counting;

#[global_allocator]
static ALLOCATOR: Counting = Counting;
// `Relaxed`: they are read once the work that they count has completed.
static ALLOCATIONS: AtomicUsize = AtomicUsize::new(0);
static HEAP_BYTES: AtomicUsize = AtomicUsize::new(0);

// SAFETY: every call goes on to the system's allocator as it is.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.fetch_add(1, Relaxed);
        HEAP_BYTES.fetch_add(layout.size(), Relaxed);
        // SAFETY: the caller's promises are passed on.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        HEAP_BYTES.fetch_sub(layout.size(), Relaxed);
        // SAFETY: as above.
        unsafe { System.dealloc(pointer, layout) }
    }
}

pub fn allocations() -> usize {
    ALLOCATIONS.load(Relaxed)
}

pub fn heap_bytes() -> usize {
    HEAP_BYTES.load(Relaxed)
}

pub fn page_faults() -> usize {
    // SAFETY: all zeros are a valid `rusage`, and the call only writes it.
    let usage = unsafe {
        let mut usage = std::mem::zeroed();
        libc::getrusage(libc::RUSAGE_SELF, &mut usage);
        usage
    };
    usage.ru_minflt as usize
}

pub fn resident_bytes() -> usize {
    let statm = fs::read_to_string("/proc/self/statm").unwrap();
    statm.split(' ').nth(1).unwrap().parse::<usize>().unwrap() * PAGE
}

/// Runs a test, and ends the process if it hangs.
pub fn within_patience(test: fn()) {
    let (running, ended) = mpsc::channel::<()>();
    let (starting, started) = mpsc::channel::<()>();
    thread::scope(|scope| {
        scope.spawn(move || {
            // The first wait on a channel allocates, which must not be counted against the test.
            _ = ended.recv_timeout(Duration::from_millis(1));
            drop(starting);
            if ended.recv_timeout(3 * PATIENCE) == Err(RecvTimeoutError::Timeout) {
                eprintln!("the test hangs");
                std::process::exit(1);
            }
        });
        let _running = running;
        _ = started.recv();
        test();
    });
}
