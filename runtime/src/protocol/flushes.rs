//! Remote flush. It leaves once the writes before it have ended, so their bytes are in the region when
//! it arrives. That makes them visible, and the owner has only to persist them.

use super::acks::{MAX_UNANSWERED, REQUEST_LANES};
use crate::memory::{Mapping, MemoryId};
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
