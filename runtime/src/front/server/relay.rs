//! The replies that wait for their caller's share of the receive arena.
//!
//! A handler asks a replica before anybody knows how long the answer is. Left at the replica, that would fill this
//! node's share there, and hold up the other callers just the same. So those that wait long move to the heap.

use super::relay_shares::{Holder, Relayed};
use super::running::Running;
use super::{Own, poll_own, start};
use crate::front::operations::Role;
use crate::front::reply_shares::Caller;
use crate::{Connection, Op};
use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::task::Waker;
use std::time::Duration;

/// Callers that empty the arena within this time cost no copy.
const PATIENCE: Duration = Duration::from_millis(50);
/// Once the heap is full, a caller that takes nothing for this long loses its further replies.
const GIVE_UP: Duration = Duration::from_secs(1);
/// The copies take at most this many times `receive_bytes`.
const HEAP_ARENAS: usize = 4;
/// After copying so many bytes, other tasks get a turn.
const COPIES_A_TURN: usize = 1 << 20;

/// One holder's replies, in order: those on the heap, and then those in the arena.
#[derive(Default)]
struct Queue {
    copied: VecDeque<Relayed>,
    copied_bytes: usize,
    in_arena: VecDeque<Relayed>,
    /// For a daemon, a copy goes through the send arena, which may have been full.
    retry_at: Duration,
}

impl Queue {
    fn first(&self) -> Option<&Relayed> {
        self.copied.front().or(self.in_arena.front())
    }
}

pub(super) struct Relay {
    running: Arc<Running>,
    /// None of these is empty.
    queues: BTreeMap<Holder, Queue>,
    /// Runs while any waits.
    timer: Own,
}

impl Relay {
    pub(super) fn new(running: &Arc<Running>) -> Self {
        Self { running: Arc::clone(running), queues: BTreeMap::new(), timer: None }
    }

    /// Whether the caller is at its share. A wait for that ends in [`Self::work`].
    pub(super) fn has_waiting(&self, caller: Caller) -> bool {
        self.queues.range((caller, false)..=(caller, true)).next().is_some()
    }

    /// Whether the caller's further calls had better wait, which takes only their headers. But one that stands
    /// still may be waiting for them.
    pub(super) fn is_backed_up(&self, caller: Caller) -> bool {
        let (shares, now) = (&self.running.relay_shares, self.running.dispatcher.client.now());
        self.queues.range((caller, false)..=(caller, true)).any(|(&holder, queue)| {
            !queue.copied.is_empty() && !shares.account(holder).has_stood_for(GIVE_UP, now)
        })
    }

    /// `has_others` says whether the server has work of any other connection.
    pub(super) fn work(&mut self, waker: &Waker, has_others: impl Fn(Connection) -> bool) {
        self.collect(Some(waker));
        if self.queues.is_empty() {
            return;
        }
        let now = self.running.dispatcher.client.now();
        self.send_in_turn(now);
        if self.make_room(now, has_others) {
            waker.wake_by_ref();
        }
        self.queues.retain(|_, queue| queue.first().is_some());
        _ = poll_own(&mut self.timer, waker);
        if self.timer.is_none() && !self.queues.is_empty() {
            let started = start(&self.running.dispatcher, Op::sleep(PATIENCE / 2), Role::Plain);
            self.timer = started.ok().flatten();
            if poll_own(&mut self.timer, waker).is_ready() {
                waker.wake_by_ref();
            }
        }
    }

    fn collect(&mut self, waker: Option<&Waker>) {
        for reply in self.running.relay_shares.collect(waker) {
            self.queues.entry(reply.holder).or_default().in_arena.push_back(reply);
        }
    }

    /// Those that have waited longest go first.
    fn send_in_turn(&mut self, now: Duration) {
        let (running, shares) = (&self.running, &self.running.relay_shares);
        let grace = running.dispatcher.client.config().grace;
        let mut queues = Vec::from_iter(self.queues.values_mut());
        queues.sort_by_key(|queue| queue.first().map(|it| it.since));
        for Queue { copied, copied_bytes, in_arena, retry_at } in queues {
            while *retry_at <= now {
                let is_copy = !copied.is_empty();
                let part = if is_copy { &mut *copied } else { &mut *in_arena };
                let Some(first) = part.front_mut() else { break };
                // One that could not be copied must not wait for silent callers either.
                let insists = is_copy || first.since + 2 * PATIENCE <= now;
                let Some(charge) = shares.admit(first, insists, now) else { break };
                let sent = first.answer.try_send(running, Some(charge));
                if sent.is_err() && now.saturating_sub(first.since) < grace {
                    *retry_at = now + PATIENCE / 2;
                    break;
                }
                let Relayed { answer, holder, len, .. } = part.pop_front().expect("it is first");
                *copied_bytes -= if is_copy { len } else { 0 };
                shares.end_wait(holder);
                if let Err(why) = sent {
                    answer.give_up(running, why);
                }
            }
        }
    }

    /// Copies replies that have waited long, or that wait for callers that stand still. Returns whether
    /// there were any.
    fn make_room(&mut self, now: Duration, has_others: impl Fn(Connection) -> bool) -> bool {
        let limit = HEAP_ARENAS * self.running.dispatcher.client.config().receive_bytes;
        let copied: usize = self.queues.values().map(|queue| queue.copied_bytes).sum();
        let (mut free, mut bytes) = (limit - copied, 0);
        let (running, shares) = (&self.running, &self.running.relay_shares);
        let standing = shares.standing_for(PATIENCE, now);
        let mut queues = Vec::from_iter(&mut self.queues);
        queues.sort_by_key(|(_, queue)| queue.copied_bytes);
        for (&holder, queue) in queues {
            let account = shares.account(holder);
            let own = if account.has_stood_for(PATIENCE, now) { account.held } else { 0 };
            let is_due =
                |it: &Relayed| it.since + PATIENCE <= now || !shares.fits(own, standing, it.len);
            while let Some(mut reply) =
                queue.in_arena.pop_front_if(|it| it.len <= free && is_due(it))
            {
                running.dispatcher.client.pool().copy_out_replies(&mut reply.answer.body);
                (free, bytes) = (free - reply.len, bytes + reply.len);
                queue.copied_bytes += reply.len;
                queue.copied.push_back(reply);
                if bytes >= COPIES_A_TURN {
                    return true;
                }
            }
            if queue.in_arena.front().is_some_and(|it| it.len > free)
                && account.has_stood_for(GIVE_UP, now)
                && has_others(holder.0.0)
            {
                for reply in queue.in_arena.drain(..) {
                    shares.end_wait(holder);
                    reply.answer.give_up(running, NO_HEAP);
                }
            }
        }
        bytes != 0
    }
}

const NO_HEAP: &str =
    "too many replies wait for this caller; make fewer calls at once, or raise `receive_bytes`";

impl Drop for Relay {
    fn drop(&mut self) {
        if self.running.dispatcher.check().is_ok() {
            self.collect(None);
            let queues = std::mem::take(&mut self.queues).into_values();
            let replies = queues.flat_map(|it| it.copied.into_iter().chain(it.in_arena));
            replies.for_each(|it| it.answer.send(&self.running, None));
        }
    }
}
