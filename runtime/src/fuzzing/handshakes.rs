//! The three handshakes: the sockets' greeting, rdma_cm's private data, and the first frames.
//! Each input alters a good one, so that the checks behind the magic are reached.

use super::dice::{Dice, as_span};
use super::frames::pipe::{End, Pipe, Style};
use super::frames::side::Side;
use crate::config::MAX_KEEPALIVE;
use crate::layout::Header;
use crate::link::{socket, verbs};
use crate::protocol::{FrameWriter, State};
use crate::sys::nanos;
use crate::wire::{HEAD, MAX_FRAME, MAX_SMALL, Sink};

const MAGIC: u64 = u64::from_le_bytes(*b"verbring");

/// Plays one input.
pub fn run(input: &[u8]) {
    let dice = &mut Dice(input);
    // One at a time, so that a change to one's choices does not shift the others'.
    [socket_greeting, private_data, first_frames][dice.below(3)](dice);
}

fn alter(bytes: &mut [u8], dice: &mut Dice) {
    for _ in 0..dice.below(4) {
        bytes[dice.below(bytes.len())] = dice.byte();
    }
}

fn socket_greeting(dice: &mut Dice) {
    let mut bytes = *b"verbring\x02\x02\0\0user";
    alter(&mut bytes, dice);
    let is_good =
        bytes.starts_with(b"verbring") && bytes[8] <= 2 && bytes[9] >= 2 && bytes[10] == 0;
    let user = u32::from_le_bytes(*bytes.last_chunk().unwrap());
    let kinds =
        [socket::ActsFor::HostUser, socket::ActsFor::Itself, socket::ActsFor::NamespaceUser];
    let acts_for = kinds[usize::from(bytes[11].min(2))](user);
    assert_eq!(socket::Greeting(bytes).parse().ok(), is_good.then_some(acts_for));
}

fn private_data(dice: &mut Dice) {
    let good = verbs::greeting::Greeting { max_transfer: 1 << 20, ..Default::default() };
    let mut data = good.encode();
    alter(&mut data, dice);
    data.resize(dice.pick(&[0, 5, data.len() - 1, 196, 56, data.len()]), 0);
    assert!(!verbs::greeting::decode_refusal(&data).to_string().is_empty());
    if let Ok(greeting) = verbs::greeting::Greeting::decode(&data) {
        assert!(data.starts_with(b"vrbv") && greeting.max_transfer as usize >= MAX_FRAME);
        assert_eq!(verbs::greeting::Greeting::decode(&greeting.encode()), Ok(greeting));
    }
}

/// A session opens only after good terms and the application's word, within its own limits; and
/// whatever the terms, silence ends it.
fn first_frames(dice: &mut Dice) {
    let me = dice.below(2);
    let mut side = Side::new(me, dice);
    let (mut own, peer) = (Pipe::new(Style::Stream, 100), Pipe::default());
    let (own_limit, mut is_welcome, mut has_heard_magic) =
        (side.endpoint.max_message(), me == 0, false);
    for _ in 0..8 {
        let outcome = match dice.below(4) {
            0 => side
                .endpoint
                .advance(&mut side.state, &mut FrameWriter::new(&mut End(&mut own, &peer), 0)),
            1 if side.endpoint.state() == State::Incoming => {
                is_welcome = !dice.one_in(4);
                side.endpoint.decide(is_welcome, Header::default());
                Ok(())
            }
            _ => {
                let mut words = first_frame(dice, if me == 0 { 2 } else { 1 });
                has_heard_magic |= words.contains(&MAGIC);
                as_span(&mut words, |all| side.sink().frames(all.into(), None))
            }
        };
        assert!(side.endpoint.state() != State::Open || (is_welcome && has_heard_magic));
        assert!((MAX_SMALL..=own_limit).contains(&side.endpoint.max_message()));
        if outcome.is_err() {
            return;
        }
    }
    let mut ticks =
        (0..6).map(|_| side.endpoint.tick(&mut side.state, nanos(MAX_KEEPALIVE) / 2, false));
    assert!(ticks.any(|tick| tick.is_err()), "a silent peer is kept for ever");
}

fn first_frame(dice: &mut Dice, expected: u64) -> Vec<u64> {
    let kind = if dice.one_in(4) { dice.below(40) as u64 } else { expected };
    let header_len: u64 = dice.pick(&[65, 64, 7, 0]);
    let mut words = vec![0; 2 + header_len.div_ceil(8) as usize];
    words[0] = kind << 32 | header_len << 40 | 1 << 51;
    words.extend([MAGIC, 2 | 2 << 32, 1 << 24, 4_000_000_000, 64, 0, 0]);
    for _ in 0..dice.below(3) {
        let place = dice.below(words.len());
        words[place] = dice.word(&[1 | 1 << 32, u64::MAX << 32, u64::MAX, 0]);
    }
    let len = 8 * words.len() - if dice.one_in(4) { dice.below(64) } else { 8 };
    let len = len.max(HEAD);
    words[0] = words[0] & !0xffff_ffff | len as u64;
    words.truncate(len.div_ceil(8));
    words
}
