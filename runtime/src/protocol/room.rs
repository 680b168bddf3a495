//! The receive side of the pool, and the credits that it backs.
//!
//! Every credit that a peer has, and every call in flight, is a promise of one small buffer. So
//! whatever arrives has somewhere to go, a link is always drained, and replies and cancels never
//! wait behind requests. A connection is promised one buffer of its own, and borrows more.

use super::Seat;
use super::agenda::Agenda;
use crate::layout::{Geometry, SMALL_PAGES};
use crate::memory::{Arena, PAGE, Span};
use crate::wire::MAX_SMALL;

/// One connection's promises. `window` = `granted` + `to_return` + `deficit` + those parked.
#[derive(Clone, Copy, Default)]
pub(super) struct Account {
    pub window: u32,
    /// Credits that the peer has.
    pub granted: u32,
    /// Credits that the next frame will give it.
    pub to_return: u32,
    /// Credits that wait for the application to drop a buffer.
    deficit: u32,
    small_held: u32,
    bytes_held: usize,
    /// Tells the buffers of the seat's current occupant from those of earlier ones.
    epoch: u32,
}

/// Who a run of pages is charged to; kept for its first page.
#[derive(Clone, Copy, Default)]
struct Charge {
    pages: u32,
    epoch: u32,
    seat: Seat,
    is_reply: bool,
    with_application: bool,
}

pub(crate) struct Room {
    pool: Span,
    first_page: usize,
    first_large_page: usize,
    small_free: Vec<u32>,
    arena: Arena,
    charges: Box<[Charge]>,
    accounts: Box<[Account]>,
    /// Small buffers that are not promised, for requests and for replies.
    request_promises: usize,
    pub(super) reply_promises: usize,
    /// Seats without a session, each of which has a request buffer kept for it.
    vacant: usize,
    request_buffers: usize,
    max_window: u32,
    small_quota: u32,
    byte_quota: usize,
    /// Some connection could not borrow its fair share.
    pub(super) contended: bool,
    /// Who waits for pages, for requests and for replies. Only the first in line is served, so
    /// that a large message is not starved by smaller ones.
    lines: [Agenda; 2],
    pub bytes_in_use: usize,
    pub high_water: usize,
}

impl Room {
    pub(super) fn new(geometry: &Geometry, pool: Span, max_window: usize) -> Self {
        let (first_page, seats) = (geometry.small_start() / PAGE, geometry.connections);
        let small = (0..geometry.small_buffers()).rev();
        Self {
            pool,
            first_page,
            first_large_page: geometry.receive_start() / PAGE,
            small_free: small.map(|nth| (first_page + nth * SMALL_PAGES) as u32).collect(),
            arena: geometry.receive_arena(),
            charges: vec![Charge::default(); geometry.pool_len() / PAGE - first_page].into(),
            accounts: vec![Account::default(); seats].into(),
            request_promises: geometry.request_buffers,
            reply_promises: geometry.reply_buffers,
            vacant: seats,
            request_buffers: geometry.request_buffers,
            max_window: max_window as u32,
            small_quota: (geometry.request_buffers - seats).div_ceil(2) as u32,
            byte_quota: geometry.receive_general / 2,
            contended: false,
            lines: [Agenda::new(seats), Agenda::new(seats)],
            bytes_in_use: 0,
            high_water: 0,
        }
    }

    #[inline(always)]
    pub(super) fn account(&mut self, seat: Seat) -> &mut Account {
        &mut self.accounts[usize::from(seat)]
    }

    pub(super) fn window(&self, seat: Seat) -> u32 {
        self.accounts[usize::from(seat)].window
    }

    /// Fails only while the application holds every small buffer from connections long gone.
    pub(super) fn open(&mut self, seat: Seat) -> bool {
        let can_open = self.request_promises > 0;
        if can_open {
            (self.request_promises, self.vacant) = (self.request_promises - 1, self.vacant - 1);
            let account = self.account(seat);
            (account.window, account.to_return) = (1, 1);
        }
        can_open
    }

    /// Nothing of the session is parked any more.
    pub(super) fn close(&mut self, seat: Seat, due: &mut Agenda) {
        let account = *self.account(seat);
        self.request_promises += (account.window - account.deficit) as usize;
        self.vacant += 1;
        *self.account(seat) =
            Account { epoch: account.epoch.wrapping_add(1), ..Account::default() };
        [false, true].into_iter().for_each(|is_reply| self.leave_line(seat, is_reply, due));
    }

    #[inline]
    pub(super) fn lendable(&self) -> usize {
        self.request_promises.saturating_sub(self.vacant)
    }

    fn fair_window(&self) -> u32 {
        (self.request_buffers / (self.accounts.len() - self.vacant).max(1)) as u32
    }

    /// The peer has run out of credit: makes up what the application holds, and widens the window
    /// by up to `wanted`. Returns whether more could be done if there were buffers to lend.
    pub(super) fn lend(&mut self, seat: Seat, wanted: u32) -> bool {
        let (lendable, fair) = (self.lendable() as u32, self.fair_window());
        let account = &mut self.accounts[usize::from(seat)];
        if account.small_held > self.small_quota {
            return false;
        }
        let most = if self.contended { fair.min(self.max_window) } else { self.max_window };
        let wanted = wanted.min(most.saturating_sub(account.window));
        let repaid = account.deficit.min(lendable);
        let widened = wanted.min(lendable - repaid);
        account.deficit -= repaid;
        account.window += widened;
        account.to_return += repaid + widened;
        self.request_promises -= (repaid + widened) as usize;
        self.contended |= widened < wanted && account.window < fair;
        account.deficit > 0
    }

    /// Narrows a window by up to `count` of the credits that are waiting to go back.
    pub(super) fn reclaim(&mut self, seat: Seat, count: u32) {
        let account = self.account(seat);
        let count = count.min(account.to_return).min(account.window - account.deficit.max(1));
        account.to_return -= count;
        account.window -= count;
        self.request_promises += count as usize;
    }

    /// While others go short, takes back what a connection has beyond its share.
    pub(super) fn share_out(&mut self, seat: Seat) {
        if self.contended {
            self.reclaim(seat, self.window(seat).saturating_sub(self.fair_window()));
        }
    }

    /// Whether every buffer and promise is back.
    #[cfg(any(test, fuzzing))]
    pub(crate) fn is_all_home(&self, geometry: &Geometry) -> bool {
        let promises = [self.request_promises, self.reply_promises];
        promises == [geometry.request_buffers, geometry.reply_buffers]
            && self.small_free.len() == geometry.small_buffers()
            && self.bytes_in_use + self.arena.pages_in_use() == 0
    }

    pub(crate) fn forget_contention(&mut self) {
        self.contended = false;
    }

    #[inline]
    pub(super) fn span(&self, page: u32, len: usize) -> Span {
        self.pool.cut(page as usize * PAGE, len)
    }

    /// Keeps a promise.
    #[inline]
    pub(super) fn take_small(&mut self, seat: Seat, is_reply: bool) -> u32 {
        let page = self.small_free.pop().expect("every promise has a buffer");
        self.charge(page, SMALL_PAGES, seat, is_reply);
        page
    }

    /// On `None`, the connection becomes due again when it is worth another try.
    pub(super) fn take_large(
        &mut self,
        seat: Seat,
        len: usize,
        is_reply: bool,
        due: &mut Agenda,
    ) -> Option<u32> {
        let (held, pages) = (self.account(seat).bytes_held, len.div_ceil(PAGE));
        if !is_reply && held > 0 && held + pages * PAGE > self.byte_quota {
            self.leave_line(seat, is_reply, due);
            return None;
        }
        let line = &mut self.lines[usize::from(is_reply)];
        line.push(seat);
        let page = (line.front() == Some(seat)).then(|| self.arena.take(pages, is_reply))?? as u32;
        self.leave_line(seat, is_reply, due);
        self.charge(page, pages, seat, is_reply);
        self.account(seat).bytes_held += if is_reply { 0 } else { pages * PAGE };
        Some(page)
    }

    pub(super) fn leave_line(&mut self, seat: Seat, is_reply: bool, due: &mut Agenda) {
        let line = &mut self.lines[usize::from(is_reply)];
        if line.remove(seat) {
            line.front().into_iter().for_each(|next| due.push(next));
        }
    }

    #[inline]
    fn charge(&mut self, page: u32, pages: usize, seat: Seat, is_reply: bool) {
        let epoch = self.account(seat).epoch;
        self.charges[page as usize - self.first_page] =
            Charge { pages: pages as u32, epoch, seat, is_reply, with_application: false };
        self.bytes_in_use += pages * PAGE;
        self.high_water = self.high_water.max(self.bytes_in_use);
    }

    /// A message has left the reactor's hands, with the buffer at `page` if it had a body. Its
    /// promise is free again, unless that is a small buffer.
    #[inline(always)]
    pub(super) fn hand_over(&mut self, seat: Seat, page: Option<u32>, is_reply: bool) {
        if let Some(page) = page {
            self.charges[page as usize - self.first_page].with_application = true;
        }
        let takes_promise = page.is_some_and(|page| (page as usize) < self.first_large_page);
        match (is_reply, takes_promise) {
            (true, true) => {}
            (true, false) => self.reply_promises += 1,
            (false, false) => self.account(seat).to_return += 1,
            (false, true) => {
                let can_borrow = self.lendable() > 0;
                let account = &mut self.accounts[usize::from(seat)];
                account.small_held += 1;
                if can_borrow && account.small_held <= self.small_quota {
                    account.to_return += 1;
                    self.request_promises -= 1;
                } else {
                    account.deficit += 1;
                }
            }
        }
    }

    /// Takes back a buffer that the application dropped; `false` if it had no such buffer.
    pub(super) fn release(&mut self, page: u64, due: &mut Agenda) -> bool {
        let charge = self.charges.get_mut((page as usize).wrapping_sub(self.first_page));
        let Some(charge) = charge.filter(|charge| charge.with_application) else { return false };
        charge.with_application = false;
        let Charge { pages, epoch, seat, is_reply, .. } = *charge;
        self.bytes_in_use -= pages as usize * PAGE;
        let account = Some(&mut self.accounts[usize::from(seat)]);
        let account = account.filter(|account| !is_reply && account.epoch == epoch);
        if page as usize >= self.first_large_page {
            self.arena.give(page as usize, pages as usize);
            if let Some(account) = account {
                account.bytes_held -= pages as usize * PAGE;
                due.push(seat);
            }
            self.lines.iter().filter_map(Agenda::front).for_each(|first| due.push(first));
            return true;
        }
        self.small_free.push(page as u32);
        let Some(account) = account else {
            *(if is_reply { &mut self.reply_promises } else { &mut self.request_promises }) += 1;
            return true;
        };
        account.small_held -= 1;
        if account.deficit > 0 {
            (account.deficit, account.to_return) = (account.deficit - 1, account.to_return + 1);
            due.push(seat);
        } else {
            self.request_promises += 1;
        }
        true
    }
}

/// Whether a body of this length goes in a small buffer.
pub(super) fn is_small(len: usize) -> bool {
    len <= MAX_SMALL
}
