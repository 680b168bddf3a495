//! The shm link: a lane of frames each way in one memfd, and a socket to wake or mourn by.

mod connect;
mod lane;

pub(crate) use connect::Shm;

use crate::error::{Error, ErrorKind, Result};
use crate::memory::{Mapping, MemoryId, POOL, Span};
use crate::sys::Bell;
use crate::wire::{Access, Progress, Remote, Sink, Wire};
use lane::{LANE_LEN, Reader, Writer};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;

/// The dialler's lane, then the listener's.
pub(crate) const FOOTPRINT: usize = 2 * LANE_LEN;

/// Frames taken in one poll, so that one peer cannot keep the reactor.
const BATCH: usize = 64;

/// Beyond this, an announcement and its answer cost less than writing a body across cores.
const PULL_ABOVE: usize = 2048;

/// The bytes of a write that are checked at a time: they stay in the first-level cache.
const STOP: usize = 8 << 10;

pub(crate) struct ShmLink {
    writer: Writer,
    reader: Reader,
    peer_is_gone: bool,
    /// The address of this side's pool, if the peer was given it.
    pool_start: Option<usize>,
    peer_pool: Option<Arc<Mapping>>,
    bell: Bell,
    _lanes: Mapping,
}

impl ShmLink {
    fn new(
        lanes: Mapping,
        has_dialled: bool,
        bell: Bell,
        pool_start: Option<usize>,
        peer_pool: Option<Arc<Mapping>>,
    ) -> Self {
        // SAFETY: the link keeps the mapping beside the lanes.
        let all = unsafe { lanes.span(Span::PRIVATE) };
        let lane = |second: bool| all.cut(usize::from(second) * LANE_LEN, LANE_LEN);
        Self {
            writer: Writer::new(lane(!has_dialled)),
            reader: Reader::new(lane(has_dialled)),
            peer_is_gone: false,
            pool_start,
            peer_pool,
            bell,
            _lanes: lanes,
        }
    }

    /// Whether [`Self::receive`] has anything to do.
    #[inline(always)]
    pub(crate) fn is_ready(&self) -> bool {
        self.has_frame() || self.writer.has_room_again() || self.peer_is_gone
    }

    #[inline(always)]
    pub(crate) fn has_frame(&self) -> bool {
        self.reader.is_ready()
    }

    /// Returns whether frames came, or room was made.
    #[inline(always)]
    pub(crate) fn receive(&mut self, sink: &mut impl Sink) -> Result<bool> {
        let mut count = 0;
        while count < BATCH
            && let Some(frame) = self.reader.next()
        {
            sink.frame(frame)?;
            count += 1;
        }
        if self.reader.report_room() {
            self.bell.ring();
        }
        if count == 0 {
            self.check_peer()?;
        }
        Ok(self.writer.notice_room() || count > 0)
    }

    #[inline(never)]
    fn check_peer(&self) -> Result<()> {
        if self.reader.is_stuck() {
            return Err(Error::new(
                ErrorKind::Protocol,
                "the peer wrote a frame of impossible length",
            ));
        }
        if self.peer_is_gone { Err(ErrorKind::PeerLost.into()) } else { Ok(()) }
    }

    #[inline(always)]
    pub(crate) fn flush(&mut self) {
        if self.writer.flush() {
            self.bell.ring();
        }
    }

    /// Whether a frame is waiting for the peer to make room.
    pub(crate) fn is_blocked(&self) -> bool {
        self.writer.is_blocked()
    }

    /// Asks the peer to ring for frames, or for room. The caller polls once more.
    pub(crate) fn arm(&self) {
        self.reader.arm();
        self.writer.arm();
    }

    pub(crate) fn disarm(&self) {
        self.reader.disarm();
    }

    pub(crate) fn clear_fd(&mut self) {
        self.peer_is_gone |= !self.bell.drain();
    }

    /// After this, the peer delivers nothing that it reads from this side's pool.
    pub(crate) fn close(&self) {
        self.writer.close();
        self.bell.hang_up();
    }
}

impl AsFd for ShmLink {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.bell.as_fd()
    }
}

impl Wire for ShmLink {
    #[inline(always)]
    fn reserve(&mut self, len: usize) -> Option<Span> {
        self.writer.reserve(len)
    }

    #[inline(always)]
    fn commit(&mut self, len: usize) {
        self.writer.commit(len);
    }

    fn offer_above(&self) -> usize {
        PULL_ABOVE
    }

    fn offer(&mut self, span: Span, access: Access) -> Option<Remote> {
        let pool = self.pool_start?;
        (span.memory() == POOL && access.read).then(|| Remote {
            address: (span.as_ptr().addr() - pool) as u64,
            key: 0,
            len: span.len() as u32,
        })
    }

    fn can_read_into(&self, _: MemoryId) -> bool {
        self.peer_pool.is_some()
    }

    fn read(&mut self, from: Remote, into: Span, _: u64) -> Result<Progress> {
        // SAFETY: the link keeps the mapping, and the span is only read, within this call.
        let pool = self.peer_pool.as_ref().map(|pool| unsafe { pool.span(Span::PRIVATE) });
        let source = pool.and_then(|pool| pool.get(from.address as usize, into.len()));
        let outside = || Error::new(ErrorKind::Protocol, "the peer offered bytes outside its pool");
        into.copy_from(source.ok_or_else(outside)?);
        // A sender that has closed may have reused the buffer while this side was frozen.
        if self.reader.writer_has_closed() {
            Err(ErrorKind::PeerLost.into())
        } else {
            Ok(Progress::Done)
        }
    }

    /// Bytes are known to be good only after they are copied, so they make a stop on the way.
    fn read_into_region(&mut self, from: Remote, into: Span, tag: u64) -> Result<Progress> {
        let mut room = MaybeUninit::<[u64; STOP / 8]>::uninit();
        // SAFETY: the array outlives the span, and only bytes that were written are read.
        let stop = unsafe { Span::new(room.as_mut_ptr().cast(), STOP, Span::PRIVATE) };
        for offset in (0..into.len()).step_by(STOP) {
            let stop = stop.take(into.len() - offset);
            self.read(from.skip(offset), stop, tag)?;
            into.skip(offset).copy_from(stop);
        }
        Ok(Progress::Done)
    }
}
