//! A connection: a handle that may outlive several links and sessions.

use super::Attachment;
use crate::error::{Error, ErrorKind};
use crate::info::ConnectionInfo;
use crate::layout::{Header, Record};
use crate::link::address::Address;
use crate::link::setup::NewLink;
use crate::protocol::{OpIndex, Seat, Session};
use rustix::event::epoll::EventFlags;

#[derive(Clone, Debug, PartialEq)]
pub(super) enum Phase {
    Dialling,
    /// The link is up, and the application has yet to hear `Connected`.
    Greeting,
    Open,
    /// The link is closed or closing, and what is left is being delivered.
    Ending(Error),
    /// Until the connect operation's timer fires.
    BackingOff,
}

/// What it takes to connect, and to connect again.
pub(super) struct Dial {
    /// Starting with the one to try first.
    pub addresses: Vec<Address>,
    pub header: Header,
    /// The control plane's name for the present attempt.
    pub key: u64,
    /// Attempts since it was last open.
    pub failures: u32,
}

pub(in crate::reactor) struct Connection {
    pub(super) handle: u64,
    pub(super) phase: Phase,
    pub(super) link: Option<NewLink>,
    pub(super) session: Option<Session>,
    pub(super) info: Option<ConnectionInfo>,
    /// What a NIC reported, until the connection is served.
    pub(super) failure: Option<Box<Error>>,
    /// What the poller watches a socket for.
    pub(super) watched: Option<EventFlags>,
    pub(super) dial: Option<Box<Dial>>,
    /// The id of the listen that has yet to hear of it.
    pub(super) listener: Option<u64>,
    /// The connect or accept, for as long as that goes on.
    pub(super) opener: Option<OpIndex>,
    pub(super) closer: Option<OpIndex>,
    pub(super) receiver: Option<OpIndex>,
    /// Whether it was ever open, and whether the application thinks that it is.
    pub(super) has_opened: bool,
    pub(super) seems_open: bool,
    /// This side has asked for its end.
    pub(super) is_closing: bool,
    /// A NIC has yet to say that the queue pair is closed.
    pub(super) is_draining: bool,
}

impl Connection {
    #[inline(always)]
    pub(super) fn is_open(&self) -> bool {
        matches!(self.phase, Phase::Open)
    }

    /// Why it takes no transfers.
    pub(super) fn unavailability(&self) -> ErrorKind {
        match &self.phase {
            // The handshake or the parting timed out, and no deadline of the transfer.
            Phase::Ending(error) if error.kind() == ErrorKind::TimedOut => ErrorKind::PeerLost,
            Phase::Ending(error) => error.kind(),
            _ if self.has_opened => ErrorKind::PeerLost,
            _ => ErrorKind::UnknownConnection,
        }
    }
}

/// A free function, so that it borrows only the seats.
#[inline(always)]
pub(super) fn find(seats: &mut [Option<Box<Connection>>], handle: u64) -> Option<&mut Connection> {
    seats
        .get_mut(usize::from(handle as Seat))?
        .as_deref_mut()
        .filter(|connection| connection.handle == handle)
}

impl Attachment {
    /// The caller has taken a seat from the member.
    pub(super) fn seat_connection(&mut self, now: u64) -> &mut Connection {
        let seat = self.vacant.pop_front().expect("the member counts the seats");
        self.start_ticking(now);
        self.seats[usize::from(seat)].insert(Box::new(Connection {
            handle: self.ledger.next_serial() << 16 | u64::from(seat),
            phase: Phase::Dialling,
            link: None,
            session: None,
            info: None,
            failure: None,
            watched: None,
            dial: None,
            listener: None,
            opener: None,
            closer: None,
            receiver: None,
            has_opened: false,
            seems_open: false,
            is_closing: false,
            is_draining: false,
        }))
    }

    /// For a seat that is known to be taken.
    pub(super) fn connection(&mut self, seat: Seat) -> &mut Connection {
        self.seats[usize::from(seat)].as_mut().expect("the seat is taken")
    }

    pub(super) fn post_record(&mut self, handle: u64, record: Record) {
        let version = self.ledger.next_serial() as u32;
        self.ledger.board.post(handle, version, record);
    }
}

impl Connection {
    pub(super) fn set_receiver(&mut self, receiver: Option<OpIndex>) {
        self.receiver = receiver;
        self.session.iter_mut().for_each(|session| session.receiver = receiver);
    }
}
