//! Two hosts in one process, each with a connector of its own, driven in turn by one thread.

use crate::config::Config;
use crate::error::{Error, Result};
use crate::info::ConnectionInfo;
use crate::link::data::{self, Device, DeviceEvents, LinkHandle};
use crate::link::setup::{ClientParams, Connector, Route, Setup, SharedHints, Target};
use crate::link::verbs::connector;
use crate::memory::{Hints, Mapping, POOL, Placement, Run, Span};
use crate::wire::whole_words;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

pub(super) const POOL_BYTES: usize = 16 << 20;

pub(super) fn address(variable: &str) -> IpAddr {
    std::env::var(variable).ok().and_then(|text| text.parse().ok()).expect(variable)
}

/// What happened on one connection. Its number is its place in [`Host::links`].
pub(super) struct Link {
    pub pair: u16,
    pub info: ConnectionInfo,
    /// The number and the length of each frame.
    pub frames: Vec<(u32, usize)>,
    pub finished: Vec<u64>,
    /// Whether the link last had room, or has said that it has again.
    pub writable: bool,
    pub failure: Option<Error>,
    pub closing: bool,
    pub closed: bool,
}

#[derive(Default)]
pub(super) struct Links(pub Vec<Link>);

impl DeviceEvents for Links {
    fn frames(&mut self, connection: u32, mut frames: Span) -> bool {
        while frames.len() != 0 {
            let frame = frames.cut(0, frames.load::<u32>(0) as usize);
            frames = frames.skip(whole_words(frame.len()));
            let number = frame.load::<u32>(4);
            let mut body = vec![0; frame.len() - 8];
            frame.read(8, &mut body);
            assert!(body == vec![number as u8; body.len()], "frame {number} is damaged");
            self.0[connection as usize].frames.push((number, frame.len()));
        }
        true
    }

    fn finished(&mut self, connection: u32, tag: u64) {
        self.0[connection as usize].finished.push(tag);
    }

    fn writable(&mut self, connection: u32) {
        self.0[connection as usize].writable = true;
    }

    fn failed(&mut self, connection: u32, error: Error) {
        assert!(self.0[connection as usize].failure.replace(error).is_none());
    }

    fn closed(&mut self, connection: u32) {
        assert!(!std::mem::replace(&mut self.0[connection as usize].closed, true));
    }
}

pub(super) struct Host {
    pub nic: Option<Box<dyn Device>>,
    pub connector: Box<dyn Connector>,
    pub params: Arc<ClientParams>,
    pub links: Links,
    /// Of dials and accepts.
    pub errors: Vec<Error>,
    /// How many peers got as far as a connection request, and how many were turned away before.
    pub requests: usize,
    pub denials: usize,
    /// Whether links that come up are adopted.
    pub adopts: bool,
    adopted: usize,
    pub next_tick: u64,
}

impl Host {
    fn new(connector: Box<dyn Connector>, config: &Config) -> Self {
        let pool = Arc::new(Mapping::create("test", POOL_BYTES, Placement::default()).unwrap().0);
        let (config, hints) =
            (config.clone(), Arc::new(SharedHints::new(Hints::create(None).unwrap().1)));
        let params = ClientParams {
            id: 1,
            config,
            user: 0,
            pool,
            readable_pool: None,
            hints,
            numa_node: Some(0),
        };
        Self {
            nic: None,
            connector,
            params: Arc::new(params),
            links: Links::default(),
            errors: Vec::new(),
            requests: 0,
            denials: 0,
            adopts: true,
            adopted: 0,
            next_tick: 0,
        }
    }

    pub(super) fn turn(&mut self, now: u64) {
        let mut events = Vec::new();
        self.connector.poll(now, &mut events);
        for item in events {
            match item {
                Setup::Denied { .. } => self.denials += 1,
                Setup::ConnRequest { conn_request, .. } => {
                    self.requests += 1;
                    self.errors.extend(self.connector.accept(conn_request, &self.params).err())
                }
                Setup::Up { link: LinkHandle::OnDevice { number: pair, .. }, info, .. } => {
                    self.links.0.push(Link {
                        pair,
                        info,
                        frames: Vec::new(),
                        finished: Vec::new(),
                        writable: true,
                        failure: None,
                        closing: false,
                        closed: false,
                    })
                }
                Setup::Failed { error, .. } => self.errors.push(error),
                Setup::Device { device: nic, .. } => assert!(self.nic.replace(nic).is_none()),
                _ => {}
            }
        }
        let Some(nic) = &mut self.nic else { return };
        while self.adopts
            && let Some(link) = self.links.0.get(self.adopted)
        {
            nic.link(link.pair).adopt(self.adopted as u32, None);
            self.adopted += 1;
        }
        nic.poll(&mut self.links);
        let open = self.links.0[..self.adopted].iter().filter(|link| !link.closing);
        open.for_each(|link| _ = nic.link(link.pair).flush());
        if now >= self.next_tick {
            self.next_tick = now + 100_000_000;
            nic.tick(now);
        }
    }

    pub(super) fn nic(&mut self) -> &mut dyn Device {
        self.nic.as_deref_mut().unwrap()
    }

    pub(super) fn link(&self, connection: usize) -> &Link {
        &self.links.0[connection]
    }

    pub(super) fn wire(&mut self, connection: usize) -> &mut dyn data::Link {
        let pair = self.link(connection).pair;
        self.nic().link(pair)
    }

    /// As a reactor does, it tries again after a refusal only when the link says so.
    pub(super) fn send(&mut self, connection: usize, number: u32, len: usize) -> bool {
        if !self.link(connection).writable {
            return false;
        }
        let wire = self.wire(connection);
        let Some(frame) = wire.reserve(whole_words(len)).map(Run::span) else {
            self.links.0[connection].writable = false;
            return false;
        };
        frame.store(0, &[len as u32, number]);
        frame.write(8, &vec![number as u8; len - 8]);
        wire.commit(whole_words(len));
        true
    }

    pub(super) fn close(&mut self, connection: usize) {
        let link = &mut self.links.0[connection];
        link.closing = true;
        self.nic.as_mut().unwrap().link(link.pair).close();
    }

    pub(super) fn pool(&self) -> Span {
        // SAFETY: the tests use the span only while the host exists.
        unsafe { self.params.pool.span(POOL) }
    }
}

pub(super) struct Rig {
    pub client: Host,
    pub server: Host,
    pub target: Target,
    /// Lets a simulated device catch up.
    pub pass_time: Box<dyn Fn(u64)>,
    start: Instant,
    dials: u64,
}

impl Rig {
    pub(super) fn at(ip: IpAddr, config: &Config) -> Self {
        Self::over([(); 2].map(|()| connector().unwrap()), ip, config)
    }

    /// The client's connector comes first.
    pub(super) fn over(connectors: [Box<dyn Connector>; 2], ip: IpAddr, config: &Config) -> Self {
        let [client, mut server] = connectors.map(|connector| Host::new(connector, config));
        let target = server.connector.listen(0, &Target::Socket((ip, 0).into()), config).unwrap();
        Self {
            client,
            server,
            target,
            pass_time: Box::new(|_| ()),
            start: Instant::now(),
            dials: 0,
        }
    }

    pub(super) fn new(config: &Config) -> Self {
        Self::at(address("VERBRING_TEST_RDMA"), config)
    }

    pub(super) fn connected(config: &Config) -> Self {
        let mut rig = Self::new(config);
        rig.connect(1).unwrap();
        rig
    }

    pub(super) fn dial(&mut self) -> u64 {
        self.dials += 1;
        let route = Route { source: self.client.params.config.source_address, affinity: 0 };
        self.client
            .connector
            .dial(self.dials, &self.target, None, route, &self.client.params)
            .unwrap();
        self.dials
    }

    /// Makes `count` connections at once.
    pub(super) fn connect(&mut self, count: usize) -> Result<()> {
        let wanted = [&self.client, &self.server].map(|host| host.links.0.len() + count);
        (0..count).for_each(|_| _ = self.dial());
        self.until(|rig| {
            let up = [&rig.client, &rig.server].map(|host| host.links.0.len());
            up == wanted || !rig.client.errors.is_empty()
        });
        self.client.errors.pop().map_or(Ok(()), Err)
    }

    #[track_caller]
    pub(super) fn until(&mut self, mut done: impl FnMut(&mut Self) -> bool) {
        let deadline = Instant::now() + Duration::from_secs(90);
        while !done(self) {
            assert!(Instant::now() < deadline, "no progress");
            let now = self.start.elapsed().as_nanos() as u64;
            (self.pass_time)(now);
            self.client.turn(now);
            self.server.turn(now);
            std::thread::yield_now();
        }
    }

    /// Sends frames of these lengths both ways at once on each of the last `connections`, and
    /// checks what arrives.
    pub(super) fn flood(&mut self, connections: usize, lengths: &[usize]) {
        let mut sent = [(); 2].map(|()| vec![0; connections]);
        self.until(|rig| {
            let mut done = true;
            for (host, sent) in [&mut rig.client, &mut rig.server].into_iter().zip(&mut sent) {
                for (connection, sent) in (host.links.0.len() - connections..).zip(sent) {
                    while *sent < lengths.len()
                        && host.send(connection, *sent as u32, lengths[*sent])
                    {
                        *sent += 1;
                    }
                    assert_eq!(host.link(connection).failure, None);
                    done &= host.link(connection).frames.len() >= lengths.len();
                }
            }
            done
        });
        let expected: Vec<_> = (0..).zip(lengths.iter().copied()).collect();
        for host in [&mut self.client, &mut self.server] {
            for link in host.links.0.iter_mut().rev().take(connections) {
                assert!(
                    std::mem::take(&mut link.frames) == expected,
                    "frames were lost or reordered"
                );
            }
        }
    }
}
