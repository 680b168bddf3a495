//! The NBD server against its specification, and against clients that are large, slow or wrong.

use crate::client::*;
use crate::cluster::{Cluster, Link};
use crate::{MIB, OBJECT, noise};
use std::fs;
use std::os::unix::fs::MetadataExt;

fn single_node(size: &str) -> (Cluster, Nbd) {
    let mut cluster = Cluster::on_disk(Link::Shm, 1);
    let nbd = cluster.create(&format!("--copies 1 --size {size}"));
    (cluster, nbd)
}

#[test]
fn negotiation_follows_the_specification() {
    let (cluster, _) = single_node("1M");
    let (path, error) = (cluster.path("nbd"), |code: u64| (1 << 31) + code);
    let export = b"\0\0\0\0\0\x10\0\0\x01\x6d";
    let mut nbd = Nbd::greet(&path, 1);
    assert_eq!(nbd.option(3, b""), [(2, b"\0\0\0\x04test".to_vec()), (1, vec![])]);
    for (option, data, code) in [
        (5, &b""[..], 1),
        (999, b"skipped", 1),
        (3, b"x", 3),
        (7, b"\xff\xff\xff\xfftest\0\0", 3),
        (7, b"\0\0\0\x04test\0\x02\0\x01", 3),
        (7, b"\0\0\0\x04../x\0\0", 6),
    ] {
        assert_eq!(nbd.option(option, data)[0].0, error(code));
    }
    let request = b"\0\0\0\0\0\x02\0\x01\x7f\x7f";
    let info = nbd.option(6, request);
    let sizes = b"\0\x03\0\0\0\x01\0\0\x10\0\x02\0\0\0".to_vec();
    let about = [&b"\0\0"[..], export].concat();
    assert_eq!(info, [(3, about), (3, b"\0\x01test".to_vec()), (3, sizes), (1, vec![])]);
    assert_eq!(nbd.option(7, request), info);
    nbd.assert_holds(0, &[0; 10]);

    let mut old = Nbd::greet(&path, 0);
    old.send_option(1, b"test");
    assert_eq!(old.take(134), [&export[..], &[0; 124]].concat());
    old.put(&[0; 28]);
    assert!(old.is_closed(), "a wrong magic number");

    let mut aborts = Nbd::greet(&path, 1);
    assert_eq!(aborts.option(2, b""), [(1, vec![])]);
    assert!(aborts.is_closed());
    assert!(Nbd::greet(&path, 4).is_closed(), "an unknown flag");
    let mut lost = Nbd::greet(&path, 1);
    lost.send_option(1, b"other");
    assert!(lost.is_closed());
}

#[test]
fn bad_requests_get_an_error_and_the_session_goes_on() {
    let (_cluster, mut nbd) = single_node("64M");
    let end = 64 * MIB;
    for (kind, flags, offset, len, expected) in [
        (READ, 0, end - 1, 2, Err(EINVAL)),
        (READ, 0, u64::MAX, 2, Err(EINVAL)),
        (READ, 0, 0, 32 * MIB + 1, Err(EINVAL)),
        (READ, NO_HOLE, 0, 1, Err(EINVAL)),
        (TRIM, 0, end, 1, Err(EINVAL)),
        (WRITE_ZEROES, 0, end, 1, Err(ENOSPC)),
        (FLUSH, 0, 0, 1, Err(EINVAL)),
        (99, 0, 0, 1, Err(EINVAL)),
        (READ, FUA, end, 0, Ok(())),
        (WRITE, 0, 0, 0, Ok(())),
        (FLUSH, FUA, 0, 0, Ok(())),
        (TRIM, FUA, 0, end, Ok(())),
    ] {
        assert_eq!(nbd.call(kind, flags, offset, len), expected, "{kind} {flags} {offset} {len}");
    }
    assert_eq!(nbd.write(end - 1, b"ab"), Err(ENOSPC));
    assert_eq!(nbd.write(0, &vec![1; 32 * MIB as usize + 1]), Err(EINVAL));
    nbd.assert_holds(0, &[0]);
    nbd.assert_holds(end - 1, &[0]);
}

/// Overlapping requests are all in flight at once, so this also shows that they keep their order.
#[test]
fn random_writes_at_any_alignment_match_a_model_on_every_replica() {
    let mut cluster = Cluster::on_disk(Link::Tcp, 3);
    let size = OBJECT + 50_001;
    let mut nbd = cluster.create(&format!("--size {size}"));
    let (mut model, mut random) = (vec![0; size as usize], fastrand::Rng::with_seed(7));
    let start = OBJECT - 65_536;
    for _ in 0..20 {
        for _ in 0..20 {
            let grain = [1, 512, 4096][random.usize(..3)];
            let offset = random.u64(start..size) / grain * grain;
            let len = random.u64(1..40_000).next_multiple_of(grain).min(size - offset);
            let range = &mut model[offset as usize..][..len as usize];
            range.fill(0);
            match random.u8(..8) {
                0 => nbd.send(TRIM, 0, offset, len),
                1 => nbd.send(WRITE_ZEROES, random.u16(..2) * NO_HOLE, offset, len),
                _ => {
                    random.fill(range);
                    nbd.send_write(0, offset, range)
                }
            };
        }
        (0..20).for_each(|_| assert_eq!(nbd.receive().1, Ok(vec![])));
        let from = random.u64(start..size);
        nbd.assert_holds(from, &model[from as usize..]);
        nbd.assert_holds(start, &model[start as usize..]);
    }
    for node in 0..3 {
        for (object, expected) in (0..).zip(model.chunks(OBJECT as usize)) {
            let mut stored = fs::read(cluster.object_file(node, object)).unwrap();
            stored.resize(expected.len(), 0);
            assert!(stored == expected, "node {node}, object {object}");
        }
    }
}

#[test]
fn trim_frees_space_and_no_hole_keeps_it() {
    let (cluster, mut nbd) = single_node("8M");
    let used = || fs::metadata(cluster.object_file(0, 1)).unwrap().blocks() * 512;
    nbd.call(WRITE_ZEROES, NO_HOLE, OBJECT, MIB).unwrap();
    assert!(used() >= MIB);
    nbd.call(TRIM, 0, 0, 2 * OBJECT).unwrap();
    assert!(used() < MIB && !cluster.object_file(0, 0).exists());
}

/// Four times 32 MiB is more than any pool here holds.
#[test]
fn the_longest_requests_stream_through_smaller_pools() {
    let (cluster, _) = single_node("129M");
    let data = noise(1, 32 * MIB + 4);
    let part = |nth: u64| (nth * 32 * MIB + 1, &data[nth as usize..][..32 * MIB as usize]);
    std::thread::scope(|scope| {
        for nth in 0..4 {
            let (mut nbd, (offset, data)) = (cluster.client(), part(nth));
            scope.spawn(move || {
                nbd.write(offset, data).unwrap();
                nbd.assert_holds(offset, data);
            });
        }
    });
}

#[test]
fn clients_that_stall_hold_up_nobody_else() {
    let (cluster, mut nbd) = single_node("16M");
    let data = noise(2, 8 * MIB);
    nbd.write(0, &data).unwrap();
    let mut deaf = [cluster.client(), cluster.client()];
    for client in &mut deaf {
        (0..8).for_each(|_| _ = client.send(READ, 0, 0, 8 * MIB));
    }
    let mut mute: Vec<Nbd> = (0..60).map(|_| cluster.client()).collect();
    for client in &mut mute {
        client.send(WRITE, 0, 8 * MIB, 8 * MIB);
        client.put(b"only this much");
    }
    for _ in 0..4 {
        nbd.write(0, &data).unwrap();
        nbd.assert_holds(0, &data);
    }
    let [mut returns, leaves] = deaf;
    drop((leaves, mute));
    (0..8).for_each(|_| assert!(returns.receive().1.unwrap() == data));
    nbd.assert_holds(8 * MIB, &[0; 14]);
}

#[test]
fn a_disconnect_finishes_what_came_before_and_a_signal_stops_cleanly() {
    let (mut cluster, mut nbd) = single_node("1M");
    nbd.send_write(0, 5, b"last words");
    nbd.send(DISC, 0, 0, 0);
    assert_eq!(nbd.receive().1, Ok(vec![]));
    assert!(nbd.is_closed());
    let mut idle = cluster.client();
    idle.assert_holds(5, b"last words");
    cluster.gateway.take().unwrap().stop_cleanly();
    assert!(idle.is_closed() && !cluster.path("nbd").exists());
    cluster.nodes[0].take().unwrap().stop_cleanly();
}

#[test]
fn a_stopping_gateway_refuses_options_and_acknowledges_an_abort() {
    let (mut cluster, mut idle) = single_node("1M");
    let mut late = Nbd::greet(&cluster.path("nbd"), 3);
    let gateway = cluster.gateway.take().unwrap();
    gateway.signal(rustix::process::Signal::TERM);
    assert!(idle.is_closed());
    assert_eq!(late.option(3, b"")[0].0, (1 << 31) + 7);
    assert_eq!(late.option(2, b""), [(1, vec![])]);
    assert!(late.is_closed());
    gateway.stop_cleanly();
}
