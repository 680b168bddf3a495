//! From an address or a request to an established queue pair.

use super::challenges::{Course, Verdict, never_settled};
use super::{Connection, Control, Dial, Ends, Phase, Place, cm_error, socket_address};
use crate::error::{Error, ErrorKind, Result};
use crate::info::{BulkPath, ConnectionInfo, Transport};
use crate::link::data::LinkHandle;
use crate::link::setup::{ClientParams, Refusal, Route, Setup, Target, Ticket};
use crate::link::verbs::device::{Endpoint, Proposal, ReadDepths, RejectReason};
use crate::link::verbs::greeting::{
    Challenge, Greeting, ask, decode_refusal, encode_mtu_refusal, encode_refusal,
};
use crate::link::verbs::mailbox::Notice;
use crate::link::verbs::queue_pair::{Fault, Terms};
use crate::trust::nonce;
use crate::wire::PIECE;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

/// How often a dial starts again: for a challenge, or when it is taken for a stale connection. That
/// rejection makes the peer drop the connection, and the next queue pair has another number anyway.
const REDIALS: u8 = 3;
/// More for a dial with a secret: one to fetch a challenge, and one if that runs out meanwhile.
const CHALLENGE_REDIALS: u8 = 2;

/// Parked dials that one poll starts.
const RESUMED_A_POLL: usize = 16;

impl Control {
    pub(crate) fn dial(
        &mut self,
        ticket: Ticket,
        target: &Target,
        route: Route,
        client: &Arc<ClientParams>,
    ) -> Result<()> {
        let redials = REDIALS + client.config.secret.as_ref().map_or(0, |_| CHALLENGE_REDIALS);
        self.start_dial(ticket, socket_address(target)?, route, client, redials)
    }

    fn start_dial(
        &mut self,
        ticket: Ticket,
        peer: SocketAddr,
        route: Route,
        client: &Arc<ClientParams>,
        redials: u8,
    ) -> Result<()> {
        let source = route.source.map(|ip| ip.to_canonical());
        let endpoint = self.provider.resolve_address(source, peer);
        let endpoint = endpoint.map_err(|cause| cm_error("connect", cause))?;
        self.begin(ticket, endpoint, Ends { source, peer }, Phase::Resolving);
        self.dials
            .insert(ticket, Dial { client: Arc::clone(client), route, redials, answered: None });
        Ok(())
    }

    pub(super) fn rejected(&mut self, endpoint: Endpoint, reason: RejectReason, data: &[u8]) {
        let mut error = explain_rejection(reason, data);
        if let Some(&Connection { ticket: Some(ticket), ends, .. }) =
            self.connections.get(&endpoint)
            && let Some(Dial { client, route, redials, answered }) = self.dials.remove(&ticket)
        {
            // The very challenge that was answered comes back only with a refusal.
            let challenge = Challenge::decode(data)
                .filter(|&new| client.config.secret.is_some() && answered != Some(new));
            if let Some(challenge) = challenge {
                self.challenges.learn(ends, challenge, self.now);
                error = never_settled();
            }
            if (challenge.is_some() || reason == RejectReason::STALE) && redials > 0 {
                self.forget(ticket, Refusal::Failed);
                if let Err(error) = self.start_dial(ticket, ends.peer, route, &client, redials - 1)
                {
                    self.events.push(Setup::Failed { ticket, error });
                }
                return;
            }
        }
        self.fail(endpoint, Fault::Disconnected, error);
    }

    fn begin(&mut self, ticket: Ticket, endpoint: Endpoint, ends: Ends, phase: Phase) {
        let connection = Connection {
            ticket: Some(ticket),
            ends,
            phase,
            place: None,
            took_last_receive: false,
            is_unanswered: false,
            reply: None,
        };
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

    /// Its ticket and client, if it is a dial that has yet to send its request.
    fn resolving(&mut self, endpoint: Endpoint) -> Option<(Ticket, Arc<ClientParams>)> {
        let Connection { phase: Phase::Resolving, ticket: Some(ticket), .. } =
            *self.connection(endpoint)
        else {
            return None;
        };
        Some((ticket, Arc::clone(&self.dials.get(&ticket)?.client)))
    }

    pub(super) fn resolve_route(&mut self, endpoint: Endpoint) -> Result<()> {
        let Some((_, client)) = self.resolving(endpoint) else { return Ok(()) };
        let class = client.config.type_of_service;
        self.provider
            .resolve_route(endpoint, class)
            .map_err(|cause| cm_error("find a route", cause))
    }

    pub(super) fn connect(&mut self, endpoint: Endpoint) -> Result<()> {
        let Some((ticket, client)) = self.resolving(endpoint) else { return Ok(()) };
        let ends = self.connection(endpoint).ends;
        // Queue pairs that were rejected with a challenge may hold the last indexes for a moment.
        if self.unanswered.has_to_wait(ends, self.now)
            || (client.config.secret.is_some() && self.is_full(client.id))
        {
            self.parked.push_back(ticket);
            return Ok(());
        }
        let Some(secret) = &client.config.secret else {
            let (greeting, proposal) = self.prepare_qp(endpoint, &client, None)?;
            return self
                .request(endpoint, Proposal { private_data: greeting.encode(), ..proposal });
        };
        let is_under_way = |other| self.dials.contains_key(&other);
        let course = self.challenges.course(ends, ticket, self.now, is_under_way);
        if matches!(course, Course::Wait) {
            self.parked.push_back(ticket);
            return Ok(());
        }
        let (greeting, mut proposal) = self.prepare_qp(endpoint, &client, None)?;
        if let Course::Answer(challenge) = course {
            let reply;
            (proposal.private_data, reply) = challenge.answer(secret, greeting, nonce()?);
            self.connection(endpoint).reply = Some(Box::new(reply));
            self.dials.entry(ticket).and_modify(|dial| dial.answered = Some(challenge));
        } else {
            proposal.private_data = ask(greeting);
        }
        self.request(endpoint, proposal)
    }

    fn request(&mut self, endpoint: Endpoint, proposal: Proposal) -> Result<()> {
        self.provider.connect(endpoint, &proposal).map_err(|cause| cm_error("connect", cause))?;
        let place = self.connection(endpoint).place.expect("it has just been given a QP index");
        if self.resources(place.resources).capabilities.iwarp {
            let connection = self.connection(endpoint);
            connection.is_unanswered = true;
            let ends = connection.ends;
            self.unanswered.insert(ends, endpoint, self.now);
        }
        Ok(())
    }

    /// Returns whether more may be able to start.
    pub(super) fn resume_parked(&mut self) -> bool {
        let before = self.parked.len();
        for _ in 0..before {
            let ticket = self.parked.pop_front();
            if let Some(&endpoint) = ticket.and_then(|ticket| self.tickets.get(&ticket)) {
                self.advance(endpoint, Self::connect);
            }
            if before - self.parked.len() == RESUMED_A_POLL {
                break;
            }
        }
        // One that failed may be what an earlier one waits for.
        (1..before).contains(&self.parked.len())
    }

    pub(super) fn conn_request(
        &mut self,
        listener: Endpoint,
        endpoint: Endpoint,
        local: IpAddr,
        peer: SocketAddr,
        proposal: &Proposal,
    ) {
        let listener = self.listeners.get(&listener).filter(|listener| listener.answers_on(local));
        let too_large = self.provider.mtus(endpoint).filter(|mtus| mtus.path > mtus.port);
        let mut deny = |error| {
            let peer = Some(format!("{}://{peer}", Transport::Rdma));
            self.events.push(Setup::Denied { peer, error });
        };
        let request = &proposal.private_data;
        let refusal = match (listener, Greeting::decode(request), too_large) {
            // Just what the kernel says where nobody listens.
            (None, ..) => Vec::new(),
            (Some(listener), Ok(greeting), None) => {
                match self.challenger.judge(&listener.secrets, request, self.now) {
                    Ok(Verdict::Admit(reply)) => {
                        let (listener, conn_request) = (listener.ticket, self.next_conn_request);
                        self.next_conn_request += 1;
                        let phase = Phase::Requested(greeting, proposal.reads);
                        self.begin(conn_request, endpoint, Ends { source: None, peer }, phase);
                        self.connection(endpoint).reply = reply.map(Box::new);
                        let affinity = greeting.affinity;
                        return self.events.push(Setup::ConnRequest {
                            listener,
                            conn_request,
                            affinity,
                        });
                    }
                    Ok(Verdict::Challenge(challenge)) => challenge.encode(None),
                    Ok(Verdict::Refuse(why, challenge)) => {
                        deny(why.complaint());
                        challenge.map_or_else(|| encode_refusal(why), |it| it.encode(Some(why)))
                    }
                    Err(_) => encode_refusal(Refusal::Failed),
                }
            }
            // Small messages would pass, and the first large one would end the connection.
            (_, Ok(_), Some(mtus)) => {
                let detail = format!(
                    "its MTU of {} is over this port's {}; give both interfaces the same MTU",
                    mtus.path, mtus.port
                );
                deny(Error::new(ErrorKind::Unreachable, detail));
                encode_mtu_refusal(mtus)
            }
            (_, Err(error), _) if error.kind() == ErrorKind::VersionMismatch => {
                deny(error);
                encode_refusal(Refusal::Version)
            }
            (_, Err(_), _) => encode_refusal(Refusal::Failed),
        };
        tracing::debug!(%peer, %local, "refused an rdma handshake");
        self.provider.reject(endpoint, &refusal);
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
        let accepted = self.prepare_qp(endpoint, client, Some((greeting, reads))).and_then(
            |(own, mut proposal)| {
                let reply = self.connection(endpoint).reply.take();
                proposal.private_data = reply.map_or_else(|| own.encode(), |it| it.encode(own));
                self.provider.accept(endpoint, &proposal).map_err(|cause| {
                    self.provider.reject(endpoint, &encode_refusal(Refusal::Failed));
                    cm_error("accept", cause)
                })
            },
        );
        accepted.inspect_err(|error| {
            let refusal = match error.kind() {
                ErrorKind::LimitReached if self.is_full(client.id) => Refusal::Full,
                _ => Refusal::for_error(error),
            };
            self.forget(conn_request, refusal);
        })
    }

    /// Makes the endpoint's queue pair, and returns what to tell the peer. The caller encodes
    /// the greeting.
    fn prepare_qp(
        &mut self,
        endpoint: Endpoint,
        client: &ClientParams,
        dialler: Option<(Greeting, ReadDepths)>,
    ) -> Result<(Greeting, Proposal)> {
        let id = self.resources_for(endpoint, client)?;
        let resources = self.resources.get_mut(&id).expect("it was just found");
        let (qp_index, qp, mut greeting) =
            resources.place_qp(&mut *self.provider, endpoint, dialler.is_none())?;
        let mut reads = resources.reads();
        if let Some((_, limits)) = dialler {
            reads.outgoing = reads.outgoing.min(limits.outgoing);
            reads.incoming = reads.incoming.min(limits.incoming);
            greeting.reads_answered = reads.incoming;
        }
        let most_retries = 7 - u8::from(resources.capabilities.quirks.seven_retries_never_end);
        let retries = client.config.retry_count.min(most_retries);
        self.by_qp.insert(qp, endpoint);
        let dial = self.connection(endpoint).ticket.and_then(|ticket| self.dials.get(&ticket));
        greeting.affinity = dial.map_or(0, |dial| dial.route.affinity);
        let connection = self.connection(endpoint);
        connection.place = Some(Place { resources: id, qp_index, qp });
        connection.phase = Phase::Connecting(reads, dialler.map(|dialler| dialler.0));
        Ok((greeting, Proposal { private_data: Vec::new(), reads, retries }))
    }

    pub(super) fn establish(&mut self, endpoint: Endpoint, private_data: &[u8]) -> Result<()> {
        let connection = self.connections.get_mut(&endpoint).expect("the connection exists");
        let (&Phase::Connecting(reads, dialler), Some(place), Some(ticket)) =
            (&connection.phase, connection.place, connection.ticket)
        else {
            return Ok(());
        };
        let theirs = dialler.map_or_else(|| Greeting::decode(private_data), Ok)?;
        if self.dials.get(&ticket).is_some_and(|dial| dial.client.config.secret.is_some()) {
            let reply = connection.reply.take().ok_or(Refusal::NoSecret)?;
            reply.is_proved(private_data).then_some(()).ok_or(Refusal::WrongSecret)?;
        }
        (connection.phase, connection.ticket) = (Phase::Up, None);
        let peer = format!("{}://{}", Transport::Rdma, connection.ends.peer);
        self.tickets.remove(&ticket);
        self.dials.remove(&ticket);

        let ece = self.provider.ece(place.qp);
        let resources = self.resources(place.resources);
        let offers = theirs.takes_offers && reads.incoming > 0;
        let bulk_path = if offers { resources.bulk_path() } else { BulkPath::Fragments };
        let allows_rdma = resources.memories.allow_rdma();
        let terms = Terms {
            credits: theirs.credits,
            peer_lends: theirs.lends,
            offers,
            needs_fence: resources.capabilities.quirks.needs_fence && allows_rdma,
            gathers: resources.capabilities.max_elements >= 2,
            read_depth: if allows_rdma { reads.outgoing.min(theirs.reads_answered) } else { 0 },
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

fn explain_rejection(reason: RejectReason, private_data: &[u8]) -> Error {
    let detail = match reason {
        RejectReason::CONSUMER => return decode_refusal(private_data),
        RejectReason::NO_LISTENER | RejectReason::TIMEOUT => return ErrorKind::Refused.into(),
        RejectReason::STALE => {
            "the peer still holds stale connections from this host; connect again in a moment"
                .into()
        }
        RejectReason::INVALID_MTU => {
            "the peer cannot carry this side's MTU; give both interfaces the same MTU".into()
        }
        RejectReason(number) => format!(
            "the peer's rdma_cm rejected the connection with reason {number}; see `dmesg` there"
        ),
    };
    Error::new(ErrorKind::Unreachable, detail)
}
