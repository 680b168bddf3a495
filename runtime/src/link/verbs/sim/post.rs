//! Posting and polling. Slots are freed, and bytes land, only when a completion is polled.

use super::connect::Phase;
use super::fabric::{Fabric, Failure, Verdict};
use super::fault::DeviceCall;
use super::profile::Profile;
use super::queues::{Effect, Request};
use crate::link::verbs::device::{
    Completion, Cq, Domain, Local, MAX_BATCH, Qp, Receive, ReceiveQueue, Rights, Srq, Verb, Work,
};
use crate::memory::Span;

/// The usual nanoseconds from a post until the request reaches the peer.
const WIRE_TIME: u64 = 2000;

/// What a READ that never finished leaves in its sink.
const DEBRIS: u8 = 0xdb;

const WRITABLE: Rights = Rights {
    local_write: true,
    remote_read: false,
    remote_write: false,
    bind_windows: false,
    relaxed_ordering: false,
};

pub(super) fn copy_of(span: Span) -> Vec<u8> {
    let mut bytes = vec![0; span.len()];
    span.read(0, &mut bytes);
    bytes
}

fn check_chain(len: usize) -> Verdict {
    rule!((1..=MAX_BATCH).contains(&len), "a chain of {len} requests was posted");
    Ok(())
}

impl Fabric {
    /// # Safety
    ///
    /// The bytes of inline sends must be readable.
    pub(super) unsafe fn post_send(&mut self, qp: Qp, chain: &[Work]) -> Verdict {
        check_chain(chain.len())?;
        let owner = self.qps.get(qp.0)?.owner;
        self.check_alive(owner)?;
        self.host_mut(owner.process).activity.doorbells += 1;
        let mut verdict = Ok(());
        for &work in chain {
            verdict = verdict.and_then(|()| self.attempt(owner, DeviceCall::PostSend));
            // Some providers report an error after they have queued the request all the same.
            if verdict.is_err() && !self.dice.one_in(2) {
                break;
            }
            // SAFETY: the caller vouches for inline bytes.
            let bytes = unsafe { self.admit(qp, work.verb) }?;
            let activity = &mut self.host_mut(owner.process).activity;
            activity.send_requests += 1;
            activity.reads += u64::from(matches!(work.verb, Verb::Read { .. }));
            activity.count_bytes(work.verb);
            let (state, due) = (self.qps.get_mut(qp.0)?, self.now + self.dice.delay(WIRE_TIME));
            state.sends.push_back(Request { work, bytes, has_started: false, turn: None, due });
            self.timers.insert((due, state.end));
        }
        verdict
    }

    /// Checks a request against its queue, and returns a SEND's bytes.
    ///
    /// # Safety
    ///
    /// As for [`Self::post_send`].
    unsafe fn admit(&self, qp: Qp, verb: Verb) -> Verdict<Vec<u8>> {
        let state = self.qps.get(qp.0)?;
        let (shape, device) = (state.shape, &self.port(state.owner.device).capabilities);
        let phase = self.endpoints.get(self.ends[&state.end].0)?.phase;
        let is_established = state.is_connected && phase != Phase::Accepting;
        rule!(is_established || state.failure.is_some(), "a send came before ESTABLISHED");
        let may_send = !device.iwarp || state.end.is_dialler() || state.has_received;
        rule!(may_send || state.failure.is_some(), "on iWARP the dialler must send first");
        let depth = shape.send_depth as usize;
        rule!(state.sends.len() < depth, "a send queue of {depth} overflowed");
        let may_follow = |earlier: &Request| match (earlier.work.verb, verb) {
            (Verb::Bind { .. } | Verb::Invalidate { .. }, _) => true,
            (Verb::Read { .. }, Verb::Read { .. }) => true,
            (_, verb) => !matches!(verb, Verb::Bind { .. } | Verb::Read { .. }),
        };
        rule!(
            !device.quirks.needs_fence || state.sends.iter().all(may_follow),
            "a bind or READ follows a packet that may be resent"
        );

        let (local, needs) = match verb {
            Verb::Send { from, inline: true } => {
                rule!(from.len <= shape.inline, "{} bytes are too many to inline", from.len);
                let is_sound = device.quirks.sound_inline.is_none_or(|most| from.len <= most);
                rule!(is_sound, "{} inline bytes were corrupted", from.len);
                let (start, len) = (from.address as *mut u8, from.len as usize);
                // SAFETY: the caller vouches for them, and they are copied at once.
                return Ok(copy_of(unsafe { Span::new(start, len, Span::PRIVATE) }));
            }
            Verb::Gather { from } => {
                rule!(shape.elements >= 2, "a request has more elements than its queue allows");
                return self.gather(shape.domain, from);
            }
            Verb::Send { from, .. } | Verb::Write { from, .. } => (from, Rights::default()),
            Verb::Read { into, .. } => {
                let reads =
                    state.sends.iter().filter(|it| matches!(it.work.verb, Verb::Read { .. }));
                let depth = state.read_depth;
                rule!(reads.count() < depth, "more READs are in flight than the {depth} agreed");
                (into, Rights { remote_write: device.iwarp, ..WRITABLE })
            }
            Verb::Marker | Verb::Bind { .. } | Verb::Invalidate { .. } => return Ok(Vec::new()),
        };
        if let Verb::Read { from: remote, .. } | Verb::Write { into: remote, .. } = verb {
            rule!(remote.len == local.len, "the two sides of a transfer differ in length");
        }
        let limit = device.max_message.min(self.ports[state.peer_port].capabilities.max_message);
        rule!(local.len <= limit, "a message of {} bytes is over max_msg_sz", local.len);
        let span = self.local(shape.domain, local, needs)?;
        Ok(if matches!(verb, Verb::Send { .. }) { copy_of(span) } else { Vec::new() })
    }

    pub(super) fn gather(&self, domain: Domain, from: [Local; 2]) -> Verdict<Vec<u8>> {
        let [first, second] = from.map(|part| self.local(domain, part, Rights::default()));
        Ok([copy_of(first?), copy_of(second?)].concat())
    }

    pub(super) fn post_receive(&mut self, queue: ReceiveQueue, chain: &[Receive]) -> Verdict {
        check_chain(chain.len())?;
        for &receive in chain {
            let (owner, domain, has_room) = match queue {
                ReceiveQueue::Shared(srq) => {
                    let srq = self.srqs.get(srq.0)?;
                    (srq.owner, srq.domain, srq.receives.len() + srq.unpolled < srq.capacity)
                }
                ReceiveQueue::Own(qp) => {
                    let qp = self.qps.get(qp.0)?;
                    let depth = if qp.shape.srq.is_some() { 0 } else { qp.shape.receive_depth };
                    (qp.owner, qp.shape.domain, qp.receives.len() < depth as usize)
                }
            };
            self.attempt(owner, DeviceCall::PostReceive)?;
            rule!(has_room, "a receive queue overflowed");
            // The buffer is the device's from here on, and whoever still reads it should notice.
            let head = self.local(domain, receive.into, WRITABLE)?.take(64);
            head.write(0, &[DEBRIS; 64][..head.len()]);
            self.host_mut(owner.process).activity.receive_requests += 1;
            match queue {
                ReceiveQueue::Shared(srq) => {
                    let defers = self.port(owner.device).profile == Profile::Cxgb4;
                    let state = self.srqs.get_mut(srq.0)?;
                    state.deferred += usize::from(defers && state.unpolled > 0);
                    state.receives.push_back(receive);
                }
                ReceiveQueue::Own(qp) => {
                    let state = self.qps.get_mut(qp.0)?;
                    state.receives.push_back(receive);
                    if state.failure.is_some() {
                        self.timers.insert((self.now, state.end));
                    }
                }
            }
        }
        Ok(())
    }

    pub(super) fn poll(&mut self, cq: Cq, into: &mut [Completion; MAX_BATCH]) -> Verdict<usize> {
        let state = self.cqs.get(cq.0)?;
        if state.is_broken || self.check_alive(state.owner).is_err() {
            return if self.dice.one_in(2) { Err(Failure::Errno(libc::EIO)) } else { Ok(0) };
        }
        if state.is_being_cleaned {
            let profile = self.port(state.owner.device).profile;
            rule!(profile != Profile::Cxgb4, "a poll touched a queue pair that was being freed");
            if profile == Profile::Hns {
                return Err(Failure::Errno(libc::EIO));
            }
        }
        let count = state.entries.len().min(MAX_BATCH);
        if count > 0 {
            self.attempt(state.owner, DeviceCall::Poll)?;
        }
        for slot in &mut into[..count] {
            let Some(entry) = self.cqs.get_mut(cq.0)?.entries.pop_front() else { break };
            *slot = entry.completion;
            match (self.qp_at(entry.end), entry.effect) {
                (Some(qp), Effect::Frees(serial)) => self.free_slots(qp, serial)?,
                (Some(qp), effect) => self.land(self.qps.get(qp.0)?.shape.srq, effect)?,
                (None, _) => {}
            }
        }
        Ok(count)
    }

    /// Ends the requests up to `serial`. This is the last moment at which a READ may fill its sink.
    pub(super) fn free_slots(&mut self, qp: Qp, serial: u64) -> Verdict {
        loop {
            let state = self.qps.get_mut(qp.0)?;
            if state.freed > serial {
                return Ok(());
            }
            let Some(mut request) = state.sends.pop_front() else { return Ok(()) };
            state.freed += 1;
            state.completed = state.completed.saturating_sub(1);
            state.started = state.started.saturating_sub(1);
            if let Verb::Read { into, .. } = request.work.verb {
                request.bytes.resize(into.len as usize, DEBRIS);
                let domain = state.shape.domain;
                self.local(domain, into, WRITABLE)?.write(0, &request.bytes);
                self.count_landing(into.key, into.len as usize)?;
            }
        }
    }

    pub(super) fn land(&mut self, srq: Option<Srq>, effect: Effect) -> Verdict {
        let Effect::Lands(domain, receive, bytes) = effect else { return Ok(()) };
        if let Some(srq) = srq {
            let srq = self.srqs.get_mut(srq.0)?;
            srq.unpolled -= 1;
            srq.deferred = if srq.unpolled == 0 { 0 } else { srq.deferred };
        }
        self.local(domain, receive.into, WRITABLE)?.write(0, &bytes);
        self.count_landing(receive.into.key, bytes.len())
    }
}
