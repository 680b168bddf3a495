//! Which of a client's rings and links are polled, and how the others signal.

use super::Attachment;
use super::links::with_wire;
use crate::link::setup::NewLink;
use crate::link::verbs::Nic;
use crate::protocol::Seat;
use rustix::event::epoll::EventFlags;
use std::os::fd::{AsFd, BorrowedFd};

/// Polling a socket is a system call, so beyond this many one epoll call is cheaper.
const MAX_POLLED_SOCKETS: usize = 2;

/// What an fd belongs to.
#[derive(Clone, Copy)]
pub(in crate::reactor) enum Source {
    Ring(usize),
    Link(Seat),
    Nic(usize),
}

impl Source {
    fn token(self, client: usize) -> u64 {
        let (kind, index) = match self {
            Self::Ring(ring) => (0, ring),
            Self::Link(seat) => (1, seat.into()),
            Self::Nic(nic) => (2, nic),
        };
        (client << 24 | kind << 16 | index) as u64
    }

    /// Returns the client's place too.
    pub(in crate::reactor) fn from_token(token: u64) -> (usize, Self) {
        let index = token as u16;
        let source = match (token >> 16) as u8 {
            0 => Self::Ring(index.into()),
            1 => Self::Link(index),
            _ => Self::Nic(index.into()),
        };
        ((token >> 24) as usize, source)
    }
}

pub(super) fn socket_of(link: &NewLink) -> Option<BorrowedFd<'_>> {
    match link {
        NewLink::Shm(link) => Some(link.as_fd()),
        NewLink::Tcp(link) => Some(link.as_fd()),
        NewLink::Verbs(_) => None,
    }
}

impl Attachment {
    pub(in crate::reactor) fn settle_in(&mut self, place: usize, now: u64) {
        self.place = place;
        for ring in 0..self.rings.len() {
            self.is_finished |=
                self.poller.add(&self.rings[ring].bell, Source::Ring(ring).token(place)).is_err();
        }
        // Nothing is ever parked on virtual time. Otherwise the first ring is about to be used.
        let count = if self.clock.virtual_time.is_some() { self.rings.len() } else { 1 };
        (0..count).for_each(|ring| self.heat_ring(ring, now));
    }

    /// Says goodbye where there is room to, and takes every fd out of the poller.
    pub(in crate::reactor) fn move_out(&mut self) {
        for connection in self.seats.iter_mut().flatten() {
            let (Some(session), Some(link)) = (&mut connection.session, &mut connection.link)
            else {
                continue;
            };
            with_wire!(link, self.nics, |wire| session.say_goodbye(&mut self.ledger, wire));
            super::links::flush_at_last(link, &mut self.nics);
            socket_of(link).inspect(|socket| self.poller.remove(socket));
        }
        self.nics.iter().filter_map(|nic| nic.fd()).for_each(|fd| self.poller.remove(fd));
        self.rings.iter().for_each(|port| self.poller.remove(&port.bell));
    }

    pub(super) fn add_nic(&mut self, nic: Nic, now: u64) {
        debug_assert_eq!(usize::from(nic.index()), self.nics.len());
        let token = Source::Nic(self.nics.len()).token(self.place);
        self.is_finished |= nic.fd().is_some_and(|fd| self.poller.add(fd, token).is_err());
        self.nics.push(nic);
        self.start_ticking(now);
    }

    /// An fd is readable. The event may be one left over from whoever had this place before.
    pub(in crate::reactor) fn notice(&mut self, source: Source, now: u64) {
        match source {
            Source::Ring(ring) if ring < self.rings.len() => {
                self.is_finished |= !self.rings[ring].bell.drain();
                self.heat_ring(ring, now);
            }
            Source::Link(seat) if usize::from(seat) < self.seats.len() => {
                let link = self.seats[usize::from(seat)]
                    .as_mut()
                    .and_then(|connection| connection.link.as_mut());
                if let Some(NewLink::Shm(link)) = link {
                    link.clear_fd();
                }
                if !self.hot_links.contains(seat.into()) {
                    self.poll_link(seat, now);
                }
                if !self.hot_links.contains(seat.into()) {
                    self.park_link(seat, now);
                }
            }
            Source::Nic(nic) => self.nics.get_mut(nic).into_iter().for_each(|nic| nic.clear_fd()),
            _ => {}
        }
    }

    #[cold]
    pub(super) fn heat_ring(&mut self, ring: usize, now: u64) {
        self.ledger.ops.open_ring(ring);
        self.hot_rings.touch(ring, now);
        self.rings[ring].reactor_sleeps.lower();
    }

    /// Polls a link from now on, unless it is one socket too many.
    #[inline(always)]
    pub(super) fn heat_link(&mut self, seat: Seat, now: u64) {
        if self.hot_links.contains(seat.into()) {
            self.hot_links.touch(seat.into(), now);
        } else {
            self.unpark_link(seat, now);
        }
    }

    #[inline(never)]
    fn unpark_link(&mut self, seat: Seat, now: u64) {
        let link =
            |seat: usize| self.seats[seat].as_ref().and_then(|connection| connection.link.as_ref());
        match link(seat.into()) {
            Some(NewLink::Shm(link)) => link.disarm(),
            Some(NewLink::Tcp(_)) => {
                let sockets = self
                    .hot_links
                    .iter()
                    .filter(|&seat| matches!(link(seat), Some(NewLink::Tcp(_))));
                if sockets.count() >= MAX_POLLED_SOCKETS {
                    self.wants_events = true;
                    self.hot_links.contest();
                    return;
                }
            }
            _ => return,
        }
        self.hot_links.touch(seat.into(), now);
    }

    /// Has a link that is not polled signal by fd; it is polled again if it has work already.
    pub(super) fn park_link(&mut self, seat: Seat, now: u64) {
        self.arm_link(seat);
        let link =
            self.seats[usize::from(seat)].as_ref().and_then(|connection| connection.link.as_ref());
        if matches!(link, Some(NewLink::Shm(link)) if link.is_ready()) {
            self.heat_link(seat, now);
        }
    }

    fn arm_link(&mut self, seat: Seat) {
        let Some(connection) = &mut self.seats[usize::from(seat)] else { return };
        let (socket, flags) = match &connection.link {
            Some(NewLink::Shm(link)) => {
                link.arm();
                (link.as_fd(), EventFlags::IN)
            }
            Some(NewLink::Tcp(link)) if link.is_blocked() => {
                (link.as_fd(), EventFlags::IN | EventFlags::OUT)
            }
            Some(NewLink::Tcp(link)) => (link.as_fd(), EventFlags::IN),
            _ => return,
        };
        if connection.watched.replace(flags) != Some(flags)
            && let Err(error) =
                self.poller.watch(socket, Source::Link(seat).token(self.place), flags)
        {
            self.end(seat, error);
        }
    }

    /// Asks everything that is polled to signal by fd. The caller takes one more turn.
    pub(in crate::reactor) fn arm(&mut self) {
        self.hot_rings.iter().for_each(|ring| self.rings[ring].reactor_sleeps.raise());
        for nth in (0..self.hot_links.iter().count()).rev() {
            self.hot_links.get(nth).inspect(|&seat| self.arm_link(seat as Seat));
        }
        self.nics.iter_mut().for_each(|nic| nic.arm());
        self.wants_buffers.raise();
    }

    pub(in crate::reactor) fn disarm(&mut self) {
        self.hot_rings.iter().for_each(|ring| self.rings[ring].reactor_sleeps.lower());
        for connection in self.hot_links.iter().filter_map(|seat| self.seats[seat].as_ref()) {
            if let Some(NewLink::Shm(link)) = &connection.link {
                link.disarm();
            }
        }
        self.wants_buffers.lower();
    }

    /// Parks the rings and links that have been quiet. Returns whether one turned out not to be.
    pub(in crate::reactor) fn park_quiet(&mut self, now: u64, reactor_has_slept: bool) -> bool {
        let mut is_busy = false;
        while let Some(ring) = self.hot_rings.pop_quiet(now) {
            self.rings[ring].reactor_sleeps.raise();
            if self.rings[ring].submissions.is_ready() {
                self.heat_ring(ring, now);
                is_busy = true;
            }
        }
        while let Some(seat) = self.hot_links.pop_quiet(now) {
            self.park_link(seat as Seat, now);
            is_busy |= self.hot_links.contains(seat);
        }
        // A socket that is watched makes its sender do the waking, even for a reactor that spins.
        for seat in self.hot_links.iter().filter(|_| !reactor_has_slept) {
            let Some(connection) = &mut self.seats[seat] else { continue };
            if let Some(NewLink::Tcp(link)) = &connection.link
                && connection.watched.take().is_some()
            {
                self.poller.remove(link);
            }
        }
        is_busy
    }
}
