//! What an application and its reactor share: where everything lies, and the queues in it.
//!
//! No pointer, lock or allocator state lives here. The reactor copies each word out once, checks
//! the copy, and keeps its own cursors in private memory.

mod board;
mod entry;
mod geometry;
mod queue;
mod release;

pub(crate) use board::{Board, Record};
pub use entry::Header;
pub(crate) use entry::{
    Extent, Kind, LOCAL_CONNECTION, Opcode, Report, Submission, report_flags, rights, submit_flags,
};
pub use geometry::MAX_PARTS;
pub(crate) use geometry::{
    EVENTS, Geometry, MAX_ADDRESS, MAX_LISTENERS, RESERVED_FOR_CONTROL, RESERVED_FOR_REPLIES,
    SMALL_PAGES, Segment,
};
pub(crate) use queue::{Consumer, Producer, Unstamped};
pub(crate) use release::{Release, ReleaseReader, ReleaseWriter};

#[cfg(test)]
mod tests;
