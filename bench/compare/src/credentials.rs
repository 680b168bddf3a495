//! Secrets and certificates for one run, made as the manual makes them.

use crate::Result;
use crate::subject::output;
use std::path::Path;
use std::process::Command;
use std::time::Duration;

const MAKE_SECRET: &str = "openssl rand -hex 32 > secret";
const MAKE_CERTIFICATES: &str = "\
    new='openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -noenc -days 1'
    $new -subj /CN=ca -keyout ca.key -out ca.pem
    $new -subj /CN=node -keyout node.key -out node.pem -CA ca.pem -CAkey ca.key \
        -addext basicConstraints=CA:FALSE -addext subjectAltName=IP:127.0.0.1";

#[derive(Clone, Copy, PartialEq)]
pub enum Credentials {
    Secret,
    MutualTls,
}

impl Credentials {
    /// The bench's options, for a run in the folder that has the files.
    pub fn options(self) -> &'static str {
        match self {
            Self::Secret => "--secret-file secret",
            Self::MutualTls => {
                "--tls-ca ca.pem --tls-cert node.pem --tls-key node.key --tls-mutual"
            }
        }
    }

    pub fn write_to(self, folder: &Path, deadline: Duration) -> Result<()> {
        let script = match self {
            Self::Secret => MAKE_SECRET,
            Self::MutualTls => MAKE_CERTIFICATES,
        };
        // What openssl says is shown only if it fails.
        let script = format!("exec 2>&1; umask 077; {script}");
        output(Command::new("sh").args(["-ec", &script]).current_dir(folder), deadline).map(drop)
    }
}
