//! What a client trusts its peers by: a shared secret, and TLS certificates. The links use them.

mod file;
mod secret;
pub(crate) mod tls;

pub use secret::Secret;
pub(crate) use secret::{Nonce, Proof, Role, nonce};
pub use tls::{Tls, TlsFiles};

/// What stands for a credential when settings are serialised.
const HIDDEN: &str = "(hidden)";

#[cfg(doctest)]
#[doc = include_str!("../../../docs/security.md")]
struct Manual;
