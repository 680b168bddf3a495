//! Faults of the device and the cable. They are made only inside the guests of `scripts/guest`.

use crate::node::Role;
use crate::peer::{Peer, default_timers, role};
use crate::support::{Net, Setup};
use std::path::Path;
use std::process::Command;
use std::time::{Duration, Instant};
use std::{env, fs, thread};

/// The second of two cabled guests.
const FAR_END: &str = "rdma://192.0.2.2:7471";

pub fn is_guest() -> bool {
    Path::new("/run/job/boot").exists()
}

fn output_of(command: &str) -> String {
    let mut words = command.split(' ');
    let output =
        Command::new(words.next().unwrap()).args(words).output().expect("iproute2 is installed");
    assert!(output.status.success(), "{command}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8_lossy(&output.stdout).into_owned()
}

fn harm(command: &str) {
    assert!(is_guest(), "this is not a guest");
    output_of(command);
}

/// How many objects of these kinds the kernel has for a process. It names the thread that made each.
pub fn resources(pid: u32, kinds: &[&str]) -> usize {
    let listed: String =
        kinds.iter().map(|kind| output_of(&format!("rdma resource show {kind}"))).collect();
    let threads = fs::read_dir(format!("/proc/{pid}/task")).unwrap().flatten();
    threads
        .map(|thread| listed.matches(&format!(" pid {} ", thread.file_name().display())).count())
        .sum()
}

/// Holds the time that it took to notice a death to three times its limit, since the machine may
/// be loaded. That still tells the kernel's word from a keepalive; the simulation holds the limits
/// themselves, on virtual time.
#[track_caller]
pub fn noticed_within(seconds: u64, since: Instant) {
    let limit = Duration::from_secs(3 * seconds);
    assert!(since.elapsed() < limit, "it took {:?} to notice", since.elapsed());
}

/// In hundredths of a second.
fn cpu_time(peer: &Peer) -> u64 {
    let stat = fs::read_to_string(format!("/proc/{}/stat", peer.pid())).unwrap();
    let fields = stat.rsplit_once(") ").unwrap().1.split(' ');
    fields.skip(11).take(2).map(|ticks| ticks.parse::<u64>().unwrap()).sum()
}

pub fn the_device_is_removed_under_load(net: &Net) {
    let server = Peer::server(net, |_| ());
    let client = Peer::loader(net, &server.address, |_| ());
    assert_eq!(resources(client.pid(), &["qp"]), 1);
    // The command waits for the processes to exit, since librdmacm keeps the device open.
    let removal = thread::spawn(|| harm("rdma link delete rxe0"));
    for mut peer in [client, server] {
        peer.until("the connection has ended", |report| report.lost + report.closed == 1);
        let before = cpu_time(&peer);
        thread::sleep(Duration::from_secs(1));
        assert!(cpu_time(&peer) - before < 70, "a process spins");
        peer.finish();
    }
    removal.join().unwrap();
}

/// Serves until its guest loses power.
pub fn serve_far_end(setup: Setup) {
    harm("tc qdisc add dev eth0 root netem loss 1%");
    let mut role = Role { listen: Some(FAR_END.into()), ..role(&setup) };
    default_timers(&mut role.config);
    let mut server = Peer::start(&role);
    loop {
        thread::sleep(Duration::from_secs(1));
        server.report();
    }
}

/// The host does what a note says, and then takes it away.
fn ask_the_host(favour: &str) {
    let note = Path::new(&env::var("GUEST_OUT").unwrap()).join(favour);
    // Creating a file over 9p takes several steps, between which the host must not remove it.
    let draft = note.with_extension("draft");
    fs::write(&draft, "").and_then(|()| fs::rename(&draft, &note)).unwrap();
    while note.exists() {
        thread::sleep(Duration::from_millis(50));
    }
}

pub fn packets_are_lost_then_the_link_then_the_peer(net: &Net) {
    harm("tc qdisc add dev eth0 root netem loss 1%");
    let mut client = Peer::loader(net, FAR_END, default_timers);
    let mut is_unharmed = |fault: &str| {
        let report = client.progress(60);
        assert_eq!((report.failures, report.lost), (0, 0), "after {fault}: {}", report.last_loss);
    };
    let rounds = env::var("VERBRING_TEST_LOSSY_ROUNDS").map_or(1, |text| text.parse().unwrap());
    (0..rounds).for_each(|_| is_unharmed("packet loss"));
    // The loss is random, so those may all have been spared.
    while output_of("tc -s qdisc show dev eth0").contains("dropped 0,") {
        is_unharmed("packet loss");
    }
    // The host times this one: a slow guest could stretch it beyond the queue pair's retries.
    ask_the_host("flap");
    is_unharmed("a short flap");

    let notices = |client: &mut Peer, count: u64| {
        let since = Instant::now();
        client.until("the peer is missed", |report| report.lost == count);
        noticed_within(5, since);
    };
    // `ip link set eth0 down` would stop the kernel's own queue pair on Soft-RoCE for good.
    ask_the_host("link-off");
    notices(&mut client, 1);
    ask_the_host("link-on");
    client.progress(30);

    ask_the_host("power-off");
    notices(&mut client, 2);
    client.finish();
}
