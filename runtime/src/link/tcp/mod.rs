//! The tcp link: frames on a non-blocking socket, each padded to a multiple of 8 bytes. Small
//! frames share system calls; large bodies go straight between the socket and the pool.

mod connect;
mod incoming;
mod outgoing;
mod tls;

pub(crate) use connect::Tcp;
pub(crate) use tls::TlsLink;

use super::data::{Link, Signal};
use crate::error::{Error, ErrorKind, Result};
use crate::memory::{Run, Span};
use crate::sys::ParentFd;
use crate::sys::limits::Claim;
use crate::wire::{Head, Progress, Sink, Wire, copy_body};
use incoming::Incoming;
use outgoing::Outgoing;
use rustix::io::Errno;
use rustix::net::{self, Shutdown};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};

/// For frames in each direction, and so the most that share a system call.
const STAGING: usize = 64 << 10;
/// Two records' worth, since TLS has buffers of its own.
const TLS_STAGING: usize = 32 << 10;

pub(crate) const FOOTPRINT: usize = 2 * STAGING;
pub(crate) const TLS_FOOTPRINT: usize = 2 * TLS_STAGING + crate::trust::tls::FOOTPRINT;

/// What carries the bytes: the socket itself, or TLS over it.
trait Pipe {
    /// Fills `first`, and may go on into `second`. Returns 0 if there is nothing yet.
    fn read(&mut self, first: Span, second: Span) -> Result<usize>;

    /// Returns how many bytes went. The last part is empty if the second is.
    fn send(&mut self, parts: [Span; 3]) -> Result<usize, Errno>;
}

impl Pipe for BorrowedFd<'_> {
    #[inline]
    fn read(&mut self, first: Span, second: Span) -> Result<usize> {
        incoming::read(*self, first, second)
    }

    #[inline]
    fn send(&mut self, parts: [Span; 3]) -> Result<usize, Errno> {
        outgoing::send(*self, parts)
    }
}

/// Aligned bytes that are only ever reached through spans.
struct Staging(Vec<u64>);

impl Staging {
    fn new(len: usize) -> Self {
        Self(vec![0; len / 8])
    }

    /// Not to be kept beyond the link.
    #[inline]
    fn span(&mut self) -> Span {
        // SAFETY: the vector is never resized, and no reference to its contents is made.
        unsafe { Span::new(self.0.as_mut_ptr().cast(), 8 * self.0.len(), Span::PRIVATE) }
    }
}

fn io_vector(span: Span) -> libc::iovec {
    libc::iovec { iov_base: span.as_ptr().cast(), iov_len: span.len() }
}

pub(crate) struct TcpLink {
    socket: ParentFd,
    incoming: Incoming,
    outgoing: Outgoing,
    /// For the staging buffers, whose pages are touched only as they are used.
    _room: Claim,
}

impl TcpLink {
    pub(crate) fn new(socket: ParentFd, mut room: Claim, is_under_tls: bool) -> Self {
        let len = if is_under_tls { TLS_STAGING } else { STAGING };
        let mut staging = || {
            let mut staging = Staging::new(len);
            room.lies_in(staging.span().as_ptr(), len);
            staging
        };
        let (incoming, outgoing) = (Incoming::new(staging()), Outgoing::new(staging()));
        Self { socket, incoming, outgoing, _room: room }
    }
}

impl Link for TcpLink {
    fn signal(&self) -> Signal {
        Signal::Fd
    }

    fn flush(&mut self) -> bool {
        let has_room = self.outgoing.flush(self.socket.as_fd());
        // Any other failure makes the socket readable by itself.
        if self.outgoing.failure == Some(Errno::FAULT) {
            _ = net::shutdown(&self.socket, Shutdown::Both);
        }
        has_room
    }

    fn receive(&mut self, sink: &mut dyn Sink) -> Result<bool> {
        if self.outgoing.failure == Some(Errno::FAULT) {
            return Err(lost_memory());
        }
        let has_read = self.incoming.receive(self.socket.as_fd(), sink)?;
        // The reactor has to look again at what to watch for.
        let was_blocked = self.awaits_writable();
        Ok(self.flush() || was_blocked != self.awaits_writable() || has_read)
    }

    fn fd(&self) -> Option<BorrowedFd<'_>> {
        Some(self.socket.as_fd())
    }

    fn awaits_writable(&self) -> bool {
        self.outgoing.is_blocked()
    }

    /// The kernel drops what the peer has not acknowledged as soon as the peer writes to a closed socket.
    fn has_unsent(&self) -> bool {
        let mut bytes: libc::c_int = 0;
        // SAFETY: an open socket, and room for the answer.
        unsafe { libc::ioctl(self.socket.as_fd().as_raw_fd(), libc::TIOCOUTQ, &mut bytes) };
        self.outgoing.failure.is_none() && (bytes != 0 || self.awaits_writable())
    }

    fn close(&mut self) -> Progress {
        self.outgoing.abandon_body();
        _ = net::shutdown(&self.socket, Shutdown::Both);
        Progress::Done
    }
}

impl Wire for TcpLink {
    #[inline]
    fn reserve(&mut self, len: usize) -> Option<Run> {
        self.outgoing.reserve(len).map(Run::from)
    }

    #[inline]
    fn commit(&mut self, len: usize) {
        self.outgoing.commit(len);
    }

    fn send_body(&mut self, head: Head, body: Span) -> usize {
        // Short bodies are copied, so that several share a system call. But one must not get behind a
        // long one, or `abandon_body` would hit that.
        if body.len() > self.outgoing.capacity() / 2 || self.outgoing.has_body() {
            self.outgoing.send_body(head, body)
        } else {
            copy_body(self, head, body)
        }
    }

    fn abandon_body(&mut self) {
        self.outgoing.abandon_body();
    }
}

/// Where a copy of this process's own would have raised SIGBUS.
#[cold]
fn lost_memory() -> Error {
    let detail = "a buffer's pages are gone; see whether an added file was truncated, or its disk has failed";
    Error::new(ErrorKind::System, detail)
}

/// Spans go to the kernel as raw pointers: a slice would claim that nobody else touches them.
fn outcome(returned: isize) -> Result<usize, Errno> {
    let last_error =
        |_| Errno::from_io_error(&std::io::Error::last_os_error()).unwrap_or(Errno::IO);
    usize::try_from(returned).map_err(last_error)
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::io::Read;
    use std::os::fd::OwnedFd;
    use std::os::unix::net::UnixStream;

    struct Silence;

    impl Sink for Silence {
        fn frames(&mut self, _: Run, _: Option<&crate::wire::PeerPool>) -> Result<()> {
            unreachable!("the peer sends nothing")
        }

        fn body_target(&mut self, _: Head, _: usize) -> Result<Option<Span>> {
            unreachable!("the peer sends nothing")
        }

        fn body_landed(&mut self, _: Head, _: usize) -> Result<()> {
            unreachable!("the peer sends nothing")
        }
    }

    #[test]
    fn bytes_that_only_the_kernel_holds_are_unsent_until_the_peer_has_room() {
        let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
        let near = std::net::TcpStream::connect(listener.local_addr().unwrap()).unwrap();
        let mut far = listener.accept().unwrap().0;
        near.set_nonblocking(true).unwrap();
        let mut link = TcpLink::new(OwnedFd::from(near).into(), Claim::default(), false);
        let mut sent = 0;
        while !link.has_unsent() {
            link.reserve(8192).unwrap();
            link.commit(8192);
            link.flush();
            sent += 8192;
        }
        assert!(!link.awaits_writable());
        far.read_exact(&mut vec![0; sent]).unwrap();
        let is_acknowledged = |_| {
            std::thread::sleep(std::time::Duration::from_millis(10));
            !link.has_unsent()
        };
        assert!((0..3000).any(is_acknowledged));
    }

    /// Otherwise the reactor would go on watching for room, and never sleep.
    #[test]
    fn sending_the_last_bytes_is_news_although_nothing_was_refused() {
        let (near, mut far) = UnixStream::pair().unwrap();
        [&near, &far].into_iter().for_each(|socket| socket.set_nonblocking(true).unwrap());
        let mut link = TcpLink::new(OwnedFd::from(near).into(), Claim::default(), false);
        while !link.awaits_writable() {
            link.reserve(1024).unwrap();
            link.commit(1024);
            link.flush();
        }
        assert_eq!(link.receive(&mut Silence), Ok(false));
        while far.read(&mut [0; 4096]).is_ok() {}
        assert_eq!((link.receive(&mut Silence), link.awaits_writable()), (Ok(true), false));
    }
}
