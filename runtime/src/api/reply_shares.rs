//! Each caller's share of the send arena, for the replies of a server's handlers. Without it, a caller
//! that is slow to take its replies would fill the arena with them.

use super::alloc_line::Claim;
use super::client::Client;
use super::handles::Connection;
use super::pool_inner::PoolInner;
use crate::layout::Geometry;
use crate::memory::PAGE;
use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::task::Waker;

/// A connection, and a level of its requests: no level may wait for a shallower one.
pub(crate) type Caller = (Connection, u8);

/// A caller that holds less than this part of the arena is never refused.
const FLOOR_SHARE: usize = 16;

/// What one request has allocated for its reply. That counts until the handler and the reply have both
/// let go of this, whatever has become of the buffers.
pub(crate) struct Charge {
    pub(super) pool: Arc<PoolInner>,
    caller: Caller,
    /// The request's place in its server's order.
    serial: u64,
    /// `Relaxed`: it changes only under the line's lock, and `Arc` orders that before the drop.
    pages: AtomicUsize,
}

impl Charge {
    pub(crate) fn new(client: &Client, caller: Caller, serial: u64) -> Arc<Self> {
        Arc::new(Self { pool: Arc::clone(&client.pool().0.pool), caller, serial, pages: 0.into() })
    }

    pub(super) fn pages(&self) -> usize {
        self.pages.load(Relaxed)
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        if self.pages() != 0 && self.pool.fork_guard.is_parent() {
            self.pool.line.discharge(&self.pool, self.caller, self.pages());
        }
    }
}

impl Client {
    /// Whether the caller's next reply would have to wait. If so, `server` is woken once that may have changed.
    pub(crate) fn is_at_its_share(&self, caller: Caller, server: &Waker) -> bool {
        let pool = &self.pool().0.pool;
        pool.line.is_at_its_share(pool, caller, server)
    }
}

#[derive(Default)]
struct Account {
    pages: usize,
    /// Of its latest allocation.
    last_pages: usize,
}

/// By request and ticket. An allocation owns its charge too, so none ends here, under the lock.
type Deferred = BTreeMap<(u64, u64), (Claim, Arc<Charge>)>;

/// All lengths are in pages.
pub(super) struct ReplyShares {
    arena: usize,
    longest_reply: usize,
    charged: usize,
    accounts: BTreeMap<Caller, Account>,
    deferred: BTreeMap<Caller, Deferred>,
    /// Waits for a charge to end.
    pub server: Option<Waker>,
}

impl ReplyShares {
    pub(super) fn new(geometry: &Geometry) -> Self {
        let (arena, longest_reply) = (geometry.small_start() / PAGE, geometry.reserve / PAGE);
        let (accounts, deferred) = Default::default();
        Self { arena, longest_reply, charged: 0, accounts, deferred, server: None }
    }

    /// Beyond its floor, a caller takes no more than it leaves to the others.
    fn fits(&self, caller: Caller, pages: usize) -> bool {
        let held = self.accounts.get(&caller).map_or(0, |account| account.pages);
        held <= (self.arena - 1) / FLOOR_SHARE || held + self.charged + 2 * pages <= self.arena
    }

    pub(super) fn is_at_its_share(&self, caller: Caller) -> bool {
        self.deferred.contains_key(&caller)
            || self.accounts.get(&caller).is_some_and(|it| !self.fits(caller, it.last_pages))
    }

    /// Returns whether the pages are charged, and may be taken. A request that has begun goes on, or
    /// those that need two buffers could each have one.
    pub(super) fn admit(&mut self, charge: &Charge, pages: usize) -> bool {
        let is_next = !self.deferred.contains_key(&charge.caller);
        let admits = charge.pages() != 0 || (is_next && self.fits(charge.caller, pages));
        if admits {
            self.charge(charge, pages);
        }
        admits
    }

    /// What goes beyond the longest reply was for something else, and has been dropped as a rule.
    fn charge(&mut self, charge: &Charge, pages: usize) {
        let added = pages.min(self.longest_reply - charge.pages());
        let account = self.accounts.entry(charge.caller).or_default();
        (account.pages, account.last_pages) = (account.pages + added, pages);
        self.charged += added;
        charge.pages.fetch_add(added, Relaxed);
    }

    pub(super) fn discharge(&mut self, caller: Caller, pages: usize) {
        let account = self.accounts.get_mut(&caller).expect("it was charged");
        (account.pages, self.charged) = (account.pages - pages, self.charged - pages);
        if account.pages == 0 {
            self.accounts.remove(&caller);
        }
    }

    pub(super) fn defer(&mut self, ticket: u64, claim: Claim, charge: &Arc<Charge>) {
        let claims = self.deferred.entry(charge.caller).or_default();
        claims.insert((charge.serial, ticket), (claim, Arc::clone(charge)));
    }

    /// Takes a claim out of those that are deferred, if it is there.
    pub(super) fn withdraw(&mut self, ticket: u64, charge: &Charge) -> Option<Claim> {
        let claims = self.deferred.get_mut(&charge.caller)?;
        let (claim, _) = claims.remove(&(charge.serial, ticket))?;
        if claims.is_empty() {
            self.deferred.remove(&charge.caller);
        }
        Some(claim)
    }

    /// Charges the oldest deferred claim that fits now, and returns it with its ticket.
    pub(super) fn admit_deferred(&mut self) -> Option<(u64, Claim)> {
        let firsts = self.deferred.values().filter_map(BTreeMap::first_key_value);
        let fitting =
            firsts.filter(|(_, (claim, it))| it.pages() != 0 || self.fits(it.caller, claim.pages));
        let (&(_, ticket), (_, charge)) = fitting.min_by_key(|&(key, _)| key)?;
        let charge = Arc::clone(charge);
        let claim = self.withdraw(ticket, &charge)?;
        self.charge(&charge, claim.pages);
        Some((ticket, claim))
    }
}
