//! The reactor's loop.

use super::attachment::{Attachment, Source};
use super::hot::{HotSet, LULL};
use super::usage::Usage;
use crate::config::Idle;
use crate::control::{Control, Inbox, News, Request};
use crate::error::{Error, Result};
use crate::stats::ReactorStats;
use crate::sys::{Clock, LOOKS_PER_TURN, NEVER, Poller};
use rustix::time::{
    Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, Timespec, timerfd_create,
    timerfd_settime,
};
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::mpsc::Sender;
use std::time::Duration;

/// Turns between readings of the clock: some microseconds of spinning.
const TURNS_PER_READING: u32 = 256;
/// How often a reactor that may make system calls asks about parked sources.
const PEEK_EVERY: u64 = 50_000;
/// For how long it asks on every turn once a parked socket has had traffic.
const EAGER_FOR: u64 = 1_000_000;

const INBOX: u64 = u64::MAX;
const TIMER: u64 = u64::MAX - 1;

pub(super) enum Mail {
    Attach(Box<Attachment>),
    News(u64, News),
    /// For one client, or all.
    Stats(Option<u64>, Sender<ReactorStats>),
}

pub(super) struct Reactor {
    clients: Vec<Option<Box<Attachment>>>,
    hot: HotSet,
    pub inbox: Arc<Inbox<Mail>>,
    pub poller: Arc<Poller>,
    pub control: Control,
    pub clock: Clock,
    pub idle: Idle,
    /// Among the reactors of its control thread.
    number: usize,
    pub cpu: Option<usize>,
    /// The last reading of the clock, and of its coarse twin.
    now: u64,
    coarse: u64,
    /// No client has a timer before this.
    due: u64,
    timer: OwnedFd,
    timer_set_for: u64,
    /// Every source has been asked to signal by fd, and there has been no work since.
    pub is_armed: bool,
    /// Whether the next turn does chores whatever the time.
    is_attentive: bool,
    /// Whether the control thread will flag the inbox when the poller has something.
    is_watched: bool,
    next_peek: u64,
    next_parking: u64,
    sleeps_at_parking: u64,
    eager_until: u64,
    usage: Usage,
}

impl Reactor {
    pub(super) fn new(idle: Idle, control: Control, number: usize, clock: Clock) -> Result<Self> {
        let (inbox, poller) = (Arc::new(Inbox::new()?), Arc::new(Poller::new()?));
        let timer = timerfd_create(
            TimerfdClockId::Monotonic,
            TimerfdFlags::CLOEXEC | TimerfdFlags::NONBLOCK,
        );
        let timer = timer.map_err(|cause| Error::system("make a timer", cause))?;
        poller.add(&inbox.waker, INBOX)?;
        poller.add(&timer, TIMER)?;
        let flagged = Arc::clone(&inbox);
        control.send(Request::AddReactor(Box::new(move || flagged.raise_flag())));
        Ok(Self {
            clients: Vec::new(),
            hot: HotSet::new(0),
            inbox,
            poller,
            control,
            idle,
            number,
            cpu: None,
            now: clock.now(),
            coarse: 0,
            clock,
            due: NEVER,
            timer,
            timer_set_for: NEVER,
            is_armed: false,
            is_attentive: true,
            is_watched: false,
            next_peek: 0,
            next_parking: 0,
            sleeps_at_parking: 0,
            eager_until: 0,
            usage: Usage::default(),
        })
    }

    /// Does a bounded amount of work, and returns whether there was any. `caller` is the ring
    /// that drives an embedded reactor.
    #[inline(never)]
    pub(super) fn turn(&mut self, caller: Option<usize>) -> bool {
        self.spin(caller, 1)
    }

    /// Takes a turn, and while there is no work spins for about as long as `most` take.
    #[inline(always)]
    pub(super) fn spin(&mut self, caller: Option<usize>, most: u32) -> bool {
        let mut is_busy = self.serve_clients(caller);
        // After the clients, so that no message waits for them.
        if self.chores_are_due(is_busy) {
            is_busy |= self.do_chores(caller);
        }
        self.usage.turns += 1;
        if !is_busy && !self.is_attentive && most > 1 {
            self.usage.turns += most / 2;
            is_busy = self
                .watch(caller, most)
                .unwrap_or_else(|| (1..most).any(|_| self.serve_clients(caller)));
        }
        self.usage.busy_turns += u32::from(is_busy);
        if is_busy && self.is_armed {
            self.disarm();
        }
        is_busy
    }

    /// `None` unless there is one client to poll, and it has little to look at.
    #[inline(always)]
    fn watch(&mut self, caller: Option<usize>, turns: u32) -> Option<bool> {
        let &[place] = self.hot.members() else { return None };
        let is_busy = self.clients[place as usize].as_mut()?.watch(
            self.now,
            caller,
            turns * LOOKS_PER_TURN,
        )?;
        if is_busy {
            self.after_work(place as usize);
        }
        Some(is_busy)
    }

    /// Sends what the ring that drives an embedded reactor has just submitted.
    #[inline(always)]
    pub(super) fn hurry(&mut self, ring: usize) {
        if let [Some(client)] = &mut self.clients[..] {
            client.hurry(ring, self.now);
            self.due = self.due.min(client.next_due());
        }
    }

    /// Chores wait for a turn without work, unless that is long in coming.
    #[inline(always)]
    fn chores_are_due(&self, is_busy: bool) -> bool {
        self.is_attentive
            || self.usage.turns >= TURNS_PER_READING << u32::from(is_busy)
            || self.inbox.is_flagged()
            || self.clock.coarse() != self.coarse
    }

    #[inline(always)]
    fn serve_clients(&mut self, caller: Option<usize>) -> bool {
        let (mut is_busy, mut nth) = (false, 0);
        while let Some(place) = self.hot.get(nth) {
            nth += 1;
            if self.clients[place].as_mut().is_some_and(|client| client.turn(self.now, caller)) {
                is_busy = true;
                self.after_work(place);
            }
        }
        is_busy
    }

    #[inline(always)]
    fn after_work(&mut self, place: usize) {
        let Some(client) = &self.clients[place] else { return };
        self.due = self.due.min(client.next_due());
        self.hot.touch(place, self.now);
        if client.has_request() {
            self.grant_request(place);
        }
    }

    #[cold]
    fn grant_request(&mut self, place: usize) {
        let Some(client) = &mut self.clients[place] else { return };
        if client.take_wish_for_events() {
            (self.eager_until, self.is_attentive) = (self.now + EAGER_FOR, true);
        }
        if client.is_finished() {
            self.detach(place);
        }
    }

    /// Reads the clock, and sees to mail, fds, timers and parking. Returns whether there was work.
    #[inline(never)]
    fn do_chores(&mut self, caller: Option<usize>) -> bool {
        let now = self.clock.now();
        self.usage.end_interval(now.saturating_sub(self.now), self.is_armed);
        (self.now, self.coarse) = (now, self.clock.coarse());
        let is_flagged = self.inbox.is_flagged();
        let mut is_busy = is_flagged && self.read_mail();
        self.is_watched &= !is_flagged;
        let is_eager = now < self.eager_until;
        let wants_peek = match self.idle {
            Idle::Busy => !self.is_watched,
            _ => now >= self.next_peek,
        };
        if wants_peek || is_eager || is_flagged || self.is_armed {
            is_busy |= self.take_events(Some(Duration::ZERO));
        }
        if self.idle == Idle::Busy && !self.is_watched && !is_eager {
            self.control.watch(&*self.poller, self.number);
            self.is_watched = true;
        }
        if now >= self.due {
            is_busy |= self.fire_timers();
        }
        if now >= self.next_parking && self.clock.virtual_time.is_none() {
            is_busy |= self.park_quiet();
        }
        self.is_attentive = now < self.eager_until || self.is_armed;
        if is_busy {
            self.serve_clients(caller);
        }
        is_busy
    }

    pub(super) fn read_mail(&mut self) -> bool {
        let mail = self.inbox.take();
        let is_busy = !mail.is_empty();
        for item in mail {
            match item {
                Mail::Attach(client) => self.attach(client),
                Mail::News(id, news) => {
                    let is_addressed = |client: &Option<Box<Attachment>>| {
                        client.as_ref().is_some_and(|client| client.id() == id)
                    };
                    if let Some(place) = self.clients.iter().position(is_addressed) {
                        self.visit(place, |client, now| client.hear(news, now));
                    }
                }
                Mail::Stats(only, answer) => _ = answer.send(self.stats(only)),
            }
        }
        is_busy
    }

    fn attach(&mut self, client: Box<Attachment>) {
        let place = self.clients.iter().position(Option::is_none).unwrap_or_else(|| {
            self.clients.push(None);
            self.hot.grow();
            self.clients.len() - 1
        });
        self.clients[place] = Some(client);
        self.visit(place, |client, now| client.settle_in(place, now));
    }

    /// Freeing a pool takes milliseconds, so the control thread does it.
    fn detach(&mut self, place: usize) {
        self.hot.remove(place);
        if let Some(mut client) = self.clients[place].take() {
            client.move_out();
            self.control.send(Request::RemoveMember(client.id(), client));
        }
    }

    /// Gives a client, parked or not, something to do.
    fn visit(&mut self, place: usize, work: impl FnOnce(&mut Attachment, u64)) {
        let Some(client) = self.clients.get_mut(place).and_then(Option::as_mut) else { return };
        if self.hot.touch(place, self.now) {
            client.disarm();
        }
        work(client, self.now);
        self.after_work(place);
    }

    /// Returns whether any fd was ready.
    fn take_events(&mut self, timeout: Option<Duration>) -> bool {
        let events = self.poller.wait(timeout);
        if timeout.is_none() {
            let now = self.clock.now();
            self.usage.end_interval(now.saturating_sub(self.now), true);
            self.now = now;
        }
        self.next_peek = self.now + PEEK_EVERY;
        let mut is_busy = false;
        for token in events {
            is_busy = true;
            match token {
                INBOX => {
                    self.inbox.waker.clear();
                    self.read_mail();
                }
                TIMER => self.set_timer(NEVER),
                _ => {
                    let (place, source) = Source::from_token(token);
                    self.visit(place, |client, now| client.notice(source, now));
                }
            }
        }
        is_busy
    }

    fn fire_timers(&mut self) -> bool {
        let (now, mut is_busy) = (self.now, false);
        self.due = NEVER;
        for place in 0..self.clients.len() {
            let Some(client) = &mut self.clients[place] else { continue };
            let has_work = client.next_due() <= now && client.fire_timers(now);
            self.due = self.due.min(client.next_due());
            if has_work {
                is_busy = true;
                self.visit(place, |_, _| {});
            }
        }
        is_busy
    }

    fn park_quiet(&mut self) -> bool {
        let (now, mut is_busy) = (self.now, false);
        self.next_parking = now + LULL;
        while let Some(place) = self.hot.pop_quiet(now) {
            let Some(client) = &mut self.clients[place] else { continue };
            client.arm();
            if client.turn(now, None) {
                is_busy = true;
                self.visit(place, |_, _| {});
            }
        }
        let has_slept = self.is_armed || self.usage.sleeps != self.sleeps_at_parking;
        self.sleeps_at_parking = self.usage.sleeps;
        for place in self.hot.iter() {
            self.clients[place]
                .iter_mut()
                .for_each(|client| is_busy |= client.park_quiet(now, has_slept));
        }
        is_busy
    }

    /// Makes all work signal by fd. Returns whether it is safe to sleep until the poller is
    /// readable; if not, there was work, and some of it has been done.
    pub(super) fn arm(&mut self) -> bool {
        if self.inbox.is_flagged() && self.turn(None) {
            return false;
        }
        if !self.is_armed {
            self.usage.end_interval(self.clock.now().saturating_sub(self.now), false);
            self.now = self.clock.now();
            self.usage.sleeps += 1;
        }
        self.hot
            .iter()
            .for_each(|place| self.clients[place].iter_mut().for_each(|client| client.arm()));
        (self.is_armed, self.is_attentive) = (true, true);
        if self.serve_clients(None) {
            self.disarm();
            return false;
        }
        if self.due < self.timer_set_for {
            self.set_timer(self.due);
        }
        true
    }

    fn disarm(&mut self) {
        self.is_armed = false;
        self.hot
            .iter()
            .for_each(|place| self.clients[place].iter_mut().for_each(|client| client.disarm()));
    }

    pub(super) fn sleep(&mut self) {
        if self.arm() {
            self.take_events(None);
            self.disarm();
        }
    }

    /// Setting the timer also takes back a ring that nobody read.
    fn set_timer(&mut self, due: u64) {
        self.timer_set_for = due;
        let never = Timespec::default();
        let at = Some(due)
            .filter(|&due| due != NEVER)
            .and_then(|due| Duration::from_nanos(due.max(1)).try_into().ok());
        let setting = Itimerspec { it_interval: never, it_value: at.unwrap_or(never) };
        timerfd_settime(&self.timer, TimerfdTimerFlags::ABSTIME, &setting)
            .expect("the timer and time are valid");
    }

    pub(super) fn clients(&mut self) -> impl Iterator<Item = &mut Attachment> {
        self.clients.iter_mut().flatten().map(Box::as_mut)
    }

    /// Starts closing every client's connections in good order.
    pub(super) fn begin_shutdown(&mut self) {
        self.read_mail();
        // What was submitted before counts as under way.
        self.take_events(Some(Duration::ZERO));
        (0..self.clients.len())
            .for_each(|place| self.visit(place, |client, now| client.drain_and_close(now)));
    }

    pub(super) fn stats(&self, only: Option<u64>) -> ReactorStats {
        let Usage { busy_ns, idle_ns, sleeps, .. } = self.usage;
        let clients =
            self.clients.iter().flatten().filter(|client| only.is_none_or(|id| id == client.id()));
        let clients = clients.map(|client| client.stats()).collect();
        ReactorStats { cpu: self.cpu, idle: self.idle, busy_ns, idle_ns, sleeps, clients }
    }
}

impl Drop for Reactor {
    fn drop(&mut self) {
        self.inbox.close();
        for mut client in self.clients.drain(..).flatten() {
            if !std::thread::panicking() {
                client.move_out();
            }
            // Here and now, so that its rings hear of it even if the control thread is shared.
            let id = client.id();
            drop(client);
            self.control.send(Request::RemoveMember(id, Box::new(())));
        }
    }
}
