//! Bodies and destinations of every shape, and the checks that a buffer in hand is left alone.

use super::Run;
use super::peer::{Pending, RINGS, Task};
use crate::support::{Bytes, KIB, PAGE, SMALL};
use rustix::fs::{MemfdFlags, SealFlags, fcntl_add_seals, ftruncate, memfd_create};
use std::os::fd::AsFd;
use std::rc::Rc;
use verbring::{Buf, Buffers, Memory, Op, Part};

/// Each half of added memory: the first is sent from, and the second filled, no byte twice.
const HALF: usize = 256 * KIB;

pub struct OwnMemory {
    memory: Rc<Memory>,
    source: Bytes,
    filled: usize,
}

/// An operation's destination.
#[derive(Clone, Debug)]
pub struct Sink {
    pub len: usize,
    place: Option<(Rc<Memory>, usize)>,
}

impl Run {
    /// A size up to `most`, with the edges between the ways of sending well covered.
    pub fn size_up_to(&mut self, most: usize) -> usize {
        let edge = *self.rng.choice(&[PAGE, SMALL, 64 * KIB, 256 * KIB, most]).unwrap();
        let size = match self.rng.u8(..8) {
            0 => 0,
            1 | 2 => self.rng.usize(..200),
            3 | 4 => self.rng.usize(..=SMALL),
            5 => (edge + self.rng.usize(..3)).saturating_sub(1),
            6 => self.rng.usize(..=4 * SMALL),
            _ => self.rng.usize(..=most),
        };
        size.min(most)
    }

    /// A buffer that holds `bytes`, unless the pool has no room for now.
    pub fn fill(&mut self, at: usize, bytes: Bytes, for_reply: bool) -> Option<Buf> {
        let pool = self.peers[at].client.pool();
        let mut buf =
            if for_reply { pool.alloc_reply(bytes.len) } else { pool.alloc(bytes.len) }.ok()?;
        assert!(!self.world.can_reach(&buf), "the pool gave out a buffer that a NIC can reach");
        bytes.fill(&mut buf);
        Some(buf)
    }

    pub fn fresh_bytes(&mut self, len: usize) -> Bytes {
        Bytes::new(len, self.rng.usize(..))
    }

    pub fn body(&mut self, at: usize, len: usize, for_reply: bool) -> Option<(Buffers, Bytes)> {
        let bytes = self.fresh_bytes(len);
        let shape = if self.is_random() { self.rng.u8(..8) } else { u8::MAX };
        let peer = &mut self.peers[at];
        // Calls that wait for a reply buffer must not hold all of them as their bodies.
        let config = peer.client.config();
        let may_forward = config.small_buffers / 2 > RINGS * config.ring_depth;
        let fits = |buf: &Buf| buf.len() <= len && (may_forward || buf.len() > SMALL);
        Some(match (shape, &peer.memory) {
            (0, Some(own)) if len <= HALF => {
                let offset = self.rng.usize(..=HALF - len);
                (own.memory.slice(offset, len).unwrap().into(), own.source.cut(offset, len))
            }
            (1, _) if peer.held.last().is_some_and(|(buf, _)| fits(buf)) => {
                peer.held.pop().map(|(buf, bytes)| (buf.into(), bytes))?
            }
            (2, _) => (self.list(at, bytes, true)?, bytes),
            (3, _) => (self.heap.read_only(bytes).into(), bytes),
            _ if len == 0 => (Buffers::None, bytes),
            _ => (self.fill(at, bytes, for_reply)?.into(), bytes),
        })
    }

    fn list(&mut self, at: usize, bytes: Bytes, may_share: bool) -> Option<Buffers> {
        let mut cuts = vec![0, bytes.len];
        cuts.extend((0..self.rng.usize(..8)).map(|_| self.rng.usize(..=bytes.len)));
        cuts.sort_unstable();
        let parts = cuts.windows(2).map(|cut| {
            let bytes = bytes.cut(cut[0], cut[1] - cut[0]);
            if self.one_in(6) {
                return Some(self.heap.buf(bytes).into());
            }
            let buf = self.fill(at, bytes, false)?;
            Some(if may_share && self.one_in(3) { buf.share().into() } else { buf.into() })
        });
        parts.collect::<Option<Vec<Part>>>().map(Buffers::from)
    }

    pub fn destination(&mut self, at: usize, len: usize) -> Option<(Buffers, Sink)> {
        let (junk, shape) = (self.fresh_bytes(len), self.rng.u8(..5));
        let buffers = match &mut self.peers[at].memory {
            Some(own) if shape == 0 && own.filled + len <= HALF => {
                let offset = HALF + own.filled;
                own.filled += len;
                let place = Some((Rc::clone(&own.memory), offset));
                return Some((own.memory.slice(offset, len).unwrap().into(), Sink { len, place }));
            }
            _ if shape == 2 => return Some(self.heap_destination(len)),
            _ if shape == 1 => self.list(at, junk, false)?,
            _ => self.fill(at, junk, false)?.into(),
        };
        Some((buffers, Sink { len, place: None }))
    }

    pub fn heap_destination(&mut self, len: usize) -> (Buffers, Sink) {
        let junk = self.fresh_bytes(len);
        (self.heap.buf(junk).into(), Sink { len, place: None })
    }

    /// Checks that a destination came back, and starts with `expected`.
    pub fn check_sink(&self, sink: &Sink, destination: &Buffers, expected: Bytes) {
        assert_eq!(destination.len(), sink.len, "the destination did not come back");
        let mut found = contents(destination);
        if let Some((memory, offset)) = &sink.place {
            memory.read_at(*offset, &mut found).unwrap();
        }
        expected.check(&found[..expected.len]);
    }

    /// Checks a body that came back, as it must if `is_owed`.
    pub fn take_back(&mut self, at: usize, pending: &Pending, sent: Buffers, is_owed: bool) {
        let Some(bytes) = pending.body.filter(|_| is_owed || !sent.is_empty()) else { return };
        if !matches!(sent.parts(), [Part::Memory(_)]) {
            bytes.check(&contents(&sent));
        }
        self.reuse(at, sent);
    }

    /// Overwrites buffers that came back, so that an old request that reads them shows, and keeps
    /// some, so that a late write does.
    pub fn reuse(&mut self, at: usize, buffers: Buffers) {
        let parts = match buffers {
            Buffers::One(part) => vec![part],
            Buffers::List(parts) => parts,
            _ => return,
        };
        for part in parts {
            let Part::Buf(mut buf) = part else { continue };
            let bytes = self.fresh_bytes(buf.len());
            bytes.fill(&mut buf);
            self.hold(at, buf, bytes);
        }
    }

    pub fn hold(&mut self, at: usize, buf: Buf, bytes: Bytes) {
        assert!(!self.world.can_reach(&buf), "a NIC can reach a buffer in the application's hands");
        if !self.peers[at].habits.releases || self.whim(3) {
            self.peers[at].held.push((buf, bytes));
        }
    }

    pub fn check_held(&mut self, at: usize) {
        if self.peers[at].habits.releases && !self.peers[at].held.is_empty() && self.one_in(4) {
            let (buf, bytes) = self.peers[at].held.remove(0);
            bytes.check(&buf);
        }
    }

    pub fn toggle_memory(&mut self, at: usize) {
        if let Some(own) = self.peers[at].memory.take() {
            self.peers[at].last_removal = Some(self.world.now());
            let pending = Pending { ring: 1, ..Pending::new(Task::RemoveMemory) };
            if self.submit(at, Op::remove_memory(&own.memory), pending).is_none() {
                self.peers[at].memory = Some(own);
            }
        } else {
            let memfd = memfd_create("simulated", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING);
            let memfd = memfd.unwrap();
            ftruncate(&memfd, 2 * HALF as u64).unwrap();
            fcntl_add_seals(&memfd, SealFlags::SHRINK).unwrap();
            let pending = Pending { ring: 1, ..Pending::new(Task::AddMemory) };
            self.submit(at, Op::add_memory(memfd.as_fd()), pending);
        }
    }

    pub fn adopt_memory(&mut self, at: usize, memory: Memory) {
        let source = self.fresh_bytes(HALF);
        memory.write_at(0, &source.to_vec()).unwrap();
        self.peers[at].memory = Some(OwnMemory { memory: Rc::new(memory), source, filled: 0 });
    }
}

/// Added memory reads as zeros.
fn contents(buffers: &Buffers) -> Vec<u8> {
    let mut bytes = Vec::with_capacity(buffers.len());
    for part in buffers.parts() {
        match part {
            Part::Buf(buf) => bytes.extend_from_slice(buf),
            Part::Shared(shared) => bytes.extend_from_slice(shared),
            Part::Heap(heap) => bytes.extend_from_slice(heap),
            _ => return vec![0; buffers.len()],
        }
    }
    bytes
}
