//! The link alone, on a real device. `scripts/checks/verbs-link` runs these on Soft-RoCE.

mod addresses;
#[cfg(feature = "sim")]
mod destroying;
mod rig;
mod secrets;

use crate::config::{Bulk, Config};
use crate::error::ErrorKind;
use crate::info::BulkPath;
use crate::link::setup::Target;
use crate::link::verbs::device::{Event, Provider};
use crate::link::verbs::rdma_core::RdmaCore;
use crate::memory::{Mapping, POOL, Placement, Span};
use crate::wire::{Access, HEAD, MAX_FRAME, PIECE, Progress, Remote};
use rig::{POOL_BYTES, Rig, address};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use std::sync::Arc;
use std::time::{Duration, Instant};

const READ: Access = Access { read: true, write: false };
const WRITE: Access = Access { read: false, write: true };

fn both_kinds_of_queue() -> [Config; 2] {
    [true, false].map(|shared_receive_queue| Config { shared_receive_queue, ..Config::default() })
}

fn mixed_lengths(count: usize) -> Vec<usize> {
    [HEAD, 17, 80, 200, 221, 4096, MAX_FRAME, 81, MAX_FRAME - 1]
        .into_iter()
        .cycle()
        .take(count)
        .collect()
}

/// Offers a piece of the server's pool, once the client can rely on the offer.
fn offer(rig: &mut Rig, connection: usize, access: Access) -> Remote {
    let piece = rig.server.pool().cut(4096, PIECE);
    let mut offer = None;
    rig.until(|rig| {
        offer = rig.server.wire(connection).offer(piece, access);
        offer.is_some()
    });
    rig.flood(1, &[HEAD]);
    offer.unwrap()
}

/// Starts a READ by the client, once the link has room for it.
fn read(rig: &mut Rig, from: Remote, into: Span, tag: u64) {
    rig.until(|rig| rig.client.wire(0).read(from, into, tag).unwrap() == Progress::Pending);
}

#[test]
#[ignore = "needs an RDMA device at VERBRING_TEST_RDMA"]
fn frames_cross_both_ways_in_order() {
    for config in both_kinds_of_queue() {
        let mut rig = Rig::connected(&config);
        assert_eq!(rig.client.link(0).info.shared_receive_queue, config.shared_receive_queue);
        rig.flood(1, &mixed_lengths(600));
        rig.flood(1, &[80; 3000]);
    }
}

#[test]
#[ignore = "needs an RDMA device at VERBRING_TEST_RDMA_IPV6"]
fn ipv6_with_a_source_address_and_a_type_of_service() {
    let ip = address("VERBRING_TEST_RDMA_IPV6");
    let mut rig = Rig::at(
        ip,
        &Config { source_address: Some(ip), type_of_service: Some(32), ..Config::default() },
    );
    rig.connect(1).unwrap();
    assert!(rig.server.link(0).info.peer.starts_with(&format!("rdma://[{ip}]:")));
    rig.flood(1, &mixed_lengths(20));
}

#[test]
#[ignore = "needs an RDMA device at VERBRING_TEST_RDMA"]
fn many_connections_share_the_buffers() {
    for config in both_kinds_of_queue() {
        let mut rig = Rig::new(&config);
        rig.connect(150).unwrap();
        rig.flood(150, &[MAX_FRAME, 80, 4096, MAX_FRAME, MAX_FRAME]);
    }
}

#[test]
#[ignore = "needs an RDMA device at VERBRING_TEST_RDMA"]
fn a_frame_that_comes_before_adoption_is_kept() {
    let mut rig = Rig::new(&Config::default());
    rig.server.adopts = false;
    rig.connect(1).unwrap();
    // Ticks would end the wait for the frame's acknowledgement.
    rig.client.next_tick = u64::MAX;
    assert!(rig.client.send(0, 7, 80));
    rig.client.close(0);
    rig.until(|rig| rig.client.link(0).closed);
    assert_eq!(rig.server.link(0).frames, []);
    rig.server.adopts = true;
    rig.until(|rig| rig.server.link(0).failure.is_some());
    assert_eq!(rig.server.link(0).frames, [(7, 80)]);
}

#[test]
#[ignore = "needs an RDMA device at VERBRING_TEST_RDMA"]
fn a_window_is_open_until_it_is_withdrawn() {
    let mut rig = Rig::connected(&Config::default());
    assert_eq!(rig.server.link(0).info.bulk_path, BulkPath::Window);
    let (theirs, ours) = (rig.server.pool().cut(4096, PIECE), rig.client.pool().take(PIECE));
    // More rounds than there are windows, so that each is bound again.
    let mut last = Remote::default();
    for round in 0..140 {
        last = Remote { len: 8, ..offer(&mut rig, 0, READ) };
        theirs.store(0, &round);
        read(&mut rig, last, ours.take(8), round);
        rig.until(|rig| rig.client.link(0).finished.last() == Some(&round));
        assert_eq!(ours.load::<u64>(0), round);
        assert_eq!(rig.server.wire(0).withdraw(last, round), Progress::Pending);
        rig.until(|rig| rig.server.link(0).finished.last() == Some(&round));
    }
    read(&mut rig, last, ours.take(8), 999);
    rig.until(|rig| rig.client.link(0).failure.is_some());
    assert!(!rig.client.link(0).finished.contains(&999));
}

#[test]
#[ignore = "needs an RDMA device at VERBRING_TEST_RDMA"]
fn reads_wait_for_the_depth_and_writes_come_from_added_memory() {
    let mut rig = Rig::connected(&Config::default());
    let (from, ours) = (offer(&mut rig, 0, READ), rig.client.pool());
    let (mut started, mut refused) = (0, false);
    rig.until(|rig| {
        while started < 64 {
            let part = Remote { address: from.address + 4096 * started, len: 4096, ..from };
            if rig.client.wire(0).read(part, ours.take(4096), started) == Ok(Progress::Full) {
                refused = true;
                break;
            }
            started += 1;
        }
        rig.client.link(0).finished.len() == 64
    });
    assert!(refused && rig.client.link(0).finished.is_sorted());

    let added = Arc::new(Mapping::create("added", PIECE, Placement::default()).unwrap().0);
    // SAFETY: the mapping outlives the span.
    let source = unsafe { added.span(5) };
    source.store(PIECE - 8, &42_u64);
    rig.client.connector.add_memory(&rig.client.params, 5, &added);
    let into = offer(&mut rig, 0, WRITE);
    assert_eq!(rig.client.wire(0).write(source, into, 64), Ok(Progress::Pending));
    rig.flood(1, &[HEAD]);
    assert_eq!(rig.server.pool().load::<u64>(4096 + PIECE - 8), 42);
    rig.until(|rig| rig.client.link(0).finished.len() == 65);
    rig.client.connector.remove_memory(1, 5);
    assert!(!rig.client.wire(0).can_write_from(5));
}

#[test]
#[ignore = "needs an RDMA device at VERBRING_TEST_RDMA"]
fn the_pool_key_only_reads_and_fragments_offer_nothing() {
    let mut rig = Rig::connected(&Config { bulk: Bulk::PoolKey, ..Config::default() });
    assert_eq!(rig.server.link(0).info.bulk_path, BulkPath::PoolKey);
    let (key, ours) = (offer(&mut rig, 0, READ), rig.client.pool().take(PIECE));
    assert_ne!(offer(&mut rig, 0, WRITE).key, key.key);
    assert_eq!(rig.server.wire(0).withdraw(key, 0), Progress::Done);
    read(&mut rig, key, ours, 1);
    rig.until(|rig| rig.client.link(0).finished == [1]);
    rig.client.wire(0).write(ours, key, 2).unwrap();
    rig.until(|rig| rig.client.link(0).failure.is_some());
    assert_eq!(rig.client.link(0).finished, [1]);

    let mut rig = Rig::connected(&Config { bulk: Bulk::Fragments, ..Config::default() });
    let pool = rig.server.pool();
    assert_eq!(rig.server.wire(0).offer(pool, READ), None);
}

#[test]
#[ignore = "needs an RDMA device at VERBRING_TEST_RDMA"]
fn a_body_is_sent_from_the_pool_behind_the_frames_before_it() {
    let mut rig = Rig::connected(&Config::default());
    let body = rig.client.pool().cut(3, 4096);
    body.write(0, &[7; 4096]);
    let head = [7 << 32, u64::from_ne_bytes([7; 8])];
    assert!(rig.client.send(0, 6, 80));
    assert_eq!(rig.client.wire(0).lend_body(head, body, 9), Some(4096));
    rig.until(|rig| rig.client.link(0).finished == [9] && rig.server.link(0).frames.len() == 2);
    assert_eq!(rig.server.link(0).frames, [(6, 80), (7, HEAD + 4096)]);
}

#[test]
#[ignore = "needs an RDMA device at VERBRING_TEST_RDMA"]
fn closing_under_load_leaves_nothing_behind() {
    let open_fds = || std::fs::read_dir("/proc/self/fd").unwrap().count();
    // librdmacm keeps the device open from its first use on.
    drop(Rig::connected(&Config::default()));
    let before = open_fds();
    for config in both_kinds_of_queue() {
        let mut rig = Rig::new(&Config { max_connections: 1, ..config });
        // More rounds than there are QP indexes.
        for round in 0..40 {
            rig.connect(1).unwrap();
            offer(&mut rig, round, READ);
            rig.flood(1, &[MAX_FRAME; 4]);
            while rig.client.send(round, 0, MAX_FRAME) {}
            rig.server.close(round);
            rig.until(|rig| rig.client.link(round).failure.is_some());
            rig.client.close(round);
            rig.until(|rig| rig.client.link(round).closed && rig.server.link(round).closed);
        }
        rig.connect(1).unwrap();
        offer(&mut rig, 40, READ);
        rig.server.nic = None;
        rig.until(|rig| rig.client.link(40).failure.is_some());
    }
    assert_eq!(open_fds(), before);
}

#[test]
#[ignore = "needs the guest, whose device counts retries"]
fn a_silent_peer_is_tried_as_often_as_was_set() {
    let retries = || {
        let counter = "/sys/class/infiniband/rxe0/ports/1/hw_counters";
        // Otherwise the kernel repeats its last answer for 10 ms.
        std::fs::write(format!("{counter}/lifespan"), "0").unwrap();
        let count = std::fs::read_to_string(format!("{counter}/completer_retry_err")).unwrap();
        count.trim().parse::<u32>().unwrap()
    };
    // Soft-RoCE would take 7 to mean for ever.
    for (retry_count, expected) in [(2, 2), (7, 6)] {
        let ack_timeout = 13;
        let mut rig = Rig::connected(&Config { ack_timeout, retry_count, ..Config::default() });
        rig.server.nic = None;
        let (before, started) = (retries(), Instant::now());
        assert!(rig.client.send(0, 1, 80));
        rig.client.wire(0).flush();
        // Only the NIC is polled, so the peer's disconnect goes unheard.
        while rig.client.link(0).failure.is_none() {
            assert!(started.elapsed() < Duration::from_secs(60), "it never gave up");
            rig.client.nic.as_mut().unwrap().poll(&mut rig.client.links);
        }
        println!("gave up after {:?}", started.elapsed());
        assert_eq!(retries() - before, expected);
    }
}

#[test]
#[ignore = "needs an RDMA device at VERBRING_TEST_RDMA"]
fn refusals_say_why() {
    let mut rig = Rig::new(&Config::default());
    let taken = rig.client.connector.listen(99, &rig.target, &Config::default()).unwrap_err();
    assert_eq!(taken.kind(), ErrorKind::AddressInUse);
    rig.server.connector.forget(0);
    assert_eq!(rig.connect(1).unwrap_err().kind(), ErrorKind::Refused);
    assert!(
        rig.client.connector.listen(99, &Target::Name("name".into()), &Config::default()).is_err()
    );
}

#[test]
#[ignore = "needs an RDMA device at VERBRING_TEST_RDMA"]
fn a_completion_wakes_a_sleeper() {
    let mut rig = Rig::connected(&Config::default());
    let readable = |rig: &mut Rig, tv_sec| {
        let fd = rig.server.nic().fd().unwrap();
        poll(&mut [PollFd::new(&fd, PollFlags::IN)], Some(&Timespec { tv_sec, tv_nsec: 0 }))
            == Ok(1)
    };
    rig.server.nic().arm();
    assert!(!readable(&mut rig, 0));
    assert!(rig.client.send(0, 1, 80));
    let pair = rig.client.link(0).pair;
    rig.client.nic().link(pair).flush();
    assert!(readable(&mut rig, 60));
    rig.server.nic().clear_fd();
    assert!(!readable(&mut rig, 0));
}

/// A hardware device that is being removed fails to destroy its CQs.
#[test]
#[ignore = "needs an RDMA device at VERBRING_TEST_RDMA"]
fn a_channel_is_closed_even_if_its_cq_is_left() {
    let mut provider = RdmaCore::open().unwrap();
    let local = (address("VERBRING_TEST_RDMA"), 1).into();
    let (endpoint, since) = (provider.resolve_address(None, local).unwrap(), Instant::now());
    while !matches!(provider.next_event(), Some(Event::AddressResolved(_))) {
        assert!(since.elapsed() < Duration::from_secs(60));
    }
    let device = provider.device(endpoint).unwrap().0;
    provider.create_domain(device).unwrap();
    let (channel, fd) = provider.create_channel(device).unwrap();
    provider.create_cq(device, channel, 16).unwrap();
    let is_open = || {
        let file = std::fs::read_link(format!("/proc/self/fd/{}", fd.unwrap()));
        file.is_ok_and(|file| file.to_string_lossy().contains("infinibandevent"))
    };
    assert!(is_open());
    provider.destroy_channel(channel);
    assert!(!is_open());
}

#[test]
#[ignore = "needs an RDMA device, and an ordinary user with a memlock limit of 8 MiB"]
fn memlock_8m_works_by_copying() {
    const { assert!(POOL_BYTES > 8 << 20) };
    let mut rig = Rig::new(&Config::default());
    let log = tempfile::NamedTempFile::new().unwrap();
    let logger = tracing_subscriber::fmt().with_writer(log.reopen().unwrap()).finish();
    tracing::subscriber::with_default(logger, || rig.connect(20)).unwrap();
    let log = std::fs::read_to_string(log).unwrap();
    // One line from each of the two hosts.
    assert_eq!((log.lines().count(), log.matches("ulimit -l").count()), (2, 2), "{log}");
    assert_eq!(rig.client.link(0).info.bulk_path, BulkPath::Fragments);
    assert!(!rig.client.wire(0).can_read_into(POOL));
    rig.flood(20, &mixed_lengths(30));
}

#[test]
#[ignore = "needs an RDMA device, and an ordinary user with a memlock limit of 64 KiB"]
fn memlock_64k_names_the_limit_the_need_and_the_remedy() {
    let error = Rig::new(&Config::default()).connect(1).unwrap_err().to_string();
    for part in ["limit is 64 KiB", "KiB must be locked", "ulimit -l"] {
        assert!(error.contains(part), "{error}");
    }
}

#[test]
#[ignore = "needs the guest, whose device it deletes"]
fn removal_of_the_device_fails_the_links() {
    let mut rig = Rig::connected(&Config::default());
    assert!(std::env::var_os("GUEST_OUT").is_some(), "this is not the guest");
    offer(&mut rig, 0, READ);
    // The command ends only when this process has let go of the device.
    #[allow(clippy::zombie_processes)]
    std::process::Command::new("rdma").args(["link", "delete", "rxe0"]).spawn().unwrap();
    rig.until(|rig| rig.client.link(0).failure.is_some() && rig.server.link(0).failure.is_some());
    rig.client.close(0);
    rig.until(|rig| rig.client.link(0).closed);
    rig.until(|rig| !rig.client.nic.as_mut().unwrap().poll(&mut rig.client.links));
}
