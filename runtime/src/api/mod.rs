//! The application's side of the rings. It knows the shared layout, and not the reactor.

mod alloc_line;
mod backlog;
mod buf;
mod buffers;
mod bytes;
mod client;
mod completion;
mod describe;
mod fan_out;
mod handles;
mod high_water;
mod memory;
mod op;
mod overflow;
mod pool;
mod pool_inner;
mod prepare;
mod reap;
mod region;
mod ring;
mod ring_state;
mod slots;
mod waker;

pub use buf::{Buf, SharedBuf};
pub use buffers::{Buffers, Part};
pub use client::Client;
pub(crate) use client::{Attached, Driver, Host};
pub use completion::{Completion, Event, Timing};
pub use fan_out::{MAX_REPLICAS, Tally};
pub use handles::{Connection, Flush, Offer, RegionHandle, Request, Rights};
pub use memory::{Memory, MemorySlice};
pub use op::{Op, SubmitError};
pub use pool::Pool;
pub use region::Region;
pub use ring::Ring;
pub use waker::RingWaker;
