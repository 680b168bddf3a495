//! A handler's reply, on its way to the ring.

use super::relay_shares::RelayCharge;
use super::running::Running;
use crate::front::reply_shares::{Caller, Leaving};
use crate::wire::MAX_SMALL;
use crate::{Buffers, Error, ErrorKind, Op, Request, Result};
use std::mem;

pub(super) struct Answer {
    request: Request,
    header: Box<[u8]>,
    pub body: Buffers,
    /// The least that it is sent at. A copy does not show what its original had to wait for.
    pub level: u8,
    /// For what it has of the send arena.
    charge: Option<Leaving>,
}

impl Answer {
    pub(super) fn new(
        request: Request,
        header: Box<[u8]>,
        body: Buffers,
        charge: Option<Leaving>,
    ) -> Self {
        Self { request, header, body, level: 0, charge }
    }

    /// Sends it, or leaves it to the server's [`Relay`](super::relay::Relay) if it has to wait for room.
    pub(super) fn hand_in(mut self, running: &Running, caller: Caller) {
        let (pool, shares) = (running.dispatcher.client.pool(), &running.relay_shares);
        let buffers = pool.received_replies(&self.body);
        self.level = buffers.iter().map(|it| it.level).max().unwrap_or(0);
        let is_counted = buffers.iter().any(|it| it.len > MAX_SMALL)
            || (pool.must_copy(&self.body) && self.body.len() > MAX_SMALL);
        let charge = is_counted.then(|| shares.offer(&self, caller, &buffers));
        if !matches!(charge, Some(None)) && self.try_send(running, charge.flatten()).is_ok() {
            return;
        }
        if let Some(answer) = shares.defer(self, caller, buffers) {
            answer.send(running);
        }
    }

    /// For when it cannot wait. If it fails, its caller hears.
    pub(super) fn send(mut self, running: &Running) {
        if let Err(why) = self.try_send(running, None) {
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
