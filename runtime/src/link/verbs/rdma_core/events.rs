//! rdma_cm's events and the devices' asynchronous ones. Each is copied and acknowledged before
//! anyone acts on it, since destroying its subject would wait for that.

use super::address::addresses_of;
use super::check;
use crate::link::verbs::device::*;
use crate::link::verbs::lock;
use std::collections::VecDeque;
use std::io::{self, Result};
use std::ptr::null_mut;
use std::sync::{Arc, Mutex, Weak};
use verbring_sys::*;

/// The next event that the link has a use for.
///
/// # Safety
///
/// The channel must be alive.
pub(super) unsafe fn next_cm_event(
    library: &Library,
    channel: *mut rdma_event_channel,
) -> Option<Event> {
    loop {
        let mut raw = null_mut();
        // SAFETY: the event is valid until it is acknowledged.
        let event = unsafe {
            check((library.rdma_get_cm_event)(channel, &mut raw)).ok()?;
            let event = copy_cm_event(&*raw);
            (library.rdma_ack_cm_event)(raw);
            event
        };
        if event.is_some() {
            return event;
        }
    }
}

/// # Safety
///
/// The event must not be acknowledged yet.
unsafe fn copy_cm_event(raw: &rdma_cm_event) -> Option<Event> {
    let endpoint = Endpoint(raw.id as usize);
    // SAFETY: ids of the TCP port space use this arm, and the data lives as long as the event.
    let (terms, private_data) = unsafe {
        let terms = raw.param.conn;
        let (start, len) = (terms.private_data.cast::<u8>(), terms.private_data_len.into());
        let data = if start.is_null() { &[] } else { std::slice::from_raw_parts(start, len) };
        (terms, data.to_vec())
    };
    // The status is a negative errno, or a transport's own positive number, or -1 where one of
    // librdmacm's own steps failed.
    let failed = |usual| {
        let errno = if raw.status < -1 { raw.status.saturating_neg() } else { usual };
        Event::Failed { endpoint, errno }
    };
    Some(match raw.event {
        RDMA_CM_EVENT_ADDR_RESOLVED => Event::AddressResolved(endpoint),
        RDMA_CM_EVENT_ROUTE_RESOLVED => Event::RouteResolved(endpoint),
        RDMA_CM_EVENT_CONNECT_REQUEST => {
            // SAFETY: the new id is alive.
            let [local, peer] = unsafe { addresses_of(raw.id) };
            let reads =
                ReadDepths { outgoing: terms.initiator_depth, incoming: terms.responder_resources };
            Event::Request {
                listener: Endpoint(raw.listen_id as usize),
                endpoint,
                local: local.map_or([0; 4].into(), |local| local.ip()),
                peer: peer.unwrap_or(([0; 4], 0).into()),
                proposal: Proposal { private_data, reads, retries: terms.retry_count },
            }
        }
        RDMA_CM_EVENT_ESTABLISHED => Event::Established { endpoint, private_data },
        RDMA_CM_EVENT_REJECTED => {
            // iWARP's status is a negative errno.
            let reason = u32::try_from(raw.status).ok().filter(|&reason| reason != 0);
            let reason = reason.map_or(RejectReason::CONSUMER, RejectReason);
            Event::Rejected { endpoint, reason, private_data }
        }
        RDMA_CM_EVENT_ADDR_CHANGE => Event::FailedOver(endpoint),
        RDMA_CM_EVENT_DISCONNECTED => Event::Disconnected(endpoint),
        RDMA_CM_EVENT_DEVICE_REMOVAL => Event::DeviceRemoved(endpoint),
        RDMA_CM_EVENT_CONNECT_ERROR => failed(libc::ECONNRESET),
        RDMA_CM_EVENT_ADDR_ERROR | RDMA_CM_EVENT_ROUTE_ERROR | RDMA_CM_EVENT_UNREACHABLE => {
            failed(libc::EHOSTUNREACH)
        }
        _ => return None,
    })
}

/// An asynchronous event: its type, and the address of its subject.
type Report = (ibv_event_type, usize);

/// One provider's copy of the asynchronous events.
///
/// librdmacm opens each device once for the whole process, so whichever provider reads an event
/// passes it to them all, and each keeps those about its own objects.
pub(super) struct Inbox {
    reports: Mutex<VecDeque<Report>>,
    wake: Box<dyn Fn() + Send + Sync>,
}

static INBOXES: Mutex<Vec<Weak<Inbox>>> = Mutex::new(Vec::new());

impl Inbox {
    pub(super) fn new(wake: Box<dyn Fn() + Send + Sync>) -> Arc<Self> {
        let inbox = Arc::new(Self { reports: Mutex::default(), wake });
        let mut all = lock(&INBOXES);
        all.retain(|other| other.strong_count() > 0);
        all.push(Arc::downgrade(&inbox));
        inbox
    }

    /// For a new object: what was reported about its address concerns an earlier one.
    pub(super) fn forget(&self, subject: usize) {
        lock(&self.reports).retain(|report| report.1 != subject);
    }

    /// The next event whose subject is `ours`.
    pub(super) fn next(&self, ours: impl Fn(usize) -> bool) -> Option<Event> {
        let mut reports = lock(&self.reports);
        std::iter::from_fn(|| reports.pop_front()).find_map(|(kind, subject)| {
            ours(subject).then_some(match kind {
                IBV_EVENT_COMM_EST => Event::FirstData(Qp(subject)),
                IBV_EVENT_QP_LAST_WQE_REACHED => Event::LastReceive(Qp(subject)),
                IBV_EVENT_CQ_ERR => Event::CqFailed(Cq(subject)),
                IBV_EVENT_SRQ_ERR => Event::SrqFailed(Srq(subject)),
                IBV_EVENT_DEVICE_FATAL => Event::DeviceFailed(Device(subject)),
                _ => Event::QpFailed(Qp(subject)),
            })
        })
    }
}

/// Passes a device's waiting events to every inbox. An error means that the device is gone.
///
/// # Safety
///
/// The context must be open.
pub(super) unsafe fn collect_async(library: &Library, context: *mut ibv_context) -> Result<()> {
    loop {
        let mut raw = ibv_async_event::default();
        // SAFETY: the context is open, and its fd does not block.
        match check(unsafe { (library.ibv_get_async_event)(context, &mut raw) }) {
            Err(cause) if cause.kind() == io::ErrorKind::WouldBlock => return Ok(()),
            other => other?,
        }
        let subject = match raw.event_type {
            IBV_EVENT_DEVICE_FATAL => Some(context as usize),
            IBV_EVENT_COMM_EST
            | IBV_EVENT_QP_LAST_WQE_REACHED
            | IBV_EVENT_QP_FATAL
            | IBV_EVENT_QP_REQ_ERR
            | IBV_EVENT_QP_ACCESS_ERR
            | IBV_EVENT_CQ_ERR
            // SAFETY: for all of these the union holds a pointer.
            | IBV_EVENT_SRQ_ERR => Some(unsafe { raw.element.qp } as usize),
            // A port that goes down is left to the queue pairs' retries, which outlast a flap.
            _ => None,
        };
        if let Some(subject) = subject {
            for inbox in lock(&INBOXES).iter().filter_map(Weak::upgrade) {
                lock(&inbox.reports).push_back((raw.event_type, subject));
                (inbox.wake)();
            }
        }
        // SAFETY: acknowledged once. Only now can the subject be freed and its address reused.
        unsafe { (library.ibv_ack_async_event)(&mut raw) };
    }
}
