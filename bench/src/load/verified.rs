//! The operations of a case under `--verify`. Each has a pattern of its own.

use super::workload::{Targets, Ticket, Verdict, Workload};
use crate::case::{Case, Operation, READ_STARTS, WORD};
use crate::hello::{payload, reply_len};
use crate::pattern::{self, scramble};
use verbring::{Buf, Completion, Event, MAX_HEADER, Op, Result, Ring};

pub(super) struct Verified<'a> {
    targets: Targets<'a>,
    case: &'a Case,
    /// What the case's operations are numbered from.
    first: u64,
    /// For atomics: what each slot's word on each connection holds.
    words: Vec<u64>,
    /// For one-way messages: how many each connection has carried.
    sent: Vec<u64>,
    /// For reads: what the region of `region_turn`'s connection holds.
    region: Vec<u8>,
    region_turn: Option<u16>,
}

impl<'a> Verified<'a> {
    pub(super) fn new(targets: Targets<'a>, case: &'a Case, first: u64) -> Self {
        let is_atomic = matches!(case.op, Operation::Cas | Operation::Fadd);
        let words = vec![0; if is_atomic { case.connections * case.depth } else { 0 }];
        let region = vec![0; if case.op == Operation::Read { case.region_size() } else { 0 }];
        let sent = vec![0; case.connections];
        Self { targets, case, first, words, sent, region, region_turn: None }
    }

    fn seed(&self, ticket: Ticket) -> u64 {
        scramble(self.first + ticket.number)
    }

    fn body(&self, ring: &Ring, ticket: Ticket) -> Result<Buf> {
        let mut body = ring.pool().alloc(self.case.size)?;
        pattern::fill(&mut body, self.seed(ticket));
        Ok(body)
    }

    fn offset(&self, ticket: Ticket) -> u64 {
        match self.case.op {
            Operation::Read => ticket.number % READ_STARTS as u64 * WORD as u64,
            _ => u64::from(ticket.slot) * self.case.size as u64,
        }
    }

    fn word(&mut self, ticket: Ticket) -> &mut u64 {
        &mut self.words[usize::from(ticket.turn) * self.case.depth + usize::from(ticket.slot)]
    }

    fn start_one_sided(&mut self, ring: &mut Ring, ticket: Ticket) -> Result<()> {
        let (connection, region) = self.targets.region(ticket);
        let (offset, seed) = (self.offset(ticket), self.seed(ticket));
        let op = match self.case.op {
            // The pattern stands in for whatever a read might fail to overwrite.
            Operation::Read => Op::read(connection, region, offset, self.body(ring, ticket)?),
            Operation::Write => Op::write(connection, region, offset, self.body(ring, ticket)?),
            Operation::Cas => {
                Op::compare_swap(connection, region, offset, *self.word(ticket), seed)
            }
            _ => Op::fetch_add(connection, region, offset, seed),
        };
        self.targets.push(ring, ticket, op)
    }

    fn start_message(&self, ring: &mut Ring, ticket: Ticket) -> Result<()> {
        let message = self.targets.message(self.case.op, ticket);
        let mut header = [0; MAX_HEADER];
        let (len, seed) = match self.case.sends_body() || self.case.header > 0 {
            true => (self.case.header, !self.seed(ticket)),
            false => (self.case.size, self.seed(ticket)),
        };
        pattern::fill(&mut header[..len], seed);
        let body = self.case.sends_body().then(|| self.body(ring, ticket)).transpose()?;
        self.targets.push(ring, ticket, message.header(&header[..len]).body(body))
    }

    fn is_right_reply(&self, ticket: Ticket, end: &Completion) -> bool {
        let header = self.case.header;
        if header > 0 && !pattern::matches(&end.header, header, !self.seed(ticket)) {
            return false;
        }
        let reply = payload(end, header > 0);
        let request_start = &self.seed(ticket).to_le_bytes()[..self.case.size.min(WORD)];
        pattern::matches(reply, reply_len(self.case), pattern::reply_seed(request_start))
    }

    fn is_right_read(&mut self, ticket: Ticket, read: &[u8]) -> bool {
        if self.region_turn.replace(ticket.turn) != Some(ticket.turn) {
            pattern::fill(&mut self.region, !scramble(self.first + u64::from(ticket.turn)));
        }
        read == &self.region[self.offset(ticket) as usize..][..self.case.size]
    }

    fn is_right_word(&mut self, ticket: Ticket, found: u64) -> bool {
        let seed = self.seed(ticket);
        let next = if self.case.op == Operation::Cas { seed } else { found.wrapping_add(seed) };
        std::mem::replace(self.word(ticket), next) == found
    }

    fn read_back(&self, ring: &mut Ring, ticket: Ticket, mut written: Buf) -> Result<Verdict> {
        let (connection, region) = self.targets.region(ticket);
        pattern::fill(&mut written, !self.seed(ticket));
        let read = Op::read(connection, region, self.offset(ticket), written);
        self.targets.push(ring, ticket, read).map(|()| Verdict::Pending)
    }
}

impl Workload for Verified<'_> {
    fn start(&mut self, ring: &mut Ring, ticket: Ticket) -> Result<()> {
        match self.case.op {
            Operation::Call => self.start_message(ring, ticket),
            Operation::Send => {
                // The server expects the numbers that they would have if sent in turn.
                let turn = usize::from(ticket.turn);
                let number = self.sent[turn] * self.case.connections as u64 + turn as u64;
                self.start_message(ring, Ticket { number, ..ticket })?;
                self.sent[turn] += 1;
                Ok(())
            }
            _ => self.start_one_sided(ring, ticket),
        }
    }

    fn finish(&mut self, ring: &mut Ring, ticket: Ticket, end: &mut Completion) -> Result<Verdict> {
        let event = std::mem::replace(&mut end.result, Ok(Event::Done))?;
        let read = std::mem::take(&mut end.destination).into_buf();
        let is_right = match (self.case.op, event, read) {
            (Operation::Call, Event::Reply(_), _) => self.is_right_reply(ticket, end),
            // The server checks these, and is asked at the end.
            (Operation::Send, Event::Done, _) => true,
            (Operation::Read, Event::Done, Some(read)) => self.is_right_read(ticket, &read),
            (Operation::Write, Event::Done, Some(read)) => {
                pattern::matches(&read, self.case.size, self.seed(ticket))
            }
            (Operation::Write, Event::Done, None) => match std::mem::take(&mut end.sent).into_buf()
            {
                Some(written) => return self.read_back(ring, ticket, written),
                None => false,
            },
            (Operation::Cas | Operation::Fadd, Event::Value(found), _) => {
                self.is_right_word(ticket, found)
            }
            _ => false,
        };
        Ok(if is_right { Verdict::Right } else { Verdict::Wrong })
    }
}
