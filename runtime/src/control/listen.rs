//! Listeners, and dealing their peers out to the clients that share them.

use super::mail::{Linked, Member, News};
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
pub(super) struct Knock {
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
        let group = group.map(|text| (member.tenant.user, text));
        // A group is joined by the text that started it, or by what that was bound to.
        let is_shared = |listener: &&mut Listener| match (&listener.group, &group) {
            (Some((owner, first)), Some((user, text))) => {
                owner == user && (first == text || listener.bound.as_ref() == Some(text))
            }
            _ => false,
        };
        if let Some(listener) = self.listeners.values_mut().find(is_shared) {
            if let Some(addresses) = listener.bound.clone() {
                member.tell(News::Listening { key, addresses });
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
                member.tell(News::Listening { key: *key, addresses: addresses.clone() });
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
            member.tell(News::Unlistened { key, error: error.cloned() });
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
            member.tenant.id == id && only.is_none_or(|only| only == key)
        };
        let (mut has_left, mut deserted) = (false, Vec::new());
        for (&ticket, listener) in &mut self.listeners {
            let before = listener.members.len();
            listener.members.retain(|(member, key)| !leaves(member, *key));
            has_left |= listener.members.len() < before;
            deserted.extend(listener.members.is_empty().then_some(ticket));
        }
        deserted.into_iter().for_each(|ticket| self.end_listener(ticket, None));
        self.forget_knocks(|knock| leaves(&knock.member, knock.key));
        has_left
    }

    pub(super) fn knocked(&mut self, transport: Transport, socket: Ticket, knock: Ticket) {
        let members = self.listener_of(socket).and_then(|ticket| self.listeners.get_mut(&ticket));
        let Some(members) = members.map(|listener| &mut listener.members) else {
            return self.forget(transport, knock);
        };
        let chosen = members.iter().position(|(member, _)| member.take_seat()).map(|turn| {
            let chosen = members[turn].clone();
            members.rotate_left(turn + 1);
            chosen
        });
        let Ok(connector) = self.connector(transport) else { return };
        let Some((member, key)) = chosen else { return connector.refuse(knock, Refusal::Full) };
        match connector.accept(knock, &member.tenant) {
            Ok(()) => {
                let due = self.start_handshake(&member);
                self.knocks.insert((transport as u8, knock), Knock { transport, member, key, due });
            }
            Err(error) => {
                tracing::info!(%error, "turned a peer away");
                member.return_seat();
            }
        }
    }

    pub(super) fn knock_ended(
        &mut self,
        transport: Transport,
        ticket: Ticket,
        linked: Option<Linked>,
    ) {
        match (self.knocks.remove(&(transport as u8, ticket)), linked) {
            (Some(knock), Some(linked)) => {
                knock.member.tell(News::Accepted { key: knock.key, linked })
            }
            (Some(knock), None) => knock.member.return_seat(),
            (None, _) => {}
        }
    }

    pub(super) fn expire_knocks(&mut self, now: u64) {
        self.forget_knocks(|knock| knock.due <= now);
    }

    fn forget_knocks(&mut self, test: impl Fn(&Knock) -> bool) {
        let found = self.knocks.iter().filter(|(_, knock)| test(knock));
        let found: Vec<_> = found.map(|(&(_, ticket), knock)| (knock.transport, ticket)).collect();
        for (transport, ticket) in found {
            self.forget(transport, ticket);
            self.knock_ended(transport, ticket, None);
        }
    }
}
