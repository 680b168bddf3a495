//! One protocol over every link: framing, credits, matching, rendezvous and keepalive.
//!
//! It does no I/O, reads no submission entry and is told the time. An [`Endpoint`] is one end of a
//! connection: it takes operations and frames, writes frames to the [`FrameWriter`] that it is
//! lent, and posts completions through its client's [`ClientState`]. It is made of:
//!
//! | Part | Job |
//! | --- | --- |
//! | `Handshake`, `Keepalive` | The connection's state, and noticing a dead peer |
//! | `Drain`, `Watchdog` | Stopping in good order, and noticing what waits in vain |
//! | `Outbox`, `backlog` | The operations that wait for the link or the peer, and their turns |
//! | `Sender`, `FragmentServer` | Messages out, and the bodies that the peer asks for |
//! | `Receiver`, `Delivery` | Messages in, and on to the application |
//! | `Transfers`, `Fetcher` | The large ones among them, and their pieces |
//! | `RxPool`, `RxArena`, `Liveness` | Room for what comes in, and who may have it |
//! | `Offers` | Large messages that wait for the application to say where they go |
//! | `Exposures`, `Initiator` | This side's regions, and operations on the peer's |

mod acks;
mod backlog;
mod bulk_turns;
mod completions;
mod deadlines;
mod delivery;
mod drain;
mod endpoint;
mod fetcher;
mod flushes;
mod fragments;
pub(crate) mod frame;
mod handshake;
mod headers;
mod inbound;
mod keepalive;
mod leftovers;
mod lender;
mod list;
mod liveness;
mod lookup;
mod memories;
mod offers;
mod one_sided;
mod ops;
mod outbox;
mod ready;
mod receiver;
mod refusals;
mod regions;
mod rx_arena;
mod rx_pool;
mod sender;
mod stalls;
mod state;
mod subscriptions;
mod transfers;
mod writer;

pub(crate) use endpoint::{Arrivals, Endpoint};
pub(crate) use flushes::{Asker, Persist};
pub(crate) use handshake::State;
pub(crate) use leftovers::Leftovers;
pub(crate) use ops::{BATCH, NewOp, Op, OpIndex, OpTable, Stage};
pub(crate) use refusals::Refusal;
pub(crate) use regions::Exposures;
pub(crate) use stalls::Stopwatch;
pub(crate) use state::ClientState;
pub(crate) use writer::FrameWriter;

/// A connection's place in its client's tables: the low 16 bits of its handle.
pub(crate) type ConnIndex = u16;

/// Names one session of a connection. A reconnecting connection has many in turn.
#[derive(Clone, Copy)]
struct SessionId {
    handle: u64,
    /// Goes into request tokens, so that they die with the session.
    number: u64,
}

impl SessionId {
    fn index(self) -> ConnIndex {
        self.handle as ConnIndex
    }
}
