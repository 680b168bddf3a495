//! Listeners, and dealing their peers out to the clients that share them.

use super::mail::{ControlEvent, Linked, Member};
use super::plane::Plane;
use crate::error::{Error, ErrorKind, Result};
use crate::info::Transport;
use crate::link::address::Address;
use crate::link::setup::{Refusal, Target, Ticket};
use std::collections::VecDeque;
use std::sync::Arc;

pub(super) struct Listener {
    /// The user and the address text, if others may join.
    group: Option<(u32, String)>,
    /// With each one's key, in the order of their turns.
    members: VecDeque<(Arc<Member>, u64)>,
    addresses: Vec<Address>,
    sockets: Vec<(Transport, Ticket)>,
    /// What was bound, once all of it is.
    bound: Option<String>,
}

/// A peer that was given to a member, and whose link is not up yet.
pub(super) struct ConnRequest {
    transport: Transport,
    member: Arc<Member>,
    key: u64,
    pub due: u64,
}

impl Plane {
    pub(super) fn listen(
        &mut self,
        member: Arc<Member>,
        key: u64,
        addresses: Vec<Address>,
        group: Option<String>,
    ) {
        let group = group.map(|text| (member.params.user, text));
        // A group is joined by the text that started it, or by what that was bound to.
        let is_shared = |listener: &&mut Listener| match (&listener.group, &group) {
            (Some((owner, first)), Some((user, text))) => {
                owner == user && (first == text || listener.bound.as_ref() == Some(text))
            }
            _ => false,
        };
        if let Some(listener) = self.listeners.values_mut().find(is_shared) {
            if let Some(addresses) = listener.bound.clone() {
                member.tell(ControlEvent::Listening { key, addresses });
            }
            return listener.members.push_back((member, key));
        }
        let ticket = self.new_ticket();
        let started = self.lookups.start(ticket, &addresses, &self.control.requests);
        let members = VecDeque::from([(member, key)]);
        self.listeners.insert(
            ticket,
            Listener { group, members, addresses, sockets: Vec::new(), bound: None },
        );
        if let Err(error) = started {
            self.end_listener(ticket, Some(&error));
        }
    }

    pub(super) fn listen_resolved(&mut self, ticket: Ticket, targets: Vec<Result<Vec<Target>>>) {
        let Some(mut listener) = self.listeners.remove(&ticket) else { return };
        let bind = |(address, targets): (&Address, Result<Vec<Target>>)| {
            let bound = targets.and_then(|targets| self.bind(address.transport, &targets));
            let (socket, bound) = bound.map_err(|error| error.about(address))?;
            listener.sockets.push((address.transport, socket));
            Ok(Address::new(address.transport, bound).to_string())
        };
        let bound: Result<Vec<String>> = listener.addresses.iter().zip(targets).map(bind).collect();
        if let Ok(bound) = &bound {
            let addresses = listener.bound.insert(bound.join(","));
            for (member, key) in &listener.members {
                member.tell(ControlEvent::Listening { key: *key, addresses: addresses.clone() });
            }
        }
        self.listeners.insert(ticket, listener);
        if let Err(error) = bound {
            self.end_listener(ticket, Some(&error));
        }
    }

    /// A host name is bound to the first of its addresses that this host has.
    fn bind(&mut self, transport: Transport, targets: &[Target]) -> Result<(Ticket, Target)> {
        let mut failure = Error::from(ErrorKind::Unreachable);
        for target in targets {
            let ticket = self.new_ticket();
            match self.connector(transport)?.listen(ticket, target) {
                Ok(bound) => return Ok((ticket, bound)),
                Err(error) if error.kind() == ErrorKind::AddressInUse => return Err(error),
                Err(error) => failure = error,
            }
        }
        Err(failure)
    }

    fn end_listener(&mut self, ticket: Ticket, error: Option<&Error>) {
        let Some(listener) = self.listeners.remove(&ticket) else { return };
        listener.sockets.into_iter().for_each(|(transport, socket)| self.forget(transport, socket));
        for (member, key) in listener.members {
            member.tell(ControlEvent::Unlistened { key, error: error.cloned() });
        }
    }

    fn listener_of(&self, socket: Ticket) -> Option<Ticket> {
        let has_socket =
            |listener: &Listener| listener.sockets.iter().any(|&(_, ticket)| ticket == socket);
        self.listeners.iter().find_map(|(&ticket, listener)| has_socket(listener).then_some(ticket))
    }

    pub(super) fn socket_failed(&mut self, socket: Ticket, error: Error) {
        if let Some(ticket) = self.listener_of(socket) {
            self.end_listener(ticket, Some(&error));
        }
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

    pub(super) fn requested(&mut self, transport: Transport, socket: Ticket, conn_request: Ticket) {
        let members = self.listener_of(socket).and_then(|ticket| self.listeners.get_mut(&ticket));
        let Some(members) = members.map(|listener| &mut listener.members) else {
            return self.forget(transport, conn_request);
        };
        let chosen = members.iter().position(|(member, _)| member.add_connection()).map(|turn| {
            let chosen = members[turn].clone();
            members.rotate_left(turn + 1);
            chosen
        });
        let Ok(connector) = self.connector(transport) else { return };
        let Some((member, key)) = chosen else {
            return connector.refuse(conn_request, Refusal::Full);
        };
        match connector.accept(conn_request, &member.params) {
            Ok(()) => {
                let due = self.start_handshake(&member);
                self.conn_requests.insert(
                    (transport as u8, conn_request),
                    ConnRequest { transport, member, key, due },
                );
            }
            Err(error) => {
                tracing::info!(%error, "turned a peer away");
                member.remove_connection();
            }
        }
    }

    pub(super) fn conn_request_ended(
        &mut self,
        transport: Transport,
        ticket: Ticket,
        linked: Option<Linked>,
    ) {
        match (self.conn_requests.remove(&(transport as u8, ticket)), linked) {
            (Some(conn_request), Some(linked)) => {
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
