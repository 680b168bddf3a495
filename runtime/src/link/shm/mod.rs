//! The shm link: a ring of frames each way, in one memfd. Its socket is written to wake the peer,
//! and hangs up when the peer dies.

mod connect;
mod frame_ring;
mod rendezvous;
mod users;

pub(crate) use connect::Shm;

use super::data::{Link, Signal};
use crate::error::{ErrorKind, Result};
use crate::memory::{Hints, Mapping, MemoryId, Notifier, POOL, Run, Span, Watch};
use crate::sys::Doorbell;
use crate::wire::{Access, PeerPool, Progress, Remote, Sink, Wire};
use frame_ring::{RING_LEN, Reader, Writer};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;

/// The dialler's ring, then the listener's.
pub(crate) const FOOTPRINT: usize = 2 * RING_LEN;

/// Packets taken in one poll, so that one peer cannot keep the reactor.
const BATCH: usize = 8;

/// The bytes of a write that are checked at a time: they stay in the first-level cache.
const STOP: usize = 8 << 10;

/// What the handshake brought of the other side.
struct PeerParts {
    doorbell: Doorbell,
    hints: Hints,
    pool: Option<Arc<Mapping>>,
}

/// What a small message touches comes first.
#[repr(C, align(64))]
struct ShmLink {
    reader: Reader,
    peer_pool: Option<PeerPool>,
    /// Whether the peer has yet to be told of a packet.
    has_written: bool,
    /// Whether a look has found nothing since the last packet.
    was_dry: bool,
    has_said_goodbye: bool,
    peer_is_gone: bool,
    writer: Writer,
    notifier: Notifier,
    /// The address of this side's pool, if the peer was given it.
    pool_start: Option<usize>,
    doorbell: Doorbell,
    _mappings: (Mapping, Option<Arc<Mapping>>),
}

impl ShmLink {
    fn new(rings: Mapping, has_dialled: bool, pool_start: Option<usize>, peer: PeerParts) -> Self {
        // SAFETY: the link keeps both mappings beside the spans, and only reads the peer's pool.
        let (all, pool) = unsafe {
            (rings.span(Span::PRIVATE), peer.pool.as_ref().map(|pool| pool.span(Span::PRIVATE)))
        };
        let ring = |second: bool| all.cut(usize::from(second) * RING_LEN, RING_LEN);
        let (writer, reader) = (Writer::new(ring(!has_dialled)), Reader::new(ring(has_dialled)));
        Self {
            notifier: Notifier::new(peer.hints, writer.reader_hint()),
            peer_pool: pool.map(|bytes| PeerPool { bytes, closed: reader.writer_closed() }),
            writer,
            reader,
            has_written: false,
            was_dry: true,
            has_said_goodbye: false,
            peer_is_gone: false,
            pool_start,
            doorbell: peer.doorbell,
            _mappings: (rings, peer.pool),
        }
    }

    #[inline]
    fn end_packet(&mut self) {
        if self.writer.is_open() {
            self.commit(0);
        }
    }

    #[inline]
    fn notify(&self) {
        if self.notifier.set_hint() {
            self.doorbell.ring();
        }
    }
}

impl Link for ShmLink {
    fn signal(&self) -> Signal {
        Signal::Hint
    }

    fn adopt(&mut self, _: u32, hint: Option<u32>) {
        if let Some(bit) = hint {
            self.reader.hint().assign(bit);
        }
    }

    fn flush(&mut self) -> bool {
        self.end_packet();
        if std::mem::take(&mut self.has_written) {
            self.notify();
        }
        false
    }

    fn watch(&mut self) -> Option<Watch> {
        let watch = self.reader.watch()?;
        self.was_dry = true;
        (!self.writer.is_blocked() && !self.peer_is_gone).then_some(watch)
    }

    fn receive(&mut self, sink: &mut dyn Sink) -> Result<bool> {
        // An answer is likely to follow, and a peer that is looking elsewhere leaves its lines here.
        if self.notifier.is_unpolled() {
            self.writer.prefetch_short();
        }
        // A reader that keeps up would find no second packet, and would wait for the line that says so.
        let (mut count, most) = (0, if std::mem::take(&mut self.was_dry) { 1 } else { BATCH });
        while count < most
            && let Some(packet) = self.reader.next()
        {
            sink.frames(packet.into(), self.peer_pool.as_ref())?;
            count += 1;
        }
        if self.reader.report_room() {
            self.notify();
        }
        if count == 0 && self.peer_is_gone {
            return Err(ErrorKind::PeerLost.into());
        }
        Ok(self.writer.notice_room() || count > 0)
    }

    fn fd(&self) -> Option<BorrowedFd<'_>> {
        Some(self.doorbell.as_fd())
    }

    fn clear_fd(&mut self) {
        self.peer_is_gone |= !self.doorbell.drain();
    }

    /// After this, the peer delivers nothing that it reads from this side's pool.
    fn close(&mut self) -> Progress {
        self.end_packet();
        self.writer.close(self.has_said_goodbye);
        self.doorbell.hang_up();
        Progress::Done
    }
}

impl Wire for ShmLink {
    fn reserve(&mut self, len: usize) -> Option<Run> {
        if self.writer.is_open() {
            match self.writer.rest(len) {
                Some(rest) => return Some(rest.into()),
                None => self.commit(0),
            }
        }
        self.writer.prefetch();
        self.writer.reserve(len).map(Run::from)
    }

    fn commit(&mut self, len: usize) {
        let len = self.writer.commit(len);
        if self.notifier.is_unpolled() {
            self.notifier.prepare();
        } else {
            self.writer.prefetch_ahead(len);
        }
        self.has_written = true;
    }

    fn commit_part(&mut self, len: usize) {
        self.writer.extend(len);
    }

    fn note_goodbye(&mut self) {
        self.has_said_goodbye = true;
    }

    fn has_peer_pool(&self) -> bool {
        self.peer_pool.is_some()
    }

    fn offer(&mut self, span: Span, access: Access) -> Option<Remote> {
        let pool = self.pool_start?;
        (span.memory() == POOL && access.read).then(|| Remote {
            address: (span.as_ptr().addr() - pool) as u64,
            key: 0,
            len: span.len() as u32,
        })
    }

    fn can_read_into(&mut self, _: MemoryId) -> bool {
        self.has_peer_pool()
    }

    fn read(&mut self, from: Remote, into: Span, _: u64) -> Result<Progress> {
        let pool = self.peer_pool.as_ref().ok_or(ErrorKind::Protocol)?;
        into.copy_from(pool.get(from.address, into.len())?);
        pool.confirm().map(|()| Progress::Done)
    }

    fn read_from_region(&mut self, from: Remote, into: Span, _: u64) -> Result<Progress> {
        let pool = self.peer_pool.as_ref().ok_or(ErrorKind::Protocol)?;
        into.copy_from(pool.get(from.address, into.len())?.contended());
        pool.confirm().map(|()| Progress::Done)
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
