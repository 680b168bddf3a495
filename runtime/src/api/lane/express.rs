//! Reaping the commonest completions the short way.

use super::{Lane, State};
use crate::api::{Buffers, Completion, Connection, Event, Request};
use crate::layout::report_flags::{BODY, MORE};
use crate::layout::{Header, Kind};
use std::mem;

impl Lane {
    /// The first word of the next entry, if that is the plain success of a plain operation.
    #[inline(always)]
    pub(in crate::api) fn next_express(&self) -> Option<u64> {
        let first = self.completions.first()?;
        let (kind, flags) = ((first >> 16) as u8, (first >> 24) as u8);
        let slot = self.slots.get(usize::from((first >> 32) as u16))?;
        let is_plain = kind <= Kind::Message as u8 && flags & !(MORE | BODY) == 0 && !slot.is_rare;
        if is_plain && slot.state == State::Awaited && self.decided.is_none() {
            Some(first)
        } else {
            None
        }
    }

    /// As [`Self::reap`], reading only the words that are needed. All that can panic comes first:
    /// then the result is written in place, where otherwise it would be pieced together and copied.
    #[inline(always)]
    pub(in crate::api) fn reap_express(&mut self, first: u64) -> Completion {
        const DONE: u8 = Kind::Done as u8;
        const REPLY: u8 = Kind::Reply as u8;
        const REQUEST: u8 = Kind::Request as u8;
        let (flags, index) = ((first >> 24) as u8, (first >> 32) as u16);
        let queue = &self.completions;
        let (user_data, connection, buffer) =
            (queue.word(1), Connection(queue.word(2)), queue.word(4));
        let request = Request { connection, session: queue.word(5), id: queue.word(3) };
        let mut header = Header { len: (first >> 8) as u8, ..Header::default() };
        if header.len != 0 {
            header.words = queue.header().read_value(0);
        }
        self.completions.skip();
        let more = flags & MORE != 0;
        if more {
            self.count_event();
        } else {
            self.slots[usize::from(index)].state = State::Free;
            self.free.push(index);
            self.awaited -= 1;
        }
        // A receive has no body of its own, so this is right for its events too.
        let sent = &mut self.slots[usize::from(index)].sent;
        Completion {
            user_data,
            connection,
            more,
            result: Ok(match (first >> 16) as u8 {
                DONE => Event::Done,
                REPLY => Event::Reply((buffer >> 32) as usize),
                REQUEST => Event::Request(request),
                _ => Event::Message,
            }),
            header,
            sent: mem::replace(sent, Buffers::None),
            destination: Buffers::None,
            body: if flags & BODY == 0 {
                None
            } else {
                Some(self.received(buffer as u32, (buffer >> 32) as u32))
            },
        }
    }
}
