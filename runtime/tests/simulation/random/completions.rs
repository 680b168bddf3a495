//! What must hold of every completion: once, on time, a fair error, and the buffers back.

use super::peer::{Pending, RINGS, Task};
use super::{Id, Mood, Run};
use std::hash::Hash;
use std::mem::take;
use std::time::Duration;
use verbring::{Completion, Error, ErrorKind, Event, Outcome};

/// How late a deadline may be kept: an idle world moves a millisecond at a time.
const LATENESS: Duration = Duration::from_millis(4);

impl Run {
    pub fn reap(&mut self, at: usize) {
        for ring in 0..RINGS {
            while let Some(completion) = self.peers[at].rings[ring].1.complete() {
                self.on_completion(at, ring, completion);
            }
        }
    }

    pub fn check_deadlines(&self, at: usize) {
        let (peer, now) = (&self.peers[at], self.world.now());
        let Some(awake_since) = peer.awake_since else { return };
        for (id, pending) in &peer.open {
            let local = matches!(pending.task, Task::Local).then_some(Duration::ZERO);
            let Some(allowed) = pending.timeout.or(local) else { continue };
            let due = pending.submitted.max(awake_since) + allowed + LATENESS;
            assert!(now <= due, "{id} is overdue at {now:?}: {pending:?}");
        }
    }

    fn on_completion(&mut self, at: usize, ring: usize, mut completion: Completion) {
        self.trace(at, format_args!("reaps {completion:?}"));
        let (id, is_final, peer) = (completion.user_data, !completion.more, &mut self.peers[at]);
        let error = completion.result.as_ref().err().cloned();
        (id, self.world.now(), error.as_ref().map(Error::kind)).hash(&mut self.digest);

        let pending = if is_final { peer.open.remove(&id) } else { peer.open.get(&id).cloned() };
        let pending = pending.unwrap_or_else(|| panic!("after the final one came {completion:?}"));
        assert_eq!(ring, pending.ring, "{id} completed on another ring");
        peer.listener.take_if(|&mut listener| is_final && listener == id);
        peer.was_deaf |= peer.receive.take_if(|&mut receive| is_final && receive == id).is_some();
        let has_connected = matches!(completion.result, Ok(Event::Connected));
        peer.was_deaf |= has_connected && peer.receive.is_none();
        if let Some(error) = &error {
            self.check_error(at, id, &pending, error);
        }

        match (pending.task, &completion.result) {
            (Task::Receive | Task::Call, &Ok(Event::Offer(offer))) => {
                self.on_offer(at, offer, &completion)
            }
            (Task::Place { message, offer }, _) => {
                self.on_placed(at, &pending, (offer, message), &completion)
            }
            (Task::Receive, Ok(Event::Request(_) | Event::Message)) => {
                self.on_arrival(at, &mut completion)
            }
            (Task::Send { .. } | Task::Call | Task::FanOut { .. } | Task::Reply, _) => {
                self.on_outcome(at, &pending, &mut completion);
            }
            (
                Task::Read { .. }
                | Task::Write { .. }
                | Task::Flush { .. }
                | Task::Increment { .. }
                | Task::Revoke { .. },
                _,
            ) => {
                self.on_one_sided(at, &pending, &mut completion);
            }
            (Task::Local | Task::Expose | Task::AddMemory | Task::RemoveMemory, _) => {}
            _ => self.on_connection_event(at, &pending, &completion),
        }

        if is_final {
            let is_owed = match &error {
                // A stopped reactor may have been anywhere with an exposure.
                Some(_) if self.peers[at].is_killed && matches!(pending.task, Task::Expose) => {
                    false
                }
                Some(error) => error.outcome() == Outcome::NotSent,
                None => !matches!(pending.task, Task::FanOut { .. } | Task::Expose),
            };
            self.take_back(at, &pending, take(&mut completion.sent), is_owed);
            if let (Some(sink), true) = (&pending.sink, is_owed) {
                assert_eq!(completion.destination.len(), sink.len, "{id} lost its destination");
            }
            self.reuse(at, take(&mut completion.destination));
        }
        match completion.result {
            Ok(Event::Exposed(region)) => self.on_exposed(at, id, region, pending.body.unwrap()),
            Ok(Event::MemoryAdded(memory)) => self.adopt_memory(at, memory),
            _ => {}
        }
    }

    fn check_error(&self, at: usize, id: Id, pending: &Pending, error: &Error) {
        let sets_up = matches!(pending.task, Task::Connect { .. } | Task::Accept | Task::Reject);
        let is_fair = match error.kind() {
            ErrorKind::TimedOut | ErrorKind::InvalidInput
                if error.to_string().starts_with("the server's reply failed") =>
            {
                self.mood != Mood::Demanding
            }
            ErrorKind::InvalidInput => {
                let is_transfer = pending.body.is_some() || pending.sink.is_some();
                is_transfer && self.peers[at].last_removal >= Some(pending.submitted)
            }
            ErrorKind::Protocol | ErrorKind::VersionMismatch => false,
            ErrorKind::Detached => self.peers[at].is_killed,
            ErrorKind::OutOfRange | ErrorKind::AccessDenied => false,
            ErrorKind::Cancelled | ErrorKind::Closed if pending.is_multishot() => true,
            // No drain waits for such a connect, so its refusal may come after the storm.
            ErrorKind::LimitReached
                if matches!(pending.task, Task::Connect { reconnects: true }) =>
            {
                true
            }
            // Its sender has given up, which was judged then. The offer may have been on its way since the storm.
            ErrorKind::Cancelled
                if matches!(pending.task, Task::Place { message, .. }
                    if self.peers.iter().all(|peer| !peer.open.contains_key(&message))) =>
            {
                true
            }
            _ if self.mood == Mood::Demanding => false,
            _ if sets_up => true,
            // A call and the place of its reply end together.
            ErrorKind::Rejected | ErrorKind::TimedOut if self.ledger.was_offered(id) => true,
            ErrorKind::TimedOut if matches!(pending.task, Task::Place { .. }) => true,
            ErrorKind::TimedOut if !matches!(pending.task, Task::Close) => {
                let waited = self.world.now() - pending.submitted;
                pending.timeout.is_some_and(|timeout| timeout <= waited)
            }
            ErrorKind::Cancelled | ErrorKind::TooLarge | ErrorKind::NoQuorum => true,
            ErrorKind::UnknownRegion | ErrorKind::LimitReached => true,
            _ => !self.is_calm,
        };
        assert!(is_fair, "{pending:?} failed without cause ({:?}): {error}", error.kind());
    }
}

impl Pending {
    /// Whether it goes on until it is cancelled.
    pub fn is_multishot(&self) -> bool {
        match self.task {
            Task::Connect { reconnects } => reconnects,
            task => matches!(task, Task::Listen | Task::Receive),
        }
    }
}
