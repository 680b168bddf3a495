//! Processes that share a directory and nothing else.

use crate::actor::{Place, listen};
use crate::stage::{Actor, assert_fails, in_each_mode, path, run, shm_path, small};
use std::fs;
use std::time::Duration;
use verbring::{Client, Event, Mode, Op};

const CONTAINER: &str =
    "unshare --map-root-user --net --ipc --uts --mount --cgroup --pid --kill-child";

pub fn a_directory_is_enough_for_shm() {
    in_each_mode(CONTAINER, |place| {
        let mut server = Actor::attached(CONTAINER, place, |_| ());
        let address = shm_path(&server.id().to_string());
        assert_eq!(server.listen(&address).unwrap(), address);
        in_each_mode(CONTAINER, |place| {
            let info = Actor::attached(CONTAINER, place, |_| ()).connect(&address).unwrap();
            assert_eq!(info.peer, address);
        });
    });
}

pub fn a_path_is_taken_only_if_it_is_stale() {
    let (mut first, mut second, address) = (Actor::plain(""), Actor::plain(""), shm_path("a b"));
    first.listen(&address).unwrap();
    assert_fails(second.listen(&address), &["AddressInUse"]);
    second.connect(&address).unwrap();
    drop(first);
    assert_fails(second.connect(&address), &["Refused"]);

    let mut ring = Client::attach(Mode::Thread, small(|_| ())).unwrap().ring().unwrap();
    listen(&mut ring, &address).unwrap();
    ring.submit(Op::cancel(1)).unwrap();
    while ring.wait().is_ok() {}
    assert!(!path("a b").exists());

    fs::write(path("file"), "kept").unwrap();
    assert_fails(second.listen(&shm_path("file")), &["not a socket"]);
    assert_eq!(fs::read(path("file")).unwrap(), b"kept");
    second.listen("shm:///only-a-name").unwrap();
    assert!(!fs::exists("/only-a-name").unwrap());
}

pub fn deadlines_hold_across_time_namespaces() {
    const TIMEOUT: Duration = Duration::from_secs(500);
    let (_daemon, place) = Actor::daemon("unshare --time --monotonic 9000 --kill-child", None);
    let Place::Daemon(socket) = place else { unreachable!() };
    let client = Client::attach(Mode::Daemon(socket), small(|_| ())).unwrap();
    let (mut ring, address) = (client.ring().unwrap(), shm_path("timed"));
    listen(&mut ring, &address).unwrap();
    let mut next = Some(Op::connect(&address).user_data(7));
    let deadline = loop {
        next.take().into_iter().for_each(|op| ring.submit(op).unwrap());
        let done = ring.wait().unwrap();
        next = match done.result.as_ref().unwrap() {
            Event::Incoming => Some(Op::accept(done.connection)),
            Event::Connected if done.user_data == 7 => {
                Some(Op::call(done.connection).timeout(TIMEOUT))
            }
            Event::Connected => Some(Op::receive()),
            _ => break done.deadline().unwrap(),
        };
    };
    let left = deadline.saturating_sub(client.now());
    assert!((TIMEOUT / 2..2 * TIMEOUT).contains(&left), "{left:?}");
}

pub fn refusals_name_the_namespace() {
    let mut server = Actor::plain("");
    server.listen("shm://a,tcp://127.0.0.1:7471").unwrap();
    let mut client = Actor::plain("unshare --net");
    run(&format!("nsenter --net --target {} ip link set lo up", client.id()));
    for address in ["shm://a", "tcp://127.0.0.1:7471", "tcp://[fe80::1%eth9]:7471"] {
        assert_fails(client.connect(address), &["network namespace"]);
    }
    assert_fails(client.connect(&shm_path("unshared/a")), &["Refused", "mount namespace"]);
    assert_fails(client.listen(&shm_path("unshared/a")), &["mount namespace"]);
    let elsewhere = Place::Daemon(path("unshared/daemon"));
    assert_fails(client.attach(&elsewhere, small(|_| ())), &["mount namespace"]);
}
