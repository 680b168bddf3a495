//! A client's listeners. Their sockets are the control plane's.

use super::resources::{Env, Resources};
use crate::control::Request;
use crate::error::{Error, ErrorKind};
use crate::excess::Measure;
use crate::layout::sqe_flags::GROUP;
use crate::layout::{Cqe, HeaderView, Kind, MAX_LISTENERS, Record};
use crate::link::address::{Address, Purpose};
use crate::protocol::{ClientState, OpIndex, Stage};
use std::sync::Arc;

/// Its listen has one hold until the control plane has let go, so that the address is free by
/// the time that the listen completes.
struct Listener {
    /// Names its record in the info table, and it to the control plane.
    key: u64,
    listen: OpIndex,
    /// Whether `Listening` waits for room in the ring.
    is_untold: bool,
}

pub(super) struct Listeners {
    table: Box<[Option<Listener>]>,
    /// Their records follow the connections'.
    first_record: usize,
}

impl Listeners {
    pub(super) fn new(first_record: usize) -> Self {
        Self { table: (0..MAX_LISTENERS).map(|_| None).collect(), first_record }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.table.iter().all(Option::is_none)
    }

    pub(super) fn listens(&self) -> impl Iterator<Item = OpIndex> {
        self.table.iter().flatten().map(|listener| listener.listen)
    }

    fn place(&mut self, key: u64) -> &mut Option<Listener> {
        &mut self.table[usize::from(key as u16) - self.first_record]
    }

    /// The listen that hears of a listener's peers, unless it is ending.
    pub(super) fn active(&mut self, state: &mut ClientState, key: u64) -> Option<OpIndex> {
        self.tell(state);
        let listen = self.place(key).as_ref().filter(|listener| listener.key == key)?.listen;
        (state.ops[listen].stage == Stage::Active).then_some(listen)
    }

    pub(super) fn listen(
        &mut self,
        res: &mut Resources,
        env: &Env,
        listen: OpIndex,
    ) -> Result<(), ErrorKind> {
        // Places are taken in turn, so that a record outlasts its listener.
        let (serial, state) = (res.state.next_serial(), &mut res.state);
        let mut places = (0..MAX_LISTENERS).map(|step| (serial as usize + step) % MAX_LISTENERS);
        let place = places.find(|&place| self.table[place].is_none());
        let place =
            place.ok_or_else(|| state.ops.exceed(listen, Measure::Listeners, 1, MAX_LISTENERS))?;
        let key = serial << 16 | (self.first_record + place) as u64;
        self.table[place] = Some(Listener { key, listen, is_untold: false });
        state.ops[listen].holds = 1;
        let text = state.address(listen);
        match Address::parse_for(Purpose::Listen, &text) {
            Ok(addresses) => {
                let group = (state.ops[listen].flags & GROUP != 0).then_some(text);
                env.control.send(Request::Listen {
                    member: Arc::clone(&res.member),
                    key,
                    addresses,
                    group,
                });
            }
            Err(error) => self.ended(state, key, Some(error)),
        }
        Ok(())
    }

    pub(super) fn bound(&mut self, state: &mut ClientState, key: u64, addresses: String) {
        state.post_record(key, Record::Listener(addresses));
        if let Some(listener) = self.place(key) {
            listener.is_untold = true;
        }
        self.tell(state);
    }

    /// Posts each `Listening` that there is room for.
    pub(super) fn tell(&mut self, state: &mut ClientState) {
        for Listener { key, listen, is_untold } in self.table.iter_mut().flatten() {
            if *is_untold && state.ops[*listen].stage == Stage::Active {
                let listening = Cqe { value: *key, ..Cqe::of(Kind::Listening) };
                *is_untold = !state.ops.emit(*listen, listening, HeaderView::EMPTY);
            }
        }
    }

    pub(super) fn stop(&self, res: &mut Resources, env: &Env, listen: OpIndex, why: ErrorKind) {
        res.state.ops.fail_once_released(listen, why);
        if let Some(listener) =
            self.table.iter().flatten().find(|listener| listener.listen == listen)
        {
            env.control
                .send(Request::Unlisten { member: Arc::clone(&res.member), key: listener.key });
        }
    }

    pub(super) fn ended(&mut self, state: &mut ClientState, key: u64, error: Option<Error>) {
        let Some(Listener { listen, .. }) = self.place(key).take() else { return };
        if state.ops[listen].stage == Stage::Active {
            let cqe = state.explain(key, Kind::Failed, &error.unwrap_or(ErrorKind::Closed.into()));
            state.ops.conclude(listen, cqe, HeaderView::EMPTY);
        }
        state.ops.unhold(listen);
    }
}
