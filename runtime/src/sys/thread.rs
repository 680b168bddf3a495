//! Starting the library's threads.

use super::limits::check_heap;
use crate::error::{Error, ErrorKind, Result};
use libc::{SIGABRT, SIGBUS, SIGFPE, SIGILL, SIGPROF, SIGSEGV, SIGSYS, SIGTRAP};
use std::io;
use std::mem::MaybeUninit;
use std::os::unix::thread::JoinHandleExt;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::thread::{Builder, JoinHandle};

/// The standard library's default.
const STACK: usize = 2 << 20;

/// The thread is born with the application's signals blocked: a program that takes them through
/// `sigwait` or a signalfd would be killed by one that came here instead.
pub(crate) fn spawn<T: Send + 'static>(
    name: impl Into<String>,
    work: impl FnOnce() -> T + Send + 'static,
) -> Result<JoinHandle<T>> {
    spawn_with_stack(name, None, work)
}

/// The caller has checked that there is room for the `stack`.
pub(crate) fn spawn_with_stack<T: Send + 'static>(
    name: impl Into<String>,
    stack: Option<usize>,
    work: impl FnOnce() -> T + Send + 'static,
) -> Result<JoinHandle<T>> {
    let (mut blocked, mut before) = (MaybeUninit::zeroed(), MaybeUninit::zeroed());
    // SAFETY: the calls touch only these two sets, and this thread's mask.
    unsafe {
        libc::sigfillset(blocked.as_mut_ptr());
        for own in [SIGABRT, SIGBUS, SIGFPE, SIGILL, SIGPROF, SIGSEGV, SIGSYS, SIGTRAP] {
            libc::sigdelset(blocked.as_mut_ptr(), own);
        }
        libc::pthread_sigmask(libc::SIG_BLOCK, blocked.as_ptr(), before.as_mut_ptr());
    }
    let thread = start_thread(name, |thread| {
        stack.into_iter().fold(thread, Builder::stack_size).spawn(work)
    });
    // SAFETY: restores the mask that was read above.
    unsafe { libc::pthread_sigmask(libc::SIG_SETMASK, before.as_ptr(), std::ptr::null_mut()) };
    thread
}

/// `std::thread::current` would leave an allocation on a C program's main thread.
pub(crate) fn is_current<T>(thread: &JoinHandle<T>) -> bool {
    // SAFETY: it has no preconditions.
    thread.as_pthread_t() as libc::pthread_t == unsafe { libc::pthread_self() }
}

/// For work that may run the application's code, such as its logger or a destructor, on a thread that
/// others depend on. `None` is a panic, which the panic hook has reported.
pub(crate) fn survive<T>(work: impl FnOnce() -> T) -> Option<T> {
    catch_unwind(AssertUnwindSafe(work)).ok()
}

/// For a thread that may inherit its maker's signal mask.
pub(crate) fn start_thread<T>(
    name: impl Into<String>,
    spawn: impl FnOnce(Builder) -> io::Result<T>,
) -> Result<T> {
    check_heap(STACK)?;
    spawn(Builder::new().name(name.into())).map_err(|cause| {
        let detail = format!(
            "cannot start a thread: {cause}; raise `ulimit -u`, or the cgroup's `pids.max`"
        );
        Error::new(ErrorKind::LimitReached, detail)
    })
}
