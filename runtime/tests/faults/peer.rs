//! Starting nodes, harming them, and talking to them.

use crate::guest;
use crate::node::{Possessions, Report, Role};
use crate::order::Verb;
use crate::support::{End, Expect, Net, PATIENCE, Setup, Ticket};
use rustix::process::{Pid, Signal, WaitId, WaitIdOptions, kill_process, waitid};
use std::io::{BufRead, BufReader, Write};
use std::process::{Child, ChildStdout, Command, ExitStatus, Stdio};
use std::time::{Duration, Instant};
use verbring::{Config, Connection, Idle, Op, RegionHandle, Transport};

/// Timers as users get them, in a small client that sleeps when it can.
pub fn default_timers(config: &mut Config) {
    let Config { keepalive, grace, handshake_timeout, .. } = Config::default();
    (config.keepalive, config.grace, config.handshake_timeout) =
        (keepalive, grace, handshake_timeout);
    config.idle = Idle::Sleep;
}

/// A node whose timers are too long to play a part.
pub fn role(setup: &Setup) -> Role {
    let mut config = setup.config();
    (config.idle, config.send_bytes, config.max_connections) = (Idle::Sleep, 8 << 20, 16);
    Role { config, pause: Duration::from_millis(5), ..Role::default() }
}

pub struct Peer {
    pub address: String,
    child: Child,
    output: BufReader<ChildStdout>,
    is_on_rdma: bool,
    /// What it had before any connection.
    bare: Possessions,
}

impl Peer {
    pub fn start(role: &Role) -> Self {
        let mut command = Command::new(std::env::current_exe().unwrap());
        command.args(["--node", &serde_json::to_string(role).unwrap()]);
        let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        let output = BufReader::new(child.stdout.take().unwrap());
        let mut peer = Self {
            address: String::new(),
            child,
            output,
            is_on_rdma: false,
            bare: Default::default(),
        };
        let Report { address, possessions, .. } = peer.report();
        peer.is_on_rdma = address.starts_with(&Transport::Rdma.to_string());
        (peer.address, peer.bare) = (address, possessions);
        peer
    }

    /// Listens at an address that stays free for it once it is gone.
    pub fn server(net: &Net, tune: impl FnOnce(&mut Config)) -> Self {
        Self::server_at(net, &net.setup.private_address(net.setup.host()), tune)
    }

    pub fn server_at(net: &Net, address: &str, tune: impl FnOnce(&mut Config)) -> Self {
        let mut role = Role { listen: Some(address.into()), ..role(&net.setup) };
        tune(&mut role.config);
        Self::start(&role)
    }

    /// Returns once its load is running.
    pub fn loader(net: &Net, addresses: &str, tune: impl FnOnce(&mut Config)) -> Self {
        let mut role = Role { dial: vec![addresses.into()], ..role(&net.setup) };
        tune(&mut role.config);
        let mut peer = Self::start(&role);
        peer.progress(30);
        peer
    }

    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    /// `None` if it has exited.
    pub fn command(&mut self, letter: u8) -> Option<Report> {
        self.child.stdin.as_mut()?.write_all(&[letter]).ok()?;
        let mut line = String::new();
        self.output.read_line(&mut line).ok()?;
        serde_json::from_str(&line).ok()
    }

    #[track_caller]
    pub fn report(&mut self) -> Report {
        self.command(b'r').unwrap_or_else(|| panic!("the node has ended: {}", self.end()))
    }

    /// The last report, as the error, if it never comes to hold.
    pub fn watch(
        &mut self,
        holds: impl Fn(&Report) -> bool,
    ) -> Result<Report, Option<Box<Report>>> {
        let started = Instant::now();
        loop {
            let report = self.command(b'r').ok_or(None)?;
            match holds(&report) {
                true => return Ok(report),
                false if started.elapsed() > PATIENCE => return Err(Some(report.into())),
                false => std::thread::sleep(Duration::from_millis(20)),
            }
        }
    }

    #[track_caller]
    pub fn until(&mut self, what: &str, holds: impl Fn(&Report) -> bool) -> Report {
        self.watch(holds).unwrap_or_else(|last| panic!("waited in vain until {what}: {last:?}"))
    }

    /// Waits until so many more operations of its load have succeeded.
    #[track_caller]
    pub fn progress(&mut self, count: u64) -> Report {
        let goal = self.report().successes[0] + count;
        self.until("the load has got on", |report| report.successes[0] >= goal)
    }

    /// Waits until a server has let go of all that its clients made it hold.
    #[track_caller]
    pub fn settle(&mut self) -> Report {
        let bare = self.bare.clone();
        // A device's fds and buffers come with the first connection, and stay.
        let process = self.is_on_rdma.then(|| bare.process.clone());
        let report =
            self.until("the server has nothing left", |Report { possessions: now, .. }| {
                Possessions {
                    process: process.clone().unwrap_or(now.process.clone()),
                    ..now.clone()
                } == bare
            });
        let started = Instant::now();
        // One id listens, and one keeps the device open.
        while self.is_on_rdma && guest::resources(self.pid(), &["qp", "cm_id"]) != 2 {
            assert!(started.elapsed() < PATIENCE, "the server keeps queue pairs or ids");
        }
        report
    }

    fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.child), signal).unwrap();
    }

    /// Returns once every thread has stopped.
    pub fn freeze(&self) {
        self.signal(Signal::STOP);
        let options = WaitIdOptions::STOPPED | WaitIdOptions::EXITED | WaitIdOptions::NOWAIT;
        waitid(WaitId::Pid(Pid::from_child(&self.child)), options).unwrap();
    }

    pub fn thaw(&self) {
        self.signal(Signal::CONT);
    }

    pub fn kill(&self) {
        self.signal(Signal::KILL);
    }

    /// Closes its input, so that it closes in good order, checks itself for leaks, and exits.
    pub fn end(&mut self) -> ExitStatus {
        self.child.wait().unwrap()
    }

    #[track_caller]
    pub fn finish(mut self) {
        let status = self.end();
        assert!(status.success(), "the node ended badly: {status}");
    }
}

impl Drop for Peer {
    fn drop(&mut self) {
        _ = self.child.kill();
        _ = self.child.wait();
    }
}

/// A connection to a node.
pub struct Line<'a> {
    pub end: &'a End<'a>,
    pub to: Connection,
}

impl<'a> Line<'a> {
    #[track_caller]
    pub fn open(end: &'a End<'a>, address: &str) -> Self {
        Self { end, to: end.run(Op::connect(address)).connected().connection }
    }

    /// Submits a call of `len` bytes.
    #[track_caller]
    pub fn call(&self, verb: Verb, len: usize, seed: usize) -> Ticket {
        let order = verb.of(len, seed);
        let body = (len != 0 && verb != Verb::Fetch).then(|| self.end.buf(order.bytes()));
        self.end.submit(Op::call(self.to).header(&order.header()).body(body))
    }

    #[track_caller]
    pub fn echo(&self, len: usize, seed: usize) {
        self.end
            .finish(self.call(Verb::Echo, len, seed))
            .reply(len)
            .carrying(Verb::Echo.of(len, seed).bytes());
    }

    #[track_caller]
    pub fn region(&self) -> RegionHandle {
        let header = self.end.finish(self.call(Verb::Expose, 0, 0)).reply(0).header;
        RegionHandle::from_bits(u64::from_le_bytes(header[..].try_into().unwrap()))
    }

    /// Completes when the connection ends.
    pub fn await_end(&self) -> Ticket {
        self.end.start_receive(Op::receive_from(self.to))
    }

    #[track_caller]
    pub fn close(self) {
        self.end.run(Op::close(self.to)).done();
    }
}
