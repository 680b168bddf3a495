//! Turning C's entry into an [`Op`].

use crate::buf::{not_plain, vr_buf};
use crate::client::vr_connection;
use crate::config::check_reserved;
use crate::error::{Failure, invalid};
use crate::foreign::{array, string};
use crate::handle::{Handle, find, take};
use crate::op::opcode::*;
use crate::op::*;
use crate::region::{vr_memory, vr_region};
use std::collections::VecDeque;
use std::mem::ManuallyDrop;
use std::ops::BitOr;
use std::os::fd::BorrowedFd;
use std::time::Duration;
use verbring::{
    Buffers, Connection, ErrorKind, Flush, MAX_HEADER, Offer, Op, Part, RegionHandle, Request,
    Rights, Ring, SubmitError,
};

/// An operation that never reached the ring, with the buffers that it was given.
pub(crate) struct Unsent {
    pub user_data: u64,
    pub connection: vr_connection,
    pub code: i32,
    pub detail: String,
    pub sent: Buffers,
    pub destination: Buffers,
}

impl Unsent {
    fn new(entry: &vr_op, failure: Failure, sent: Buffers, destination: Buffers) -> Self {
        let vr_op { user_data, connection, .. } = *entry;
        Self { user_data, connection, code: failure.0, detail: failure.detail(), sent, destination }
    }

    fn refused(entry: &vr_op, refusal: SubmitError) -> Self {
        Self::new(entry, refusal.error.into(), refusal.sent, refusal.destination)
    }
}

/// Pushes the usual operation, whose only option that can be wrong is its body's handle, and returns
/// false for any other. Each kind has its own push, which the compiler builds straight into the ring.
///
/// # Safety
/// The entry's pointers are as the header describes them.
#[inline(always)]
pub(crate) unsafe fn push_plain(
    ring: &mut Ring,
    entry: &vr_op,
    unsent: &mut VecDeque<Unsent>,
) -> bool {
    let options = u64::from(entry.flags & !VR_OP_RECORD_TIMING) | entry.destination.addr() as u64;
    if entry.reserved.iter().fold(options, BitOr::bitor) != 0 || entry.header_len > MAX_HEADER {
        return false;
    }
    // SAFETY: the caller's promise.
    let Ok(header) = (unsafe { header(entry) }) else { return false };
    match entry.opcode {
        CALL => push_message(ring, CALL, entry, header, unsent),
        REPLY => push_message(ring, REPLY, entry, header, unsent),
        SEND => push_message(ring, SEND, entry, header, unsent),
        _ => false,
    }
}

#[inline(always)]
fn push_message(
    ring: &mut Ring,
    opcode: u32,
    entry: &vr_op,
    header: &[u8],
    unsent: &mut VecDeque<Unsent>,
) -> bool {
    if entry.body.is_null() {
        ring.push(with_options(message(opcode, entry), entry, header))
            .unwrap_or_else(|it| keep_refused(ring, entry, it, unsent));
    } else {
        let op = with_options(message(opcode, entry), entry, header);
        // Nothing is lost: the operation owns nothing yet, and forgetting it keeps it out of memory.
        let op = ManuallyDrop::new(op);
        let Some(body) = vr_buf::table().remove(entry.body.addr() as u64) else { return false };
        let op = ManuallyDrop::into_inner(op).body(body);
        ring.push(op).unwrap_or_else(|it| keep_refused(ring, entry, it, unsent));
    }
    true
}

#[cold]
#[inline(never)]
fn keep_refused(
    ring: &mut Ring,
    entry: &vr_op,
    refusal: SubmitError,
    unsent: &mut VecDeque<Unsent>,
) {
    _ = word_for_caller(entry, &refusal).map(|op| ring.push(op));
    unsent.push_back(Unsent::refused(entry, refusal));
}

/// The ring leaves a reply that found no buffer to be tried again, but C's failed completion has no
/// request to do that with. Of any other refusal the ring tells the caller itself.
fn word_for_caller(entry: &vr_op, refusal: &SubmitError) -> Option<Op<'static>> {
    let is_untold = entry.code() == REPLY && refusal.error.kind() == ErrorKind::Exhausted;
    is_untold.then(|| Op::failed_reply(request(entry), ErrorKind::Exhausted))
}

/// `opcode` is `CALL`, `REPLY` or `SEND`.
#[inline(always)]
fn message(opcode: u32, entry: &vr_op) -> Op<'static> {
    match opcode {
        CALL => Op::call(Connection::from_bits(entry.connection)),
        REPLY => Op::reply(request(entry)),
        _ => Op::send(Connection::from_bits(entry.connection)),
    }
}

#[inline(always)]
fn request(entry: &vr_op) -> Request {
    let [first, second, third, _] = entry.numbers;
    Request::from_bits([first, second, third])
}

#[inline(always)]
unsafe fn header<'a>(entry: &vr_op) -> Result<&'a [u8], Failure> {
    // SAFETY: as for `push_plain`.
    unsafe { array(entry.header.cast(), entry.header_len, "the header") }
}

#[inline(always)]
fn with_options<'a>(op: Op<'a>, entry: &vr_op, header: &'a [u8]) -> Op<'a> {
    let timeout = (entry.timeout_ns != 0).then(|| Duration::from_nanos(entry.timeout_ns));
    let op = op.user_data(entry.user_data).header(header).timeout(timeout);
    if entry.flags & VR_OP_RECORD_TIMING == 0 { op } else { op.record_timing() }
}

/// Hands any operation to `submit`. Whatever goes wrong, the entry's buffers are given away, and
/// so is a region to revoke.
///
/// # Safety
/// The entry's pointers are as the header describes them.
#[inline(never)]
pub(crate) unsafe fn with_op<T>(
    entry: &vr_op,
    mut submit: impl FnMut(Op<'_>) -> Result<T, SubmitError>,
) -> Result<T, Unsent> {
    let mut parts = Parts { entry, body: Buffers::None, destination: Buffers::None };
    let mut replicas = [Connection::NONE; VR_MAX_REPLICAS];
    // SAFETY: the caller's promise.
    match unsafe { parts.build(&mut replicas) } {
        Ok(op) => submit(op).map_err(|refusal| {
            _ = word_for_caller(entry, &refusal).map(submit);
            Unsent::refused(entry, refusal)
        }),
        Err(failure) => {
            let unsent = Unsent::new(entry, failure, parts.body, parts.destination);
            if matches!(entry.code(), REPLY | FAIL) {
                _ = submit(Op::failed_reply(request(entry), ErrorKind::InvalidInput));
            }
            Err(unsent)
        }
    }
}

struct Parts<'a> {
    entry: &'a vr_op,
    body: Buffers,
    destination: Buffers,
}

impl Parts<'_> {
    /// All that can fail comes before the buffers move into the operation.
    unsafe fn build<'a>(&mut self, replicas: &'a mut [Connection]) -> Result<Op<'a>, Failure> {
        let entry = self.entry;
        // A write or a read of no buffer would succeed, though its allocation had failed.
        let claim = |buf: *mut vr_buf, needed_by| match buf.is_null() && entry.code() != needed_by {
            true => Ok(Buffers::None),
            false => take(buf),
        };
        let revoked = (entry.code() == REVOKE).then(|| take(entry.subject as *mut vr_region));
        let body = claim(entry.body, WRITE).map(|body| self.body = body);
        self.destination = claim(entry.destination, READ)?;
        body?;
        let revoked = revoked.transpose()?;
        entry.reserved.into_iter().try_for_each(check_reserved)?;
        if entry.flags
            & !(VR_OP_RECEIPT
                | VR_OP_RECONNECT
                | VR_OP_GROUP
                | VR_OP_RECORD_TIMING
                | VR_OP_EVERY_REPLICA
                | VR_OP_PLACING
                | VR_OP_ALL_PATHS)
            != 0
        {
            return Err(invalid("the entry has a flag that this library lacks; use VR_OP_ flags"));
        }
        // SAFETY: as for `with_op`. The header is first, since the operation may own the body.
        let header = unsafe { header(entry) }?;
        let op = match revoked {
            Some(region) => Op::revoke(region),
            // SAFETY: as for `with_op`.
            None => unsafe { self.operation(replicas) }?,
        };
        let mut op = with_options(op, entry, header);
        let flags = [
            (VR_OP_RECEIPT, Op::receipt as fn(_) -> _),
            (VR_OP_RECONNECT, Op::reconnect),
            (VR_OP_GROUP, Op::group),
            (VR_OP_EVERY_REPLICA, Op::every_replica),
            (VR_OP_PLACING, Op::placing),
            (VR_OP_ALL_PATHS, Op::all_paths),
        ];
        for (_, set) in flags.iter().filter(|(flag, _)| entry.flags & flag != 0) {
            op = set(op);
        }
        if let Some(level) = entry.served_level() {
            op = op.within_level(level);
        }
        if !matches!(entry.code(), EXPOSE | ADD_MAPPING) {
            op = op.body(std::mem::take(&mut self.body));
        }
        Ok(op.destination(std::mem::take(&mut self.destination)))
    }

    unsafe fn operation<'a>(&mut self, replicas: &'a mut [Connection]) -> Result<Op<'a>, Failure> {
        let vr_op { subject, numbers: [first, second, third, fourth], .. } = *self.entry;
        let opcode = self.entry.code();
        let connection = Connection::from_bits(self.entry.connection);
        let region = RegionHandle::from_bits(first);
        // SAFETY: as for `with_op`; the string lasts until submission.
        let addresses = || unsafe { string(subject.cast(), "the address list") };
        let fd = || {
            let fd = i32::try_from(first)
                .map_err(|_| invalid("the fd is negative; pass an open one"))?;
            // SAFETY: it is not -1, and C keeps it open until submission.
            Ok::<_, Failure>(unsafe { BorrowedFd::borrow_raw(fd) })
        };
        Ok(match opcode {
            NOP => Op::nop(),
            LISTEN => Op::listen(addresses()?),
            ACCEPT => Op::accept(connection),
            REJECT => Op::reject(connection),
            CONNECT => Op::connect(addresses()?),
            CLOSE => Op::close(connection),
            SHUTDOWN => Op::shutdown(),
            RECEIVE => Op::receive_from(connection),
            FAN_OUT => {
                let too_many =
                    || invalid("the fan-out has too many connections; give it at most 32");
                let replicas = replicas.get_mut(..first as usize).ok_or_else(too_many)?;
                // SAFETY: as for `with_op`.
                let theirs =
                    unsafe { array(subject.cast(), replicas.len(), "the list of replicas") }?;
                replicas
                    .iter_mut()
                    .zip(theirs)
                    .for_each(|(ours, bits)| *ours = Connection::from_bits(*bits));
                Op::fan_out(replicas, second as usize)
            }
            EXPOSE => {
                let rights = rights(first)?;
                match std::mem::take(&mut self.body) {
                    Buffers::One(Part::Buf(buf)) => Op::expose(connection, buf, rights),
                    Buffers::One(Part::Memory(slice)) => {
                        Op::expose_memory(connection, slice, rights)
                    }
                    other => {
                        self.body = other;
                        return Err(not_plain());
                    }
                }
            }
            EXPOSE_AGAIN => {
                // SAFETY: the handle is live, and C does not drop it during the submission.
                let region = unsafe { &*find(subject.cast::<vr_region>())? };
                Op::expose_again(connection, region, rights(first)?)
            }
            READ => Op::read(connection, region, second, None),
            WRITE => Op::write(connection, region, second, None),
            COMPARE_SWAP => Op::compare_swap(connection, region, second, third, fourth),
            FETCH_ADD => Op::fetch_add(connection, region, second, third),
            WAKEUPS => Op::wakeups(),
            CANCEL => Op::cancel(first),
            CANCEL_ALL_ON => Op::cancel_all_on(connection),
            ADD_MEMORY => Op::add_memory(fd()?),
            ADD_FILE => Op::add_file(fd()?),
            ADD_DMABUF => Op::add_dmabuf(fd()?),
            ADD_MAPPING => match std::mem::take(&mut self.body) {
                Buffers::One(Part::Heap(mapping)) => Op::add_mapping(mapping),
                other => {
                    self.body = other;
                    return Err(invalid("only wrapped bytes can be added; call vr_buf_wrap"));
                }
            },
            PLACE => Op::place(Offer::from_bits([first, second, third]), None),
            DECLINE => Op::decline(Offer::from_bits([first, second, third])),
            FLUSH => Op::flush(connection, region, second, third, flush(fourth)?),
            // SAFETY: the handle is live, and C does not drop it during the submission.
            REMOVE_MEMORY => Op::remove_memory(unsafe { &*find(subject.cast::<vr_memory>())? }),
            FAIL => Op::fail(request(self.entry)),
            ALLOC => Op::alloc(first as usize),
            ALLOC_REPLY => Op::alloc_reply(first as usize),
            CALL | REPLY | SEND => message(opcode, self.entry),
            _ => return Err(invalid("the entry was not prepared; call a vr_op_ function on it")),
        })
    }
}

fn flush(how: u64) -> Result<Flush, Failure> {
    match u32::try_from(how) {
        Ok(VR_FLUSH_VISIBLE) => Ok(Flush::Visible),
        Ok(VR_FLUSH_PERSISTENT) => Ok(Flush::Persistent),
        _ => Err(invalid(format_args!("there is no flush {how}; use a VR_FLUSH_ value"))),
    }
}

fn rights(bits: u64) -> Result<Rights, Failure> {
    let each = [
        (VR_RIGHTS_READ, Rights::READ),
        (VR_RIGHTS_WRITE, Rights::WRITE),
        (VR_RIGHTS_ATOMIC, Rights::ATOMIC),
    ];
    let named =
        each.into_iter().filter(|(bit, _)| bits & u64::from(*bit) != 0).map(|(_, right)| right);
    let rights = named.reduce(|some, more| some | more).filter(|_| bits <= VR_RIGHTS_ALL.into());
    rights.ok_or_else(|| invalid(format_args!("the rights are {bits}; combine VR_RIGHTS_ values")))
}
