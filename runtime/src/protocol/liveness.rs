//! Whether a peer still sends the bodies that it is asked for. This tells within two ticks what
//! `Keepalive` tells after seconds, but it ends nothing: it only decides who gets receive room.

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum State {
    #[default]
    Prompt,
    /// Something was outstanding at the last tick, and nothing has landed since.
    Awaited,
    /// It has to answer a probe.
    Doubted,
    /// Nothing has landed for a whole tick.
    Silent,
}

#[derive(Default)]
pub(super) struct Liveness {
    state: State,
    /// Whether it has been silent during its present wait for room. Silence costs it its place in line, so a
    /// distant peer that was probed again and again would starve.
    was_late: bool,
}

impl Liveness {
    pub(super) fn may_have_room(&self) -> bool {
        matches!(self.state, State::Prompt | State::Awaited)
    }

    pub(super) fn is_silent(&self) -> bool {
        self.state == State::Silent
    }

    /// Something that was asked for has come.
    pub(super) fn on_answer(&mut self) {
        self.was_late |= self.is_silent();
        self.state = State::Prompt;
    }

    pub(super) fn end_wait(&mut self) {
        self.was_late = false;
    }

    /// `wants_last_room` is whether it waits for the room that is kept for peers who are known to be alive.
    pub(super) fn tick(&mut self, is_awaited: bool, wants_last_room: bool) {
        self.state = match self.state {
            State::Prompt if is_awaited => State::Awaited,
            State::Prompt if wants_last_room && !self.was_late => State::Doubted,
            State::Prompt => State::Prompt,
            _ => State::Silent,
        };
    }
}
