//! What the control thread and a [`Nic`](super::Nic) tell each other. The data path only reads
//! one flag here.
//!
//! A queue pair is torn down in turns, since only the `Nic` may poll and only the control thread
//! may wait: `Stop`, `Stopped`, `Destroy`, `Destroyed`, and the QP index is vacated.

use super::device::{Cq, Window};
use super::gate::Gate;
use super::queue_pair::{Buffer, Fault, QueuePair, Terms};
use super::{QpIndex, lock};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

/// New link buffers, announced before any of them is posted.
pub(super) struct Block {
    pub send: Vec<Buffer>,
    /// Of all blocks together.
    pub send_floors: usize,
    /// Numbered on from the last block's.
    pub receive: Vec<Buffer>,
    /// How many of `receive`, from the start, go to the SRQ.
    pub shared: usize,
    pub lendable: usize,
}

pub(super) enum Notice {
    Cq {
        cq: Cq,
        entries: usize,
    },
    Buffers(Block),
    Windows(Vec<(Window, u32)>),
    NoMoreWindows,
    /// Comes before the pair can receive, and after every block so far was posted.
    Placed(Box<QueuePair>),
    Established(QpIndex, Terms),
    Failed(QpIndex, Fault),
    /// The pair is in the error state. Unless it `drained`, it may have taken an SRQ buffer that
    /// will never complete. For a handshake that failed, this comes unasked.
    Stopped {
        qp_index: QpIndex,
        drained: bool,
    },
    Destroyed(QpIndex),
    /// The resources have failed, and their last queue pair is destroyed.
    Retired,
}

pub(super) enum Request {
    Stop(QpIndex),
    /// With the windows that may still be bound to it.
    Destroy(QpIndex, Vec<Window>),
    /// For regions. `Windows` or `NoMoreWindows` answers it.
    MoreWindows,
    /// A CQ or the SRQ has failed, so no connection can work any more.
    GiveUp,
    /// Answers `Retired`: the `Nic` uses none of the resources any more.
    Release,
}

pub(super) struct Mailbox {
    pub gate: Arc<Gate>,
    has_notices: AtomicBool,
    notices: Mutex<Vec<Notice>>,
    requests: Mutex<Vec<Request>>,
    vacated: Mutex<Vec<QpIndex>>,
    wake_control: Box<dyn Fn() + Send + Sync>,
}

impl Mailbox {
    pub(super) fn new(wake_control: Box<dyn Fn() + Send + Sync>) -> Self {
        Self {
            gate: Arc::default(),
            has_notices: false.into(),
            notices: Mutex::default(),
            requests: Mutex::default(),
            vacated: Mutex::default(),
            wake_control,
        }
    }

    pub(super) fn notify(&self, notice: Notice) {
        let mut notices = lock(&self.notices);
        notices.push(notice);
        // SeqCst: the flag must be visible before the verb that follows can cause a completion.
        self.has_notices.store(true, Ordering::SeqCst);
    }

    #[inline]
    pub(super) fn has_notices(&self) -> bool {
        // Relaxed: the lock orders the notices, and a provider's poll has a read barrier of its
        // own, which keeps this after the completion that was just seen.
        self.has_notices.load(Ordering::Relaxed)
    }

    pub(super) fn take_notices(&self) -> Vec<Notice> {
        let mut notices = lock(&self.notices);
        // Relaxed: written only under the lock.
        self.has_notices.store(false, Ordering::Relaxed);
        std::mem::take(&mut notices)
    }

    pub(super) fn request(&self, request: Request) {
        lock(&self.requests).push(request);
        (self.wake_control)();
    }

    /// A dial may be waiting for it.
    pub(super) fn vacate(&self, qp_index: QpIndex) {
        lock(&self.vacated).push(qp_index);
        (self.wake_control)();
    }

    pub(super) fn take_vacated(&self) -> Vec<QpIndex> {
        std::mem::take(&mut lock(&self.vacated))
    }

    pub(super) fn take_requests(&self) -> Vec<Request> {
        std::mem::take(&mut lock(&self.requests))
    }
}
