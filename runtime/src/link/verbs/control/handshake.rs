//! From an address or a request to an established queue pair.

use super::{Connection, Control, Phase, Place, cm_error};
use crate::error::{Error, ErrorKind, Result};
use crate::info::{BulkPath, ConnectionInfo, Transport};
use crate::link::setup::{NewLink, Refusal, Setup, Target, Tenant, Ticket};
use crate::link::verbs::QueuePairId;
use crate::link::verbs::device::{Endpoint, Proposal, ReadDepths};
use crate::link::verbs::greeting::{Greeting, encode_refusal};
use crate::link::verbs::mailbox::Notice;
use crate::link::verbs::pair::{Fault, Terms};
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
        tenant: &Arc<Tenant>,
    ) -> Result<()> {
        let peer = socket_address(target)?;
        let endpoint = self.provider.resolve_address(tenant.config.source_address, peer);
        let endpoint = endpoint.map_err(|cause| cm_error("connect", cause))?;
        self.begin(ticket, endpoint, peer, Phase::Resolving(Arc::clone(tenant)));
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
        let Phase::Resolving(tenant) = &self.connection(endpoint).phase else { return Ok(()) };
        let class = tenant.config.type_of_service;
        self.provider
            .resolve_route(endpoint, class)
            .map_err(|cause| cm_error("find a route", cause))
    }

    pub(super) fn connect(&mut self, endpoint: Endpoint) -> Result<()> {
        let Phase::Resolving(tenant) = &self.connection(endpoint).phase else { return Ok(()) };
        let tenant = Arc::clone(tenant);
        let proposal = self.seat(endpoint, &tenant, None)?;
        self.provider.connect(endpoint, &proposal).map_err(|cause| cm_error("connect", cause))
    }

    pub(super) fn knock(
        &mut self,
        listener: Endpoint,
        endpoint: Endpoint,
        peer: SocketAddr,
        proposal: &Proposal,
    ) {
        let why = match (self.listeners.get(&listener), Greeting::decode(&proposal.private_data)) {
            (Some(&listener), Ok(greeting)) => {
                let knock = self.next_knock;
                self.next_knock += 1;
                self.begin(knock, endpoint, peer, Phase::Knocking(greeting, proposal.reads));
                return self.news.push(Setup::Knock { listener, knock });
            }
            (_, Err(error)) if error.kind() == ErrorKind::VersionMismatch => Refusal::Version,
            _ => Refusal::Failed,
        };
        tracing::debug!(%peer, ?why, "refused an rdma handshake");
        self.provider.reject(endpoint, &encode_refusal(why));
        self.provider.destroy_endpoint(endpoint);
    }

    pub(crate) fn accept(&mut self, knock: Ticket, tenant: &Arc<Tenant>) -> Result<()> {
        let gone = || Error::new(ErrorKind::PeerLost, "the peer gave up connecting");
        let endpoint = *self.tickets.get(&knock).ok_or_else(gone)?;
        let phase = self.connections.get(&endpoint).map(|connection| &connection.phase);
        let Some(&Phase::Knocking(greeting, reads)) = phase else { return Err(gone()) };
        let accepted = self.seat(endpoint, tenant, Some((greeting, reads))).and_then(|proposal| {
            self.provider.accept(endpoint, &proposal).map_err(|cause| {
                self.provider.reject(endpoint, &encode_refusal(Refusal::Failed));
                cm_error("accept", cause)
            })
        });
        accepted.inspect_err(|error| {
            let full = error.kind() == ErrorKind::LimitReached && self.is_full(tenant.id);
            self.forget(knock, if full { Refusal::Full } else { Refusal::Failed });
        })
    }

    /// Makes the endpoint's queue pair, and returns what to tell the peer.
    fn seat(
        &mut self,
        endpoint: Endpoint,
        tenant: &Tenant,
        dialler: Option<(Greeting, ReadDepths)>,
    ) -> Result<Proposal> {
        let id = self.share_for(endpoint, tenant)?;
        let share = self.shares.get_mut(&id).expect("it was just found");
        let (seat, qp, mut greeting) =
            share.seat(&mut *self.provider, endpoint, dialler.is_none())?;
        let mut reads = share.reads();
        if let Some((_, limits)) = dialler {
            reads.outgoing = reads.outgoing.min(limits.outgoing);
            reads.incoming = reads.incoming.min(limits.incoming);
            greeting.reads_answered = reads.incoming;
        }
        self.by_qp.insert(qp, endpoint);
        let connection = self.connection(endpoint);
        connection.place = Some(Place { share: id, seat, qp });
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
        let share = self.share(place.share);
        let offers = theirs.takes_offers && reads.incoming > 0;
        let bulk_path = if offers { share.bulk_path() } else { BulkPath::Fragments };
        let terms = Terms {
            credits: theirs.credits,
            peer_lends: theirs.lends,
            offers,
            needs_fence: share.capabilities.needs_fence && share.memories.are_wanted(),
            read_depth: reads.outgoing.min(theirs.reads_answered),
            max_piece: (PIECE as u32).min(theirs.max_transfer).min(share.capabilities.max_message),
        };
        share.notify(Notice::Established(place.seat, terms));
        let info = ConnectionInfo {
            device: share.capabilities.name.clone(),
            shared_receive_queue: share.uses_srq(place.seat),
            ece,
            ..ConnectionInfo::new(Transport::Rdma, peer, bulk_path)
        };
        let link = NewLink::Verbs(QueuePairId { nic: place.share.nic, seat: place.seat });
        self.news.push(Setup::Up { ticket, link, info });
        Ok(())
    }
}

fn socket_address(target: &Target) -> Result<SocketAddr> {
    match target {
        Target::Socket(address) => Ok(*address),
        Target::Name(_) => Err(Error::new(ErrorKind::InvalidInput, "write it as rdma://host:port")),
    }
}
