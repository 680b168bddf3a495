//! Bringing large bodies in, a piece at a time, once there is room for them.
//!
//! A transfer that nothing more will be written for is returned to the caller to retire.

use super::ConnIndex;
use super::delivery::Delivery;
use super::fragments::can_be_pushed;
use super::frame::{FrameKind, violation};
use super::inbound::{Inbound, InboundTable, Target};
use super::list::List;
use super::liveness::Liveness;
use super::memories::Buffers;
use super::rx_arena::Want;
use super::state::ClientState;
use super::writer::{FrameWriter, Work};
use crate::error::Result;
use crate::level::LEVELS;
use crate::memory::Span;
use crate::wire::{MAX_SMALL, PIECE, Progress};
use std::collections::VecDeque;

/// Pieces that may be asked for and not have landed.
pub(super) const MAX_PULLS: usize = 16;
/// The bytes of those pieces: enough to keep a link busy, and few enough for a small message
/// to wait behind.
pub(super) const WINDOW: usize = 4 * PIECE;

/// A `Pull` that was sent, or a push, which goes before them all. Fragments come in that order, and so
/// need no names.
#[derive(Clone, Copy)]
struct Asked {
    /// `None` if the bytes are discarded: the transfer is given up, or had no room when it was pushed.
    inbound: Option<u32>,
    left: u32,
}

/// What has become of a transfer.
pub(super) enum Outcome {
    /// Nothing more will be written for it.
    Ended(u32),
    /// It is a reply that has waited for room for too long.
    OutOfGrace(u32),
}

pub(super) struct Fetcher {
    conn: ConnIndex,
    /// In order.
    pub awaiting_room: List,
    /// Whether one has been refused room since the last tick.
    pub was_refused: bool,
    /// Counts those that have left `awaiting_room` with a buffer.
    pub found_room: u32,
    fetching: List,
    /// Tells which of two transfers came first.
    turn: u32,
    /// The bytes of short transfers that have gone before a long one, less those of that one since.
    overtaken: u32,
    asked: VecDeque<Asked>,
    /// Whether bodies find room as they come, so that pushes would too; and what the peer was told.
    invites: bool,
    has_invited: bool,
    /// Whether a push was discarded since the last tick.
    has_discarded: bool,
    /// Whether a transfer was given up, and the link has yet to hear.
    has_abandoned: bool,
    liveness: Liveness,
    /// Bytes asked for or being read.
    pub in_flight: usize,
    pub direct_bytes: u64,
    pub fragment_bytes: u64,
}

impl Fetcher {
    pub(super) const HEAP: usize = (MAX_PULLS + 1) * size_of::<Asked>();

    pub(super) fn new(conn: ConnIndex) -> Self {
        Self {
            conn,
            awaiting_room: List::default(),
            was_refused: false,
            found_room: 0,
            fetching: List::default(),
            turn: 0,
            overtaken: 0,
            asked: VecDeque::with_capacity(MAX_PULLS + 1),
            invites: false,
            has_invited: false,
            has_discarded: false,
            has_abandoned: false,
            liveness: Liveness::default(),
            in_flight: 0,
            direct_bytes: 0,
            fragment_bytes: 0,
        }
    }

    fn is_empty(&self) -> bool {
        self.fetching.len | self.awaiting_room.len == 0
    }

    pub(super) fn has_work(&self) -> bool {
        !self.is_empty() || self.invites != self.has_invited
    }

    pub(super) fn awaits_fragments(&self) -> bool {
        !self.asked.is_empty()
    }

    pub(super) fn transfers<'a>(
        &self,
        table: &'a InboundTable,
    ) -> impl Iterator<Item = u32> + use<'a> {
        let lists = [self.fetching, self.awaiting_room];
        lists.into_iter().flat_map(|list| list.iter(&table.stage))
    }

    pub(super) fn add(&mut self, table: &mut InboundTable, index: u32) {
        (table[index].turn, self.turn) = (self.turn, self.turn.wrapping_add(1));
        self.file(table, index);
    }

    fn file(&mut self, table: &mut InboundTable, index: u32) {
        let inbound = &mut table[index];
        inbound.is_fetching = !matches!(inbound.target, Target::None);
        let list = if inbound.is_fetching { &mut self.fetching } else { &mut self.awaiting_room };
        list.push(&mut table.stage, index);
    }

    pub(super) fn remove(&mut self, state: &mut ClientState, index: u32) {
        let inbound = &mut state.inbound[index];
        let line = state.rx.arena.line_of(inbound.level(), inbound.is_reply());
        if std::mem::take(&mut inbound.is_fetching) {
            state.rx.arena.update_landing(self.conn, inbound, true, &mut state.schedule.due);
            self.fetching.remove(&mut state.inbound.stage, index);
        } else if !inbound.is_whole() {
            let (table, arena) = (&state.inbound, &state.rx.arena);
            let earlier = self.awaiting_room.iter(&table.stage).take_while(|&it| it != index);
            // The connection stands in that line for the first that was refused.
            let is_behind = earlier
                .map(|it| &table[it])
                .any(|it| it.was_refused && arena.line_of(it.level(), it.is_reply()) == line);
            self.awaiting_room.remove(&mut state.inbound.stage, index);
            if !is_behind {
                state.rx.arena.leave_line(self.conn, line, &mut state.schedule.due);
            }
        }
    }

    /// Discards the fragments that are still to come for a transfer.
    pub(super) fn abandon(&mut self, index: u32) {
        self.has_abandoned = true;
        self.asked.iter_mut().for_each(|asked| _ = asked.inbound.take_if(|its| *its == index));
    }

    /// Its fragments are discarded, unless [`Self::accept_push`] follows.
    pub(super) fn expect_push(&mut self, len: usize) -> Result<()> {
        if self.asked.len() > MAX_PULLS {
            return Err(violation("too many pushes"));
        }
        self.asked.push_front(Asked { inbound: None, left: len as u32 });
        self.in_flight += len;
        Ok(())
    }

    /// Takes the push if its transfer can have room now. If not, that is pulled in its turn.
    pub(super) fn accept_push(&mut self, state: &mut ClientState, delivery: &Delivery, index: u32) {
        // A reply that is out of `grace` stays so until the next `fetch`.
        _ = self.find_room(state, delivery, false, Some(index));
        let inbound = &mut state.inbound[index];
        if inbound.is_fetching {
            (self.asked[0].inbound, inbound.asked) = (Some(index), inbound.source.len);
        } else {
            (self.invites, self.has_discarded) = (false, true);
        }
    }

    pub(super) fn tick(&mut self, state: &mut ClientState) {
        (self.was_refused, self.has_discarded) = (false, false);
        let mut next = self.fetching.front();
        while let Some(index) = next {
            next = state.inbound.stage.next(index);
            let (inbound, arena) = (&mut state.inbound[index], &mut state.rx.arena);
            let line = arena.line_of(inbound.level(), inbound.is_reply());
            if let Some(page) = inbound.page() {
                arena.note_filling(page, line);
            }
            if inbound.count_tick() {
                arena.update_landing(self.conn, inbound, false, &mut state.schedule.due);
            }
        }
        let is_refused =
            self.awaiting_room.iter(&state.inbound.stage).any(|it| state.inbound[it].was_refused);
        let wants_last_room = is_refused && state.rx.arena.wants_last_room(self.conn);
        if self.awaiting_room.len == 0 {
            self.liveness.end_wait();
        }
        // A wait for this side's time says nothing of the peer.
        if !state.schedule.bulk.is_waiting(self.conn) {
            self.liveness.tick(self.in_flight != 0 || self.fetching.len != 0, wants_last_room);
        }
        if !self.liveness.may_have_room() {
            let due = &mut state.schedule.due;
            state.rx.arena.set_silent(self.conn, self.liveness.is_silent(), due);
            due.push(self.conn);
        }
    }

    /// Pulls a byte of no transfer, which a peer that is alive answers with a `Skip`.
    fn probe(&mut self, state: &mut ClientState, out: &mut FrameWriter<'_>) {
        if out.send(&mut state.rx, FrameKind::Pull, 0, &[0, 1]) {
            self.asked.push_back(Asked { inbound: None, left: 1 });
            self.in_flight += 1;
        }
    }

    pub(super) fn send_invitation(&mut self, state: &mut ClientState, out: &mut FrameWriter<'_>) {
        if self.invites != self.has_invited
            && out.send(&mut state.rx, FrameKind::Invite, self.invites.into(), &[])
        {
            self.has_invited = self.invites;
        }
    }

    /// Starts pieces until a transfer ends or no more can start. A copy on shm is done on the
    /// spot, so `budget` is what bounds the poll.
    pub(super) fn fetch(
        &mut self,
        state: &mut ClientState,
        out: &mut FrameWriter<'_>,
        delivery: &Delivery,
        budget: &mut usize,
    ) -> Result<Option<Outcome>> {
        if std::mem::take(&mut self.has_abandoned) {
            out.wire().abandon_reads(&|tag| state.inbound[Work::from_tag(tag).1].dropped.is_some());
        }
        while !self.is_empty() {
            let has_room = self.in_flight < WINDOW && self.asked.len() < MAX_PULLS;
            if has_room && *budget == 0 {
                state.schedule.bulk.wait_to_copy(self.conn);
                break;
            }
            if let Some(index) = self.find_room(state, delivery, has_room, None) {
                return Ok(Some(Outcome::OutOfGrace(index)));
            }
            let Some(first) = has_room.then(|| self.oldest_open(&state.inbound)).flatten() else {
                if self.in_flight == 0 && !self.liveness.may_have_room() {
                    self.probe(state, out);
                }
                break;
            };
            let index = self.short_before(&state.inbound).unwrap_or(first);
            let (progress, len) = self.ask(state, out, index)?;
            if progress == Progress::Full {
                break;
            }
            let is_short = |index: u32| state.inbound[index].source.len <= PIECE;
            let passed =
                if is_short(index) && !is_short(first) { len as i32 } else { -(len as i32) };
            self.overtaken = self.overtaken.saturating_add_signed(passed);
            if progress == Progress::Done {
                *budget = budget.saturating_sub(len);
                state.schedule.bulk.spend(len);
                if self.read_finished(&mut state.inbound, index, len) {
                    return Ok(Some(Outcome::Ended(index)));
                }
            }
        }
        Ok(None)
    }

    /// The transfers that have room, and bytes left to ask for.
    fn open<'a>(&self, table: &'a InboundTable) -> impl Iterator<Item = u32> + use<'a> {
        let is_open =
            |inbound: &Inbound| inbound.dropped.is_none() && inbound.asked < inbound.source.len;
        self.fetching.iter(&table.stage).filter(move |&index| is_open(&table[index]))
    }

    fn age(&self, inbound: &Inbound) -> u32 {
        self.turn.wrapping_sub(inbound.turn)
    }

    /// Whether an older transfer of its kind is landing in the pool. Then it waits for the link.
    pub(super) fn is_behind_landing(&self, table: &InboundTable, waiter: &Inbound) -> bool {
        self.fetching.iter(&table.stage).map(|index| &table[index]).any(|it| {
            it.page().is_some()
                && it.is_reply() == waiter.is_reply()
                && self.age(it) > self.age(waiter)
        })
    }

    fn oldest_open(&self, table: &InboundTable) -> Option<u32> {
        self.open(table).max_by_key(|&index| self.age(&table[index]))
    }

    /// A transfer of a single piece goes first. Once such are a piece ahead, they go byte for byte with
    /// the long ones.
    fn short_before(&self, table: &InboundTable) -> Option<u32> {
        let may_pass = (self.overtaken as usize) < PIECE;
        may_pass.then(|| self.open(table).find(|&index| table[index].source.len <= PIECE))?
    }

    /// Finds room for a transfer, no earlier than it is needed: a buffer that was just released is
    /// still in the cache. But those that stand in a line hold others up, and so take their turn
    /// whenever it comes. One that is `pushed` needs room now, and so do the one-way messages that it
    /// must not pass. Returns a reply that is to wait no longer.
    fn find_room(
        &mut self,
        state: &mut ClientState,
        delivery: &Delivery,
        has_room: bool,
        mut pushed: Option<u32>,
    ) -> Option<u32> {
        state.rx.arena.set_silent(self.conn, self.liveness.is_silent(), &mut state.schedule.due);
        let mut next = Some(self.awaiting_room.front().filter(|_| self.liveness.may_have_room())?);
        // One is needed once no older one is left to ask for. Later ones that bring their own buffers
        // may never run out.
        let oldest = self.oldest_open(&state.inbound).map(|index| self.age(&state.inbound[index]));
        let (mut wants_one, mut barrier) = (has_room, None);
        let (mut is_behind_refused, mut requests_seen, mut replies_seen) = (false, 0_u8, 0_u8);
        let is_placing = delivery.placing_receive(state).is_some();
        while let Some(index) = next {
            next = state.inbound.stage.next(index);
            let (inbound, arena) = (&state.inbound[index], &state.rx.arena);
            let (level, len, is_reply) = (inbound.level(), inbound.source.len, inbound.is_reply());
            let (line, is_one_way) = (arena.line_of(level, is_reply), inbound.is_one_way());
            // Nothing is delivered before the leftovers, which may hold all the connection's share. An offer needs
            // no room.
            let stays_away = !delivery.is_enabled || (is_placing && inbound.can_be_offered());
            // A later one-way message must not take the room that an earlier one needs.
            let is_free = (!is_one_way || delivery.may_pass(level, barrier))
                && !(stays_away && inbound.is_parked());
            let is_first = (requests_seen | replies_seen) >> line & 1 == 0;
            let is_needed = wants_one && Some(self.age(inbound)) > oldest;
            // A request of the first level has no reserve, and room is saved for it only once its
            // connection holds no other.
            let longest = if line == 0 && is_behind_refused { MAX_SMALL } else { PIECE };
            let is_due = (is_first && (is_needed || arena.is_in_line(self.conn, line)))
                // The requests of its line may wait for the application, and have no time limit.
                || (is_reply && is_needed && replies_seen >> line & 1 == 0)
                || (wants_one && len <= if is_one_way { MAX_SMALL } else { longest })
                || pushed.is_some_and(|it| {
                    it == index || (is_one_way && state.inbound[it].is_one_way())
                });
            if is_free && is_due {
                let was_refused = inbound.was_refused;
                let want = Want { conn: self.conn, len, line, is_reply, is_first, was_refused };
                if let Some(page) = state.rx.take_large(want, &mut state.schedule.due) {
                    state.inbound[index].target = Target::Pages(page);
                    self.awaiting_room.remove(&mut state.inbound.stage, index);
                    self.file(&mut state.inbound, index);
                    self.liveness.end_wait();
                    (wants_one, self.found_room) = (false, self.found_room.wrapping_add(1));
                    if pushed.is_some()
                        || (0..LEVELS).any(|line| state.rx.arena.is_in_line(self.conn, line))
                    {
                        continue;
                    }
                    break;
                }
                let (is_behind, grace) = (requests_seen >> line & 1 == 1, state.limits.grace);
                if is_reply && state.rx.arena.has_exceeded_grace(line, is_behind, grace) {
                    return Some(index);
                }
                (self.was_refused, state.inbound[index].was_refused) = (true, true);
            }
            // A stream of pushes would starve one that waits for room.
            pushed.take_if(|_| state.inbound[index].was_refused);
            is_behind_refused |= line == 0 && state.inbound[index].was_refused;
            requests_seen |= u8::from(is_free && !is_reply) << line;
            replies_seen |= u8::from(is_free && is_reply) << line;
            barrier = barrier.max(is_one_way.then_some(level));
        }
        None
    }

    /// Starts the transfer's next piece, and returns its length.
    fn ask(
        &mut self,
        state: &mut ClientState,
        out: &mut FrameWriter<'_>,
        index: u32,
    ) -> Result<(Progress, usize)> {
        let buffers = target_of(state, index);
        let inbound = &mut state.inbound[index];
        let (offset, source) = (inbound.asked, &inbound.source);
        let can_read =
            source.offer_count != 0 && buffers.all_memories(|id| out.wire().can_read_into(id));
        let (progress, len) = if can_read {
            let (from, wire) = (source.offer_at(offset), out.wire());
            let into = state
                .memories
                .part_at(&buffers, offset)?
                .take(wire.max_piece().min(from.len as usize));
            let (from, tag) = (from.take(into.len()), Work::Read.tag(index, into.len()));
            let progress = match inbound.kind {
                FrameKind::Write => wire.read_into_region(from, into, tag)?,
                FrameKind::PullRegion => wire.read_from_region(from, into, tag)?,
                _ => wire.read(from, into, tag)?,
            };
            inbound.reading += u32::from(progress != Progress::Full);
            (progress, into.len())
        } else {
            let (kind, start) = match inbound.kind {
                FrameKind::PullRegion => (FrameKind::PullRegion, inbound.id),
                _ => (FrameKind::Pull, 0),
            };
            let len = (source.len - offset).min(PIECE);
            if !out.send(&mut state.rx, kind, source.transfer, &[start + offset as u64, len as u64])
            {
                return Ok((Progress::Full, 0));
            }
            self.asked.push_back(Asked { inbound: Some(index), left: len as u32 });
            let had_to_wait =
                self.was_refused || self.has_discarded || inbound.was_refused || inbound.offer != 0;
            self.invites |= kind == FrameKind::Pull && can_be_pushed(source.len) && !had_to_wait;
            (Progress::Pending, len)
        };
        if progress != Progress::Full {
            inbound.asked += len;
            self.in_flight += len;
        }
        Ok((progress, len))
    }

    /// Returns whether that ends the transfer.
    pub(super) fn read_finished(
        &mut self,
        table: &mut InboundTable,
        index: u32,
        len: usize,
    ) -> bool {
        self.direct_bytes += len as u64;
        self.count_answered(len);
        table[index].reading -= 1;
        table[index].land(len)
    }

    /// Where the next of a fragment's `left` bytes go.
    pub(super) fn fragment_target(&self, state: &ClientState, left: usize) -> Result<Option<Span>> {
        let asked = self.asked.front().filter(|asked| left <= asked.left as usize);
        let asked = asked.ok_or_else(|| violation("a fragment that was not asked for"))?;
        let Some(index) = asked.inbound else { return Ok(None) };
        let target =
            state.memories.part_at(&target_of(state, index), state.inbound[index].landed)?;
        Ok(Some(target.take(left)))
    }

    pub(super) fn fragment_landed(&mut self, table: &mut InboundTable, len: usize) -> Option<u32> {
        let asked = self.asked.front_mut()?;
        asked.left -= len as u32;
        let Asked { inbound, left } = *asked;
        if left == 0 {
            self.asked.pop_front();
        }
        self.fragment_bytes += len as u64;
        self.count_answered(len);
        inbound.filter(|&index| table[index].land(len))
    }

    /// The rest of the oldest pull will not come. Returns the transfer that is to be given up.
    pub(super) fn skip(&mut self) -> Result<Option<u32>> {
        let asked = self.asked.pop_front().ok_or_else(|| violation("a skip of nothing"))?;
        self.count_answered(asked.left as usize);
        Ok(asked.inbound)
    }

    fn count_answered(&mut self, len: usize) {
        self.in_flight -= len;
        self.liveness.on_answer();
    }
}

/// The bytes that a transfer with room fills.
fn target_of(state: &ClientState, index: u32) -> Buffers {
    let inbound = &state.inbound[index];
    match inbound.target {
        Target::Pages(page) => Buffers::of(state.rx.span(page, inbound.source.len)),
        Target::Owner(buffers) => buffers,
        Target::Placed(op) => state.ops.detail(op).body,
        Target::None => Buffers::default(),
    }
}
