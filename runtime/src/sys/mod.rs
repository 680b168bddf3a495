//! Small wrappers over the operating system, shared by both sides of the rings.

pub(crate) mod cgroup;
mod clock;
pub(crate) mod cpu;
mod doorbell;
mod fds;
mod fork;
mod idle;
mod inheritance;
pub(crate) mod interfaces;
pub(crate) mod limits;
mod pin;
mod poller;
mod resident;
pub(crate) mod socket_file;
mod thread;
mod throttle;
mod timer;
pub(crate) mod unix;
pub(crate) mod users;

pub(crate) use clock::{Clock, NEVER, monotonic, nanos};
pub(crate) use doorbell::Doorbell;
pub(crate) use fds::{fd_limit, grow_fd_table, plug_stdio};
pub(crate) use fork::{ForkGuard, Maker, ParentFd, ParentOnly, ZerosInChild};
pub(crate) use idle::{Idler, spin_until};
pub(crate) use pin::Pin;
pub(crate) use poller::{Poller, Waker, wait_readable};
pub(crate) use thread::{is_current, spawn, spawn_with_stack, start_thread, survive};
pub(crate) use throttle::Throttle;
pub(crate) use timer::Timer;

/// Locks on the control path. What these locks guard stays whole if their holder panics.
pub(crate) fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}

/// The host's memory, in bytes.
pub(crate) fn physical_memory() -> usize {
    let system = rustix::system::sysinfo();
    system.totalram as usize * system.mem_unit as usize
}
