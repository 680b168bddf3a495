//! Telling the log how far a walk over a disk's objects has come.

use std::cell::Cell;
use std::time::{Duration, Instant};

const INTERVAL: Duration = Duration::from_secs(2);

pub(crate) struct Progress {
    what: String,
    total: usize,
    done: Cell<usize>,
    last_told: Cell<Instant>,
}

impl Progress {
    pub(crate) fn start(what: String, total: usize) -> Self {
        tracing::info!("{what}: 0 of {total} objects");
        Self { what, total, done: Cell::new(0), last_told: Cell::new(Instant::now()) }
    }

    pub(crate) fn advance(&self) {
        let done = self.done.get() + 1;
        self.done.set(done);
        if done == self.total || self.last_told.get().elapsed() > INTERVAL {
            self.last_told.set(Instant::now());
            tracing::info!("{}: {done} of {} objects", self.what, self.total);
        }
    }
}
