//! What went wrong, whether it reached the peer, and what to do about it.

use crate::excess::{Excess, Measure};
use std::fmt::{self, Display};
use std::io;
use std::num::NonZeroU64;

/// The result of anything in this crate that can fail.
pub type Result<T, E = Error> = std::result::Result<T, E>;

macro_rules! error_kinds {
    ($($name:ident = $code:literal, $text:literal;)*) => {
        /// The cause of an [`Error`]. The numbers are part of the ring layout and never change.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        #[repr(u8)]
        pub enum ErrorKind { $(#[doc = $text] $name = $code,)* }

        impl ErrorKind {
            /// The cause and its usual remedy, in one line.
            fn describe(self) -> &'static str {
                match self { $(Self::$name => $text,)* }
            }

            /// A later release may use numbers that this one has no name for.
            pub(crate) fn from_code(code: u8) -> Self {
                match code { $($code => Self::$name,)* _ => Self::System }
            }
        }
    };
}

error_kinds! {
    InvalidInput = 1, "an argument or setting is not valid; check it against the documentation";
    TooLarge = 2, "over a size limit; send less, or raise `max_message` at both ends";
    Exhausted = 3, "no room for now; reap completions, drop buffers and try again";
    RingFull = 4, "the ring has no free slot; reap completions, or raise `ring_depth`";
    TimedOut = 5, "the deadline passed; check the peer, or allow more time";
    Cancelled = 6, "the operation was cancelled";
    Refused = 7, "nobody is listening there; start the server, or check the address";
    Rejected = 8, "the peer's application rejected the connection or the call";
    Unreachable = 9, "the address cannot be reached; check the name, the route and the link";
    AddressInUse = 10, "the address is taken; stop its listener, or choose another";
    Unavailable = 11, "this host lacks the device or library; run `verbring doctor`";
    PermissionDenied = 12, "not permitted for this user; run as the other side's user";
    UnknownConnection = 13, "no such connection: it has ended, or is another client's; connect again";
    Closed = 14, "the connection was closed; connect again";
    PeerLost = 15, "the peer died or stopped answering; connect again";
    Protocol = 16, "the other side broke the protocol; check that it is a verbring program";
    VersionMismatch = 17, "the two sides share no version; upgrade the older one";
    LimitReached = 18, "a limit was reached; close something, or raise `max_connections` or `max_regions`";
    UnknownRegion = 19, "no such region on this connection; ask the peer to expose it again";
    OutOfRange = 20, "the range is outside the region, or an atomic is not 8-byte aligned";
    AccessDenied = 21, "the region was not exposed with that right; ask the peer for it";
    NoQuorum = 22, "too few replicas answered; see each one's completion";
    Detached = 23, "the reactor has stopped; attach again";
    System = 24, "the operating system or device reported an error; see the log";
}

numbered! {
    /// What an error of the data path can say beyond its kind. The numbers are part of the formats.
    #[derive(Default)]
    enum Reason {
        #[default]
        None = 0,
        ReplyFailed = 1,
        Declined = 2,
        NoRoomForReply = 3,
        Draining = 4,
        ReceiveDropped = 5,
        BodyDeclined = 13,
        OfferGone = 14,
        NotPersistent = 15,
        NoRoomToForward = 16,
    }
}

impl Reason {
    /// Whether the peer's application never saw the call.
    pub(crate) fn is_unseen(self) -> bool {
        matches!(self, Self::Draining | Self::ReceiveDropped)
    }

    fn describe(self, kind: ErrorKind) -> [&'static str; 2] {
        let text = match self {
            Self::None => kind.describe(),
            Self::ReplyFailed => return ["the server's reply failed: ", kind.describe()],
            Self::Declined => "the server failed the call; its header may say why",
            Self::NoRoomForReply => {
                "the reply found no room within `grace`; drop received buffers, answer its offer, give the \
                 call a destination, or raise `receive_bytes`"
            }
            Self::NoRoomToForward => {
                "an allocation for a request found no room within `grace`; drop buffers, allocate less, give \
                 it a timeout, or raise `send_bytes`"
            }
            Self::Draining => {
                "the peer is closing and took no more; send it elsewhere, or connect again"
            }
            Self::BodyDeclined => "its receiver declined the body; see the application's log",
            Self::OfferGone => {
                "the offer was answered before, or its sender has given the message up"
            }
            Self::NotPersistent => {
                "the region cannot be persisted; flush it for visibility, or have the peer expose a file"
            }
            Self::ReceiveDropped => {
                "the receiver gave the message up before its application had it; send it again"
            }
        };
        ["", text]
    }
}

impl Measure {
    pub(crate) fn kind(self) -> ErrorKind {
        match self {
            Self::None | Self::Connections | Self::Regions | Self::Listeners => {
                ErrorKind::LimitReached
            }
            Self::Body | Self::Destination | Self::Header => ErrorKind::TooLarge,
            Self::Range => ErrorKind::OutOfRange,
            Self::SendArena | Self::ReplyArena => ErrorKind::Exhausted,
            Self::Slots | Self::SlotsWithRegions => ErrorKind::RingFull,
            Self::Quorum => ErrorKind::NoQuorum,
        }
    }
}

/// Whether a failed operation may have reached the peer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Outcome {
    /// Nothing left this side, so it is safe to retry.
    NotSent,
    /// It may have taken effect, or still may, even after later operations.
    Unknown,
}

/// An error: a kind to match on, an [`Outcome`], and one printable line that names the remedy.
///
/// Errors of the data path allocate nothing.
#[derive(Clone, PartialEq, Eq, thiserror::Error)]
pub struct Error {
    /// Its `Facts`. As fields, the tag of a `Result` would lie in one byte of this word, and whatever
    /// shares a `Result` with an error would be moved in pieces that stall the CPU.
    facts: NonZeroU64,
    detail: Detail,
}

#[derive(Clone, Copy)]
struct Facts {
    kind: ErrorKind,
    outcome: Outcome,
    reason: Reason,
    /// An `Excess`, spread out so that a `Result` stays three words long.
    measure: Measure,
    asked: u32,
}

impl Facts {
    fn pack(self) -> NonZeroU64 {
        let Self { kind, outcome, reason, measure, asked } = self;
        let codes = u32::from_le_bytes([kind as u8, outcome as u8, reason as u8, measure as u8]);
        NonZeroU64::new(u64::from(asked) << 32 | u64::from(codes)).expect("no kind is 0")
    }
}

#[derive(Clone, PartialEq, Eq)]
enum Detail {
    Text(Box<str>),
    Numbers { limit: u32, held: u32 },
}

const _: () = assert!(size_of::<Result<()>>() == 24);

/// With its line, since this is what `main` and `unwrap` print.
impl fmt::Debug for Error {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{:?} ({:?}): {self}", self.kind(), self.outcome())
    }
}

impl Display for Error {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Facts { kind, reason, measure, asked, .. } = self.facts();
        match (&self.detail, measure) {
            (Detail::Text(text), _) => out.write_str(text),
            (_, Measure::None) => {
                reason.describe(kind).into_iter().try_for_each(|it| out.write_str(it))
            }
            (&Detail::Numbers { limit, held }, measure) => {
                Excess { measure, asked, limit, held }.fmt(out)
            }
        }
    }
}

impl Error {
    /// An error whose message is `detail`. Control characters are escaped, since parts of the
    /// text may come from users or peers.
    pub fn new(kind: ErrorKind, detail: impl Display) -> Self {
        let detail = Detail::Text(printable(&detail.to_string()).into());
        Self { detail, ..kind.into() }
    }

    fn facts(&self) -> Facts {
        let [kind, outcome, reason, measure, ..] = self.facts.get().to_le_bytes();
        Facts {
            kind: ErrorKind::from_code(kind),
            outcome: if outcome == Outcome::NotSent as u8 {
                Outcome::NotSent
            } else {
                Outcome::Unknown
            },
            reason: Reason::from_number(reason).unwrap_or_default(),
            measure: Measure::from_number(measure).unwrap_or_default(),
            asked: (self.facts.get() >> 32) as u32,
        }
    }

    /// The cause.
    pub fn kind(&self) -> ErrorKind {
        self.facts().kind
    }

    /// Whether the operation may have reached the peer.
    pub fn outcome(&self) -> Outcome {
        self.facts().outcome
    }

    pub(crate) fn with_outcome(self, outcome: Outcome) -> Self {
        Self { facts: Facts { outcome, ..self.facts() }.pack(), ..self }
    }

    pub(crate) fn reason(&self) -> Reason {
        self.facts().reason
    }

    pub(crate) fn with_reason(self, reason: Reason) -> Self {
        Self { facts: Facts { reason, ..self.facts() }.pack(), ..self }
    }

    /// Puts what was being worked on in front of the message.
    pub(crate) fn about(self, subject: impl Display) -> Self {
        Self::new(self.kind(), format_args!("{subject}: {self}")).with_outcome(self.outcome())
    }

    /// Classifies a failed system call; `doing` reads as in "cannot {doing}".
    pub(crate) fn system(doing: impl Display, cause: impl Into<io::Error>) -> Self {
        let cause: io::Error = cause.into();
        let (kind, remedy) = match cause.raw_os_error().unwrap_or(0) {
            libc::ECONNREFUSED => return ErrorKind::Refused.into(),
            libc::EADDRINUSE => return ErrorKind::AddressInUse.into(),
            libc::ECONNRESET | libc::EPIPE => (ErrorKind::PeerLost, "; connect again"),
            libc::ENETUNREACH | libc::EHOSTUNREACH | libc::ETIMEDOUT | libc::EAFNOSUPPORT => {
                (ErrorKind::Unreachable, "; check the route and the link")
            }
            libc::EADDRNOTAVAIL => (ErrorKind::InvalidInput, "; name an address of this host"),
            libc::EACCES | libc::EPERM => {
                (ErrorKind::PermissionDenied, "; check the user's rights")
            }
            libc::EMFILE | libc::ENFILE => (ErrorKind::LimitReached, "; raise `ulimit -n`"),
            libc::ETOOMANYREFS => (
                ErrorKind::LimitReached,
                "; fds that this user's peers have yet to receive count towards `ulimit -n`: raise it",
            ),
            libc::ENOMEM => (ErrorKind::LimitReached, "; free memory, or choose a smaller pool"),
            _ => (ErrorKind::System, ""),
        };
        Self::new(kind, format_args!("cannot {doing}: {cause}{remedy}"))
    }
}

impl ErrorKind {
    /// Whether a dial that failed so may succeed later, with nothing changed at this end.
    pub(crate) fn may_pass(self) -> bool {
        use ErrorKind::{
            Closed, Exhausted, LimitReached, PeerLost, Refused, TimedOut, Unreachable,
        };
        matches!(
            self,
            Refused | Unreachable | PeerLost | Closed | TimedOut | LimitReached | Exhausted
        )
    }
}

impl From<ErrorKind> for Error {
    fn from(kind: ErrorKind) -> Self {
        let (outcome, detail) = (Outcome::NotSent, Detail::Numbers { limit: 0, held: 0 });
        let facts = Facts { kind, outcome, reason: Reason::None, measure: Measure::None, asked: 0 };
        Self { facts: facts.pack(), detail }
    }
}

impl From<Excess> for Error {
    fn from(Excess { measure, asked, limit, held }: Excess) -> Self {
        let facts = Facts { measure, asked, ..Self::from(measure.kind()).facts() };
        Self { facts: facts.pack(), detail: Detail::Numbers { limit, held } }
    }
}

/// `text` with everything that could steer a terminal spelled out.
pub(crate) fn printable(text: &str) -> String {
    let mut plain = String::with_capacity(text.len());
    for letter in text.chars() {
        let reorders = matches!(letter, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
        if letter.is_control() || reorders {
            plain.extend(letter.escape_default());
        } else {
            plain.push(letter);
        }
    }
    plain
}
