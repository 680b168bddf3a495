//! Each caller's share of the send arena, for the replies of a server's handlers. Without it, a caller
//! that is slow to take its replies would fill the arena with them.
//!
//! An allocation waits here before it takes a slot of the ring, since those that others need are few.

use crate::memory::PAGE;
use crate::sys::{Maker, lock};
use crate::wire::MAX_SMALL;
use crate::{Client, Connection};
use std::collections::{BTreeMap, BTreeSet};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};
use std::task::Waker;

/// A connection, and a level of its requests: no level may wait for a shallower one.
pub(super) type Caller = (Connection, u8);

/// A caller that holds less than this part of the arena never waits.
const FLOOR_SHARE: usize = 16;

/// The serial number of a request, and then that of its allocation.
type ClaimKey = (u64, u64);

/// Lengths are in bytes.
#[derive(Default)]
struct Account {
    /// What its requests have allocated, by their serial numbers, while their handlers run.
    begun: BTreeMap<u64, usize>,
    /// How many of its replies are on their way with such buffers.
    leaving: usize,
    /// By both of those.
    held: usize,
    /// The most that one request has allocated.
    longest: usize,
    /// The request that was last let beyond the share.
    exempt: Option<u64>,
    claims: BTreeMap<ClaimKey, (usize, Waker)>,
    last_claim: u64,
}

#[derive(Clone, Copy)]
struct Arena {
    len: usize,
    longest_reply: usize,
    held: usize,
    /// How many replies have given theirs back. A handler that fails only makes room for the next to be stuck.
    replies_taken: u64,
}

impl Arena {
    /// What handlers may have beyond their callers' shares. Those that have begun may need the rest to finish in.
    fn spare(&self) -> usize {
        self.len.saturating_sub(self.held + self.longest_reply.max(self.len / 4))
    }
}

impl Account {
    /// Beyond its floor, it takes no more than all callers leave free.
    fn fits(&self, len: usize, arena: &Arena) -> bool {
        self.held * FLOOR_SHARE < arena.len || self.held + arena.held + 2 * len <= arena.len
    }

    /// Handlers that each need a second buffer may hold the whole share. If no reply is on its way to free
    /// some, one of them at a time goes on.
    fn next_claim(&mut self, arena: &Arena) -> Option<ClaimKey> {
        let (&first, &(len, _)) = self.claims.first_key_value()?;
        if self.fits(len, arena) || self.leaving != 0 {
            return self.fits(len, arena).then_some(first);
        }
        let claim_of = |&serial: &u64| self.claims.range((serial, 0)..=(serial, u64::MAX)).next();
        let (&key, _) = match self.exempt.filter(|serial| self.begun.contains_key(serial)) {
            Some(serial) => claim_of(&serial),
            None => self.begun.keys().find_map(claim_of),
        }?;
        self.exempt = Some(key.0);
        Some(key)
    }

    fn admit(&mut self, arena: &mut Arena, woken: &mut Vec<Waker>) {
        while let Some((key, (len, waker))) =
            self.next_claim(arena).and_then(|key| self.claims.remove_entry(&key))
        {
            self.charge(key.0, len, arena);
            woken.push(waker);
        }
    }

    fn charge(&mut self, serial: u64, len: usize, arena: &mut Arena) {
        let charged = self.begun.entry(serial).or_default();
        // What goes beyond the longest reply was for something else, and has been dropped as a rule.
        let added = len.min(arena.longest_reply - *charged);
        *charged += added;
        self.longest = self.longest.max(*charged);
        (self.held, arena.held) = (self.held + added, arena.held + added);
    }

    fn discharge(&mut self, len: usize, arena: &mut Arena) {
        (self.held, arena.held) = (self.held - len, arena.held - len);
    }
}

struct Ledger {
    arena: Arena,
    accounts: BTreeMap<Caller, Account>,
    /// Those that have claims.
    waiting: BTreeSet<Caller>,
    /// Waits for a charge to end.
    server: Option<Waker>,
}

pub(super) struct ReplyShares {
    client: Client,
    /// A forked child may find the lock taken for good.
    maker: Maker,
    ledger: Mutex<Ledger>,
}

impl ReplyShares {
    pub(super) fn new(client: &Client) -> Arc<Self> {
        let config = client.config();
        let longest_reply = config.max_message.next_multiple_of(PAGE);
        let arena = Arena { len: config.send_bytes, longest_reply, held: 0, replies_taken: 0 };
        let ledger =
            Ledger { arena, accounts: BTreeMap::new(), waiting: BTreeSet::new(), server: None };
        Arc::new(Self {
            client: client.clone(),
            maker: Maker::this_process(),
            ledger: ledger.into(),
        })
    }

    /// Whether the caller's next reply would have to wait until it has taken others. If so, `server` is woken
    /// once that may have changed. Handlers that hold the share themselves may be waiting for its next call.
    pub(super) fn is_at_its_share(&self, caller: Caller, server: &Waker) -> bool {
        let Ledger { arena, accounts, server: known, .. } = &mut *lock(&self.ledger);
        let is_full = |it: &Account| !it.claims.is_empty() || !it.fits(it.longest, arena);
        let is_at_share = accounts.get(&caller).is_some_and(|it| it.leaving != 0 && is_full(it));
        if is_at_share && !known.as_ref().is_some_and(|known| known.will_wake(server)) {
            *known = Some(server.clone());
        }
        is_at_share
    }

    /// Changes a caller's account, and admits whatever fits then.
    fn update<T>(&self, caller: Caller, change: impl FnOnce(&mut Account, &mut Arena) -> T) -> T {
        let (mut ledger, mut woken) = (lock(&self.ledger), Vec::new());
        let Ledger { arena, accounts, waiting, server } = &mut *ledger;
        let account = accounts.entry(caller).or_default();
        let (held, claims) = (arena.held, account.claims.len());
        let result = change(account, arena);
        let (has_freed, has_withdrawn) = (arena.held < held, account.claims.len() < claims);
        account.admit(arena, &mut woken);
        if !account.claims.is_empty() {
            waiting.insert(caller);
        } else if account.held == 0 {
            accounts.remove(&caller);
        }
        if has_freed {
            waiting.retain(|caller| {
                accounts.get_mut(caller).is_some_and(|account| {
                    account.admit(arena, &mut woken);
                    !account.claims.is_empty()
                })
            });
        }
        woken.extend(server.take_if(|_| has_freed || has_withdrawn));
        drop(ledger);
        woken.into_iter().for_each(Waker::wake);
        result
    }
}

/// What one request has allocated for its reply. That counts until its handler has ended and its reply has
/// been taken, whatever has become of the buffers.
pub(super) struct Charge {
    shares: Arc<ReplyShares>,
    caller: Caller,
    /// The request's place in its server's order.
    serial: u64,
    /// The bytes that it has asked for. `Relaxed`: it guards no data.
    asked: AtomicUsize,
}

impl Charge {
    pub(super) fn new(shares: &Arc<ReplyShares>, caller: Caller, serial: u64) -> Arc<Self> {
        Arc::new(Self { shares: Arc::clone(shares), caller, serial, asked: 0.into() })
    }

    pub(super) fn is_on(&self, client: &Client) -> bool {
        std::ptr::eq(self.shares.client.config(), client.config())
            && !self.shares.maker.has_forked()
    }

    /// Whether it has asked for anything. Even buffers that are in no share can fill the arena.
    pub(super) fn has_begun(&self) -> bool {
        self.asked.load(Relaxed) != 0
    }

    /// Changes whenever a reply of its server's gives room back.
    pub(super) fn progress(&self) -> u64 {
        lock(&self.shares.ledger).arena.replies_taken
    }

    /// Adds `len` bytes, or else returns the claim that waits for them.
    pub(super) fn add(self: Arc<Self>, len: usize) -> Option<ShareClaim> {
        let len = len.max(1).next_multiple_of(PAGE);
        // A small reply does not wait behind large ones, and a ring's worth of those is just a share.
        if self.asked.fetch_add(len, Relaxed) + len <= MAX_SMALL {
            return None;
        }
        let key = self.shares.update(self.caller, |account, arena| {
            if account.claims.is_empty() && account.fits(len, arena) {
                account.charge(self.serial, len, arena);
                return None;
            }
            account.last_claim += 1;
            account.claims.insert((self.serial, account.last_claim), (len, Waker::noop().clone()));
            Some((self.serial, account.last_claim))
        })?;
        Some(ShareClaim { charge: self, key })
    }

    /// For a request whose reply is about to leave. Returns what that has to keep, if anything.
    pub(super) fn into_leaving(self: Arc<Self>) -> Option<Leaving> {
        let mut charge = Arc::into_inner(self)?;
        if std::mem::take(charge.asked.get_mut()) <= MAX_SMALL {
            return None;
        }
        let len = charge.shares.update(charge.caller, |account, _| {
            account.begun.remove(&charge.serial).inspect(|_| account.leaving += 1)
        })?;
        Some(Leaving { shares: Arc::clone(&charge.shares), caller: charge.caller, len })
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        if *self.asked.get_mut() > MAX_SMALL && !self.shares.maker.has_forked() {
            self.shares.update(self.caller, |account, arena| {
                account.begun.remove(&self.serial).map(|len| account.discharge(len, arena))
            });
        }
    }
}

/// The charge of a reply that is on its way.
pub(super) struct Leaving {
    shares: Arc<ReplyShares>,
    caller: Caller,
    len: usize,
}

impl Drop for Leaving {
    fn drop(&mut self) {
        if !self.shares.maker.has_forked() {
            self.shares.update(self.caller, |account, arena| {
                account.leaving -= 1;
                arena.replies_taken += 1;
                account.discharge(self.len, arena);
            });
        }
    }
}

/// An allocation's place among those of its caller. Dropping it gives that up.
pub(super) struct ShareClaim {
    charge: Arc<Charge>,
    key: ClaimKey,
}

impl ShareClaim {
    /// For a claim that has waited long. If none of the caller's replies is on its way, it is the handlers
    /// that hold the share, and they may be waiting for this one. Then it may have the spare room. Returns
    /// whether it would not fit the arena even without the share.
    pub(super) fn insist(&self) -> bool {
        self.charge.shares.update(self.charge.caller, |account, arena| {
            if account.leaving == 0
                && account.claims.get(&self.key).is_some_and(|it| it.0 <= arena.spare())
                && let Some((len, _)) = account.claims.remove(&self.key)
            {
                account.charge(self.key.0, len, arena);
            }
            account.claims.get(&self.key).is_some_and(|it| arena.held + it.0 > arena.len)
        })
    }

    /// If it is not, the `waker` is woken once it is.
    pub(super) fn is_admitted(&self, waker: &Waker) -> bool {
        // The one that it displaces goes after the lock.
        let mut waker = waker.clone();
        let accounts = &mut lock(&self.charge.shares.ledger).accounts;
        let claim =
            accounts.get_mut(&self.charge.caller).and_then(|it| it.claims.get_mut(&self.key));
        let Some((_, known)) = claim else { return true };
        std::mem::swap(known, &mut waker);
        false
    }
}

impl Drop for ShareClaim {
    fn drop(&mut self) {
        let Charge { shares, caller, .. } = &*self.charge;
        if !shares.maker.has_forked() {
            shares.update(*caller, |account, _| account.claims.remove(&self.key));
        }
    }
}
