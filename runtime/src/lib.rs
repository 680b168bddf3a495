//! An io_uring-like shared-memory queue runtime over RDMA verbs, shared memory and TCP.
//!
//! An application [attaches](Client::attach) to a reactor, writes [operations](Op) into a
//! [`Ring`] and reads [completions](Completion) from it. The reactor owns the connections and
//! does what makes verbs hard: credits, registration, large transfers, dead peers and teardown.
//!
//! ```
//! use verbring::{Client, Config, Event, Mode, Op};
//!
//! let mut ring = Client::attach(Mode::Thread, Config::default())?.ring()?;
//! ring.submit(Op::receive())?;
//! ring.submit(Op::listen("tcp://127.0.0.1:0"))?;
//! loop {
//!     let done = ring.wait()?;
//!     match done.result? {
//!         // This client is both ends of its connection.
//!         Event::Listening(address) => ring.submit(Op::connect(&address).user_data(1))?,
//!         Event::Incoming => ring.submit(Op::accept(done.connection))?,
//!         Event::Connected if done.user_data == 1 => {
//!             let block = ring.pool().copy(&[7; 4096])?;
//!             ring.submit(Op::call(done.connection).header(b"echo").body(block))?;
//!         }
//!         Event::Request(request) => ring.submit(Op::reply(request).body(done.body))?,
//!         Event::Reply(_) => break assert_eq!(done.body.as_deref(), Some(&[7; 4096][..])),
//!         _ => {}
//!     }
//! }
//! # Ok::<(), verbring::Error>(())
//! ```

#[macro_use]
mod numbered;

mod api;
mod config;
mod control;
mod daemon;
mod error;
mod excess;
mod front;
#[cfg(any(test, fuzzing))]
#[doc(hidden)]
pub mod fuzzing;
mod host;
mod info;
mod layout;
mod level;
mod link;
mod memory;
mod mode;
mod multipath;
mod prometheus;
mod protocol;
mod reactor;
#[cfg(feature = "sim")]
pub mod sim;
mod small;
mod stats;
mod sys;
#[cfg(test)]
mod testing;
mod trust;
mod wire;

pub use api::{
    Buf, Buffers, Client, Completion, Connection, Event, Flush, MAX_REPLICAS, Memory, MemorySlice,
    Offer, Op, Part, Pool, Region, RegionHandle, Request, Rights, Ring, RingWaker, SharedBuf,
    SubmitError, Tally, Timing,
};
#[doc(no_inline)]
pub use bytes::Bytes;
pub use config::{Bulk, Config, ContextConfig, Idle, LONGEST_HEADER, MAX_HEADER, RelaxedOrdering};
pub use daemon::{Daemon, DaemonConfig};
pub use error::{Error, ErrorKind, Outcome, Result};
pub use front::blocking;
#[cfg(feature = "nonblocking")]
pub use front::nonblocking;
/// What the cargo feature `tokio` calls [`nonblocking`]. With it, `use verbring::*` hides the crate.
#[cfg(feature = "tokio")]
pub use front::nonblocking as tokio;
pub use front::{Call, HandlerResult, Reply};
pub use host::{Context, ContextHandle, Runtime};
pub use info::{BulkPath, ConnectionInfo, MAX_PATHS, PathCounters, PathInfo, PathState, Transport};
pub use layout::{Header, MAX_PARTS};
pub use link::address::stays_on_host;
pub use memory::HeapBuf;
pub use mode::Mode;
pub use stats::{ClientStats, ConnectionStats, ReactorStats, Stall, Stats, Traffic, Waiter};
pub use sys::cgroup::{MemoryLimit, memory_limit};
pub use sys::cpu::{allowed_cpus, pin_to_cpu};
pub use trust::{Secret, Tls, TlsFiles};
