//! Frames: a 16-byte head, a header padded to whole words, and a body. Everything is
//! little-endian. docs/formats.md lists each kind's id and body.

use crate::error::{Error, ErrorKind, Result};
use crate::layout::HeaderView;
use crate::memory::{Run, Span};
use crate::wire::{HEAD, Head, MAX_SMALL, PIECE, PeerPool, Remote, TIMEOUT_LEN, whole_words};
use zerocopy::IntoBytes;

const _: () = assert!(cfg!(target_endian = "little"), "words go on the wire as they are in memory");

/// Set in a message's kind when its body is an [`Rts`] for the real one.
pub(super) const RENDEZVOUS: u8 = 0x80;
/// Set when its body is the place and length of the real one in the sender's pool.
pub(super) const BY_REFERENCE: u8 = 0x40;

/// Both: a request by rendezvous that is in a lane, and so spends no credit.
pub(super) const IN_LANE: u8 = RENDEZVOUS | BY_REFERENCE;

/// Set in a call's id if it has no buffer for its reply, whose body then has to go by rendezvous.
pub(super) const UNPROMISED: u64 = 1 << 28;

/// Set in an RTS's length if the next fragments are its body, as if that had been pulled first.
const PUSHED: u64 = 1 << 63;

/// The most parts that an RTS offers; a longer list travels as fragments.
pub(super) const MAX_OFFERS: usize = 8;

// The head's first word, above the length and the link's bytes. The header's length has 9 bits, and
// 2 more must be 0; they are read as one number, so one comparison checks both.
const KIND_SHIFT: u32 = 32;
const HEADER_SHIFT: u32 = 40;
const CREDITS_SHIFT: u32 = 51;
/// The first of those 2, in a call that says how long its caller waits.
pub(super) const HAS_TIMEOUT: u64 = 1 << 49;
/// The same, in what [`Frame::peek`] gives.
pub(super) const WITH_TIMEOUT: u32 = (HAS_TIMEOUT >> KIND_SHIFT) as u32;

numbered! {
    enum FrameKind {
        Hello = 1,
        Accept = 2,
        Reject = 3,
        Goodbye = 4,
        /// Carries only credits, and proof of life.
        Ping = 5,
        WantCredit = 6,
        ReturnCredit = 7,
        Cancel = 8,
        /// Ends a request that went by rendezvous, or that wants a status.
        Answer = 9,
        /// Ends a reply that went by rendezvous.
        Taken = 10,
        Pull = 11,
        PullRegion = 12,
        Fragment = 13,
        /// The rest of the oldest pull will not come.
        Skip = 14,
        Grant = 15,
        Revoke = 16,
        Revoked = 17,
        /// Counts the sends and replies by reference, and the recalls, that have been read.
        Copied = 18,
        /// Cancels a call or receipt by reference, whose answer would have freed its body.
        Recall = 19,
        /// Answers `WantCredit` where there is none to give.
        NoCredit = 20,
        /// Lets one-way messages below a level pass those that wait, or no longer.
        Jam = 21,
        Drain = 22,
        Drained = 23,
        /// Ends a call that gets no reply.
        Refuse = 24,
        /// Ends a call as the server's application wished.
        Fail = 25,
        /// Has bodies pushed from now on, or no longer.
        Invite = 26,
        Call = 32,
        Reply = 33,
        Send = 34,
        SendWithReceipt = 35,
        Write = 36,
        CompareSwap = 37,
        FetchAdd = 38,
        Flush = 39,
    }
}

impl FrameKind {
    /// Whether the peer sends an `Answer` even if the message is small.
    pub(super) fn is_always_answered(self) -> bool {
        self as u8 >= Self::SendWithReceipt as u8
    }

    #[inline]
    pub(super) fn ends_call(self) -> bool {
        matches!(self, Self::Reply | Self::Fail)
    }

    /// Whether the peer may have to keep it for a while.
    #[inline]
    pub(super) fn takes_credit(self, is_large: bool) -> bool {
        matches!(self, Self::Call | Self::Send | Self::SendWithReceipt)
            || (self == Self::Write && is_large)
    }

    /// Whether nothing but `Copied` would say that a body by reference has been read.
    pub(super) fn needs_copied(self) -> bool {
        matches!(self, Self::Reply | Self::Send)
    }
}

#[cold]
pub(super) fn violation(what: &str) -> Error {
    let detail =
        format!("the peer broke the protocol ({what}); check that it is a verbring program");
    Error::new(ErrorKind::Protocol, detail)
}

/// Without its length.
#[inline]
pub(super) fn head(code: u8, header_len: usize, credits: u32, id: u64) -> Head {
    let shape = u64::from(code) << KIND_SHIFT | (header_len as u64) << HEADER_SHIFT;
    [shape | u64::from(credits) << CREDITS_SHIFT, id]
}

/// Only a bare fragment may be read as a stream: its head is seen many times.
pub(super) fn check_streamed(streamed: Head) -> Result<()> {
    let is_bare = streamed[0] >> KIND_SHIFT == FrameKind::Fragment as u64;
    if is_bare { Ok(()) } else { Err(violation("an oversized frame")) }
}

/// A frame whose head has been copied out and checked.
#[derive(Clone, Copy)]
pub(super) struct Frame<'a> {
    /// The kind, with `RENDEZVOUS` or `BY_REFERENCE`.
    pub code: u8,
    pub credits: u64,
    pub id: u64,
    pub header: HeaderView<'a>,
    pub body: Span,
    /// When the caller gives up, by this side's clock; 0 for never.
    pub deadline: u64,
}

impl Frame<'_> {
    /// The first frame's code without `BY_REFERENCE`, and whether it has a body. A peer that
    /// rewrites the frame before it is taken garbles only its own message.
    #[inline(always)]
    pub(super) fn peek(frames: Span) -> Option<(u32, bool)> {
        let first = frames.get(0, HEAD)?.load::<u64>(0);
        let bare_len = HEAD + whole_words(usize::from((first >> HEADER_SHIFT) as u8));
        let code = (first >> KIND_SHIFT) as u8;
        Some((
            (first >> KIND_SHIFT) as u32 & (WITH_TIMEOUT | u32::from(!BY_REFERENCE)),
            usize::from(first as u16) != bare_len || code & BY_REFERENCE != 0,
        ))
    }

    /// The first frame's kind and lengths.
    #[inline(always)]
    pub(super) fn shape(frames: Span) -> Option<u64> {
        Some(frames.get(0, HEAD)?.load::<u64>(0) & (((1 << CREDITS_SHIFT) - 1) ^ 0xffff_0000))
    }

    /// Takes the first frame off a run of them, unless its lengths are impossible. One that has a
    /// timeout has to be told when it `arrived`.
    #[inline(always)]
    pub(super) fn take(run: &mut Run, max_header: usize, arrived: Option<u64>) -> Option<Self> {
        let frames = run.span();
        let head = frames.get(0, HEAD)?;
        let (first, id) = (head.load::<u64>(0), head.load::<u64>(8));
        let first = if arrived.is_some() { first & !HAS_TIMEOUT } else { first };
        let len = usize::from(first as u16);
        let header_len = (first >> HEADER_SHIFT) as usize % (1 << (CREDITS_SHIFT - HEADER_SHIFT));
        let (frame, rest) = frames.split(whole_words(len))?;
        let (header, body) = frame.get(0, len)?.split(HEAD + whole_words(header_len))?;
        let header = HeaderView::of(header.skip(HEAD), header_len, max_header)?;
        let (deadline, body) = match arrived {
            None => (0, body),
            Some(now) => {
                let (timeout, body) = body.split(TIMEOUT_LEN)?;
                (now.saturating_add(timeout.load(0)), body)
            }
        };
        let (code, credits) = ((first >> KIND_SHIFT) as u8, first >> CREDITS_SHIFT);
        (body.len() <= MAX_SMALL).then(|| {
            *run = rest.into();
            Self { code, credits, id, header, body, deadline }
        })
    }

    /// The start of the body. Anything after it is for later versions.
    #[inline(always)]
    pub(super) fn words<const N: usize>(&self) -> Result<[u64; N]> {
        let words = self.body.get(0, 8 * N).ok_or_else(|| violation("a short frame"))?;
        Ok(words.load(0))
    }

    /// A small message's body, in the frame or where it refers to.
    #[inline(always)]
    pub(super) fn small_body<'p>(&self, peer: Option<&'p PeerPool>) -> Result<SmallBody<'p>> {
        if self.code & BY_REFERENCE == 0 {
            return Ok(SmallBody { bytes: self.body, pool: None });
        }
        match (self.words()?, peer) {
            ([place, len], Some(pool)) if len <= MAX_SMALL as u64 => {
                Ok(SmallBody { bytes: pool.get(place, len as usize)?, pool: peer })
            }
            _ => Err(violation("an impossible reference")),
        }
    }
}

#[derive(Clone, Copy)]
pub(super) struct SmallBody<'a> {
    pub bytes: Span,
    /// Where they lie, if not in the frame.
    pub pool: Option<&'a PeerPool>,
}

impl SmallBody<'_> {
    /// Whether a copy that has just been made is good.
    #[inline]
    pub(super) fn confirm(self) -> Result<()> {
        self.pool.map_or(Ok(()), PeerPool::confirm)
    }
}

/// A request to send: a large body, described. With no offers it comes as fragments.
#[derive(Clone, Copy, Default)]
pub(super) struct Rts {
    /// The sender's name for the transfer.
    pub transfer: u64,
    pub len: usize,
    pub is_pushed: bool,
    pub offers: [Remote; MAX_OFFERS],
    pub offer_count: usize,
}

impl Rts {
    pub(super) fn len_with(offers: usize) -> usize {
        16 + 16 * offers
    }

    pub(super) fn write(transfer: u64, len: usize, is_pushed: bool, offers: &[Remote], body: Span) {
        body.store(0, &[transfer, len as u64 | if is_pushed { PUSHED } else { 0 }]);
        body.write(16, offers.as_bytes());
    }

    pub(super) fn parse(frame: &Frame<'_>, max_message: usize) -> Result<Self> {
        let [transfer, len] = frame.words()?;
        let (is_pushed, len) = (len & PUSHED != 0, len & !PUSHED);
        let offer_count = frame.body.len() / 16 - 1;
        let least = u64::from(frame.code & IN_LANE != IN_LANE);
        if offer_count > MAX_OFFERS || !(least..=max_message as u64).contains(&len) {
            return Err(violation("a request to send that is over the agreed limits"));
        }
        let len = len as usize;
        if is_pushed && (offer_count != 0 || !(1..=PIECE).contains(&len)) {
            return Err(violation("a body that cannot be pushed"));
        }
        let mut parsed = Self { transfer, len, is_pushed, offer_count, ..Self::default() };
        let offers = &mut parsed.offers[..offer_count];
        frame.body.read(16, offers.as_mut_bytes());
        if offer_count > 0 && offers.iter().map(|offer| offer.len as usize).sum::<usize>() != len {
            return Err(violation("offers that do not add up"));
        }
        Ok(parsed)
    }

    /// The peer's bytes from `offset`, which is below the length, to the end of that offer.
    pub(super) fn offer_at(&self, mut offset: usize) -> Remote {
        for offer in &self.offers[..self.offer_count] {
            match offset.checked_sub(offer.len as usize) {
                Some(further) => offset = further,
                None => return offer.skip(offset),
            }
        }
        unreachable!("the offers add up to the length")
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::seeded;
    use crate::wire::MAX_HEADER;
    use proptest::prelude::*;

    proptest! {
        #![proptest_config(seeded(256))]

        #[test]
        fn frames_stay_inside_their_run(
            heads in prop::collection::vec((prop_oneof![0..100_u64, 8000..9000_u64], 0..70_u64), 1..1100),
        ) {
            let mut words: Vec<u64> = heads.iter().map(|(len, header)| len | header << 40).collect();
            let whole = 8 * words.len();
            // SAFETY: the words outlive the span, and are not borrowed meanwhile.
            let mut rest = unsafe { Span::new(words.as_mut_ptr().cast(), whole, Span::PRIVATE) }.into();
            let mut used = 0;
            while let Some(Frame { header, body, .. }) = Frame::take(&mut rest, MAX_HEADER, None) {
                prop_assert!(header.len() <= MAX_HEADER && body.len() <= MAX_SMALL);
                used += HEAD + whole_words(header.len()) + whole_words(body.len());
                prop_assert_eq!(used + rest.len(), whole);
            }
        }
    }
}
