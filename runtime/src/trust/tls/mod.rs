//! TLS settings: certificates from PEM files, and what a handshake makes of them.

#[cfg(not(feature = "tls"))]
#[path = "absent.rs"]
mod engine;
#[cfg(feature = "tls")]
mod engine;
#[cfg(feature = "tls")]
mod explain;
#[cfg(feature = "tls")]
mod session;

#[cfg(not(feature = "tls"))]
pub(crate) use engine::Session;
#[cfg(feature = "tls")]
pub(crate) use session::Session;

use super::HIDDEN;
use super::file::{self, Readers, invalid};
use crate::error::Result;
use engine::Engine;
use serde::{Deserialize, Deserializer, Serialize, Serializer, de};
use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use zeroize::Zeroizing;

/// The longest files, in bytes. Together they fit a request to a daemon.
const MAX_CA: usize = 512 << 10;
const MAX_CERTIFICATE: usize = 32 << 10;
const MAX_KEY: usize = 32 << 10;

/// The most plaintext that is encrypted at a time: two records.
pub(crate) const BATCH: usize = 32 << 10;

/// The most that a session holds: a batch on its way out, a record coming in both before and after
/// it is decrypted, and its keys and the peer's certificates.
pub(crate) const FOOTPRINT: usize = BATCH + (48 << 10);

/// What [`Tls::load`] reads. Start from `TlsFiles::default()` and change fields.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct TlsFiles {
    /// The certificates of the authorities whose word on a peer is taken, and no others'. Needed
    /// to connect, and for `mutual`.
    pub ca: Option<PathBuf>,
    /// This side's certificate, then any intermediate ones. Needed to listen, and to connect to a
    /// listener that is `mutual`.
    pub certificate: Option<PathBuf>,
    /// Its private key, with no passphrase. A file that others can read is refused.
    pub key: Option<PathBuf>,
    /// Listeners admit only peers with a certificate from `ca`. Default off.
    pub mutual: bool,
    /// The name that a listener's certificate must have. Default: the address's host.
    pub server_name: Option<String>,
}

/// The files' contents, as they travel to a daemon.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Pem {
    ca: Option<Zeroizing<String>>,
    certificate: Option<Zeroizing<String>>,
    key: Option<Zeroizing<String>>,
    mutual: bool,
    server_name: Option<String>,
}

/// Certificates and a key for TLS 1.3 on tcp, read and checked. They are hidden from `Debug` and
/// `Serialize`.
#[derive(Clone)]
pub struct Tls(Arc<(Pem, Engine)>);

impl Tls {
    /// Reads the PEM files, now and never again. Without the `tls` feature it gives `Unavailable`.
    pub fn load(files: &TlsFiles) -> Result<Self> {
        Engine::check_built()?;
        let read = |path: Option<&Path>, what, readers, most| {
            let named = |path| move |error: crate::Error| error.about(name(what, Some(path)));
            path.map(|path| file::read(path, readers, most).map_err(named(path))).transpose()
        };
        let pem = Pem {
            ca: read(files.ca.as_deref(), "CA", Readers::Anyone, MAX_CA)?,
            certificate: read(
                files.certificate.as_deref(),
                "certificate",
                Readers::Anyone,
                MAX_CERTIFICATE,
            )?,
            key: read(files.key.as_deref(), "key", Readers::Owner, MAX_KEY)?,
            mutual: files.mutual,
            server_name: files.server_name.clone(),
        };
        Self::from_pem(pem, files)
    }

    /// `files` only names things in errors.
    pub(crate) fn from_pem(pem: Pem, files: &TlsFiles) -> Result<Self> {
        let lack = match (&pem.ca, &pem.certificate, &pem.key) {
            (_, Some(_), None) => "a TLS certificate needs its key; name that file too",
            (_, None, Some(_)) => "a TLS key needs its certificate; name that file too",
            (None, None, _) => "TLS needs files; name a CA to connect, or a certificate to listen",
            (None, ..) if pem.mutual => "mutual TLS needs a CA to check peers by; name its file",
            (_, None, _) if pem.mutual => {
                "mutual TLS needs a certificate and key; name their files"
            }
            _ => return Engine::new(&pem, files).map(|engine| Self(Arc::new((pem, engine)))),
        };
        Err(invalid(lack))
    }

    /// Only for handing it to a daemon.
    pub(crate) fn expose(&self) -> Pem {
        self.0.0.clone()
    }

    pub(crate) fn check_listens(&self) -> Result<()> {
        let lack = || invalid("a TLS listener needs a certificate and key; name their files");
        self.0.0.certificate.as_ref().map(drop).ok_or_else(lack)
    }

    pub(crate) fn check_dials(&self) -> Result<()> {
        let lack = || invalid("a TLS connect needs a CA to check the listener by; name its file");
        self.0.0.ca.as_ref().map(drop).ok_or_else(lack)
    }

    /// `host` is the name or IP address that was dialled.
    pub(crate) fn dial(&self, host: &str) -> Result<Session> {
        let (pem, engine) = &*self.0;
        engine.dial(pem.server_name.as_deref().unwrap_or(host))
    }

    pub(crate) fn accept(&self) -> Result<Session> {
        self.0.1.accept()
    }
}

fn name(what: &str, path: Option<&Path>) -> String {
    path.map_or_else(|| format!("the TLS {what}"), |path| format!("the TLS {what} file {path:?}"))
}

impl PartialEq for Tls {
    fn eq(&self, other: &Self) -> bool {
        self.0.0 == other.0.0
    }
}

impl Eq for Tls {}

impl fmt::Debug for Tls {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "Tls{HIDDEN}")
    }
}

/// As `"(hidden)"`.
impl Serialize for Tls {
    fn serialize<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        out.serialize_str(HIDDEN)
    }
}

/// Always fails, so that settings never lose their TLS unnoticed, nor make their reader open files.
impl<'de> Deserialize<'de> for Tls {
    fn deserialize<D: Deserializer<'de>>(_: D) -> Result<Self, D::Error> {
        Err(de::Error::custom("TLS settings cannot be read from here; use `Tls::load`"))
    }
}
