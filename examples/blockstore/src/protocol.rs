//! What a gateway and a node say to each other: calls with a [`Header`]. A node answers with a
//! body, or fails the call with a [`Fault`] as its header.
//!
//! # Why a stale write never undoes a newer one
//!
//! A write that failed at the gateway may still reach a node, at any later time. So:
//!
//! - Each gateway has a higher *epoch* than the last. Nodes store it, and refuse any other.
//! - Within an epoch writes are numbered. Epoch and number are the *version* of the blocks that
//!   they write, and a node refuses a write if it has any of those in a higher version.
//! - The gateway numbers a write only once it has stopped waiting for all that overlap it.

use crate::block::{BLOCK, Version};
use crate::record::{Held, OBJECT};
use serde::{Deserialize, Serialize};
use std::ops::Range;
use zerocopy::little_endian::{U32, U64};
use zerocopy::{Immutable, IntoBytes, TryFromBytes};

/// The header of a connect: it names the protocol and its version.
pub const HELLO: &[u8] = b"verbring-blockstore 2";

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
    /// Reply with the [tags](crate::block::RawTag) of the range.
    Tags = 7,
    /// Give the range this version and the checksums in the body, and leave its data alone.
    /// Blocks whose checksum is [unknown](crate::block::UNKNOWN) are skipped.
    Stamp = 8,
    /// Reply with the numbers of the objects that were ever written, from the one at the offset
    /// on, as many as fit in [`MAX_DATA`].
    List = 9,
}

impl Verb {
    /// Whether it changes a range.
    pub fn writes(self) -> bool {
        matches!(self, Self::Write | Self::Punch | Self::Zero | Self::Stamp)
    }

    /// The longest range. No range crosses a multiple of this, and so none leaves its object.
    pub fn unit(self) -> u64 {
        if matches!(self, Self::Read | Self::Write) { MAX_DATA } else { OBJECT }
    }

    /// The length of the first piece of a range. To zero part of a block is to write it, so that
    /// is a piece of its own.
    pub fn cut(self, offset: u64, len: u64) -> u64 {
        let len = len.min(self.unit() - offset % self.unit());
        match self {
            Self::Punch | Self::Zero if len < BLOCK || !offset.is_multiple_of(BLOCK) => {
                len.min(BLOCK - offset % BLOCK)
            }
            Self::Punch | Self::Zero => len - len % BLOCK,
            _ => len,
        }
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
    /// The length of the range, which is made of whole blocks.
    pub len: U32,
    /// Where in the disk the range starts.
    pub offset: U64,
    /// The gateway's.
    pub epoch: U64,
    /// The number of this write.
    pub sequence: U64,
    /// The [digest](crate::block::digest) of the checksums that a write or stamp brings.
    pub digest: U64,
}

impl Header {
    /// A header whose other numbers are 0.
    pub fn new(verb: Verb, range: Range<u64>) -> Self {
        let [epoch, sequence, digest] = [U64::ZERO; 3];
        let (offset, len) = (range.start.into(), ((range.end - range.start) as u32).into());
        Self { verb, durable: false, len, offset, epoch, sequence, digest }
    }

    /// The object that the range lies in.
    pub fn object(&self) -> u64 {
        self.offset.get() / OBJECT
    }

    /// The numbers of the range's blocks in the disk.
    pub fn blocks(&self) -> Range<u64> {
        let first = self.offset.get() / BLOCK;
        first..first + u64::from(self.len.get()) / BLOCK
    }

    /// The version that a write gives its blocks.
    pub fn version(&self) -> Version {
        (self.epoch.get(), self.sequence.get())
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
    /// Start a disk with no objects, whose record has epoch 0.
    Create(Held),
    /// Store this record, and serve the disk on this connection.
    Claim(Held),
    /// As `Claim`, for a node that has lost the disk and starts again from nothing.
    Adopt(Held),
}

/// The answer to a [`Control`].
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Report {
    /// The id of the node's directory.
    pub node: u64,
    /// Changes when the node's host starts again, which loses what was not flushed.
    pub boot: String,
    /// What the node now stores about the disk.
    pub held: Option<Held>,
    /// Whether it has the disk's tags, without which its objects are worth nothing.
    pub has_tags: bool,
    /// Of the newest write that it has begun.
    pub written: Version,
    /// Whether a gateway is connected to the disk.
    pub in_use: bool,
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
    #[error("its files have been removed or replaced while it ran; restart the node")]
    Lost = 4,
    #[error("its file system is full; free some space")]
    NoSpace = 5,
    #[error("its storage failed; see the node's log")]
    Storage = 6,
    #[error("it is down, or too slow to answer; check the node")]
    Unavailable = 7,
    #[error("the data changed on its way to the node; check the memory and the network")]
    Garbled = 8,
    #[error("no copy of the data is good; write it again")]
    Damaged = 9,
}

impl Fault {
    /// Reads the header of a call that a node has failed.
    pub fn from_header(header: &[u8]) -> Self {
        Self::try_read_from_bytes(header).unwrap_or(Self::Invalid)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::record::{Layout, Record};

    #[test]
    fn the_wire_format_is_pinned() {
        let [epoch, sequence, digest] = [6, 7, 8].map(U64::new);
        let header =
            Header { durable: true, epoch, sequence, digest, ..Header::new(Verb::Write, 5..9) };
        let words = [5u64, 6, 7, 8].map(u64::to_le_bytes).concat();
        assert_eq!(header.as_bytes(), [&[3, 1, 4, 0, 0, 0], &words[..]].concat());

        let record = Record::new(Layout { size: 1, copies: 1, nodes: vec![2], seed: 3 }, 4);
        let claim = Control { disk: "d".into(), step: Step::Claim(Held { record, place: 0 }) };
        let json = concat!(
            r#"{"disk":"d","step":{"claim":{"size":1,"copies":1,"nodes":[2],"seed":3,"epoch":4,"#,
            r#""revision":0,"is_served":false,"#,
            r#""members":[{"state":"current","stored":[0,0],"written":[0,0]}],"place":0}}}"#
        );
        assert_eq!(serde_json::to_string(&claim).unwrap(), json);
    }
}
