//! From a connect or an accepted link to an open connection.

use super::Attachment;
use super::connection::{Dial, Phase, find};
use crate::control::{Linked, Request};
use crate::error::{Error, ErrorKind, Result};
use crate::layout::report_flags::EXPLAINED;
use crate::layout::submit_flags::RECONNECT;
use crate::layout::{Header, Kind, Opcode, Record, Report};
use crate::link::address::Address;
use crate::link::setup::NewLink;
use crate::protocol::{OpIndex, Seat, Session, State};
use std::sync::Arc;

/// Stands for the connection of a queue pair that is adopted only to be closed.
const NOBODY: u32 = u32::MAX;

impl Attachment {
    pub(super) fn connect(&mut self, index: OpIndex, now: u64) -> Result<(), ErrorKind> {
        let addresses = Address::parse_list(&self.ledger.address(index));
        if !self.member.may_dial() {
            return Err(ErrorKind::Exhausted);
        }
        if !self.member.take_seat() {
            return Err(ErrorKind::LimitReached);
        }
        let header = self.ledger.ops[index].header;
        let connection = self.seat_connection(now);
        let handle = connection.handle;
        connection.opener = Some(index);
        self.ledger.ops[index].connection = handle;
        match addresses {
            Ok(addresses) => {
                self.connection(handle as Seat).dial =
                    Some(Box::new(Dial { addresses, header, key: 0, failures: 0 }));
                self.dial(handle as Seat);
            }
            Err(error) => self.end(handle as Seat, error),
        }
        Ok(())
    }

    pub(super) fn dial(&mut self, seat: Seat) {
        let key = self.ledger.next_serial() << 16 | u64::from(seat);
        let connection = self.connection(seat);
        let Some(dial) = &mut connection.dial else { return };
        (dial.key, connection.phase) = (key, Phase::Dialling);
        let addresses = dial.addresses.clone();
        self.member.count_dial();
        self.control.send(Request::Dial { member: Arc::clone(&self.member), key, addresses });
    }

    pub(super) fn dialled(&mut self, key: u64, result: Result<(Linked, usize)>, now: u64) {
        let seat = key as Seat;
        let connection = self.seats[usize::from(seat)]
            .as_mut()
            .filter(|connection| connection.phase == Phase::Dialling);
        let dial = connection
            .and_then(|connection| connection.dial.as_mut())
            .filter(|dial| dial.key == key);
        match (dial, result) {
            (Some(dial), Ok((linked, place))) => {
                // Should this one be lost, the next attempt starts with the one after it.
                dial.addresses.rotate_left(place + 1);
                let header = dial.header;
                self.start_session(seat, linked, Some(header), now);
            }
            (Some(_), Err(error)) => self.end(seat, error),
            (None, Ok((linked, _))) => self.discard_link(linked.link),
            (None, Err(_)) => {}
        }
    }

    pub(super) fn discard_link(&mut self, link: NewLink) {
        if let NewLink::Verbs(pair) = link {
            let nic = &mut self.nics[usize::from(pair.nic)];
            nic.adopt(pair, NOBODY);
            nic.close(pair);
        }
    }

    /// `hello` is the header to greet with, if this side dialled.
    pub(super) fn start_session(
        &mut self,
        seat: Seat,
        linked: Linked,
        hello: Option<Header>,
        now: u64,
    ) {
        if let NewLink::Verbs(pair) = linked.link {
            self.nics[usize::from(pair.nic)].adopt(pair, seat.into());
        }
        let Some(connection) = &mut self.seats[usize::from(seat)] else { return };
        (connection.phase, connection.link, connection.info) =
            (Phase::Greeting, Some(linked.link), Some(linked.info));
        match Session::new(&mut self.ledger, connection.handle, hello) {
            Ok(session) => connection.session = Some(session),
            Err(error) => return self.end(seat, error),
        }
        connection.set_receiver(connection.receiver);
        self.ledger.due.push(seat);
        self.park_link(seat, now);
    }

    /// Tells the application how far the handshake has come.
    #[inline(never)]
    pub(super) fn continue_greeting(&mut self, seat: Seat) {
        let connection = self.connection(seat);
        let Some(session) =
            connection.session.as_ref().filter(|_| connection.phase == Phase::Greeting)
        else {
            return;
        };
        let (state, header, handle) = (session.state, session.greeting, connection.handle);
        match (state, connection.listener, connection.opener) {
            (State::Incoming, Some(listener), _) => match self.active_listener(listener) {
                None => self.end(seat, ErrorKind::Closed.into()),
                Some(listen) if self.ledger.ops.can_emit(listen) => {
                    self.connection(seat).listener = None;
                    self.publish_info(seat);
                    self.ledger.ops.emit(
                        listen,
                        Report { connection: handle, ..Report::of(Kind::Incoming) },
                        &header,
                    );
                }
                Some(_) => self.ledger.waiting_for_application.push(seat),
            },
            (State::Open, _, Some(opener)) => self.open(seat, opener, &header),
            _ => {}
        }
    }

    fn open(&mut self, seat: Seat, opener: OpIndex, header: &Header) {
        let is_multishot = self.ledger.ops[opener].flags & RECONNECT != 0;
        if is_multishot && !self.ledger.ops.can_emit(opener) {
            return self.ledger.waiting_for_application.push(seat);
        }
        self.publish_info(seat);
        let connection = self.connection(seat);
        (connection.phase, connection.has_opened, connection.seems_open) =
            (Phase::Open, true, true);
        match &mut connection.dial {
            Some(dial) if is_multishot => dial.failures = 0,
            _ => (connection.opener, connection.dial) = (None, None),
        }
        if is_multishot {
            self.ledger.ops.clear_deadline(opener);
            self.ledger.ops.emit(opener, Report::of(Kind::Connected), header);
        } else {
            self.ledger.ops.complete(opener, Report::of(Kind::Connected), header);
        }
        // What came with the handshake was kept back until now.
        self.connection(seat).session.iter_mut().for_each(|session| session.may_deliver = true);
        self.ledger.due.push(seat);
    }

    fn publish_info(&mut self, seat: Seat) {
        let connection = self.connection(seat);
        let (Some(session), Some(info)) = (&connection.session, &mut connection.info) else {
            return;
        };
        info.max_message = session.max_message();
        let (handle, number, info) = (connection.handle, session.number, info.clone());
        self.ledger.board.set_session(handle, number);
        self.post_record(handle, Record::Connection(info));
    }

    /// An accept or a reject.
    pub(super) fn decide(&mut self, index: OpIndex, handle: u64) -> Result<(), ErrorKind> {
        let connection = find(&mut self.seats, handle).ok_or(ErrorKind::UnknownConnection)?;
        if let Phase::Ending(error) = &connection.phase {
            return Err(error.kind());
        }
        let is_undecided =
            connection.listener.is_none() && connection.opener.is_none() && !connection.is_closing;
        let session = connection
            .session
            .as_mut()
            .filter(|session| is_undecided && session.state == State::Incoming);
        let op = &self.ledger.ops[index];
        session.ok_or(ErrorKind::InvalidInput)?.decide(op.opcode == Opcode::Accept, op.header);
        if op.opcode == Opcode::Accept {
            connection.opener = Some(index);
        } else {
            connection.is_closing = true;
            self.ledger.ops.succeed(index);
        }
        self.ledger.due.push(handle as Seat);
        Ok(())
    }

    /// A report of `error`, whose text goes on the board under `handle`.
    pub(super) fn explain(&mut self, handle: u64, kind: Kind, error: &Error) -> Report {
        self.post_record(handle, Record::Failure(error.to_string()));
        self.ledger.ops.failed += u64::from(kind == Kind::Failed);
        Report { flags: EXPLAINED, error: error.kind() as u8, value: handle, ..Report::of(kind) }
    }
}
