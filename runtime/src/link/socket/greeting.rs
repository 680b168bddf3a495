//! The 16 bytes that start every message of a socket's handshake.

use crate::error::{Error, ErrorKind, Result};
use crate::link::setup::Refusal;
use crate::wire::{VERSION, check_version};

/// The user that a side speaks for, and who numbers it so.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum ActsFor {
    HostUser(u32),
    /// The process's own user, whom the kernel names.
    Itself(u32),
    NamespaceUser(u32),
}

impl ActsFor {
    /// Where a greeting has no use for it, as in a refusal or a proof.
    pub(crate) const UNUSED: Self = Self::HostUser(0);
}

/// A magic, the oldest and newest versions spoken, a status, and an [`ActsFor`]. The status is 0, a
/// `Refusal`, or [`Self::PROVING`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Greeting(pub [u8; 16]);

impl Greeting {
    pub(super) const MAGIC: &[u8; 8] = b"verbring";
    /// A nonce and a proof follow, and the greeting proper comes later.
    pub(super) const PROVING: u8 = 128;

    pub(crate) fn new(status: u8, acts_for: ActsFor) -> Self {
        let (kind, user) = match acts_for {
            ActsFor::HostUser(user) => (0, user),
            ActsFor::Itself(user) => (1, user),
            ActsFor::NamespaceUser(user) => (2, user),
        };
        let mut bytes = [0; 16];
        bytes[..8].copy_from_slice(Self::MAGIC);
        bytes[8..12].copy_from_slice(&[VERSION, VERSION, status, kind]);
        bytes[12..].copy_from_slice(&user.to_le_bytes());
        Self(bytes)
    }

    /// Checks the magic and the version.
    pub(super) fn status(self) -> Result<u8> {
        let [.., oldest, newest, status, _, _, _, _, _] = self.0;
        if !self.0.starts_with(Self::MAGIC) {
            let detail = "something other than verbring answers there; check the port";
            return Err(Error::new(ErrorKind::Protocol, detail));
        }
        check_version("peer", oldest.into(), newest.into()).map(|()| status)
    }

    /// For a greeting proper.
    pub(crate) fn parse(self) -> Result<ActsFor> {
        let [.., kind, a, b, c, d] = self.0;
        let user = u32::from_le_bytes([a, b, c, d]);
        match (self.status()?, kind) {
            (0, 0) => Ok(ActsFor::HostUser(user)),
            (0, 1) => Ok(ActsFor::Itself(user)),
            (0, _) => Ok(ActsFor::NamespaceUser(user)),
            (refusal, _) => Err(Refusal::error(refusal)),
        }
    }
}
