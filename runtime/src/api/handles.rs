//! The small values that name things in the reactor. All are checked there on every use.

use std::ops::BitOr;

/// Names a connection of one client, on any of its rings. Once the connection has ended, or on
/// another client, the handle gives [`ErrorKind::UnknownConnection`](crate::ErrorKind).
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Connection(pub(crate) u64);

impl Connection {
    /// In the completion of an operation that concerns no connection.
    pub const NONE: Self = Self(0);

    /// The client itself, for one-sided operations on its own regions.
    pub const LOCAL: Self = Self(crate::layout::LOCAL_CONNECTION);

    /// The handle as a number.
    pub fn to_bits(self) -> u64 {
        self.0
    }

    /// The reverse of [`Self::to_bits`].
    pub fn from_bits(bits: u64) -> Self {
        Self(bits)
    }
}

/// Names a call that waits for its reply. Reply at any time, in any order, from any ring of the
/// client. It dies with its connection's session, and the caller takes only the first reply.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Request {
    pub(crate) connection: Connection,
    pub(crate) session: u64,
    pub(crate) id: u64,
}

impl Request {
    /// Where the call came from.
    pub fn connection(self) -> Connection {
        self.connection
    }

    /// How many hops lie behind the call: 0 unless it was made [within](crate::Op::within) another.
    pub fn level(self) -> u8 {
        crate::level::of_request(self.id)
    }

    /// The token as numbers.
    pub fn to_bits(self) -> [u64; 3] {
        [self.connection.0, self.session, self.id]
    }

    /// The reverse of [`Self::to_bits`].
    pub fn from_bits([connection, session, id]: [u64; 3]) -> Self {
        Self { connection: Connection(connection), session, id }
    }
}

/// Names a large message whose body is still with its sender; see [`Op::placing`](crate::Op::placing).
/// Answer it once, from any ring of the client, with [`Op::place`](crate::Op::place) or
/// [`Op::decline`](crate::Op::decline).
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Offer {
    pub(crate) connection: Connection,
    pub(crate) name: u64,
    pub(crate) len: u64,
}

impl Offer {
    /// Where it came from.
    pub fn connection(self) -> Connection {
        self.connection
    }

    /// The bytes of the body.
    pub fn size(self) -> usize {
        self.len as usize
    }

    /// The token as numbers.
    pub fn to_bits(self) -> [u64; 3] {
        [self.connection.0, self.name, self.len]
    }

    /// The reverse of [`Self::to_bits`].
    pub fn from_bits([connection, name, len]: [u64; 3]) -> Self {
        Self { connection: Connection(connection), name, len }
    }
}

/// How far [`Op::flush`](crate::Op::flush) takes a region's bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Flush {
    /// Into its owner's memory, where every thread sees them.
    Visible,
    /// On to its disk, where they outlast a loss of power.
    Persistent,
}

/// Names an exposed [`Region`](crate::Region) to the peer that it was exposed to. Send it in a
/// message. It is never reused, and dies with the connection's session.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct RegionHandle(pub(crate) u64);

impl RegionHandle {
    /// The handle as a number.
    pub fn to_bits(self) -> u64 {
        self.0
    }

    /// The reverse of [`Self::to_bits`].
    pub fn from_bits(bits: u64) -> Self {
        Self(bits)
    }
}

/// What a peer may do to a region. Combine with `|`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Rights(pub(crate) u8);

impl Rights {
    /// [`Op::read`](crate::Op::read).
    pub const READ: Self = Self(crate::layout::rights::READ);
    /// [`Op::write`](crate::Op::write) and [`Op::flush`](crate::Op::flush).
    pub const WRITE: Self = Self(crate::layout::rights::WRITE);
    /// [`Op::compare_swap`](crate::Op::compare_swap) and [`Op::fetch_add`](crate::Op::fetch_add).
    pub const ATOMIC: Self = Self(crate::layout::rights::ATOMIC);
    /// All three.
    pub const ALL: Self = Self(crate::layout::rights::ALL);
}

impl BitOr for Rights {
    type Output = Self;

    fn bitor(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }
}
