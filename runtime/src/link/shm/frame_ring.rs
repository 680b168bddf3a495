//! One direction of an shm link: a ring of packets, each starting on a cache line.
//!
//! A packet is a run of frames. Its stamp, which is its length and its lap, lies in the first
//! frame's head and is written last, so the reader waits on the very line that brings the frame. A
//! packet that starts near the end runs on into spare room, and the next starts a new lap. Neither
//! side trusts the other's words.

use crate::memory::{
    HintSlot, SleepFlag, Span, Watch, Words, prefetch_for_read, prefetch_for_write,
};
use crate::wire::MAX_FRAME;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicU64, fence};

const LINE: usize = 64;
const CAPACITY: usize = 64 << 10;
/// Small frames share a packet up to this size, so that the reader can start on a long batch.
const PACKET: usize = 16 * LINE;
/// The reader says how far it has come this often, so that the line seldom changes hands.
const REPORT_EVERY: u64 = CAPACITY as u64 / 4;

// The words before the packets, a pair of lines apart.
const READ_UP_TO: usize = 0;
const READER_HINT: usize = 128;
const WRITER_WAITS: usize = 256;
const WRITER_CLOSED: usize = 384;
const PACKETS: usize = 512;

pub(super) const RING_LEN: usize = (PACKETS + CAPACITY + MAX_FRAME).next_multiple_of(4096);

// A stamp, in a packet's first word: its length in words, then the lap with its top bit set.
const LEN_SHIFT: u32 = 16;
const LEN_MASK: u64 = 0xfff;
const LAP_MASK: u64 = 0xf << 28;

fn lap_at(position: u64) -> u64 {
    ((8 | (position / CAPACITY as u64)) << 28) & LAP_MASK
}

struct Cursor {
    ring: Span,
    /// The next packet's offset, which is below `CAPACITY`.
    here: usize,
    /// The bytes of all earlier laps, the spare room not counted.
    lap_start: u64,
    lap: u64,
}

impl Cursor {
    fn new(ring: Span) -> Self {
        assert!(ring.len() == RING_LEN && ring.as_ptr().addr().is_multiple_of(LINE));
        Self { ring, here: 0, lap_start: 0, lap: lap_at(0) }
    }

    fn words(&self, offset: usize) -> Words {
        Words::over(self.ring.cut(offset, 8))
    }

    fn position(&self) -> u64 {
        self.lap_start + self.here as u64
    }

    /// Moves past a packet of `len` bytes.
    #[inline]
    fn pass(&mut self, len: usize) {
        self.here += (len + LINE - 1) & !(LINE - 1);
        if self.here >= CAPACITY {
            std::hint::cold_path();
            (self.here, self.lap_start) = (0, self.lap_start + CAPACITY as u64);
            self.lap = lap_at(self.lap_start);
        }
    }

    /// Room for the longest packet. Its length is spelled out, so that checks against it fold away.
    fn packet(&self) -> Span {
        // SAFETY: `new` checked that the ring has `MAX_FRAME` bytes past any `here`.
        unsafe { Span::new(self.ring.as_ptr().add(PACKETS + self.here), MAX_FRAME, Span::PRIVATE) }
    }

    fn first_word(&self, packet: Span) -> &AtomicU64 {
        // SAFETY: a packet starts on a cache line of the ring, which is mapped while `self` lives.
        unsafe { AtomicU64::from_ptr(packet.as_ptr().cast()) }
    }

    /// The next packet's first word, if it has this lap's stamp.
    fn stamped(&self) -> Option<u64> {
        // Acquire: pairs with `commit`.
        Some(self.first_word(self.packet()).load(Acquire))
            .filter(|word| word & LAP_MASK == self.lap)
    }
}

pub(super) struct Writer {
    cursor: Cursor,
    read_up_to: u64,
    /// What the reader had reported when a packet first found no room.
    blocked_at: Option<u64>,
    /// The lines that the next packet is likely to take.
    lines: usize,
    /// The bytes of it that are written already.
    written: usize,
}

impl Writer {
    pub(super) fn new(ring: Span) -> Self {
        Self { cursor: Cursor::new(ring), read_up_to: 0, blocked_at: None, lines: 2, written: 0 }
    }

    pub(super) fn reader_hint(&self) -> HintSlot {
        HintSlot(self.cursor.words(READER_HINT))
    }

    /// The line after the packet has to be free too: see `commit`.
    fn fits(&self, len: usize) -> bool {
        let end = self.cursor.position() + (len + LINE) as u64;
        end.wrapping_sub(self.read_up_to) < CAPACITY as u64
    }

    fn reported(&self) -> u64 {
        // Acquire: the reader has finished with those bytes before they are written again.
        self.cursor.ring.atomic(READ_UP_TO).load(Acquire)
    }

    /// Starts a packet. None may be open.
    #[inline]
    pub(super) fn reserve(&mut self, len: usize) -> Option<Span> {
        let len = len.max(PACKET);
        (self.fits(len) || self.find_room(len)).then(|| self.cursor.packet().cut(0, len))
    }

    /// Adds `len` bytes of the reservation to the packet, which stays open until [`Self::commit`].
    #[inline]
    pub(super) fn extend(&mut self, len: usize) {
        self.written += len;
    }

    #[inline]
    pub(super) fn is_open(&self) -> bool {
        self.written != 0
    }

    /// The rest of the open packet, if that has room for `len` bytes.
    #[inline]
    pub(super) fn rest(&self, len: usize) -> Option<Span> {
        (self.written + len <= PACKET).then(|| self.cursor.packet().take(PACKET).skip(self.written))
    }

    /// Starts fetching the next packet's lines, together rather than as the stores come to them.
    #[inline]
    pub(super) fn prefetch(&self) {
        let next = self.cursor.packet().as_ptr();
        (0..self.lines).for_each(|line| prefetch_for_write(next.wrapping_add(line * LINE)));
    }

    /// As [`Self::prefetch`], for a short packet and the line that [`Self::commit`] looks at.
    #[inline]
    pub(super) fn prefetch_short(&self) {
        let next = self.cursor.packet().as_ptr();
        (0..3).for_each(|line| prefetch_for_write(next.wrapping_add(line * LINE)));
    }

    /// If there is none, the reader is asked to say when it has made some.
    #[cold]
    fn find_room(&mut self, len: usize) -> bool {
        self.read_up_to = self.reported();
        if !self.fits(len) {
            SleepFlag::new(self.cursor.words(WRITER_WAITS)).raise();
            self.read_up_to = self.reported();
            self.blocked_at = self.blocked_at.or((!self.fits(len)).then_some(self.read_up_to));
        }
        self.fits(len)
    }

    /// Ends the packet with `len` bytes of the reservation, and returns its whole length.
    #[inline]
    pub(super) fn commit(&mut self, len: usize) -> usize {
        let len = std::mem::take(&mut self.written) + len;
        let (packet, stamp) =
            (self.cursor.packet(), self.cursor.lap | (len as u64 / 8) << LEN_SHIFT);
        self.cursor.pass(len);
        // An old body's bytes could pass for the next packet's stamp. Looking first leaves that
        // line in the reader's cache.
        if self.cursor.stamped().is_some() {
            // Relaxed: the store below publishes it.
            self.cursor.first_word(self.cursor.packet()).store(0, Relaxed);
        }
        let word = self.cursor.first_word(packet);
        // Relaxed: this side wrote it. Release: whoever sees the stamp sees the packet.
        word.store(word.load(Relaxed) | stamp, Release);
        // It falls slowly, since a batch that fills packets ends in a short one.
        self.lines = len.div_ceil(LINE).max(self.lines - 1).clamp(2, PACKET / LINE);
        len
    }

    /// For after a packet of `len` bytes: fetches as many lines, past the two that the reader spins on.
    #[inline]
    pub(super) fn prefetch_ahead(&self, len: usize) {
        let ahead = self.cursor.packet().as_ptr().wrapping_add(2 * LINE);
        (0..len.div_ceil(LINE)).for_each(|nth| prefetch_for_write(ahead.wrapping_add(nth * LINE)));
    }

    #[inline]
    pub(super) fn is_blocked(&self) -> bool {
        self.blocked_at.is_some()
    }

    #[inline]
    pub(super) fn notice_room(&mut self) -> bool {
        let has_room = self.blocked_at.is_some_and(|blocked_at| self.reported() != blocked_at);
        self.blocked_at.take_if(|_| has_room);
        has_room
    }

    pub(super) fn close(&self, has_said_goodbye: bool) {
        // Relaxed: the fence orders it.
        self.cursor.ring.atomic(WRITER_CLOSED).store(1 + u64::from(has_said_goodbye), Relaxed);
        // SeqCst: visible before any buffer that the peer could read is written again.
        fence(SeqCst);
    }
}

pub(super) struct Reader {
    cursor: Cursor,
    reported: u64,
}

impl Reader {
    pub(super) fn new(ring: Span) -> Self {
        Self { cursor: Cursor::new(ring), reported: 0 }
    }

    pub(super) fn hint(&self) -> HintSlot {
        HintSlot(self.cursor.words(READER_HINT))
    }

    /// The word that the writer sets when it closes.
    pub(super) fn writer_closed(&self) -> Span {
        self.cursor.ring.cut(WRITER_CLOSED, 8)
    }

    /// For the next packet, unless that is there.
    #[inline]
    pub(super) fn watch(&self) -> Option<Watch> {
        let word = self.cursor.first_word(self.cursor.packet());
        let watch = || Watch::for_stamp(word, LAP_MASK as u32, self.cursor.lap as u32);
        self.cursor.stamped().is_none().then(watch)
    }

    /// The packet stays put until [`Self::report_room`]. One of impossible length is cut to a
    /// word, which is no frame.
    #[inline]
    pub(super) fn next(&mut self) -> Option<Span> {
        let len = (self.cursor.stamped()? >> LEN_SHIFT & LEN_MASK) as usize * 8;
        let packet =
            self.cursor.packet().take(if (1..=MAX_FRAME).contains(&len) { len } else { 8 });
        // Between distant cores, a long packet otherwise waits for each of its lines in turn.
        // The line after it is where the next look goes.
        let mut ahead = 2 * LINE;
        while ahead < packet.len().min(PACKET) + LINE {
            prefetch_for_read(packet.as_ptr().wrapping_add(ahead));
            ahead += LINE;
        }
        self.cursor.pass(packet.len());
        Some(packet)
    }

    /// Returns whether the writer has to be told.
    #[inline]
    pub(super) fn report_room(&mut self) -> bool {
        if self.cursor.position() - self.reported < REPORT_EVERY {
            return false;
        }
        self.reported = self.cursor.position();
        // Release: pairs with `Writer::reported`.
        self.cursor.ring.atomic(READ_UP_TO).store(self.reported, Release);
        SleepFlag::new(self.cursor.words(WRITER_WAITS)).needs_waking()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::memory::{Mapping, Placement};
    use crate::testing::seeded;
    use proptest::prelude::*;

    fn with_ring(test: impl FnOnce(Writer, Reader)) {
        let memory = Mapping::create("test", RING_LEN, Placement::default()).unwrap().0;
        // SAFETY: the mapping outlives both ends.
        let span = unsafe { memory.span(Span::PRIVATE) };
        test(Writer::new(span), Reader::new(span));
    }

    #[test]
    fn a_writer_that_found_no_room_is_told_of_some() {
        with_ring(|mut writer, mut reader| {
            for _ in 0..3 {
                while let Some(packet) = writer.reserve(MAX_FRAME) {
                    packet.store(0, &0_u64);
                    writer.commit(MAX_FRAME);
                }
                assert!(!writer.notice_room());
                while reader.next().is_some() {}
                assert!(reader.report_room() && writer.notice_room());
            }
        });
    }

    proptest! {
        #![proptest_config(seeded(16))]

        /// Every body is full of the next lap's stamp, or now and then of the one after.
        #[test]
        fn old_bytes_never_pass_for_a_packet(
            lens in prop::collection::vec(2..=17_usize, 1..20),
            large_every in prop_oneof![Just(usize::MAX), 500..3000_usize],
            forged_every in 1..2000_usize,
        ) {
            with_ring(|mut writer, mut reader| {
                for (nth, &words) in (1..10_000).zip(lens.iter().cycle()) {
                    let len = if nth % large_every == 0 { MAX_FRAME } else { 8 * words };
                    let laps = if nth % forged_every == 0 { 1 } else { 2 };
                    let later = writer.cursor.position() + laps * CAPACITY as u64;
                    let mut packet = (lap_at(later) | 2 << LEN_SHIFT).to_le_bytes().repeat(len / 8);
                    packet[..8].fill(0);
                    writer.reserve(len).unwrap().write(0, &packet);
                    writer.commit(len);
                    assert_eq!(reader.next().map(Span::len), Some(len));
                    assert!(reader.watch().is_some());
                    reader.report_room();
                }
            });
        }
    }
}
