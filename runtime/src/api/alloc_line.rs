//! Allocations that wait for the send arena, in the order that they came, except that a deeper one
//! passes those that do not fit, and a short one those that only scattered buffers hold up.
//! Whoever frees pages grants them, and the reactor completes the operation.

use super::buf::Buf;
use super::pool_inner::PoolInner;
use crate::layout::Release;
use crate::level::{DEEPEST_REPLY, LEVELS};
use crate::memory::{Arena, PAGE, STRIDE};
use crate::sys::lock;
use std::collections::BTreeMap;
use std::iter::successors;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU8, AtomicUsize, fence};
use std::sync::{Arc, Mutex, MutexGuard};

/// Each of this many levels below the first has a zone of the arena that shallower ones leave it.
const ZONES: usize = 3;
/// A zone is this small a share of the arena.
const ZONE_SHARE: usize = 12;
/// Short allocations that pass a long one keep to at most this small a share, so that room can gather in the rest.
const PASSING_SHARE: usize = 8;
/// The most pages of a short allocation.
const SHORT: usize = STRIDE / PAGE;

struct Claim {
    pages: usize,
    ring: u8,
    slot: u16,
}

#[derive(Default)]
struct Queues {
    last_ticket: u64,
    /// By level and ticket.
    waiting: [BTreeMap<u64, Claim>; LEVELS],
    /// The first pages of those that have not been collected.
    granted: BTreeMap<u64, usize>,
}

/// `SeqCst` throughout: a waiter raises a flag and then looks at the pages, and a giver frees pages
/// and then looks at the flag, so one of them sees the other.
pub(super) struct AllocLine {
    is_waiting: AtomicBool,
    /// Pages were freed, and whoever has the lock is to look again. So freeing never waits.
    is_stale: AtomicBool,
    /// Short allocations may pass those that wait, among this many pages. `Relaxed`: it is only a policy.
    passing: AtomicUsize,
    /// The deepest level of a request's allocation so far. `Relaxed` likewise.
    deepest: AtomicU8,
    /// In pages.
    zone: usize,
    queues: Mutex<Queues>,
}

impl AllocLine {
    pub(super) fn new(arena_bytes: usize, forwards: bool) -> Self {
        let zone = if forwards { arena_bytes / ZONE_SHARE / STRIDE * STRIDE / PAGE } else { 0 };
        let (is_waiting, is_stale, passing, deepest, queues) = Default::default();
        Self { is_waiting, is_stale, passing, deepest, zone, queues }
    }

    #[inline]
    pub(super) fn is_waiting(&self) -> bool {
        self.is_waiting.load(SeqCst)
    }

    /// Follows a take outside the line. A long one that loses a race gives back what it had claimed,
    /// and a grant may have found that taken.
    #[inline]
    pub(super) fn follow_take(&self, pool: &PoolInner, pages: usize) {
        if pages > SHORT && self.is_waiting() {
            self.serve(pool);
        }
    }

    /// Grants what fits now.
    #[cold]
    pub(super) fn serve(&self, pool: &PoolInner) {
        self.is_stale.store(true, SeqCst);
        // The fence orders a look at the flag after an unlock, and a try at the lock after the flag.
        while {
            fence(SeqCst);
            self.is_stale.load(SeqCst)
        } && let Ok(queues) = self.queues.try_lock()
        {
            self.is_stale.store(false, SeqCst);
            fence(SeqCst);
            self.grant(pool, queues);
        }
    }

    fn grant(&self, pool: &PoolInner, mut queues: MutexGuard<'_, Queues>) {
        let Queues { waiting, granted, .. } = &mut *queues;
        loop {
            let in_turn = self.take_for_next(pool, waiting);
            let Some((level, ticket, page)) =
                in_turn.or_else(|| self.take_for_passer(pool, waiting))
            else {
                break;
            };
            let Claim { ring, slot, .. } = waiting[level].remove(&ticket).expect("it waits");
            granted.insert(ticket, page);
            pool.release(Release::Granted {
                ring,
                slot,
                ticket: ticket as u32,
                has_passed: in_turn.is_none(),
            });
        }
        if waiting.iter().all(BTreeMap::is_empty) {
            self.is_waiting.store(false, SeqCst);
        }
    }

    /// For an allocation that is outside the line while others wait.
    pub(super) fn take_in_passing(&self, pool: &PoolInner, pages: usize) -> Option<usize> {
        (pages <= SHORT)
            .then(|| pool.arena.general.take_under(pages, self.passing.load(Relaxed)))?
    }

    /// As [`Self::take_for_next`], for when that finds nothing. A long allocation that does not fit a nearly empty
    /// arena waits for scattered buffers, which may be kept for good, and must not stop all others meanwhile.
    fn take_for_passer(
        &self,
        pool: &PoolInner,
        waiting: &[BTreeMap<u64, Claim>; LEVELS],
    ) -> Option<(usize, u64, usize)> {
        let firsts = waiting.iter().filter_map(BTreeMap::first_key_value);
        let longest = firsts.map(|(_, claim)| claim.pages).max()?;
        let (general, limit) = (&pool.arena.general, self.limit(pool, longest, 0));
        let is_scattered = self.is_scattered(pool, longest);
        // They get no pages that are all that it is waiting for.
        let sizes = successors(is_scattered.then_some(limit / PASSING_SHARE), |it| Some(it / 2));
        let among =
            sizes.take_while(|&it| it >= SHORT).find(|&it| !general.might_fit(longest, it, limit));
        self.passing.store(among.unwrap_or(0), Relaxed);
        among?;
        waiting.iter().enumerate().rev().find_map(|(level, claims)| {
            let (&ticket, claim) = claims.iter().find(|(_, claim)| claim.pages <= SHORT)?;
            Some((level, ticket, self.take_in_passing(pool, claim.pages)?))
        })
    }

    /// For a claim that does not fit.
    fn is_scattered(&self, pool: &PoolInner, pages: usize) -> bool {
        pages > SHORT && 2 * pool.arena.general.in_use() + pages <= self.limit(pool, pages, 0)
    }

    /// A claim that only scattered buffers hold up may have the zones of levels that have never been used.
    fn take_unused_zones(&self, pool: &PoolInner, pages: usize) -> Option<usize> {
        let general = &pool.arena.general;
        self.is_scattered(pool, pages).then(|| match self.deepest.load(Relaxed) {
            0 => general.take(pages),
            deepest => general.take_over(pages, self.limit(pool, 1, deepest)),
        })?
    }

    /// Returns the level and the ticket of one that has its pages now, and the first of those.
    fn take_for_next(
        &self,
        pool: &PoolInner,
        waiting: &[BTreeMap<u64, Claim>; LEVELS],
    ) -> Option<(usize, u64, usize)> {
        let firsts = waiting.iter().enumerate().filter_map(|(level, claims)| {
            claims.first_key_value().map(|(&ticket, claim)| (ticket, level, claim.pages))
        });
        // The last that did not fit: its ticket and level, and the pages that it may use.
        let mut passed: Option<(u64, usize, usize)> = None;
        loop {
            let is_next =
                |it: &(u64, usize, usize)| passed.is_none_or(|by| it.0 > by.0 && it.1 > by.1);
            let (ticket, level, pages) = firsts.clone().filter(is_next).min()?;
            let Arena { general, reserve, .. } = &pool.arena;
            let page = match passed {
                // Replies keep out of its way, or the pages would never gather for a long claim.
                Some((.., limit))
                    if level == usize::from(DEEPEST_REPLY) && pages <= reserve.len() =>
                {
                    reserve.take(pages).or_else(|| general.take_over(pages, limit))
                }
                _ => self
                    .take(pool, pages, level as u8)
                    .or_else(|| self.take_unused_zones(pool, pages)),
            };
            if let Some(page) = page {
                return Some((level, ticket, page));
            }
            passed = Some((ticket, level, self.limit(pool, pages, level as u8)));
        }
    }

    fn take(&self, pool: &PoolInner, pages: usize, level: u8) -> Option<usize> {
        if level == DEEPEST_REPLY {
            return pool.arena.take(pages, true);
        }
        pool.arena.general.take_under(pages, self.limit(pool, pages, level))
    }

    /// How many of the general part's pages a claim may look among.
    fn limit(&self, pool: &PoolInner, pages: usize, level: u8) -> usize {
        let limit = pool.arena.general.len() - ZONES.saturating_sub(level.into()) * self.zone;
        limit.max(pages.next_multiple_of(STRIDE / PAGE))
    }
}

/// An `Op::alloc`. Dropping it leaves the line, or gives the pages back.
pub(super) struct Allocation {
    pool: Arc<PoolInner>,
    len: usize,
    pub level: u8,
    /// 0 unless it has joined the line.
    ticket: u64,
    page: Option<usize>,
}

impl Allocation {
    pub(super) fn new(pool: &Arc<PoolInner>, len: usize, level: u8) -> Self {
        Self { pool: Arc::clone(pool), len, level, ticket: 0, page: None }
    }

    fn pages(&self) -> usize {
        self.len.div_ceil(PAGE).max(1)
    }

    /// Returns the ticket that the reactor is to wait for, or 0 if it need not.
    pub(super) fn start(&mut self, ring: u8, slot: u16) -> u32 {
        let (line, pages) = (&self.pool.line, self.pages());
        if (line.deepest.load(Relaxed) + 1..DEEPEST_REPLY).contains(&self.level) {
            line.deepest.fetch_max(self.level, Relaxed);
        }
        self.page =
            (!line.is_waiting()).then(|| line.take(&self.pool, pages, self.level)).flatten();
        if self.page.is_none() {
            let mut queues = lock(&line.queues);
            queues.last_ticket += if queues.last_ticket as u32 == u32::MAX { 2 } else { 1 };
            self.ticket = queues.last_ticket;
            queues.waiting[usize::from(self.level)]
                .insert(self.ticket, Claim { pages, ring, slot });
            line.is_waiting.store(true, SeqCst);
            drop(queues);
            line.serve(&self.pool);
        } else {
            line.follow_take(&self.pool, pages);
        }
        self.ticket as u32
    }

    /// Leaves the line. Returns the buffer, if it has been granted.
    pub(super) fn finish(&mut self) -> Option<Buf> {
        let ticket = std::mem::take(&mut self.ticket);
        if ticket != 0 {
            let mut queues = lock(&self.pool.line.queues);
            queues.waiting[usize::from(self.level)].remove(&ticket);
            self.page = queues.granted.remove(&ticket);
            drop(queues);
            self.pool.line.serve(&self.pool);
        }
        self.page.take().map(|page| self.pool.new_buf(page, self.len))
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        self.finish();
    }
}
