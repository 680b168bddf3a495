//! What a test has inside its namespaces: a folder, commands, and actors.

use crate::actor::{Order, Place};
use rustix::process::{Pid, Signal, WaitId, WaitIdOptions, kill_process, waitid};
use serde::de::DeserializeOwned;
use serde_json::Value;
use std::fmt::Debug;
use std::fs::{self, File, Permissions};
use std::io::{BufRead, BufReader, Write};
use std::os::fd::IntoRawFd;
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::process::{Child, ChildStdout, Command, Stdio};
use std::sync::OnceLock;
use std::time::{Duration, Instant};
use verbring::{Config, ConnectionInfo, Idle, Stats};

pub const MIB: usize = 1 << 20;
pub const PATIENCE: Duration = Duration::from_secs(100);

static FOLDER: OnceLock<PathBuf> = OnceLock::new();
/// This program, by a path that other users can follow.
static PROGRAM: OnceLock<String> = OnceLock::new();

pub fn play(test: fn()) {
    // SAFETY: it only starts a timer, whose signal nothing handles.
    unsafe { libc::alarm(2 * PATIENCE.as_secs() as u32) };
    let folder = tempfile::tempdir().unwrap();
    fs::set_permissions(&folder, Permissions::from_mode(0o1777)).unwrap();
    FOLDER.get_or_init(|| folder.path().into());
    // A copy is not close-on-exec.
    let program = rustix::io::dup(File::open("/proc/self/exe").unwrap()).unwrap();
    PROGRAM.get_or_init(|| format!("/proc/self/fd/{}", program.into_raw_fd()));
    run("ip link set lo up");
    test();
}

/// In the test's folder, where every user may write.
pub fn path(name: &str) -> PathBuf {
    FOLDER.get().unwrap().join(name)
}

pub fn shm_path(name: &str) -> String {
    format!("shm://{}", path(name).display())
}

#[track_caller]
pub fn run(script: &str) {
    let script = format!("PATH=$PATH:/usr/sbin:/sbin; {script}");
    assert!(Command::new("sh").args(["-ec", &script]).status().unwrap().success(), "{script}");
}

/// Has this mount namespace see other text in a file.
pub fn cover(file: &str, text: &str) {
    let cover = path(&file.replace('/', "-"));
    fs::write(&cover, text).unwrap();
    run(&format!("mount --bind '{}' {file}", cover.display()));
}

/// The words that make a command run as a user, with the group of the same number.
pub fn user(id: u32) -> String {
    format!("setpriv --reuid {id} --regid {id} --clear-groups")
}

/// A small client, whose timers play no part.
pub fn small(change: impl FnOnce(&mut Config)) -> Config {
    let mut config = Config::default();
    (config.max_message, config.send_bytes, config.receive_bytes) = (1 << 16, MIB, MIB);
    (config.max_connections, config.small_buffers, config.idle) = (32, 16, Idle::Sleep);
    config.ring_depth = 256;
    (config.keepalive, config.handshake_timeout) = (4 * PATIENCE, 4 * PATIENCE);
    change(&mut config);
    config
}

#[track_caller]
pub fn until<T: Debug>(mut look: impl FnMut() -> T, will_do: impl Fn(&T) -> bool) -> T {
    let started = Instant::now();
    loop {
        let seen = look();
        if will_do(&seen) {
            return seen;
        }
        assert!(started.elapsed() < PATIENCE, "gave up waiting, at {seen:?}");
        std::thread::sleep(Duration::from_millis(2));
    }
}

#[track_caller]
pub fn assert_fails<T: Debug>(answer: Result<T, String>, mentions: &[&str]) {
    let line = answer.unwrap_err();
    assert!(line.contains("; ") && mentions.iter().all(|words| line.contains(words)), "{line}");
}

/// Runs `test` for each mode. The daemon is started by `wrapper`.
pub fn in_each_mode(wrapper: &str, test: impl Fn(&Place)) {
    let (_daemon, place) = Actor::daemon(wrapper, None);
    [Place::Thread, Place::Embedded, place].iter().for_each(test);
}

pub struct Actor {
    child: Child,
    answers: BufReader<ChildStdout>,
}

impl Actor {
    /// `wrapper` is the start of a command line, such as `taskset -c 0`.
    pub fn new(wrapper: &str) -> Self {
        let mut command = Command::new("env");
        command.args(wrapper.split_whitespace()).args([PROGRAM.get().unwrap(), "--act"]);
        let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        Self { answers: BufReader::new(child.stdout.take().unwrap()), child }
    }

    #[track_caller]
    pub fn attached(wrapper: &str, place: &Place, change: impl FnOnce(&mut Config)) -> Self {
        let mut actor = Self::new(wrapper);
        actor.attach(place, small(change)).unwrap();
        actor
    }

    /// A small client with a thread.
    #[track_caller]
    pub fn plain(wrapper: &str) -> Self {
        Self::attached(wrapper, &Place::Thread, |_| ())
    }

    #[track_caller]
    pub fn daemon(wrapper: &str, group: Option<u32>) -> (Self, Place) {
        let mut actor = Self::new(wrapper);
        let place = actor.be_daemon(group, &[], false).unwrap();
        (actor, place)
    }

    pub fn id(&self) -> u32 {
        self.child.id()
    }

    /// Returns once all of its threads have stopped.
    pub fn freeze(&self) {
        let pid = Pid::from_child(&self.child);
        kill_process(pid, Signal::STOP).unwrap();
        waitid(WaitId::Pid(pid), WaitIdOptions::STOPPED | WaitIdOptions::NOWAIT).unwrap();
    }

    pub fn tell(&mut self, order: Order) {
        let line = serde_json::to_string(&order).unwrap() + "\n";
        self.child.stdin.as_mut().unwrap().write_all(line.as_bytes()).unwrap();
    }

    #[track_caller]
    pub fn answer<T: DeserializeOwned>(&mut self) -> Result<T, String> {
        let mut line = String::new();
        if self.answers.read_line(&mut line).unwrap() == 0 {
            panic!("the actor has died: {}", self.child.wait().unwrap());
        }
        let answer: Result<Value, String> = serde_json::from_str(&line).unwrap();
        answer.map(|value| serde_json::from_value(value).unwrap())
    }

    #[track_caller]
    pub fn ask<T: DeserializeOwned>(&mut self, order: Order) -> Result<T, String> {
        self.tell(order);
        self.answer()
    }

    pub fn be_daemon(
        &mut self,
        group: Option<u32>,
        cpus: &[usize],
        unpinned: bool,
    ) -> Result<Place, String> {
        let socket = path(&format!("daemon-{}", self.id()));
        let order = Order::BeDaemon { socket: socket.clone(), group, cpus: cpus.into(), unpinned };
        self.ask(order).map(|()| Place::Daemon(socket))
    }

    #[track_caller]
    pub fn attach(&mut self, place: &Place, config: Config) -> Result<(), String> {
        self.ask(Order::Attach(place.clone(), config.into()))
    }

    #[track_caller]
    pub fn listen(&mut self, address: &str) -> Result<String, String> {
        self.ask(Order::Listen(address.into()))
    }

    #[track_caller]
    pub fn connect(&mut self, address: &str) -> Result<ConnectionInfo, String> {
        self.ask(Order::Connect(address.into()))
    }

    /// What the statistics say that each reactor is pinned to.
    pub fn pins(&mut self) -> Vec<Option<usize>> {
        self.ask::<Stats>(Order::Stats).unwrap().reactors.iter().map(|one| one.cpu).collect()
    }

    /// Each thread's id, name and CPUs.
    pub fn threads(&self) -> Vec<(u32, String, String)> {
        let describe = |task: fs::DirEntry| {
            let status = fs::read_to_string(task.path().join("status")).ok()?;
            let id = task.file_name().to_str()?.parse().ok()?;
            Some((id, field(&status, "Name:"), field(&status, "Cpus_allowed_list:")))
        };
        let tasks = fs::read_dir(format!("/proc/{}/task", self.id())).unwrap();
        tasks.flatten().filter_map(describe).collect()
    }

    /// A size in its status, such as `VmHWM:`.
    pub fn bytes(&self, name: &str) -> usize {
        let status = fs::read_to_string(format!("/proc/{}/status", self.id())).unwrap();
        field(&status, name).trim_end_matches(" kB").parse::<usize>().unwrap() << 10
    }
}

fn field(status: &str, name: &str) -> String {
    status.lines().find_map(|line| line.strip_prefix(name)).unwrap().trim().into()
}

impl Drop for Actor {
    fn drop(&mut self) {
        _ = self.child.kill();
        _ = self.child.wait();
    }
}
