//! From PEM text to rustls's configurations.

use super::{Pem, Session, TlsFiles, name};
use crate::error::{Error, ErrorKind, Result};
use crate::trust::file::invalid;
use rustls::client::Resumption;
use rustls::crypto::CryptoProvider;
use rustls::crypto::ring::{self, kx_group};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName};
use rustls::server::{NoServerSessionStorage, WebPkiClientVerifier};
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use rustls::{ClientConfig, ClientConnection, RootCertStore, ServerConfig, ServerConnection};
use std::sync::Arc;
use zeroize::Zeroizing;

/// No session is resumed, so every connection has its peer's certificate checked afresh.
pub(super) struct Engine {
    client: Option<Arc<ClientConfig>>,
    server: Option<Arc<ServerConfig>>,
}

/// Pasting indents lines, and joining files can put two markers on one.
fn tidy(text: &str) -> Zeroizing<Vec<u8>> {
    let mut lines = Zeroizing::new(Vec::with_capacity(2 * text.len() + 1));
    for line in text.split(['\r', '\n', '\u{feff}']) {
        let mut rest = line.trim();
        while let Some(seam) = rest.find("----------BEGIN") {
            let (first, second) = rest.split_at(seam + 5);
            lines.extend(first.bytes().chain([b'\n']));
            rest = second;
        }
        lines.extend(rest.bytes().chain([b'\n']));
    }
    lines
}

fn certificates(text: &str) -> Result<Vec<CertificateDer<'static>>> {
    match CertificateDer::pem_slice_iter(&tidy(text)).collect::<Result<Vec<_>, _>>() {
        Ok(found) if !found.is_empty() => Ok(found),
        Ok(_) => Err(invalid(
            "it has no `BEGIN CERTIFICATE`; name a PEM file, or convert it with `openssl x509`",
        )),
        Err(_) => Err(damaged()),
    }
}

/// The parsers' own messages can quote the text, which may be a key.
fn damaged() -> Error {
    invalid("it is damaged or cut short; copy it again")
}

fn roots(text: &str) -> Result<Arc<RootCertStore>> {
    let mut roots = RootCertStore::empty();
    certificates(text)?.into_iter().try_for_each(|ca| roots.add(ca)).map_err(|_| damaged())?;
    Ok(Arc::new(roots))
}

fn private_key(text: &str) -> Result<PrivateKeyDer<'static>> {
    if text.contains("BEGIN ENCRYPTED") || text.contains("4,ENCRYPTED") {
        return Err(invalid("it has a passphrase; remove that with `openssl pkey`"));
    }
    PrivateKeyDer::from_pem_slice(&tidy(text)).map_err(|cause| match cause {
        rustls::pki_types::pem::Error::NoItemsFound => invalid(
            "it has no `BEGIN PRIVATE KEY`; name a PEM file, or convert it with `openssl pkey`",
        ),
        _ => damaged(),
    })
}

fn own_key(
    [certificate, key]: [&str; 2],
    files: &TlsFiles,
    provider: &CryptoProvider,
) -> Result<Arc<SingleCertAndKey>> {
    let of_chain = |error: Error| error.about(name("certificate", files.certificate.as_deref()));
    let of_key = |error: Error| error.about(name("key", files.key.as_deref()));
    let (chain, key) =
        (certificates(certificate).map_err(of_chain)?, private_key(key).map_err(of_key)?);
    let key = CertifiedKey::from_der(chain, key, provider).map_err(|cause| match cause {
        rustls::Error::InconsistentKeys(_) => of_key(invalid(
            "it is not the key of the first certificate; name the pair, with its own one first",
        )),
        rustls::Error::InvalidCertificate(_) => of_chain(invalid(
            "it is damaged, or not X.509 version 3; issue it with a subjectAltName",
        )),
        _ => of_key(invalid(
            "it is damaged, or of another kind; use RSA of 2048 to 4096 bits, P-256, P-384 or Ed25519",
        )),
    })?;
    Ok(Arc::new(key.into()))
}

fn server_name(host: &str) -> Result<ServerName<'static>> {
    let bad = |_| format!("{host:?} cannot be a certificate's name; set a DNS name or IP address");
    ServerName::try_from(host.trim().to_owned()).map_err(bad).map_err(invalid)
}

fn provider() -> CryptoProvider {
    // Without P-384, which would take most of a handshake's time, and which any stranger could ask for.
    let kx_groups = vec![kx_group::X25519, kx_group::SECP256R1];
    #[allow(deprecated, reason = "only for its lack of a post-quantum key exchange")]
    CryptoProvider { kx_groups, ..ring::default_provider() }
}

fn failed(cause: impl std::fmt::Display) -> Error {
    Error::new(ErrorKind::System, format_args!("cannot set TLS up: {cause}"))
}

impl Engine {
    pub(super) fn check_built() -> Result<()> {
        Ok(())
    }

    pub(super) fn new(pem: &Pem, files: &TlsFiles) -> Result<Self> {
        let (provider, versions) = (Arc::new(provider()), [&rustls::version::TLS13]);
        pem.server_name.as_deref().map(server_name).transpose()?;
        let roots = pem.ca.as_ref().map(|text| roots(text)).transpose();
        let roots = roots.map_err(|error| error.about(name("CA", files.ca.as_deref())))?;
        let own = pem.certificate.as_ref().zip(pem.key.as_ref());
        let own = own.map(|(chain, key)| own_key([chain, key], files, &provider)).transpose()?;

        let client = |roots: Arc<RootCertStore>| {
            let builder = ClientConfig::builder_with_provider(Arc::clone(&provider));
            let builder = builder.with_protocol_versions(&versions).map_err(failed)?;
            let builder = builder.with_root_certificates(roots);
            let mut config = match own.clone() {
                Some(own) => builder.with_client_cert_resolver(own),
                None => builder.with_no_client_auth(),
            };
            config.resumption = Resumption::disabled();
            Ok::<_, Error>(Arc::new(config))
        };
        let server = |own: Arc<SingleCertAndKey>| {
            let verifier = match roots.clone().filter(|_| pem.mutual) {
                // Without hints, so that a stranger is not sent the name of every authority.
                Some(roots) => {
                    WebPkiClientVerifier::builder_with_provider(roots, Arc::clone(&provider))
                        .clear_root_hint_subjects()
                        .build()
                        .map_err(failed)?
                }
                None => WebPkiClientVerifier::no_client_auth(),
            };
            let builder = ServerConfig::builder_with_provider(Arc::clone(&provider));
            let builder = builder.with_protocol_versions(&versions).map_err(failed)?;
            let mut config = builder.with_client_cert_verifier(verifier).with_cert_resolver(own);
            config.session_storage = Arc::new(NoServerSessionStorage {});
            config.send_tls13_tickets = 0;
            Ok::<_, Error>(Arc::new(config))
        };
        Ok(Self {
            client: roots.clone().map(client).transpose()?,
            server: own.clone().map(server).transpose()?,
        })
    }

    pub(super) fn dial(&self, host: &str) -> Result<Session> {
        let config = self.client.clone().ok_or(ErrorKind::InvalidInput)?;
        Ok(Session::new(ClientConnection::new(config, server_name(host)?).map_err(failed)?.into()))
    }

    pub(super) fn accept(&self) -> Result<Session> {
        let config = self.server.clone().ok_or(ErrorKind::InvalidInput)?;
        Ok(Session::new(ServerConnection::new(config).map_err(failed)?.into()))
    }
}
