//! One reactor's state, and its clients' coming and going.

mod chores;
mod sleep;
mod turn;

use super::attachment::Attachment;
use super::hot::HotSet;
use super::usage::Usage;
use crate::config::Idle;
use crate::control::{Control, Inbox, News, Request};
use crate::error::{Error, Result};
use crate::stats::ReactorStats;
use crate::sys::{Clock, NEVER, Poller};
use rustix::time::{TimerfdClockId, TimerfdFlags, timerfd_create};
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::mpsc::Sender;
use std::time::Duration;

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
