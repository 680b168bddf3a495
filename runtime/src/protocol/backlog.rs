//! Sending the messages that had to wait.
//!
//! Requests of all levels share the peer's credits, and a bound on those that await an answer. When
//! either runs out, each level has a *lane* that carries one message at a time and needs neither. So
//! no level waits for a shallower one, and a small message waits for no large one.

use super::acks::{LANES, REQUEST_LANES};
use super::frame::{FrameKind, IN_LANE, UNPROMISED};
use super::handshake::Params;
use super::ops::{Detail, NewOp, Op, OpIndex, OpTable};
use super::outbox::{Outbox, Queue};
use super::sender::{Sender, goes_by_rendezvous, kind_of};
use super::state::ClientState;
use super::writer::FrameWriter;
use crate::error::{ErrorKind, Reason, Result};
use crate::layout::Opcode;
use crate::level::{self, FIRST_REPLY};
use crate::wire::{HEAD, MAX_SMALL};

/// For small messages. The requests' lanes follow, and last the replies'.
const FIRST_LANE: usize = 0;
/// These need nothing of the peer's application, so no message that waits for that may hold them up.
const ONE_SIDED_LANE: usize = REQUEST_LANES - 1;

/// The id of the transfer in each lane, or 0.
#[derive(Default)]
pub(super) struct Lanes([u64; LANES]);

impl Lanes {
    /// Returns whether the transfer was in one.
    pub(super) fn release(&mut self, transfer: u64) -> bool {
        self.0.iter_mut().find(|id| **id == transfer && transfer != 0).map(std::mem::take).is_some()
    }

    pub(super) fn has_requests(&self) -> bool {
        self.0[..REQUEST_LANES] != [0; REQUEST_LANES]
    }

    pub(super) fn is_empty(&self) -> bool {
        self.0 == [0; LANES]
    }

    fn if_free(&self, lane: usize) -> Option<usize> {
        (self.0[lane] == 0).then_some(lane)
    }
}

/// How a message can leave now.
#[derive(Clone, Copy)]
enum Way {
    Usual,
    Lane(usize),
}

/// For a call, reply or one-way message whose details have been kept.
pub(super) fn queue_for(ops: &OpTable, index: OpIndex) -> Queue {
    let (Op { id, opcode, .. }, detail) = (&ops[index], ops.detail(index));
    let is_large = goes_by_rendezvous(kind_of(*opcode, 0), detail.body.len, detail.argument);
    match opcode {
        Opcode::Call => Queue::calls(level::of_request(*id), is_large),
        Opcode::Send => Queue::ONE_WAY,
        _ if is_large => Queue::large_replies(level::of_reply(detail.argument, *id)),
        _ => Queue::REPLIES,
    }
}

/// Sends the oldest message that can go, for as long as there is one.
pub(super) fn send(
    sender: &mut Sender,
    state: &mut ClientState,
    out: &mut FrameWriter<'_>,
    peer: &Params,
) -> Result<()> {
    // One reading serves for all: a server may be told of more time than is left, but never of less.
    let (mut open, now) = (Queue::ALL_MESSAGES, &mut None);
    while let Some(index) = sender.outbox.oldest(&state.ops, open) {
        if sender.fragments.has_turn() {
            return Ok(());
        }
        let queue = state.ops[index].queue.expect("it is in a queue");
        match way_for(sender, &state.ops, index) {
            None => open &= !queue.bit(),
            Some(way) if send_one(sender, state, out, peer, index, way, now)? => {}
            Some(_) => {
                sender.has_filled_link = true;
                return Ok(());
            }
        }
    }
    while let Some((index, lane)) = next_to_pass(sender, &state.ops) {
        if !send_one(sender, state, out, peer, index, Way::Lane(lane), now)? {
            break;
        }
    }
    Ok(())
}

fn way_for(sender: &Sender, ops: &OpTable, index: OpIndex) -> Option<Way> {
    let (op, Detail { body, argument, .. }) = (&ops[index], ops.detail(index));
    let (kind, lanes) = (kind_of(op.opcode, op.flags), &sender.lanes);
    let is_large = goes_by_rendezvous(kind, body.len, *argument);
    // It waits only for the link, and may then be pushed too.
    if is_large && sender.fragments.is_pushing {
        return None;
    }
    match (sender.is_over_bound(kind, is_large), sender.lacks_credit(kind, is_large)) {
        (false, false) => return Some(Way::Usual),
        _ if op.queue == Some(Queue::REMOTE) => {
            return lanes.if_free(ONE_SIDED_LANE).map(Way::Lane);
        }
        (false, true) if !sender.is_refused_credit() => return None,
        _ => {}
    }
    if kind.ends_call() {
        let level = level::of_reply(*argument, op.id);
        return lanes.if_free(REQUEST_LANES + usize::from(level - FIRST_REPLY)).map(Way::Lane);
    }
    let level = usize::from(level::of_request(op.id));
    let is_short = body.len <= MAX_SMALL && (op.opcode == Opcode::Call || level == 0);
    let own = lanes.if_free(level).filter(|_| level != 0);
    own.or(lanes.if_free(FIRST_LANE).filter(|_| is_short)).map(Way::Lane)
}

/// If the peer is jammed: a one-way message that is deeper than all before it, and its lane.
fn next_to_pass(sender: &mut Sender, ops: &OpTable) -> Option<(OpIndex, usize)> {
    let (mut deepest, first) = (sender.peer_jam?, sender.outbox.front(Queue::ONE_WAY));
    let is_free = |level: &usize| sender.lanes.if_free(*level).is_some();
    let free = (0..REQUEST_LANES).filter(is_free).fold(0, |levels, level| levels | 1 << level);
    let mut seen = 0;
    for index in std::iter::successors(first, |&index| ops.links.next(index)) {
        // The queue may be long, and this is asked in every turn.
        let may_pass = sender.one_way_levels & free & u8::MAX << deepest.min(6) << 1;
        if may_pass == 0 {
            return None;
        }
        let level = level::of_request(ops[index].id);
        if may_pass >> level & 1 == 1 {
            return Some((index, level.into()));
        }
        (deepest, seen) = (deepest.max(level), seen | 1 << level);
    }
    sender.one_way_levels = seen;
    None
}

/// Returns whether the link had room.
fn send_one(
    sender: &mut Sender,
    state: &mut ClientState,
    out: &mut FrameWriter<'_>,
    peer: &Params,
    index: OpIndex,
    way: Way,
    now: &mut Option<u64>,
) -> Result<bool> {
    let Op { opcode, flags, queue, .. } = state.ops[index];
    let queue = queue.expect("it is in a queue");
    let Detail { body, argument, operand, .. } = *state.ops.detail(index);
    let header = state.ops.headers.get(index);
    let (header, body_len, kind) = (header.view(), body.len, kind_of(opcode, flags));
    let deadline = state.ops.deadline(index).filter(|_| kind == FrameKind::Call);
    let left = |due: u64| due.saturating_sub(*now.get_or_insert_with(&state.tell_time)).max(1);
    let timeout = deadline.map_or(0, left);
    let op = NewOp { index, opcode, flags, header, body_len, argument, operand, timeout };
    let is_unpromised = kind == FrameKind::Call
        && !Outbox::can_promise(state, sender.outbox.calls - sender.outbox.unpromised);
    let record = &mut state.ops[index];
    let needs_room = is_unpromised && !record.has_destination;
    record.id = record.id & !UNPROMISED | if needs_room { UNPROMISED } else { 0 };
    let id = record.id;
    match way {
        Way::Lane(_) if kind.takes_credit(body_len > MAX_SMALL) => {
            let timeout = peer.timeout_to_tell(timeout);
            let Some(draft) = sender.draft_rts(state, out, index, header, timeout)? else {
                return Ok(false);
            };
            out.push(&mut state.rx, draft, kind as u8 | IN_LANE, id);
            sender.outbox.remove(&mut state.ops, index);
            sender.count_sent(state, op, is_unpromised);
        }
        _ => {
            // A small body was offered for a lane if the link then had no room for the frame.
            // No answer will close that offer.
            if state.ops[index].lent && !goes_by_rendezvous(kind, body_len, argument) {
                sender.withdraw(&mut state.ops, out, index);
            }
            sender.outbox.remove(&mut state.ops, index);
            let has_left = sender.write(state, out, peer, op, is_unpromised);
            if has_left != Ok(true) {
                sender.outbox.put_back(&mut state.ops, index, queue);
                return has_left;
            }
        }
    }
    sender
        .fragments
        .give_way(HEAD + header.len() + if body_len > MAX_SMALL { 0 } else { body_len });
    if let Way::Lane(lane) = way {
        sender.lanes.0[lane] = id;
        sender.unanswered[usize::from(kind.ends_call())] -= 1;
    }
    Ok(true)
}

/// Fails the messages in a set of queues, for a peer that takes no more of them.
pub(super) fn turn_back(outbox: &mut Outbox, ops: &mut OpTable, queues: u32) {
    while let Some(index) = outbox.oldest(ops, queues) {
        outbox.remove(ops, index);
        // Its body may have been offered, but the peer has not heard where.
        (ops[index].sent, ops[index].reason) = (false, Reason::Draining);
        outbox.fail_answered(ops, index, ErrorKind::Closed);
    }
}
