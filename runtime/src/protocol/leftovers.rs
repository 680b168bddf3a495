//! The one-way messages that a connection which reconnects keeps from its past sessions, until it has a receive.
//!
//! To the pool, their buffers are the application's already, so no session has to account for them.

use super::SessionId;
use super::delivery::Delivery;
use super::ops::OpIndex;
use super::state::ClientState;
use crate::layout::{Cqe, Header, Kind};
use std::collections::VecDeque;

/// With this many, or `max_message` bytes, no further session's are kept: an application may never receive.
const MAX_LEFTOVERS: usize = 1024;

struct Leftover {
    id: u64,
    header: Header,
    page: Option<u32>,
    len: usize,
    session: SessionId,
}

#[derive(Default)]
pub(crate) struct Leftovers(VecDeque<Leftover>);

impl Leftovers {
    #[inline]
    pub(crate) fn len(&self) -> usize {
        self.0.len()
    }

    /// Takes those of a session that has ended, all of which are whole. Returns how many it has no room for.
    pub(super) fn take(&mut self, state: &mut ClientState, delivery: &mut Delivery) -> usize {
        let parked = delivery.parked.iter(&state.inbound.order);
        let one_way = Vec::from_iter(parked.filter(|&index| state.inbound[index].is_one_way()));
        let bytes: usize = self.0.iter().map(|it| it.len).sum();
        if self.0.len() >= MAX_LEFTOVERS || bytes >= state.limits.params.max_message {
            return one_way.len();
        }
        for index in one_way {
            let (inbound, header) = (state.inbound[index], state.inbound.headers.get(index));
            let (page, len, session) = (inbound.page(), inbound.source.len, delivery.session);
            self.0.push_back(Leftover { id: inbound.id, header, page, len, session });
            delivery.parked.remove(&mut state.inbound.order, index);
            state.inbound.remove(index);
            state.rx.hand_over(session.index(), page, inbound.backing);
        }
        0
    }

    /// If it cannot deliver all, the connection is served again once it can go on.
    pub(crate) fn deliver(&mut self, state: &mut ClientState, receive: Option<OpIndex>) {
        while let Some(&Leftover { id, ref header, page, len, session }) = self.0.front() {
            let cqe = Cqe::with_body(Kind::Message, page, len);
            let cqe = Cqe { connection: session.handle, session: session.number, value: id, ..cqe };
            if !receive.is_some_and(|receive| state.ops.emit(receive, cqe, header.view())) {
                return state.await_application(session.index(), receive);
            }
            self.0.pop_front();
        }
    }

    pub(crate) fn discard(&mut self, state: &mut ClientState) {
        self.0
            .drain(..)
            .filter_map(|it| it.page)
            .for_each(|page| _ = state.release_buffer(page.into()));
    }
}
