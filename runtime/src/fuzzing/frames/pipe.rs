//! A link that is as narrow, and as late, as the contract of `Wire` allows.

use crate::error::{ErrorKind, Result};
use crate::fuzzing::dice::as_span;
use crate::memory::{MemoryId, Run, Span};
use crate::protocol::frame::FrameKind;
use crate::wire::{
    Access, HEAD, Head, MAX_FRAME, PIECE, PeerPool, Progress, Remote, Sink, Wire, copy_body,
};
use std::collections::VecDeque;
use std::sync::atomic::AtomicU64;

#[derive(Clone, Copy, Default, PartialEq)]
pub(in crate::fuzzing) enum Style {
    /// As tcp: a large body is read only as it is delivered.
    #[default]
    Stream,
    /// As shm: the peer copies on the spot.
    Shared,
    /// As verbs: reads, writes and withdrawals finish later.
    Nic,
}

pub(super) enum Item {
    Frame(Vec<u64>),
    Body(Head, Span),
}

enum Work {
    Read(Remote, Span),
    Write(Span, Remote),
    Withdrawal(Remote),
}

/// What one side has handed to the link.
#[derive(Default)]
pub(in crate::fuzzing) struct Pipe {
    style: Style,
    /// The most items, offers and pieces of work.
    room: usize,
    pub(super) items: VecDeque<Item>,
    pub(super) was_refused: bool,
    pub(super) is_closed: bool,
    reserved: Vec<u64>,
    offers: Vec<(u32, Span, Access)>,
    last_key: u32,
    work: VecDeque<(Work, u64)>,
}

impl Pipe {
    pub(in crate::fuzzing) fn new(style: Style, room: usize) -> Self {
        Self { style, room, ..Self::default() }
    }

    /// Delivers a frame, or at most `most` bytes of a body.
    pub(super) fn deliver(
        &mut self,
        sink: &mut impl Sink,
        peer: Option<&PeerPool>,
        most: usize,
    ) -> Result<()> {
        match self.items.pop_front() {
            Some(Item::Frame(mut words)) => {
                as_span(&mut words, |all| sink.frames(all.into(), peer))
            }
            Some(Item::Body(head, body)) => {
                let target = sink.body_target(head, body.len())?;
                let bytes = body.take(most.min(target.map_or(most, Span::len)));
                if let Some(target) = target {
                    target.copy_from(bytes);
                }
                if bytes.len() < body.len() {
                    self.items.push_front(Item::Body(head, body.skip(bytes.len())));
                }
                sink.body_landed(head, bytes.len())
            }
            None => Ok(()),
        }
    }

    /// This side's pool, as its peer sees it while the next frame arrives.
    pub(super) fn lend_pool(&self, bytes: Span) -> Option<PeerPool> {
        static WORDS: [AtomicU64; 2] = [AtomicU64::new(0), AtomicU64::new(1)];
        // SAFETY: a static atomic.
        let closed = unsafe {
            Span::new(WORDS[usize::from(self.is_closed)].as_ptr().cast(), 8, Span::PRIVATE)
        };
        (self.style == Style::Shared).then_some(PeerPool { bytes, closed })
    }

    /// The link touches none of this side's memory any more.
    pub(super) fn close(&mut self) {
        let is_whole = |item: &Item| matches!(item, Item::Frame(..));
        self.items.truncate(self.items.iter().take_while(|item| is_whole(item)).count());
        (self.offers, self.work, self.is_closed) = (Vec::new(), VecDeque::new(), true);
    }

    fn reach(&self, remote: Remote, writes: bool) -> Result<Span> {
        let offer = self.offers.iter().find(|(key, _, access)| {
            *key == remote.key && if writes { access.write } else { access.read }
        });
        let span =
            offer.and_then(|offer| offer.1.get(remote.address as usize, remote.len as usize));
        span.ok_or(if self.is_closed { ErrorKind::PeerLost } else { ErrorKind::Protocol }.into())
    }

    fn has_room(&mut self, taken: usize) -> bool {
        self.was_refused |= taken >= self.room;
        taken < self.room
    }
}

/// One side's pipe, and its peer's.
pub(in crate::fuzzing) struct End<'a>(pub &'a mut Pipe, pub &'a Pipe);

impl End<'_> {
    /// Does the oldest pending work, and returns its tag.
    pub(super) fn work(&mut self) -> Option<Result<u64>> {
        let (work, tag) = self.0.work.pop_front()?;
        Some(self.perform(work).map(|()| tag))
    }

    fn perform(&mut self, work: Work) -> Result<()> {
        match work {
            Work::Read(from, into) => into.copy_from(self.1.reach(from, false)?),
            Work::Write(from, into) => self.1.reach(into, true)?.copy_from(from),
            Work::Withdrawal(offer) => {
                let place = self.0.offers.iter().position(|made| made.0 == offer.key);
                self.0.offers.remove(place.expect("an offer is withdrawn once"));
            }
        }
        Ok(())
    }

    fn start(&mut self, work: Work, tag: u64) -> Result<Progress> {
        if self.0.style != Style::Nic {
            return self.perform(work).map(|()| Progress::Done);
        }
        if !matches!(work, Work::Withdrawal(_)) && !self.0.has_room(self.0.work.len()) {
            return Ok(Progress::Full);
        }
        self.0.work.push_back((work, tag));
        Ok(Progress::Pending)
    }
}

impl Wire for End<'_> {
    fn reserve(&mut self, len: usize) -> Option<Run> {
        assert!((HEAD..=MAX_FRAME).contains(&len) && len.is_multiple_of(8));
        self.0.has_room(self.0.items.len()).then(|| {
            self.0.reserved = vec![0; len / 8];
            // SAFETY: the vector is left alone until the reservation is committed or lapses.
            unsafe { Span::new(self.0.reserved.as_mut_ptr().cast(), len, Span::PRIVATE) }.into()
        })
    }

    fn commit(&mut self, len: usize) {
        assert!(len / 8 <= self.0.reserved.len(), "more than was reserved");
        self.0.reserved.truncate(len / 8);
        self.0.items.push_back(Item::Frame(std::mem::take(&mut self.0.reserved)));
    }

    fn send_body(&mut self, head: Head, body: Span) -> usize {
        if self.0.items.iter().any(|item| matches!(item, Item::Body(..))) {
            self.0.was_refused = true;
            return 0;
        }
        if self.0.style != Style::Stream || body.len() <= MAX_FRAME {
            return copy_body(self, head, body);
        }
        self.0.items.push_back(Item::Body(head, body));
        body.len()
    }

    fn abandon_body(&mut self) {
        static ZEROS: [u8; PIECE] = [0; PIECE];
        for item in &mut self.0.items {
            if let Item::Body(_, body) = item {
                // SAFETY: a static, which is only ever read.
                *body = unsafe { Span::new(ZEROS.as_ptr().cast_mut(), body.len(), Span::PRIVATE) };
            }
        }
    }

    fn has_peer_pool(&self) -> bool {
        self.0.style == Style::Shared
    }

    fn offer(&mut self, span: Span, access: Access) -> Option<Remote> {
        assert_ne!(span.len(), 0);
        if self.0.style == Style::Stream || self.0.offers.len() > self.0.room {
            return None;
        }
        // A bind takes the place of a frame, which may then find no room.
        if self.0.style == Style::Nic && self.0.last_key % 4 == 3 {
            let ping = vec![(FrameKind::Ping as u64) << 32 | HEAD as u64, 0];
            self.0.items.push_back(Item::Frame(ping));
        }
        self.0.last_key += 1;
        self.0.offers.push((self.0.last_key, span, access));
        Some(Remote { address: 0, key: self.0.last_key, len: span.len() as u32 })
    }

    fn withdraw(&mut self, offer: Remote, tag: u64) -> Progress {
        self.start(Work::Withdrawal(offer), tag).expect("a withdrawal cannot fail")
    }

    fn can_read_into(&mut self, _: MemoryId) -> bool {
        self.0.style != Style::Stream
    }

    fn can_write_from(&mut self, _: MemoryId) -> bool {
        self.0.style == Style::Nic
    }

    fn max_piece(&mut self) -> usize {
        16 << 10
    }

    fn read(&mut self, from: Remote, into: Span, tag: u64) -> Result<Progress> {
        assert_eq!(from.len as usize, into.len());
        self.start(Work::Read(from, into), tag)
    }

    fn write(&mut self, from: Span, into: Remote, tag: u64) -> Result<Progress> {
        assert_eq!(from.len(), into.len as usize);
        self.start(Work::Write(from, into), tag)
    }
}
