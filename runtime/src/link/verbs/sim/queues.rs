//! Making and destroying queues. Each is exactly as deep as was asked for.

use super::fabric::{End, Fabric, Failure, Owner, Verdict};
use super::fault::{DeviceCall, Flushes};
use crate::link::verbs::device::{
    Channel, Completion, Cq, Domain, Endpoint, Event, NewQp, Qp, QpRequest, Receive, Srq, Status,
    Work,
};
use std::collections::VecDeque;

pub(super) struct CqState {
    pub owner: Owner,
    pub entries: VecDeque<Entry>,
    pub capacity: usize,
    pub is_broken: bool,
    /// One of its queue pairs is half destroyed.
    pub is_being_cleaned: bool,
    channel: Channel,
}

/// A completion, and what polling it brings about.
pub(super) struct Entry {
    pub completion: Completion,
    pub end: End,
    pub effect: Effect,
}

pub(super) enum Effect {
    None,
    /// Frees the send queue's slots up to the request with this serial number.
    Frees(u64),
    /// Received bytes land no sooner.
    Lands(Domain, Receive, Vec<u8>),
}

pub(super) struct SrqState {
    pub owner: Owner,
    pub domain: Domain,
    pub receives: VecDeque<Receive>,
    pub capacity: usize,
    /// Buffers that were taken, whose slots are free only once their completions are polled.
    pub unpolled: usize,
    /// How many at the back of `receives` the device has not been given yet.
    pub deferred: usize,
    pub is_broken: bool,
}

/// A request of a send queue, from its post until a completion that covers it is polled.
pub(super) struct Request {
    pub work: Work,
    /// A SEND's bytes as they were posted, or those that a READ has fetched.
    pub bytes: Vec<u8>,
    pub has_started: bool,
    /// When it gets the cable, while it waits for that.
    pub turn: Option<u64>,
    /// When it starts, or, once it has, when it completes.
    pub due: u64,
}

pub(super) struct QpState {
    pub owner: Owner,
    pub end: End,
    pub shape: QpRequest,
    pub peer_port: usize,
    /// Whether it has been connected, so that it takes packets until it fails.
    pub is_connected: bool,
    /// Once it has failed, the status of its next send completion.
    pub failure: Option<Status>,
    pub withholds: bool,
    pub owes_last_receive: bool,
    pub has_received: bool,
    pub read_depth: usize,
    pub retries: u8,
    pub ece: Option<u32>,

    pub sends: VecDeque<Request>,
    /// How many requests have left `sends`.
    pub freed: u64,
    /// How many at the front of `sends` have completed, and how many have started.
    pub completed: usize,
    pub started: usize,
    /// Since when the peer has not answered.
    pub stalled_since: Option<u64>,
    pub receives: VecDeque<Receive>,
    /// Receive completions on their way to the completion queue, and when they get there.
    pub arrivals: VecDeque<(u64, Entry)>,
}

impl Qp {
    /// Numbers are used again as soon as handles are.
    pub(super) fn simulated_number(self) -> u32 {
        0x100 + self.0 as u32
    }
}

impl Fabric {
    pub(super) fn create_channel(&mut self, owner: Owner) -> Verdict<Channel> {
        self.attempt(owner, DeviceCall::CreateChannel)?;
        Ok(Channel(self.channels.insert(owner)))
    }

    pub(super) fn destroy_channel(&mut self, channel: Channel) -> Verdict {
        rule!(!self.cqs.any(|cq| cq.channel == channel), "a channel was destroyed while in use");
        self.channels.remove(channel.0).map(drop)
    }

    pub(super) fn create_cq(&mut self, owner: Owner, channel: Channel, size: u32) -> Verdict<Cq> {
        let limit = self.port(owner.device).capabilities.max_cq_entries;
        rule!((1..=limit).contains(&size), "a completion queue of {size} is not within {limit}");
        rule!(*self.channels.get(channel.0)? == owner, "a channel is another device's");
        self.attempt(owner, DeviceCall::CreateCq)?;
        let (entries, capacity) = (VecDeque::new(), size as usize);
        Ok(Cq(self.cqs.insert(CqState {
            owner,
            entries,
            capacity,
            is_broken: false,
            is_being_cleaned: false,
            channel,
        })))
    }

    pub(super) fn destroy_cq(&mut self, cq: Cq) -> Verdict {
        rule!(!self.qps.any(|qp| qp.shape.cq == cq), "a completion queue was destroyed in use");
        let process = self.cqs.remove(cq.0)?.owner.process;
        self.processes[process].events.retain(|it| !matches!(it, Event::CqFailed(of) if *of == cq));
        Ok(())
    }

    pub(super) fn create_srq(&mut self, domain: Domain, size: u32) -> Verdict<Srq> {
        let owner = *self.domains.get(domain.0)?;
        let limit = self.port(owner.device).capabilities.max_srq_entries;
        rule!(
            (1..=limit).contains(&size),
            "a shared receive queue of {size} is not within {limit}"
        );
        self.attempt(owner, DeviceCall::CreateSrq)?;
        let (receives, capacity) = (VecDeque::new(), size as usize);
        let state = SrqState {
            owner,
            domain,
            receives,
            capacity,
            unpolled: 0,
            deferred: 0,
            is_broken: false,
        };
        Ok(Srq(self.srqs.insert(state)))
    }

    pub(super) fn destroy_srq(&mut self, srq: Srq) -> Verdict {
        let is_used = self.qps.any(|qp| qp.shape.srq == Some(srq));
        rule!(!is_used, "a shared receive queue was destroyed while in use");
        let events = &mut self.processes[self.srqs.remove(srq.0)?.owner.process].events;
        events.retain(|event| !matches!(event, Event::SrqFailed(of) if *of == srq));
        Ok(())
    }

    pub(super) fn create_qp(&mut self, endpoint: Endpoint, shape: &QpRequest) -> Verdict<NewQp> {
        let (owner, state) = (self.owner_of(endpoint)?, self.endpoints.get(endpoint.0)?);
        let (end, peer_port, port) = (state.end, state.peer_port, self.port(owner.device));
        rule!(state.qp.is_none(), "an endpoint was given a second queue pair");
        let cq = self.cqs.get(shape.cq.0)?;
        let srq = shape.srq.map(|srq| self.srqs.get(srq.0)).transpose()?;
        let owners =
            [*self.domains.get(shape.domain.0)?, cq.owner, srq.map_or(owner, |it| it.owner)];
        rule!(owners == [owner; 3], "a queue pair was made from another device's objects");
        let (depth, limit) =
            (shape.send_depth.max(shape.receive_depth), port.capabilities.max_queue);
        rule!(depth <= limit, "a queue of {depth} is deeper than the device's {limit}");
        let limit = port.capabilities.max_elements;
        rule!(
            (1..=limit).contains(&shape.elements),
            "{} elements are not within {limit}",
            shape.elements
        );
        rule!(!port.capabilities.quirks.is_single_threaded, "a second thread aborted the process");
        if shape.inline > port.profile.max_inline() {
            return Err(Failure::Errno(libc::EINVAL));
        }
        if cq.is_broken || srq.is_some_and(|srq| srq.is_broken) {
            return Err(Failure::Errno(libc::EIO));
        }
        self.attempt(owner, DeviceCall::CreateQp)?;
        let qp = Qp(self.qps.insert(QpState {
            owner,
            end,
            shape: *shape,
            peer_port,
            is_connected: false,
            failure: None,
            withholds: false,
            owes_last_receive: false,
            has_received: false,
            read_depth: 0,
            retries: 0,
            ece: None,
            sends: VecDeque::new(),
            freed: 0,
            completed: 0,
            started: 0,
            stalled_since: None,
            receives: VecDeque::new(),
            arrivals: VecDeque::new(),
        }));
        self.endpoints.get_mut(endpoint.0)?.qp = Some(qp);
        Ok(NewQp { qp, number: qp.simulated_number(), inline: shape.inline })
    }

    pub(super) fn stop_qp(&mut self, qp: Qp) -> Verdict {
        self.fail_qp(qp, Status::FLUSHED)
    }

    /// Moves it to the error state; its oldest outstanding request completes with `status`.
    pub(super) fn fail_qp(&mut self, qp: Qp, status: Status) -> Verdict {
        let owner = self.qps.get(qp.0)?.owner;
        let withholds = self.host_mut(owner.process).flushes == Flushes::Withheld;
        let state = self.qps.get_mut(qp.0)?;
        if state.failure.is_none() {
            (state.failure, state.withholds) = (Some(status), withholds);
            state.owes_last_receive = state.shape.srq.is_some();
            self.timers.insert((self.now + self.dice.delay(10_000), state.end));
        }
        Ok(())
    }

    /// The first half of [`Self::destroy_qp`]. Another thread may poll between the two.
    pub(super) fn begin_destroy_qp(&mut self, endpoint: Endpoint) -> Verdict {
        let cq = self.qps.get(self.qp_of(endpoint)?.0)?.shape.cq;
        self.cqs.get_mut(cq.0).map(|cq| cq.is_being_cleaned = true)
    }

    pub(super) fn destroy_qp(&mut self, endpoint: Endpoint) -> Verdict {
        let qp = self.qp_of(endpoint)?;
        self.cqs.get_mut(self.qps.get(qp.0)?.shape.cq.0)?.is_being_cleaned = false;
        let is_bound = self.windows.any(|window| window.binding.is_some_and(|to| to.qp == qp));
        rule!(!is_bound, "a queue pair was destroyed while a window was bound to it");
        self.surface_arrivals(qp, u64::MAX)?;
        self.free_slots(qp, u64::MAX)?;
        self.endpoints.get_mut(endpoint.0)?.qp = None;
        let QpState { owner, end, shape, .. } = self.qps.remove(qp.0)?;

        let purges = self.host_mut(owner.process).flushes != Flushes::Kept;
        let entries = &mut self.cqs.get_mut(shape.cq.0)?.entries;
        let mut landings = Vec::new();
        for entry in entries.iter_mut().filter(|entry| entry.end == end) {
            landings.push(std::mem::replace(&mut entry.effect, Effect::None));
        }
        entries.retain(|entry| !purges || entry.end != end);
        for effect in landings {
            self.land(shape.srq, effect)?;
        }
        self.processes[owner.process].events.retain(|event| match event {
            Event::FirstData(of) | Event::LastReceive(of) | Event::QpFailed(of) => *of != qp,
            _ => true,
        });
        Ok(())
    }

    pub(super) fn break_cq(&mut self, cq: Cq) -> Verdict {
        let state = self.cqs.get_mut(cq.0)?;
        state.is_broken = true;
        let process = state.owner.process;
        self.tell(process, Event::CqFailed(cq));
        self.qps.select(|qp| qp.shape.cq == cq).into_iter().try_for_each(|qp| self.stop_qp(Qp(qp)))
    }

    pub(super) fn break_srq(&mut self, srq: Srq) -> Verdict {
        let state = self.srqs.get_mut(srq.0)?;
        state.is_broken = true;
        let process = state.owner.process;
        self.tell(process, Event::SrqFailed(srq));
        let users = self.qps.select(|qp| qp.shape.srq == Some(srq));
        users.into_iter().try_for_each(|qp| self.stop_qp(Qp(qp)))
    }
}
