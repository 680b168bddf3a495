//! Reaping the commonest completions the short way.

use super::{Lane, State};
use crate::api::{Buffers, Completion, Connection, Event, Request};
use crate::layout::Kind;
use crate::layout::report_flags::{BODY, MORE};
use std::hint::cold_path;
use std::mem;

// Each kind with its flags, but for `BODY`.
const DONE: u16 = Kind::Done as u16;
const REPLY: u16 = Kind::Reply as u16;
const REQUEST: u16 = Kind::Request as u16 | (MORE as u16) << 8;
const MESSAGE: u16 = Kind::Message as u16 | (MORE as u16) << 8;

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
        let kind = (first >> 16) as u16 & !(u16::from(BODY) << 8);
        let more = flags & MORE != 0;
        if kind == DONE {
            overwrite(&mut out.result, Ok(Event::Done));
        } else if kind == REQUEST {
            let request = Request { connection, session: queue.word(5), id: queue.word(3) };
            overwrite(&mut out.result, Ok(Event::Request(request)));
        } else if kind == REPLY {
            overwrite(&mut out.result, Ok(Event::Reply((buffer() >> 32) as usize)));
        } else if kind == MESSAGE {
            overwrite(&mut out.result, Ok(Event::Message));
        } else {
            cold_path();
            return false;
        }
        (out.user_data, out.connection, out.more) = (queue.word(1), connection, more);
        out.header.len = usize::from((first >> 8) as u8);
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
