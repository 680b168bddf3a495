//! Answering the `Get`s of one path, in the order that they came: with a key, or else with the bytes.

use super::frame::{self, Frame, Kind, violation};
use super::offers::{Offers, index};
use super::requester::MAX_GETS;
use crate::error::{Error, ErrorKind, Result};
use crate::memory::Span;
use crate::wire::{Access, HEAD, PIECE, Progress, Remote, Wire};
use std::collections::VecDeque;
use zerocopy::transmute;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Answer {
    /// The peer can read, and the link has yet to be asked for a window.
    Undecided,
    Key,
    Data,
}

#[derive(Clone, Copy)]
struct Get {
    /// What is left to send.
    from: Remote,
    answer: Answer,
}

/// Each window, lent body and `last_sent` holds its offer.
pub(super) struct Responder {
    path: usize,
    gets: VecDeque<Get>,
    /// For each offer, how this path's link has opened all of it; of length 0 if it has not.
    windows: Box<[Remote]>,
    /// The offers whose windows are to be closed.
    closing: Vec<u32>,
    /// The offer whose bytes the link was last given to send, and may still be reading.
    last_sent: Option<u32>,
    /// The bytes of the protocol's frames that have gone before the gets, less those served since.
    overtaken: usize,
}

/// For a path that the peer has given up, and whose last `Get`s come late.
fn gone() -> Error {
    Error::new(ErrorKind::PeerLost, "the peer asked for bytes that are gone; it is dialled again")
}

impl Responder {
    pub(super) const HEAP: usize = MAX_GETS * size_of::<Get>();
    pub(super) const BYTES_AN_OFFER: usize = size_of::<Remote>() + size_of::<u32>();

    pub(super) fn new(path: usize, offers: usize) -> Self {
        Self {
            path,
            gets: VecDeque::with_capacity(MAX_GETS),
            windows: vec![Remote::default(); offers].into(),
            closing: Vec::with_capacity(offers),
            last_sent: None,
            overtaken: 0,
        }
    }

    pub(super) fn on_get(&mut self, frame: &Frame) -> Result<()> {
        let from: Remote = transmute!(frame.words::<2>()?);
        if self.gets.len() == MAX_GETS || !(1..=PIECE as u32).contains(&from.len) {
            return Err(violation("too many or too large gets"));
        }
        let answer = if frame.id == 0 { Answer::Data } else { Answer::Undecided };
        self.gets.push_back(Get { from, answer });
        Ok(())
    }

    /// The peer has let go of an offer.
    pub(super) fn on_withdrawn(&mut self, key: u32) {
        if self.windows[index(key)].len != 0 {
            self.closing.push(key);
        }
    }

    /// Its holds have gone with the link.
    pub(super) fn clear(&mut self) {
        self.gets.clear();
        self.windows.fill(Remote::default());
        self.closing.clear();
        (self.last_sent, self.overtaken) = (None, 0);
    }

    /// Whether the protocol's frames have to wait. They go first, but on a full link they would take all
    /// the room that comes, so once they are a piece ahead they go byte for byte with the slices.
    pub(super) fn has_turn(&self) -> bool {
        self.overtaken >= PIECE
    }

    /// Lets go of the offers that are withdrawn, and opens those that are to be read. An error costs
    /// only the path.
    pub(super) fn tend_windows(&mut self, link: &mut dyn Wire, offers: &mut Offers) -> Result<()> {
        for key in self.closing.drain(..) {
            let window = std::mem::take(&mut self.windows[index(key)]);
            if link.withdraw(window, key.into()) == Progress::Done {
                offers.unhold(key, self.path);
            }
        }
        // Either the peer has all these bytes, or it no longer reads this path.
        if let Some(key) = self.last_sent.take_if(|key| offers.is_withdrawn(*key)) {
            link.abandon_body();
            offers.unhold(key, self.path);
        }
        // A link that cannot bind a window just now has no room either, and is asked again.
        let has_room = |link: &mut dyn Wire| link.reserve(HEAD + size_of::<Remote>()).is_some();
        for Get { from, answer } in self.gets.iter_mut().filter(|it| it.answer == Answer::Undecided)
        {
            let whole = offers.whole(from.key).ok_or_else(gone)?;
            let window = &mut self.windows[index(from.key)];
            if window.len == 0 && has_room(link) {
                let opened = open(link, from.key, whole);
                *window = opened.inspect(|_| offers.hold(from.key, self.path)).unwrap_or_default();
            }
            *answer = match window.len {
                0 if has_room(link) => Answer::Data,
                0 => break,
                _ => Answer::Key,
            };
        }
        Ok(())
    }

    /// Follows `framed` bytes of the protocol's. Returns the bytes that it sent or gave a key to, and
    /// whether the path is worth another turn at once. An error costs only the path.
    pub(super) fn serve(
        &mut self,
        link: &mut dyn Wire,
        offers: &mut Offers,
        framed: usize,
    ) -> Result<(usize, bool)> {
        let (mut total, mut copied, had_turn) = (0, 0, self.has_turn());
        while let Some(&Get { from, answer }) = self.gets.front().filter(|_| copied < PIECE) {
            let whole = offers.whole(from.key);
            let bytes = whole.and_then(|it| it.get(from.address as usize, from.len as usize));
            let bytes = bytes.ok_or_else(gone)?;
            let sent = match answer {
                Answer::Undecided => 0,
                Answer::Key => {
                    let window = self.windows[index(from.key)].skip(from.address as usize);
                    let words: [u64; 2] = transmute!(window.take(bytes.len()));
                    if frame::send(link, Kind::Key, 0, &words) { bytes.len() } else { 0 }
                }
                Answer::Data => self.send(link, offers, (from.key, bytes)),
            };
            if sent == 0 {
                break;
            }
            (total, copied) =
                (total + sent, copied + if answer == Answer::Data { sent } else { 0 });
            self.gets[0].from = from.skip(sent);
            self.gets.pop_front_if(|get| get.from.len == 0);
        }
        self.overtaken =
            if self.gets.is_empty() { 0 } else { (self.overtaken + framed).saturating_sub(total) };
        Ok((total, copied >= PIECE || (had_turn && !self.has_turn())))
    }

    fn send(
        &mut self,
        link: &mut dyn Wire,
        offers: &mut Offers,
        (key, bytes): (u32, Span),
    ) -> usize {
        let head = frame::head(Kind::Data, 0);
        // A region is not lent, since its owner may be changing it.
        let lent = (!super::offers::is_region(key))
            .then(|| link.lend_body(head, bytes, key.into()))
            .flatten();
        let sent = lent.unwrap_or_else(|| link.send_body(head, bytes));
        if sent != 0 {
            offers.hold(key, self.path);
            if lent.is_none()
                && let Some(last) = self.last_sent.replace(key)
            {
                offers.unhold(last, self.path);
            }
        }
        sent
    }
}

/// A region that finds no window asks for more, and is copied meanwhile.
fn open(link: &mut dyn Wire, key: u32, bytes: Span) -> Option<Remote> {
    let access = Access { read: true, write: false };
    if !super::offers::is_region(key) {
        return link.offer(bytes, access);
    }
    let window = link.offer_region(bytes, access);
    window.is_none().then(|| link.will_offer_region());
    window
}
