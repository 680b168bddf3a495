//! What the loop does now and then: the clock, mail, fds, timers and parking.

use super::{INBOX, Mail, Reactor, TIMER};
use crate::config::Idle;
use crate::reactor::attachment::{Attachment, Source};
use crate::reactor::hot::LULL;
use crate::sys::NEVER;
use std::time::Duration;

/// How often a reactor that may make system calls asks about parked sources.
const PEEK_EVERY: u64 = 50_000;
/// For how long it asks on every turn once a parked socket has had traffic.
const EAGER_FOR: u64 = 1_000_000;

impl Reactor {
    #[cold]
    pub(super) fn grant_request(&mut self, place: usize) {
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
    pub(super) fn do_chores(&mut self, caller: Option<usize>) -> bool {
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

    pub(in crate::reactor) fn read_mail(&mut self) -> bool {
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

    /// Returns whether any fd was ready.
    pub(super) fn take_events(&mut self, timeout: Option<Duration>) -> bool {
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
}
