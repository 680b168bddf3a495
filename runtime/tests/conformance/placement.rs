//! Receivers that see a large message's header first, and then place or decline its body.

use crate::deadlines::{LARGE, PHASES, give_up, settle};
use crate::own_memory::assert_names;
use crate::support::{Bytes, End, Expect, Heap, KIB, MAX_MESSAGE, MOMENT, Net, SMALL, Setup, Side};
use verbring::{ErrorKind, Event, Op, Outcome, Waiter};

cases! {
    requests_and_replies_are_placed,
    declined_body_never_leaves,
    offers_keep_the_order_of_messages,
    message_that_waits_for_room_is_offered_to_a_new_receive,
    short_destination_leaves_the_offer_open,
    offer_ends_with_its_sender,
    reply_whose_offer_is_ignored_frees_its_servers_buffer,
    offers_of_a_dropped_ring_are_answered,
    place_needs_no_slot_and_finishes_in_a_drain,
    place_is_given_up_in_every_phase if Setup::can_freeze,
    peer_dies_in_every_phase_of_a_place if Setup::can_freeze,
}

/// The second of the two receives by placing.
fn join<'net>(sender: End<'net>, receiver: End<'net>) -> (Side<'net>, Side<'net>) {
    let inbox = receiver.start_receive(Op::receive().placing());
    let (dialled, connection) = sender.connect(&receiver, &receiver.listen());
    (Side::new(sender, dialled), Side { end: receiver, connection, inbox })
}

fn pair(net: &Net) -> (Side<'_>, Side<'_>) {
    join(net.end(), net.end())
}

fn body_bytes(side: &Side<'_>) -> u64 {
    let traffic = side.connection_stats(side.connection).traffic;
    traffic.direct_bytes + traffic.fragment_bytes
}

fn requests_and_replies_are_placed(net: &Net) {
    let (a, b) = pair(net);
    for (len, on_heap) in [(SMALL + 1, false), (300 * KIB, true), (LARGE, false)] {
        let (question, answer) = (Bytes::new(len, 1), Bytes::new(len, 2));
        let room = |side: &Side<'_>| -> verbring::Buffers {
            if on_heap { vec![0_u8; len + 5].into() } else { side.alloc(len + 5).into() }
        };
        let call =
            a.submit(a.call().header(b"question").body(a.buf(question)).placing().within_level(1));
        let shown = b.receive();
        assert_eq!(
            (&*shown.header, shown.offer().size(), shown.level()),
            (&b"question"[..], len, 2)
        );
        let placed = b.run(Op::place(shown.offer(), room(&b)));
        assert_eq!((&*placed.header, placed.request().level()), (&b"question"[..], 2));
        let reply = b.submit(Op::reply(placed.request()).header(b"answer").body(b.buf(answer)));
        question.check(&placed.destination_bytes()[..len]);

        let shown = a.next(call);
        assert!(shown.more && *shown.header == *b"answer");
        answer.check(
            &a.run(Op::place(shown.offer(), room(&a))).reply(len).destination_bytes()[..len],
        );
        let ended = a.finish(call).reply(len);
        assert!(ended.body.is_none() && *ended.header == *b"answer");
        question.check(&ended.sent_buf());
        b.finish(reply).done();
    }
    assert_eq!((a.stats().receive_high_water, b.stats().receive_high_water), (0, 0));

    // What fits a frame has crossed the link already.
    let call = a.submit(a.call().body(a.buf(Bytes::new(SMALL, 1))).placing());
    b.answer(b.receive().carrying(Bytes::new(SMALL, 1)).request(), Bytes::new(SMALL, 2));
    a.finish(call).carrying(Bytes::new(SMALL, 2));
}

fn declined_body_never_leaves(net: &Net) {
    let ((a, b), bytes) = (pair(net), Bytes::new(100 * KIB, 0));
    let call = a.submit(a.call().body(a.buf(bytes)));
    let offer = b.receive().offer();
    b.run(Op::decline(offer).header(b"no space")).done();
    assert_eq!(*a.finish(call).failed(ErrorKind::Rejected, Outcome::Unknown).header, *b"no space");
    b.refuses(Op::decline(offer), ErrorKind::Cancelled);

    let send = a.submit(a.send().body(a.buf(bytes)));
    b.run(Op::decline(b.receive().offer())).done();
    bytes.check(&a.finish(send).failed(ErrorKind::Rejected, Outcome::NotSent).sent_buf());

    let call = a.submit(a.call().placing());
    let reply = b.submit(Op::reply(b.receive().request()).body(b.buf(bytes)));
    a.run(Op::decline(a.next(call).offer())).done();
    a.finish(call).failed(ErrorKind::Rejected, Outcome::Unknown);
    b.finish(reply).done();
    assert_eq!((body_bytes(&a), body_bytes(&b)), (0, 0));
    a.ping(&b);
}

fn offers_keep_the_order_of_messages(net: &Net) {
    let (a, b) = pair(net);
    let all = Vec::from_iter(
        (0..40).map(|nth| Bytes::new(if nth % 3 == 0 { nth } else { 9 * KIB + nth }, nth)),
    );
    let sends =
        Vec::from_iter(all.iter().map(|&bytes| a.submit(a.send().body(a.buf(bytes)).receipt())));
    for some in all.chunks(10) {
        let arrivals = Vec::from_iter(some.iter().map(|&bytes| (b.receive(), bytes)));
        for (arrival, bytes) in arrivals.into_iter().rev() {
            if bytes.len <= SMALL {
                arrival.message().carrying(bytes);
            } else {
                bytes.check(
                    &b.run(Op::place(arrival.offer(), b.alloc(bytes.len)))
                        .message()
                        .destination_buf(),
                );
            }
        }
    }
    sends.into_iter().for_each(|send| drop(a.finish(send).done()));
}

fn message_that_waits_for_room_is_offered_to_a_new_receive(net: &Net) {
    let (a, b) = net.pair();
    let body = a.alloc(MAX_MESSAGE).share();
    let sends = [(); 2].map(|()| a.submit(a.send().body(body.clone())));
    let _held = b.receive();
    net.until("the second waits", || b.connection_stats(b.connection).parked == 1);
    net.pass(MOMENT);
    b.run(Op::cancel(b.inbox));
    b.finish(b.inbox);
    let inbox = b.start_receive(Op::receive().placing());
    b.run(Op::decline(b.next(inbox).offer())).done();
    assert_eq!(sends.map(|send| a.finish(send).result.is_ok()), [true, false]);
}

fn short_destination_leaves_the_offer_open(net: &Net) {
    let ((a, b), bytes) = (pair(net), Bytes::new(54_321, 0));
    let send = a.submit(a.send().body(a.buf(bytes)));
    let offer = b.receive().offer();
    let [connection, name, _] = offer.to_bits();
    for offer in [offer, verbring::Offer::from_bits([connection, name, 12_345])] {
        let refused = b.refuses(Op::place(offer, b.alloc(12_345)), ErrorKind::TooLarge);
        assert_names(&refused.error, &[54_321, 12_345]);
        assert_eq!(refused.destination.len(), 12_345);
    }
    net.until("the wait is named", || {
        net.pass(MOMENT);
        b.stats()
            .stalled
            .iter()
            .any(|it| it.waiter == Waiter::Deliveries && it.to_string().contains("offers"))
    });
    bytes.check(&b.run(Op::place(offer, b.alloc(bytes.len))).message().destination_buf());
    a.finish(send).done();

    for len in [101, 20_001] {
        let call = a.submit(a.call().destination(a.alloc(len - 1)));
        b.run(Op::reply(b.receive().request()).body(b.alloc(len)));
        assert_names(&a.finish(call).result.unwrap_err(), &[len, len - 1]);
    }
}

fn reply_whose_offer_is_ignored_frees_its_servers_buffer(net: &Net) {
    let (a, b) = Side::join(net.end_with(|config| config.grace = 10 * MOMENT), net.end());
    let call = a.submit(a.call().placing());
    let reply = b.submit(Op::reply(b.receive().request()).body(b.alloc(LARGE)));
    a.next(call).offer();
    a.finish(call).failed(ErrorKind::Exhausted, Outcome::Unknown);
    assert_eq!(b.finish(reply).sent.len(), LARGE);
    a.ping(&b);
}

fn offer_ends_with_its_sender(net: &Net) {
    let (a, b) = pair(net);
    // In real time, the timeout could pass before the offer is made.
    for cancels in [true].into_iter().chain(net.setup.is_simulated().then_some(false)) {
        let call = a.call().body(a.alloc(100 * KIB));
        let call = a.submit(if cancels { call } else { call.timeout(10 * MOMENT) });
        let offer = b.receive().offer();
        drop(if cancels { a.cancel(call) } else { a.finish(call) });
        net.until("the receiver lets go", || a.client.pool().in_use() == 0);
        assert_eq!(
            b.refuses(Op::place(offer, b.alloc(offer.size())), ErrorKind::Cancelled)
                .destination
                .len(),
            100 * KIB
        );
    }
    let call = a.submit(a.call().placing());
    let reply = b.submit(Op::reply(b.receive().request()).body(b.alloc(100 * KIB)));
    let offer = a.next(call).offer();
    b.cancel(reply);
    a.finish(call).failed(ErrorKind::Cancelled, Outcome::Unknown);
    a.refuses(Op::place(offer, a.alloc(offer.size())), ErrorKind::Cancelled);

    a.submit(a.send().body(a.alloc(100 * KIB)));
    let offer = b.receive().offer();
    a.end.vanish();
    b.receive().disconnected();
    assert_eq!(b.run(Op::place(offer, b.alloc(offer.size()))).destination.len(), 100 * KIB);
}

fn offers_of_a_dropped_ring_are_answered(net: &Net) {
    let (a, b) = net.pair();
    let dropped = b.sibling();
    dropped.start_receive(Op::receive_from(b.connection).placing());
    dropped.pause();
    let ops = [a.call(), a.send()].map(|op| a.submit(op.body(a.alloc(100 * KIB))));
    net.until("both are offered", || {
        b.connection_stats(b.connection).traffic.messages_received == 2
    });
    dropped.vanish();
    ops.into_iter()
        .for_each(|op| drop(a.finish(op).failed(ErrorKind::Cancelled, Outcome::NotSent)));
    a.exchange(&b, 100 * KIB, 0);
}

fn place_needs_no_slot_and_finishes_in_a_drain(net: &Net) {
    let ((a, b), bytes) =
        (join(net.end(), net.end_with(|config| config.ring_depth = 4)), Bytes::new(100 * KIB, 0));
    let call = a.submit(a.call().body(a.buf(bytes)));
    let offer = b.receive().offer();
    let close = b.submit(Op::close(b.connection));
    let fillers = Vec::from_iter(std::iter::from_fn(|| b.try_submit(Op::nop()).ok()));
    let placed = b.run(Op::place(offer, b.alloc(bytes.len)));
    b.run(Op::reply(placed.request())).done();
    bytes.check(&placed.destination_buf());
    a.finish(call).reply(0);
    fillers.into_iter().chain([close]).for_each(|ticket| drop(b.finish(ticket).done()));
}

fn place_is_given_up_in_every_phase(net: &Net) {
    let ((b, a), heap) = (join(net.freezable_end(|_| ()), net.end()), Heap::default());
    let in_use = a.client.pool().in_use();
    for (nth, phase) in PHASES.into_iter().enumerate() {
        let bytes = Bytes::new(LARGE, phase);
        let call = b.submit(b.call().body(b.buf(bytes)));
        let offer = a.receive().offer();
        let place = if nth / 2 % 2 == 0 {
            Op::place(offer, a.alloc(LARGE))
        } else {
            Op::place(offer, heap.buf(bytes))
        };
        let (ended, refilled) = give_up(&a, &b, phase, |limit| a.submit(limit(place)));
        if let Ok(Event::Request(request)) = ended.result {
            a.run(Op::reply(request)).done();
            b.finish(call).reply(0);
        } else {
            bytes.check(&b.finish(call).failed(ErrorKind::Cancelled, Outcome::NotSent).sent_buf());
        }
        settle(&a, &b, refilled, in_use);

        let call = a.submit(a.call().placing());
        let reply = b.submit(Op::reply(b.receive().request()).body(b.buf(bytes)));
        let place = Op::place(a.next(call).offer(), heap.buf(bytes));
        let (ended, refilled) = give_up(&a, &b, phase, |limit| a.submit(limit(place)));
        assert_eq!(a.finish(call).result.is_ok(), ended.result.is_ok());
        b.finish(reply).done();
        settle(&a, &b, refilled, in_use);
    }
    net.until("all are dropped", || heap.lent() == 0);
    heap.audit();
}

fn peer_dies_in_every_phase_of_a_place(net: &Net) {
    let (receiver, heap, bytes) = (net.end(), Heap::default(), Bytes::new(LARGE, 0));
    let (inbox, listener) = (receiver.start_receive(Op::receive().placing()), receiver.listen());
    for phase in [0, 2, 5] {
        let sender = net.freezable_end(|_| ());
        sender.submit(Op::send(sender.connect(&receiver, &listener).0).body(sender.buf(bytes)));
        let offer = receiver.next(inbox).offer();
        sender.freeze();
        let place = receiver.submit(Op::place(offer, heap.buf(Bytes::new(LARGE, 1))));
        for _ in 0..phase {
            receiver.run(Op::nop());
            sender.step();
        }
        sender.thaw();
        sender.vanish();
        let placed = receiver.finish(place);
        if placed.result.is_ok() {
            bytes.check(placed.destination_bytes());
        }
        receiver.next(inbox).disconnected();
    }
    net.until("all are dropped", || heap.lent() == 0);
    heap.audit();
}
