//! The frames that a session's paths exchange among the protocol's. docs/formats.md lists them.

use crate::error::{Error, ErrorKind, Result};
use crate::memory::{Run, Span};
use crate::wire::{FIRST_PATH_KIND, HEAD, Head, Wire, whole_words, write_head};
use zerocopy::IntoBytes;

const KIND_SHIFT: u32 = 32;

numbered! {
    enum Kind {
        Open = 48,
        Join = 49,
        Welcome = 50,
        Challenge = 51,
        Proof = 52,
        Refuse = 53,
        /// The protocol's frames that follow on this path start at a position.
        Resume = 54,
        Ack = 55,
        Ping = 56,
        Pong = 57,
        /// The sender has given another path up.
        Lost = 58,
        /// The sender has ended the session.
        Bye = 59,
        Get = 60,
        /// The next bytes of the oldest `Get`.
        Data = 61,
        /// Where to read the oldest `Get`'s bytes.
        Key = 62,
    }
}

#[cold]
pub(super) fn violation(what: &str) -> Error {
    let detail =
        format!("the peer broke the protocol ({what}); check that it is a verbring program");
    Error::new(ErrorKind::Protocol, detail)
}

/// Without its length.
pub(super) fn head(kind: Kind, id: u64) -> Head {
    [(kind as u64) << KIND_SHIFT, id]
}

pub(super) fn kind_of(head: Head) -> Option<Kind> {
    Kind::from_number((head[0] >> KIND_SHIFT) as u8)
}

/// The padded length of the first frame, if it is whole, and whether it is the protocol's.
#[inline]
pub(super) fn measure(frames: Span) -> Option<(usize, bool)> {
    let first = frames.get(0, HEAD)?.load::<u64>(0);
    let len = whole_words(usize::from(first as u16));
    let is_own = (FIRST_PATH_KIND..=Kind::Key as u8).contains(&((first >> KIND_SHIFT) as u8));
    (HEAD..=frames.len()).contains(&len).then_some((len, !is_own))
}

pub(super) struct Frame {
    pub kind: Kind,
    pub id: u64,
    pub body: Span,
}

impl Frame {
    /// For one that [`measure`] found to be a path's.
    pub(super) fn parse(frame: Span) -> Result<Self> {
        let head = frame.load::<Head>(0);
        let body = frame.take(usize::from(head[0] as u16)).split(HEAD);
        let (kind, (_, body)) =
            kind_of(head).zip(body).ok_or_else(|| violation("a short frame"))?;
        Ok(Self { kind, id: head[1], body })
    }

    pub(super) fn words<const N: usize>(&self) -> Result<[u64; N]> {
        Ok(self.body.get(0, 8 * N).ok_or_else(|| violation("a short frame"))?.load(0))
    }
}

/// Returns whether there was room.
pub(super) fn send(link: &mut dyn Wire, kind: Kind, id: u64, words: &[u64]) -> bool {
    let len = HEAD + size_of_val(words);
    let Some(room) = link.reserve(len).map(Run::span) else { return false };
    room.write(HEAD, words.as_bytes());
    let [first, id] = head(kind, id);
    write_head(room, [first | len as u64, id]);
    link.commit(len);
    true
}
