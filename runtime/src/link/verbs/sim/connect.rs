//! The connection manager: listening, resolving, and the messages that connect and disconnect.

use super::fabric::{End, Fabric, Failure, Owner, Verdict};
use super::fault::DeviceCall;
use super::transport::{RETRY_BUDGET, RETRY_INTERVAL};
use crate::link::verbs::device::{
    Device, Endpoint, Event, Location, Mtus, Proposal, Qp, ReadDepths, RejectReason,
};
use crate::sys::{NEVER, nanos};
use std::net::{IpAddr, SocketAddr};

/// The usual nanoseconds that a message takes: far longer than data, which so overtakes it.
const MAIL_TIME: u64 = 40_000;
/// How long an iWARP dial waits for its answer. Real devices wait for a minute or more.
const MPA_TIME: u64 = 20_000_000_000;

const MAX_PRIVATE_DATA: usize = 56;
const FIRST_FREE_PORT: u16 = 32_768;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Phase {
    Listening,
    Resolved,
    Routed,
    Dialling,
    /// The dialler's process has yet to take the answer.
    Answered,
    Requested,
    Accepting,
    Connected,
    /// Whatever is called on it now fails, through no fault of the caller.
    Over,
}

pub(super) struct EndpointState {
    pub process: usize,
    /// A listener on every address has none.
    pub device: Option<Device>,
    pub end: End,
    pub phase: Phase,
    pub peer_port: usize,
    pub qp: Option<Qp>,
    /// What it listens on, or dials.
    address: SocketAddr,
    /// The most READs that the two sides' proposals so far allow.
    reads: ReadDepths,
    /// As the dialler proposed.
    retries: u8,
    /// When an iWARP dial that has had no answer fails.
    gives_up_at: u64,
}

pub(super) struct Letter {
    message: Message,
    ports: (usize, usize),
    due: u64,
}

enum Message {
    Request(SocketAddr, Proposal),
    Reply(Proposal),
    Ready,
    Reject(RejectReason, Vec<u8>),
    Disconnect,
}

fn is_any(address: IpAddr) -> bool {
    address.is_unspecified() || address.is_loopback()
}

fn endpoint_of(event: &Event) -> Option<Endpoint> {
    match *event {
        Event::AddressResolved(endpoint)
        | Event::RouteResolved(endpoint)
        | Event::Disconnected(endpoint)
        | Event::DeviceRemoved(endpoint)
        | Event::Request { endpoint, .. }
        | Event::Established { endpoint, .. }
        | Event::Rejected { endpoint, .. }
        | Event::Failed { endpoint, .. } => Some(endpoint),
        _ => None,
    }
}

impl Fabric {
    pub(super) fn owner_of(&self, endpoint: Endpoint) -> Verdict<Owner> {
        let state = self.endpoints.get(endpoint.0)?;
        let device = state.device.ok_or_else(|| Failure::Broken("an id has no device".into()))?;
        Ok(Owner { process: state.process, device })
    }

    pub(super) fn qp_of(&self, endpoint: Endpoint) -> Verdict<Qp> {
        let qp = self.endpoints.get(endpoint.0)?.qp;
        qp.ok_or_else(|| Failure::Broken("an id has no queue pair".into()))
    }

    fn add_endpoint(
        &mut self,
        process: usize,
        device: Option<Device>,
        (end, peer_port): (End, usize),
        phase: Phase,
        address: SocketAddr,
    ) -> Endpoint {
        let reads = ReadDepths::default();
        let state = EndpointState {
            process,
            device,
            end,
            phase,
            peer_port,
            qp: None,
            address,
            reads,
            retries: 0,
            gives_up_at: NEVER,
        };
        let endpoint = Endpoint(self.endpoints.insert(state));
        self.ends.insert(end, endpoint);
        endpoint
    }

    fn new_end(&mut self) -> End {
        self.dials += 1;
        End(2 * self.dials)
    }

    fn own_device(&self, process: usize, address: IpAddr) -> Verdict<Device> {
        let port = self.port_at(address).map(|port| &self.ports[port]);
        let port = port.filter(|port| port.host == self.processes[process].host);
        port.ok_or(Failure::Errno(libc::EADDRNOTAVAIL))?.device.ok_or(Failure::Errno(libc::ENODEV))
    }

    /// The listener whose address covers this one. As in rdma_cm, a loopback address is a wildcard,
    /// and a wildcard covers both families.
    fn listener_on(&self, host: usize, address: SocketAddr) -> Option<Endpoint> {
        let listeners = self.endpoints.select(|it| {
            let (bound, wanted) = (it.address.ip(), address.ip());
            (it.phase == Phase::Listening && self.processes[it.process].host == host)
                && it.address.port() == address.port()
                && (bound == wanted || is_any(bound) || is_any(wanted))
        });
        listeners.first().copied().map(Endpoint)
    }

    pub(super) fn locate(&self, process: usize, address: IpAddr) -> Location {
        let mut ports = self.hosts[self.processes[process].host].ports.iter().enumerate();
        let Some((nth, &port)) = ports.find(|&(_, &port)| self.ports[port].address == address)
        else {
            return Location::default();
        };
        let port = &self.ports[port];
        let port = port.device.map(|_| (port.capabilities.name.clone(), 1));
        Location { interfaces: vec![format!("eth{nth}")], port }
    }

    pub(super) fn mtus(&self, endpoint: Endpoint) -> Verdict<Option<Mtus>> {
        let (state, own) = (self.endpoints.get(endpoint.0)?, self.owner_of(endpoint)?.device);
        let (own, peer) = (self.port(own), &self.ports[state.peer_port]);
        let (dialler, listener) = if state.end.is_dialler() { (own, peer) } else { (peer, own) };
        Ok((!own.capabilities.iwarp).then_some(Mtus { path: dialler.mtu, port: listener.mtu }))
    }

    pub(super) fn listen(
        &mut self,
        process: usize,
        at: SocketAddr,
    ) -> Verdict<(Endpoint, SocketAddr)> {
        self.host_mut(process).attempt(DeviceCall::Listen)?;
        let is_bound = !is_any(at.ip());
        let device = is_bound.then(|| self.own_device(process, at.ip())).transpose()?;
        let ports = if at.port() == 0 { FIRST_FREE_PORT..=u16::MAX } else { at.port()..=at.port() };
        let address = ports
            .map(|port| SocketAddr::new(at.ip(), port))
            .find(|&address| self.listener_on(self.processes[process].host, address).is_none())
            .ok_or(Failure::Errno(libc::EADDRINUSE))?;
        let end = (self.new_end(), 0);
        Ok((self.add_endpoint(process, device, end, Phase::Listening, address), address))
    }

    /// Without a source address it takes the host's device on the target's network, or its first.
    pub(super) fn resolve_address(
        &mut self,
        process: usize,
        from: Option<IpAddr>,
        to: SocketAddr,
    ) -> Verdict<Endpoint> {
        let target = self.port_at(to.ip()).ok_or(Failure::Errno(libc::ENETUNREACH))?;
        let network = self.hosts[self.ports[target].host].ports.iter().position(|&it| it == target);
        let own = &self.hosts[self.processes[process].host].ports;
        let nearest = network.and_then(|network| own.get(network)).unwrap_or(&own[0]);
        let device = self.own_device(process, from.unwrap_or(self.ports[*nearest].address))?;
        let is_alike =
            self.port(device).capabilities.iwarp == self.ports[target].capabilities.iwarp;
        let verdict = if is_alike && self.carries(self.port_index(device), target) {
            self.attempt(Owner { process, device }, DeviceCall::ResolveAddress)
        } else {
            Err(Failure::Errno(libc::EHOSTUNREACH))
        };
        let errno = self.defer(verdict)?;
        let end = (self.new_end(), target);
        let endpoint = self.add_endpoint(process, Some(device), end, Phase::Resolved, to);
        self.conclude(endpoint, errno, Event::AddressResolved(endpoint))?;
        Ok(endpoint)
    }

    pub(super) fn resolve_route(&mut self, endpoint: Endpoint) -> Verdict {
        let owner = self.owner_of(endpoint)?;
        self.advance(endpoint, Phase::Resolved, Phase::Routed)?;
        let verdict = self.attempt(owner, DeviceCall::ResolveRoute);
        let errno = self.defer(verdict)?;
        self.conclude(endpoint, errno, Event::RouteResolved(endpoint))
    }

    /// Resolving may fail at once, or with an event whose errno this returns.
    fn defer(&mut self, verdict: Verdict) -> Verdict<Option<i32>> {
        match verdict {
            Err(Failure::Errno(errno)) if self.dice.one_in(2) => Ok(Some(errno)),
            other => other.map(|()| None),
        }
    }

    fn conclude(&mut self, endpoint: Endpoint, errno: Option<i32>, success: Event) -> Verdict {
        let state = self.endpoints.get_mut(endpoint.0)?;
        if errno.is_some() {
            state.phase = Phase::Over;
        }
        let event = errno.map_or(success, |errno| Event::Failed { endpoint, errno });
        self.processes[state.process].events.push_back(event);
        Ok(())
    }

    fn advance(&mut self, endpoint: Endpoint, from: Phase, to: Phase) -> Verdict {
        let phase = &mut self.endpoints.get_mut(endpoint.0)?.phase;
        if *phase == Phase::Over {
            return Err(Failure::Errno(libc::EINVAL));
        }
        rule!(*phase == from, "an id that is {phase:?} cannot become {to:?}");
        *phase = to;
        Ok(())
    }

    /// Checks a proposal, and returns it as the peer will see it.
    fn propose(
        &mut self,
        endpoint: Endpoint,
        proposal: &Proposal,
        call: DeviceCall,
    ) -> Verdict<Proposal> {
        let (owner, qp) = (self.owner_of(endpoint)?, self.qp_of(endpoint)?);
        let (reads, limit) = (proposal.reads, self.port(owner.device).capabilities.reads);
        let is_within = reads.outgoing <= limit.outgoing && reads.incoming <= limit.incoming;
        rule!(is_within, "{reads:?} is more than the device's {limit:?}");
        rule!(proposal.private_data.len() <= MAX_PRIVATE_DATA, "private data is too long");
        self.attempt(owner, call)?;
        if self.qps.get(qp.0)?.failure.is_some() {
            return Err(Failure::Errno(libc::EINVAL));
        }
        let replacement = self.host_mut(owner.process).false_handshake.take();
        let private_data = self.pad(replacement.unwrap_or_else(|| proposal.private_data.clone()));
        let reads = ReadDepths { outgoing: reads.incoming, incoming: reads.outgoing };
        Ok(Proposal { private_data, reads, retries: proposal.retries })
    }

    fn pad(&mut self, mut private_data: Vec<u8>) -> Vec<u8> {
        if self.dice.one_in(2) {
            private_data.resize(MAX_PRIVATE_DATA, 0);
        }
        private_data
    }

    pub(super) fn connect(&mut self, endpoint: Endpoint, proposal: &Proposal) -> Verdict {
        let sent = self.propose(endpoint, proposal, DeviceCall::Connect)?;
        self.advance(endpoint, Phase::Routed, Phase::Dialling)?;
        let is_iwarp = self.port(self.owner_of(endpoint)?.device).capabilities.iwarp;
        let state = self.endpoints.get_mut(endpoint.0)?;
        (state.reads, state.retries) = (proposal.reads, proposal.retries);
        if is_iwarp {
            state.gives_up_at = self.now + MPA_TIME;
            self.timers.insert((state.gives_up_at, state.end));
        }
        let message = Message::Request(state.address, sent);
        self.send(endpoint, message)
    }

    pub(super) fn accept(&mut self, endpoint: Endpoint, proposal: &Proposal) -> Verdict {
        let sent = self.propose(endpoint, proposal, DeviceCall::Accept)?;
        self.advance(endpoint, Phase::Requested, Phase::Accepting)?;
        let reads = &mut self.endpoints.get_mut(endpoint.0)?.reads;
        rule!(proposal.reads.outgoing <= reads.outgoing, "more READs than the dialler answers");
        *reads = proposal.reads;
        self.open_qp(endpoint)?;
        self.send(endpoint, Message::Reply(sent))
    }

    pub(super) fn reject(&mut self, endpoint: Endpoint, private_data: &[u8]) -> Verdict {
        rule!(private_data.len() <= MAX_PRIVATE_DATA, "private data is too long");
        self.advance(endpoint, Phase::Requested, Phase::Over)?;
        let message = Message::Reject(RejectReason::CONSUMER, self.pad(private_data.to_vec()));
        self.send(endpoint, message)
    }

    fn open_qp(&mut self, endpoint: Endpoint) -> Verdict {
        let state = self.endpoints.get(endpoint.0)?;
        let Some(qp) = state.qp else { return Ok(()) };
        let own = self.port(self.owner_of(endpoint)?.device).profile.ece();
        let ece = own.zip(self.ports[state.peer_port].profile.ece()).map(|(own, peer)| own & peer);
        let qp = self.qps.get_mut(qp.0)?;
        (qp.is_connected, qp.read_depth, qp.ece) = (true, state.reads.outgoing.into(), ece);
        qp.retries = state.retries;
        Ok(())
    }

    /// As in librdmacm, it is taking the answer that makes the dialler's queue pair ready.
    pub(super) fn next_event(&mut self, process: usize) -> Verdict<Option<Event>> {
        let event = self.processes[process].events.pop_front();
        if let Some(Event::Established { endpoint, .. }) = event {
            self.open_qp(endpoint)?;
            if self.endpoints.get(endpoint.0)?.phase == Phase::Answered {
                self.advance(endpoint, Phase::Answered, Phase::Connected)?;
                self.send(endpoint, Message::Ready)?;
            }
        }
        Ok(event)
    }

    pub(super) fn note_first_data(&mut self, end: End, qp: Qp) -> Verdict {
        let state = self.endpoints.get(self.ends[&end].0)?;
        if state.phase == Phase::Accepting {
            self.tell(state.process, Event::FirstData(qp));
        }
        Ok(())
    }

    pub(super) fn establish(&mut self, endpoint: Endpoint) -> Verdict {
        let state = self.endpoints.get_mut(endpoint.0)?;
        if state.phase == Phase::Accepting {
            state.phase = Phase::Connected;
            let event = Event::Established { endpoint, private_data: Vec::new() };
            self.processes[state.process].events.push_back(event);
        }
        Ok(())
    }

    /// Like `rdma_disconnect`, it also stops the queue pair.
    pub(super) fn disconnect(&mut self, endpoint: Endpoint) -> Verdict {
        self.note_blocking(endpoint)?;
        match self.endpoints.get(endpoint.0)?.phase {
            Phase::Accepting | Phase::Connected | Phase::Over => self.hang_up(endpoint, true),
            _ => Ok(()),
        }
    }

    fn note_blocking(&mut self, endpoint: Endpoint) -> Verdict {
        let &EndpointState { process, device, phase, .. } = self.endpoints.get(endpoint.0)?;
        let is_iwarp = device.is_some_and(|device| self.port(device).capabilities.iwarp);
        self.host_mut(process).activity.blocking_calls +=
            u64::from(is_iwarp && phase == Phase::Dialling);
        Ok(())
    }

    pub(super) fn hang_up(&mut self, endpoint: Endpoint, tells_peer: bool) -> Verdict {
        let state = self.endpoints.get_mut(endpoint.0)?;
        let (qp, phase) = (state.qp, std::mem::replace(&mut state.phase, Phase::Over));
        qp.map_or(Ok(()), |qp| self.stop_qp(qp))?;
        match phase {
            Phase::Listening | Phase::Resolved | Phase::Routed | Phase::Over => Ok(()),
            _ if !tells_peer => Ok(()),
            Phase::Connected => self.send(endpoint, Message::Disconnect),
            _ => self.send(endpoint, Message::Reject(RejectReason::CONSUMER, Vec::new())),
        }
    }

    pub(super) fn destroy_endpoint(&mut self, endpoint: Endpoint) -> Verdict {
        let has_qp = self.endpoints.get(endpoint.0)?.qp.is_some();
        rule!(!has_qp, "an id was destroyed before its queue pair");
        self.note_blocking(endpoint)?;
        self.hang_up(endpoint, true)?;
        let state = self.endpoints.remove(endpoint.0)?;
        self.ends.remove(&state.end);
        let mut unseen = Vec::new();
        self.processes[state.process].events.retain(|event| {
            if matches!(event, Event::Request { listener, .. } if *listener == endpoint) {
                unseen.extend(endpoint_of(event));
            }
            endpoint_of(event) != Some(endpoint)
        });
        unseen.into_iter().try_for_each(|request| self.destroy_endpoint(request))
    }

    fn send(&mut self, from: Endpoint, message: Message) -> Verdict {
        let (state, device) = (self.endpoints.get(from.0)?, self.owner_of(from)?.device);
        self.mail_to(state.end.peer(), (self.port_index(device), state.peer_port), message);
        Ok(())
    }

    fn mail_to(&mut self, end: End, ports: (usize, usize), message: Message) {
        let due = self.now + self.dice.delay(MAIL_TIME);
        self.mail.entry(end).or_default().push_back(Letter { message, ports, due });
        self.timers.insert((due, end));
    }

    pub(super) fn deliver_mail(&mut self, end: End) -> Verdict {
        if let Some(&endpoint) = self.ends.get(&end)
            && let EndpointState { phase: Phase::Dialling, gives_up_at, .. } =
                *self.endpoints.get(endpoint.0)?
            && gives_up_at <= self.now
        {
            self.send(endpoint, Message::Reject(RejectReason::CONSUMER, Vec::new()))?;
            self.end_with(endpoint, Event::Failed { endpoint, errno: libc::ETIMEDOUT })?;
        }
        while let Some(letter) = self.mail.get(&end).and_then(|letters| letters.front()) {
            let arrives = self.carries(letter.ports.0, letter.ports.1);
            if letter.due > self.now {
                return Ok(());
            }
            if !arrives && self.now - letter.due < nanos(RETRY_BUDGET) {
                self.timers.insert(((self.now + 1).next_multiple_of(RETRY_INTERVAL), end));
                return Ok(());
            }
            let letter = self.mail.get_mut(&end).and_then(|letters| letters.pop_front());
            match (letter, self.ends.get(&end.peer())) {
                (Some(letter), _) if arrives => self.read_letter(end, letter)?,
                (_, Some(&endpoint)) => {
                    if let Phase::Dialling | Phase::Accepting =
                        self.endpoints.get(endpoint.0)?.phase
                    {
                        self.end_with(
                            endpoint,
                            Event::Failed { endpoint, errno: libc::ETIMEDOUT },
                        )?;
                    }
                }
                _ => {}
            }
        }
        self.mail.remove(&end);
        Ok(())
    }

    fn end_with(&mut self, endpoint: Endpoint, event: Event) -> Verdict {
        let state = self.endpoints.get_mut(endpoint.0)?;
        state.phase = Phase::Over;
        self.processes[state.process].events.push_back(event);
        Ok(())
    }

    /// The listener that hears of a request which came in at `port`.
    fn admit_request(&mut self, port: usize, to: SocketAddr) -> Result<Endpoint, RejectReason> {
        let (host, device) = (self.ports[port].host, self.ports[port].device);
        if let Some(left) = self.hosts[host].stale_connections.checked_sub(1) {
            self.hosts[host].stale_connections = left;
            return Err(RejectReason::STALE);
        }
        let is_here = |listener: &Endpoint| {
            self.endpoints
                .get(listener.0)
                .is_ok_and(|it| it.device.is_none() || it.device == device)
        };
        self.listener_on(host, to).filter(is_here).ok_or(RejectReason::NO_LISTENER)
    }

    fn read_letter(&mut self, end: End, letter: Letter) -> Verdict {
        let (from, to) = letter.ports;
        let recipient = self.ends.get(&end).copied();
        let phase =
            recipient.map_or(Ok(Phase::Over), |it| self.endpoints.get(it.0).map(|it| it.phase))?;
        match (letter.message, recipient, phase) {
            (Message::Request(address, proposal), ..) => {
                let listener = match self.admit_request(to, address) {
                    Ok(listener) => listener,
                    Err(reason) => {
                        let rejection = Message::Reject(reason, self.pad(Vec::new()));
                        self.mail_to(end.peer(), (to, from), rejection);
                        return Ok(());
                    }
                };
                let (process, device) =
                    (self.endpoints.get(listener.0)?.process, self.ports[to].device);
                let endpoint =
                    self.add_endpoint(process, device, (end, from), Phase::Requested, address);
                let state = self.endpoints.get_mut(endpoint.0)?;
                (state.reads, state.retries) = (proposal.reads, proposal.retries);
                let peer =
                    SocketAddr::new(self.ports[from].address, FIRST_FREE_PORT | (end.0 / 2) as u16);
                let local = address.ip();
                self.tell(process, Event::Request { listener, endpoint, local, peer, proposal });
            }
            (
                Message::Reply(Proposal { private_data, reads, .. }),
                Some(endpoint),
                Phase::Dialling,
            ) => {
                let state = self.endpoints.get_mut(endpoint.0)?;
                state.phase = Phase::Answered;
                state.reads.outgoing = state.reads.outgoing.min(reads.outgoing);
                let event = Event::Established { endpoint, private_data };
                self.processes[state.process].events.push_back(event);
            }
            (Message::Reply(_), ..) => self.mail_to(
                end.peer(),
                (to, from),
                Message::Reject(RejectReason::TIMEOUT, Vec::new()),
            ),
            (_, None, _) | (_, _, Phase::Over) => {}
            (Message::Ready, Some(endpoint), _) => self.establish(endpoint)?,
            (Message::Disconnect, Some(endpoint), _)
            | (_, Some(endpoint), Phase::Connected | Phase::Answered) => {
                self.establish(endpoint)?;
                self.end_with(endpoint, Event::Disconnected(endpoint))?;
            }
            (Message::Reject(reason, private_data), Some(endpoint), _) => {
                self.end_with(endpoint, Event::Rejected { endpoint, reason, private_data })?;
            }
        }
        Ok(())
    }
}
