//! Listeners, and dealing their peers out to the clients that share them.

use super::mail::{ControlEvent, Linked, Member};
use super::plane::Plane;
use crate::config::Config;
use crate::error::{Error, ErrorKind, Result};
use crate::info::Transport;
use crate::link::address::{Address, Found};
use crate::link::setup::{Policy, Refusal, Target, Ticket};
use crate::sys::{NEVER, nanos};
use crate::trust::Tls;
use std::collections::{BTreeMap, VecDeque};
use std::fmt::Display;
use std::sync::Arc;

const PORT_TRIES: usize = 8;

/// Nanoseconds between tries to listen again on an address that was lost.
const REBIND_EVERY: u64 = 500_000_000;

struct Socket {
    transport: Transport,
    ticket: Ticket,
    target: Target,
}

pub(super) struct Listener {
    /// The user and the address text, if others may join.
    group: Option<(u32, String)>,
    /// With each one's key, in the order of their turns.
    members: VecDeque<(Arc<Member>, u64)>,
    addresses: Vec<Address>,
    /// The host names that have been looked up.
    found: BTreeMap<String, Found>,
    sockets: Vec<Socket>,
    /// Those whose device or interface has gone, while others of the list have not.
    lost: Vec<(Transport, Target)>,
    /// What was bound, once all of it is.
    bound: Option<String>,
}

impl Listener {
    /// For each address, once every name is looked up.
    fn targets(&self) -> Option<Vec<Result<Vec<Target>>>> {
        let of = |address: &Address| {
            let found = match address.host() {
                Some(name) => self.found.get(name)?.clone(),
                None => self.members[0].0.may_use(address).map(|()| Vec::new()),
            };
            Some(found.and_then(|found| address.targets(&found)))
        };
        self.addresses.iter().map(of).collect()
    }
}

/// A peer that was given to a member, and whose link is not up yet.
pub(super) struct ConnRequest {
    transport: Transport,
    member: Arc<Member>,
    key: u64,
    pub due: u64,
}

/// Whether a failure to bind one of a name's addresses says more than that this host lacks it.
fn ends_listen(error: &Error) -> bool {
    matches!(error.kind(), ErrorKind::AddressInUse | ErrorKind::LimitReached)
}

impl Plane {
    pub(super) fn listen(
        &mut self,
        member: Arc<Member>,
        key: u64,
        addresses: Vec<Address>,
        group: Option<String>,
    ) {
        if let Err(error) = member.check_tls(&addresses, Tls::check_listens) {
            return member.tell(ControlEvent::Unlistened { key, error: Some(error) });
        }
        let group = group.map(|text| (member.params.user, text));
        // A group is joined by the text that started it, or by what that was bound to.
        let is_shared = |listener: &&mut Listener| match (&listener.group, &group) {
            (Some((owner, first)), Some((user, text))) => {
                owner == user && (first == text || listener.bound.as_ref() == Some(text))
            }
            _ => false,
        };
        if let Some(listener) = self.listeners.values_mut().find(is_shared) {
            // Peers are checked before they are dealt out.
            if Policy::of(&listener.members[0].0.params.config) != Policy::of(&member.params.config)
            {
                let detail = "the group listens with other secrets or TLS settings; give all its \
                              members the same";
                let error = Some(Error::new(ErrorKind::InvalidInput, detail));
                return member.tell(ControlEvent::Unlistened { key, error });
            }
            if let Some(addresses) = listener.bound.clone() {
                member.tell(ControlEvent::Listening { key, addresses });
            }
            return listener.members.push_back((member, key));
        }
        let ticket = self.new_ticket();
        let names = addresses.iter().filter_map(Address::host);
        names.for_each(|name| self.lookups.start(ticket, member.params.id, name));
        let members = VecDeque::from([(member, key)]);
        let (found, sockets) = (BTreeMap::new(), Vec::new());
        self.listeners.insert(
            ticket,
            Listener { group, members, addresses, found, sockets, lost: Vec::new(), bound: None },
        );
        self.bind_once_resolved(ticket);
    }

    pub(super) fn listen_resolved(&mut self, ticket: Ticket, name: &str, found: &Found) {
        if let Some(listener) = self.listeners.get_mut(&ticket) {
            listener.found.insert(name.into(), found.clone());
            self.bind_once_resolved(ticket);
        }
    }

    fn bind_once_resolved(&mut self, ticket: Ticket) {
        let Some(targets) = self.listeners[&ticket].targets() else { return };
        let Some(mut listener) = self.listeners.remove(&ticket) else { return };
        let mut bound = Vec::new();
        let first = Arc::clone(&listener.members[0].0.params);
        let bind = |(address, targets): (&Address, Result<Vec<Target>>)| {
            // A name may stand for an address that the list has too.
            let is_bound = |target: &Target| {
                listener
                    .sockets
                    .iter()
                    .any(|it| (it.transport, &it.target) == (address.transport, target))
            };
            let sockets = targets.and_then(|mut targets| {
                let is_served = targets.extract_if(.., |target| is_bound(target)).count() != 0;
                match self.bind(address, &targets, &first.config) {
                    Err(error) if is_served && !ends_listen(&error) => Ok(Vec::new()),
                    bound => bound,
                }
            });
            for (socket, target) in sockets.map_err(|error| error.about(address))? {
                listener.sockets.push(Socket {
                    transport: address.transport,
                    ticket: socket,
                    target: target.clone(),
                });
                bound.push(Address::new(address.transport, target).to_string());
            }
            Ok(())
        };
        let outcome: Result<()> = listener.addresses.iter().zip(targets).try_for_each(bind);
        if outcome.is_ok() {
            let addresses = listener.bound.insert(bound.join(","));
            for (member, key) in &listener.members {
                member.tell(ControlEvent::Listening { key: *key, addresses: addresses.clone() });
            }
        }
        self.listeners.insert(ticket, listener);
        if let Err(error) = outcome {
            self.end_listener(ticket, Some(&error));
        }
    }

    /// A port that the kernel picks for one of a name's addresses may be taken on the next.
    fn bind(
        &mut self,
        address: &Address,
        targets: &[Target],
        config: &Config,
    ) -> Result<Vec<(Ticket, Target)>> {
        let picks_port = matches!(targets, [Target::Socket(first), _, ..] if first.port() == 0);
        for _ in 0..if picks_port { PORT_TRIES } else { 0 } {
            match self.bind_on_one_port(address, targets, config) {
                Err(error) if error.kind() == ErrorKind::AddressInUse => {}
                outcome => return outcome,
            }
        }
        self.bind_on_one_port(address, targets, config)
    }

    /// A host name is bound to each of its addresses that this host has.
    fn bind_on_one_port(
        &mut self,
        address: &Address,
        targets: &[Target],
        config: &Config,
    ) -> Result<Vec<(Ticket, Target)>> {
        let (mut bound, mut failures) = (Vec::<(Ticket, Target)>::new(), Vec::new());
        for target in targets {
            let (ticket, mut target) = (self.new_ticket(), target.clone());
            if let (Target::Socket(next), [(_, Target::Socket(first)), ..]) = (&mut target, &*bound)
            {
                next.set_port(first.port());
            }
            match self.connector(address.transport)?.listen(ticket, &target, config) {
                Ok(target) => bound.push((ticket, target)),
                Err(error) if ends_listen(&error) => {
                    bound.iter().for_each(|&(ticket, _)| self.forget(address.transport, ticket));
                    return Err(error);
                }
                Err(error) => failures.push((Address::new(address.transport, target), error)),
            }
        }
        if bound.is_empty() {
            return Err(failures.pop().map_or(ErrorKind::Unreachable.into(), |(_, error)| error));
        }
        for (left_out, error) in failures {
            tracing::warn!("listening on {address} without {left_out}: {error}");
        }
        Ok(bound)
    }

    fn end_listener(&mut self, ticket: Ticket, error: Option<&Error>) {
        let Some(listener) = self.listeners.remove(&ticket) else { return };
        self.lookups.cancel(ticket);
        listener.sockets.into_iter().for_each(|it| self.forget(it.transport, it.ticket));
        for (member, key) in listener.members {
            member.tell(ControlEvent::Unlistened { key, error: error.cloned() });
        }
    }

    fn listener_of(&self, socket: Ticket) -> Option<Ticket> {
        let has_socket =
            |listener: &Listener| listener.sockets.iter().any(|it| it.ticket == socket);
        self.listeners.iter().find_map(|(&ticket, listener)| has_socket(listener).then_some(ticket))
    }

    pub(super) fn socket_failed(&mut self, socket: Ticket, error: Error) {
        let Some(ticket) = self.listener_of(socket) else { return };
        let listener = self.listeners.get_mut(&ticket).expect("it was just found");
        if listener.sockets.len() == 1 {
            return self.end_listener(ticket, Some(&error));
        }
        for Socket { transport, target, .. } in
            listener.sockets.extract_if(.., |it| it.ticket == socket)
        {
            let address = Address::new(transport, target.clone());
            tracing::warn!("listening without {address} until it is back: {error}");
            listener.lost.push((transport, target));
        }
        self.next_rebind = self.next_rebind.min(self.clock.now() + REBIND_EVERY);
    }

    /// Listens again on the lost addresses that are back.
    pub(super) fn rebind(&mut self, now: u64) {
        let mut listeners = std::mem::take(&mut self.listeners);
        for Listener { members, sockets, lost, .. } in listeners.values_mut() {
            for (transport, target) in std::mem::take(lost) {
                let (socket, config) = (self.new_ticket(), &members[0].0.params.config);
                if self
                    .connector(transport)
                    .and_then(|it| it.listen(socket, &target, config))
                    .is_ok()
                {
                    tracing::warn!(
                        "listening on {} again",
                        Address::new(transport, target.clone())
                    );
                    sockets.push(Socket { transport, ticket: socket, target });
                } else {
                    lost.push((transport, target));
                }
            }
        }
        let has_lost = listeners.values().any(|listener| !listener.lost.is_empty());
        self.listeners = listeners;
        self.next_rebind = if has_lost { now + REBIND_EVERY } else { NEVER };
    }

    /// Takes a member out of one listener, or of all; returns whether it was in any.
    pub(super) fn unlisten(&mut self, id: u64, only: Option<u64>) -> bool {
        let leaves = |member: &Member, key: u64| {
            member.params.id == id && only.is_none_or(|only| only == key)
        };
        let (mut has_left, mut deserted) = (false, Vec::new());
        for (&ticket, listener) in &mut self.listeners {
            let before = listener.members.len();
            listener.members.retain(|(member, key)| !leaves(member, *key));
            has_left |= listener.members.len() < before;
            deserted.extend(listener.members.is_empty().then_some(ticket));
        }
        deserted.into_iter().for_each(|ticket| self.end_listener(ticket, None));
        self.forget_conn_requests(|conn_request| leaves(&conn_request.member, conn_request.key));
        has_left
    }

    pub(super) fn requested(
        &mut self,
        transport: Transport,
        socket: Ticket,
        conn_request: Ticket,
        affinity: u8,
    ) {
        let members = self.listener_of(socket).and_then(|ticket| self.listeners.get_mut(&ticket));
        let Some(members) = members.map(|listener| &mut listener.members) else {
            return self.forget(transport, conn_request);
        };
        // If none has the affinity, any will say that it does not know the session.
        let is_asked = |member: &Member| member.params.affinity() == affinity;
        let is_open_to_all = !members.iter().any(|(member, _)| is_asked(member));
        let takes =
            |member: &Member| (is_open_to_all || is_asked(member)) && member.add_connection();
        let now = self.clock.now();
        let first = |is_stalled: bool| {
            members
                .iter()
                .position(|(member, _)| member.is_stalled(now) == is_stalled && takes(member))
        };
        let chosen = first(false).or_else(|| first(true)).map(|turn| {
            let chosen = members[turn].clone();
            members.rotate_left(turn + 1);
            chosen
        });
        if chosen.is_none() {
            self.log_denial("a peer", &"the listener has `max_connections` already; raise that");
        }
        let Ok(connector) = self.connector(transport) else { return };
        let Some((member, key)) = chosen else {
            return connector.refuse(conn_request, Refusal::Full);
        };
        match connector.accept(conn_request, &member.params) {
            Ok(()) => {
                let due = self.start_handshake(nanos(member.params.config.handshake_timeout));
                self.conn_requests.insert(
                    (transport as u8, conn_request),
                    ConnRequest { transport, member, key, due },
                );
            }
            Err(error) => {
                if error.kind() == ErrorKind::LimitReached {
                    self.log_denial("a peer", &error);
                } else {
                    tracing::info!(%error, "turned a peer away");
                }
                member.remove_connection();
            }
        }
    }

    pub(super) fn log_denial(&mut self, peer: &str, why: &dyn Display) {
        self.denials.warn(self.clock.now(), format_args!("turned {peer} away: {why}"));
    }

    pub(super) fn conn_request_ended(
        &mut self,
        transport: Transport,
        ticket: Ticket,
        linked: Option<Linked>,
    ) {
        match (self.conn_requests.remove(&(transport as u8, ticket)), linked) {
            (Some(conn_request), Some(mut linked)) => {
                conn_request.member.note_secret(&mut linked);
                conn_request.member.tell(ControlEvent::Accepted { key: conn_request.key, linked })
            }
            (Some(conn_request), None) => conn_request.member.remove_connection(),
            (None, _) => {}
        }
    }

    pub(super) fn expire_conn_requests(&mut self, now: u64) {
        self.forget_conn_requests(|conn_request| conn_request.due <= now);
    }

    fn forget_conn_requests(&mut self, test: impl Fn(&ConnRequest) -> bool) {
        let found = self.conn_requests.iter().filter(|(_, conn_request)| test(conn_request));
        let found: Vec<_> =
            found.map(|(&(_, ticket), conn_request)| (conn_request.transport, ticket)).collect();
        for (transport, ticket) in found {
            self.forget(transport, ticket);
            self.conn_request_ended(transport, ticket, None);
        }
    }
}
