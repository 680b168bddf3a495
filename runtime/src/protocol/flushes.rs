//! Remote flush. It leaves once the writes before it have ended, so their bytes are in the region when
//! it arrives. That makes them visible, and the owner has only to persist them.

use super::ConnIndex;
use super::acks::{MAX_UNANSWERED, REQUEST_LANES};
use super::list::{Links, List};
use super::ops::OpIndex;
use crate::memory::{Mapping, MemoryId};
use std::ops::Range;
use std::sync::Arc;

/// The flushes that a peer can have under way.
pub(super) const MAX_PERSISTS: usize = MAX_UNANSWERED + REQUEST_LANES;

/// Each connection's writes that have not ended, and the flushes that wait behind those, in order.
pub(super) struct WriteOrder {
    lists: Box<[List]>,
    links: Links,
}

impl WriteOrder {
    pub(super) const BYTES_EACH: usize = 8;

    pub(super) fn new(ops: usize, connections: usize) -> Self {
        Self { lists: vec![List::default(); connections].into(), links: Links::new(ops) }
    }

    pub(super) fn push(&mut self, conn: ConnIndex, index: OpIndex) {
        self.lists[usize::from(conn)].push(&mut self.links, index);
    }

    pub(super) fn remove(&mut self, conn: ConnIndex, index: OpIndex) {
        self.lists[usize::from(conn)].remove(&mut self.links, index);
    }

    pub(super) fn first(&self, conn: ConnIndex) -> Option<OpIndex> {
        self.lists[usize::from(conn)].front()
    }
}

/// Bytes of a region that have to reach their disk, which is no work for a reactor.
pub(crate) struct Persist {
    pub memory: Arc<Mapping>,
    pub bytes: Range<usize>,
    /// Who is to hear of it: a connection, its session and the peer's operation; or
    /// `LOCAL_CONNECTION`, 0 and the index of the client's own.
    pub asker: [u64; 3],
    pub id: MemoryId,
}
