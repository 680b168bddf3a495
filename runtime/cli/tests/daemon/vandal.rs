//! A client that writes its shared memory by hand, from the layout in docs/formats.md.

use crate::raw::Raw;
use crate::support::{DEADLINE, MAX_MESSAGE, fresh_address, sealed_memfd, small_with};
use fastrand::Rng;
use rustix::event::{PollFd, PollFlags, poll};
use std::collections::BTreeMap;
use std::fs::File;
use std::io::{Read, Write};
use std::os::fd::AsFd;
use std::os::unix::fs::FileExt;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::Duration;

const SLOTS: u64 = 16 + 469;
const ENTRY: u64 = 128;
const APPLICATION_SLEEPS: u64 = 4096 + 128;
const SUBMISSIONS: (u64, u64) = (4096 + 256, SLOTS + 4);
const COMPLETIONS: (u64, u64) = (SUBMISSIONS.0 + SUBMISSIONS.1 * ENTRY, 2 * SLOTS + 256);
const RELEASES: u64 = COMPLETIONS.0 + COMPLETIONS.1 * ENTRY;
/// In the pool: the address, a list's table, and the rest.
const TABLE: u64 = 4096;
const BODIES: u64 = 8192;

pub const NOP: u64 = 1;
const ABANDON: u64 = 19;
const REAPED: u64 = 23;
/// Kept for the entry that finds out whether the reactor has caught up.
const LAST_SLOT: u64 = SLOTS - 1;

pub struct Vandal {
    pub raw: Raw,
    pub control: File,
    pub pool: File,
    pub hints: File,
    pub bell: UnixStream,
    pub random: Rng,
    /// How many completions of each kind have come.
    pub kinds: BTreeMap<u8, u32>,
    address: String,
    free_slots: Vec<u64>,
    /// Entries written, completions read, and releases written.
    counts: [u64; 3],
    /// Completions that had something to name.
    seen: Vec<[u64; 8]>,
}

/// Where the `nth` entry of a queue lies, and its stamp.
fn place((start, entries): (u64, u64), nth: u64) -> (u64, u8) {
    (start + nth % entries * ENTRY, 1 + (nth / entries % 2) as u8)
}

/// `DAEMON_HOST` is a transport and an address of this host, as in `rdma://192.0.2.1`.
fn own_address(seed: u64) -> String {
    let with_port = |host| format!("{host}:{}", 20_000 + seed % 10_000);
    std::env::var("DAEMON_HOST").map_or_else(|_| fresh_address(), with_port)
}

fn bytes(words: &[u64]) -> Vec<u8> {
    words.iter().flat_map(|word| word.to_le_bytes()).collect()
}

impl Vandal {
    pub fn attach(socket: &Path, seed: u64) -> Self {
        let raw = Raw::connect(socket);
        let config = small_with(|config| config.grace = Duration::from_millis(20));
        let [control, pool, hints, bell] = raw.attach(&config).fds.try_into().unwrap();
        Self {
            raw,
            control: control.into(),
            pool: pool.into(),
            hints: hints.into(),
            bell: bell.into(),
            random: Rng::with_seed(seed),
            kinds: BTreeMap::new(),
            address: own_address(seed),
            free_slots: (0..LAST_SLOT).collect(),
            counts: [0; 3],
            seen: vec![[0; 8]],
        }
    }

    /// All but the stamp, which [`Self::push`] writes last.
    pub fn write_entry(&self, words: &[u64]) {
        let at = place(SUBMISSIONS, self.counts[0]).0;
        self.control.write_all_at(&bytes(words)[1..], at + 1).unwrap();
    }

    pub fn push(&mut self, words: &[u64]) {
        self.write_entry(words);
        let (at, stamp) = place(SUBMISSIONS, self.counts[0]);
        self.control.write_all_at(&[stamp], at).unwrap();
        self.counts[0] += 1;
    }

    pub fn ring(&self) {
        _ = (&self.bell).write(&[1]);
    }

    /// Waits until the reactor has taken every entry; `false` if it has detached this client.
    pub fn catch_up(&mut self) -> bool {
        self.push(&[NOP << 16 | LAST_SLOT << 32, 0, 0, 0, 0, 0, 0, 0]);
        self.ring();
        loop {
            self.control.write_all_at(&[1], APPLICATION_SLEEPS).unwrap();
            // SeqCst: the flag is up before the queue is looked at.
            std::sync::atomic::fence(std::sync::atomic::Ordering::SeqCst);
            while let Some(completion) = self.pop() {
                if self.learn(completion) == LAST_SLOT {
                    return true;
                }
            }
            if !self.await_bell() {
                return false;
            }
        }
    }

    /// `false` once the reactor has hung up.
    pub fn await_bell(&self) -> bool {
        let mut fd = [PollFd::new(&self.bell, PollFlags::IN)];
        assert_eq!(poll(&mut fd, Some(&DEADLINE.try_into().unwrap())), Ok(1), "the reactor hangs");
        (&self.bell).read(&mut [0; 64]).is_ok_and(|got| got != 0)
    }

    fn pop(&mut self) -> Option<[u64; 8]> {
        let (at, stamp) = place(COMPLETIONS, self.counts[1]);
        let mut entry = [[0; 8]; 8];
        self.control.read_exact_at(&mut entry[0][..1], at).unwrap();
        (entry[0][0] == stamp).then(|| {
            self.control.read_exact_at(entry.as_flattened_mut(), at).unwrap();
            self.counts[1] += 1;
            entry.map(u64::from_le_bytes)
        })
    }

    /// Returns the completion's slot.
    fn learn(&mut self, completion: [u64; 8]) -> u64 {
        let [_, _, kind, flags, ..] = completion[0].to_le_bytes();
        let slot = completion[0] >> 32 & 0xffff;
        *self.kinds.entry(kind).or_default() += 1;
        if flags & 3 == 0 && slot != LAST_SLOT {
            assert!(!self.free_slots.contains(&slot), "an operation completed twice");
            self.free_slots.push(slot);
        }
        if flags & 8 != 0 && self.random.u8(..16) != 0 {
            self.release(completion[4] & 0xffff_ffff);
        }
        if matches!(kind, 3 | 7 | 8 | 10) {
            self.seen.push(completion);
        }
        slot
    }

    fn release(&mut self, word: u64) {
        let words = (self.pool.metadata().unwrap().len() / 4096 + 2 * SLOTS).next_power_of_two();
        let at = RELEASES + self.counts[2] % words * 8;
        // The kernel may copy a word in pieces, so the reactor may see half: more garbage.
        self.control.write_all_at(&word.to_le_bytes(), at).unwrap();
        self.counts[2] += 1;
    }

    fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.random.usize(..choices.len())]
    }

    /// A recent completion of that kind, if there was one.
    fn recall(&mut self, kind: u8) -> [u64; 8] {
        let of_kind = self.seen.iter().rev().filter(|seen| (seen[0] >> 16) as u8 == kind);
        let recent: Vec<_> = of_kind.take(if kind == 7 { 1 } else { 4 }).copied().collect();
        if recent.is_empty() { [0; 8] } else { self.pick(&recent) }
    }

    fn odd_number(&mut self) -> u64 {
        let (any, kind) = (self.random.u64(..), self.pick(&[3, 7, 8, 10]));
        let (known, end) = (self.recall(kind), self.pool.metadata().unwrap().len());
        let edges = [0, 1, u64::MAX, u32::MAX.into(), 1 << 31, 1 << 56, 63 << 56, end, end - 1];
        let edge = self.pick(&edges);
        self.pick(&[any, any % 64, edge, edge, known[2], known[2], known[3], known[5]])
    }

    fn extent(&mut self) -> [u64; 2] {
        let memory = self.pick(&[0, 0, 0, 0, 0, 1]);
        let len = self.pick(&[0, 8, 100, 8192, 8193, 40_000, MAX_MESSAGE as u64]);
        [memory << 56 | (BODIES + 8 * self.random.u64(..4096)), len]
    }

    /// Writes a batch of entries that make sense, or nearly do.
    pub fn write_plausibly(&mut self) {
        match self.random.u8(..16) {
            0 => _ = self.raw.ask(r#"{"offer_memory":{"id":1}}"#, &[sealed_memfd(1 << 18).as_fd()]),
            1 => {
                let exposure = self.recall(10)[5];
                self.release(1 << 63 | exposure);
            }
            _ => {}
        }
        // The table changes under the operations that use it.
        let rows: Vec<_> = (0..4).flat_map(|_| self.extent()).collect();
        self.pool.write_all_at(&bytes(&rows), TABLE).unwrap();
        self.pool.write_all_at(self.address.as_bytes(), 0).unwrap();
        self.push(&[REAPED << 16, 0, 0, 0, 0, 0, 0, 256]);
        for _ in 0..self.random.usize(1..16) {
            let Some(slot) = self.free_slots.pop() else { break };
            let entry = self.plausible_entry(slot);
            self.push(&entry);
        }
    }

    pub fn has_slots(&self) -> bool {
        !self.free_slots.is_empty()
    }

    fn plausible_entry(&mut self, slot: u64) -> [u64; 8] {
        let (common, any) =
            (self.pick(&[2, 2, 3, 3, 4, 5, 6, 7, 8, 9, 13]), self.random.u64(1..=18));
        let opcode = match self.random.u8(..100) {
            _ if self.counts[0] < 8 => self.pick(&[11, 12, 15]),
            0 => self.pick(&[ABANDON, 22, 20, 20, 21, 21]),
            1..8 => self.pick(&[11, 12, 15, 20]),
            8..30 => any,
            _ => common,
        };
        let (request, region, open) = (self.recall(3), self.recall(10), self.recall(8)[2]);
        let mut connection = self.pick(&[open, open, open, open, u64::MAX]);
        let (mut flags, mut body, mut numbers) = (0, [0; 2], [0; 2]);
        match opcode {
            2..=6 | 9 if self.random.u8(..6) == 0 => (flags, body) = (1, [TABLE, 64]),
            2..=6 | 9 => body = self.extent(),
            12 | 15 => body = [0, self.address.len() as u64],
            _ => {}
        }
        match opcode {
            2 if self.random.bool() => {
                (flags, body[1], numbers[0]) = (flags | 2, body[1] | 64 << 32, TABLE)
            }
            3 => (connection, numbers) = (request[2], [request[5], request[3]]),
            4 => flags |= self.pick(&[0, 4]),
            5..=8 => numbers = [self.pick(&[0, 8]), region[3]],
            9 => numbers[1] = 7,
            10 => numbers[1] = region[5],
            11 => connection = self.pick(&[0, 0, open]),
            12 => flags = self.pick(&[0, 16]),
            13 | 14 => connection = self.recall(7)[2],
            15 => flags = self.pick(&[0, 8]),
            17 => numbers[1] = self.random.u64(..64),
            20 | 21 => numbers[1] = 1,
            _ => {}
        }
        let (timeout, user_data) = (self.pick(&[0, 0, 0, 0, 1, 2_000_000]), self.random.u64(..64));
        let first = opcode << 16 | flags << 24 | slot << 32;
        let mut entry =
            [first, user_data, connection, timeout, body[0], body[1], numbers[0], numbers[1]];
        match self.random.u8(..12) {
            0 => entry[0] ^= 1 << self.pick(&[8, 11, 14, 15, 24, 25, 26, 27, 28, 29, 30, 48]),
            // An address stays whole, so that it names no listener but this client's.
            1 | 2 if matches!(opcode, 12 | 15) => entry[2] = self.odd_number(),
            1 | 2 => entry[self.random.usize(2..8)] = self.odd_number(),
            _ => {}
        }
        entry
    }
}
