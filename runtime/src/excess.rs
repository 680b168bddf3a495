//! The numbers of an error that a limit caused, in a form that needs no allocation.

use std::fmt::{self, Display};

numbered! {
    /// What was over its limit. Those that a reactor reports are part of the ring layout.
    #[derive(Default)]
    enum Measure {
        #[default]
        None = 0,
        Body = 1,
        Destination = 2,
        Range = 3,
        Connections = 4,
        Regions = 5,
        Listeners = 6,
        Header = 7,
        /// Its limit, and what is held, are in KiB.
        SendArena = 128,
        Slots = 129,
        Quorum = 130,
        SlotsWithRegions = 131,
        /// As `SendArena`, with the room that is kept for replies.
        ReplyArena = 132,
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Excess {
    pub measure: Measure,
    pub asked: u32,
    pub limit: u32,
    pub held: u32,
}

impl Excess {
    pub(crate) fn new(measure: Measure, asked: usize, limit: usize, held: usize) -> Self {
        let [asked, limit, held] = [asked, limit, held].map(|it| it.try_into().unwrap_or(u32::MAX));
        Self { measure, asked, limit, held }
    }
}

impl Display for Excess {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { measure, asked, limit, held } = *self;
        let or_more = if asked == u32::MAX { " or more" } else { "" };
        match measure {
            Measure::None => Ok(()),
            Measure::Body => write!(
                out,
                "a body of {asked}{or_more} bytes is over the limit of {limit}; send less, or raise \
                 `max_message` at both ends"
            ),
            Measure::Destination => write!(
                out,
                "a body of {asked} bytes does not fit its destination of {limit}; give it a longer one"
            ),
            Measure::Header => write!(
                out,
                "a header of {asked} bytes is over the limit of {limit} that the two ends agreed on; \
                 use the body, or raise `max_header` at both"
            ),
            Measure::Range => write!(
                out,
                "the range ends at byte {asked}{or_more}, and the region has {limit}; stay inside it"
            ),
            Measure::Connections => write!(
                out,
                "all {limit} connections are in use; close one, or raise `max_connections`"
            ),
            Measure::Regions => write!(
                out,
                "all {limit} regions of the connection are exposed; revoke one, or raise \
                 `max_regions` at both ends"
            ),
            Measure::Listeners => write!(out, "all {limit} listeners are in use; cancel one"),
            Measure::SendArena | Measure::ReplyArena => write!(
                out,
                "no room for {asked} bytes now, with {held} of the send arena's {limit} KiB held; \
                 reap completions and drop buffers, wait with `Op::{}`, or raise `send_bytes`",
                if measure == Measure::SendArena { "alloc" } else { "alloc_reply" },
            ),
            Measure::Slots | Measure::SlotsWithRegions => write!(
                out,
                "the ring has no free slot for {asked} more, with {held} taken and a depth of \
                 {limit}; reap completions, {}or raise `ring_depth`",
                if measure == Measure::Slots { "" } else { "revoke regions, " },
            ),
            Measure::Quorum => write!(
                out,
                "{held} of {limit} replicas failed, and {asked} had to answer; see each one's \
                 completion"
            ),
        }
    }
}
