//! A client's secrets and TLS settings on their way to a daemon. `Config` never shows them, so they
//! travel beside it: as contents and not as paths, which the daemon would open with its own rights.

use crate::config::Config;
use crate::error::Result;
use crate::trust::tls::Pem;
use crate::trust::{Secret, Tls, TlsFiles};
use serde::{Deserialize, Serialize};
use zeroize::Zeroizing;

/// It has no `Debug`, so that nothing can log it.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct Credentials {
    secret: Option<Zeroizing<String>>,
    second_secret: Option<Zeroizing<String>>,
    tls: Option<Pem>,
}

impl Credentials {
    pub(super) fn of(config: &Config) -> Self {
        Self {
            secret: config.secret.as_ref().map(Secret::expose),
            second_secret: config.second_secret.as_ref().map(Secret::expose),
            tls: config.tls.as_ref().map(Tls::expose),
        }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.secret.is_none() && self.second_secret.is_none() && self.tls.is_none()
    }

    pub(super) fn add_to(self, config: Config) -> Result<Config> {
        let secret = |text: Option<Zeroizing<String>>| text.map(Secret::new).transpose();
        let tls = self.tls.map(|pem| Tls::from_pem(pem, &TlsFiles::default())).transpose();
        Ok(Config {
            secret: secret(self.secret)?.or(config.secret),
            second_secret: secret(self.second_secret)?.or(config.second_secret),
            tls: tls.map_err(|error| error.about("the daemon"))?,
            ..config
        })
    }
}

pub(super) fn without_credentials(config: Config) -> Box<Config> {
    Box::new(Config { secret: None, second_secret: None, tls: None, ..config })
}
