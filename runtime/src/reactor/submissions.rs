//! The reactor's end of a submission queue, where each entry is read once and checked.

use crate::error::{Error, ErrorKind};
use crate::layout::sqe_flags::{
    ALL_PATHS, BODY_LIST, DESTINATION_LIST, EVERY_FAILURE, GROUP, IN_SESSION, PLACING, RECEIPT,
    RECONNECT, TIMED,
};
use crate::layout::sqe_word::{ARGUMENT, BODY, CONNECTION, LENGTHS, OPERAND, TIMEOUT, USER_DATA};
use crate::layout::{Consumer, Extent, MAX_ADDRESS, Opcode, SqeHead, rights};
use crate::protocol::{ClientState, ConnIndex, Endpoint, FrameWriter, NewOp, OpIndex};
use crate::wire::{MAX_HEADER, Wire};
use std::hint::cold_path;
use std::ops::Range;

const CALL: u8 = Opcode::Call as u8;
const REPLY: u8 = Opcode::Reply as u8;
const SEND: u8 = Opcode::Send as u8;
const ANY: u8 = 0;

/// Why a batch cannot go on.
pub(crate) enum Fault {
    /// The entry is one that no program can make through the API. That costs it its attachment.
    Garbage,
    /// A reply was not valid, and the caller of this call, in this session, has yet to hear.
    Reply { call: u64, session: u64 },
    /// It ends the connection.
    Connection(Error),
}

/// The flags that an operation may have, and its longest header and body.
#[inline(always)]
fn limits(opcode: Opcode, max_header: usize) -> (u8, usize, usize) {
    match opcode {
        Opcode::Call => (BODY_LIST | DESTINATION_LIST | PLACING, max_header, usize::MAX),
        Opcode::Reply => (BODY_LIST, max_header, usize::MAX),
        Opcode::Send => (BODY_LIST | RECEIPT, max_header, usize::MAX),
        Opcode::Fail | Opcode::Decline => (0, max_header, 0),
        Opcode::Receive => (PLACING, 0, 0),
        Opcode::Read | Opcode::Write | Opcode::Place => (BODY_LIST, 0, usize::MAX),
        Opcode::CompareSwap | Opcode::FetchAdd | Opcode::Flush => (0, 16, 0),
        Opcode::Expose => (0, 0, usize::MAX),
        Opcode::Listen => (GROUP, 0, MAX_ADDRESS),
        Opcode::Connect => (RECONNECT | EVERY_FAILURE | ALL_PATHS, MAX_HEADER, MAX_ADDRESS),
        Opcode::Accept | Opcode::Reject | Opcode::Refuse => (0, MAX_HEADER, 0),
        _ => (0, 0, 0),
    }
}

pub(crate) struct SubmissionQueue {
    pub queue: Consumer,
    /// The operations that its slots stand for.
    pub ops: Range<OpIndex>,
    /// The entries that the present batch may still take.
    pub left: usize,
}

impl SubmissionQueue {
    /// The next entry's first word, and its connection.
    #[inline]
    pub(crate) fn peek(&self) -> Option<(SqeHead, u64)> {
        let first = self.queue.first()?;
        if self.left == 0 { None } else { Some((SqeHead(first), self.queue.word(CONNECTION))) }
    }

    /// For [`Self::start`].
    #[inline(always)]
    pub(super) fn shape(&self, opcode: Opcode) -> (Opcode, u64, u64) {
        (opcode, self.queue.word(LENGTHS), self.queue.word(TIMEOUT))
    }

    /// An entry stays as it is until its operation completes.
    #[inline]
    pub(super) fn advance(&mut self) {
        self.queue.skip();
        self.left -= 1;
    }

    /// Starts the entry that was peeked at, with its buffers' `lengths` and its `timeout`, and has `run`
    /// carry it out. A mistake that the API lets a program make fails only the operation.
    #[inline(always)]
    pub(super) fn start(
        &mut self,
        state: &mut ClientState,
        may_be_long: bool,
        (opcode, lengths, timeout): (Opcode, u64, u64),
        (head, connection): (SqeHead, u64),
        run: impl FnOnce(&mut ClientState, NewOp<'_>) -> Result<(), Error>,
    ) -> Result<(), Fault> {
        let (index, flags) = (self.ops.start + OpIndex::from(head.slot()), head.flags());
        let user_data = self.queue.word(USER_DATA);
        if index >= self.ops.end
            || !state.ops.start(index, opcode, flags, head.level(), user_data, connection)
        {
            return Err(Fault::Garbage);
        }
        if timeout != 0 {
            state.ops.defer_deadline(index, timeout);
        }
        let is_long = may_be_long && head.has_long_header();
        let (allowed, max_header, max_body) =
            limits(opcode, if is_long { state.limits.max_header() } else { MAX_HEADER });
        'check: {
            if head.has_flags_beyond(allowed) {
                cold_path();
                if flags & TIMED != 0 {
                    state.ops.start_timing(index, (state.tell_time)());
                }
                let rare = if opcode == Opcode::Send { TIMED | IN_SESSION } else { TIMED };
                if head.has_flags_beyond(allowed | rare) {
                    break 'check;
                }
                if flags & rare & IN_SESSION != 0
                    && self.queue.word(ARGUMENT) != state.info.session(connection)
                {
                    self.advance();
                    state.ops.fail(index, ErrorKind::Closed);
                    return Ok(());
                }
            }
            let header = match is_long {
                true => self.queue.long_header_view(head.header_len()),
                false => self.queue.header_view(head.header_len()),
            };
            let Some(header) = header.filter(|it| it.len() <= max_header) else { break 'check };
            let (argument, operand, mut body_len) =
                (self.queue.word(ARGUMENT), self.queue.word(OPERAND), 0);
            if lengths != 0 {
                let body = Extent { place: self.queue.word(BODY), len: lengths as u32 };
                let destination = Extent { place: operand, len: (lengths >> 32) as u32 };
                let is_filled = match opcode {
                    Opcode::Expose => argument != u64::from(rights::READ),
                    _ => matches!(opcode, Opcode::Read | Opcode::Place),
                };
                match state.attach(index, body, is_filled, destination) {
                    Some(len) if body.len as usize <= max_body => body_len = len,
                    _ => break 'check,
                }
            }
            if opcode != Opcode::Expose || argument <= rights::ALL.into() {
                self.advance();
                let op =
                    NewOp { index, opcode, flags, header, body_len, argument, operand, timeout };
                return run(state, op).map_err(Fault::Connection);
            }
        }
        let unanswered =
            Fault::Reply { call: self.queue.word(ARGUMENT), session: self.queue.word(OPERAND) };
        self.advance();
        state.ops.fail(index, ErrorKind::InvalidInput);
        if opcode.ends_call() { Err(unanswered) } else { Ok(()) }
    }

    /// Hands an endpoint the transfer that was peeked at, and the entries that follow for as long as
    /// they are its transfers too.
    #[inline(always)]
    pub(crate) fn submit_to(
        &mut self,
        state: &mut ClientState,
        endpoint: &mut Endpoint,
        wire: &mut dyn Wire,
        (mut head, handle): (SqeHead, u64),
    ) -> Result<(), Fault> {
        let out = &mut FrameWriter::new(wire, handle as ConnIndex);
        loop {
            // The one path is compiled for each kind of message, without the others' branches.
            let submit_run = match (head.code(), self.queue.word(LENGTHS) != 0) {
                (CALL, false) if self.queue.word(TIMEOUT) == 0 => {
                    Self::submit_run::<CALL, false, false>
                }
                (CALL, true) if self.queue.word(TIMEOUT) == 0 => {
                    Self::submit_run::<CALL, true, false>
                }
                (CALL, false) => Self::submit_run::<CALL, false, true>,
                (CALL, true) => Self::submit_run::<CALL, true, true>,
                (REPLY, false) => Self::submit_run::<REPLY, false, true>,
                (REPLY, true) => Self::submit_run::<REPLY, true, true>,
                (SEND, false) => Self::submit_run::<SEND, false, true>,
                _ if head.opcode().is_some_and(Opcode::is_transfer) => {
                    Self::submit_run::<ANY, true, true>
                }
                _ => return Ok(()),
            };
            submit_run(self, state, endpoint, out, (head, handle))?;
            match self.peek() {
                Some((next, to)) if to == handle => head = next,
                Some(_) => {
                    out.leave_open();
                    return Ok(());
                }
                None => return Ok(()),
            }
        }
    }

    /// Takes the entry that was peeked at, and those like it that follow.
    #[inline(never)]
    fn submit_run<const CODE: u8, const HAS_BUFFERS: bool, const MAY_TIME_OUT: bool>(
        &mut self,
        state: &mut ClientState,
        endpoint: &mut Endpoint,
        out: &mut FrameWriter<'_>,
        (mut head, handle): (SqeHead, u64),
    ) -> Result<(), Fault> {
        loop {
            let opcode = Opcode::from_number(CODE).or(head.opcode()).ok_or(Fault::Garbage)?;
            let timeout = if MAY_TIME_OUT { self.queue.word(TIMEOUT) } else { 0 };
            let shape = (opcode, if HAS_BUFFERS { self.queue.word(LENGTHS) } else { 0 }, timeout);
            self.start(
                state,
                CODE == ANY,
                shape,
                (head, handle),
                #[inline(always)]
                |state, op| endpoint.submit(state, out, op),
            )?;
            match self.peek() {
                Some((next, to))
                    if next.code() == opcode as u8
                        && to == handle
                        && (HAS_BUFFERS || self.queue.word(LENGTHS) == 0)
                        && (MAY_TIME_OUT || self.queue.word(TIMEOUT) == 0) =>
                {
                    head = next
                }
                _ => return Ok(()),
            }
        }
    }
}
