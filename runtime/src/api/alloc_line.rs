//! Allocations that wait for the send arena, in the order that they came, except that a deeper one
//! passes those that do not fit. Whoever frees pages grants them, and the reactor completes the operation.

use super::buf::Buf;
use super::pool_inner::PoolInner;
use super::reply_shares::{Caller, Charge, ReplyShares};
use crate::layout::{Geometry, Release};
use crate::level::{DEEPEST_REPLY, LEVELS};
use crate::memory::{Arena, PAGE, STRIDE};
use crate::sys::lock;
use std::collections::BTreeMap;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, fence};
use std::sync::{Arc, Mutex, MutexGuard};
use std::task::Waker;

/// Each of this many levels below the first has a zone of the arena that shallower ones leave it.
const ZONES: usize = 3;
/// A zone is this small a share of the arena.
const ZONE_SHARE: usize = 12;

pub(super) struct Claim {
    pub pages: usize,
    ring: u8,
    slot: u16,
}

struct Queues {
    last_ticket: u64,
    /// By level and ticket.
    waiting: [BTreeMap<u64, Claim>; LEVELS],
    /// The first pages of those that have not been collected.
    granted: BTreeMap<u64, usize>,
    /// With the claims that are kept out of the line, since their callers have had their share.
    shares: ReplyShares,
}

/// `SeqCst` throughout: a waiter raises a flag and then looks at the pages, and a giver frees pages
/// and then looks at the flag, so one of them sees the other.
pub(super) struct AllocLine {
    is_waiting: AtomicBool,
    /// Pages were freed, and whoever has the lock is to look again. So freeing never waits.
    is_stale: AtomicBool,
    /// In pages.
    zone: usize,
    queues: Mutex<Queues>,
}

impl AllocLine {
    pub(super) fn new(geometry: &Geometry, forwards: bool) -> Self {
        let zone = geometry.send_general / ZONE_SHARE / STRIDE * STRIDE / PAGE;
        let (is_waiting, is_stale, waiting, granted) = Default::default();
        let queues =
            Queues { last_ticket: 0, waiting, granted, shares: ReplyShares::new(geometry) };
        Self { is_waiting, is_stale, zone: if forwards { zone } else { 0 }, queues: queues.into() }
    }

    #[inline]
    pub(super) fn is_waiting(&self) -> bool {
        self.is_waiting.load(SeqCst)
    }

    /// Follows a take outside the line. A long one that loses a race gives back what it had claimed,
    /// and a grant may have found that taken.
    #[inline]
    pub(super) fn follow_take(&self, pool: &PoolInner, pages: usize) {
        if pages > STRIDE / PAGE && self.is_waiting() {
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

    /// Works on the queues. Whoever has freed pages meanwhile has left it to this thread to grant them.
    fn with_queues<T>(&self, pool: &PoolInner, work: impl FnOnce(&mut Queues) -> T) -> T {
        let mut queues = lock(&self.queues);
        let result = work(&mut queues);
        while let Some((ticket, claim)) = queues.shares.admit_deferred() {
            queues.waiting[usize::from(DEEPEST_REPLY)].insert(ticket, claim);
        }
        if !queues.waiting.iter().all(BTreeMap::is_empty) {
            self.is_waiting.store(true, SeqCst);
        }
        drop(queues);
        if self.is_waiting() {
            self.serve(pool);
        }
        result
    }

    pub(super) fn discharge(&self, pool: &PoolInner, caller: Caller, pages: usize) {
        let server = self.with_queues(pool, |Queues { shares, .. }| {
            shares.discharge(caller, pages);
            shares.server.take()
        });
        server.into_iter().for_each(Waker::wake);
    }

    pub(super) fn is_at_its_share(&self, pool: &PoolInner, caller: Caller, server: &Waker) -> bool {
        let (is_at_share, _displaced) = self.with_queues(pool, |Queues { shares, .. }| {
            let is_at_share = shares.is_at_its_share(caller);
            (is_at_share, is_at_share.then(|| shares.server.replace(server.clone())))
        });
        is_at_share
    }

    fn grant(&self, pool: &PoolInner, mut queues: MutexGuard<'_, Queues>) {
        let Queues { waiting, granted, .. } = &mut *queues;
        while let Some((level, page)) = self.take_for_next(pool, waiting) {
            let (ticket, Claim { ring, slot, .. }) = waiting[level].pop_first().expect("it waits");
            granted.insert(ticket, page);
            pool.release(Release::Granted { ring, slot, ticket: ticket as u32 });
        }
        if waiting.iter().all(BTreeMap::is_empty) {
            self.is_waiting.store(false, SeqCst);
        }
    }

    /// Returns the level whose first has its pages now, and the first of those.
    fn take_for_next(
        &self,
        pool: &PoolInner,
        waiting: &[BTreeMap<u64, Claim>; LEVELS],
    ) -> Option<(usize, usize)> {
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
                _ => self.take(pool, pages, level as u8),
            };
            if let Some(page) = page {
                return Some((level, page));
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
    /// Of the request whose reply it is for.
    charge: Option<Arc<Charge>>,
}

impl Allocation {
    pub(super) fn new(
        pool: &Arc<PoolInner>,
        len: usize,
        level: u8,
        charge: Option<Arc<Charge>>,
    ) -> Self {
        Self { pool: Arc::clone(pool), len, level, ticket: 0, page: None, charge }
    }

    fn pages(&self) -> usize {
        self.len.div_ceil(PAGE).max(1)
    }

    /// Returns the ticket that the reactor is to wait for, or 0 if it need not.
    pub(super) fn start(&mut self, ring: u8, slot: u16) -> u32 {
        let (pool, line, pages) = (&*self.pool, &self.pool.line, self.pages());
        let admit = |charge| line.with_queues(pool, |queues| queues.shares.admit(charge, pages));
        let unadmitted = self.charge.as_ref().filter(|&charge| !admit(charge));
        if unadmitted.is_none() && !line.is_waiting() {
            self.page = line.take(pool, pages, self.level);
        }
        if self.page.is_some() {
            line.follow_take(pool, pages);
            return 0;
        }
        self.ticket = line.with_queues(pool, |queues| {
            queues.last_ticket += if queues.last_ticket as u32 == u32::MAX { 2 } else { 1 };
            let (ticket, claim) = (queues.last_ticket, Claim { pages, ring, slot });
            match unadmitted {
                Some(charge) => queues.shares.defer(ticket, claim, charge),
                None => _ = queues.waiting[usize::from(self.level)].insert(ticket, claim),
            }
            ticket
        });
        self.ticket as u32
    }

    /// Leaves the line. Returns the buffer, if it has been granted.
    pub(super) fn finish(&mut self) -> Option<Buf> {
        let ticket = std::mem::take(&mut self.ticket);
        if ticket != 0 {
            self.page = self.pool.line.with_queues(&self.pool, |queues| {
                queues.waiting[usize::from(self.level)].remove(&ticket);
                self.charge.as_ref().and_then(|charge| queues.shares.withdraw(ticket, charge));
                queues.granted.remove(&ticket)
            });
        }
        self.page.take().map(|page| self.pool.new_buf(page, self.len))
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        self.finish();
    }
}
