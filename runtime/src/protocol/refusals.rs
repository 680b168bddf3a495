//! Calls that will get no reply, and whose callers have yet to hear of it. Each has outlived the
//! operation that should have answered it, so they wait in a table of the client's.

use super::list::{Links, List};
use super::ops::{OpIndex, OpTable};
use crate::error::{Error, ErrorKind, Reason, Result};
use slab::Slab;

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
    records: Slab<Refusal>,
    links: Links,
    limit: usize,
}

impl Refusals {
    pub(super) const BYTES_EACH: usize = size_of::<Refusal>() + 16;

    pub(super) fn new(limit: usize) -> Self {
        Self { records: Slab::with_capacity(limit), links: Links::new(limit), limit }
    }

    /// A connection may have as many as it leaves free. Beyond that, ending it tells its callers.
    pub(super) fn push(
        &mut self,
        list: &mut List,
        ops: &mut OpTable,
        refusal: Refusal,
    ) -> Result<()> {
        if list.len as usize + self.records.len() >= self.limit {
            let detail = "the peer makes calls and does not read why they fail; connect again";
            return Err(Error::new(ErrorKind::PeerLost, detail));
        }
        if let Some(op) = refusal.op {
            ops[op].holds += 1;
        }
        list.push(&mut self.links, self.records.insert(refusal) as u32);
        Ok(())
    }

    pub(super) fn remove_while(
        &mut self,
        list: &mut List,
        ops: &mut OpTable,
        mut test: impl FnMut(Refusal) -> bool,
    ) {
        while let Some(index) = list.front().filter(|&index| test(self.records[index as usize])) {
            list.remove(&mut self.links, index);
            if let Some(op) = self.records.remove(index as usize).op {
                ops.unhold(op);
            }
        }
    }
}
