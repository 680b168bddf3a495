//! What a forked child must not inherit: sockets that would hold an address that nobody serves or
//! hide a death, and holes where shared memory was, which its own mappings would come to fill.
//!
//! `fork` runs the handlers here. `posix_spawn` and `vfork` do not, and need not: every fd is
//! close-on-exec.

use super::lock;
use rustix::event::{EventfdFlags, eventfd};
use rustix::mm::{MapFlags, ProtFlags, mmap_anonymous};
use std::cell::Cell;
use std::collections::{BTreeMap, BTreeSet};
use std::mem::{self, ManuallyDrop};
use std::os::fd::{IntoRawFd, RawFd};
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Mutex, Once, PoisonError, RwLock, RwLockWriteGuard};

#[derive(Default)]
pub(super) struct Withheld {
    pub fds: BTreeSet<RawFd>,
    /// Lengths, by address.
    pub mappings: BTreeMap<usize, usize>,
}

static WITHHELD: Mutex<Withheld> =
    Mutex::new(Withheld { fds: BTreeSet::new(), mappings: BTreeMap::new() });
/// Written by a fork, so that none comes between opening or closing an fd and recording that.
static GATE: RwLock<()> = RwLock::new(());
/// `Relaxed`: it changes only in a child that has one thread.
static FORKS: AtomicU32 = AtomicU32::new(0);

thread_local! {
    static CLOSED_GATE: Cell<Option<ManuallyDrop<RwLockWriteGuard<'static, ()>>>> =
        const { Cell::new(None) };
}

/// How many forks lie between this process and the first to call [`watch_forks`].
#[inline(always)]
pub(super) fn forks() -> u32 {
    FORKS.load(Relaxed)
}

pub(super) fn watch_forks() {
    static REGISTERED: Once = Once::new();
    // SAFETY: the handlers do not unwind, and libc forgets them if the library is unloaded.
    REGISTERED.call_once(|| unsafe {
        libc::pthread_atfork(Some(close_gate), Some(open_gate), Some(disinherit));
    });
}

/// Runs `work`, which does not call this again, while no thread forks.
pub(super) fn between_forks<T>(work: impl FnOnce() -> T) -> T {
    watch_forks();
    let _gate = GATE.read().unwrap_or_else(PoisonError::into_inner);
    work()
}

/// Only [between forks](between_forks), so that no child finds the lock taken.
pub(super) fn record(change: impl FnOnce(&mut Withheld)) {
    let mut withheld = lock(&WITHHELD);
    change(&mut withheld);
    if withheld.fds.is_empty() && withheld.mappings.is_empty() {
        // An emptied tree keeps its root, which a leak checker would report.
        *withheld = Withheld::default();
    }
}

extern "C" fn close_gate() {
    CLOSED_GATE.set(Some(ManuallyDrop::new(GATE.write().unwrap_or_else(PoisonError::into_inner))));
}

extern "C" fn open_gate() {
    drop(CLOSED_GATE.take().map(ManuallyDrop::into_inner));
}

extern "C" fn disinherit() {
    FORKS.fetch_add(1, Relaxed);
    // Not freed: that would copy the parent's pages, in a child that may only be about to exec.
    let withheld = ManuallyDrop::new(mem::take(&mut *lock(&WITHHELD)));
    replace_fds(&withheld.fds);
    let (access, flags) = (
        ProtFlags::READ | ProtFlags::WRITE,
        MapFlags::PRIVATE | MapFlags::NORESERVE | MapFlags::FIXED_NOREPLACE,
    );
    for (&start, &len) in &withheld.mappings {
        // SAFETY: it replaces nothing. Inherited buffers then point at the child's own zeros.
        _ = unsafe { mmap_anonymous(std::ptr::without_provenance_mut(start), len, access, flags) };
    }
    open_gate();
}

/// The numbers stay taken, since handles still show them. Each is readable, as a ring's fd is once
/// its reactor has stopped.
fn replace_fds(fds: &BTreeSet<RawFd>) {
    let Some(&first) = fds.first() else { return };
    // SAFETY: the fds' owners neither use nor close them in a child. The first is closed beforehand,
    // so that there is room for the stand-in at any limit.
    unsafe {
        libc::close(first);
        let stand_in = eventfd(1, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK);
        let stand_in = stand_in.map_or(-1, IntoRawFd::into_raw_fd);
        for &fd in fds.iter().filter(|&&fd| fd != stand_in) {
            if libc::dup3(stand_in, fd, libc::O_CLOEXEC) < 0 {
                libc::close(fd);
            }
        }
        if !fds.contains(&stand_in) {
            libc::close(stand_in);
        }
    }
}
