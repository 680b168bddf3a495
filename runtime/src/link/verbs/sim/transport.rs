//! What a queue pair does by itself: carrying requests out, retrying, completing and flushing.
//!
//! Requests start in order and complete in order, but a READ fetches its bytes only as it
//! completes, so whatever follows it unfenced overtakes it.

use super::fabric::{End, Fabric, Failure, Verdict};
use super::memory::Binding;
use super::post::copy_of;
use super::profile::Profile;
use super::queues::{Effect, Entry};
use crate::link::verbs::device::{Completion, Event, Qp, Rights, Status, Verb};
use crate::sys::nanos;
use std::mem::take;
use std::time::Duration;

/// How long a simulated queue pair, or the connection manager, retries before it gives up. For a
/// queue pair it grows and shrinks in proportion to `ack_timeout` and the tries of `retry_count`.
pub const RETRY_BUDGET: Duration = Duration::from_millis(500);

/// Nanoseconds between retries.
pub(super) const RETRY_INTERVAL: u64 = 4_000_000;

/// The usual nanoseconds until an acknowledgement is back: often after the peer's reply.
const ACK_TIME: u64 = 8000;

/// The usual nanoseconds from a message's arrival until its completion can be polled.
const ARRIVAL_TIME: u64 = 1000;

fn len_of(verb: Verb) -> u32 {
    match verb {
        Verb::Send { from, .. } | Verb::Write { from, .. } => from.len,
        Verb::Gather { from } => from[0].len + from[1].len,
        Verb::Read { into, .. } => into.len,
        _ => 0,
    }
}

impl Fabric {
    pub(super) fn qp_at(&self, end: End) -> Option<Qp> {
        self.endpoints.get(self.ends.get(&end)?.0).ok()?.qp
    }

    pub(super) fn run_qp(&mut self, end: End) -> Verdict {
        let Some(qp) = self.qp_at(end) else { return Ok(()) };
        if self.check_alive(self.qps.get(qp.0)?.owner).is_err() {
            return Ok(());
        }
        self.surface_arrivals(qp, self.now)?;
        if self.qps.get(qp.0)?.failure.is_some() {
            return self.flush(qp);
        }
        let is_answered = self.start_due(qp)? & self.complete_due(qp)?;
        let state = self.qps.get_mut(qp.0)?;
        // The defaults make seven tries, 2¹⁷ units apart.
        let budget = (nanos(RETRY_BUDGET) * u64::from(state.retries + 1) / 7)
            << state.shape.ack_timeout
            >> 17;
        if is_answered {
            state.stalled_since = None;
        } else if self.now - *state.stalled_since.get_or_insert(self.now) < budget {
            self.timers.insert(((self.now + 1).next_multiple_of(RETRY_INTERVAL), end));
        } else {
            self.fail_qp(qp, Status::RETRIES_EXCEEDED)?;
        }
        Ok(())
    }

    fn has_path(&self, qp: Qp) -> Verdict<bool> {
        let state = self.qps.get(qp.0)?;
        Ok(self.carries(self.port_index(state.owner.device), state.peer_port))
    }

    fn fits_mtu(&self, end: End, verb: Verb) -> Verdict<bool> {
        Ok(self.mtus(self.ends[&end])?.is_none_or(|mtus| len_of(verb).min(mtus.path) <= mtus.port))
    }

    /// Books both cables for a request's bytes, and returns from when. So queue pairs take turns.
    fn book(&mut self, ports: [usize; 2], verb: Verb) -> u64 {
        let turn = ports.iter().map(|&port| self.ports[port].free_at).fold(self.now, u64::max);
        for port in ports {
            let port = &mut self.ports[port];
            if let Some(rate) = port.bandwidth {
                port.free_at = turn + u64::from(len_of(verb)) * 1_000_000_000 / rate;
            }
        }
        turn
    }

    /// The peer's queue pair, if it answers.
    fn responder(&self, qp: Qp) -> Verdict<Option<Qp>> {
        let Some(peer) = self.qp_at(self.qps.get(qp.0)?.end.peer()) else { return Ok(None) };
        let state = self.qps.get(peer.0)?;
        Ok((state.is_connected && state.failure.is_none() && self.has_path(qp)?).then_some(peer))
    }

    /// Returns `false` if a request found nobody to answer it.
    fn start_due(&mut self, qp: Qp) -> Verdict<bool> {
        loop {
            let state = self.qps.get(qp.0)?;
            let (at, owner, domain) = (state.started, state.owner, state.shape.domain);
            let Some(request) = state.sends.get(at).filter(|it| it.due <= self.now) else {
                return Ok(true);
            };
            let (verb, end, mut over) = (request.work.verb, state.end, self.now);
            let ports = [self.port_index(owner.device), state.peer_port];
            let turn = request.turn.unwrap_or_else(|| self.book(ports, verb));
            self.qps.get_mut(qp.0)?.sends[at].turn = Some(turn).filter(|&turn| turn > self.now);
            if turn > self.now {
                self.timers.insert((turn, end));
                return Ok(true);
            }
            match (verb, self.responder(qp)?) {
                (Verb::Bind { window, region, range, access }, _) => {
                    self.bind(window, Binding { qp, region, range, access })?;
                }
                (Verb::Invalidate { key }, _) => self.invalidate(qp, key)?,
                (_, None) => return Ok(false),
                (verb, _) if !self.fits_mtu(end, verb)? => return Ok(false),
                (Verb::Marker, _) => {}
                (Verb::Read { from, .. }, Some(peer)) => _ = self.remote(peer, from, false)?,
                (Verb::Write { from, into }, Some(peer)) => {
                    let source = self.local(domain, from, Rights::default())?;
                    self.remote(peer, into, true)?.copy_from(source);
                    self.count_landing(into.key, into.len as usize)?;
                }
                (verb @ (Verb::Send { .. } | Verb::Gather { .. }), Some(peer)) => {
                    let bytes = take(&mut self.qps.get_mut(qp.0)?.sends[at].bytes);
                    let is_intact = match verb {
                        Verb::Gather { from } => self.gather(domain, from)? == bytes,
                        Verb::Send { from, inline: false } => {
                            copy_of(self.local(domain, from, Rights::default())?) == bytes
                        }
                        _ => true,
                    };
                    rule!(is_intact, "a SEND's buffer was changed before it was sent");
                    let bytes = self.host_mut(owner.process).false_send.take().unwrap_or(bytes);
                    over = self.receive(peer, bytes)?;
                }
            }
            let lag = self.host_mut(owner.process).completion_lag + self.dice.delay(ACK_TIME);
            let state = self.qps.get_mut(qp.0)?;
            (state.sends[at].has_started, state.sends[at].due) = (true, over + lag);
            state.started += 1;
            self.timers.insert((over + lag, state.end));
        }
    }

    /// Takes a message in, and returns when its completion can be polled.
    fn receive(&mut self, qp: Qp, bytes: Vec<u8>) -> Verdict<u64> {
        let state = self.qps.get_mut(qp.0)?;
        let (domain, receive) = match state.shape.srq {
            Some(srq) => {
                let srq = self.srqs.get_mut(srq.0)?;
                let has_one = srq.receives.len() > srq.deferred;
                srq.unpolled += usize::from(has_one);
                (srq.domain, has_one.then(|| srq.receives.pop_front()).flatten())
            }
            None => (state.shape.domain, state.receives.pop_front()),
        };
        let receive =
            receive.ok_or_else(|| Failure::Broken("RNR: a SEND found no receive".into()))?;
        let len = bytes.len() as u32;
        rule!(len <= receive.into.len, "a SEND of {len} bytes is longer than its receive");
        let earliest = state.arrivals.back().map_or(0, |&(due, _)| due);
        let due = earliest.max(self.now + self.dice.delay(ARRIVAL_TIME));
        let (qp_number, end) = (qp.simulated_number(), state.end);
        let completion = Completion { id: receive.id, qp_number, len, ..Completion::default() };
        let effect = Effect::Lands(domain, receive, bytes);
        state.arrivals.push_back((due, Entry { completion, end, effect }));
        self.timers.insert((due, end));
        if !std::mem::replace(&mut state.has_received, true) {
            self.note_first_data(end, qp)?;
        }
        Ok(due)
    }

    pub(super) fn surface_arrivals(&mut self, qp: Qp, time: u64) -> Verdict {
        loop {
            let arrivals = &mut self.qps.get_mut(qp.0)?.arrivals;
            let is_due = arrivals.front().is_some_and(|&(due, _)| due <= time);
            let Some((_, entry)) = is_due.then(|| arrivals.pop_front()).flatten() else {
                // An idle connection should cost its host's memory, not the simulator's.
                if arrivals.is_empty() {
                    *arrivals = Default::default();
                }
                return Ok(());
            };
            self.add_entry(qp, entry)?;
        }
    }

    /// Returns `false` if an acknowledgement or a READ's response could not come.
    fn complete_due(&mut self, qp: Qp) -> Verdict<bool> {
        loop {
            let state = self.qps.get(qp.0)?;
            let at = state.completed;
            let next = state.sends.get(at).filter(|it| it.has_started && it.due <= self.now);
            let Some(work) = next.map(|request| request.work) else { return Ok(true) };
            match work.verb {
                Verb::Bind { .. } | Verb::Invalidate { .. } => {}
                // Later completions pass it, so its sink holds debris when they are polled.
                Verb::Read { .. }
                    if !work.signalled
                        && self.port(state.owner.device).profile == Profile::Cxgb4 => {}
                Verb::Read { from, .. } => {
                    let Some(peer) = self.responder(qp)? else { return Ok(false) };
                    let (process, mut bytes) =
                        (state.owner.process, copy_of(self.remote(peer, from, false)?));
                    let left = &mut self.host_mut(process).false_read;
                    let is_false = *left == Some(0);
                    *left = left.and_then(|left| left.checked_sub(1));
                    if is_false {
                        bytes.iter_mut().for_each(|byte| *byte = !*byte);
                    }
                    self.qps.get_mut(qp.0)?.sends[at].bytes = bytes;
                    if is_false {
                        self.complete_next(qp, Status::SUCCESS)?;
                        return self.fail_qp(qp, Status::FLUSHED).map(|()| true);
                    }
                }
                _ if self.has_path(qp)? => {}
                _ => return Ok(false),
            }
            self.complete_next(qp, Status::SUCCESS)?;
        }
    }

    fn complete_next(&mut self, qp: Qp, status: Status) -> Verdict {
        let state = self.qps.get_mut(qp.0)?;
        let (work, serial) =
            (state.sends[state.completed].work, state.freed + state.completed as u64);
        state.completed += 1;
        if work.signalled || status != Status::SUCCESS {
            self.report(qp, work.id, status, Effect::Frees(serial))?;
        }
        Ok(())
    }

    fn flush(&mut self, qp: Qp) -> Verdict {
        loop {
            let state = self.qps.get_mut(qp.0)?;
            let status = state.failure.replace(Status::FLUSHED).unwrap_or(Status::FLUSHED);
            if state.withholds && status == Status::FLUSHED {
                return Ok(());
            }
            if state.completed < state.sends.len() {
                self.complete_next(qp, status)?;
            } else if !state.arrivals.is_empty() {
                return Ok(());
            } else if let Some(receive) = state.receives.pop_front() {
                self.report(qp, receive.id, Status::FLUSHED, Effect::None)?;
            } else {
                if take(&mut state.owes_last_receive) {
                    self.processes[state.owner.process].events.push_back(Event::LastReceive(qp));
                }
                return Ok(());
            }
        }
    }

    /// Adds the completion of anything but a successful receive, which alone has a length.
    fn report(&mut self, qp: Qp, id: u64, status: Status, effect: Effect) -> Verdict {
        let (qp_number, len) = (qp.simulated_number(), self.dice.poison());
        let completion =
            Completion { id, status, qp_number, len, vendor_error: self.dice.poison() };
        self.add_entry(qp, Entry { completion, end: self.qps.get(qp.0)?.end, effect })
    }

    fn add_entry(&mut self, qp: Qp, entry: Entry) -> Verdict {
        let cq = self.cqs.get_mut(self.qps.get(qp.0)?.shape.cq.0)?;
        let has_room = cq.entries.len() < cq.capacity || cq.is_broken;
        rule!(has_room, "a completion queue of {} was overrun", cq.capacity);
        cq.entries.push_back(entry);
        Ok(())
    }
}
