//! A shared ring's records of its operations. They are large, and so are used again in place.

use crate::{Completion, Connection};
use std::collections::{BTreeMap, VecDeque};
use std::mem;
use std::sync::{Arc, Mutex};
use std::task::Waker;

/// The last connection that a listen accepted at each place of the client's table.
pub(super) type Accepted = Arc<Mutex<BTreeMap<u16, Connection>>>;

/// What the pump does with an operation's completions.
#[derive(Default)]
pub(super) enum Role {
    /// Keeps them for its claim.
    #[default]
    Plain,
    /// The same, but it accepts peers whether or not anybody polls the claim.
    Accepts(Accepted),
    /// Shows them to this, with the lock held.
    Watched(Box<dyn FnMut(Completion) + Send>),
    /// Undoes them: its claim is dropped.
    Unwanted,
    /// Nothing: it is a reply that nobody waits for, which counts towards its caller's shares.
    Charged { _charges: Box<dyn Send> },
}

#[derive(Default)]
#[repr(C)]
pub(super) struct Operation {
    pub role: Role,
    /// A call leaves it here, since its task is the likeliest to take the record next.
    pub waker: Option<Waker>,
    pub events: VecDeque<Completion>,
    /// Whether `last` is the final completion. If not, that owns nothing.
    pub has_ended: bool,
    pub last: Completion,
    pub label: Option<Label>,
    /// See `Op::is_exclusive`.
    pub is_exclusive: bool,
}

/// The `user_data` that the application gave an operation, and the one that it has on the ring.
#[derive(Clone, Copy)]
pub(super) struct Label {
    pub given: u64,
    pub on_ring: u64,
}

impl Operation {
    /// Returns the waker that it displaces. That may own a task, whose destructor may want the lock.
    #[inline(always)]
    pub(super) fn set_waker(&mut self, waker: Option<&Waker>) -> Option<Waker> {
        if self.waker.as_ref().zip(waker).is_some_and(|(known, waker)| known.will_wake(waker)) {
            return None;
        }
        std::hint::cold_path();
        mem::replace(&mut self.waker, waker.cloned())
    }

    /// A thread joins the `sleepers` instead.
    #[inline(always)]
    pub(super) fn wake(&self, is_task: bool, sleepers: &mut Vec<Waker>) {
        match &self.waker {
            Some(waker) if is_task => waker.wake_by_ref(),
            waker => sleepers.extend(waker.clone()),
        }
    }

    pub(super) fn take_last(&mut self) -> Option<Completion> {
        mem::take(&mut self.has_ended).then(|| mem::take(&mut self.last))
    }
}

#[derive(Default)]
pub(super) struct Operations {
    records: Vec<Operation>,
    free: Vec<u32>,
    /// Goes into `user_data`, so that a late cancel cannot hit the next holder of a record.
    serial: u32,
    /// How many at the start of `free` are known to have no waker.
    wakerless: usize,
}

impl Operations {
    /// Takes a record that is blank but for a spare waker, and gives the `user_data` that names it.
    #[inline(always)]
    pub(super) fn insert(&mut self) -> u64 {
        self.serial = self.serial.wrapping_add(1);
        let index = self.free.pop().unwrap_or_else(|| self.grow());
        self.wakerless = self.wakerless.min(self.free.len());
        u64::from(self.serial) << 32 | u64::from(index)
    }

    #[cold]
    fn grow(&mut self) -> u32 {
        self.records.push(Operation::default());
        self.records.len() as u32 - 1
    }

    #[inline(always)]
    pub(super) fn find(&mut self, user_data: u64) -> Option<&mut Operation> {
        self.records.get_mut(user_data as u32 as usize)
    }

    #[inline(always)]
    pub(super) fn get(&mut self, user_data: u64) -> &mut Operation {
        self.find(user_data).expect("it was inserted")
    }

    pub(super) fn remove(&mut self, user_data: u64) {
        *self.get(user_data) = Operation::default();
        self.free.push(user_data as u32);
    }

    /// Frees a record that has nothing but a plain reply, which the caller has to take out of it.
    #[inline(always)]
    pub(super) fn remove_if_answered(&mut self, user_data: u64) -> bool {
        let Operation { role, events, has_ended, last, .. } = self.get(user_data);
        let is_answered =
            *has_ended && matches!(role, Role::Plain) && events.is_empty() && last.is_plain_reply();
        if is_answered {
            *has_ended = false;
            self.free.push(user_data as u32);
        }
        is_answered
    }

    /// The wakers that calls have left behind.
    #[cfg(feature = "nonblocking")]
    pub(super) fn take_spare_wakers(&mut self) -> impl Iterator<Item = Waker> {
        let from = mem::replace(&mut self.wakerless, self.free.len());
        self.free[from..].iter().filter_map(|&index| self.records[index as usize].waker.take())
    }

    /// The `user_data` on the ring of those under way that the application knows by `label`.
    pub(super) fn labelled(&self, label: u64) -> Vec<u64> {
        let labels = self.records.iter().filter(|it| !it.has_ended).filter_map(|it| it.label);
        labels.filter(|it| it.given == label).map(|it| it.on_ring).collect()
    }

    /// The blank ones too.
    pub(super) fn iter_mut(&mut self) -> impl Iterator<Item = &mut Operation> {
        self.records.iter_mut()
    }
}
