//! Ending things, in the order that verbs demand: stop admitting, disconnect, error state, drain,
//! windows, queue pair, endpoint; and last the device's regions and queues.

use super::{Control, Phase};
use crate::error::Error;
use crate::link::setup::{Refusal, Setup, Ticket};
use crate::link::verbs::device::{Endpoint, Window};
use crate::link::verbs::greeting::encode_refusal;
use crate::link::verbs::mailbox::{Notice, Request};
use crate::link::verbs::queue_pair::Fault;
use crate::link::verbs::resources::{DeviceResources, ResourcesId};

/// How long a stopped queue pair gets to say that it has left the SRQ. Some never do.
const DRAIN_NANOSECONDS: u64 = 50_000_000;

impl Control {
    /// Drops a listener or a handshake; a connection request that was not answered is told `why`.
    pub(crate) fn forget(&mut self, ticket: Ticket, why: Refusal) {
        let Some(endpoint) = self.tickets.remove(&ticket) else { return };
        self.dials.remove(&ticket);
        if self.listeners.remove(&endpoint).is_some() {
            return self.provider.destroy_endpoint(endpoint);
        }
        let connection = self.connection(endpoint);
        connection.ticket = None;
        if connection.place.is_some() {
            return self.stop(endpoint);
        }
        if matches!(connection.phase, Phase::Requested(..)) {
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
        let listener = self.listeners.get(&endpoint).map(|listener| listener.ticket);
        let ticket = connection.map_or(listener, |connection| connection.ticket);
        if let Some(ticket) = ticket {
            self.forget(ticket, Refusal::Failed);
            self.events.push(Setup::Failed { ticket, error });
        } else if let Some(connection) = connection
            && let (Phase::Up, Some(place)) = (&connection.phase, connection.place)
        {
            self.resources(place.resources).notify(Notice::Failed(place.qp_index, fault));
        }
    }

    pub(super) fn fail_resources(
        &mut self,
        affected: impl Fn(ResourcesId, &DeviceResources) -> bool,
    ) {
        let failing = self.resources.iter().filter(|(id, resources)| affected(**id, resources));
        for id in failing.map(|(&id, _)| id).collect::<Vec<_>>() {
            self.resources(id).failed = true;
            for endpoint in self.endpoints_of(id) {
                self.fail(endpoint, Fault::Device, Fault::Device.into());
            }
        }
    }

    /// Failed resources would otherwise keep their memory locked until their client detaches.
    pub(super) fn retire_failed(&mut self) {
        let failed =
            self.resources.iter().filter(|(_, resources)| resources.failed && !resources.retired);
        for id in failed.map(|(&id, _)| id).collect::<Vec<_>>() {
            if self.endpoints_of(id).is_empty() {
                self.resources(id).retired = true;
                self.resources(id).notify(Notice::Retired);
            }
        }
    }

    fn endpoints_of(&self, id: ResourcesId) -> Vec<Endpoint> {
        let placed = self
            .connections
            .iter()
            .filter(|(_, connection)| connection.place.is_some_and(|place| place.resources == id));
        placed.map(|(&endpoint, _)| endpoint).collect()
    }

    pub(super) fn stop(&mut self, endpoint: Endpoint) {
        let connection = self.connection(endpoint);
        let (Phase::Connecting(..) | Phase::Up, Some(place)) =
            (&connection.phase, connection.place)
        else {
            return;
        };
        if connection.is_unanswered {
            return;
        }
        connection.phase = Phase::Draining;
        self.provider.disconnect(endpoint);
        self.provider.stop_qp(place.qp);
        self.draining.insert(endpoint, None);
    }

    /// For an event that ends a dial, if this is one. One that was given up can be stopped now.
    pub(super) fn note_answer(&mut self, endpoint: Endpoint, is_from_peer: bool) {
        let Some(connection) = self.connections.get_mut(&endpoint) else { return };
        let (true, Some(place)) = (std::mem::take(&mut connection.is_unanswered), connection.place)
        else {
            return;
        };
        self.unanswered.remove(connection.ends, endpoint, is_from_peer, self.now);
        if connection.ticket.is_none() {
            self.stop(endpoint);
            if !self.resources.contains_key(&place.resources) {
                self.destroy(endpoint);
            }
        }
    }

    /// Ends the drains that are complete or overdue, and returns the next deadline.
    pub(super) fn check_drains(&mut self, now: u64) -> Option<u64> {
        self.draining.retain(|endpoint, deadline| {
            let Some(connection) = self.connections.get_mut(endpoint) else { return false };
            let Some(place) = connection.place else { return false };
            let Some(resources) = self.resources.get_mut(&place.resources) else { return false };
            let drained = connection.took_last_receive || !resources.uses_srq(place.qp_index);
            let over = drained || now >= *deadline.get_or_insert(now + DRAIN_NANOSECONDS);
            if over {
                connection.phase = Phase::Stopped;
                resources.notify(Notice::Stopped { qp_index: place.qp_index, drained });
            }
            !over
        });
        self.draining.values().flatten().min().copied()
    }

    pub(super) fn destroy_stopped(&mut self, endpoint: Endpoint, windows: Vec<Window>) {
        let place = self.connection(endpoint).place.expect("a stopped connection has a qp_index");
        let resources = self.resources.get_mut(&place.resources).expect("it sent the request");
        resources.destroy_windows(&mut *self.provider, windows);
        resources.add_windows(&mut *self.provider);
        self.destroy(endpoint);
        self.resources(place.resources).notify(Notice::Destroyed(place.qp_index));
    }

    fn destroy(&mut self, endpoint: Endpoint) {
        if let Some(place) =
            self.connections.remove(&endpoint).and_then(|connection| connection.place)
        {
            self.by_qp.remove(&place.qp);
            self.draining.remove(&endpoint);
            let mut destroy = || self.provider.destroy_qp(endpoint);
            match self.resources.get(&place.resources) {
                Some(resources) => resources.mailbox.gate.shut_for(destroy),
                // Its `Nic` is being dropped, and polls no more.
                None => destroy(),
            }
        }
        self.provider.destroy_endpoint(endpoint);
    }

    /// For a `Nic` that is being dropped, on any thread: ends its DMA now, and leaves the rest,
    /// which is slower, to the control thread.
    pub(crate) fn release(&mut self, id: ResourcesId, mut bound: Vec<Window>) {
        let endpoints = self.endpoints_of(id);
        for &endpoint in &endpoints {
            self.fail(endpoint, Fault::Disconnected, crate::ErrorKind::Detached.into());
            self.stop(endpoint);
        }
        let Some(mut resources) = self.resources.remove(&id) else { return };
        for request in resources.mailbox.take_requests() {
            if let Request::Destroy(_, windows) = request {
                bound.extend(windows);
            }
        }
        resources.destroy_windows(&mut *self.provider, bound);
        for endpoint in endpoints {
            // One that never came up has no window, and no work that names the client's memory.
            if !self.connection(endpoint).is_unanswered {
                self.destroy(endpoint);
            }
        }
        self.released.push((id, resources));
        self.provider.waker()();
    }

    pub(super) fn destroy_released(&mut self) {
        // An unanswered dial keeps the queues, but needs none of the client's memory.
        for (_, resources) in &mut self.released {
            resources.release_memories(&mut *self.provider);
        }
        let places = || self.unanswered.endpoints().filter_map(|it| self.connections[&it].place);
        let is_unused = |(id, _): &mut (ResourcesId, _)| places().all(|it| it.resources != *id);
        for (_, resources) in self.released.extract_if(.., is_unused) {
            resources.destroy(&mut *self.provider);
        }
    }
}

impl Drop for Control {
    /// The connector and every `Nic` are gone by now.
    fn drop(&mut self) {
        for endpoint in Vec::from_iter(self.unanswered.endpoints()) {
            self.note_answer(endpoint, false);
        }
        self.destroy_released();
    }
}
