//! A wake-up at a set time, for when no reactor keeps it.

use crate::Result;
use crate::sys::{is_current, lock, spawn};
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::sync::{Arc, Mutex};
use std::task::Waker;
use std::thread::JoinHandle;
use std::time::Duration;

/// Dropping it ends its thread.
pub(super) struct Alarm {
    /// `None` once it has rung.
    waker: Arc<Mutex<Option<Waker>>>,
    /// It stops when the sender is dropped.
    thread: Option<(Sender<()>, JoinHandle<()>)>,
}

impl Alarm {
    pub(super) fn after(delay: Duration) -> Result<Self> {
        let (waker, (stop, stopped)) =
            (Arc::new(Mutex::new(Some(Waker::noop().clone()))), mpsc::channel());
        let theirs = Arc::clone(&waker);
        let thread = spawn("verbring-alarm", move || {
            if stopped.recv_timeout(delay) == Err(RecvTimeoutError::Timeout) {
                let waker = lock(&theirs).take();
                if let Some(waker) = waker {
                    waker.wake();
                }
            }
        })?;
        Ok(Self { waker, thread: Some((stop, thread)) })
    }

    /// If it has not, `waker` is woken when it does.
    pub(super) fn has_rung(&self, waker: &Waker) -> bool {
        lock(&self.waker).as_mut().map(|its| its.clone_from(waker)).is_none()
    }
}

impl Drop for Alarm {
    fn drop(&mut self) {
        // A wake-up can drop its task.
        if let Some((stop, thread)) = self.thread.take().filter(|(_, it)| !is_current(it)) {
            drop(stop);
            _ = thread.join();
        }
    }
}
