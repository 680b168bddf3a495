//! Taking what a client's application has written: its submissions and its releases.

use super::ClientCtx;
use crate::error::ErrorKind;
use crate::layout::{EVENT_REPORTS, Opcode, Release, SqeHead, sqe_word};
use crate::protocol::{BATCH, ConnIndex, Refusal};
use crate::reactor::connection::{Connection, Phase};
use crate::reactor::resources::Env;
use crate::reactor::submissions::Fault;

/// Releases other than buffers that are taken in one poll. Buffers are all taken, or the room for what a
/// poll brings would run out; there can be no more of them than were handed over.
const RELEASE_BATCH: usize = 256;

impl ClientCtx {
    /// Always takes what is there: it is the application's `submit` that refuses. Returns how many
    /// entries that was.
    #[inline(never)]
    pub(in crate::reactor) fn drain(&mut self, env: &mut Env, ring: u8) -> usize {
        self.refresh_time(env);
        self.res.state.start_deadlines();
        let mut port = &mut self.rings[usize::from(ring)];
        port.submissions.left = BATCH;
        while let Some(entry @ (head, handle)) = port.submissions.peek() {
            let (queue, res) = (&mut port.submissions, &mut self.res);
            let is_transfer = head.opcode().is_some_and(Opcode::is_transfer);
            let outcome = match self.connections.find(handle).and_then(Connection::open_parts) {
                Some((endpoint, link)) if is_transfer => {
                    res.state.schedule.due.push(handle as ConnIndex);
                    queue.submit_to(&mut res.state, endpoint, link.get(&mut res.devices), entry)
                }
                _ if head.code() == Opcode::Nop as u8 => {
                    let shape = queue.shape(Opcode::Nop);
                    queue.start(&mut res.state, false, shape, entry, |state, op| {
                        state.ops.succeed(op.index);
                        Ok(())
                    })
                }
                _ => {
                    let outcome = self.run_command(env, ring, entry);
                    port = &mut self.rings[usize::from(ring)];
                    outcome
                }
            };
            if let Err(fault) = outcome {
                self.handle_fault(env, handle, fault);
                port = &mut self.rings[usize::from(ring)];
                break;
            }
        }
        env.poll_set.forget_watch(port.key);
        let taken = BATCH - port.submissions.left;
        if self.res.state.awaits_releases {
            self.take_all_releases(env);
        }
        self.submitted = self.submitted.wrapping_add(taken as u64);
        taken
    }

    /// Takes an entry that no open connection with one link does.
    #[inline(never)]
    fn run_command(&mut self, env: &mut Env, ring: u8, entry: (SqeHead, u64)) -> Result<(), Fault> {
        let opcode = entry.0.opcode().ok_or(Fault::Garbage)?;
        self.drain_rivals(env, ring, opcode, entry.1);
        if opcode == Opcode::Expose || self.res.state.awaits_releases {
            self.take_all_releases(env);
        }
        let (queue, state) = (&mut self.rings[usize::from(ring)].submissions, &mut self.res.state);
        let open = self.connections.find(entry.1).filter(|it| it.phase == Phase::Open);
        if let Some((endpoint, paths)) =
            open.and_then(Connection::live_paths).filter(|_| opcode.is_transfer())
        {
            state.schedule.due.push(entry.1 as ConnIndex);
            return queue.submit_to(state, endpoint, &mut paths.session, entry);
        }
        if opcode == Opcode::Reaped {
            let had_room =
                state.ops.completions.events_reaped(ring, queue.queue.word(sqe_word::ARGUMENT));
            queue.advance();
            if !had_room {
                self.listeners.tell(state);
                state.subscriptions.catch_up(&mut state.ops, ring);
                self.connections.serve_waiting_for(&mut self.res, env, &mut self.listeners, ring);
            }
            self.submitted = self.submitted.wrapping_sub(1);
            return Ok(());
        }
        // The ring submits these of its own accord.
        let is_hidden = matches!(opcode, Opcode::Timer | Opcode::Refuse | Opcode::DropOffer);
        self.submitted = self.submitted.wrapping_sub(is_hidden.into());
        let mut command = None;
        let shape = queue.shape(opcode);
        queue.start(state, true, shape, entry, |state, op| {
            state.keep(op);
            command = Some(op.index);
            Ok(())
        })?;
        if let Some(index) = command {
            self.commands(env).run(index);
        }
        self.res.state.start_deadlines();
        self.start_ticking(env);
        Ok(())
    }

    /// A receive, a listen or a subscription to cancels may replace that of another ring, whose cancel was submitted first.
    fn drain_rivals(&mut self, env: &mut Env, ring: u8, opcode: Opcode, handle: u64) {
        let rivals = match opcode {
            _ if self.is_draining_rivals => return,
            Opcode::Listen => Vec::from_iter(self.listeners.listens()),
            Opcode::Cancels => {
                Vec::from_iter(self.res.state.subscriptions.server(&self.res.state.ops))
            }
            Opcode::Receive if handle == 0 => Vec::from_iter(self.res.state.receive),
            Opcode::Receive => {
                Vec::from_iter(self.connections.find(handle).and_then(|it| it.own_receive()))
            }
            _ => return,
        };
        self.is_draining_rivals = true;
        for rival in rivals {
            let other = self.res.state.ops[rival].ring;
            if other != ring {
                self.drain_all(env, other);
            }
        }
        self.is_draining_rivals = false;
    }

    /// Takes at least what the ring holds now.
    pub(super) fn drain_all(&mut self, env: &mut Env, ring: u8) {
        let batches = (self.segment.geometry.slots + EVENT_REPORTS).div_ceil(BATCH);
        for _ in 0..batches {
            if self.drain(env, ring) == 0 {
                return;
            }
        }
    }

    #[cold]
    fn handle_fault(&mut self, env: &mut Env, handle: u64, fault: Fault) {
        match (fault, self.connections.find(handle)) {
            (Fault::Connection(error), Some(it)) => it.end(&mut self.res, env, error),
            (Fault::Reply { call, session }, Some(it)) => {
                let refusal = Refusal::of_failed_reply(call, ErrorKind::InvalidInput);
                it.refuse(&mut self.res, env, session, refusal);
            }
            (Fault::Reply { .. }, None) => {}
            _ => self.expel("an unknown opcode, or an entry for a slot that is not free"),
        }
    }

    /// Takes at least what the queue holds now.
    #[cold]
    fn take_all_releases(&mut self, env: &mut Env) {
        self.res.state.awaits_releases = false;
        env.poll_set.forget_watch(self.key);
        let geometry = self.segment.geometry;
        for _ in 0..=2 * geometry.rings * geometry.slots / RELEASE_BATCH {
            if !self.take_releases(env) {
                return;
            }
        }
    }

    /// Returns whether there may be more.
    #[inline(never)]
    pub(super) fn take_releases(&mut self, env: &mut Env) -> bool {
        let mut left = RELEASE_BATCH;
        while left != 0 {
            match self.releases.pop() {
                Some(Release::Buffer(page)) if self.res.state.release_buffer(page) => continue,
                Some(Release::Buffer(_)) => self.expel("a buffer that it did not have"),
                Some(Release::Region(id)) => {
                    _ = self.res.state.ops.exposure(id).map(|op| self.commands(env).revoke(op))
                }
                Some(Release::Granted { ring, slot, ticket, has_passed }) => {
                    if !self.commands.waits.grant(
                        &mut self.res.state,
                        (ring, slot),
                        ticket,
                        has_passed,
                    ) {
                        self.expel("a grant for no slot");
                    }
                }
                Some(Release::Wake(ring)) if usize::from(ring) < self.rings.len() => {
                    self.segment.swap_wake_flag(ring, false);
                    self.res.state.subscriptions.wake(&mut self.res.state.ops, ring);
                }
                Some(Release::Wake(_)) => self.expel("a wake-up for no ring"),
                None => return false,
            }
            left = if self.is_detached { 0 } else { left - 1 };
        }
        !self.is_detached
    }

    #[cold]
    fn expel(&mut self, what: &str) {
        if !std::mem::replace(&mut self.is_detached, true) {
            tracing::warn!(client = self.id(), "detached a client that wrote {what}");
        }
    }
}
