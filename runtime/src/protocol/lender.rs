//! Answering a peer that has run out of credit.

use super::ConnIndex;
use super::frame::FrameKind;
use super::state::ClientState;
use super::writer::FrameWriter;

#[derive(Default)]
pub(super) struct Lender {
    /// How many more credits the peer has asked for.
    wanted: u32,
    /// Whether it has been told that there are none, and may use its lanes.
    has_said_no: bool,
}

impl Lender {
    pub(super) fn is_asked(&self) -> bool {
        self.wanted != 0
    }

    pub(super) fn is_refusing(&self) -> bool {
        self.is_asked() && self.has_said_no
    }

    pub(super) fn on_request(&mut self, state: &ClientState, conn: ConnIndex, backlog: u64) {
        // At least doubling, so that a growing load asks only a few times.
        let least = if backlog == 0 { 0 } else { state.rx.window(conn) };
        self.wanted = backlog.clamp(least.into(), u16::MAX.into()) as u32;
        self.has_said_no = false;
    }

    /// Sends the credits that are due. While `is_backed_up`, more would only pile up behind an
    /// application that is not receiving.
    pub(super) fn send(
        &mut self,
        state: &mut ClientState,
        out: &mut FrameWriter<'_>,
        conn: ConnIndex,
        is_backed_up: bool,
    ) {
        let rx = &mut state.rx;
        if self.is_asked() && rx.lend(conn, if is_backed_up { 0 } else { self.wanted }) {
            state.schedule.to_lend.push(conn);
        }
        let credits = *rx.credits(conn);
        if (self.is_asked() && credits.to_return != 0) || rx.credits_are_due(conn) {
            if out.send(rx, FrameKind::Ping, 0, &[]) {
                self.wanted = 0;
            }
        } else if credits.granted != 0 {
            // They have left with another frame, and the peer asks again if they are too few.
            self.wanted = 0;
        } else if self.is_asked() && !self.has_said_no && !is_backed_up {
            self.has_said_no = out.send(rx, FrameKind::NoCredit, 0, &[]);
        }
    }
}
