//! The control plane's loop, and its connectors.

use super::Control;
use super::dial::Dial;
use super::listen::{ConnRequest, Listener};
use super::lookup::Lookups;
use super::mail::{ControlEvent, Inbox, Linked, Member, Request};
use super::persister::Persisters;
use crate::error::Result;
use crate::info::Transport;
use crate::link::setup::{Connector, Setup, Ticket};
use crate::link::shm::Shm;
use crate::link::socket::SocketConnector;
use crate::link::tcp::Tcp;
use crate::link::verbs;
use crate::memory::{Mapping, MemoryId};
use crate::sys::{Clock, NEVER, Poller, Throttle, nanos, survive};
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

/// Tokens from here on are reactors' fds; those below need only a look at everything.
pub(super) const REACTORS: u64 = 1;

const TRANSPORTS: [Transport; 3] = [Transport::Rdma, Transport::Shm, Transport::Tcp];

pub(crate) struct Plane {
    pub(super) control: Control,
    pub(super) clock: Clock,
    /// In the order of `TRANSPORTS`; each is opened on first use.
    connectors: [Option<Box<dyn Connector>>; 3],
    reactors: Vec<Box<dyn Fn() + Send>>,
    members: BTreeMap<u64, Arc<Member>>,
    memories: BTreeMap<(u64, MemoryId), Arc<Mapping>>,
    persisters: Persisters,
    pub(super) dials: BTreeMap<Ticket, Dial>,
    /// Their tickets, by their members' ids and their keys.
    pub(super) dial_tickets: BTreeMap<(u64, u64), Ticket>,
    /// Those that wait their turn to start.
    pub(super) ready_dials: BTreeSet<Ticket>,
    pub(super) listeners: BTreeMap<Ticket, Listener>,
    pub(super) conn_requests: BTreeMap<(u8, Ticket), ConnRequest>,
    pub(super) lookups: Lookups,
    last_ticket: Ticket,
    /// No dial or connection request runs out of time before this, so a step need not look at them all.
    next_expiry: u64,
    /// When listeners next try the addresses that they have lost.
    pub(super) next_rebind: u64,
    /// The member of an embedded reactor, and when its next pulse is due.
    pulse: Option<(Arc<Member>, u64)>,
    /// Fallbacks that have been logged.
    pub(super) logged: BTreeSet<String>,
    pub(super) denials: Throttle,
    is_stopping: bool,
    has_panicked: bool,
}

impl Plane {
    /// `verbs` stands in for rdma-core.
    pub(crate) fn new(clock: Clock, verbs: Option<Box<dyn Connector>>) -> Result<Self> {
        let control =
            Control { requests: Arc::new(Inbox::new()?), poller: Arc::new(Poller::new()?) };
        control.poller.add(&control.requests.waker, 0)?;
        Ok(Self {
            lookups: Lookups::new(Arc::clone(&control.requests)),
            control,
            clock,
            persisters: Persisters::new(verbs.is_none()),
            connectors: [verbs, None, None],
            reactors: Vec::new(),
            members: BTreeMap::new(),
            memories: BTreeMap::new(),
            dials: BTreeMap::new(),
            dial_tickets: BTreeMap::new(),
            ready_dials: BTreeSet::new(),
            listeners: BTreeMap::new(),
            conn_requests: BTreeMap::new(),
            last_ticket: 0,
            next_expiry: NEVER,
            next_rebind: NEVER,
            pulse: None,
            logged: BTreeSet::new(),
            denials: Throttle::new("peers were turned away"),
            is_stopping: false,
            has_panicked: false,
        })
    }

    pub(crate) fn control(&self) -> Control {
        self.control.clone()
    }

    pub(super) fn run(mut self) {
        let mut due = NEVER;
        while !self.is_stopping {
            let timeout =
                (due != NEVER).then(|| Duration::from_nanos(due.saturating_sub(self.clock.now())));
            let ready = self.control.poller.wait(timeout);
            let mut reactors =
                Vec::from_iter(ready.filter_map(|token| token.checked_sub(REACTORS)));
            // Before the step, which may take milliseconds, but for those that the step has yet to add.
            self.flag(&mut reactors);
            self.control.requests.waker.clear();
            due = self.guarded(Self::step).unwrap_or(NEVER);
            self.flag(&mut reactors);
        }
    }

    /// Leaves those that it does not know.
    fn flag(&self, reactors: &mut Vec<u64>) {
        reactors.retain(|&nth| self.reactors.get(nth as usize).map(|flag| flag()).is_none());
    }

    /// After a panic no client can rely on this thread, so all are detached. It goes on, to take them apart
    /// in the right order.
    fn guarded<T>(&mut self, work: impl FnOnce(&mut Self) -> T) -> Option<T> {
        let outcome = survive(|| work(self));
        if outcome.is_none() && !std::mem::replace(&mut self.has_panicked, true) {
            self.members.values().for_each(|member| member.tell(ControlEvent::Panicked));
        }
        outcome
    }

    fn handle_requests(&mut self) {
        for request in self.control.requests.take() {
            self.guarded(|plane| plane.handle(request));
        }
    }

    /// Does what is ready, and returns when it is next needed.
    pub(crate) fn step(&mut self) -> u64 {
        if self.control.requests.is_flagged() {
            self.handle_requests();
        }
        self.start_ready_dials();
        let now = self.clock.now();
        if now >= self.next_rebind {
            self.rebind(now);
        }
        let mut due = if self.ready_dials.is_empty() { NEVER } else { now };
        for (index, transport) in TRANSPORTS.into_iter().enumerate() {
            let mut events = Vec::new();
            let wanted = self.connectors[index]
                .as_mut()
                .and_then(|connector| connector.poll(now, &mut events));
            // What is done about the news may make more.
            due = due.min(if events.is_empty() { wanted.unwrap_or(NEVER) } else { now });
            events.into_iter().for_each(|setup| self.hear(transport, setup));
        }
        // Only now, since an answer may have waited while this thread was busy.
        if now >= self.next_expiry {
            self.expire(now);
            due = now;
        }
        due.min(self.next_expiry)
            .min(self.next_rebind)
            .min(self.beat(now))
            .min(self.denials.summarise(now))
    }

    /// Returns when the next pulse is due.
    fn beat(&mut self, now: u64) -> u64 {
        let Some((member, due)) = self.pulse.as_mut().filter(|(it, _)| it.has_connections()) else {
            return NEVER;
        };
        if now >= *due {
            // Relaxed: it guards no data.
            member.pulse.store(true, Relaxed);
            *due = now + nanos(member.params.config.keepalive) / 8;
        }
        *due
    }

    fn expire(&mut self, now: u64) {
        self.expire_dials(now);
        self.expire_conn_requests(now);
        let dials = self.dials.values().map(|dial| dial.due);
        self.next_expiry = dials
            .chain(self.conn_requests.values().map(|conn_request| conn_request.due))
            .fold(NEVER, u64::min);
    }

    /// The deadline of a handshake that starts now.
    pub(super) fn start_handshake(&mut self, timeout: u64) -> u64 {
        let due = self.clock.now() + timeout;
        self.next_expiry = self.next_expiry.min(due);
        due
    }

    fn handle(&mut self, request: Request) {
        match request {
            Request::AddReactor(flag) => self.reactors.push(flag),
            Request::AddMember(member) => _ = self.members.insert(member.params.id, member),
            Request::Dial { member, .. } | Request::Listen { member, .. } if self.has_panicked => {
                member.tell(ControlEvent::Panicked)
            }
            Request::Pulse(member) => self.pulse = Some((member, 0)),
            Request::RemoveMember { id, remains, claims } => {
                self.pulse.take_if(|(member, _)| member.params.id == id);
                self.cancel_dials(id, 0..=u64::MAX);
                self.unlisten(id, None);
                drop(remains);
                self.members.remove(&id);
                self.memories.retain(|(member, _), _| *member != id);
                self.connectors
                    .iter_mut()
                    .flatten()
                    .for_each(|connector| connector.remove_client(id));
                drop(claims);
            }
            Request::Dial { member, key, addresses, manner } => {
                self.dial(member, key, addresses, manner)
            }
            Request::CancelDial { member, key } => self.cancel_dials(member, key..=key),
            Request::Listen { member, key, addresses, group } => {
                self.listen(member, key, addresses, group)
            }
            Request::Unlisten { member, key } => {
                if self.unlisten(member.params.id, Some(key)) {
                    member.tell(ControlEvent::Unlistened { key, error: None });
                }
            }
            Request::AddMemory { member, key, id } => {
                let place = (member.params.id, id);
                let memory =
                    member.take_offered(id).filter(|_| !self.memories.contains_key(&place));
                if let Some(memory) = &memory {
                    let connectors = self.connectors.iter_mut().flatten();
                    connectors
                        .for_each(|connector| connector.add_memory(&member.params, id, memory));
                    self.memories.insert(place, Arc::clone(memory));
                }
                member.tell(ControlEvent::MemoryAdded { key, memory });
            }
            Request::RemoveMemory { member, key, id, memory } => {
                let connectors = self.connectors.iter_mut().flatten();
                connectors.for_each(|connector| connector.remove_memory(member.params.id, id));
                drop((memory, self.memories.remove(&(member.params.id, id))));
                member.tell(ControlEvent::MemoryRemoved { key });
            }
            Request::Persist(job) => self.persisters.send(job),
            Request::Dispose(remains) => drop(remains),
            Request::Resolved(name, found) => {
                for ticket in self.lookups.finish(&name) {
                    self.dial_resolved(ticket, &found);
                    self.listen_resolved(ticket, &name, &found);
                }
            }
            Request::Stop => self.is_stopping = true,
        }
    }

    fn hear(&mut self, transport: Transport, setup: Setup) {
        match setup {
            Setup::ConnRequest { listener, conn_request, affinity } => {
                self.requested(transport, listener, conn_request, affinity)
            }
            Setup::Denied { peer, error } => {
                self.log_denial(peer.as_deref().unwrap_or("a peer"), &error)
            }
            Setup::Up { ticket, link, info } if self.dials.contains_key(&ticket) => {
                self.dial_succeeded(ticket, Linked { link, info });
            }
            Setup::Up { ticket, link, info } => {
                self.conn_request_ended(transport, ticket, Some(Linked { link, info }))
            }
            Setup::Failed { ticket, error } if self.dials.contains_key(&ticket) => {
                self.dial_failed(ticket, error)
            }
            Setup::Failed { ticket, error } => {
                self.conn_request_ended(transport, ticket, None);
                self.socket_failed(ticket, error);
            }
            Setup::Device { client, device } => {
                _ = self
                    .members
                    .get(&client)
                    .map(|member| member.tell(ControlEvent::Device(device)))
            }
            Setup::Attention { client } => {
                _ = self.members.get(&client).map(|member| member.tell(ControlEvent::Attention))
            }
        }
    }

    pub(super) fn new_ticket(&mut self) -> Ticket {
        self.last_ticket += 1;
        self.last_ticket
    }

    pub(super) fn connector(&mut self, transport: Transport) -> Result<&mut Box<dyn Connector>> {
        let place = &mut self.connectors[transport as usize];
        if let Some(connector) = place {
            return Ok(connector);
        }
        let mut connector: Box<dyn Connector> = match transport {
            Transport::Rdma => verbs::connector()?,
            Transport::Shm => Box::new(SocketConnector::new(Shm::default())?),
            Transport::Tcp => Box::new(SocketConnector::new(Tcp)?),
        };
        connector.fd().map_or(Ok(()), |fd| self.control.poller.add(fd, 0))?;
        for ((member, id), memory) in &self.memories {
            connector.add_memory(&self.members[member].params, *id, memory);
        }
        Ok(place.insert(connector))
    }

    pub(super) fn forget(&mut self, transport: Transport, ticket: Ticket) {
        if let Some(connector) = &mut self.connectors[transport as usize] {
            connector.forget(ticket);
        }
    }
}

impl Drop for Plane {
    fn drop(&mut self) {
        // Members' remains go before the connectors that made them.
        self.handle_requests();
        self.control.requests.close();
    }
}
