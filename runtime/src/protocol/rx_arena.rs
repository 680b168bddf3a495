//! Room for the bodies that come by rendezvous: a general part, and a reserve for each level but
//! the first. docs/flow-control.md says why that is enough.

use super::ConnIndex;
use super::inbound::Inbound;
use super::ready::ReadyQueue;
use super::stalls::Stopwatch;
use crate::layout::Geometry;
use crate::level::{DEEPEST_REPLY, FIRST_REPLY, LEVELS};
use crate::memory::{PAGE, Pages, STRIDE};
use crate::wire::MAX_SMALL;

/// A body that wants room.
#[derive(Clone, Copy)]
pub(super) struct Want {
    pub conn: ConnIndex,
    pub len: usize,
    /// From [`RxArena::line_of`].
    pub line: usize,
    pub is_reply: bool,
    /// Whether it is its connection's oldest of that line, and so may stand in it.
    pub is_first: bool,
    pub was_refused: bool,
}

/// The pages of bodies that are not whole yet.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
struct Landing {
    prompt: u32,
    /// Of bodies that have been landing for a whole tick.
    slow: u32,
}

impl Landing {
    fn of(&mut self, is_slow: bool) -> &mut u32 {
        if is_slow { &mut self.slow } else { &mut self.prompt }
    }

    fn all(self) -> u32 {
        self.prompt + self.slow
    }
}

/// What one connection has of the general part, and what it waits for.
#[derive(Clone, Copy, Default)]
struct Holder {
    /// Those of its requests.
    pages: u32,
    /// Large ones and small ones. It has a right to one of each: its floor.
    requests: [u32; 2],
    /// The pages that its first request of the first line waits for.
    claim: u32,
    /// How many of those have found room.
    served: u16,
    /// While it waits: the fewest pages that it asked for, and whether its share is no obstacle.
    least: u32,
    is_entitled: bool,
    landing: Landing,
    is_silent: bool,
}

#[derive(Clone, Copy, Default)]
struct LineTimer {
    nanos: u64,
    /// Whether a body has been turned away since the last tick.
    is_fresh: bool,
    /// Whether a body was still landing in the line's reserve at the last tick.
    is_filling: bool,
    /// For how much of that time replies have waited too, since one that had waited last found room.
    reply_nanos: Option<u64>,
    is_reply_fresh: bool,
    /// How often its first has found room.
    moves: u32,
}

/// Whether the last reserve takes long requests that a few kept buffers shut out of the general part.
#[derive(Clone, Copy)]
enum Loan {
    /// Not until they are stalled.
    Withheld(Stopwatch),
    /// Until the general part is empty.
    Granted,
    /// Its own level is in use, or it is the only one for replies.
    Never,
}

pub(super) struct RxArena {
    general: Pages,
    size: u32,
    free: u32,
    /// From peers that are sending, and from silent ones.
    landing: [Landing; 2],
    /// Whether the first in the first line waits for those to land.
    first_awaits_landings: bool,
    /// In the order of their levels, from 1 on; or just the one for replies.
    reserves: Box<[Pages]>,
    loan: Loan,
    holders: Box<[Holder]>,
    /// Only the first in a line is served from its reserve. The first line is for the general part,
    /// at whose top the room for its first is kept free. So no large body is starved by smaller ones.
    lines: [ReadyQueue; LEVELS],
    timers: [LineTimer; LEVELS],
    /// All that wait, in turn, and the place of the next that has not been tried since room grew.
    waiting: ReadyQueue,
    untried: std::ops::Range<usize>,
    /// The fewest pages for which a search has failed since then. Free pages may lie too far apart, or
    /// be kept for the first in line.
    too_long: u32,
}

impl RxArena {
    pub(super) const BYTES_A_CONNECTION: usize = size_of::<Holder>() + 3 * (LEVELS + 1);

    pub(super) fn new(geometry: &Geometry) -> Self {
        let (start, size) = (geometry.receive_start(), geometry.receive_general);
        let reserve = |nth| Pages::new(start + size + nth * geometry.reserve, geometry.reserve);
        Self {
            general: Pages::new(start, size),
            size: (size / PAGE) as u32,
            free: (size / PAGE) as u32,
            landing: Default::default(),
            first_awaits_landings: false,
            reserves: (0..geometry.receive_reserves).map(reserve).collect(),
            loan: match geometry.receive_reserves {
                1 => Loan::Never,
                _ => Loan::Withheld(Stopwatch::default()),
            },
            holders: vec![Holder::default(); geometry.connections].into(),
            lines: [geometry.connections; LEVELS].map(ReadyQueue::new),
            timers: Default::default(),
            waiting: ReadyQueue::new(geometry.connections),
            untried: 0..0,
            too_long: u32::MAX,
        }
    }

    pub(super) fn line_of(&self, level: u8, is_reply: bool) -> usize {
        match (self.reserves.len(), is_reply) {
            (1, false) => 0,
            (1, true) => FIRST_REPLY.into(),
            _ => level.into(),
        }
    }

    pub(super) fn is_in_line(&self, conn: ConnIndex, line: usize) -> bool {
        self.lines[line].contains(conn)
    }

    /// Changes whenever the connection moves up in the line.
    pub(super) fn moves_of(&self, conn: ConnIndex, line: usize) -> u64 {
        if self.is_in_line(conn, line) { self.timers[line].moves.into() } else { 0 }
    }

    pub(super) fn waiting(&self) -> impl Iterator<Item = ConnIndex> {
        self.waiting.iter()
    }

    /// Beyond its floor, a connection takes no more than it leaves free, and leaves a quarter of the
    /// room for the floors of others.
    fn is_within_share(&self, holder: &Holder, pages: u32) -> bool {
        self.free.saturating_sub(pages) >= (holder.pages + pages).max(self.size / 4)
    }

    /// Whether its request is long, and would fit twice over what is in use. If that has no room, it
    /// waits for buffers that may be kept for good.
    fn is_shut_out(&self, conn: ConnIndex) -> bool {
        let Holder { claim, pages, .. } = self.holders[usize::from(conn)];
        claim > pages.max((STRIDE / PAGE) as u32)
            && 2 * (self.size - self.free) + claim <= self.size
    }

    /// A body keeps its room if its peer falls silent, since a NIC may still write there. So the prompt
    /// bodies leave a quarter of the room that the others do not hold, for the peers that live.
    fn may_land(&self, pages: u32, is_first: bool) -> bool {
        let [Landing { prompt, slow }, silent] = self.landing;
        let ahead = self.lines[0].front().filter(|_| self.first_awaits_landings && !is_first);
        let taken = prompt + ahead.map_or(0, |first| self.holders[usize::from(first)].claim);
        let usable = self.size - slow - silent.all();
        // A long one would have to wait until nearly all others had landed.
        taken == 0 || pages > self.size / 4 || taken + pages <= usable - usable / 4
    }

    /// Whether a connection that was refused waits for that quarter, or may be given it.
    pub(super) fn wants_last_room(&self, conn: ConnIndex) -> bool {
        let (least, [sending, silent]) = (self.holders[usize::from(conn)].least, self.landing);
        sending.slow + silent.all() != 0 || !self.may_land(least, false)
    }

    /// Returns the first page. On `None`, the connection is served again when it is worth another try.
    pub(super) fn take(&mut self, want: Want, due: &mut ReadyQueue) -> Option<u32> {
        let Want { conn, line, is_reply, is_first, .. } = want;
        let (pages, kind) = (want.len.div_ceil(PAGE) as u32, usize::from(want.len <= MAX_SMALL));
        let holder = self.holders[usize::from(conn)];
        let is_entitled = is_reply || holder.requests[kind] == 0;
        if is_first && (line != 0 || is_entitled) {
            self.lines[line].push(conn);
        }
        if is_first && line == 0 {
            self.holders[usize::from(conn)].claim = pages;
        }
        let is_next = is_first && self.lines[line].front() == Some(conn);
        let heads_line = is_next && line == 0;
        let ahead = self.lines[0].front().filter(|_| !heads_line);
        let claim = ahead.map_or(0, |first| self.holders[usize::from(first)].claim);
        // No saving up helps a body for which silent peers leave too little.
        let kept = if claim <= self.size - self.landing[1].all() { claim } else { 0 };
        // A search of a full arena would read all of its bitmap.
        let may_fit = pages <= self.free && (is_entitled || self.is_within_share(&holder, pages));
        let may_land = self.may_land(pages, heads_line);
        if heads_line {
            let has_prompt = self.landing[0].prompt != 0;
            self.hold_landings_back(may_fit && !may_land && has_prompt, due);
        }
        let searched = (may_fit && may_land)
            .then(|| self.general.take_under(pages as usize, (self.size - kept) as usize));
        if searched == Some(None) {
            self.too_long = self.too_long.min(pages);
        }
        let general = searched.flatten();
        let page = general.or_else(|| self.reserve_for(&want, is_next)?.take(pages as usize));
        if line == usize::from(DEEPEST_REPLY) {
            self.loan = Loan::Never;
        }
        let holder = &mut self.holders[usize::from(conn)];
        if is_first && line == 0 && page.is_some() {
            (holder.claim, holder.served) = (0, holder.served.wrapping_add(1));
        }
        if general.is_some() {
            self.free -= pages;
            holder.landing.prompt += pages;
            self.landing[usize::from(holder.is_silent)].prompt += pages;
            holder.pages += if is_reply { 0 } else { pages };
            holder.requests[kind] += u32::from(!is_reply);
        }
        if page.is_none() {
            if !self.waiting.contains(conn) {
                (holder.least, holder.is_entitled) = (pages, false);
            }
            (holder.least, holder.is_entitled) =
                (holder.least.min(pages), holder.is_entitled | is_entitled);
            self.waiting.push(conn);
            self.timers[line].is_fresh = true;
            self.timers[line].is_reply_fresh |= is_reply;
        } else if is_reply
            && want.was_refused
            && let Some(nanos) = &mut self.timers[line].reply_nanos
        {
            *nanos = 0;
        }
        if is_next && page.is_some() {
            let timer = &mut self.timers[line];
            (timer.nanos, timer.moves) = (0, timer.moves.wrapping_add(1));
        }
        if is_first && (page.is_some() || (line == 0 && !is_entitled)) {
            self.step_out(conn, line, due);
        }
        page.map(|page| page as u32)
    }

    fn reserve_for(&self, want: &Want, is_next: bool) -> Option<&Pages> {
        match want.line.checked_sub(1) {
            Some(nth) => self.reserves.get(nth).or(self.reserves.first()).filter(|_| is_next),
            None if matches!(self.loan, Loan::Granted) && want.is_first => {
                self.reserves.last().filter(|_| self.is_shut_out(want.conn))
            }
            None => None,
        }
    }

    fn try_borrowers(&self, due: &mut ReadyQueue) {
        if matches!(self.loan, Loan::Granted) {
            self.waiting.iter().filter(|&it| self.is_shut_out(it)).for_each(|it| due.push(it));
        }
    }

    /// For a connection that no longer wants what it stood there for.
    pub(super) fn leave_line(&mut self, conn: ConnIndex, line: usize, due: &mut ReadyQueue) {
        if line == 0 {
            self.holders[usize::from(conn)].claim = 0;
        }
        self.step_out(conn, line, due);
    }

    fn step_out(&mut self, conn: ConnIndex, line: usize, due: &mut ReadyQueue) {
        let was_next = self.lines[line].front() == Some(conn);
        if self.lines[line].remove(conn) && was_next {
            if let Some(next) = self.lines[line].front() {
                due.push(next);
            }
            if line == 0 {
                self.first_awaits_landings = false;
                self.try_all(due);
            }
        }
    }

    /// For the first in line, which smaller bodies would otherwise starve.
    fn hold_landings_back(&mut self, holds: bool, due: &mut ReadyQueue) {
        if std::mem::replace(&mut self.first_awaits_landings, holds) && !holds {
            self.try_all(due);
        }
    }

    /// For a body that is landing in any buffer, and that has become slow or else has ended.
    pub(super) fn update_landing(
        &mut self,
        conn: ConnIndex,
        body: &Inbound,
        has_ended: bool,
        due: &mut ReadyQueue,
    ) {
        if !body.page().is_some_and(|page| self.general.contains(page as usize)) {
            return;
        }
        let (holder, pages) =
            (&mut self.holders[usize::from(conn)], body.source.len.div_ceil(PAGE) as u32);
        for landing in [&mut self.landing[usize::from(holder.is_silent)], &mut holder.landing] {
            *landing.of(has_ended && body.is_slow()) -= pages;
            landing.slow += if has_ended { 0 } else { pages };
        }
        self.try_firsts_and_all(due);
    }

    /// A silent peer keeps what it has, and waits for nothing.
    pub(super) fn set_silent(&mut self, conn: ConnIndex, is_silent: bool, due: &mut ReadyQueue) {
        let holder = &mut self.holders[usize::from(conn)];
        if std::mem::replace(&mut holder.is_silent, is_silent) == is_silent {
            return;
        }
        for is_slow in [false, true] {
            *self.landing[usize::from(!is_silent)].of(is_slow) -= *holder.landing.of(is_slow);
            *self.landing[usize::from(is_silent)].of(is_slow) += *holder.landing.of(is_slow);
        }
        (0..LEVELS).for_each(|line| self.leave_line(conn, line, due));
        self.try_firsts_and_all(due);
    }

    fn try_firsts_and_all(&mut self, due: &mut ReadyQueue) {
        self.lines.iter().filter_map(ReadyQueue::front).for_each(|first| due.push(first));
        self.try_all(due);
    }

    fn try_all(&mut self, due: &mut ReadyQueue) {
        (self.untried, self.too_long) = (0..self.waiting.len(), u32::MAX);
        // Serving any connection goes on to the others.
        if let Some(first) = self.next_to_try() {
            due.push(first);
        }
    }

    /// `requester` is the connection whose request had the `len` bytes, if that is still there.
    pub(super) fn give(
        &mut self,
        page: usize,
        len: usize,
        requester: Option<ConnIndex>,
        due: &mut ReadyQueue,
    ) {
        let pages = len.div_ceil(PAGE);
        self.lines.iter().filter_map(ReadyQueue::front).for_each(|first| due.push(first));
        if let Some(reserve) = self.reserves.iter().find(|reserve| reserve.contains(page)) {
            reserve.give(page, pages);
            return self.try_borrowers(due);
        }
        self.general.give(page, pages);
        self.free += pages as u32;
        if self.free == self.size && matches!(self.loan, Loan::Granted) {
            self.loan = Loan::Withheld(Stopwatch::default());
        }
        if let Some(conn) = requester {
            let (holder, kind) = (&mut self.holders[usize::from(conn)], len <= MAX_SMALL);
            holder.pages -= pages as u32;
            holder.requests[usize::from(kind)] -= 1;
            if holder.requests[usize::from(kind)] == 0 && self.waiting.contains(conn) {
                due.push(conn);
            }
        }
        self.try_all(due);
    }

    /// The next connection that waits for no more than it could have now.
    #[inline]
    pub(super) fn next_to_try(&mut self) -> Option<ConnIndex> {
        while !self.untried.is_empty() {
            let conn = self.waiting.get(self.untried.start)?;
            let holder = &self.holders[usize::from(conn)];
            if holder.least <= self.free.min(self.too_long - 1)
                && self.may_land(holder.least, false)
                && (holder.is_entitled || self.is_within_share(holder, holder.least))
            {
                self.waiting.remove_at(self.untried.start);
                self.untried.end -= 1;
                return Some(conn);
            }
            self.untried.start += 1;
        }
        None
    }

    /// Nothing of the connection's waits any more, and what it holds is nobody's from now on.
    pub(super) fn forget(&mut self, conn: ConnIndex) {
        self.holders[usize::from(conn)] = Holder::default();
    }

    /// Whether the first in a reply's line has had no room for `grace`. Whoever is turned away then should
    /// not wait that long again. But one that `is_behind_request` is not to blame for that request's wait.
    pub(super) fn has_exceeded_grace(
        &self,
        line: usize,
        is_behind_request: bool,
        grace: u64,
    ) -> bool {
        let LineTimer { nanos, reply_nanos, .. } = self.timers[line];
        nanos >= grace && (!is_behind_request || reply_nanos >= Some(grace))
    }

    pub(super) fn tick(&mut self, elapsed: u64, grace: u64, due: &mut ReadyQueue) {
        let shut_out = self.waiting.iter().filter(|&it| self.is_shut_out(it)).min();
        let key = shut_out
            .map(|it| u64::from(it) << 16 | u64::from(self.holders[usize::from(it)].served));
        if let Loan::Withheld(stopwatch) = &mut self.loan
            && stopwatch.run(key, elapsed)
        {
            self.loan = Loan::Granted;
        }
        self.try_borrowers(due);
        for (line, timer) in self.lines.iter().zip(&mut self.timers) {
            let was_refused = std::mem::take(&mut timer.is_fresh) && timer.nanos >= grace;
            let waited =
                if std::mem::take(&mut timer.is_filling) { 0 } else { timer.nanos + elapsed };
            // After `grace`, those that wait try again at every tick.
            let has_reply = std::mem::take(&mut timer.is_reply_fresh)
                || (timer.reply_nanos.is_some() && timer.nanos < grace && !line.is_empty());
            timer.nanos = if line.is_empty() && !was_refused { 0 } else { waited };
            timer.reply_nanos =
                has_reply.then(|| timer.nanos.min(timer.reply_nanos.unwrap_or(0) + elapsed));
            if timer.nanos >= grace {
                line.iter().for_each(|conn| due.push(conn));
            }
        }
    }

    /// For a body that is landing at `page`. In a reserve, the line then waits for the link, however
    /// slow, and not for the application.
    pub(super) fn note_filling(&mut self, page: u32, line: usize) {
        self.timers[line].is_filling |= page as usize >= self.reserves[0].first();
    }

    /// The application is making room again.
    pub(super) fn reset_stall_timers(&mut self) {
        let empty = self.lines.iter().zip(&mut self.timers).filter(|(line, _)| line.is_empty());
        empty.for_each(|(_, timer)| timer.nanos = 0);
    }

    /// In the general part.
    pub(super) fn bytes_held_by(&self, conn: ConnIndex) -> usize {
        self.holders[usize::from(conn)].pages as usize * PAGE
    }

    #[cfg(any(test, fuzzing))]
    pub(super) fn is_all_home(&self) -> bool {
        let in_use: usize = self.reserves.iter().chain([&self.general]).map(Pages::in_use).sum();
        (in_use, self.free, self.landing) == (0, self.size, Default::default())
            && self.lines.iter().all(ReadyQueue::is_empty)
    }
}
