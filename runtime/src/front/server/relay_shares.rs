//! Each caller's share of the receive arena, for replies that pass a received reply's buffer on. Once
//! such a reply is submitted, its caller may read the buffer at any time, and so keeps it until it has.

use super::answer::Answer;
use crate::Client;
use crate::front::reply_shares::Caller;
use crate::sys::{Maker, lock};
use crate::wire::PIECE;
use std::collections::BTreeMap;
use std::mem;
use std::sync::{Arc, Mutex};
use std::task::Waker;
use std::time::Duration;

/// A caller, and whether its replies are long. Short ones do not wait behind those.
pub(super) type Holder = (Caller, bool);

/// A reply that passes `len` received bytes on.
pub(super) struct Relayed {
    pub answer: Answer,
    pub holder: Holder,
    pub len: usize,
    pub since: Duration,
}

#[derive(Clone, Copy, Default)]
pub(super) struct Account {
    /// By the replies that are on their way.
    pub held: usize,
    /// When it last took one of those, or had none.
    moved_at: Duration,
    /// How many of its replies wait.
    waiting: usize,
}

impl Account {
    pub(super) fn has_stood_for(&self, time: Duration, now: Duration) -> bool {
        self.held != 0 && self.moved_at + time <= now
    }
}

#[derive(Default)]
struct Ledger {
    accounts: BTreeMap<Holder, Account>,
    held: usize,
    /// How many replies wait, and those that the server has yet to collect.
    waiting: usize,
    arrivals: Vec<Relayed>,
    /// `None` once the server has ended.
    server: Option<Waker>,
}

pub(super) struct RelayShares {
    client: Client,
    /// The receive arena's shared part.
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
        let room = config.receive_bytes - config.max_message;
        Arc::new(Self { client: client.clone(), room, maker, ledger })
    }

    /// Whether a holder that has `own` of `all` bytes may have `len` more. It takes no more than all leave
    /// free, and all leave a quarter for requests.
    pub(super) fn fits(&self, own: usize, all: usize, len: usize) -> bool {
        all == 0 || (own + all + 2 * len <= self.room && all + len <= self.room - self.room / 4)
    }

    /// Gives the reply back if it may go now. If not, it is the server's to send.
    pub(super) fn offer(
        self: &Arc<Self>,
        answer: Answer,
        caller: Caller,
        len: usize,
    ) -> Option<(Answer, Option<RelayCharge>)> {
        if self.maker.has_forked() {
            return Some((answer, None));
        }
        let (holder, now) = ((caller, len > PIECE), self.client.now());
        let mut ledger = lock(&self.ledger);
        let Account { held, waiting, .. } = ledger.account(holder);
        let may_go = waiting == 0 && self.fits(held, ledger.held, len);
        let Some(server) = ledger.server.as_ref().filter(|_| !may_go).cloned() else {
            return Some((answer, Some(self.charge(&mut ledger, holder, len, now))));
        };
        ledger.accounts.entry(holder).or_default().waiting += 1;
        ledger.waiting += 1;
        ledger.arrivals.push(Relayed { answer, holder, len, since: now });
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

    /// For a holder's first reply that waits. One that `insists` needs only to be the holder's only one.
    pub(super) fn admit(
        self: &Arc<Self>,
        reply: &Relayed,
        insists: bool,
        now: Duration,
    ) -> Option<RelayCharge> {
        let ledger = &mut *lock(&self.ledger);
        let own = ledger.account(reply.holder).held;
        (self.fits(own, ledger.held, reply.len) || (insists && own == 0))
            .then(|| self.charge(ledger, reply.holder, reply.len, now))
    }

    fn charge(
        self: &Arc<Self>,
        ledger: &mut Ledger,
        holder: Holder,
        len: usize,
        now: Duration,
    ) -> RelayCharge {
        let account = ledger.accounts.entry(holder).or_default();
        if account.held == 0 {
            account.moved_at = now;
        }
        (account.held, ledger.held) = (account.held + len, ledger.held + len);
        RelayCharge { shares: Arc::clone(self), holder, len }
    }

    /// For a reply that has been sent or failed.
    pub(super) fn end_wait(&self, holder: Holder) {
        let ledger = &mut *lock(&self.ledger);
        ledger.waiting -= 1;
        ledger.update(holder, |account| account.waiting -= 1);
    }

    pub(super) fn account(&self, holder: Holder) -> Account {
        lock(&self.ledger).account(holder)
    }

    /// What those hold that have taken nothing for that long.
    pub(super) fn standing_for(&self, time: Duration, now: Duration) -> usize {
        let accounts = &lock(&self.ledger).accounts;
        accounts.values().filter(|it| it.has_stood_for(time, now)).map(|it| it.held).sum()
    }
}

impl Ledger {
    fn account(&self, holder: Holder) -> Account {
        self.accounts.get(&holder).copied().unwrap_or_default()
    }

    fn update(&mut self, holder: Holder, change: impl FnOnce(&mut Account)) {
        let account = self.accounts.entry(holder).or_default();
        change(account);
        if account.held == 0 && account.waiting == 0 {
            self.accounts.remove(&holder);
        }
    }
}

/// A reply keeps it until it has ended.
pub(super) struct RelayCharge {
    shares: Arc<RelayShares>,
    holder: Holder,
    len: usize,
}

impl Drop for RelayCharge {
    fn drop(&mut self) {
        if self.shares.maker.has_forked() {
            return;
        }
        let (now, mut ledger) = (self.shares.client.now(), lock(&self.shares.ledger));
        ledger.held -= self.len;
        ledger.update(self.holder, |it| (it.held, it.moved_at) = (it.held - self.len, now));
        let server = ledger.server.as_ref().filter(|_| ledger.waiting != 0).cloned();
        drop(ledger);
        server.into_iter().for_each(Waker::wake);
    }
}
