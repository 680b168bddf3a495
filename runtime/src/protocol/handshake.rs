//! A session's state, and the first and last frames, which change it.

use super::frame::{Frame, FrameKind, violation};
use super::rx_pool::RxPool;
use super::writer::FrameWriter;
use crate::config::{Config, MAX_KEEPALIVE, MIN_KEEPALIVE};
use crate::error::{ErrorKind, Result};
use crate::layout::Header;
use crate::sys::nanos;
use crate::wire::{FIRST_PATH_KIND, MAX_HEADER, MAX_SMALL, PathRequest, VERSION, check_version};

const MAGIC: u64 = u64::from_le_bytes(*b"verbring");

/// A capability: this side can copy from the other's pool, and so takes bodies by reference.
const TAKES_REFERENCES: u64 = 1;
/// A capability: calls may say how long their callers wait.
const TAKES_TIMEOUTS: u64 = 2;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum State {
    Open,
    /// The peer is closing, and takes less and less.
    Draining,
    /// Finishing what is under way.
    Closing,
    /// This side dialled: `Hello` goes out, and an `Accept` or `Reject` is awaited.
    Greeting,
    AwaitingHello,
    /// The application has to accept or reject.
    Incoming,
    /// The last frame is said, and the peer is to hang up.
    Parting,
    Ended,
}

impl State {
    #[inline]
    pub(crate) fn carries_messages(self) -> bool {
        matches!(self, Self::Open | Self::Draining | Self::Closing)
    }
}

/// What each side says of itself in `Hello` and `Accept`.
#[derive(Clone, Copy)]
pub(super) struct Params {
    pub max_message: usize,
    /// In nanoseconds.
    pub keepalive: u64,
    pub max_regions: usize,
    pub max_header: usize,
    /// A side sends only what the other has a bit for, and ignores bits that it does not know.
    capabilities: u64,
}

impl Params {
    pub(super) fn of(config: &Config) -> Self {
        let Config { max_message, max_regions, max_header, .. } = *config;
        let keepalive = nanos(config.keepalive);
        Self { max_message, keepalive, max_regions, max_header, capabilities: 0 }
    }

    #[inline]
    pub(super) fn takes_references(&self) -> bool {
        self.capabilities & TAKES_REFERENCES != 0
    }

    /// What the peer is told of a call's timeout.
    #[inline(always)]
    pub(super) fn timeout_to_tell(&self, timeout: u64) -> u64 {
        if timeout != 0 && self.capabilities & TAKES_TIMEOUTS != 0 { timeout } else { 0 }
    }
}

#[repr(C)]
pub(super) struct Handshake {
    pub state: State,
    /// The lower limits of the two, and the peer's keepalive and capabilities.
    pub agreed: Params,
    /// The header of the peer's `Hello`, `Accept` or `Reject`.
    pub greeting: Box<Header>,
    /// The frame that waits for room on the link. Both are boxed to keep the endpoint compact.
    unsent: Option<Box<(FrameKind, Header)>>,
    /// What came in place of a `Hello`, until the reactor has taken it.
    pub path_request: Option<Box<PathRequest>>,
}

impl Handshake {
    /// `hello` is the header to greet with, if this side dialled.
    pub(super) fn new(own: Params, hello: Option<Header>) -> Self {
        Self {
            state: if hello.is_some() { State::Greeting } else { State::AwaitingHello },
            agreed: own,
            greeting: Box::default(),
            unsent: hello.map(|header| Box::new((FrameKind::Hello, header))),
            path_request: None,
        }
    }

    /// The application's answer to an `Incoming` connection.
    pub(super) fn decide(&mut self, accepts: bool, header: Header) {
        let kind = if accepts { FrameKind::Accept } else { FrameKind::Reject };
        self.unsent = Some(Box::new((kind, header)));
    }

    pub(super) fn send(&mut self, own: Params, rx: &mut RxPool, out: &mut FrameWriter<'_>) {
        let Some(&(kind, header)) = self.unsent.as_deref().filter(|_| self.state != State::Ended)
        else {
            return;
        };
        let words = [
            MAGIC,
            u64::from(VERSION) << 32 | u64::from(VERSION),
            own.max_message as u64,
            own.keepalive,
            own.max_regions as u64,
            TAKES_TIMEOUTS | if out.wire().has_peer_pool() { TAKES_REFERENCES } else { 0 },
            own.max_header as u64,
        ];
        if out.send_with_header(rx, kind, 0, header.view(), &words) {
            self.unsent = None;
            match kind {
                FrameKind::Accept => self.state = State::Open,
                FrameKind::Reject => self.state = State::Parting,
                _ => {}
            }
        }
    }

    /// For a frame that comes while no messages are carried.
    #[cold]
    pub(super) fn on_frame(&mut self, frame: Frame<'_>) -> Result<()> {
        match (self.state, FrameKind::from_number(frame.code)) {
            _ if self.path_request.is_some() => return Err(violation("a frame out of turn")),
            (State::AwaitingHello, None) if frame.code >= FIRST_PATH_KIND => {
                let request = PathRequest { kind: frame.code, id: frame.id, words: frame.words()? };
                self.path_request = Some(Box::new(request));
            }
            (State::AwaitingHello, Some(FrameKind::Hello)) => match self.agree(&frame) {
                Ok(()) => self.state = State::Incoming,
                // The reject carries this side's versions, from which the peer learns why.
                Err(error) if error.kind() == ErrorKind::VersionMismatch => {
                    self.decide(false, Header::default())
                }
                Err(error) => return Err(error),
            },
            (State::Greeting, Some(FrameKind::Accept)) if self.unsent.is_none() => {
                self.agree(&frame)?;
                self.state = State::Open;
            }
            (State::Greeting, Some(FrameKind::Reject)) => {
                self.agree(&frame)?;
                return Err(ErrorKind::Rejected.into());
            }
            (_, Some(FrameKind::Goodbye)) => return Err(ErrorKind::Closed.into()),
            (State::Parting | State::Ended, _) => {}
            _ => return Err(violation("a frame out of turn")),
        }
        Ok(())
    }

    fn agree(&mut self, frame: &Frame<'_>) -> Result<()> {
        let [magic, versions] = frame.words()?;
        if magic != MAGIC {
            return Err(violation("a foreign handshake"));
        }
        check_version("peer", versions as u32, (versions >> 32) as u32)?;
        let [_, _, max_message, keepalive, max_regions, capabilities, max_header] =
            frame.words()?;
        self.agreed = Params {
            max_message: self.agreed.max_message.min(max_message as usize).max(MAX_SMALL),
            keepalive: keepalive.clamp(nanos(MIN_KEEPALIVE), nanos(MAX_KEEPALIVE)),
            max_regions: self.agreed.max_regions.min(max_regions as usize),
            max_header: self.agreed.max_header.min(max_header as usize).max(MAX_HEADER),
            capabilities,
        };
        *self.greeting = frame.header.to_header();
        Ok(())
    }

    /// Returns whether it was said.
    pub(super) fn say_goodbye(&mut self, rx: &mut RxPool, out: &mut FrameWriter<'_>) -> bool {
        let is_said = self.state.carries_messages() && out.send(rx, FrameKind::Goodbye, 0, &[]);
        if is_said {
            out.wire().note_goodbye();
            self.state = State::Parting;
        }
        is_said
    }
}
