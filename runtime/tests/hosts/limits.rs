//! Resource limits, and clients that die while the daemon works for them.

use crate::actor::{Order, Place};
use crate::stage::{Actor, MIB, assert_fails, in_each_mode, run, small, until, user};
use verbring::{BulkPath, Config};

/// libc reserves address space for each thread's heap, for as long as there is any.
const ONE_HEAP: &str = "MALLOC_ARENA_MAX=1";

pub fn each_rlimit_is_an_error_that_names_it() {
    let large_pool = small(|config| config.send_bytes = 512 * MIB);
    let large_tables = small(|config| (config.max_connections, config.max_regions) = (512, 4096));
    let cases: [(&str, &Config, &str); 3] = [
        ("fsize=16000000", &large_pool, "ulimit -f"),
        ("as=400000000", &large_pool, "ulimit -v"),
        ("data=48000000", &large_tables, "ulimit -d"),
    ];
    for (limit, too_large, name) in cases {
        let wrapper = format!("{ONE_HEAP} prlimit --{limit}");
        in_each_mode(&wrapper, |place| {
            let mut actor = Actor::new(&wrapper);
            assert_fails(actor.attach(place, too_large.clone()), &["LimitReached", name]);
            actor.attach(place, small(|_| ())).unwrap();
        });
    }
    // A limit that comes later meets the connections' rings.
    let (mut server, mut client) = (Actor::plain(""), Actor::plain(""));
    server.listen("shm://a").unwrap();
    run(&format!("prlimit --pid {} --fsize=4096", client.id()));
    assert_fails(client.connect("shm://a"), &["ulimit -f"]);
}

/// Lets it open only `spare` more files.
fn leave_fds(actor: &Actor, spare: usize) {
    let is_free = |fd: &usize| std::fs::read_link(format!("/proc/{}/fd/{fd}", actor.id())).is_err();
    let limit = (0..).filter(is_free).nth(spare).unwrap();
    run(&format!("prlimit --pid {} --nofile={limit}:", actor.id()));
}

pub fn fds_that_find_no_room_are_blamed_on_the_limit() {
    for (short, spare) in [0, 1].into_iter().flat_map(|side| (1..4).map(move |it| (side, it))) {
        let mut ends = [Actor::plain(""), Actor::plain("")];
        ends[0].listen("shm://a").unwrap();
        ends[1].connect("shm://a").unwrap();
        leave_fds(&ends[short], spare);
        // A dialler closes the rings' fd before it needs room for the server's two.
        if (short, spare) != (1, 3) {
            assert_fails(ends[1].connect("shm://a"), &["LimitReached", "ulimit -n"]);
        }
    }
    let (daemon, place) = Actor::daemon("", None);
    let mut client = Actor::attached("", &place, |_| ());
    // The daemon closes its copies of the client's fds after it has sent them, and before this.
    client.ask::<verbring::Stats>(Order::Stats).unwrap();
    leave_fds(&daemon, 0);
    let added = client.ask::<()>(Order::AddMemory { len: 4096, is_filled: true });
    assert_fails(added, &["LimitReached", "ulimit -n"]);
    client.ask::<verbring::Stats>(Order::Stats).unwrap();
}

/// The kernel counts them by user, and lets root off.
pub fn fds_in_flight_are_blamed_on_the_limit() {
    let someone = format!("{} prlimit --nofile=300", user(2_000_000 + std::process::id()));
    let roomy = |config: &mut Config| config.max_connections = 160;
    let [mut server, mut client] =
        [(); 2].map(|()| Actor::attached(&someone, &Place::Thread, roomy));
    server.listen("shm://a").unwrap();
    server.freeze();
    client.ask::<()>(Order::Dial(vec!["shm://a".into(); 120])).unwrap();
    assert_fails(client.connect("shm://a"), &["LimitReached", "ulimit -n"]);
}

pub fn a_daemon_blames_its_fds_in_flight_on_the_limit() {
    let with_fds = |fds| format!("{} prlimit --nofile={fds}", user(3_000_000 + std::process::id()));
    let roomy = |config: &mut Config| (config.max_connections, config.ring_depth) = (500, 500);
    let [mut server, mut dialler] =
        [(); 2].map(|()| Actor::attached(&with_fds(900), &Place::Thread, roomy));
    let (_daemon, place) = Actor::daemon(&with_fds(700), None);
    server.listen("shm://a").unwrap();
    server.freeze();
    dialler.ask::<()>(Order::Dial(vec!["shm://a".into(); 350])).unwrap();
    dialler.connect("shm://a").unwrap_err();
    let attach = Order::Attach(place, small(|_| ()).into());
    assert_fails(Actor::new(&with_fds(900)).ask::<()>(attach), &["LimitReached", "ulimit -n"]);
}

pub fn a_pool_that_the_peer_cannot_map_is_not_called_shared() {
    let mut server = Actor::attached(ONE_HEAP, &Place::Thread, |_| ());
    server.listen("shm://a").unwrap();
    run(&format!("prlimit --pid {} --as={}", server.id(), server.bytes("VmSize:") + 32 * MIB));
    for (len, path) in [(64 * MIB, BulkPath::Fragments), (4 * MIB, BulkPath::SharedPool)] {
        let mut client = Actor::attached("", &Place::Thread, |config| config.send_bytes = len);
        assert_eq!(client.connect("shm://a").unwrap().bulk_path, path);
    }
}

/// From too little for a thread, through too little for the peer's pool, to enough.
pub fn no_size_of_address_space_kills() {
    let mut server = Actor::attached("", &Place::Thread, |config| config.send_bytes = 16 * MIB);
    let addresses = server.listen("shm://a,tcp://127.0.0.1:0").unwrap();
    let works = |spare: usize| {
        let mut actor = Actor::new(ONE_HEAP);
        actor.ask::<()>(Order::Pin(usize::MAX)).unwrap_err();
        run(&format!("prlimit --pid {} --as={}", actor.id(), actor.bytes("VmSize:") + spare * MIB));
        let attached = actor.attach(&Place::Thread, small(|_| ()));
        let outcome = attached
            .and_then(|()| addresses.split(',').try_for_each(|to| actor.connect(to).map(drop)));
        outcome.inspect_err(|line| assert!(line.contains("ulimit -v"), "{line}")).is_ok()
    };
    let outcomes: Vec<_> = (1..44).step_by(2).map(works).collect();
    assert!(!outcomes[0] && outcomes[outcomes.len() - 1], "{outcomes:?}");
}

pub fn a_want_of_threads_is_an_error() {
    // Threads are counted by user, across the host.
    let someone = user(1_000_000 + std::process::id());
    let alone =
        Actor::new(&format!("{someone} prlimit --nproc=1")).attach(&Place::Embedded, small(|_| ()));
    assert_fails(alone, &["LimitReached", "ulimit -u"]);
    // Its main thread, the control thread, a reactor and the door.
    let (_daemon, daemon) = Actor::daemon(&format!("{someone} prlimit --nproc=4"), None);
    assert_fails(Actor::new("").attach(&daemon, small(|_| ())), &["the daemon", "ulimit -u"]);
}

pub fn the_daemon_stops_working_for_the_dead() {
    let (daemon, place) = Actor::daemon("", None);
    let (mut client, threads) = (Actor::new(""), daemon.threads().len());
    client.tell(Order::Attach(place, small(|config| config.send_bytes = 1800 * MIB).into()));
    until(|| daemon.bytes("RssShmem:"), |&made| made > 8 * MIB);
    daemon.freeze();
    drop(client);
    let at_death = daemon.bytes("VmHWM:");
    run(&format!("kill -CONT {}", daemon.id()));
    until(|| daemon.threads().len(), |&now| now == threads);
    let growth = daemon.bytes("VmHWM:").saturating_sub(at_death);
    assert!(growth < 16 * MIB, "{growth} bytes were made for nobody");
}
