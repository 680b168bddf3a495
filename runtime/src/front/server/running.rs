//! The requests that are in handlers' hands.

use super::relay_shares::RelayShares;
use crate::front::dispatcher::Dispatcher;
use crate::front::reply_shares::{Caller, ReplyShares};
use crate::level::DEEPEST_REQUEST;
use crate::sys::{Throttle, lock};
use crate::{Connection, ErrorKind, MAX_HEADER, Op, Request, SubmitError};
use slab::Slab;
use std::fmt;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};
use std::task::Waker;

pub(super) const REQUEST_LEVELS: usize = DEEPEST_REQUEST as usize + 1;

/// A key, and which of its holders is meant.
#[derive(Clone, Copy)]
pub(super) struct Ticket(usize, u64);

impl Ticket {
    pub(super) fn serial(self) -> u64 {
        self.1
    }
}

struct Entry {
    serial: u64,
    request: Option<Request>,
    caller: Caller,
    is_cancelled: bool,
    /// Those that wait for its cancel.
    wakers: Vec<Waker>,
}

impl Entry {
    fn cancel(&mut self) {
        self.is_cancelled = true;
        self.wakers.drain(..).for_each(Waker::wake);
    }
}

#[derive(Clone, Copy, Default)]
pub(super) struct Load {
    pub by_level: [usize; REQUEST_LEVELS],
    pub finished: u64,
}

#[derive(Default)]
struct Table {
    entries: Slab<Entry>,
    serial: u64,
    load: Load,
    /// The server, while it waits for a handler to finish.
    server: Option<Waker>,
    /// How many run, by connection index and level.
    by_caller: Vec<[usize; REQUEST_LEVELS]>,
}

impl Table {
    fn count_of(&mut self, (connection, level): Caller) -> &mut usize {
        let index = usize::from(connection.to_bits() as u16);
        self.by_caller.resize(self.by_caller.len().max(index + 1), [0; REQUEST_LEVELS]);
        &mut self.by_caller[index][usize::from(level)]
    }
}

pub(super) struct Running {
    pub dispatcher: Arc<Dispatcher>,
    pub shares: Arc<ReplyShares>,
    pub relay_shares: Arc<RelayShares>,
    /// Whether a call was left without its answer when the reactor stopped. `Relaxed`: the table's lock orders it.
    pub has_lost_calls: AtomicBool,
    table: Mutex<Table>,
    failures: Mutex<Throttle>,
}

impl Running {
    pub(super) fn new(dispatcher: Arc<Dispatcher>) -> Arc<Self> {
        let failures = Mutex::new(Throttle::new("handlers or their replies failed"));
        Arc::new(Self {
            has_lost_calls: AtomicBool::new(false),
            shares: ReplyShares::new(&dispatcher.client),
            relay_shares: RelayShares::new(&dispatcher.client),
            dispatcher,
            table: Mutex::default(),
            failures,
        })
    }

    /// Logs a failure that no caller hears the details of.
    pub(super) fn warn(&self, line: fmt::Arguments<'_>) {
        lock(&self.failures).warn(self.dispatcher.client.clock().now(), line);
    }

    pub(super) fn fail(&self, request: Request, why: &str) {
        let failure =
            Op::fail(request).header(&why.as_bytes()[..why.floor_char_boundary(MAX_HEADER)]);
        _ = self.dispatcher.forget(failure).inspect_err(|it| self.note_refusal(it));
    }

    pub(super) fn note_refusal(&self, refused: &SubmitError) {
        self.has_lost_calls.fetch_or(refused.error.kind() == ErrorKind::Detached, Relaxed);
    }

    pub(super) fn enter(&self, request: Option<Request>, caller: Caller) -> Ticket {
        let table = &mut *lock(&self.table);
        table.serial += 1;
        table.load.by_level[usize::from(caller.1)] += 1;
        *table.count_of(caller) += 1;
        let (serial, wakers) = (table.serial, Vec::new());
        Ticket(
            table.entries.insert(Entry { serial, request, caller, is_cancelled: false, wakers }),
            serial,
        )
    }

    pub(super) fn leave(&self, Ticket(key, _): Ticket) {
        let table = &mut *lock(&self.table);
        let mut entry = table.entries.remove(key);
        entry.cancel();
        table.load.by_level[usize::from(entry.caller.1)] -= 1;
        *table.count_of(entry.caller) -= 1;
        table.load.finished += 1;
        if let Some(waker) = table.server.take() {
            waker.wake();
        }
    }

    pub(super) fn load(&self) -> Load {
        lock(&self.table).load
    }

    /// Whether the caller's next handler would leave it more than there are `free` places left.
    pub(super) fn would_crowd(&self, caller: Caller, free: usize) -> bool {
        *lock(&self.table).count_of(caller) + 2 > free
    }

    /// Wakes the server once more handlers have `finished` than that.
    pub(super) fn wake_after(&self, finished: u64, server: &Waker) {
        let table = &mut *lock(&self.table);
        if table.load.finished == finished {
            table.server = Some(server.clone());
        } else {
            server.wake_by_ref();
        }
    }

    /// If it is not, the `waker` is woken once it is. One whose handler has ended counts as cancelled.
    pub(super) fn is_cancelled(&self, Ticket(key, serial): Ticket, waker: Option<&Waker>) -> bool {
        let entries = &mut lock(&self.table).entries;
        let entry = entries.get_mut(key).filter(|it| it.serial == serial && !it.is_cancelled);
        let Some(Entry { wakers, .. }) = entry else { return true };
        let is_new = |waker: &&Waker| !wakers.iter().any(|known| known.will_wake(waker));
        wakers.extend(waker.filter(is_new).cloned());
        false
    }

    /// For events of `Op::cancels`: a request's id, or 0, and its connection.
    pub(super) fn hear_of_cancels(&self, mut cancels: Vec<(u64, Connection)>) {
        cancels.sort_unstable();
        let Some(&(lowest, _)) = cancels.first() else { return };
        let is_meant = |request: Request| {
            cancels.binary_search(&(request.id, request.connection)).is_ok()
                || (lowest == 0 && self.dispatcher.client.is_cancelled(request))
        };
        let entries = &mut lock(&self.table).entries;
        entries
            .iter_mut()
            .filter(|(_, it)| it.request.is_some_and(is_meant))
            .for_each(|(_, it)| it.cancel());
    }

    /// Returns whether that leaves any one-way message.
    pub(super) fn cancel_calls(&self) -> bool {
        let entries = &mut lock(&self.table).entries;
        let calls = entries.iter_mut().filter(|(_, entry)| entry.request.is_some());
        calls.map(|(_, entry)| entry.cancel()).count() != entries.len()
    }

    pub(super) fn cancel_all(&self) {
        lock(&self.table).entries.iter_mut().for_each(|(_, entry)| entry.cancel());
    }
}
