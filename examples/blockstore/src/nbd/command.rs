//! The requests and replies of the transmission phase.

use super::violation;
use crate::protocol::{Fault, Verb};
use std::io;
use std::ops::Range;
use zerocopy::FromBytes;
use zerocopy::big_endian::{U16, U32, U64};

/// The longest read or write: what the specification asks every server to take.
pub(super) const MAX_PAYLOAD: u32 = 32 << 20;
pub(super) const REQUEST_LEN: usize = size_of::<Request>();

const REQUEST_MAGIC: u32 = 0x2560_9513;
const SIMPLE_REPLY_MAGIC: u32 = 0x6744_6698;

const CMD_READ: u16 = 0;
const CMD_WRITE: u16 = 1;
const CMD_DISC: u16 = 2;
const CMD_FLUSH: u16 = 3;
const CMD_TRIM: u16 = 4;
const CMD_WRITE_ZEROES: u16 = 6;

const FLAG_FUA: u16 = 1 << 0;
const FLAG_NO_HOLE: u16 = 1 << 1;

/// The protocol's own numbers, whatever the host's are.
#[derive(Clone, Copy)]
pub(super) enum Errno {
    Io = 5,
    Invalid = 22,
    NoSpace = 28,
    Shutdown = 108,
}

impl From<Fault> for Errno {
    fn from(fault: Fault) -> Self {
        if fault == Fault::NoSpace { Self::NoSpace } else { Self::Io }
    }
}

#[derive(FromBytes)]
#[repr(C)]
struct Request {
    magic: U32,
    flags: U16,
    kind: U16,
    cookie: U64,
    offset: U64,
    len: U32,
}

pub(super) struct Command {
    pub cookie: u64,
    pub verb: Verb,
    pub range: Range<u64>,
    pub durable: bool,
    /// Why it is refused. A write's payload follows all the same.
    pub error: Option<Errno>,
}

impl Command {
    /// `None` is a request to disconnect.
    pub(super) fn parse(bytes: &[u8], disk_size: u64) -> io::Result<Option<Self>> {
        let request = Request::read_from_bytes(bytes).ok().filter(|it| it.magic == REQUEST_MAGIC);
        let request = request.ok_or_else(|| violation("a request had the wrong magic number"))?;
        let (kind, flags) = (request.kind.get(), request.flags.get());
        let (offset, len) = (request.offset.get(), request.len.get());
        let verb = match kind {
            CMD_DISC => return Ok(None),
            CMD_READ => Some(Verb::Read),
            CMD_WRITE => Some(Verb::Write),
            CMD_FLUSH if offset == 0 && len == 0 => Some(Verb::Flush),
            CMD_WRITE_ZEROES if flags & FLAG_NO_HOLE != 0 => Some(Verb::Zero),
            CMD_WRITE_ZEROES | CMD_TRIM => Some(Verb::Punch),
            _ => None,
        };
        let known_flags = FLAG_FUA | if kind == CMD_WRITE_ZEROES { FLAG_NO_HOLE } else { 0 };
        let is_too_long = matches!(kind, CMD_READ | CMD_WRITE) && len > MAX_PAYLOAD;
        let error = if verb.is_none() || flags & !known_flags != 0 || is_too_long {
            Some(Errno::Invalid)
        } else if offset.saturating_add(len.into()) > disk_size {
            let needs_space = matches!(kind, CMD_WRITE | CMD_WRITE_ZEROES);
            Some(if needs_space { Errno::NoSpace } else { Errno::Invalid })
        } else {
            None
        };
        // Only the length of a refused command matters, and its end might overflow.
        let start = if error.is_some() { 0 } else { offset };
        Ok(Some(Self {
            cookie: request.cookie.get(),
            verb: verb.unwrap_or(Verb::Flush),
            range: start..start + u64::from(len),
            durable: flags & FLAG_FUA != 0,
            error,
        }))
    }

    pub(super) fn reply_header(&self) -> Vec<u8> {
        let words = [SIMPLE_REPLY_MAGIC, self.error.map_or(0, |error| error as u32)];
        [words.map(u32::to_be_bytes).as_flattened(), &self.cookie.to_be_bytes()].concat()
    }
}
