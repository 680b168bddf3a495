//! Objects by handle. A handle is used again at once, as an allocator would reuse a pointer.

use super::fabric::{Failure, Verdict};

pub(super) struct Table<T> {
    kind: &'static str,
    slots: Vec<Option<T>>,
    free: Vec<usize>,
}

impl<T> Table<T> {
    pub(super) fn new(kind: &'static str) -> Self {
        Self { kind, slots: vec![None], free: Vec::new() }
    }

    pub(super) fn insert(&mut self, object: T) -> usize {
        let handle = self.free.pop().unwrap_or_else(|| {
            self.slots.push(None);
            self.slots.len() - 1
        });
        self.slots[handle] = Some(object);
        handle
    }

    pub(super) fn get(&self, handle: usize) -> Verdict<&T> {
        self.slots.get(handle).and_then(Option::as_ref).ok_or_else(|| missing(self.kind))
    }

    pub(super) fn get_mut(&mut self, handle: usize) -> Verdict<&mut T> {
        self.slots.get_mut(handle).and_then(Option::as_mut).ok_or_else(|| missing(self.kind))
    }

    pub(super) fn remove(&mut self, handle: usize) -> Verdict<T> {
        let object = self.slots.get_mut(handle).and_then(Option::take);
        let object = object.ok_or_else(|| missing(self.kind))?;
        self.free.push(handle);
        Ok(object)
    }

    pub(super) fn values(&self) -> impl Iterator<Item = &T> {
        self.slots.iter().flatten()
    }

    pub(super) fn any(&self, test: impl Fn(&T) -> bool) -> bool {
        self.values().any(test)
    }

    pub(super) fn count(&self, test: impl Fn(&T) -> bool) -> usize {
        self.values().filter(|object| test(object)).count()
    }

    /// The handles of the objects that pass `test`.
    pub(super) fn select(&self, test: impl Fn(&T) -> bool) -> Vec<usize> {
        (0..self.slots.len()).filter(|&at| self.slots[at].as_ref().is_some_and(&test)).collect()
    }
}

fn missing(kind: &str) -> Failure {
    Failure::Broken(format!("a {kind} that does not exist was used"))
}
