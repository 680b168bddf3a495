//! What comes out of a ring.

use super::buf::Buf;
use super::buffers::{Buffers, Part};
use super::fan_out::Tally;
use super::handles::{Connection, Offer, Request};
use super::memory::Memory;
use super::region::Region;
use crate::error::{Error, Result};
use crate::layout::Header;
use std::mem;
use std::time::Duration;

/// The end of an operation, or one event of a multishot one.
///
/// Every accepted submission gets exactly one completion with `more` unset, and it is the last.
#[derive(Debug)]
#[non_exhaustive]
pub struct Completion {
    /// As given to the operation.
    pub user_data: u64,
    /// The connection concerned, or [`Connection::NONE`].
    pub connection: Connection,
    /// Whether the operation goes on.
    pub more: bool,
    /// What happened.
    pub result: Result<Event>,
    /// The header that came from the peer, if any.
    pub header: Header,
    /// The body that came from the peer, unless it was empty or went to a destination. For a
    /// revoke, the region's buffer; for an allocation, the new one.
    pub body: Option<Buf>,
    /// The operation's own body, handed back. It is always here after success (but for a fan-out
    /// that ends before all its calls, or has one whose outcome is unknown)
    /// and after an error that is *not sent*. Otherwise a NIC or
    /// peer may still be using it, and then it goes home once they have let go.
    pub sent: Buffers,
    /// The operation's destination, handed back on the same terms.
    pub destination: Buffers,
    /// For a message, its sender's id, which holds its level. For a request, its deadline or 0.
    pub(super) id: u64,
}

impl Completion {
    /// For a `Request`, `Message` or `Offer`, how many hops lie behind it; see
    /// [`Op::within_level`](crate::Op::within_level). For anything else, 0.
    pub fn level(&self) -> u8 {
        match self.result {
            Ok(Event::Request(request)) => request.level(),
            Ok(Event::Message | Event::Offer(_)) => crate::level::of_request(self.id),
            _ => 0,
        }
    }

    /// For a `Request` whose call has a timeout: when its caller gives up, on the clock of
    /// [`Client::now`](crate::Client::now). It is late by the time that the call took to get here.
    pub fn deadline(&self) -> Option<Duration> {
        let has_one = matches!(self.result, Ok(Event::Request(_))) && self.id != 0;
        has_one.then(|| Duration::from_nanos(self.id))
    }

    /// Drops all that it owns, such as its buffers. That costs a fraction of dropping it whole.
    #[inline(always)]
    pub fn clear(&mut self) {
        if self.body.is_some() || !self.sent.is_none() || self.owns_more() {
            std::hint::cold_path();
            self.drop_parts();
        }
    }

    #[inline(always)]
    fn owns_more(&self) -> bool {
        use Event::{Done, Message, Reply, Request};
        !matches!(self.result, Ok(Done | Reply(_) | Request(_) | Message))
            || !self.destination.is_none()
    }

    #[inline(never)]
    fn drop_parts(&mut self) {
        self.body = None;
        if let Buffers::One(Part::Buf(_)) = self.sent
            && let Buffers::One(Part::Buf(buf)) = mem::take(&mut self.sent)
        {
            drop(buf);
        }
        if !self.sent.is_none() || self.owns_more() {
            (self.result, self.sent, self.destination) =
                (Ok(Event::Done), Buffers::None, Buffers::None);
        }
    }

    /// Moves it out field by field. Moved whole, its padding goes too, in pieces that stall the CPU.
    #[inline(always)]
    pub(crate) fn take(&mut self) -> Self {
        let result = mem::replace(&mut self.result, Ok(Event::Done));
        let (sent, destination) = (mem::take(&mut self.sent), mem::take(&mut self.destination));
        Self {
            result,
            body: self.body.take(),
            sent,
            destination,
            header: self.header.in_pieces(),
            ..*self
        }
    }

    /// Whether it is a reply with a short header, for a call that had no destination.
    #[inline(always)]
    pub(crate) fn is_plain_reply(&self) -> bool {
        matches!(self.result, Ok(Event::Reply(_)))
            && self.destination.is_none()
            && !self.header.view().is_long()
    }

    /// Moves such a reply out, copying only the parts that it uses.
    #[inline(always)]
    pub(crate) fn take_plain_reply(&mut self) -> Self {
        let len = if let Ok(Event::Reply(len)) = self.result { len } else { 0 };
        Self {
            user_data: self.user_data,
            connection: self.connection,
            more: false,
            result: Ok(Event::Reply(len)),
            header: self.header.short(),
            body: self.body.take(),
            sent: mem::take(&mut self.sent),
            destination: Buffers::None,
            id: 0,
        }
    }

    /// A final completion that concerns no connection and holds nothing.
    #[inline(always)]
    pub(crate) fn bare(user_data: u64, result: Result<Event>) -> Self {
        let (sent, destination) = Default::default();
        let (connection, header) = (Connection::NONE, Header::default());
        Self {
            user_data,
            connection,
            more: false,
            result,
            header,
            body: None,
            sent,
            destination,
            id: 0,
        }
    }
}

/// A blank, for [`Ring::complete_into`](crate::Ring::complete_into) to fill.
impl Default for Completion {
    #[inline(always)]
    fn default() -> Self {
        Self::bare(0, Ok(Event::Done))
    }
}

/// What an operation achieved.
#[derive(Debug)]
#[non_exhaustive]
pub enum Event {
    /// It is done.
    Done,
    /// A call was answered, with a body of this many bytes.
    Reply(usize),
    /// A peer made a call; answer with [`Op::reply`](crate::Op::reply).
    Request(Request),
    /// A peer sent a one-way message.
    Message,
    /// The word that an atomic operation found, or how many operations were cancelled.
    Value(u64),
    /// A listener is up on these addresses, with any port 0 filled in.
    Listening(String),
    /// A peer wants to connect; accept or reject it within `Config::handshake_timeout`.
    Incoming,
    /// The connection is open.
    Connected,
    /// The connection ended other than by this side's close, after all that had arrived whole was
    /// delivered. The kind is `Closed` if the peer ended it on purpose. Unless it reconnects,
    /// its handle is free, and needs no close. If it does, it does not wait for a receive, so the
    /// one-way messages that found none come later.
    Disconnected(Error),
    /// A buffer is exposed.
    Exposed(Region),
    /// Enough replicas of a fan-out have replied.
    Quorum(Tally),
    /// Memory was added.
    MemoryAdded(Memory),
    /// A large message waits to be placed or declined. The completion has its header.
    Offer(Offer),
}

/// Where a [timed](crate::Op::record_timing) operation spent its time.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Timing {
    /// From its submission until the reactor took it. Placing a request counts this as in flight.
    pub submission_ring: Duration,
    /// In the reactor, on the wire and at the peer.
    pub in_flight: Duration,
    /// From its completion until the application reaped it.
    pub completion_ring: Duration,
}
