//! Listeners on real rdma_cm, while the guest's interfaces change under them.

use super::rig::{Rig, address};
use crate::config::Config;
use crate::error::{ErrorKind, Result};
use crate::link::setup::Target;
use crate::wire::MAX_FRAME;
use std::net::{IpAddr, SocketAddr};
use std::process::Command;
use std::time::{Duration, Instant};

/// Runs commands that change the guest, and others that undo it when this is dropped.
struct Change(&'static str);

impl Change {
    fn new(commands: &str, undo: &'static str) -> Self {
        run(commands);
        Self(undo)
    }
}

impl Drop for Change {
    fn drop(&mut self) {
        _ = Command::new("sh").args(["-c", self.0]).status();
    }
}

fn run(commands: &str) {
    assert!(std::env::var_os("GUEST_OUT").is_some(), "this is not the guest");
    assert!(Command::new("sh").args(["-ec", commands]).status().unwrap().success(), "{commands}");
}

fn ip(text: &str) -> IpAddr {
    text.parse().unwrap()
}

/// Connects to the listener's port on `host`.
fn connect_to(rig: &mut Rig, host: IpAddr) -> Result<()> {
    let Target::Socket(bound) = rig.target else { unreachable!() };
    rig.target = Target::Socket(SocketAddr::new(host, bound.port()));
    rig.connect(1)
}

/// Waits until the device has a GID for this IPv4 address, which the kernel adds in its own time.
fn await_gid(device: &str, address: &str) {
    let IpAddr::V4(address) = ip(address) else { unreachable!() };
    let [a, b, c, d] = address.octets();
    let ending = format!("ffff:{a:02x}{b:02x}:{c:02x}{d:02x}\n");
    let has_it = |nth| {
        let gid =
            std::fs::read_to_string(format!("/sys/class/infiniband/{device}/ports/1/gids/{nth}"));
        gid.is_ok_and(|gid| gid.ends_with(&ending))
    };
    let deadline = Instant::now() + Duration::from_secs(60);
    while !(0..8).any(has_it) {
        assert!(Instant::now() < deadline, "{device} never got {address}");
        std::thread::yield_now();
    }
}

#[test]
#[ignore = "needs the guest's addresses"]
fn a_listener_answers_only_on_what_it_named() {
    let hosts = [address("VERBRING_TEST_RDMA"), address("VERBRING_TEST_RDMA_IPV6")];
    let mapped = ip(&format!("::ffff:{}", hosts[0]));
    let cases = [
        (ip("0.0.0.0"), [true, false]),
        (ip("::"), [false, true]),
        (hosts[1], [false, true]),
        (mapped, [true, false]),
    ];
    for (named, [on_v4, on_v6]) in cases {
        let mut rig = Rig::at(named, &Config::default());
        for (host, answers) in [(hosts[0], on_v4), (mapped, on_v4), (hosts[1], on_v6)] {
            let expected = if answers { Ok(()) } else { Err(ErrorKind::Refused) };
            let found = connect_to(&mut rig, host).map_err(|error| error.kind());
            assert_eq!(found, expected, "{named} was dialled on {host}");
        }
    }

    let mut rig = Rig::at(ip("::"), &Config::default());
    let Target::Socket(bound) = rig.target else { unreachable!() };
    let mut listen = |host, port| {
        rig.server.connector.listen(9, &Target::Socket((host, port).into()), &Config::default())
    };
    for loopback in ["127.0.0.1", "127.8.9.10", "::1", "::ffff:127.0.0.1"] {
        assert_eq!(listen(ip(loopback), 0).unwrap_err().kind(), ErrorKind::Unreachable);
    }
    listen(ip("0.0.0.0"), bound.port()).expect("each family has its own ports");
}

#[test]
#[ignore = "needs the guest, whose interfaces it changes"]
fn a_dialler_whose_mtu_is_too_large_is_told_both() {
    let mut rig = Rig::new(&Config::default());
    rig.dial();
    // Both ends are on one port, so it shrinks between the choice of a path and the request.
    let deadline = Instant::now() + Duration::from_secs(60);
    while rig.client.nic.is_none() {
        assert!(Instant::now() < deadline, "no route was found");
        rig.client.turn(0);
    }
    let _small = Change::new("ip link set eth0 mtu 1500", "ip link set eth0 mtu 4200");
    rig.until(|rig| !rig.client.errors.is_empty() || !rig.client.links.0.is_empty());
    let text = rig.client.errors.pop().expect("the dial fails").to_string();
    assert!(text.contains("MTU is 4096") && text.contains("1024"), "{text}");
    rig.connect(1).unwrap();
    rig.flood(1, &[MAX_FRAME]);
}

/// These leave devices behind, since deleting one waits for this process to end.
mod more_devices {
    use super::*;

    #[test]
    #[ignore = "needs the guest, to which it adds a device"]
    fn a_listener_follows_its_address_or_ends() {
        run("for name in eth1 eth2; do ip link add $name up type dummy; done
             rdma link add rxe1 type rxe netdev eth1
             ip addr add 203.0.113.5/24 dev eth0");
        await_gid("rxe0", "203.0.113.5");
        let mut rig = Rig::at(ip("203.0.113.5"), &Config::default());

        // An address that is away for a while, as in a fail-over, is waited for.
        run("ip addr del 203.0.113.5/24 dev eth0");
        rig.server.turn(0);
        run("ip addr add 203.0.113.5/24 dev eth1");
        await_gid("rxe1", "203.0.113.5");
        rig.server.turn(0);
        rig.connect(1).unwrap();
        assert_eq!(rig.server.link(0).info.device, "rxe1");
        rig.flood(1, &[MAX_FRAME]);

        run("ip addr del 203.0.113.5/24 dev eth1; ip addr add 203.0.113.5/24 dev eth2");
        for second in 0..10 {
            rig.server.turn((1000 + second) * 1_000_000_000);
        }
        let error = rig.server.errors.pop().expect("the listener has ended").to_string();
        assert!(error.contains("moved to eth2"), "{error}");
    }

    #[test]
    #[ignore = "needs the guest, to which it adds a device"]
    fn a_listener_is_bound_anew_when_its_bond_fails_over() {
        run("modprobe bonding max_bonds=0
             ip link add bond0 up type bond mode active-backup fail_over_mac active
             for name in leg0 leg1; do
                 ip link add $name type dummy; ip link set $name master bond0
             done
             rdma link add rxe_bond type rxe netdev bond0
             ip addr add 198.51.100.5/24 dev bond0");
        await_gid("rxe_bond", "198.51.100.5");
        let mut rig = Rig::at(ip("198.51.100.5"), &Config::default());
        let log = tempfile::NamedTempFile::new().unwrap();
        let logger = tracing_subscriber::fmt().with_writer(log.reopen().unwrap()).finish();
        // The kernel makes the GIDs anew, in order, so a later address shows when that is over.
        run("ip link set bond0 type bond active_slave leg1; ip addr add 198.51.100.6/24 dev bond0");
        await_gid("rxe_bond", "198.51.100.6");
        tracing::subscriber::with_default(logger, || {
            rig.until(|_| std::fs::read_to_string(&log).unwrap().contains("follows its address"));
        });
        rig.connect(1).unwrap();
    }

    #[test]
    #[ignore = "needs the guest, to which it adds a device"]
    fn a_loopback_listener_with_a_device_stays_off_the_fabric() {
        run("rdma link add rxe_lo type rxe netdev lo");
        await_gid("rxe_lo", "127.0.0.1");
        let mut rig = Rig::at(ip("127.0.0.1"), &Config::default());
        for variable in ["VERBRING_TEST_RDMA", "VERBRING_TEST_RDMA_IPV6"] {
            let error = connect_to(&mut rig, address(variable)).unwrap_err();
            assert_eq!(error.kind(), ErrorKind::Refused);
        }
    }
}
