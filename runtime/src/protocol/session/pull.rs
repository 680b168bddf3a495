//! Bringing large bodies in, a piece at a time, once there is room for them.

use super::inbox::{Inbound, Target};
use super::{MAX_PULLS, PULL_WINDOW, Session, Work};
use crate::error::{ErrorKind, Result};
use crate::layout::rights;
use crate::memory::Span;
use crate::protocol::buffers::Buffers;
use crate::protocol::frame::{FrameKind, violation};
use crate::protocol::ledger::Ledger;
use crate::protocol::ops::Stage;
use crate::protocol::room::is_small;
use crate::wire::{PIECE, Progress, Wire};

/// A `Pull` that was sent. Fragments come in the order of the pulls, and so need no names.
#[derive(Clone, Copy)]
pub(super) struct Asked {
    /// `None` once the transfer is given up: its bytes are discarded.
    inbound: Option<u32>,
    left: u32,
}

impl Session {
    /// Takes on a transfer whose credit or promise has been accounted for.
    pub(super) fn begin_inbound(
        &mut self,
        ledger: &mut Ledger,
        mut inbound: Inbound,
    ) -> Result<()> {
        let (len, is_reply) = (inbound.source.len, inbound.is_reply());
        let mut refusal = None;
        match (inbound.kind, inbound.owner) {
            (FrameKind::Write, _) => {
                let place = [inbound.header.words[0], inbound.header.words[1]];
                match self.exposures.access(&ledger.ops, place, len, rights::WRITE) {
                    Ok((exposure, span)) => {
                        (inbound.owner, inbound.target) =
                            (Some(exposure), Target::Owner(Buffers::of(span)))
                    }
                    Err(kind) => refusal = Some(kind),
                }
            }
            (FrameKind::PullRegion, Some(read)) => {
                inbound.target = Target::Owner(ledger.ops[read].body)
            }
            (_, Some(call)) if ledger.ops[call].has_destination => {
                inbound.target = Target::Owner(ledger.ops[call].destination);
                refusal = (len > ledger.ops[call].destination.len).then_some(ErrorKind::TooLarge);
            }
            _ if is_small(len) => {
                inbound.target = Target::Pages(ledger.room.take_small(self.seat, is_reply))
            }
            _ => {}
        }
        inbound.is_pulling = !matches!(inbound.target, Target::None);
        let index = ledger.inbox.insert(inbound);
        if let Some(owner) = inbound.owner {
            ledger.ops[owner].holds += u32::from(matches!(inbound.target, Target::Owner(_)));
            ledger.ops[owner].inbound = is_reply.then_some(index);
        }
        if inbound.is_parked() {
            self.parked.push(&mut ledger.inbox.order, index);
        }
        let list = if inbound.is_pulling {
            &mut self.pulling
        } else {
            &mut self.unplaced[usize::from(is_reply)]
        };
        list.push(&mut ledger.inbox.stage, index);
        refusal.map_or(Ok(()), |kind| self.drop_inbound(ledger, index, kind))
    }

    pub(super) fn pull(&mut self, ledger: &mut Ledger, wire: &mut impl Wire) -> Result<()> {
        // A copy on shm is done on the spot, so this is what bounds the turn.
        let mut budget = PIECE;
        while self.pulling_bytes < PULL_WINDOW && self.asked.len() < MAX_PULLS {
            if budget == 0 {
                ledger.due.push(self.seat);
                break;
            }
            self.place(ledger, true);
            self.place(ledger, false);
            let Some(index) = self.next_to_ask(ledger) else { break };
            let calls = self.calls;
            let asked = self.ask(ledger, wire, index)?;
            if self.calls < calls {
                // A call that waited for this one to end can go now.
                ledger.due.push(self.seat);
            }
            match asked {
                (Progress::Full, _) => return Ok(()),
                (Progress::Done, len) => budget = budget.saturating_sub(len),
                (Progress::Pending, _) => {}
            }
        }
        Ok(())
    }

    /// The oldest transfer, except that one of a single piece goes first.
    fn next_to_ask(&self, ledger: &Ledger) -> Option<u32> {
        let is_open =
            |inbound: &Inbound| inbound.dropped.is_none() && inbound.asked < inbound.source.len;
        let open =
            self.pulling.iter(&ledger.inbox.stage).filter(|&index| is_open(&ledger.inbox[index]));
        open.min_by_key(|&index| ledger.inbox[index].source.len > PIECE)
    }

    /// Finds room for the next transfer, no earlier than it is needed: a buffer that was just
    /// released is still in the cache.
    fn place(&mut self, ledger: &mut Ledger, is_reply: bool) {
        let unplaced = self.unplaced[usize::from(is_reply)];
        let Some(first) = unplaced.front() else { return };
        let may_pass = |inbound: &Inbound| inbound.source.len <= PIECE && !inbound.is_one_way();
        let next = match self.next_to_ask(ledger) {
            None => Some(first),
            Some(_) => {
                unplaced.iter(&ledger.inbox.stage).find(|&index| may_pass(&ledger.inbox[index]))
            }
        };
        let Some(index) = next else { return };
        let len = ledger.inbox[index].source.len;
        if let Some(page) = ledger.room.take_large(self.seat, len, is_reply, &mut ledger.due) {
            (ledger.inbox[index].target, ledger.inbox[index].is_pulling) =
                (Target::Pages(page), true);
            self.unplaced[usize::from(is_reply)].remove(&mut ledger.inbox.stage, index);
            self.pulling.push(&mut ledger.inbox.stage, index);
        }
    }

    /// Starts the transfer's next piece, and returns its length.
    fn ask(
        &mut self,
        ledger: &mut Ledger,
        wire: &mut impl Wire,
        index: u32,
    ) -> Result<(Progress, usize)> {
        let inbound = &ledger.inbox[index];
        let (offset, buffers) = (inbound.asked, target_of(ledger, inbound));
        let left = inbound.source.len - offset;
        if inbound.source.offer_count == 0 || !buffers.all_memories(|id| wire.can_read_into(id)) {
            let (kind, start) = match inbound.kind {
                FrameKind::PullRegion => (FrameKind::PullRegion, inbound.id),
                _ => (FrameKind::Pull, 0),
            };
            let (len, source) = (left.min(PIECE), inbound.source.transfer);
            if !self.send_words(ledger, wire, kind, source, &[start + offset as u64, len as u64]) {
                return Ok((Progress::Full, 0));
            }
            self.asked.push_back(Asked { inbound: Some(index), left: len as u32 });
            ledger.inbox[index].asked += len;
            self.pulling_bytes += len;
            return Ok((Progress::Pending, len));
        }
        let from = inbound.source.offer_at(offset);
        let into = ledger
            .memories
            .part_at(&buffers, offset)?
            .take(wire.max_piece().min(from.len as usize));
        let len = into.len();
        let (from, tag) = (from.take(len), Work::Read.tag(index, len));
        let progress = match inbound.kind {
            FrameKind::Write => wire.read_into_region(from, into, tag)?,
            _ => wire.read(from, into, tag)?,
        };
        if progress != Progress::Full {
            ledger.inbox[index].asked += len;
            ledger.inbox[index].reading += 1;
            self.pulling_bytes += len;
        }
        if progress == Progress::Done {
            self.read_finished(ledger, index, len)?;
        }
        Ok((progress, len))
    }

    pub(super) fn read_finished(
        &mut self,
        ledger: &mut Ledger,
        index: u32,
        len: usize,
    ) -> Result<()> {
        self.traffic.direct_bytes += len as u64;
        self.pulling_bytes -= len;
        ledger.inbox[index].reading -= 1;
        self.landed(ledger, index, len)
    }

    fn landed(&mut self, ledger: &mut Ledger, index: u32, len: usize) -> Result<()> {
        let inbound = &mut ledger.inbox[index];
        inbound.landed += len;
        match inbound.dropped {
            Some(_) if inbound.reading == 0 => self.retire(ledger, index),
            None if inbound.is_whole() => self.retire(ledger, index),
            _ => Ok(()),
        }
    }

    /// Where the next of a fragment's `left` bytes go.
    pub(super) fn fragment_target(&mut self, ledger: &Ledger, left: usize) -> Result<Option<Span>> {
        let asked = self.asked.front().filter(|asked| left <= asked.left as usize);
        let asked = asked.ok_or_else(|| violation("a fragment that was not asked for"))?;
        let Some(index) = asked.inbound else { return Ok(None) };
        let inbound = &ledger.inbox[index];
        Ok(Some(ledger.memories.part_at(&target_of(ledger, inbound), inbound.landed)?.take(left)))
    }

    pub(super) fn fragment_landed(&mut self, ledger: &mut Ledger, len: usize) -> Result<()> {
        let Some(asked) = self.asked.front_mut() else { return Ok(()) };
        asked.left -= len as u32;
        let Asked { inbound, left } = *asked;
        if left == 0 {
            self.asked.pop_front();
        }
        self.traffic.fragment_bytes += len as u64;
        self.pulling_bytes -= len;
        inbound.map_or(Ok(()), |index| self.landed(ledger, index, len))
    }

    pub(super) fn fragment_arrived(&mut self, ledger: &mut Ledger, mut body: Span) -> Result<()> {
        while body.len() != 0 {
            let target = self.fragment_target(ledger, body.len())?;
            let len = target.map_or(body.len(), Span::len);
            target.inspect(|target| target.copy_from(body.take(len)));
            self.fragment_landed(ledger, len)?;
            body = body.skip(len);
        }
        Ok(())
    }

    pub(super) fn skip_arrived(&mut self, ledger: &mut Ledger, why: ErrorKind) -> Result<()> {
        let asked = self.asked.pop_front().ok_or_else(|| violation("a skip of nothing"))?;
        self.pulling_bytes -= asked.left as usize;
        asked.inbound.map_or(Ok(()), |index| self.drop_inbound(ledger, index, why))
    }

    /// Gives a transfer up, in any phase, and fails the call or read that it was for.
    pub(super) fn drop_inbound(
        &mut self,
        ledger: &mut Ledger,
        index: u32,
        why: ErrorKind,
    ) -> Result<()> {
        let inbound = &mut ledger.inbox[index];
        if inbound.dropped.is_some() {
            return Ok(());
        }
        inbound.dropped = Some(why);
        let (owner, is_reading) =
            (inbound.owner.filter(|_| inbound.is_reply()), inbound.reading != 0);
        if inbound.is_parked() {
            self.parked.remove(&mut ledger.inbox.order, index);
        }
        for asked in self.asked.iter_mut().filter(|asked| asked.inbound == Some(index)) {
            asked.inbound = None;
        }
        if let Some(owner) = owner {
            ledger.ops[owner].inbound = None;
            if ledger.ops[owner].lent {
                self.take_back_soon(ledger, owner);
            }
        }
        let noted = if is_reading { Ok(()) } else { self.retire(ledger, index) };
        if let Some(owner) = owner {
            ledger.ops.fail(owner, why);
        }
        noted
    }

    /// Nothing more will be written for a transfer: it is whole, or given up.
    pub(super) fn retire(&mut self, ledger: &mut Ledger, index: u32) -> Result<()> {
        let inbound = ledger.inbox[index];
        let is_reply = inbound.is_reply();
        if inbound.is_pulling {
            self.pulling.remove(&mut ledger.inbox.stage, index);
        } else if !inbound.is_whole() {
            self.unplaced[usize::from(is_reply)].remove(&mut ledger.inbox.stage, index);
            ledger.room.leave_line(self.seat, is_reply, &mut ledger.due);
        }
        let stays = inbound.is_parked() && inbound.dropped.is_none();
        let answers_later = stays && inbound.kind == FrameKind::SendWithReceipt;
        if stays {
            (ledger.inbox[index].is_pulling, ledger.inbox[index].owes_answer) =
                (false, answers_later);
        } else {
            self.settle(ledger, &inbound);
            ledger.inbox.remove(index);
        }
        if !inbound.owes_answer || answers_later {
            return Ok(());
        }
        // To the sender of a reply, giving up on it is the caller's business.
        let (kind, refusal) =
            if is_reply { (FrameKind::Taken, None) } else { (FrameKind::Answer, inbound.dropped) };
        self.note(kind, inbound.source.transfer, refusal.map_or(Ok(0), Err))
    }

    /// Passes on or gives back all that a transfer had.
    fn settle(&mut self, ledger: &mut Ledger, inbound: &Inbound) {
        ledger.room.hand_over(self.seat, inbound.page(), inbound.is_reply());
        if let (Some(page), Some(_)) = (inbound.page(), inbound.dropped) {
            ledger.release_buffer(page.into());
        }
        self.calls -= usize::from(inbound.is_reply());
        if inbound.kind == FrameKind::PullRegion {
            self.grant_used(inbound.source.transfer);
        }
        let Some(owner) = inbound.owner else { return };
        if inbound.is_reply() && inbound.dropped.is_none() {
            debug_assert_eq!(ledger.ops[owner].stage, Stage::Active);
            ledger.ops[owner].inbound = None;
            match inbound.kind {
                FrameKind::Reply => self.complete_call(
                    ledger,
                    owner,
                    inbound.page(),
                    inbound.source.len,
                    &inbound.header,
                ),
                _ => ledger.ops.succeed(owner),
            }
        }
        if matches!(inbound.target, Target::Owner(_)) {
            ledger.ops.unhold(owner);
        }
    }
}

/// The bytes that a placed transfer fills.
fn target_of(ledger: &Ledger, inbound: &Inbound) -> Buffers {
    match inbound.target {
        Target::Pages(page) => Buffers::of(ledger.room.span(page, inbound.source.len)),
        Target::Owner(buffers) => buffers,
        Target::None => Buffers::NONE,
    }
}
