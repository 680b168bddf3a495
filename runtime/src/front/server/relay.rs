//! The replies that wait for their caller's share of the receive arena, or under a daemon for the send arena.
//!
//! A handler asks a replica before anybody knows how long the answer is. Left at the replica, that would fill this
//! node's share there, and hold up the other callers just the same. So those that wait long move to the heap.

use super::relay_shares::{Holder, Relayed};
use super::running::Running;
use super::{Own, poll_own, start};
use crate::front::operations::Role;
use crate::front::reply_shares::Caller;
use crate::sys::limits::Claim;
use crate::{HeapBuf, Op};
use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::task::Waker;
use std::time::Duration;

/// Callers that empty the arena within this time cost no copy.
const PATIENCE: Duration = Duration::from_millis(50);
/// The copies take at most this many times `receive_bytes`.
const HEAP_ARENAS: usize = 8;
/// After copying so many bytes, other tasks get a turn.
const COPIES_A_TURN: usize = 1 << 20;

/// Counts the bytes of the copies that exist. `Relaxed`: it guards no data.
type Heap = Arc<AtomicUsize>;

struct Copy(Box<[u8]>, Heap);

impl Copy {
    fn new(bytes: &[u8], heap: &Heap) -> Self {
        heap.fetch_add(bytes.len(), Relaxed);
        Self(bytes.into(), Arc::clone(heap))
    }
}

impl AsRef<[u8]> for Copy {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

impl Drop for Copy {
    fn drop(&mut self) {
        self.1.fetch_sub(self.0.len(), Relaxed);
    }
}

/// One holder's replies, in order: those on the heap, and then those in the arena.
#[derive(Default)]
struct Queue {
    copied: VecDeque<Relayed>,
    in_arena: VecDeque<Relayed>,
    /// For a daemon, a copy goes through the send arena, which may have been full.
    retry_at: Duration,
    refused_since: Option<Duration>,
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
    heap: Heap,
    /// Runs while any waits.
    timer: Own,
}

impl Relay {
    pub(super) fn new(running: &Arc<Running>) -> Self {
        Self {
            running: Arc::clone(running),
            queues: BTreeMap::new(),
            heap: Heap::default(),
            timer: None,
        }
    }

    fn heap_limit(&self) -> usize {
        HEAP_ARENAS * self.running.dispatcher.client.config().receive_bytes
    }

    /// Whether the caller's calls had better wait, which takes only their headers. It may need their answers
    /// before it takes any reply, so that is left until the heap is short. It ends in [`Self::work`].
    pub(super) fn is_backed_up(&self, caller: Caller) -> bool {
        let first = self.queues.range(Holder::first_of(caller)..).next();
        first.is_some_and(|(holder, _)| holder.caller == caller)
            && self.heap.load(Relaxed) >= self.heap_limit() / 4 * 3
    }

    pub(super) fn work(&mut self, waker: &Waker) {
        self.collect(Some(waker));
        if self.queues.is_empty() {
            return;
        }
        let now = self.running.dispatcher.client.now();
        self.send_in_turn(now);
        self.queues.retain(|_, queue| queue.first().is_some());
        if self.make_room(now) {
            waker.wake_by_ref();
        }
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
            let queue = self.queues.entry(reply.holder).or_default();
            let part =
                if reply.buffers.is_empty() { &mut queue.copied } else { &mut queue.in_arena };
            part.push_back(reply);
        }
    }

    /// Those that have waited longest go first.
    fn send_in_turn(&mut self, now: Duration) {
        let (running, shares) = (&self.running, &self.running.relay_shares);
        let grace = running.dispatcher.client.config().grace;
        let standing = shares.all_held_since(now.saturating_sub(PATIENCE));
        let mut queues = Vec::from_iter(self.queues.values_mut());
        queues.sort_by_key(|queue| queue.first().map(|it| it.since));
        for Queue { copied, in_arena, retry_at, refused_since } in queues {
            while *retry_at <= now {
                let is_copy = !copied.is_empty();
                let part = if is_copy { &mut *copied } else { &mut *in_arena };
                let Some(first) = part.front_mut() else { break };
                // None must wait for other callers that are silent, not even one that could not be copied.
                let is_hopeless = !shares.fits(0, standing, first.answer.body.len());
                let insists = match is_copy {
                    true => is_hopeless || first.since + PATIENCE <= now,
                    false => first.since + 2 * PATIENCE <= now,
                };
                let Some(charge) = shares.admit(first, insists, now) else { break };
                let sent = first.answer.try_send(running, Some(charge));
                *refused_since = sent.is_err().then(|| refused_since.unwrap_or(now));
                if refused_since.is_some_and(|since| now.saturating_sub(since) < grace) {
                    *retry_at = now + PATIENCE / 2;
                    break;
                }
                let Relayed { answer, holder, .. } = part.pop_front().expect("it is first");
                shares.end_wait(holder);
                if let Err(why) = sent {
                    answer.give_up(running, &why);
                }
            }
        }
    }

    /// Copies replies that have waited long, or that wait for callers that stand still. Returns whether
    /// there were any.
    fn make_room(&mut self, now: Duration) -> bool {
        let (client, shares) = (&self.running.dispatcher.client, &self.running.relay_shares);
        let (pool, limit, long_ago) =
            (client.pool(), self.heap_limit(), now.saturating_sub(PATIENCE));
        let (standing, mut bytes) = (shares.all_held_since(long_ago), 0);
        let mut queues = Vec::from_iter(&mut self.queues);
        queues.sort_by_key(|(_, queue)| queue.copied.len());
        for (&holder, queue) in queues {
            let own = shares.held_since(holder, long_ago);
            // This one would go at once, and stay in a daemon's send arena if its caller is silent.
            let is_too_dear = pool.copies_heap()
                && shares.held_since(holder, Duration::MAX) == 0
                && 2 * pool.in_use() >= client.config().send_bytes;
            let may_copy = |reply: &mut Relayed| {
                let (pinned, len) =
                    (reply.buffers.iter().map(|it| it.len).sum(), reply.answer.body.len());
                (reply.since <= long_ago || !shares.fits(own, standing, pinned))
                    && !is_too_dear
                    && self.heap.load(Relaxed) + len <= limit
                    && Claim::new(len).is_ok()
            };
            while let Some(mut reply) = queue.in_arena.pop_front_if(may_copy) {
                let copy = |bytes: &[u8]| HeapBuf::read_only(Copy::new(bytes, &self.heap)).into();
                pool.replace_received_replies(&mut reply.answer.body, copy);
                reply.buffers.clear();
                bytes += reply.answer.body.len().max(1);
                queue.copied.push_back(reply);
                if bytes >= COPIES_A_TURN {
                    return true;
                }
            }
        }
        bytes != 0
    }
}

impl Drop for Relay {
    fn drop(&mut self) {
        if self.running.dispatcher.check().is_ok() {
            self.collect(None);
            let queues = std::mem::take(&mut self.queues).into_values();
            let replies = queues.flat_map(|it| it.copied.into_iter().chain(it.in_arena));
            replies.for_each(|it| it.answer.send(&self.running));
        }
    }
}
