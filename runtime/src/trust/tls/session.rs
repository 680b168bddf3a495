//! One TLS connection. Its owner reads the socket, so that it decides how much to take at a time.

use super::explain::explain;
use crate::error::{Error, ErrorKind, Result, printable};
use rustix::net::{SendAncillaryBuffer, SendFlags, sendmsg};
use rustls::Connection;
use std::io::{self, BufRead, IoSlice, Write};
use std::net::IpAddr;
use std::os::fd::BorrowedFd;
use x509_cert::Certificate;
use x509_cert::der::Decode;
use x509_cert::ext::pkix::SubjectAltName;
use x509_cert::ext::pkix::name::GeneralName;

/// In bytes. A longer one is refused: cut short, it could pass for another.
const MAX_IDENTITY: usize = 255;

pub(crate) struct Session {
    connection: Connection,
    /// The socket takes no more. Reading it tells why.
    is_broken: bool,
}

/// Writes without SIGPIPE.
struct Socket<'a>(BorrowedFd<'a>);

impl Write for Socket<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.write_vectored(&[IoSlice::new(bytes)])
    }

    fn write_vectored(&mut self, parts: &[IoSlice<'_>]) -> io::Result<usize> {
        Ok(sendmsg(self.0, parts, &mut SendAncillaryBuffer::default(), SendFlags::NOSIGNAL)?)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Session {
    pub(super) fn new(connection: Connection) -> Self {
        Self { connection, is_broken: false }
    }

    pub(crate) fn is_handshaking(&self) -> bool {
        self.connection.is_handshaking()
    }

    /// Whether records wait for room in the socket.
    pub(crate) fn has_unsent(&self) -> bool {
        self.connection.wants_write() && !self.is_broken
    }

    /// Writes what the socket has room for.
    pub(crate) fn send(&mut self, socket: BorrowedFd<'_>) {
        if self.has_unsent()
            && let Err(cause) = self.connection.write_tls(&mut Socket(socket))
        {
            self.is_broken = !matches!(
                cause.raw_os_error(),
                Some(libc::EAGAIN | libc::EINTR | libc::ENOBUFS | libc::ENOMEM)
            );
        }
    }

    /// Queues records, and returns how many of the bytes they hold.
    pub(crate) fn encrypt(&mut self, bytes: &[u8]) -> usize {
        if self.is_broken {
            return bytes.len();
        }
        self.connection.writer().write(bytes).unwrap_or(0)
    }

    /// Takes some of the bytes that came from the socket. The plaintext must be consumed before
    /// the next call.
    pub(crate) fn decrypt(&mut self, bytes: &mut &[u8]) -> Result<()> {
        let oversized = |_| Error::new(ErrorKind::Protocol, "the peer's TLS message is too long");
        if self.connection.read_tls(bytes).map_err(oversized)? == 0 {
            return Err(ErrorKind::PeerLost.into());
        }
        self.connection.process_new_packets().map(drop).map_err(|cause| explain(&cause))
    }

    /// The next bytes that were decrypted, if any. It fails once the peer has closed.
    pub(crate) fn plaintext(&mut self) -> Result<&[u8]> {
        match self.connection.reader().into_first_chunk() {
            Err(cause) if cause.kind() == io::ErrorKind::WouldBlock => Ok(&[]),
            Ok(bytes @ [_, ..]) => Ok(bytes),
            _ => Err(ErrorKind::PeerLost.into()),
        }
    }

    pub(crate) fn consume(&mut self, len: usize) {
        self.connection.reader().consume(len);
    }

    /// What only the two ends of this session know: the channel binding of RFC 9266.
    pub(crate) fn binding(&self) -> Result<[u8; 32]> {
        let label = b"EXPORTER-Channel-Binding";
        self.connection.export_keying_material([0; 32], label, None).map_err(|it| explain(&it))
    }

    /// As `ConnectionInfo::identity`.
    pub(crate) fn identity(&self) -> Result<String> {
        let Some([first, ..]) = self.connection.peer_certificates() else { return Ok("".into()) };
        identity_of(first).filter(|name| (1..=MAX_IDENTITY).contains(&name.len())).ok_or_else(
            || {
                let detail = format!(
                    "the peer's certificate has no readable name of up to {MAX_IDENTITY} bytes; \
                 reissue it with one as its first subjectAltName"
                );
                Error::new(ErrorKind::PermissionDenied, detail)
            },
        )
    }

    /// Sends the alert of an error, or else says that this is the end, if the socket has room.
    pub(crate) fn close(&mut self, socket: BorrowedFd<'_>) {
        self.connection.send_close_notify();
        self.send(socket);
    }
}

fn identity_of(certificate: &[u8]) -> Option<String> {
    let certificate = Certificate::from_der(certificate).ok()?;
    let certificate = certificate.tbs_certificate();
    let names = certificate.get_extension::<SubjectAltName>().ok()?;
    let name = names.iter().flat_map(|(_, names)| &names.0).find_map(|name| match name {
        GeneralName::DnsName(name) => Some(format!("DNS:{name}")),
        GeneralName::UniformResourceIdentifier(name) => Some(format!("URI:{name}")),
        GeneralName::IpAddress(bytes) => {
            let bytes = bytes.as_bytes();
            let v4 = <[u8; 4]>::try_from(bytes).map(IpAddr::from);
            let address = v4.or_else(|_| <[u8; 16]>::try_from(bytes).map(IpAddr::from)).ok()?;
            Some(format!("IP:{address}"))
        }
        _ => None,
    });
    Some(printable(&name.unwrap_or_else(|| certificate.subject().to_string())))
}
