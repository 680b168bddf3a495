//! A node's ring, held to one timely completion for each submission.

use super::Report;
use super::load::Work;
use crate::support::{Bytes, PATIENCE};
use std::collections::BTreeMap;
use std::fmt::Display;
use std::time::{Duration, Instant};
use verbring::{Buf, Buffers, Completion, ErrorKind, Event, Op, Part, Request, Ring};

/// What a buffer is overwritten with as soon as it is back.
pub const POISON: u8 = 0xee;

/// A broken promise, as an exit status.
#[derive(Clone, Copy, Debug)]
pub enum Breach {
    WrongBytes = 10,
    DoubledCompletion,
    Hang,
    Leak,
}

impl Breach {
    pub fn exit(self, detail: impl Display) -> ! {
        eprintln!("{self:?}: {detail}");
        std::process::exit(self as i32)
    }
}

pub fn verify(expected: Bytes, found: &[u8], what: impl std::fmt::Debug) {
    if expected.to_vec() != found {
        Breach::WrongBytes.exit(format_args!("{} bytes of {what:?}", found.len()));
    }
}

#[derive(Clone, Copy, Debug)]
pub enum Purpose {
    Serve,
    /// An expose or revoke, after which the request is answered.
    Answer(Request),
    /// A call to another node, whose reply answers the request.
    PassBack(Request),
    Load(usize, Work),
}

pub struct Books {
    pub ring: Ring,
    pub report: Report,
    /// Each with the `awake` time by which it counts as hung.
    open: BTreeMap<u64, (Purpose, Duration)>,
    last_ticket: u64,
    /// For how long the process has run, not counting the times that it was frozen.
    awake: Duration,
    last_look: Instant,
}

impl Books {
    pub fn new(ring: Ring) -> Self {
        let (report, open, awake) = Default::default();
        Self { ring, report, open, last_ticket: 0, awake, last_look: Instant::now() }
    }

    /// `within` is how soon it has to complete, if it has to. `None` if the ring refuses it.
    pub fn submit(
        &mut self,
        op: Op<'_>,
        purpose: Purpose,
        within: Option<Duration>,
    ) -> Option<u64> {
        self.last_ticket += 1;
        self.ring.submit(op.user_data(self.last_ticket)).ok()?;
        let due = within.map_or(Duration::MAX, |within| self.awake + within + PATIENCE / 3);
        self.open.insert(self.last_ticket, (purpose, due));
        Some(self.last_ticket)
    }

    pub fn is_open(&self, ticket: Option<u64>) -> bool {
        ticket.is_some_and(|ticket| self.open.contains_key(&ticket))
    }

    /// `None` while the pool is exhausted.
    pub fn buf(&self, bytes: Bytes) -> Option<Buf> {
        let mut buf = self.ring.pool().alloc(bytes.len).ok()?;
        bytes.fill(&mut buf);
        Some(buf)
    }

    pub fn reap(&mut self) -> Option<(Purpose, Completion)> {
        let mut completion = self.ring.complete()?;
        let Some(&(purpose, _)) = self.open.get(&completion.user_data) else {
            Breach::DoubledCompletion.exit(format_args!("{completion:?}"));
        };
        if !completion.more {
            self.open.remove(&completion.user_data);
        }
        self.report.completions += 1;
        match &completion.result {
            Ok(Event::Disconnected(why)) if why.kind() == ErrorKind::Closed => {
                self.report.closed += 1
            }
            Ok(Event::Disconnected(why)) => {
                assert_ne!(why.kind(), ErrorKind::Protocol, "{why}");
                self.report.lost += 1;
                self.report.last_loss = why.to_string();
            }
            _ => {}
        }
        if let Buffers::One(Part::Buf(buf)) = &mut completion.sent {
            buf.fill(POISON);
        }
        Some((purpose, completion))
    }

    pub fn look_for_hangs(&mut self) {
        let now = Instant::now();
        self.awake += (now - std::mem::replace(&mut self.last_look, now)).min(4 * super::GLANCE);
        if let Some((purpose, _)) = self.open.values().find(|(_, due)| *due < self.awake) {
            Breach::Hang.exit(format_args!("{purpose:?} is long past its deadline"));
        }
    }
}
