//! Regions of added memory, and flushing what was written to a region.

use crate::deadlines::{LARGE, PHASES, with_freezable_peer};
use crate::support::{
    Bytes, Expect, KIB, MIB, MOMENT, Net, Place, Setup, Side, anonymous, file_on_disk, mapped,
};
use std::os::unix::fs::FileExt;
use verbring::{Connection, ErrorKind, Flush, Memory, Op, Region, Rights};

cases! {
    flush_follows_the_writes_before_it,
    file_is_written_and_persisted,
    flush_is_checked,
    removal_waits_for_a_flush_that_outlives_its_region if |setup| setup.place != Place::Daemon,
    mapping_is_exposed_where_the_reactor_reaches_it,
    flush_is_given_up_in_every_phase if Setup::can_freeze,
    flush_ends_with_its_peer if Setup::can_freeze,
}

fn expose_all(owner: &Side<'_>, peer: &Side<'_>, memory: &Memory) -> Region {
    owner.announce(
        peer,
        Op::expose_memory(owner.connection, memory.slice(0, memory.size()).unwrap(), Rights::ALL),
    )
}

fn flush(side: &Side<'_>, region: &Region, how: Flush) -> Op<'static> {
    Op::flush(side.connection, region.handle(), 0, region.size() as u64, how)
}

/// Pushes writes of many sizes, and a flush, and returns once that alone has completed.
fn write_and_flush(side: &Side<'_>, region: &Region, bytes: Bytes, how: Flush) {
    let cuts = [0, 300 * KIB, 300 * KIB + 1, 309 * KIB, 310 * KIB, bytes.len];
    let write = |cut: &[usize]| {
        side.push(Op::write(
            side.connection,
            region.handle(),
            cut[0] as u64,
            side.buf(bytes.cut(cut[0], cut[1] - cut[0])),
        ))
    };
    let writes = Vec::from_iter(cuts.windows(2).map(write));
    side.run(flush(side, region, how)).done();
    writes
        .into_iter()
        .for_each(|write| drop(side.try_next(write).expect("the flush passed a write").done()));
}

fn flush_follows_the_writes_before_it(net: &Net) {
    let (a, b) = net.pair();
    let (region, mut found) = (b.expose(&a, Bytes::new(LARGE, 0), Rights::WRITE), vec![0; LARGE]);
    for seed in 1..3 {
        write_and_flush(&a, &region, Bytes::new(LARGE, seed), Flush::Visible);
        region.read_at(0, &mut found).unwrap();
        Bytes::new(LARGE, seed).check(&found);
    }
    let many = [(); 50].map(|()| a.push(flush(&a, &region, Flush::Visible)));
    many.into_iter().for_each(|flush| drop(a.finish(flush).done()));
}

fn file_is_written_and_persisted(net: &Net) {
    let ((a, b), file, mut found) =
        (net.pair(), file_on_disk(Bytes::new(LARGE, 0)), vec![0; LARGE]);
    let memory = b.add_file(&file);
    let stale = Op::expose_memory(a.connection, memory.slice(0, 77).unwrap(), Rights::ALL);
    assert_eq!(
        b.run(stale).failed(ErrorKind::UnknownConnection, verbring::Outcome::NotSent).sent.len(),
        77
    );
    let (region, local) = (expose_all(&b, &a, &memory), b.on(Connection::LOCAL));
    let own = local.announce(&local, Op::expose_again(Connection::LOCAL, &region, Rights::WRITE));
    for (side, region, seed) in [(&a, &region, 1), (&local, &own, 2)] {
        write_and_flush(side, region, Bytes::new(LARGE, seed), Flush::Persistent);
        file.as_file().read_exact_at(&mut found, 0).unwrap();
        Bytes::new(LARGE, seed).check(&found);
    }
    let many = [(); 50]
        .map(|()| a.push(Op::flush(a.connection, region.handle(), 4097, 3, Flush::Persistent)));
    many.into_iter().for_each(|flush| drop(a.finish(flush).done()));
    let read = a.run(Op::read(a.connection, region.handle(), 0, a.alloc(LARGE))).done();
    Bytes::new(LARGE, 2).check(&read.destination_buf());

    let removal = b.submit(Op::remove_memory(&memory));
    b.run(Op::revoke(own)).done();
    assert!(!b.has(removal), "the memory was let go while it was exposed");
    b.run(Op::revoke(region)).done();
    b.finish(removal).done();
}

fn removal_waits_for_a_flush_that_outlives_its_region(net: &Net) {
    let ((a, b), file) = (net.pair(), file_on_disk(Bytes::new(16 * MIB, 0)));
    let memory = b.add(Op::add_mapping(mapped(file.as_file())));
    let region = expose_all(&b, &a, &memory);
    region.write_at(0, &vec![1; 16 * MIB]).unwrap();
    let flushed = a.submit(flush(&a, &region, Flush::Persistent));
    a.ping(&b);
    drop(b.run(Op::revoke(region)).done());
    b.run(Op::remove_memory(&memory)).done();
    assert!(memory.into_mapping().is_ok());
    a.finish(flushed);
}

fn flush_is_checked(net: &Net) {
    let (a, b) = net.pair();
    let local = b.on(Connection::LOCAL);
    for (side, owner) in [(&a, &b), (&local, &local)] {
        let [region, read_only] = [Rights::ALL, Rights::READ]
            .map(|rights| owner.expose(side, Bytes::new(KIB, 0), rights));
        let error =
            side.refuses(flush(side, &region, Flush::Persistent), ErrorKind::AccessDenied).error;
        assert!(error.to_string().contains("cannot be persisted"), "{error}");
        side.refuses(flush(side, &read_only, Flush::Visible), ErrorKind::AccessDenied);
        side.refuses(
            Op::flush(side.connection, region.handle(), 1, u64::MAX, Flush::Visible),
            ErrorKind::OutOfRange,
        );
        let stale = flush(side, &region, Flush::Visible);
        owner.run(Op::revoke(region)).done();
        side.refuses(stale, ErrorKind::UnknownRegion);
    }
    a.ping(&b);
}

fn mapping_is_exposed_where_the_reactor_reaches_it(net: &Net) {
    let ((a, b), file) = (net.pair(), file_on_disk(Bytes::new(LARGE, 0)));
    for (mapping, how) in [
        (anonymous(Bytes::new(MIB, 0)), Flush::Visible),
        (mapped(file.as_file()), Flush::Persistent),
    ] {
        let memory = b.add(Op::add_mapping(mapping));
        if net.setup.place == Place::Daemon {
            let expose = Op::expose_memory(b.connection, memory.slice(0, 8).unwrap(), Rights::ALL);
            assert_eq!(b.refuses(expose, ErrorKind::PermissionDenied).sent.len(), 8);
            continue;
        }
        let (region, mut found) = (expose_all(&b, &a, &memory), vec![0; LARGE]);
        write_and_flush(&a, &region, Bytes::new(LARGE, 1), how);
        memory.read_at(0, &mut found).unwrap();
        Bytes::new(LARGE, 1).check(&found);
        assert_eq!(
            a.run(flush(&a, &region, Flush::Persistent)).result.is_ok(),
            how == Flush::Persistent
        );
    }
}

fn flush_is_given_up_in_every_phase(net: &Net) {
    let ((a, b), file) = (with_freezable_peer(net), file_on_disk(Bytes::new(LARGE, 0)));
    let region = expose_all(&b, &a, &b.add_file(&file));
    for (phase, follows_write) in
        PHASES.into_iter().flat_map(|phase| [(phase, true), (phase, false)])
    {
        b.freeze();
        let write = follows_write
            .then(|| a.push(Op::write(a.connection, region.handle(), 0, a.alloc(LARGE))));
        let cancels = phase.is_multiple_of(2);
        let given_up =
            a.submit(flush(&a, &region, Flush::Persistent).timeout((!cancels).then_some(MOMENT)));
        let behind = a.submit(flush(&a, &region, Flush::Persistent));
        for _ in 0..phase {
            a.run(Op::nop());
            b.step();
        }
        if cancels {
            a.run(Op::cancel(given_up));
        }
        let kind = if cancels { ErrorKind::Cancelled } else { ErrorKind::TimedOut };
        assert!(a.finish(given_up).result.err().is_none_or(|error| error.kind() == kind));
        b.thaw();
        a.finish(behind).done();
        write
            .into_iter()
            .for_each(|write| drop(a.try_next(write).expect("the flush passed a write").done()));
    }
    a.run(flush(&a, &region, Flush::Persistent)).done();
}

fn flush_ends_with_its_peer(net: &Net) {
    let ((a, b), file) = (with_freezable_peer(net), file_on_disk(Bytes::new(LARGE, 0)));
    let region = expose_all(&b, &a, &b.add_file(&file));
    b.freeze();
    let sent = a.submit(flush(&a, &region, Flush::Persistent));
    a.run(Op::nop()).done();
    let write = a.submit(Op::write(a.connection, region.handle(), 0, a.alloc(LARGE)));
    let waiting = a.submit(flush(&a, &region, Flush::Persistent));
    a.run(Op::nop()).done();
    b.thaw();
    drop(region);
    b.end.vanish();
    let [_, write, waiting] = [sent, write, waiting].map(|ticket| a.finish(ticket).result);
    assert!(write.is_ok() || waiting.is_err(), "a flush succeeded on a dead peer");
    a.receive().disconnected();
}
