//! Answering the `Get`s of one path, in the order that they came.

use super::frame::{self, Frame, Kind, violation};
use super::offers::Offers;
use super::requester::MAX_GETS;
use crate::error::{Error, ErrorKind, Result};
use crate::memory::Span;
use crate::wire::{PIECE, Progress, Remote, Wire};
use std::collections::VecDeque;
use zerocopy::transmute;

#[derive(Clone, Copy)]
struct Get {
    /// What is left to send.
    from: Remote,
    /// Where to write that; of length 0 if it goes in frames.
    into: Remote,
}

pub(super) struct Responder {
    path: usize,
    gets: VecDeque<Get>,
    /// The offer whose bytes the link was last given to send, and may still be reading. This holds it.
    last_sent: Option<u32>,
}

impl Responder {
    pub(super) const HEAP: usize = MAX_GETS * size_of::<Get>();

    pub(super) fn new(path: usize) -> Self {
        Self { path, gets: VecDeque::with_capacity(MAX_GETS), last_sent: None }
    }

    pub(super) fn on_get(&mut self, frame: &Frame) -> Result<()> {
        let [from, into]: [Remote; 2] = transmute!(frame.words::<4>()?);
        let is_possible =
            (1..=PIECE as u32).contains(&from.len) && [0, from.len].contains(&into.len);
        if self.gets.len() == MAX_GETS || !is_possible {
            return Err(violation("too many or too large gets"));
        }
        self.gets.push_back(Get { from, into });
        Ok(())
    }

    /// Its holds have gone with the link.
    pub(super) fn clear(&mut self) {
        self.gets.clear();
        self.last_sent = None;
    }

    /// Returns the bytes sent, which are a [`PIECE`] or more if it is worth calling again. An error
    /// costs only the path.
    pub(super) fn serve(&mut self, link: &mut dyn Wire, offers: &mut Offers) -> Result<usize> {
        // The peer has let go of it, so either it has all these bytes or it no longer reads this path.
        if let Some(key) = self.last_sent.take_if(|key| offers.is_withdrawn(*key)) {
            link.abandon_body();
            offers.unhold(key, self.path);
        }
        let mut total = 0;
        while let Some(&Get { from, into }) = self.gets.front().filter(|_| total < PIECE) {
            if from.len == 0 {
                if !frame::send(link, Kind::Written, 0, &[]) {
                    break;
                }
                self.gets.pop_front();
                continue;
            }
            let bytes = offers.get(from).ok_or_else(|| {
                let detail = "the peer asked for bytes that are gone; it is dialled again";
                Error::new(ErrorKind::PeerLost, detail)
            })?;
            let writes = into.len != 0 && link.can_write_from(bytes.memory());
            let sent = match writes {
                true => self.write(link, offers, (from.key, bytes), into)?,
                false => self.send(link, offers, (from.key, bytes)),
            };
            if sent == 0 {
                break;
            }
            total += sent;
            let into = if writes { into.skip(sent) } else { Remote::default() };
            self.gets[0] = Get { from: from.skip(sent), into };
            if sent == bytes.len() && !writes {
                self.gets.pop_front();
            }
        }
        Ok(total)
    }

    fn write(
        &self,
        link: &mut dyn Wire,
        offers: &mut Offers,
        (key, bytes): (u32, Span),
        into: Remote,
    ) -> Result<usize> {
        let bytes = bytes.take(link.max_piece());
        match link.write(bytes, into.take(bytes.len()), key.into())? {
            Progress::Full => return Ok(0),
            Progress::Pending => offers.hold(key, self.path),
            Progress::Done => {}
        }
        Ok(bytes.len())
    }

    fn send(
        &mut self,
        link: &mut dyn Wire,
        offers: &mut Offers,
        (key, bytes): (u32, Span),
    ) -> usize {
        let head = frame::head(Kind::Data, 0);
        // A region is not lent, since its owner may be changing it.
        let lent = (!bytes.is_contended()).then(|| link.lend_body(head, bytes, key.into()));
        let sent = lent.flatten().unwrap_or_else(|| link.send_body(head, bytes));
        if sent != 0 {
            offers.hold(key, self.path);
            if lent.flatten().is_none() {
                self.last_sent.replace(key).inspect(|&last| offers.unhold(last, self.path));
            }
        }
        sent
    }
}
