//! Every message of a run, what its sender was told, and where it turned up.

use super::Id;
use crate::support::Bytes;
use std::collections::BTreeMap;

/// One end of a connection, named by the connect that made it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Route {
    pub dial: Id,
    pub is_dialler: bool,
    pub reconnects: bool,
}

impl Route {
    pub fn far_end(self) -> Self {
        Self { is_dialler: !self.is_dialler, ..self }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    OneWay { ring: Id, announces: Option<Id> },
    Call { room: Option<usize> },
    Reply { call: Id },
}

#[derive(Clone, Copy, Debug, Default)]
struct Fate {
    offered: bool,
    delivered: bool,
    not_sent: bool,
    succeeded: bool,
    must_arrive: bool,
}

#[derive(Debug)]
struct Message {
    kind: Kind,
    header: Vec<u8>,
    body: Bytes,
    /// At least this, and just this once it has arrived.
    level: u8,
    /// By the sender's end; a fan-out has several.
    fates: BTreeMap<Route, Fate>,
}

#[derive(Default)]
pub struct Ledger {
    messages: BTreeMap<Id, Message>,
}

/// A header that starts with `id`, and goes on with `extra` bytes that follow from it.
pub fn header_for(id: Id, extra: usize) -> Vec<u8> {
    [&id.to_le_bytes()[..], &Bytes::new(extra, !id as usize).to_vec()].concat()
}

pub fn id_in(header: &[u8]) -> Id {
    Id::from_le_bytes(*header.first_chunk().expect("the header holds an id"))
}

impl Ledger {
    pub fn record(&mut self, kind: Kind, header: Vec<u8>, body: Bytes, routes: &[Route]) {
        let fates = routes.iter().map(|&route| (route, Fate::default())).collect();
        self.messages.insert(id_in(&header), Message { kind, header, body, level: 0, fates });
    }

    pub fn set_level(&mut self, id: Id, level: u8) {
        self.messages.get_mut(&id).unwrap().level = level;
    }

    pub fn kind_of(&self, id: Id) -> Kind {
        self.messages[&id].kind
    }

    /// Notes an arrival at the end `route`, and returns what the message should be.
    pub fn deliver(&mut self, header: &[u8], route: Route) -> (Kind, Bytes) {
        let id = id_in(header);
        let message = self.messages.get_mut(&id).expect("what arrives was submitted");
        assert_eq!(header, message.header, "the header of {id} is wrong");
        let fate = message.fates.get_mut(&route.far_end());
        let fate = fate.unwrap_or_else(|| panic!("{id} arrived on the wrong connection"));
        assert!(!fate.delivered, "{id} arrived twice");
        assert!(!fate.not_sent, "{id} arrived, though it was reported as not sent");
        fate.delivered = true;
        (message.kind, message.body)
    }

    /// As [`Self::deliver`], for a message whose body has yet to come.
    pub fn offer(&mut self, header: &[u8], route: Route) -> (Kind, Bytes) {
        let id = id_in(header);
        let message = &self.messages[&id];
        let found = (message.kind, message.body);
        assert_eq!(header, message.header, "the header of {id} is wrong");
        let fate = self.fate(id, route.far_end());
        assert!(!(fate.offered || fate.delivered), "{id} was offered twice");
        fate.offered = true;
        found
    }

    /// Whether the message, or a reply to it, was offered. Its receiver may then have given it up.
    pub fn was_offered(&self, id: Id) -> bool {
        let later = self
            .messages
            .range(id..)
            .filter(|&(&it, message)| it == id || message.kind == Kind::Reply { call: id });
        later.flat_map(|(_, message)| message.fates.values()).any(|fate| fate.offered)
    }

    fn fate(&mut self, id: Id, route: Route) -> &mut Fate {
        self.messages.get_mut(&id).unwrap().fates.get_mut(&route).unwrap()
    }

    pub fn not_sent(&mut self, id: Id, route: Route) {
        let fate = self.fate(id, route);
        assert!(!fate.delivered, "{id} is reported as not sent, though it arrived");
        fate.not_sent = true;
    }

    pub fn succeeded(&mut self, id: Id, route: Route, must_arrive: bool) {
        let fate = self.fate(id, route);
        (fate.succeeded, fate.must_arrive) = (true, must_arrive);
    }

    /// A message that had to arrive and has not: one with a receipt, say, or one that left its
    /// buffers before another that did arrive and is no deeper.
    pub fn missing(&self) -> Option<Id> {
        let mut shallowest_later_arrival = BTreeMap::new();
        for (&id, message) in self.messages.iter().rev() {
            let Kind::OneWay { ring, .. } = message.kind else { continue };
            let (&route, fate) = message.fates.first_key_value()?;
            let later = shallowest_later_arrival.entry((route, ring)).or_insert(u8::MAX);
            let is_gap = !route.reconnects && *later <= message.level;
            if fate.delivered || fate.offered {
                *later = message.level.min(*later);
            } else if fate.must_arrive || (fate.succeeded && is_gap) {
                return Some(id);
            }
        }
        None
    }
}
