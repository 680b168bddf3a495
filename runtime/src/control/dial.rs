//! Working down an address list until one answers.

use super::mail::{ControlEvent, Linked, Manner, Member};
use super::plane::Plane;
use crate::error::{Error, ErrorKind};
use crate::info::Transport;
use crate::link::address::{Address, Found};
use crate::link::setup::{Refusal, Route, Target, Ticket};
use crate::sys::{NEVER, nanos};
use crate::trust::Tls;
use std::collections::VecDeque;
use std::ops::RangeInclusive;
use std::sync::Arc;

/// Distinct fallbacks that are remembered, so that each is logged once. Then all are forgotten.
const MAX_LOGGED: usize = 1024;
/// Dials started in one step. Each takes a good part of a millisecond, and answers and busy
/// reactors' wake-ups wait for the step to end.
const DIAL_BATCH: usize = 16;

pub(super) struct Dial {
    pub member: Arc<Member>,
    pub key: u64,
    pub due: u64,
    manner: Manner,
    /// The list, and then any of it that get a second, longer try.
    addresses: Vec<Address>,
    listed: usize,
    /// How many of them have been reached. A name is looked up only then.
    reached: usize,
    /// `None` while it waits for a name, or for its turn.
    trying: Option<Target>,
    /// Whether that, and those that follow, have only `path_timeout` to answer.
    is_hasty: bool,
    /// What else the last one reached stands for.
    untried: VecDeque<Target>,
    failures: Vec<Error>,
    /// Whether one of them was over a secret or TLS, which says more than that another is down.
    was_denied: bool,
}

impl Dial {
    fn address(&self) -> &Address {
        &self.addresses[self.reached - 1]
    }

    /// Whether the targets have others that are as good, so that a silent one is left until last.
    fn has_equals(&self) -> bool {
        let are_paths = self.manner == Manner::Opening && self.listed > 1;
        self.reached <= self.listed && (are_paths || self.untried.len() > 1)
    }

    fn route(&self) -> Route {
        let source = self.address().source.or(self.member.params.config.source_address);
        let affinity = if let Manner::Joining(affinity) = self.manner { affinity } else { 0 };
        Route { source, affinity }
    }

    fn transport(&self) -> Option<Transport> {
        self.trying.as_ref().map(|_| self.address().transport)
    }

    fn found(&mut self, found: &Found) {
        let targets = found.clone().and_then(|found| self.address().targets(&found));
        match targets.and_then(|targets| self.member.may_use(self.address()).map(|()| targets)) {
            Ok(targets) => {
                self.untried = targets.into();
                self.is_hasty = self.has_equals();
            }
            Err(error) => self.failed(error),
        }
    }

    fn failed(&mut self, mut error: Error) {
        let is_again = |it: &Address| it.rank == self.address().rank;
        if self.is_hasty
            && error.kind() == ErrorKind::TimedOut
            && !self.addresses[self.listed..].iter().any(is_again)
        {
            self.addresses.push(self.address().clone());
        }
        let config = &self.member.params.config;
        self.was_denied |= match config.secret.is_some() || config.tls.is_some() {
            true => error.kind() == ErrorKind::PermissionDenied,
            false => [Refusal::SecretNeeded, Refusal::TlsNeeded].map(Error::from).contains(&error),
        };
        let is_local = matches!(self.trying, Some(Target::Socket(to)) if to.ip().is_loopback());
        if is_local && error == ErrorKind::Refused.into() {
            // A container's loopback is easily taken for the host's.
            let detail = "nobody is listening there, in this network namespace; start the server";
            error = Error::new(ErrorKind::Refused, detail);
        }
        let error = match (self.trying.take(), self.address()) {
            (Some(Target::Socket(socket)), address) if address.host().is_some() => {
                error.about(format_args!("{address} ({})", socket.ip()))
            }
            (_, address) => error.about(address),
        };
        self.failures.push(error);
    }

    /// Connecting again starts after the address that was lost, and so passes earlier ones over.
    fn note_skipped(&mut self) {
        let skipped = self.addresses[self.reached.min(self.listed)..self.listed].iter();
        let skipped = skipped.filter(|address| address.rank < self.address().rank);
        let why = Error::new(ErrorKind::PeerLost, "tried last, since a connection was lost");
        let skipped: Vec<_> = skipped.map(|address| why.clone().about(address)).collect();
        self.failures.splice(..0, skipped);
    }

    fn reasons(&self) -> String {
        self.failures.iter().map(Error::to_string).collect::<Vec<_>>().join(" | ")
    }

    fn give_up(self) {
        // An address that this host can never use must not end the wait for one that is just down.
        let kinds = || self.failures.iter().rev().map(Error::kind);
        let kind = kinds().find(|kind| kind.may_pass()).or_else(|| kinds().next());
        let kind = kind.unwrap_or(ErrorKind::Unreachable);
        let kind = if self.was_denied { ErrorKind::PermissionDenied } else { kind };
        self.member.tell(ControlEvent::Dialled {
            key: self.key,
            result: Err(Error::new(kind, self.reasons())),
        });
    }
}

impl Plane {
    pub(super) fn dial(
        &mut self,
        member: Arc<Member>,
        key: u64,
        addresses: Vec<Address>,
        manner: Manner,
    ) {
        member.take_up_dial();
        if let Err(error) = member.check_tls(&addresses, Tls::check_dials) {
            return member.tell(ControlEvent::Dialled { key, result: Err(error) });
        }
        let ticket = self.new_ticket();
        let (untried, failures) = (VecDeque::new(), Vec::new());
        // Waiting behind other dials is not the server's silence, so nothing is due yet.
        let dial = Dial {
            member,
            key,
            due: NEVER,
            manner,
            listed: addresses.len(),
            addresses,
            reached: 0,
            trying: None,
            is_hasty: false,
            untried,
            failures,
            was_denied: false,
        };
        self.keep_dial(ticket, dial);
        self.ready_dials.insert(ticket);
    }

    pub(super) fn dial_resolved(&mut self, ticket: Ticket, found: &Found) {
        let Some(dial) = self.dials.get_mut(&ticket) else { return };
        dial.found(found);
        dial.due = NEVER;
        self.ready_dials.insert(ticket);
    }

    pub(super) fn start_ready_dials(&mut self) {
        for _ in 0..DIAL_BATCH {
            let ready = self.ready_dials.pop_first();
            let Some(dial) = ready.and_then(|ticket| self.take_dial(ticket)) else { return };
            self.try_next(dial);
        }
    }

    fn try_next(&mut self, mut dial: Dial) {
        loop {
            let ticket = self.new_ticket();
            let config = &dial.member.params.config;
            let most = if dial.is_hasty && !dial.untried.is_empty() {
                config.effective_path_timeout()
            } else {
                config.handshake_timeout
            };
            dial.due = self.start_handshake(nanos(most.min(config.handshake_timeout)));
            if let Some(target) = dial.untried.pop_front() {
                let connector = self.connector(dial.address().transport);
                let (host, route) = (dial.address().host(), dial.route());
                let started = connector.and_then(|connector| {
                    connector.dial(ticket, &target, host, route, &dial.member.params)
                });
                dial.trying = Some(target);
                match started {
                    Ok(()) => return self.keep_dial(ticket, dial),
                    Err(error) => dial.failed(error),
                }
            } else if dial.reached == dial.addresses.len() {
                return dial.give_up();
            } else {
                (dial.reached, dial.is_hasty) = (dial.reached + 1, false);
                if let Some(name) = dial.address().host() {
                    self.lookups.start(ticket, dial.member.params.id, name);
                    return self.keep_dial(ticket, dial);
                }
                dial.found(&Ok(Vec::new()));
            }
        }
    }

    pub(super) fn dial_succeeded(&mut self, ticket: Ticket, mut linked: Linked) {
        let Some(mut dial) = self.take_dial(ticket) else { return };
        let is_reached = |address: &Address| address.rank == dial.address().rank;
        let place = dial.addresses.iter().position(is_reached).expect("it is in the list");
        linked.info.peer = dial.address().to_string();
        dial.member.note_secret(&mut linked);
        // Its own first, hasty try.
        let own = format!("{}: ", linked.info.peer);
        dial.failures.retain(|failure| !failure.to_string().starts_with(&own));
        dial.note_skipped();
        if !dial.failures.is_empty() {
            let reasons = dial.reasons();
            if self.logged.len() == MAX_LOGGED {
                self.logged.clear();
            }
            if self.logged.insert(reasons.clone()) {
                tracing::warn!("connected to {} instead of {reasons}", linked.info.peer);
            }
            linked.info.passed_over = reasons;
        }
        dial.member.tell(ControlEvent::Dialled { key: dial.key, result: Ok((linked, place)) });
    }

    pub(super) fn dial_failed(&mut self, ticket: Ticket, error: Error) {
        if let Some(mut dial) = self.take_dial(ticket) {
            dial.failed(error);
            self.try_next(dial);
        }
    }

    fn keep_dial(&mut self, ticket: Ticket, dial: Dial) {
        self.dial_tickets.insert((dial.member.params.id, dial.key), ticket);
        self.dials.insert(ticket, dial);
    }

    fn take_dial(&mut self, ticket: Ticket) -> Option<Dial> {
        let dial = self.dials.remove(&ticket)?;
        self.dial_tickets.remove(&(dial.member.params.id, dial.key));
        Some(dial)
    }

    pub(super) fn cancel_dials(&mut self, member: u64, keys: RangeInclusive<u64>) {
        let found = self.dial_tickets.range((member, *keys.start())..=(member, *keys.end()));
        for ticket in Vec::from_iter(found.map(|(_, &ticket)| ticket)) {
            let transport = self.take_dial(ticket).and_then(|dial| dial.transport());
            self.ready_dials.remove(&ticket);
            self.lookups.cancel(ticket);
            if let Some(transport) = transport {
                self.forget(transport, ticket);
            }
        }
    }

    pub(super) fn expire_dials(&mut self, now: u64) {
        let due = self.dials.iter().filter(|(_, dial)| dial.due <= now);
        for (ticket, transport) in Vec::from_iter(due.map(|(&ticket, it)| (ticket, it.transport())))
        {
            let detail = if let Some(transport) = transport {
                self.forget(transport, ticket);
                if self.dials[&ticket].is_hasty {
                    "no answer in time; check the server, or raise `path_timeout`, and `grace` to \
                     four times that"
                } else {
                    "no answer in time; check the server, or raise `handshake_timeout`"
                }
            } else {
                self.lookups.cancel(ticket);
                "the name was not found in time, and only 64 are looked up at once; check the name \
                 server, or give an IP address"
            };
            self.dial_failed(ticket, Error::new(ErrorKind::TimedOut, detail));
        }
    }
}
