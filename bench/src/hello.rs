//! What the bench and its server tell each other.
//!
//! A connect carries a [`Hello`], which describes the whole case, so that every byte of a message
//! can be payload. Where calls are not what is measured, a call is a question: for the region's
//! handle, or after one-way messages for a [`Tally`]. A refusal is a line of text.

use crate::case::{BodyKind, Case, Operation, WORD};
use crate::store::placed;
use clap::ValueEnum;
use verbring::{Buffers, Completion};
use zerocopy::little_endian::{U16, U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes};

/// Opens a hello and is the whole of an accept. The digit is the version.
pub(crate) const GREETING: [u8; 8] = *b"vrbench2";

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(crate) struct Hello {
    greeting: [u8; 8],
    /// Operations on this connection are numbered `first`, `first + step` and so on.
    pub first: U64,
    pub step: U32,
    pub size: U32,
    pub reply_size: U32,
    pub region_size: U32,
    pub depth: U32,
    pub delay_ns: U32,
    op: u8,
    pub verify: u8,
    pub untouched: u8,
    pub header: U16,
    body: u8,
    pub place: u8,
}

impl Hello {
    pub(crate) fn new(case: &Case, first: u64) -> Self {
        // The server refuses what is too large.
        let short = |number: usize| U32::new(number.try_into().unwrap_or(u32::MAX));
        Self {
            greeting: GREETING,
            first: first.into(),
            step: short(case.connections),
            size: short(case.size),
            reply_size: short(reply_len(case)),
            region_size: short(case.region_size()),
            depth: short(case.depth),
            delay_ns: short(case.delay.as_nanos() as usize),
            op: case.op as u8,
            verify: case.verify.into(),
            untouched: case.untouched.into(),
            header: U16::new(case.header as u16),
            body: case.body as u8,
            place: case.place.into(),
        }
    }

    pub(crate) fn body(&self) -> BodyKind {
        let known = BodyKind::value_variants().iter().find(|&&kind| kind as u8 == self.body);
        known.copied().unwrap_or(BodyKind::Pool)
    }

    /// Later versions may add fields at the end.
    pub(crate) fn read(header: &[u8]) -> Option<(Self, Operation)> {
        let (hello, _) = Self::read_from_prefix(header).ok()?;
        let op = Operation::value_variants().iter().find(|&&op| op as u8 == hello.op)?;
        (hello.greeting == GREETING).then_some((hello, *op))
    }
}

/// A verified reply has room for its seed. An empty one then says that the request was wrong.
pub(crate) fn reply_len(case: &Case) -> usize {
    if case.verify { case.reply_size.max(WORD) } else { case.reply_size }
}

/// The one-way messages that the server has had on a connection.
#[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(crate) struct Tally {
    pub received: U64,
    pub wrong: U64,
}

/// A payload is the body, or else the header, unless the case has a header besides.
#[inline]
pub(crate) fn payload(completion: &Completion, has_header: bool) -> &[u8] {
    match &completion.body {
        Some(body) => body,
        None if !matches!(completion.destination, Buffers::None) => {
            placed(completion).unwrap_or_default()
        }
        None if has_header => &[],
        None => &completion.header,
    }
}
