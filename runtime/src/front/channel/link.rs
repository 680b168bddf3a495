//! What a channel knows of its connection.

use super::order::Order;
use super::{Channel, Shared};
use crate::memory::PostponedDrops;
use crate::sys::lock;
use crate::{Completion, Connection, Error, Event};
use slab::Slab;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::{Mutex, Weak};
use std::task::Waker;

/// A connection, and how many times the channel has opened one.
pub(super) type Session = (Connection, u64);

#[derive(Default)]
pub(super) struct Link {
    /// Locked after the dispatcher, and never before.
    pub state: Mutex<LinkState>,
    /// The number of the open session or 0, and its connection, for calls to read with no lock.
    session: AtomicU64,
    connection: AtomicU64,
}

impl Link {
    pub(super) fn hear(&self, completion: Completion) {
        let state = &mut *lock(&self.state);
        state.hear(completion);
        let (connection, session) = state.session_after(0).unwrap_or((Connection::NONE, 0));
        // Relaxed, then Release: whoever reads a session reads its connection, or a later one.
        self.connection.store(connection.to_bits(), Relaxed);
        self.session.store(session, Release);
    }

    /// It may have ended, and then what is sent on it is turned back.
    #[inline]
    pub(super) fn last_session(&self) -> Option<Session> {
        // Acquire, then Relaxed: pairs with `hear`.
        let session = self.session.load(Acquire);
        let connection = Connection::from_bits(self.connection.load(Relaxed));
        (session != 0).then_some((connection, session))
    }
}

/// What the pump has heard of the connect.
#[derive(Default)]
pub(super) struct LinkState {
    pub has_connect: bool,
    /// The connect's `user_data`, and its handle once it has opened.
    pub connect: Option<u64>,
    pub connection: Option<Connection>,
    pub is_up: bool,
    /// How many sessions have opened, and how many connects have ended.
    sessions: u64,
    pub ends: u64,
    /// Whether this side has asked for the connect's end.
    pub is_closing: bool,
    /// Takes the calls while the open session drains, which lasts as long as its slowest call.
    pub stand_in: Option<Channel>,
    /// That and earlier ones, which live on while they have calls.
    pub stand_ins: Vec<Weak<Shared>>,
    /// Why it is not up.
    pub failure: Option<Error>,
    pub waiters: Slab<Waker>,
    pub order: Order,
}

impl LinkState {
    fn hear(&mut self, completion: Completion) {
        // Dropping it takes the dispatcher's lock.
        self.stand_in.take().into_iter().for_each(PostponedDrops::postpone);
        self.is_up = matches!(completion.result, Ok(Event::Connected));
        match completion.result {
            Ok(Event::Disconnected(error)) | Err(error) => self.failure = Some(error),
            Ok(_) => {
                (self.connection, self.failure) = (Some(completion.connection), None);
                self.sessions += 1;
            }
        }
        if !completion.more {
            (self.has_connect, self.connect, self.connection) = (false, None, None);
            (self.is_closing, self.ends) = (false, self.ends + 1);
        }
        if self.is_up || !completion.more {
            self.waiters.iter().for_each(|(_, waker)| waker.wake_by_ref());
        }
    }

    /// The open session and its number, if that is later than `stale`.
    pub(super) fn session_after(&self, stale: u64) -> Option<Session> {
        let connection = self.connection.filter(|_| self.is_up && self.sessions > stale)?;
        Some((connection, self.sessions))
    }
}

pub(super) struct Waiter<'a>(pub &'a Mutex<LinkState>, pub usize);

impl Drop for Waiter<'_> {
    fn drop(&mut self) {
        lock(self.0).waiters.remove(self.1);
    }
}
