//! The secret and TLS, as flags.

use crate::invalid;
use clap::Args;
use std::ffi::OsString;
use std::path::PathBuf;
use verbring::{Config, Result, Secret, Tls, TlsFiles};

#[derive(Args, Clone, Debug)]
#[command(next_help_heading = "Security")]
pub(crate) struct Security {
    /// Both ends prove the secret in this file; make it with `openssl rand -hex 32`
    #[arg(long, value_name = "FILE")]
    secret_file: Option<PathBuf>,
    /// A server accepts this secret too, while the first is being changed
    #[arg(long, value_name = "FILE", requires = "secret_file")]
    second_secret_file: Option<PathBuf>,
    /// Use TLS, and trust the certificates that this CA has signed (PEM); a client needs it
    #[arg(long, value_name = "FILE")]
    tls_ca: Option<PathBuf>,
    /// Use TLS, and show this certificate (PEM); a server needs it
    #[arg(long, value_name = "FILE", requires = "tls_key")]
    tls_cert: Option<PathBuf>,
    /// The certificate's private key (PEM)
    #[arg(long, value_name = "FILE", requires = "tls_cert")]
    tls_key: Option<PathBuf>,
    /// A server admits only clients with a certificate from the CA
    #[arg(long, requires_all = ["tls_ca", "tls_cert"])]
    tls_mutual: bool,
    /// The name that the server's certificate must have [default: the address's host]
    #[arg(long, value_name = "NAME", requires = "tls_ca")]
    tls_name: Option<String>,
}

impl Security {
    pub(crate) fn wants_tls(&self) -> bool {
        self.tls_ca.is_some() || self.tls_cert.is_some()
    }

    pub(crate) fn apply_to(&self, config: &mut Config) -> Result<()> {
        config.secret = self.secret_file.as_ref().map(Secret::from_file).transpose()?;
        config.second_secret =
            self.second_secret_file.as_ref().map(Secret::from_file).transpose()?;
        let mut files = TlsFiles::default();
        (files.ca, files.certificate) = (self.tls_ca.clone(), self.tls_cert.clone());
        (files.key, files.mutual) = (self.tls_key.clone(), self.tls_mutual);
        files.server_name = self.tls_name.clone();
        config.tls = self.wants_tls().then(|| Tls::load(&files)).transpose()?;
        Ok(())
    }

    /// For the bench's own server, which reads the files again.
    pub(crate) fn arguments(&self) -> Result<Vec<OsString>> {
        if self.wants_tls() && (self.tls_ca.is_none() || self.tls_cert.is_none()) {
            return Err(invalid("the bench is both ends; give --tls-ca, --tls-cert and --tls-key"));
        }
        let files = [
            ("--secret-file=", &self.secret_file),
            ("--second-secret-file=", &self.second_secret_file),
            ("--tls-ca=", &self.tls_ca),
            ("--tls-cert=", &self.tls_cert),
            ("--tls-key=", &self.tls_key),
        ];
        let mut arguments = Vec::from_iter(self.tls_mutual.then(|| "--tls-mutual".into()));
        for (flag, path) in files {
            let Some(path) = path else { continue };
            if !path.is_file() {
                let remedy = "name a regular file, or start the server with `serve`";
                return Err(invalid(format!("{path:?} cannot be read twice; {remedy}")));
            }
            arguments.push(OsString::from_iter([flag.as_ref(), path.as_os_str()]));
        }
        Ok(arguments)
    }
}
