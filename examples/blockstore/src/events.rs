//! What the two event loops share: epoll, with verbring's fd and the stop signals in it.

use mio::unix::SourceFd;
use mio::{Events, Interest, Poll, Registry, Token};
use signal_hook::consts::{SIGINT, SIGTERM};
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::time::Duration;

/// For sources that only have to end the wait, since every turn looks at them anyway.
pub(crate) const WAKE: Token = Token(usize::MAX);
const STOP: Token = Token(usize::MAX - 1);

pub(crate) struct EventLoop {
    poll: Poll,
    pub events: Events,
    _signals: UnixStream,
}

impl EventLoop {
    pub(crate) fn new(ring: BorrowedFd<'_>) -> io::Result<Self> {
        let poll = Poll::new()?;
        let (signals, handler) = UnixStream::pair()?;
        for (fd, token) in [(ring.as_raw_fd(), WAKE), (signals.as_raw_fd(), STOP)] {
            poll.registry().register(&mut SourceFd(&fd), token, Interest::READABLE)?;
        }
        for signal in [SIGINT, SIGTERM] {
            signal_hook::low_level::pipe::register(signal, handler.try_clone()?)?;
        }
        Ok(Self { poll, events: Events::with_capacity(128), _signals: signals })
    }

    pub(crate) fn registry(&self) -> &Registry {
        self.poll.registry()
    }

    /// Fills `events`, and returns whether a stop signal is among them.
    pub(crate) fn wait(&mut self, timeout: Option<Duration>) -> io::Result<bool> {
        match self.poll.poll(&mut self.events, timeout) {
            Err(error) if error.kind() != io::ErrorKind::Interrupted => Err(error),
            _ => Ok(self.events.iter().any(|event| event.token() == STOP)),
        }
    }
}
