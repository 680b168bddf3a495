//! Fixed newstyle negotiation, with no I/O of its own.

use super::Export;
use super::command::MAX_PAYLOAD;
use super::violation;
use std::io;
use zerocopy::FromBytes;
use zerocopy::big_endian::{U16, U32};

const OPTION_MAGIC: &[u8] = b"IHAVEOPT";
const REPLY_MAGIC: u64 = 0x0003_e889_0455_65a9;

const FIXED_NEWSTYLE: u16 = 1 << 0;
const NO_ZEROES: u16 = 1 << 1;

const HAS_FLAGS: u16 = 1 << 0;
const SEND_FLUSH: u16 = 1 << 2;
const SEND_FUA: u16 = 1 << 3;
const SEND_TRIM: u16 = 1 << 5;
const SEND_WRITE_ZEROES: u16 = 1 << 6;
/// Holds because all clients share one `Disk`, which caches nothing.
const CAN_MULTI_CONN: u16 = 1 << 8;

const OPT_EXPORT_NAME: u32 = 1;
const OPT_ABORT: u32 = 2;
const OPT_LIST: u32 = 3;
const OPT_INFO: u32 = 6;
const OPT_GO: u32 = 7;

const REP_ACK: u32 = 1;
const REP_SERVER: u32 = 2;
const REP_INFO: u32 = 3;
const REP_ERR_UNSUP: u32 = (1 << 31) + 1;
const REP_ERR_INVALID: u32 = (1 << 31) + 3;
const REP_ERR_UNKNOWN: u32 = (1 << 31) + 6;
const REP_ERR_SHUTDOWN: u32 = (1 << 31) + 7;

const INFO_EXPORT: u16 = 0;
const INFO_NAME: u16 = 1;
const INFO_BLOCK_SIZE: u16 = 3;

/// More than the longest name with every possible information request.
const MAX_OPTION: usize = 256 << 10;

/// What the server waits for.
#[derive(Clone, Copy)]
enum Stage {
    Flags,
    OptionHeader,
    OptionData { option: u32, len: usize },
}

pub(super) enum Next {
    Negotiate,
    Transmit,
    Close,
}

pub(super) struct Handshake {
    stage: Stage,
    no_zeroes: bool,
}

impl Handshake {
    /// Also returns the greeting.
    pub(super) fn new() -> (Self, Vec<u8>) {
        let flags = (FIXED_NEWSTYLE | NO_ZEROES).to_be_bytes();
        (
            Self { stage: Stage::Flags, no_zeroes: false },
            [b"NBDMAGIC", OPTION_MAGIC, &flags].concat(),
        )
    }

    /// How many bytes `feed` takes next.
    pub(super) fn needs(&self) -> usize {
        match self.stage {
            Stage::Flags => 4,
            Stage::OptionHeader => 16,
            Stage::OptionData { len, .. } => len,
        }
    }

    /// Appends what the server says in return to `out`.
    pub(super) fn feed(
        &mut self,
        bytes: &[u8],
        disk: &Export,
        is_stopping: bool,
        out: &mut Vec<u8>,
    ) -> io::Result<Next> {
        let word = |at: usize| u32::from_be_bytes(std::array::from_fn(|nth| bytes[at + nth]));
        match std::mem::replace(&mut self.stage, Stage::OptionHeader) {
            Stage::Flags if word(0) & !u32::from(FIXED_NEWSTYLE | NO_ZEROES) != 0 => {
                return Err(violation("it set a flag that was not offered"));
            }
            Stage::Flags => self.no_zeroes = word(0) & u32::from(NO_ZEROES) != 0,
            Stage::OptionHeader if !bytes.starts_with(OPTION_MAGIC) => {
                return Err(violation("an option had the wrong magic number"));
            }
            Stage::OptionHeader if word(12) as usize > MAX_OPTION => {
                return Err(violation("an option was over the limit of 256 KiB"));
            }
            Stage::OptionHeader => {
                self.stage = Stage::OptionData { option: word(8), len: word(12) as usize };
            }
            // This option has no way to be refused.
            Stage::OptionData { option: OPT_EXPORT_NAME, .. } if is_stopping => {
                return Ok(Next::Close);
            }
            Stage::OptionData { option: OPT_EXPORT_NAME, .. } => {
                if !names(disk, bytes) {
                    return Err(violation("it asked for another disk"));
                }
                out.extend(size_and_flags(disk));
                out.extend(if self.no_zeroes { &[][..] } else { &[0; 124] });
                return Ok(Next::Transmit);
            }
            Stage::OptionData { option, .. } => {
                return Ok(answer(option, bytes, disk, is_stopping, out));
            }
        }
        Ok(Next::Negotiate)
    }
}

fn answer(option: u32, data: &[u8], disk: &Export, is_stopping: bool, out: &mut Vec<u8>) -> Next {
    let mut reply = |kind: u32, parts: &[&[u8]]| {
        let data = parts.concat();
        out.extend(REPLY_MAGIC.to_be_bytes());
        out.extend([option, kind, data.len() as u32].map(u32::to_be_bytes).as_flattened());
        out.extend(data);
    };
    let name = disk.name.as_bytes();
    match (option, parse_info_request(data)) {
        (OPT_ABORT, _) => {
            reply(REP_ACK, &[]);
            return Next::Close;
        }
        _ if is_stopping => reply(REP_ERR_SHUTDOWN, &[b"the gateway is stopping"]),
        (OPT_LIST, _) if data.is_empty() => {
            reply(REP_SERVER, &[&(name.len() as u32).to_be_bytes(), name]);
            reply(REP_ACK, &[]);
        }
        (OPT_INFO | OPT_GO, Some((asked, _))) if !names(disk, asked) => {
            reply(REP_ERR_UNKNOWN, &[b"this gateway serves only the disk ", name]);
        }
        (OPT_INFO | OPT_GO, Some((_, wanted))) => {
            reply(REP_INFO, &[&INFO_EXPORT.to_be_bytes(), &size_and_flags(disk)]);
            if wanted.contains(&INFO_NAME.into()) {
                reply(REP_INFO, &[&INFO_NAME.to_be_bytes(), name]);
            }
            let least_preferred_most = [1, 4096, MAX_PAYLOAD].map(u32::to_be_bytes);
            reply(REP_INFO, &[&INFO_BLOCK_SIZE.to_be_bytes(), least_preferred_most.as_flattened()]);
            reply(REP_ACK, &[]);
            if option == OPT_GO {
                return Next::Transmit;
            }
        }
        (OPT_LIST | OPT_INFO | OPT_GO, _) => reply(REP_ERR_INVALID, &[b"the option is malformed"]),
        _ => reply(REP_ERR_UNSUP, &[]),
    }
    Next::Negotiate
}

/// The export's name, and the kinds of information wanted.
fn parse_info_request(data: &[u8]) -> Option<(&[u8], &[U16])> {
    let (len, rest) = U32::read_from_prefix(data).ok()?;
    let (name, rest) = rest.split_at_checked(len.get() as usize)?;
    let (count, rest) = U16::read_from_prefix(rest).ok()?;
    Some((name, <[U16]>::ref_from_bytes_with_elems(rest, count.get().into()).ok()?))
}

/// The empty name means the default export.
fn names(disk: &Export, name: &[u8]) -> bool {
    name.is_empty() || name == disk.name.as_bytes()
}

fn size_and_flags(disk: &Export) -> Vec<u8> {
    let flags = HAS_FLAGS | SEND_FLUSH | SEND_FUA | SEND_TRIM | SEND_WRITE_ZEROES | CAN_MULTI_CONN;
    [&disk.size.to_be_bytes()[..], &flags.to_be_bytes()].concat()
}
