//! A job, as it travels in each of its messages' headers.

use super::KIB;
use crate::support::Bytes;
use fastrand::Rng;

/// Messages in the longest chain that has a level for each.
const MOST_HOPS: usize = 5;

/// What a node sends on.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Body {
    /// The buffer that it received, with no word of why.
    Passed,
    /// One of its own, or none, within the request. A call keeps what it received meanwhile.
    Own,
}

#[derive(Clone, Copy, Debug)]
pub struct Route {
    /// These three name the job.
    pub origin: u8,
    pub stream: u8,
    pub number: u16,
    /// Messages so far, and in all.
    pub hop: u8,
    pub hops: u8,
    /// Each node passes the job to the one this far on.
    pub strides: [u8; MOST_HOPS],
    pub is_one_way: bool,
    pub request: Body,
    pub reply: Body,
    pub len: usize,
    pub reply_len: usize,
}

impl Route {
    pub fn random(rng: &mut Rng, nodes: usize, max_message: usize) -> Self {
        let mut size = || match rng.u8(..6) {
            0 => 0,
            1 => rng.usize(1..=8 * KIB),
            2 | 3 => rng.usize(1..=max_message),
            _ => max_message,
        };
        let (len, reply_len, hops) = (size(), size(), rng.u8(1..=MOST_HOPS as u8));
        let is_ring = rng.bool();
        let strides = [(); MOST_HOPS].map(|()| if is_ring { 1 } else { rng.u8(1..nodes as u8) });
        let request = if len == 0 || rng.u8(..4) == 0 { Body::Own } else { Body::Passed };
        // Passing a reply on takes a level too.
        let reply = if hops <= 3 && rng.u8(..4) != 0 { Body::Passed } else { Body::Own };
        let is_one_way = rng.u8(..3) == 0;
        Self {
            origin: 0,
            stream: 0,
            number: 0,
            hop: 0,
            hops,
            strides,
            is_one_way,
            request,
            reply,
            len,
            reply_len,
        }
    }

    pub fn is_at_end(&self) -> bool {
        self.hop == self.hops
    }

    pub fn bytes(len: usize) -> Bytes {
        Bytes::new(len, 0)
    }

    pub fn to_header(self) -> Vec<u8> {
        let kinds =
            [self.is_one_way, self.request == Body::Own, self.reply == Body::Own].map(u8::from);
        let (number, lens) =
            (self.number.to_le_bytes(), [self.len, self.reply_len].map(usize::to_le_bytes));
        let place = [self.origin, self.stream, self.hop, self.hops];
        [&place[..], &number, &kinds, &self.strides, lens.as_flattened()].concat()
    }

    pub fn from_header(header: &[u8]) -> Self {
        let &[origin, stream, hop, hops, low, high, one_way, request, reply, ref rest @ ..] =
            header
        else {
            panic!("the header is cut short")
        };
        let (&strides, lens) = rest.split_first_chunk().unwrap();
        let [len, reply_len] =
            [0, 8].map(|at| usize::from_le_bytes(*lens[at..].first_chunk().unwrap()));
        let [request, reply] =
            [request, reply].map(|it| if it == 1 { Body::Own } else { Body::Passed });
        let (number, is_one_way) = (u16::from_le_bytes([low, high]), one_way == 1);
        Self {
            origin,
            stream,
            number,
            hop,
            hops,
            strides,
            is_one_way,
            request,
            reply,
            len,
            reply_len,
        }
    }
}
