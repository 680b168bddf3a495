//! What a session does with all that one of its paths brings.

use super::frame::{self, Frame, Kind, violation};
use super::path::Stage;
use super::session::{Session, given_up_by_peer};
use crate::error::{ErrorKind, Result};
use crate::memory::{Run, Span};
use crate::wire::{Head, PeerPool, Sink};

/// What an error of a link's costs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Fault {
    Path,
    Session,
}

/// A session, for the length of one poll of one path.
pub(crate) struct Arrivals<'a> {
    session: &'a mut Session,
    path: usize,
    /// Takes the protocol's frames, once each and in order.
    protocol: &'a mut dyn Sink,
    pub fault: Fault,
}

impl<'a> Arrivals<'a> {
    pub(crate) fn new(session: &'a mut Session, path: usize, protocol: &'a mut dyn Sink) -> Self {
        Self { session, path, protocol, fault: Fault::Path }
    }

    /// Garbage costs the session only if it comes from a path that has proved itself.
    fn judge<T>(&mut self, work: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        if !self.session.paths[self.path].is_live() {
            return Err(ErrorKind::PeerLost.into());
        }
        work(self).inspect_err(|_| {
            if self.session.is_up(self.path) {
                self.fault = Fault::Session;
            }
        })
    }

    fn on_frames(&mut self, mut frames: Span) -> Result<()> {
        self.session.hear_from_link(self.path);
        while frames.len() != 0 && self.session.paths[self.path].is_live() {
            let first = frame::measure(frames).ok_or_else(|| violation("an impossible length"))?;
            let len = match first {
                (len, true) => self.on_protocol(frames, len)?,
                (len, false) => self.on_frame(&Frame::parse(frames.take(len))?).map(|()| len)?,
            };
            frames = frames.skip(len);
        }
        Ok(())
    }

    /// Takes the protocol's frames at the start, of which the first has `len` bytes. Returns how
    /// many bytes that was.
    fn on_protocol(&mut self, frames: Span, mut len: usize) -> Result<usize> {
        let Session { paths, delivered, .. } = &mut *self.session;
        let path = &mut paths[self.path];
        let position = path.position.ok_or_else(|| violation("a frame out of turn"))?;
        let is_new = position == *delivered;
        while is_new && let Some((next, true)) = frame::measure(frames.skip(len)) {
            len += next;
        }
        path.position = Some(position + len as u64);
        path.counters.bytes_received += len as u64;
        if is_new {
            *delivered += len as u64;
            self.protocol.frames(frames.take(len).into(), None)?;
        } else if position + len as u64 > *delivered {
            return Err(violation("a frame that changed when it was sent again"));
        }
        Ok(len)
    }

    fn on_frame(&mut self, frame: &Frame) -> Result<()> {
        let session = &mut *self.session;
        let path = &mut session.paths[self.path];
        if path.stage == Stage::Joining {
            path.handshake.on_frame(&mut session.ticket, frame)?;
            path.stage = Stage::Up;
            return Ok(());
        }
        match frame.kind {
            Kind::Resume if frame.id <= session.delivered => {
                (path.position, session.ack_sent) = (Some(frame.id), None)
            }
            Kind::Ack => session.window.acknowledge(frame.id)?,
            Kind::Ping | Kind::Pong => {
                session.window.acknowledge(frame.id)?;
                [path.counters.send_rate] = frame.words()?;
                path.owed = path.owed.or((frame.kind == Kind::Ping).then_some(Kind::Pong));
            }
            Kind::Lost => {
                let lost = session.paths.get_mut(frame.id as u32 as usize);
                if let Some(lost) = lost.filter(|lost| lost.attempt == (frame.id >> 32) as u32) {
                    lost.give_up(given_up_by_peer());
                    lost.untold = None;
                }
            }
            Kind::Bye => {
                session.has_peer_left = true;
                path.give_up(ErrorKind::PeerLost.into());
                path.untold = None;
            }
            Kind::Get => path.responder.on_get(frame)?,
            Kind::Data => {
                path.requester.target(frame.body.len())?.copy_from(frame.body);
                self.land(frame.body.len());
            }
            Kind::Key => path.requester.on_key(frame)?,
            _ => return Err(violation("a frame out of turn")),
        }
        Ok(())
    }

    fn land(&mut self, len: usize) {
        let session = &mut *self.session;
        let path = &mut session.paths[self.path];
        path.requester.on_copied(len, &mut session.reads, || session.clock.now());
        path.has_heard = true;
        path.counters.bytes_received += len as u64;
        session.fragment_bytes += len as u64;
    }
}

impl Sink for Arrivals<'_> {
    fn frames(&mut self, frames: Run, _: Option<&PeerPool>) -> Result<()> {
        let frames = frames.span();
        self.judge(|this| this.on_frames(frames))
    }

    fn body_target(&mut self, head: Head, left: usize) -> Result<Option<Span>> {
        self.judge(|this| match frame::kind_of(head) {
            Some(Kind::Data) => this.session.paths[this.path].requester.target(left).map(Some),
            _ => Err(violation("an oversized frame")),
        })
    }

    fn body_landed(&mut self, _: Head, len: usize) -> Result<()> {
        self.land(len);
        Ok(())
    }
}
