//! Nodes and gateways as child processes, which die with their handles.

use crate::client::Nbd;
use rustix::process::{Pid, Signal, WaitId, WaitIdOptions, kill_process, waitid};
use std::fs;
use std::io::{BufRead, BufReader};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};
use tempfile::TempDir;

pub const PATIENCE: Duration = Duration::from_secs(60);
pub const PROGRAM: &str = env!("CARGO_BIN_EXE_verbring-blockstore");

pub struct Process {
    child: Child,
    pub address: String,
}

impl Process {
    /// Runs the command under `wrapper`. If it does not come up, returns its standard error.
    pub fn start(wrapper: &[&str], arguments: &[&str], log: &Path) -> Result<Self, String> {
        let words = [wrapper, &[PROGRAM], arguments].concat();
        let mut command = Command::new(words[0]);
        command.args(&words[1..]).stdout(Stdio::piped()).stderr(fs::File::create(log).unwrap());
        let mut process = Self { child: command.spawn().unwrap(), address: String::new() };
        let mut line = String::new();
        BufReader::new(process.child.stdout.take().unwrap()).read_line(&mut line).unwrap();
        let Some(address) = line.strip_prefix("listening on ") else {
            assert!(matches!(process.child.wait().unwrap().code(), Some(1 | 2)));
            return Err(fs::read_to_string(log).unwrap());
        };
        process.address = address.trim().into();
        Ok(process)
    }

    pub fn id(&self) -> u32 {
        self.child.id()
    }

    pub fn signal(&self, signal: Signal) {
        let pid = Pid::from_child(&self.child);
        kill_process(pid, signal).unwrap();
        if signal == Signal::STOP {
            waitid(WaitId::Pid(pid), WaitIdOptions::STOPPED).unwrap();
        }
    }

    pub fn has_ended(&mut self) -> bool {
        self.child.try_wait().unwrap().is_some()
    }

    pub fn stop_cleanly(mut self) {
        self.signal(Signal::TERM);
        eventually("a clean stop", || self.has_ended());
        assert!(self.child.wait().unwrap().success());
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

#[derive(Clone, Copy)]
pub enum Link {
    Shm,
    Tcp,
}

pub struct Cluster {
    pub nodes: Vec<Option<Process>>,
    pub addresses: Vec<String>,
    pub gateway: Option<Process>,
    root: TempDir,
}

impl Cluster {
    /// On real storage, for O_DIRECT.
    pub fn on_disk(link: Link, nodes: usize) -> Self {
        Self::under(env!("CARGO_TARGET_TMPDIR"), link, nodes)
    }

    /// For tests with short deadlines, which a busy disk would miss.
    pub fn in_memory(link: Link, nodes: usize) -> Self {
        Self::under("/dev/shm", link, nodes)
    }

    fn under(parent: &str, link: Link, nodes: usize) -> Self {
        let mut cluster = Self::stopped(parent, link, nodes);
        cluster.start_nodes();
        cluster
    }

    pub fn stopped(parent: &str, link: Link, nodes: usize) -> Self {
        let address = |_| match link {
            Link::Shm => format!("shm://blockstore-test-{}", fastrand::u64(..)),
            // A loopback address of its own keeps the port free for the node's restart.
            Link::Tcp => format!("tcp://127.7.{}.{}:0", fastrand::u8(..), fastrand::u8(1..255)),
        };
        Self {
            nodes: (0..nodes).map(|_| None).collect(),
            addresses: (0..nodes).map(address).collect(),
            gateway: None,
            root: TempDir::with_prefix_in("blockstore", parent).unwrap(),
        }
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.root.path().join(name)
    }

    pub fn dir(&self, node: usize) -> PathBuf {
        self.path(&node.to_string())
    }

    pub fn file(&self, node: usize, name: &str) -> PathBuf {
        self.dir(node).join("disks/test").join(name)
    }

    pub fn object_file(&self, node: usize, object: u64) -> PathBuf {
        self.file(node, &format!("{object:08x}"))
    }

    /// Starts those that are not running.
    pub fn start_nodes(&mut self) {
        for node in 0..self.nodes.len() {
            if self.nodes[node].is_none() {
                self.restart_node(node, &[]).unwrap();
            }
        }
    }

    pub fn restart_node(&mut self, node: usize, wrapper: &[&str]) -> Result<(), String> {
        self.nodes[node] = None;
        let (dir, log) = (self.dir(node), self.path(&format!("node{node}.log")));
        let arguments = ["node", "--listen", &self.addresses[node], "--dir", dir.to_str().unwrap()];
        let process = Process::start(wrapper, &arguments, &log)?;
        self.addresses[node] = process.address.clone();
        self.nodes[node] = Some(process);
        Ok(())
    }

    pub fn signal(&self, node: usize, signal: Signal) {
        self.nodes[node].as_ref().unwrap().signal(signal);
    }

    pub fn kill_all(&mut self) {
        self.gateway = None;
        self.nodes.fill_with(|| None);
    }

    pub fn empty(&self, node: usize) {
        fs::remove_dir_all(self.dir(node)).and_then(|()| fs::create_dir(self.dir(node))).unwrap();
    }

    pub fn back_up(&self, node: usize) {
        let backup = self.path(&format!("backup{node}"));
        let _ = fs::remove_dir_all(&backup);
        copy_folder(&self.dir(node), &backup);
    }

    /// Leaves the node stopped.
    pub fn restore(&mut self, node: usize) {
        self.nodes[node] = None;
        self.empty(node);
        copy_folder(&self.path(&format!("backup{node}")), &self.dir(node));
    }

    /// For when the last gateway may have been killed.
    pub fn scrub(&self) -> (bool, String) {
        self.scrub_with(&["--take-over"])
    }

    /// Returns whether it succeeded, and all that it said.
    pub fn scrub_with(&self, flags: &[&str]) -> (bool, String) {
        let arguments = ["scrub", "--disk", "test", "--nodes", &self.addresses.join(",")];
        let output = Command::new(PROGRAM).args(arguments).args(flags).output().unwrap();
        (
            output.status.success(),
            String::from_utf8([output.stderr, output.stdout].concat()).unwrap(),
        )
    }

    /// Starts a gateway, by default to the disk `test` on all nodes.
    pub fn try_gateway(&self, flags: &str) -> Result<Process, String> {
        let (nodes, socket) = (self.addresses.join(","), self.path("nbd"));
        let mut arguments: Vec<&str> = vec!["nbd"];
        arguments.extend(flags.split(' ').filter(|_| !flags.is_empty()));
        let defaults =
            [("--nodes", &*nodes), ("--disk", "test"), ("--socket", socket.to_str().unwrap())];
        for (flag, value) in defaults.into_iter().filter(|(flag, _)| !flags.contains(flag)) {
            arguments.extend([flag, value]);
        }
        Process::start(&[], &arguments, &self.path("gateway.log"))
    }

    /// Kills the gateway if there is one, starts another and connects to it.
    pub fn open(&mut self, flags: &str) -> Nbd {
        self.gateway = None;
        self.gateway = Some(self.try_gateway(flags).unwrap());
        self.client()
    }

    pub fn create(&mut self, flags: &str) -> Nbd {
        self.open(&format!("--create {flags}"))
    }

    pub fn stop_gateway(&mut self) {
        self.gateway.take().unwrap().stop_cleanly();
    }

    pub fn client(&self) -> Nbd {
        Nbd::open(&self.path("nbd"))
    }

    pub fn log(&self) -> String {
        fs::read_to_string(self.path("gateway.log")).unwrap()
    }

    pub fn await_log(&self, text: &str) {
        eventually(text, || self.log().contains(text));
    }
}

pub fn copy_folder(from: &Path, to: &Path) {
    assert!(Command::new("cp").arg("-RT").args([from, to]).status().unwrap().success());
}

pub fn open_file(path: &Path) -> fs::File {
    fs::File::options().read(true).write(true).create(true).truncate(false).open(path).unwrap()
}

pub fn flip_bit(path: &Path, at: u64) {
    let (file, mut byte) = (open_file(path), [0]);
    file.read_at(&mut byte, at).unwrap();
    file.write_all_at(&[byte[0] ^ 16], at).unwrap();
}

impl Drop for Cluster {
    fn drop(&mut self) {
        if std::thread::panicking() {
            for entry in fs::read_dir(self.root.path()).unwrap().flatten() {
                if let Ok(log) = fs::read_to_string(entry.path()) {
                    eprintln!("---- {:?}\n{log}", entry.file_name());
                }
            }
        }
    }
}

pub fn eventually(what: &str, mut holds: impl FnMut() -> bool) {
    let start = Instant::now();
    while !holds() {
        assert!(start.elapsed() < PATIENCE, "gave up waiting for {what}");
        std::thread::sleep(Duration::from_millis(10));
    }
}

/// Checks that a command was refused in one line, after any of its log, that says `why`.
#[track_caller]
pub fn assert_refused<T>(result: Result<T, String>, why: &str) {
    let message = result.err().expect("it was not refused");
    let is_log = |line: &&str| line.contains(" WARN ") || line.contains(" INFO ");
    let rest: Vec<&str> = message.lines().skip_while(is_log).collect();
    assert!(rest.len() == 1 && rest[0].contains(why), "{message}");
}
