//! Ending things, in the order that verbs demand: stop admitting, disconnect, error state, drain,
//! windows, queue pair, endpoint; and last the share's regions and queues.

use super::{Control, Phase};
use crate::error::Error;
use crate::link::setup::{Refusal, Setup, Ticket};
use crate::link::verbs::device::{Endpoint, Window};
use crate::link::verbs::greeting::encode_refusal;
use crate::link::verbs::mailbox::{Notice, Request};
use crate::link::verbs::pair::Fault;
use crate::link::verbs::share::{Share, ShareId};

/// How long a stopped queue pair gets to say that it has left the SRQ. Some never do.
const DRAIN_NANOSECONDS: u64 = 50_000_000;

impl Control {
    /// Drops a listener or a handshake; a knock that was not answered is told `why`.
    pub(crate) fn forget(&mut self, ticket: Ticket, why: Refusal) {
        let Some(endpoint) = self.tickets.remove(&ticket) else { return };
        if self.listeners.remove(&endpoint).is_some() {
            return self.provider.destroy_endpoint(endpoint);
        }
        let connection = self.connection(endpoint);
        connection.ticket = None;
        if connection.place.is_some() {
            return self.stop(endpoint);
        }
        if matches!(connection.phase, Phase::Knocking(..)) {
            self.provider.reject(endpoint, &encode_refusal(why));
        }
        self.destroy(endpoint);
    }

    pub(crate) fn stop_admitting(&mut self) {
        while let Some(&ticket) = self.tickets.keys().next() {
            self.forget(ticket, Refusal::Failed);
        }
    }

    /// Reports `error` for a listener or a handshake, or `fault` for a connection that is up.
    pub(super) fn fail(&mut self, endpoint: Endpoint, fault: Fault, error: Error) {
        let connection = self.connections.get(&endpoint);
        let ticket = connection
            .map_or(self.listeners.get(&endpoint).copied(), |connection| connection.ticket);
        if let Some(ticket) = ticket {
            self.forget(ticket, Refusal::Failed);
            self.news.push(Setup::Failed { ticket, error });
        } else if let Some(connection) = connection
            && let (Phase::Up, Some(place)) = (&connection.phase, connection.place)
        {
            self.share(place.share).notify(Notice::Failed(place.seat, fault));
        }
    }

    pub(super) fn fail_shares(&mut self, affected: impl Fn(ShareId, &Share) -> bool) {
        let failing = self.shares.iter().filter(|(id, share)| affected(**id, share));
        for id in failing.map(|(&id, _)| id).collect::<Vec<_>>() {
            self.share(id).failed = true;
            for endpoint in self.endpoints_of(id) {
                self.fail(endpoint, Fault::Device, Fault::Device.into());
            }
        }
    }

    /// A failed share would otherwise keep its memory locked until its client detaches.
    pub(super) fn retire_failed(&mut self) {
        let failed = self.shares.iter().filter(|(_, share)| share.failed && !share.retired);
        for id in failed.map(|(&id, _)| id).collect::<Vec<_>>() {
            if self.endpoints_of(id).is_empty() {
                self.share(id).retired = true;
                self.share(id).notify(Notice::Retired);
            }
        }
    }

    fn endpoints_of(&self, id: ShareId) -> Vec<Endpoint> {
        let seated = self
            .connections
            .iter()
            .filter(|(_, connection)| connection.place.is_some_and(|place| place.share == id));
        seated.map(|(&endpoint, _)| endpoint).collect()
    }

    pub(super) fn stop(&mut self, endpoint: Endpoint) {
        let connection = self.connection(endpoint);
        let (Phase::Connecting(..) | Phase::Up, Some(place)) =
            (&connection.phase, connection.place)
        else {
            return;
        };
        connection.phase = Phase::Draining;
        self.provider.disconnect(endpoint);
        self.provider.stop_qp(place.qp);
        self.draining.insert(endpoint, None);
    }

    /// Ends the drains that are complete or overdue, and returns the next deadline.
    pub(super) fn check_drains(&mut self, now: u64) -> Option<u64> {
        self.draining.retain(|endpoint, deadline| {
            let Some(connection) = self.connections.get_mut(endpoint) else { return false };
            let Some(place) = connection.place else { return false };
            let Some(share) = self.shares.get_mut(&place.share) else { return false };
            let drained = connection.took_last_receive || !share.uses_srq(place.seat);
            let over = drained || now >= *deadline.get_or_insert(now + DRAIN_NANOSECONDS);
            if over {
                connection.phase = Phase::Stopped;
                share.notify(Notice::Stopped { seat: place.seat, drained });
            }
            !over
        });
        self.draining.values().flatten().min().copied()
    }

    pub(super) fn destroy_stopped(&mut self, endpoint: Endpoint, windows: Vec<Window>) {
        let place = self.connection(endpoint).place.expect("a stopped connection has a seat");
        let share = self.shares.get_mut(&place.share).expect("it sent the request");
        share.destroy_windows(&mut *self.provider, windows);
        share.add_windows(&mut *self.provider);
        self.destroy(endpoint);
        self.share(place.share).notify(Notice::Destroyed(place.seat));
    }

    fn destroy(&mut self, endpoint: Endpoint) {
        if let Some(place) =
            self.connections.remove(&endpoint).and_then(|connection| connection.place)
        {
            self.by_qp.remove(&place.qp);
            self.draining.remove(&endpoint);
            self.provider.destroy_qp(endpoint);
        }
        self.provider.destroy_endpoint(endpoint);
    }

    /// For a `Nic` that is being dropped, on any thread: ends its DMA now, and leaves the rest,
    /// which is slower, to the control thread.
    pub(crate) fn release(&mut self, id: ShareId, mut bound: Vec<Window>) {
        let endpoints = self.endpoints_of(id);
        for &endpoint in &endpoints {
            self.fail(endpoint, Fault::Disconnected, crate::ErrorKind::Detached.into());
            self.stop(endpoint);
        }
        let Some(mut share) = self.shares.remove(&id) else { return };
        for request in share.mailbox.take_requests() {
            if let Request::Destroy(_, windows) = request {
                bound.extend(windows);
            }
        }
        share.destroy_windows(&mut *self.provider, bound);
        endpoints.into_iter().for_each(|endpoint| self.destroy(endpoint));
        self.released.push(share);
        self.provider.waker()();
    }

    pub(super) fn destroy_released(&mut self) {
        self.released.drain(..).for_each(|share| share.destroy(&mut *self.provider));
    }
}

impl Drop for Control {
    /// The connector and every `Nic` are gone by now.
    fn drop(&mut self) {
        self.destroy_released();
    }
}
