//! Who gets room when it is short, and what is said of those that get none.

use crate::support::{Bytes, End, Expect, KIB, MAX_MESSAGE, MIB, MOMENT, Net, PAGE};
use std::time::Duration;
use verbring::{Config, Connection, ErrorKind, MAX_PARTS, Op, Outcome, Part, Stall, Waiter};

cases! {
    stalled_peers_leave_room_for_one_more,
    peers_that_fall_silent_in_mid_message_leave_room_for_the_others if |setup| setup.can_freeze() && !setup.all_paths,
    busy_connections_come_to_equal_shares_of_credit,
    small_calls_pass_large_ones_that_wait,
    reply_passes_a_request_of_its_level_that_waits,
    reply_behind_a_request_has_a_grace_of_its_own if |setup| setup.is_simulated(),
    large_message_is_not_starved_by_small_ones,
    allocations_wait_their_turn,
    allocation_that_scattered_buffers_stall_stops_no_short_one,
    short_allocations_do_not_pass_into_the_only_place_for_a_long_one,
    allocation_that_scattered_buffers_hold_up_has_the_room_of_unused_levels,
    request_that_a_kept_body_stalls_has_the_room_of_an_unused_level,
    stalled_request_gets_no_room_that_replies_need,
    allocation_ends_at_its_deadline_or_cancel,
    deeper_allocations_have_room_of_their_own,
    lists_leave_replies_their_room,
    lists_beyond_their_own_room_take_pages,
    forwarded_allocation_that_gets_no_room_fails,
    peers_are_served_while_all_small_buffers_are_held_for_earlier_ones,
    stalls_are_named,
    timeouts_are_no_progress,
    stall_for_credit_lasts_while_something_waits,
}

fn stalled_peers_leave_room_for_one_more(net: &Net) {
    let server = net.end_with(|config| config.receive_bytes = MAX_MESSAGE + 2 * MIB);
    let (client, listener) = (net.end_with(|config| config.ring_depth = 1024), server.listen());
    let connections = [(); 6].map(|()| client.connect(&server, &listener));
    let inbox = server.start_receive(Op::receive_from(connections[0].1));
    let hoard = server.start_receive(Op::receive());
    for (len, count) in [(64 * KIB, 34), (100, 130)] {
        let body = client.alloc(len).share();
        for (hoarder, _) in &connections[1..] {
            (0..count).for_each(|_| _ = client.push(Op::send(*hoarder).body(body.clone())));
        }
        net.pass(2 * MOMENT);
        let call = client.submit(Op::call(connections[0].0).body(body));
        server.run(Op::reply(server.next(inbox).request())).done();
        client.finish(call).reply(0);
        (0..5 * count).for_each(|_| drop(server.next(hoard).message()));
    }
}

fn peers_that_fall_silent_in_mid_message_leave_room_for_the_others(net: &Net) {
    let server = net.end_with(|config| config.receive_bytes = MAX_MESSAGE + 4 * MIB);
    let (silent, healthy, listener) = (net.freezable_end(|_| ()), net.end(), server.listen());
    let connections = [(); 7].map(|()| silent.connect(&server, &listener).0);
    let (to, from) = healthy.connect(&server, &listener);
    let (inbox, others) =
        (server.start_receive(Op::receive_from(from)), server.start_receive(Op::receive()));
    let (bytes, mut arrived) = (Bytes::new(MAX_MESSAGE, 7), 0);
    let mut take_others = || {
        while let Some(message) = server.try_next(others) {
            message.message().carrying(bytes);
            arrived += 1;
        }
        arrived
    };
    let body = silent.buf(bytes).share();
    silent.freeze();
    let sends = connections.map(|to| silent.submit(Op::send(to).body(body.clone())));
    silent.step();
    net.pass(MOMENT);
    let body = healthy.buf(bytes).share();
    for _ in 0..4 {
        let send = healthy.submit(Op::send(to).body(body.clone()));
        net.until_completed(|| (take_others(), server.has(inbox)).1);
        server.next(inbox).message().carrying(bytes);
        healthy.finish(send).done();
    }
    silent.thaw();
    net.until_completed(|| take_others() == sends.len());
    sends.into_iter().for_each(|send| drop(silent.finish(send).done()));
}

fn busy_connections_come_to_equal_shares_of_credit(net: &Net) {
    // The buffers that are kept for connections to come are nobody's share.
    let server = net.end_with(|config| config.max_connections = 64);
    let (client, listener) = (net.end_with(|config| config.ring_depth = 256), server.listen());
    let connections = [(); 8].map(|()| client.connect(&server, &listener));
    let inbox = server.start_receive(Op::receive());
    let flood = |busy: &[(Connection, Connection)]| {
        let each = busy.iter().cycle().take(30 * busy.len());
        for send in Vec::from_iter(each.map(|(dialled, _)| client.push(Op::send(*dialled)))) {
            server.next(inbox).message();
            client.finish(send).done();
        }
    };
    // The first comers borrow all that they can.
    (1..=8).for_each(|count| flood(&connections[..count]));
    let windows = || connections.map(|(_, it)| server.connection_stats(it).credit_window);
    let has_evened_out = (0..50).any(|_| {
        flood(&connections);
        windows().iter().all(|&window| window >= 64 / 9)
    });
    assert!(has_evened_out, "{:?}", windows());
}

fn small_calls_pass_large_ones_that_wait(net: &Net) {
    for credits in [1, 128] {
        let (a, b) = net.pair_with(|config| config.credits = credits);
        let body = a.alloc(MAX_MESSAGE).share();
        let writes = [(); 50].map(|()| a.submit(a.call().body(body.clone())));
        let held = b.receive();
        let send = a.submit(a.send().body(a.alloc(100)).receipt());
        assert_eq!(b.receive().message().body.unwrap().len(), 100);
        a.finish(send).done();
        for len in [0, 4 * KIB] {
            a.exchange(&b, len, len);
        }
        assert_eq!(a.run(Op::cancel_all_on(a.connection)).value(), 50);
        writes.into_iter().for_each(|write| drop(a.finish(write)));
        net.until("the server has heard", || b.connection_stats(b.connection).parked == 0);
        drop(held);
    }
}

fn large_message_is_not_starved_by_small_ones(net: &Net) {
    let (a, b) = net.pair();
    let (dialled, accepted) = a.connect(&b, &b.listen());
    let large_inbox = b.start_receive(Op::receive_from(accepted));
    let body = a.alloc(300 * KIB).share();
    let next = || {
        a.submit(a.send().body(body.clone()));
        b.receive()
    };
    // There is always one in the application's hands, which leaves too little beside it.
    let mut held = next();
    a.submit(Op::send(dialled).body(a.alloc(MAX_MESSAGE)));
    net.until("it waits", || b.connection_stats(accepted).parked == 1);
    a.submit(a.send().body(body.clone()));
    net.pass(MOMENT);
    assert!(!b.has(large_inbox) && !b.has(b.inbox));
    // Nor does it lose its place to another that waits, when a later one of its connection is given up.
    let (rival, rivals_end) = a.connect(&b, &b.listen());
    let rival_inbox = b.start_receive(Op::receive_from(rivals_end));
    a.submit(Op::send(rival).body(body.clone()));
    net.until("the rival waits", || b.connection_stats(rivals_end).parked == 1);
    let later = a.submit(Op::call(dialled).body(a.alloc(64 * KIB)));
    net.until("that waits too", || b.connection_stats(accepted).parked == 2);
    a.cancel(later);
    net.until("that is gone", || b.connection_stats(accepted).parked == 1);
    net.pass(MOMENT);
    assert!(!b.has(large_inbox) && !b.has(rival_inbox));
    held.clear();
    let large = b.next(large_inbox).message();
    drop(large);
    b.receive().message();
}

/// Takes all of the send arena but its reserve, a page at a time.
fn fill(end: &End<'_>) -> Vec<verbring::Buf> {
    std::iter::from_fn(|| end.client.pool().alloc(PAGE).ok()).collect()
}

fn allocations_wait_their_turn(net: &Net) {
    let end = net.end();
    let other = end.sibling();
    assert_eq!(end.run(Op::alloc(5)).done().body.unwrap().len(), 5);
    end.refuses(Op::alloc(3 * MIB), ErrorKind::TooLarge);

    let mut held = fill(&end);
    let (large, small) = (end.submit(Op::alloc(MIB)), other.submit(Op::alloc(1)));
    held.drain(..100).for_each(drop);
    assert_eq!(end.client.pool().alloc(1).unwrap_err().kind(), ErrorKind::Exhausted);
    end.run(Op::alloc_reply(PAGE)).done();
    assert!(!end.has(large) && !other.has(small));
    std::thread::spawn(|| drop(held)).join().unwrap();
    assert_eq!(end.finish(large).done().body.unwrap().len(), MIB);
    other.finish(small).done();
    end.alloc(1);
}

fn allocation_that_scattered_buffers_stall_stops_no_short_one(net: &Net) {
    let end = net.end_with(|config| config.send_bytes = 8 * MIB);
    let mut kept = fill(&end);
    kept.sort_by_key(|buf| buf.as_ptr());
    let kept = Vec::from_iter(kept.into_iter().step_by(64));
    let long = end.submit(Op::alloc(MIB));
    end.run(Op::alloc(64 * KIB)).done();
    end.client.pool().alloc(PAGE).unwrap();
    let passers = fill(&end);
    assert!(!end.has(long) && passers.len() * PAGE < MIB);
    drop(passers);
    net.until("the stall is named", || {
        end.run(Op::alloc(PAGE)).done();
        end.stats().stalled.iter().any(|stall| stall.waiter == Waiter::Allocations)
    });
    drop(kept);
    end.finish(long).done();
}

fn short_allocations_do_not_pass_into_the_only_place_for_a_long_one(net: &Net) {
    let end = net.end_with(|config| config.send_bytes = 8 * MIB);
    let mut all = fill(&end);
    all.sort_by_key(|buf| buf.as_ptr());
    let mut kept = Vec::from_iter(all.into_iter().step_by(256));
    let long = end.submit(Op::alloc(MIB));
    assert_eq!(end.client.pool().alloc(PAGE).unwrap_err().kind(), ErrorKind::Exhausted);
    kept.remove(0);
    end.finish(long).done();
}

fn allocation_that_scattered_buffers_hold_up_has_the_room_of_unused_levels(net: &Net) {
    let end = net.end_with(|config| config.send_bytes = MAX_MESSAGE + 12 * MIB);
    for (deepest, is_left) in [(0, true), (1, true), (2, true), (3, false)] {
        let at = |op: Op<'static>| if deepest == 0 { op } else { op.within_level(deepest - 1) };
        // All that the level can reach.
        let count = (9 + usize::from(deepest)) * MIB / (64 * KIB);
        let burst = Vec::from_iter((0..count).map(|_| end.run(at(Op::alloc(64 * KIB))).body));
        let kept = Vec::from_iter(burst.into_iter().step_by(8));
        let long = end.submit(Op::alloc(MIB));
        if !is_left {
            net.pass(MOMENT);
            assert!(!end.has(long));
            drop(kept);
        }
        end.finish(long).done();
    }
}

/// The longest request needs all of the arena's shared part.
fn tight(config: &mut Config) {
    config.receive_bytes = 2 * MAX_MESSAGE;
}

fn request_that_a_kept_body_stalls_has_the_room_of_an_unused_level(net: &Net) {
    for keeper in 0..2 {
        let (server, client) = (net.end_with(tight), net.end());
        let (listener, inbox) = (server.listen(), server.start_receive(Op::receive()));
        let connections = [(); 2].map(|()| client.connect(&server, &listener).0);
        client.run(Op::send(connections[keeper]).body(client.alloc(3 * PAGE))).done();
        let _kept = server.next(inbox);
        let bytes = Bytes::new(MAX_MESSAGE, 1);
        let body = client.buf(bytes).share();
        (0..3).for_each(|_| _ = client.submit(Op::send(connections[0]).body(body.clone())));
        (0..3).for_each(|_| _ = server.next(inbox).message().carrying(bytes));
    }
}

fn stalled_request_gets_no_room_that_replies_need(net: &Net) {
    for forwarding in [true, false] {
        let (a, b) = net.pair_with(|config| {
            tight(config);
            config.forwarding = forwarding;
        });
        let read_at_the_deepest_level = || {
            let call = a.submit(a.call().within_level(3));
            b.run(Op::reply(b.receive().request()).body(b.alloc(MAX_MESSAGE))).done();
            a.finish(call).reply(MAX_MESSAGE);
        };
        if forwarding {
            read_at_the_deepest_level();
        }
        b.run(b.send().body(b.alloc(3 * PAGE))).done();
        let kept = a.receive();
        b.submit(b.send().body(b.alloc(MAX_MESSAGE)));
        net.until("the stall is named", || !a.stats().stalled.is_empty());
        net.pass(Duration::from_millis(600));
        read_at_the_deepest_level();
        assert!(!a.has(a.inbox));
        drop(kept);
        a.receive().message();
    }
}

fn lists_leave_replies_their_room(net: &Net) {
    let (a, b) = net.pair();
    let mut held = fill(&a);
    let parts = [held.remove(0), held.remove(0)].map(Part::from);
    let waiting = a.submit(Op::alloc(MIB));
    let call = a.submit(a.call().body(Vec::from(parts)).destination(Vec::<u8>::new()));
    let request = b.receive().request();
    a.run(Op::alloc_reply(MAX_MESSAGE)).done();
    b.run(Op::reply(request)).done();
    a.finish(call).reply(0);
    a.cancel(waiting);
}

fn lists_beyond_their_own_room_take_pages(net: &Net) {
    let (a, b) = net.pair_with(|config| config.ring_depth = 128);
    let (bytes, pool) = (Bytes::new(MAX_PARTS, 0), a.client.pool());
    let whole = a.buf(bytes).share();
    let list =
        || Vec::from_iter((0..MAX_PARTS).map(|at| Part::from(whole.slice(at..at + 1).unwrap())));
    for _ in 0..2 {
        let calls = Vec::from_iter((0..70).map(|_| a.submit(a.call().body(list()))));
        assert_eq!(pool.in_use(), (1 + 70 - 54) * PAGE);
        let held = fill(&a);
        let deeper = a.submit(a.call().body(list()).within_level(0));
        drop(held);
        for _ in 0..=calls.len() {
            let received = b.receive();
            bytes.check(received.body.as_ref().unwrap());
            b.run(Op::reply(received.request())).done();
        }
        calls.into_iter().chain([deeper]).for_each(|call| drop(a.finish(call).reply(0)));
    }
}

fn allocation_ends_at_its_deadline_or_cancel(net: &Net) {
    let (end, other) = (net.end(), net.end());
    let mut held = fill(&end);
    held.remove(0);
    let (late, behind) = (end.submit(Op::alloc(MIB).timeout(MOMENT)), end.submit(Op::alloc(1)));
    end.finish(late).failed(ErrorKind::TimedOut, Outcome::NotSent);
    end.finish(behind).done();
    end.cancel(end.submit(Op::alloc(MIB)));

    let (dropped, held) = (other.sibling(), fill(&other));
    dropped.submit(Op::alloc(MIB));
    let behind = other.submit(Op::alloc(2 * MIB));
    dropped.vanish();
    drop(held);
    other.finish(behind).done();
}

fn deeper_allocations_have_room_of_their_own(net: &Net) {
    let end = net.end_with(|config| config.send_bytes = MAX_MESSAGE + 3 * MIB);
    let mut held = vec![end.run(Op::alloc(2 * MIB + 256 * KIB)).done()];
    let mut waiting = vec![end.submit(Op::alloc(1))];
    for level in 0..3 {
        held.push(end.run(Op::alloc(256 * KIB).within_level(level)).done());
        waiting.push(end.submit(Op::alloc(1).within_level(level)));
    }
    assert!(!waiting.iter().any(|&it| end.has(it)));
    drop(held);
    waiting.into_iter().for_each(|it| drop(end.finish(it).done()));
}

fn peers_are_served_while_all_small_buffers_are_held_for_earlier_ones(net: &Net) {
    let server = net.end_with(|config| (config.max_connections, config.small_buffers) = (2, 2));
    let (client, listener) = (net.end(), server.listen());
    let (inbox, mut held) = (server.start_receive(Op::receive()), Vec::new());
    for round in 0..12 {
        let (to, _) = client.connect(&server, &listener);
        let send = client.submit(Op::send(to).body(client.alloc(100)));
        held.push(server.next(inbox).message());
        client.finish(send).done();
        if round == 10 {
            held.remove(0);
            let large = client.submit(Op::send(to).body(client.alloc(64 * KIB)));
            server.next(inbox).message();
            client.finish(large).done();
        }
        client.run(Op::close(to)).done();
        server.next(inbox).disconnected();
    }
}

fn stalls_are_named(net: &Net) {
    let tune = |config: &mut Config| config.credits = 1;
    let ((a, b), (c, d), lone) = (net.pair_with(tune), net.pair(), net.end());
    let body = a.alloc(MAX_MESSAGE).share();
    let sends = [(); 3].map(|()| a.submit(a.send().body(body.clone())));
    d.cancel(d.inbox);
    c.submit(c.send());
    let (held, allocation) = (fill(&lone), lone.submit(Op::alloc(1)));
    let ends: [(&End<'_>, _, _); 4] = [
        (&b, Waiter::Requests, "`receive_bytes`"),
        (&a, Waiter::Sends, "`receive_bytes`"),
        (&d, Waiter::Deliveries, "no receive"),
        (&lone, Waiter::Allocations, "`send_bytes`"),
    ];
    net.until("all have stalled", || {
        net.pass(MOMENT);
        ends.iter().all(|(end, ..)| end.stats().stalls != 0)
    });
    for (end, waiter, words) in ends {
        let stats = end.stats();
        let [stall]: &[Stall; 1] = stats.stalled[..].try_into().unwrap();
        assert_eq!((stats.stalls, stall.waiter), (1, waiter));
        assert!(stall.to_string().contains(words) && stall.waited_ns >= 1_000_000_000, "{stall}");
    }

    drop(held);
    lone.finish(allocation).done();
    d.next(d.watch(Op::receive())).message();
    for send in sends {
        b.receive().message();
        a.finish(send).done();
    }
    assert!(ends.iter().all(|(end, ..)| end.stats().stalled.is_empty()));
}

fn timeouts_are_no_progress(net: &Net) {
    let (a, b) = net.pair();
    b.cancel(b.inbox);
    net.until("it has stalled", || {
        a.submit(a.call().timeout(Duration::from_millis(700)));
        net.pass(Duration::from_millis(100));
        a.discard_completions();
        b.stats().stalled.iter().any(|stall| stall.waiter == Waiter::Deliveries)
    });
}

fn stall_for_credit_lasts_while_something_waits(net: &Net) {
    let (a, b) = net.pair();
    let mut held = Vec::new();
    while a.connection_stats(a.connection).traffic.credit_stalls < 50 && held.len() < 128 {
        a.submit(a.send().body(a.alloc(1)));
        held.push(b.receive().message());
        a.discard_completions();
    }
    let is_stalled = || b.stats().stalled.iter().any(|stall| stall.waiter == Waiter::Credits);
    let large = a.submit(a.call().body(a.alloc(64 * KIB)));
    net.until("it has stalled", || {
        // These have a lane.
        a.exchange(&b, 0, 0);
        net.pass(Duration::from_millis(100));
        is_stalled()
    });
    a.cancel(large);
    net.until("that is over", || {
        net.pass(MOMENT);
        !is_stalled()
    });
}

fn forwarded_allocation_that_gets_no_room_fails(net: &Net) {
    let end = net.end_with(|config| config.grace = 10 * MOMENT);
    let mut held = fill(&end);
    held.remove(0);
    let forwarded = |len| Op::alloc(len).within_level(0);
    let first = end.submit(forwarded(MIB));
    let patient = [forwarded(1), forwarded(MIB).timeout(Duration::MAX), Op::alloc(1)];
    let patient = patient.map(|op| end.submit(op));
    let stuck = end.finish(first);
    assert!(stuck.result.as_ref().is_err_and(|error| error.to_string().contains("`grace`")));
    stuck.failed(ErrorKind::Exhausted, Outcome::NotSent);
    net.until("the short one has its page", || end.has(patient[0]));
    // Neither one with a timeout nor ever shorter ones keep the others waiting.
    let short = [4, 3, 2, 1].map(|pages| end.submit(forwarded(pages * PAGE)));
    short
        .into_iter()
        .for_each(|it| drop(end.finish(it).failed(ErrorKind::Exhausted, Outcome::NotSent)));
    drop(held);
    patient.into_iter().for_each(|it| drop(end.finish(it).done()));
}

fn reply_passes_a_request_of_its_level_that_waits(net: &Net) {
    let (a, b) = net.pair_with(|config| config.receive_bytes = MAX_MESSAGE + 2 * MIB);
    let body = a.alloc(MAX_MESSAGE).share();
    let sends = [(); 3].map(|()| a.submit(a.send().body(body.clone()).within_level(2)));
    let held = [b.receive(), b.receive()];
    net.until("the third waits", || b.connection_stats(b.connection).parked == 1);
    b.exchange(&a, 0, 300 * KIB);
    drop(held);
    b.receive().message();
    sends.into_iter().for_each(|send| drop(a.finish(send).done()));
}

fn reply_behind_a_request_has_a_grace_of_its_own(net: &Net) {
    let grace = 20 * MOMENT;
    let (a, b) = net
        .pair_with(|config| (config.receive_bytes, config.grace) = (MAX_MESSAGE + 2 * MIB, grace));
    let body = a.alloc(MAX_MESSAGE).share();
    let sends = [(); 3].map(|()| a.submit(a.send().body(body.clone()).within_level(2)));
    let held = [b.receive(), b.receive()];
    net.pass(2 * grace);
    // Only one of these has room at a time.
    let calls = [(); 3].map(|()| b.submit(b.call()));
    for _ in calls {
        a.submit(Op::reply(a.receive().request()).body(body.clone()));
    }
    let first = b.finish(calls[0]).reply(MAX_MESSAGE);
    net.pass(grace / 2);
    drop(first);
    let _second = b.finish(calls[1]).reply(MAX_MESSAGE);
    b.finish(calls[2]).failed(ErrorKind::Exhausted, Outcome::Unknown);
    drop(held);
    b.receive().message();
    sends.into_iter().for_each(|send| drop(a.finish(send).done()));
}
