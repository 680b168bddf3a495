//! Secrets, and certificates that are made afresh.

use verbring::Secret;

pub fn secret_text(name: &str) -> String {
    format!("{name:=<32}")
}

pub fn secret(name: &str) -> Option<Secret> {
    Some(Secret::new(secret_text(name)).unwrap())
}

#[cfg(feature = "tls")]
pub use certificates::{Authority, shared_tls};

#[cfg(feature = "tls")]
mod certificates {
    use crate::support::unique_name;
    use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
    use std::fs::OpenOptions;
    use std::io::Write;
    use std::os::unix::fs::OpenOptionsExt;
    use std::path::PathBuf;
    use std::sync::LazyLock;
    use tempfile::TempDir;
    use verbring::{Tls, TlsFiles};

    pub struct Authority {
        issuer: CertifiedIssuer<'static, KeyPair>,
        folder: TempDir,
    }

    impl Authority {
        pub fn new() -> Self {
            let mut params = CertificateParams::default();
            params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
            params.distinguished_name.push(DnType::CommonName, unique_name());
            let issuer = CertifiedIssuer::self_signed(params, KeyPair::generate().unwrap());
            Self { issuer: issuer.unwrap(), folder: tempfile::tempdir().unwrap() }
        }

        /// In a file that only this user can read.
        pub fn save(&self, bytes: impl AsRef<[u8]>) -> Option<PathBuf> {
            let path = self.folder.path().join(unique_name());
            let file = OpenOptions::new().write(true).create_new(true).mode(0o600).open(&path);
            file.unwrap().write_all(bytes.as_ref()).unwrap();
            Some(path)
        }

        /// Settings that trust it, and have no certificate.
        pub fn trusted(&self) -> TlsFiles {
            let mut files = TlsFiles::default();
            files.ca = self.save(self.issuer.pem());
            files
        }

        /// Settings that trust it, with a certificate for these names.
        pub fn issue(&self, names: &[&str]) -> TlsFiles {
            self.issue_with(names, |_| ())
        }

        pub fn issue_with(&self, names: &[&str], tune: fn(&mut CertificateParams)) -> TlsFiles {
            let names = Vec::from_iter(names.iter().map(|&name| name.to_owned()));
            let (mut params, key) =
                (CertificateParams::new(names).unwrap(), KeyPair::generate().unwrap());
            tune(&mut params);
            let mut files = self.trusted();
            files.certificate = self.save(params.signed_by(&key, &self.issuer).unwrap().pem());
            files.key = self.save(key.serialize_pem());
            files
        }
    }

    /// Mutual TLS that serves either end, at any address.
    pub fn shared_tls() -> Option<Tls> {
        static TLS: LazyLock<Tls> = LazyLock::new(|| {
            let authority = Authority::new();
            let mut files = authority.issue(&["node.test"]);
            (files.mutual, files.server_name) = (true, Some("node.test".into()));
            Tls::load(&files).unwrap()
        });
        Some(TLS.clone())
    }
}
