//! Blocks, their checksums, and the tag that a node stores for each. All are stored formats.

use crate::record::OBJECT;
use std::ops::Range;
use std::sync::LazyLock;
use twox_hash::XxHash3_64;
use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes, KnownLayout};

/// The unit of checksums and versions. Nodes read and write nothing smaller.
pub const BLOCK: u64 = 4096;
/// The blocks of an object.
pub const BLOCKS: usize = (OBJECT / BLOCK) as usize;

/// What a node gives for each byte that it cannot read. Not zeros, which many blocks hold, and then the
/// gateway would not write them again.
pub const UNREADABLE: u8 = 0xbd;

/// A block's checksum.
pub type Sum = u64;
/// The checksum of no block.
pub const UNKNOWN: Sum = 0;
/// Stands for the checksum of a block whose tags are all gone, so that no copy matches.
pub const LOST: Sum = Sum::MAX;
/// The checksum of a block of zeros.
pub static ZEROS: LazyLock<Sum> = LazyLock::new(|| sum(&[0; BLOCK as usize]));

/// The checksum of one block.
pub fn sum(block: &[u8]) -> Sum {
    XxHash3_64::oneshot(block).max(1)
}

/// The checksum of each block.
pub fn sums(data: &[u8]) -> Vec<Sum> {
    data.chunks(BLOCK as usize).map(sum).collect()
}

/// Stands for a list of checksums in a header.
pub fn digest(sums: &[Sum]) -> u64 {
    XxHash3_64::oneshot(&to_bytes(sums))
}

pub(crate) fn to_bytes(words: &[u64]) -> Vec<u8> {
    words.iter().map(|&word| U64::new(word)).collect::<Vec<_>>().as_bytes().to_vec()
}

pub(crate) fn to_words(bytes: &[u8]) -> Vec<u64> {
    bytes.as_chunks().0.iter().map(|word| u64::from_le_bytes(*word)).collect()
}

/// The bytes of the whole blocks that a range touches.
pub fn around(offset: u64, len: u64) -> Range<u64> {
    offset / BLOCK * BLOCK..(offset + len).next_multiple_of(BLOCK)
}

/// A gateway's epoch, and the number that it gave a write. Later writes have higher ones.
pub type Version = (u64, u64);
/// The version of a block that was never written.
pub const UNWRITTEN: Version = (0, 0);
/// The version of a block that came from format 1, whose copies may differ.
pub const INHERITED: Version = (0, 1);
/// The version of whatever a power cut left in a block that was being written.
pub const SALVAGED: Version = (0, 2);

/// What a node knows of one block.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Tag {
    /// Of the write that made it so.
    pub version: Version,
    /// Of the bytes that belong there.
    pub sum: Sum,
    /// The node knows that it does not have those bytes.
    pub lacks_data: bool,
}

/// A [`Tag`] on the medium and on the wire. All zeros, as in a hole, is a block never written.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct RawTag {
    epoch: U64,
    sequence: U64,
    sum: U64,
    lacks_data: U32,
    check: U32,
}

impl Tag {
    /// `block` is its number in the disk, so that a tag in the wrong place counts as damaged.
    pub fn encode(self, block: u64) -> RawTag {
        let [epoch, sequence, sum] = [self.version.0, self.version.1, self.sum].map(U64::new);
        let lacks_data = u32::from(self.lacks_data).into();
        let raw = RawTag { epoch, sequence, sum, lacks_data, check: U32::ZERO };
        RawTag { check: raw.expected_check(block), ..raw }
    }
}

impl RawTag {
    /// `None` if it is damaged.
    pub fn decode(&self, block: u64) -> Option<Tag> {
        if self.as_bytes() == Self::new_zeroed().as_bytes() {
            return Some(Tag { version: UNWRITTEN, sum: *ZEROS, lacks_data: false });
        }
        (self.check == self.expected_check(block)).then(|| Tag {
            version: (self.epoch.get(), self.sequence.get()),
            sum: self.sum.get(),
            lacks_data: self.lacks_data != 0,
        })
    }

    /// Whether its node could not read it, perhaps for a reason that passes.
    pub fn is_unreadable(&self) -> bool {
        self.as_bytes().iter().all(|&byte| byte == UNREADABLE)
    }

    fn expected_check(&self, block: u64) -> U32 {
        let fields = &self.as_bytes()[..std::mem::offset_of!(Self, check)];
        U32::new(XxHash3_64::oneshot_with_seed(block, fields) as u32)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_tag_with_any_bit_flipped_or_in_another_place_is_damaged() {
        let tag = Tag { version: (3, 4), sum: 5, lacks_data: false };
        assert_eq!((tag.encode(9).decode(9), tag.encode(9).decode(8)), (Some(tag), None));
        for original in [tag.encode(9), RawTag::new_zeroed()] {
            for bit in 0..8 * size_of::<RawTag>() {
                let mut raw = original;
                raw.as_mut_bytes()[bit / 8] ^= 1 << (bit % 8);
                assert_eq!(raw.decode(9), None);
            }
        }
    }
}
