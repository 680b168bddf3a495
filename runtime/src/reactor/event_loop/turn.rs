//! The loop: one turn serves every client that is polled.

use super::Reactor;
use crate::reactor::attachment::Watched;
use crate::sys::spin_until;

/// Turns between readings of the clock: some microseconds of spinning.
const TURNS_PER_READING: u32 = 256;

impl Reactor {
    /// Does a bounded amount of work, and returns whether there was any. `caller` is the ring
    /// that drives an embedded reactor.
    #[inline(never)]
    pub(in crate::reactor) fn turn(&mut self, caller: Option<usize>) -> bool {
        let mut is_busy = self.serve_clients(caller);
        // After the clients, so that no message waits for them.
        if self.chores_are_due(is_busy) {
            is_busy |= self.do_chores(caller);
        }
        self.count_turn(is_busy)
    }

    /// As [`Self::turn`], but while there is no work it spins for about as long as `most` take.
    #[inline(always)]
    pub(in crate::reactor) fn spin(&mut self, caller: Option<usize>, most: u32) -> bool {
        if self.is_attentive || most == 1 || self.usage.turns >= TURNS_PER_READING {
            return self.turn(caller);
        }
        match self.watch(caller, most) {
            Watched::Delivered | Watched::Worked => self.count_turn(true),
            Watched::Nothing => {
                self.usage.turns += most / 2;
                self.turn(caller)
            }
            Watched::Declined => self.turn(caller) || self.spin_generally(caller, most),
        }
    }

    #[inline(never)]
    fn spin_generally(&mut self, caller: Option<usize>, most: u32) -> bool {
        if self.is_attentive {
            return false;
        }
        self.usage.turns += most / 2;
        let is_busy = spin_until(most / 4, || self.serve_clients(caller));
        self.count_turn(is_busy)
    }

    /// Declines unless there is one client to poll.
    #[inline(always)]
    fn watch(&mut self, caller: Option<usize>, turns: u32) -> Watched {
        let &[place] = self.hot.members() else { return Watched::Declined };
        let Some(client) = &mut self.clients[place as usize] else { return Watched::Declined };
        let watched = client.watch(self.now, caller, turns);
        if watched == Watched::Worked {
            self.after_work(place as usize);
        }
        watched
    }

    /// Returns `is_busy`.
    #[inline(always)]
    fn count_turn(&mut self, is_busy: bool) -> bool {
        self.usage.turns += 1;
        self.usage.busy_turns += u32::from(is_busy);
        if is_busy && self.is_armed {
            self.disarm();
        }
        is_busy
    }

    /// Sends what the ring that drives an embedded reactor has just submitted. Links are polled
    /// too only if chores are due, since the ring is about to look for completions anyway.
    #[inline(always)]
    pub(in crate::reactor) fn hurry(&mut self, ring: usize) {
        let [Some(client)] = &mut self.clients[..] else {
            self.turn(Some(ring));
            return;
        };
        let is_drained = if client.send_solo(ring, self.now) {
            self.due = self.due.min(client.next_due());
            true
        } else {
            let is_drained = client.hurry(ring, self.now);
            self.after_work(0);
            is_drained
        };
        self.count_turn(true);
        if !is_drained || self.chores_are_due(true) {
            self.turn(Some(ring));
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
    pub(super) fn serve_clients(&mut self, caller: Option<usize>) -> bool {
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
    pub(super) fn after_work(&mut self, place: usize) {
        let Some(client) = &self.clients[place] else { return };
        self.due = self.due.min(client.next_due());
        self.hot.touch(place, self.now);
        if client.has_request() {
            self.grant_request(place);
        }
    }
}
