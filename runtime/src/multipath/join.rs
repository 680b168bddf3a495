//! Opening a session on its first path, and proving that a further one belongs to it.
//!
//! ```text
//! first path   Open     paths, standbys  ──►
//!                                        ◄──  Welcome    the session's name and key
//! any other    Join     nonce, claim     ──►
//!                                        ◄──  Challenge  nonce, proof
//!              Proof                     ──►
//! ```
//!
//! The key never crosses a further path, so a server that is reached by mistake cannot prove itself,
//! and is sent nothing else. Only TLS stops one that relays the real server's proof.

use super::frame::{self, Frame, Kind, violation};
use crate::error::{Error, ErrorKind, Result};
use crate::info::MAX_PATHS;
use crate::trust::{Role, Secret, nonce};
use crate::wire::{PathRequest, Wire};
use zerocopy::{IntoBytes, transmute};

/// A nonce, a key, or half of an HMAC.
type Pair = [u64; 2];

fn random() -> Result<Pair> {
    nonce().map(|bytes| transmute!(bytes))
}

/// What names a session at its listener, and proves a right to it.
pub(super) struct Ticket {
    /// Its connection's index there.
    index: u16,
    /// Which client of a group has it.
    pub affinity: u8,
    key: Pair,
    mac: Secret,
}

impl Ticket {
    pub(super) fn issue(index: u16, affinity: u8) -> Result<Self> {
        Self::new(index, affinity, random()?)
    }

    fn new(index: u16, affinity: u8, key: Pair) -> Result<Self> {
        let mac = Secret::new(format!("{:016x}{:016x}", key[0], key[1]))?;
        Ok(Self { index, affinity, key, mac })
    }

    fn prove(&self, role: Role, transcript: &[u64]) -> Pair {
        let [half, _]: [Pair; 2] = transmute!(self.mac.prove(role, transcript.as_bytes()));
        half
    }

    fn verify(&self, role: Role, transcript: &[u64], proof: Pair) -> bool {
        self.mac.verify(role, transcript.as_bytes(), proof.as_bytes())
    }
}

/// The paths that a dialler has, and which of them this is.
#[derive(Clone, Copy)]
pub(crate) struct Opening {
    pub count: usize,
    /// A bit for each.
    pub standbys: u64,
    pub first: usize,
}

/// A request to join. It can be replayed once, so it earns a challenge and nothing else.
#[derive(Clone, Copy)]
pub(crate) struct Claim {
    id: u64,
    nonce: Pair,
    proof: Pair,
}

impl Claim {
    pub(crate) fn index(&self) -> u16 {
        self.id as u16
    }

    pub(crate) fn path(&self) -> usize {
        usize::from((self.id >> 16) as u16)
    }

    /// Counts the dials of that path.
    pub(super) fn attempt(&self) -> u32 {
        (self.id >> 32) as u32
    }

    pub(super) fn is_good(&self, ticket: &Ticket) -> bool {
        ticket.verify(Role::Claim, &[self.id, self.nonce[0], self.nonce[1]], self.proof)
    }
}

/// What the first frame of a link asks of a listener.
pub(crate) enum Request {
    Open(Opening),
    Join(Claim),
}

impl Request {
    pub(crate) fn parse(PathRequest { kind, id, words }: PathRequest) -> Option<Self> {
        let [a, b, c, d] = words;
        if kind == Kind::Join as u8 {
            return Some(Self::Join(Claim { id, nonce: [a, b], proof: [c, d] }));
        }
        let is_possible = kind == Kind::Open as u8 && id < a && a <= MAX_PATHS as u64;
        let opening = Opening { count: a as usize, standbys: b, first: id as usize };
        is_possible.then_some(Self::Open(opening))
    }
}

/// Why a listener does not take a path.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Refusal {
    Unknown = 1,
    /// The link that it replaces is still being fenced.
    Busy = 2,
    Full = 3,
}

impl Refusal {
    pub(crate) fn send(self, link: &mut dyn Wire) {
        frame::send(link, Kind::Refuse, self as u64, &[]);
    }

    fn from_id(id: u64) -> Self {
        [Self::Unknown, Self::Busy].into_iter().find(|&it| it as u64 == id).unwrap_or(Self::Full)
    }
}

impl From<Refusal> for Error {
    fn from(why: Refusal) -> Self {
        let (kind, detail) = match why {
            Refusal::Unknown => (
                ErrorKind::UnknownConnection,
                "it leads to another server than the connection's other paths; correct the address, \
                 or have that server listen there again",
            ),
            Refusal::Busy => (ErrorKind::Refused, "the server is closing its last link; wait"),
            Refusal::Full => (
                ErrorKind::LimitReached,
                "the server has no room for several paths; raise its `max_connections` or memory",
            ),
        };
        Self::new(kind, detail)
    }
}

/// The id of a `Join`, and both nonces.
type Transcript = [u64; 5];

#[derive(Clone, Copy, Default)]
enum Awaited {
    #[default]
    Nothing,
    Welcome,
    Challenge(Transcript),
    Proof(Transcript),
}

/// One path's handshake.
#[derive(Default)]
pub(super) struct Handshake {
    awaited: Awaited,
    unsent: Option<(Kind, u64, [u64; 4])>,
}

impl Handshake {
    pub(super) fn open(Opening { count, standbys, first }: Opening) -> Self {
        let unsent = Some((Kind::Open, first as u64, [count as u64, standbys, 0, 0]));
        Self { awaited: Awaited::Welcome, unsent }
    }

    pub(super) fn welcome(&Ticket { index, affinity, key: [a, b], .. }: &Ticket) -> Self {
        let id = u64::from(affinity) << 16 | u64::from(index);
        Self { awaited: Awaited::Nothing, unsent: Some((Kind::Welcome, id, [a, b, 0, 0])) }
    }

    pub(super) fn claim(ticket: &Ticket, path: usize, attempt: u32) -> Result<Self> {
        let id = u64::from(attempt) << 32 | (path as u64) << 16 | u64::from(ticket.index);
        let [a, b] = random()?;
        let [c, d] = ticket.prove(Role::Claim, &[id, a, b]);
        let awaited = Awaited::Challenge([id, a, b, 0, 0]);
        Ok(Self { awaited, unsent: Some((Kind::Join, id, [a, b, c, d])) })
    }

    pub(super) fn challenge(ticket: &Ticket, claim: Claim) -> Result<Self> {
        let [a, b] = random()?;
        let transcript = [claim.id, claim.nonce[0], claim.nonce[1], a, b];
        let [c, d] = ticket.prove(Role::Listener, &transcript);
        let unsent = Some((Kind::Challenge, 0, [a, b, c, d]));
        Ok(Self { awaited: Awaited::Proof(transcript), unsent })
    }

    /// Whether the peer has proved all that it has to.
    pub(super) fn is_done(&self) -> bool {
        matches!(self.awaited, Awaited::Nothing)
    }

    pub(super) fn is_opening(&self) -> bool {
        matches!(self.awaited, Awaited::Welcome)
    }

    /// Returns whether nothing is left to send.
    pub(super) fn send(&mut self, link: &mut dyn Wire) -> bool {
        self.unsent.take_if(|(kind, id, words)| frame::send(link, *kind, *id, words));
        self.unsent.is_none()
    }

    /// An error costs only the path.
    pub(super) fn on_frame(&mut self, ticket: &mut Option<Ticket>, frame: &Frame) -> Result<()> {
        match (self.awaited, frame.kind, ticket.as_ref()) {
            _ if self.unsent.is_some() => return Err(violation("a frame out of turn")),
            (Awaited::Welcome | Awaited::Challenge(_), Kind::Refuse, _) => {
                return Err(Refusal::from_id(frame.id).into());
            }
            (Awaited::Welcome, Kind::Welcome, _) => {
                let (index, affinity) = (frame.id as u16, (frame.id >> 16) as u8);
                *ticket = Some(Ticket::new(index, affinity, frame.words()?)?);
            }
            (Awaited::Challenge([id, a, b, ..]), Kind::Challenge, Some(ticket)) => {
                let [c, d, proof @ ..] = frame.words::<4>()?;
                let transcript = [id, a, b, c, d];
                if !ticket.verify(Role::Listener, &transcript, proof) {
                    return Err(Refusal::Unknown.into());
                }
                let [e, f] = ticket.prove(Role::Dialler, &transcript);
                self.unsent = Some((Kind::Proof, 0, [e, f, 0, 0]));
            }
            (Awaited::Proof(transcript), Kind::Proof, Some(ticket)) => {
                if !ticket.verify(Role::Dialler, &transcript, frame.words()?) {
                    return Err(violation("a wrong proof for a path"));
                }
            }
            (_, Kind::Bye, _) => return Err(ErrorKind::PeerLost.into()),
            _ => return Err(violation("a frame out of turn")),
        }
        self.awaited = Awaited::Nothing;
        Ok(())
    }
}
