//! The reactor's ends of a client's completion queues.

use crate::layout::{Cqe, EVENTS, HeaderView, Producer, Segment};

struct CqProducer {
    queue: Producer,
    /// For the events of multishot operations. Final completions always have room.
    event_room: usize,
    /// Its own bit of `posted`.
    bit: u128,
}

pub(crate) struct Completions {
    queues: Box<[CqProducer]>,
    /// A bit for each ring that has had a completion since they were last taken from here.
    posted: u128,
}

impl Completions {
    pub(super) fn new(segment: &Segment) -> Self {
        let rings = segment.geometry.rings;
        let queue = |ring: usize| {
            let parts = segment.ring(ring);
            let queue = Producer::new(parts.completions).with_long_headers(parts.long_headers[1]);
            CqProducer { queue, event_room: EVENTS, bit: 1 << ring }
        };
        Self { queues: (0..rings).map(queue).collect(), posted: 0 }
    }

    #[inline(always)]
    pub(super) fn post(&mut self, ring: u8, cqe: Cqe, header: HeaderView<'_>) {
        let producer = &mut self.queues[usize::from(ring)];
        producer.queue.push_view(&cqe.encode()[..cqe.words_used()], header);
        self.posted |= producer.bit;
    }

    #[inline]
    pub(crate) fn prefetch(&self, ring: u8) {
        self.queues[usize::from(ring)].queue.prefetch_next();
    }

    /// For the ring's next completion.
    pub(super) fn set_times(&mut self, ring: u8, times: [u64; 2]) {
        let queue = &mut self.queues[usize::from(ring)].queue;
        (6..).zip(times).for_each(|(word, time)| queue.set_word(word, time));
    }

    #[inline]
    pub(crate) fn event_room(&mut self, ring: u8) -> &mut usize {
        &mut self.queues[usize::from(ring)].event_room
    }

    /// Whether the ring's application has so many events to reap that more might have to be parked.
    #[inline(always)]
    pub(crate) fn is_behind(&self, ring: u8) -> bool {
        self.queues[usize::from(ring)].event_room <= EVENTS / 2
    }

    /// Returns whether the ring had room for events already.
    pub(crate) fn events_reaped(&mut self, ring: u8, count: u64) -> bool {
        let room = self.event_room(ring);
        std::mem::replace(room, room.saturating_add(count as usize).min(EVENTS)) != 0
    }

    /// The completions from the application's `place` on.
    pub(crate) fn unread(&self, ring: u8, place: usize) -> impl Iterator<Item = Cqe> + use<> {
        self.queues[usize::from(ring)].queue.read_back(place).map(|fields| Cqe::decode(&fields))
    }

    #[inline]
    pub(crate) fn has_posted(&self) -> bool {
        self.posted != 0
    }

    /// Leaves out the bit of the ring that is `awake`.
    #[inline]
    pub(crate) fn take_posted(&mut self, awake: Option<u8>) -> u128 {
        std::mem::take(&mut self.posted)
            & !awake.map_or(0, |ring| self.queues[usize::from(ring)].bit)
    }
}
