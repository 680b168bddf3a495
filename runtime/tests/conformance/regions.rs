//! One-sided operations.

use crate::support::{Bytes, End, Expect, KIB, MAX_MESSAGE, Net, PAGE, SMALL, Side};
use std::sync::atomic::Ordering::SeqCst;
use verbring::{
    Buffers, BulkPath, Connection, ErrorKind, Op, Outcome, Region, RegionHandle, Rights,
};

cases! {
    reads_and_writes_of_every_size,
    nic_does_the_reads_and_writes if |setup| !setup.all_paths,
    more_reads_than_the_nic_has_slots,
    many_regions_all_get_windows_and_leave_some_for_bodies if |setup| setup.bulk_path() == BulkPath::Window && !setup.all_paths,
    regions_on_several_paths_leave_windows_for_bodies if |setup| setup.bulk_path() == BulkPath::Window && setup.all_paths,
    atomics_return_the_word_before,
    wrong_handle_range_or_right_leaves_the_connection_up,
    own_regions_work_through_local,
    revoke_hands_the_buffer_back,
    revokes_wait_for_slots,
    regions_fill_a_ring_until_they_are_dropped,
    revoke_with_writes_under_way_lets_no_late_byte_land,
    dropped_region_is_revoked,
    region_belongs_to_one_connection,
    regions_have_a_limit,
    one_sided_operations_wait_for_no_message,
    dropped_regions_make_room_at_once,
    nothing_read_only_is_read_into,
    region_outlives_its_connection,
}

fn contents(region: &Region) -> Vec<u8> {
    let mut bytes = vec![0; region.size()];
    region.read_at(0, &mut bytes).unwrap();
    bytes
}

/// Writes each size at the region's end, and reads it back with the byte before.
fn write_and_read(end: &End<'_>, connection: Connection, region: &Region, sizes: &[usize]) {
    for &len in sizes {
        let (bytes, offset) = (Bytes::new(len, len), region.size() - len);
        let mut expected = contents(region);
        bytes.fill(&mut expected[offset..]);
        let write = Op::write(connection, region.handle(), offset as u64, end.buf(bytes));
        bytes.check(&end.run(write).done().sent_buf());
        assert!(contents(region) == expected, "a write of {len} bytes went astray");

        let offset = offset.saturating_sub(1);
        let into = end.alloc(region.size() - offset);
        let read = end.run(Op::read(connection, region.handle(), offset as u64, into)).done();
        assert!(read.destination_buf()[..] == expected[offset..], "a read of {len} went astray");
    }
}

fn reads_and_writes_of_every_size(net: &Net) {
    let (a, b) = net.pair();
    let region = b.expose(&a, Bytes::new(MAX_MESSAGE, 0), Rights::READ | Rights::WRITE);
    assert_eq!((region.connection(), region.size()), (b.connection, MAX_MESSAGE));
    let sizes = [0, 1, SMALL - 1, SMALL, SMALL + 1, 256 * KIB, MAX_MESSAGE];
    write_and_read(&a, a.connection, &region, &sizes);
    a.run(Op::read(a.connection, region.handle(), 0, a.alloc(0))).done();

    let region = a.expose(&b, Bytes::new(50 * KIB, 0), Rights::ALL);
    write_and_read(&b, b.connection, &region, &[9, 40 * KIB]);
}

fn many_regions_all_get_windows_and_leave_some_for_bodies(net: &Net) {
    let (a, b) = net.pair_with(|config| (config.max_regions, config.ring_depth) = (150, 256));
    let exposes = [(); 150].map(|()| a.push(Op::expose(a.connection, a.alloc(PAGE), Rights::READ)));
    let regions = exposes.map(|expose| a.finish(expose).exposed());
    a.ping(&b);
    for region in &regions {
        b.run(Op::read(b.connection, region.handle(), 0, b.alloc(PAGE))).done();
    }
    // Last, since a body that finds the send queue full of binds goes as fragments.
    a.exchange(&b, 100 * KIB, 0);
    let direct = b.connection_stats(b.connection).traffic.direct_bytes;
    assert_eq!(direct as usize, 100 * KIB + regions.len() * PAGE);
}

fn regions_on_several_paths_leave_windows_for_bodies(net: &Net) {
    let (a, b) = net.pair_with(|config| {
        (config.max_regions, config.ring_depth, config.send_bytes) = (200, 256, 8192 * KIB)
    });
    let _regions = [(); 200].map(|()| {
        let region = a.expose(&b, Bytes::new(20 * KIB, 0), Rights::READ);
        b.run(Op::read(b.connection, region.handle(), 0, b.alloc(20 * KIB))).done();
        region
    });
    let direct = || b.connection_stats(b.connection).traffic.direct_bytes as usize;
    let before = direct();
    a.exchange(&b, 100 * KIB, 0);
    // Short slices are copied.
    assert!(direct() - before > 50 * KIB, "{}", direct() - before);
}

fn nic_does_the_reads_and_writes(net: &Net) {
    let (a, b) = net.pair();
    let region = b.expose(&a, Bytes::new(100 * KIB, 0), Rights::ALL);
    write_and_read(&a, a.connection, &region, &[region.size()]);
    let direct = || a.connection_stats(a.connection).traffic.direct_bytes as usize;
    let transfers = match net.setup.bulk_path() {
        BulkPath::Fragments => 0,
        BulkPath::SharedPool => 1,
        // The pool's key cannot write, so a writable region needs a window.
        _ if net.setup.has_windows() => 2,
        _ => 0,
    };
    assert_eq!(direct(), transfers * region.size());
    let [received, served] = [&a, &b].map(|end| end.connection_stats(end.connection).traffic);
    assert_eq!(received.bytes_received as usize / region.size(), 1);
    assert_eq!(served.bytes_sent as usize / region.size(), usize::from(transfers == 0));

    let read_only = b.expose(&a, Bytes::new(region.size(), 1), Rights::READ);
    a.run(Op::read(a.connection, read_only.handle(), 0, a.alloc(region.size()))).done();
    let transfers = transfers + usize::from(net.setup.bulk_path() != BulkPath::Fragments);
    assert_eq!(direct(), transfers * region.size());
}

fn more_reads_than_the_nic_has_slots(net: &Net) {
    let (a, b) = net.pair_with(|config| config.ring_depth = 256);
    let (bytes, len) = (Bytes::new(200 * KIB, 0), 9 * KIB);
    let region = b.expose(&a, bytes, Rights::READ);
    let read = |at: usize| Op::read(a.connection, region.handle(), at as u64, a.alloc(len));
    let reads: Vec<_> = (0..150).map(|nth| (nth * KIB, a.push(read(nth * KIB)))).collect();
    for (at, read) in reads {
        bytes.cut(at, len).check(&a.finish(read).done().destination_buf());
    }
}

fn count(end: &End<'_>, connection: Connection, region: &Region) {
    let (handle, last) = (region.handle(), region.size() - 8);
    let word = region.atomic(last).unwrap();
    let swap = |expected, new| Op::compare_swap(connection, handle, last as u64, expected, new);
    let add = |add| Op::fetch_add(connection, handle, last as u64, add);
    word.store(5, SeqCst);
    assert_eq!(end.run(add(2)).value(), 5);
    assert_eq!(end.run(swap(6, 100)).value(), 7);
    assert_eq!(end.run(swap(7, u64::MAX)).value(), 7);
    assert_eq!(end.run(add(3)).value(), u64::MAX);
    assert_eq!(word.load(SeqCst), 2);
}

fn atomics_return_the_word_before(net: &Net) {
    net.both_ways(|from, to| {
        count(from, from.connection, &to.expose(from, Bytes::new(PAGE, 0), Rights::ATOMIC));
    });
}

/// `expose` opens `bytes` to `end` on `connection`.
fn refuse_all_that_is_wrong(
    end: &End<'_>,
    connection: Connection,
    expose: impl Fn(Bytes, Rights) -> Region,
) {
    let read = |handle, at, len| Op::read(connection, handle, at, end.alloc(len));
    let write = |handle, at, len| Op::write(connection, handle, at, end.alloc(len));
    let add = |handle, at| Op::fetch_add(connection, handle, at, 1);
    let swap = |handle, at| Op::compare_swap(connection, handle, at, 0, 1);
    let bytes = Bytes::new(20 * KIB + 4, 0);
    let (region, size) = (expose(bytes, Rights::ALL), bytes.len as u64);
    let handle = region.handle();

    for bits in [0, handle.to_bits() + 1, handle.to_bits() ^ 1 << 40, u64::MAX] {
        let wrong = RegionHandle::from_bits(bits);
        for op in [read(wrong, 0, 8), write(wrong, 0, 9000), add(wrong, 0), swap(wrong, 0)] {
            end.fails(op, ErrorKind::UnknownRegion);
        }
    }
    for (at, len) in [(size, 1), (1, bytes.len), (0, bytes.len + 1), (u64::MAX, 2)] {
        end.fails(read(handle, at, len), ErrorKind::OutOfRange);
        end.fails(write(handle, at, len), ErrorKind::OutOfRange);
    }
    for at in [4, size - 4, u64::MAX - 7] {
        end.fails(add(handle, at), ErrorKind::OutOfRange);
        end.fails(swap(handle, at), ErrorKind::OutOfRange);
    }
    bytes.check(&contents(&region));

    let (reading, writing, atomic) = (Rights::READ, Rights::WRITE, Rights::ATOMIC);
    let regions = [writing | atomic, reading | atomic, reading | writing].map(|r| expose(bytes, r));
    let [unread, unwritten, uncounted] = regions.each_ref().map(Region::handle);
    for op in [read(unread, 0, 8), write(unwritten, 0, 9000), add(uncounted, 0), swap(uncounted, 0)]
    {
        end.fails(op, ErrorKind::AccessDenied);
    }
    regions.iter().for_each(|region| bytes.check(&contents(region)));
    bytes.check(&end.run(read(handle, 0, bytes.len)).done().destination_buf());
}

fn wrong_handle_range_or_right_leaves_the_connection_up(net: &Net) {
    let (a, b) = net.pair();
    refuse_all_that_is_wrong(&a, a.connection, |bytes, rights| b.expose(&a, bytes, rights));
    a.ping(&b);
}

fn own_regions_work_through_local(net: &Net) {
    let own = Side::new(net.end(), Connection::LOCAL);
    let region = own.expose(&own, Bytes::new(300 * KIB, 0), Rights::ALL);
    write_and_read(&own, Connection::LOCAL, &region, &[0, 1, 300 * KIB]);
    count(&own, Connection::LOCAL, &region);
    assert!(own.run(Op::revoke(region)).done().body.is_some());
    refuse_all_that_is_wrong(&own, Connection::LOCAL, |bytes, rights| {
        own.expose(&own, bytes, rights)
    });
    own.refuses(own.call(), ErrorKind::UnknownConnection);
}

fn revoke_hands_the_buffer_back(net: &Net) {
    let (a, b) = net.pair();
    let mut handles = Vec::new();
    let mut buf = b.alloc(20 * KIB);
    for round in 0..20 {
        let region = b.announce(&a, Op::expose(b.connection, buf, Rights::ALL));
        for &stale in handles.iter().rev().take(2) {
            a.fails(Op::read(a.connection, stale, 0, a.alloc(1)), ErrorKind::UnknownRegion);
        }
        assert!(!handles.contains(&region.handle()), "a handle was used again");
        handles.push(region.handle());
        let bytes = Bytes::new(region.size(), round);
        a.run(Op::write(a.connection, region.handle(), 0, a.buf(bytes))).done();
        buf = b.run(Op::revoke(region)).done().carrying(bytes).body.unwrap();
    }
}

fn revokes_wait_for_slots(net: &Net) {
    let end = net.end_with(|config| (config.ring_depth, config.max_regions) = (400, 400));
    let expose = |_| end.run(Op::expose(Connection::LOCAL, end.alloc(1), Rights::ALL)).exposed();
    let regions = Vec::from_iter((0..400).map(expose));
    let revokes = Vec::from_iter(regions.into_iter().map(|region| end.push(Op::revoke(region))));
    revokes.into_iter().for_each(|revoke| assert!(end.finish(revoke).done().body.is_some()));
}

fn revoke_with_writes_under_way_lets_no_late_byte_land(net: &Net) {
    let (a, b) = net.pair();
    let bytes = Bytes::new(300 * KIB, 0);
    let region = b.expose(&a, bytes, Rights::WRITE);
    let write = |_| a.submit(Op::write(a.connection, region.handle(), 0, a.buf(bytes)));
    a.finish(write(0)).done();
    let writes = [1, 2, 3, 4].map(write);
    let mut buf = b.run(Op::revoke(region)).done().body.expect("the buffer is handed back");
    Bytes::new(bytes.len, 1).fill(&mut buf);
    for write in writes {
        if let Err(error) = a.finish(write).result {
            assert_eq!(error.kind(), ErrorKind::UnknownRegion);
        }
    }
    a.ping(&b);
    Bytes::new(bytes.len, 1).check(&buf);
}

fn dropped_region_is_revoked(net: &Net) {
    let (a, b) = net.pair();
    let in_use = b.client.pool().in_use();
    let handle = b.expose(&a, Bytes::new(PAGE, 0), Rights::ALL).handle();
    net.until("the buffer is home", || b.client.pool().in_use() == in_use);
    a.fails(Op::read(a.connection, handle, 0, a.alloc(1)), ErrorKind::UnknownRegion);
}

fn region_belongs_to_one_connection(net: &Net) {
    let (a, b) = net.pair();
    let (second, accepted) = a.connect(&b, &b.listen());
    let bytes = Bytes::new(20 * KIB, 0);
    let region = b.expose(&a, bytes, Rights::ALL);
    a.fails(Op::read(second, region.handle(), 0, a.alloc(1)), ErrorKind::UnknownRegion);
    b.fails(Op::read(b.connection, region.handle(), 0, b.alloc(1)), ErrorKind::UnknownRegion);

    let again = b.on(accepted).announce(&a, Op::expose_again(accepted, &region, Rights::READ));
    a.fails(Op::write(second, again.handle(), 0, a.alloc(1)), ErrorKind::AccessDenied);
    let bytes = Bytes::new(bytes.len, 1);
    a.run(Op::write(a.connection, region.handle(), 0, a.buf(bytes))).done();
    assert!(b.run(Op::revoke(region)).done().body.is_none(), "a peer can still read the buffer");
    let read = Op::read(second, again.handle(), 0, a.alloc(bytes.len));
    bytes.check(&a.run(read).done().destination_buf());
    b.run(Op::revoke(again)).done().carrying(bytes);
}

fn regions_have_a_limit(net: &Net) {
    let (a, b) = net.pair_with(|config| config.max_regions = 3);
    let mut regions: Vec<_> =
        (0..3).map(|nth| b.expose(&a, Bytes::new(8, nth), Rights::ALL)).collect();
    let one_more = Op::expose(b.connection, b.alloc(9), Rights::ALL);
    assert_eq!(b.refuses(one_more, ErrorKind::LimitReached).sent.len(), 9);
    b.run(Op::revoke(regions.remove(0))).done();
    regions.push(b.expose(&a, Bytes::new(8, 3), Rights::ALL));
    for (region, seed) in regions.iter().zip(1..) {
        let read = a.run(Op::read(a.connection, region.handle(), 0, a.alloc(8))).done();
        Bytes::new(8, seed).check(&read.destination_buf());
    }
}

fn region_outlives_its_connection(net: &Net) {
    let (a, b) = net.pair();
    let bytes = Bytes::new(PAGE, 0);
    let region = b.expose(&a, bytes, Rights::ALL);
    a.run(Op::close(a.connection)).done();
    b.receive().disconnected();
    bytes.check(&contents(&region));

    let (second, _) = a.connect(&b, &b.listen());
    a.fails(Op::read(second, region.handle(), 0, a.alloc(1)), ErrorKind::UnknownRegion);
    b.run(Op::revoke(region)).done().carrying(bytes);
}

fn nothing_read_only_is_read_into(net: &Net) {
    let (a, b) = net.pair();
    let region = b.expose(&a, Bytes::new(PAGE, 1), Rights::READ);
    let bytes = Bytes::new(PAGE, 2);
    let shared = a.buf(bytes).share();
    let read = |into: Buffers| Op::read(a.connection, region.handle(), 0, into);
    a.refuses(read(shared.clone().into()), ErrorKind::InvalidInput);
    a.refuses(read(Buffers::None).body(shared.clone()), ErrorKind::InvalidInput);
    bytes.check(&shared);
}

fn regions_fill_a_ring_until_they_are_dropped(net: &Net) {
    let end = net.end_with(|config| config.ring_depth = 4);
    let expose = || Op::expose(Connection::LOCAL, end.alloc(PAGE), Rights::READ);
    let mut regions = Vec::from_iter((0..4).map(|_| end.run(expose()).exposed()));
    for _ in 0..3 {
        let refusal = end.try_submit(Op::nop()).unwrap_err().error;
        assert!(refusal.to_string().contains("revoke regions"), "{refusal}");
        // Its slot comes free without a completion.
        regions.pop();
        regions.push(end.run(expose()).exposed());
    }
    // This one has a slot that no other operation could use.
    drop(end.run(expose().within_level(0)).exposed());
    end.refuses(Op::nop(), ErrorKind::RingFull);
}

fn dropped_regions_make_room_at_once(net: &Net) {
    let (a, _b) = net.pair_with(|config| config.max_regions = 3);
    for connection in [a.connection, Connection::LOCAL] {
        let expose = || a.push(Op::expose(connection, a.alloc(8), Rights::ALL));
        for _ in 0..20 {
            let _regions = [(); 3].map(|()| expose()).map(|it| a.finish(it).exposed());
            a.finish(expose()).failed(ErrorKind::LimitReached, Outcome::NotSent);
        }
    }
}

fn one_sided_operations_wait_for_no_message(net: &Net) {
    let (a, b) = (net.end(), net.end());
    let (to, from) = a.connect(&b, &b.listen());
    let expose = Op::expose(from, b.alloc(64 * KIB), Rights::ALL);
    let (region, inbox) = (b.run(expose).exposed(), a.start_receive(Op::receive()));
    b.run(Op::send(from)).done();
    a.next(inbox).message();
    let mut sends = Vec::new();
    // With no receive, these take first the credits, and then the places of messages that await an answer.
    for count in [1, 40] {
        sends.extend((0..count).map(|_| a.submit(Op::send(to).receipt())));
        a.run(Op::write(to, region.handle(), 0, a.buf(Bytes::new(64 * KIB, count)))).done();
        Bytes::new(64 * KIB, count).check(&contents(&region));
        a.run(Op::fetch_add(to, region.handle(), 0, 1)).value();
    }
    let inbox = b.start_receive(Op::receive());
    for send in sends {
        b.next(inbox).message();
        a.finish(send).done();
    }
}
