//! Calls that will get no reply, and whose callers have yet to hear of it. Each has outlived the
//! operation that should have answered it, so they wait in a table of the client's.

use super::frame::FrameKind;
use super::list::{Links, List};
use super::ops::{OpIndex, OpTable};
use super::rx_pool::RxPool;
use super::writer::FrameWriter;
use crate::error::{Error, ErrorKind, Reason, Result};

#[derive(Clone, Copy)]
pub(crate) struct Refusal {
    pub call: u64,
    pub cause: ErrorKind,
    pub reason: Reason,
    /// A `Refuse`, which keeps its slot until this has left. So a burst of them waits in its ring.
    pub op: Option<OpIndex>,
}

impl Refusal {
    pub(crate) fn of_failed_reply(call: u64, cause: ErrorKind) -> Self {
        Self { call, cause, reason: Reason::ReplyFailed, op: None }
    }

    /// The peer chooses both numbers, and must not pass its failure off as this side's.
    pub(crate) fn parse(call: u64, [cause, reason]: [u64; 2]) -> Self {
        use ErrorKind::{Cancelled, Closed, InvalidInput, Rejected, TimedOut, TooLarge};
        let cause = ErrorKind::from_code(cause as u8);
        let is_known = matches!(cause, Cancelled | Closed | InvalidInput | TimedOut | TooLarge);
        let reason = Reason::from_number(reason as u8).filter(|reason| reason.is_unseen());
        Self {
            call,
            cause: if is_known { cause } else { Rejected },
            reason: reason.unwrap_or(Reason::ReplyFailed),
            op: None,
        }
    }
}

pub(super) struct Refusals {
    /// It is filled only as far as it is needed, within the room that it was made with.
    records: Vec<Refusal>,
    free: Vec<u32>,
    links: Links,
    left: usize,
}

impl Refusals {
    pub(super) const BYTES_EACH: usize = size_of::<Refusal>() + 12;

    pub(super) fn new(len: usize) -> Self {
        let (records, free) = (Vec::with_capacity(len), Vec::with_capacity(len));
        Self { records, free, links: Links::new(len), left: len }
    }

    /// A connection may have as many as it leaves free. Beyond that, ending it tells its callers.
    pub(super) fn push(
        &mut self,
        list: &mut List,
        ops: &mut OpTable,
        refusal: Refusal,
    ) -> Result<()> {
        if list.len as usize >= self.left {
            let detail = "the peer makes calls and does not read why they fail; connect again";
            return Err(Error::new(ErrorKind::PeerLost, detail));
        }
        self.left -= 1;
        refusal.op.inspect(|&op| ops[op].holds += 1);
        let index = self.free.pop().unwrap_or(self.records.len() as u32);
        match self.records.get_mut(index as usize) {
            Some(record) => *record = refusal,
            None => self.records.push(refusal),
        }
        list.push(&mut self.links, index);
        Ok(())
    }

    pub(super) fn send(
        &mut self,
        list: &mut List,
        ops: &mut OpTable,
        rx: &mut RxPool,
        out: &mut FrameWriter<'_>,
    ) {
        self.remove_while(list, ops, |Refusal { call, cause, reason, .. }| {
            out.send(rx, FrameKind::Refuse, call, &[cause as u64, reason as u64])
        });
    }

    pub(super) fn remove_while(
        &mut self,
        list: &mut List,
        ops: &mut OpTable,
        mut test: impl FnMut(Refusal) -> bool,
    ) {
        while let Some(index) = list.front().filter(|&index| test(self.records[index as usize])) {
            list.remove(&mut self.links, index);
            self.free.push(index);
            self.left += 1;
            self.records[index as usize].op.inspect(|&op| ops.unhold(op));
        }
    }
}
