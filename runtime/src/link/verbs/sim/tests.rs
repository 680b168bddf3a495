//! The simulator's rules, each broken on purpose, straight through the device interface.

use super::{Fabric, Fault, Profile, Verbs};
use crate::link::verbs::device::{
    Completion, Cq, Domain, Endpoint, Event, Local, MAX_BATCH, Proposal, Provider, Qp, QpRequest,
    Queues, ReadDepths, Receive, ReceiveQueue, Registration, Rights, Status, Verb, Work,
};
use crate::memory::{Mapping, Placement, Span};
use crate::sys::lock;
use crate::wire::{Access, Remote};
use std::net::{IpAddr, SocketAddr};
use std::sync::{Arc, Mutex};

const SEND_DEPTH: u32 = 4;
const CQ_SIZE: u32 = 6;
const MILLISECOND: u64 = 1_000_000;

struct Side {
    verbs: Verbs,
    address: IpAddr,
    endpoint: Endpoint,
    domain: Domain,
    cq: Cq,
    qp: Qp,
    memory: Arc<Mapping>,
    keys: Registration,
}

impl Side {
    fn new(mut verbs: Verbs, address: IpAddr, endpoint: Endpoint) -> Self {
        let device = verbs.device(endpoint).unwrap().0;
        let domain = verbs.create_domain(device).unwrap();
        let channel = verbs.create_channel(device).unwrap().0;
        let cq = verbs.create_cq(device, channel, CQ_SIZE).unwrap();
        let shape = QpRequest {
            domain,
            cq,
            srq: None,
            send_depth: SEND_DEPTH,
            receive_depth: 8,
            ack_timeout: 17,
            elements: 1,
            inline: 48,
        };
        let qp = verbs.create_qp(endpoint, &shape).unwrap().qp;
        let memory = Arc::new(Mapping::create("test", 128 << 10, Placement::default()).unwrap().0);
        let rights = Rights {
            local_write: true,
            remote_read: true,
            remote_write: false,
            bind_windows: true,
            relaxed_ordering: false,
        };
        let keys = verbs.register(domain, &memory, rights).unwrap();
        Self { verbs, address, endpoint, domain, cq, qp, memory, keys }
    }

    fn span(&self) -> Span {
        // SAFETY: every use ends before `self` does.
        unsafe { self.memory.span(Span::PRIVATE) }
    }

    fn local(&self, len: u32) -> Local {
        Local { address: self.memory.as_ptr() as u64, len, key: self.keys.local_key }
    }

    fn remote(&self, len: u32) -> Remote {
        Remote { address: self.memory.as_ptr() as u64, len, key: self.keys.remote_key }
    }

    fn post(&self, verb: Verb) {
        // SAFETY: the queue pair and the memory live as long as `self`.
        _ = unsafe { self.verbs.post_send(self.qp, &[Work { id: 1, signalled: true, verb }]) };
    }

    fn send(&self, len: u32) {
        self.post(Verb::Send { from: self.local(len), inline: false });
    }

    fn receive(&self, len: u32) {
        let chain = [Receive { id: 2, into: self.local(len) }];
        // SAFETY: as in `post`.
        unsafe { self.verbs.post_receive(ReceiveQueue::Own(self.qp), &chain) }.unwrap();
    }

    fn poll(&self) -> Vec<Status> {
        let mut batch = [Completion::default(); MAX_BATCH];
        // SAFETY: as in `post`.
        let count = unsafe { self.verbs.poll(self.cq, &mut batch) }.unwrap();
        batch[..count].iter().map(|completion| completion.status).collect()
    }

    fn open_window(&mut self, len: u32) -> Remote {
        let (window, key) = self.verbs.create_window(self.domain).unwrap();
        let (range, access) =
            (Remote { key, ..self.remote(len) }, Access { read: true, write: false });
        self.post(Verb::Bind { window, region: self.keys.region, range, access });
        range
    }
}

struct Pair {
    fabric: Arc<Mutex<Fabric>>,
    a: Side,
    b: Side,
}

fn pass(fabric: &Mutex<Fabric>, nanoseconds: u64) {
    let mut fabric = lock(fabric);
    let time = fabric.now + nanoseconds;
    fabric.run_until(time);
}

impl Pair {
    fn new(profile: Profile) -> Self {
        let fabric = Arc::new(Mutex::new(Fabric::new(Some(1))));
        let [(mut dialler, from), (mut listener, to)] = [0, 1].map(|host| {
            lock(&fabric).add_host();
            let address = lock(&fabric).add_device(host, profile);
            (Verbs::open(&fabric, host), address)
        });
        let address = listener.listen(SocketAddr::new(to, 0), None).unwrap().1;
        let endpoint = dialler.resolve_address(None, address).unwrap();
        dialler.resolve_route(endpoint, None).unwrap();
        let proposal = Proposal {
            reads: ReadDepths { outgoing: 1, incoming: 1 },
            retries: 6,
            ..Proposal::default()
        };
        let mut a = Side::new(dialler, from, endpoint);
        a.verbs.connect(endpoint, &proposal).unwrap();
        pass(&fabric, 2 * MILLISECOND);
        let Some(Event::Request { endpoint, .. }) = listener.next_event() else {
            panic!("no request")
        };
        let mut b = Side::new(listener, to, endpoint);
        b.verbs.accept(endpoint, &proposal).unwrap();
        pass(&fabric, 2 * MILLISECOND);
        while a.verbs.next_event().is_some() {}
        pass(&fabric, 2 * MILLISECOND);
        Self { fabric, a, b }
    }

    fn settle(&self) {
        pass(&self.fabric, MILLISECOND);
        assert_eq!(lock(&self.fabric).take_broken_rule(), None);
    }
}

#[track_caller]
fn breaks(profile: Profile, rule: &str, misdeed: impl FnOnce(&mut Pair)) {
    let mut pair = Pair::new(profile);
    pair.settle();
    misdeed(&mut pair);
    pass(&pair.fabric, MILLISECOND);
    let broken = lock(&pair.fabric).take_broken_rule().expect("a rule is broken");
    assert!(broken.contains(rule), "{broken}");
}

#[test]
fn queues_hold_exactly_what_was_asked_for() {
    breaks(Profile::Mlx5, "send queue of 4 overflowed", |pair| {
        (0..SEND_DEPTH).for_each(|_| pair.a.post(Verb::Marker));
        pair.settle();
        assert_eq!(pair.a.poll().len(), 4);
        (0..SEND_DEPTH).for_each(|_| pair.a.post(Verb::Marker));
        pair.settle();
        pair.a.post(Verb::Marker);
    });
    breaks(Profile::Mlx5, "overrun", |Pair { a, .. }| {
        (0..=CQ_SIZE).for_each(|_| a.receive(8));
        a.verbs.stop_qp(a.qp);
    });
}

#[test]
fn sends_are_checked() {
    breaks(Profile::Mlx5, "RNR", |Pair { a, .. }| a.send(8));
    breaks(Profile::Minimal, "max_msg_sz", |Pair { a, .. }| a.send((64 << 10) + 1));
    breaks(Profile::Iwarp, "must send first", |Pair { b, .. }| b.send(8));
    breaks(Profile::Minimal, "to inline", |Pair { a, .. }| {
        a.post(Verb::Send { from: a.local(49), inline: true });
    });
    breaks(Profile::Mlx5, "longer than its receive", |Pair { a, b, .. }| {
        b.receive(8);
        a.send(9);
    });
    breaks(Profile::Mlx5, "changed before it was sent", |Pair { a, b, .. }| {
        b.receive(8);
        a.send(8);
        a.span().write(0, b"x");
    });
}

#[test]
fn keys_rights_and_read_depths_are_checked() {
    let read =
        |Pair { a, b, .. }: &mut Pair| a.post(Verb::Read { from: b.remote(8), into: a.local(8) });
    breaks(Profile::Iwarp, "not remotely writable", read);
    breaks(Profile::Mlx5, "more READs", |pair| (0..2).for_each(|_| read(pair)));
    breaks(Profile::SoftRoce, "may be resent", |pair| {
        pair.a.post(Verb::Marker);
        read(pair);
    });
    breaks(Profile::Mlx5, "a key that", |pair| {
        pair.b.keys.remote_key = pair.b.keys.local_key;
        read(pair);
    });
    breaks(Profile::Mlx5, "remote WRITE", |Pair { a, b, .. }| {
        a.post(Verb::Write { from: a.local(8), into: b.remote(8) });
    });
}

#[test]
fn windows_are_checked() {
    let with_window = |rule, misdeed: fn(&mut Pair, Remote)| {
        breaks(Profile::Mlx5, rule, |pair| {
            let range = pair.b.open_window(8);
            pair.settle();
            misdeed(pair, range);
        });
    };
    with_window("left its window", |Pair { a, .. }, range| {
        a.post(Verb::Read { from: Remote { len: 9, ..range }, into: a.local(9) });
    });
    with_window("no window is open", |pair, range| {
        pair.b.post(Verb::Invalidate { key: range.key });
        pair.settle();
        pair.a.post(Verb::Read { from: range, into: pair.a.local(8) });
    });
    with_window("queue pair was destroyed", |Pair { b, .. }, _| b.verbs.destroy_qp(b.endpoint));
    with_window("deregistered", |Pair { b, .. }, _| b.verbs.deregister(b.keys.region));
}

#[test]
fn bytes_land_only_when_their_completion_is_polled() {
    let pair = Pair::new(Profile::Mlx5);
    let Pair { a, b, .. } = &pair;
    b.span().store(0, &7_u64);
    a.post(Verb::Read { from: b.remote(8), into: a.local(8) });
    pair.settle();
    assert_eq!(a.span().load::<u64>(0), 0);
    assert_eq!((a.poll(), a.span().load::<u64>(0)), (vec![Status::SUCCESS], 7));
}

#[test]
fn flushes_are_purged_kept_or_withheld() {
    use super::Flushes::{Kept, Purged, Withheld};
    for (flushes, destroys, found) in
        [(Purged, false, 1), (Purged, true, 0), (Kept, true, 1), (Withheld, false, 0)]
    {
        let mut pair = Pair::new(Profile::Mlx5);
        lock(&pair.fabric).inject(pair.a.address, Fault::Flushes(flushes));
        pair.a.receive(8);
        pair.a.verbs.stop_qp(pair.a.qp);
        pair.settle();
        if destroys {
            pair.a.verbs.destroy_qp(pair.a.endpoint);
        }
        assert_eq!(pair.a.poll(), vec![Status::FLUSHED; found], "{flushes:?}");
    }
}

#[test]
fn a_lost_link_is_retried_for_the_budget() {
    for (outage, status) in [(490, Status::SUCCESS), (510, Status::RETRIES_EXCEEDED)] {
        let pair = Pair::new(Profile::Mlx5);
        lock(&pair.fabric).inject(pair.b.address, Fault::LinkDown);
        pair.a.post(Verb::Marker);
        pass(&pair.fabric, outage * MILLISECOND);
        lock(&pair.fabric).inject(pair.b.address, Fault::LinkUp);
        pass(&pair.fabric, 10 * MILLISECOND);
        assert_eq!(pair.a.poll(), [status]);
    }
}
