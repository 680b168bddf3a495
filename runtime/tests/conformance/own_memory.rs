//! Bodies and destinations on the heap, and in memory that the application has mapped.

use crate::deadlines::{LARGE, PHASES, give_up, settle, with_freezable_peer};
use crate::support::{
    Bytes, Expect, Heap, KIB, Link, MIB, MOMENT, Net, PAGE, Place, SMALL, Setup, Side, anonymous,
    file_on_disk, mapped,
};
use rustix::fs::{FallocateFlags, fallocate};
use std::fs::File;
use std::os::fd::AsFd;
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::time::Duration;
use verbring::{Buffers, ErrorKind, HeapBuf, Op, Outcome, Part, Rights};

cases! {
    heap_is_sent_and_filled,
    heap_mixes_with_other_parts,
    heap_list_may_be_as_long_as_the_arena,
    heap_is_kept_until_nothing_can_touch_it if Setup::can_freeze,
    heap_outlives_a_client_that_is_dropped,
    mapping_is_lent_out_and_given_back,
    mapping_comes_back_from_an_addition_that_is_cancelled,
    files_are_sent_and_filled,
    file_is_sent_as_it_is_after_a_trim,
    file_with_holes_on_tmpfs_has_to_be_writable,
    truncated_file_ends_its_connection_by_name if |setup| setup.link == Link::Tcp && !setup.tls && !setup.all_paths && setup.place != Place::Daemon,
    read_only_and_removed_memory_is_refused,
    memory_is_not_filled_once_it_is_removed,
    removal_that_timed_out_is_awaited_by_the_next if |setup| setup.place != Place::Daemon,
    memory_that_nobody_hears_of_is_removed,
}

#[track_caller]
pub fn assert_names(error: &verbring::Error, sizes: &[usize]) {
    let text = error.to_string();
    let numbers: Vec<_> = text.split(|letter: char| !letter.is_ascii_digit()).collect();
    assert!(
        sizes.iter().all(|size| numbers.contains(&&*size.to_string())),
        "no {sizes:?} in: {text}"
    );
}

fn heap_is_sent_and_filled(net: &Net) {
    let (a, b) = net.pair();
    assert_eq!(a.client.pool().copies_heap(), net.setup.place == Place::Daemon);
    let region = b.expose(&a, Bytes::new(300 * KIB, 0), Rights::ALL);
    for len in [0, 1, 1000, SMALL + 1, 300 * KIB - 3] {
        let (question, answer, before) =
            (Bytes::new(len, 1), Bytes::new(len, 2), Bytes::new(len + 9, 3));
        let call = a.submit(a.call().body(question.to_vec()).destination(before.to_vec()));
        let request = b.receive().carrying(question).request();
        let sent = b.run(Op::reply(request).body(bytes::Bytes::from(answer.to_vec()))).done().sent;
        answer.check(&sent.into_heap().unwrap().into_inner::<bytes::Bytes>().unwrap());
        let reply = a.finish(call).reply(len);
        let found = reply.destination.into_vec().unwrap();
        answer.check(&found[..len]);
        before.cut(len, 9).check(&found[len..]);

        a.run(Op::write(a.connection, region.handle(), 3, reply.sent)).done();
        let read = a.run(Op::read(a.connection, region.handle(), 3, vec![0_u8; len])).done();
        question.check(&read.destination.into_vec().unwrap());
    }
}

fn heap_mixes_with_other_parts(net: &Net) {
    let (a, b) = net.pair();
    for len in [100, 50 * KIB] {
        let (question, answer) = (Bytes::new(3 * len, 1), Bytes::new(3 * len - 1, 2));
        let third = |nth| question.cut(nth * len, len);
        let list = || {
            vec![third(0).to_vec().into(), Part::from(a.buf(third(1))), third(2).to_vec().into()]
        };
        let call = a.submit(a.call().body(list()).destination(list()));
        b.answer(b.receive().carrying(question).request(), answer);
        let Buffers::List(parts) = a.finish(call).reply(answer.len).destination else {
            panic!("no list")
        };
        let [Part::Heap(first), Part::Buf(second), Part::Heap(last)] = &parts[..] else {
            panic!("{parts:?}")
        };
        answer.check(&[first, &second[..], &last[..len - 1]].concat());
    }
}

fn heap_is_kept_until_nothing_can_touch_it(net: &Net) {
    let ((a, b), heap) = (with_freezable_peer(net), Heap::default());
    let (in_use, bytes) = (a.client.pool().in_use(), Bytes::new(LARGE, 0));
    for phase in PHASES {
        let send = a.send().body(heap.read_only(bytes));
        let (_, refilled) = give_up(&a, &b, phase, |limit| a.submit(limit(send)));
        settle(&a, &b, refilled, in_use)
            .into_iter()
            .for_each(|arrived| drop(arrived.carrying(bytes)));

        let call = a.submit(a.call().destination(heap.buf(bytes)));
        let reply = b.submit(Op::reply(b.receive().request()).body(b.buf(bytes)));
        let (_, refilled) = give_up(&a, &b, phase & !1, |_| call);
        b.finish(reply);
        settle(&a, &b, refilled, in_use);
    }
    net.until("all are dropped", || heap.lent() == 0);
    heap.audit();
}

fn heap_list_may_be_as_long_as_the_arena(net: &Net) {
    let (a, b) = net.pair_with(|config| (config.max_message, config.send_bytes) = (MIB, 2 * MIB));
    let send = a.submit(a.send().body(Vec::from([0, 1].map(|it| Part::from(vec![it; MIB / 2])))));
    let body = b.receive().message().body.unwrap();
    assert_eq!((body.len(), body[0], body[MIB - 1]), (MIB, 0, 1));
    a.finish(send).done();
}

fn heap_outlives_a_client_that_is_dropped(net: &Net) {
    let (heap, bytes) = (Heap::default(), Bytes::new(LARGE, 0));
    let (a, b) = net.pair();
    a.submit(a.call().destination(heap.buf(bytes)));
    let request = b.receive().request();
    a.submit(a.send().body(heap.read_only(bytes)));
    let reply = b.submit(Op::reply(request).body(b.buf(bytes)));
    a.end.vanish();
    b.finish(reply);
    let arrivals = std::iter::repeat_with(|| b.receive());
    arrivals.take_while(|it| it.body.is_some()).for_each(|whole| drop(whole.carrying(bytes)));
    net.until("all are dropped", || heap.lent() == 0);
    heap.audit();
}

/// Sends `body`, which holds `question`, and returns `destination`, which then holds `answer`.
#[track_caller]
fn exchange(
    (a, b): (&Side<'_>, &Side<'_>),
    [body, destination]: [Part; 2],
    [question, answer]: [Bytes; 2],
) -> Buffers {
    let call = a.submit(a.call().body(body).destination(destination));
    b.answer(b.receive().carrying(question).request(), answer);
    a.finish(call).reply(answer.len).destination
}

fn mapping_is_lent_out_and_given_back(net: &Net) {
    let ((a, b), all) = (net.pair(), Bytes::new(MIB, 0));
    let misaligned =
        HeapBuf::read_only(&[0_u64; 2].map(u64::to_ne_bytes).as_flattened().to_vec().leak()[1..]);
    assert_eq!(a.refuses(Op::add_mapping(misaligned), ErrorKind::InvalidInput).sent.len(), 15);
    let ragged = anonymous(Bytes::new(4099, 0));
    assert_eq!(a.refuses(Op::add_mapping(ragged), ErrorKind::InvalidInput).sent.len(), 4099);
    let memory = a.add(Op::add_mapping(anonymous(all)));
    assert_eq!(
        (memory.is_copied(), memory.is_persistent()),
        (net.setup.place == Place::Daemon, false)
    );
    for len in [100, 300 * KIB] {
        let (answer, parts) =
            (Bytes::new(len, 2), [8, MIB / 2].map(|at| memory.buf(at, len).unwrap().into()));
        assert_names(&memory.buf(0, 9).unwrap_err(), &[9]);
        let filled = exchange((&a, &b), parts, [all.cut(8, len), answer]);
        answer.check(&filled.into_heap().unwrap());
    }
    assert!(memory.slice(0, 1).is_err() && memory.write_at(0, &[0]).is_err(), "a lease could race");
    let last = memory.buf(0, MIB).unwrap();
    a.run(Op::remove_memory(&memory)).done();
    let memory = memory.into_mapping().expect_err("it is still lent out");
    drop(last);
    Bytes::new(300 * KIB, 2).check(&memory.into_mapping().unwrap()[MIB / 2..][..300 * KIB]);
}

fn mapping_comes_back_from_an_addition_that_is_cancelled(net: &Net) {
    let (a, bytes) = (net.end(), Bytes::new(MIB, 0));
    let add = a.push(Op::add_mapping(anonymous(bytes)));
    a.run(Op::cancel(add));
    // The cancel may come too late.
    let added = a.finish(add);
    if added.result.is_err() {
        bytes
            .check(&added.failed(ErrorKind::Cancelled, Outcome::NotSent).sent.into_heap().unwrap());
    }
}

fn files_are_sent_and_filled(net: &Net) {
    let ((a, b), all) = (net.pair(), Bytes::new(MIB, 0));
    let file = file_on_disk(all);
    for memory in [a.add_file(&file), a.add(Op::add_mapping(mapped(file.as_file())))] {
        assert!(memory.is_persistent());
        for len in [100, 300 * KIB] {
            let (answer, mut found) = (Bytes::new(len, memory.is_copied().into()), vec![0; len]);
            file.as_file().write_all_at(&found, MIB as u64 / 2).unwrap();
            let parts = [5, MIB / 2].map(|at| memory.slice(at, len).unwrap().into());
            exchange((&a, &b), parts, [all.cut(5, len), answer]);
            file.as_file().read_exact_at(&mut found, MIB as u64 / 2).unwrap();
            answer.check(&found);
        }
        a.run(Op::remove_memory(&memory)).done();
    }
    a.refuses(Op::add_file(File::open("/dev/null").unwrap().as_fd()), ErrorKind::InvalidInput);
    a.refuses(Op::add_dmabuf(file.as_fd()), ErrorKind::InvalidInput);
}

fn file_is_sent_as_it_is_after_a_trim(net: &Net) {
    let ((a, b), file) = (net.pair(), file_on_disk(Bytes::new(MIB, 0)));
    let memory = a.add_file(&file);
    for seed in 1..3 {
        let (bytes, trim) = (Bytes::new(300 * KIB, seed), FallocateFlags::PUNCH_HOLE);
        fallocate(&file, trim | FallocateFlags::KEEP_SIZE, 0, MIB as u64).unwrap();
        file.as_file().write_all_at(&bytes.to_vec(), 0).unwrap();
        let send = a.submit(a.send().body(memory.slice(0, bytes.len).unwrap()));
        b.receive().message().carrying(bytes);
        a.finish(send).done();
    }
}

fn read_only_and_removed_memory_is_refused(net: &Net) {
    let ((a, b), all) = (net.pair(), Bytes::new(25 * PAGE, 0));
    let (file, region) = (file_on_disk(all), b.expose(&a, all, Rights::ALL));
    let memory = a.add_file(&File::open(file.path()).unwrap());
    let slice = || memory.slice(0, 77_777).unwrap();
    a.run(a.send().body(slice())).done();
    b.receive().message().carrying(all.cut(0, 77_777));
    for op in [
        a.call().destination(slice()),
        Op::read(a.connection, region.handle(), 0, slice()),
        Op::expose_memory(a.connection, slice(), Rights::WRITE),
    ] {
        assert_names(&a.refuses(op, ErrorKind::InvalidInput).error, &[77_777, all.len]);
    }
    assert_names(&memory.write_at(0, &[0; 7]).unwrap_err(), &[7, all.len]);
    let frozen = a.refuses(a.call().destination(&[0_u8; 321][..]), ErrorKind::InvalidInput);
    assert_names(&frozen.error, &[321]);

    a.run(Op::remove_memory(&memory)).done();
    assert_names(
        &a.refuses(a.send().body(slice()), ErrorKind::InvalidInput).error,
        &[77_777, all.len],
    );
    a.ping(&b);
}

fn removal_that_timed_out_is_awaited_by_the_next(net: &Net) {
    let (a, b) = net.pair();
    let memory = a.add(Op::add_mapping(anonymous(Bytes::new(PAGE, 0))));
    let slice = memory.slice(0, PAGE).unwrap();
    let region = a.announce(&b, Op::expose_memory(a.connection, slice, Rights::ALL));
    for _ in 0..2 * a.client.config().ring_depth {
        a.fails(Op::remove_memory(&memory).timeout(Duration::from_millis(1)), ErrorKind::TimedOut);
    }
    let removal = a.submit(Op::remove_memory(&memory));
    net.pass(MOMENT);
    assert!(!a.has(removal));
    drop(a.run(Op::revoke(region)).done());
    a.finish(removal).done();
    a.run(Op::nop()).done();
    memory.into_mapping().unwrap();
}

fn file_with_holes_on_tmpfs_has_to_be_writable(net: &Net) {
    let (end, file) = (net.end(), tempfile::NamedTempFile::new_in("/dev/shm").unwrap());
    file.as_file().set_len(MIB as u64).unwrap();
    let read_only = File::open(file.path()).unwrap();
    end.refuses(Op::add_file(read_only.as_fd()), ErrorKind::InvalidInput);
    end.add_file(&file);
    end.add_file(&read_only);
}

fn truncated_file_ends_its_connection_by_name(net: &Net) {
    let ((a, b), file) = (net.pair(), file_on_disk(Bytes::new(25 * PAGE, 0)));
    let slice = a.add_file(&file).slice(0, 25 * PAGE).unwrap();
    file.as_file().set_len(0).unwrap();
    a.fails(a.send().body(slice), ErrorKind::System);
    assert!(format!("{:?}", a.receive().result).contains("truncated"));
    b.receive().disconnected();
}

fn memory_is_not_filled_once_it_is_removed(net: &Net) {
    let ((a, b), [before, answer]) = (net.pair(), [0, 1].map(|seed| Bytes::new(PAGE, seed)));
    let memory = a.add(Op::add_mapping(anonymous(before)));
    let call = a.submit(a.call().destination(memory.slice(0, PAGE).unwrap()));
    let request = b.receive().request();
    let removal = a.submit(Op::remove_memory(&memory));
    if memory.is_copied() {
        a.finish(removal).done();
        b.answer(request, answer);
        drop(a.finish(call).failed(ErrorKind::InvalidInput, Outcome::Unknown));
        before.check(&memory.into_mapping().unwrap());
    } else {
        net.pass(MOMENT);
        assert!(!a.has(removal));
        b.answer(request, answer);
        drop(a.finish(call).reply(PAGE));
        a.finish(removal).done();
        answer.check(&memory.into_mapping().unwrap());
    }
    a.ping(&b);
}

fn memory_that_nobody_hears_of_is_removed(net: &Net) {
    let (a, pages) = (net.end(), Arc::new(memmap2::MmapMut::map_anon(PAGE).unwrap()));
    struct Pages(Arc<memmap2::MmapMut>);
    impl AsRef<[u8]> for Pages {
        fn as_ref(&self) -> &[u8] {
            &self.0
        }
    }
    let doomed = a.sibling();
    doomed.pause();
    doomed.submit(Op::add_mapping(HeapBuf::read_only(Pages(Arc::clone(&pages)))));
    net.pass(MOMENT);
    doomed.vanish();
    net.until("its pages are dropped", || Arc::strong_count(&pages) == 1);
}
