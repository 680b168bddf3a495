//! Short cuts for a client that has one ring and a few shm links to poll.

use super::Attachment;
use super::connection::Connection;
use super::links::take_shm_frames;
use super::submit::BATCH;
use crate::link::setup::NewLink;
use crate::link::shm::ShmLink;
use crate::protocol::{Seat, Session};
use crate::sys::spin_until;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(in crate::reactor) enum Watched {
    /// There is more to look at, or there is work already: take a whole turn.
    Declined,
    Nothing,
    /// Messages went to the ring that drives the reactor, and that is all.
    Delivered,
    Worked,
}

/// How a spin ended: with all done, or with the rest of a turn to take.
enum Spun {
    Over(Watched),
    TookFrames,
    SawEntries,
}

#[inline(always)]
fn on_shm(seat: &mut Option<Box<Connection>>) -> Option<(&mut Session, &mut ShmLink)> {
    match seat.as_deref_mut()? {
        Connection { session: Some(session), link: Some(NewLink::Shm(link)), .. } => {
            Some((session, link))
        }
        _ => None,
    }
}

impl Attachment {
    /// Sends what the ring that drives the reactor has submitted. Returns whether that was all
    /// small calls and replies on one polled link, and nothing else came of it.
    #[inline(always)]
    pub(in crate::reactor) fn send_solo(&mut self, ring: usize, now: u64) -> bool {
        let (queue, ledger) = (&mut self.rings[ring].submissions, &mut self.ledger);
        let (seat, is_alone) = match (self.hot_rings.members(), self.hot_links.members()) {
            (&[hot], &[seat]) if hot as usize == ring => (seat as usize, true),
            (&[hot], [_, ..]) if hot as usize == ring && queue.first().is_some() => {
                (usize::from(queue.word(2) as Seat), false)
            }
            _ => return false,
        };
        let Some((session, link)) = self.seats.get_mut(seat).and_then(on_shm) else { return false };
        if !(is_alone || self.hot_links.contains(seat))
            || session.send_express(ledger, link, ring, queue, BATCH) == BATCH
        {
            return false;
        }
        if !is_alone {
            self.hot_links.touch(seat, now);
        }
        if queue.is_ready() || !session.is_quiet(ledger) {
            ledger.due.push(seat as Seat);
            return false;
        }
        link.flush();
        !ledger.has_sent_one_way && ledger.has_only_posted_to(Some(ring))
    }

    /// Spins for about as long as `turns` take, and serves whichever word changes. All that can be
    /// looked up beforehand is, since what follows a change is the latency.
    #[inline(always)]
    pub(in crate::reactor) fn watch(
        &mut self,
        now: u64,
        caller: Option<usize>,
        turns: u32,
    ) -> Watched {
        let (&[ring], []) = (self.hot_rings.members(), &self.nics[..]) else {
            return Watched::Declined;
        };
        let is_winding_down = !self.removals.is_empty() || self.shutdown.is_some();
        if is_winding_down
            || caller.is_some_and(|caller| caller != ring as usize)
            || !self.ledger.is_at_rest()
        {
            return Watched::Declined;
        }
        let ring = ring as usize;
        let spun = match *self.hot_links.members() {
            [] => self.spin_on(ring, [], now, caller, turns),
            [seat] => self.spin_on(ring, [seat], now, caller, turns),
            _ => self.spin_on_several(ring, now, caller, turns),
        };
        match spun {
            Spun::Over(watched) => return watched,
            Spun::TookFrames => {}
            Spun::SawEntries => self.drain_ring(ring, now),
        }
        self.finish_turn(0, now, caller);
        Watched::Worked
    }

    /// Apart, so that the cases above stay short.
    #[inline(never)]
    fn spin_on_several(
        &mut self,
        ring: usize,
        now: u64,
        caller: Option<usize>,
        turns: u32,
    ) -> Spun {
        match *self.hot_links.members() {
            [a, b] => self.spin_on(ring, [a, b], now, caller, turns),
            [a, b, c] => self.spin_on(ring, [a, b, c], now, caller, turns),
            [a, b, c, d] => self.spin_on(ring, [a, b, c, d], now, caller, turns),
            _ => Spun::Over(Watched::Declined),
        }
    }

    #[inline(always)]
    fn spin_on<const N: usize>(
        &mut self,
        ring: usize,
        seats: [u32; N],
        now: u64,
        caller: Option<usize>,
        turns: u32,
    ) -> Spun {
        let (queue, seats) = (&self.rings[ring].submissions, seats.map(|seat| seat as usize));
        let Ok(connections) = self.seats.get_disjoint_mut(seats) else {
            return Spun::Over(Watched::Declined);
        };
        // Plain loops, here and below, since `map` and `position` are not always inlined.
        let mut links = [const { None }; N];
        for (place, connection) in links.iter_mut().zip(connections) {
            *place = on_shm(connection).filter(|(_, link)| !link.is_ready() && !link.is_blocked());
            if place.is_none() {
                return Spun::Over(Watched::Declined);
            }
        }
        let mut heard = None;
        let has_changed = spin_until(
            turns,
            #[inline(always)]
            || {
                for (nth, link) in links.iter().enumerate() {
                    if matches!(link, Some((_, link)) if link.has_frame()) {
                        heard = Some(nth);
                        return true;
                    }
                }
                queue.is_ready()
            },
        );
        if !has_changed {
            return Spun::Over(Watched::Nothing);
        }
        let Some(nth) = heard else { return Spun::SawEntries };
        let Some((session, link)) = &mut links[nth] else { return Spun::Over(Watched::Declined) };
        let before = session.traffic.activity();
        let taken = take_shm_frames(session, &mut self.ledger, link);
        let is_quiet = session.is_quiet(&mut self.ledger);
        // Keepalives alone do not make a connection worth polling.
        if N > 1 && (!is_quiet || session.traffic.activity() != before) {
            self.hot_links.touch(seats[nth], now);
        }
        match taken {
            Ok(_) if !is_quiet => self.ledger.due.push(seats[nth] as Seat),
            Ok(_) if self.ledger.has_only_posted_to(caller) => {
                return Spun::Over(Watched::Delivered);
            }
            Ok(_) => {}
            Err(error) => self.end(seats[nth] as Seat, error),
        }
        Spun::TookFrames
    }
}
