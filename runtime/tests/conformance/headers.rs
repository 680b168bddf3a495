//! Headers that are longer than an entry of a queue.

use crate::own_memory::assert_names;
use crate::support::{Bytes, Expect, KIB, Net, SMALL, Side};
use verbring::{ErrorKind, LONGEST_HEADER, MAX_HEADER, Op, Outcome};

cases! {
    long_headers_arrive_on_every_path,
    two_ends_agree_on_the_lower_limit,
}

fn long_headers_arrive_on_every_path(net: &Net) {
    let (a, b) = net.pair_with(|config| (config.max_header, config.credits) = (LONGEST_HEADER, 2));
    let header = |len| Bytes::new(len, len).to_vec();
    let lengths = [MAX_HEADER + 1, 3, 150, MAX_HEADER, LONGEST_HEADER - 1, LONGEST_HEADER];
    for body in [0, 100, 4 * KIB, SMALL, 20 * KIB].map(|len| Bytes::new(len, 0)) {
        // More than there are credits for, so that some wait.
        let calls =
            lengths.map(|len| (len, a.push(a.call().header(&header(len)).body(a.buf(body)))));
        for _ in lengths {
            let request = b.receive().carrying(body);
            assert_eq!(*request.header, header(request.header.len()));
            b.run(Op::reply(request.request()).header(&request.header).body(request.body)).done();
        }
        calls
            .into_iter()
            .for_each(|(len, call)| assert_eq!(*a.finish(call).carrying(body).header, header(len)));
    }
    let long = header(LONGEST_HEADER);
    let fan_out = a.submit(Op::fan_out(&[a.connection], 1).header(&long));
    let request = b.receive();
    b.run(Op::fail(request.request()).header(&request.header)).done();
    assert_eq!(*a.next(fan_out).failed(ErrorKind::Rejected, Outcome::Unknown).header, long);
    a.finish(fan_out);
    a.run(a.send().header(&long).receipt()).done();
    assert_eq!(*b.receive().message().header, long);
}

fn two_ends_agree_on_the_lower_limit(net: &Net) {
    let ends = [200, 101].map(|limit| net.end_with(|config| config.max_header = limit));
    let ([a, b], header) = (ends, [7; 201]);
    let (a, b) = Side::join(a, b);
    assert_eq!([&a, &b].map(|side| side.info(side.connection).max_header), [101; 2]);
    a.run(a.send().header(&header[..101])).done();
    assert_eq!(*b.receive().header, header[..101]);
    for (side, len, limit) in [(&a, 102, 101), (&a, 201, 200), (&b, 102, 101)] {
        let refused = side
            .refuses(side.call().header(&header[..len]).body(side.alloc(9)), ErrorKind::TooLarge);
        assert_names(&refused.error, &[len, limit]);
        assert_eq!(refused.sent.len(), 9);
    }
    assert_names(
        &a.refuses(Op::connect(&b.any_address()).header(&header[..65]), ErrorKind::TooLarge).error,
        &[65, 64],
    );

    let call = b.submit(b.call());
    a.refuses(Op::reply(a.receive().request()).header(&header[..102]), ErrorKind::TooLarge);
    b.finish(call).failed(ErrorKind::TooLarge, Outcome::Unknown);
    a.ping(&b);
}
