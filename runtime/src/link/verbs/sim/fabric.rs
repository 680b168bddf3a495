//! The hosts of a simulation, their devices, and the passing of time.

use super::connect::{EndpointState, Letter};
use super::fault::{DeviceCall, Flushes};
use super::memory::{RegionState, WindowState};
use super::profile::Profile;
use super::queues::{CqState, QpState, SrqState};
use super::table::Table;
use super::usage::Activity;
use crate::link::verbs::device::{Capabilities, Device, Endpoint, Event};
use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::net::{IpAddr, Ipv4Addr};

pub(super) const MAX_MTU: u32 = 4096;

/// Why a call did not succeed.
#[derive(Debug)]
pub(super) enum Failure {
    /// As it might on a real device.
    Errno(i32),
    /// The caller broke this rule.
    Broken(String),
}

pub(super) type Verdict<T = ()> = Result<T, Failure>;

/// One side of one connection, never reused: the dialler's is even, and its peer's is the next.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct End(pub u64);

impl End {
    pub(super) fn peer(self) -> Self {
        Self(self.0 ^ 1)
    }

    pub(super) fn is_dialler(self) -> bool {
        self.0 & 1 == 0
    }
}

#[derive(Default)]
pub(super) struct Host {
    pub ports: Vec<usize>,
    pub memlock: Option<u64>,
    pub flushes: Flushes,
    /// The least time that a send completion takes after its request is over.
    pub completion_lag: u64,
    /// Calls that are to fail, each after so many more that succeed.
    pub doomed: Vec<(DeviceCall, u32)>,
    pub false_handshake: Option<Vec<u8>>,
    pub false_send: Option<Vec<u8>>,
    pub false_read: Option<u32>,
    /// How many more requests it takes for stale connections.
    pub stale_connections: u32,
    pub activity: Activity,
}

/// An address and its cable. The device behind it may be removed, and replaced.
pub(super) struct Port {
    pub host: usize,
    pub address: IpAddr,
    pub profile: Profile,
    pub capabilities: Capabilities,
    pub link_up: bool,
    pub mtu: u32,
    /// In bytes a second, if it is limited; and when its cable is free again.
    pub bandwidth: Option<u64>,
    pub free_at: u64,
    pub device: Option<Device>,
}

/// One user of a host's devices.
pub(super) struct Process {
    pub host: usize,
    pub events: VecDeque<Event>,
    pub killed: bool,
}

/// Whose an object is.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Owner {
    pub process: usize,
    pub device: Device,
}

/// The source of all chance. Without a generator, nothing takes time and nothing odd happens.
pub(super) struct Dice(Option<fastrand::Rng>);

impl Dice {
    pub(super) fn below(&mut self, bound: u64) -> u64 {
        self.0.as_mut().map_or(0, |generator| generator.u64(..bound))
    }

    pub(super) fn one_in(&mut self, odds: u64) -> bool {
        self.below(odds) == 1
    }

    /// Nanoseconds: mostly up to `usual`, and now and then far more.
    pub(super) fn delay(&mut self, usual: u64) -> u64 {
        let bound = if self.one_in(16) { 32 * usual } else { usual };
        self.below(bound)
    }

    /// For a field that is not valid.
    pub(super) fn poison(&mut self) -> u32 {
        [0xdead_beef, 0, 64][self.below(3) as usize]
    }
}

/// Every simulated device, and what is under way between them.
pub(crate) struct Fabric {
    pub(super) now: u64,
    pub(super) dice: Dice,
    pub(super) hosts: Vec<Host>,
    pub(super) ports: Vec<Port>,
    pub(super) processes: Vec<Process>,
    /// The port of every device that there has been, by its handle less one.
    devices: Vec<usize>,

    pub(super) endpoints: Table<EndpointState>,
    pub(super) domains: Table<Owner>,
    pub(super) regions: Table<RegionState>,
    pub(super) windows: Table<WindowState>,
    pub(super) channels: Table<Owner>,
    pub(super) cqs: Table<CqState>,
    pub(super) srqs: Table<SrqState>,
    pub(super) qps: Table<QpState>,

    pub(super) ends: BTreeMap<End, Endpoint>,
    pub(super) dials: u64,
    /// The connection manager's messages, by whom they are for.
    pub(super) mail: BTreeMap<End, VecDeque<Letter>>,
    /// When an end's mail or queue pair may have something to do.
    pub(super) timers: BTreeSet<(u64, End)>,
    broken: Option<String>,
    /// What another thread does while a queue pair is half destroyed.
    #[cfg(test)]
    pub(crate) during_next_destroy: Option<Box<dyn FnOnce() + Send>>,
}

impl Fabric {
    pub(crate) fn new(seed: Option<u64>) -> Self {
        Self {
            now: 0,
            dice: Dice(seed.map(fastrand::Rng::with_seed)),
            hosts: Vec::new(),
            ports: Vec::new(),
            processes: Vec::new(),
            devices: Vec::new(),
            endpoints: Table::new("connection manager id"),
            domains: Table::new("protection domain"),
            regions: Table::new("memory region"),
            windows: Table::new("memory window"),
            channels: Table::new("completion channel"),
            cqs: Table::new("completion queue"),
            srqs: Table::new("shared receive queue"),
            qps: Table::new("queue pair"),
            ends: BTreeMap::new(),
            dials: 0,
            mail: BTreeMap::new(),
            timers: BTreeSet::new(),
            broken: None,
            #[cfg(test)]
            during_next_destroy: None,
        }
    }

    pub(crate) fn add_host(&mut self) -> usize {
        self.hosts.push(Host::default());
        self.hosts.len() - 1
    }

    /// A host's n-th device is on the network 10.n.0.0/16.
    pub(crate) fn add_device(&mut self, host: usize, profile: Profile) -> IpAddr {
        let index = self.hosts[host].ports.len();
        let network = u8::try_from(index).expect("a host has at most 256 devices");
        let [high, low] = u16::try_from(host + 1).expect("at most 65,535 hosts").to_be_bytes();
        let address = Ipv4Addr::new(10, network, high, low).into();
        let capabilities = profile.capabilities(index);
        self.hosts[host].ports.push(self.ports.len());
        let (link_up, mtu) = (true, MAX_MTU);
        self.ports.push(Port {
            host,
            address,
            profile,
            capabilities,
            link_up,
            mtu,
            bandwidth: None,
            free_at: 0,
            device: None,
        });
        self.plug_in(self.ports.len() - 1);
        address
    }

    pub(super) fn plug_in(&mut self, port: usize) {
        if self.ports[port].device.is_none() {
            self.devices.push(port);
            self.ports[port].device = Some(Device(self.devices.len()));
        }
    }

    pub(super) fn port_at(&self, address: IpAddr) -> Option<usize> {
        self.ports.iter().position(|port| port.address == address)
    }

    pub(crate) fn host_at(&self, address: IpAddr) -> Option<usize> {
        self.port_at(address).map(|port| self.ports[port].host)
    }

    pub(super) fn port_index(&self, device: Device) -> usize {
        self.devices[device.0 - 1]
    }

    pub(super) fn port(&self, device: Device) -> &Port {
        &self.ports[self.port_index(device)]
    }

    pub(super) fn host_mut(&mut self, process: usize) -> &mut Host {
        &mut self.hosts[self.processes[process].host]
    }

    pub(super) fn is_present(&self, device: Device) -> bool {
        self.port(device).device == Some(device)
    }

    /// Whether packets pass between two ports.
    pub(super) fn carries(&self, from: usize, to: usize) -> bool {
        [from, to].iter().all(|&at| self.ports[at].link_up && self.ports[at].device.is_some())
    }

    /// Fails if the owner's process or device is gone.
    pub(super) fn check_alive(&self, owner: Owner) -> Verdict {
        let is_alive = self.is_present(owner.device) && !self.processes[owner.process].killed;
        if is_alive { Ok(()) } else { Err(Failure::Errno(libc::EIO)) }
    }

    /// Fails as `check_alive` does, or if the call is doomed.
    pub(super) fn attempt(&mut self, owner: Owner, call: DeviceCall) -> Verdict {
        self.check_alive(owner)?;
        self.host_mut(owner.process).attempt(call)
    }

    pub(super) fn tell(&mut self, process: usize, event: Event) {
        self.processes[process].events.push_back(event);
    }

    /// Notes a broken rule, and turns any failure into what the caller would see.
    pub(super) fn judge<T>(&mut self, verdict: Verdict<T>) -> std::io::Result<T> {
        verdict.map_err(|failure| match failure {
            Failure::Errno(errno) => std::io::Error::from_raw_os_error(errno),
            Failure::Broken(rule) => {
                self.broken.get_or_insert(rule);
                std::io::Error::from_raw_os_error(libc::EINVAL)
            }
        })
    }

    /// The first rule that was broken since the last call.
    pub(crate) fn take_broken_rule(&mut self) -> Option<String> {
        self.broken.take()
    }

    /// A number below `bound`; always 0 without a seed.
    pub(crate) fn roll(&mut self, bound: u64) -> u64 {
        self.dice.below(bound)
    }

    /// When the devices may next have something to do.
    pub(crate) fn next_due(&self) -> Option<u64> {
        self.timers.first().map(|&(due, _)| due)
    }

    /// Lets the devices do all that is due by `time`.
    pub(crate) fn run_until(&mut self, time: u64) {
        while let Some(&(due, end)) = self.timers.first().filter(|&&(due, _)| due <= time) {
            self.timers.pop_first();
            self.now = self.now.max(due);
            let verdict = self.deliver_mail(end).and_then(|()| self.run_qp(end));
            _ = self.judge(verdict);
        }
        self.now = time;
    }
}
