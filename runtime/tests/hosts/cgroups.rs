//! Limits of cgroups, which these tests make in the guest.

use crate::actor::{Order, Place};
use crate::cpus::await_pin;
use crate::stage::{Actor, MIB, PATIENCE, assert_fails, path, run, small};
use std::fs;
use std::path::PathBuf;

struct Cgroup {
    folder: PathBuf,
    /// The words that start a command one level below it.
    wrapper: String,
}

impl Cgroup {
    fn new(file: &str, value: &str) -> Self {
        let top = path("cgroups").display().to_string();
        let (folder, enter) = (format!("{top}/{}", std::process::id()), path("enter"));
        run(&format!(
            "mkdir {top}; mount -t cgroup2 none {top}; echo +memory +cpuset >{top}/cgroup.subtree_control
             mkdir -p {folder}/inner; echo {value} >{folder}/{file}"
        ));
        fs::write(&enter, format!("echo $$ >{folder}/inner/cgroup.procs; exec \"$@\"")).unwrap();
        Self { folder: folder.into(), wrapper: format!("sh -e {}", enter.display()) }
    }
}

impl Drop for Cgroup {
    fn drop(&mut self) {
        let events = fs::read_to_string(self.folder.join("memory.events")).unwrap();
        run(&format!("umount {}", path("cgroups").display()));
        assert!(events.contains("oom_kill 0") || std::thread::panicking(), "{events}");
    }
}

const NAMED: &[&str] = &["LimitReached", "memory.max"];

pub fn a_pool_too_many_is_refused() {
    let cgroup = Cgroup::new("memory.max", "64M");
    let config = small(|config| config.send_bytes = 30 * MIB);
    let (_daemon, daemon) = Actor::daemon(&cgroup.wrapper, None);
    let mut clients = [(); 3].map(|()| Actor::new(""));
    for client in &mut clients {
        client.tell(Order::Attach(daemon.clone(), config.clone().into()));
    }
    let answers = clients.each_mut().map(Actor::answer::<()>);
    assert_eq!(answers.iter().filter(|answer| answer.is_ok()).count(), 1, "{answers:?}");
    answers.into_iter().filter(Result::is_err).for_each(|answer| assert_fails(answer, NAMED));
    let mut neighbour = Actor::new(&cgroup.wrapper);
    for place in [Place::Thread, Place::Embedded] {
        assert_fails(neighbour.attach(&place, config.clone()), NAMED);
    }
}

pub fn a_restarted_client_has_the_room_of_its_old_pool() {
    // Two pools do not fit. One leaves room for the freed tables that the allocator keeps for a while.
    let cgroup = Cgroup::new("memory.max", "144M");
    let (_daemon, daemon) = Actor::daemon(&cgroup.wrapper, None);
    let mut clients = Vec::from_iter((0..8).map(|_| Actor::new("")));
    while let Some(mut client) = clients.pop() {
        client.attach(&daemon, small(|config| config.send_bytes = 72 * MIB)).unwrap();
    }
}

pub fn a_connection_too_many_is_refused() {
    let cgroup = Cgroup::new("memory.max", "64M");
    let many = |config: &mut verbring::Config| config.max_connections = 200;
    let mut inside = Actor::attached(&cgroup.wrapper, &Place::Thread, many);
    let mut outside = Actor::attached("", &Place::Thread, many);
    let (inner, outer) = (inside.listen("shm://in,tcp://127.0.0.1:1"), outside.listen("shm://out"));
    let used = fs::read_to_string(cgroup.folder.join("memory.current")).unwrap();
    let limit = used.trim().parse::<usize>().unwrap() + 8 * MIB;
    fs::write(cgroup.folder.join("memory.max"), limit.to_string()).unwrap();
    let outer = outer.unwrap();
    let refusal = (0..100).map(|_| inside.connect(&outer)).find(Result::is_err);
    assert_fails(refusal.expect("15 MiB of rings do not fit"), NAMED);
    for address in inner.unwrap().split(',') {
        let refusal = (0..50).map(|_| outside.connect(address)).find(Result::is_err);
        assert_fails(refusal.expect("it is full"), &["LimitReached", "memory"]);
    }
}

pub fn holes_count_and_caches_do_not() {
    let cgroup = Cgroup::new("memory.max", "48M");
    // Only the host's files have a cache: what the guest writes is in memory.
    run(&format!("{} sh -c 'cat /usr/lib/*/lib*.so.* | head -c 32M >/dev/null'", cgroup.wrapper));
    let used = fs::read_to_string(cgroup.folder.join("memory.current")).unwrap();
    assert!(used.trim().parse::<usize>().unwrap() > 20 * MIB, "the cache has only {used}");
    let (_daemon, daemon) = Actor::daemon(&cgroup.wrapper, None);
    let mut client = Actor::attached("", &daemon, |config| config.send_bytes = 24 * MIB);
    let mut add = |is_filled| client.ask::<()>(Order::AddMemory { len: 24 << 20, is_filled });
    assert_fails(add(false), &["memory.max", "fallocate"]);
    add(true).unwrap();
}

pub fn a_pool_that_is_touched_counts_once() {
    let cgroup = Cgroup::new("memory.max", "88M");
    let mut outside = Actor::attached("", &Place::Thread, |_| ());
    let (address, mut inside) = (outside.listen("shm://out").unwrap(), Actor::new(&cgroup.wrapper));
    let mut config = verbring::Config::small();
    (config.keepalive, config.handshake_timeout) = (4 * PATIENCE, 4 * PATIENCE);
    inside.attach(&Place::Thread, config).unwrap();
    inside.ask::<()>(Order::TouchPool).unwrap();
    (0..16).for_each(|_| _ = inside.connect(&address).unwrap());
}

pub fn a_sparse_file_on_tmpfs_that_would_not_fit_is_refused() {
    let cgroup = Cgroup::new("memory.max", "48M");
    run("mount -t tmpfs none /dev/shm");
    let mut client = Actor::attached(&cgroup.wrapper, &Place::Thread, |_| ());
    assert_fails(client.ask::<()>(Order::AddFile(64 << 20)), &["memory.max", "tmpfs"]);
    client.ask::<()>(Order::AddFile(8 << 20)).unwrap();
}

pub fn a_pin_outlasts_a_change_of_cpuset() {
    let cgroup = Cgroup::new("cpuset.cpus", "0-1");
    let mut daemon = Actor::new(&cgroup.wrapper);
    let place = daemon.be_daemon(None, &[1], false).unwrap();
    let mut client = Actor::attached("", &place, |_| ());
    let mut late = Actor::attached(&cgroup.wrapper, &Place::Embedded, |_| ());
    fs::write(cgroup.folder.join("cpuset.cpus"), "0").unwrap();
    assert_eq!(daemon.pins(), [None]);
    late.attach(&Place::Thread, small(|_| ())).unwrap();
    fs::write(cgroup.folder.join("cpuset.cpus"), "0-1").unwrap();
    await_pin(&daemon, &mut client, 1);
    assert_eq!(daemon.pins(), [Some(1)]);
}
