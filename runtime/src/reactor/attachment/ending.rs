//! Closing connections, losing them, and connecting again.

use super::Attachment;
use super::connection::{Phase, find};
use super::links::{close_socket, flush_at_last, with_wire};
use super::parking::socket_of;
use crate::control::Request;
use crate::error::{Error, ErrorKind};
use crate::layout::{Header, Kind, Opcode, Report};
use crate::link::setup::NewLink;
use crate::protocol::{OpIndex, Seat, State};

/// The waits before connecting again double from the first to the last, each cut by up to half
/// so that a server's clients do not all return at once.
const FIRST_BACK_OFF: u64 = 10_000_000;
const LAST_BACK_OFF: u64 = 1_000_000_000;

impl Attachment {
    pub(super) fn close(&mut self, index: OpIndex, handle: u64) -> Result<(), ErrorKind> {
        let connection = find(&mut self.seats, handle).ok_or(ErrorKind::UnknownConnection)?;
        if connection.closer.is_some() {
            return Err(ErrorKind::Closed);
        }
        connection.closer = Some(index);
        self.start_grace(index);
        self.begin_close(handle as Seat);
        Ok(())
    }

    fn begin_close(&mut self, seat: Seat) {
        self.ledger.due.push(seat);
        let connection = self.connection(seat);
        let was_closing = std::mem::replace(&mut connection.is_closing, true);
        match (&mut connection.phase, &mut connection.session) {
            (Phase::Open, Some(session)) => session.close(),
            // There is nothing left to fail at.
            (Phase::Ending(error), _) if !was_closing => *error = ErrorKind::Closed.into(),
            _ => self.end(seat, ErrorKind::Closed.into()),
        }
    }

    /// Ends a connection for good, without waiting for anything.
    pub(super) fn cut(&mut self, seat: Seat, why: ErrorKind) {
        let Some(connection) = &mut self.seats[usize::from(seat)] else { return };
        connection.is_closing = true;
        if let (Some(session), Some(link)) = (&mut connection.session, &mut connection.link) {
            with_wire!(link, self.nics, |wire| session.say_goodbye(&mut self.ledger, wire));
            flush_at_last(link, &mut self.nics);
        }
        self.end(seat, why.into());
    }

    /// Closes the link and fails the transfers. [`Self::finish_ending`] does the rest.
    #[cold]
    pub(super) fn end(&mut self, seat: Seat, mut error: Error) {
        self.ledger.due.push(seat);
        let Some(connection) = &mut self.seats[usize::from(seat)] else { return };
        match (&connection.phase, &connection.dial, &connection.session) {
            (Phase::Ending(_), ..) => return,
            (Phase::Dialling, Some(dial), _) => {
                self.control
                    .send(Request::CancelDial { member: self.member.tenant.id, key: dial.key });
            }
            // After a goodbye, hanging up is the answer.
            (.., Some(session))
                if session.state == State::Parting && error.kind() == ErrorKind::PeerLost =>
            {
                error = ErrorKind::Closed.into();
            }
            _ => {}
        }
        self.hot_links.remove(seat.into());
        (connection.watched, connection.failure) = (None, None);
        match connection.link.take() {
            Some(NewLink::Verbs(pair)) => {
                self.nics[usize::from(pair.nic)].close(pair);
                connection.is_draining = true;
            }
            Some(mut link) => {
                socket_of(&link).inspect(|socket| self.poller.remove(socket));
                close_socket(&mut link);
                self.control.send(Request::Dispose(Box::new(link)));
            }
            None => {}
        }
        if let Some(session) = &mut connection.session {
            session.end(&mut self.ledger, error.kind(), !connection.is_draining);
        }
        if !matches!(error.kind(), ErrorKind::Closed | ErrorKind::Cancelled) {
            tracing::debug!(connection = connection.handle, %error, "a connection ended");
        }
        connection.phase = Phase::Ending(error);
    }

    /// Delivers what is left, tells the application, and waits for the NIC; each may take turns.
    #[cold]
    pub(super) fn finish_ending(&mut self, seat: Seat, now: u64) {
        let (Some(connection), ledger) = (&mut self.seats[usize::from(seat)], &mut self.ledger)
        else {
            return;
        };
        let Phase::Ending(error) = connection.phase.clone() else { return };
        let reconnects =
            connection.has_opened && connection.opener.is_some() && !connection.is_closing;
        if let Some(session) =
            connection.session.as_mut().filter(|_| connection.seems_open && !connection.is_closing)
        {
            _ = session.deliver(ledger);
            let has_receiver = connection.receiver.or(ledger.receiver).is_some();
            if session.has_undelivered() && (has_receiver || !reconnects) {
                return;
            }
        }
        if !self.tell_of_end(seat, &error, reconnects) {
            return self.ledger.waiting_for_application.push(seat);
        }
        let connection = self.connection(seat);
        if connection.is_draining {
            return;
        }
        if let Some(session) = connection.session.take() {
            session.dissolve(&mut self.ledger);
        }
        if reconnects { self.back_off(seat, now) } else { self.vacate(seat, &error) }
    }

    /// Returns `false` if that has to wait for room in a ring. Telling again does nothing.
    fn tell_of_end(&mut self, seat: Seat, error: &Error, reconnects: bool) -> bool {
        let any_receiver = self.ledger.receiver;
        let connection = self.connection(seat);
        let (handle, is_closing) = (connection.handle, connection.is_closing);
        let header = connection.session.as_ref().filter(|_| error.kind() == ErrorKind::Rejected);
        let header = header.map_or(Header::default(), |session| session.greeting);
        let has_own_operation = connection.receiver.or(connection.opener).is_some();
        let hearer = if reconnects {
            connection.opener
        } else {
            any_receiver.filter(|_| !has_own_operation && !is_closing)
        };
        if let Some(hearer) = hearer.filter(|_| connection.seems_open) {
            if !self.ledger.ops.can_emit(hearer) {
                return false;
            }
            let report =
                Report { connection: handle, ..self.explain(handle, Kind::Disconnected, error) };
            self.ledger.ops.emit(hearer, report, &Header::default());
        }
        let connection = self.connection(seat);
        connection.seems_open = false;
        if reconnects {
            return true;
        }
        let opener_hears = if connection.has_opened { Kind::Disconnected } else { Kind::Failed };
        let ended =
            [(connection.opener.take(), opener_hears), (connection.receiver, Kind::Disconnected)];
        connection.set_receiver(None);
        for (index, kind) in ended {
            if let Some(index) = index {
                let report = self.explain(handle, kind, error);
                self.ledger.ops.complete(index, report, &header);
            }
        }
        true
    }

    fn back_off(&mut self, seat: Seat, now: u64) {
        let scatter = self.ledger.next_serial().wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 32;
        // A simulation has to replay, and serial numbers start at random.
        let scatter = if self.clock.virtual_time.is_some() { 0 } else { scatter };
        let connection = self.connection(seat);
        let (Some(dial), Some(opener)) = (&mut connection.dial, connection.opener) else { return };
        let wait = (FIRST_BACK_OFF << dial.failures.min(16)).min(LAST_BACK_OFF);
        dial.failures += 1;
        connection.phase = Phase::BackingOff;
        self.ledger.ops.set_deadline(opener, now + wait - scatter % (wait / 2));
    }

    fn vacate(&mut self, seat: Seat, error: &Error) {
        let Some(connection) = self.seats[usize::from(seat)].take() else { return };
        let failure = self.explain(connection.handle, Kind::Disconnected, error);
        self.vacant.push_back(seat);
        self.member.return_seat();
        match connection.closer {
            Some(closer) if error.kind() == ErrorKind::Closed => self.ledger.ops.succeed(closer),
            Some(closer) => self.ledger.ops.complete(
                closer,
                Report { kind: Kind::Failed, ..failure },
                &Header::default(),
            ),
            None => {}
        }
    }

    /// For a context's shutdown: what the rings hold already counts as under way.
    pub(in crate::reactor) fn drain_and_close(&mut self, now: u64) {
        for ring in 0..self.rings.len() {
            let batches = self.segment.geometry.slots;
            self.heat_ring(ring, now);
            for _ in 0..batches {
                if !self.is_finished && self.rings[ring].submissions.is_ready() {
                    self.drain_ring(ring, now);
                }
            }
        }
        self.close_all(self.shutdown.flatten());
    }

    pub(super) fn close_all(&mut self, waiter: Option<OpIndex>) {
        self.shutdown = Some(waiter);
        waiter.inspect(|&waiter| self.start_grace(waiter));
        self.abort_where(self.ledger.ops.all(), |op| op.opcode == Opcode::Listen);
        for seat in 0..self.seats.len() {
            if self.seats[seat].is_some() {
                self.begin_close(seat as Seat);
            }
        }
    }

    pub(super) fn finish_shutdown(&mut self) {
        let is_over = self.has_no_connections() && self.listeners.iter().all(Option::is_none);
        if let Some(Some(waiter)) = self.shutdown.take_if(|waiter| is_over && waiter.is_some()) {
            self.abort_where(self.ledger.ops.all(), |op| op.opcode == Opcode::Receive);
            self.ledger.ops.succeed(waiter);
        }
    }
}
