//! A wake-up at a set time, for when no reactor is left to keep it.

use crate::Result;
use crate::sys::{lock, spawn};
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::sync::{Arc, Mutex};
use std::task::Waker;
use std::time::Duration;

/// Dropping it ends its thread.
pub(super) struct Alarm {
    /// `None` once it has rung.
    waker: Arc<Mutex<Option<Waker>>>,
    _stop: Sender<()>,
}

impl Alarm {
    pub(super) fn after(delay: Duration) -> Result<Self> {
        let (waker, (_stop, stopped)) =
            (Arc::new(Mutex::new(Some(Waker::noop().clone()))), mpsc::channel());
        let theirs = Arc::clone(&waker);
        spawn("verbring-alarm", move || {
            if stopped.recv_timeout(delay) == Err(RecvTimeoutError::Timeout) {
                let waker = lock(&theirs).take();
                if let Some(waker) = waker {
                    waker.wake();
                }
            }
        })?;
        Ok(Self { waker, _stop })
    }

    /// If it has not, `waker` is woken when it does.
    pub(super) fn has_rung(&self, waker: &Waker) -> bool {
        lock(&self.waker).as_mut().map(|its| its.clone_from(waker)).is_none()
    }
}
