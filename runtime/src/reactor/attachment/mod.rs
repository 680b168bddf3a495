//! One client, as its reactor has it: rings, connections, NICs and listeners.

mod cancel;
mod connect;
mod connection;
mod ending;
mod links;
mod listen;
mod memory;
mod parking;
mod solo;
mod submit;
mod timers;

pub(super) use connection::Connection;
pub(super) use parking::Source;
pub(super) use solo::Watched;

use super::admission::{Door, Share};
use super::hot::HotSet;
use crate::control::{Control, Member, News};
use crate::layout::{Consumer, MAX_LISTENERS, Release, Segment};
use crate::link::verbs::Nic;
use crate::memory::SleepFlag;
use crate::protocol::{Ledger, OpIndex, Seat, Stage};
use crate::stats::{ClientStats, ConnectionStats};
use crate::sys::{Bell, Clock, NEVER, Poller};
use listen::Listener;
use std::collections::VecDeque;
use std::sync::Arc;

/// Releases taken in one turn.
const RELEASE_BATCH: usize = 256;

struct RingPort {
    submissions: Consumer,
    reactor_sleeps: SleepFlag,
    application_sleeps: SleepFlag,
    bell: Bell,
}

pub(super) struct Attachment {
    ledger: Ledger,
    rings: Box<[RingPort]>,
    hot_rings: HotSet,
    seats: Box<[Option<Box<Connection>>]>,
    /// Seats are reused last in, last out, so that a record outlasts its connection.
    vacant: VecDeque<Seat>,
    hot_links: HotSet,
    /// By their index; polled whenever the client is.
    nics: Vec<Nic>,
    listeners: Box<[Option<Listener>]>,
    /// `RemoveMemory` operations that wait for the last use to end.
    removals: Vec<OpIndex>,
    /// While connections are closing: the `Shutdown` operation, if one waits for that.
    shutdown: Option<Option<OpIndex>>,
    next_tick: u64,
    last_tick: u64,
    timeouts: u64,
    /// The client has detached, died or written garbage.
    is_finished: bool,
    /// A socket that is not polled has traffic.
    wants_events: bool,
    /// Its place in the reactor, for fd tokens.
    place: usize,
    wants_buffers: SleepFlag,
    member: Arc<Member>,
    poller: Arc<Poller>,
    control: Control,
    clock: Clock,
    segment: Segment,
    share: Share,
}

impl Attachment {
    pub(super) fn new(
        door: &Door,
        member: Arc<Member>,
        segment: Segment,
        bells: Vec<Bell>,
        share: Share,
    ) -> Self {
        let (tenant, geometry) = (&member.tenant, segment.geometry);
        let port = |(ring, bell): (usize, Bell)| {
            let parts = segment.ring(ring);
            // Rings start parked.
            parts.reactor_sleeps.raise();
            let (reactor_sleeps, application_sleeps) =
                (parts.reactor_sleeps, parts.application_sleeps);
            RingPort {
                submissions: Consumer::new(parts.submissions),
                reactor_sleeps,
                application_sleeps,
                bell,
            }
        };
        Self {
            ledger: Ledger::new(&tenant.config, &segment, &tenant.pool, door.clock.clone()),
            rings: bells.into_iter().enumerate().map(port).collect(),
            hot_rings: HotSet::new(geometry.rings),
            seats: (0..geometry.connections).map(|_| None).collect(),
            vacant: (0..geometry.connections as Seat).collect(),
            hot_links: HotSet::new(geometry.connections),
            nics: Vec::new(),
            listeners: (0..MAX_LISTENERS).map(|_| None).collect(),
            removals: Vec::new(),
            shutdown: None,
            next_tick: NEVER,
            last_tick: 0,
            timeouts: 0,
            is_finished: false,
            wants_events: false,
            place: 0,
            wants_buffers: segment.reactor_wants_buffers(),
            poller: Arc::clone(&door.poller),
            control: door.control.clone(),
            clock: door.clock.clone(),
            member,
            segment,
            share,
        }
    }

    pub(super) fn id(&self) -> u64 {
        self.member.tenant.id
    }

    /// Does a bounded amount of the client's work, and returns whether there was any.
    #[inline(never)]
    pub(super) fn turn(&mut self, now: u64, caller: Option<usize>) -> bool {
        let mut is_busy = self.take_releases();
        if let Some(ring) = caller.filter(|&ring| !self.hot_rings.contains(ring)) {
            self.heat_ring(ring, now);
        }
        is_busy |= self.drain_rings(now);
        // What was just submitted goes out before anything is polled.
        is_busy |= self.serve_due(0, now);
        // Those that are due again have had their share of this turn.
        let served = self.ledger.due.len();
        is_busy |= self.poll_links(now);
        is_busy |= !self.nics.is_empty() && self.poll_nics();
        if is_busy || self.ledger.ops.posted != 0 {
            self.finish_turn(served, now, caller);
            return true;
        }
        false
    }

    /// For the ring that drives an embedded reactor: a turn that only sends a batch of its
    /// entries. Returns `false` if a whole turn should follow: the ring is parked or has more, or
    /// its sends complete so quickly that it would never poll for their credits.
    #[inline(never)]
    pub(super) fn hurry(&mut self, ring: usize, now: u64) -> bool {
        if !self.hot_rings.contains(ring) {
            return false;
        }
        self.drain_ring(ring, now);
        self.finish_turn(0, now, Some(ring));
        !self.rings[ring].submissions.is_ready()
            && !std::mem::take(&mut self.ledger.has_sent_one_way)
    }

    #[inline(always)]
    fn finish_turn(&mut self, served: usize, now: u64, caller: Option<usize>) {
        self.serve_due(served, now);
        while let Some(seat) = self.ledger.next_with_room() {
            self.serve(seat, now);
        }
        if !self.removals.is_empty() || self.shutdown.is_some() {
            self.finish_removals();
            self.finish_shutdown();
        }
        let posted = self.ledger.ops.take_posted(caller);
        if posted != 0 {
            self.wake_rings(posted);
        }
    }

    #[inline]
    fn wake_rings(&self, mut rings: u128) {
        while let Some(port) =
            self.rings.get(rings.trailing_zeros() as usize).filter(|_| rings != 0)
        {
            rings &= rings - 1;
            if port.application_sleeps.needs_waking() {
                port.bell.ring();
            }
        }
    }

    pub(super) fn wake_all_rings(&self) {
        self.wake_rings(u128::MAX);
    }

    #[inline(always)]
    fn take_releases(&mut self) -> bool {
        let first = self.ledger.pop_release();
        first.inspect(|&first| self.release_from(first)).is_some()
    }

    #[inline(never)]
    fn release_from(&mut self, first: Release) {
        let mut next = Some(first);
        for count in 1..=RELEASE_BATCH {
            match next {
                Some(Release::Buffer(page)) if self.ledger.release_buffer(page) => {}
                Some(Release::Buffer(_)) => return self.expel("a buffer that it did not have"),
                Some(Release::Region(id)) => {
                    _ = self.ledger.exposure(id).map(|exposure| self.revoke(exposure))
                }
                None => return,
            }
            next = (count < RELEASE_BATCH).then(|| self.ledger.pop_release()).flatten();
        }
    }

    #[cold]
    fn expel(&mut self, what: &str) {
        if !std::mem::replace(&mut self.is_finished, true) {
            tracing::warn!(client = self.id(), "detached a client that wrote {what}");
        }
    }

    /// Whether the reactor has to look at the two below.
    #[inline(always)]
    pub(super) fn has_request(&self) -> bool {
        self.is_finished | self.wants_events
    }

    pub(super) fn is_finished(&self) -> bool {
        self.is_finished
    }

    pub(super) fn take_wish_for_events(&mut self) -> bool {
        std::mem::take(&mut self.wants_events)
    }

    pub(super) fn has_no_connections(&self) -> bool {
        self.vacant.len() == self.seats.len()
    }

    pub(super) fn hear(&mut self, news: News, now: u64) {
        match news {
            News::Dialled { key, result } => self.dialled(key, result, now),
            News::Listening { key, addresses } => self.listening(key, addresses),
            News::Accepted { key, linked } => self.accepted(key, linked, now),
            News::Unlistened { key, error } => self.unlistened(key, error),
            News::Nic(nic) => self.add_nic(*nic, now),
            News::Attention => {}
            News::MemoryAdded { key, memory } => self.memory_added(key, memory),
            News::MemoryRemoved { key } => self.memory_removed(key),
        }
    }

    pub(super) fn stats(&self) -> ClientStats {
        let (ops, room, tenant) = (&self.ledger.ops, &self.ledger.room, &self.member.tenant);
        let describe = |connection: &Connection| {
            let (session, info) = (connection.session.as_ref()?, connection.info.clone()?);
            let [queued, parked, credit_window] = session.depths(&self.ledger);
            Some(ConnectionStats {
                handle: connection.handle,
                info,
                queued,
                parked,
                credit_window,
                traffic: session.traffic,
            })
        };
        let open = self.seats.iter().flatten().filter(|connection| connection.is_open());
        ClientStats {
            id: tenant.id,
            name: tenant.config.name.clone(),
            user: tenant.user,
            process: None,
            footprint: self.share.bytes as u64,
            submitted: ops.started,
            in_flight: ops.all().filter(|&index| ops[index].stage != Stage::Free).count() as u64,
            failed: ops.failed,
            timeouts: self.timeouts,
            send_high_water: self.segment.send_high_water(),
            receive_in_use: room.bytes_in_use as u64,
            receive_high_water: room.high_water as u64,
            connections: open.filter_map(|connection| describe(connection)).collect(),
        }
    }
}

impl Drop for Attachment {
    /// Nothing touches the client's buffers by the time that it hears of this.
    fn drop(&mut self) {
        let links =
            self.seats.iter_mut().flatten().filter_map(|connection| connection.link.as_mut());
        links.for_each(links::close_socket);
        self.nics.clear();
        self.segment.set_stopped();
        self.rings.iter().for_each(|port| port.bell.hang_up());
    }
}
