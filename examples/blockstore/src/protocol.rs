//! What a gateway and a node say to each other: calls with a [`Header`], and replies whose header
//! is empty or names a [`Fault`].
//!
//! # Why a stale write never undoes a newer one
//!
//! A write that failed at the gateway may still reach a node, at any later time. So:
//!
//! - Each gateway has a higher *epoch* than the last. Nodes store it, and refuse any other.
//! - Within an epoch writes are numbered, and every call carries a *floor*: the gateway waits for
//!   no write below it. A node refuses writes below the highest floor that it has seen.
//! - A write is sent only once each earlier write that it overlaps is on every replica, was never
//!   sent, or is below the floor. So it brings along the floor that shuts its rivals out.
//!
//! A write that the gateway still waits for is never below the floor, so writes to different
//! ranges may overtake each other freely.

use crate::record::{Layout, Record};
use serde::{Deserialize, Serialize};
use zerocopy::little_endian::{U32, U64};
use zerocopy::{Immutable, IntoBytes, TryFromBytes};

/// The header of a connect: it names the protocol and its version.
pub const HELLO: &[u8] = b"verbring-blockstore 1";

/// The most data in one call. Pieces this small keep the pools small, and let the first of a long
/// request travel while the last is still being read from its socket.
pub const MAX_DATA: u64 = 1 << 20;

/// What a call asks for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, TryFromBytes, IntoBytes, Immutable)]
#[repr(u8)]
pub enum Verb {
    /// The body is a [`Control`] and the reply a [`Report`], both in JSON.
    Control = 1,
    /// Reply with the range.
    Read = 2,
    /// Store the body in the range.
    Write = 3,
    /// Make the range zeros, and free its space.
    Punch = 4,
    /// Make the range zeros, and keep space for it.
    Zero = 5,
    /// Make every write that has been answered durable.
    Flush = 6,
}

impl Verb {
    /// Whether it changes a range.
    pub fn writes(self) -> bool {
        matches!(self, Self::Write | Self::Punch | Self::Zero)
    }

    /// The longest range. No range crosses a multiple of this, and so none leaves its object.
    pub fn unit(self) -> u64 {
        if matches!(self, Self::Punch | Self::Zero) { crate::record::OBJECT } else { MAX_DATA }
    }

    /// The length of the first piece of a range.
    pub fn cut(self, offset: u64, len: u64) -> u64 {
        len.min(self.unit() - offset % self.unit())
    }
}

/// The header of every call.
#[derive(Clone, Copy, Debug, TryFromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Header {
    /// What to do.
    pub verb: Verb,
    /// Whether a write must be durable before its reply.
    pub durable: bool,
    /// The length of the range.
    pub len: U32,
    /// Where in the disk the range starts.
    pub offset: U64,
    /// The gateway's.
    pub epoch: U64,
    /// The number of this write.
    pub sequence: U64,
    /// Writes with a lower number must no longer be applied.
    pub floor: U64,
}

impl Header {
    /// A header whose numbers are all 0.
    pub fn new(verb: Verb) -> Self {
        let [offset, epoch, sequence, floor] = [U64::ZERO; 4];
        Self { verb, durable: false, len: U32::ZERO, offset, epoch, sequence, floor }
    }
}

/// A request about a disk as a whole.
#[derive(Debug, Serialize, Deserialize)]
pub struct Control {
    /// The disk's name.
    pub disk: String,
    /// What to do with it.
    pub step: Step,
}

/// The steps of opening a disk.
#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Step {
    /// Only report.
    Survey,
    /// Store a record with epoch 0.
    Create(Layout),
    /// Move on to this record's epoch, and serve the disk on this connection.
    Claim(Record),
    /// Serve the disk on this connection, if this is the record that is stored.
    Rejoin(Record),
}

/// The answer to a [`Control`].
#[derive(Debug, Serialize, Deserialize)]
pub struct Report {
    /// The id of the node's directory.
    pub node: u64,
    /// Changes when the node's host starts again, which loses what was not flushed.
    pub boot: String,
    /// What the node now stores about the disk.
    pub record: Option<Record>,
}

/// Why a call failed.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, thiserror::Error, TryFromBytes, IntoBytes, Immutable,
)]
#[repr(u8)]
#[allow(missing_docs, reason = "the messages say it")]
pub enum Fault {
    #[error("the request makes no sense; run the same version on the gateway and the nodes")]
    Invalid = 1,
    #[error("the write came after the gateway had given it up")]
    Stale = 2,
    #[error("a newer gateway has taken the disk over; stop this one")]
    Superseded = 3,
    #[error("its directory has been emptied or replaced; put it back, and restart the node")]
    Lost = 4,
    #[error("its file system is full; free some space")]
    NoSpace = 5,
    #[error("its storage failed; see the node's log")]
    Storage = 6,
    #[error("it is down, or too slow to answer; check the node")]
    Unavailable = 7,
}

impl Fault {
    /// Reads the header of a reply.
    pub fn check(header: &[u8]) -> Result<(), Self> {
        match header {
            [] => Ok(()),
            code => Err(Self::try_read_from_bytes(code).unwrap_or(Self::Invalid)),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_wire_format_is_pinned() {
        let [offset, epoch, sequence, floor] = [5, 6, 7, 8].map(U64::new);
        let write = Header { durable: true, len: 4.into(), ..Header::new(Verb::Write) };
        let header = Header { offset, epoch, sequence, floor, ..write };
        let words = [5u64, 6, 7, 8].map(u64::to_le_bytes).concat();
        assert_eq!(header.as_bytes(), [&[3, 1, 4, 0, 0, 0], &words[..]].concat());

        let layout = Layout { size: 1, copies: 1, nodes: vec![2], seed: 3 };
        let claim = Control { disk: "d".into(), step: Step::Claim(Record { layout, epoch: 4 }) };
        assert_eq!(
            serde_json::to_string(&claim).unwrap(),
            r#"{"disk":"d","step":{"claim":{"size":1,"copies":1,"nodes":[2],"seed":3,"epoch":4}}}"#
        );
    }
}
