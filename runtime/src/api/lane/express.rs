//! Reaping the commonest completions the short way.

use super::{Lane, State};
use crate::api::{Buffers, Completion, Connection, Event, Request};
use crate::layout::Kind;
use crate::layout::report_flags::{BODY, MORE};
use std::hint::cold_path;
use std::mem;

const DONE: u8 = Kind::Done as u8;
const REPLY: u8 = Kind::Reply as u8;
const REQUEST: u8 = Kind::Request as u8;
const MESSAGE: u8 = Kind::Message as u8;

impl Lane {
    /// As [`Self::reap`], if the next entry is the plain success of a plain operation. It reads and
    /// writes only the words that are needed. `out` must own nothing.
    #[inline(always)]
    pub(in crate::api) fn reap_express(&mut self, out: &mut Completion) -> bool {
        let queue = &self.completions;
        let Some(first) = queue.first() else { return false };
        let (flags, index) = ((first >> 24) as u8, (first >> 32) as u16);
        let Some(slot) = self.slots.get_mut(usize::from(index)) else { return false };
        if slot.state != State::Awaited || slot.is_rare || self.decided.is_some() {
            cold_path();
            return false;
        }
        let (connection, buffer) = (Connection(queue.word(2)), || queue.word(4));
        let (event, more) = match ((first >> 16) as u8, flags & !BODY) {
            (DONE, 0) => (Event::Done, false),
            (REPLY, 0) => (Event::Reply((buffer() >> 32) as usize), false),
            (REQUEST, MORE) => {
                let request = Request { connection, session: queue.word(5), id: queue.word(3) };
                (Event::Request(request), true)
            }
            (MESSAGE, MORE) => (Event::Message, true),
            _ => {
                cold_path();
                return false;
            }
        };
        overwrite(&mut out.result, Ok(event));
        (out.user_data, out.connection, out.more) = (queue.word(1), connection, more);
        out.header.len = (first >> 8) as u8;
        if out.header.len != 0 {
            out.header.words = queue.header().read_value(0);
        }
        if !more {
            slot.state = State::Free;
            if !matches!(slot.sent, Buffers::None) {
                mem::swap(&mut out.sent, &mut slot.sent);
            }
        }
        if flags & BODY != 0 {
            let buffer = buffer();
            overwrite(&mut out.body, Some(self.received(buffer as u32, (buffer >> 32) as u32)));
        }
        self.completions.skip();
        if more {
            self.count_event();
        } else {
            self.free.push(index);
            self.awaited -= 1;
        }
        true
    }
}

/// Overwrites what owns nothing, without asking what it was.
#[inline(always)]
fn overwrite<T>(place: &mut T, value: T) {
    mem::forget(mem::replace(place, value));
}
