//! The receive side of the pool, and the credits that it backs.
//!
//! Every credit that a peer has is a promise of one small buffer, and so is a call while there are
//! any to set aside. All other bodies wait with their senders until there is room. So whatever
//! arrives has somewhere to go, a link is always drained, and replies and cancels never wait behind
//! requests. A connection is promised one buffer of its own, and borrows more.

use super::ConnIndex;
use super::acks::REQUEST_LANES;
use super::ready::ReadyQueue;
use super::rx_arena::{RxArena, Want};
use crate::error::Result;
use crate::layout::{Geometry, SMALL_PAGES};
use crate::memory::{PAGE, Span};

/// What a message's place in the reactor stands on.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Backing {
    /// These two come with a small buffer.
    Credit,
    Promise,
    Lane,
    /// For a read, or a reply that had no promise. There is one for each operation.
    Spare,
}

/// Below this window, credits go back only with other frames or on request, so that a call at
/// depth 1 costs no frame of its own.
const EAGER_WINDOW: u32 = 8;

/// One connection's promises. `window` = `granted` + `to_return` + `deficit` + those parked.
#[derive(Clone, Copy, Default)]
pub(super) struct Credits {
    pub window: u32,
    /// Credits that the peer has.
    pub granted: u32,
    /// Credits that the next frame will give it.
    pub to_return: u32,
    /// Whether a frame has left since the last tick.
    pub has_spoken: bool,
    /// Credits that wait for the application to drop a buffer.
    deficit: u32,
    small_held: u32,
    lanes_in_use: u8,
    /// Tells the buffers of the index's current connection from those of earlier ones.
    epoch: u32,
}

/// Who a buffer is charged to; kept for its first page.
#[derive(Clone, Copy, Default)]
struct Charge {
    len: u32,
    epoch: u32,
    conn: ConnIndex,
    is_reply: bool,
    with_application: bool,
}

pub(crate) struct RxPool {
    pool: Span,
    first_page: usize,
    first_large_page: usize,
    small_free: Vec<u32>,
    pub(super) arena: RxArena,
    charges: Box<[Charge]>,
    credits: Box<[Credits]>,
    /// Small buffers that are not promised, for requests and for replies.
    request_promises: usize,
    pub(super) reply_promises: usize,
    /// With no more `request_promises` than this, no connection that waits can be lent any.
    too_few: usize,
    spares: usize,
    /// Indexes without a session, each of which has a request buffer kept for it.
    vacant: usize,
    request_buffers: usize,
    max_window: u32,
    /// Some connection could not borrow its fair share.
    pub(super) contended: bool,
    pub bytes_in_use: usize,
    pub high_water: usize,
}

impl RxPool {
    /// How many messages can have a [`Backing`] at once.
    pub(super) fn backings(geometry: &Geometry) -> usize {
        let lanes = geometry.connections * REQUEST_LANES;
        geometry.small_buffers() + lanes + geometry.rings * geometry.slots
    }

    pub(super) fn new(geometry: &Geometry, pool: Span, max_window: usize) -> Self {
        let (first_page, connections) = (geometry.small_start() / PAGE, geometry.connections);
        let small = (0..geometry.small_buffers()).rev();
        Self {
            pool,
            first_page,
            first_large_page: geometry.receive_start() / PAGE,
            small_free: small.map(|nth| (first_page + nth * SMALL_PAGES) as u32).collect(),
            arena: RxArena::new(geometry),
            charges: vec![Charge::default(); geometry.pool_len() / PAGE - first_page].into(),
            credits: vec![Credits::default(); connections].into(),
            request_promises: geometry.request_buffers,
            reply_promises: geometry.reply_buffers,
            too_few: 0,
            spares: geometry.rings * geometry.slots,
            vacant: connections,
            request_buffers: geometry.request_buffers,
            max_window: max_window as u32,
            contended: false,
            bytes_in_use: 0,
            high_water: 0,
        }
    }

    #[inline]
    pub(super) fn credits(&mut self, conn: ConnIndex) -> &mut Credits {
        &mut self.credits[usize::from(conn)]
    }

    /// The credits for a frame that is certain to be sent.
    #[inline]
    pub(super) fn take_credits(&mut self, conn: ConnIndex) -> u32 {
        let credits = self.credits(conn);
        let given = std::mem::take(&mut credits.to_return);
        (credits.granted, credits.has_spoken) = (credits.granted + given, true);
        given
    }

    /// Whether enough credits wait to be worth a frame of their own.
    #[inline]
    pub(super) fn credits_are_due(&self, conn: ConnIndex) -> bool {
        let Credits { window, to_return, .. } = self.credits[usize::from(conn)];
        window >= EAGER_WINDOW && 2 * to_return >= window
    }

    pub(super) fn window(&self, conn: ConnIndex) -> u32 {
        self.credits[usize::from(conn)].window
    }

    pub(super) fn small_held(&self, conn: ConnIndex) -> u32 {
        self.credits[usize::from(conn)].small_held
    }

    /// The application may hold every small buffer from connections that have gone, and need this one
    /// to pass them on. Then its credit is owed, and its lanes serve meanwhile.
    pub(super) fn open(&mut self, conn: ConnIndex) {
        let promised = self.request_promises.min(1);
        (self.request_promises, self.vacant) = (self.request_promises - promised, self.vacant - 1);
        self.too_few = self.too_few.saturating_sub(promised);
        let credits = self.credits(conn);
        (credits.window, credits.to_return) = (1, promised as u32);
        credits.deficit = 1 - credits.to_return;
    }

    /// Nothing of the session is parked any more.
    pub(super) fn close(&mut self, conn: ConnIndex) {
        let credits = *self.credits(conn);
        self.request_promises += (credits.window - credits.deficit) as usize;
        self.vacant += 1;
        *self.credits(conn) =
            Credits { epoch: credits.epoch.wrapping_add(1), ..Credits::default() };
        self.arena.forget(conn);
    }

    /// Returns whether the peer had a lane to use.
    pub(super) fn take_lane(&mut self, conn: ConnIndex) -> bool {
        let in_use = &mut self.credits(conn).lanes_in_use;
        let is_free = usize::from(*in_use) < REQUEST_LANES;
        *in_use += u8::from(is_free);
        is_free
    }

    /// Fails only while the NIC still fills the buffers of very many operations that have ended.
    pub(super) fn take_spare(&mut self) -> bool {
        self.spares.checked_sub(1).map(|left| self.spares = left).is_some()
    }

    #[inline]
    fn lendable(&self) -> usize {
        self.request_promises.saturating_sub(self.vacant)
    }

    /// What all connections can have at once, when the last of them leaves as much free as it borrows.
    fn fair_window(&self) -> u32 {
        let for_lending = self.request_buffers - self.credits.len();
        1 + (for_lending / (self.credits.len() - self.vacant + 1)) as u32
    }

    /// The buffers that a connection may be given now. It takes no more than it leaves free.
    fn share_of(&self, conn: ConnIndex) -> u32 {
        let Credits { window, small_held, deficit, .. } = self.credits[usize::from(conn)];
        let borrowed = (window + small_held - deficit).saturating_sub(1);
        let own = window == deficit && small_held == 0 && self.request_promises != 0;
        (self.lendable() as u32).saturating_sub(borrowed).div_ceil(2).max(own.into())
    }

    /// Takes a connection out of `to_lend` that need wait there no longer.
    #[cold]
    pub(super) fn next_to_lend(&mut self, to_lend: &mut ReadyQueue) -> Option<ConnIndex> {
        if self.request_promises <= self.too_few {
            return None;
        }
        let is_over =
            |conn| self.credits[usize::from(conn)].deficit == 0 || self.share_of(conn) != 0;
        let found = to_lend.iter().position(is_over);
        self.too_few = if found.is_some() { self.too_few } else { self.request_promises };
        to_lend.remove_at(found?)
    }

    /// The peer has run out of credit: makes up what the application holds, and widens the window
    /// by up to `wanted`. Returns whether it has to wait until others' buffers come back.
    pub(super) fn lend(&mut self, conn: ConnIndex, wanted: u32) -> bool {
        let (share, fair) = (self.share_of(conn), self.fair_window());
        let credits = &mut self.credits[usize::from(conn)];
        let most = if self.contended { fair.min(self.max_window) } else { self.max_window };
        let wanted = wanted.min(most.saturating_sub(credits.window));
        let repaid = credits.deficit.min(share);
        let widened = wanted.min(share - repaid);
        credits.deficit -= repaid;
        credits.window += widened;
        credits.to_return += repaid + widened;
        self.request_promises -= (repaid + widened) as usize;
        self.contended |= widened < wanted && credits.window < fair;
        let waits = credits.deficit != 0 && share == 0;
        if waits {
            self.too_few = self.too_few.min(self.request_promises);
        }
        waits
    }

    /// The peer has no use for `count` of its credits.
    pub(super) fn take_back(&mut self, conn: ConnIndex, count: u64) {
        let credits = self.credits(conn);
        let count = count.min(credits.granted.into()) as u32;
        (credits.granted, credits.to_return) = (credits.granted - count, credits.to_return + count);
        self.reclaim(conn, count);
    }

    /// Narrows a window by up to `count` of the credits that are waiting to go back.
    fn reclaim(&mut self, conn: ConnIndex, count: u32) {
        let credits = self.credits(conn);
        let count = count.min(credits.to_return).min(credits.window - credits.deficit.max(1));
        credits.to_return -= count;
        credits.window -= count;
        self.request_promises += count as usize;
    }

    /// While others go short, takes back what a connection has beyond its share.
    pub(super) fn share_out(&mut self, conn: ConnIndex) {
        if self.contended {
            self.reclaim(conn, self.window(conn).saturating_sub(self.fair_window()));
        }
    }

    /// Whether every buffer and promise is back.
    #[cfg(any(test, fuzzing))]
    pub(crate) fn is_all_home(&self, geometry: &Geometry) -> bool {
        let promises = [self.request_promises, self.reply_promises];
        promises == [geometry.request_buffers, geometry.reply_buffers]
            && self.small_free.len() == geometry.small_buffers()
            && self.spares == geometry.rings * geometry.slots
            && self.bytes_in_use == 0
            && self.arena.is_all_home()
    }

    #[inline]
    pub(super) fn span(&self, page: u32, len: usize) -> Span {
        self.pool.cut(page as usize * PAGE, len)
    }

    /// Keeps a promise.
    #[inline]
    pub(super) fn take_small(&mut self, conn: ConnIndex, is_reply: bool) -> u32 {
        let page = self.small_free.pop().expect("every promise has a buffer");
        self.charge(page, SMALL_PAGES * PAGE, conn, is_reply);
        page
    }

    /// As [`Self::take_small`], if `fill` succeeds in writing the buffer's first `len` bytes.
    #[inline(always)]
    pub(super) fn fill_small(
        &mut self,
        conn: ConnIndex,
        is_reply: bool,
        len: usize,
        fill: impl FnOnce(Span) -> Result<()>,
    ) -> Result<u32> {
        let &page = self.small_free.last().expect("every promise has a buffer");
        fill(self.span(page, len)).map(|()| self.take_small(conn, is_reply))
    }

    /// On `None`, the connection is served again when it is worth another try.
    pub(super) fn take_large(&mut self, want: Want, due: &mut ReadyQueue) -> Option<u32> {
        let page = self.arena.take(want, due)?;
        self.charge(page, want.len.next_multiple_of(PAGE), want.conn, want.is_reply);
        Some(page)
    }

    #[inline]
    fn charge(&mut self, page: u32, len: usize, conn: ConnIndex, is_reply: bool) {
        let epoch = self.credits(conn).epoch;
        self.charges[page as usize - self.first_page] =
            Charge { len: len as u32, epoch, conn, is_reply, with_application: false };
        self.bytes_in_use += len;
        self.high_water = self.high_water.max(self.bytes_in_use);
    }

    /// A message has left the reactor's hands, with the buffer at `page` if it had a body. Its
    /// backing is free again, unless that is a small buffer.
    #[inline(always)]
    pub(super) fn hand_over(&mut self, conn: ConnIndex, page: Option<u32>, backing: Backing) {
        if let Some(page) = page {
            self.charges[page as usize - self.first_page].with_application = true;
        }
        let is_small = page.is_some_and(|page| (page as usize) < self.first_large_page);
        match (backing, is_small) {
            (Backing::Lane, _) => self.credits(conn).lanes_in_use -= 1,
            (Backing::Spare, _) => self.spares += 1,
            (Backing::Promise, true) => {}
            (Backing::Promise, false) => self.reply_promises += 1,
            (Backing::Credit, false) => self.credits(conn).to_return += 1,
            (Backing::Credit, true) => {
                let lendable = self.lendable();
                let credits = &mut self.credits[usize::from(conn)];
                credits.small_held += 1;
                if credits.small_held as usize <= lendable {
                    credits.to_return += 1;
                    self.request_promises -= 1;
                } else {
                    credits.deficit += 1;
                }
            }
        }
    }

    /// Takes back a buffer that the application dropped; `false` if it had no such buffer.
    pub(crate) fn release(&mut self, page: u64, due: &mut ReadyQueue) -> bool {
        let charge = self.charges.get_mut((page as usize).wrapping_sub(self.first_page));
        let Some(charge) = charge.filter(|charge| charge.with_application) else { return false };
        charge.with_application = false;
        let Charge { len, epoch, conn, is_reply, .. } = *charge;
        self.bytes_in_use -= len as usize;
        let credits = Some(&mut self.credits[usize::from(conn)]);
        let credits = credits.filter(|credits| !is_reply && credits.epoch == epoch);
        if page as usize >= self.first_large_page {
            if is_reply {
                self.arena.reset_stall_timers();
            }
            self.arena.give(page as usize, len as usize, credits.map(|_| conn), due);
            return true;
        }
        self.small_free.push(page as u32);
        let Some(credits) = credits else {
            *(if is_reply { &mut self.reply_promises } else { &mut self.request_promises }) += 1;
            return true;
        };
        credits.small_held -= 1;
        if credits.deficit > 0 {
            (credits.deficit, credits.to_return) = (credits.deficit - 1, credits.to_return + 1);
            due.push(conn);
        } else {
            self.request_promises += 1;
        }
        true
    }
}
