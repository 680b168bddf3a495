//! Levels, which keep work that is passed on from waiting behind the work that caused it.
//!
//! Whatever holds room at one level waits only for deeper levels, and each level has room that no
//! other can take. docs/flow-control.md has the sum.

/// Levels run from 0, for a request that nothing caused, to one less than this.
pub(crate) const LEVELS: usize = 6;
/// A longer chain of requests shares this level, which leaves one for their replies.
pub(crate) const DEEPEST_REQUEST: u8 = 4;
/// No reply is shallower, so that none waits behind a request of the first three hops.
pub(crate) const FIRST_REPLY: u8 = 3;
pub(crate) const DEEPEST_REPLY: u8 = LEVELS as u8 - 1;

/// One-way messages that have waited this many nanoseconds, at a node that itself forwards, may be
/// in a cycle that only the deeper ones behind them can break.
pub(crate) const JAM: u64 = 200_000_000;

/// An operation's id starts with this many bits of its index among the slots of all its client's rings.
pub(crate) const INDEX_BITS: u32 = 24;
/// An operation's id has its level in three bits from here on.
pub(crate) const ID_SHIFT: u32 = 25;
pub(crate) const ID_MASK: u64 = 7 << ID_SHIFT;

/// Of the call or one-way message with this id.
#[inline]
pub(crate) fn of_request(id: u64) -> u8 {
    bits_of(id).min(DEEPEST_REQUEST)
}

/// Of a request that is made on behalf of one at `level`.
#[inline]
pub(crate) fn below(level: u8) -> u8 {
    level.saturating_add(1).min(DEEPEST_REQUEST)
}

/// Of a reply to a call at `level`, if it holds no deeper room.
#[inline]
pub(crate) fn answering(level: u8) -> u8 {
    (level + 1).max(FIRST_REPLY)
}

/// Of the reply with the id `reply`, to the call with the id `call`.
pub(crate) fn of_reply(call: u64, reply: u64) -> u8 {
    answering(of_request(call)).max(bits_of(reply)).min(DEEPEST_REPLY)
}

#[inline]
pub(crate) fn bits_of(id: u64) -> u8 {
    ((id & ID_MASK) >> ID_SHIFT) as u8
}
