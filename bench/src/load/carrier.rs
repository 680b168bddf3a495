//! A case's payloads on their way between a [`Store`] and the ring.

use super::workload::{Targets, Ticket, Verdict, Workload};
use crate::case::{Case, Operation, needs_body};
use crate::hello::{payload, reply_len};
use crate::store::Store;
use crate::touch;
use std::mem::take;
use verbring::{Buffers, Client, Completion, Event, LONGEST_HEADER, Op, Result, Ring};

/// Set in the `user_data` of a place, beside its call's slot.
pub(super) const PLACE: u64 = 1 << 16;

pub(super) struct Carrier<'a> {
    targets: Targets<'a>,
    case: &'a Case,
    store: Store,
    /// By slot: where the reply is to be placed, and then where it lies.
    rooms: Vec<Buffers>,
}

impl<'a> Carrier<'a> {
    pub(super) fn new(targets: Targets<'a>, case: &'a Case, client: &Client) -> Self {
        let rooms = std::iter::repeat_with(Buffers::default).take(case.depth).collect();
        Self { targets, case, store: Store::new(client), rooms }
    }

    pub(super) fn body(&mut self, write: impl FnOnce(&mut [u8])) -> Result<Buffers> {
        self.store.body(self.case.body, self.case.size, false, write)
    }

    pub(super) fn push_message(
        &mut self,
        ring: &mut Ring,
        ticket: Ticket,
        header: &[u8],
        body: Buffers,
    ) -> Result<()> {
        let mut message = self.targets.message(self.case.op, ticket).header(header).body(body);
        if self.case.place && self.case.op == Operation::Call {
            let (room, len) = (&mut self.rooms[usize::from(ticket.slot)], reply_len(self.case));
            // Now, so that an offer never finds the pool full.
            if room.is_empty() && needs_body(len, self.case.header) {
                *room = self.store.room(self.case.body, len)?;
            }
            message = message.placing();
        }
        self.targets.push(ring, ticket, message)
    }

    /// Returns whether `end` is the operation's last. If so, it has what was placed as its destination.
    pub(super) fn follow(
        &mut self,
        ring: &mut Ring,
        ticket: Ticket,
        end: &mut Completion,
    ) -> Result<bool> {
        let room = &mut self.rooms[usize::from(ticket.slot)];
        match end.result {
            Ok(Event::Offer(offer)) => {
                ring.submit(Op::place(offer, take(room)).user_data(end.user_data | PLACE))?
            }
            // If it has failed, so has its call.
            _ if end.user_data & PLACE != 0 => *room = take(&mut end.destination),
            Ok(Event::Reply(len @ 1..)) if end.body.is_none() && len == room.len() => {
                end.destination = take(room)
            }
            _ => {}
        }
        Ok(!end.more && end.user_data & PLACE == 0)
    }

    /// Has `read` look at the payload that came.
    pub(super) fn read<T>(&mut self, end: &Completion, read: impl FnOnce(&[u8]) -> T) -> T {
        self.store.read(self.case.body, payload(end, self.case.header > 0), read)
    }

    pub(super) fn recycle(&mut self, end: &mut Completion) {
        for buffers in [&mut end.sent, &mut end.destination] {
            self.store.recycle(self.case.body, take(buffers));
        }
    }
}

/// With payloads that nobody checks.
impl Workload for Carrier<'_> {
    fn start(&mut self, ring: &mut Ring, ticket: Ticket) -> Result<()> {
        let case = self.case;
        let write = |payload: &mut [u8]| {
            if !case.untouched {
                touch::write(payload, ticket.number);
            }
        };
        let (transfer, buffers): (fn(_, _, _, Buffers) -> _, _) = match case.op {
            Operation::Read => (Op::read, self.store.room(case.body, case.size)?),
            Operation::Write => (Op::write, self.body(write)?),
            _ => {
                let mut header = [0; LONGEST_HEADER];
                let len = if case.sends_body() { case.header } else { case.header + case.size };
                write(&mut header[..len]);
                let body = if case.sends_body() { self.body(write)? } else { Buffers::None };
                return self.push_message(ring, ticket, &header[..len], body);
            }
        };
        let (connection, region) = self.targets.region(ticket);
        self.targets.push(ring, ticket, transfer(connection, region, 0, buffers))
    }

    fn finish(&mut self, ring: &mut Ring, ticket: Ticket, end: &mut Completion) -> Result<Verdict> {
        if !self.follow(ring, ticket, end)? {
            return Ok(Verdict::Pending);
        }
        if !self.case.untouched {
            touch::read(&end.header[..self.case.header.min(end.header.len())]);
            self.read(end, touch::read);
        }
        self.recycle(end);
        Verdict::of(end)
    }
}
