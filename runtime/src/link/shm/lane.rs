//! One direction of an shm link: a ring of frames, each starting on a cache line.
//!
//! A frame's first four bytes are its length and its lap's stamp, written last, so the reader
//! waits on the very line that brings the frame. A frame that starts near the end runs on into
//! spare room, and the next starts a new lap. Neither side trusts the other's words.

use crate::memory::{SleepFlag, Span, Words, prefetch_for_read, prefetch_for_write};
use crate::wire::{HEAD, MAX_FRAME};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicU32, fence};

const LINE: usize = 64;
const PREFETCH_AHEAD: usize = 12 * LINE;
const READ_AHEAD: usize = 6 * LINE;
const CAPACITY: usize = 64 << 10;
/// The reader says how far it has come this often, so that the line seldom changes hands.
const REPORT_EVERY: u64 = CAPACITY as u64 / 4;

// The words before the frames, a pair of lines apart.
const READ_UP_TO: usize = 0;
const READER_SLEEPS: usize = 128;
const WRITER_SLEEPS: usize = 256;
const WRITER_CLOSED: usize = 384;
const FRAMES: usize = 512;

pub(super) const LANE_LEN: usize = (FRAMES + CAPACITY + MAX_FRAME).next_multiple_of(4096);

struct Lane {
    span: Span,
    /// The next frame's offset in the ring, which is below `CAPACITY`.
    here: usize,
    /// The bytes of all earlier laps, the spare room not counted.
    lap_start: u64,
    stamp: u32,
    reader_sleeps: SleepFlag,
    writer_sleeps: SleepFlag,
}

impl Lane {
    fn new(span: Span) -> Self {
        assert!(span.len() == LANE_LEN && span.as_ptr().addr().is_multiple_of(LINE));
        let flag = |offset: usize| SleepFlag::new(Words::over(span.cut(offset, 8)));
        Self {
            span,
            here: 0,
            lap_start: 0,
            stamp: stamp(0),
            reader_sleeps: flag(READER_SLEEPS),
            writer_sleeps: flag(WRITER_SLEEPS),
        }
    }

    #[inline(always)]
    fn position(&self) -> u64 {
        self.lap_start + self.here as u64
    }

    /// Moves past a frame of `len` bytes.
    #[inline(always)]
    fn pass(&mut self, len: usize) {
        self.here += (len + LINE - 1) & !(LINE - 1);
        if self.here >= CAPACITY {
            std::hint::cold_path();
            (self.here, self.lap_start) = (0, self.lap_start + CAPACITY as u64);
            self.stamp = stamp(self.lap_start);
        }
    }

    /// Room for the longest frame. Its length is spelled out, so that checks against it fold away.
    #[inline(always)]
    fn frame(&self) -> Span {
        // SAFETY: `new` checked that the lane has `MAX_FRAME` bytes past any `here`.
        unsafe { Span::new(self.span.as_ptr().add(FRAMES + self.here), MAX_FRAME, Span::PRIVATE) }
    }

    #[inline(always)]
    fn first_word(&self, frame: Span) -> &AtomicU32 {
        // SAFETY: a frame starts on a cache line of the lane, which is mapped while `self` lives.
        unsafe { AtomicU32::from_ptr(frame.as_ptr().cast()) }
    }
}

#[inline(always)]
fn stamp(position: u64) -> u32 {
    0x8000 | (position / CAPACITY as u64) as u32 & 0x7fff
}

pub(super) struct Writer {
    lane: Lane,
    read_up_to: u64,
    is_blocked: bool,
    /// Since the last flush.
    has_written: bool,
    unstamped: Option<(Span, u32)>,
}

impl Writer {
    pub(super) fn new(span: Span) -> Self {
        Self {
            lane: Lane::new(span),
            read_up_to: 0,
            is_blocked: false,
            has_written: false,
            unstamped: None,
        }
    }

    /// The line after the frame has to be free too: see `commit`.
    #[inline(always)]
    fn fits(&self, len: usize) -> bool {
        (self.lane.position() + (len + LINE) as u64).wrapping_sub(self.read_up_to) < CAPACITY as u64
    }

    #[inline(always)]
    fn reported(&self) -> u64 {
        // Acquire: the reader has finished with those bytes before they are written again.
        self.lane.span.atomic(READ_UP_TO).load(Acquire)
    }

    #[inline(always)]
    pub(super) fn reserve(&mut self, len: usize) -> Option<Span> {
        if !self.fits(len) {
            self.read_up_to = self.reported();
            if !self.fits(len) {
                self.is_blocked = true;
                return None;
            }
        }
        Some(self.lane.frame().cut(0, len))
    }

    #[inline(always)]
    pub(super) fn commit(&mut self, len: usize) {
        let (frame, word) = (self.lane.frame(), self.lane.stamp << 16 | len as u32);
        self.lane.pass(len);
        // An old body's bytes could pass for the next frame's stamp. Looking first leaves that
        // line in the reader's cache. Relaxed: the store below publishes it.
        let next_word = self.lane.first_word(self.lane.frame());
        if next_word.load(Relaxed) >> 16 == self.lane.stamp {
            next_word.store(0, Relaxed);
        }
        // A reader that keeps up takes every line from its writer as it is written. So the second
        // frame of a batch keeps its stamp back, and small ones are written in peace behind it.
        let is_small = len <= 2 * LINE;
        if is_small && self.has_written && self.unstamped.is_none() {
            self.unstamped = Some((frame, word));
        } else {
            self.stamp(frame, word);
        }
        if !is_small {
            self.reveal();
        }
        // In a stream, as many lines as this frame took, well past those that the reader spins on.
        if !std::mem::replace(&mut self.has_written, true) && is_small {
            return;
        }
        let ahead = self.lane.frame().as_ptr().wrapping_add(PREFETCH_AHEAD);
        let lines = if is_small { 2 } else { len.div_ceil(LINE) };
        (0..lines).for_each(|line| prefetch_for_write(ahead.wrapping_add(line * LINE)));
    }

    #[inline(always)]
    fn stamp(&self, frame: Span, word: u32) {
        // Release: whoever sees the stamp sees the frame.
        self.lane.first_word(frame).store(word, Release);
    }

    #[inline(always)]
    fn reveal(&mut self) {
        if let Some((frame, word)) = self.unstamped.take() {
            self.stamp(frame, word);
        }
    }

    /// Ends a batch; returns whether the reader has to be woken.
    #[inline(always)]
    pub(super) fn flush(&mut self) -> bool {
        self.reveal();
        std::mem::take(&mut self.has_written) && self.lane.reader_sleeps.needs_waking()
    }

    pub(super) fn is_blocked(&self) -> bool {
        self.is_blocked
    }

    #[inline(always)]
    pub(super) fn has_room_again(&self) -> bool {
        self.is_blocked && self.reported() != self.read_up_to
    }

    #[inline(always)]
    pub(super) fn notice_room(&mut self) -> bool {
        let has_room = self.has_room_again();
        self.is_blocked &= !has_room;
        has_room
    }

    pub(super) fn arm(&self) {
        if self.is_blocked {
            self.lane.writer_sleeps.raise();
        }
    }

    pub(super) fn close(&self) {
        self.lane.span.atomic(WRITER_CLOSED).store(1, Relaxed);
        // SeqCst: visible before any buffer that was on offer is written again.
        fence(SeqCst);
    }
}

pub(super) struct Reader {
    lane: Lane,
    reported: u64,
}

impl Reader {
    pub(super) fn new(span: Span) -> Self {
        Self { lane: Lane::new(span), reported: 0 }
    }

    #[inline(always)]
    pub(super) fn is_ready(&self) -> bool {
        // Relaxed: nothing is read on the strength of it.
        let frame = self.lane.frame();
        // A header of full length ends in the second line, which is then fetched alongside.
        frame.load::<u8>(LINE);
        self.lane.first_word(frame).load(Relaxed) >> 16 == self.lane.stamp
    }

    /// The frame stays put until [`Self::report_room`]. One of impossible length is left where it is.
    #[inline(always)]
    pub(super) fn next(&mut self) -> Option<Span> {
        let frame = self.lane.frame();
        // Acquire: pairs with `commit`.
        let word = self.lane.first_word(frame).load(Acquire);
        if word >> 16 != self.lane.stamp {
            return None;
        }
        let len = usize::from(word as u16);
        if !(HEAD..=MAX_FRAME).contains(&len) {
            return None;
        }
        self.lane.pass(len);
        // Between distant cores, a stream of small frames otherwise waits for each of its lines.
        let ahead = self.lane.frame().as_ptr().wrapping_add(READ_AHEAD);
        [0, LINE].into_iter().for_each(|line| prefetch_for_read(ahead.wrapping_add(line)));
        Some(frame.cut(0, len))
    }

    #[cold]
    pub(super) fn is_stuck(&self) -> bool {
        // Relaxed: nothing is read on the strength of it.
        let word = self.lane.first_word(self.lane.frame()).load(Relaxed);
        word >> 16 == self.lane.stamp && !(HEAD..=MAX_FRAME).contains(&usize::from(word as u16))
    }

    /// Returns whether the writer has to be woken.
    #[inline(always)]
    pub(super) fn report_room(&mut self) -> bool {
        if self.lane.position() - self.reported < REPORT_EVERY {
            return false;
        }
        self.reported = self.lane.position();
        // Release: pairs with `Writer::reported`.
        self.lane.span.atomic(READ_UP_TO).store(self.reported, Release);
        self.lane.writer_sleeps.needs_waking()
    }

    pub(super) fn arm(&self) {
        self.lane.reader_sleeps.raise();
    }

    pub(super) fn disarm(&self) {
        self.lane.reader_sleeps.lower();
    }

    pub(super) fn writer_has_closed(&self) -> bool {
        // Acquire: the copy that came before is not read after the flag. Pairs with `close`.
        fence(Acquire);
        self.lane.span.atomic(WRITER_CLOSED).load(Relaxed) != 0
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::memory::{Mapping, Placement};
    use crate::testing::seeded;
    use proptest::prelude::*;

    proptest! {
        #![proptest_config(seeded(16))]

        /// Every body is full of the next lap's stamp, or now and then of the one after.
        #[test]
        fn old_bytes_never_pass_for_a_frame(
            lens in prop::collection::vec(prop_oneof![HEAD..=2 * LINE, 65..68_usize], 1..20),
            large_every in prop_oneof![Just(usize::MAX), 500..3000_usize],
            forged_every in 1..2000_usize,
        ) {
            let memory = Mapping::create("test", LANE_LEN, Placement::default()).unwrap().0;
            // SAFETY: the mapping outlives both ends.
            let span = unsafe { memory.span(Span::PRIVATE) };
            let (mut writer, mut reader) = (Writer::new(span), Reader::new(span));
            for (nth, &len) in (1..5000).zip(lens.iter().cycle()) {
                let len = if nth % large_every == 0 { MAX_FRAME } else { len };
                let laps = if nth % forged_every == 0 { 1 } else { 2 };
                let forged = stamp(writer.lane.position() + laps * CAPACITY as u64) << 16 | 16;
                let body = forged.to_le_bytes().repeat(len / 4);
                writer.reserve(len).unwrap().write(4, &body[..len - 4]);
                writer.commit(len);
                writer.flush();
                prop_assert_eq!(reader.next().map(Span::len), Some(len));
                prop_assert!(!reader.is_ready());
                reader.report_room();
            }
        }
    }
}
