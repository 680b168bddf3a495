//! What a node can be asked over a connection, as the header of a call or message.

use crate::support::{Bytes, KIB};

/// Two pieces. Writers store the bytes that are there already, so any change is a fault.
pub const REGION_LEN: usize = 300 * KIB;
/// A region's counter follows its bytes.
pub const COUNTER: usize = REGION_LEN;

pub fn region_bytes(offset: usize, len: usize) -> Bytes {
    Bytes::new(REGION_LEN, 0).cut(offset, len)
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Verb {
    /// Check the body, and send it back. The seeds of one-way messages must rise.
    Echo,
    /// Reply with these bytes; or, with the pool exhausted, with a header and no body.
    Fetch,
    /// Check the body, keep it, and never reply.
    Hold,
    /// Reply with the handle of this connection's region, as the header.
    Expose,
    /// Reply once that region is revoked and its buffer overwritten.
    Revoke,
    /// Pass the body on to another node as an `Echo`, and pass its reply back.
    Forward,
    /// The same, as a `Forward`. Three nodes can make a cycle of it.
    ForwardTwice,
}

#[derive(Clone, Copy, Debug)]
pub struct Order {
    pub verb: Verb,
    pub len: usize,
    pub seed: usize,
}

impl Verb {
    pub fn of(self, len: usize, seed: usize) -> Order {
        Order { verb: self, len, seed }
    }

    pub fn header(self) -> Vec<u8> {
        self.of(0, 0).header()
    }
}

impl Order {
    pub fn bytes(self) -> Bytes {
        Bytes::new(self.len, self.seed)
    }

    pub fn header(self) -> Vec<u8> {
        [self.verb as usize, self.len, self.seed].map(usize::to_le_bytes).concat()
    }

    pub fn parse(header: &[u8]) -> Option<Self> {
        let (&[verb, len, seed], []) = header.as_chunks() else { return None };
        use Verb::*;
        let verbs = [Echo, Fetch, Hold, Expose, Revoke, Forward, ForwardTwice];
        let verb = verbs.get(usize::from_le_bytes(verb))?;
        Some(verb.of(usize::from_le_bytes(len), usize::from_le_bytes(seed)))
    }
}
