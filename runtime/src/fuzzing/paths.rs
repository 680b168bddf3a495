//! Both ends of a session over three paths, with the input choosing what each carries when, which
//! are cut and joined again, and which bytes are altered.
//!
//! Until a byte is altered, frames come once and in order, reads bring the right bytes, and all of
//! it finishes. After that a side may only fail.

use super::dice::{Dice, NOISE, as_span, inspect};
use crate::config::Config;
use crate::error::{ErrorKind, Result};
use crate::memory::{MemoryId, Run, Span};
use crate::multipath::{Arrivals, Fault, Opening, Request, Session};
use crate::sys::Clock;
use crate::wire::{
    Access, HEAD, Head, MAX_FRAME, PathRequest, PeerPool, Progress, Remote, Sink, Wire,
};
use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use zerocopy::IntoBytes;

const PATHS: usize = 3;
/// The packets that a link holds before it has no room.
const DEPTH: usize = 4;
const TICK: u64 = 125_000_000;

fn noise() -> Span {
    // SAFETY: the noise lives for ever, and is only read.
    unsafe { Span::new(NOISE.as_ptr().cast_mut(), NOISE.len(), Span::PRIVATE) }
}

/// One end of a link. All that it can offer is noise.
struct Link {
    has_rdma: bool,
    room: Vec<u64>,
    packets: VecDeque<Vec<u64>>,
    /// READs, and with no bytes the withdrawals.
    work: VecDeque<(Remote, Span, u64)>,
}

impl Wire for Link {
    fn reserve(&mut self, _: usize) -> Option<Run> {
        // SAFETY: the vector is never resized, and is copied only once the span has lapsed.
        let room = unsafe { Span::new(self.room.as_mut_ptr().cast(), MAX_FRAME, Span::PRIVATE) };
        (self.packets.len() < DEPTH).then_some(room.into())
    }

    fn commit(&mut self, len: usize) {
        self.packets.push_back(self.room[..len / 8].into());
    }

    fn offer(&mut self, span: Span, _: Access) -> Option<Remote> {
        let address = (span.as_ptr().addr() - NOISE.as_ptr().addr()) as u64;
        self.has_rdma.then_some(Remote { address, key: 1, len: span.len() as u32 })
    }

    fn withdraw(&mut self, _: Remote, tag: u64) -> Progress {
        self.work.push_back((Remote::default(), Span::EMPTY, tag));
        Progress::Pending
    }

    fn can_read_into(&mut self, _: MemoryId) -> bool {
        self.has_rdma
    }

    fn max_piece(&mut self) -> usize {
        20_000
    }

    fn read(&mut self, from: Remote, into: Span, tag: u64) -> Result<Progress> {
        if self.work.len() >= DEPTH {
            return Ok(Progress::Full);
        }
        self.work.push_back((from, into, tag));
        Ok(Progress::Pending)
    }
}

/// Stands for the protocol, whose frames are numbered.
#[derive(Default)]
struct Counter {
    next: u64,
    is_altered: bool,
}

impl Sink for Counter {
    fn frames(&mut self, frames: Run, _: Option<&PeerPool>) -> Result<()> {
        let mut frames = frames.span();
        while frames.len() != 0 && !self.is_altered {
            let [first, id] = frames.load::<Head>(0);
            assert_eq!(id, self.next, "a frame came twice, or out of order");
            (self.next, frames) = (id + 1, frames.skip(first as u16 as usize));
        }
        Ok(())
    }

    fn body_target(&mut self, _: Head, _: usize) -> Result<Option<Span>> {
        unreachable!("the protocol's frames are never streamed")
    }

    fn body_landed(&mut self, _: Head, _: usize) -> Result<()> {
        unreachable!("the protocol's frames are never streamed")
    }
}

struct Side {
    session: Session,
    links: [Option<Link>; PATHS],
    counter: Counter,
    written: u64,
    /// By their tags: what it reads, where that lies in the noise, and where it goes.
    reads: BTreeMap<u64, (Remote, usize, Vec<u64>)>,
    withdrawals: usize,
}

struct Game {
    /// The dialler, and the listener.
    sides: [Side; 2],
    time: Arc<AtomicU64>,
    last_tag: u64,
}

/// The first frame of a dialler's link, as its listener reads it.
fn request(dialler: &mut Side, path: usize) -> Request {
    let link = dialler.links[path].as_mut().unwrap();
    dialler.session.send(path, link).unwrap();
    let [first, id, words @ ..] = <[u64; 6]>::try_from(link.packets.pop_front().unwrap()).unwrap();
    Request::parse(PathRequest { kind: (first >> 32) as u8, id, words }).unwrap()
}

fn link(path: usize) -> Option<Link> {
    let (room, packets, work) = (vec![0; MAX_FRAME / 8], VecDeque::new(), VecDeque::new());
    Some(Link { has_rdma: path != 1, room, packets, work })
}

impl Game {
    fn new(standbys: u64) -> Self {
        let (config, time) = (Config::default(), Arc::<AtomicU64>::default());
        let clock = Clock::simulated(&time);
        let side = |session| {
            let (counter, reads) = Default::default();
            Side {
                session,
                links: [link(0), None, None],
                counter,
                written: 0,
                reads,
                withdrawals: 0,
            }
        };
        let mut dialler =
            side(Session::open(&config, &clock, Opening { count: PATHS, standbys, first: 0 }));
        let Request::Open(opening) = request(&mut dialler, 0) else { panic!("it did not open") };
        let listener = side(Session::welcome(&config, &clock, opening, (1, 1)).unwrap());
        let mut game = Self { sides: [dialler, listener], time, last_tag: 0 };
        game.carry(1, 0).unwrap();
        game
    }

    fn join(&mut self, path: usize) {
        let [dialler, listener] = &mut self.sides;
        if dialler.links[path].is_some() {
            return;
        }
        dialler.session.join(path).unwrap();
        dialler.links[path] = link(path);
        let Request::Join(claim) = request(dialler, path) else { panic!("it did not claim") };
        assert!(listener.session.hear_claim(claim));
        self.fence(1);
        self.sides[1].session.admit(claim).unwrap();
        self.sides[1].links[path] = link(path);
    }

    fn fence(&mut self, at: usize) {
        while let Some((path, _)) = self.sides[at].session.take_failure() {
            self.sides[at].links[path] = None;
            self.sides[at].session.fenced(path);
        }
    }

    /// Has one side send on a path, and lets a packet and a piece of work through. Returns whether
    /// anything happened.
    fn carry(&mut self, from: usize, path: usize) -> Result<bool> {
        self.time.fetch_add(1000 << (4 * path), Relaxed);
        let [near, far] = self.sides.get_disjoint_mut([from, 1 - from]).unwrap();
        near.session.plan();
        let Some(link) = &mut near.links[path] else { return Ok(false) };
        near.session.send(path, link)?;
        let (packet, work) = (link.packets.pop_front(), link.work.pop_front());
        let has_moved = packet.is_some() || work.is_some();
        if let Some((source, into, tag)) = work {
            noise()
                .get(source.address as usize, into.len())
                .inspect(|&bytes| into.copy_from(bytes));
            near.session.on_finished(path, tag);
        }
        if let Some(mut packet) = packet.filter(|_| far.links[path].is_some()) {
            let mut arrivals = Arrivals::new(&mut far.session, path, &mut far.counter);
            match (
                as_span(&mut packet, |frames| arrivals.frames(frames.into(), None)),
                arrivals.fault,
            ) {
                (Ok(()), _) => {}
                (Err(error), Fault::Path) => far.session.give_up(path, error),
                (Err(error), Fault::Session) => return Err(error),
            }
        }
        (0..2).for_each(|at| self.fence(at));
        (0..2).for_each(|at| self.take_finished(at));
        Ok(has_moved)
    }

    fn take_finished(&mut self, at: usize) {
        while let Some(tag) = self.sides[at].session.pop_finished() {
            let Some((offer, start, mut landed)) = self.sides[at].reads.remove(&tag) else {
                self.sides[at].withdrawals -= 1;
                continue;
            };
            let expected = &NOISE[start..][..offer.len as usize];
            let is_right = as_span(&mut landed, |it| inspect(it, |it| it.starts_with(expected)));
            assert!(is_right || self.sides[at].counter.is_altered, "wrong bytes");
            let owner = &mut self.sides[1 - at];
            owner.withdrawals += usize::from(owner.session.withdraw(offer, 0) == Progress::Pending);
        }
    }

    fn write(&mut self, at: usize, len: usize) {
        let side = &mut self.sides[at];
        if let Some(room) = side.session.reserve(len).map(Run::span) {
            room.write(0, [len as u64 | 34 << 32, side.written].as_bytes());
            side.session.commit(len);
            side.written += 1;
        }
    }

    fn read(&mut self, at: usize, start: usize, len: usize) {
        let [reader, owner] = self.sides.get_disjoint_mut([at, 1 - at]).unwrap();
        let access = Access { read: true, write: false };
        let Some(offer) = owner.session.offer(noise().cut(start, len), access) else { return };
        let mut landed = vec![0_u64; len.div_ceil(8)];
        // SAFETY: the vector's contents stay where they are until the read has finished.
        let into = unsafe { Span::new(landed.as_mut_ptr().cast(), len, Span::PRIVATE) };
        self.last_tag += 1;
        match reader.session.read(offer, into, self.last_tag).unwrap() {
            Progress::Pending => _ = reader.reads.insert(self.last_tag, (offer, start, landed)),
            _ => assert_eq!(owner.session.withdraw(offer, 0), Progress::Done),
        }
    }

    fn alter(&mut self, at: usize, path: usize, dice: &mut Dice) {
        let side = &mut self.sides[at];
        let Some(link) = &mut side.links[path] else { return };
        let Some(packet) = link.packets.front_mut() else { return };
        let word = dice.below(packet.len().min(8));
        packet[word] = dice.word(&[packet[word], packet[word] ^ 1 << 32, packet[word] ^ 4 << 32]);
        self.sides.iter_mut().for_each(|side| side.counter.is_altered = true);
    }

    fn play(&mut self, dice: &mut Dice) -> Result<()> {
        let may_alter = dice.one_in(2);
        while !dice.is_spent() {
            let choice = usize::from(dice.byte());
            let (at, path) = (choice % 2, choice / 2 % PATHS);
            match choice / 6 % 12 {
                0..=4 => (0..=dice.below(4)).try_for_each(|_| self.carry(at, path).map(drop))?,
                5 => {
                    (0..=dice.below(16)).for_each(|_| self.write(at, [HEAD, 4104, MAX_FRAME][path]))
                }
                6 => self.read(at, choice, dice.pick(&[1, 5000, 20_001, 70_000])),
                7 | 8 => self.join(path),
                9 => self.sides[at].session.give_up(path, ErrorKind::PeerLost.into()),
                10 => _ = self.sides[at].session.tick(TICK, 0)?,
                _ if may_alter => self.alter(at, path, dice),
                _ => {}
            }
            self.fence(at);
        }
        Ok(())
    }

    /// Replaces the links that only one side still has, and lets everything through.
    fn finish(&mut self) -> Result<()> {
        loop {
            for path in 0..PATHS {
                if self.sides[1].links[path].is_none() {
                    self.sides[0].session.give_up(path, ErrorKind::PeerLost.into());
                    self.fence(0);
                }
                self.join(path);
            }
            let mut has_moved = false;
            for choice in 0..2 * PATHS {
                has_moved |= self.carry(choice % 2, choice / 2)?;
            }
            if !has_moved {
                return Ok(());
            }
        }
    }
}

/// Plays one input.
pub fn run(input: &[u8]) {
    let mut dice = Dice(input);
    let mut game = Game::new(dice.below(1 << PATHS) as u64);
    let played = game.play(&mut dice);
    match played {
        _ if game.sides[0].counter.is_altered => return,
        // It was left alone with a read for all of `grace`.
        Err(error) if error.kind() == ErrorKind::PeerLost => return,
        _ => played.and_then(|()| game.finish()).unwrap(),
    }
    for [side, other] in [[0, 1], [1, 0]].map(|pair| pair.map(|at| &game.sides[at])) {
        assert_eq!((side.counter.next, side.reads.len(), side.withdrawals), (other.written, 0, 0));
    }
}
