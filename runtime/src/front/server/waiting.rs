//! The requests that wait for a handler.
//!
//! They are read out of the ring although no handler is free, since a deeper one may lie behind them
//! that the running handlers are waiting for. Each keeps its buffer, and so holds its sender back.

use super::call::{caller_of, request_of};
use super::running::REQUEST_LEVELS;
use crate::front::reply_shares::Caller;
use crate::{Completion, Request};
use std::collections::{BTreeMap, VecDeque};

/// Each with its place in the order of arrival.
type Queue = VecDeque<(u64, Completion)>;

#[derive(Default)]
pub(super) struct Waiting {
    /// By level.
    queues: [Queue; REQUEST_LEVELS],
    /// The calls whose turn came while their caller was crowding the others. None of these is empty.
    set_aside: BTreeMap<Caller, Queue>,
    arrivals: u64,
    /// How many places in a row have gone to a deeper request than the oldest.
    passed: usize,
}

impl Waiting {
    pub(super) fn len(&self) -> usize {
        self.queues.iter().chain(self.set_aside.values()).map(VecDeque::len).sum()
    }

    pub(super) fn push(&mut self, received: Completion) {
        self.arrivals += 1;
        self.queues[usize::from(received.level())].push_back((self.arrivals, received));
    }

    /// The next that may start while so many are `running` at each level. Past the `limit`, that is one
    /// that is deeper than them all, so the deepest work can always finish. `is_crowding` is given the
    /// number of free places. Calls that are set aside stay so while their caller `is_backed_up`.
    pub(super) fn pop(
        &mut self,
        running: &[usize; REQUEST_LEVELS],
        limit: usize,
        is_crowding: impl Fn(Caller, usize) -> bool,
        is_backed_up: impl Fn(Caller) -> bool,
    ) -> Option<Completion> {
        let (deepest, count) = (running.iter().rposition(|&it| it != 0), running.iter().sum());
        let first = deepest.filter(|_| limit <= count).map_or(0, |deepest| deepest + 1);
        let free = limit.saturating_sub(count);
        let may_start = |caller: Caller| count + 2 <= free || !is_crowding(caller, free);
        let ready = self
            .set_aside
            .iter()
            .filter(|&(&it, _)| usize::from(it.1) >= first && may_start(it) && !is_backed_up(it));
        if let Some((&caller, _)) = ready.min_by_key(|(_, queue)| queue[0].0) {
            let oldest = self.set_aside.get_mut(&caller)?.pop_front();
            self.set_aside.retain(|_, queue| !queue.is_empty());
            return oldest.map(|(_, received)| received);
        }
        loop {
            let next = self.pop_in_turn(running, limit, first)?;
            let caller = caller_of(&next.1);
            let is_one_way = request_of(&next.1).is_none();
            if is_one_way || (!self.set_aside.contains_key(&caller) && may_start(caller)) {
                return Some(next.1);
            }
            self.set_aside.entry(caller).or_default().push_back(next);
        }
    }

    /// From the levels from `first` on.
    fn pop_in_turn(
        &mut self,
        running: &[usize; REQUEST_LEVELS],
        limit: usize,
        first: usize,
    ) -> Option<(u64, Completion)> {
        let count: usize = running.iter().sum();
        let waiting = (first..REQUEST_LEVELS).filter(|&level| !self.queues[level].is_empty());
        let oldest = waiting.clone().min_by_key(|&level| self.queues[level][0].0)?;
        // Handlers that wait for deeper ones would otherwise leave those a single place.
        let may_pass = count + self.len() > limit && self.passed < limit;
        let deeper =
            waiting.filter(|&level| may_pass && level > oldest && running[level] < running[oldest]);
        let level = deeper.min_by_key(|&level| running[level]).unwrap_or(oldest);
        if count < limit {
            self.passed = if level == oldest { 0 } else { self.passed + 1 };
        }
        self.queues[level].pop_front()
    }

    /// Takes calls out, those set aside and then the shallowest and newest first, until `keep` wait or only
    /// one-way messages do.
    pub(super) fn shed(&mut self, keep: usize) -> Vec<Request> {
        let (mut shed, excess) = (Vec::new(), self.len().saturating_sub(keep));
        for queue in self.set_aside.values_mut().chain(&mut self.queues) {
            let mut kept = VecDeque::new();
            while shed.len() < excess
                && let Some(newest) = queue.pop_back()
            {
                match request_of(&newest.1) {
                    Some(request) => shed.push(request),
                    None => kept.push_front(newest),
                }
            }
            queue.append(&mut kept);
        }
        self.set_aside.retain(|_, queue| !queue.is_empty());
        shed
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Connection, Event, level};

    /// The levels of `count` that start, each while so many are `running`.
    fn starts(
        levels: &[u8],
        running: [usize; REQUEST_LEVELS],
        limit: usize,
        count: usize,
    ) -> Vec<u8> {
        let mut waiting = Waiting::default();
        for &level in levels {
            let id = u64::from(level) << level::ID_SHIFT;
            let request = Request { connection: Connection::NONE, session: 0, id };
            waiting.push(Completion::bare(0, Ok(Event::Request(request))));
        }
        (0..count)
            .map(|_| waiting.pop(&running, limit, |_, _| false, |_| false).unwrap().level())
            .collect()
    }

    #[test]
    fn only_a_deeper_request_passes_and_only_while_places_are_short_and_not_for_ever() {
        assert_eq!(starts(&[0, 1], [3, 0, 0, 0, 0], 100, 2), [0, 1]);
        assert_eq!(starts(&[1, 0], [0, 3, 0, 0, 0], 4, 2), [1, 0]);
        assert_eq!(starts(&[0, 1, 1, 1, 1, 1, 1], [3, 0, 0, 0, 0], 4, 5), [1, 1, 1, 1, 0]);
    }
}
