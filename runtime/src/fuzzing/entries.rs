//! Raw ring entries and releases against a real reactor, whose client connects to itself.
//!
//! Garbage costs the client its attachment, and nothing else does. A client that is still attached
//! gets one completion for each entry, and after a shutdown nothing is left.

use super::dice::Dice;
use super::slots::Slots;
use crate::config::{Bulk, Config};
use crate::host::{Admission, Bare};
use crate::layout::sqe_flags::{BODY_LIST, GROUP, RECEIPT, RECONNECT};
use crate::layout::{
    Extent, Header, Kind, LOCAL_CONNECTION, LONG_HEADER, Opcode, Producer, Release, ReleaseWriter,
    Sqe,
};
use crate::memory::{Mapping, Notifier, PAGE, POOL, Placement, Span};
use crate::sys::Clock;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

const MILLISECOND: u64 = 1_000_000;
const MAX_MESSAGE: usize = 40_000;
/// The slots that the input may fill; the harness ends with the next ones.
const SLOTS: usize = 60;
const TABLE: usize = PAGE;

struct Client {
    submissions: Producer,
    releases: ReleaseWriter,
    /// Of those two queues.
    notifiers: [Notifier; 2],
    slots: Slots,
    pool: Span,
    /// What completions have named.
    connections: Vec<u64>,
    requests: Vec<[u64; 3]>,
    /// The connection, the handle and the exposure.
    regions: Vec<[u64; 3]>,
    /// `Relaxed`: there is one thread.
    time: Arc<AtomicU64>,
    reactor: Bare,
    admission: Admission,
}

/// Plays one input.
pub fn run(input: &[u8]) {
    let dice = &mut Dice(input);
    let mut client = Client::attach(dice);
    if !dice.one_in(4) {
        client.connect_to_itself(dice.pick(&[RECONNECT, 0]));
    }
    while !dice.is_spent() {
        match dice.below(32) {
            0..=18 => client.improvise(dice),
            19..=24 => (0..=dice.below(4)).for_each(|_| _ = client.turn()),
            25..=27 => {
                let page = dice.take(&mut client.slots.buffers);
                if let Some(page) = page {
                    client.releases.push(Release::Buffer(page.into()));
                }
            }
            28 => client.releases.push(Release::Region(dice.pick(&client.regions)[2])),
            29 if dice.one_in(4) => {
                let (slot, ticket) = (dice.below(16) as u16, dice.below(3) as u32);
                client.releases.push(Release::Granted { ring: 0, slot, ticket, has_passed: false });
            }
            29 => client.pass(dice.pick(&[11_000, 300, 300, 20, 2])),
            30 => client.pool.store(TABLE + 8 * dice.below(6), &dice.word(&[4096, 1 << 56])),
            _ if dice.one_in(16) => return client.write_garbage(dice),
            _ => client.offer_memory(dice.below(3) as u8),
        }
    }
    client.shut_down();
}

impl Client {
    fn attach(dice: &mut Dice) -> Self {
        let config = Config {
            max_message: MAX_MESSAGE,
            max_connections: 4,
            max_rings: 1,
            ring_depth: 1,
            max_regions: 2,
            send_bytes: 2 * MAX_MESSAGE,
            receive_bytes: 2 * MAX_MESSAGE,
            small_buffers: dice.pick(&[2, 8]),
            bulk: dice.pick(&[Bulk::Fragments, Bulk::Auto]),
            ..Config::default()
        };
        let time = Arc::new(AtomicU64::new(1));
        let clock = Clock::simulated(&time);
        let (reactor, admission) = Bare::new(clock, config).expect("the client attaches");
        let segment = &admission.attached.segment;
        // SAFETY: the admission, which is kept, has the mapping.
        let pool = unsafe { admission.attached.pool.span(POOL) };
        pool.store(TABLE, &[8192_u64, 5000, 20_000, 0, 30_000, 9000]);
        Self {
            submissions: Producer::new(segment.ring(0).submissions),
            releases: segment.release_writer(),
            notifiers: [segment.ring(0).hint, segment.release_hint()]
                .map(|slot| Notifier::new(admission.attached.hints.clone(), slot)),
            slots: Slots::new(segment, 0),
            pool,
            connections: vec![LOCAL_CONNECTION],
            requests: Vec::new(),
            regions: Vec::new(),
            time,
            reactor,
            admission,
        }
    }

    fn connect_to_itself(&mut self, flags: u8) {
        for (opcode, flags) in [(Opcode::Receive, 0), (Opcode::Listen, 0), (Opcode::Connect, flags)]
        {
            self.submit(Sqe { flags, ..entry(opcode) }, &Header::default(), SLOTS);
        }
        self.settle();
        let connection = self.connections[1];
        self.submit(Sqe { connection, ..entry(Opcode::Accept) }, &Header::default(), SLOTS);
        self.settle();
        assert_eq!(self.reactor.client().map(|client| client.connections.len()), Some(2));
    }

    /// A plausible entry, as often as not with a field spoiled.
    fn improvise(&mut self, dice: &mut Dice) {
        use Opcode::*;
        let opcode = match dice.below(4) {
            0 => {
                Opcode::from_number(dice.below(64) as u8).filter(|&it| it != Reaped).unwrap_or(Nop)
            }
            _ => dice.pick(&[Accept, Revoke, FetchAdd, Expose, Write, Read, Send, Reply, Call]),
        };
        let mut entry = Sqe { connection: dice.pick(&self.connections), ..entry(opcode) };
        let mut header = Header::default();
        entry.timeout = dice.pick(&[u64::MAX, 100 * MILLISECOND, 1, 0, 0, 0]);
        let region = |dice: &mut Dice| dice.pick(&self.regions);
        match opcode {
            Reply | Fail | Refuse => {
                [entry.connection, entry.operand, entry.argument] = dice.pick(&self.requests)
            }
            Read | Write | CompareSwap | FetchAdd => entry.argument = region(dice)[1],
            Revoke => [entry.connection, _, entry.argument] = region(dice),
            Expose => entry.argument = 7,
            Cancel => entry.argument = dice.below(16) as u64,
            AddMemory | RemoveMemory | Alloc => entry.argument = dice.below(3) as u64,
            Send => entry.flags = dice.pick(&[RECEIPT, 0]),
            Listen => entry.flags = dice.pick(&[GROUP, 0]),
            Connect => entry.flags = dice.pick(&[RECONNECT, 0]),
            Receive if dice.one_in(2) => entry.connection = 0,
            Call if dice.one_in(4) => (entry.operand, entry.destination_len) = (50_000, 20_000),
            _ => {}
        }
        if matches!(opcode, Call | Reply | Send | Read | Write | Expose) {
            let len = dice.pick(&[MAX_MESSAGE + 1, MAX_MESSAGE, 8193, 8192, 48, 8, 0]);
            entry.body = Extent::new(dice.pick(&[1, POOL, POOL, POOL, POOL, POOL]), 8192, len);
            if len == 48 {
                (entry.body, entry.flags) =
                    (Extent::new(POOL, TABLE, len), entry.flags | BODY_LIST);
            }
        }
        let mut fields = entry.encode();
        match dice.below(24) {
            0 => header.len = dice.byte().into(),
            1 => fields[0] ^= 1 << dice.pick(&[24, 25, 26, 27, 28, 29, 30, 48, 49, 50, 51]),
            field @ 2..=7 => fields[field] = dice.word(&[fields[field], self.pool.len() as u64]),
            _ => {}
        }
        self.submit(Sqe::decode(&fields), &header, SLOTS);
    }

    fn submit(&mut self, mut entry: Sqe, header: &Header, slots: usize) {
        let names_address = [Opcode::Listen, Opcode::Connect].contains(&entry.opcode);
        if names_address {
            // The input must never choose an address, so nothing may run between this write and
            // the reactor's reading of it.
            self.settle();
            let thread = rustix::thread::gettid().as_raw_nonzero();
            let address = format!("shm://fuzz-{thread}");
            self.pool.write(0, address.as_bytes());
            let len = if entry.body == Extent::default() { address.len() } else { 0 };
            (entry.body, entry.flags) = (Extent::new(POOL, 0, len), entry.flags & !BODY_LIST);
        }
        let Some(slot) = self.slots.take(0..slots) else { return };
        self.submissions.push(Sqe { slot, user_data: slot.into(), ..entry }.encode(), header);
        if names_address {
            self.turn();
        }
    }

    fn offer_memory(&mut self, id: u8) {
        let (memory, _) = Mapping::create("verbring-fuzz", 64 << 10, Placement::default()).unwrap();
        self.admission.port.hold_offer(id, Arc::new(memory));
    }

    /// Returns whether anything moved.
    fn turn(&mut self) -> bool {
        // Sockets are looked at only as time passes.
        self.time.fetch_add(MILLISECOND / 10, Relaxed);
        // The reactor never sleeps, and looks at each queue once as it takes the client on.
        self.notifiers.iter().for_each(|notifier| _ = notifier.notify());
        let moved = self.reactor.turn();
        while let Some((report, _)) = self.slots.reap() {
            let named = [report.connection, report.session, report.value];
            match report.kind {
                Kind::Incoming | Kind::Connected => self.connections.push(report.connection),
                Kind::Request => self.requests.push(named),
                Kind::Exposed => self.regions.push([named[0], named[2], named[1]]),
                _ => {}
            }
        }
        if self.slots.events >= 64 {
            let argument = std::mem::take(&mut self.slots.events) as u64;
            let reaped = Sqe { argument, ..entry(Opcode::Reaped) };
            self.submissions.push(reaped.encode(), &Header::default());
        }
        moved
    }

    /// A handshake takes several steps of the control plane, which the reactor does not see.
    fn settle(&mut self) {
        let mut quiet = 0;
        let mut turns = (0..100_000).map(|_| {
            quiet = if self.turn() { 0 } else { quiet + 1 };
            quiet
        });
        assert!(turns.any(|quiet| quiet == 6), "the reactor never comes to rest");
    }

    fn pass(&mut self, milliseconds: u64) {
        self.time.fetch_add(milliseconds * MILLISECOND, Relaxed);
        self.turn();
    }

    fn write_garbage(mut self, dice: &mut Dice) {
        self.settle();
        assert!(self.reactor.client().is_some(), "detached without cause");
        let garbage = match dice.below(3) {
            0 => {
                let is_unknown = |&code: &u8| Opcode::from_number(code & !LONG_HEADER).is_none();
                let opcode = Some(dice.byte()).filter(is_unknown).unwrap_or(0);
                [u64::from(opcode) << 16, 0, 0, 0, 0, 0, 0, 0]
            }
            1 => {
                let beyond = self.slots.states.len() + usize::from(dice.byte());
                Sqe { slot: beyond as u16, ..entry(Opcode::Cancel) }.encode()
            }
            _ => {
                let held: Vec<u64> = self.slots.buffers.iter().map(|&page| page.into()).collect();
                // Twice, in case it is one that the client has.
                let page = (dice.word(&held) >> 2).max(1);
                (0..2).for_each(|_| self.releases.push(Release::Buffer(page)));
                Sqe { argument: 0, ..entry(Opcode::Reaped) }.encode()
            }
        };
        self.submissions.push(garbage, &Header::default());
        self.settle();
        assert!(self.reactor.client().is_none() && self.admission.attached.segment.is_stopped());
    }

    fn shut_down(mut self) {
        let slots = self.slots.states.len();
        // A shutdown that the input began may have to run out of time first.
        for opcode in [Opcode::Abandon, Opcode::Nop, Opcode::Shutdown, Opcode::Nop] {
            self.submit(entry(opcode), &Header::default(), slots);
            self.settle();
            for [.., exposure] in std::mem::take(&mut self.regions) {
                self.releases.push(Release::Region(exposure));
            }
            for page in std::mem::take(&mut self.slots.buffers) {
                self.releases.push(Release::Buffer(page.into()));
            }
            self.pass(11_000);
            self.settle();
        }
        let left = self.reactor.client().expect("detached without cause");
        assert_eq!(self.slots.taken(), [0; 0], "operations never completed");
        assert_eq!((left.in_flight, left.receive_in_use, left.connections), (0, 0, Vec::new()));
    }
}

fn entry(opcode: Opcode) -> Sqe {
    Sqe { opcode, ..Sqe::default() }
}
