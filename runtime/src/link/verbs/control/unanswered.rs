//! iWARP dials that have had no answer. Ending one would block, so each keeps its QP index, perhaps for good.

use super::Ends;
use crate::link::verbs::device::Endpoint;
use std::collections::{BTreeMap, BTreeSet};

/// So many may be unanswered between two ends before the next has to wait.
const FREE: usize = 8;
/// That wait doubles, up to 8 minutes, so that one address does not soon hold every QP index.
const FIRST_WAIT: u64 = 30_000_000_000;

#[derive(Default)]
struct Dials {
    endpoints: BTreeSet<Endpoint>,
    not_before: u64,
}

impl Dials {
    /// When one more may start, unless that is `now`.
    fn next_start(&self, now: u64) -> Option<u64> {
        (self.endpoints.len() >= FREE && now < self.not_before).then_some(self.not_before)
    }
}

#[derive(Default)]
pub(super) struct Unanswered(BTreeMap<Ends, Dials>);

impl Unanswered {
    pub(super) fn has_to_wait(&self, ends: Ends, now: u64) -> bool {
        self.0.get(&ends).is_some_and(|dials| dials.next_start(now).is_some())
    }

    /// When the first of the present waits ends.
    pub(super) fn next_start(&self, now: u64) -> Option<u64> {
        self.0.values().filter_map(|dials| dials.next_start(now)).min()
    }

    pub(super) fn insert(&mut self, ends: Ends, endpoint: Endpoint, now: u64) {
        let Dials { endpoints, not_before } = self.0.entry(ends).or_default();
        endpoints.insert(endpoint);
        *not_before = now + (FIRST_WAIT << endpoints.len().saturating_sub(FREE).min(4));
    }

    /// A word from the peer shows that it is back.
    pub(super) fn remove(&mut self, ends: Ends, endpoint: Endpoint, is_from_peer: bool, now: u64) {
        let Some(Dials { endpoints, not_before }) = self.0.get_mut(&ends) else { return };
        endpoints.remove(&endpoint);
        *not_before = if is_from_peer { 0 } else { (now + FIRST_WAIT).min(*not_before) };
        if endpoints.is_empty() {
            self.0.remove(&ends);
        }
    }

    pub(super) fn endpoints(&self) -> impl Iterator<Item = Endpoint> {
        self.0.values().flat_map(|dials| dials.endpoints.iter().copied())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_dials_between_the_same_ends_wait_and_only_for_a_while() {
        let ends = |last: u8| Ends {
            source: Some([10, 0, 0, last].into()),
            peer: ([10, 0, 0, 9], 1).into(),
        };
        let mut unanswered = Unanswered::default();
        for nth in 0..FREE {
            assert_eq!(unanswered.next_start(0), None);
            unanswered.insert(ends(1), Endpoint(nth as _), 0);
        }
        assert_eq!([1, 2].map(|last| unanswered.has_to_wait(ends(last), 0)), [true, false]);
        assert_eq!([0, FIRST_WAIT].map(|now| unanswered.next_start(now)), [Some(FIRST_WAIT), None]);
    }
}
