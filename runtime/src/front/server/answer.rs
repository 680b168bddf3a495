//! A handler's reply, on its way to the ring.

use super::relay_shares::RelayCharge;
use super::running::Running;
use crate::front::reply_shares::Leaving;
use crate::{Buffers, Error, ErrorKind, Op, Request, Result};
use std::mem;

pub(super) struct Answer {
    pub request: Request,
    pub header: Box<[u8]>,
    pub body: Buffers,
    /// The least that it is sent at. A copy does not show what its original had to wait for.
    pub level: u8,
    /// For what it has of the send arena.
    pub charge: Option<Leaving>,
}

impl Answer {
    /// If that fails, its caller hears.
    pub(super) fn send(mut self, running: &Running, relayed: Option<RelayCharge>) {
        if let Err(why) = self.try_send(running, relayed) {
            self.give_up(running, &why);
        }
    }

    /// Fails, and keeps its body, only if that is worth another try.
    pub(super) fn try_send(
        &mut self,
        running: &Running,
        relayed: Option<RelayCharge>,
    ) -> Result<()> {
        let reply = Op::reply(self.request)
            .header(&self.header)
            .body(mem::take(&mut self.body))
            .bounded(self.level, 0);
        let charges = match (self.charge.take(), relayed) {
            (None, None) => None,
            charges => Some(Box::new(charges) as Box<dyn Send>),
        };
        let Err(refused) = running.dispatcher.reply(reply, charges) else { return Ok(()) };
        if refused.error.kind() == ErrorKind::Exhausted {
            self.body = refused.sent;
            return Err(refused.error);
        }
        // The ring tells the caller itself.
        running.warn(format_args!("a reply failed: {refused}"));
        running.note_refusal(&refused);
        Ok(())
    }

    pub(super) fn give_up(self, running: &Running, why: &Error) {
        running.warn(format_args!("a reply failed: {why}"));
        running.fail(self.request, &why.to_string());
    }
}
