//! Frames: a 16-byte head, a header padded to whole words, and a body. Everything is
//! little-endian. docs/formats.md lists each kind's id and body.

use crate::config::{Config, MAX_KEEPALIVE, MIN_KEEPALIVE};
use crate::error::{Error, ErrorKind, Result};
use crate::layout::Header;
use crate::memory::Span;
use crate::sys::nanos;
use crate::wire::{HEAD, Head, MAX_HEADER, MAX_SMALL, Remote};
use zerocopy::IntoBytes;

const _: () = assert!(cfg!(target_endian = "little"), "words go on the wire as they are in memory");

/// Set in a message's kind when its body is an [`Announcement`] of the real one.
pub(super) const ANNOUNCED: u8 = 0x80;

/// The most parts that an announcement offers; a longer list travels as fragments.
pub(super) const MAX_OFFERS: usize = 8;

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
        /// Ends a request that was announced, or that wants a status.
        Answer = 9,
        /// Ends an announced reply.
        Taken = 10,
        Pull = 11,
        PullRegion = 12,
        Fragment = 13,
        /// The rest of the oldest pull will not come.
        Skip = 14,
        Grant = 15,
        Revoke = 16,
        Revoked = 17,
        Call = 32,
        Reply = 33,
        Send = 34,
        SendWithReceipt = 35,
        Write = 36,
        CompareSwap = 37,
        FetchAdd = 38,
    }
}

#[cold]
pub(super) fn violation(what: &str) -> Error {
    let detail =
        format!("the peer broke the protocol ({what}); check that it is a verbring program");
    Error::new(ErrorKind::Protocol, detail)
}

#[inline]
pub(super) fn head(kind: u8, header_len: u8, credits: u16, id: u64) -> Head {
    [u64::from(kind) << 32 | u64::from(header_len) << 40 | u64::from(credits) << 48, id]
}

#[inline]
pub(super) fn frame_len(header: &Header, body_len: usize) -> usize {
    HEAD + header.padded_len() + body_len
}

/// Writes all but the link's four bytes and the body; returns where that goes.
pub(super) fn write(frame: Span, head: Head, header: &Header) -> Span {
    write_head(frame, head);
    frame.write(HEAD, &header.words.as_bytes()[..header.padded_len()]);
    frame.skip(HEAD + header.padded_len())
}

#[inline(always)]
pub(super) fn write_head(frame: Span, head: Head) {
    frame.store(4, &((head[0] >> 32) as u32));
    frame.store(8, &head[1]);
}

/// A frame whose head and header have been copied out and checked.
pub(super) struct Frame {
    pub kind: FrameKind,
    pub announced: bool,
    pub credits: u16,
    pub id: u64,
    pub header: Header,
    pub body: Span,
}

impl Frame {
    pub(super) fn parse(frame: Span) -> Result<Self> {
        let [first, id] = frame.load::<Head>(0);
        let (code, announced) =
            ((first >> 32) as u8 & !ANNOUNCED, (first >> 32) as u8 & ANNOUNCED != 0);
        let mut header = Header { len: usize::from((first >> 40) as u8), ..Header::default() };
        let start = HEAD + header.padded_len();
        let fits = start <= HEAD + MAX_HEADER && frame.len().wrapping_sub(start) <= MAX_SMALL;
        let (true, Some(kind)) = (fits, FrameKind::from_number(code)) else {
            return Err(violation("a frame of unknown kind or impossible length"));
        };
        frame.read(HEAD, &mut header.words.as_mut_bytes()[..start - HEAD]);
        Ok(Self {
            kind,
            announced,
            credits: (first >> 48) as u16,
            id,
            header,
            body: frame.skip(start),
        })
    }

    /// The start of the body. Anything after it is for later versions.
    pub(super) fn words<const N: usize>(&self) -> Result<[u64; N]> {
        let words = self.body.get(0, 8 * N).ok_or_else(|| violation("a short frame"))?;
        Ok(words.load(0))
    }
}

/// The credits of a frame that is read as a stream; only a bare fragment may be.
pub(super) fn fragment_credits(head: Head) -> Result<u16> {
    if (head[0] >> 32) as u16 == FrameKind::Fragment as u16 {
        Ok((head[0] >> 48) as u16)
    } else {
        Err(violation("an oversized frame"))
    }
}

/// A large body, described. With no offers it has to be pulled as fragments.
#[derive(Clone, Copy, Default)]
pub(super) struct Announcement {
    /// The sender's name for the transfer.
    pub transfer: u64,
    pub len: usize,
    pub offers: [Remote; MAX_OFFERS],
    pub offer_count: usize,
}

impl Announcement {
    pub(super) const MAX_LEN: usize = 16 + 16 * MAX_OFFERS;

    pub(super) fn write(transfer: u64, len: usize, offers: &[Remote], body: Span) {
        body.store(0, &[transfer, len as u64]);
        body.write(16, offers.as_bytes());
    }

    pub(super) fn parse(frame: &Frame, max_message: usize) -> Result<Self> {
        let [transfer, len] = frame.words()?;
        let offer_count = frame.body.len() / 16 - 1;
        if offer_count > MAX_OFFERS || !(1..=max_message as u64).contains(&len) {
            return Err(violation("an announcement over the agreed limits"));
        }
        let mut parsed = Self { transfer, len: len as usize, offer_count, ..Self::default() };
        let offers = &mut parsed.offers[..offer_count];
        frame.body.read(16, offers.as_mut_bytes());
        if offer_count > 0 && offers.iter().map(|offer| u64::from(offer.len)).sum::<u64>() != len {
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

/// What each side says of itself in `Hello` and `Accept`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Terms {
    pub max_message: usize,
    /// In nanoseconds.
    pub keepalive: u64,
    pub max_regions: usize,
}

impl Terms {
    const MAGIC: u64 = u64::from_le_bytes(*b"verbring");
    /// A side names the oldest and newest versions that it speaks; both use the newest in common.
    const VERSION: u64 = 1;

    pub(super) fn of(config: &Config) -> Self {
        let Config { max_message, max_regions, .. } = *config;
        Self { max_message, keepalive: nanos(config.keepalive), max_regions }
    }

    pub(super) fn encode(&self) -> [u64; 5] {
        let versions = Self::VERSION | Self::VERSION << 32;
        [Self::MAGIC, versions, self.max_message as u64, self.keepalive, self.max_regions as u64]
    }

    pub(super) fn parse(frame: &Frame) -> Result<Self> {
        let [magic, versions] = frame.words()?;
        if magic != Self::MAGIC {
            return Err(violation("a foreign handshake"));
        }
        if !(versions & 0xffff_ffff..=versions >> 32).contains(&Self::VERSION) {
            return Err(ErrorKind::VersionMismatch.into());
        }
        let [_, _, max_message, keepalive, max_regions] = frame.words()?;
        Ok(Self {
            max_message: (max_message as usize).max(MAX_SMALL),
            keepalive: keepalive.clamp(nanos(MIN_KEEPALIVE), nanos(MAX_KEEPALIVE)),
            max_regions: max_regions as usize,
        })
    }
}
