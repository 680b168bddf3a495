//! A tcp link's two halves, with the input choosing where the stream is cut and altered.
//!
//! Until a byte is altered, what comes out is what went in, and only the body that was last
//! handed over can turn to zeros. After that the reader may only fail.

use super::dice::{Dice, NOISE, as_span, inspect};
use crate::error::Result;
use crate::link::data::Link;
use crate::link::tcp::TcpLink;
use crate::memory::{Run, Span};
use crate::wire::{HEAD, Head, MAX_FRAME, MAX_SMALL, PIECE, PeerPool, Sink, Wire, whole_words};
use std::cell::Cell;
use std::collections::VecDeque;
use std::io::{Read, Write};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;

static ZEROS: [u8; PIECE] = [0; PIECE];

/// What is too costly to make for each input.
struct Rig {
    sockets: [[UnixStream; 2]; 2],
    chunk: Vec<u8>,
    landing: Vec<u64>,
}

thread_local! {
    static RIG: Cell<Option<Rig>> = const { Cell::new(None) };
}

struct Sent {
    /// Where in the noise the rest of it starts.
    start: usize,
    len: usize,
    is_abandoned: bool,
}

struct Checker {
    expected: VecDeque<Sent>,
    is_altered: bool,
    landing: Span,
    /// The longest target to give; 0 discards.
    most: usize,
}

/// How many of the first bytes are the same. It halves, since a fuzzer counts each turn of a loop.
fn alike(one: &[u8], other: &[u8]) -> usize {
    let (mut same, mut most) = (0, one.len());
    while same < most {
        let middle = same.midpoint(most) + 1;
        if one[same..middle] == other[same..middle] { same = middle } else { most = middle - 1 }
    }
    same
}

impl Checker {
    fn check(&mut self, bytes: Option<&[u8]>, len: usize) {
        if self.is_altered {
            return;
        }
        let sent = self.expected.front_mut().expect("more came out than went in");
        let expected = &NOISE[sent.start..][..len];
        let is_right = |bytes: &[u8]| {
            bytes == expected
                || (sent.is_abandoned && ZEROS.starts_with(&bytes[alike(bytes, expected)..]))
        };
        assert!(bytes.is_none_or(is_right), "wrong bytes");
        (sent.start, sent.len) = (sent.start + len, sent.len - len);
        if sent.len == 0 {
            self.expected.pop_front();
        }
    }
}

impl Sink for Checker {
    fn frames(&mut self, frames: Run, _: Option<&PeerPool>) -> Result<()> {
        let mut frames = frames.span();
        while frames.len() != 0 {
            let len = frames.load::<u32>(0) as usize;
            assert!((HEAD..=MAX_FRAME).contains(&len) && frames.as_ptr().addr().is_multiple_of(8));
            inspect(frames.cut(HEAD, len - HEAD), |bytes| self.check(Some(bytes), len - HEAD));
            frames = frames.skip(whole_words(len));
        }
        Ok(())
    }

    fn body_target(&mut self, _: Head, left: usize) -> Result<Option<Span>> {
        assert!((1..=PIECE).contains(&left));
        Ok((self.most != 0).then(|| self.landing.take(left.min(self.most))))
    }

    fn body_landed(&mut self, _: Head, len: usize) -> Result<()> {
        match self.most {
            0 => self.check(None, len),
            _ => {
                inspect(self.landing.cut(0, len), |bytes| self.check(Some(bytes), len));
                // So that these bytes cannot pass for a later input's.
                self.landing.write(0, &ZEROS[..len]);
            }
        }
        Ok(())
    }
}

/// The near end, which a link gets a copy of, and the far one.
fn sockets() -> [UnixStream; 2] {
    let (near, far) = UnixStream::pair().expect("sockets can be had");
    for socket in [&near, &far] {
        socket.set_nonblocking(true).unwrap();
    }
    rustix::net::sockopt::set_socket_send_buffer_size(&near, 20_000).unwrap();
    [near, far]
}

fn link(near: &UnixStream) -> TcpLink {
    TcpLink::new(OwnedFd::from(near.try_clone().unwrap()).into(), Default::default(), false)
}

/// Plays one input.
pub fn run(input: &[u8]) {
    let mut rig = RIG.take().unwrap_or_else(|| Rig {
        sockets: [sockets(), sockets()],
        chunk: vec![0; 40_000],
        landing: vec![0; PIECE / 8],
    });
    let [[sender, from], [receiver, into]] = &rig.sockets;
    as_span(&mut rig.landing, |landing| {
        let checker =
            Checker { expected: VecDeque::new(), is_altered: false, landing, most: PIECE };
        play(
            (link(sender), from),
            (link(receiver), into),
            &mut rig.chunk,
            checker,
            &mut Dice(input),
        );
    });
    for mut unread in [from, receiver] {
        while unread.read(&mut rig.chunk).is_ok_and(|len| len != 0) {}
    }
    RIG.set(Some(rig));
}

fn play(
    (mut sender, mut from): (TcpLink, &UnixStream),
    (mut receiver, mut into): (TcpLink, &UnixStream),
    chunk: &mut [u8],
    mut checker: Checker,
    dice: &mut Dice,
) {
    let may_alter = dice.one_in(2);
    // SAFETY: the noise lives for ever, and a link only reads a body.
    let noise = unsafe { Span::new(NOISE.as_ptr().cast_mut(), NOISE.len(), Span::PRIVATE) };
    // How many frames have followed the last body.
    let mut since_body = None;
    while !dice.is_spent() || (!checker.is_altered && !checker.expected.is_empty()) {
        let (is_draining, start) = (dice.is_spent(), usize::from(dice.byte()));
        let sent = |len: usize| Sent { start, len, is_abandoned: false };
        match start % 8 {
            7 => {
                let len = dice.pick(&[MAX_FRAME - HEAD, 4001, 9, 1, 0]);
                let Some(frame) = sender.reserve(whole_words(HEAD + len)).map(Run::span) else {
                    continue;
                };
                frame.store(0, &((HEAD + len) as u64));
                frame.skip(HEAD).copy_from(noise.cut(start, len));
                sender.commit(whole_words(HEAD + len));
                checker.expected.push_back(sent(len));
                since_body = since_body.map(|count| count + 1);
            }
            6 => {
                let len = dice.pick(&[PIECE, 50_003, 2 * MAX_SMALL + 1, 2 * MAX_SMALL, 7]);
                let len = sender.send_body([0, 0], noise.cut(start, len));
                checker.expected.extend((len != 0).then(|| sent(len)));
                since_body = if len == 0 { since_body } else { Some(0) };
            }
            5 => {
                sender.abandon_body();
                let last = since_body.and_then(|count| checker.expected.iter_mut().nth_back(count));
                if let Some(body) = last {
                    body.is_abandoned = true;
                }
            }
            4 => checker.most = dice.pick(&[0, 1001, 20_000, PIECE]),
            _ => {
                sender.flush();
                let most = dice.pick(&[1, 7, HEAD, 17, 4099, 9000, chunk.len()]);
                let len = from.read(&mut chunk[..most]).unwrap_or(0);
                if len == 0 {
                    assert!(!is_draining, "bytes went missing");
                    continue;
                }
                if may_alter && dice.one_in(16) {
                    (chunk[dice.below(len)], checker.is_altered) = (dice.byte(), true);
                }
                into.write_all(&chunk[..len]).expect("the receiver has drained the socket");
                let mut polls = std::iter::repeat_with(|| receiver.receive(&mut checker));
                if polls.find(|poll| *poll != Ok(true)) != Some(Ok(false)) {
                    return assert!(checker.is_altered, "a sound stream was refused");
                }
            }
        }
    }
}
