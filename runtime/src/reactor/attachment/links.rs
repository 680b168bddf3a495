//! Moving frames between the links and their sessions.

use super::Attachment;
use super::connection::Connection;
use crate::error::Error;
use crate::link::setup::NewLink;
use crate::link::shm::ShmLink;
use crate::link::verbs::{Frames, Nic, NicEvents};
use crate::protocol::{Arrivals, Ledger, Seat, Session};
use crate::wire::Sink;

/// Evaluates `$body` with `$wire` as the link's own type, so that dispatch is static.
macro_rules! with_wire {
    ($link:expr, $nics:expr, |$wire:ident| $body:expr) => {
        match $link {
            $crate::link::setup::NewLink::Shm(link) => {
                let $wire = &mut **link;
                $body
            }
            $crate::link::setup::NewLink::Tcp(link) => {
                let $wire = &mut **link;
                $body
            }
            $crate::link::setup::NewLink::Verbs(pair) => {
                let $wire = &mut $nics[usize::from(pair.nic)].wire(*pair);
                $body
            }
        }
    };
}
pub(super) use with_wire;

/// A queue pair is closed by its NIC instead.
pub(super) fn close_socket(link: &mut NewLink) {
    match link {
        NewLink::Shm(link) => link.close(),
        NewLink::Tcp(link) => link.close(),
        NewLink::Verbs(_) => {}
    }
}

impl Attachment {
    /// Serves each connection that is due now, once, but for the first `passed_over`.
    #[inline(always)]
    pub(super) fn serve_due(&mut self, passed_over: usize, now: u64) -> bool {
        let count = self.ledger.due.len();
        if count > passed_over {
            self.serve_due_in_turn(passed_over, count, now);
        }
        count != 0
    }

    #[inline(never)]
    fn serve_due_in_turn(&mut self, passed_over: usize, count: usize, now: u64) {
        for nth in 0..count {
            match self.ledger.due.pop() {
                Some(seat) if nth < passed_over => self.ledger.due.push(seat),
                Some(seat) => self.serve(seat, now),
                None => break,
            }
        }
    }

    /// Lets a connection's session do what it can, and sends what that made.
    pub(super) fn serve(&mut self, seat: Seat, now: u64) {
        let (Some(connection), ledger) = (&mut self.seats[usize::from(seat)], &mut self.ledger)
        else {
            return;
        };
        if let Some(error) = connection.failure.take() {
            return self.end(seat, *error);
        }
        let is_open = connection.is_open();
        let (Some(session), Some(link)) = (&mut connection.session, &mut connection.link) else {
            return self.finish_ending(seat, now);
        };
        if !session.is_quiet(ledger)
            && let Err(error) = with_wire!(link, self.nics, |wire| session.advance(ledger, wire))
        {
            return self.end(seat, error);
        }
        let needs_watching = match link {
            NewLink::Shm(link) => {
                link.flush();
                link.is_blocked()
            }
            NewLink::Tcp(link) => {
                if link.flush() {
                    ledger.due.push(seat);
                }
                link.is_blocked() || connection.watched.is_some()
            }
            NewLink::Verbs(pair) => {
                self.nics[usize::from(pair.nic)].flush(*pair);
                false
            }
        };
        if needs_watching && !self.hot_links.contains(seat.into()) {
            self.park_link(seat, now);
        }
        if !is_open {
            self.continue_greeting(seat);
        }
    }

    #[inline(always)]
    pub(super) fn poll_links(&mut self, now: u64) -> bool {
        let (mut is_busy, mut nth) = (false, 0);
        while let Some(seat) = self.hot_links.get(nth) {
            nth += 1;
            let link = self.seats[seat].as_ref().and_then(|connection| connection.link.as_ref());
            if !matches!(link, Some(NewLink::Shm(link)) if !link.is_ready()) {
                is_busy |= self.poll_link(seat as Seat, now);
            }
        }
        is_busy
    }

    /// Takes what an shm or tcp link has; returns whether there was anything.
    #[inline(always)]
    pub(super) fn poll_link(&mut self, seat: Seat, now: u64) -> bool {
        let connection = self.seats[usize::from(seat)].as_deref_mut();
        let Some(Connection { session: Some(session), link: Some(link), .. }) = connection else {
            return false;
        };
        let before = session.traffic.activity();
        let outcome = match link {
            NewLink::Shm(link) => take_shm_frames(session, &mut self.ledger, link),
            NewLink::Tcp(link) => link.receive(&mut Arrivals { session, ledger: &mut self.ledger }),
            NewLink::Verbs(_) => return false,
        };
        match outcome {
            Ok(false) => return false,
            Ok(true) => {
                let has_chores = !session.is_quiet(&mut self.ledger);
                if has_chores {
                    self.ledger.due.push(seat);
                }
                // Keepalives alone do not make a connection worth polling.
                if has_chores || session.traffic.activity() != before {
                    self.heat_link(seat, now);
                }
            }
            Err(error) => self.end(seat, error),
        }
        true
    }

    #[inline(never)]
    pub(super) fn poll_nics(&mut self) -> bool {
        let mut events = Events { seats: &mut self.seats, ledger: &mut self.ledger };
        self.nics.iter_mut().fold(false, |is_busy, nic| nic.poll(&mut events) | is_busy)
    }
}

/// The NIC is busy while it reports, so what needs it is left for [`Attachment::serve`].
struct Events<'a> {
    seats: &'a mut [Option<Box<Connection>>],
    ledger: &'a mut Ledger,
}

impl Events<'_> {
    /// Returns whether the connection is still sound.
    #[inline(always)]
    fn with_session(
        &mut self,
        seat: u32,
        work: impl FnOnce(&mut Arrivals<'_>) -> Result<(), Error>,
    ) -> bool {
        let connection =
            self.seats[seat as usize].as_mut().filter(|connection| connection.failure.is_none());
        let Some(connection) = connection.filter(|connection| connection.link.is_some()) else {
            return false;
        };
        let Some(session) = &mut connection.session else { return false };
        self.ledger.due.push(seat as Seat);
        let outcome = work(&mut Arrivals { session, ledger: self.ledger });
        outcome.map_err(|error| connection.failure = Some(Box::new(error))).is_ok()
    }
}

impl NicEvents for Events<'_> {
    #[inline(always)]
    fn frames(&mut self, seat: u32, frames: &mut Frames) -> bool {
        self.with_session(seat, |arrivals| take_frames(arrivals.session, arrivals.ledger, frames))
    }

    fn heard(&mut self, seat: u32) {
        let connection = self.seats.get_mut(seat as usize).and_then(Option::as_mut);
        if let Some(session) = connection.and_then(|connection| connection.session.as_mut()) {
            session.hear_from_link();
        }
    }

    fn finished(&mut self, seat: u32, tag: u64) {
        self.with_session(seat, |arrivals| arrivals.session.finished(arrivals.ledger, tag));
    }

    fn writable(&mut self, seat: u32) {
        self.ledger.due.push(seat as Seat);
    }

    fn failed(&mut self, seat: u32, error: Error) {
        self.with_session(seat, |_| Err(error));
    }

    fn closed(&mut self, seat: u32) {
        if let Some(connection) = self.seats.get_mut(seat as usize).and_then(Option::as_mut) {
            let why = connection.unavailability();
            connection.is_draining = false;
            connection.session.iter_mut().for_each(|session| session.end(self.ledger, why, true));
            self.ledger.due.push(seat as Seat);
        }
    }
}

/// This and the next are functions of their own, so that the compiler knows that their arguments
/// do not overlap.
#[inline(never)]
pub(super) fn take_shm_frames(
    session: &mut Session,
    ledger: &mut Ledger,
    link: &mut ShmLink,
) -> Result<bool, Error> {
    link.receive(&mut Arrivals { session, ledger })
}

#[inline(never)]
fn take_frames(
    session: &mut Session,
    ledger: &mut Ledger,
    frames: &mut Frames,
) -> Result<(), Error> {
    let mut rest = *frames;
    rest.try_for_each(|frame| Arrivals { session, ledger }.frame(frame))?;
    *frames = rest;
    Ok(())
}

/// Sends what is queued on a link that is about to close.
pub(super) fn flush_at_last(link: &mut NewLink, nics: &mut [Nic]) {
    match link {
        NewLink::Shm(link) => link.flush(),
        NewLink::Tcp(link) => _ = link.flush(),
        NewLink::Verbs(pair) => nics[usize::from(pair.nic)].flush(*pair),
    }
}
