//! A monotonic clock that moves only in steps.
//!
//! Valgrind slows the program some fifty times, and by a different amount in every run. On the real
//! clock, shm's counts would mostly be of housekeeping. So this program has its own `clock_gettime`,
//! which the linker prefers to libc's.

use std::cell::Cell;
use std::ffi::c_int;

/// As long as a busy step of the simulator.
const STEP: u64 = 500;
/// How often the kernel's coarse clock moves.
const TICK: u64 = 4_000_000;
const SECOND: u64 = 1_000_000_000;

thread_local! {
    /// Nanoseconds, while this thread's clock is held.
    static HELD: Cell<Option<u64>> = const { Cell::new(None) };
}

/// Until it is dropped, only [`step`] moves this thread's clock.
pub struct Held;

pub fn hold() -> Held {
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: `time` can be written.
    unsafe { clock_gettime(libc::CLOCK_MONOTONIC, &mut time) };
    // From the next tick, so that ticks fall on the same steps in every run.
    HELD.set(Some((time.tv_sec as u64 * SECOND + time.tv_nsec as u64).next_multiple_of(TICK)));
    Held
}

impl Drop for Held {
    fn drop(&mut self) {
        HELD.set(None);
    }
}

pub fn step() {
    HELD.set(HELD.get().map(|now| now + STEP));
}

/// Brings on the housekeeping that is done every millisecond.
pub fn tick() {
    HELD.set(HELD.get().map(|now| now + TICK));
}

/// # Safety
///
/// `time` can be written.
// SAFETY: it has the signature and the contract of the function that it replaces.
#[unsafe(no_mangle)]
#[inline(never)]
unsafe extern "C" fn clock_gettime(clock: libc::clockid_t, time: *mut libc::timespec) -> c_int {
    let now = match (clock, HELD.get()) {
        (libc::CLOCK_MONOTONIC, Some(now)) => now,
        (libc::CLOCK_MONOTONIC_COARSE, Some(now)) => now - now % TICK,
        // SAFETY: the caller vouches for `time`, and the call writes nothing else.
        _ => return unsafe { libc::syscall(libc::SYS_clock_gettime, clock, time) } as c_int,
    };
    let now = libc::timespec { tv_sec: (now / SECOND) as _, tv_nsec: (now % SECOND) as _ };
    // SAFETY: the caller vouches for `time`.
    unsafe { time.write(now) };
    0
}
