//! Draining the submission queues.

use super::Attachment;
use super::connection::{Connection, find};
use super::links::with_wire;
use crate::error::ErrorKind;
use crate::layout::{Header, LOCAL_CONNECTION, Opcode, Submission};
use crate::link::setup::NewLink;
use crate::protocol::{OpIndex, Seat, Stage};

/// Entries taken from one ring in one turn, so that rings are served in turn.
pub(super) const BATCH: usize = 64;
const PLAIN_NOP: u64 = Submission::plain(Opcode::Nop);
const PLAIN_REAPED: u64 = Submission::plain(Opcode::Reaped);

impl Attachment {
    #[inline(always)]
    pub(super) fn drain_rings(&mut self, now: u64) -> bool {
        let (mut is_busy, mut nth) = (false, 0);
        while let Some(ring) = self.hot_rings.get(nth) {
            nth += 1;
            if self.rings[ring].submissions.is_ready() {
                self.drain_ring(ring, now);
                is_busy = true;
            }
        }
        is_busy
    }

    /// Always takes what is there: it is the application's `submit` that refuses.
    #[inline(always)]
    pub(super) fn drain_ring(&mut self, ring: usize, now: u64) {
        let mut budget = BATCH;
        while budget != 0
            && let Some(first) = self.rings[ring].submissions.first()
        {
            let left = match first & Submission::ALL_BUT_SLOT {
                PLAIN_NOP => self.finish_nops(ring, budget),
                PLAIN_REAPED => self.note_reaped(ring, budget),
                _ => self.send_express(ring, budget, now),
            };
            budget = if left < budget { left } else { self.submit(ring, budget, now) };
        }
        self.hot_rings.touch(ring, now);
    }

    /// This and the three below return what is left of the budget.
    #[inline(always)]
    fn finish_nops(&mut self, ring: usize, mut budget: usize) -> usize {
        let queue = &mut self.rings[ring].submissions;
        while budget != 0
            && let Some(first) = queue.first()
            && first & Submission::ALL_BUT_SLOT == PLAIN_NOP
            && queue.word(5) == 0
        {
            self.ledger.ops.finish_unrecorded(
                ring,
                (first >> 32) as u16,
                queue.word(1),
                queue.word(2),
            );
            queue.skip();
            budget -= 1;
        }
        budget
    }

    #[inline(never)]
    fn note_reaped(&mut self, ring: usize, budget: usize) -> usize {
        let queue = &mut self.rings[ring].submissions;
        let had_room = self.ledger.events_reaped(ring, queue.word(7));
        queue.skip();
        if !had_room {
            self.tell_of_listeners();
        }
        budget - 1
    }

    #[inline(always)]
    fn send_express(&mut self, ring: usize, budget: usize, now: u64) -> usize {
        let (queue, ledger) = (&mut self.rings[ring].submissions, &mut self.ledger);
        let handle = queue.word(2);
        let Some(Connection { session: Some(session), link: Some(link), .. }) =
            find(&mut self.seats, handle)
        else {
            return budget;
        };
        let left = with_wire!(link, self.nics, |wire| {
            session.send_express(ledger, wire, ring, queue, budget)
        });
        if left < budget {
            let is_quiet = session.is_quiet(ledger);
            match link {
                NewLink::Shm(link) if is_quiet => link.flush(),
                _ => ledger.due.push(handle as Seat),
            }
            if !matches!(link, NewLink::Verbs(_)) {
                self.heat_link(handle as Seat, now);
            }
        }
        left
    }

    /// Takes one entry of any kind.
    #[inline(never)]
    fn submit(&mut self, ring: usize, budget: usize, now: u64) -> usize {
        let (submissions, mut header) = (&mut self.rings[ring].submissions, Header::default());
        let Some(fields) = submissions.peek().filter(|_| !self.is_finished) else { return 0 };
        submissions.advance(&fields, &mut header);
        let entry = Submission::decode(&fields);
        let opcode = Opcode::from_number(entry.opcode).filter(|&opcode| opcode != Opcode::Reaped);
        let Some(index) =
            opcode.and_then(|opcode| self.ledger.admit(ring, opcode, &entry, &header))
        else {
            self.expel("an unknown opcode, or an entry for a slot that is not free");
            return 0;
        };
        let op = &self.ledger.ops[index];
        match op.opcode {
            _ if op.stage != Stage::Active => {}
            Opcode::Nop => self.ledger.ops.succeed(index),
            _ if op.is_transfer() => self.start_transfer(index, entry.connection, now),
            opcode => {
                if let Err(kind) = self.dispatch_control(index, opcode, entry.connection, now) {
                    self.ledger.ops.fail(index, kind);
                }
            }
        }
        if entry.timeout != 0 && self.ledger.ops[index].stage == Stage::Active {
            self.ledger.ops.set_deadline(index, self.clock.now().saturating_add(entry.timeout));
        }
        budget - 1
    }

    fn start_transfer(&mut self, index: OpIndex, handle: u64, now: u64) {
        let (seat, ledger) = (handle as Seat, &mut self.ledger);
        let Some(connection) = find(&mut self.seats, handle) else {
            return match handle {
                LOCAL_CONNECTION => ledger.run_locally(index),
                _ => ledger.ops.fail(index, ErrorKind::UnknownConnection),
            };
        };
        let (true, Some(session), Some(link)) =
            (connection.is_open(), &mut connection.session, &mut connection.link)
        else {
            return ledger.ops.fail(index, connection.unavailability());
        };
        ledger.due.push(seat);
        match with_wire!(link, self.nics, |wire| session.submit(ledger, wire, index)) {
            Ok(()) if matches!(link, NewLink::Verbs(_)) => {}
            Ok(()) => self.heat_link(seat, now),
            Err(error) => self.end(seat, error),
        }
    }

    fn dispatch_control(
        &mut self,
        index: OpIndex,
        opcode: Opcode,
        handle: u64,
        now: u64,
    ) -> Result<(), ErrorKind> {
        let argument = self.ledger.ops[index].argument;
        match opcode {
            Opcode::Listen | Opcode::Connect | Opcode::Shutdown if self.shutdown.is_some() => {
                Err(ErrorKind::Closed)
            }
            Opcode::Listen => self.listen(index),
            Opcode::Connect => self.connect(index, now),
            Opcode::Accept | Opcode::Reject => self.decide(index, handle),
            Opcode::Receive => self.receive(index, handle),
            Opcode::Close => self.close(index, handle),
            Opcode::Revoke => self.start_revoke(index, argument),
            Opcode::AddMemory => self.add_memory(index, argument),
            Opcode::RemoveMemory => self.remove_memory(index, argument),
            Opcode::Shutdown => {
                self.close_all(Some(index));
                Ok(())
            }
            _ => self.cancel(index),
        }
    }

    fn receive(&mut self, index: OpIndex, handle: u64) -> Result<(), ErrorKind> {
        let connection = match handle {
            0 => None,
            _ => Some(find(&mut self.seats, handle).ok_or(ErrorKind::UnknownConnection)?),
        };
        match connection {
            None if self.ledger.receiver.is_none() => self.ledger.receiver = Some(index),
            Some(connection) if connection.receiver.is_none() => {
                connection.set_receiver(Some(index))
            }
            _ => return Err(ErrorKind::InvalidInput),
        }
        self.ledger.application_is_ready();
        Ok(())
    }

    /// A region whose connection has gone is revoked already.
    fn start_revoke(&mut self, index: OpIndex, exposure: u64) -> Result<(), ErrorKind> {
        match self.ledger.exposure(exposure) {
            None => self.ledger.ops.succeed(index),
            Some(exposure) if self.ledger.await_exposure(exposure, index) => self.revoke(exposure),
            Some(_) => return Err(ErrorKind::InvalidInput),
        }
        Ok(())
    }

    pub(super) fn revoke(&mut self, exposure: OpIndex) {
        let handle = self.ledger.ops[exposure].connection;
        if handle == LOCAL_CONNECTION {
            return self.ledger.revoke_locally(exposure);
        }
        let connection = find(&mut self.seats, handle).filter(|connection| connection.is_open());
        if let Some(session) = connection.and_then(|connection| connection.session.as_mut()) {
            session.revoke(&mut self.ledger, exposure);
            self.start_grace(exposure);
        }
    }
}
