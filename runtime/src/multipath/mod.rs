//! One session over several paths, each a link. It lies between the protocol and the links: the
//! protocol takes a [`Session`] for its link, and never hears of a path that is lost.
//!
//! | Part | Job |
//! | --- | --- |
//! | `Session` | Which path carries what, and which are given up |
//! | `Path` | One link's state, and the frames that keep it alive |
//! | `join` | Opening the session, and proving that a further path belongs to it |
//! | `SendWindow` | The protocol's frames, kept until they are acknowledged |
//! | `Offers`, `Responder` | Bytes that the peer may ask for, and sending them |
//! | `Reads`, `Requester`, `Meter` | Cutting reads into slices by each path's rate, and asking for them |
//!
//! The receiver asks for each slice on a path of its choice, and a key is good on that path alone.
//! So either side fences a path on its own, by destroying its queue pair. Like the protocol, this
//! does no I/O.

mod arrivals;
mod frame;
mod join;
mod meter;
mod offers;
mod path;
mod reads;
mod requester;
mod responder;
mod send_window;
mod session;

pub(crate) use arrivals::{Arrivals, Fault};
pub(crate) use join::{Claim, Opening, Refusal, Request};
pub(crate) use session::Session;

#[cfg(doctest)]
#[doc = include_str!("../../../docs/paths.md")]
struct Manual;
