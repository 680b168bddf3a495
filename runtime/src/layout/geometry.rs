//! Where everything lies in a client's two memfds, worked out from its settings by each side.

use super::entry::Extent;
use super::info_table::{CANCELLED_WORDS, InfoTable, RECORD_WORDS};
use super::queue::ENTRY_WORDS;
use super::release::{ReleaseReader, ReleaseWriter};
use crate::config::Config;
use crate::error::{Error, ErrorKind, Result};
use crate::level::{DEEPEST_REQUEST, LEVELS};
use crate::memory::{Arena, HintSlot, Mapping, PAGE, STRIDE, SleepFlag, Span, Words};
use crate::wire::{MAX_HEADER, MAX_SMALL, VERSION};
use std::sync::Arc;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};

const MAGIC: u64 = u64::from_le_bytes(*b"verbring");

/// The most buffers in one list: their table fills a page.
pub const MAX_PARTS: usize = PAGE / Extent::SIZE;
/// The longest address list, in bytes.
pub(crate) const MAX_ADDRESS: usize = 2048;
pub(crate) const MAX_LISTENERS: usize = 64;

/// Slots past `ring_depth` that each level of requests has beyond the one before: a whole fan-out.
pub(crate) const RESERVED_FOR_LEVEL: usize = 33;
/// Slots past those that only replies, cancels and closes may take.
pub(crate) const RESERVED_FOR_REPLIES: usize = 64;
/// Slots past those that only cancels and closes may take.
const RESERVED_FOR_CONTROL: usize = 15;
/// All of those. Two more are kept, for `Abandon` and `Timer`.
pub(crate) const RESERVED: usize =
    DEEPEST_REQUEST as usize * RESERVED_FOR_LEVEL + RESERVED_FOR_REPLIES + RESERVED_FOR_CONTROL;
/// Further slots for deeper operations that last, which would keep a level's for good.
pub(crate) const LASTING: usize = 256;
/// Events of multishot operations that may wait unreaped in one completion queue.
pub(crate) const EVENTS: usize = 256;
/// In how many parts an application gives that room back, each with an entry that has no slot.
pub(crate) const EVENT_REPORTS: usize = 4;

/// The pages of one small receive buffer.
pub(crate) const SMALL_PAGES: usize = MAX_SMALL / PAGE;

/// The area for lists' tables and for addresses.
pub(crate) const TABLES_LEN: usize = 256 << 10;

/// Flags lie this far apart, since neighbouring cache lines are fetched in pairs.
const LINE: usize = 128;
const ENTRY: usize = ENTRY_WORDS * 8;

/// The pool is the send arena, the small receive buffers, the tables, then the receive arena. The control
/// segment is a page of flags, the rings, the release queue, the info table, then any long headers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Geometry {
    pub rings: usize,
    pub slots: usize,
    pub connections: usize,
    pub max_header: usize,
    /// Room for one message of any size. The send arena ends in one, and the receive arena in several.
    pub reserve: usize,
    pub receive_reserves: usize,
    pub send_general: usize,
    pub receive_general: usize,
    /// Small buffers for requests: one for each connection, and the rest to lend.
    pub request_buffers: usize,
    /// Small buffers that are set aside for the replies to calls.
    pub reply_buffers: usize,
}

impl Geometry {
    /// `config` has passed its check.
    pub(crate) fn new(config: &Config) -> Self {
        let reserve = config.max_message.next_multiple_of(STRIDE);
        let general = |bytes: usize| (bytes - config.max_message).next_multiple_of(STRIDE);
        Self {
            rings: config.max_rings,
            slots: config.ring_depth + RESERVED + 2 + LASTING,
            connections: config.max_connections,
            max_header: config.max_header,
            reserve,
            receive_reserves: if config.forwarding { LEVELS - 1 } else { 1 },
            send_general: general(config.send_bytes),
            receive_general: general(config.receive_bytes),
            request_buffers: config.max_connections + config.small_buffers / 2,
            reply_buffers: config.small_buffers.div_ceil(2),
        }
    }

    pub(crate) fn small_start(&self) -> usize {
        self.send_general + self.reserve
    }

    pub(crate) fn small_buffers(&self) -> usize {
        self.request_buffers + self.reply_buffers
    }

    pub(crate) fn tables_start(&self) -> usize {
        self.small_start() + self.small_buffers() * MAX_SMALL
    }

    pub(crate) fn receive_start(&self) -> usize {
        self.tables_start() + TABLES_LEN
    }

    pub(crate) fn pool_len(&self) -> usize {
        self.receive_start() + self.receive_general + self.receive_reserves * self.reserve
    }

    pub(crate) fn send_arena(&self) -> Arena {
        Arena::new(0, self.send_general, self.reserve)
    }

    /// One entry for each slot, and the `Reaped` entries that can be under way.
    fn submissions_len(&self) -> usize {
        (self.slots + EVENT_REPORTS) * ENTRY
    }

    /// A final completion and a `Released` for each slot, and the events.
    fn completions_len(&self) -> usize {
        (2 * self.slots + EVENTS) * ENTRY
    }

    fn ring_start(&self, ring: usize) -> usize {
        PAGE + ring * (2 * LINE + self.submissions_len() + self.completions_len())
    }

    /// A word for each page, and for the regions that may be dropped and allocations granted.
    fn releases_len(&self) -> usize {
        (self.pool_len() / PAGE + 2 * self.rings * self.slots).next_power_of_two() * 8
    }

    fn records_len(&self) -> usize {
        (self.connections + MAX_LISTENERS) * RECORD_WORDS * 8
    }

    /// The room for long headers beside a queue of `len` bytes.
    fn long_headers_for(&self, len: usize) -> usize {
        let each =
            if self.max_header > MAX_HEADER { self.max_header.next_multiple_of(64) } else { 0 };
        len / ENTRY * each
    }

    fn long_headers_start(&self, ring: usize) -> usize {
        let tables = self.releases_len() + self.records_len() + CANCELLED_WORDS * 8;
        let each = self.long_headers_for(self.submissions_len() + self.completions_len());
        self.ring_start(self.rings) + tables + ring * each
    }

    pub(crate) fn control_len(&self) -> usize {
        self.long_headers_start(self.rings)
    }
}

/// One ring's share of the control segment.
pub(crate) struct RingParts {
    pub hint: HintSlot,
    pub application_sleeps: SleepFlag,
    pub submissions: Words,
    pub completions: Words,
    /// Of the submissions, and of the completions.
    pub long_headers: [Span; 2],
}

/// A client's control segment. Whoever takes parts out of it keeps a clone beside them.
#[derive(Clone)]
pub(crate) struct Segment {
    pub geometry: Geometry,
    /// Whether the reactor has stopped, and whether a peer has been given the pool.
    flags: Words,
    mapping: Arc<Mapping>,
}

impl Segment {
    /// Marks fresh memory of `control_len` bytes as a segment.
    pub(crate) fn format(mapping: Mapping, geometry: Geometry) -> Self {
        let segment = Self::over(mapping, geometry);
        segment.span().store(0, &segment.signature());
        segment
    }

    /// Takes on a segment that another process formatted.
    pub(crate) fn open(mapping: Mapping, geometry: Geometry) -> Result<Self> {
        if mapping.len() >= geometry.control_len() {
            let segment = Self::over(mapping, geometry);
            if segment.span().load::<[u64; 4]>(0) == segment.signature() {
                return Ok(segment);
            }
        }
        let detail = "the shared memory has another layout; upgrade the older side";
        Err(Error::new(ErrorKind::VersionMismatch, detail))
    }

    fn over(mapping: Mapping, geometry: Geometry) -> Self {
        // SAFETY: the words are kept beside the mapping.
        let flags = Words::over(unsafe { mapping.span(Span::PRIVATE) }.cut(LINE, 16));
        Self { geometry, flags, mapping: Arc::new(mapping) }
    }

    fn signature(&self) -> [u64; 4] {
        [MAGIC, VERSION.into(), self.geometry.control_len() as u64, self.geometry.pool_len() as u64]
    }

    fn span(&self) -> Span {
        // SAFETY: whoever keeps a part keeps a clone of `self`, and so the mapping.
        unsafe { self.mapping.span(Span::PRIVATE) }
    }

    fn words(&self, start: usize, len: usize) -> Words {
        Words::over(self.span().cut(start, len))
    }

    /// Says that no further completion will come.
    pub(crate) fn set_stopped(&self) {
        // Release: every completion before this is visible to whoever sees it.
        self.flags[0].store(1, Release);
    }

    #[inline]
    pub(crate) fn is_stopped(&self) -> bool {
        // Acquire: pairs with `set_stopped`.
        self.flags[0].load(Acquire) != 0
    }

    /// Says that a peer on this host reads bodies from the pool.
    pub(crate) fn set_pool_shared(&self) {
        // Relaxed: advice on which pages to use.
        self.flags[1].store(1, Relaxed);
    }

    #[inline]
    pub(crate) fn is_pool_shared(&self) -> bool {
        // Relaxed: as above.
        self.flags[1].load(Relaxed) != 0
    }

    pub(crate) fn release_hint(&self) -> HintSlot {
        HintSlot(self.words(2 * LINE, 8))
    }

    pub(crate) fn raise_send_high_water(&self, bytes: usize) {
        // Relaxed: a statistic.
        self.words(3 * LINE, 8)[0].fetch_add(bytes as u64, Relaxed);
    }

    /// As the application tells it, within what is possible.
    pub(crate) fn send_high_water(&self) -> u64 {
        // Relaxed: a statistic.
        self.words(3 * LINE, 8)[0].load(Relaxed).min(self.geometry.small_start() as u64)
    }

    /// For an operation whose deadline has passed before the reactor saw it.
    pub(crate) fn count_timeout(&self) {
        // Relaxed: a statistic.
        self.words(3 * LINE + 8, 8)[0].fetch_add(1, Relaxed);
    }

    /// As the application tells it.
    pub(crate) fn timeouts(&self) -> u64 {
        // Relaxed: a statistic.
        self.words(3 * LINE + 8, 8)[0].load(Relaxed)
    }

    /// For operations that have failed in any other way before the reactor saw them.
    pub(crate) fn count_failures(&self, count: u64) {
        // Relaxed: a statistic.
        self.words(3 * LINE + 16, 8)[0].fetch_add(count, Relaxed);
    }

    /// As the application tells it, with the timeouts.
    pub(crate) fn failures(&self) -> u64 {
        // Relaxed: a statistic.
        self.words(3 * LINE + 16, 8)[0].load(Relaxed).saturating_add(self.timeouts())
    }

    pub(crate) fn ring(&self, ring: usize) -> RingParts {
        let (start, geometry) = (self.geometry.ring_start(ring), &self.geometry);
        let completions = start + 2 * LINE + geometry.submissions_len();
        let long = self.span().skip(geometry.long_headers_start(ring));
        let [first, second] = [geometry.submissions_len(), geometry.completions_len()]
            .map(|len| geometry.long_headers_for(len));
        RingParts {
            long_headers: [long.cut(0, first), long.cut(first, second)],
            hint: HintSlot(self.words(start, 8)),
            application_sleeps: SleepFlag::new(self.words(start + LINE, 8)),
            submissions: self.words(start + 2 * LINE, geometry.submissions_len()),
            completions: self.words(completions, geometry.completions_len()),
        }
    }

    /// Raises or lowers a ring's wake flag, and returns what it was.
    pub(crate) fn swap_wake_flag(&self, ring: u8, is_raised: bool) -> bool {
        let flag = self.words(self.geometry.ring_start(ring.into()) + LINE / 2, 8);
        // AcqRel: what any waker did before raising it comes before the completion of lowering it.
        flag[0].swap(is_raised.into(), AcqRel) != 0
    }

    fn releases(&self) -> Words {
        self.words(self.geometry.ring_start(self.geometry.rings), self.geometry.releases_len())
    }

    pub(crate) fn release_writer(&self) -> ReleaseWriter {
        ReleaseWriter::new(self.releases())
    }

    pub(crate) fn release_reader(&self) -> ReleaseReader {
        ReleaseReader::new(self.releases())
    }

    pub(crate) fn info_table(&self) -> InfoTable {
        let geometry = &self.geometry;
        let records = geometry.ring_start(geometry.rings) + geometry.releases_len();
        let cancelled = self.words(records + geometry.records_len(), CANCELLED_WORDS * 8);
        InfoTable::new(self.words(records, geometry.records_len()), cancelled)
    }
}
