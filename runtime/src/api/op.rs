//! Describing operations.

use super::buf::Buf;
use super::buffers::Buffers;
use super::handles::{Connection, Flush, Offer, RegionHandle, Request, Rights};
use super::memory::{Memory, MemorySlice};
use super::region::Region;
use crate::error::{Error, ErrorKind, Reason};
use crate::layout::close_modes::{BEGIN_CLOSE, CUT, END_CLOSE};
use crate::layout::{Opcode, Sqe, sqe_flags};
use crate::level::{self, DEEPEST_REPLY};
use crate::memory::{FdKind, HeapBuf};
use crate::sys::nanos;
use std::mem::ManuallyDrop;
use std::os::fd::BorrowedFd;
use std::time::Duration;

/// One operation, ready for [`Ring::submit`](crate::Ring::submit).
///
/// Each constructor says which [`Event`](crate::Event) it completes with. An option that means
/// nothing to an operation is refused.
#[must_use = "an operation does nothing until it is submitted"]
pub struct Op<'a> {
    pub(super) entry: Sqe,
    pub(super) header: &'a [u8],
    pub(super) body: Buffers,
    pub(super) destination: Buffers,
    pub(super) extra: Extra<'a>,
}

/// What the rarer operations carry besides.
pub(super) enum Extra<'a> {
    None,
    Address(&'a str),
    Replicas {
        replicas: &'a [Connection],
        needed: usize,
        awaits_all: bool,
    },
    Alloc(usize),
    /// An option was given that this operation does not have.
    Misused,
    Operands([u64; 2]),
    Expose,
    ExposeAgain(&'a Region),
    Revoke(Region),
    AddFd(BorrowedFd<'a>, FdKind),
    /// What is to be added is the body.
    AddMapping,
    RemoveMemory(&'a Memory),
}

impl<'a> Op<'a> {
    #[inline(always)]
    fn new(opcode: Opcode, connection: Connection) -> Self {
        let entry = Sqe { opcode, connection: connection.0, ..Default::default() };
        Self {
            entry,
            header: &[],
            body: Buffers::None,
            destination: Buffers::None,
            extra: Extra::None,
        }
    }

    #[inline(always)]
    fn with_numbers(mut self, argument: u64, operand: u64) -> Self {
        (self.entry.argument, self.entry.operand) = (argument, operand);
        self
    }

    #[inline(always)]
    fn with_flag(mut self, flag: u8) -> Self {
        self.entry.flags |= flag;
        self
    }

    /// For a flag whose bit means something else to another kind of operation.
    #[inline(always)]
    fn with_flag_of(self, opcode: Opcode, flag: u8) -> Self {
        // Every other kind refuses one of these two.
        let wrong = sqe_flags::GROUP | sqe_flags::RECONNECT;
        let is_meant = self.entry.opcode == opcode;
        self.with_flag(if is_meant { flag } else { wrong })
    }

    fn with_extra(self, extra: Extra<'a>) -> Self {
        Self { extra, ..self }
    }

    /// Does nothing, through the reactor: `Done`.
    #[inline(always)]
    pub fn nop() -> Self {
        Self::new(Opcode::Nop, Connection::NONE)
    }

    /// Listens on every address of a list such as `shm://a,rdma://host:1,tcp://host:1`, or fails
    /// as a whole. Multishot: `Listening`, then `Incoming` for each peer, until it is cancelled.
    pub fn listen(addresses: &'a str) -> Self {
        Self::new(Opcode::Listen, Connection::NONE).with_extra(Extra::Address(addresses))
    }

    /// Accepts an `Incoming` connection: `Connected`. The header goes to the peer.
    pub fn accept(connection: Connection) -> Self {
        Self::new(Opcode::Accept, connection)
    }

    /// Rejects an `Incoming` connection: `Done`. The header goes to the peer.
    pub fn reject(connection: Connection) -> Self {
        Self::new(Opcode::Reject, connection)
    }

    /// Connects to the first address of a list that works: `Connected`. The header goes to the
    /// peer, and the header of its accept or reject comes back.
    pub fn connect(addresses: &'a str) -> Self {
        Self::new(Opcode::Connect, Connection::NONE).with_extra(Extra::Address(addresses))
    }

    /// Drains a connection and closes it: `Done`. This side's operations finish, and so do the calls
    /// that the application has received: it goes on taking their replies, and what is sent
    /// [within](Self::within) them. All else, on both sides, fails as not sent. At its timeout, or
    /// after `Config::grace` without one, it cuts the connection and fails with `TimedOut`. Either
    /// way the connection is gone. With no receive posted, the peer's last one-way messages are dropped.
    /// It follows requests that still wait for a slot, for up to half its time; then they fail as not sent.
    pub fn close(connection: Connection) -> Self {
        Self::new(Opcode::Close, connection)
    }

    /// Starts a close with no deadline, and completes at once. Another close has to follow.
    pub(crate) fn begin_close(connection: Connection) -> Self {
        Self::close(connection).with_numbers(BEGIN_CLOSE, 0)
    }

    /// The close that follows that. It waits for no earlier request, since those come too late already.
    pub(crate) fn end_close(connection: Connection) -> Self {
        Self::close(connection).with_numbers(END_CLOSE, 0)
    }

    /// Ends a connection without waiting for anything.
    pub(crate) fn cut(connection: Connection) -> Self {
        Self::close(connection).with_numbers(CUT, 0)
    }

    /// Stops the client's listeners, closes all its connections as [`Self::close`] does, and
    /// ends its receives: `Done`. Until its callers say that their calls have ended, every connection
    /// still takes its operations, and a connect gets half a second, so that those calls can be passed on.
    /// At its timeout it cuts them all. A
    /// peer that is lost meanwhile is logged, and does not fail it.
    pub fn shutdown() -> Self {
        Self::new(Opcode::Shutdown, Connection::NONE)
    }

    /// Receives from every connection that has no receive of its own; one at a time for a client.
    /// Multishot: `Request`, `Message` and `Disconnected`, until it is cancelled. Messages wait,
    /// under back-pressure, while there is no receive.
    pub fn receive() -> Self {
        Self::new(Opcode::Receive, Connection::NONE)
    }

    /// As [`Self::receive`], for one connection; its final completion is `Disconnected`. With
    /// [`Connection::NONE`] it is [`Self::receive`].
    pub fn receive_from(connection: Connection) -> Self {
        Self::new(Opcode::Receive, connection)
    }

    /// Sends a request and waits for its reply: `Reply`. Calls may overtake each other.
    #[inline(always)]
    pub fn call(connection: Connection) -> Self {
        Self::new(Opcode::Call, connection)
    }

    /// Makes the same call, from the same buffers, on up to
    /// [`MAX_REPLICAS`](crate::MAX_REPLICAS) connections. Each replica's reply or error comes with
    /// `more` set. The final completion is `Quorum` once `needed` have replied, or `NoQuorum`
    /// once that cannot happen; the other calls go on, unreported unless it has
    /// [`Self::every_replica`]. They keep their timeout, and one that fails is logged. Until they end, a
    /// cancel of its `user_data` finds them, so give a new operation that may be cancelled another; on a
    /// shared ring only [`Self::cancel_all_on`] does. `NoQuorum` is *not sent* only if every call has
    /// failed so by then. Takes a slot for each replica, and one more. Each entry of the list counts, so
    /// name no peer twice.
    pub fn fan_out(replicas: &'a [Connection], needed: usize) -> Self {
        Self::new(Opcode::Call, Connection::NONE).with_extra(Extra::Replicas {
            replicas,
            needed,
            awaits_all: false,
        })
    }

    /// Answers a `Request`: `Done` once the reply has left its buffers. It is never refused with
    /// `RingFull`, but waits until a slot is reaped. If it fails, so does the call, with the cause.
    /// Only after a `SubmitError` of `Exhausted` is the request still yours to answer.
    #[inline(always)]
    pub fn reply(request: Request) -> Self {
        Self::new(Opcode::Reply, request.connection).with_numbers(request.id, request.session)
    }

    /// Fails a `Request` in place of a reply: `Done`. The call ends with `Rejected`, and has this
    /// operation's header in its completion.
    pub fn fail(request: Request) -> Self {
        Self::new(Opcode::Fail, request.connection).with_numbers(request.id, request.session)
    }

    /// Brings the body of an `Offer` to `destination`, which is at least as long. It completes as the
    /// message itself would have, with `Request`, `Message` or `Reply` and the header, and has the
    /// buffers in `destination`. A call whose reply it was completes next. If it is cancelled or times
    /// out, the message fails at its sender. Like a reply, it is never refused with `RingFull`.
    pub fn place(offer: Offer, destination: impl Into<Buffers>) -> Self {
        Self::new(Opcode::Place, offer.connection)
            .with_numbers(offer.name, offer.len)
            .destination(destination)
    }

    /// Turns an `Offer` down, and its body never leaves its sender: `Done`. A call or one-way message
    /// fails there with `Rejected`, and a call has this operation's header. For a reply, it is this
    /// side's call that fails.
    pub fn decline(offer: Offer) -> Self {
        Self::new(Opcode::Decline, offer.connection).with_numbers(offer.name, 0)
    }

    /// Tells the caller that its reply has failed before it became an operation. It has no completion.
    #[doc(hidden)]
    pub fn failed_reply(request: Request, cause: ErrorKind) -> Self {
        Self::refusal(request, cause, Reason::ReplyFailed)
    }

    /// Gives up an offer that the application never saw, which then counts as not sent.
    pub(crate) fn drop_offer(offer: Offer) -> Self {
        Self::new(Opcode::DropOffer, offer.connection).with_numbers(offer.name, 0)
    }

    /// Fails a call that the application never saw, which then counts as not sent.
    pub(crate) fn turn_away(request: Request, cause: ErrorKind) -> Self {
        Self::refusal(request, cause, Reason::ReceiveDropped)
    }

    pub(super) fn refusal(request: Request, cause: ErrorKind, reason: Reason) -> Self {
        let op =
            Self::new(Opcode::Refuse, request.connection).with_numbers(request.id, request.session);
        op.with_extra(Extra::Operands([cause as u64, reason as u64]))
    }

    /// As [`Pool::alloc`](crate::Pool::alloc), but it waits its turn for room: `Done`, with the buffer
    /// as the completion's `body`. No later allocation passes it, but those for replies, those
    /// [within](Self::within) a deeper request, and short ones while only scattered buffers hold it up.
    /// Allocations may have a quarter of a ring's slots. One that
    /// is within a request and has no timeout fails with `Exhausted` once its level has had no room for `grace`.
    pub fn alloc(len: usize) -> Self {
        Self::new(Opcode::Alloc, Connection::NONE).with_extra(Extra::Alloc(len))
    }

    /// As [`Self::alloc`], but it may use the room that is kept for replies, and waits for longer than `grace`.
    /// In a server's handler, beyond a request's first 8 KiB, it also waits while the replies to that caller
    /// hold their share of the arena, about half at most.
    pub fn alloc_reply(len: usize) -> Self {
        let mut op = Self::alloc(len);
        op.entry.level = DEEPEST_REPLY.into();
        op
    }

    /// Sends a one-way message: `Done` once it has left its buffers. One-way messages from one
    /// ring on one connection arrive in order, but for those that are passed on round a jammed cycle.
    #[inline(always)]
    pub fn send(connection: Connection) -> Self {
        Self::new(Opcode::Send, connection)
    }

    /// Opens a buffer to the peer, or to [`Connection::LOCAL`]: `Exposed`. It takes a slot of the
    /// ring until it is revoked.
    pub fn expose(connection: Connection, buf: Buf, rights: Rights) -> Self {
        let op = Self::new(Opcode::Expose, connection).with_numbers(rights.0.into(), 0);
        op.with_extra(Extra::Expose).body(buf)
    }

    /// As [`Self::expose`], for added memory, whose removal then waits until the region is revoked.
    /// Atomics need a slice that starts at a multiple of 8.
    pub fn expose_memory(connection: Connection, slice: MemorySlice, rights: Rights) -> Self {
        let op = Self::new(Opcode::Expose, connection).with_numbers(rights.0.into(), 0);
        op.with_extra(Extra::Expose).body(slice)
    }

    /// Opens the bytes of a region on one more connection, as a region of its own: `Exposed`.
    pub fn expose_again(connection: Connection, region: &'a Region, rights: Rights) -> Self {
        let op = Self::new(Opcode::Expose, connection).with_numbers(rights.0.into(), 0);
        op.with_extra(Extra::ExposeAgain(region))
    }

    /// Closes a region: `Done` once the peer can no longer touch it. The buffer comes back as the
    /// completion's `body` if this ring exposed it, and the revokes of any other regions of it have
    /// completed. The peer's reads and writes that are under way get up to a quarter of `grace` to finish
    /// (for a read, the lower of the two ends'), and may then fail with `UnknownRegion`. A write that the
    /// peer's NIC does gets only as far as it has been posted.
    pub fn revoke(region: Region) -> Self {
        let op = Self::new(Opcode::Revoke, region.connection).with_numbers(region.exposure, 0);
        op.with_extra(Extra::Revoke(region))
    }

    /// Fills `into` from a peer's region: `Done`, with the buffers in `destination`.
    pub fn read(
        connection: Connection,
        region: RegionHandle,
        offset: u64,
        into: impl Into<Buffers>,
    ) -> Self {
        Self::new(Opcode::Read, connection).with_numbers(region.0, offset).destination(into)
    }

    /// Copies `from` into a peer's region: `Done` once it is there.
    pub fn write(
        connection: Connection,
        region: RegionHandle,
        offset: u64,
        from: impl Into<Buffers>,
    ) -> Self {
        Self::new(Opcode::Write, connection).with_numbers(region.0, offset).body(from)
    }

    /// Takes `len` bytes of a peer's region as far as `how` says: `Done` once they are there. That covers
    /// the writes that this ring submitted on the connection before it, ended or not, unless they fail. A
    /// region that is not [persistent](Memory::is_persistent) refuses to be persisted, with `AccessDenied`.
    pub fn flush(
        connection: Connection,
        region: RegionHandle,
        offset: u64,
        len: u64,
        how: Flush,
    ) -> Self {
        let op = Self::new(Opcode::Flush, connection).with_numbers(region.0, offset);
        op.with_extra(Extra::Operands([len, (how == Flush::Persistent).into()]))
    }

    /// Replaces a word of a peer's region with `new` if it is `expected`: `Value`, the word
    /// before.
    pub fn compare_swap(
        connection: Connection,
        region: RegionHandle,
        offset: u64,
        expected: u64,
        new: u64,
    ) -> Self {
        let op = Self::new(Opcode::CompareSwap, connection).with_numbers(region.0, offset);
        op.with_extra(Extra::Operands([expected, new]))
    }

    /// Adds to a word of a peer's region, wrapping: `Value`, the word before.
    pub fn fetch_add(connection: Connection, region: RegionHandle, offset: u64, add: u64) -> Self {
        let op = Self::new(Opcode::FetchAdd, connection).with_numbers(region.0, offset);
        op.with_extra(Extra::Operands([add, 0]))
    }

    /// Cancels this ring's operations with that `user_data`: `Value`, how many. Each of them
    /// completes first, with `Cancelled`, except that a listen waits until its address is free, and
    /// [`Self::add_mapping`] until its pages are.
    pub fn cancel(user_data: u64) -> Self {
        Self::new(Opcode::Cancel, Connection::NONE).with_numbers(user_data, 0)
    }

    /// Cancels the calls, messages and one-sided operations of every ring on a connection, which
    /// stays open: `Value`, how many. Of those that still wait for a slot, it finds only this ring's.
    pub fn cancel_all_on(connection: Connection) -> Self {
        Self::new(Opcode::CancelAllOn, connection)
    }

    /// Hears of this ring's [`RingWaker`](crate::RingWaker)s; one at a time for a ring. Multishot:
    /// `Done` after each wake-up, or once for several, until it is cancelled. One that came while
    /// there was no such operation is not lost.
    pub fn wakeups() -> Self {
        Self::new(Opcode::Wakeups, Connection::NONE)
    }

    /// Hears of requests that have been given up; one at a time for a client. Multishot: `Value`,
    /// with the request's id, or 0 for any that [`Client::is_cancelled`](crate::Client::is_cancelled).
    pub(crate) fn cancels() -> Self {
        Self::new(Opcode::Cancels, Connection::NONE)
    }

    /// `Done` after that long by the reactor's clock, or `TimedOut` if it had no slot until then.
    pub(crate) fn sleep(duration: Duration) -> Self {
        Self::new(Opcode::Sleep, Connection::NONE).timeout(duration)
    }

    /// Adds a memfd that is sealed with `F_SEAL_SHRINK`, of at most 16 TiB: `MemoryAdded`. A client
    /// can have 63 at once. This is slow control work, not for the data path. Punch no holes in it
    /// until it is removed: a NIC would keep the old pages.
    pub fn add_memory(memfd: BorrowedFd<'a>) -> Self {
        Self::new(Opcode::AddMemory, Connection::NONE)
            .with_extra(Extra::AddFd(memfd, FdKind::Memfd))
    }

    /// As [`Self::add_memory`], for pages that the application has mapped: anonymous ones, a file or
    /// huge pages. They start on a page boundary, and their length is a multiple of 8.
    /// [`Memory::into_mapping`] gives them back. So does a failure, and so a cancel or timeout ends it
    /// only once any registration is undone.
    pub fn add_mapping(mapping: HeapBuf) -> Self {
        let op = Self::new(Opcode::AddMemory, Connection::NONE).with_numbers(0, 1);
        op.with_extra(Extra::AddMapping).body(mapping)
    }

    /// As [`Self::add_memory`], for all of a file or block device, which is mapped shared; read-only if
    /// it was opened so. A writable file's holes are allocated; a read-only one on tmpfs must have none.
    /// Cutting the file short or failing to read its disk raises SIGBUS, or ends a tcp connection with `System`.
    pub fn add_file(file: BorrowedFd<'a>) -> Self {
        Self::new(Opcode::AddMemory, Connection::NONE).with_extra(Extra::AddFd(file, FdKind::File))
    }

    /// As [`Self::add_memory`], for a dmabuf that can be mapped, and is coherent with the CPU. A device
    /// that does not take it gets copies.
    pub fn add_dmabuf(dmabuf: BorrowedFd<'a>) -> Self {
        Self::new(Opcode::AddMemory, Connection::NONE)
            .with_extra(Extra::AddFd(dmabuf, FdKind::Dmabuf))
    }

    /// Refuses new uses of added memory: `Done` once the last use has ended and the runtime has
    /// let go of it. It counts towards the client's limit until its handle and slices are dropped too.
    /// A removal that times out or is cancelled goes on; submit another to wait for it.
    pub fn remove_memory(memory: &'a Memory) -> Self {
        Self::new(Opcode::RemoveMemory, Connection::NONE).with_extra(Extra::RemoveMemory(memory))
    }

    /// A number that comes back in each of the operation's completions.
    #[inline(always)]
    pub fn user_data(mut self, user_data: u64) -> Self {
        self.entry.user_data = user_data;
        self
    }

    /// Fails the operation with `TimedOut` this long after it is submitted, whatever the peer does.
    /// Any wait for a slot counts. The server of a call sees it as a
    /// [deadline](crate::Completion::deadline).
    #[inline(always)]
    pub fn timeout(mut self, timeout: impl Into<Option<Duration>>) -> Self {
        self.entry.timeout = timeout.into().map_or(0, |timeout| nanos(timeout).max(1));
        self
    }

    /// Bytes that need no buffer; they are copied on submission. For a message, up to the `max_header`
    /// that both ends have; for a connect, accept or reject, up to [`MAX_HEADER`](crate::MAX_HEADER).
    #[inline(always)]
    pub fn header(self, header: &'a [u8]) -> Self {
        Self { header, ..self }
    }

    /// The body of a message. It comes back in the completion's `sent`.
    #[inline(always)]
    pub fn body(self, body: impl Into<Buffers>) -> Self {
        // Whatever a panic would have to drop is put in memory, and here that is the whole operation.
        let mut op = ManuallyDrop::new(self);
        match std::mem::replace(&mut op.body, body.into()) {
            empty @ Buffers::None => std::mem::forget(empty),
            replaced => discard(replaced),
        }
        ManuallyDrop::into_inner(op)
    }

    /// Where a call's reply goes instead of a buffer of the receive arena. A longer reply fails
    /// the call with `TooLarge`.
    #[inline(always)]
    pub fn destination(self, destination: impl Into<Buffers>) -> Self {
        Self { destination: destination.into(), ..self }
    }

    /// Says that the operation is part of serving `request`. It then has slots and room that the
    /// likes of `request` cannot take, so that nodes which forward to each other never wait for ever.
    /// An operation whose body is a received buffer needs no telling.
    #[inline(always)]
    pub fn within(self, request: Request) -> Self {
        self.within_level(request.level())
    }

    /// As [`Self::within`], for a one-way message too: give it the
    /// [`Completion::level`](crate::Completion::level).
    #[inline(always)]
    pub fn within_level(mut self, level: u8) -> Self {
        self.entry.level = self.entry.level.max(level::below(level).into());
        self
    }

    /// For a fan-out: goes on until every replica's call has ended, and reports each. `Quorum` or
    /// `NoQuorum` comes with `more` set once it is certain, if calls are left, and again as the
    /// final completion, where `Quorum` has the whole tally.
    pub fn every_replica(self) -> Self {
        let Extra::Replicas { replicas, needed, .. } = self.extra else {
            return self.with_extra(Extra::Misused);
        };
        self.with_extra(Extra::Replicas { replicas, needed, awaits_all: true })
    }

    /// For a receive, or a call that has no destination: a message or reply with a body of over 8 KiB
    /// comes as an `Offer`, and takes no room here until it is [placed](Self::place). Offers stand for
    /// their messages in the order of one-way messages. Shorter bodies come as usual, and so does one
    /// that was on its way in before the receive began.
    pub fn placing(self) -> Self {
        self.with_flag(sqe_flags::PLACING)
    }

    /// For a send: completes only once the message is in the peer application's ring.
    #[inline(always)]
    pub fn receipt(self) -> Self {
        self.with_flag_of(Opcode::Send, sqe_flags::RECEIPT)
    }

    /// For a connect: dials until it succeeds, and again whenever the connection is lost, with
    /// back-off, going on along the address list. The connect becomes multishot, reporting each
    /// `Connected` and `Disconnected` under the same handle until it is closed or cancelled. A timeout
    /// covers the first connection only, which also fails for what waiting will not mend, such as a
    /// reject. Nothing is replayed, and operations fail as not sent while it is down.
    pub fn reconnect(self) -> Self {
        self.with_flag(sqe_flags::RECONNECT)
    }

    /// For a connect: uses all of its rdma and tcp addresses at once, as up to
    /// [`MAX_PATHS`](crate::MAX_PATHS) paths of one connection. Large bodies are striped over them, and
    /// what is under way on a path that is lost completes on the others. An address that ends in
    /// `+standby` is used only while no other is up. It is `Connected` as soon as one path is.
    pub fn all_paths(self) -> Self {
        self.with_flag_of(Opcode::Connect, sqe_flags::ALL_PATHS)
    }

    /// For a send: any other session turns it back.
    pub(crate) fn in_session(self, session: Option<u64>) -> Self {
        match session {
            Some(session) => self.with_flag(sqe_flags::IN_SESSION).with_numbers(session, 0),
            None => self,
        }
    }

    /// For a connect that reconnects: each dial that fails is a `Disconnected` too.
    pub(crate) fn every_failure(self) -> Self {
        self.with_flag(sqe_flags::EVERY_FAILURE)
    }

    /// Makes it at least as deep as `level`, and if it is a call, gives it at most `timeout` unless that
    /// is 0.
    #[inline(always)]
    pub(crate) fn bounded(mut self, level: u8, timeout: u64) -> Self {
        self.entry.level = self.entry.level.max(level.into());
        if self.entry.opcode == Opcode::Call {
            // No timeout is 0, which so becomes the longest.
            let least = self.entry.timeout.wrapping_sub(1).min(timeout.wrapping_sub(1));
            self.entry.timeout = least.wrapping_add(1);
        }
        self
    }

    /// For an allocation for a reply: its length, and its timeout in nanoseconds or 0.
    #[inline]
    pub(crate) fn as_reply_allocation(&self) -> Option<(usize, u64)> {
        let Extra::Alloc(len) = self.extra else { return None };
        (self.entry.level == u16::from(DEEPEST_REPLY)).then_some((len, self.entry.timeout))
    }

    /// Its `user_data`.
    pub(crate) fn label(&self) -> u64 {
        self.entry.user_data
    }

    /// For a cancel, the `user_data` that it is to end.
    pub(crate) fn cancel_target(&self) -> Option<u64> {
        (self.entry.opcode == Opcode::Cancel).then_some(self.entry.argument)
    }

    /// Has a cancel end another `user_data`, and count so many `others` with what it finds.
    pub(crate) fn redirect(self, user_data: u64, others: usize) -> Self {
        self.with_numbers(user_data, others as u64)
    }

    pub(crate) fn is_placing(&self) -> bool {
        self.entry.flags & sqe_flags::PLACING != 0
            && matches!(self.entry.opcode, Opcode::Call | Opcode::Receive)
    }

    pub(crate) fn reconnects(&self) -> bool {
        self.entry.opcode == Opcode::Connect && self.entry.flags & sqe_flags::RECONNECT != 0
    }

    /// For a listen: shares the addresses with the other clients of this `Runtime` or daemon, and
    /// of this user, that listen on the same text with this option. Peers are dealt out in turn.
    /// One that leaves a peer undecided for a second is passed over for a minute, or until it next accepts
    /// or rejects.
    pub fn group(self) -> Self {
        self.with_flag(sqe_flags::GROUP)
    }

    /// Records where the operation spends its time; see [`Ring::timing`](crate::Ring::timing).
    #[inline(always)]
    pub fn record_timing(self) -> Self {
        self.with_flag(sqe_flags::TIMED)
    }

    #[cfg(feature = "nonblocking")]
    pub(crate) fn is_answer(&self) -> bool {
        self.entry.opcode.ends_call() || self.entry.opcode.answers_offer()
    }

    /// Whether it is an answer whose completion brings nothing new.
    #[cfg(feature = "nonblocking")]
    pub(crate) fn is_last_word(&self) -> bool {
        self.is_answer() && self.entry.opcode != Opcode::Place
    }

    /// What tells the peer that this answer will not come.
    pub(crate) fn retraction(&self) -> Option<Op<'static>> {
        let Sqe { opcode, connection, argument, operand, .. } = self.entry;
        let connection = Connection(connection);
        if opcode.ends_call() {
            let request = Request { connection, session: operand, id: argument };
            return Some(Op::failed_reply(request, ErrorKind::Detached));
        }
        opcode
            .answers_offer()
            .then(|| Op::new(Opcode::DropOffer, connection).with_numbers(argument, 0))
    }

    /// Whether a client or an address can have only one like it, so that another may replace it.
    pub(crate) fn is_exclusive(&self) -> bool {
        matches!(self.entry.opcode, Opcode::Listen | Opcode::Receive | Opcode::Cancels)
    }

    pub(crate) fn is_awaited(&self) -> bool {
        self.entry.opcode != Opcode::Refuse
    }

    #[inline(always)]
    pub(crate) fn replicas(&self) -> &'a [Connection] {
        if let Extra::Replicas { replicas, .. } = self.extra { replicas } else { &[] }
    }

    /// Its entry, at the level that its body asks for.
    pub(super) fn levelled(&self) -> Sqe {
        let is_reply = self.entry.opcode == Opcode::Reply;
        let levels = self.body.parts().iter().map(|part| part.level_as(is_reply));
        Sqe { level: levels.fold(self.entry.level, u16::max), ..self.entry }
    }

    #[inline(always)]
    pub(crate) fn refuse(self, error: Error) -> SubmitError {
        SubmitError { error, sent: self.body, destination: self.destination }
    }
}

#[cold]
#[inline(never)]
fn discard(_: Buffers) {}

/// An operation that the ring did not take: there will be no completion, and here are its
/// buffers. A region that was to be revoked is dropped, which revokes it all the same.
#[derive(Debug, thiserror::Error)]
#[error("{error}")]
#[non_exhaustive]
pub struct SubmitError {
    /// Why.
    pub error: Error,
    /// The body.
    pub sent: Buffers,
    /// The destination.
    pub destination: Buffers,
}

impl From<SubmitError> for Error {
    fn from(refused: SubmitError) -> Self {
        refused.error
    }
}
