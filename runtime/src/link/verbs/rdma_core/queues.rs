//! The data path of rdma-core: straight through the provider's table of operations.

use super::{check, errno_of};
use crate::link::verbs::device::*;
use std::ffi::c_int;
use std::io::{self, Result};
use std::mem::MaybeUninit;
use std::os::fd::AsRawFd;
use std::ptr::{self, null_mut};
use verbring_sys::*;

const _: () = assert!(size_of::<Local>() == size_of::<ibv_sge>());

/// Its handles are the library's pointers.
#[derive(Clone, Copy)]
pub(crate) struct RdmaQueues(pub(super) &'static Library);

/// Calls an operation that every provider has, or fails if this one does not.
macro_rules! operate {
    ($operation:ident($object:expr $(, $argument:expr)*)) => {
        match (*(*$object).context).ops.$operation {
            Some(operation) => operation($object $(, $argument)*),
            None => -libc::EOPNOTSUPP,
        }
    };
}

/// The request points into `work`, and is not yet linked to another.
#[inline]
fn translate(work: &Work) -> ibv_send_wr {
    let mut request = ibv_send_wr { wr_id: work.id, ..Default::default() };
    let mut flags = if work.signalled { IBV_SEND_SIGNALED } else { 0 };
    let (opcode, local, remote) = match &work.verb {
        Verb::Send { from, inline } => {
            flags |= if *inline { IBV_SEND_INLINE } else { 0 };
            (IBV_WR_SEND, Some(from), None)
        }
        Verb::Gather { from } => {
            (request.sg_list, request.num_sge) = (from.as_ptr().cast_mut().cast(), 2);
            (IBV_WR_SEND, None, None)
        }
        Verb::Read { from, into } => (IBV_WR_RDMA_READ, Some(into), Some(from)),
        Verb::Write { from, into } => (IBV_WR_RDMA_WRITE, Some(from), Some(into)),
        Verb::Marker => {
            // No key is checked for no bytes, but cxgb4 refuses a key of 0 all the same.
            request.wr.rdma.rkey = 1;
            (IBV_WR_RDMA_WRITE, None, None)
        }
        Verb::Bind { window, region, range, access } => {
            let read = if access.read { IBV_ACCESS_REMOTE_READ } else { 0 };
            let write = if access.write { IBV_ACCESS_REMOTE_WRITE } else { 0 };
            request.__bindgen_anon_2.bind_mw.mw = window.0 as *mut ibv_mw;
            request.__bindgen_anon_2.bind_mw.rkey = range.key;
            request.__bindgen_anon_2.bind_mw.bind_info = ibv_mw_bind_info {
                mr: region.0 as *mut ibv_mr,
                addr: range.address,
                length: range.len.into(),
                mw_access_flags: read | write,
            };
            (IBV_WR_BIND_MW, None, None)
        }
        Verb::Invalidate { key } => {
            request.__bindgen_anon_1.invalidate_rkey = *key;
            (IBV_WR_LOCAL_INV, None, None)
        }
    };
    if let Some(local) = local {
        (request.sg_list, request.num_sge) = (element(local), 1);
    }
    if let Some(remote) = remote {
        request.wr.rdma.remote_addr = remote.address;
        request.wr.rdma.rkey = remote.key;
    }
    (request.opcode, request.send_flags) = (opcode, flags);
    request
}

/// Providers only read a scatter-gather list.
fn element(local: &Local) -> *mut ibv_sge {
    ptr::from_ref(local).cast_mut().cast()
}

impl Queues for RdmaQueues {
    #[inline]
    unsafe fn post_send(&self, qp: Qp, chain: &[Work]) -> Result<()> {
        let mut requests = [const { MaybeUninit::<ibv_send_wr>::uninit() }; MAX_BATCH];
        let mut next = null_mut();
        for (request, work) in requests[..chain.len()].iter_mut().zip(chain).rev() {
            let request = request.write(translate(work));
            request.next = next;
            next = request;
        }
        // SAFETY: the caller vouches for the handles and the memory; the chain outlives the call.
        let status = unsafe { operate!(post_send(qp.0 as *mut ibv_qp, next, &mut null_mut())) };
        for work in chain {
            if let Verb::Bind { window, range, .. } = work.verb {
                // SAFETY: the window is alive, and only its queue pair's thread uses it. The next
                // bind names it by this field, which for type 2 is the caller's to keep.
                unsafe { (*(window.0 as *mut ibv_mw)).rkey = range.key };
            }
        }
        errno_of(status)
    }

    #[inline]
    unsafe fn post_receive(&self, queue: ReceiveQueue, chain: &[Receive]) -> Result<()> {
        let mut requests = [const { MaybeUninit::<ibv_recv_wr>::uninit() }; MAX_BATCH];
        let mut next = null_mut();
        for (request, receive) in requests[..chain.len()].iter_mut().zip(chain).rev() {
            let sg_list = element(&receive.into);
            next = request.write(ibv_recv_wr { wr_id: receive.id, next, sg_list, num_sge: 1 });
        }
        let bad = &mut null_mut();
        // SAFETY: the caller vouches for the handles and the memory; the chain outlives the call.
        errno_of(unsafe {
            match queue {
                ReceiveQueue::Shared(srq) => {
                    operate!(post_srq_recv(srq.0 as *mut ibv_srq, next, bad))
                }
                ReceiveQueue::Own(qp) => operate!(post_recv(qp.0 as *mut ibv_qp, next, bad)),
            }
        })
    }

    #[inline]
    unsafe fn poll(&self, cq: Cq, into: &mut [Completion; MAX_BATCH]) -> Result<usize> {
        let mut entries = MaybeUninit::<[ibv_wc; MAX_BATCH]>::uninit();
        let first = entries.as_mut_ptr().cast::<ibv_wc>();
        // SAFETY: the queue is alive, and there is room for as many entries as are asked for.
        let count = unsafe { operate!(poll_cq(cq.0 as *mut ibv_cq, MAX_BATCH as c_int, first)) };
        let count = usize::try_from(count).map_err(|_| io::Error::from_raw_os_error(libc::EIO))?;
        for (at, completion) in into[..count].iter_mut().enumerate() {
            // SAFETY: the provider filled this entry in. It need not write the fields that are
            // not valid, so they are read as whatever the stack held, and never relied on.
            *completion = unsafe {
                let entry = first.add(at);
                Completion {
                    id: (*entry).wr_id,
                    status: Status((*entry).status),
                    qp_number: (*entry).qp_num,
                    len: (&raw const (*entry).byte_len).read_volatile(),
                    vendor_error: (&raw const (*entry).vendor_err).read_volatile(),
                }
            };
        }
        Ok(count)
    }

    unsafe fn arm(&self, cq: Cq) -> Result<()> {
        // SAFETY: the queue is alive.
        errno_of(unsafe { operate!(req_notify_cq(cq.0 as *mut ibv_cq, 0)) })
    }

    unsafe fn clear(&self, channel: Channel) -> Result<()> {
        let channel = channel.0 as *mut ibv_comp_channel;
        let mut cq = null_mut();
        let cause = loop {
            // SAFETY: the channel is alive, and so is a queue until its event is acknowledged.
            unsafe {
                match check((self.0.ibv_get_cq_event)(channel, &mut cq, &mut null_mut())) {
                    Ok(()) => (self.0.ibv_ack_cq_events)(cq, 1),
                    Err(cause) => break cause,
                }
            }
        };
        if matches!(cause.kind(), io::ErrorKind::WouldBlock | io::ErrorKind::Interrupted) {
            return Ok(());
        }
        // The fd of a removed device is readable for ever. Putting a silent one in its place
        // also takes it out of every epoll set.
        let silent = super::event_fd()?;
        // SAFETY: replaces an fd that the channel owns, and will close in the usual way.
        unsafe { libc::dup3(silent.as_raw_fd(), (*channel).fd, libc::O_CLOEXEC) };
        Err(cause)
    }
}
