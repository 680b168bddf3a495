//! A secret, against a peer that sends whatever private data it likes.

use super::rig::{Rig, address};
use crate::config::{Bulk, Config};
use crate::error::ErrorKind;
use crate::link::setup::{Refusal, Target};
use crate::link::verbs::device::{Cq, Domain, Endpoint, Event, Proposal, Provider, QpRequest};
use crate::link::verbs::greeting::{Challenge, Greeting, ask, decode_refusal};
use crate::link::verbs::rdma_core::RdmaCore;
use crate::trust::Secret;
use crate::wire::MAX_FRAME;
use std::net::{IpAddr, SocketAddr};

fn secret(letter: &str) -> Secret {
    Secret::new(letter.repeat(32)).unwrap()
}

fn config() -> Config {
    Config { secret: Some(secret("r")), bulk: Bulk::PoolKey, ..Config::default() }
}

fn greeting() -> Greeting {
    Greeting { max_transfer: 1 << 20, ..Greeting::default() }
}

struct Stranger {
    provider: Box<dyn Provider>,
    queues: Option<(Domain, Cq)>,
}

impl Stranger {
    /// The next event that `pick` has a use for.
    fn next<T>(&mut self, rig: &mut Rig, mut pick: impl FnMut(Event) -> Option<T>) -> T {
        let mut picked = None;
        rig.until(|_| {
            picked = std::iter::from_fn(|| self.provider.next_event()).find_map(&mut pick);
            picked.is_some()
        });
        picked.unwrap()
    }

    fn propose(&mut self, endpoint: Endpoint, private_data: &[u8]) -> Proposal {
        let provider = &mut self.provider;
        let (domain, cq) = *self.queues.get_or_insert_with(|| {
            let device = provider.device(endpoint).unwrap().0;
            let domain = provider.create_domain(device).unwrap();
            let channel = provider.create_channel(device).unwrap().0;
            (domain, provider.create_cq(device, channel, 256).unwrap())
        });
        let (send_depth, receive_depth, ack_timeout, elements, inline) = (1, 1, 17, 1, 0);
        let request = QpRequest {
            domain,
            cq,
            srq: None,
            send_depth,
            receive_depth,
            ack_timeout,
            elements,
            inline,
        };
        provider.create_qp(endpoint, &request).unwrap();
        Proposal { private_data: private_data.into(), retries: 6, ..Proposal::default() }
    }

    fn end(&mut self, endpoint: Endpoint) {
        self.provider.disconnect(endpoint);
        self.provider.destroy_qp(endpoint);
        self.provider.destroy_endpoint(endpoint);
    }

    /// The private data of the server's acceptance, or of its rejection.
    fn dial(&mut self, rig: &mut Rig, request: &[u8]) -> Result<Vec<u8>, Vec<u8>> {
        let Target::Socket(server) = rig.target else { unreachable!() };
        let ours = self.provider.resolve_address(None, server).unwrap();
        self.next(rig, |event| matches!(event, Event::AddressResolved(_)).then_some(()));
        self.provider.resolve_route(ours, None).unwrap();
        self.next(rig, |event| matches!(event, Event::RouteResolved(_)).then_some(()));
        let proposal = self.propose(ours, request);
        self.provider.connect(ours, &proposal).unwrap();
        let answer = self.next(rig, |event| match event {
            Event::Established { endpoint, private_data } if endpoint == ours => {
                Some(Ok(private_data))
            }
            Event::Rejected { endpoint, private_data, .. } if endpoint == ours => {
                Some(Err(private_data))
            }
            _ => None,
        });
        self.end(ours);
        answer
    }

    fn next_request(&mut self, rig: &mut Rig) -> (Endpoint, Vec<u8>) {
        self.next(rig, |event| match event {
            Event::Request { endpoint, proposal, .. } => Some((endpoint, proposal.private_data)),
            _ => None,
        })
    }
}

fn listener_makes_nothing_for_a_stranger(rig: &mut Rig, stranger: &mut Stranger) {
    let mut refusal = |rig: &mut Rig, request: &[u8]| stranger.dial(rig, request).unwrap_err();
    let challenge = Challenge::decode(&refusal(rig, &ask(greeting()))).unwrap();
    assert_eq!(decode_refusal(&refusal(rig, &greeting().encode())), Refusal::SecretNeeded.into());
    let wrong = challenge.answer(&secret("w"), greeting(), [1; 16]).0;
    assert_eq!(decode_refusal(&refusal(rig, &wrong)), Refusal::WrongSecret.into());
    // What was overheard at another listener.
    let elsewhere = Challenge(challenge.0.map(|byte| !byte));
    let stale = elsewhere.answer(&secret("r"), greeting(), [1; 16]).0;
    assert_eq!(Challenge::decode(&refusal(rig, &stale)), Some(challenge));
    // It has no protection domain, and so no queue pair, buffer or key.
    assert!(rig.server.nic.is_none() && rig.server.requests == 0);

    let (good, awaited) = challenge.answer(&secret("r"), greeting(), [1; 16]);
    let reply = stranger.dial(rig, &good).unwrap();
    assert!(awaited.is_proved(&reply) && rig.server.requests == 1);
    let mut refusal = |request: &[u8]| decode_refusal(&stranger.dial(rig, request).unwrap_err());
    assert_eq!(refusal(&good), Refusal::WrongSecret.into(), "replayed");
    let reflected = [&good[..40], &reply[22..38]].concat();
    assert_eq!(refusal(&reflected), Refusal::WrongSecret.into());
    refusal(&reply[..38]);
    assert_eq!((rig.server.requests, rig.server.denials), (1, 4));
}

fn dialler_takes_no_impostor(rig: &mut Rig, stranger: &mut Stranger, ip: IpAddr) {
    let (listener, at) = stranger.provider.listen(SocketAddr::new(ip, 0), None).unwrap();
    let (server, links) = (rig.target.clone(), rig.client.links.0.len());
    rig.target = Target::Socket(at);
    let challenge = Challenge([7; 16]);
    let overheard = challenge.answer(&secret("r"), greeting(), [1; 16]).1.encode(greeting());
    let wrong = challenge.answer(&secret("w"), greeting(), [1; 16]).1.encode(greeting());
    // The first is to a request for a challenge. `None` is the dialler's own request.
    let replies = [Some(greeting().encode()), Some(wrong), Some(overheard), None];
    for (nth, reply) in replies.iter().chain(&replies[..1]).enumerate() {
        rig.dial();
        let (mut endpoint, mut request) = stranger.next_request(rig);
        if nth == 1 {
            stranger.provider.reject(endpoint, &challenge.encode(None));
            stranger.provider.destroy_endpoint(endpoint);
            (endpoint, request) = stranger.next_request(rig);
        }
        assert_eq!(challenge.check(&secret("r"), &request).is_some(), nth > 0);
        let proposal = stranger.propose(endpoint, reply.as_ref().unwrap_or(&request));
        stranger.provider.accept(endpoint, &proposal).unwrap();
        rig.until(|rig| !rig.client.errors.is_empty());
        assert_eq!(rig.client.errors.pop().unwrap().kind(), ErrorKind::PermissionDenied);
        stranger.end(endpoint);
    }
    assert_eq!(rig.client.links.0.len(), links);
    stranger.provider.destroy_endpoint(listener);
    rig.target = server;
}

fn only_a_fresh_proof_is_taken(mut rig: Rig, provider: Box<dyn Provider>, ip: IpAddr) {
    let mut stranger = Stranger { provider, queues: None };
    listener_makes_nothing_for_a_stranger(&mut rig, &mut stranger);
    dialler_takes_no_impostor(&mut rig, &mut stranger, ip);
    rig.connect(3).unwrap();
    rig.flood(3, &[80, MAX_FRAME]);
}

#[test]
#[ignore = "needs an RDMA device"]
fn only_a_fresh_proof_is_taken_on_a_device() {
    let provider = Box::new(RdmaCore::open().unwrap());
    only_a_fresh_proof_is_taken(Rig::new(&config()), provider, address("VERBRING_TEST_RDMA"));
}

#[test]
#[cfg(feature = "sim")]
fn only_a_fresh_proof_is_taken_on_each_simulated_nic() {
    use crate::link::verbs::sim::{Fabric, Profile, Verbs};
    use crate::link::verbs::{connector_over, lock};
    use std::sync::{Arc, Mutex};
    for &profile in Profile::ALL {
        let fabric = Arc::new(Mutex::new(Fabric::new(None)));
        let addresses = [0, 1, 2].map(|host| {
            lock(&fabric).add_host();
            lock(&fabric).add_device(host, profile)
        });
        let connectors = [0, 1].map(|host| connector_over(Box::new(Verbs::open(&fabric, host))));
        let (mut rig, devices) =
            (Rig::over(connectors, addresses[1], &config()), Arc::clone(&fabric));
        rig.pass_time = Box::new(move |now| lock(&devices).run_until(now));
        only_a_fresh_proof_is_taken(rig, Box::new(Verbs::open(&fabric, 2)), addresses[2]);
        assert_eq!(lock(&fabric).take_broken_rule(), None, "{profile:?}");
    }
}
