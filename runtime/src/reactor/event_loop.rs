//! One reactor's loop: polling its clients' queues, housekeeping, and sleep.

use super::bulk_line::BulkLine;
use super::client::ClientCtx;
use super::device_set::DeviceSet;
use super::poll_set::{Cursor, PollSet};
use super::resources::{Env, Source};
use super::usage::Usage;
use crate::config::Idle;
use crate::control::{Control, ControlEvent, Inbox, Request};
use crate::error::Result;
use crate::link::setup::SharedHints;
use crate::memory::Hints;
use crate::stats::ReactorStats;
use crate::sys::{Clock, NEVER, Pin, Poller, Timer, cpu};
use slab::Slab;
use std::sync::Arc;
use std::sync::mpsc::Sender;
use std::time::Duration;

const INBOX: u64 = u64::MAX;
const TIMER: u64 = u64::MAX - 1;

/// A ring that only submits has its credits and replies looked for this often.
const ENTRIES_PER_POLL: usize = 8;
/// How often a thread that is only a reactor goes straight back to spinning, between two full polls.
const SPINS_PER_POLL: u32 = 16;
/// Polls between readings of the clock: some microseconds of spinning.
const POLLS_PER_READING: u32 = 256;
/// How often a reactor that may make system calls asks about its fds.
const PEEK_EVERY: u64 = 50_000;
/// For how long it asks on every poll once a socket has carried a message.
const SOCKET_LULL: u64 = 100_000_000;
/// How often queues that have had no work make way for others.
const REVIEW_EVERY: u64 = 1_000_000;
/// The longest that whoever scribbles on the hints can hold up a message of another's.
const SWEEP_EVERY: u64 = 250_000_000;

pub(crate) enum Mail {
    Attach(Box<ClientCtx>),
    Control(u64, ControlEvent),
    /// For one client, or all.
    Stats(Option<u64>, Sender<ReactorStats>),
}

/// When the loop next has to do each kind of housekeeping.
struct Due {
    /// No client has a timer before this.
    timers: u64,
    peek: u64,
    review: u64,
    sweep: u64,
    end_of_socket_polling: u64,
}

pub(crate) struct Reactor {
    clients: Slab<Box<ClientCtx>>,
    env: Env,
    devices: DeviceSet,
    /// The ring that drives an embedded reactor, during its poll. It needs no waking.
    caller: Option<u8>,
    /// The entries that such rings have submitted since the other queues were polled.
    unpolled: usize,
    pub inbox: Arc<Inbox<Mail>>,
    pub hints: (Hints, Arc<SharedHints>),
    pub idle: Idle,
    /// Among the reactors of its control thread.
    number: usize,
    pub cpu: Option<usize>,
    pub pin: Option<Pin>,
    /// The last reading of the clock, and of its coarse twin.
    now: u64,
    coarse: u64,
    due: Due,
    timer: Timer,
    /// Every source has been asked to signal by fd, and there has been no work since.
    pub is_armed: bool,
    /// Since it last went to sleep, it has only seen to keepalives, dials and the like.
    is_dozing: bool,
    polls_sockets: bool,
    /// Whether the control thread will flag the inbox when the poller has something.
    is_watched: bool,
    usage: Usage,
}

impl Reactor {
    pub(crate) fn new(
        idle: Idle,
        control: Control,
        number: usize,
        cpu: Option<usize>,
        clock: Clock,
    ) -> Result<Self> {
        let (inbox, poller, timer) =
            (Arc::new(Inbox::new()?), Arc::new(Poller::new()?), Timer::new()?);
        poller.add(&inbox.waker, INBOX)?;
        poller.add(&timer, TIMER)?;
        let (hints, fd) = Hints::create(cpu.and_then(cpu::numa_node))?;
        let (flagged, now) = (Arc::clone(&inbox), clock.now());
        control.send(Request::AddReactor(Box::new(move || flagged.raise_flag())));
        Ok(Self {
            clients: Slab::new(),
            env: Env {
                poll_set: PollSet::new(hints.clone()),
                poller,
                control,
                clock,
                has_fd_traffic: false,
                bulk_line: BulkLine::default(),
            },
            devices: DeviceSet::default(),
            caller: None,
            unpolled: 0,
            inbox,
            hints: (hints, Arc::new(SharedHints::new(fd))),
            idle,
            number,
            cpu,
            pin: None,
            now,
            coarse: NEVER,
            due: Due { timers: NEVER, peek: 0, review: 0, sweep: NEVER, end_of_socket_polling: 0 },
            timer,
            is_armed: false,
            is_dozing: false,
            polls_sockets: false,
            is_watched: false,
            usage: Usage::default(),
        })
    }

    pub(crate) fn control(&self) -> &Control {
        &self.env.control
    }

    pub(crate) fn clock(&self) -> &Clock {
        &self.env.clock
    }

    /// Readable after [`Self::arm`] when there is work.
    pub(crate) fn poller(&self) -> &Arc<Poller> {
        &self.env.poller
    }

    /// Does a bounded amount of work, and returns whether there was any. While there is none, it
    /// tries up to `tries` times, which may be 0. `caller` is the ring that drives an embedded reactor.
    #[inline(always)]
    pub(crate) fn poll(&mut self, caller: Option<u8>, tries: u32) -> bool {
        self.caller = caller;
        let mut is_busy = false;
        // An embedded reactor has one client. What that has just submitted goes out first.
        while let (Some(ring), Some(client)) = (caller, self.clients.get_mut(0))
            && client.has_submissions(ring)
        {
            is_busy = true;
            self.unpolled += client.drain(&mut self.env, ring);
            self.finish(0);
        }
        let is_turn = self.unpolled >= ENTRIES_PER_POLL || self.usage.polls >= POLLS_PER_READING;
        if tries != 0 || self.housekeeping_is_urgent() || (is_turn && self.caller_keeps_up()) {
            is_busy = self.poll_all(is_busy, tries);
        }
        self.usage.count(is_busy);
        match (self.is_armed, is_busy) {
            (true, true) => self.disarm(),
            // Another thread may be asleep on the timer that this poll has taken.
            (true, false) => self.set_timer(),
            _ => {}
        }
        self.caller = None;
        is_busy
    }

    #[inline(never)]
    fn poll_all(&mut self, mut is_busy: bool, tries: u32) -> bool {
        self.unpolled = 0;
        is_busy |= self.poll_sources();
        // After the sources, so that no message waits for it.
        is_busy |= self.housekeeping_is_due() && self.do_housekeeping();
        let mut spins = if self.caller.is_some() { (!is_busy).into() } else { SPINS_PER_POLL };
        while spins != 0 && tries > 1 && self.may_spin() && self.spin(tries) {
            (is_busy, spins) = (true, spins - 1);
            self.usage.count(true);
        }
        is_busy
    }

    #[inline]
    fn may_spin(&self) -> bool {
        !(self.is_armed || self.polls_sockets)
            && self.env.poll_set.is_settled()
            && self.env.bulk_line.len() == 0
    }

    /// Waits for work for a moment, and returns whether it has done some.
    #[inline(always)]
    fn spin(&mut self, most: u32) -> bool {
        if self.devices.get(0).is_some() {
            for _ in 0..most {
                std::hint::spin_loop();
                if self.poll_sources() {
                    return true;
                }
                self.usage.count(false);
            }
            return false;
        }
        let mut left = most;
        let found = self.env.poll_set.spin(&mut left);
        self.usage.polls += most - left;
        let served = found.and_then(|mut cursor| self.serve_next(&mut cursor));
        served.inspect(|&client| self.finish(client)).is_some()
    }

    #[inline(never)]
    fn poll_sources(&mut self) -> bool {
        let mut is_busy = self.env.poll_set.is_paused() && self.resume();
        if !self.env.poll_set.is_paused() {
            let cursor = self.env.poll_set.begin();
            is_busy |= self.serve_from(cursor);
        }
        let mut nth = 0;
        while let Some(client) = self.devices.get(nth) {
            is_busy |= self.poll_devices(client);
            nth += 1;
        }
        is_busy |= self.polls_sockets && self.take_events(Some(Duration::ZERO));
        is_busy | (self.env.bulk_line.len() != 0 && self.give_bulk_turns())
    }

    /// Returns `true`, since that is work.
    #[inline(never)]
    fn give_bulk_turns(&mut self) -> bool {
        let mut now = self.env.clock.now();
        let end = self.env.bulk_line.end_of_turns(now);
        for _ in 0..self.env.bulk_line.len() {
            let Some(place) = self.env.bulk_line.next() else { break };
            self.visit(place, |client, env| client.take_bulk_turns(env, end));
            now = self.env.clock.now();
            if now >= end {
                break;
            }
        }
        self.env.bulk_line.wait_from(now);
        true
    }

    #[cold]
    fn resume(&mut self) -> bool {
        self.env.poll_set.resume().is_some_and(|cursor| self.serve_from(cursor))
    }

    /// Pauses if that puts the caller behind. Messages wait more cheaply in their links than parked.
    #[inline(always)]
    fn serve_from(&mut self, mut cursor: Cursor) -> bool {
        let (may_pause, mut served) = (self.caller_keeps_up(), None);
        while let Some(client) = self.serve_next(&mut cursor) {
            // A client's queues that are ready together share their doorbells and system calls.
            if let Some(last) = served.replace(client).filter(|&last| last != client) {
                self.finish(last);
            }
            if may_pause && !self.caller_keeps_up() {
                self.env.poll_set.pause(cursor);
                break;
            }
        }
        served.inspect(|&client| self.finish(client)).is_some()
    }

    /// Whether a ring is driving this poll, and has few events to reap.
    #[inline(always)]
    fn caller_keeps_up(&self) -> bool {
        self.caller.is_some_and(|ring| self.clients.get(0).is_some_and(|it| !it.is_behind(ring)))
    }

    /// Serves the next queue that has work. Returns its client, which has to be finished.
    #[inline(always)]
    fn serve_next(&mut self, cursor: &mut Cursor) -> Option<u32> {
        loop {
            let ask = |Source { client, queue }| self.clients[client as usize].watch(queue);
            // SAFETY: a queue is removed from the poll set before its link or client is dropped.
            let Source { client, queue } = unsafe { self.env.poll_set.next(cursor, ask) }?;
            if self.clients[client as usize].serve(&mut self.env, queue, cursor.had_work_at_start())
            {
                self.env.poll_set.found_work(cursor);
                return Some(client);
            }
        }
    }

    #[inline]
    fn poll_devices(&mut self, place: u32) -> bool {
        let is_busy = self
            .clients
            .get_mut(place as usize)
            .is_some_and(|client| client.poll_devices(&self.env));
        if is_busy {
            self.finish(place);
        }
        is_busy
    }

    /// Follows any work of a client's.
    #[inline(always)]
    fn finish(&mut self, place: u32) {
        self.finish_with(place, true);
    }

    /// Returns whether the work had left anything to do.
    #[inline(always)]
    fn finish_with(&mut self, place: u32, was_active: bool) -> bool {
        let Some(client) = self.clients.get_mut(place as usize) else { return false };
        if self.is_dozing {
            self.is_dozing = !client.has_new_traffic();
        }
        let is_busy = client.finish(&mut self.env, self.caller);
        self.due.timers = self.due.timers.min(client.next_due());
        self.polls_sockets |= self.env.has_fd_traffic;
        if client.is_detached {
            self.detach(place);
        } else if client.has_devices() && (was_active || is_busy) {
            self.devices.touch(place);
        }
        is_busy
    }

    fn visit(&mut self, place: u32, work: impl FnOnce(&mut ClientCtx, &mut Env)) {
        if let Some(client) = self.clients.get_mut(place as usize) {
            work(client, &mut self.env);
        }
        self.finish(place);
    }

    /// Freeing a pool takes milliseconds, so the control thread does it.
    #[cold]
    fn detach(&mut self, place: u32) {
        // First, so that not even a panic drops a client whose words are still watched.
        self.clients[place as usize].unregister(&mut self.env);
        let mut client = self.clients.remove(place as usize);
        let claims = client.take_claims();
        self.devices.remove(place);
        self.env.bulk_line.leave(place);
        self.env.control.send(Request::RemoveMember { id: client.id(), remains: client, claims });
    }

    #[inline]
    fn housekeeping_is_due(&self) -> bool {
        self.usage.polls >= POLLS_PER_READING || self.housekeeping_is_urgent()
    }

    #[inline]
    fn housekeeping_is_urgent(&self) -> bool {
        self.is_armed || self.inbox.is_flagged() || self.env.clock.coarse() != self.coarse
    }

    fn read_clock(&mut self, was_asleep: bool) {
        let now = self.env.clock.now();
        self.usage.end_interval(now.saturating_sub(self.now), was_asleep);
        self.now = now;
    }

    /// Sees to mail, fds, timers and what is polled. Returns whether there was work.
    #[inline(never)]
    fn do_housekeeping(&mut self) -> bool {
        self.read_clock(self.is_armed);
        self.coarse = self.env.clock.coarse();
        let (now, is_flagged) = (self.now, self.inbox.is_flagged());
        let mut is_busy = is_flagged && self.read_mail();
        if std::mem::take(&mut self.env.has_fd_traffic) {
            self.due.end_of_socket_polling = now + SOCKET_LULL;
        }
        self.polls_sockets = now < self.due.end_of_socket_polling;
        let wants_peek =
            if self.idle == Idle::Busy { !self.is_watched } else { now >= self.due.peek };
        if (wants_peek && !self.polls_sockets) || is_flagged || self.is_armed {
            is_busy |= self.take_events(Some(Duration::ZERO));
        }
        if self.idle == Idle::Busy && !self.is_watched && !self.polls_sockets {
            self.env.control.watch(&*self.env.poller, self.number);
            self.is_watched = true;
        }
        if now >= self.due.sweep {
            is_busy |= self.sweep();
        }
        if now >= self.due.timers {
            // A reply may lie behind the pause. The caller is behind, so this poll does not pause.
            is_busy |= self.env.poll_set.is_paused() && self.poll_sources();
            is_busy |= self.fire_timers();
            // A dial that has had no answer has shared the hints too.
            if self.due.timers != NEVER {
                self.start_sweeping();
            }
        }
        if now >= self.due.review {
            self.due.review = now + REVIEW_EVERY;
            self.env.poll_set.review();
            if let Some(pin) = &mut self.pin {
                pin.tend(now);
            }
            for place in self.devices.iter() {
                self.clients[place as usize].review_devices();
            }
            while let Some(quiet) = self.devices.pop_quiet(now) {
                is_busy |= self.park_devices(quiet);
            }
        }
        if is_busy {
            self.poll_sources();
        }
        is_busy
    }

    /// Finds whatever a scribbler on the hints has hidden. Returns whether there was any.
    fn sweep(&mut self) -> bool {
        self.due.sweep = self.now + super::backstop::period(SWEEP_EVERY);
        // With no timer there is no link either, and nothing else would keep this thread awake.
        if self.due.timers == NEVER && self.idle != Idle::Busy && self.env.poll_set.is_quiet() {
            self.clients.iter_mut().for_each(|(_, client)| client.withdraw_hints());
            self.due.sweep = NEVER;
        }
        self.env.poll_set.sweep() && self.poll_sources()
    }

    fn start_sweeping(&mut self) {
        if self.due.sweep == NEVER && self.hints.1.is_shared() {
            self.due.sweep = self.now + super::backstop::period(SWEEP_EVERY);
        }
    }

    /// Has a client's devices signal by fd. Returns whether they had work, and are polled again.
    fn park_devices(&mut self, place: u32) -> bool {
        self.clients[place as usize].arm_devices();
        self.poll_devices(place)
    }

    pub(crate) fn read_mail(&mut self) -> bool {
        // The flag that this lowers may be the control thread's word that its watch has fired.
        self.is_watched = false;
        let mail = self.inbox.take();
        let is_busy = !mail.is_empty();
        for item in mail {
            match item {
                Mail::Attach(client) => {
                    let place = self.clients.insert(client) as u32;
                    self.env.bulk_line.make_room(self.clients.len());
                    self.visit(place, |client, env| client.register(env, place));
                }
                Mail::Control(id, event) => {
                    let addressee = self.clients.iter().find(|(_, client)| client.id() == id);
                    if let Some((place, _)) = addressee {
                        self.visit(place as u32, |client, env| client.on_control_event(env, event));
                    } else {
                        // Dropping a device or a link can take milliseconds.
                        self.env.control.send(Request::Dispose(Box::new(event)));
                    }
                }
                Mail::Stats(only, answer) => _ = answer.send(self.stats(only)),
            }
        }
        self.start_sweeping();
        is_busy
    }

    /// Returns whether any fd but the timer was ready.
    fn take_events(&mut self, timeout: Option<Duration>) -> bool {
        let events = self.env.poller.wait(timeout);
        if timeout.is_none() {
            self.read_clock(true);
            self.disarm();
        }
        self.due.peek = self.now + PEEK_EVERY;
        let mut is_busy = false;
        for token in events {
            is_busy |= token != TIMER;
            match token {
                INBOX => {
                    self.inbox.waker.clear();
                    self.read_mail();
                }
                TIMER => {
                    self.timer.clear();
                    // The next poll looks at the clock.
                    self.coarse = NEVER;
                }
                _ => {
                    let Source { client, queue } = Source::from_token(token);
                    self.visit(client, |client, env| client.on_fd_ready(env, queue));
                    self.start_sweeping();
                }
            }
        }
        is_busy
    }

    fn fire_timers(&mut self) -> bool {
        let (now, mut is_busy) = (self.now, false);
        self.due.timers = NEVER;
        for place in 0..self.clients.capacity() {
            match self.clients.get(place).map(|client| client.next_due()) {
                Some(due) if due <= now => {
                    self.clients[place].fire_timers(&mut self.env, now);
                    // A tick with nothing to do is no reason to poll a quiet device again.
                    is_busy |= self.finish_with(place as u32, false);
                }
                due => self.due.timers = self.due.timers.min(due.unwrap_or(NEVER)),
            }
        }
        is_busy
    }

    /// Makes all work signal by fd. Returns whether it is safe to sleep until the poller is
    /// readable; if not, there was work, and some of it has been done.
    pub(crate) fn arm(&mut self) -> bool {
        // The poll takes what is ready already. The caller's loop may be edge-triggered, or poll only if this fails.
        self.announce_sleep() && !self.poll(None, 1)
    }

    /// As [`Self::arm`], but it leaves the fds and the timer to the sleep.
    fn announce_sleep(&mut self) -> bool {
        if self.inbox.is_flagged() && self.poll(None, 1) {
            return false;
        }
        if !self.is_armed {
            self.read_clock(false);
            self.usage.sleeps += 1;
        }
        (self.is_armed, self.is_dozing) = (true, true);
        self.env.poll_set.arm();
        let mut is_busy = false;
        while !is_busy && let Some(surplus) = self.devices.pop_surplus() {
            is_busy = self.park_devices(surplus);
        }
        self.arm_devices();
        let polls_sockets = std::mem::take(&mut self.polls_sockets);
        is_busy |= self.poll_sources();
        self.polls_sockets |= polls_sockets;
        if is_busy {
            self.disarm();
        } else {
            self.set_timer();
        }
        !is_busy
    }

    /// Only those that are polled: the others are armed already.
    pub(crate) fn arm_devices(&mut self) {
        self.devices.iter().for_each(|place| self.clients[place as usize].arm_devices());
    }

    fn set_timer(&mut self) {
        self.timer.set_no_later_than(self.due.timers.min(self.due.sweep));
    }

    fn disarm(&mut self) {
        self.is_armed = false;
        self.env.poll_set.disarm();
    }

    /// Whether its work since the last sleep is no sign that more will follow, and so no reason to spin.
    #[inline(always)]
    pub(crate) fn is_dozing(&self) -> bool {
        self.is_dozing
    }

    /// Returns whether there was work, before the sleep or as it ended.
    pub(crate) fn sleep(&mut self) -> bool {
        !self.announce_sleep() || self.take_events(None)
    }

    pub(crate) fn clients(&self) -> impl Iterator<Item = &ClientCtx> {
        self.clients.iter().map(|(_, client)| &**client)
    }

    /// Starts closing every client's connections in good order.
    pub(crate) fn begin_shutdown(&mut self) {
        self.read_mail();
        for place in 0..self.clients.capacity() {
            self.visit(place as u32, ClientCtx::drain_and_close);
        }
    }

    pub(crate) fn stats(&self, only: Option<u64>) -> ReactorStats {
        let Usage { busy_ns, idle_ns, sleeps, .. } = self.usage;
        let clients = self.clients().filter(|client| only.is_none_or(|id| id == client.id()));
        let clients = clients.map(ClientCtx::stats).collect();
        let cpu = self.cpu.filter(|_| self.pin.as_ref().is_some_and(Pin::hold));
        ReactorStats { cpu, idle: self.idle, busy_ns, idle_ns, sleeps, clients }
    }
}

impl Drop for Reactor {
    fn drop(&mut self) {
        self.inbox.close();
        if !std::thread::panicking() {
            self.clients.iter_mut().for_each(|(_, client)| client.unregister(&mut self.env));
        }
        for client in self.clients.drain() {
            // Here and now, so that its rings hear of it even if the control thread is shared.
            let id = client.id();
            drop(client);
            self.env.control.send(Request::RemoveMember {
                id,
                remains: Box::new(()),
                claims: Box::new(()),
            });
        }
    }
}
