//! One client, as its reactor has it. Whatever happens to it is followed by [`ClientCtx::finish`].

mod intake;
mod timers;

use super::added_memory;
use super::commands::{CommandState, Commands};
use super::connection::Connection;
use super::connections::Connections;
use super::listeners::Listeners;
use super::persistence;
use super::resources::{Env, Queue, Resources};
use super::submissions::SubmissionQueue;
use super::watched_link::WatchedLink;
use crate::config::Config;
use crate::control::{ControlEvent, Member};
use crate::error::Result;
use crate::layout::{Consumer, Geometry, Opcode, ReleaseReader, Segment};
use crate::link::data::{Device, LinkHandle, Nobody, PARTING, PARTING_STEP};
use crate::memory::{HintSlot, SleepFlag, Sleeper, Watch};
use crate::multipath::Session;
use crate::protocol::{ClientState, ConnIndex, Endpoint, OpIndex};
use crate::stats::ClientStats;
use crate::sys::{Doorbell, NEVER};
use std::sync::Arc;
use std::time::Instant;

struct RingPort {
    submissions: SubmissionQueue,
    application_sleeps: SleepFlag,
    doorbell: Doorbell,
    /// In the poll set.
    key: u32,
}

pub(crate) struct ClientCtx {
    res: Resources,
    rings: Box<[RingPort]>,
    releases: ReleaseReader,
    /// The key of [`Queue::Client`] in the poll set.
    key: u32,
    connections: Connections,
    listeners: Listeners,
    commands: CommandState,
    next_tick: u64,
    last_tick: u64,
    submitted: u64,
    submitted_when_asked: u64,
    stalls: u64,
    has_withdrawn: bool,
    is_draining_rivals: bool,
    is_in_bulk_line: bool,
    /// The client has detached, died or written garbage.
    pub is_detached: bool,
    /// When it said its goodbyes. Clients that leave together wait for those together.
    parted_at: Instant,
    /// The connections that then had frames which no link had room for.
    unsent: Vec<ConnIndex>,
    segment: Segment,
    budget_bytes: usize,
    /// Its draw on the budget, and the heap buffers that it left in use. Both go last.
    claims: Box<dyn Send>,
}

impl ClientCtx {
    pub(crate) fn new(
        member: Arc<Member>,
        segment: Segment,
        doorbells: Vec<Doorbell>,
        (budget_bytes, claims): (usize, Box<dyn Send>),
    ) -> Self {
        let (config, geometry) = (&member.params.config, segment.geometry);
        let state = ClientState::new(config, &segment, &member.params.pool);
        let port = |(ring, doorbell): (usize, Doorbell)| {
            let (parts, ops) = (segment.ring(ring), state.ops.of_ring(ring as u8));
            let queue = Consumer::new(parts.submissions).with_long_headers(parts.long_headers[0]);
            let submissions = SubmissionQueue { queue, ops, left: 0 };
            RingPort { submissions, application_sleeps: parts.application_sleeps, doorbell, key: 0 }
        };
        Self {
            rings: doorbells.into_iter().enumerate().map(port).collect(),
            releases: segment.release_reader(),
            key: 0,
            connections: Connections::new(geometry.connections),
            listeners: Listeners::new(geometry.connections),
            commands: CommandState::new(config.max_regions, &geometry),
            next_tick: NEVER,
            last_tick: 0,
            submitted: 0,
            submitted_when_asked: 0,
            stalls: 0,
            has_withdrawn: false,
            is_draining_rivals: false,
            is_in_bulk_line: false,
            is_detached: false,
            parted_at: Instant::now(),
            unsent: Vec::new(),
            res: Resources { state, devices: Vec::new(), member, client: 0 },
            segment,
            budget_bytes,
            claims,
        }
    }

    /// A bound on the heap that it takes, its links aside.
    pub(crate) fn footprint(config: &Config, geometry: &Geometry) -> usize {
        let connection = Endpoint::footprint(config.max_regions) + size_of::<Connection>();
        let commands = geometry.rings * geometry.slots * CommandState::BYTES_A_SLOT;
        // A session of several paths counts as a connection itself, whose link's share holds the rest.
        let for_regions = Session::footprint(1, config.max_regions) - Session::footprint(1, 0);
        let offers = config.max_connections / 2 * for_regions;
        ClientState::footprint(geometry) + commands + config.max_connections * connection + offers
    }

    /// # Safety
    ///
    /// As for `Memories::trust_addresses`.
    pub(crate) unsafe fn trust_addresses(&mut self) {
        // SAFETY: the caller's promise.
        unsafe { self.res.state.memories.trust_addresses() }
    }

    /// Whoever waits for its room hears of it when these are dropped.
    pub(super) fn take_claims(&mut self) -> Box<dyn Send> {
        std::mem::replace(&mut self.claims, Box::new(()))
    }

    pub(super) fn id(&self) -> u64 {
        self.res.member.params.id
    }

    /// Has the reactor watch its queues, as those of its client number `place`.
    pub(super) fn register(&mut self, env: &mut Env, place: u32) {
        self.res.client = place;
        let clock = env.clock.clone();
        self.res.state.tell_time = Box::new(move || clock.now());
        self.key = env.poll_set.insert(self.res.source(Queue::Client));
        for (ring, port) in self.rings.iter_mut().enumerate() {
            let source = self.res.source(Queue::Ring(ring as u8));
            port.key = env.poll_set.insert(source);
            self.is_detached |= !is_watched(env.poller.add(&port.doorbell, source.token()));
        }
        self.hint_slots().for_each(|(slot, key)| slot.assign(key));
    }

    fn hint_slots(&self) -> impl Iterator<Item = (HintSlot, u32)> {
        let rings = self.rings.iter().enumerate();
        let rings = rings.map(|(ring, port)| (self.segment.ring(ring).hint, port.key));
        rings.chain([(self.segment.release_hint(), self.key)])
    }

    /// Has the application ring for all that it does, until it has done so once.
    pub(super) fn withdraw_hints(&mut self) {
        self.hint_slots().for_each(|(slot, _)| slot.withdraw());
        self.has_withdrawn = true;
    }

    /// Says goodbye where there is room to, and undoes [`Self::register`].
    pub(super) fn unregister(&mut self, env: &mut Env) {
        self.parted_at = Instant::now();
        for connection in self.connections.iter_mut() {
            connection.say_goodbye(&mut self.res, env);
            if connection.send_rest(&mut self.res) {
                self.unsent.push(connection.index());
            }
            connection.links().for_each(|link| link.unwatch(&mut self.res, env));
        }
        self.res
            .devices
            .iter()
            .filter_map(|device| device.fd())
            .for_each(|fd| env.poller.remove(fd));
        for port in &self.rings {
            env.poller.remove(&port.doorbell);
            env.poll_set.remove(port.key);
        }
        env.poll_set.remove(self.key);
    }

    /// Goes on sending for as long as a link would. A simulated device makes no progress meanwhile.
    fn send_rest(&mut self) {
        let Self { unsent, connections, res, .. } = self;
        let can_wait = res.devices.iter().all(|device| device.fd().is_some());
        while can_wait && !unsent.is_empty() && self.parted_at.elapsed() < PARTING {
            std::thread::sleep(PARTING_STEP);
            res.devices.iter_mut().for_each(|device| _ = device.poll(&mut Nobody));
            unsent.retain(|&conn| connections.at(conn).is_some_and(|it| it.send_rest(res)));
        }
    }

    fn commands<'a>(&'a mut self, env: &'a mut Env) -> Commands<'a> {
        let Self { commands: own, res, connections, listeners, .. } = self;
        Commands { own, res, env, connections, listeners }
    }

    #[inline(always)]
    pub(super) fn has_submissions(&self, ring: u8) -> bool {
        self.rings[usize::from(ring)].submissions.queue.is_ready()
    }

    #[inline(always)]
    pub(super) fn is_behind(&self, ring: u8) -> bool {
        self.res.state.ops.completions.is_behind(ring)
    }

    /// What shows when a queue next has work; `None` if it may have some now. It makes no system call.
    #[inline(never)]
    pub(super) fn watch(&mut self, queue: Queue) -> Option<Watch> {
        match queue {
            Queue::Ring(ring) => self.rings[usize::from(ring)].submissions.queue.watch(),
            Queue::Link(conn) => {
                self.connections.at(conn)?.link.as_mut()?.handle.get(&mut self.res.devices).watch()
            }
            _ => self.releases.watch().filter(|_| self.res.state.schedule.due.is_empty()),
        }
    }

    /// Takes a bounded batch from a queue whose watch has fired, or that has none. Returns `false` if
    /// it is a link that had no work after all. `was_waiting` is as for `ClientState::were_waiting`.
    #[inline(always)]
    pub(super) fn serve(&mut self, env: &mut Env, queue: Queue, was_waiting: bool) -> bool {
        self.refresh_time(env);
        self.res.state.were_waiting = was_waiting;
        match queue {
            Queue::Ring(ring) => {
                // Many operations complete at once, and the line can be on its way meanwhile.
                self.res.state.ops.completions.prefetch(ring);
                self.drain(env, ring);
                true
            }
            Queue::Link(conn) => {
                self.connections.at(conn).is_some_and(|it| it.receive(&mut self.res, env))
            }
            _ => {
                self.take_releases(env);
                true
            }
        }
    }

    #[inline]
    fn refresh_time(&mut self, env: &Env) {
        if self.res.state.ops.timed != 0 {
            self.res.state.ops.now = env.clock.now();
        }
    }

    /// Whether the application has submitted or been told anything, or a connection that is due has carried
    /// anything of an application's, since this was last asked.
    #[cold]
    pub(super) fn has_new_traffic(&mut self) -> bool {
        let ClientState { schedule, ops, .. } = &self.res.state;
        let mut has_any = ops.completions.has_posted();
        has_any |=
            std::mem::replace(&mut self.submitted_when_asked, self.submitted) != self.submitted;
        for conn in schedule.due.iter() {
            has_any |= self.connections.at(conn).is_some_and(|it| it.has_new_traffic());
        }
        has_any
    }

    /// Sends what has been queued, and wakes the rings that have completions, but for one that is
    /// known to be `awake`. Returns whether there was any of either.
    #[inline(always)]
    pub(super) fn finish(&mut self, env: &mut Env, awake: Option<u8>) -> bool {
        self.res.state.end_arrivals();
        let ClientState { schedule, ops, persists, .. } = &mut self.res.state;
        let is_busy = !schedule.due.is_empty() || ops.completions.has_posted();
        if schedule.has_any() || !persists.unstarted.is_empty() || self.commands.is_waiting {
            self.follow_up(env);
        }
        // Only now, so that no message of the batch has waited for the clock.
        self.res.state.start_deadlines();
        let mut posted = self.res.state.ops.completions.take_posted(awake);
        while posted != 0 {
            let port = &self.rings[posted.trailing_zeros() as usize];
            match port.application_sleeps.take() {
                None => {}
                Some(Sleeper::Consumer) => port.doorbell.ring(),
                // Only another ring can reap a dropped one, and it may be waiting for those buffers.
                Some(Sleeper::Others) => self.wake_all_rings(),
            }
            posted &= posted - 1;
        }
        is_busy
    }

    #[inline(never)]
    fn follow_up(&mut self, env: &mut Env) {
        self.connections.serve_due(&mut self.res, env, &mut self.listeners);
        self.res.state.schedule.release(1);
        if !self.res.state.persists.unstarted.is_empty() {
            persistence::start(&mut self.res, env);
        }
        if self.commands.is_waiting {
            self.commands(env).finish();
        }
        if !self.res.state.schedule.due.is_empty() {
            env.poll_set.add(self.key);
        }
        if self.res.state.schedule.bulk.are_due()
            && !std::mem::replace(&mut self.is_in_bulk_line, true)
        {
            env.bulk_line.join(self.res.client, &env.clock);
        }
    }

    /// For one that has come to the front of the reactor's line.
    pub(super) fn take_bulk_turns(&mut self, env: &mut Env, end: u64) {
        self.is_in_bulk_line = false;
        self.refresh_time(env);
        self.connections.give_bulk_turns(&mut self.res, env, &mut self.listeners, end);
    }

    #[cold]
    pub(crate) fn wake_all_rings(&self) {
        let sleepers = self.rings.iter().filter(|port| port.application_sleeps.take_consumer());
        sleepers.for_each(|port| port.doorbell.ring());
    }

    /// An fd is readable. The event may be one left over from whoever had this place before.
    pub(super) fn on_fd_ready(&mut self, env: &mut Env, queue: Queue) {
        match queue {
            Queue::Ring(ring) => {
                let Some(port) = self.rings.get(usize::from(ring)) else { return };
                self.is_detached |= !port.doorbell.drain();
                // The first ring's doorbell serves for releases too.
                [port.key, self.key].into_iter().for_each(|key| env.poll_set.add(key));
                if std::mem::take(&mut self.has_withdrawn) {
                    self.hint_slots().for_each(|(slot, key)| slot.assign(key));
                }
            }
            Queue::Link(conn) => {
                self.refresh_time(env);
                let Some(connection) = self.connections.at(conn) else { return };
                let Some(link) = &mut connection.link else { return };
                link.handle.get(&mut self.res.devices).clear_fd();
                match link.key {
                    Some(key) => env.poll_set.add(key),
                    None => connection.read_socket(&mut self.res, env),
                }
            }
            Queue::Path(conn, path) => {
                self.refresh_time(env);
                if let Some(connection) = self.connections.at(conn) {
                    connection.receive_on(&mut self.res, env, path.into());
                }
            }
            Queue::Device(device) => {
                _ = self.res.devices.get_mut(usize::from(device)).map(|it| it.clear_fd())
            }
            Queue::Client => {}
        }
    }

    pub(super) fn on_control_event(&mut self, env: &mut Env, event: ControlEvent) {
        self.refresh_time(env);
        if let ControlEvent::Accepted { linked, .. }
        | ControlEvent::Dialled { result: Ok((linked, _)), .. } = &event
            && matches!(&linked.link, LinkHandle::Own(link) if link.has_peer_pool())
        {
            self.segment.set_pool_shared();
        }
        let Self { res, connections, listeners, .. } = self;
        match event {
            ControlEvent::Dialled { key, result } => connections.dialled(res, env, key, result),
            ControlEvent::Listening { key, addresses } => {
                listeners.bound(&mut res.state, key, addresses)
            }
            ControlEvent::Accepted { key, linked }
                if listeners.active(&mut res.state, key).is_some() =>
            {
                connections.accepted(res, env, key, linked)
            }
            ControlEvent::Accepted { linked, .. } => {
                res.member.remove_connection();
                WatchedLink::discard(res, env, linked.link);
            }
            ControlEvent::Unlistened { key, error } => listeners.ended(&mut res.state, key, error),
            ControlEvent::Device(device) => self.add_device(env, device),
            ControlEvent::Attention => {}
            ControlEvent::Panicked => self.is_detached = true,
            ControlEvent::Persisted { key, is_persisted } => {
                persistence::finish(res, env, connections, key, is_persisted)
            }
            ControlEvent::MemoryAdded { key, memory } => added_memory::added(res, env, key, memory),
            ControlEvent::MemoryRemoved { key } => res.state.ops.unhold_and_succeed(key as OpIndex),
        }
        self.start_ticking(env);
    }

    fn add_device(&mut self, env: &Env, device: Box<dyn Device>) {
        let token = self.res.source(Queue::Device(self.res.devices.len() as u16)).token();
        self.is_detached |= device.fd().is_some_and(|fd| !is_watched(env.poller.add(fd, token)));
        self.res.devices.push(device);
    }

    #[inline]
    pub(super) fn has_devices(&self) -> bool {
        !self.res.devices.is_empty()
    }

    /// Returns whether any had work.
    #[inline]
    pub(super) fn poll_devices(&mut self, env: &Env) -> bool {
        self.refresh_time(env);
        self.connections.poll_devices(&mut self.res)
    }

    pub(super) fn review_devices(&mut self) {
        self.res.devices.iter_mut().for_each(|device| device.review());
    }

    /// Has them signal by fd. The caller polls them once more.
    pub(super) fn arm_devices(&mut self) {
        self.res.devices.iter_mut().for_each(|device| device.arm());
    }

    /// For a context's shutdown: what the rings hold already counts as under way.
    pub(super) fn drain_and_close(&mut self, env: &mut Env) {
        (0..self.rings.len()).for_each(|ring| self.drain_all(env, ring as u8));
        self.commands(env).close_all(None);
    }

    pub(crate) fn has_no_connections(&self) -> bool {
        self.connections.is_empty()
    }

    pub(crate) fn has_no_listeners(&self) -> bool {
        self.listeners.is_empty()
    }

    pub(super) fn stats(&self) -> ClientStats {
        let (state, params) = (&self.res.state, &self.res.member.params);
        let ops = &state.ops;
        ClientStats {
            id: params.id,
            name: params.config.name.clone(),
            user: params.user,
            process: None,
            footprint: self.budget_bytes as u64,
            submitted: self.submitted,
            in_flight: ops.live().filter(|&index| ops[index].opcode != Opcode::Timer).count()
                as u64,
            failed: ops.failed.saturating_add(self.segment.failures()),
            timeouts: self.commands.timeouts.saturating_add(self.segment.timeouts()),
            send_high_water: self.segment.send_high_water(),
            receive_in_use: state.rx.bytes_in_use as u64,
            receive_high_water: state.rx.high_water as u64,
            stalls: self.stalls,
            stalled: self
                .connections
                .iter()
                .filter_map(|it| it.stall(state))
                .chain(self.commands.waits.stalls())
                .collect(),
            connections: self.connections.iter().filter_map(|it| it.stats(state)).collect(),
        }
    }
}

impl Drop for ClientCtx {
    /// Nothing touches the client's buffers by the time that it hears of this.
    fn drop(&mut self) {
        self.send_rest();
        let links = self.connections.iter_mut().flat_map(Connection::links);
        LinkHandle::part_with(links.map(|link| &mut link.handle), self.parted_at);
        self.res.devices.clear();
        self.segment.set_stopped();
        self.rings.iter().for_each(|port| port.doorbell.hang_up());
    }
}

/// A client with an fd that is not watched would hang, so it is detached.
fn is_watched(added: Result<()>) -> bool {
    added.inspect_err(|error| tracing::warn!("detached a client: {error}")).is_ok()
}
