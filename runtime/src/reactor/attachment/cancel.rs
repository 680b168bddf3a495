//! Ending operations early, for a cancel or a deadline.

use super::Attachment;
use super::connection::find;
use crate::error::ErrorKind;
use crate::layout::Opcode;
use crate::protocol::{Op, OpIndex, Seat, Stage};
use std::ops::Range;

impl Attachment {
    /// A `Cancel`, `CancelAllOn` or `Abandon`.
    pub(super) fn cancel(&mut self, index: OpIndex) -> Result<(), ErrorKind> {
        let Op { opcode, ring, argument, connection, .. } = self.ledger.ops[index];
        let (own_ring, all) = (self.ledger.ops.of_ring(ring.into()), self.ledger.ops.all());
        let count = match opcode {
            Opcode::Cancel => {
                self.abort_where(own_ring, |op| op.user_data == argument && op.opcode != opcode)
            }
            Opcode::CancelAllOn => {
                find(&mut self.seats, connection).ok_or(ErrorKind::UnknownConnection)?;
                self.abort_where(all, |op| op.connection == connection && op.is_transfer())
            }
            // Closing in good order needs no ring.
            _ => self.abort_where(own_ring, |op| {
                !matches!(op.opcode, Opcode::Abandon | Opcode::Close | Opcode::Shutdown)
            }),
        };
        self.ledger.ops.complete_with_value(index, count);
        Ok(())
    }

    pub(super) fn abort_where(&mut self, among: Range<OpIndex>, test: impl Fn(&Op) -> bool) -> u64 {
        let mut count = 0;
        for index in among {
            if self.ledger.ops[index].stage == Stage::Active && test(&self.ledger.ops[index]) {
                self.abort(index, ErrorKind::Cancelled);
                count += 1;
            }
        }
        count
    }

    /// Fails an active operation, and undoes what it began.
    pub(super) fn abort(&mut self, index: OpIndex, why: ErrorKind) {
        let op = &self.ledger.ops[index];
        let (handle, seat) = (op.connection, op.connection as Seat);
        match (op.opcode, find(&mut self.seats, handle)) {
            (_, Some(connection)) if op.is_transfer() => {
                let outcome = connection
                    .session
                    .as_mut()
                    .map(|session| session.abort(&mut self.ledger, index, why));
                self.start_grace(index);
                return outcome.and_then(Result::err).map_or((), |error| self.end(seat, error));
            }
            (Opcode::Listen, _) => return self.stop_listening(index, why),
            (Opcode::Receive, Some(connection)) => {
                connection.set_receiver(None);
                self.ledger.due.push(seat);
            }
            (Opcode::Receive, None) => {
                self.ledger.receiver = None;
                // Connections that waited to tell it of their end need not any more.
                self.ledger.application_is_ready();
            }
            (Opcode::Connect | Opcode::Accept | Opcode::Close, Some(connection)) => {
                connection.opener.take_if(|opener| *opener == index);
                connection.closer.take_if(|closer| *closer == index);
                self.cut(seat, ErrorKind::Closed);
            }
            (Opcode::Shutdown, _) => {
                self.shutdown = None;
                (0..self.seats.len()).for_each(|seat| self.cut(seat as Seat, ErrorKind::Closed));
            }
            _ => {}
        }
        self.ledger.ops.fail(index, why);
    }

    /// Gives an operation that is waiting on its peer the grace period.
    pub(super) fn start_grace(&mut self, index: OpIndex) {
        if self.ledger.ops[index].stage != Stage::Free {
            self.ledger.ops.set_deadline(index, self.clock.now() + self.ledger.grace);
        }
        let handle = self.ledger.ops[index].connection;
        if find(&mut self.seats, handle).is_some() {
            self.ledger.due.push(handle as Seat);
        }
    }
}
