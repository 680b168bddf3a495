//! What is on its way in, or has arrived and waits for the application.

use super::frame::{FrameKind, Rts};
use super::headers::Headers;
use super::list::Links;
use super::memories::Buffers;
use super::ops::OpIndex;
use super::rx_pool::Backing;
use crate::error::ErrorKind;
use crate::layout::HeaderView;
use crate::level;
use crate::wire::MAX_SMALL;
use std::ops::{Index, IndexMut};

/// Where an inbound body goes.
#[derive(Clone, Copy)]
pub(super) enum Target {
    /// It has none, or no room yet.
    None,
    /// A buffer of the receive side, by its first page.
    Pages(u32),
    /// The owner's destination or region, which this holds.
    Owner(Buffers),
    /// The destination of a `Place`, which this holds.
    Placed(OpIndex),
}

/// A message from the peer, or a read of its region (as `PullRegion`).
#[derive(Clone, Copy)]
pub(super) struct Inbound {
    pub(super) kind: FrameKind,
    pub(super) backing: Backing,
    /// A call's id; for a read, the offset in the region.
    pub(super) id: u64,
    /// When its caller gives up; 0 for never.
    pub(super) deadline: u64,
    /// For a read, `transfer` is the region's handle.
    pub(super) source: Rts,
    pub(super) target: Target,
    /// The call or read that it is for, or the exposure that it writes to.
    pub(super) owner: Option<OpIndex>,
    pub(super) asked: usize,
    pub(super) landed: usize,
    /// Reads that the NIC has not finished.
    pub(super) reading: u32,
    /// When it came to the fetcher.
    pub(super) turn: u32,
    pub(super) owes_answer: bool,
    pub(super) is_fetching: bool,
    /// Whether it is among the `Offers`.
    pub(super) is_on_offer: bool,
    /// Its name from when the application is shown it as an offer, or 0.
    pub(super) offer: u64,
    /// Whether it has asked for room in vain.
    pub(super) was_refused: bool,
    /// The ticks that it has been landing for, as far as they matter.
    pub(super) ticks: u8,
    /// Why it was given up; it stays until the NIC has finished with it.
    pub(super) dropped: Option<ErrorKind>,
}

impl Inbound {
    pub(super) fn new(kind: FrameKind, backing: Backing, id: u64, source: Rts) -> Self {
        Self {
            kind,
            backing,
            id,
            deadline: 0,
            source,
            target: Target::None,
            owner: None,
            asked: 0,
            landed: 0,
            reading: 0,
            turn: 0,
            owes_answer: kind != FrameKind::PullRegion,
            is_fetching: false,
            is_on_offer: false,
            offer: 0,
            was_refused: false,
            ticks: 0,
            dropped: None,
        }
    }

    pub(super) fn is_whole(&self) -> bool {
        self.landed == self.source.len
    }

    /// Counts bytes that have come; returns whether nothing more will be written for it.
    pub(super) fn land(&mut self, len: usize) -> bool {
        self.landed += len;
        if self.dropped.is_some() { self.reading == 0 } else { self.is_whole() }
    }

    /// Whether it has been landing for a whole tick.
    pub(super) fn is_slow(&self) -> bool {
        self.ticks == 2
    }

    /// Returns whether that makes it slow.
    pub(super) fn count_tick(&mut self) -> bool {
        let was_slow = self.is_slow();
        self.ticks += u8::from(!was_slow);
        self.is_slow() != was_slow
    }

    pub(super) fn level(&self) -> u8 {
        match self.kind {
            FrameKind::Reply => level::of_reply(self.id, self.source.transfer),
            _ => level::of_request(self.id),
        }
    }

    /// Whether this side asked for it.
    pub(super) fn is_reply(&self) -> bool {
        matches!(self.kind, FrameKind::Reply | FrameKind::PullRegion)
    }

    pub(super) fn is_one_way(&self) -> bool {
        matches!(self.kind, FrameKind::Send | FrameKind::SendWithReceipt)
    }

    /// Whether it has yet to go to a receive.
    pub(super) fn is_parked(&self) -> bool {
        (self.kind == FrameKind::Call || self.is_one_way()) && self.offer == 0
    }

    /// Whether it is large, and nothing has been found for its body yet.
    pub(super) fn can_be_offered(&self) -> bool {
        self.source.len > MAX_SMALL && matches!(self.target, Target::None)
    }

    pub(super) fn placer(&self) -> Option<OpIndex> {
        if let Target::Placed(op) = self.target { Some(op) } else { None }
    }

    pub(super) fn page(&self) -> Option<u32> {
        match self.target {
            Target::Pages(page) => Some(page),
            _ => None,
        }
    }
}

/// A record for each [`Backing`] that there can be.
pub(super) struct InboundTable {
    /// It is filled only as far as it is needed, within the room that it was made with.
    records: Vec<Inbound>,
    pub(super) headers: Headers,
    free: Vec<u32>,
    /// For the list of a `Delivery`.
    pub(super) order: Links,
    /// For the lists of a `Fetcher`, and of `Offers`.
    pub(super) stage: Links,
}

impl InboundTable {
    pub(super) const BYTES_EACH: usize = size_of::<Inbound>() + 24;

    pub(super) fn new(len: usize, max_header: usize) -> Self {
        Self {
            records: Vec::with_capacity(len),
            headers: Headers::new(len, max_header),
            free: Vec::with_capacity(len),
            order: Links::new(len),
            stage: Links::new(len),
        }
    }

    pub(super) fn insert(&mut self, inbound: Inbound, header: HeaderView<'_>) -> u32 {
        let index = self.free.pop().unwrap_or(self.records.len() as u32);
        match self.records.get_mut(index as usize) {
            Some(record) => *record = inbound,
            None => self.records.push(inbound),
        }
        self.headers.set(index, header);
        index
    }

    /// The record can be read until the next `insert`.
    pub(super) fn remove(&mut self, index: u32) {
        self.free.push(index);
    }
}

impl Index<u32> for InboundTable {
    type Output = Inbound;

    fn index(&self, index: u32) -> &Inbound {
        &self.records[index as usize]
    }
}

impl IndexMut<u32> for InboundTable {
    fn index_mut(&mut self, index: u32) -> &mut Inbound {
        &mut self.records[index as usize]
    }
}
