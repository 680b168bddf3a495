//! Shared memory with safe surfaces: sealed mappings, spans and words of them, and a page
//! allocator.

mod backing;
mod heap;
mod hints;
mod mapping;
mod pages;
mod prefetch;
#[cfg(fuzzing)]
pub(crate) mod recycled;
mod shared_bytes;
mod sleep;
mod span;
mod streaming;
mod watch;
mod words;

pub(crate) use backing::{FdKind, LostWrites};
pub use heap::HeapBuf;
pub(crate) use heap::{PostponedDrops, Retained};
pub(crate) use hints::{HintSlot, Hints, MAX_HINTS, Notifier};
pub(crate) use mapping::{Mapping, Placement};
pub(crate) use pages::{Arena, Pages, STRIDE};
pub(crate) use prefetch::{prefetch_for_read, prefetch_for_write, warm};
pub(crate) use shared_bytes::SharedBytes;
pub(crate) use sleep::{SleepFlag, Sleeper};
pub(crate) use span::{Run, Span};
pub(crate) use streaming::copy_for_peer;
pub(crate) use watch::Watch;
pub(crate) use words::{Word, Words};

/// The unit of allocation, and the alignment that `O_DIRECT` asks for.
pub(crate) const PAGE: usize = 4096;

/// Names one of a client's mappings: its pool, or memory that it added.
pub(crate) type MemoryId = u8;

/// The client's own pool.
pub(crate) const POOL: MemoryId = 0;

/// Anywhere in the process, by its address. Only a reactor in the client's own process takes it.
pub(crate) const HEAP: MemoryId = 254;

/// Mappings that one client can have, the pool included: one bit each of a `u64`.
pub(crate) const MAX_MEMORIES: usize = 64;

/// The largest memory that a client can add.
pub(crate) const MAX_ADDED: usize = 1 << 44;

#[cfg(test)]
mod tests;
