//! Which node has which place, and whose word counts. It makes no call.

use super::peer::{Peer, Standing};
use crate::protocol::Report;
use crate::record::{Record, State};

pub(super) struct Roster {
    /// In the order of their addresses.
    pub peers: Vec<Peer>,
    /// Has no places until the disk has been found.
    pub record: Record,
    /// The user says that the nodes which are missing know nothing that the others do not.
    pub trusts_survivors: bool,
    /// How often a node has answered a survey, and how often one has come up.
    pub surveys: u64,
    pub joins: u64,
    /// How often the record was to be sent to the nodes that lack it.
    pub round: u64,
    pub is_deposed: bool,
}

impl Roster {
    /// The peers that are up and hold an object, the best to read from first.
    pub(super) fn replicas(&self, object: u64) -> Vec<usize> {
        let places = self.record.layout.replicas(object).into_iter();
        let mut peers: Vec<usize> = places.filter_map(|place| self.up_at(place)).collect();
        peers.sort_by_key(|&it| (self.peers[it].is_troubled, self.state(it) == State::Rebuilding));
        peers
    }

    pub(super) fn up(&self) -> Vec<usize> {
        (0..self.peers.len()).filter(|&peer| self.peers[peer].is_up()).collect()
    }

    /// Whether some object may have all its copies on nodes that this gateway has never reached, and so
    /// cannot have flushed.
    pub(super) fn may_miss_writes(&self) -> bool {
        let unreached = self.peers.iter().filter(|peer| peer.written == 0).count();
        unreached >= self.record.layout.copies && !self.trusts_survivors
    }

    pub(super) fn all_are_up(&self) -> bool {
        self.peers.iter().all(Peer::is_up)
    }

    pub(super) fn state(&self, peer: usize) -> State {
        self.peers[peer].place.map_or(State::Rebuilding, |place| self.record.members[place].state)
    }

    /// Whether the tags of these replicas are sure to show every write that was acknowledged, and
    /// every failed one that has been settled.
    pub(super) fn can_decide(&self, states: &[State]) -> bool {
        let copies = self.record.layout.copies;
        let whole = states.iter().filter(|&&state| state != State::Rebuilding).count();
        let is_majority = self.is_mirror() && 2 * whole > copies;
        let are_all = states.len() == copies || self.trusts_survivors;
        states.contains(&State::Current) || is_majority || (are_all && whole > 0)
    }

    /// Whether a decision that so many replicas have stored will be found by the next gateway.
    /// On a mirror they overlap any majority; elsewhere the record says that the rest are behind.
    pub(super) fn is_enough_replicas(&self, count: usize) -> bool {
        if self.is_mirror() { self.is_enough_nodes(count) } else { count > 0 }
    }

    /// A gateway starts with over half of the nodes, so it finds what half of them have stored.
    pub(super) fn is_enough_nodes(&self, count: usize) -> bool {
        2 * count >= self.peers.len() || (self.trusts_survivors && count > 0)
    }

    /// Whether the next gateway is sure to find a record of this age, or a later one, that was sent in
    /// this `round`. Trusted survivors may be few, so then each must have had its chance.
    pub(super) fn is_stored(&self, age: (u64, u64), round: u64) -> bool {
        let holders = self.record.members.iter().filter(|it| it.stored >= age).count();
        2 * holders >= self.peers.len()
            || (self.has_finished(round) && self.is_enough_nodes(holders))
    }

    pub(super) fn has_finished(&self, round: u64) -> bool {
        self.peers.iter().all(|peer| peer.round >= round)
    }

    /// Notes that these peers alone have stored a decision about an object.
    pub(super) fn leave_behind(&mut self, object: u64, present: &[usize]) {
        for place in self.record.layout.replicas(object) {
            if !present.iter().any(|&peer| self.peers[peer].place == Some(place)) {
                self.demote(place, State::Behind);
            }
        }
    }

    /// Gives a place to each node that has been surveyed, or says why not.
    pub(super) fn place_surveyed(&mut self) {
        // Those that know their places go first, and leave the rest to those that do not.
        let mut waiting: Vec<(usize, Report)> = (self.peers.iter().enumerate())
            .filter_map(|(peer, it)| Some((peer, it.report()?.clone())))
            .collect();
        let ids = &self.record.layout.nodes;
        waiting.sort_by_key(|(_, report)| (report.held.is_none(), !ids.contains(&report.node)));
        for (peer, report) in waiting {
            if let Err(why) = self.place(peer, &report) {
                self.peers[peer].complain(why);
            }
        }
    }

    fn place(&mut self, peer: usize, report: &Report) -> Result<(), &'static str> {
        let place = match &report.held {
            Some(held) if held.record.layout != self.record.layout => {
                return Err("it holds another disk of this name; correct --nodes, or empty it");
            }
            Some(held) => held.place,
            None => self.vacancy(peer, report).ok_or(
                "it is empty, and may replace any of several nodes; start the others first",
            )?,
        };
        if self.is_taken(place) {
            return Err("another node has its place; correct --nodes, or empty one of the two");
        }
        let stored = self.record.members[place].stored;
        let held = report.held.as_ref().filter(|_| report.has_tags);
        let is_restored = held.is_some_and(|held| held.record.age() < stored);
        let others = self.record.members.iter().enumerate().filter(|&(other, _)| other != place);
        let rebuilding = others.filter(|(_, member)| member.state == State::Rebuilding).count();
        // Every object must keep a replica that can tell "never written" from "lost".
        let can_rebuild = rebuilding + 1 < self.record.layout.copies;
        match held {
            // Only the node itself may know that it has lost power.
            Some(held) if held.record.age() == stored => {
                self.demote(place, held.record.members[place].state.min(State::Behind))
            }
            // A gateway that died may have told only the node itself that it is being rebuilt.
            Some(held) if !is_restored => self.demote(place, held.record.members[place].state),
            _ if can_rebuild => {
                let how = if is_restored { "is out of date" } else { "was emptied or replaced" };
                tracing::warn!("node {:?} {how}, and will be rebuilt", self.peers[peer].address);
                self.demote(place, State::Rebuilding);
            }
            Some(_) if self.trusts_survivors => self.demote(place, State::Behind),
            Some(_) => {
                return Err("it is out of date, and no other node has all its data; put its \
                            directory back, or accept the old data with --trust-survivors");
            }
            None => {
                return Err("it was emptied, and no other node has all its data; put its \
                            directory back");
            }
        }
        // A backup from the middle of a gateway's run has the right record.
        if report.written < self.record.members[place].written {
            self.demote(place, State::Behind);
            self.record.members[place].written = report.written;
        }
        // So that even a node that has the present record is told of its new session.
        self.record.revision += 1;
        for other in self.peers.iter_mut().filter(|other| other.place == Some(place)) {
            other.place = None;
        }
        let peer = &mut self.peers[peer];
        peer.note_boot(&report.boot);
        (peer.place, peer.standing) = (Some(place), Standing::Joining { is_empty: held.is_none() });
        Ok(())
    }

    /// The place for a node that has no record, if it cannot be that of a node which is only down.
    fn vacancy(&self, peer: usize, report: &Report) -> Option<usize> {
        let ids = &self.record.layout.nodes;
        let is_accounted_for = |it: &Peer| it.place.is_some() || it.report().is_some();
        let is_free = |&place: &usize| self.peers.iter().all(|it| it.place != Some(place));
        let any = (0..ids.len()).find(is_free).filter(|_| self.peers.iter().all(is_accounted_for));
        let own = ids.iter().position(|&id| id == report.node).filter(|&it| !self.is_taken(it));
        own.or(self.peers[peer].place).or(any)
    }

    fn demote(&mut self, place: usize, state: State) {
        if self.record.members[place].state < state {
            self.record.members[place].state = state;
            self.record.revision += 1;
        }
    }

    fn is_taken(&self, place: usize) -> bool {
        let is_in = |it: &Peer| matches!(it.standing, Standing::Up | Standing::Joining { .. });
        self.peers.iter().any(|it| it.place == Some(place) && is_in(it))
    }

    fn up_at(&self, place: usize) -> Option<usize> {
        self.peers.iter().position(|peer| peer.is_up() && peer.place == Some(place))
    }

    /// Whether every node holds every object.
    fn is_mirror(&self) -> bool {
        self.record.layout.copies == self.peers.len()
    }
}
