//! One ring of a client, with a ledger that holds it to one final completion per submission.

use super::ground::Driver;
use super::{Bytes, Expect, Net, PAGE};
use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, VecDeque};
use std::net::IpAddr;
use std::rc::Rc;
use verbring::{
    Buf, Buffers, Client, ClientStats, Completion, Connection, ConnectionInfo, ConnectionStats,
    Error, ErrorKind, Event, Op, Outcome, PathState, Ring, SubmitError,
};

/// The `user_data` of a submission.
pub type Ticket = u64;

pub(super) struct Station {
    pub ring: RefCell<Ring>,
    driver: Driver,
    pub host: IpAddr,
    /// While it is set nothing is reaped.
    pub is_paused: Cell<bool>,
    /// Operations without a final completion, and whether each goes on until it is cancelled.
    pub open: RefCell<BTreeMap<Ticket, bool>>,
    pub unread: RefCell<BTreeMap<Ticket, VecDeque<Completion>>>,
    last_ticket: Cell<Ticket>,
}

impl Station {
    pub(super) fn new(ring: Ring, driver: Driver, host: IpAddr) -> Self {
        Self {
            driver,
            host,
            ring: RefCell::new(ring),
            is_paused: Cell::default(),
            open: RefCell::default(),
            unread: RefCell::default(),
            last_ticket: Cell::default(),
        }
    }

    /// Files what has completed; returns whether anything had.
    pub(super) fn reap(&self) -> bool {
        let (mut ring, mut open) = (self.ring.borrow_mut(), self.open.borrow_mut());
        let mut found = false;
        while let Some(completion) = ring.complete() {
            let ticket = completion.user_data;
            assert!(open.contains_key(&ticket), "after the final completion came {completion:?}");
            if !completion.more {
                open.remove(&ticket);
            }
            self.unread.borrow_mut().entry(ticket).or_default().push_back(completion);
            found = true;
        }
        found
    }
}

#[derive(Clone)]
pub struct End<'net> {
    pub net: &'net Net,
    pub client: Client,
    pub(super) station: Rc<Station>,
}

pub struct Listener {
    pub ticket: Ticket,
    pub address: String,
}

/// An operation that was refused, or that completed with an error.
#[derive(Debug)]
pub struct Failure {
    pub error: Error,
    pub sent: Buffers,
    pub destination: Buffers,
}

impl<'net> End<'net> {
    pub(super) fn at(net: &'net Net, station: Rc<Station>) -> Self {
        let client = station.ring.borrow().client().clone();
        Self { net, client, station }
    }

    pub fn any_address(&self) -> String {
        self.net.setup.any_address(self.station.host)
    }

    /// As [`Self::any_address`], but no other test is given it once it is free again.
    pub fn private_address(&self) -> String {
        self.net.setup.private_address(self.station.host)
    }

    pub fn try_submit(&self, op: Op<'_>) -> Result<Ticket, SubmitError> {
        self.enter(op, false, |ring, op| ring.submit(op))
    }

    #[track_caller]
    pub fn submit(&self, op: Op<'_>) -> Ticket {
        self.try_submit(op).expect("the ring takes the operation")
    }

    /// Submits without flushing.
    #[track_caller]
    pub fn push(&self, op: Op<'_>) -> Ticket {
        self.enter(op, false, |ring, op| ring.push(op)).expect("the ring takes the operation")
    }

    /// Submits a multishot operation, which the end of the case may cancel.
    #[track_caller]
    pub fn watch(&self, op: Op<'_>) -> Ticket {
        self.enter(op, true, |ring, op| ring.submit(op)).expect("the ring takes the operation")
    }

    /// Watches a receive, and waits until the reactor has it: of a connection that ends before,
    /// it would never hear.
    #[track_caller]
    pub fn start_receive(&self, receive: Op<'_>) -> Ticket {
        let ticket = self.watch(receive);
        self.run(Op::nop()).done();
        ticket
    }

    fn enter(
        &self,
        op: Op<'_>,
        is_multishot: bool,
        put: fn(&mut Ring, Op<'_>) -> Result<(), SubmitError>,
    ) -> Result<Ticket, SubmitError> {
        let ticket = self.station.last_ticket.get() + 1;
        put(&mut self.station.ring.borrow_mut(), op.user_data(ticket))?;
        self.station.last_ticket.set(ticket);
        self.station.open.borrow_mut().insert(ticket, is_multishot);
        Ok(ticket)
    }

    /// Whether a completion of the operation has been reaped, and not yet read.
    pub fn has(&self, ticket: Ticket) -> bool {
        self.station.unread.borrow().contains_key(&ticket)
    }

    pub fn try_next(&self, ticket: Ticket) -> Option<Completion> {
        let mut unread = self.station.unread.borrow_mut();
        let queue = unread.get_mut(&ticket)?;
        let completion = queue.pop_front();
        if queue.is_empty() {
            unread.remove(&ticket);
        }
        completion
    }

    /// Waits for the operation's next completion, final or not.
    #[track_caller]
    pub fn next(&self, ticket: Ticket) -> Completion {
        self.net.until_completed(|| self.has(ticket));
        self.try_next(ticket).unwrap()
    }

    /// Drops the completions that were reaped and not read, and so their buffers.
    pub fn discard_completions(&self) {
        self.station.unread.borrow_mut().clear();
    }

    #[track_caller]
    pub fn finish(&self, ticket: Ticket) -> Completion {
        let completion = self.next(ticket);
        assert!(!completion.more, "expected the final completion, not {completion:?}");
        completion
    }

    #[track_caller]
    pub fn run(&self, op: Op<'_>) -> Completion {
        self.finish(self.submit(op))
    }

    /// Expects an error, from the ring or from the reactor.
    #[track_caller]
    pub fn fails(&self, op: Op<'_>, kind: ErrorKind) -> Failure {
        let failure = match self.try_submit(op) {
            Err(SubmitError { error, sent, destination, .. }) => {
                Failure { error, sent, destination }
            }
            Ok(ticket) => {
                let Completion { result, sent, destination, .. } = self.finish(ticket);
                Failure { error: result.expect_err("the operation fails"), sent, destination }
            }
        };
        assert_eq!(failure.error.kind(), kind, "{}", failure.error);
        failure
    }

    /// As [`Self::fails`], where nothing may have left this side.
    #[track_caller]
    pub fn refuses(&self, op: Op<'_>, kind: ErrorKind) -> Failure {
        let failure = self.fails(op, kind);
        assert_eq!(failure.error.outcome(), Outcome::NotSent, "{}", failure.error);
        failure
    }

    /// A NIC may still be draining a connection that has ended.
    #[track_caller]
    pub fn finds_gone(&self, connection: Connection) {
        let error = self.run(Op::send(connection)).result.expect_err("the connection is gone");
        assert!(
            matches!(error.kind(), ErrorKind::UnknownConnection | ErrorKind::Closed),
            "{error}"
        );
        assert_eq!(error.outcome(), Outcome::NotSent);
    }

    /// Cancels an operation that is under way, and returns its final completion.
    #[track_caller]
    pub fn cancel(&self, ticket: Ticket) -> Completion {
        assert_eq!(self.run(Op::cancel(ticket)).value(), 1);

        let completion = self.finish(ticket);
        assert_eq!(completion.result.as_ref().err().map(Error::kind), Some(ErrorKind::Cancelled));
        completion
    }

    #[track_caller]
    pub fn listen(&self) -> Listener {
        let addresses = vec![self.any_address(); if self.net.setup.all_paths { 2 } else { 1 }];
        self.listen_with(Op::listen(&addresses.join(",")))
    }

    #[track_caller]
    pub fn listen_with(&self, op: Op<'_>) -> Listener {
        let ticket = self.watch(op);
        match self.next(ticket).result {
            Ok(Event::Listening(address)) => Listener { ticket, address },
            other => panic!("not listening: {other:?}"),
        }
    }

    #[track_caller]
    pub fn accept(&self, listener: &Listener) -> Connection {
        let connection = self.next(listener.ticket).incoming().connection;
        self.run(Op::accept(connection)).connected();
        connection
    }

    /// Returns this end's handle, and the server's.
    #[track_caller]
    pub fn connect(&self, server: &End<'_>, listener: &Listener) -> (Connection, Connection) {
        if self.net.setup.all_paths {
            return self.connect_all_paths(server, listener, &listener.address);
        }
        let connect = self.submit(Op::connect(&listener.address));
        let accepted = server.accept(listener);
        (self.finish(connect).connected().connection, accepted)
    }

    /// As [`Self::connect`], and waits until every path is up.
    #[track_caller]
    pub fn connect_all_paths(
        &self,
        server: &End<'_>,
        listener: &Listener,
        addresses: &str,
    ) -> (Connection, Connection) {
        let connect = self.submit(Op::connect(addresses).all_paths());
        let accepted = server.accept(listener);
        let dialled = self.finish(connect).connected().connection;
        let up = vec![PathState::Up; addresses.split(',').count()];
        self.await_paths(dialled, &up);
        server.await_paths(accepted, &up);
        (dialled, accepted)
    }

    #[track_caller]
    pub fn await_paths(&self, connection: Connection, states: &[PathState]) {
        self.net.until(&format!("the paths are {states:?}"), || {
            self.info(connection).paths.iter().map(|path| &path.state).eq(states)
        });
    }

    /// Another ring of the same client.
    pub fn sibling(&self) -> Self {
        self.net.enrol(&self.client, self.station.driver, self.station.host)
    }

    /// Stops reaping this ring.
    pub fn pause(&self) {
        self.station.is_paused.set(true);
    }

    pub fn resume(&self) {
        self.station.is_paused.set(false);
    }

    /// Stops the reactor of a [freezable end](Net::freezable_end).
    pub fn freeze(&self) {
        self.net.ground.borrow_mut().set_frozen(self.station.driver, true);
    }

    pub fn thaw(&self) {
        self.net.ground.borrow_mut().set_frozen(self.station.driver, false);
    }

    /// Lets a frozen reactor take one step.
    pub fn step(&self) {
        self.net.ground.borrow_mut().step_frozen(self.station.driver);
    }

    /// Drops the ring with whatever is under way; the last ring takes its client along.
    pub fn vanish(self) {
        self.net.forget(self.station);
    }

    pub fn with_ring<T>(&self, look: impl FnOnce(&mut Ring) -> T) -> T {
        look(&mut self.station.ring.borrow_mut())
    }

    #[track_caller]
    pub fn alloc(&self, len: usize) -> Buf {
        self.client.pool().alloc(len).expect("the pool has room")
    }

    #[track_caller]
    pub fn buf(&self, bytes: Bytes) -> Buf {
        let mut buf = self.alloc(bytes.len);
        bytes.fill(&mut buf);
        buf
    }

    /// Takes all that is free in the send arena, and overwrites it.
    pub fn refill(&self, byte: u8) -> Vec<Buf> {
        let mut taken = Vec::new();
        for len in [64 * PAGE, PAGE] {
            taken.extend(std::iter::from_fn(|| self.client.pool().alloc_reply(len).ok()));
        }
        taken.iter_mut().for_each(|buf| buf.fill(byte));
        taken
    }

    #[track_caller]
    pub fn info(&self, connection: Connection) -> ConnectionInfo {
        self.client.connection_info(connection).expect("the connection is open")
    }

    pub fn stats(&self) -> ClientStats {
        let stats = self.net.ground.borrow_mut().stats(self.station.driver, &self.client);
        let clients = stats.reactors.into_iter().flat_map(|reactor| reactor.clients);
        let mut own = clients.filter(|client| client.name == self.client.config().name);
        own.next().expect("the client is in its own statistics")
    }

    #[track_caller]
    pub fn connection_stats(&self, connection: Connection) -> ConnectionStats {
        let mut all = self.stats().connections.into_iter();
        all.find(|stats| stats.handle == connection.to_bits()).expect("the connection is counted")
    }
}
