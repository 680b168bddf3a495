//! One connection's state, from its handshake to its end. Each event has a file of its own.

mod arrive;
mod cancel;
mod deliver;
mod express;
mod inbox;
mod lifecycle;
mod notes;
mod one_sided;
mod pull;
mod send;
mod serve;

pub(crate) use arrive::Arrivals;
pub(super) use inbox::Inbox;

use super::Seat;
use super::frame::{self, FrameKind, Terms};
use super::ledger::Ledger;
use super::list::List;
use super::ops::{OpIndex, Queue};
use super::regions::Exposures;
use crate::error::{ErrorKind, Result};
use crate::layout::Header;
use crate::memory::Span;
use crate::stats::Traffic;
use crate::wire::{PIECE, Wire};
use notes::Notes;
use one_sided::Grant;
use pull::Asked;
use serve::Pull;
use std::collections::VecDeque;
use zerocopy::IntoBytes;

/// Messages that may wait for an `Answer`, and replies for a `Taken`. This bounds the notes that
/// the other side has to keep, and the memory windows of one connection.
const MAX_UNANSWERED: usize = 32;
/// Pieces that may be asked for and not have landed.
const MAX_PULLS: usize = 16;
/// The bytes of those pieces: enough to keep a link busy, and the most that a small message
/// finds in front of it.
const PULL_WINDOW: usize = 4 * PIECE;
/// Below this window, credits go back only with other frames or on request, so that a call at
/// depth 1 costs no frame of its own.
const EAGER_CREDIT_WINDOW: u32 = 8;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum State {
    /// This side dialled: `Hello` goes out, and an `Accept` or `Reject` is awaited.
    Greeting,
    AwaitingHello,
    /// The application has to accept or reject.
    Incoming,
    Open,
    /// Finishing what is under way.
    Closing,
    /// The last frame is said, and the peer is to hang up.
    Parting,
    Ended,
}

/// The meanings of the tags on a link's pending work.
#[derive(Clone, Copy)]
enum Work {
    Read = 0,
    Write = 1,
    Withdrawal = 2,
}

impl Work {
    fn tag(self, index: u32, len: usize) -> u64 {
        (self as u64) << 62 | (len as u64) << 32 | u64::from(index)
    }
}

pub(crate) struct Session {
    pub state: State,
    seat: Seat,
    handle: u64,
    /// Goes into request tokens, so that they die with the session.
    pub number: u64,
    /// The receive of this connection alone.
    pub receiver: Option<OpIndex>,
    /// Whether the application has heard that the connection is open.
    pub may_deliver: bool,
    /// The header of the peer's `Hello`, `Accept` or `Reject`.
    pub greeting: Header,
    pub traffic: Traffic,
    /// The lower limits of the two, and the peer's keepalive.
    terms: Terms,
    /// The handshake frame that waits for room on the link, with its id and header.
    handshake: Option<(FrameKind, u64, Header)>,

    /// It is open, and nothing is queued, arriving or owed. Every way in but the express path
    /// clears this, and [`Self::advance`] works it out afresh.
    is_calm: bool,
    queues: [List; 5],
    notes: Notes,
    credits: u32,
    has_asked_for_credit: bool,
    /// How many more credits the peer has asked for.
    peer_wants: u32,
    /// Calls and reads that have a receive buffer set aside.
    calls: usize,
    /// Requests, then replies.
    unanswered: [usize; 2],

    /// Calls and messages, whole or not, that the application has not had, in order.
    parked: List,
    /// Announced requests, then replies, that wait for room.
    unplaced: [List; 2],
    pulling: List,
    asked: VecDeque<Asked>,
    /// Bytes asked for or being read, and bytes being written.
    pulling_bytes: usize,
    writing_bytes: usize,

    pulls: VecDeque<Pull>,
    /// Whose bytes the link may still be reading.
    last_served: Option<OpIndex>,
    exposures: Exposures,
    grants: Box<[Grant]>,
    /// Whether a revoked grant may be ready to confirm.
    has_revoked_grants: bool,

    liveness: lifecycle::Liveness,
}

impl Session {
    /// `hello` is the header to greet with, if this side dialled.
    pub(crate) fn new(ledger: &mut Ledger, handle: u64, hello: Option<Header>) -> Result<Self> {
        if !ledger.room.open(handle as Seat) {
            let detail = "every small receive buffer is held; drop some, or raise `small_buffers`";
            return Err(crate::Error::new(ErrorKind::Exhausted, detail));
        }
        Ok(Self {
            state: if hello.is_some() { State::Greeting } else { State::AwaitingHello },
            seat: handle as Seat,
            handle,
            number: ledger.next_serial().wrapping_mul(0xd134_2543_de82_ef95),
            receiver: None,
            may_deliver: false,
            greeting: Header::default(),
            traffic: Traffic::default(),
            terms: ledger.terms,
            handshake: hello.map(|header| (FrameKind::Hello, 0, header)),
            is_calm: false,
            queues: Default::default(),
            notes: Notes::new(),
            credits: 0,
            has_asked_for_credit: false,
            peer_wants: 0,
            calls: 0,
            unanswered: [0; 2],
            parked: List::default(),
            unplaced: Default::default(),
            pulling: List::default(),
            asked: VecDeque::with_capacity(MAX_PULLS),
            pulling_bytes: 0,
            writing_bytes: 0,
            pulls: VecDeque::with_capacity(MAX_PULLS),
            last_served: None,
            exposures: Exposures::new(ledger.terms.max_regions),
            grants: vec![Grant::default(); ledger.terms.max_regions].into(),
            has_revoked_grants: false,
            liveness: lifecycle::Liveness::default(),
        })
    }

    /// The heap that a session takes.
    pub(crate) fn footprint(max_regions: usize) -> usize {
        size_of::<Self>()
            + Notes::HEAP
            + MAX_PULLS * (size_of::<Asked>() + size_of::<Pull>())
            + max_regions * (size_of::<Grant>() + size_of::<OpIndex>())
    }

    pub(crate) fn max_message(&self) -> usize {
        self.terms.max_message
    }

    /// Operations queued, messages parked, and the peer's credit window.
    pub(crate) fn depths(&self, ledger: &Ledger) -> [u64; 3] {
        let queued = self.queues.iter().map(|queue| queue.len).sum();
        [queued, self.parked.len, ledger.room.window(self.seat)].map(u64::from)
    }

    /// Whether [`Self::advance`] has nothing to do.
    #[inline(always)]
    pub(crate) fn is_quiet(&self, ledger: &mut Ledger) -> bool {
        self.is_calm && !ledger.room.contended && !self.credits_are_due(ledger)
    }

    fn has_nothing_to_do(&self) -> bool {
        let queued = self.queues.iter().fold(0, |any, queue| any | queue.len);
        let inbound =
            self.parked.len | self.pulling.len | self.unplaced[0].len | self.unplaced[1].len;
        let chores = self.has_revoked_grants | self.liveness.has_chores;
        (queued | inbound | self.peer_wants | u32::from(chores)) == 0
            && self.state == State::Open
            && self.notes.is_empty()
            && self.pulls.is_empty()
            && self.may_deliver
    }

    #[inline(always)]
    fn credits_are_due(&self, ledger: &mut Ledger) -> bool {
        let account = ledger.room.account(self.seat);
        account.window >= EAGER_CREDIT_WINDOW && 2 * account.to_return >= account.window
    }

    /// Delivers, pulls and sends what can be, most urgent first. The work is bounded; if some is
    /// left that waits for nothing, the connection is made due again.
    #[inline(never)]
    pub(crate) fn advance(&mut self, ledger: &mut Ledger, wire: &mut impl Wire) -> Result<()> {
        while let Some(index) = self.queues[Queue::TakeBack as usize].front() {
            self.take_back(ledger, wire, index);
        }
        if !matches!(self.state, State::Open | State::Closing) {
            self.send_handshake(ledger, wire);
            return Ok(());
        }
        ledger.room.share_out(self.seat);
        self.send_queue(ledger, wire, Queue::Control)?;
        self.send_queue(ledger, wire, Queue::Replies)?;
        self.send_queue(ledger, wire, Queue::Requests)?;
        self.send_queue(ledger, wire, Queue::OneSided)?;
        self.pull(ledger, wire)?;
        self.deliver(ledger)?;
        self.send_notes(ledger, wire);
        self.confirm_revokes(ledger, wire);
        self.send_credits(ledger, wire);
        self.do_chores(ledger, wire);
        self.serve(ledger, wire)?;
        self.part_if_finished(ledger, wire);
        if self.queues[Queue::TakeBack as usize].len != 0 {
            ledger.due.push(self.seat);
        }
        self.is_calm = self.has_nothing_to_do();
        Ok(())
    }

    /// The link has finished a read, write or withdrawal.
    pub(crate) fn finished(&mut self, ledger: &mut Ledger, tag: u64) -> Result<()> {
        self.is_calm = false;
        let (index, len) = (tag as u32, (tag << 2 >> 34) as usize);
        match tag >> 62 {
            kind if kind == Work::Read as u64 => return self.read_finished(ledger, index, len),
            kind if kind == Work::Write as u64 => self.write_finished(ledger, index, len),
            _ => ledger.ops.unhold(index),
        }
        Ok(())
    }

    /// Starts a frame, which carries the credits that are owed, and returns its body. The caller
    /// fills that and commits.
    fn begin_frame(
        &mut self,
        ledger: &mut Ledger,
        frame: Span,
        kind: u8,
        id: u64,
        header: &Header,
    ) -> Span {
        frame::write(
            frame,
            frame::head(kind, header.len as u8, self.take_credits(ledger), id),
            header,
        )
    }

    /// The credits for a frame that is certain to be sent.
    #[inline(always)]
    fn take_credits(&mut self, ledger: &mut Ledger) -> u16 {
        let account = ledger.room.account(self.seat);
        let credits = std::mem::take(&mut account.to_return);
        account.granted += credits;
        self.liveness.has_spoken = true;
        credits as u16
    }

    /// Returns whether there was room.
    fn send_words(
        &mut self,
        ledger: &mut Ledger,
        wire: &mut impl Wire,
        kind: FrameKind,
        id: u64,
        words: &[u64],
    ) -> bool {
        self.send_frame(ledger, wire, (kind, id, Header::default()), words)
    }

    fn send_frame(
        &mut self,
        ledger: &mut Ledger,
        wire: &mut impl Wire,
        (kind, id, header): (FrameKind, u64, Header),
        words: &[u64],
    ) -> bool {
        let len = frame::frame_len(&header, size_of_val(words));
        let Some(frame) = wire.reserve(len) else { return false };
        self.begin_frame(ledger, frame, kind as u8, id, &header).write(0, words.as_bytes());
        wire.commit(len);
        true
    }

    fn send_credits(&mut self, ledger: &mut Ledger, wire: &mut impl Wire) {
        if self.peer_wants != 0 {
            // More credit would only pile up behind an application that is not receiving.
            let is_backed_up =
                self.parked.front().is_some_and(|first| ledger.inbox[first].is_whole());
            let wanted = if is_backed_up { 0 } else { self.peer_wants };
            if ledger.room.lend(self.seat, wanted) {
                ledger.waiting_to_lend.push(self.seat);
            }
        }
        let is_wanted = self.peer_wants != 0 && ledger.room.account(self.seat).to_return != 0;
        if (is_wanted || self.credits_are_due(ledger))
            && self.send_words(ledger, wire, FrameKind::Ping, 0, &[])
        {
            self.peer_wants = 0;
        }
        let backlog = self.queues[Queue::Requests as usize].len;
        if backlog != 0 && self.credits == 0 && !self.has_asked_for_credit {
            self.has_asked_for_credit =
                self.send_words(ledger, wire, FrameKind::WantCredit, backlog.into(), &[]);
            self.traffic.credit_stalls += u64::from(self.has_asked_for_credit);
        }
    }

    fn enqueue(&mut self, ledger: &mut Ledger, index: OpIndex, queue: Queue) {
        ledger.ops[index].queue = Some(queue);
        self.queues[queue as usize].push(&mut ledger.ops.links, index);
    }

    #[inline(always)]
    fn dequeue(&mut self, ledger: &mut Ledger, index: OpIndex) {
        if let Some(queue) = ledger.ops[index].queue.take() {
            self.queues[queue as usize].remove(&mut ledger.ops.links, index);
        }
    }

    /// This connection's operation with that id; the peer chose the number.
    #[inline(always)]
    fn own_op(&self, ledger: &Ledger, id: u64) -> Option<OpIndex> {
        ledger.ops.find(id).filter(|&index| ledger.ops[index].connection == self.handle)
    }
}
