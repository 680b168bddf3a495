//! Remote flush. It leaves once the writes before it have ended, so their bytes are in the region when
//! it arrives. That makes them visible, and the owner has only to persist them.

use super::acks::{MAX_UNANSWERED, REQUEST_LANES};
use super::ops::OpIndex;
use crate::error::ErrorKind;
use crate::layout::Geometry;
use crate::memory::{Mapping, MemoryId, Span};
use slab::Slab;
use std::ops::Range;
use std::sync::Arc;

/// The flushes that a peer can have under way.
pub(super) const MAX_PERSISTS: usize = MAX_UNANSWERED + REQUEST_LANES;

/// Who is to hear of a flush.
#[derive(Clone, Copy)]
pub(crate) enum Asker {
    /// The client's own operation.
    Local(OpIndex),
    /// The peer's operation `id`, in a session of a connection.
    Peer { handle: u64, session: u64, id: u64 },
}

/// Bytes of a region that have to reach their disk, which is no work for a reactor.
pub(crate) struct Persist {
    pub memory: Arc<Mapping>,
    pub bytes: Range<usize>,
    /// For [`Persists::end`].
    pub key: u64,
}

/// A client's, from when they are asked for until the disk has answered. That may be after their regions
/// and connections have ended.
pub(crate) struct Persists {
    /// What the reactor has yet to hand to the control plane.
    pub unstarted: Vec<Persist>,
    under_way: Slab<(Asker, MemoryId)>,
    limit: usize,
}

impl Persists {
    pub(super) fn new(geometry: &Geometry) -> Self {
        let limit = geometry.connections * MAX_PERSISTS + geometry.rings * geometry.slots;
        Self { unstarted: Vec::new(), under_way: Slab::new(), limit }
    }

    /// `span` lies in `memory`.
    pub(super) fn push(
        &mut self,
        asker: Asker,
        memory: Arc<Mapping>,
        span: Span,
    ) -> Result<(), ErrorKind> {
        if self.under_way.len() == self.limit {
            return Err(ErrorKind::Exhausted);
        }
        let start = span.as_ptr().addr() - memory.as_ptr().addr();
        let key = self.under_way.insert((asker, span.memory())) as u64;
        self.unstarted.push(Persist { memory, bytes: start..start + span.len(), key });
        Ok(())
    }

    pub(crate) fn end(&mut self, key: u64) -> Asker {
        self.under_way.remove(key as usize).0
    }

    pub(crate) fn uses(&self, memory: MemoryId) -> bool {
        self.under_way.iter().any(|(_, &(_, its))| its == memory)
    }
}
