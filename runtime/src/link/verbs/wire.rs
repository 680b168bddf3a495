//! The sending side of one connection: frames into packets, offers, READs and WRITEs.

use super::credits::{Header, Packet};
use super::device::{Local, Verb};
use super::fence::Fence;
use super::queue_pair::{Entry, QueuePair, Tag};
use super::send::{Sender, Signal};
use crate::error::{ErrorKind, Result};
use crate::memory::{MemoryId, POOL, Run, Span};
use crate::wire::{Access, HEAD, Head, MAX_SMALL, Progress, Remote, Wire, write_head};

const HEADER: usize = size_of::<Header>();

/// A WRITE this long is reported as soon as it ends, so that the next can start.
const LONG_TRANSFER: usize = 32 << 10;

/// mlx5 refuses to bind more, which would end the connection.
const LONGEST_WINDOW: u32 = 1 << 31;

pub(crate) struct VerbsWire<'a> {
    pub(super) pair: &'a mut QueuePair,
    pub(super) sender: &'a mut Sender,
}

impl VerbsWire<'_> {
    /// Posts all that is queued, and a credit update if one is due and nothing else carries it.
    #[inline]
    pub(super) fn flush(&mut self) {
        if self.pair.fence == Fence::Ajar {
            self.pair.fence = Fence::Down;
        }
        if self.pair.fault.is_none() {
            if self.pair.withdrawals.is_some() {
                self.invalidate();
            }
            self.seal(Packet::Frames);
            if self.pair.credits.update_due() {
                self.send_empty(Packet::Update);
            }
        }
        self.sender.post();
    }

    /// Queues a packet without frames, if it can be done now.
    pub(super) fn send_empty(&mut self, packet: Packet) {
        if self.pair.packet.is_none() && self.open(0) {
            self.seal(packet);
        }
    }

    /// Makes sure that a completion will say when everything posted so far has arrived.
    pub(super) fn mark_end(&mut self) {
        if self.pair.send_queue.unsignalled > 0 && self.pair.slots() > 0 {
            self.sender.push(self.pair, Verb::Marker, Entry::Nothing, Signal::Now);
            self.sender.post();
        }
    }

    /// Ends the packet being filled, and starts one with `room` bytes for frames. A packet gets
    /// its credit, slot and buffer here, so a peer that grants nothing holds nothing.
    fn next_packet(&mut self, room: usize) -> bool {
        if self.pair.fault.is_some() || (self.pair.packet.is_some() && self.gives_way()) {
            return false;
        }
        let has_credit = self.pair.credits.ask(self.pair.packet.is_some());
        self.seal(Packet::Frames);
        self.pair.blocked |= !has_credit;
        has_credit && self.open(room)
    }

    #[inline]
    fn open(&mut self, room: usize) -> bool {
        let can_post = self.pair.slots() > 0 && self.pair.fault.is_none();
        let Some((index, limit)) =
            can_post.then(|| self.sender.take(self.pair, HEADER + room)).flatten()
        else {
            self.pair.blocked = true;
            return false;
        };
        self.pair.packet = Some(index);
        self.pair.room = self.sender.buffer(index).span.take(limit & !7).skip(HEADER);
        true
    }

    #[inline]
    pub(super) fn seal(&mut self, packet: Packet) {
        let Some(index) = self.pair.packet.take() else { return };
        let buffer = self.sender.buffer(index).span;
        let end = std::mem::replace(&mut self.pair.room, Span::EMPTY);
        let len = end.as_ptr().addr() - buffer.as_ptr().addr();
        if len == HEADER && packet == Packet::Frames {
            // Its only reservation lapsed.
            return self.sender.put_back(index);
        }
        buffer.store(0, &self.pair.credits.stamp(packet));
        self.sender.push_packet(self.pair, index, len as u32);
    }

    fn invalidate(&mut self) {
        while self.pair.slots() > 0 {
            let Some((window, key, tag)) = self.sender.windows.next_withdrawal(self.pair) else {
                return;
            };
            let entry = Entry::Invalidate { window, tag: Tag(tag) };
            self.sender.push(self.pair, Verb::Invalidate { key }, entry, Signal::WithChain);
        }
        self.pair.blocked = true;
    }

    fn has_slot_for_bulk(&self) -> bool {
        self.pair.slots() > self.pair.send_queue.quarter() && self.pair.fault.is_none()
    }

    fn bind(&mut self, span: Span, access: Access, is_region: bool) -> Option<Remote> {
        let memory = self.sender.keys.get(span.memory()).filter(|_| self.pair.terms.offers)?;
        let len = u32::try_from(span.len()).ok().filter(|&len| len <= LONGEST_WINDOW)?;
        let mut range = Remote { address: span.as_ptr() as u64, key: 0, len };
        if let Some(key) =
            self.sender.keys.pool_key().filter(|_| span.memory() == POOL && !access.write)
        {
            return Some(Remote { key, ..range });
        }
        // A region may use the slots that are kept for frames: without a window it would be copied for life.
        let has_slot = match is_region {
            true => self.pair.slots() > 0 && self.pair.fault.is_none(),
            false => self.has_slot_for_bulk(),
        };
        if !memory.takes_windows || !has_slot || !self.passes_fence(true) {
            return None;
        }
        // The packet being filled joins the chain later, so the bind comes before its frames.
        let (window, key) = self.sender.windows.take(self.pair, is_region)?;
        range.key = key;
        let bind = Verb::Bind { window, region: memory.region, range, access };
        self.sender.push(self.pair, bind, Entry::Bind, Signal::Eventually);
        Some(range)
    }

    /// Queues a READ or WRITE of `memory`, behind the frames before it unless it is fenced.
    fn transfer(
        &mut self,
        memory: Span,
        key: Option<u32>,
        entry: Entry,
        verb: impl FnOnce(Local) -> Verb,
    ) -> Result<Progress> {
        let key = key.ok_or(ErrorKind::InvalidInput)?;
        if memory.len() == 0 {
            return Ok(Progress::Done);
        }
        let is_read = matches!(entry, Entry::Read { .. });
        if !self.has_slot_for_bulk() || is_read && self.pair.reads >= self.pair.terms.read_depth {
            self.pair.blocked = true;
            return Ok(Progress::Full);
        }
        let has_to_wait = if is_read { !self.passes_fence(false) } else { self.gives_way() };
        if has_to_wait {
            return Ok(Progress::Full);
        }
        if !(is_read && self.pair.terms.needs_fence) {
            self.seal(Packet::Frames);
        }
        self.pair.reads += u8::from(is_read);
        let local = Local { address: memory.as_ptr() as u64, len: memory.len() as u32, key };
        // On cxgb4 a later completion does not prove that an unsignalled READ is over.
        let is_urgent = is_read || memory.len() >= LONG_TRANSFER;
        let signal = if is_urgent { Signal::Now } else { Signal::WithChain };
        self.sender.push(self.pair, verb(local), entry, signal);
        Ok(Progress::Pending)
    }
}

impl Wire for VerbsWire<'_> {
    #[inline]
    fn reserve(&mut self, len: usize) -> Option<Run> {
        (self.pair.room.len() >= len || self.next_packet(len)).then(|| self.pair.room.into())
    }

    #[inline]
    fn commit(&mut self, len: usize) {
        self.pair.room = self.pair.room.skip(len);
    }

    /// The frame ends its packet. It is whole words, so that no padding has to follow it.
    fn lend_body(&mut self, head: Head, body: Span, tag: u64) -> Option<usize> {
        let memory = self.sender.keys.get(body.memory()).filter(|_| self.pair.terms.gathers)?;
        let len =
            Some(body.len().min(MAX_SMALL) & !7).filter(|&len| len > self.pair.inline as usize)?;
        // The body takes no room here, but it does in the peer's buffer.
        let Some(room) = (!self.gives_way()).then(|| self.reserve(HEAD + len)).flatten() else {
            return Some(0);
        };
        let room = room.span();
        write_head(room, [head[0] | (HEAD + len) as u64, head[1]]);
        if len < body.len() {
            // So that this packet tells the peer, if the next will find no credit.
            self.pair.credits.ask(true);
        }
        let index = self.pair.packet.take().expect("the room is in a packet");
        self.pair.room = Span::EMPTY;
        let buffer = self.sender.buffer(index).span;
        buffer.store(0, &self.pair.credits.stamp(Packet::Frames));
        let filled = room.as_ptr().addr() + HEAD - buffer.as_ptr().addr();
        let body = Local { address: body.as_ptr() as u64, len: len as u32, key: memory.source_key };
        self.sender.push_gather(self.pair, (index, filled as u32), body, Tag(tag));
        Some(len)
    }

    fn offer(&mut self, span: Span, access: Access) -> Option<Remote> {
        self.bind(span, access, false)
    }

    fn offer_region(&mut self, span: Span, access: Access) -> Option<Remote> {
        if self.pair.slots() == 0 {
            // Its grant then has no room either, and is tried again.
            self.seal(Packet::Frames);
        }
        self.pair.awaits_windows = false;
        self.bind(span, access, true)
    }

    fn will_offer_region(&mut self) -> bool {
        self.pair.awaits_windows
    }

    fn withdraw(&mut self, offer: Remote, tag: u64) -> Progress {
        if self.sender.windows.withdraw(self.pair, offer.key, tag) {
            Progress::Pending
        } else {
            Progress::Done
        }
    }

    fn can_read_into(&mut self, memory: MemoryId) -> bool {
        self.pair.terms.read_depth > 0
            && self.sender.keys.get(memory).is_some_and(|it| it.sink_key.is_some())
    }

    fn can_write_from(&mut self, memory: MemoryId) -> bool {
        self.sender.keys.get(memory).is_some()
    }

    fn max_piece(&mut self) -> usize {
        self.pair.terms.max_piece as usize
    }

    fn read(&mut self, from: Remote, into: Span, tag: u64) -> Result<Progress> {
        let key = self.sender.keys.get(into.memory()).and_then(|memory| memory.sink_key);
        self.transfer(into, key, Entry::Read { tag: Tag(tag) }, |into| Verb::Read { from, into })
    }

    fn write(&mut self, from: Span, into: Remote, tag: u64) -> Result<Progress> {
        let key = self.sender.keys.get(from.memory()).map(|memory| memory.source_key);
        self.transfer(from, key, Entry::Write { tag: Tag(tag) }, |from| Verb::Write { from, into })
    }
}
