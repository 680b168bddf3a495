//! Processes that end with their test, and waits with generous deadlines.

use rustix::fs::{MemfdFlags, SealFlags, fcntl_add_seals, ftruncate, memfd_create};
use rustix::process::{Pid, Signal, kill_process};
use std::fmt::Debug;
use std::io::{BufRead, BufReader};
use std::os::fd::OwnedFd;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, ChildStdout, Command, ExitStatus, Stdio};
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::time::{Duration, Instant};
use std::{env, fs, thread};
use tempfile::TempDir;
use verbring::{Client, ClientStats, Completion, Config, ErrorKind, Event, Mode, Op, Result, Ring};

pub const DEADLINE: Duration = Duration::from_secs(120);
pub const MAX_MESSAGE: usize = 128 << 10;

pub fn small() -> Config {
    let mut config = Config::default();
    config.max_message = MAX_MESSAGE;
    (config.send_bytes, config.receive_bytes) = (6 * MAX_MESSAGE, 6 * MAX_MESSAGE);
    (config.max_connections, config.max_rings, config.ring_depth) = (8, 1, 16);
    (config.small_buffers, config.keepalive, config.handshake_timeout) = (16, DEADLINE, DEADLINE);
    config
}

pub fn small_with(change: impl FnOnce(&mut Config)) -> Config {
    let mut config = small();
    change(&mut config);
    config
}

pub fn attach(socket: &Path, config: Config) -> Result<Client> {
    Client::attach(Mode::Daemon(socket.into()), config)
}

pub fn fresh_address() -> String {
    static NEXT: AtomicU32 = AtomicU32::new(0);
    // Relaxed: only a counter.
    format!("shm://daemon-test-{}-{}", std::process::id(), NEXT.fetch_add(1, Relaxed))
}

pub fn memfd(len: usize, flags: MemfdFlags, seals: SealFlags) -> OwnedFd {
    let fd =
        memfd_create("added", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING | flags).unwrap();
    ftruncate(&fd, len as u64).unwrap();
    fcntl_add_seals(&fd, seals).unwrap();
    fd
}

pub fn sealed_memfd(len: usize) -> OwnedFd {
    memfd(len, MemfdFlags::empty(), SealFlags::SHRINK)
}

#[track_caller]
pub fn next(ring: &mut Ring) -> Completion {
    ring.wait_for(DEADLINE).expect("a completion comes")
}

#[track_caller]
pub fn run(ring: &mut Ring, op: Op<'_>) -> Result<Event> {
    ring.submit(op)?;
    next(ring).result
}

#[track_caller]
pub fn assert_works(client: &Client) {
    assert!(matches!(run(&mut client.ring().unwrap(), Op::nop()), Ok(Event::Done)));
}

#[track_caller]
pub fn assert_refused<T>(result: Result<T>, kind: ErrorKind, remedy: &str) {
    let error = result.err().expect("it is refused");
    assert!(error.kind() == kind && error.to_string().contains(remedy), "{error:?}");
}

/// Looks until what it sees will do.
#[track_caller]
pub fn wait_for<T: Debug>(mut look: impl FnMut() -> T, will_do: impl Fn(&T) -> bool) -> T {
    let since = Instant::now();
    loop {
        let seen = look();
        if will_do(&seen) {
            return seen;
        }
        assert!(since.elapsed() < DEADLINE, "gave up waiting, at {seen:?}");
        thread::sleep(Duration::from_millis(5));
    }
}

/// It is killed when this is dropped, or its test's thread dies.
pub struct Process {
    pub child: Child,
    out: BufReader<ChildStdout>,
}

impl Process {
    pub fn start(command: &mut Command) -> Self {
        let die_with_parent =
            || Ok(rustix::process::set_parent_process_death_signal(Some(Signal::KILL))?);
        // SAFETY: one system call, which is safe between fork and exec.
        let command = unsafe { command.pre_exec(die_with_parent) };
        let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        Self { out: BufReader::new(child.stdout.take().unwrap()), child }
    }

    /// Runs the calling test again in another process, where [`role`] gives these words.
    pub fn again(socket: &Path, word: &str) -> Self {
        let mut command = Command::new(env::current_exe().unwrap());
        command.args([thread::current().name().unwrap(), "--exact", "--nocapture"]);
        Self::start(command.env("ROLE_SOCKET", socket).env("ROLE_WORD", word))
    }

    #[track_caller]
    pub fn await_line(&mut self, ending: &str) {
        let mut lines = (&mut self.out).lines().map_while(Result::ok);
        assert!(lines.any(|line| line.ends_with(ending)), "it ended without saying {ending:?}");
    }

    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.child), signal).unwrap();
    }

    #[track_caller]
    pub fn end(&mut self) -> ExitStatus {
        wait_for(|| self.child.try_wait().unwrap(), Option::is_some).unwrap()
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        _ = self.child.kill();
        _ = self.child.wait();
    }
}

pub fn role() -> Option<(PathBuf, String)> {
    Some((env::var_os("ROLE_SOCKET")?.into(), env::var("ROLE_WORD").ok()?))
}

pub fn verbring(arguments: &str, socket: &Path) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_verbring"));
    command.args(arguments.split_whitespace()).env("VERBRING_SOCKET", socket);
    command.env_remove("NOTIFY_SOCKET");
    command
}

pub fn fresh_socket() -> (TempDir, PathBuf) {
    let directory = tempfile::tempdir().unwrap();
    let socket = directory.path().join("socket");
    (directory, socket)
}

pub struct Daemon {
    pub process: Process,
    pub socket: PathBuf,
    _directory: TempDir,
}

/// What a daemon holds.
#[derive(Clone, Copy, Debug)]
pub struct Holdings {
    fds: usize,
    threads: usize,
    memfd_mappings: usize,
    heap_kib: usize,
}

impl Daemon {
    pub fn start(flags: &str) -> Self {
        let (_directory, socket) = fresh_socket();
        Self { process: Self::start_at(&socket, flags), socket, _directory }
    }

    pub fn start_at(socket: &Path, flags: &str) -> Process {
        let mut command = verbring(&format!("daemon --log error {flags}"), socket);
        // So that what the allocator keeps does not depend on how threads and clients overlapped.
        command.env("MALLOC_ARENA_MAX", "1").env("MALLOC_MMAP_THRESHOLD_", "16384");
        let mut process = Process::start(&mut command);
        process.await_line(&format!("listening on {}", socket.display()));
        process
    }

    pub fn attach(&self, config: Config) -> Result<Client> {
        attach(&self.socket, config)
    }

    pub fn clients(&self) -> Vec<ClientStats> {
        clients_at(&self.socket)
    }

    pub fn read_proc(&self, file: &str) -> String {
        fs::read_to_string(format!("/proc/{}/{file}", self.process.child.id())).unwrap()
    }

    /// Waits until none of its threads has run for half a second.
    pub fn await_standstill(&self) {
        let tasks = fs::read_dir(format!("/proc/{}/task", self.process.child.id())).unwrap();
        let tasks: Vec<_> =
            tasks.map(|task| task.unwrap().file_name().into_string().unwrap()).collect();
        let activity = || {
            let all: String =
                tasks.iter().map(|task| self.read_proc(&format!("task/{task}/status"))).collect();
            let tells = |line: &&str| line.starts_with("State:") || line.contains("ctxt_switches");
            all.lines().filter(tells).collect::<String>()
        };
        let is_asleep = || {
            let before = activity();
            thread::sleep(Duration::from_millis(500));
            !before.contains("running") && activity() == before
        };
        wait_for(is_asleep, |&is_asleep| is_asleep);
    }

    pub fn holdings(&self) -> Holdings {
        let status = self.read_proc("status");
        let field = |name: &str| {
            let line = status.lines().find_map(|line| line.strip_prefix(name));
            line.expect("the daemon is alive").trim_end_matches("kB").trim().parse().unwrap()
        };
        Holdings {
            fds: fs::read_dir(format!("/proc/{}/fd", self.process.child.id())).unwrap().count(),
            threads: field("Threads:"),
            memfd_mappings: self.read_proc("maps").matches("/memfd:").count(),
            heap_kib: field("RssAnon:"),
        }
    }

    /// The slack is for the allocator's free lists and the stacks that libc keeps.
    #[track_caller]
    pub fn await_return_to(&self, before: Holdings) {
        let counts = |held: &Holdings| (held.fds, held.threads, held.memfd_mappings);
        let is_back = |(now, before): &(Holdings, Holdings)| {
            counts(now) == counts(before) && now.heap_kib <= before.heap_kib + 3072
        };
        wait_for(|| (self.holdings(), before), is_back);
    }
}

pub fn clients_at(socket: &Path) -> Vec<ClientStats> {
    let stats = verbring::Daemon::stats_at(socket).unwrap();
    stats.reactors.into_iter().flat_map(|reactor| reactor.clients).collect()
}
