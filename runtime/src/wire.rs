//! The seam between the protocol and the links: both know this file, and not each other.
//!
//! A link moves frames, in order and without loss. A frame starts on an 8-byte boundary with a
//! [`HEAD`]-byte head. Its first four bytes belong to the link, which keeps the frame's exact
//! length there (little-endian, head included, padding not); the rest is opaque to it.

use crate::error::Result;
use crate::memory::{MemoryId, Span};
use zerocopy::{FromBytes, Immutable, IntoBytes};

pub(crate) const HEAD: usize = 16;

/// The largest header of a message.
pub const MAX_HEADER: usize = 64;

/// The largest body that travels inside a frame.
pub(crate) const MAX_SMALL: usize = 8192;

/// The longest frame that [`Wire::reserve`] is asked for.
pub(crate) const MAX_FRAME: usize = HEAD + MAX_HEADER + MAX_SMALL;

/// The unit in which large messages move, and so the most that a small one waits behind.
pub(crate) const PIECE: usize = 256 << 10;

/// A frame's head as two little-endian words; the low half of the first is the link's.
pub(crate) type Head = [u64; 2];

/// Memory of one side, as its peer names it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(crate) struct Remote {
    pub address: u64,
    pub key: u32,
    pub len: u32,
}

impl Remote {
    /// Everything from `offset` on, which is at most the length.
    pub(crate) fn skip(self, offset: usize) -> Self {
        Self {
            address: self.address.wrapping_add(offset as u64),
            len: self.len - offset as u32,
            ..self
        }
    }

    /// At most the first `len` bytes.
    pub(crate) fn take(self, len: usize) -> Self {
        Self { len: len.min(self.len as usize) as u32, ..self }
    }
}

/// What a peer may do to offered memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Access {
    pub read: bool,
    pub write: bool,
}

/// What became of work handed to a link.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Progress {
    /// It is over already.
    Done,
    /// The link reports the work's tag when it is over, unless the link closes first.
    Pending,
    /// Not started; the link says when it has room again.
    Full,
}

/// The sending side of one connection. Nothing here blocks, allocates or does I/O that can
/// fail: errors surface when the reactor flushes or polls the link. The defaults suit a link
/// that cannot reach the peer's memory.
pub(crate) trait Wire {
    /// Room for one frame of `len` bytes, or `None` until the link has room again.
    /// The reservation lapses if anything but [`Self::commit`] is called next.
    fn reserve(&mut self, len: usize) -> Option<Span>;

    /// Queues the frame that was just reserved with the same `len`.
    fn commit(&mut self, len: usize);

    /// Queues one frame of `head` and a non-empty prefix of `body`, which is at most a [`PIECE`].
    /// Returns that prefix's length, or 0 if there is no room. A link may go on reading the
    /// prefix until it has sent it or is told to [`Self::abandon_body`].
    fn send_body(&mut self, head: Head, body: Span) -> usize {
        copy_body(self, head, body)
    }

    /// Stops reading the last body, sending zeros for what is left of it.
    fn abandon_body(&mut self) {}

    /// Bodies longer than this are offered, where they can be, rather than put in the frame.
    fn offer_above(&self) -> usize {
        MAX_SMALL
    }

    /// Opens `span`, which is not empty, to the peer from the next frame on; `None` if it cannot
    /// be done now. Then the bytes travel in frames, unless there is no room for the next one
    /// either, in which case it is worth asking again.
    fn offer(&mut self, _span: Span, _access: Access) -> Option<Remote> {
        None
    }

    /// Closes an offer that the peer has finished with. Never [`Progress::Full`].
    fn withdraw(&mut self, _offer: Remote, _tag: u64) -> Progress {
        Progress::Done
    }

    /// Whether [`Self::read`] can fill this memory of ours.
    fn can_read_into(&self, _memory: MemoryId) -> bool {
        false
    }

    /// Whether [`Self::write`] can send from this memory of ours.
    fn can_write_from(&self, _memory: MemoryId) -> bool {
        false
    }

    /// The most that one `read` or `write` may move; at most a [`PIECE`].
    fn max_piece(&self) -> usize {
        PIECE
    }

    /// Copies the peer's `from` to `into`, which is as long. An error ends the connection.
    fn read(&mut self, _from: Remote, _into: Span, _tag: u64) -> Result<Progress> {
        unreachable!("this link reads into no memory")
    }

    /// As [`Self::read`], into a region: its owner keeps what lands even if the connection ends.
    fn read_into_region(&mut self, from: Remote, into: Span, tag: u64) -> Result<Progress> {
        self.read(from, into, tag)
    }

    /// Copies `from` to the peer's `into`, which is as long. An error ends the connection.
    fn write(&mut self, _from: Span, _into: Remote, _tag: u64) -> Result<Progress> {
        unreachable!("this link writes from no memory")
    }
}

/// [`Wire::send_body`] by copying into an ordinary frame.
pub(crate) fn copy_body(wire: &mut (impl Wire + ?Sized), head: Head, body: Span) -> usize {
    let body = body.take(MAX_SMALL);
    let Some(frame) = wire.reserve(HEAD + body.len()) else { return 0 };
    frame.write(4, &head.as_bytes()[4..]);
    frame.skip(HEAD).copy_from(body);
    wire.commit(frame.len());
    body.len()
}

/// Where a link puts what arrives. An error ends the connection.
pub(crate) trait Sink {
    /// One whole frame of at least [`HEAD`] bytes, valid during this call only.
    fn frame(&mut self, frame: Span) -> Result<()>;

    /// For a frame over [`MAX_FRAME`], which only [`Wire::send_body`] makes: where its next
    /// bytes go, at most `left` of them, or `None` to discard them. Asked again before each copy.
    fn body_target(&mut self, head: Head, left: usize) -> Result<Option<Span>>;

    /// `len` bytes were copied to the last target, or discarded.
    fn body_landed(&mut self, head: Head, len: usize) -> Result<()>;
}
