//! A shared ring's records of its operations. They are large, and so are used again in place.

use crate::{Completion, Connection, Result};
use std::collections::{BTreeMap, VecDeque};
use std::sync::{Arc, Mutex};
use std::task::{Poll, Waker};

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
}

#[derive(Default)]
pub(super) struct Operation {
    pub role: Role,
    pub waker: Option<Waker>,
    pub events: VecDeque<Completion>,
    pub last: Last,
}

/// An operation's final completion, in the very type that a call's future gives, which spares a copy.
/// A failure is inside the completion.
pub(super) struct Last(pub Poll<Result<Completion>>);

impl Default for Last {
    fn default() -> Self {
        Self(Poll::Pending)
    }
}

impl Last {
    #[inline(always)]
    pub(super) fn insert(&mut self, completion: Completion) -> &mut Completion {
        self.0 = Poll::Ready(Ok(completion));
        let Poll::Ready(Ok(completion)) = &mut self.0 else { unreachable!("it was just set") };
        completion
    }

    pub(super) fn take(&mut self) -> Option<Completion> {
        if let Poll::Ready(last) = std::mem::take(self).0 { last.ok() } else { None }
    }
}

#[derive(Default)]
pub(super) struct Operations {
    records: Vec<Operation>,
    free: Vec<u32>,
    /// Goes into `user_data`, so that a late cancel cannot hit the next holder of a record.
    serial: u32,
}

impl Operations {
    /// Takes a blank record, and gives the `user_data` that names it.
    #[inline(always)]
    pub(super) fn insert(&mut self) -> u64 {
        self.serial = self.serial.wrapping_add(1);
        let index = self.free.pop().unwrap_or_else(|| self.grow());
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

    /// Frees a record that has nothing but a success, which the caller has to take out of it.
    #[inline(always)]
    pub(super) fn remove_if_succeeded(&mut self, user_data: u64) -> bool {
        let has_succeeded = matches!(
            &self.records[user_data as u32 as usize],
            Operation { role: Role::Plain, waker: None, events, last: Last(Poll::Ready(Ok(last))) }
                if events.is_empty() && last.result.is_ok()
        );
        if has_succeeded {
            self.free.push(user_data as u32);
        }
        has_succeeded
    }

    /// The blank ones too.
    pub(super) fn iter_mut(&mut self) -> impl Iterator<Item = &mut Operation> {
        self.records.iter_mut()
    }
}
