//! The bytes that the peer may ask for, on any path, and which paths are still reading them.

use crate::info::MAX_PATHS;
use crate::memory::Span;
use crate::wire::{Progress, Remote};

/// Beside those of regions. A body that finds none travels among the protocol's frames.
const FOR_MESSAGES: usize = 128;

/// A key is a generation above this many bits of index.
const INDEX_BITS: u32 = 13;

#[derive(Clone, Copy)]
struct Offer {
    key: u32,
    /// `None` once it is withdrawn.
    bytes: Option<Span>,
    /// How many holds each path has on them. A send queue bounds that.
    uses: [u8; MAX_PATHS],
    /// What to report once nothing does.
    tag: u64,
}

pub(super) struct Offers {
    table: Box<[Offer]>,
    /// Those for messages, and those for regions.
    free: [Vec<u16>; 2],
    /// The tags of withdrawals that are over.
    pub finished: Vec<u64>,
}

pub(super) fn index(key: u32) -> usize {
    (key % (1 << INDEX_BITS)) as usize
}

pub(super) fn is_region(key: u32) -> bool {
    index(key) >= FOR_MESSAGES
}

impl Offers {
    pub(super) const BYTES_EACH: usize = size_of::<Offer>() + size_of::<u16>() + size_of::<u64>();

    pub(super) const fn count(max_regions: usize) -> usize {
        FOR_MESSAGES + max_regions
    }

    pub(super) fn new(len: usize) -> Self {
        let blank = |key| Offer { key, bytes: None, uses: [0; MAX_PATHS], tag: 0 };
        Self {
            table: (0..len as u32).map(blank).collect(),
            free: [0..FOR_MESSAGES as u16, FOR_MESSAGES as u16..len as u16]
                .map(|it| it.rev().collect()),
            finished: Vec::with_capacity(len),
        }
    }

    pub(super) fn insert(&mut self, bytes: Span, is_region: bool) -> Option<Remote> {
        let len = bytes.len().try_into().ok()?;
        let free = &mut self.free[usize::from(is_region)];
        let offer = &mut self.table[usize::from(free.pop()?)];
        (offer.key, offer.bytes) = (offer.key.wrapping_add(1 << INDEX_BITS), Some(bytes));
        Some(Remote { address: 0, key: offer.key, len })
    }

    /// For a key that the peer chose.
    pub(super) fn whole(&self, key: u32) -> Option<Span> {
        self.table.get(index(key)).filter(|offer| offer.key == key)?.bytes
    }

    pub(super) fn is_withdrawn(&self, key: u32) -> bool {
        self.table[index(key)].bytes.is_none()
    }

    pub(super) fn withdraw(&mut self, key: u32, tag: u64) -> Progress {
        let offer = &mut self.table[index(key)];
        (offer.bytes, offer.tag) = (None, tag);
        if offer.uses != [0; MAX_PATHS] {
            return Progress::Pending;
        }
        self.release(key);
        Progress::Done
    }

    fn release(&mut self, key: u32) {
        self.free[usize::from(is_region(key))].push(index(key) as u16);
    }

    pub(super) fn hold(&mut self, key: u32, path: usize) {
        self.table[index(key)].uses[path] += 1;
    }

    pub(super) fn unhold(&mut self, key: u32, path: usize) {
        let offer = &mut self.table[index(key)];
        offer.uses[path] -= 1;
        if offer.bytes.is_none() && offer.uses == [0; MAX_PATHS] {
            self.finished.push(offer.tag);
            self.release(key);
        }
    }

    /// A path's link reads nothing any more.
    pub(super) fn fenced(&mut self, path: usize) {
        for at in 0..self.table.len() {
            let Offer { key, uses, .. } = self.table[at];
            (0..uses[path]).for_each(|_| self.unhold(key, path));
        }
    }
}
