//! What the reactor posts for its client to look up: facts about each connection and listener,
//! and which requests were cancelled. The reactor never reads any of it back.

use crate::info::{BulkPath, ConnectionInfo, MAX_PATHS, PathCounters, PathInfo};
use crate::memory::Words;
use serde::{Deserialize, Serialize};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU64, fence};
use std::time::{Duration, Instant};
use zerocopy::IntoBytes;

pub(super) const RECORD_WORDS: usize = 256;
pub(super) const CANCELLED_WORDS: usize = 4096;
/// The lowest bit of a mark.
const FRESH: u64 = 1;

// A record's words: the session that is open on it, the handle, the text's length, the session's bulk
// path, the text, and each path's counters.
const SESSION: usize = 0;
const HANDLE: usize = 1;
const LEN: usize = 2;
const BULK_PATH: usize = 3;
const TEXT: usize = 4;
const COUNTERS: usize = RECORD_WORDS - 4 * MAX_PATHS;

/// How long a reader waits for a reactor that is in the middle of a record.
const PATIENCE: Duration = Duration::from_secs(1);

const BULK_PATHS: [BulkPath; 4] =
    [BulkPath::Fragments, BulkPath::SharedPool, BulkPath::Window, BulkPath::PoolKey];

/// Kept as JSON, so that it can grow.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Record {
    Connection(ConnectionInfo),
    /// The addresses that were bound.
    Listener(String),
    /// Why the connection or listener ended.
    Failure(String),
}

impl Record {
    fn from_words(words: &[u64], len: usize) -> Option<Self> {
        let mut record = serde_json::from_slice(words[TEXT..].as_bytes().get(..len)?).ok()?;
        if let Self::Connection(info) = &mut record {
            for (path, counts) in info.paths.iter_mut().zip(words[COUNTERS..].as_chunks().0) {
                let [bytes_sent, bytes_received, send_rate, receive_rate] = *counts;
                path.counters =
                    PathCounters { bytes_sent, bytes_received, send_rate, receive_rate };
            }
        }
        Some(record)
    }

    /// Shortens the free text until the record fits.
    fn into_json(mut self) -> Vec<u8> {
        loop {
            let json = self.to_terse_json();
            let excess = json.len().saturating_sub((COUNTERS - TEXT) * 8);
            let Some(text) = self.free_text().filter(|_| excess != 0) else { return json };
            (0..excess).for_each(|_| _ = text.pop());
        }
    }

    /// Leaves out what a path has by default, and its counters, which have words of their own.
    fn to_terse_json(&self) -> Vec<u8> {
        let plain = "a record is plain data";
        if !matches!(self, Self::Connection(info) if !info.paths.is_empty()) {
            return serde_json::to_vec(self).expect(plain);
        }
        let [mut record, usual, counters] = [
            serde_json::to_value(self),
            serde_json::to_value(PathInfo::default()),
            serde_json::to_value(PathCounters::default()),
        ]
        .map(|value| value.expect(plain));
        let paths = record["connection"]["paths"].as_array_mut().into_iter().flatten();
        for path in paths.filter_map(serde_json::Value::as_object_mut) {
            path.retain(|key, value| usual[key] != *value && counters.get(key).is_none());
        }
        serde_json::to_vec(&record).expect(plain)
    }

    /// The text that matters least, of those that are not empty.
    fn free_text(&mut self) -> Option<&mut String> {
        let texts: Vec<&mut String> = match self {
            Self::Listener(text) | Self::Failure(text) => vec![text],
            Self::Connection(info) => {
                let paths = info.paths.iter_mut().rev();
                let (causes, peers): (Vec<_>, Vec<_>) =
                    paths.map(|path| (&mut path.cause, &mut path.peer)).unzip();
                [&mut info.passed_over].into_iter().chain(causes).chain(peers).collect()
            }
        };
        texts.into_iter().find(|text| !text.is_empty())
    }
}

pub(crate) struct InfoTable {
    records: Words,
    cancelled: Words,
}

impl InfoTable {
    pub(super) fn new(records: Words, cancelled: Words) -> Self {
        Self { records, cancelled }
    }

    /// A handle's low 16 bits are its record's index.
    fn record(&self, handle: u64) -> Option<&[AtomicU64]> {
        self.records.chunks_exact(RECORD_WORDS).nth(usize::from(handle as u16))
    }

    /// A sequence lock whose sequence is the handle with a version above the text's length.
    pub(crate) fn post(&self, handle: u64, version: u32, record: Record) {
        let words = self.record(handle).expect("the reactor made the handle");
        if let Record::Connection(info) = &record {
            let number = BULK_PATHS.iter().position(|&path| path == info.bulk_path).unwrap_or(0);
            // Relaxed: advice only.
            words[BULK_PATH].store(number as u64, Relaxed);
        }
        let json = record.into_json();
        words[LEN].store(0, Relaxed);
        // Release: a reader that sees any new word also sees the length change.
        fence(Release);
        words[HANDLE].store(handle, Relaxed);
        for (word, bytes) in words[TEXT..COUNTERS].iter().zip(json.chunks(8)) {
            let mut padded = [0; 8];
            padded[..bytes.len()].copy_from_slice(bytes);
            word.store(u64::from_ne_bytes(padded), Relaxed);
        }
        // Release: publishes the words above.
        words[LEN].store(u64::from(version) << 32 | json.len() as u64, Release);
    }

    /// They change too often to be part of the text.
    pub(crate) fn set_counters(&self, handle: u64, path: usize, counters: PathCounters) {
        let words = self.record(handle).expect("the reactor made the handle");
        let PathCounters { bytes_sent, bytes_received, send_rate, receive_rate } = counters;
        let counts = [bytes_sent, bytes_received, send_rate, receive_rate];
        // Relaxed: statistics.
        words[COUNTERS + 4 * path..]
            .iter()
            .zip(counts)
            .for_each(|(word, it)| word.store(it, Relaxed));
    }

    /// `None` once the record is another handle's.
    pub(crate) fn look_up(&self, handle: u64) -> Option<Record> {
        let (words, mut since) = (self.record(handle)?, None);
        loop {
            // Acquire: pairs with the last store of `post`.
            let before = words[LEN].load(Acquire);
            let owner = words[HANDLE].load(Relaxed);
            let copy: Vec<u64> = words.iter().map(|word| word.load(Relaxed)).collect();
            // Acquire: pairs with the fence in `post`.
            fence(Acquire);
            if owner != handle || handle == 0 {
                return None;
            }
            if before != 0 && words[LEN].load(Relaxed) == before {
                return Record::from_words(&copy, before as u32 as usize);
            }
            // A connection's record is replaced whenever one of its paths comes or goes.
            if since.get_or_insert_with(Instant::now).elapsed() > PATIENCE {
                return None;
            }
            std::thread::yield_now();
        }
    }

    /// As a rule, that of the connection: it is not checked that the record is still the handle's.
    pub(crate) fn bulk_path(&self, handle: u64) -> BulkPath {
        // Relaxed: advice only.
        let number = self.record(handle).map_or(0, |words| words[BULK_PATH].load(Relaxed));
        BULK_PATHS[number as usize % BULK_PATHS.len()]
    }

    /// Says which session is open on a connection; 0 for none.
    pub(crate) fn set_session(&self, handle: u64, session: u64) {
        // Relaxed: the reactor goes by its own stores. To the client this is advice, as are the marks below.
        self.record(handle).expect("the reactor made the handle")[SESSION].store(session, Relaxed);
    }

    pub(crate) fn session(&self, handle: u64) -> u64 {
        // Relaxed: the reactor reads its own words, and turns back a send that names another session.
        let words = self.record(handle).filter(|words| words[HANDLE].load(Relaxed) == handle);
        words.map_or(0, |words| words[SESSION].load(Relaxed))
    }

    /// A later mark may displace this one, and then the request reads as not cancelled.
    pub(crate) fn mark_cancelled(&self, session: u64, request: u64) {
        let (word, mark) = self.mark(session, request);
        word.store(mark | FRESH, Relaxed);
    }

    /// Forgets the marks that are older than the last time.
    pub(crate) fn age_marks(&self) {
        for word in self.cancelled.iter().filter(|word| word.load(Relaxed) != 0) {
            let mark = word.load(Relaxed);
            word.store(if mark & FRESH == 0 { 0 } else { mark ^ FRESH }, Relaxed);
        }
    }

    pub(crate) fn is_cancelled(&self, handle: u64, session: u64, request: u64) -> bool {
        let (word, mark) = self.mark(session, request);
        let open = self.record(handle).is_some_and(|words| words[SESSION].load(Relaxed) == session);
        !open || word.load(Relaxed) | FRESH == mark | FRESH
    }

    /// Session numbers are scattered and never leave the host, so a peer cannot aim at another's
    /// marks.
    fn mark(&self, session: u64, request: u64) -> (&AtomicU64, u64) {
        let mark = (session ^ request).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        (&self.cancelled[(mark >> 52) as usize % CANCELLED_WORDS], mark)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::info::{PathState, Transport};

    fn round_trip(peer: &str, identity: usize, cause: &str) -> (ConnectionInfo, ConnectionInfo) {
        let table = InfoTable::new(Words::leaked(RECORD_WORDS), Words::leaked(1));
        let mut info = ConnectionInfo::new(Transport::Rdma, peer.into(), BulkPath::Window);
        let counters = PathCounters { bytes_sent: u64::MAX, send_rate: 7, ..Default::default() };
        let (peer, device, cause) = (peer.into(), "mlx5_bond_0".into(), cause.into());
        let path = PathInfo {
            peer,
            device,
            cause,
            counters,
            state: PathState::Down,
            losses: 3,
            standby: false,
        };
        (info.paths, info.identity) = (vec![path; MAX_PATHS], "i".repeat(identity));
        (0..MAX_PATHS).for_each(|path| table.set_counters(1 << 16, path, counters));
        table.post(1 << 16, 1, Record::Connection(info.clone()));
        let Some(Record::Connection(read)) = table.look_up(1 << 16) else { panic!("no record") };
        (info, read)
    }

    #[test]
    fn the_most_paths_fit_with_their_causes_and_long_names_lose_only_text() {
        let (posted, read) = round_trip("rdma://192.168.100.200:7471", 0, &"c".repeat(80));
        assert_eq!(posted, read);
        let (posted, read) = round_trip(&"p".repeat(270), 255, &"\u{1}".repeat(200));
        let numbers = |it: &PathInfo| (it.state, it.losses, it.counters);
        assert!(posted.paths.iter().map(numbers).eq(read.paths.iter().map(numbers)));
    }
}
