//! Peers that stop for a while, and come back.

use crate::order::{REGION_LEN, Verb, region_bytes};
use crate::peer::{Line, Peer};
use crate::support::{End, Expect, KIB, MAX_MESSAGE, MOMENT, Net, SMALL, Side, Ticket};
use std::time::Duration;
use verbring::{Buf, ErrorKind, Op, Outcome, Transport};

const NEW_BYTES: u8 = 0x5a;

/// Freezes the peer, and lets one operation of each kind time out, each on its own connection.
fn time_out_on(end: &End<'_>, peer: &Peer, lines: &[Line<'_>; 5]) {
    let [call, send, fetch, write, read] = lines.each_ref().map(|line| line.to);
    let regions = [lines[3].region(), lines[4].region()];
    let echo = Verb::Echo.of(REGION_LEN, 1);
    let headers = [echo.header(), Verb::Fetch.of(REGION_LEN, 2).header()];
    peer.freeze();
    let ops = [
        Op::call(call).header(&headers[0]).body(end.buf(echo.bytes())),
        Op::send(send).header(&headers[0]).body(end.buf(echo.bytes())),
        Op::call(fetch).header(&headers[1]).destination(end.alloc(REGION_LEN)),
        Op::write(write, regions[0], 0, end.buf(region_bytes(0, REGION_LEN))),
        Op::read(read, regions[1], 0, end.alloc(REGION_LEN)),
    ];
    for (nth, ticket) in ops.map(|op| end.submit(op.timeout(MOMENT))).into_iter().enumerate() {
        let done = end.finish(ticket);
        // A frozen process's memory can still be read on shm, and written too on rdma.
        let needs_the_peer = match end.net.setup.transport() {
            Transport::Rdma => nth < 3,
            Transport::Shm => nth < 4,
            _ => true,
        };
        if needs_the_peer || done.result.is_err() {
            done.failed(ErrorKind::TimedOut, Outcome::Unknown);
        }
    }
}

#[track_caller]
fn check_untouched(bufs: &[Buf]) {
    assert!(bufs.iter().all(|buf| **buf == vec![NEW_BYTES; buf.len()]), "a late byte landed");
}

/// The peer checks every byte that reaches it, and exits on a wrong one.
pub fn a_thawed_peer_lets_go_of_old_buffers(net: &Net) {
    let (peer, end) = (Peer::server(net, |_| ()), net.end_with(|config| config.send_bytes *= 2));
    let lines = [(); 5].map(|()| Line::open(&end, &peer.address));
    time_out_on(&end, &peer, &lines);
    let refilled = end.refill(NEW_BYTES);
    let before = end.client.pool().in_use();
    peer.thaw();
    lines.iter().for_each(|line| line.echo(0, 0));
    net.until("the old buffers are home", || end.client.pool().in_use() <= before - 2 * REGION_LEN);
    lines.into_iter().for_each(Line::close);
    check_untouched(&refilled);
    peer.finish();
}

pub fn a_thawed_peer_never_sees_reused_buffers(net: &Net) {
    let mut peer = Peer::server(net, |_| ());
    let end = net
        .end_with(|config| (config.send_bytes, config.grace) = (6 << 20, Duration::from_secs(2)));
    let lines = [(); 5].map(|()| Line::open(&end, &peer.address));
    let [called, sent] = [lines[0].await_end(), lines[1].await_end()];
    time_out_on(&end, &peer, &lines);
    for ticket in [called, sent] {
        assert!(end.finish(ticket).disconnected().to_string().contains("`grace`"));
    }
    net.until("the buffers are taken back", || end.client.pool().in_use() == 0);
    let refilled = end.refill(NEW_BYTES);
    peer.thaw();
    lines.into_iter().for_each(|line| drop(end.run(Op::close(line.to))));
    peer.settle();
    check_untouched(&refilled);
    peer.finish();
}

/// No cancel warns the peer: it wakes to announcements whose buffers have other contents.
pub fn a_peer_that_was_given_up_never_sees_reused_buffers(net: &Net) {
    let keepalive = net.setup.shortest_safe_keepalive();
    let (mut peer, end) = (Peer::server(net, |config| config.keepalive = keepalive), net.end());
    let [calling, writing] = [(); 2].map(|()| Line::open(&end, &peer.address));
    let (region, ends) = (writing.region(), [&calling, &writing].map(Line::await_end));
    peer.freeze();
    let write = end.submit(Op::write(writing.to, region, 0, end.buf(region_bytes(0, REGION_LEN))));
    end.finish(calling.call(Verb::Echo, REGION_LEN, 1))
        .failed(ErrorKind::PeerLost, Outcome::Unknown);
    ends.into_iter().chain([write]).for_each(|ticket| drop(end.finish(ticket)));
    net.until("the buffers are taken back", || end.client.pool().in_use() == 0);
    let refilled = end.refill(NEW_BYTES);
    peer.thaw();
    peer.settle();
    check_untouched(&refilled);
    peer.finish();
}

pub fn a_frozen_neighbour_holds_nobody_up(net: &Net) {
    let [frozen, lively] = [(); 2].map(|()| Peer::server(net, |_| ()));
    let end = net.end_with(|config| (config.ring_depth, config.send_bytes) = (256, 4 << 20));
    let [stuck, free] = [&frozen, &lively].map(|peer| Line::open(&end, &peer.address));
    let size = |nth: usize| [SMALL, 64, 20 * KIB][nth % 3];
    let burst = |line: &Line| (0..120).map(|nth| line.call(Verb::Echo, size(nth), nth)).collect();
    let finish = |calls: Vec<Ticket>| {
        for (nth, call) in calls.into_iter().enumerate() {
            end.finish(call).carrying(Verb::Echo.of(size(nth), nth).bytes());
        }
    };
    // So that it has all the credit that it can get.
    finish(burst(&stuck));
    frozen.freeze();
    let waiting: Vec<Ticket> = burst(&stuck);
    finish(burst(&free));
    free.echo(MAX_MESSAGE, 0);
    assert!(
        end.connection_stats(stuck.to).queued > 0 && !waiting.iter().any(|&call| end.has(call))
    );
    frozen.thaw();
    finish(waiting);
}

/// As when a machine is suspended.
pub fn paused_reactors_blame_nobody(net: &Net) {
    let keepalive = net.setup.shortest_safe_keepalive();
    let mut server = Peer::server(net, |config| config.keepalive = keepalive);
    let mut client = Peer::loader(net, &server.address, |config| config.keepalive = keepalive);
    [&server, &client].into_iter().for_each(Peer::freeze);
    net.pass(keepalive * 3 / 2);
    // The first to wake hears nothing for a moment.
    client.thaw();
    net.pass(MOMENT);
    server.thaw();
    let report = client.progress(30);
    assert_eq!((report.lost, report.failures, server.report().lost), (0, 0, 0));
    [client, server].into_iter().for_each(Peer::finish);
}

/// The peer's keepalive is shorter than two of this side's ticks.
pub fn a_paused_reactor_spares_a_quick_peer(net: &Net) {
    let quick = net.freezable_end(|config| config.keepalive = Duration::from_millis(400));
    let (slow, quick) = Side::join(net.freezable_end(|_| ()), quick);
    let message = || {
        quick.run(Op::send(quick.connection).receipt()).done();
        slow.next(slow.inbox).message();
    };
    message();
    net.pass(MOMENT);
    // A tick takes note of that message. The next comes late, and before the pings are read.
    [&slow, &quick].into_iter().for_each(|side| side.freeze());
    for _ in 0..2 {
        net.pass(Duration::from_millis(600));
        slow.step();
        quick.thaw();
    }
    slow.thaw();
    message();
}
