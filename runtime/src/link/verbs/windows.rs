//! The memory windows of one [`Nic`](super::Nic), shared by its queue pairs.

use super::QpIndex;
use super::device::Window;
use super::queue_pair::QueuePair;
use std::collections::VecDeque;

/// With the control thread's record of it.
pub(super) const BYTES_A_WINDOW: usize = size_of::<Option<Slot>>()
    + size_of::<u16>()
    + size_of::<(u32, u16)>()
    + 2 * size_of::<Window>();

struct Slot {
    window: Window,
    key: u32,
    /// The pair that it is, or may still be, bound to.
    owner: Option<QpIndex>,
    is_region: bool,
    /// Set from its withdrawal until its invalidation is posted.
    withdrawal: Option<Withdrawal>,
}

struct Withdrawal {
    tag: u64,
    next: Option<u16>,
}

/// What the control thread has been asked, or has said, of more windows.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) enum Supply {
    #[default]
    Open,
    Asked,
    Spent,
}

#[derive(Default)]
pub(super) struct Windows {
    slots: Vec<Option<Slot>>,
    /// Oldest first: a key has only 256 values, so each window should rest as long as it can.
    free: VecDeque<u16>,
    /// Sorted by the part of the key that never changes.
    by_key: Vec<(u32, u16)>,
    /// How many are bound to regions, which may keep them for good.
    regions: usize,
    pub supply: Supply,
}

impl Windows {
    pub(super) fn add(&mut self, windows: Vec<(Window, u32)>) {
        let mut at = 0;
        for (window, key) in windows {
            at += self.slots[at..].iter().take_while(|slot| slot.is_some()).count();
            if at == self.slots.len() {
                self.slots.push(None);
            }
            self.slots[at] =
                Some(Slot { window, key, owner: None, is_region: false, withdrawal: None });
            self.free.push_back(at as u16);
            self.by_key.push((key >> 8, at as u16));
        }
        self.free.reserve(self.slots.len() - self.free.len());
        self.by_key.sort_unstable();
        self.supply = Supply::Open;
    }

    /// The device's refusal may have passed.
    pub(super) fn tick(&mut self) {
        if self.supply == Supply::Spent {
            self.supply = Supply::Open;
        }
    }

    fn slot(&mut self, index: u16) -> &mut Slot {
        self.slots[usize::from(index)].as_mut().expect("the window exists")
    }

    /// A window and a fresh key for it. Regions leave half of all to bodies, of which no pair gets more than it
    /// leaves to the others. A region that finds none has its pair await more, if there may be.
    pub(super) fn take(&mut self, pair: &mut QueuePair, is_region: bool) -> Option<(Window, u32)> {
        if is_region && (2 * self.regions >= self.by_key.len() || self.free.is_empty()) {
            pair.awaits_windows = self.supply != Supply::Spent;
            return None;
        }
        if !is_region && usize::from(pair.windows_held) >= self.free.len() {
            return None;
        }
        let index = self.free.pop_front()?;
        self.regions += usize::from(is_region);
        pair.windows_held += u16::from(!is_region);
        let slot = self.slot(index);
        slot.key = slot.key & !0xff | slot.key.wrapping_add(1) & 0xff;
        (slot.owner, slot.is_region) = (Some(pair.qp_index), is_region);
        Some((slot.window, slot.key))
    }

    /// Queues the invalidation of the pair's window with this key, if it has one.
    pub(super) fn withdraw(&mut self, pair: &mut QueuePair, key: u32, tag: u64) -> bool {
        let Ok(found) = self.by_key.binary_search_by_key(&(key >> 8), |entry| entry.0) else {
            return false;
        };
        let index = self.by_key[found].1;
        let slot = self.slot(index);
        let bound = slot.owner == Some(pair.qp_index) && slot.key == key;
        if bound {
            slot.withdrawal = Some(Withdrawal { tag, next: pair.withdrawals.replace(index) });
        }
        bound
    }

    /// A queued invalidation: its window, key and tag.
    pub(super) fn next_withdrawal(&mut self, pair: &mut QueuePair) -> Option<(u16, u32, u64)> {
        let index = pair.withdrawals?;
        let slot = self.slot(index);
        let withdrawal = slot.withdrawal.take()?;
        pair.withdrawals = withdrawal.next;
        Some((index, slot.key, withdrawal.tag))
    }

    pub(super) fn invalidated(&mut self, pair: &mut QueuePair, index: u16) {
        let slot = self.slot(index);
        slot.owner = None;
        let is_region = slot.is_region;
        self.free.push_back(index);
        self.regions -= usize::from(is_region);
        pair.windows_held -= u16::from(!is_region);
    }

    /// Gives up the windows of the `stopped` pairs. Such a pair cannot invalidate them, and some
    /// devices will not destroy it while they are bound, so they are destroyed and made anew.
    pub(super) fn surrender(&mut self, stopped: impl Fn(QpIndex) -> bool) -> Vec<Window> {
        let owned = |slot: &mut Slot| slot.owner.is_some_and(&stopped);
        let taken = self.slots.iter_mut().filter_map(|slot| slot.take_if(owned));
        let taken = taken.inspect(|slot| self.regions -= usize::from(slot.is_region));
        let windows = taken.map(|slot| slot.window).collect();
        self.by_key.retain(|&(_, index)| self.slots[usize::from(index)].is_some());
        windows
    }
}
