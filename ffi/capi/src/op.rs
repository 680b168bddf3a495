//! An entry, and the functions that prepare one. They only fill in fields; `prepare` checks them.

use crate::buf::vr_buf;
use crate::client::{VR_CONNECTION_NONE, vr_connection, vr_offer, vr_request};
use crate::region::{vr_memory, vr_region};
use std::ffi::{c_char, c_int, c_void};
use std::mem::MaybeUninit;

/// For a send: completes only once the message is in the peer application's ring.
pub const VR_OP_RECEIPT: u32 = 1;
/// For a connect: dials until it succeeds, and again whenever the connection is lost. It becomes
/// multishot, and reports each VR_EVENT_CONNECTED and VR_EVENT_DISCONNECTED. A timeout covers the
/// first connection only.
pub const VR_OP_RECONNECT: u32 = 2;
/// For a listen: shares the addresses with other clients of the runtime or daemon that do too. One that
/// leaves a peer undecided for a second is passed over for a minute, or until it next accepts or rejects.
pub const VR_OP_GROUP: u32 = 4;
/// Records where the operation spends its time; see vr_ring_timing().
pub const VR_OP_RECORD_TIMING: u32 = 8;
/// For a fan-out: goes on until every replica's call has ended, and reports each. The verdict comes
/// with `more` set once it is certain, if calls are left, and again as the final completion.
pub const VR_OP_EVERY_REPLICA: u32 = 16;
/// For a receive, or a call that has no destination: a message or reply with a body of over 8 KiB comes
/// as VR_EVENT_OFFER, with its header, and takes no room here until it is placed. Shorter bodies come as
/// usual, and so does one that was on its way in before the receive began.
pub const VR_OP_PLACING: u32 = 32;
/// For a connect: uses all of its rdma and tcp addresses at once, as up to VR_MAX_PATHS paths of one
/// connection. Large bodies are striped over them, and what is under way on a path that is lost
/// completes on the others. An address that ends in `+standby` is used only while no other is up.
pub const VR_OP_ALL_PATHS: u32 = 64;

/// A flush takes the bytes into their owner's memory, where every thread sees them.
pub const VR_FLUSH_VISIBLE: u32 = 0;
/// And on to its disk, where they outlast a loss of power.
pub const VR_FLUSH_PERSISTENT: u32 = 1;

/// The peer may read the region.
pub const VR_RIGHTS_READ: u32 = 1;
/// The peer may write and flush the region.
pub const VR_RIGHTS_WRITE: u32 = 2;
/// The peer may compare-and-swap and fetch-and-add in the region.
pub const VR_RIGHTS_ATOMIC: u32 = 4;
/// All three.
pub const VR_RIGHTS_ALL: u32 = 7;

/// The most connections of one fan-out.
pub const VR_MAX_REPLICAS: usize = 32;

const _: () = assert!(VR_MAX_REPLICAS == verbring::MAX_REPLICAS);

/// One operation. Prepare it with a vr_op_ function, which clears it, and then set any of the
/// fields above `opcode`. Those functions ignore a null entry. An option that means nothing to an
/// operation fails it.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct vr_op {
    /// Comes back in each of the operation's completions.
    pub user_data: u64,
    /// Fails the operation with VR_ERROR_TIMED_OUT after this long; 0 for never.
    pub timeout_ns: u64,
    /// Bytes that need no buffer: up to `max_header` for a message, and VR_MAX_HEADER for a connect,
    /// accept or reject.
    /// They are copied on submission. They may lie in the header of the ring's shown completion,
    /// if the entry was unprepared or a nop until that was shown: vr_ring_advance() then copies them.
    pub header: *const c_void,
    /// The length of `header`.
    pub header_len: usize,
    /// The body of a message, or null. Submission gives it away.
    pub body: *mut vr_buf,
    /// Where a call's reply goes instead of a new buffer, or null. Submission gives it away.
    pub destination: *mut vr_buf,
    /// VR_OP_ flags.
    pub flags: u32,
    /// The library's, as is the rest.
    pub opcode: u32,
    /// The library's.
    pub connection: vr_connection,
    /// The library's.
    pub subject: *const c_void,
    /// The library's.
    pub numbers: [u64; 4],
    /// Room for later options: zero.
    pub reserved: [u64; 3],
}

/// Kept out of the header, since callers never name them. 0 is an entry that was not prepared.
pub(crate) mod opcode {
    pub(crate) const NOP: u32 = 1;
    pub(crate) const CALL: u32 = 2;
    pub(crate) const REPLY: u32 = 3;
    pub(crate) const SEND: u32 = 4;
    pub(crate) const LISTEN: u32 = 5;
    pub(crate) const ACCEPT: u32 = 6;
    pub(crate) const REJECT: u32 = 7;
    pub(crate) const CONNECT: u32 = 8;
    pub(crate) const CLOSE: u32 = 9;
    pub(crate) const SHUTDOWN: u32 = 10;
    pub(crate) const RECEIVE: u32 = 11;
    pub(crate) const FAN_OUT: u32 = 12;
    pub(crate) const EXPOSE: u32 = 13;
    pub(crate) const EXPOSE_AGAIN: u32 = 14;
    pub(crate) const REVOKE: u32 = 15;
    pub(crate) const READ: u32 = 16;
    pub(crate) const WRITE: u32 = 17;
    pub(crate) const COMPARE_SWAP: u32 = 18;
    pub(crate) const FETCH_ADD: u32 = 19;
    pub(crate) const CANCEL: u32 = 20;
    pub(crate) const CANCEL_ALL_ON: u32 = 21;
    pub(crate) const ADD_MEMORY: u32 = 22;
    pub(crate) const REMOVE_MEMORY: u32 = 23;
    pub(crate) const FAIL: u32 = 24;
    pub(crate) const ALLOC: u32 = 25;
    pub(crate) const ALLOC_REPLY: u32 = 26;
    pub(crate) const PLACE: u32 = 27;
    pub(crate) const DECLINE: u32 = 28;
    pub(crate) const FLUSH: u32 = 29;
    pub(crate) const ADD_MAPPING: u32 = 30;
    pub(crate) const ADD_FILE: u32 = 31;
    pub(crate) const ADD_DMABUF: u32 = 32;
    pub(crate) const WAKEUPS: u32 = 38;
    /// From this bit on: one more than the level of what it serves, or 0.
    pub(crate) const WITHIN_SHIFT: u32 = 16;
}

impl vr_op {
    /// Whether it may yet be given its real work: a nop is how an entry is kept in reserve.
    pub(crate) fn is_spare(&self) -> bool {
        self.opcode == 0 || self.code() == opcode::NOP
    }

    pub(crate) fn code(&self) -> u32 {
        self.opcode % (1 << opcode::WITHIN_SHIFT)
    }

    pub(crate) fn served_level(&self) -> Option<u8> {
        (self.opcode >> opcode::WITHIN_SHIFT).checked_sub(1).map(|level| level as u8)
    }

    #[inline(always)]
    fn on(opcode: u32, connection: vr_connection) -> Self {
        Self { opcode, connection, ..Self::default() }
    }

    #[inline(always)]
    fn about<T>(opcode: u32, subject: *const T) -> Self {
        Self { opcode, subject: subject.cast(), ..Self::default() }
    }

    #[inline(always)]
    fn with<const N: usize>(mut self, numbers: [u64; N]) -> Self {
        self.numbers[..N].copy_from_slice(&numbers);
        self
    }

    #[inline(always)]
    fn put(self, entry: Option<&mut MaybeUninit<Self>>) {
        if let Some(entry) = entry {
            entry.write(self);
        }
    }
}

/// Does nothing, through the reactor: VR_EVENT_DONE.
#[unsafe(no_mangle)]
pub extern "C" fn vr_op_nop(op: Option<&mut MaybeUninit<vr_op>>) {
    vr_op::on(opcode::NOP, VR_CONNECTION_NONE).put(op);
}

/// Listens on every address of a list such as "shm://a,rdma://host:1,tcp://host:1". Multishot:
/// VR_EVENT_LISTENING, then VR_EVENT_INCOMING for each peer, until it is cancelled.
#[unsafe(no_mangle)]
pub extern "C" fn vr_op_listen(op: Option<&mut MaybeUninit<vr_op>>, addresses: *const c_char) {
    vr_op::about(opcode::LISTEN, addresses).put(op);
}

/// Accepts an incoming connection: VR_EVENT_CONNECTED. The header goes to the peer.
#[unsafe(no_mangle)]
pub extern "C" fn vr_op_accept(op: Option<&mut MaybeUninit<vr_op>>, connection: vr_connection) {
    vr_op::on(opcode::ACCEPT, connection).put(op);
}

/// Rejects an incoming connection: VR_EVENT_DONE. The header goes to the peer.
#[unsafe(no_mangle)]
pub extern "C" fn vr_op_reject(op: Option<&mut MaybeUninit<vr_op>>, connection: vr_connection) {
    vr_op::on(opcode::REJECT, connection).put(op);
}

/// Connects to the first address of a list that works: VR_EVENT_CONNECTED. The header goes to the
/// peer, and the header of its accept or reject comes back.
#[unsafe(no_mangle)]
pub extern "C" fn vr_op_connect(op: Option<&mut MaybeUninit<vr_op>>, addresses: *const c_char) {
    vr_op::about(opcode::CONNECT, addresses).put(op);
}

/// Lets this side's operations on a connection finish, and the calls that the application has
/// received, and closes it: VR_EVENT_DONE. All else fails as not sent. At its timeout, or after
/// `grace_ns` without one, it cuts the connection.
#[unsafe(no_mangle)]
pub extern "C" fn vr_op_close(op: Option<&mut MaybeUninit<vr_op>>, connection: vr_connection) {
    vr_op::on(opcode::CLOSE, connection).put(op);
}

/// Stops the client's listeners, closes all its connections and ends its receives: VR_EVENT_DONE.
#[unsafe(no_mangle)]
pub extern "C" fn vr_op_shutdown(op: Option<&mut MaybeUninit<vr_op>>) {
    vr_op::on(opcode::SHUTDOWN, VR_CONNECTION_NONE).put(op);
}

/// Receives from every connection that has no receive of its own; one at a time for a client.
/// Multishot: VR_EVENT_REQUEST, VR_EVENT_MESSAGE and VR_EVENT_DISCONNECTED.
#[unsafe(no_mangle)]
pub extern "C" fn vr_op_receive(op: Option<&mut MaybeUninit<vr_op>>) {
    vr_op::on(opcode::RECEIVE, VR_CONNECTION_NONE).put(op);
}

/// As vr_op_receive(), for one connection; its final completion is VR_EVENT_DISCONNECTED. With
/// VR_CONNECTION_NONE it is vr_op_receive().
#[unsafe(no_mangle)]
pub extern "C" fn vr_op_receive_from(
    op: Option<&mut MaybeUninit<vr_op>>,
    connection: vr_connection,
) {
    vr_op::on(opcode::RECEIVE, connection).put(op);
}

/// Sends a request and waits for its reply: VR_EVENT_REPLY. Calls may overtake each other.
#[unsafe(no_mangle)]
pub extern "C" fn vr_op_call(op: Option<&mut MaybeUninit<vr_op>>, connection: vr_connection) {
    vr_op::on(opcode::CALL, connection).put(op);
}

/// Makes the same call on `len` connections. Each one's reply or error comes with `more` set. The
/// final completion is VR_EVENT_QUORUM once `needed` have replied, or VR_ERROR_NO_QUORUM.
#[unsafe(no_mangle)]
pub extern "C" fn vr_op_fan_out(
    op: Option<&mut MaybeUninit<vr_op>>,
    replicas: *const vr_connection,
    len: usize,
    needed: usize,
) {
    vr_op::about(opcode::FAN_OUT, replicas).with([len as u64, needed as u64]).put(op);
}

/// Answers a request: VR_EVENT_DONE once the reply has left its buffers. It never fails for want
/// of a slot. If it fails, so does the call, with the cause.
#[unsafe(no_mangle)]
pub extern "C" fn vr_op_reply(op: Option<&mut MaybeUninit<vr_op>>, request: vr_request) {
    vr_op::on(opcode::REPLY, request.bits[0]).with(request.bits).put(op);
}

/// Fails a request in place of a reply: VR_EVENT_DONE. The call ends with VR_ERROR_REJECTED, and has
/// this entry's header in its completion.
#[unsafe(no_mangle)]
pub extern "C" fn vr_op_fail(op: Option<&mut MaybeUninit<vr_op>>, request: vr_request) {
    vr_op::on(opcode::FAIL, request.bits[0]).with(request.bits).put(op);
}

/// Brings the body of an offer to `into`, which is at least as long. It completes as the message itself
/// would have, with VR_EVENT_REQUEST, VR_EVENT_MESSAGE or VR_EVENT_REPLY, and with `into` as the
/// completion's destination. If it is cancelled or times out, the message fails at its sender. If `into` is
/// refused, or there is no room to take the body through, the offer stays open: place it again, or decline it.
#[unsafe(no_mangle)]
pub extern "C" fn vr_op_place(
    op: Option<&mut MaybeUninit<vr_op>>,
    offer: vr_offer,
    into: *mut vr_buf,
) {
    vr_op { destination: into, ..vr_op::on(opcode::PLACE, offer.bits[0]) }.with(offer.bits).put(op);
}

/// Turns an offer down, and its body never leaves its sender: VR_EVENT_DONE. A call or one-way message
/// fails there with VR_ERROR_REJECTED, and a call has this entry's header. For a reply, it is this
/// side's call that fails.
#[unsafe(no_mangle)]
pub extern "C" fn vr_op_decline(op: Option<&mut MaybeUninit<vr_op>>, offer: vr_offer) {
    vr_op::on(opcode::DECLINE, offer.bits[0]).with(offer.bits).put(op);
}

/// As vr_pool_alloc(), but it waits its turn for room: VR_EVENT_DONE, with the buffer for
/// vr_completion_take_body(). One that is within a request and has no timeout fails with
/// VR_ERROR_EXHAUSTED once its level has had no room for `grace`.
#[unsafe(no_mangle)]
pub extern "C" fn vr_op_alloc(op: Option<&mut MaybeUninit<vr_op>>, len: usize) {
    vr_op::on(opcode::ALLOC, VR_CONNECTION_NONE).with([len as u64]).put(op);
}

/// As vr_op_alloc(), but may use the room that is kept for replies, and waits for longer than `grace`.
#[unsafe(no_mangle)]
pub extern "C" fn vr_op_alloc_reply(op: Option<&mut MaybeUninit<vr_op>>, len: usize) {
    vr_op::on(opcode::ALLOC_REPLY, VR_CONNECTION_NONE).with([len as u64]).put(op);
}

/// Says that an entry which has been prepared is part of serving `request`. It then has slots and
/// room that the likes of `request` cannot take, so that nodes which forward to each other never wait
/// for ever. An entry whose body is a received buffer needs no telling.
#[unsafe(no_mangle)]
pub extern "C" fn vr_op_within(op: Option<&mut vr_op>, request: vr_request) {
    vr_op_within_level(op, verbring::Request::from_bits(request.bits).level());
}

/// As vr_op_within(), for a one-way message too: give it the vr_completion_level().
#[unsafe(no_mangle)]
pub extern "C" fn vr_op_within_level(op: Option<&mut vr_op>, level: u8) {
    if let Some(op) = op {
        op.opcode = op.opcode.max(op.code() | (u32::from(level) + 1) << opcode::WITHIN_SHIFT);
    }
}

/// Sends a one-way message: VR_EVENT_DONE once it has left its buffers. One-way messages from one
/// ring on one connection arrive in order, except that forwarded ones may overtake others that have been stuck
/// for 200 ms. A message is forwarded if its body is a received buffer, or with vr_op_within().
#[unsafe(no_mangle)]
pub extern "C" fn vr_op_send(op: Option<&mut MaybeUninit<vr_op>>, connection: vr_connection) {
    vr_op::on(opcode::SEND, connection).put(op);
}

/// Gives a buffer of the pool, or a slice of added memory, away and opens it to the peer with
/// VR_RIGHTS_: VR_EVENT_EXPOSED. It takes a slot of the ring until it is revoked.
#[unsafe(no_mangle)]
pub extern "C" fn vr_op_expose(
    op: Option<&mut MaybeUninit<vr_op>>,
    connection: vr_connection,
    buf: *mut vr_buf,
    rights: u32,
) {
    vr_op { body: buf, ..vr_op::on(opcode::EXPOSE, connection) }.with([rights.into()]).put(op);
}

/// Opens the bytes of a region on one more connection, as a region of its own: VR_EVENT_EXPOSED.
#[unsafe(no_mangle)]
pub extern "C" fn vr_op_expose_again(
    op: Option<&mut MaybeUninit<vr_op>>,
    connection: vr_connection,
    region: *const vr_region,
    rights: u32,
) {
    vr_op { connection, ..vr_op::about(opcode::EXPOSE_AGAIN, region) }
        .with([rights.into()])
        .put(op);
}

/// Gives a region away and closes it: VR_EVENT_DONE once the peer can no longer touch it. The
/// buffer comes back as the completion's body if this ring exposed it, and the revokes of any other
/// regions of it have completed. If the entry is refused, the region is dropped, which revokes it without waiting.
#[unsafe(no_mangle)]
pub extern "C" fn vr_op_revoke(op: Option<&mut MaybeUninit<vr_op>>, region: *mut vr_region) {
    vr_op::about(opcode::REVOKE, region).put(op);
}

/// Fills `into` from a peer's region: VR_EVENT_DONE, with `into` as the completion's destination.
#[unsafe(no_mangle)]
pub extern "C" fn vr_op_read(
    op: Option<&mut MaybeUninit<vr_op>>,
    connection: vr_connection,
    region: u64,
    offset: u64,
    into: *mut vr_buf,
) {
    vr_op { destination: into, ..vr_op::on(opcode::READ, connection) }
        .with([region, offset])
        .put(op);
}

/// Copies `from` into a peer's region: VR_EVENT_DONE once it is there.
#[unsafe(no_mangle)]
pub extern "C" fn vr_op_write(
    op: Option<&mut MaybeUninit<vr_op>>,
    connection: vr_connection,
    region: u64,
    offset: u64,
    from: *mut vr_buf,
) {
    vr_op { body: from, ..vr_op::on(opcode::WRITE, connection) }.with([region, offset]).put(op);
}

/// Takes `len` bytes of a peer's region as far as `how`, a VR_FLUSH_ value, says: VR_EVENT_DONE once they
/// are there. That covers the writes that this ring submitted on the connection before it, unless they
/// fail. A region that is not on a disk refuses to be persisted, with VR_ERROR_ACCESS_DENIED.
#[unsafe(no_mangle)]
pub extern "C" fn vr_op_flush(
    op: Option<&mut MaybeUninit<vr_op>>,
    connection: vr_connection,
    region: u64,
    offset: u64,
    len: u64,
    how: u32,
) {
    vr_op::on(opcode::FLUSH, connection).with([region, offset, len, how.into()]).put(op);
}

/// Replaces a word of a peer's region with `replacement` if it is `expected`: VR_EVENT_VALUE, the
/// word before.
#[unsafe(no_mangle)]
pub extern "C" fn vr_op_compare_swap(
    op: Option<&mut MaybeUninit<vr_op>>,
    connection: vr_connection,
    region: u64,
    offset: u64,
    expected: u64,
    replacement: u64,
) {
    vr_op::on(opcode::COMPARE_SWAP, connection)
        .with([region, offset, expected, replacement])
        .put(op);
}

/// Adds to a word of a peer's region, wrapping: VR_EVENT_VALUE, the word before.
#[unsafe(no_mangle)]
pub extern "C" fn vr_op_fetch_add(
    op: Option<&mut MaybeUninit<vr_op>>,
    connection: vr_connection,
    region: u64,
    offset: u64,
    add: u64,
) {
    vr_op::on(opcode::FETCH_ADD, connection).with([region, offset, add]).put(op);
}

/// Hears of this ring's vr_waker handles; one at a time for a ring. Multishot: VR_EVENT_DONE after each
/// wake-up, or once for several, until it is cancelled. One that came before it is not lost.
#[unsafe(no_mangle)]
pub extern "C" fn vr_op_wakeups(op: Option<&mut MaybeUninit<vr_op>>) {
    vr_op::on(opcode::WAKEUPS, VR_CONNECTION_NONE).put(op);
}

/// Cancels this ring's operations with that `user_data`: VR_EVENT_VALUE, how many. Each of them
/// completes first, with VR_ERROR_CANCELLED, except that a listen waits until its address is free, and
/// vr_op_add_mapping() until its pages are.
#[unsafe(no_mangle)]
pub extern "C" fn vr_op_cancel(op: Option<&mut MaybeUninit<vr_op>>, user_data: u64) {
    vr_op::on(opcode::CANCEL, VR_CONNECTION_NONE).with([user_data]).put(op);
}

/// Cancels the calls, messages and one-sided operations of every ring on a connection, which
/// stays open: VR_EVENT_VALUE, how many.
#[unsafe(no_mangle)]
pub extern "C" fn vr_op_cancel_all_on(
    op: Option<&mut MaybeUninit<vr_op>>,
    connection: vr_connection,
) {
    vr_op::on(opcode::CANCEL_ALL_ON, connection).put(op);
}

/// Adds a memfd that is sealed with F_SEAL_SHRINK: VR_EVENT_MEMORY_ADDED. The fd stays yours, and
/// may be closed after submission. Punch no holes in it until it is removed: a NIC would keep the old pages.
#[unsafe(no_mangle)]
pub extern "C" fn vr_op_add_memory(op: Option<&mut MaybeUninit<vr_op>>, memfd: c_int) {
    vr_op::on(opcode::ADD_MEMORY, VR_CONNECTION_NONE).with([memfd as u64]).put(op);
}

/// As vr_op_add_memory(), for pages that you have mapped, anonymous ones, a file or huge pages, and have
/// wrapped with vr_buf_wrap() from a page boundary on. You may go on using them. Unmap them only once
/// they are released: after their removal, and the drop of every handle to them.
#[unsafe(no_mangle)]
pub extern "C" fn vr_op_add_mapping(op: Option<&mut MaybeUninit<vr_op>>, wrapped: *mut vr_buf) {
    vr_op { body: wrapped, ..vr_op::on(opcode::ADD_MAPPING, VR_CONNECTION_NONE) }.put(op);
}

/// As vr_op_add_memory(), for all of a file or block device; read-only if it was opened so. A writable
/// file's holes are allocated; a read-only one on tmpfs must have none. Cutting the file short, or failing to
/// read its disk, raises SIGBUS, or ends a tcp connection with VR_ERROR_SYSTEM.
#[unsafe(no_mangle)]
pub extern "C" fn vr_op_add_file(op: Option<&mut MaybeUninit<vr_op>>, file: c_int) {
    vr_op::on(opcode::ADD_FILE, VR_CONNECTION_NONE).with([file as u64]).put(op);
}

/// As vr_op_add_memory(), for a dmabuf that can be mapped, and is coherent with the CPU.
#[unsafe(no_mangle)]
pub extern "C" fn vr_op_add_dmabuf(op: Option<&mut MaybeUninit<vr_op>>, dmabuf: c_int) {
    vr_op::on(opcode::ADD_DMABUF, VR_CONNECTION_NONE).with([dmabuf as u64]).put(op);
}

/// Refuses new uses of added memory: VR_EVENT_DONE once the last use has ended. The handle is
/// still to be dropped. A removal that times out or is cancelled goes on; submit another to wait for it.
#[unsafe(no_mangle)]
pub extern "C" fn vr_op_remove_memory(
    op: Option<&mut MaybeUninit<vr_op>>,
    memory: *const vr_memory,
) {
    vr_op::about(opcode::REMOVE_MEMORY, memory).put(op);
}
