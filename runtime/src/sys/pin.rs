//! A reactor's pin: choosing a CPU that no other reactor on the host has, and keeping it.

use super::ParentFd;
use super::cpu::{self, allowed_cpus, given_cpus, pin_to_cpu};
use crate::error::{Error, ErrorKind, Result};
use std::cell::Cell;
use std::fs::File;
use std::os::fd::AsRawFd;

/// Nanoseconds between looks at a pin.
const LOOK_EVERY: u64 = 250_000_000;

/// A reactor marks its CPU with a shared lock on that byte of these. They need no directory and no
/// rights, the kernel drops the lock with the process, and most containers share one with the host.
const MEETING_PLACES: [&str; 2] = ["/proc/self/ns/user", "/proc/self/ns/time"];

pub(crate) struct Pin {
    pub cpu: usize,
    marks: Vec<ParentFd>,
    is_lost: Cell<bool>,
    next_look: u64,
}

impl Pin {
    /// A CPU that the user named, whoever else has it.
    pub(crate) fn to(cpu: usize) -> Result<Self> {
        if !cpu::may_be_named(cpu) {
            let detail = format!(
                "CPU {cpu} is outside this process's cpuset or affinity; choose from {:?}",
                given_cpus()
            );
            return Err(Error::new(ErrorKind::InvalidInput, detail));
        }
        Ok(Self::mark(cpu))
    }

    /// The last of the process's CPUs that has no reactor. If the caller is pinned, its own comes
    /// last.
    pub(crate) fn to_free_cpu() -> Option<Self> {
        let (mut cpus, callers) = (given_cpus(), allowed_cpus());
        cpus.sort_by_key(|&cpu| (callers != [cpu], cpu));
        // Marking comes first, so that two who start at once cannot both find it free.
        cpus.into_iter().rev().map(Self::mark).find(|pin| !pin.is_shared())
    }

    fn mark(cpu: usize) -> Self {
        let open = |path| ParentFd::open(|| File::open(path).map(Into::into)).ok();
        let marks: Vec<_> = MEETING_PLACES.into_iter().filter_map(open).collect();
        marks.iter().for_each(|file| _ = lock(file, libc::F_OFD_SETLK, libc::F_RDLCK, cpu));
        Self { cpu, marks, is_lost: Cell::new(false), next_look: 0 }
    }

    fn is_shared(&self) -> bool {
        let blocker = |file| lock(file, libc::F_OFD_GETLK, libc::F_WRLCK, self.cpu);
        self.marks.iter().any(|file| blocker(file).is_some_and(|kind| kind != libc::F_UNLCK))
    }

    /// On the reactor's thread. It makes no system call while that stays on its CPU.
    #[inline]
    pub(crate) fn tend(&mut self, now: u64) {
        if now >= self.next_look {
            self.next_look = now + LOOK_EVERY;
            if self.is_lost.get() || cpu::current() != self.cpu {
                self.hold();
            }
        }
    }

    /// On the reactor's thread: takes a lost pin again if the process still has the CPU. Returns
    /// whether the thread is pinned now.
    #[cold]
    pub(crate) fn hold(&self) -> bool {
        let (cpu, runs_on) = (self.cpu, allowed_cpus());
        if runs_on != [cpu] && !self.is_lost.replace(true) {
            tracing::warn!(
                "a reactor lost its pin to CPU {cpu}, and runs on {runs_on:?}; check the cpuset"
            );
        }
        let holds = runs_on == [cpu] || (cpu::in_use().is_set(cpu) && pin_to_cpu(cpu).is_ok());
        if holds && self.is_lost.replace(false) {
            tracing::info!("a reactor is pinned to CPU {cpu} again");
        }
        holds
    }
}

/// Returns the lock's kind, as the kernel leaves it.
fn lock(file: &ParentFd, command: i32, kind: i32, byte: usize) -> Option<i32> {
    // SAFETY: all zeros are a valid `flock`, and the call touches nothing else.
    unsafe {
        let mut range: libc::flock = std::mem::zeroed();
        (range.l_type, range.l_start, range.l_len) = (kind as _, byte as _, 1);
        (libc::fcntl(file.as_raw_fd(), command, &mut range) == 0).then_some(range.l_type.into())
    }
}
