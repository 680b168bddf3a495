//! The secret and TLS: reading their settings, and what a connection's peer has proved.

use crate::client::{vr_client, vr_connection};
use crate::config::vr_config;
use crate::error::{Failure, invalid, status};
use crate::foreign::{Growable, copy_text, string, write_growable};
use crate::handle::get;
use std::ffi::{CStr, OsStr, c_char, c_int};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use verbring::{Config, Connection, Secret, Tls, TlsFiles};

/// # Safety
/// The strings of `theirs` are null, or C strings.
pub(crate) unsafe fn read_security(theirs: &vr_config, config: &mut Config) -> Result<(), Failure> {
    // SAFETY: the caller's promise.
    let bytes = |text: *const c_char| (!text.is_null()).then(|| unsafe { CStr::from_ptr(text) });
    let path = |text| bytes(text).map(|text| PathBuf::from(OsStr::from_bytes(text.to_bytes())));
    let secret = |text, file, what| match (bytes(text), path(file)) {
        (None, None) => Ok(None),
        (Some(text), None) => Ok(Some(Secret::new(text.to_bytes())?)),
        (None, Some(file)) => Ok(Some(Secret::from_file(file)?)),
        _ => Err(invalid(format_args!("`{what}` and `{what}_file` are both set; keep one"))),
    };
    config.secret = secret(theirs.secret, theirs.secret_file, "secret")?;
    config.second_secret =
        secret(theirs.second_secret, theirs.second_secret_file, "second_secret")?;
    let mut files = TlsFiles::default();
    (files.ca, files.certificate) = (path(theirs.tls_ca_file), path(theirs.tls_certificate_file));
    (files.key, files.mutual) = (path(theirs.tls_key_file), theirs.tls_mutual != 0);
    if !theirs.tls_server_name.is_null() {
        // SAFETY: the caller's promise.
        let name = unsafe { string(theirs.tls_server_name, "`tls_server_name`") }?;
        files.server_name = Some(name.into());
    }
    config.tls = (files != TlsFiles::default()).then(|| Tls::load(&files)).transpose()?;
    Ok(())
}

/// What the peer of a connection has proved.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct vr_connection_security {
    /// The size of this struct, as the caller was compiled with it.
    pub size: usize,
    /// 1 if both ends proved that they know a secret.
    pub secret: u32,
    /// 1 if it is carried by TLS.
    pub tls: u32,
    /// Whom the peer's certificate names, never cut: its first alternative name of the kinds
    /// "DNS:node1", "URI:spiffe://a/b" and "IP:192.0.2.1", or else its subject, as in
    /// "CN=node1,O=Acme". Empty if it showed none.
    pub identity: [c_char; 256],
}

// SAFETY: numbers, laid out without gaps.
unsafe impl Growable for vr_connection_security {
    const FIRST_SIZE: usize = 272;
}

/// For a connection that is open or incoming. `size` is sizeof *security.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn vr_client_connection_security(
    client: Option<&vr_client>,
    connection: vr_connection,
    security: *mut vr_connection_security,
    size: usize,
) -> c_int {
    status(|| {
        let known = get(client)?.connection_info(Connection::from_bits(connection))?;
        let mut identity = [0; 256];
        copy_text(&known.identity, &mut identity);
        let ours = vr_connection_security {
            size,
            secret: known.secret.into(),
            tls: known.tls.into(),
            identity: identity.map(|byte| c_char::from_ne_bytes([byte])),
        };
        // SAFETY: C passes the struct's size.
        unsafe { write_growable(&ours, security, size) }
    })
}
