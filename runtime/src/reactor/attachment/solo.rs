//! Short cuts for a client that has one ring and at most one shm link to poll.

use super::Attachment;
use super::connection::Connection;
use super::links::take_shm_frames;
use super::submit::BATCH;
use crate::link::setup::NewLink;
use crate::protocol::Seat;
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

impl Attachment {
    /// Sends what the ring that drives the reactor has submitted. Returns whether that was all
    /// small calls and replies, and nothing else came of it.
    #[inline(always)]
    pub(in crate::reactor) fn send_solo(&mut self, ring: usize) -> bool {
        let (&[hot], &[seat]) = (self.hot_rings.members(), self.hot_links.members()) else {
            return false;
        };
        let (true, Some(Connection { session: Some(session), link: Some(NewLink::Shm(link)), .. })) =
            (hot as usize == ring, self.seats[seat as usize].as_deref_mut())
        else {
            return false;
        };
        let (queue, ledger) = (&mut self.rings[ring].submissions, &mut self.ledger);
        if session.send_express(ledger, &mut **link, ring, queue, BATCH) == BATCH {
            return false;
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
        let (&[ring], [] | [_], []) =
            (self.hot_rings.members(), self.hot_links.members(), &self.nics[..])
        else {
            return Watched::Declined;
        };
        let is_winding_down = !self.removals.is_empty() || self.shutdown.is_some();
        if is_winding_down
            || caller.is_some_and(|caller| caller != ring as usize)
            || !self.ledger.is_at_rest()
        {
            return Watched::Declined;
        }
        let queue = &self.rings[ring as usize].submissions;
        if let Some(seat) = self.hot_links.get(0) {
            let Some(Connection { session: Some(session), link: Some(NewLink::Shm(link)), .. }) =
                self.seats[seat].as_deref_mut()
            else {
                return Watched::Declined;
            };
            if link.is_ready() || link.is_blocked() {
                return Watched::Declined;
            }
            if !spin_until(turns, || link.has_frame() || queue.is_ready()) {
                return Watched::Nothing;
            }
            if link.has_frame() {
                let taken = take_shm_frames(session, &mut self.ledger, link);
                let is_quiet = session.is_quiet(&mut self.ledger);
                match taken {
                    Ok(_) if !is_quiet => self.ledger.due.push(seat as Seat),
                    Ok(_) if self.ledger.has_only_posted_to(caller) => return Watched::Delivered,
                    Ok(_) => {}
                    Err(error) => self.end(seat as Seat, error),
                }
                self.finish_turn(0, now, caller);
                return Watched::Worked;
            }
        } else if !spin_until(turns, || queue.is_ready()) {
            return Watched::Nothing;
        }
        self.drain_ring(ring as usize, now);
        self.finish_turn(0, now, caller);
        Watched::Worked
    }
}
