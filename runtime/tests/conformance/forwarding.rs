//! Work that is passed on, by two nodes that forward to each other with far more than fits.

use crate::support::{Bytes, Expect, KIB, MAX_MESSAGE, MOMENT, Net, Side, Ticket};
use std::collections::VecDeque;
use verbring::{Buf, Completion, Config, ErrorKind, Event, Op, Request};

cases! {
    large_writes_go_round_a_cycle,
    small_writes_go_round_a_cycle,
    bare_calls_go_round_a_cycle,
    large_replies_come_back_round_a_cycle,
    one_way_messages_go_round_a_cycle,
    levels_follow_a_received_buffer,
    passed_on_messages_keep_their_order_behind_a_slow_consumer,
}

fn tight(config: &mut Config) {
    (config.max_message, config.receive_bytes) = (256 * KIB, 512 * KIB);
    (config.small_buffers, config.credits, config.ring_depth) = (4, 2, 12);
}

#[derive(Clone, Copy)]
struct Load {
    jobs: usize,
    hops: u8,
    request: Bytes,
    reply: Bytes,
    is_one_way: bool,
}

struct Node<'a, 'net> {
    side: &'a Side<'net>,
    /// By the messages that they have behind them: what waits for a slot.
    unsent: [VecDeque<(Option<Completion>, Option<Buf>)>; 5],
    open: Vec<(Ticket, Option<Request>)>,
    replies: Vec<Ticket>,
}

impl Node<'_, '_> {
    /// Returns how many jobs have ended here.
    fn turn(&mut self, load: Load, request: &verbring::SharedBuf) -> usize {
        let (side, mut ended) = (self.side, 0);
        while let Some(mut arrived) = side.try_next(side.inbox) {
            load.request.check(arrived.body.as_deref().unwrap_or_default());
            let (hop, body) = (arrived.header[0], arrived.body.take());
            match arrived.result {
                _ if hop < load.hops => {
                    self.unsent[usize::from(hop)].push_back((Some(arrived), body))
                }
                Ok(Event::Request(call)) => {
                    side.submit(Op::reply(call).body(request.slice(0..load.reply.len).unwrap()));
                }
                _ => ended += 1,
            }
        }
        self.replies.retain(|&reply| side.try_next(reply).map(Expect::done).is_none());
        for (ticket, caller) in self.open.extract_if(.., |(ticket, _)| side.has(*ticket)) {
            let done = side.finish(ticket);
            match (load.is_one_way, caller) {
                (true, _) => _ = done.done(),
                (false, None) => ended += usize::from(done.carrying(load.reply).result.is_ok()),
                (false, Some(call)) => self
                    .replies
                    .push(side.submit(Op::reply(call).body(done.carrying(load.reply).body))),
            }
        }
        for (hop, unsent) in (1..).zip(&mut self.unsent) {
            while let Some((cause, body)) = unsent.pop_front() {
                let (op, header) = (if load.is_one_way { side.send() } else { side.call() }, [hop]);
                let op = match (&cause, body) {
                    (None, _) => op.body(request.slice(0..load.request.len).unwrap()),
                    (Some(cause), None) => op.within(cause.request()),
                    (Some(_), body) => op.body(body),
                };
                let caller = cause.as_ref().filter(|_| !load.is_one_way).map(Expect::request);
                match side.try_submit(op.header(&header)) {
                    Ok(ticket) => self.open.push((ticket, caller)),
                    Err(refused) => {
                        assert_eq!(refused.error.kind(), ErrorKind::RingFull);
                        unsent.push_front((cause, refused.sent.into_buf()));
                        break;
                    }
                }
            }
        }
        ended
    }
}

fn go_round(net: &Net, jobs: usize, hops: u8, [request, reply]: [usize; 2], is_one_way: bool) {
    let load = Load {
        jobs,
        hops,
        request: Bytes::new(request, 0),
        reply: Bytes::new(reply, 0),
        is_one_way,
    };
    let (a, b) = net.pair_with(tight);
    let mut nodes = [&a, &b].map(|side| {
        let mut node =
            Node { side, unsent: Default::default(), open: Vec::new(), replies: Vec::new() };
        node.unsent[0].resize_with(load.jobs, Default::default);
        (node, side.buf(Bytes::new(request.max(reply), 0)).share())
    });
    let mut ended = 0;
    net.until("every job has ended", || {
        ended += nodes.iter_mut().map(|(node, source)| node.turn(load, source)).sum::<usize>();
        ended == 2 * load.jobs
    });
}

fn large_writes_go_round_a_cycle(net: &Net) {
    go_round(net, 8, 4, [256 * KIB, 0], false);
}

fn small_writes_go_round_a_cycle(net: &Net) {
    go_round(net, 30, 4, [4 * KIB, 10], false);
}

fn bare_calls_go_round_a_cycle(net: &Net) {
    go_round(net, 40, 5, [0, 0], false);
}

fn large_replies_come_back_round_a_cycle(net: &Net) {
    go_round(net, 6, 3, [256 * KIB, 256 * KIB], false);
}

fn one_way_messages_go_round_a_cycle(net: &Net) {
    go_round(net, 8, 4, [256 * KIB, 0], true);
}

fn levels_follow_a_received_buffer(net: &Net) {
    let (a, b) = net.pair();
    let (mut from, mut to, mut body) = (&a, &b, a.alloc(100));
    for level in [0, 1, 2, 3, 4, 4] {
        let part = body.len() - 1;
        let send = from.submit(from.send().body(body.share().slice(1..part).unwrap()));
        let arrived = to.receive().message();
        from.finish(send).done();
        assert_eq!(usize::from(arrived.level()), level);
        (from, to, body) = (to, from, arrived.body.unwrap());
    }
}

/// Order gives way only where the receiver itself forwards.
fn passed_on_messages_keep_their_order_behind_a_slow_consumer(net: &Net) {
    let (a, b) = net.pair_with(|config| (config.small_buffers, config.credits) = (4, 2));
    let body = a.alloc(MAX_MESSAGE).share();
    let send = |nth: u8| {
        let op = a.send().body(body.slice(0..[MAX_MESSAGE, 0, 9][usize::from(nth % 3)]).unwrap());
        a.submit(if nth.is_multiple_of(4) { op } else { op.within_level(nth % 4) }.header(&[nth]))
    };
    let sends: Vec<_> = (0..36).map(send).collect();
    net.pass(25 * MOMENT);
    assert!(!a.has(sends[35]), "nothing held the sender back");
    for (nth, send) in (0..).zip(sends) {
        assert_eq!(*b.receive().message().header, [nth]);
        a.finish(send).done();
    }
}
