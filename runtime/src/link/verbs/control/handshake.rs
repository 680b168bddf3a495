//! From an address or a request to an established queue pair.

use super::{Connection, Control, Phase, Place, cm_error};
use crate::error::{Error, ErrorKind, Result};
use crate::info::{BulkPath, ConnectionInfo, Transport};
use crate::link::data::LinkHandle;
use crate::link::setup::{ClientParams, Refusal, Setup, Target, Ticket};
use crate::link::verbs::device::{Endpoint, Proposal, ReadDepths};
use crate::link::verbs::greeting::{Greeting, encode_refusal};
use crate::link::verbs::mailbox::Notice;
use crate::link::verbs::queue_pair::{Fault, Terms};
use crate::wire::PIECE;
use std::net::SocketAddr;
use std::sync::Arc;

impl Control {
    pub(crate) fn listen(&mut self, ticket: Ticket, target: &Target) -> Result<Target> {
        let listening = self.provider.listen(socket_address(target)?);
        let (endpoint, bound) = listening.map_err(|cause| cm_error("listen", cause))?;
        self.tickets.insert(ticket, endpoint);
        self.listeners.insert(endpoint, ticket);
        Ok(Target::Socket(bound))
    }

    pub(crate) fn dial(
        &mut self,
        ticket: Ticket,
        target: &Target,
        client: &Arc<ClientParams>,
    ) -> Result<()> {
        let peer = socket_address(target)?;
        let endpoint = self.provider.resolve_address(client.config.source_address, peer);
        let endpoint = endpoint.map_err(|cause| cm_error("connect", cause))?;
        self.begin(ticket, endpoint, peer, Phase::Resolving(Arc::clone(client)));
        Ok(())
    }

    fn begin(&mut self, ticket: Ticket, endpoint: Endpoint, peer: SocketAddr, phase: Phase) {
        let connection =
            Connection { ticket: Some(ticket), peer, phase, place: None, took_last_receive: false };
        self.tickets.insert(ticket, endpoint);
        self.connections.insert(endpoint, connection);
    }

    /// Takes one step of a handshake, unless it was given up.
    pub(super) fn advance(
        &mut self,
        endpoint: Endpoint,
        step: impl FnOnce(&mut Self, Endpoint) -> Result<()>,
    ) {
        if self.connections.get(&endpoint).is_some_and(|connection| connection.ticket.is_some())
            && let Err(error) = step(self, endpoint)
        {
            self.fail(endpoint, Fault::Disconnected, error);
        }
    }

    pub(super) fn resolve_route(&mut self, endpoint: Endpoint) -> Result<()> {
        let Phase::Resolving(client) = &self.connection(endpoint).phase else { return Ok(()) };
        let class = client.config.type_of_service;
        self.provider
            .resolve_route(endpoint, class)
            .map_err(|cause| cm_error("find a route", cause))
    }

    pub(super) fn connect(&mut self, endpoint: Endpoint) -> Result<()> {
        let Phase::Resolving(client) = &self.connection(endpoint).phase else { return Ok(()) };
        let client = Arc::clone(client);
        let proposal = self.qp_index(endpoint, &client, None)?;
        self.provider.connect(endpoint, &proposal).map_err(|cause| cm_error("connect", cause))
    }

    pub(super) fn conn_request(
        &mut self,
        listener: Endpoint,
        endpoint: Endpoint,
        peer: SocketAddr,
        proposal: &Proposal,
    ) {
        let why = match (self.listeners.get(&listener), Greeting::decode(&proposal.private_data)) {
            (Some(&listener), Ok(greeting)) => {
                let conn_request = self.next_conn_request;
                self.next_conn_request += 1;
                self.begin(
                    conn_request,
                    endpoint,
                    peer,
                    Phase::Requested(greeting, proposal.reads),
                );
                return self.events.push(Setup::ConnRequest { listener, conn_request });
            }
            (_, Err(error)) if error.kind() == ErrorKind::VersionMismatch => Refusal::Version,
            _ => Refusal::Failed,
        };
        tracing::debug!(%peer, ?why, "refused an rdma handshake");
        self.provider.reject(endpoint, &encode_refusal(why));
        self.provider.destroy_endpoint(endpoint);
    }

    pub(crate) fn accept(
        &mut self,
        conn_request: Ticket,
        client: &Arc<ClientParams>,
    ) -> Result<()> {
        let gone = || Error::new(ErrorKind::PeerLost, "the peer gave up connecting");
        let endpoint = *self.tickets.get(&conn_request).ok_or_else(gone)?;
        let phase = self.connections.get(&endpoint).map(|connection| &connection.phase);
        let Some(&Phase::Requested(greeting, reads)) = phase else { return Err(gone()) };
        let accepted =
            self.qp_index(endpoint, client, Some((greeting, reads))).and_then(|proposal| {
                self.provider.accept(endpoint, &proposal).map_err(|cause| {
                    self.provider.reject(endpoint, &encode_refusal(Refusal::Failed));
                    cm_error("accept", cause)
                })
            });
        accepted.inspect_err(|error| {
            let full = error.kind() == ErrorKind::LimitReached && self.is_full(client.id);
            self.forget(conn_request, if full { Refusal::Full } else { Refusal::Failed });
        })
    }

    /// Makes the endpoint's queue pair, and returns what to tell the peer.
    fn qp_index(
        &mut self,
        endpoint: Endpoint,
        client: &ClientParams,
        dialler: Option<(Greeting, ReadDepths)>,
    ) -> Result<Proposal> {
        let id = self.share_for(endpoint, client)?;
        let resources = self.shares.get_mut(&id).expect("it was just found");
        let (qp_index, qp, mut greeting) =
            resources.qp_index(&mut *self.provider, endpoint, dialler.is_none())?;
        let mut reads = resources.reads();
        if let Some((_, limits)) = dialler {
            reads.outgoing = reads.outgoing.min(limits.outgoing);
            reads.incoming = reads.incoming.min(limits.incoming);
            greeting.reads_answered = reads.incoming;
        }
        self.by_qp.insert(qp, endpoint);
        let connection = self.connection(endpoint);
        connection.place = Some(Place { resources: id, qp_index, qp });
        connection.phase = Phase::Connecting(reads, dialler.map(|dialler| dialler.0));
        Ok(Proposal { private_data: greeting.encode(), reads })
    }

    pub(super) fn establish(&mut self, endpoint: Endpoint, private_data: &[u8]) -> Result<()> {
        let connection = self.connection(endpoint);
        let (&Phase::Connecting(reads, dialler), Some(place), Some(ticket)) =
            (&connection.phase, connection.place, connection.ticket)
        else {
            return Ok(());
        };
        let theirs = dialler.map_or_else(|| Greeting::decode(private_data), Ok)?;
        (connection.phase, connection.ticket) = (Phase::Up, None);
        let peer = format!("{}://{}", Transport::Rdma, connection.peer);
        self.tickets.remove(&ticket);

        let ece = self.provider.ece(place.qp);
        let resources = self.resources(place.resources);
        let offers = theirs.takes_offers && reads.incoming > 0;
        let bulk_path = if offers { resources.bulk_path() } else { BulkPath::Fragments };
        let terms = Terms {
            credits: theirs.credits,
            peer_lends: theirs.lends,
            offers,
            needs_fence: resources.capabilities.needs_fence && resources.memories.are_wanted(),
            read_depth: reads.outgoing.min(theirs.reads_answered),
            max_piece: (PIECE as u32)
                .min(theirs.max_transfer)
                .min(resources.capabilities.max_message),
        };
        resources.notify(Notice::Established(place.qp_index, terms));
        let info = ConnectionInfo {
            device: resources.capabilities.name.clone(),
            shared_receive_queue: resources.uses_srq(place.qp_index),
            ece,
            ..ConnectionInfo::new(Transport::Rdma, peer, bulk_path)
        };
        let link = LinkHandle::OnDevice { device: place.resources.nic, number: place.qp_index };
        self.events.push(Setup::Up { ticket, link, info });
        Ok(())
    }
}

fn socket_address(target: &Target) -> Result<SocketAddr> {
    match target {
        Target::Socket(address) => Ok(*address),
        Target::Name(_) => Err(Error::new(ErrorKind::InvalidInput, "write it as rdma://host:port")),
    }
}
