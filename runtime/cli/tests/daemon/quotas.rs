//! Each limit is met exactly, refused beyond that, and given back.

use crate::load::Echo;
use crate::raw::Raw;
use crate::support::*;
use rustix::fs::{MemfdFlags, SealFlags};
use rustix::process::{Pid, Resource, Rlimit, Signal, prlimit};
use std::os::fd::AsFd;
use std::time::Duration;
use verbring::ErrorKind::{InvalidInput, LimitReached, PermissionDenied};
use verbring::{Connection, ErrorKind, Event, Op, Rights};

#[test]
fn a_client_gets_its_quota_and_no_more() {
    let memory = small().footprint();
    let daemon =
        Daemon::start(&format!("--client-rings 1 --client-connections 8 --client-memory {memory}"));
    let cases = [
        (small_with(|config| config.max_rings += 1), "--client-rings"),
        (small_with(|config| config.max_connections += 1), "--client-connections"),
        (small_with(|config| config.ring_depth += 1), "--client-memory"),
    ];
    for (config, flag) in cases {
        assert_refused(daemon.attach(config), LimitReached, flag);
    }
    assert_works(&daemon.attach(small()).unwrap());
}

#[test]
fn the_room_of_a_client_that_left_can_be_had_at_once() {
    let budget = format!("--memory {}", 2 * small().footprint());
    for (flags, remedy) in [("--max-clients 2", "--max-clients"), (&budget, "`memory`")] {
        let daemon = Daemon::start(flags);
        let _first = daemon.attach(small()).unwrap();
        for _ in 0..20 {
            let _second = daemon.attach(small()).unwrap();
            assert_refused(daemon.attach(small()), LimitReached, remedy);
        }
    }
}

#[test]
fn fds_are_promised_to_a_client_before_it_needs_them() {
    let daemon = Daemon::start("");
    let limit = Rlimit { current: Some(800), maximum: Some(800) };
    prlimit(Some(Pid::from_child(&daemon.process.child)), Resource::Nofile, limit).unwrap();
    let wide = || small_with(|config| config.max_connections = 150);
    let _first = daemon.attach(wide()).unwrap();
    assert_refused(daemon.attach(wide()), LimitReached, "ulimit -Hn");
}

#[test]
fn added_memory_carries_data_and_counts_until_it_is_removed() {
    let daemon = Daemon::start("--client-added-memory 1M");
    let Echo { mut ring, caller, .. } = Echo::start(&daemon.socket, &fresh_address());
    let [all, more] = [1 << 20, 4096].map(sealed_memfd);
    let Ok(Event::MemoryAdded(memory)) = run(&mut ring, Op::add_memory(all.as_fd())) else {
        panic!("the quota is not met");
    };
    memory.write_at(5000, b"from the client's own pages").unwrap();
    ring.submit(Op::send(caller).body(memory.slice(5000, 27).unwrap())).unwrap();
    let body = [next(&mut ring), next(&mut ring)].into_iter().find_map(|done| done.body);
    assert_eq!(body.as_deref(), Some(&b"from the client's own pages"[..]));
    let refused = run(&mut ring, Op::add_memory(more.as_fd()));
    assert_refused(refused, LimitReached, "--client-added-memory");
    run(&mut ring, Op::remove_memory(&memory)).unwrap();
    run(&mut ring, Op::add_memory(more.as_fd())).unwrap();
}

#[test]
fn memory_that_was_offered_and_never_added_does_not_count_against_the_next_offer() {
    let daemon = Daemon::start("--client-added-memory 1M");
    let raw = Raw::connect(&daemon.socket);
    let _attached = raw.attach(&small_with(|_| ()));
    for _ in 0..2 {
        let answer = raw.ask(r#"{"offer_memory":{"id":1}}"#, &[sealed_memfd(1 << 20).as_fd()]);
        assert_eq!(answer.text, r#"{"done":{}}"#);
    }
}

#[test]
fn additions_that_end_without_a_slot_leave_nothing_at_the_daemon() {
    let daemon = Daemon::start("--client-added-memory 1M");
    let client = attach(&daemon.socket, small_with(|config| config.ring_depth = 1)).unwrap();
    let ring = verbring::blocking::SharedRing::new(&client).unwrap();
    let halves = [(); 2].map(|()| sealed_memfd(1 << 19));
    let (mut blocker, mut batch) = (ring.batch(), ring.batch());
    blocker.push(Op::wakeups()).unwrap();
    for half in &halves {
        batch.push(Op::add_memory(half.as_fd()).timeout(Duration::from_millis(100))).unwrap();
    }
    assert!(batch.wait().into_iter().all(|it| it.result.is_err()));
    drop(blocker);
    ring.run(Op::add_memory(sealed_memfd(1 << 20).as_fd())).unwrap().result.unwrap();
}

#[test]
fn a_stop_does_not_wait_for_a_pool_that_is_being_made() {
    let mut daemon = Daemon::start("");
    let (socket, config) = (daemon.socket.clone(), small_with(|it| it.send_bytes = 1800 << 20));
    let attaching = std::thread::spawn(move || attach(&socket, config));
    let shared_kib = || {
        let status = daemon.read_proc("status");
        let line = status.lines().find(|line| line.starts_with("RssShmem:"));
        line.map(|line| line.split_whitespace().nth(1).unwrap().parse::<usize>().unwrap())
    };
    wait_for(shared_kib, |&made| made > Some(8 << 10));
    daemon.process.signal(Signal::STOP);
    let before = shared_kib().unwrap();
    [Signal::TERM, Signal::CONT].into_iter().for_each(|signal| daemon.process.signal(signal));
    // A process that has ended has no such line.
    let made = std::iter::from_fn(shared_kib).max().unwrap_or(0).saturating_sub(before);
    assert!(made < 1500 << 10, "{made} KiB were made after the signal");
    // This thread may have been too late for the pool.
    if let attach @ Err(_) = attaching.join().unwrap() {
        assert_refused(attach, ErrorKind::Detached, "try again");
    }
    assert!(daemon.process.end().success());
}

#[test]
fn memory_that_could_raise_sigbus_is_refused() {
    let daemon = Daemon::start("");
    let raw = Raw::connect(&daemon.socket);
    let attached = raw.attach(&small_with(|config| config.huge_pages = true));
    assert_eq!(attached.json()["attached"]["config"]["huge_pages"], false);
    let cases = [
        (1, memfd(4096, MemfdFlags::empty(), SealFlags::GROW), InvalidInput, "F_SEAL_SHRINK"),
        (1, tempfile::tempfile().unwrap().into(), InvalidInput, "F_SEAL_SHRINK"),
        (1, memfd(2 << 20, MemfdFlags::HUGETLB, SealFlags::SHRINK), PermissionDenied, "huge"),
        (0, sealed_memfd(4096), InvalidInput, "not valid"),
        (64, sealed_memfd(4096), InvalidInput, "not valid"),
    ];
    for (id, fd, kind, words) in cases {
        let offer = format!(r#"{{"offer_memory":{{"id":{id}}}}}"#);
        raw.ask(&offer, &[fd.as_fd()]).assert_error(kind, words);
    }
}

#[test]
fn a_client_can_neither_name_nor_see_what_is_anothers() {
    let daemon = Daemon::start("");
    let mut owner = Echo::start(&daemon.socket, &fresh_address());
    let secret = owner.ring.pool().copy(&[7; 64]).unwrap();
    let expose = Op::expose(Connection::LOCAL, secret, Rights::ALL);
    let Ok(Event::Exposed(region)) = run(&mut owner.ring, expose) else { panic!("no region") };
    let mut other = Echo::start(&daemon.socket, &fresh_address());
    for (op, kind) in [
        (Op::close(owner.caller), ErrorKind::UnknownConnection),
        (Op::send(owner.caller), ErrorKind::UnknownConnection),
        (Op::fetch_add(Connection::LOCAL, region.handle(), 0, 1), ErrorKind::UnknownRegion),
        (Op::fetch_add(other.caller, region.handle(), 0, 1), ErrorKind::UnknownRegion),
    ] {
        assert_refused(run(&mut other.ring, op), kind, "");
    }
    assert_eq!(other.ring.client().stats().unwrap().reactors[0].clients.len(), 1);
    owner.round();
    drop((owner, region));
    let heir = daemon.attach(small()).unwrap();
    assert!(heir.pool().alloc(4 * MAX_MESSAGE).unwrap().iter().all(|&byte| byte == 0));
}

#[test]
fn a_local_copy_is_no_longer_than_a_message() {
    let daemon = Daemon::start("");
    let mut ring = daemon.attach(small()).unwrap().ring().unwrap();
    let pool = ring.pool().clone();
    let expose = Op::expose(Connection::LOCAL, pool.alloc(2 * MAX_MESSAGE).unwrap(), Rights::ALL);
    let Ok(Event::Exposed(region)) = run(&mut ring, expose) else { panic!("no region") };
    let read = |len| Op::read(Connection::LOCAL, region.handle(), 0, pool.alloc(len).unwrap());
    run(&mut ring, read(MAX_MESSAGE)).unwrap();
    assert_refused(run(&mut ring, read(MAX_MESSAGE + 1)), ErrorKind::TooLarge, "max_message");
}
