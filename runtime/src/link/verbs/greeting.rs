//! The link's handshake, which travels as rdma_cm's private data.

use super::budget::BUFFER;
use super::device::Mtus;
use crate::error::{Error, ErrorKind, Result};
use crate::info::Transport;
use crate::link::setup::Refusal;
use crate::trust::{Nonce, Role, Secret};
use crate::wire::{VERSION, check_version};
use zerocopy::little_endian::{U16, U32};
use zerocopy::{FromBytes, Immutable, IntoBytes};

const MAGIC: [u8; 4] = *b"vrbv";

/// A refusal that only this link has. The path's MTU is in `buffer`, and the port's in
/// `max_transfer`.
const MTU_REFUSAL: u8 = 128;

/// In a rejection: the dialler is to connect again, and answer the challenge that follows.
const CHALLENGE: u8 = 129;

/// The kinds of [`Credential`], in the byte after the greeting.
const ASKS: u8 = 1;
const PROVES: u8 = 2;

/// Half of an HMAC, since a request has only 56 bytes.
const PROOF: usize = 16;
const GREETING: usize = size_of::<Encoded>();
const PROVED_REQUEST: usize = GREETING + 1 + 2 + size_of::<Nonce>() + PROOF;
/// Where `Encoded::len` lies.
const LEN: usize = 6;

/// What one side tells the other about itself.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Greeting {
    /// What the other side may send before it hears more.
    pub credits: u16,
    /// Whether credits that the other side gives back are of use to someone else.
    pub lends: bool,
    /// Whether this side can READ and WRITE with its pool, so that offers are of use.
    pub takes_offers: bool,
    /// The READs that this side answers at once.
    pub reads_answered: u8,
    /// The longest READ or WRITE.
    pub max_transfer: u32,
    /// A dialler's; see `Route`.
    pub affinity: u8,
}

/// Later releases may make it longer. The first five fields are the same in every version.
#[derive(Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Encoded {
    magic: [u8; 4],
    /// The versions that the sender speaks; both sides use the newest in common.
    oldest: u8,
    newest: u8,
    len: u8,
    /// A [`Refusal`]'s number, in a rejection, and the affinity in a request.
    refusal: u8,
    reads_answered: u8,
    credits: U16,
    lends: u8,
    takes_offers: u8,
    buffer: U32,
    max_transfer: U32,
}

impl Encoded {
    fn new() -> Self {
        let len = size_of::<Self>() as u8;
        Self { magic: MAGIC, oldest: VERSION, newest: VERSION, len, ..Self::default() }
    }

    /// Reads missing bytes as zeros, which is also how they may arrive.
    fn padded(data: &[u8]) -> Self {
        let mut encoded = Self::default();
        let len = data.len().min(size_of::<Self>());
        encoded.as_mut_bytes()[..len].copy_from_slice(&data[..len]);
        encoded
    }
}

impl Greeting {
    pub(crate) fn encode(self) -> Vec<u8> {
        let encoded = Encoded {
            refusal: self.affinity,
            reads_answered: self.reads_answered,
            credits: self.credits.into(),
            lends: self.lends.into(),
            takes_offers: self.takes_offers.into(),
            buffer: (BUFFER as u32).into(),
            max_transfer: self.max_transfer.into(),
            ..Encoded::new()
        };
        encoded.as_bytes().to_vec()
    }

    pub(crate) fn decode(data: &[u8]) -> Result<Self> {
        let encoded = Encoded::padded(data);
        if encoded.magic == MAGIC {
            check_version("peer", encoded.oldest.into(), encoded.newest.into())?;
        }
        let valid = encoded.magic == MAGIC
            && (size_of::<Encoded>()..=data.len()).contains(&encoded.len.into())
            && encoded.buffer.get().min(encoded.max_transfer.get()) as usize >= BUFFER;
        if !valid {
            return Err(ErrorKind::Protocol.into());
        }
        Ok(Self {
            credits: encoded.credits.get(),
            lends: encoded.lends != 0,
            takes_offers: encoded.takes_offers != 0,
            reads_answered: encoded.reads_answered,
            max_transfer: encoded.max_transfer.get(),
            affinity: encoded.refusal,
        })
    }
}

/// The bytes that the sender meant, without padding.
fn unpadded(data: &[u8]) -> &[u8] {
    &data[..data.len().min(data.get(LEN).map_or(0, |&len| len.into()))]
}

/// Appends `more`, and counts `reserved` further bytes into the length.
fn extend(mut data: Vec<u8>, more: &[u8], reserved: usize) -> Vec<u8> {
    data.extend(more);
    data[LEN] = (data.len() + reserved) as u8;
    data
}

/// What a request says about a secret.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Credential {
    None,
    /// The dialler has one, and wants a challenge.
    Asks,
    /// It answers the challenge with this tag.
    Proof {
        tag: [u8; 2],
        nonce: Nonce,
    },
}

impl Credential {
    pub(crate) fn decode(request: &[u8]) -> Result<Self> {
        let request = unpadded(request);
        match request.get(GREETING..).unwrap_or_default() {
            [] | [0, ..] => Ok(Self::None),
            [ASKS, ..] => Ok(Self::Asks),
            [PROVES, a, b, rest @ ..]
                if let (PROVED_REQUEST, Some(&nonce)) = (request.len(), rest.first_chunk()) =>
            {
                Ok(Self::Proof { tag: [*a, *b], nonce })
            }
            _ => Err(ErrorKind::Protocol.into()),
        }
    }
}

/// A request that asks for a challenge.
pub(crate) fn ask(greeting: Greeting) -> Vec<u8> {
    extend(greeting.encode(), &[ASKS], 0)
}

/// A listener's nonce.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Challenge(pub Nonce);

impl Challenge {
    pub(crate) fn tag(self) -> [u8; 2] {
        [self.0[0], self.0[1]]
    }

    /// A rejection that carries it.
    pub(crate) fn encode(self, refusal: Option<Refusal>) -> Vec<u8> {
        let refusal = refusal.map_or(CHALLENGE, |why| why as u8);
        extend(Encoded { refusal, ..Encoded::new() }.as_bytes().to_vec(), &self.0, 0)
    }

    pub(crate) fn decode(rejection: &[u8]) -> Option<Self> {
        let Encoded { magic, oldest, newest, .. } = Encoded::padded(rejection);
        let is_ours = magic == MAGIC && (oldest..=newest).contains(&VERSION);
        unpadded(rejection).get(GREETING..)?.first_chunk().copied().filter(|_| is_ours).map(Self)
    }

    fn transcript(self, request: &[u8]) -> Vec<u8> {
        [&[Transport::Rdma as u8][..], &self.0, request].concat()
    }

    /// The request that answers it, and what checks the listener's reply.
    pub(crate) fn answer(
        self,
        secret: &Secret,
        greeting: Greeting,
        nonce: Nonce,
    ) -> (Vec<u8>, Reply) {
        let credential = [&[PROVES][..], &self.tag(), &nonce].concat();
        let mut request = extend(greeting.encode(), &credential, PROOF);
        request.extend(&secret.prove(Role::Dialler, &self.transcript(&request))[..PROOF]);
        let reply = Reply { secret: secret.clone(), transcript: self.transcript(&request) };
        (request, reply)
    }

    /// If `request` answers it with this secret, what makes the reply.
    pub(crate) fn check(self, secret: &Secret, request: &[u8]) -> Option<Reply> {
        let transcript = self.transcript(unpadded(request));
        let (covered, proof) = transcript.split_last_chunk::<PROOF>()?;
        let is_proved = secret.verify(Role::Dialler, covered, proof);
        is_proved.then(|| Reply { secret: secret.clone(), transcript })
    }
}

/// The listener's proof, which covers the challenge, the request and its own greeting.
#[derive(Clone)]
pub(crate) struct Reply {
    secret: Secret,
    transcript: Vec<u8>,
}

impl Reply {
    pub(crate) fn encode(&self, greeting: Greeting) -> Vec<u8> {
        let mut reply = extend(greeting.encode(), &[PROVES], PROOF);
        let transcript = [&self.transcript[..], &reply].concat();
        reply.extend(&self.secret.prove(Role::Listener, &transcript)[..PROOF]);
        reply
    }

    pub(crate) fn is_proved(&self, reply: &[u8]) -> bool {
        unpadded(reply).split_last_chunk::<PROOF>().is_some_and(|(covered, proof)| {
            self.secret.verify(Role::Listener, &[&self.transcript[..], covered].concat(), proof)
        })
    }
}

pub(super) fn encode_refusal(why: Refusal) -> Vec<u8> {
    Encoded { refusal: why as u8, ..Encoded::new() }.as_bytes().to_vec()
}

pub(super) fn encode_mtu_refusal(mtus: Mtus) -> Vec<u8> {
    let (buffer, max_transfer) = (mtus.path.into(), mtus.port.into());
    Encoded { refusal: MTU_REFUSAL, buffer, max_transfer, ..Encoded::new() }.as_bytes().to_vec()
}

/// What a dialler makes of a rejection.
pub(crate) fn decode_refusal(data: &[u8]) -> Error {
    let encoded = Encoded::padded(data);
    if encoded.magic != MAGIC {
        return ErrorKind::Refused.into();
    }
    if encoded.refusal == MTU_REFUSAL {
        let detail = format!(
            "this side's RDMA MTU is {} bytes, but the peer's is {}; give both interfaces the same MTU",
            encoded.buffer, encoded.max_transfer
        );
        return Error::new(ErrorKind::Unreachable, detail);
    }
    let versions = check_version("peer", encoded.oldest.into(), encoded.newest.into());
    versions.err().unwrap_or_else(|| Refusal::error(encoded.refusal))
}

#[cfg(test)]
mod tests {
    use super::*;

    const SAMPLE: Greeting = Greeting {
        affinity: 0,
        credits: 300,
        lends: true,
        takes_offers: false,
        reads_answered: 16,
        max_transfer: 1 << 23,
    };

    fn refused(data: &[u8]) -> ErrorKind {
        Greeting::decode(data).unwrap_err().kind()
    }

    #[test]
    fn the_bytes_are_those_of_version_2() {
        let golden = b"vrbv\x02\x02\x15\0\x10\x2c\x01\x01\0\x40\x21\0\0\0\0\x80\0";
        assert_eq!(SAMPLE.encode(), golden);
        assert_eq!(encode_refusal(Refusal::Full)[..8], *b"vrbv\x02\x02\x15\x01");
        let too_large = encode_mtu_refusal(Mtus { path: 4096, port: 1024 });
        assert_eq!(too_large, b"vrbv\x02\x02\x15\x80\0\0\0\0\0\0\x10\0\0\0\x04\0\0");
    }

    #[test]
    fn a_greeting_survives_padding_growth_and_later_versions() {
        let mut data = SAMPLE.encode();
        data.resize(56, 0);
        assert_eq!(Greeting::decode(&data), Ok(SAMPLE));
        (data[5], data[6]) = (9, 56);
        assert_eq!(Greeting::decode(&data), Ok(SAMPLE));
    }

    #[test]
    fn short_foreign_and_newer_greetings_are_refused() {
        let whole = SAMPLE.encode();
        for len in 6..whole.len() {
            assert_eq!(refused(&whole[..len]), ErrorKind::Protocol);
        }
        for foreign in [&[][..], &[0; 56], b"GET / HTTP/1.1\r\nHost: storage\r\n"] {
            assert_eq!(refused(foreign), ErrorKind::Protocol);
        }
        assert_eq!(refused(&Greeting { max_transfer: 0, ..SAMPLE }.encode()), ErrorKind::Protocol);
        assert_eq!(refused(b"vrbv\x03\x03"), ErrorKind::VersionMismatch);
    }

    #[test]
    fn a_rejection_says_why() {
        assert_eq!(decode_refusal(&encode_refusal(Refusal::Full)).kind(), ErrorKind::LimitReached);
        let older = decode_refusal(b"vrbv\x01\x01\x15\x02").to_string();
        assert!(older.contains("version 1") && older.contains("version 2"), "{older}");
        assert_eq!(decode_refusal(&[0; 148]).kind(), ErrorKind::Refused);
    }
}
