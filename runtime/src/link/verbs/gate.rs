//! Keeping polls away from a queue pair that is being destroyed.
//!
//! The libraries of hns, cxgb4 and erdma take a queue pair apart outside its CQ's lock. A poll at
//! that moment fails, or touches freed memory. Only the control thread waits here: a reactor that
//! finds the gate shut goes on with its other work.

use std::sync::atomic::AtomicU8;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::time::Duration;

const POLLING: u8 = 1;
const SHUT: u8 = 2;

/// Between one reactor and one control thread. Each side sets its bit with `Acquire` and clears it
/// with `Release`, as for a lock. Both change the one word, so the later sees the earlier's bit.
#[derive(Default)]
pub(super) struct Gate(AtomicU8);

/// Clears its bit when dropped, even by a panic.
pub(super) struct Pass<'a>(&'a Gate, u8);

impl Gate {
    /// Leave to poll, unless the gate is shut.
    pub(super) fn enter(&self) -> Option<Pass<'_>> {
        let pass = Pass(self, POLLING);
        (self.0.fetch_or(POLLING, Acquire) & SHUT == 0).then_some(pass)
    }

    /// Waits for the end of a poll that is under way, and lets none start during `work`.
    pub(super) fn shut_for(&self, work: impl FnOnce()) {
        let _pass = Pass(self, SHUT);
        while self.0.fetch_or(SHUT, Acquire) & POLLING != 0 {
            // Not a spin, since the reactor may need this very CPU.
            std::thread::sleep(Duration::from_micros(10));
        }
        work();
    }
}

impl Drop for Pass<'_> {
    fn drop(&mut self) {
        self.0.0.fetch_and(!self.1, Release);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn work_waits_for_a_poll_and_keeps_the_next_one_out() {
        let gate = Gate::default();
        let pass = gate.enter().unwrap();
        let (sender, receiver) = std::sync::mpsc::channel();
        std::thread::scope(|scope| {
            scope.spawn(|| gate.shut_for(|| sender.send(gate.enter().is_some()).unwrap()));
            assert!(receiver.recv_timeout(Duration::from_millis(20)).is_err(), "it did not wait");
            drop(pass);
            assert_eq!(receiver.recv(), Ok(false));
        });
        assert!(gate.enter().is_some());
    }
}
