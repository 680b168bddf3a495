//! Hosts with strict simulated NICs, for testing a backend against faults without hardware.
//!
//! The reactor, protocol and verbs link are the ones that ship; only the device and the clock are
//! simulated. The same seed and the same calls give the same run. Use [`World::wait`] and
//! [`Ring::complete`]: nothing happens while a ring waits by itself.
//!
//! ```
//! use std::time::Duration;
//! use verbring::sim::{Fault, Profile, World};
//! use verbring::{Config, ErrorKind, Event, Op, Outcome};
//!
//! # fn main() -> verbring::Result<()> {
//! let mut config = Config::default();
//! (config.max_message, config.send_bytes, config.receive_bytes) = (1 << 20, 2 << 20, 2 << 20);
//!
//! let mut world = World::new(7);
//! let (left, right) = (world.add_host(Profile::Mlx5)?, world.add_host(Profile::Minimal)?);
//! let mut server = world.attach(left, config.clone())?.ring()?;
//! let mut client = world.attach(right, config)?.ring()?;
//!
//! let address = format!("rdma://{left}:7000");
//! server.submit(Op::listen(&address))?;
//! assert!(matches!(world.wait(&mut server).result?, Event::Listening(_)));
//! client.submit(Op::connect(&address))?;
//! let incoming = world.wait(&mut server).connection;
//! server.submit(Op::accept(incoming))?;
//! let connection = world.wait(&mut client).connection;
//!
//! // A frozen server's NIC still acknowledges, so only the deadline ends this call.
//! world.inject(left, Fault::Freeze)?;
//! client.submit(Op::call(connection).header(b"ping").timeout(Duration::from_millis(50)))?;
//! let error = world.wait(&mut client).result.unwrap_err();
//! assert_eq!((error.kind(), error.outcome()), (ErrorKind::TimedOut, Outcome::Unknown));
//! # Ok(())
//! # }
//! ```

pub use crate::link::verbs::sim::{
    Activity, DeviceCall, Fault, Flushes, Objects, Profile, RETRY_BUDGET,
};

#[cfg(feature = "nonblocking")]
mod tasks;

#[cfg(feature = "nonblocking")]
pub use tasks::WorldHandle;

use crate::control::Plane;
use crate::link::verbs::connector_over;
use crate::link::verbs::sim::{Fabric, Verbs};
use crate::sys::{Clock, lock, nanos};
use crate::{Client, Completion, Config, Context, Result, Ring, Stats};
use std::net::IpAddr;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};
use std::time::Duration;

/// The nanoseconds that a step takes when there is work, and the most that it takes without.
const BUSY_STEP: u64 = 500;
const IDLE_STEP: u64 = 1_000_000;

/// The most nanoseconds for which control work is held up at a time.
const CONTROL_LAG: u64 = 50_000;

/// Steps without work after which a reactor would sleep. A turn may leave work for the next
/// without saying so.
const STEPS_BEFORE_SLEEP: u32 = 1;

/// How long [`World::wait`] goes on: well past every default time limit.
const PATIENCE: Duration = Duration::from_secs(60);

/// Simulated hosts, each with a [`Context`] and one or more devices, on one network and one
/// virtual clock. A host is named by the address of any of its devices.
///
/// # Panics
///
/// A step, or dropping the world, panics if the runtime broke a rule of the verbs. Any method
/// panics on an address that is not of this world.
pub struct World {
    hosts: Vec<Host>,
    fabric: Arc<Mutex<Fabric>>,
    /// `Relaxed`: only the holder of the world changes it, and it guards no data.
    time: Arc<AtomicU64>,
    seed: Option<u64>,
    /// Steps since a context last found work.
    idle_steps: u32,
}

struct Host {
    context: Context,
    /// What control threads would run: the context's own, and those of embedded clients.
    planes: Vec<Plane>,
    /// Until when those are held up.
    planes_resume: u64,
    is_frozen: bool,
}

impl World {
    /// An empty world in which `seed` decides every delay, reordering and other liberty.
    pub fn new(seed: u64) -> Self {
        Self::with(Some(seed))
    }

    /// An empty world without chance, for counting: each step polls every context, then carries
    /// out and completes all that was posted, in order.
    pub fn steady() -> Self {
        Self::with(None)
    }

    fn with(seed: Option<u64>) -> Self {
        let fabric = Arc::new(Mutex::new(Fabric::new(seed)));
        Self { hosts: Vec::new(), fabric, time: Arc::default(), seed, idle_steps: 0 }
    }

    /// Adds a host with one device, and returns its address.
    pub fn add_host(&mut self, profile: Profile) -> Result<IpAddr> {
        self.hosts.push(self.boot(self.hosts.len())?);
        let mut fabric = lock(&self.fabric);
        let host = fabric.add_host();
        Ok(fabric.add_device(host, profile))
    }

    /// Gives a host one more device, and returns its address. Unless `Config::source_address` says
    /// otherwise, a peer's n-th device is dialled from the host's own n-th, or else its first.
    pub fn add_device(&mut self, host: IpAddr, profile: Profile) -> IpAddr {
        let host = self.index_of(host);
        lock(&self.fabric).add_device(host, profile)
    }

    /// Attaches a client to a host's context. It can use numeric `rdma://` addresses only.
    pub fn attach(&mut self, host: IpAddr, config: Config) -> Result<Client> {
        let host = self.index_of(host);
        self.hosts[host].context.attach(config)
    }

    /// As [`Self::attach`], with a context of its own that its rings drive, as in
    /// [`Mode::Embedded`](crate::Mode::Embedded). `Freeze`, `Kill` and `PowerOff` do not stop it
    /// from being driven.
    pub fn attach_embedded(&mut self, host: IpAddr, config: Config) -> Result<Client> {
        let host = self.index_of(host);
        let (context, plane) = self.start_context(host)?;
        self.hosts[host].planes.push(plane);
        context.into_client(config)
    }

    /// Makes something happen to a host, or to its device with that address.
    pub fn inject(&mut self, at: IpAddr, fault: Fault) -> Result<()> {
        let host = self.index_of(at);
        lock(&self.fabric).inject(at, fault.clone());
        match fault {
            Fault::Freeze => self.hosts[host].is_frozen = true,
            Fault::Thaw | Fault::Heal => self.hosts[host].is_frozen = false,
            Fault::Kill | Fault::PowerOff => self.hosts[host] = self.boot(host)?,
            _ => {}
        }
        Ok(())
    }

    /// Polls the contexts, then lets time pass: half a microsecond if there was work, and up to a
    /// millisecond once there is none. Returns whether there was work.
    pub fn step(&mut self) -> bool {
        self.step_until(u64::MAX)
    }

    /// Steps until exactly `duration` has passed.
    pub fn advance(&mut self, duration: Duration) {
        let deadline = nanos(self.now().saturating_add(duration));
        while self.time.load(Relaxed) < deadline {
            self.step_until(deadline);
        }
    }

    /// Steps until the ring has a completion, for at most `timeout` of virtual time.
    pub fn wait_for(&mut self, ring: &mut Ring, timeout: Duration) -> Option<Completion> {
        let deadline = nanos(self.now().saturating_add(timeout));
        loop {
            let completion = ring.complete();
            if completion.is_some() || self.time.load(Relaxed) >= deadline {
                return completion;
            }
            self.step_until(deadline);
        }
    }

    /// As [`Self::wait_for`], but panics if a virtual minute passes without a completion.
    #[track_caller]
    pub fn wait(&mut self, ring: &mut Ring) -> Completion {
        self.wait_for(ring, PATIENCE).expect("a completion comes within a virtual minute")
    }

    /// The virtual time since the world began.
    pub fn now(&self) -> Duration {
        Duration::from_nanos(self.time.load(Relaxed))
    }

    /// The counters of a host's context, with all its clients.
    pub fn stats(&self, host: IpAddr) -> Stats {
        self.hosts[self.index_of(host)].context.stats()
    }

    /// What a host holds on its devices now.
    pub fn objects(&self, host: IpAddr) -> Objects {
        let host = self.index_of(host);
        lock(&self.fabric).objects(host)
    }

    /// What a host has asked of its devices so far.
    pub fn activity(&self, host: IpAddr) -> Activity {
        let host = self.index_of(host);
        lock(&self.fabric).activity(host)
    }

    /// Whether a device may still touch any of these bytes, through an open memory window or for
    /// a request that is not over. It never may for a [`Buf`](crate::Buf) that is in your hands.
    pub fn can_reach(&self, bytes: &[u8]) -> bool {
        lock(&self.fabric).can_reach(bytes)
    }

    fn index_of(&self, address: IpAddr) -> usize {
        let host = lock(&self.fabric).host_at(address);
        host.unwrap_or_else(|| panic!("{address} is not in this world; use what `add_host` gave"))
    }

    fn start_context(&self, host: usize) -> Result<(Context, Plane)> {
        let connector = connector_over(Box::new(Verbs::open(&self.fabric, host)));
        let clock = Clock::simulated(&self.time);
        let plane = Plane::new(clock.clone(), Some(connector))?;
        Ok((Context::simulated(&plane, clock)?, plane))
    }

    fn boot(&self, host: usize) -> Result<Host> {
        let (context, plane) = self.start_context(host)?;
        Ok(Host { context, planes: vec![plane], planes_resume: 0, is_frozen: false })
    }

    fn step_until(&mut self, deadline: u64) -> bool {
        let (now, roll) = (self.time.load(Relaxed), |bound| lock(&self.fabric).roll(bound));
        let (mut found_work, mut due) = (false, u64::MAX);
        // Threads do not run in lockstep: any of them may be held up while others have work.
        let is_held_up = |odds| self.idle_steps == 0 && roll(odds) == 1;
        for host in self.hosts.iter_mut().filter(|host| !host.is_frozen) {
            if is_held_up(32) {
                host.planes_resume = now + roll(CONTROL_LAG);
            }
            if now < host.planes_resume {
                due = due.min(host.planes_resume);
            } else {
                due = host.planes.iter_mut().map(Plane::step).fold(due, u64::min);
            }
            if self.idle_steps == STEPS_BEFORE_SLEEP {
                host.context.doze();
            }
            found_work |= !is_held_up(4) && host.context.poll();
        }
        self.idle_steps = if found_work { 0 } else { self.idle_steps.saturating_add(1) };
        let pause = if self.idle_steps > STEPS_BEFORE_SLEEP { IDLE_STEP } else { BUSY_STEP };
        let mut fabric = lock(&self.fabric);
        let due = fabric.next_due().map_or(due, |next| next.min(due)).max(now + BUSY_STEP);
        let time = due.min(now + pause).min(deadline);
        fabric.run_until(time);
        drop(fabric);
        self.time.store(time, Relaxed);
        self.check_rules();
        found_work
    }

    fn check_rules(&self) {
        let Some(rule) = lock(&self.fabric).take_broken_rule() else { return };
        let seed = self.seed.map_or(String::new(), |seed| format!(" of seed {seed}"));
        panic!("a rule of the verbs was broken at {:?}{seed}: {rule}", self.now());
    }
}

impl Drop for World {
    fn drop(&mut self) {
        self.hosts.clear();
        if !std::thread::panicking() {
            self.check_rules();
        }
    }
}
