//! One side's application: it makes operations whose bytes can be checked, checks them, and
//! overwrites each buffer the moment that it is handed back.

use crate::fuzzing::dice::{Dice, NOISE, starts};
use crate::fuzzing::slots::Slots;
use crate::layout::cqe_flags::{BODY, MORE, OUTCOME_UNKNOWN};
use crate::layout::sqe_flags::{BODY_LIST, DESTINATION_LIST, RECEIPT};
use crate::layout::{Cqe, Extent, Header, Kind, Opcode, Segment, Sqe};
use crate::memory::{PAGE, POOL, Span};
use std::collections::BTreeSet;

pub(super) const MAX_MESSAGE: usize = 280_000;
const SIZES: [usize; 16] =
    [MAX_MESSAGE, 40_000, 20_001, 20_001, 8193, 8193, 8193, 8192, 4096, 4096, 100, 100, 8, 1, 0, 0];

/// Each of these slots has a body and a destination of its own, each followed by a table.
pub(super) const SLOTS: usize = 40;
const AREA: usize = 288 << 10;
pub(super) const SEND_BYTES: usize = 2 * SLOTS * AREA + MAX_MESSAGE;

static POISON: [u8; MAX_MESSAGE] = [0xee; MAX_MESSAGE];

/// What both applications know.
#[derive(Default)]
pub(super) struct Truth {
    /// Once a frame is forged, bytes and errors can be anything.
    pub has_lied: bool,
    last_serial: u64,
    delivered: BTreeSet<u64>,
    not_sent: BTreeSet<u64>,
    /// By the side that exposed them: the handle and the size.
    regions: [Vec<(u64, usize)>; 2],
}

impl Truth {
    pub(super) fn next_serial(&mut self) -> u64 {
        self.last_serial += 1;
        self.last_serial
    }
}

#[derive(Clone, Copy, Default)]
struct Plan {
    opcode: Opcode,
    serial: u64,
    /// What a reply answers.
    request: u64,
    /// Where in the noise the body starts.
    start: usize,
    /// Of the body, and of the destination.
    lens: [usize; 2],
}

pub(super) struct Application {
    pub slots: Slots,
    pub requests: Vec<u64>,
    /// No slot from this one on has had a plan.
    pub planned: u16,
    side: usize,
    pub pool: Span,
    plans: [Plan; SLOTS],
    last_one_way: u64,
}

impl Application {
    pub(super) fn new(side: usize, segment: &Segment, pool: Span) -> Self {
        let (slots, plans) = (Slots::new(segment, 0), [Plan::default(); SLOTS]);
        Self { slots, requests: Vec::new(), planned: 0, side, pool, plans, last_one_way: 0 }
    }

    fn area(&self, slot: u16, which: usize) -> Span {
        let len = self.plans[usize::from(slot)].lens[which];
        self.pool.cut((2 * usize::from(slot) + which) * AREA, len)
    }

    /// Names an area whole, or as a list of `parts`.
    fn describe(&self, slot: u16, which: usize, parts: usize) -> Extent {
        let (start, len) = ((2 * usize::from(slot) + which) * AREA, self.area(slot, which).len());
        if parts == 1 {
            return Extent::new(POOL, start, len);
        }
        let (table, edge) = (start + AREA - PAGE, |part: usize| len * part / parts);
        for part in 0..parts {
            let row = [start + edge(part), edge(part + 1) - edge(part)].map(|word| word as u64);
            self.pool.store(table + part * Extent::SIZE, &row);
        }
        Extent::new(POOL, table, parts * Extent::SIZE)
    }

    /// Leaves the connection, and a reply's session, to the caller.
    pub(super) fn plan(&mut self, dice: &mut Dice, truth: &mut Truth) -> Option<(Sqe, Header)> {
        use Opcode::{Call, CompareSwap, Expose, FetchAdd, Read, Reply, Send, Write};
        let opcode = dice.pick(&[
            CompareSwap,
            FetchAdd,
            Write,
            Read,
            Expose,
            Send,
            Send,
            Reply,
            Reply,
            Call,
            Call,
        ]);
        if opcode == Reply && self.requests.is_empty() {
            return None;
        }
        let slot = self.slots.take(0..SLOTS)?;
        self.check_poison(slot);
        self.planned = self.planned.max(slot + 1);
        let mut entry = Sqe { opcode, slot, ..Sqe::default() };
        let (mut len, shape) = (dice.pick(&SIZES), usize::from(dice.byte()));
        let (mut start, mut header, mut destination) = (shape, Header::default(), 0);
        let parts = [1, 1, 3, 9][shape % 4];
        let serial = truth.next_serial();
        match opcode {
            Call | Reply | Send => {
                header = Header::from_words(&[serial, start as u64, len as u64]);
                match (opcode, shape / 4 % 2 == 1) {
                    (Reply, _) => entry.argument = dice.take(&mut self.requests)?,
                    (Send, true) => entry.flags = RECEIPT,
                    (Call, true) => destination = dice.pick(&SIZES),
                    _ => {}
                }
            }
            Expose => (start, entry.argument) = (0, [7, 7, 7, 7, 1, 2, 4, 0][shape % 8]),
            _ => {
                let (handle, size) = dice.pick(&truth.regions[1 - self.side]);
                (entry.argument, entry.operand) = (handle, start as u64);
                len = if shape < 224 { len.min(size.saturating_sub(start)) } else { len };
                if matches!(opcode, CompareSwap | FetchAdd) {
                    // Operands that change nothing.
                    (len, header) = (0, Header::from_words(&[0, 0]));
                }
            }
        }
        let lens = [len, destination];
        self.plans[usize::from(slot)] =
            Plan { opcode, serial, request: entry.argument, start, lens };
        self.area(slot, 0)
            .write(0, if opcode == Read { &POISON[..len] } else { &NOISE[start..][..len] });
        let is_list = parts > 1 && len != 0 && opcode != Expose;
        entry.body = self.describe(slot, 0, if is_list { parts } else { 1 });
        entry.flags |= if is_list { BODY_LIST } else { 0 };
        if destination != 0 {
            Extent { place: entry.operand, len: entry.destination_len } =
                self.describe(slot, 1, parts);
            entry.flags |= if parts > 1 { DESTINATION_LIST } else { 0 };
        }
        Some((entry, header))
    }

    /// Returns whether there was anything.
    pub(super) fn reap(&mut self, truth: &mut Truth) -> bool {
        let mut found = false;
        while let Some((report, header)) = self.slots.reap() {
            found = true;
            let plan = self.plans.get(usize::from(report.slot)).copied();
            match (report.kind, plan) {
                (Kind::Request, _) => self.requests.push(report.value),
                (Kind::Failed, Some(plan)) if plan.opcode == Opcode::Reply => {
                    self.requests.push(plan.request);
                }
                (Kind::Exposed, Some(plan)) => {
                    truth.regions[self.side].push((report.value, plan.lens[0]))
                }
                _ => {}
            }
            if !truth.has_lied {
                self.check(&report, &header, plan.unwrap_or_default(), truth);
            }
            if plan.is_some() && report.flags & MORE == 0 && self.slots.is_free(report.slot) {
                for area in [0, 1].map(|which| self.area(report.slot, which)) {
                    area.write(0, &POISON[..area.len()]);
                }
            }
        }
        found
    }

    fn check(&mut self, report: &Cqe, header: &Header, plan: Plan, truth: &mut Truth) {
        let holds = |span: Span, start: usize| starts(span, &NOISE[start..]);
        match (report.kind, plan.opcode) {
            (Kind::Request | Kind::Message | Kind::Reply, _) => {
                let [serial, start, len, ..] = header.words;
                assert_eq!((header.len, u64::from(report.len)), (24, len));
                let body = match report.flags & BODY {
                    0 if len != 0 => self.area(report.slot, 1).cut(0, len as usize),
                    _ => self.pool.cut(report.page as usize * PAGE, len as usize),
                };
                assert!(holds(body, start as usize), "wrong bytes in {report:?}");
                assert!(truth.delivered.insert(serial), "a message came twice");
                assert!(!truth.not_sent.contains(&serial), "what was not sent has arrived");
                if report.kind == Kind::Message {
                    assert!(self.last_one_way < serial, "one-way messages out of order");
                    self.last_one_way = serial;
                }
            }
            (Kind::Failed, _) if report.flags & OUTCOME_UNKNOWN == 0 => {
                assert!(!truth.delivered.contains(&plan.serial), "what arrived counts as not sent");
                truth.not_sent.insert(plan.serial);
            }
            (Kind::Value, _) => assert_eq!(report.value.to_le_bytes(), NOISE[plan.start..][..8]),
            (Kind::Done, Opcode::Read) | (Kind::Released, Opcode::Expose) => {
                assert!(holds(self.area(report.slot, 0), plan.start), "wrong bytes in a region");
            }
            _ => {}
        }
    }

    /// Not even a liar may write a buffer that was handed back.
    pub(super) fn check_poison(&self, slot: u16) {
        for area in [0, 1].map(|which| self.area(slot, which)) {
            assert!(starts(area, &POISON), "a late byte landed");
        }
    }
}
