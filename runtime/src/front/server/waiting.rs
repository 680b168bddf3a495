//! The requests that wait for a handler.
//!
//! They are read out of the ring although no handler is free, since a deeper one may lie behind them
//! that the running handlers are waiting for. Each keeps its buffer, and so holds its sender back.

use super::call::request_of;
use super::running::REQUEST_LEVELS;
use crate::{Completion, Request};
use std::collections::VecDeque;

#[derive(Default)]
pub(super) struct Waiting {
    /// By level, each with its place in the order of arrival.
    queues: [VecDeque<(u64, Completion)>; REQUEST_LEVELS],
    arrivals: u64,
}

impl Waiting {
    pub(super) fn len(&self) -> usize {
        self.queues.iter().map(VecDeque::len).sum()
    }

    pub(super) fn push(&mut self, received: Completion) {
        self.arrivals += 1;
        self.queues[usize::from(received.level())].push_back((self.arrivals, received));
    }

    /// The next that may start while so many are `running` at each level. Past the `limit`, that is one
    /// that is deeper than them all, so the deepest work can always finish. Levels share the places
    /// equally, or handlers that wait for deeper ones would leave those a single place.
    pub(super) fn pop(
        &mut self,
        running: &[usize; REQUEST_LEVELS],
        limit: usize,
    ) -> Option<Completion> {
        let deepest = running.iter().rposition(|&count| count != 0);
        let is_full = running.iter().sum::<usize>() >= limit;
        let first = deepest.filter(|_| is_full).map_or(0, |deepest| deepest + 1);
        let levels = self.queues.iter_mut().zip(running).skip(first);
        let waiting = levels.filter(|(queue, _)| !queue.is_empty());
        let (queue, _) = waiting.min_by_key(|(queue, running)| (**running, queue[0].0))?;
        queue.pop_front().map(|(_, received)| received)
    }

    /// Takes calls out, the shallowest and newest first, until `keep` wait or only one-way messages do.
    pub(super) fn shed(&mut self, keep: usize) -> Vec<Request> {
        let (mut shed, excess) = (Vec::new(), self.len().saturating_sub(keep));
        for queue in &mut self.queues {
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
        shed
    }
}
