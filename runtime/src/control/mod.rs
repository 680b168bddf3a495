//! Slow work, kept off the reactors: name lookup, listening, dialling, registering memory, and
//! freeing what is costly to free. One thread serves all the reactors of a runtime.

mod dial;
mod listen;
mod lookup;
mod mail;
mod persister;
mod plane;

pub(crate) use mail::{ControlEvent, Inbox, Linked, Manner, Member, Offered, Request};
pub(crate) use persister::Job as PersistJob;
pub(crate) use plane::Plane;

use crate::error::Result;
use crate::sys::{Clock, Poller, cpu, plug_stdio, spawn};
use rustix::event::epoll::EventFlags;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::thread::JoinHandle;

/// How reactors reach the control plane.
#[derive(Clone)]
pub(crate) struct Control {
    requests: Arc<Inbox<Request>>,
    poller: Arc<Poller>,
}

impl Control {
    pub(crate) fn send(&self, request: Request) {
        self.requests.send(request);
    }

    /// Has the control thread flag the reactor's inbox, once, when `fd` is readable; that is how
    /// a busy reactor hears of it without a system call.
    pub(crate) fn watch(&self, fd: impl AsFd, reactor: usize) {
        let flags = EventFlags::IN | EventFlags::ONESHOT;
        if let Err(error) = self.poller.watch(fd, plane::REACTORS + reactor as u64, flags) {
            tracing::error!(%error, "a busy reactor will miss its quiet rings and connections");
        }
    }
}

/// Stops and joins the thread when dropped, after the requests that came before.
pub(crate) struct ControlThread {
    pub control: Control,
    thread: Option<JoinHandle<()>>,
}

impl ControlThread {
    pub(crate) fn start() -> Result<Self> {
        plug_stdio();
        let plane = Plane::new(Clock::default(), None)?;
        let control = plane.control();
        let thread = spawn("verbring-ctl", move || {
            cpu::unpin();
            plane.run();
        })?;
        Ok(Self { control, thread: Some(thread) })
    }
}

impl Drop for ControlThread {
    fn drop(&mut self) {
        self.control.send(Request::Stop);
        if self.thread.take().is_some_and(|thread| thread.join().is_err()) {
            tracing::error!("the control thread panicked");
        }
    }
}
