//! Which path carries what, and which are given up.

use super::frame::{self, Kind};
use super::join::{Claim, Handshake, Opening, Refusal, Ticket};
use super::meter::PROBE;
use super::offers::Offers;
use super::path::{Path, Stage};
use super::reads::Reads;
use super::requester::READ;
use super::responder::Responder;
use super::send_window::{SendWindow, WINDOW};
use crate::config::Config;
use crate::error::{Error, ErrorKind, Result};
use crate::info::PathCounters;
use crate::memory::{MemoryId, Run, Span};
use crate::sys::{Clock, nanos};
use crate::wire::{Access, MAX_SMALL, Progress, Remote, Wire};

/// A path that is idle is heard from in every second tick.
const TICKS_OF_TRUST: u32 = 2;
/// Up to this, a copy into the send window costs less than the round trip of asking for a slice.
const LONGEST_UNSTRIPED: usize = 32 << 10;
/// The most nanoseconds of slices that a path is given. The peer may have the default `grace`.
const HORIZON: u64 = 1_250_000_000;

pub(crate) struct Session {
    pub(super) paths: Box<[Path]>,
    /// `None` until the dialler is welcomed.
    pub(super) ticket: Option<Ticket>,
    pub(super) window: SendWindow,
    /// The path of the protocol's frames, and its attempt.
    carrier: Option<(usize, u32)>,
    /// How far the peer's frames have come, and how far it knows that they have.
    pub(super) delivered: u64,
    pub(super) ack_sent: Option<u64>,
    offers: Offers,
    pub(super) reads: Reads,
    /// Whether the peer has ended the session.
    pub has_peer_left: bool,
    /// Bulk bytes that have come in frames, that have come by the NIC, and that have gone.
    pub fragment_bytes: u64,
    pub direct_bytes: u64,
    served_bytes: u64,
    /// The bulk bytes that had come by the last tick, and for how long reads have waited without any more.
    landed: u64,
    stuck_for: u64,
    /// Ticks since any path was heard.
    quiet_ticks: u32,
    /// In nanoseconds.
    path_timeout: u64,
    handshake_timeout: u64,
    grace: u64,
    pub(super) clock: Clock,
}

impl Session {
    /// The heap that one takes.
    pub(crate) const fn footprint(paths: usize, max_regions: usize) -> usize {
        let an_offer = Offers::BYTES_EACH + paths * Responder::BYTES_AN_OFFER;
        let own = size_of::<Self>() + SendWindow::HEAP + Reads::HEAP;
        own + paths * Path::HEAP + Offers::count(max_regions) * an_offer
    }

    fn new(config: &Config, clock: &Clock, opening: Opening) -> Self {
        let offers = Offers::count(config.max_regions);
        let path = |number| Path::new(number, opening.standbys >> number & 1 == 1, offers);
        Self {
            paths: (0..opening.count).map(path).collect(),
            ticket: None,
            window: SendWindow::new(),
            carrier: None,
            delivered: 0,
            ack_sent: Some(0),
            offers: Offers::new(offers),
            reads: Reads::new(),
            has_peer_left: false,
            fragment_bytes: 0,
            direct_bytes: 0,
            served_bytes: 0,
            landed: 0,
            stuck_for: 0,
            quiet_ticks: 0,
            path_timeout: nanos(config.effective_path_timeout()),
            handshake_timeout: nanos(config.handshake_timeout),
            grace: nanos(config.grace),
            clock: clock.clone(),
        }
    }

    /// The dialler's end, whose first path has a link.
    pub(crate) fn open(config: &Config, clock: &Clock, opening: Opening) -> Self {
        let mut session = Self::new(config, clock, opening);
        session.paths[opening.first].start(Handshake::open(opening));
        session
    }

    /// The listener's end. Further paths will name the connection's `index`, and be dealt by `affinity`.
    pub(crate) fn welcome(
        config: &Config,
        clock: &Clock,
        opening: Opening,
        (index, affinity): (u16, u8),
    ) -> Result<Self> {
        let mut session = Self::new(config, clock, opening);
        let ticket = session.ticket.insert(Ticket::issue(index, affinity)?);
        session.paths[opening.first].start(Handshake::welcome(ticket));
        Ok(session)
    }

    /// For the link's handshake of a further path.
    pub(crate) fn affinity(&self) -> u8 {
        self.ticket.as_ref().map_or(0, |ticket| ticket.affinity)
    }

    /// At the dialler, a path that was down has a link.
    pub(crate) fn join(&mut self, number: usize) -> Result<()> {
        let (ticket, path) = (self.ticket.as_ref(), &mut self.paths[number]);
        path.attempt += 1;
        path.start(Handshake::claim(ticket.ok_or(ErrorKind::PeerLost)?, number, path.attempt)?);
        Ok(())
    }

    /// At the listener: whether the claim is good. It then shows that the dialler has given the
    /// path's last link up, which so is given up here.
    pub(crate) fn hear_claim(&mut self, claim: Claim) -> bool {
        let is_proved = self.ticket.as_ref().is_some_and(|ticket| claim.is_good(ticket));
        let path = self.paths.get_mut(claim.path());
        let path = path.filter(|path| is_proved && claim.attempt() > path.attempt);
        path.map(|path| path.give_up(given_up_by_peer())).is_some()
    }

    /// For a good claim. If it succeeds, the claim's link is that path's.
    pub(crate) fn admit(&mut self, claim: Claim) -> Result<(), Refusal> {
        let path = &mut self.paths[claim.path()];
        let ticket = self.ticket.as_ref().filter(|_| path.stage == Stage::Down);
        let challenge = ticket.and_then(|ticket| Handshake::challenge(ticket, claim).ok());
        path.start(challenge.ok_or(Refusal::Busy)?);
        path.attempt = claim.attempt();
        Ok(())
    }

    pub(crate) fn is_up(&self, path: usize) -> bool {
        self.paths[path].stage == Stage::Up
    }

    /// Whether its loss would say why the session never opened.
    pub(crate) fn is_opening(&self, path: usize) -> bool {
        self.paths[path].handshake.is_opening()
    }

    pub(crate) fn is_standby(&self, path: usize) -> bool {
        self.paths[path].is_standby
    }

    /// Whether any path is up, or about to be.
    pub(crate) fn is_alive(&self) -> bool {
        self.paths.iter().any(Path::is_live)
    }

    pub(crate) fn counters(&self, path: usize) -> PathCounters {
        let Path { counters, requester, .. } = &self.paths[path];
        PathCounters { receive_rate: requester.meter.bytes_per_second(), ..*counters }
    }

    /// Changes whenever bulk passes.
    pub(crate) fn activity(&self) -> u64 {
        self.fragment_bytes + self.served_bytes
    }

    /// The peer's reactor spoke to the link.
    pub(crate) fn hear_from_link(&mut self, path: usize) {
        self.paths[path].has_heard = true;
    }

    pub(crate) fn give_up(&mut self, path: usize, why: Error) {
        self.paths[path].give_up(why);
    }

    /// A path that was given up, and why. Its link has to be closed, and [`Self::fenced`] has to follow.
    pub(crate) fn take_failure(&mut self) -> Option<(usize, Error)> {
        let mut paths = self.paths.iter_mut().enumerate();
        paths.find_map(|(number, path)| Some((number, path.failure.take()?)))
    }

    /// The link of a path that was given up touches no memory any more. Only now may the buffers that it
    /// could reach be filled by another path, or be handed back.
    pub(crate) fn fenced(&mut self, number: usize) {
        let path = &mut self.paths[number];
        path.requester.fenced(&mut self.reads);
        path.responder.clear();
        self.offers.fenced(number);
        (path.stage, path.counters.send_rate) = (Stage::Down, 0);
    }

    /// A path's link has finished a READ, or let go of an offer.
    pub(crate) fn on_finished(&mut self, number: usize, tag: u64) {
        if tag & READ == 0 {
            return self.offers.unhold(tag as u32, number);
        }
        let path = &mut self.paths[number];
        let len = path.requester.on_read(tag, &mut self.reads, || self.clock.now()) as u64;
        path.counters.bytes_received += len;
        self.direct_bytes += len;
    }

    /// The tag of a read or withdrawal of the protocol's that is over.
    pub(crate) fn pop_finished(&mut self) -> Option<u64> {
        self.reads.finished.pop_front().or_else(|| self.offers.finished.pop())
    }

    /// Whether the reactor has anything to take.
    pub(crate) fn has_output(&self) -> bool {
        !self.reads.finished.is_empty()
            || !self.offers.finished.is_empty()
            || self.paths.iter().any(|path| path.failure.is_some())
    }

    /// A bit for each path that may carry something.
    fn usable(&self) -> u32 {
        let up = |standbys: bool| {
            let paths = self.paths.iter().rev();
            let is_usable = |path: &Path| path.stage == Stage::Up && path.is_standby == standbys;
            paths.fold(0_u32, |bits, path| bits << 1 | u32::from(is_usable(path)))
        };
        Some(up(false)).filter(|&bits| bits != 0).unwrap_or_else(|| up(true))
    }

    /// Decides what each path is to do. [`Self::send`] has to follow for each.
    pub(crate) fn plan(&mut self) {
        let usable = self.usable();
        let first = usable.trailing_zeros() as usize;
        let carrier = self.paths.get(first).map(|path| (first, path.attempt));
        if std::mem::replace(&mut self.carrier, carrier) != carrier {
            self.window.rewind();
            self.ack_sent = None;
        }
        if self.reads.has_waiting() {
            // With more, a steady path would count as a laggard as soon as a quicker one is back.
            let horizon = (self.grace / 8).min(HORIZON).min(self.path_timeout / 2);
            self.reads.deal(&mut self.paths, usable, self.clock.now(), horizon);
        }
    }

    /// Hands a path's link what is due on it. Returns whether more is, that waits for nothing. An
    /// error ends the session.
    pub(crate) fn send(&mut self, number: usize, link: &mut dyn Wire) -> Result<bool> {
        let path = &mut self.paths[number];
        if !(path.is_live() && path.handshake.send(link) && path.stage == Stage::Up) {
            return Ok(false);
        }
        // Binds and READs come first, since some devices post none behind a packet.
        let posted = path.responder.tend_windows(link, &mut self.offers);
        if let Err(error) = posted.and_then(|()| path.requester.read(link)) {
            path.give_up(error);
            return Ok(false);
        }
        path.has_spoken |= path.requester.ask(link);
        path.keep_alive(link, self.delivered);
        let is_carrier = self.carrier.is_some_and(|(carrier, _)| carrier == number);
        let may_frame = is_carrier && !path.responder.has_turn();
        if is_carrier {
            self.acknowledge(link);
        }
        let framed = if may_frame { self.window.send(link)? } else { 0 };
        let path = &mut self.paths[number];
        let served = path.responder.serve(link, &mut self.offers, framed);
        let (served, has_more) = served.map_err(|error| path.give_up(error)).unwrap_or_default();
        path.counters.bytes_sent += (framed + served) as u64;
        path.has_spoken |= framed + served != 0;
        self.served_bytes += served as u64;
        Ok(has_more)
    }

    /// Tells the peer of the paths that were lost, and of how far its frames have come.
    fn acknowledge(&mut self, link: &mut dyn Wire) {
        for (number, path) in (0..).zip(&mut self.paths) {
            let id = |attempt: u32| u64::from(attempt) << 32 | number;
            path.untold.take_if(|attempt| frame::send(link, Kind::Lost, id(*attempt), &[]));
        }
        // An acknowledgement rides along, and goes alone only before the peer runs out of window.
        let least = if self.window.has_unsent() { 1 } else { WINDOW as u64 / 4 };
        let is_due = self.ack_sent.is_none_or(|known| self.delivered - known >= least);
        if is_due && frame::send(link, Kind::Ack, self.delivered, &[]) {
            self.ack_sent = Some(self.delivered);
        }
    }

    /// For when nothing drives the session any more: hands the link what it has room for of the protocol's
    /// frames. Returns whether some are left for it.
    pub(crate) fn send_rest(&mut self, number: usize, link: &mut dyn Wire) -> bool {
        self.carrier.is_some_and(|(carrier, _)| carrier == number)
            && self.window.send(link).is_ok()
            && self.window.has_unsent()
    }

    /// Best effort, before a link is closed with the session.
    pub(crate) fn say_bye(&mut self, number: usize, link: &mut dyn Wire) {
        let path = &mut self.paths[number];
        if path.stage == Stage::Up && path.handshake.send(link) {
            frame::send(link, Kind::Bye, 0, &[]);
        }
    }

    /// Whether any path has been heard since the last tick.
    pub(crate) fn has_heard(&self) -> bool {
        self.paths.iter().any(|path| path.stage == Stage::Up && path.has_heard)
    }

    /// `elapsed` is the time since the last tick. The peer may be silent for `keepalive`. Returns
    /// whether there is something to do.
    pub(crate) fn tick(&mut self, elapsed: u64, keepalive: u64) -> Result<bool> {
        self.quiet_ticks = if self.has_heard() { 0 } else { self.quiet_ticks.saturating_add(1) };
        // If all are silent, the peer may just be paused. That is for the keepalive to judge.
        let blame = if self.quiet_ticks < TICKS_OF_TRUST { elapsed } else { 0 };
        for path in self.paths.iter_mut().filter(|path| path.is_live()) {
            let (blame, most, detail) = match path.stage {
                Stage::Up => (blame, self.path_timeout, SILENT),
                _ => (elapsed, self.handshake_timeout, UNANSWERED),
            };
            if path.tick(blame) > most {
                path.give_up(Error::new(ErrorKind::PeerLost, detail));
            }
        }
        self.give_up_laggards(blame);
        let landed = self.fragment_bytes + self.direct_bytes;
        let is_stuck = landed == self.landed && !self.reads.is_empty();
        (self.landed, self.stuck_for) =
            (landed, if is_stuck { self.stuck_for + elapsed } else { 0 });
        if self.stuck_for > self.grace.max(keepalive) {
            let detail = "the peer stopped sending a message; connect again, or raise `grace`";
            return Err(Error::new(ErrorKind::PeerLost, detail));
        }
        Ok(self.paths.iter().any(|path| path.owed.is_some() || path.failure.is_some()))
    }

    /// A path that has turned slow keeps the slices that it was given before, and the reads that wait
    /// for them leave the others no work. Only a fence takes a slice back.
    fn give_up_laggards(&mut self, blame: u64) {
        let (usable, now) = (self.usable(), self.clock.now());
        let soon_done = |must_be_heard: bool| {
            let paths = (0..).zip(&self.paths).filter(|(number, _)| usable >> number & 1 == 1);
            let paths = paths.filter(|(_, path)| !must_be_heard || path.silence == 0);
            let meters = paths.map(|(_, path)| path.requester.meter);
            let idle = meters.filter(|meter| meter.backlog == 0).filter_map(|meter| meter.rate());
            idle.fold(0.0, f64::max) * self.path_timeout as f64 / 4.0
        };
        // An idle path may be so because it is cut.
        let (soon_done, surely_done) = (soon_done(false), soon_done(true));
        for path in self.paths.iter_mut().filter(|path| path.stage == Stage::Up) {
            let (backlog, age) = (path.requester.meter.backlog, path.requester.age(now));
            let lags = backlog > PROBE && (backlog as f64) < soon_done;
            path.lag = if lags { age.min(path.lag + blame) } else { 0 };
            if path.lag > self.path_timeout && (backlog as f64) < surely_done {
                path.give_up(Error::new(ErrorKind::PeerLost, SLOW));
            }
        }
    }
}

const SLOW: &str = "it slowed down so much that it held the others up; check its cable and load";
const SILENT: &str = "it was silent while another path was not; check its cable, or at both ends raise \
    `path_timeout`, and `grace` to four times that";
const UNANSWERED: &str = "its handshake timed out; check the peer, or raise `handshake_timeout`";

pub(super) fn given_up_by_peer() -> Error {
    Error::new(ErrorKind::PeerLost, "the peer gave the path up; see its log")
}

/// The reactor gives the protocol another turn after whatever can make room here.
impl Wire for Session {
    fn reserve(&mut self, len: usize) -> Option<Run> {
        self.window.reserve(len).map(Run::from)
    }

    fn commit(&mut self, len: usize) {
        self.window.commit(len);
    }

    /// While the carrier is busy, even a short body is offered, so that the other paths share the load.
    fn prefers_frames(&self, len: usize) -> bool {
        len <= LONGEST_UNSTRIPED && self.window.unacknowledged() <= MAX_SMALL
    }

    fn offer(&mut self, span: Span, access: Access) -> Option<Remote> {
        access.read.then(|| self.offers.insert(span, false))?
    }

    fn offer_region(&mut self, span: Span, access: Access) -> Option<Remote> {
        access.read.then(|| self.offers.insert(span, true))?
    }

    fn withdraw(&mut self, offer: Remote, tag: u64) -> Progress {
        self.paths.iter_mut().for_each(|path| path.responder.on_withdrawn(offer.key));
        self.offers.withdraw(offer.key, tag)
    }

    fn can_read_into(&mut self, _: MemoryId) -> bool {
        true
    }

    fn read(&mut self, from: Remote, into: Span, tag: u64) -> Result<Progress> {
        Ok(self.reads.start(from, into, tag))
    }

    fn abandon_reads(&mut self, is_unwanted: &dyn Fn(u64) -> bool) {
        self.reads.abandon(is_unwanted);
    }
}
