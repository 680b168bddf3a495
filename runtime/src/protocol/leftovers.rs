//! The one-way messages that a connection which reconnects keeps from its past sessions, until it has a receive.
//!
//! To the pool, their buffers are the application's already, so no session has to account for them.

use super::SessionId;
use super::delivery::Delivery;
use super::ops::OpIndex;
use super::state::ClientState;
use crate::layout::{Cqe, Header, Kind};
use std::collections::LinkedList;

/// What later sessions may add to a connection's, since an application may never receive. Those have only small bodies.
const MAX_ADDED: usize = 64;

struct Leftover {
    id: u64,
    header: Header,
    page: Option<u32>,
    len: usize,
    session: SessionId,
}

#[derive(Default)]
pub(crate) struct Leftovers {
    messages: LinkedList<Leftover>,
    /// How many there may be, once there are some.
    limit: usize,
}

impl Leftovers {
    pub(super) const BYTES_EACH: usize = size_of::<Leftover>() + 2 * size_of::<usize>();

    pub(crate) fn len(&self) -> usize {
        self.messages.len()
    }

    /// How many more it could take.
    pub(crate) fn room(&self, state: &ClientState) -> usize {
        let own = if self.messages.is_empty() { usize::MAX } else { self.limit - self.len() };
        own.min(state.room_for_leftovers)
    }

    /// Takes those of a session that has ended, all of which are whole. Returns how many it has no room for.
    pub(super) fn take(&mut self, state: &mut ClientState, delivery: &mut Delivery) -> usize {
        let parked = delivery.parked.iter(&state.inbound.order);
        let one_way = Vec::from_iter(parked.filter(|&index| state.inbound[index].is_one_way()));
        if self.messages.is_empty() {
            self.limit = one_way.len() + MAX_ADDED;
        }
        let count = one_way.len().min(self.room(state));
        state.room_for_leftovers -= count;
        for &index in &one_way[..count] {
            let (inbound, header) = (state.inbound[index], state.inbound.headers.get(index));
            let (page, len, session) = (inbound.page(), inbound.source.len, delivery.session);
            self.messages.push_back(Leftover { id: inbound.id, header, page, len, session });
            delivery.parked.remove(&mut state.inbound.order, index);
            state.inbound.remove(index);
            state.rx.hand_over(session.index(), page, inbound.backing);
        }
        one_way.len() - count
    }

    /// If it cannot deliver all, the connection is served again once it can go on.
    pub(crate) fn deliver(&mut self, state: &mut ClientState, receive: Option<OpIndex>) {
        while let Some(&Leftover { id, ref header, page, len, session }) = self.messages.front() {
            let cqe = Cqe::with_body(Kind::Message, page, len);
            let cqe = Cqe { connection: session.handle, session: session.number, value: id, ..cqe };
            if !receive.is_some_and(|receive| state.ops.emit(receive, cqe, header.view())) {
                return state.await_application(session.index(), receive);
            }
            self.messages.pop_front();
            state.room_for_leftovers += 1;
        }
    }

    pub(crate) fn discard(self, state: &mut ClientState) {
        state.room_for_leftovers += self.len();
        let pages = self.messages.into_iter().filter_map(|it| it.page);
        pages.for_each(|page| _ = state.release_buffer(page.into()));
    }
}
