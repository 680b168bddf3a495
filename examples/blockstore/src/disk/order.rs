//! The gateway's half of keeping writes in order; [`crate::protocol`] has the argument.

use std::collections::BTreeMap;
use std::ops::Range;

#[derive(Default)]
pub(super) struct Order {
    /// The writes that later ones must respect, by sequence number. The first is always awaited.
    writes: BTreeMap<u64, Write>,
    next: u64,
}

struct Write {
    range: Range<u64>,
    /// Given up, but it may yet arrive: it keeps its range until the floor has passed it.
    abandoned: bool,
}

impl Order {
    /// Sequence numbers only rise.
    pub(super) fn add(&mut self, sequence: u64, range: Range<u64>) {
        self.writes.insert(sequence, Write { range, abandoned: false });
        self.next = sequence + 1;
    }

    pub(super) fn may_send(&self, sequence: u64) -> bool {
        let own = &self.writes[&sequence].range;
        let is_apart = |other: &Write| other.range.end <= own.start || own.end <= other.range.start;
        self.writes.range(..sequence).all(|(_, earlier)| is_apart(earlier))
    }

    pub(super) fn floor(&self) -> u64 {
        self.writes.keys().next().copied().unwrap_or(self.next)
    }

    /// Notes that a write may yet arrive, though the gateway is about to stop waiting for it.
    pub(super) fn abandon(&mut self, sequence: u64) {
        self.writes.entry(sequence).and_modify(|write| write.abandoned = true);
    }

    /// Stops waiting for a write.
    pub(super) fn settle(&mut self, sequence: u64) {
        if self.writes.get(&sequence).is_some_and(|write| !write.abandoned) {
            self.writes.remove(&sequence);
        }
        while self.writes.first_key_value().is_some_and(|(_, write)| write.abandoned) {
            self.writes.pop_first();
        }
    }

    pub(super) fn len(&self) -> usize {
        self.writes.len()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A network that delivers in any order and at any time, and a gateway that gives up at random.
    #[test]
    fn no_byte_goes_back_and_no_awaited_write_is_refused() {
        let mut random = fastrand::Rng::with_seed(1);
        let mut order = Order::default();
        let (mut unsent, mut awaited, mut network) = (Vec::new(), Vec::new(), Vec::new());
        let (mut node_floor, mut bytes, mut refused) = (0, [0; 32], 0);
        for sequence in 1..50_000 {
            if unsent.len() + network.len() < 8 {
                let start = random.u64(..=28);
                let range = start..start + random.u64(1..5);
                order.add(sequence, range.clone());
                unsent.push((sequence, range));
            }
            for (sequence, range) in unsent.extract_if(.., |(it, _)| order.may_send(*it)) {
                awaited.push(sequence);
                network.push((sequence, range, order.floor()));
            }
            if !awaited.is_empty() && random.u8(..4) == 0 {
                let sequence = awaited.swap_remove(random.usize(..awaited.len()));
                order.abandon(sequence);
                order.settle(sequence);
            } else if !network.is_empty() {
                let (sequence, range, floor) = network.swap_remove(random.usize(..network.len()));
                let was_awaited = awaited.extract_if(.., |it| *it == sequence).count() == 1;
                node_floor = floor.max(node_floor);
                if sequence < node_floor {
                    assert!(!was_awaited);
                    refused += 1;
                    continue;
                }
                for byte in &mut bytes[range.start as usize..range.end as usize] {
                    assert!(std::mem::replace(byte, sequence) < sequence);
                }
                if was_awaited {
                    order.settle(sequence);
                }
            }
        }
        assert!(refused > 100 && bytes.iter().all(|&last| last > 40_000), "{refused} {bytes:?}");
    }
}
