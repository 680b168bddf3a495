//! Each caller's share of the receive arena, for replies that pass a received reply's buffer on. Once
//! such a reply is submitted, its caller may read the buffer at any time, and so keeps it until it has.
//!
//! Replies from the heap count too if they are copies of those, or have to be copied for a daemon.

use super::answer::Answer;
use crate::Client;
use crate::api::Pinned;
use crate::front::reply_shares::Caller;
use crate::sys::{Maker, lock};
use crate::wire::PIECE;
use std::collections::BTreeMap;
use std::mem;
use std::sync::{Arc, Mutex};
use std::task::Waker;
use std::time::Duration;

/// Replies that wait for one another. None waits for a shallower one, nor a short one for a long one.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Holder {
    pub caller: Caller,
    level: u8,
    is_long: bool,
}

impl Holder {
    fn of(answer: &Answer, caller: Caller) -> Self {
        Self { caller, level: answer.level, is_long: answer.body.len() > PIECE }
    }

    pub(super) fn first_of(caller: Caller) -> Self {
        Self { caller, level: 0, is_long: false }
    }
}

/// A reply that waits.
pub(super) struct Relayed {
    pub answer: Answer,
    pub holder: Holder,
    /// Those that it passes on. Empty once they are copied.
    pub buffers: Vec<Pinned>,
    pub since: Duration,
}

/// The buffers of replies that are on their way. One that many share counts once.
#[derive(Default)]
struct Holdings {
    /// By first page: the length, and how many replies have it.
    buffers: BTreeMap<u32, (usize, usize)>,
    bytes: usize,
}

impl Holdings {
    fn bytes_new_in(&self, buffers: &[Pinned]) -> usize {
        buffers.iter().filter(|it| !self.buffers.contains_key(&it.page)).map(|it| it.len).sum()
    }

    fn add(&mut self, buffers: &[Pinned], copied: usize) {
        self.bytes += self.bytes_new_in(buffers) + copied;
        buffers.iter().for_each(|it| self.buffers.entry(it.page).or_insert((it.len, 0)).1 += 1);
    }

    fn remove(&mut self, buffers: &[Pinned], copied: usize) {
        self.bytes -= copied;
        for buffer in buffers {
            let (len, replies) = self.buffers.get_mut(&buffer.page).expect("it was added");
            *replies -= 1;
            if *replies == 0 {
                self.bytes -= *len;
                self.buffers.remove(&buffer.page);
            }
        }
    }
}

#[derive(Default)]
struct Account {
    held: Holdings,
    /// When it last took a reply, or had none to take.
    moved_at: Duration,
    /// How many of its replies wait.
    waiting: usize,
}

impl Account {
    fn held_since(&self, time: Duration) -> usize {
        if self.moved_at <= time { self.held.bytes } else { 0 }
    }
}

#[derive(Default)]
struct Ledger {
    accounts: BTreeMap<Holder, Account>,
    held: Holdings,
    /// How many replies wait, and those that the server has yet to collect.
    waiting: usize,
    arrivals: Vec<Relayed>,
    /// `None` once the server has ended.
    server: Option<Waker>,
}

impl Ledger {
    /// Forgets the account if that leaves it blank.
    fn update(&mut self, holder: Holder, change: impl FnOnce(&mut Account)) {
        let account = self.accounts.entry(holder).or_default();
        change(account);
        if account.held.bytes == 0 && account.waiting == 0 {
            self.accounts.remove(&holder);
        }
    }
}

pub(super) struct RelayShares {
    client: Client,
    /// The receive arena's shared part; or under a daemon the send arena's, if that is less.
    room: usize,
    /// A forked child may find the lock taken for good.
    maker: Maker,
    ledger: Mutex<Ledger>,
}

impl RelayShares {
    pub(super) fn new(client: &Client) -> Arc<Self> {
        let (config, maker) = (client.config(), Maker::this_process());
        let ledger =
            Mutex::new(Ledger { server: Some(Waker::noop().clone()), ..Ledger::default() });
        let for_copies = if client.pool().copies_heap() { config.send_bytes } else { usize::MAX };
        let room = config.receive_bytes.min(for_copies) - config.max_message;
        Arc::new(Self { client: client.clone(), room, maker, ledger })
    }

    /// Whether a holder that has `own` of `all` bytes may have `len` more. It takes no more than all leave
    /// free, and all leave a quarter for requests.
    pub(super) fn fits(&self, own: usize, all: usize, len: usize) -> bool {
        let is_within = own + all + 2 * len <= self.room && all + len <= self.room - self.room / 4;
        is_within || all == 0 || len == 0
    }

    /// `None` if the reply has to wait.
    pub(super) fn offer(
        self: &Arc<Self>,
        answer: &Answer,
        caller: Caller,
        buffers: &[Pinned],
    ) -> Option<RelayCharge> {
        self.maker.check().ok()?;
        let (holder, ledger) = (Holder::of(answer, caller), &mut *lock(&self.ledger));
        if ledger.accounts.get(&holder).is_some_and(|it| it.waiting != 0) {
            return None;
        }
        self.charge(ledger, holder, (answer, buffers), false, self.client.now())
    }

    /// Leaves the reply to the server, or gives it back if that has ended.
    pub(super) fn defer(
        &self,
        answer: Answer,
        caller: Caller,
        buffers: Vec<Pinned>,
    ) -> Option<Answer> {
        if self.maker.has_forked() {
            return Some(answer);
        }
        let (since, mut ledger) = (self.client.now(), lock(&self.ledger));
        let Some(server) = ledger.server.clone() else { return Some(answer) };
        let holder = Holder::of(&answer, caller);
        ledger.update(holder, |account| account.waiting += 1);
        ledger.waiting += 1;
        ledger.arrivals.push(Relayed { answer, holder, buffers, since });
        drop(ledger);
        server.wake();
        None
    }

    /// The replies that have begun to wait since it was last called. The `server` is woken when there are
    /// more, or room for any. Without one, no more will wait.
    pub(super) fn collect(&self, server: Option<&Waker>) -> Vec<Relayed> {
        // It goes after the lock.
        let _displaced: Option<Waker>;
        let ledger = &mut *lock(&self.ledger);
        if !ledger.server.as_ref().zip(server).is_some_and(|(known, it)| known.will_wake(it)) {
            _displaced = mem::replace(&mut ledger.server, server.cloned());
        }
        mem::take(&mut ledger.arrivals)
    }

    /// For a holder's first reply that waits.
    pub(super) fn admit(
        self: &Arc<Self>,
        reply: &Relayed,
        insists: bool,
        now: Duration,
    ) -> Option<RelayCharge> {
        let Relayed { answer, holder, buffers, .. } = reply;
        self.charge(&mut lock(&self.ledger), *holder, (answer, buffers), insists, now)
    }

    /// One that `insists` needs only to be the holder's only one.
    fn charge(
        self: &Arc<Self>,
        ledger: &mut Ledger,
        holder: Holder,
        (answer, buffers): (&Answer, &[Pinned]),
        insists: bool,
        now: Duration,
    ) -> Option<RelayCharge> {
        let copied = if buffers.is_empty() { answer.body.len() } else { 0 };
        let own = ledger.accounts.get(&holder).map_or(0, |it| it.held.bytes);
        let len = ledger.held.bytes_new_in(buffers) + copied;
        if !(self.fits(own, ledger.held.bytes, len) || (insists && own == 0)) {
            return None;
        }
        ledger.held.add(buffers, copied);
        ledger.update(holder, |account| {
            account.moved_at = if own == 0 { now } else { account.moved_at };
            account.held.add(buffers, copied);
        });
        Some(RelayCharge { shares: Arc::clone(self), holder, buffers: buffers.into(), copied })
    }

    /// For a reply that has been sent or failed.
    pub(super) fn end_wait(&self, holder: Holder) {
        let ledger = &mut *lock(&self.ledger);
        ledger.waiting -= 1;
        ledger.update(holder, |account| account.waiting -= 1);
    }

    /// What a holder whose replies wait has on their way, if it has taken none since `time`.
    pub(super) fn held_since(&self, holder: Holder, time: Duration) -> usize {
        lock(&self.ledger).accounts[&holder].held_since(time)
    }

    /// The same for all holders together.
    pub(super) fn all_held_since(&self, time: Duration) -> usize {
        let Ledger { accounts, held, .. } = &*lock(&self.ledger);
        held.bytes.min(accounts.values().map(|it| it.held_since(time)).sum())
    }
}

/// A reply keeps it until it has ended.
pub(super) struct RelayCharge {
    shares: Arc<RelayShares>,
    holder: Holder,
    buffers: Vec<Pinned>,
    copied: usize,
}

impl Drop for RelayCharge {
    fn drop(&mut self) {
        if self.shares.maker.has_forked() {
            return;
        }
        let (now, mut ledger) = (self.shares.client.now(), lock(&self.shares.ledger));
        ledger.held.remove(&self.buffers, self.copied);
        ledger.update(self.holder, |account| {
            account.held.remove(&self.buffers, self.copied);
            account.moved_at = now;
        });
        let server = ledger.server.as_ref().filter(|_| ledger.waiting != 0).cloned();
        drop(ledger);
        server.into_iter().for_each(Waker::wake);
    }
}
