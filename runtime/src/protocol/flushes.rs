//! Remote flush. It leaves once the writes before it have ended, so their bytes are in the region when
//! it arrives. That makes them visible, and the owner has only to persist them.

use super::acks::{MAX_UNANSWERED, REQUEST_LANES};
use crate::error::ErrorKind;
use crate::layout::Geometry;
use crate::memory::{MAX_MEMORIES, Mapping, MemoryId};
use std::ops::Range;
use std::sync::Arc;

/// The flushes that a peer can have under way.
pub(super) const MAX_PERSISTS: usize = MAX_UNANSWERED + REQUEST_LANES;

/// Bytes of a region that have to reach their disk, which is no work for a reactor.
pub(crate) struct Persist {
    pub memory: Arc<Mapping>,
    pub bytes: Range<usize>,
    /// Who is to hear of it: a connection, its session and the peer's operation; or
    /// `LOCAL_CONNECTION`, 0 and the index of the client's own.
    pub asker: [u64; 3],
    pub id: MemoryId,
}

/// A client's, from when they are asked for until the disk has answered. That may be after their regions
/// and connections have ended.
pub(crate) struct Persists {
    /// What the reactor has yet to hand to the control plane.
    pub unstarted: Vec<Persist>,
    /// How many more may be under way.
    left: usize,
    by_memory: [usize; MAX_MEMORIES],
}

impl Persists {
    pub(super) fn new(geometry: &Geometry) -> Self {
        let left = geometry.connections * MAX_PERSISTS + geometry.rings * geometry.slots;
        Self { unstarted: Vec::new(), left, by_memory: [0; MAX_MEMORIES] }
    }

    pub(super) fn push(&mut self, persist: Persist) -> Result<(), ErrorKind> {
        self.left = self.left.checked_sub(1).ok_or(ErrorKind::Exhausted)?;
        self.by_memory[usize::from(persist.id)] += 1;
        self.unstarted.push(persist);
        Ok(())
    }

    pub(crate) fn end(&mut self, memory: MemoryId) {
        self.left += 1;
        self.by_memory[usize::from(memory)] -= 1;
    }

    pub(crate) fn uses(&self, memory: MemoryId) -> bool {
        self.by_memory[usize::from(memory)] != 0
    }
}
