//! The order of the one-way messages that a task has under way on a channel. One that is turned back
//! goes again on the next session, and the task's later ones must not get there first.
//!
//! Tasks do not wait for each other: nothing orders their messages, and one line for all would never empty.

use std::collections::BTreeMap;
use std::task::Waker;

/// The task, and a number that rises with each message.
pub(super) type Place = (u64, u64);

#[derive(Default)]
struct Message {
    /// The reactor's number for the only session that it can go on; 0 while it is not submitted.
    session: u64,
    waker: Option<Waker>,
}

#[derive(Default)]
pub(super) struct Order {
    messages: BTreeMap<Place, Message>,
    joined: u64,
}

impl Order {
    #[cfg_attr(
        not(feature = "nonblocking"),
        allow(dead_code, reason = "a thread has one at a time")
    )]
    pub(super) fn join(&mut self, task: u64) -> Place {
        self.joined += 1;
        self.messages.insert((task, self.joined), Message::default());
        (task, self.joined)
    }

    /// Whether all before it have gone on this session, or a later one. If not, `waker` hears when to ask again.
    pub(super) fn may_go(&mut self, place: Place, session: u64, waker: &Waker) -> bool {
        let before = self.messages.range((place.0, 0)..place).next_back();
        let may_go = before.is_none_or(|(_, it)| it.session >= session.max(1));
        if !may_go {
            self.messages.entry(place).or_default().waker = Some(waker.clone());
        }
        may_go
    }

    /// It was submitted for this session, or with 0 turned back. Returns whom to wake.
    pub(super) fn note(&mut self, place: Place, session: u64) -> Option<Waker> {
        self.messages.entry(place).or_default().session = session;
        self.next_waker(place).filter(|_| session != 0)
    }

    /// Returns whom to wake.
    pub(super) fn leave(&mut self, place: Place) -> Option<Waker> {
        self.messages.remove(&place);
        self.next_waker(place)
    }

    fn next_waker(&self, (task, number): Place) -> Option<Waker> {
        self.messages.range((task, number + 1)..=(task, u64::MAX)).next()?.1.waker.clone()
    }
}
