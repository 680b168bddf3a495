//! The slow half of the link: every endpoint and verbs object of one control thread.

mod challenges;
mod clients;
pub(super) mod connector;
mod handshake;
mod listeners;
mod teardown;
mod unanswered;

use super::QpIndex;
use super::device::{Endpoint, Event, Provider, Qp, ReadDepths};
use super::greeting::{Challenge, Greeting, Reply};
use super::mailbox::Request;
use super::queue_pair::Fault;
use super::resources::{DeviceResources, ResourcesId};
use crate::error::{Error, ErrorKind, Result};
use crate::link::setup::{ClientParams, FIRST_CONN_REQUEST, Route, Setup, Target, Ticket};
use challenges::{Challenger, Challenges};
use clients::ClientDevices;
use listeners::{Listener, Recheck};
use std::collections::{BTreeMap, VecDeque};
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::sync::{Arc, Mutex, Weak};
use unanswered::Unanswered;

pub(super) const BYTES_A_CONNECTION: usize =
    size_of::<(Endpoint, Connection)>() + size_of::<(Qp, Endpoint)>();

/// The events that one poll handles, so that a storm of them holds up nothing else for long.
const EVENTS_A_POLL: usize = 64;

enum Phase {
    Resolving,
    /// With what the dialler said.
    Requested(Greeting, ReadDepths),
    /// With what this side proposed, and the dialler's greeting if this side accepted it.
    Connecting(ReadDepths, Option<Greeting>),
    Up,
    /// In the error state, and giving its SRQ buffers back.
    Draining,
    /// Waiting for the `Nic` to have seen its last completion.
    Stopped,
}

#[derive(Clone, Copy)]
struct Place {
    resources: ResourcesId,
    qp_index: QpIndex,
    qp: Qp,
}

/// A dial's two ends. What is known of one says nothing of another: either's cable may be dead.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Ends {
    /// `None` unless the dialler has named it.
    source: Option<IpAddr>,
    peer: SocketAddr,
}

struct Connection {
    /// Until its `Up` or `Failed`.
    ticket: Option<Ticket>,
    ends: Ends,
    phase: Phase,
    place: Option<Place>,
    took_last_receive: bool,
    /// It is an iWARP dial that has had no answer. Until one comes, ending it would block.
    is_unanswered: bool,
    /// Until it is up, with a secret: what makes the listener's proof, or checks it.
    reply: Option<Box<Reply>>,
}

struct Dial {
    client: Arc<ClientParams>,
    route: Route,
    /// How many more times it may start again.
    redials: u8,
    /// The challenge that its request answered.
    answered: Option<Challenge>,
}

pub(super) struct Control {
    this: Weak<Mutex<Self>>,
    provider: Box<dyn Provider>,
    events: Vec<Setup>,
    next_conn_request: Ticket,
    tickets: BTreeMap<Ticket, Endpoint>,
    listeners: BTreeMap<Endpoint, Listener>,
    recheck: Option<Recheck>,
    dials: BTreeMap<Ticket, Dial>,
    /// Dials with a route, which wait for a challenge, a QP index or the answers to earlier ones.
    parked: VecDeque<Ticket>,
    challenger: Challenger,
    challenges: Challenges,
    /// As of the last poll.
    now: u64,
    connections: BTreeMap<Endpoint, Connection>,
    by_qp: BTreeMap<Qp, Endpoint>,
    /// Each with its deadline, which the next poll sets.
    draining: BTreeMap<Endpoint, Option<u64>>,
    unanswered: Unanswered,
    clients: BTreeMap<u64, ClientDevices>,
    resources: BTreeMap<ResourcesId, DeviceResources>,
    /// Resources whose `Nic` is gone, and whose queue pairs are gone or unanswered.
    released: Vec<(ResourcesId, DeviceResources)>,
}

impl Control {
    pub(super) fn new(provider: Box<dyn Provider>, this: Weak<Mutex<Self>>) -> Self {
        Self {
            this,
            provider,
            events: Vec::new(),
            next_conn_request: FIRST_CONN_REQUEST,
            tickets: BTreeMap::new(),
            listeners: BTreeMap::new(),
            recheck: None,
            dials: BTreeMap::new(),
            parked: VecDeque::new(),
            challenger: Challenger::default(),
            challenges: Challenges::default(),
            now: 0,
            connections: BTreeMap::new(),
            by_qp: BTreeMap::new(),
            draining: BTreeMap::new(),
            unanswered: Unanswered::default(),
            clients: BTreeMap::new(),
            resources: BTreeMap::new(),
            released: Vec::new(),
        }
    }

    pub(super) fn take_events(&mut self, into: &mut Vec<Setup>) {
        into.append(&mut self.events);
        for (id, resources) in &mut self.resources {
            if std::mem::take(&mut resources.needs_attention) {
                into.push(Setup::Attention { client: id.client });
            }
        }
    }

    pub(super) fn poll(&mut self, now: u64) -> Option<u64> {
        self.now = now;
        let mut handled = 0;
        while handled < EVENTS_A_POLL
            && let Some(event) = self.provider.next_event()
        {
            self.handle(event);
            handled += 1;
        }
        // After the events, which take the wake-up that a request came with.
        self.serve_requests();
        let has_more = self.resume_parked() || handled == EVENTS_A_POLL;
        self.retire_failed();
        self.destroy_released();
        let next_dial = self.unanswered.next_start(now).filter(|_| !self.parked.is_empty());
        let deadlines = [self.follow_addresses(now), self.check_drains(now), next_dial];
        let deadline = deadlines.into_iter().flatten().min();
        if has_more { Some(now) } else { deadline }
    }

    fn handle(&mut self, event: Event) {
        if let Event::Established { endpoint, .. }
        | Event::Rejected { endpoint, .. }
        | Event::Failed { endpoint, .. }
        | Event::DeviceRemoved(endpoint)
        | Event::Disconnected(endpoint) = event
        {
            self.note_answer(
                endpoint,
                !matches!(event, Event::Failed { .. } | Event::DeviceRemoved(_)),
            );
        }
        match event {
            Event::AddressResolved(endpoint) => self.advance(endpoint, Self::resolve_route),
            Event::RouteResolved(endpoint) => self.advance(endpoint, Self::connect),
            Event::Request { listener, endpoint, local, peer, proposal } => {
                self.conn_request(listener, endpoint, local, peer, &proposal)
            }
            Event::Established { endpoint, private_data } => {
                self.advance(endpoint, |this, endpoint| this.establish(endpoint, &private_data));
            }
            Event::Rejected { endpoint, reason, private_data } => {
                self.rejected(endpoint, reason, &private_data);
            }
            Event::AddressesChanged => self.recheck = Some(Recheck::default()),
            // A connection stays where it is: its retries outlast the fail-over, or it fails.
            Event::FailedOver(endpoint) => {
                self.listeners.entry(endpoint).and_modify(Listener::displace);
                self.recheck = Some(Recheck::default());
            }
            Event::DeviceRemoved(endpoint) => {
                let place = self.connections.get(&endpoint).and_then(|connection| connection.place);
                self.fail(endpoint, Fault::Device, Fault::Device.into());
                self.fail_resources(|id, _| place.is_some_and(|place| place.resources == id));
            }
            Event::Failed { endpoint, errno } => {
                self.fail(
                    endpoint,
                    Fault::Disconnected,
                    cm_error("connect", io::Error::from_raw_os_error(errno)),
                );
            }
            Event::Disconnected(endpoint) => {
                self.fail(endpoint, Fault::Disconnected, Fault::Disconnected.into())
            }
            Event::FirstData(qp) => {
                if let Some(&endpoint) = self.by_qp.get(&qp) {
                    self.provider.notify_established(endpoint);
                }
            }
            Event::LastReceive(qp) | Event::QpFailed(qp) => {
                let Some(&endpoint) = self.by_qp.get(&qp) else { return };
                self.connection(endpoint).took_last_receive |=
                    matches!(event, Event::LastReceive(_));
                self.fail(endpoint, Fault::QueuePair, Fault::QueuePair.into());
            }
            Event::CqFailed(cq) => self.fail_resources(|_, resources| resources.has_cq(cq)),
            Event::SrqFailed(srq) => self.fail_resources(|_, resources| resources.srq == Some(srq)),
            Event::DeviceFailed(device) => {
                self.fail_resources(|_, resources| resources.device == device)
            }
        }
    }

    fn serve_requests(&mut self) {
        let take = |(&id, resources): (_, &DeviceResources)| {
            resources.mailbox.take_requests().into_iter().map(move |request| (id, request))
        };
        let requests: Vec<(ResourcesId, Request)> = self.resources.iter().flat_map(take).collect();
        for (id, request) in requests {
            let occupant = |this: &mut Self, qp_index| {
                this.resources(id).occupant(qp_index).expect("the qp_index is taken")
            };
            match request {
                Request::Stop(qp_index) => {
                    let endpoint = occupant(self, qp_index);
                    self.stop(endpoint);
                }
                Request::Destroy(qp_index, windows) => {
                    let endpoint = occupant(self, qp_index);
                    self.destroy_stopped(endpoint, windows);
                }
                Request::MoreWindows => {
                    let provider = &mut *self.provider;
                    if let Some(it) = self.resources.get_mut(&id) {
                        it.grow_windows(provider);
                    }
                }
                Request::GiveUp => self.fail_resources(|other, _| other == id),
                Request::Release => self.released.extend(self.resources.remove_entry(&id)),
            }
        }
    }

    fn connection(&mut self, endpoint: Endpoint) -> &mut Connection {
        self.connections.get_mut(&endpoint).expect("the connection exists")
    }

    fn resources(&mut self, id: ResourcesId) -> &mut DeviceResources {
        self.resources.get_mut(&id).expect("resources outlive their connections")
    }
}

/// rdma_cm takes `::ffff:a.b.c.d` for an IPv6 address that no interface has.
fn socket_address(target: &Target) -> Result<SocketAddr> {
    let Target::Socket(mut address) = *target else {
        return Err(Error::new(ErrorKind::InvalidInput, "write it as rdma://host:port"));
    };
    address.set_ip(address.ip().to_canonical());
    Ok(address)
}

/// rdma_cm reaches only addresses that an RDMA device serves, which its errors do not say.
fn cm_error(doing: &str, cause: io::Error) -> Error {
    match cause.raw_os_error() {
        Some(libc::ENODEV | libc::ENOENT | libc::ENETUNREACH) => Error::new(
            ErrorKind::Unreachable,
            "no RDMA device serves that address; use one on an interface that `rdma link` lists",
        ),
        _ => Error::system(doing, cause),
    }
}
