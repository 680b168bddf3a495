//! The operations that the reactor carries out itself, and ending any operation early.

use super::added_memory::{self, Removals};
use super::connection::{Connection, Phase};
use super::connections::Connections;
use super::listeners::Listeners;
use super::resources::{Env, Resources};
use super::waits::Waits;
use crate::error::{Error, ErrorKind, Reason};
use crate::layout::close_modes::{BEGIN_CLOSE, CUT};
use crate::layout::sqe_flags::RECONNECT;
use crate::layout::{Geometry, HeaderView, Kind, LOCAL_CONNECTION, Opcode};
use crate::link::data::PARTING;
use crate::protocol::{ConnIndex, Exposures, Op, OpIndex, OpTable, Refusal, Stage};
use crate::sys::nanos;
use std::collections::VecDeque;

#[derive(Clone, Copy)]
struct Shutdown {
    /// The operation, if one waits for it.
    waiter: Option<OpIndex>,
    /// While the application still has calls to answer, for which it may need any connection: where one
    /// was last found.
    serving: Option<ConnIndex>,
    /// For how long some connection has been dialling meanwhile.
    dialling: u64,
}

/// The nanoseconds for which a shutdown lets dials go on. Calls that wait for a dead peer must fail in time to be answered.
const DIALLING: u64 = 500_000_000;

/// A connect that waits for the place of a connection that is leaving.
#[derive(Clone, Copy)]
struct WaitingConnect {
    id: u64,
    until: u64,
}

/// What those operations leave behind for later polls.
pub(super) struct CommandState {
    /// Regions that the client has exposed to itself.
    local: Exposures,
    removals: Removals,
    shutdown: Option<Shutdown>,
    connects: VecDeque<WaitingConnect>,
    /// Whether a removal, a shutdown or a connect may be waiting for other operations to end.
    pub is_waiting: bool,
    pub waits: Waits,
    /// Room for the operations that a cancel finds.
    found: Vec<OpIndex>,
    pub timeouts: u64,
}

impl CommandState {
    pub(super) const BYTES_A_SLOT: usize = size_of::<OpIndex>() + Waits::BYTES_A_SLOT;

    pub(super) fn new(max_regions: usize, geometry: &Geometry) -> Self {
        Self {
            local: Exposures::new(max_regions),
            removals: Removals::default(),
            shutdown: None,
            connects: VecDeque::new(),
            is_waiting: false,
            waits: Waits::new(geometry),
            found: Vec::with_capacity(geometry.rings * geometry.slots),
            timeouts: 0,
        }
    }

    /// As [`Connections::connect`]. A shutdown allows it while calls that may have to be passed on are unanswered.
    fn connect(
        &self,
        res: &mut Resources,
        env: &mut Env,
        connections: &mut Connections,
        index: OpIndex,
        may_wait: bool,
    ) -> Result<bool, ErrorKind> {
        match self.shutdown {
            Some(Shutdown { serving: None, .. } | Shutdown { dialling: DIALLING.., .. }) => {
                Err(ErrorKind::Closed)
            }
            shutdown => connections.connect(res, env, index, may_wait, shutdown.is_some()),
        }
    }
}

/// The parts of a client that those operations work on.
pub(super) struct Commands<'a> {
    pub own: &'a mut CommandState,
    pub res: &'a mut Resources,
    pub env: &'a mut Env,
    pub connections: &'a mut Connections,
    pub listeners: &'a mut Listeners,
}

impl Commands<'_> {
    /// Carries out an operation that no open connection took.
    pub(super) fn run(&mut self, index: OpIndex) {
        if let Err(kind) = self.dispatch(index) {
            self.res.state.ops.fail(index, kind);
        }
    }

    fn dispatch(&mut self, index: OpIndex) -> Result<(), ErrorKind> {
        let Self { own, res, env, connections, listeners } = self;
        let Op { opcode, connection: handle, ring, .. } = res.state.ops[index];
        let detail = res.state.ops.detail(index);
        let (argument, operand) = (detail.argument, detail.operand);
        let connection = connections.find(handle).ok_or(ErrorKind::UnknownConnection);
        if matches!(opcode, Opcode::Accept | Opcode::Reject | Opcode::Listen) {
            res.member.set_stalled(None);
        }
        own.is_waiting |= matches!(opcode, Opcode::Connect | Opcode::RemoveMemory);
        let cancelled = match opcode {
            Opcode::Listen | Opcode::Shutdown if own.shutdown.is_some() => {
                return Err(ErrorKind::Closed);
            }
            Opcode::Listen => return listeners.listen(res, env, index),
            Opcode::Connect => {
                if !own.connect(res, env, connections, index, true)? {
                    let until = env.clock.now() + nanos(res.member.params.config.handshake_timeout);
                    // Those that were cancelled stay until their turn, and must not pile up.
                    if own.connects.len() >= res.state.ops.capacity() {
                        own.connects.retain(|it| res.state.ops.find(it.id).is_some());
                    }
                    own.connects.push_back(WaitingConnect { id: res.state.ops[index].id, until });
                }
                return Ok(());
            }
            Opcode::Accept | Opcode::Reject => return connection?.decide(&mut res.state, index),
            Opcode::Receive => return self.receive(index, handle),
            Opcode::Close if argument == BEGIN_CLOSE => {
                connection?.close(res, env, None).map(|()| 0)?
            }
            Opcode::Close if argument == CUT => {
                connection.map(|it| it.cut(res, env, None)).map(|()| 0)?
            }
            Opcode::Close => {
                return connection?.close(res, env, Some(index)).map(|()| self.start_grace(index));
            }
            Opcode::Revoke => return self.start_revoke(index, argument),
            Opcode::AddMemory => return added_memory::add(res, env, index),
            Opcode::RemoveMemory => return own.removals.start(res, index),
            Opcode::Shutdown => {
                self.close_all(Some(index));
                return Ok(());
            }
            Opcode::Alloc => {
                own.waits.start_allocation(&mut res.state, index);
                return Ok(());
            }
            Opcode::Timer => {
                own.waits.start_timer(&res.state, index);
                return Ok(());
            }
            Opcode::Sleep => return Ok(()),
            Opcode::Cancels | Opcode::Wakeups => {
                return res.state.subscriptions.start(&mut res.state.ops, index);
            }
            Opcode::Refuse => {
                let [cause, reason, ..] = res.state.ops.headers.get(index).words;
                let refusal =
                    Refusal { op: Some(index), ..Refusal::parse(argument, [cause, reason]) };
                if let Ok(connection) = connection {
                    connection.refuse(res, env, operand, refusal);
                }
                0
            }
            Opcode::DropOffer => {
                if let Ok(connection) = connection {
                    connection.drop_offer(res, env, argument);
                }
                0
            }
            // The ring has itself ended `operand` that had no slot yet.
            Opcode::Cancel => operand.wrapping_add(self.cancel(
                |ops, found| ops.find_by_user_data((ring, argument), found),
                |op, _| !matches!(op.opcode, Opcode::Cancel | Opcode::Timer),
            )),
            Opcode::CancelAllOn if handle == LOCAL_CONNECTION => operand.wrapping_add(self.cancel(
                |ops, found| found.extend(ops.live()),
                |op, _| op.opcode == Opcode::Flush && op.connection == handle,
            )),
            Opcode::CancelAllOn => {
                connection?;
                operand.wrapping_add(
                    self.cancel(|ops, found| ops.find_transfers(handle, found), |_, _| true),
                )
            }
            Opcode::Abandon => {
                self.refuse_unread(ring, argument as usize);
                self.res.state.subscriptions.abandon(&self.res.state.ops, ring);
                self.res.state.ops.disown(ring);
                self.close_reconnecting(ring);
                // Closing in good order needs no ring.
                self.cancel(
                    |ops, found| found.extend(ops.used_of(ring)),
                    |op, connections| match op.opcode {
                        Opcode::Abandon | Opcode::Close | Opcode::Shutdown => false,
                        Opcode::Connect => {
                            !connections.find(op.connection).is_some_and(|it| it.is_closing)
                        }
                        _ => true,
                    },
                )
            }
            _ if handle == LOCAL_CONNECTION => return own.local.run_locally(&mut res.state, index),
            _ => return Err(connection?.unavailability()),
        };
        self.res.state.ops.complete_with_value(index, cancelled);
        Ok(())
    }

    /// The calls that a dropped ring left unread were never seen, and so count as not sent. Nor has
    /// anybody the handle of a connection that it dialled, or that came in.
    fn refuse_unread(&mut self, ring: u8, place: usize) {
        for cqe in self.res.state.ops.completions.unread(ring, place) {
            let ops = &self.res.state.ops;
            let op = ops.of_ring(ring).nth(cqe.slot.into()).map(|index| &ops[index]);
            let is_dial =
                op.is_some_and(|op| op.opcode == Opcode::Connect && op.flags & RECONNECT == 0);
            match (self.connections.find(cqe.connection), cqe.kind) {
                (Some(connection), Kind::Request) => {
                    let (cause, reason) = (ErrorKind::Cancelled, Reason::ReceiveDropped);
                    let refusal = Refusal { call: cqe.value, cause, reason, op: None };
                    connection.refuse(self.res, self.env, cqe.session, refusal);
                }
                (Some(connection), kind)
                    if kind == Kind::Incoming || (kind == Kind::Connected && is_dial) =>
                {
                    _ = connection.close(self.res, self.env, None)
                }
                (Some(connection), Kind::Offer) => {
                    connection.drop_offer(self.res, self.env, cqe.session)
                }
                _ => {}
            }
        }
    }

    /// A dropped ring's reconnecting connections end with it. Its client is likely to follow, so they get as long
    /// as the client's others would for what they have sent.
    fn close_reconnecting(&mut self, ring: u8) {
        for index in self.res.state.ops.used_of(ring) {
            let Op { stage, opcode, connection, .. } = self.res.state.ops[index];
            if (stage, opcode) == (Stage::Active, Opcode::Connect)
                && let Some(connection) = self.connections.find(connection)
                && connection.phase == Phase::Open
                && !connection.is_closing
            {
                connection.part(self.res, self.env);
                self.res.state.ops.set_deadline(index, self.env.clock.now() + nanos(PARTING));
            }
        }
    }

    fn receive(&mut self, index: OpIndex, handle: u64) -> Result<(), ErrorKind> {
        let state = &mut self.res.state;
        match self.connections.find(handle) {
            None if handle != 0 => return Err(ErrorKind::UnknownConnection),
            None if state.receive.is_none() => {
                state.set_receive(Some(index));
            }
            Some(connection) if connection.own_receive().is_none() => {
                connection.set_receive(Some(index));
                state.schedule.due.push(connection.index());
            }
            _ => return Err(ErrorKind::InvalidInput),
        }
        Ok(())
    }

    /// A region whose connection has gone is revoked already.
    fn start_revoke(&mut self, index: OpIndex, id: u64) -> Result<(), ErrorKind> {
        let ops = &mut self.res.state.ops;
        match ops.exposure(id) {
            None => ops.succeed(index),
            Some(exposure) if ops.await_exposure(exposure, index) => self.revoke(exposure),
            Some(_) => return Err(ErrorKind::InvalidInput),
        }
        Ok(())
    }

    pub(super) fn revoke(&mut self, exposure: OpIndex) {
        let state = &mut self.res.state;
        let handle = state.ops[exposure].connection;
        if handle == LOCAL_CONNECTION {
            return self.own.local.revoke_locally(&mut state.ops, exposure);
        }
        if let Some(endpoint) = self.connections.find(handle).and_then(Connection::open_endpoint) {
            endpoint.revoke(state, exposure);
            self.start_grace(exposure);
        }
    }

    pub(super) fn close_all(&mut self, waiter: Option<OpIndex>) {
        if let Some(waiter) = waiter {
            self.start_grace(waiter);
        }
        let waiter = waiter.or(self.own.shutdown.and_then(|earlier| earlier.waiter));
        self.own.shutdown = Some(Shutdown { waiter, serving: Some(0), dialling: 0 });
        self.own.is_waiting = true;
        self.cancel_all(Opcode::Listen);
        self.connections
            .iter_mut()
            .for_each(|connection| connection.stop_calls(self.res, self.env));
        self.continue_shutdown();
    }

    fn continue_connects(&mut self) {
        let Self { own, res, env, connections, .. } = self;
        while let Some(&WaitingConnect { id, until }) = own.connects.front() {
            if let Some(index) = res.state.ops.find_active(id) {
                let may_wait = env.clock.now() < until;
                match own.connect(res, env, connections, index, may_wait) {
                    Ok(true) => {}
                    Ok(false) => return,
                    Err(kind) => res.state.ops.fail(index, kind),
                }
            }
            own.connects.pop_front();
        }
    }

    /// Goes on with the connects, removals and shutdown that have nothing more to wait for.
    #[cold]
    pub(super) fn finish(&mut self) {
        if std::mem::take(&mut self.connections.may_have_place) {
            self.continue_connects();
        }
        if !self.own.removals.is_empty() {
            self.own.removals.finish(self.res, self.env);
        }
        self.continue_shutdown();
        let CommandState { removals, shutdown, connects, is_waiting, .. } = self.own;
        *is_waiting = !removals.is_empty() || shutdown.is_some() || !connects.is_empty();
    }

    /// For each tick: ends the dials that hold a shutdown up.
    pub(super) fn limit_dials(&mut self, elapsed: u64) {
        let Some(Shutdown { dialling, .. }) = &mut self.own.shutdown else { return };
        if *dialling < DIALLING {
            let has_dials = self.connections.iter().any(Connection::is_dialling);
            // It counts from the first tick that sees one.
            *dialling =
                if has_dials && *dialling != 0 { *dialling + elapsed } else { has_dials.into() };
        }
        if *dialling >= DIALLING {
            let dials = self.connections.iter_mut().filter(|it| it.is_dialling());
            dials.for_each(|it| _ = it.close(self.res, self.env, None));
            self.continue_connects();
        }
    }

    fn continue_shutdown(&mut self) {
        let Some(shutdown) = &mut self.own.shutdown else { return };
        if let Some(last) = shutdown.serving {
            shutdown.serving = self.connections.next_serving(last);
            if shutdown.serving.is_none() {
                self.connections.iter_mut().for_each(|it| _ = it.close(self.res, self.env, None));
                self.continue_connects();
            }
        }
        let is_over = self.connections.is_empty() && self.listeners.is_empty();
        if let Some(waiter) = self.own.shutdown.and_then(|it| it.waiter).filter(|_| is_over) {
            self.own.shutdown = None;
            self.cancel_all(Opcode::Receive);
            self.res.state.ops.succeed(waiter);
        }
    }

    fn cancel_all(&mut self, opcode: Opcode) {
        self.cancel(|ops, found| found.extend(ops.live()), |op, _| op.opcode == opcode);
    }

    /// Ends the active operations that `find` finds and that pass the `test`, and returns how many.
    fn cancel(
        &mut self,
        find: impl FnOnce(&mut OpTable, &mut Vec<OpIndex>),
        test: impl Fn(&Op, &mut Connections) -> bool,
    ) -> u64 {
        let (mut found, mut count) = (std::mem::take(&mut self.own.found), 0);
        find(&mut self.res.state.ops, &mut found);
        for index in found.drain(..) {
            let op = &self.res.state.ops[index];
            if op.stage == Stage::Active && test(op, self.connections) {
                self.abort(index, ErrorKind::Cancelled);
                count += 1;
            }
        }
        self.own.found = found;
        count
    }

    /// Fails an active operation, and undoes what it began.
    fn abort(&mut self, index: OpIndex, why: ErrorKind) {
        let Self { own, res, env, connections, listeners } = self;
        let Op { opcode, connection: handle, .. } = res.state.ops[index];
        match (opcode, connections.find(handle)) {
            (_, Some(connection)) if opcode.is_transfer() => {
                let aborted = connection
                    .endpoint
                    .as_mut()
                    .map(|endpoint| endpoint.abort(&mut res.state, index, why));
                if let Some(Err(error)) = aborted {
                    connection.end(res, env, error);
                }
                return self.start_grace(index);
            }
            (Opcode::Listen, _) => {
                // Connections that waited for it to hear of them are turned away.
                res.state.schedule.application_is_ready();
                return listeners.stop(res, env, index, why);
            }
            (Opcode::Receive, Some(connection)) => {
                connection.set_receive(None);
                res.state.schedule.due.push(connection.index());
            }
            (Opcode::Receive, None) => {
                res.state.set_receive(None);
            }
            // Connections that waited for the server's next receive need not any more.
            (Opcode::Cancels, _) => res.state.wake_waiters(),
            (Opcode::Connect | Opcode::Accept | Opcode::Close, Some(connection)) => {
                connection.cut(res, env, Some(index))
            }
            // The application's pages go back with the completion, so that waits for the control plane.
            (Opcode::AddMemory, _) if res.state.ops.detail(index).operand != 0 => {
                res.state.ops.clear_deadline(index);
                return res.state.ops.fail_once_released(index, why);
            }
            (Opcode::Alloc, _) => own.waits.end_allocation(res.state.ops[index].id),
            (Opcode::Shutdown, _) => {
                own.shutdown = None;
                connections.iter_mut().for_each(|connection| connection.cut(res, env, None));
                // Those of single connections end with them.
                if let Some(receive) = res.state.receive {
                    self.abort(receive, ErrorKind::Cancelled);
                }
            }
            _ => {}
        }
        self.res.state.ops.fail(index, why);
    }

    pub(super) fn fail_stuck_allocations(&mut self) {
        for index in self.own.waits.take_stuck(&self.res.state) {
            self.res.state.ops[index].reason = Reason::NoRoomToForward;
            self.abort(index, ErrorKind::Exhausted);
        }
    }

    /// Gives an operation that is waiting on its peer the grace period.
    fn start_grace(&mut self, index: OpIndex) {
        let state = &mut self.res.state;
        if state.ops[index].stage != Stage::Free {
            state.ops.set_deadline(index, self.env.clock.now() + state.limits.grace);
        }
        if let Some(connection) = self.connections.find(state.ops[index].connection) {
            state.schedule.due.push(connection.index());
        }
    }

    /// For an operation whose deadline has passed. If this reactor has been paused, a peer that
    /// holds its buffers has until `reprieve`.
    pub(super) fn expire(&mut self, index: OpIndex, reprieve: Option<u64>) {
        let Self { own, res, env, connections, .. } = self;
        let Op { stage, opcode, connection: handle, .. } = res.state.ops[index];
        match (stage, connections.find(handle), reprieve) {
            (Stage::Active, Some(connection), _)
                if opcode == Opcode::Connect && connection.is_closing =>
            {
                self.abort(index, ErrorKind::Cancelled)
            }
            (Stage::Active, Some(connection), _) if opcode == Opcode::Connect => {
                if let Some(error) = connection.on_connect_timer(res, env, index) {
                    own.timeouts += 1;
                    connection.cut(res, env, Some(index));
                    connection.failure = Some(Box::new(error.clone()));
                    let cqe = res.state.explain(handle, Kind::Failed, &error);
                    res.state.ops.conclude(index, cqe, HeaderView::EMPTY);
                }
            }
            (Stage::Active, ..) if opcode == Opcode::Timer => {
                res.state.ops.complete_with_value(index, res.state.jams as u64);
            }
            (Stage::Active, ..) if opcode == Opcode::Sleep => res.state.ops.succeed(index),
            (Stage::Active, ..) => {
                own.timeouts += 1;
                self.abort(index, ErrorKind::TimedOut);
            }
            (Stage::Settled, ..) => {
                if opcode.is_transfer() {
                    own.timeouts += 1;
                    res.state.time_out_settled(index);
                }
                res.state.ops.report_settled(index);
                self.start_grace(index);
            }
            (Stage::Held, _, Some(reprieve)) => res.state.ops.set_deadline(index, reprieve),
            (Stage::Held, Some(connection), _) if opcode.is_transfer() => {
                let detail = "the peer did not let go of a buffer within `grace`; connect again";
                connection.end(res, env, Error::new(ErrorKind::PeerLost, detail));
            }
            _ => {}
        }
    }
}
