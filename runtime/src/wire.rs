//! The seam between the protocol and the links: both know this file, and not each other.
//!
//! A link moves frames, in order and without loss, a run of them at a time. So the protocol calls
//! it once for a batch, and needs to know neither its type nor its buffers.
//!
//! A frame is padded to whole words, and starts with a [`HEAD`]-byte head. The first two bytes are
//! its length, head included and padding not. The next two are written as zeros and are the link's
//! to use. The rest is opaque to it.

pub(crate) use crate::config::{LONGEST_HEADER, MAX_HEADER};
use crate::error::{Error, ErrorKind, Result};
use crate::memory::{MemoryId, Run, Span};
use std::sync::atomic::Ordering::{Acquire, Relaxed};
use std::sync::atomic::fence;
use zerocopy::{FromBytes, Immutable, IntoBytes};

/// Of the frames, the links' handshakes and the daemon's, and the shared layout.
pub(crate) const VERSION: u8 = 2;

/// Checks that `who`, which speaks the versions from `oldest` to `newest`, speaks ours.
pub(crate) fn check_version(who: &str, oldest: u32, newest: u32) -> Result<()> {
    if (oldest..=newest).contains(&VERSION.into()) {
        return Ok(());
    }
    let theirs = if newest < VERSION.into() { newest } else { oldest };
    let detail = format!(
        "the {who} speaks version {theirs}, and the other side version {VERSION}; upgrade the older one"
    );
    Err(Error::new(ErrorKind::VersionMismatch, detail))
}

pub(crate) const HEAD: usize = 16;

/// The largest body that travels inside a frame.
pub(crate) const MAX_SMALL: usize = 8192;
/// Up to this, a second copy of a body costs less than following a reference to it.
pub(crate) const REFERENCE_ABOVE: usize = 512;

/// The longest frame, and so the most that [`Wire::reserve`] is asked for.
pub(crate) const MAX_FRAME: usize = HEAD + LONGEST_HEADER + TIMEOUT_LEN + MAX_SMALL;

/// The word between a call's header and its body that says how long its caller waits.
pub(crate) const TIMEOUT_LEN: usize = 8;

/// The unit in which large messages move, and so the most that a small one waits behind.
pub(crate) const PIECE: usize = 256 << 10;

/// Kinds of frame from here on are those of a connection's paths, and not the protocol's.
pub(crate) const FIRST_PATH_KIND: u8 = 48;

/// A first frame with which a link asks to be one path of several.
#[derive(Clone, Copy)]
pub(crate) struct PathRequest {
    pub kind: u8,
    pub id: u64,
    pub words: [u64; 4],
}

/// A frame's head, as two little-endian words.
pub(crate) type Head = [u64; 2];

/// As `next_multiple_of(8)`, in a third of the instructions.
#[inline]
pub(crate) fn whole_words(len: usize) -> usize {
    (len + 7) & !7
}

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
    /// Room for frames: at least `len` bytes, and whole words as `len` is. `None` until the link
    /// has room again. The reservation lapses if anything but [`Self::commit`] is called next.
    fn reserve(&mut self, len: usize) -> Option<Run>;

    /// Queues the first `len` bytes of the reservation, which are one or more frames.
    fn commit(&mut self, len: usize);

    /// As [`Self::commit`], when more frames may follow before the link is flushed.
    fn commit_part(&mut self, len: usize) {
        self.commit(len);
    }

    /// Queues one frame of `head` and a non-empty prefix of `body`, which is at most a [`PIECE`].
    /// Returns that prefix's length, or 0 if there is no room. A link may go on reading the
    /// prefix until it has sent it or is told to [`Self::abandon_body`].
    fn send_body(&mut self, head: Head, body: Span) -> usize {
        copy_body(self, head, body)
    }

    /// As [`Self::send_body`], but a prefix that is sent stays in the link's use until the link
    /// reports `tag`, or closes. `None` if this body has to go through `send_body`.
    fn lend_body(&mut self, _head: Head, _body: Span, _tag: u64) -> Option<usize> {
        None
    }

    /// Stops reading the last body, sending zeros for what is left of it.
    fn abandon_body(&mut self) {}

    /// The last frame was a goodbye. A peer that can no longer read those before it is to know that.
    fn note_goodbye(&mut self) {}

    /// Whether frames arrive with a [`PeerPool`].
    fn has_peer_pool(&self) -> bool {
        false
    }

    /// Whether a body of `len` bytes would now arrive sooner in frames than by an offer.
    fn prefers_frames(&self, _len: usize) -> bool {
        false
    }

    /// Opens `span`, which is not empty, to the peer from the next frame on; `None` if it cannot
    /// be done now. Then the bytes travel in frames, unless there is no room for the next one
    /// either, in which case it is worth asking again.
    fn offer(&mut self, _span: Span, _access: Access) -> Option<Remote> {
        None
    }

    /// As [`Self::offer`], for a region, which stays open far longer than a body.
    fn offer_region(&mut self, span: Span, access: Access) -> Option<Remote> {
        self.offer(span, access)
    }

    /// For after [`Self::offer_region`] gave none: whether to ask again when the link is next writable.
    fn will_offer_region(&mut self) -> bool {
        false
    }

    /// Closes an offer that the peer has finished with. Never [`Progress::Full`].
    fn withdraw(&mut self, _offer: Remote, _tag: u64) -> Progress {
        Progress::Done
    }

    /// Whether [`Self::read`] can fill this memory of ours.
    fn can_read_into(&mut self, _memory: MemoryId) -> bool {
        false
    }

    /// Whether [`Self::write`] can send from this memory of ours.
    fn can_write_from(&mut self, _memory: MemoryId) -> bool {
        false
    }

    /// The most that one `read` or `write` may move; at most a [`PIECE`].
    fn max_piece(&mut self) -> usize {
        PIECE
    }

    /// Copies the peer's `from` to `into`, which is as long. An error ends the connection.
    fn read(&mut self, _from: Remote, _into: Span, _tag: u64) -> Result<Progress> {
        unreachable!("this link reads into no memory")
    }

    /// Nobody wants the bytes of the reads with such tags. They are still reported, perhaps sooner.
    fn abandon_reads(&mut self, _is_unwanted: &dyn Fn(u64) -> bool) {}

    /// As [`Self::read`], from a region, which a thread of this very process may be using.
    fn read_from_region(&mut self, from: Remote, into: Span, tag: u64) -> Result<Progress> {
        self.read(from, into, tag)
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
    let (len, padded) = (HEAD + body.len(), whole_words(HEAD + body.len()));
    let Some(frame) = wire.reserve(padded).map(Run::span) else { return 0 };
    // The padding would otherwise show the peer what was last sent to another.
    frame.store(padded - 8, &0_u64);
    frame.skip(HEAD).copy_from(body);
    write_head(frame, [head[0] | len as u64, head[1]]);
    wire.commit(padded);
    body.len()
}

#[inline(always)]
pub(crate) fn write_head(frame: Span, head: Head) {
    // Relaxed: the link publishes it. Atomic, since a reader may be polling this very word.
    frame.atomic(0).store(head[0], Relaxed);
    frame.store(8, &head[1]);
}

/// The pool of a peer on this host, from which bodies can be copied on the spot.
pub(crate) struct PeerPool {
    pub bytes: Span,
    /// A word that the peer sets when it closes, after which it may use its buffers again: to 1, or
    /// to 2 if it has said goodbye.
    pub closed: Span,
}

impl PeerPool {
    #[inline]
    pub(crate) fn get(&self, address: u64, len: usize) -> Result<Span> {
        let outside = || Error::new(ErrorKind::Protocol, "the peer named bytes outside its pool");
        self.bytes.get(address as usize, len).ok_or_else(outside)
    }

    /// For after a copy: the peer may have closed and reused the buffer while this side was frozen.
    #[inline]
    pub(crate) fn confirm(&self) -> Result<()> {
        // Acquire: the copy is not read after the word. Pairs with the fence in the peer's close.
        fence(Acquire);
        match self.closed.atomic(0).load(Relaxed) {
            0 => Ok(()),
            1 => Err(ErrorKind::PeerLost.into()),
            _ => Err(ErrorKind::Closed.into()),
        }
    }
}

/// Where a link puts what arrives. An error ends the connection.
pub(crate) trait Sink {
    /// What should be whole frames: aligned whole words, valid during this call only.
    fn frames(&mut self, frames: Run, peer: Option<&PeerPool>) -> Result<()>;

    /// For a frame over [`MAX_FRAME`], which only [`Wire::send_body`] makes: where its next
    /// bytes go, at most `left` of them, or `None` to discard them. Asked again before each copy.
    fn body_target(&mut self, head: Head, left: usize) -> Result<Option<Span>>;

    /// `len` bytes were copied to the last target, or discarded.
    fn body_landed(&mut self, head: Head, len: usize) -> Result<()>;
}
