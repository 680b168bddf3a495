//! A peer process: it serves orders, puts a verifying load on other nodes, or both.
//!
//! It answers each line of its standard input with a report, and closes in good order at the end
//! of it. On the first broken promise it exits, with a status that says which.

mod books;
mod load;
mod server;

pub use books::Breach;

use crate::support::{Holdings, PATIENCE};
use books::{Books, Purpose};
use load::Load;
use rustix::event::{PollFd, PollFlags, poll};
use rustix::process::{Signal, set_parent_process_death_signal};
use serde::{Deserialize, Serialize};
use server::Server;
use std::io::stdin;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};
use verbring::{Client, Config, Mode, Op};

const GLANCE: Duration = Duration::from_millis(50);

/// `Relaxed`: only a count.
static WARNINGS: AtomicU64 = AtomicU64::new(0);

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Role {
    pub config: Config,
    pub is_embedded: bool,
    pub listen: Option<String>,
    /// Address lists to keep connected to, and under load.
    pub dial: Vec<String>,
    /// The same, with all the addresses of a list at once.
    pub dial_all_paths: Vec<String>,
    /// Whether the load also has deadlines that pass, cancels, and calls to be forwarded.
    pub is_rough: bool,
    /// The rest between bursts of load.
    pub pause: Duration,
    pub seed: u64,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Report {
    pub address: String,
    pub completions: u64,
    /// Operations of the load that succeeded, for each address list; and those that failed.
    pub successes: Vec<u64>,
    pub failures: u64,
    /// Its calls that other nodes forwarded, and that came back with their bytes.
    pub forwarded: u64,
    /// Connections that the other side closed in good order, and that ended otherwise.
    pub closed: u64,
    pub lost: u64,
    pub last_loss: String,
    /// Lines logged as warnings or errors.
    pub warnings: u64,
    pub possessions: Possessions,
}

/// What must be the same whenever a node has no connection.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Possessions {
    pub connections: usize,
    pub operations: u64,
    pub send_bytes: usize,
    pub receive_bytes: u64,
    pub process: String,
}

struct Node {
    books: Books,
    server: Server,
    load: Load,
}

/// It is given one line at a time.
struct CountedLog;

impl std::io::Write for CountedLog {
    fn write(&mut self, line: &[u8]) -> std::io::Result<usize> {
        // A busy host can bring about a stall.
        let is_stall = String::from_utf8_lossy(line).contains("stalled: ");
        WARNINGS.fetch_add((!is_stall).into(), Relaxed);
        std::io::stderr().write_all(line).map(|()| line.len())
    }

    fn flush(&mut self) -> std::io::Result<()> {
        Ok(())
    }
}

pub fn run(role: &Role) {
    set_parent_process_death_signal(Some(Signal::KILL)).unwrap();
    let log = tracing_subscriber::fmt().with_ansi(false).with_max_level(tracing::Level::WARN);
    log.with_writer(|| CountedLog).init();
    let before = Holdings::now();
    let mode = if role.is_embedded { Mode::Embedded } else { Mode::Thread };
    let ring = Client::attach(mode, role.config.clone()).unwrap().ring().unwrap();
    let mut node =
        Node { books: Books::new(ring), server: Server::default(), load: Load::new(role) };
    node.books.submit(Op::receive(), Purpose::Serve, None);
    if let Some(addresses) = &role.listen {
        node.books.submit(Op::listen(addresses), Purpose::Serve, None);
        while node.books.report.address.is_empty() {
            node.step(false);
        }
    }
    loop {
        while !node.step(true) {}
        let mut command = [0];
        match rustix::io::read(stdin(), &mut command).map(|len| &command[..len]) {
            Ok(b"") => break node.close(),
            Ok(b"d") => break drop(node),
            Ok(b"f") => node = node.fork_and_execute(),
            Ok(b"o") => leave_a_child(),
            other => assert_eq!(other, Ok(&b"r"[..])),
        }
        println!("{}", serde_json::to_string(&node.report()).unwrap());
    }
    if std::panic::catch_unwind(|| before.await_return()).is_err() {
        Breach::Leak.exit("fds, threads or mappings outlived the client");
    }
}

impl Node {
    /// Returns whether there is a command to read.
    fn step(&mut self, takes_commands: bool) -> bool {
        let rest = self.load.top_up(&mut self.books).min(GLANCE);
        for _ in 0..256 {
            let Some((purpose, completion)) = self.books.reap() else { break };
            match purpose {
                Purpose::Load(target, work) => {
                    self.load.handle(&mut self.books, target, work, completion)
                }
                _ => self.server.handle(&mut self.books, &mut self.load, purpose, completion),
            }
        }
        self.books.look_for_hangs();
        let rest = if self.books.ring.arm() { rest } else { Duration::ZERO };
        let input = stdin();
        let mut fds =
            [PollFd::new(&self.books.ring, PollFlags::IN), PollFd::new(&input, PollFlags::IN)];
        _ = poll(&mut fds[..1 + usize::from(takes_commands)], Some(&rest.try_into().unwrap()));
        !fds[1].revents().is_empty()
    }

    /// Returns whether it came to hold.
    fn run_until(&mut self, holds: impl Fn(&mut Self) -> bool) -> bool {
        let started = Instant::now();
        while !holds(self) && started.elapsed() < PATIENCE / 2 {
            self.step(false);
        }
        holds(self)
    }

    fn report(&mut self) -> Report {
        self.server.check_regions();
        let client = self.books.ring.client();
        let stats = client.stats().unwrap().reactors.remove(0).clients.remove(0);
        let possessions = Possessions {
            connections: stats.connections.len(),
            operations: stats.in_flight,
            send_bytes: client.pool().in_use(),
            receive_bytes: stats.receive_in_use,
            process: format!("{:?}", Holdings::now()),
        };
        let (successes, warnings) = (self.load.successes(), WARNINGS.load(Relaxed));
        Report { possessions, successes, warnings, ..self.books.report.clone() }
    }

    fn close(mut self) {
        self.load.stop();
        let shutdown = self.books.submit(Op::shutdown(), Purpose::Serve, Some(Duration::ZERO));
        self.run_until(|node| !node.books.is_open(shutdown));
        if !self.run_until(|node| node.books.ring.in_flight() == 0) {
            Breach::Hang.exit("operations outlived the shutdown");
        }
        let is_empty = |node: &mut Self| {
            node.server.clear();
            let left = node.report().possessions;
            left == Possessions { process: left.process.clone(), ..Possessions::default() }
        };
        if !self.run_until(is_empty) {
            Breach::Leak.exit(format_args!("{:?}", self.report().possessions));
        }
    }

    /// The child finds the ring dead, drops everything, and executes a program.
    fn fork_and_execute(mut self) -> Self {
        use std::os::unix::process::CommandExt;
        // SAFETY: the child takes no lock that another thread may hold; glibc sees to malloc's.
        let Some(child) = rustix::process::Pid::from_raw(unsafe { libc::fork() }) else {
            let is_dead =
                self.books.ring.submit(Op::nop()).is_err() && self.books.ring.complete().is_none();
            drop(self);
            let failure = std::process::Command::new(if is_dead { "true" } else { "false" }).exec();
            panic!("{failure}");
        };
        let ended = rustix::process::waitpid(Some(child), rustix::process::WaitOptions::empty());
        assert_eq!(ended.unwrap().unwrap().1.exit_status(), Some(0), "the forked child failed");
        self
    }
}

/// Makes a child that keeps every fd until the standard input is closed: unlike `fork`, a bare
/// `clone` runs no handler that would take them away.
fn leave_a_child() {
    // SAFETY: the child makes only two system calls.
    unsafe {
        if libc::syscall(libc::SYS_clone, libc::SIGCHLD, 0, 0, 0, 0) == 0 {
            libc::poll(&mut libc::pollfd { fd: 0, events: 0, revents: 0 }, 1, -1);
            libc::_exit(0);
        }
    }
}
