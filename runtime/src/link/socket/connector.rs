//! The listeners and unfinished handshakes of one link, and how long a stranger is put up with.

use super::handshake::{Handshake, Side};
use super::{ActsFor, Greeted, Listening, SocketLink, Stream};
use crate::config::Config;
use crate::error::{Error, ErrorKind, Result};
use crate::link::setup::{
    ClientParams, Connector, FIRST_CONN_REQUEST, Policy, Refusal, Route, Setup, Target, Ticket,
};
use crate::sys::interfaces::ScopeWatch;
use crate::sys::{ParentFd, Poller};
use crate::trust::{Nonce, Tls};
use rustix::event::epoll::EventFlags;
use rustix::io::Errno;
use rustix::net::{self, Shutdown, SocketFlags};
use std::collections::{BTreeMap, BTreeSet};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::Duration;

/// Sockets that have connected and not yet greeted. Further ones wait in the kernel's backlog.
const MAX_STRANGERS: usize = 256;
/// How long they get to greet.
const PATIENCE: u64 = 10_000_000_000;
/// While others wait behind them, how long they get to greet or to claim a secret: at first, and
/// once one has run out of that time. So a full backlog drains in five seconds.
const CROWDED_PATIENCE: u64 = 1_000_000_000;
const BESIEGED_PATIENCE: u64 = 250_000_000;
/// How long listeners rest when they are crowded, or out of fds.
const REST: u64 = 10_000_000;
/// How often the log says that accepting fails.
const LOG_EVERY: u64 = 10_000_000_000;
/// Sockets accepted in one step. A shm stranger brings up to three more fds with its greeting.
const ACCEPT_BATCH: usize = 16;
const FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);

struct Pending<D> {
    handshake: Handshake<D>,
    /// What the poller watches its socket for.
    watched: EventFlags,
    /// For a stranger: its listener, and when it came.
    origin: Option<(Ticket, u64)>,
}

pub(crate) struct SocketConnector<L: SocketLink> {
    link: L,
    poller: Poller,
    listeners: BTreeMap<Ticket, (Listening, Arc<Policy>)>,
    dials: BTreeMap<Ticket, Box<Pending<L::Dialled>>>,
    /// Oldest first.
    strangers: BTreeMap<Ticket, Box<Pending<L::Dialled>>>,
    /// The nonces of those that have claimed a secret.
    claims: BTreeSet<Nonce>,
    conn_requests: BTreeMap<Ticket, Greeted>,
    accepted: Vec<Setup>,
    next_conn_request: Ticket,
    resting_until: Option<u64>,
    /// Whether that rest is for want of places for strangers, and so ends early once there are some.
    is_crowded: bool,
    besieged_until: u64,
    quiet_until: u64,
}

impl<L: SocketLink> SocketConnector<L> {
    pub(crate) fn new(link: L) -> Result<Self> {
        Ok(Self {
            link,
            poller: Poller::new()?,
            listeners: BTreeMap::new(),
            dials: BTreeMap::new(),
            strangers: BTreeMap::new(),
            claims: BTreeSet::new(),
            conn_requests: BTreeMap::new(),
            accepted: Vec::new(),
            next_conn_request: FIRST_CONN_REQUEST,
            resting_until: None,
            is_crowded: false,
            besieged_until: 0,
            quiet_until: 0,
        })
    }

    fn pending(&mut self, ticket: Ticket) -> &mut BTreeMap<Ticket, Box<Pending<L::Dialled>>> {
        if ticket < FIRST_CONN_REQUEST { &mut self.dials } else { &mut self.strangers }
    }

    fn track(&mut self, ticket: Ticket, mut pending: Box<Pending<L::Dialled>>) -> Result<()> {
        let flags = pending.handshake.flush();
        let socket = &pending.handshake.stream.socket;
        match std::mem::replace(&mut pending.watched, flags) {
            before if before.is_empty() => self.poller.add_for(socket, ticket, flags)?,
            before if before != flags => self.poller.watch(socket, ticket, flags)?,
            _ => {}
        }
        self.claims.extend(pending.handshake.claimed());
        self.pending(ticket).insert(ticket, pending);
        Ok(())
    }

    fn untrack(&mut self, ticket: Ticket) -> Option<Box<Pending<L::Dialled>>> {
        let pending = self.pending(ticket).remove(&ticket)?;
        pending.handshake.claimed().map(|nonce| self.claims.remove(&nonce));
        Some(pending)
    }

    /// Returns whether there is room for one more stranger, if need be in the place of a slow one.
    fn make_room(&mut self, now: u64, events: &mut Vec<Setup>) -> bool {
        if self.strangers.len() < MAX_STRANGERS {
            return true;
        }
        let patience = if now < self.besieged_until { BESIEGED_PATIENCE } else { CROWDED_PATIENCE };
        let oldest = self.strangers.iter().find(|(_, it)| it.handshake.claimed().is_none());
        let is_slow = |it: &Pending<_>| it.origin.is_some_and(|(_, since)| since + patience <= now);
        let Some((&ticket, slow)) = oldest.filter(|(_, it)| is_slow(it)) else { return false };
        let peer = self.link.describe(slow.handshake.stream.socket.as_fd());
        let detail = "it was slow to greet while others waited; have fewer peers connect at once";
        events.push(Setup::Denied { peer, error: Error::new(ErrorKind::LimitReached, detail) });
        self.forget(ticket);
        self.besieged_until = now + CROWDED_PATIENCE;
        true
    }

    fn let_in(&mut self, listener: Ticket, now: u64, events: &mut Vec<Setup>) {
        for _ in 0..ACCEPT_BATCH {
            let has_room = self.make_room(now, events);
            let (listening, policy) = &self.listeners[&listener];
            match has_room.then(|| ParentFd::open(|| net::accept_with(listening, FLAGS))) {
                Some(Ok(socket)) => {
                    let Ok(tls) = policy.tls.as_ref().map(Tls::accept).transpose() else {
                        continue;
                    };
                    let stream = Stream { socket, tls: tls.map(Box::new) };
                    let handshake = Handshake::accept::<L>(stream, Arc::clone(policy));
                    let origin = Some((listener, now));
                    let pending = Pending { handshake, watched: EventFlags::empty(), origin };
                    self.next_conn_request += 1;
                    // Its first words have usually come by now.
                    events.extend(self.advance(self.next_conn_request, Box::new(pending)));
                }
                Some(Err(Errno::AGAIN | Errno::INTR | Errno::CONNABORTED)) => return,
                outcome => {
                    if let Some(Err(cause)) = outcome {
                        self.warn_of_waiting(now, &Error::system("accept", cause));
                    }
                    self.listeners
                        .values()
                        .for_each(|(listening, _)| self.poller.remove(listening));
                    (self.resting_until, self.is_crowded) = (Some(now + REST), !has_room);
                    return;
                }
            }
        }
    }

    fn advance(&mut self, ticket: Ticket, mut pending: Box<Pending<L::Dialled>>) -> Option<Setup> {
        let is_claimed = |nonce| self.claims.contains(&nonce);
        let Some(outcome) = pending.handshake.advance(&mut self.link, is_claimed).transpose()
        else {
            return self.track(ticket, pending).err().map(|error| Setup::Failed { ticket, error });
        };
        let socket = pending.handshake.stream.socket.as_fd();
        if !pending.watched.is_empty() {
            self.poller.remove(socket);
        }
        match (outcome, pending.origin) {
            (Ok(acts_for), Some((listener, _))) => {
                self.conn_requests.insert(ticket, pending.handshake.finish(acts_for).0);
                Some(Setup::ConnRequest {
                    listener,
                    conn_request: ticket,
                    affinity: L::affinity(acts_for),
                })
            }
            (Err(error), Some(_)) => {
                use ErrorKind::{LimitReached, PermissionDenied, VersionMismatch};
                let is_logged =
                    matches!(error.kind(), PermissionDenied | VersionMismatch | LimitReached);
                let peer = is_logged.then(|| self.link.describe(socket))?;
                pending.handshake.stream.refuse_for_fds(&error);
                Some(Setup::Denied { peer, error })
            }
            (outcome, None) => {
                let up = outcome.and_then(|it| self.finish_dial(ticket, pending.handshake, it));
                Some(up.unwrap_or_else(|error| Setup::Failed { ticket, error }))
            }
        }
    }

    fn warn_of_waiting(&mut self, now: u64, error: &Error) {
        if now >= self.quiet_until {
            self.quiet_until = now + LOG_EVERY;
            tracing::warn!("peers are kept waiting: {error}");
        }
    }

    fn finish_dial(
        &mut self,
        ticket: Ticket,
        handshake: Handshake<L::Dialled>,
        acts_for: ActsFor,
    ) -> Result<Setup> {
        let (peer, Side::Dialler(client, Some(dialled))) = handshake.finish(acts_for) else {
            return Err(ErrorKind::Protocol.into());
        };
        let (link, info) = self.link.finish(peer, dialled, &client)?;
        Ok(Setup::Up { ticket, link, info })
    }

    /// Returns when the next stranger's time is up.
    fn turn_away_silent(&mut self, now: u64) -> Option<u64> {
        loop {
            let (&ticket, oldest) = self.strangers.first_key_value()?;
            let due = oldest.origin?.1 + PATIENCE;
            if due > now {
                return Some(due);
            }
            self.forget(ticket);
        }
    }
}

impl<L: SocketLink> Connector for SocketConnector<L> {
    fn fd(&self) -> Option<BorrowedFd<'_>> {
        Some(self.poller.as_fd())
    }

    fn listen(&mut self, ticket: Ticket, target: &Target, config: &Config) -> Result<Target> {
        let (socket, bound) = self.link.listen(target)?;
        self.poller.add(&socket, ticket)?;
        socket.scope.iter().try_for_each(|scope| self.poller.add(scope, ticket))?;
        self.listeners.insert(ticket, (socket, Arc::new(Policy::of(config))));
        Ok(bound)
    }

    fn dial(
        &mut self,
        ticket: Ticket,
        target: &Target,
        host: Option<&str>,
        route: Route,
        client: &Arc<ClientParams>,
    ) -> Result<()> {
        let start = |tls: &Tls| match (host, target) {
            (Some(host), _) => tls.dial(host),
            (None, Target::Socket(address)) => tls.dial(&address.ip().to_string()),
            (None, Target::Name(_)) => Err(Error::from(ErrorKind::InvalidInput)),
        };
        let tls = client.config.tls.as_ref().map(start).transpose()?.map(Box::new);
        let socket = self.link.connect(target, route)?;
        let is_connected = net::getpeername(&socket).is_ok();
        let mut handshake = Handshake::dial(Stream { socket, tls }, Arc::clone(client), route);
        // Speak at once if possible: a crowded listener does not wait for a long batch of dials.
        if is_connected {
            handshake.advance(&mut self.link, |_| false)?;
        }
        let pending = Pending { handshake, watched: EventFlags::empty(), origin: None };
        self.track(ticket, Box::new(pending))
    }

    fn accept(&mut self, conn_request: Ticket, client: &Arc<ClientParams>) -> Result<()> {
        let peer = self.conn_requests.remove(&conn_request).ok_or(ErrorKind::UnknownConnection)?;
        let (link, info) = self.link.accept(peer, client)?;
        self.accepted.push(Setup::Up { ticket: conn_request, link, info });
        Ok(())
    }

    fn refuse(&mut self, conn_request: Ticket, why: Refusal) {
        if let Some(mut peer) = self.conn_requests.remove(&conn_request) {
            peer.stream.refuse(why);
        }
    }

    fn forget(&mut self, ticket: Ticket) {
        self.conn_requests.remove(&ticket);
        let handshake = self.untrack(ticket).map(|it| it.handshake.stream.socket);
        let listener = || self.listeners.remove(&ticket).map(|(listening, _)| listening.socket);
        if let Some(socket) = handshake.or_else(listener) {
            self.poller.remove(&socket);
            // The child of a bare `clone` may have the socket too.
            _ = net::shutdown(&socket, Shutdown::Both);
        }
    }

    fn poll(&mut self, now: u64, events: &mut Vec<Setup>) -> Option<u64> {
        events.append(&mut self.accepted);
        for ticket in self.poller.wait(Some(Duration::ZERO)) {
            if let Some(pending) = self.untrack(ticket) {
                events.extend(self.advance(ticket, pending));
            } else if let Some((listening, _)) = self.listeners.get(&ticket) {
                if let Some(Err(error)) = listening.scope.as_ref().map(ScopeWatch::check) {
                    self.forget(ticket);
                    events.push(Setup::Failed { ticket, error });
                } else {
                    self.let_in(ticket, now, events);
                }
            }
        }
        let has_room = self.is_crowded && self.strangers.len() + ACCEPT_BATCH <= MAX_STRANGERS;
        if self.resting_until.take_if(|until| has_room || *until <= now).is_some() {
            let mut listeners = self.listeners.iter();
            if let Err(error) =
                listeners.try_for_each(|(&ticket, it)| self.poller.add(&it.0, ticket))
            {
                self.warn_of_waiting(now, &error);
                (self.resting_until, self.is_crowded) = (Some(now + REST), false);
            }
        }
        self.turn_away_silent(now).into_iter().chain(self.resting_until).min()
    }
}
