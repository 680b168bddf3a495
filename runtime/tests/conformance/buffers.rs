//! Lists, destinations, shared buffers and added memory.

use crate::support::{Bytes, End, Expect, KIB, MAX_MESSAGE, MIB, MOMENT, Net, PAGE, SMALL};
use rustix::fs::{MemfdFlags, SealFlags, fcntl_add_seals, ftruncate, memfd_create};
use std::collections::HashSet;
use std::fs::File;
use std::os::fd::AsFd;
use std::os::unix::fs::FileExt;
use verbring::{Buffers, BulkPath, ErrorKind, MAX_PARTS, Memory, Op, Outcome, Part, Rights};

cases! {
    list_is_one_run_of_bytes,
    list_has_a_limit,
    reply_lands_in_its_destination,
    longer_reply_than_its_destination_fails,
    one_sided_operations_take_lists,
    shared_buffer_is_sent_many_times,
    blocks_take_pages_in_turn_only_for_a_peer_that_reads_the_pool,
    foreign_buffers_are_refused,
    added_memory_is_sent_and_filled,
    removal_waits_for_the_last_use,
    added_memory_has_a_limit,
    unsealed_memory_is_refused,
}

/// Lists that fit a frame, and lists that do not, with empty and odd parts.
const SHAPES: [&[usize]; 4] =
    [&[1, 0, 7], &[PAGE, PAGE], &[SMALL, 1], &[3, 270 * KIB, 0, PAGE + 1, 40 * KIB]];

fn list(end: &End<'_>, shape: &[usize], bytes: Bytes) -> Vec<Part> {
    let mut offset = 0;
    let part = |&len: &usize| {
        offset += len;
        end.buf(bytes.cut(offset - len, len)).into()
    };
    shape.iter().map(part).collect()
}

fn joined(buffers: &Buffers) -> Vec<u8> {
    let parts = buffers.parts().iter().map(|part| match part {
        Part::Buf(buf) => &buf[..],
        other => panic!("{other:?} was not submitted"),
    });
    parts.collect::<Vec<_>>().concat()
}

fn filling(shape: &[usize], seed: usize) -> Bytes {
    Bytes::new(shape.iter().sum(), seed)
}

fn list_is_one_run_of_bytes(net: &Net) {
    let (a, b) = net.pair();
    for shape in SHAPES {
        let (question, answer) = (filling(shape, 1), filling(shape, 2));
        let call = a.submit(a.call().body(list(&a, shape, question)));
        let request = b.receive().carrying(question).request();
        b.run(Op::reply(request).body(list(&b, shape, answer))).done();
        let sent = a.finish(call).carrying(answer).sent;
        assert_eq!(sent.parts().len(), shape.len());
        a.run(a.send().body(sent)).done();
        b.receive().message().carrying(question);
    }
}

fn list_has_a_limit(net: &Net) {
    let (a, b) = net.pair();
    for shape in [[16; MAX_PARTS], [100; MAX_PARTS]] {
        a.run(a.send().body(list(&a, &shape, filling(&shape, 0)))).done();
        b.receive().message().carrying(filling(&shape, 0));
    }
    let too_many = [1; MAX_PARTS + 1];
    for shape in [&too_many[..], &[MAX_MESSAGE, 1]] {
        let parts = list(&a, shape, filling(shape, 0));
        let refused = a.refuses(a.send().body(parts), ErrorKind::TooLarge);
        assert_eq!(refused.sent.parts().len(), shape.len());
    }
}

fn reply_lands_in_its_destination(net: &Net) {
    let (a, b) = net.pair();
    for shape in SHAPES.into_iter().chain([&[100][..], &[300 * KIB]]) {
        let before = filling(shape, 1);
        for len in [0, before.len - 1, before.len] {
            let call = a.submit(a.call().destination(list(&a, shape, before)));
            b.answer(b.receive().request(), Bytes::new(len, 2));
            let reply = a.finish(call).reply(len);
            assert!(reply.body.is_none());
            let found = joined(&reply.destination);
            Bytes::new(len, 2).check(&found[..len]);
            before.cut(len, before.len - len).check(&found[len..]);
        }
    }
}

fn longer_reply_than_its_destination_fails(net: &Net) {
    let (a, b) = net.pair();
    let lens = [0, 100, 100 * KIB];
    let pooled = lens.map(|len| (len, a.call().destination(a.alloc(len))));
    for (len, op) in pooled.into_iter().chain([(0, a.call().destination(Vec::<u8>::new()))]) {
        let call = a.submit(op);
        b.run(Op::reply(b.receive().request()).body(b.alloc(len + 1)));
        a.finish(call).failed(ErrorKind::TooLarge, Outcome::Unknown);
    }
    let call = a.submit(a.call().destination(a.alloc(0)));
    b.run(Op::reply(b.receive().request()));
    a.finish(call).reply(0);
    a.ping(&b);
}

fn one_sided_operations_take_lists(net: &Net) {
    let (a, b) = net.pair();
    let region = b.expose(&a, Bytes::new(400 * KIB, 0), Rights::ALL);
    for shape in SHAPES {
        let bytes = filling(shape, shape.len());
        a.run(Op::write(a.connection, region.handle(), 5, list(&a, shape, bytes))).done();
        let reversed: Vec<_> = shape.iter().rev().copied().collect();
        let into = list(&a, &reversed, filling(shape, 99));
        let read = a.run(Op::read(a.connection, region.handle(), 5, into)).done();
        bytes.check(&joined(&read.destination));
    }
}

fn shared_buffer_is_sent_many_times(net: &Net) {
    let (a, b) = net.pair();
    let bytes = Bytes::new(100 * KIB, 0);
    let shared = a.buf(bytes).share();
    let ranges = [0..bytes.len, 1..SMALL + 2, 77..99, 0..bytes.len, bytes.len..bytes.len];
    let sends = ranges.clone().map(|range| a.submit(a.send().body(shared.slice(range).unwrap())));
    let shared = shared.into_buf().expect_err("the sends own it too");
    for (range, send) in ranges.into_iter().zip(sends) {
        b.receive().message().carrying(bytes.cut(range.start, range.len()));
        a.finish(send).done();
    }
    assert!(shared.slice(1..bytes.len + 1).is_none());
    a.refuses(a.call().destination(shared.clone()), ErrorKind::InvalidInput);
    bytes.check(&shared.into_buf().expect("it has one owner again"));
}

fn blocks_take_pages_in_turn_only_for_a_peer_that_reads_the_pool(net: &Net) {
    let (a, _b) = net.pair_with(|config| config.send_bytes = 8 * MIB);
    let places = |len| HashSet::<_>::from_iter((0..1000).map(|_| a.alloc(len).as_ptr())).len();
    let is_shared = net.setup.bulk_path() == BulkPath::SharedPool;
    assert_eq!([513, PAGE, 64 * KIB].map(|len| places(len) > 1), [is_shared; 3]);
    assert_eq!([512, 64 * KIB + 1].map(places), [1, 1]);
}

fn foreign_buffers_are_refused(net: &Net) {
    let (a, b) = net.pair();
    let memory = add(&b, &sealed(PAGE));
    let region = b.expose(&a, Bytes::new(8, 0), Rights::ALL);
    for op in [
        a.send().body(b.alloc(1)),
        a.send().body(vec![a.alloc(1).into(), Part::from(b.alloc(1))]),
        a.send().body(memory.slice(0, 1).unwrap()),
        a.call().destination(b.alloc(1)),
        Op::expose(a.connection, b.alloc(1), Rights::ALL),
        Op::expose_again(a.connection, &region, Rights::ALL),
        Op::remove_memory(&memory),
    ] {
        a.refuses(op, ErrorKind::InvalidInput);
    }
    a.refuses(Op::revoke(region), ErrorKind::InvalidInput);
    a.ping(&b);
}

fn unsealed(len: usize) -> File {
    let memfd = memfd_create("added", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING).unwrap();
    ftruncate(&memfd, len as u64).unwrap();
    memfd.into()
}

fn sealed(len: usize) -> File {
    let memfd = unsealed(len);
    fcntl_add_seals(&memfd, SealFlags::SHRINK).unwrap();
    memfd
}

#[track_caller]
fn add(end: &End<'_>, memfd: &File) -> Memory {
    end.add(Op::add_memory(memfd.as_fd()))
}

fn added_memory_is_sent_and_filled(net: &Net) {
    let (a, b) = net.pair();
    let memfd = sealed(MIB);
    let memory = add(&a, &memfd);
    assert_eq!(memory.size(), MIB);
    assert_eq!(memory.slice(MIB, 1).unwrap_err().kind(), ErrorKind::OutOfRange);
    let region = b.expose(&a, Bytes::new(300 * KIB, 0), Rights::ALL);
    for len in [100, 300 * KIB] {
        let (question, answer, back) = (Bytes::new(len, 1), Bytes::new(len, 2), MIB - len);
        let (source, target) = (memory.slice(3, len).unwrap(), memory.slice(back, len).unwrap());
        let mut found = vec![0; len];

        memfd.write_all_at(&question.to_vec(), 3).unwrap();
        let call = a.submit(a.call().body(source.clone()).destination(target.clone()));
        b.answer(b.receive().carrying(question).request(), answer);
        a.finish(call).reply(len);
        memfd.read_exact_at(&mut found, back as u64).unwrap();
        answer.check(&found);

        a.run(Op::write(a.connection, region.handle(), 0, source)).done();
        a.run(Op::read(a.connection, region.handle(), 0, target)).done();
        memory.read_at(back, &mut found).unwrap();
        question.check(&found);
    }

    let bytes = Bytes::new(40 * KIB, 3);
    memory.write_at(0, &bytes.cut(10, bytes.len - 10).to_vec()).unwrap();
    let rest = memory.slice(0, bytes.len - 10).unwrap();
    a.run(a.send().body(vec![Part::from(a.buf(bytes.cut(0, 10))), rest.into()])).done();
    b.receive().message().carrying(bytes);
    a.run(Op::remove_memory(&memory)).done();
}

fn removal_waits_for_the_last_use(net: &Net) {
    let (a, b) = net.pair();
    let memory = add(&a, &sealed(MIB));
    let answer = Bytes::new(100 * KIB, 0);
    let call = a.submit(a.call().destination(memory.slice(0, answer.len).unwrap()));
    let request = b.receive().request();

    let removal = a.submit(Op::remove_memory(&memory));
    a.refuses(a.send().body(memory.slice(0, 1).unwrap()), ErrorKind::InvalidInput);
    net.pass(MOMENT);
    assert!(!a.has(removal), "the memory was let go while a call could fill it");

    b.answer(request, answer);
    a.finish(call).reply(answer.len);
    a.finish(removal).done();
    let mut found = vec![0; answer.len];
    memory.read_at(0, &mut found).unwrap();
    answer.check(&found);
    a.run(Op::remove_memory(&memory)).done();
}

fn added_memory_has_a_limit(net: &Net) {
    let (a, b) = net.pair();
    let (memfd, other) = (sealed(PAGE), sealed(100 * KIB));
    let mut all: Vec<_> = (0..63).map(|_| add(&a, &memfd)).collect();
    a.refuses(Op::add_memory(other.as_fd()), ErrorKind::LimitReached);
    a.run(Op::remove_memory(&all.swap_remove(9))).done();

    // It takes the place of the one that was removed, and must not be mistaken for it.
    let (memory, bytes) = (add(&a, &other), Bytes::new(100 * KIB, 0));
    memory.write_at(0, &bytes.to_vec()).unwrap();
    a.run(a.send().body(memory.slice(0, bytes.len).unwrap())).done();
    b.receive().message().carrying(bytes);
}

fn unsealed_memory_is_refused(net: &Net) {
    let error = net.end().refuses(Op::add_memory(unsealed(PAGE).as_fd()), ErrorKind::InvalidInput);
    assert!(error.error.to_string().to_lowercase().contains("seal"), "{}", error.error);
}
