//! The operations that the reactor carries out itself, and ending any operation early.

use super::added_memory::{self, Removals};
use super::connection::Phase;
use super::connections::Connections;
use super::listeners::Listeners;
use super::resources::{Env, Resources};
use crate::error::{Error, ErrorKind};
use crate::layout::{LOCAL_CONNECTION, Opcode};
use crate::protocol::{Exposures, Op, OpIndex, Stage};
use std::ops::Range;

/// What those operations leave behind for later polls.
pub(super) struct CommandState {
    /// Regions that the client has exposed to itself.
    local: Exposures,
    removals: Removals,
    /// While connections are closing: the `Shutdown` operation, if one waits for that.
    shutdown: Option<Option<OpIndex>>,
    pub timeouts: u64,
}

impl CommandState {
    pub(super) fn new(max_regions: usize) -> Self {
        let (local, removals) = (Exposures::new(max_regions), Removals::default());
        Self { local, removals, shutdown: None, timeouts: 0 }
    }

    /// Whether [`Commands::finish`] has anything to look at.
    #[inline]
    pub(super) fn is_waiting(&self) -> bool {
        !self.removals.is_empty() || self.shutdown.is_some()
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
        let (argument, own_ring) =
            (res.state.ops.detail(index).argument, res.state.ops.of_ring(ring));
        let connection = connections.find(handle).ok_or(ErrorKind::UnknownConnection);
        let cancelled = match opcode {
            Opcode::Listen | Opcode::Connect | Opcode::Shutdown if own.shutdown.is_some() => {
                return Err(ErrorKind::Closed);
            }
            Opcode::Listen => return listeners.listen(res, env, index),
            Opcode::Connect => return connections.connect(res, env, index),
            Opcode::Accept | Opcode::Reject => return connection?.decide(&mut res.state, index),
            Opcode::Receive => return self.receive(index, handle),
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
            Opcode::Cancel => {
                self.cancel(own_ring, |op| op.user_data == argument && op.opcode != opcode)
            }
            Opcode::CancelAllOn => {
                let all = connection.map(|_| res.state.ops.all())?;
                self.cancel(all, |op| op.connection == handle && op.is_transfer())
            }
            // Closing in good order needs no ring.
            Opcode::Abandon => self.cancel(own_ring, |op| {
                !matches!(op.opcode, Opcode::Abandon | Opcode::Close | Opcode::Shutdown)
            }),
            _ if handle == LOCAL_CONNECTION => return own.local.run_locally(&mut res.state, index),
            _ => return Err(connection?.unavailability()),
        };
        self.res.state.ops.complete_with_value(index, cancelled);
        Ok(())
    }

    fn receive(&mut self, index: OpIndex, handle: u64) -> Result<(), ErrorKind> {
        let state = &mut self.res.state;
        match self.connections.find(handle) {
            None if handle != 0 => return Err(ErrorKind::UnknownConnection),
            None if state.receive.is_none() => state.receive = Some(index),
            Some(connection) if !connection.has_receive() => {
                _ = connection.set_receive(Some(index))
            }
            _ => return Err(ErrorKind::InvalidInput),
        }
        state.schedule.application_is_ready();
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
        let connection =
            self.connections.find(handle).filter(|connection| connection.phase == Phase::Open);
        if let Some(endpoint) = connection.and_then(|connection| connection.endpoint.as_mut()) {
            endpoint.revoke(state, exposure);
            self.start_grace(exposure);
        }
    }

    pub(super) fn close_all(&mut self, waiter: Option<OpIndex>) {
        let waiter = waiter.inspect(|&waiter| self.start_grace(waiter));
        self.own.shutdown = Some(waiter.or(self.own.shutdown.flatten()));
        self.cancel(self.res.state.ops.all(), |op| op.opcode == Opcode::Listen);
        self.connections
            .iter_mut()
            .for_each(|connection| _ = connection.close(self.res, self.env, None));
    }

    /// Ends the removals and the shutdown that have nothing more to wait for.
    #[cold]
    pub(super) fn finish(&mut self) {
        if !self.own.removals.is_empty() {
            self.own.removals.finish(self.res, self.env);
        }
        let is_over = self.connections.is_empty() && self.listeners.is_empty();
        if let Some(Some(waiter)) = self.own.shutdown.take_if(|waiter| is_over && waiter.is_some())
        {
            self.cancel(self.res.state.ops.all(), |op| op.opcode == Opcode::Receive);
            self.res.state.ops.succeed(waiter);
        }
    }

    /// Returns how many it ended.
    fn cancel(&mut self, among: Range<OpIndex>, test: impl Fn(&Op) -> bool) -> u64 {
        let mut count = 0;
        for index in among {
            let op = &self.res.state.ops[index];
            if op.stage == Stage::Active && test(op) {
                self.abort(index, ErrorKind::Cancelled);
                count += 1;
            }
        }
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
            (Opcode::Listen, _) => return listeners.stop(res, env, index, why),
            (Opcode::Receive, Some(connection)) => {
                connection.set_receive(None);
                res.state.schedule.due.push(connection.index());
            }
            (Opcode::Receive, None) => {
                res.state.receive = None;
                // Connections that waited to tell it of their end need not any more.
                res.state.schedule.application_is_ready();
            }
            (Opcode::Connect | Opcode::Accept | Opcode::Close, Some(connection)) => {
                connection.cut(res, env, Some(index))
            }
            (Opcode::Shutdown, _) => {
                own.shutdown = None;
                connections.iter_mut().for_each(|connection| connection.cut(res, env, None));
            }
            _ => {}
        }
        res.state.ops.fail(index, why);
    }

    /// Gives an operation that is waiting on its peer the grace period.
    fn start_grace(&mut self, index: OpIndex) {
        let state = &mut self.res.state;
        if state.ops[index].stage != Stage::Free {
            state.ops.set_deadline(index, self.env.clock.now() + state.limits.grace);
        }
        self.connections
            .find(state.ops[index].connection)
            .inspect(|it| state.schedule.due.push(it.index()));
    }

    /// For an operation whose deadline has passed. If this reactor has been paused, a peer that
    /// holds its buffers has until `reprieve`.
    pub(super) fn expire(&mut self, index: OpIndex, reprieve: Option<u64>) {
        let Self { own, res, env, connections, .. } = self;
        let Op { stage, opcode, connection: handle, .. } = res.state.ops[index];
        match (stage, connections.find(handle), reprieve) {
            (Stage::Active, Some(connection), _)
                if opcode == Opcode::Connect && connection.phase == Phase::BackingOff =>
            {
                connection.dial(res, env);
            }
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
