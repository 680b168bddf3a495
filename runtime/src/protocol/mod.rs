//! One protocol over every link: framing, credits, matching, bulk transfer and keepalive.
//!
//! It does no I/O, and its clock can be a virtual one. A [`Session`] takes operations and
//! frames, writes frames to whatever `Wire` it is lent, and posts completions through the client's
//! [`Ledger`].

mod agenda;
mod buffers;
mod deadlines;
pub(crate) mod frame;
mod ledger;
mod list;
mod local;
mod ops;
mod regions;
mod room;
mod session;

pub(crate) use ledger::Ledger;
pub(crate) use ops::{Op, OpIndex, Stage};
pub(crate) use session::{Arrivals, Session, State};

/// A connection's place in its client's tables: the low 16 bits of its handle.
pub(crate) type Seat = u16;
