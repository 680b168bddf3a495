//! A client's listeners. Their sockets are the control plane's.

use super::Attachment;
use crate::control::{Linked, Request};
use crate::error::{Error, ErrorKind};
use crate::layout::submit_flags::GROUP;
use crate::layout::{Header, Kind, Record, Report};
use crate::link::address::Address;
use crate::protocol::{OpIndex, Seat, Stage};
use std::sync::Arc;

/// Its listen has one hold until the control plane has let go, so that the address is free by
/// the time that the listen completes.
pub(super) struct Listener {
    /// Names its record on the board, and it to the control plane.
    key: u64,
    listen: OpIndex,
    /// Whether `Listening` waits for room in the ring.
    is_untold: bool,
}

impl Attachment {
    fn listener(&mut self, key: u64) -> &mut Option<Listener> {
        let place = usize::from(key as u16) - self.seats.len();
        &mut self.listeners[place]
    }

    /// The listen that hears of a listener's peers, unless it is ending.
    pub(super) fn active_listener(&mut self, key: u64) -> Option<OpIndex> {
        self.tell_of_listeners();
        let listen = self.listener(key).as_ref().filter(|listener| listener.key == key)?.listen;
        (self.ledger.ops[listen].stage == Stage::Active).then_some(listen)
    }

    pub(super) fn listen(&mut self, listen: OpIndex) -> Result<(), ErrorKind> {
        // Places are taken in turn, so that a record outlasts its listener.
        let serial = self.ledger.next_serial();
        let count = self.listeners.len();
        let mut places = (0..count).map(|step| (serial as usize + step) % count);
        let place =
            places.find(|&place| self.listeners[place].is_none()).ok_or(ErrorKind::LimitReached)?;
        let key = serial << 16 | (self.seats.len() + place) as u64;
        self.listeners[place] = Some(Listener { key, listen, is_untold: false });
        self.ledger.ops[listen].holds = 1;
        let text = self.ledger.address(listen);
        match Address::parse_list(&text) {
            Ok(addresses) => {
                let group = (self.ledger.ops[listen].flags & GROUP != 0).then_some(text);
                self.control.send(Request::Listen {
                    member: Arc::clone(&self.member),
                    key,
                    addresses,
                    group,
                });
            }
            Err(error) => self.unlistened(key, Some(error)),
        }
        Ok(())
    }

    pub(super) fn listening(&mut self, key: u64, addresses: String) {
        self.post_record(key, Record::Listener(addresses));
        self.listener(key).iter_mut().for_each(|listener| listener.is_untold = true);
        self.tell_of_listeners();
    }

    pub(super) fn tell_of_listeners(&mut self) {
        let ops = &mut self.ledger.ops;
        for listener in self.listeners.iter_mut().flatten() {
            if listener.is_untold
                && ops[listener.listen].stage == Stage::Active
                && ops.can_emit(listener.listen)
            {
                listener.is_untold = false;
                ops.emit(
                    listener.listen,
                    Report { value: listener.key, ..Report::of(Kind::Listening) },
                    &Header::default(),
                );
            }
        }
    }

    pub(super) fn accepted(&mut self, key: u64, linked: Linked, now: u64) {
        if self.active_listener(key).is_none() {
            self.member.return_seat();
            return self.discard_link(linked.link);
        }
        let connection = self.seat_connection(now);
        connection.listener = Some(key);
        let seat = connection.handle as Seat;
        self.start_session(seat, linked, None, now);
    }

    pub(super) fn stop_listening(&mut self, listen: OpIndex, why: ErrorKind) {
        let report = self.ledger.ops.failure(listen, why);
        self.ledger.ops.complete(listen, report, &Header::default());
        if let Some(listener) =
            self.listeners.iter().flatten().find(|listener| listener.listen == listen)
        {
            self.control
                .send(Request::Unlisten { member: Arc::clone(&self.member), key: listener.key });
        }
    }

    pub(super) fn unlistened(&mut self, key: u64, error: Option<Error>) {
        let Some(Listener { listen, .. }) = self.listener(key).take() else { return };
        if self.ledger.ops[listen].stage == Stage::Active {
            let report =
                self.explain(key, Kind::Failed, &error.unwrap_or(ErrorKind::Closed.into()));
            self.ledger.ops.complete(listen, report, &Header::default());
        }
        self.ledger.ops.unhold(listen);
    }
}
