//! Deadlines and cancel, in every phase of an operation.

use crate::support::{Bytes, Expect, KIB, MAX_MESSAGE, MOMENT, Net, PATIENCE, Setup, Side, Ticket};
use verbring::{Completion, ErrorKind, Op, Outcome, Rights};

cases! {
    deadline_that_is_met_changes_nothing,
    responder_sees_the_deadline,
    deadlines_on_many_connections_are_never_early,
    unanswered_call_times_out,
    queued_operations_are_not_sent,
    late_reply_is_dropped,
    responder_sees_the_cancel,
    cancel_counts_what_it_finds,
    connection_is_cancelled_on_every_ring,
    message_without_room_at_the_peer_is_withdrawn,
    request_is_given_up_in_every_phase if Setup::can_freeze,
    reply_is_given_up_by_its_caller_in_every_phase if Setup::can_freeze,
    reply_is_given_up_by_its_sender_in_every_phase if Setup::can_freeze,
    read_and_write_are_given_up_in_every_phase if Setup::can_freeze,
    silent_peer_is_given_up if Setup::can_freeze,
    cut_with_an_unread_message_is_told_as_a_close if is_shm,
}

/// Enough steps of the peer to take a large message from unseen to whole, on most links.
pub const PHASES: [usize; 6] = [0, 1, 2, 3, 5, 9];
pub const LARGE: usize = 3 * 256 * KIB;
const REFILL: u8 = 0xee;

fn deadline_that_is_met_changes_nothing(net: &Net) {
    let (a, b) = net.pair();
    for timeout in [PATIENCE, std::time::Duration::MAX] {
        let call = a.submit(a.call().timeout(timeout));
        b.run(Op::reply(b.receive().request()).timeout(timeout)).done();
        a.finish(call).reply(0);
    }

    // The call takes the slot of an operation whose deadline then passes.
    a.run(Op::nop().timeout(MOMENT)).done();
    let call = a.submit(a.call());
    net.pass(2 * MOMENT);
    b.run(Op::reply(b.receive().request())).done();
    a.finish(call).reply(0);
    assert_eq!(a.stats().timeouts, 0);
}

fn responder_sees_the_deadline(net: &Net) {
    let (a, b) = net.pair();
    // In the frame, by reference, the longest frame and by rendezvous; all but the first wait for credit.
    let calls = [0, 5, 4 * KIB, 8 * KIB, 20 * KIB].map(|len| [(len, Some(PATIENCE)), (len, None)]);
    let (calls, before) = (calls.concat(), a.client.now());
    let submit = |(nth, &(len, timeout)): (usize, &(usize, _))| {
        a.submit(
            a.call().header(&[nth as u8; 64]).body(a.buf(Bytes::new(len, nth))).timeout(timeout),
        )
    };
    let check = |request: Completion| {
        let nth = usize::from(request.header[63]);
        let (len, timeout) = calls[nth];
        assert_eq!(request.deadline().is_some(), timeout.is_some());
        let possible = before + PATIENCE..=b.client.now() + PATIENCE;
        assert!(request.deadline().is_none_or(|deadline| possible.contains(&deadline)));
        b.run(Op::reply(request.carrying(Bytes::new(len, nth)).request())).done();
    };
    let tickets = Vec::from_iter(calls.iter().enumerate().map(submit));
    calls.iter().for_each(|_| check(b.receive()));
    tickets.into_iter().for_each(|call| _ = a.finish(call).reply(0));
    // And with nothing in their way.
    for call in calls.iter().enumerate().map(submit) {
        check(b.receive());
        a.finish(call).reply(0);
    }
}

/// Calls that arrive together share a reading of the clock, which the next burst must not get.
fn deadlines_on_many_connections_are_never_early(net: &Net) {
    let (a, b) = net.pair_with(|config| config.max_connections = 12);
    let listener = b.listen();
    let bursts = [[(); 3]; 3].map(|burst| burst.map(|()| a.connect(&b, &listener).0));
    for connections in bursts {
        net.pass(MOMENT / 4);
        let before = a.client.now();
        let calls = connections.map(|to| a.push(Op::call(to).timeout(PATIENCE)));
        for _ in calls {
            let request = b.receive();
            let possible = before + PATIENCE..=b.client.now() + PATIENCE;
            assert!(possible.contains(&request.deadline().unwrap()));
            b.submit(Op::reply(request.request()));
        }
        calls.into_iter().for_each(|call| _ = a.finish(call).reply(0));
    }
}

fn unanswered_call_times_out(net: &Net) {
    let (a, _b) = net.pair();
    let started = net.now();
    let (sooner, later) =
        (a.submit(a.call().timeout(MOMENT)), a.submit(a.call().timeout(PATIENCE)));
    a.finish(sooner).failed(ErrorKind::TimedOut, Outcome::Unknown);
    assert!(net.now() - started >= MOMENT, "the deadline came early");
    a.cancel(later);
    assert_eq!((a.stats().timeouts, a.connection_stats(a.connection).traffic.timeouts), (1, 1));
}

fn queued_operations_are_not_sent(net: &Net) {
    let (a, b) = Side::join(net.end(), net.end_with(|config| config.credits = 1));
    b.cancel(b.inbox);
    a.run(a.send().header(b"takes the one credit")).done();
    for bytes in [Bytes::new(100, 0), Bytes::new(100 * KIB, 1)] {
        let call = || a.call().body(a.buf(bytes)).destination(a.alloc(9));
        let send = || a.send().body(a.buf(bytes));
        let ended = [
            a.run(call().timeout(MOMENT)).failed(ErrorKind::TimedOut, Outcome::NotSent),
            a.cancel(a.submit(call())).failed(ErrorKind::Cancelled, Outcome::NotSent),
            a.run(send().timeout(MOMENT)).failed(ErrorKind::TimedOut, Outcome::NotSent),
            a.cancel(a.submit(send().receipt())).failed(ErrorKind::Cancelled, Outcome::NotSent),
        ];
        assert_eq!(ended.each_ref().map(|ended| ended.destination.len()), [9, 9, 0, 0]);
        ended.into_iter().for_each(|ended| bytes.check(&ended.sent_buf()));
    }
    let b = Side::new(b.end, b.connection);
    b.receive().message();
    a.ping(&b);
}

fn late_reply_is_dropped(net: &Net) {
    let (a, b) = net.pair();
    for (len, has_destination) in [(100, false), (100, true), (100 * KIB, false), (100 * KIB, true)]
    {
        let call = a.submit(a.call().destination(has_destination.then(|| a.alloc(len))));
        let late = b.receive().request();
        drop(a.cancel(call).failed(ErrorKind::Cancelled, Outcome::Unknown));
        let next = a.submit(a.call());
        let (request, refilled) = (b.receive().request(), a.refill(REFILL));
        b.run(Op::reply(late).body(b.buf(Bytes::new(len, 1))));
        b.answer(request, Bytes::new(len, 2));
        a.finish(next).carrying(Bytes::new(len, 2));
        assert_untouched(&refilled);
    }
}

fn responder_sees_the_cancel(net: &Net) {
    net.both_ways(|caller, responder| {
        let start = || (caller.submit(caller.call()), responder.receive().request());
        let ((kept, wanted), (dropped, unwanted)) = (start(), start());
        assert!(!responder.client.is_cancelled(unwanted));
        caller.cancel(dropped);
        net.until("the responder hears of it", || responder.client.is_cancelled(unwanted));
        assert!(!responder.client.is_cancelled(wanted));
        responder.run(Op::reply(wanted)).done();
        caller.finish(kept).reply(0);
    });
}

fn cancel_counts_what_it_finds(net: &Net) {
    let (a, b) = net.pair();
    let (other_ring, finished) = (a.sibling(), a.submit(Op::nop()));
    a.finish(finished);
    let call = a.submit(a.call());
    let request = b.receive().request();
    assert_eq!(a.run(Op::cancel(finished)).value(), 0);
    assert_eq!(other_ring.run(Op::cancel(call)).value(), 0);
    b.run(Op::reply(request)).done();
    a.finish(call).reply(0);

    let call = a.submit(a.call());
    assert_eq!(a.run(Op::cancel(call)).value(), 1);
    assert!(a.has(call), "the cancel completed before what it cancelled");
}

fn connection_is_cancelled_on_every_ring(net: &Net) {
    let (a, b) = net.pair();
    let (spared, _) = a.connect(&b, &b.listen());
    let rings = [a.end.clone(), a.sibling()];
    let calls = rings.each_ref().map(|ring| (ring.submit(a.call()), b.receive()).0);
    let (other, request) = (a.submit(Op::call(spared)), b.receive().request());
    assert_eq!(a.run(Op::cancel_all_on(a.connection)).value(), 2);
    for (ring, call) in rings.iter().zip(calls) {
        ring.finish(call).failed(ErrorKind::Cancelled, Outcome::Unknown);
    }
    b.run(Op::reply(request)).done();
    a.finish(other).reply(0);
    a.ping(&b);
}

fn message_without_room_at_the_peer_is_withdrawn(net: &Net) {
    let (a, b) = net.pair_with(|config| config.receive_bytes = 2 * MAX_MESSAGE);
    a.run(a.send().body(a.alloc(MAX_MESSAGE))).done();
    let (held, in_use) = (b.receive().message(), a.client.pool().in_use());
    for op in [a.send(), a.call()] {
        let announced = a.run(op.body(a.alloc(MAX_MESSAGE)).timeout(MOMENT));
        drop(announced.failed(ErrorKind::TimedOut, Outcome::Unknown));
        net.until("the peer lets go", || a.client.pool().in_use() == in_use);
    }
    drop(held);
    a.exchange(&b, MAX_MESSAGE, 0);
}

#[track_caller]
fn assert_untouched(refilled: &[verbring::Buf]) {
    let clean = vec![REFILL; 256 * KIB];
    assert!(refilled.iter().all(|buf| buf[..] == clean[..buf.len()]), "a late byte landed");
}

/// A side, and a peer that moves only when it is told to.
pub fn with_freezable_peer(net: &Net) -> (Side<'_>, Side<'_>) {
    Side::join(net.end(), net.freezable_end(|_| ()))
}

/// Lets the frozen `peer` take some steps, then ends the operation by cancel or by its deadline.
/// It overwrites all the memory that `side` has or gets back, and lets `peer` go on.
pub fn give_up(
    side: &Side<'_>,
    peer: &Side<'_>,
    phase: usize,
    submit: impl FnOnce(&dyn Fn(Op<'static>) -> Op<'static>) -> Ticket,
) -> (Completion, Vec<verbring::Buf>) {
    let cancels = phase.is_multiple_of(2);
    peer.freeze();
    let ticket = submit(&|op| if cancels { op } else { op.timeout(MOMENT) });
    for _ in 0..phase {
        side.run(Op::nop());
        peer.step();
    }
    if cancels {
        side.run(Op::cancel(ticket));
    }
    let mut ended = side.finish(ticket);
    if let Err(error) = &ended.result {
        let kind = if cancels { ErrorKind::Cancelled } else { ErrorKind::TimedOut };
        assert_eq!(error.kind(), kind);
        let is_back = ended.sent.len() + ended.destination.len() > 0;
        assert!(is_back || error.outcome() == Outcome::Unknown, "{ended:?}");
    }
    (ended.sent, ended.destination) = Default::default();
    let refilled = side.refill(REFILL);
    peer.thaw();
    (ended, refilled)
}

/// Waits until all that `side` sent has reached `peer` or was let go; returns what arrived.
pub fn settle(
    side: &Side<'_>,
    peer: &Side<'_>,
    refilled: Vec<verbring::Buf>,
    in_use: usize,
) -> Vec<Completion> {
    let held = || refilled.iter().map(|buf| buf.len()).sum::<usize>();
    let before = side.client.pool().in_use() - held();
    side.net
        .until("the peer lets go", || side.client.pool().in_use() - held() <= in_use.min(before));
    side.run(side.send().header(b"last").receipt()).done();
    let arrived = std::iter::repeat_with(|| peer.receive());
    let arrived = arrived.take_while(|arrived| &*arrived.header != b"last").collect();
    assert_untouched(&refilled);
    arrived
}

fn request_is_given_up_in_every_phase(net: &Net) {
    let (a, b) = with_freezable_peer(net);
    let in_use = a.client.pool().in_use();
    for (phase, is_call) in PHASES.into_iter().flat_map(|phase| [(phase, true), (phase, false)]) {
        let bytes = Bytes::new(LARGE, phase);
        let op = if is_call { a.call() } else { a.send() }.body(a.buf(bytes));
        let (ended, refilled) = give_up(&a, &b, phase, |limit| a.submit(limit(op)));
        let arrived = settle(&a, &b, refilled, in_use);
        let allowed = match ended.result.map_err(|error| error.outcome()) {
            Ok(_) => 1..=1,
            Err(Outcome::Unknown) => 0..=1,
            Err(Outcome::NotSent) => 0..=0,
        };
        assert!(allowed.contains(&arrived.len()), "in phase {phase}: {arrived:?}");
        arrived.into_iter().for_each(|arrived| drop(arrived.carrying(bytes)));
    }
}

fn reply_is_given_up_by_its_caller_in_every_phase(net: &Net) {
    let (a, b) = with_freezable_peer(net);
    let in_use = a.client.pool().in_use();
    for (phase, has_destination) in [0, 2, 4, 8].into_iter().flat_map(|n| [(n, true), (n, false)]) {
        let bytes = Bytes::new(LARGE, phase);
        let call = a.submit(a.call().destination(has_destination.then(|| a.alloc(LARGE))));
        let reply = b.submit(Op::reply(b.receive().request()).body(b.buf(bytes)));
        let (ended, refilled) = give_up(&a, &b, phase, |_| call);
        if ended.result.is_ok() && !has_destination {
            ended.carrying(bytes);
        }
        b.finish(reply);
        assert_eq!(settle(&a, &b, refilled, in_use).len(), 0);
    }
}

fn reply_is_given_up_by_its_sender_in_every_phase(net: &Net) {
    let (a, b) = with_freezable_peer(net);
    let in_use = a.client.pool().in_use();
    for phase in PHASES {
        let bytes = Bytes::new(LARGE, phase);
        let call = b.submit(b.call());
        let reply = Op::reply(a.receive().request()).body(a.buf(bytes));
        let (_, refilled) = give_up(&a, &b, phase, |limit| a.submit(limit(reply)));
        settle(&a, &b, refilled, in_use);
        b.run(Op::cancel(call));
        let answered = b.finish(call);
        if answered.result.is_ok() {
            answered.carrying(bytes);
        }
    }
}

fn read_and_write_are_given_up_in_every_phase(net: &Net) {
    let (a, b) = with_freezable_peer(net);
    let (in_use, bytes) = (a.client.pool().in_use(), Bytes::new(LARGE, 0));
    let region = b.expose(&a, bytes, Rights::ALL);
    for (phase, reads) in PHASES.into_iter().flat_map(|phase| [(phase, true), (phase, false)]) {
        let transfer = if reads { Op::read } else { Op::write };
        let op = transfer(a.connection, region.handle(), 0, a.buf(bytes));
        let (_, refilled) = give_up(&a, &b, phase, |limit| a.submit(limit(op)));
        settle(&a, &b, refilled, in_use);
        // A write that is cut short leaves these bytes as they were, and so does a whole one.
        let mut found = vec![0; LARGE];
        region.read_at(0, &mut found).unwrap();
        bytes.check(&found);
    }
}

fn silent_peer_is_given_up(net: &Net) {
    let keepalive = net.setup.shortest_safe_keepalive();
    let (a, b) = Side::join(net.end(), net.freezable_end(|config| config.keepalive = keepalive));
    b.freeze();
    let call = a.submit(a.call().body(a.alloc(100 * KIB)));
    a.finish(call).failed(ErrorKind::PeerLost, Outcome::Unknown);
    assert_eq!(a.receive().disconnected().kind(), ErrorKind::PeerLost);
    b.thaw();
    while b.receive().result.is_ok_and(|event| !matches!(event, verbring::Event::Disconnected(_))) {
    }
}

/// On verbs the goodbye needs a credit, which a frozen peer may not have given.
fn is_shm(setup: &Setup) -> bool {
    setup.transport() == verbring::Transport::Shm
}

fn cut_with_an_unread_message_is_told_as_a_close(net: &Net) {
    let (a, b) = with_freezable_peer(net);
    a.ping(&b);
    b.freeze();
    let bytes = Bytes::new(4 * KIB, 0);
    let send = a.submit(a.send().body(a.buf(bytes)));
    drop(a.run(Op::close(a.connection).timeout(MOMENT)));
    drop(a.finish(send));
    b.thaw();
    let mut last = b.receive();
    if matches!(last.result, Ok(verbring::Event::Message)) {
        last.message().carrying(bytes);
        last = b.receive();
    }
    assert_eq!(last.disconnected().kind(), ErrorKind::Closed);
}
