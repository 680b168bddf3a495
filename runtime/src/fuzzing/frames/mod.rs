//! Two real sessions talk, while the input chooses the operations, the order of all events, the
//! passing of time, and which frames are forged, altered, repeated or lost.
//!
//! Whatever the peer sends: no panic, one completion each, no late byte, and nothing leaked. Until
//! the first lie, also: right bytes, right order, no protocol error, and everything finishes.

mod application;
pub(super) mod pipe;
pub(super) mod side;

use super::dice::{Dice, NOISE, as_span};
use crate::error::{ErrorKind, Result};
use crate::layout::{Header, Opcode};
use crate::protocol::{OpIndex, State};
use crate::wire::{HEAD, MAX_FRAME, PeerPool, Sink};
use application::{SLOTS, Truth};
use pipe::{End, Item, Pipe, Style};
use side::Side;

struct Pair {
    sides: [Side; 2],
    pipes: [Pipe; 2],
    truth: Truth,
    /// Numbers that have crossed the link, for forgeries to name.
    seen: Vec<u64>,
}

/// Plays one input.
pub fn run(input: &[u8]) {
    let dice = &mut Dice(input);
    let mut pair = Pair::connect(dice);
    // A lie soon ends the session, so the input says how rare they are.
    let lie_odds = dice.pick(&[1, 4, 16, 0, 0]);
    while !dice.is_spent() {
        let roll = usize::from(dice.byte());
        let me = roll % 2;
        match roll / 2 {
            0..=35 => pair.submit(me, dice),
            36..=39 => (0..dice.below(SLOTS)).for_each(|_| pair.submit(me, &mut Dice(dice.0))),
            40..=57 => _ = pair.serve(me),
            58..=75 => _ = pair.carry(me, dice.pick(&[1, 5000, usize::MAX, usize::MAX])),
            76..=83 => _ = pair.work(me),
            84..=97 => _ = pair.round(),
            98..=103 => pair.on(me, |side, _| side.give_up(dice.below(SLOTS / 4) as OpIndex)),
            104..=111 => {
                let side = &mut pair.sides[me];
                if let Some(page) = dice.take(&mut side.application.slots.buffers) {
                    side.release(page);
                }
            }
            112..=113 => pair.sides[me].toggle_receive(),
            114..=116 => pair.tick(me, dice.pick(&[1_100_000_000, 250_000_000, 1])),
            117 if dice.one_in(8) => pair.on(me, |side, _| {
                side.endpoint.close();
                side.state.schedule.due.push(0);
                Ok(())
            }),
            118 if dice.one_in(8) => pair.on(me, |_, _| Err(ErrorKind::PeerLost.into())),
            119.. if lie_odds != 0 && dice.one_in(lie_odds) => pair.lie(me, dice),
            _ => {}
        }
        pair.sides[me].reap(&mut pair.truth);
    }
    pair.heal();
    for me in [0, 1] {
        pair.on(me, |_, _| Err(ErrorKind::Closed.into()));
        pair.work(me);
    }
    pair.sides.into_iter().for_each(|side| side.audit(&mut pair.truth));
}

impl Pair {
    fn connect(dice: &mut Dice) -> Self {
        let style = dice.pick(&[Style::Nic, Style::Shared, Style::Stream]);
        let pipes = [(); 2].map(|()| Pipe::new(style, dice.pick(&[1, 3, 100])));
        let sides = [0, 1].map(|side| Side::new(side, dice));
        let mut pair = Self { sides, pipes, truth: Truth::default(), seen: Vec::new() };
        while pair.round() {}
        pair.sides[1].endpoint.decide(true, Header::default());
        pair.sides[1].state.schedule.due.push(0);
        while pair.round() {}
        for side in &mut pair.sides {
            assert_eq!(side.endpoint.state(), State::Open);
            side.endpoint.start_delivering();
            side.toggle_receive();
        }
        pair
    }

    /// Does something to a session that has not ended, and ends it on an error.
    fn on(&mut self, me: usize, work: impl FnOnce(&mut Side, &mut End) -> Result<()>) {
        let [own, peer] = self.pipes.get_disjoint_mut([me, 1 - me]).expect("there are two");
        let side = &mut self.sides[me];
        if !side.has_ended()
            && let Err(error) = work(side, &mut End(own, peer))
        {
            let is_natural = matches!(error.kind(), ErrorKind::Closed | ErrorKind::PeerLost);
            assert!(is_natural || self.truth.has_lied, "between honest peers: {error}");
            side.endpoint.end(&mut side.state, error.kind(), false);
        }
    }

    fn submit(&mut self, me: usize, dice: &mut Dice) {
        let side = &mut self.sides[me];
        if !side.has_ended()
            && let Some((entry, header)) = side.application.plan(dice, &mut self.truth)
        {
            let mut id = None;
            self.on(me, |side, wire| side.submit(entry, &header, wire).map(|its| id = Some(its)));
            self.seen.extend(id);
        }
    }

    fn serve(&mut self, me: usize) -> bool {
        let [own, peer] = self.pipes.get_disjoint_mut([me, 1 - me]).expect("there are two");
        self.sides[me].serve(&mut End(own, peer)).unwrap_or_else(|error| {
            self.on(me, |_, _| Err(error));
            true
        })
    }

    fn peer_pool(&self, me: usize) -> Option<PeerPool> {
        self.pipes[1 - me].lend_pool(self.sides[1 - me].pool())
    }

    /// Brings a side the next of what its peer has sent; returns whether there was any.
    fn carry(&mut self, me: usize, most: usize) -> bool {
        let peer = self.peer_pool(me);
        let mut pipe = std::mem::take(&mut self.pipes[1 - me]);
        let has_news = !self.sides[me].has_ended() && (pipe.is_closed || !pipe.items.is_empty());
        if let Some(Item::Frame(words)) = pipe.items.front().filter(|_| has_news) {
            self.seen.extend(words.iter().skip(1).take(6).filter(|&&word| word > 255));
        }
        self.on(me, |side, _| {
            if pipe.is_closed && pipe.items.is_empty() {
                return Err(ErrorKind::PeerLost.into());
            }
            pipe.deliver(&mut side.sink(), peer.as_ref(), most)?;
            if has_news && side.endpoint.needs_advance(&mut side.state) {
                side.state.schedule.due.push(0);
            }
            Ok(())
        });
        if has_news && std::mem::take(&mut pipe.was_refused) {
            self.sides[1 - me].state.schedule.due.push(0);
        }
        self.pipes[1 - me] = pipe;
        has_news
    }

    /// Lets a side's NIC finish something, or let go of an ended session.
    fn work(&mut self, me: usize) -> bool {
        let (side, pipe) = (&mut self.sides[me], &mut self.pipes[me]);
        let mut has_worked = side.has_ended() && !pipe.is_closed;
        if has_worked {
            pipe.close();
            side.endpoint.end(&mut side.state, ErrorKind::PeerLost, true);
        }
        self.on(me, |side, wire| {
            let Some(tag) = wire.work() else { return Ok(()) };
            has_worked = true;
            side.state.schedule.due.push(0);
            side.endpoint.on_finished(&mut side.state, tag?)
        });
        has_worked
    }

    fn tick(&mut self, me: usize, elapsed: u64) {
        self.on(me, |side, _| {
            side.state.tick(elapsed);
            side.endpoint.watch(&mut side.state, elapsed);
            let is_parting = side.endpoint.state() == State::Parting;
            match side.endpoint.tick(&mut side.state, elapsed, false) {
                Ok(true) => side.state.schedule.due.push(0),
                Ok(false) => {}
                // The input can keep an honest peer from hanging up for longer than that is awaited.
                Err(error) if is_parting && error.kind() == ErrorKind::TimedOut => {
                    return Err(ErrorKind::Closed.into());
                }
                Err(error) => return Err(error),
            }
            Ok(())
        });
    }

    /// One step of everything; returns whether anything moved.
    fn round(&mut self) -> bool {
        [0, 1].into_iter().fold(false, |moved, me| {
            let moved = moved | self.serve(me) | self.carry(me, usize::MAX) | self.work(me);
            self.sides[me].reap(&mut self.truth) | moved
        })
    }

    fn lie(&mut self, me: usize, dice: &mut Dice) {
        self.truth.has_lied = true;
        let items = &mut self.pipes[1 - me].items;
        match (dice.below(8), items.front_mut()) {
            (0, _) => _ = items.pop_front(),
            (1, Some(Item::Frame(words))) => {
                let copy = Item::Frame(words.clone());
                items.push_front(copy);
            }
            (2, Some(Item::Frame(words))) => words[0] ^= 1 << (32 + dice.below(32)),
            (3, Some(Item::Frame(words))) => {
                let place = dice.below(words.len().min(10));
                words[place] = dice.word(&self.seen);
            }
            _ => {
                let (mut words, peer) = (forge(dice, &self.seen), self.peer_pool(me));
                self.on(me, |side, _| {
                    as_span(&mut words, |all| side.sink().frames(all.into(), peer.as_ref()))
                });
                self.sides[me].state.schedule.due.push(0);
            }
        }
    }

    /// With the applications at their most helpful, and no tick to rescue it, all must finish.
    fn heal(&mut self) {
        for _ in 0..1_000_000 {
            let helped = [0, 1].map(|me| self.help(me));
            if !self.round() && helped == [false; 2] {
                for side in self.sides.iter().filter(|_| !self.truth.has_lied) {
                    let receive = side.state.receive.map(|receive| receive as usize);
                    let taken = side.application.slots.taken();
                    let stuck = taken.iter().filter(|&&slot| Some(slot) != receive);
                    let stuck = stuck.map(|&slot| &side.state.ops[slot as OpIndex]);
                    let stuck: Vec<_> = stuck.map(|op| (op.opcode, op.stage, op.sent)).collect();
                    let states = self.sides.each_ref().map(|side| {
                        (side.endpoint.state(), side.endpoint.queued(), side.endpoint.parked())
                    });
                    assert!(stuck.is_empty(), "{stuck:?} hang between {states:?}");
                }
                return;
            }
        }
        panic!("the sessions never come to rest");
    }

    fn help(&mut self, me: usize) -> bool {
        let side = &mut self.sides[me];
        let buffers = std::mem::take(&mut side.application.slots.buffers);
        buffers.iter().for_each(|&page| side.release(page));
        if side.state.receive.is_none() {
            side.toggle_receive();
        }
        let queued = side.endpoint.queued();
        (0..side.application.planned).for_each(|slot| _ = side.revoke(slot.into()));
        if side.endpoint.queued() != queued {
            side.state.schedule.due.push(0);
        }
        let request = side.application.requests.last().copied().filter(|_| !side.has_ended());
        let header = Header::from_words(&[self.truth.next_serial(), 0, 0]);
        let reply = request.and_then(|id| side.bare_entry(Opcode::Reply, id));
        if let Some(entry) = reply {
            side.application.requests.pop();
            self.on(me, |side, wire| side.submit(entry, &header, wire).map(drop));
        }
        reply.is_some() || !buffers.is_empty()
    }
}

fn forge(dice: &mut Dice, seen: &[u64]) -> Vec<u64> {
    let kind = dice.below(34) as u64;
    let kind = if kind < 27 { kind } else { kind + 5 };
    let form = if kind > 31 { dice.pick(&[0xc0, 0x80, 0x40, 0, 0, 0]) } else { 0 };
    let header_len: u64 = dice.pick(&[65, 64, 32, 16, 3, 0, 0, 0, 0, 0]);
    let credits: u64 = dice.pick(&[8191, 1, 0, 0]);
    let mut words = vec![(kind | form) << 32 | header_len << 40 | credits << 51];
    words.extend((0..=dice.below(8) as u64 + header_len / 16).map(|_| dice.word(seen)));
    let len = (8 * words.len() + dice.pick(&[MAX_FRAME, 8100, 1, 0, 0, 0])).clamp(HEAD, MAX_FRAME);
    words.resize(len.div_ceil(8), NOISE[len].into());
    words[0] |= len as u64;
    words
}
