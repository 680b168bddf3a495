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
        let (mut header, mut exact_now) = (Header::default(), None);
        for _ in 0..BATCH {
            let submissions = &mut self.rings[ring].submissions;
            let Some(fields) = submissions.peek() else { break };
            submissions.advance(&fields, &mut header);
            let entry = Submission::decode(&fields);
            let Some(opcode) = Opcode::from_number(entry.opcode) else {
                return self.expel("an unknown opcode");
            };
            if opcode == Opcode::Reaped {
                self.ledger.events_reaped(ring, entry.argument);
                self.tell_of_listeners();
                continue;
            }
            let Some(index) = self.ledger.admit(ring, opcode, &entry, &header) else {
                return self.expel("an entry for a slot that is not free");
            };
            if self.ledger.ops[index].stage == Stage::Active {
                self.dispatch(index, opcode, entry.connection, now);
            }
            // The clock is read after the message has left, and only if it is needed.
            if entry.timeout != 0 && matches!(self.ledger.ops[index].stage, Stage::Active) {
                let start = *exact_now.get_or_insert_with(|| self.clock.now());
                self.ledger.ops.set_deadline(index, start.saturating_add(entry.timeout));
            }
        }
    }

    #[inline(always)]
    fn dispatch(&mut self, index: OpIndex, opcode: Opcode, handle: u64, now: u64) {
        match opcode {
            Opcode::Nop => self.ledger.ops.succeed(index),
            _ if self.ledger.ops[index].is_transfer() => self.start_transfer(index, handle, now),
            _ => {
                if let Err(kind) = self.dispatch_control(index, opcode, handle, now) {
                    self.ledger.ops.fail(index, kind);
                }
            }
        }
    }

    #[inline(always)]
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

    #[inline(never)]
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
