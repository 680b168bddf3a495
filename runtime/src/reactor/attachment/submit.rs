//! Draining the submission queues.

use super::Attachment;
use super::connection::find;
use super::links::with_wire;
use crate::error::ErrorKind;
use crate::layout::{Header, LOCAL_CONNECTION, Opcode, Submission};
use crate::link::setup::NewLink;
use crate::protocol::{OpIndex, Seat, Stage};

/// Entries taken from one ring in one turn, so that rings are served in turn.
const BATCH: usize = 64;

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
    #[inline(never)]
    pub(super) fn drain_ring(&mut self, ring: usize, now: u64) {
        self.hot_rings.touch(ring, now);
        let mut exact_now = None;
        for _ in 0..BATCH {
            let Some(first) = self.rings[ring].submissions.first() else { break };
            let timeout = self.rings[ring].submissions.word(3);
            let slot = if self.submit_express(ring, first, now) {
                self.rings[ring].submissions.skip();
                Some((first >> 32) as u16).filter(|_| (first >> 16) as u8 == Opcode::Call as u8)
            } else if self.is_finished {
                break;
            } else {
                self.submit(ring, now)
            };
            // The clock is read after the message has left, and only if it is needed.
            if let Some(slot) = slot.filter(|_| timeout != 0) {
                let start = *exact_now.get_or_insert_with(|| self.clock.now());
                let index = self.ledger.ops.of_ring(ring).start + u32::from(slot);
                self.ledger.ops.set_deadline(index, start.saturating_add(timeout));
            }
        }
    }

    /// Takes a ring's next entry, and returns its slot if the operation goes on.
    #[inline(never)]
    fn submit(&mut self, ring: usize, now: u64) -> Option<u16> {
        let (submissions, mut header) = (&mut self.rings[ring].submissions, Header::default());
        let fields = submissions.peek()?;
        submissions.advance(&fields, &mut header);
        let entry = Submission::decode(&fields);
        let opcode = Opcode::from_number(entry.opcode);
        if opcode == Some(Opcode::Reaped) {
            self.ledger.events_reaped(ring, entry.argument);
            self.tell_of_listeners();
            return None;
        }
        let Some(index) =
            opcode.and_then(|opcode| self.ledger.admit(ring, opcode, &entry, &header))
        else {
            self.expel("an unknown opcode, or an entry for a slot that is not free");
            return None;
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
        (self.ledger.ops[index].stage == Stage::Active).then_some(entry.slot)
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
