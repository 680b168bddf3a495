//! What an application and its reactor share: where everything lies, and the queues in it.
//!
//! No pointer, lock or allocator state lives here. The reactor copies each word out once, checks
//! the copy, and keeps its own cursors in private memory.

mod entry;
mod geometry;
mod header;
mod info_table;
mod queue;
mod release;

#[cfg(any(test, fuzzing))]
pub(crate) use entry::LONG_HEADER;
pub(crate) use entry::{
    Cqe, Extent, Kind, LOCAL_CONNECTION, Opcode, Sqe, SqeHead, close_modes, cqe_flags, cqe_word,
    rights, sqe_flags, sqe_word,
};
pub use geometry::MAX_PARTS;
pub(crate) use geometry::{
    EVENT_REPORTS, EVENTS, Geometry, LASTING, MAX_ADDRESS, MAX_LISTENERS, RESERVED,
    RESERVED_FOR_LEVEL, RESERVED_FOR_REPLIES, SMALL_PAGES, Segment, TABLES_LEN,
};
pub use header::Header;
pub(crate) use header::HeaderView;
pub(crate) use info_table::{InfoTable, Record};
pub(crate) use queue::{Consumer, Producer, Unstamped};
pub(crate) use release::{Release, ReleaseReader, ReleaseWriter};

#[cfg(test)]
mod tests;
