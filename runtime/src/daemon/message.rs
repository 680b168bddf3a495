//! What is said on the daemon's socket: a fixed prefix, then JSON. docs/daemon.md has the format.

use super::credentials::Credentials;
use crate::config::Config;
use crate::error::{Error, ErrorKind, Result};
use crate::memory::{FdKind, MemoryId};
use crate::stats::Stats;
use crate::wire::{VERSION, check_version};
use serde::{Deserialize, Serialize};
use zerocopy::little_endian::{U16, U32};
use zerocopy::{FromBytes, Immutable, IntoBytes};
use zeroize::Zeroizing;

const MAGIC: [u8; 8] = *b"verbrngd";

/// The longest bodies, in bytes.
pub(super) const MAX_REQUEST: usize = 1 << 20;
pub(super) const MAX_ANSWER: usize = 1 << 30;

/// The same in every version, so that any two can at least tell each other which they speak.
#[derive(Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct Prefix {
    magic: [u8; 8],
    /// The versions that the sender speaks.
    oldest: U16,
    newest: U16,
    len: U32,
}

impl Prefix {
    /// The length of the body that follows. `sender` names the other side.
    pub(super) fn check(&self, sender: &str, max_len: usize) -> Result<usize> {
        let (oldest, newest, len) = (self.oldest.get(), self.newest.get(), self.len.get() as usize);
        let (kind, detail) = if self.magic != MAGIC {
            (ErrorKind::Protocol, format!("this is not a verbring {sender}; check the path"))
        } else if let Err(error) = check_version(sender, oldest.into(), newest.into()) {
            return Err(error);
        } else if len > max_len {
            (ErrorKind::TooLarge, format!("the {sender} sent {len} bytes; send at most {max_len}"))
        } else {
            return Ok(len);
        };
        Err(Error::new(kind, detail))
    }
}

/// A request may hold credentials.
pub(super) fn encode(message: &impl Serialize) -> Zeroizing<Vec<u8>> {
    let body = Zeroizing::new(serde_json::to_vec(message).expect("a message is plain data"));
    let len = u32::try_from(body.len()).unwrap_or(u32::MAX).into();
    let version = u16::from(VERSION).into();
    let prefix = Prefix { magic: MAGIC, oldest: version, newest: version, len };
    Zeroizing::new([prefix.as_bytes(), &body].concat())
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Request {
    Attach {
        config: Box<Config>,
        #[serde(default, skip_serializing_if = "Credentials::is_empty")]
        credentials: Credentials,
    },
    /// With the fd.
    OfferMemory {
        id: MemoryId,
        #[serde(default)]
        kind: FdKind,
    },
    /// For an offer that no entry will follow. It is not answered.
    WithdrawMemory { id: MemoryId },
    /// An attached client's own, or else all that the user may see.
    Stats {},
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Answer {
    /// With the control segment's memfd, the pool's, the hints', and a doorbell for each ring.
    Attached {
        config: Box<Config>,
        /// The daemon's monotonic clock, in nanoseconds.
        now: u64,
    },
    Done {},
    /// The daemon will not map what was offered, so the client is to copy it.
    Declined {},
    Stats(Stats),
    Error {
        code: u8,
        message: String,
    },
}

impl Answer {
    pub(super) fn into_result(self) -> Result<Self> {
        match self {
            Self::Error { code, message } => Err(Error::new(ErrorKind::from_code(code), message)),
            answer => Ok(answer),
        }
    }
}

impl From<Error> for Answer {
    fn from(error: Error) -> Self {
        Self::Error { code: error.kind() as u8, message: error.to_string() }
    }
}
