//! What all of a [`Nic`](super::Nic)'s queue pairs share for sending: buffers, windows, and the
//! chain of work requests that is being built.

use super::budget::{BUFFER, SEND_BUFFERS};
use super::device::{DataPath, Local, MAX_BATCH, Qp, Queues, Verb, Work};
use super::fence::Fence;
use super::memory::Keys;
use super::queue_pair::{Buffer, Entry, Fault, QueuePair, Tag, WorkId};
use super::windows::Windows;
use super::{DeviceEvents, QpIndex};
use std::collections::VecDeque;
use std::sync::Arc;

pub(super) const BYTES_A_BUFFER: usize = size_of::<Buffer>() + size_of::<u16>();

/// The most buffers that one pair's packets in flight may hold.
const QUOTA: usize = 32;

/// Buffers that only inline packets may use. Those give theirs back when they are posted, so
/// small frames still get out when unreachable peers hold all the others.
const FOR_INLINE: usize = 2;

/// When the completion of a work request has to be seen.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Signal {
    /// Only to free its slot, some time.
    Eventually,
    /// With the end of its chain at the latest.
    WithChain,
    Now,
}

pub(super) struct Sender {
    path: DataPath,
    buffers: Vec<Buffer>,
    /// The last one freed is used first, while it is still in the cache.
    free: Vec<u16>,
    /// How many pairs can each count on one buffer, and how many hold any. Those of a peer that has
    /// died come back only after seconds.
    floors: usize,
    holders: usize,
    /// Pairs that wait their turn for a buffer.
    queue: VecDeque<QpIndex>,
    /// Whether any were invited by the last poll, and may not have come yet.
    invitations: bool,

    chain: Vec<Work>,
    chain_of: (QpIndex, Qp),
    signal_chain: bool,
    /// The buffers of the chain's inline packets.
    copied: Vec<u16>,
    /// Pairs on which a post has failed, until they are told.
    pub broken: Vec<(QpIndex, Fault)>,

    pub windows: Windows,
    pub keys: Arc<Keys>,
}

impl Sender {
    pub(super) fn new(path: DataPath, keys: Arc<Keys>, qp_indexes: usize) -> Self {
        Self {
            path,
            buffers: Vec::with_capacity(SEND_BUFFERS + qp_indexes),
            free: Vec::with_capacity(SEND_BUFFERS + qp_indexes),
            floors: 0,
            holders: 0,
            queue: VecDeque::with_capacity(qp_indexes),
            invitations: false,
            chain: Vec::with_capacity(MAX_BATCH),
            chain_of: (0, Qp(0)),
            signal_chain: false,
            copied: Vec::with_capacity(MAX_BATCH),
            broken: Vec::new(),
            windows: Windows::default(),
            keys,
        }
    }

    pub(super) fn add(&mut self, buffers: Vec<Buffer>, floors: usize) {
        self.floors = floors;
        for buffer in buffers {
            self.free.push(self.buffers.len() as u16);
            self.buffers.push(buffer);
        }
    }

    #[inline]
    pub(super) fn buffer(&self, index: u16) -> Buffer {
        self.buffers[usize::from(index)]
    }

    /// A buffer for a packet of at least `len` bytes, and how much of it may be filled.
    /// No pair holds more than it leaves free beside the floors, and none overtakes those that wait.
    #[inline]
    pub(super) fn take(&mut self, pair: &mut QueuePair, len: usize) -> Option<(u16, usize)> {
        let kept =
            if pair.buffers_held == 0 { 0 } else { self.floors.saturating_sub(self.holders) };
        let plenty = self.free.len().saturating_sub(FOR_INLINE + kept).min(QUOTA);
        let its_turn = std::mem::take(&mut pair.invited) || !self.is_contended();
        let limit = if its_turn && usize::from(pair.buffers_held) < plenty {
            BUFFER
        } else {
            pair.inline as usize
        };
        if len <= limit
            && let Some(index) = self.free.pop()
        {
            return Some((index, limit.min(BUFFER)));
        }
        // A pair with buffers in flight hears of their completion anyway.
        if pair.buffers_held == 0 {
            self.enqueue(pair);
        }
        None
    }

    /// Has a later poll invite the pair to send.
    pub(super) fn enqueue(&mut self, pair: &mut QueuePair) {
        if !std::mem::replace(&mut pair.queued_for_buffer, true) {
            self.queue.push_back(pair.qp_index);
        }
    }

    pub(super) fn put_back(&mut self, index: u16) {
        self.free.push(index);
    }

    #[inline]
    pub(super) fn is_contended(&self) -> bool {
        self.invitations || !self.queue.is_empty()
    }

    /// Offers the free buffers to the pairs that have waited longest; returns whether it did.
    pub(super) fn invite(
        &mut self,
        pairs: &mut [Option<Box<QueuePair>>],
        events: &mut dyn DeviceEvents,
    ) -> bool {
        let count = self.free.len().saturating_sub(FOR_INLINE).min(self.queue.len());
        for qp_index in self.queue.drain(..count) {
            let Some(pair) = &mut pairs[usize::from(qp_index)] else { continue };
            (pair.queued_for_buffer, pair.invited) = (false, true);
            if let Some(connection) = pair.open_connection() {
                events.writable(connection);
            }
        }
        self.invitations = count > 0;
        self.invitations
    }

    /// Adds a request to the chain. The pair must have a slot for it.
    #[inline]
    pub(super) fn push(&mut self, pair: &mut QueuePair, verb: Verb, entry: Entry, signal: Signal) {
        if self.chain_of.0 != pair.qp_index || self.chain.len() == MAX_BATCH {
            self.post();
        }
        let send_queue = &mut pair.send_queue;
        let signalled = signal == Signal::Now
            || send_queue.unsignalled + 1 >= send_queue.quarter()
            || pair.terms.needs_fence;
        send_queue.unsignalled = if signalled { 0 } else { send_queue.unsignalled + 1 };
        self.signal_chain = !signalled && (self.signal_chain || signal == Signal::WithChain);
        let slot = send_queue.push(entry);
        self.chain_of = (pair.qp_index, pair.qp);
        self.chain.push(Work { id: pair.work_id(WorkId::SEND, slot), signalled, verb });
    }

    /// Adds the first `len` bytes of a buffer to the chain, as a SEND.
    #[inline]
    pub(super) fn push_packet(&mut self, pair: &mut QueuePair, index: u16, len: u32) {
        let mut from = self.buffer(index).local();
        from.len = len;
        let inline = len <= pair.inline;
        let (entry, signal) = if inline {
            (Entry::Nothing, Signal::Eventually)
        } else {
            (Entry::Buffer(index), Signal::WithChain)
        };
        self.push(pair, Verb::Send { from, inline }, entry, signal);
        if inline {
            self.copied.push(index);
        } else {
            self.hold(pair);
        }
    }

    /// As [`Self::push_packet`], with `body` behind those bytes. `tag` is reported when it is over.
    pub(super) fn push_gather(
        &mut self,
        pair: &mut QueuePair,
        (buffer, len): (u16, u32),
        body: Local,
        tag: Tag,
    ) {
        let from = [Local { len, ..self.buffer(buffer).local() }, body];
        self.push(pair, Verb::Gather { from }, Entry::Gather { buffer, tag }, Signal::WithChain);
        self.hold(pair);
    }

    #[inline]
    fn hold(&mut self, pair: &mut QueuePair) {
        self.holders += usize::from(pair.buffers_held == 0);
        pair.buffers_held += 1;
    }

    #[inline]
    fn let_go(&mut self, pair: &mut QueuePair, buffer: u16) {
        self.free.push(buffer);
        pair.buffers_held -= 1;
        self.holders -= usize::from(pair.buffers_held == 0);
    }

    /// Posts the chain, if there is one: one doorbell.
    #[inline]
    pub(super) fn post(&mut self) {
        let Some(last) = self.chain.last_mut() else { return };
        last.signalled |= std::mem::take(&mut self.signal_chain);
        let (qp_index, qp) = self.chain_of;
        // After a failed post nobody knows what was sent, so nothing may follow it.
        if self.broken.iter().all(|broken| broken.0 != qp_index) {
            // SAFETY: a pair's chain is posted before the pair is handed over to be destroyed,
            // and its send queue holds all memory that the requests name.
            if let Err(cause) = unsafe { self.path.post_send(qp, &self.chain) } {
                self.broken.push((qp_index, Fault::post(&cause)));
            }
        }
        self.chain.clear();
        while let Some(index) = self.copied.pop() {
            self.free.push(index);
        }
    }

    /// Frees what the requests up to `slot` held, now that it has succeeded.
    #[inline]
    pub(super) fn completed(
        &mut self,
        pair: &mut QueuePair,
        slot: u32,
        events: &mut dyn DeviceEvents,
    ) {
        let listener = pair.open_connection();
        if let Some((Tag(tag), connection)) = pair.unproven_read.take().zip(listener) {
            events.finished(connection, tag);
        }
        while let Some(entry) = pair.send_queue.pop_through(slot) {
            let Tag(tag) = match entry {
                Entry::Nothing | Entry::Bind => continue,
                Entry::Buffer(index) => {
                    self.let_go(pair, index);
                    continue;
                }
                Entry::Gather { buffer, tag } => {
                    self.let_go(pair, buffer);
                    tag
                }
                Entry::Read { tag } => {
                    pair.reads -= 1;
                    if pair.terms.needs_fence {
                        self.await_proof(pair, tag);
                        break;
                    }
                    tag
                }
                Entry::Write { tag } => tag,
                Entry::Invalidate { window, tag } => {
                    self.windows.invalidated(pair, window);
                    tag
                }
            };
            if let Some(connection) = listener {
                events.finished(connection, tag);
            }
        }
        if pair.fence == Fence::Closed {
            if !pair.send_queue.is_empty() {
                return;
            }
            (pair.fence, pair.blocked) = (Fence::Ajar, true);
        }
        if std::mem::take(&mut pair.blocked)
            && let Some(connection) = listener
        {
            events.writable(connection);
        }
    }

    /// For a READ that has just completed. Every request is signalled, so it is the last that did.
    #[cold]
    fn await_proof(&mut self, pair: &mut QueuePair, tag: Tag) {
        pair.unproven_read = Some(tag);
        if pair.send_queue.is_empty() && pair.open_connection().is_some() && pair.fault.is_none() {
            self.push(pair, Verb::Marker, Entry::Nothing, Signal::Now);
            self.post();
        }
    }

    /// Takes back the buffers of a pair that has been destroyed.
    pub(super) fn reclaim(&mut self, pair: &mut QueuePair) {
        self.free.extend(pair.packet.take());
        while let Some(entry) = pair.send_queue.pop() {
            if let Entry::Buffer(index) | Entry::Gather { buffer: index, .. } = entry {
                self.let_go(pair, index);
            }
        }
        self.queue.retain(|&qp_index| qp_index != pair.qp_index);
    }
}
