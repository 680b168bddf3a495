//! Each host name is looked up on a thread of its own, since that can block for many seconds.

use super::mail::{Inbox, Request};
use crate::link::address::look_up;
use crate::link::setup::Ticket;
use crate::sys::spawn;
use std::collections::BTreeMap;
use std::sync::Arc;

/// Names under way at once, for one client and for all. Further ones wait their turn.
const MAX_FOR_CLIENT: usize = 64;
const MAX_RUNNING: usize = 1024;

pub(super) struct Lookups {
    requests: Arc<Inbox<Request>>,
    /// The names that each dial or listener waits for, and its client.
    waiting: BTreeMap<Ticket, (u64, Vec<String>)>,
    /// With the client that asked first. All who want a name share its one lookup.
    running: BTreeMap<String, u64>,
}

impl Lookups {
    pub(super) fn new(requests: Arc<Inbox<Request>>) -> Self {
        Self { requests, waiting: BTreeMap::new(), running: BTreeMap::new() }
    }

    /// `Resolved` follows.
    pub(super) fn start(&mut self, ticket: Ticket, client: u64, name: &str) {
        self.waiting.entry(ticket).or_insert((client, Vec::new())).1.push(name.into());
        self.run_if_room(client, name);
    }

    /// A lookup that has started runs to its end, since nothing can stop it.
    pub(super) fn cancel(&mut self, ticket: Ticket) {
        self.waiting.remove(&ticket);
    }

    /// Returns who waited for the name.
    pub(super) fn finish(&mut self, name: &str) -> Vec<Ticket> {
        self.running.remove(name);
        let (mut served, mut waiting) = (Vec::new(), std::mem::take(&mut self.waiting));
        // The last client that had no room. Asking for each of its names would cost far more.
        let mut full = None;
        waiting.retain(|&ticket, (client, names)| {
            served.extend((names.extract_if(.., |one| one == name).count() > 0).then_some(ticket));
            if full != Some(*client) && !names.iter().all(|other| self.run_if_room(*client, other))
            {
                full = Some(*client);
            }
            !names.is_empty()
        });
        self.waiting = waiting;
        served
    }

    /// Returns whether it runs.
    fn run_if_room(&mut self, client: u64, name: &str) -> bool {
        if self.running.contains_key(name) {
            return true;
        }
        if self.running.len() >= MAX_RUNNING
            || self.running.values().filter(|&&asker| asker == client).count() >= MAX_FOR_CLIENT
        {
            return false;
        }
        self.running.insert(name.into(), client);
        let (requests, asked) = (Arc::downgrade(&self.requests), name.to_owned());
        let work = move || {
            let found = look_up(&asked);
            if let Some(requests) = requests.upgrade() {
                requests.send(Request::Resolved(asked, found));
            }
        };
        if let Err(error) = spawn("verbring-names", work) {
            self.requests.send(Request::Resolved(name.into(), Err(error)));
        }
        true
    }
}
