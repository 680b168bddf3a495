//! Working down an address list until one answers.

use super::mail::{ControlEvent, Linked, Member};
use super::plane::Plane;
use crate::error::{Error, ErrorKind, Result};
use crate::info::Transport;
use crate::link::address::Address;
use crate::link::setup::{Target, Ticket};
use crate::sys::NEVER;
use std::collections::VecDeque;
use std::sync::Arc;

/// Distinct fallbacks that are remembered, so that each is logged once.
const MAX_LOGGED: usize = 64;
/// Dials started in one step. Each takes a good part of a millisecond, and answers and busy
/// reactors' wake-ups wait for the step to end.
const DIAL_BATCH: usize = 16;

pub(super) struct Dial {
    pub member: Arc<Member>,
    pub key: u64,
    pub due: u64,
    addresses: Vec<Address>,
    /// The address that is being tried, once names are looked up.
    trying: Option<usize>,
    untried: VecDeque<(usize, Result<Target>)>,
    failures: Vec<Error>,
}

impl Dial {
    fn transport(&self) -> Option<Transport> {
        self.trying.map(|place| self.addresses[place].transport)
    }

    fn failed(&mut self, error: Error) {
        let error = error.about(&self.addresses[self.trying.unwrap_or(0)]);
        if !self.failures.contains(&error) {
            self.failures.push(error);
        }
    }

    fn reasons(&self) -> String {
        self.failures.iter().map(Error::to_string).collect::<Vec<_>>().join(" | ")
    }

    fn give_up(self) {
        let kind = self.failures.last().map_or(ErrorKind::Unreachable, Error::kind);
        self.member.tell(ControlEvent::Dialled {
            key: self.key,
            result: Err(Error::new(kind, self.reasons())),
        });
    }
}

impl Plane {
    pub(super) fn dial(&mut self, member: Arc<Member>, key: u64, addresses: Vec<Address>) {
        member.take_up_dial();
        let ticket = self.new_ticket();
        let started = self.lookups.start(ticket, &addresses, &self.control.requests);
        let due = self.start_handshake(&member);
        let dial = Dial {
            member,
            key,
            due,
            addresses,
            trying: None,
            untried: VecDeque::new(),
            failures: Vec::new(),
        };
        self.dials.insert(ticket, dial);
        if let Err(error) = started {
            self.dial_failed(ticket, error);
        }
    }

    pub(super) fn dial_resolved(&mut self, ticket: Ticket, targets: Vec<Result<Vec<Target>>>) {
        let Some(dial) = self.dials.get_mut(&ticket) else { return };
        for (place, found) in targets.into_iter().enumerate() {
            match found {
                Ok(targets) => {
                    dial.untried.extend(targets.into_iter().map(|target| (place, Ok(target))))
                }
                Err(error) => dial.untried.push_back((place, Err(error))),
            }
        }
        // Waiting behind other dials is not the server's silence.
        dial.due = NEVER;
        self.ready_dials.insert(ticket);
    }

    pub(super) fn start_ready_dials(&mut self) {
        for _ in 0..DIAL_BATCH {
            let ready = self.ready_dials.pop_first();
            let Some(dial) = ready.and_then(|ticket| self.dials.remove(&ticket)) else { return };
            self.try_next(dial);
        }
    }

    fn try_next(&mut self, mut dial: Dial) {
        while let Some((place, target)) = dial.untried.pop_front() {
            dial.trying = Some(place);
            dial.due = self.start_handshake(&dial.member);
            let (ticket, transport) = (self.new_ticket(), dial.addresses[place].transport);
            match target.and_then(|target| {
                self.connector(transport)?.dial(ticket, &target, &dial.member.params)
            }) {
                Ok(()) => return drop(self.dials.insert(ticket, dial)),
                Err(error) => dial.failed(error),
            }
        }
        dial.give_up();
    }

    pub(super) fn dial_succeeded(&mut self, ticket: Ticket, mut linked: Linked) {
        let Some(dial) = self.dials.remove(&ticket) else { return };
        let place = dial.trying.unwrap_or(0);
        linked.info.peer = dial.addresses[place].to_string();
        if place > 0 {
            let reasons = dial.reasons();
            if self.logged.len() < MAX_LOGGED && !self.logged.contains(&reasons) {
                tracing::warn!("connected to {} instead of {reasons}", linked.info.peer);
                self.logged.push(reasons.clone());
            }
            linked.info.passed_over = reasons;
        }
        dial.member.tell(ControlEvent::Dialled { key: dial.key, result: Ok((linked, place)) });
    }

    pub(super) fn dial_failed(&mut self, ticket: Ticket, error: Error) {
        if let Some(mut dial) = self.dials.remove(&ticket) {
            dial.failed(error);
            self.try_next(dial);
        }
    }

    pub(super) fn cancel_dials(&mut self, is_cancelled: impl Fn(&Dial) -> bool) {
        for (ticket, transport) in self.dials_where(is_cancelled) {
            self.dials.remove(&ticket);
            self.ready_dials.remove(&ticket);
            transport.inspect(|&transport| self.forget(transport, ticket));
        }
    }

    pub(super) fn expire_dials(&mut self, now: u64) {
        for (ticket, transport) in self.dials_where(|dial| dial.due <= now) {
            transport.inspect(|&transport| self.forget(transport, ticket));
            let detail = "no answer in time; check the server, or raise `handshake_timeout`";
            self.dial_failed(ticket, Error::new(ErrorKind::TimedOut, detail));
        }
    }

    fn dials_where(&self, test: impl Fn(&Dial) -> bool) -> Vec<(Ticket, Option<Transport>)> {
        let found = self.dials.iter().filter(|(_, dial)| test(dial));
        found.map(|(&ticket, dial)| (ticket, dial.transport())).collect()
    }
}
