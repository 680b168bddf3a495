//! One-sided operations. A region starts with a counter; the rest of its first half is only read,
//! and its second half is written, no byte twice.

use super::peer::{Pending, Task};
use super::{Id, Run};
use crate::support::Bytes;
use std::collections::BTreeSet;
use std::sync::atomic::Ordering::Relaxed;
use verbring::{Completion, Event, Flush, Op, Outcome, Region, RegionHandle, Rights};

const COUNTER: usize = size_of::<u64>();

pub struct Exposure {
    pub owner: usize,
    /// Until it is revoked or dropped.
    pub region: Option<Region>,
    handle: RegionHandle,
    original: Bytes,
    /// What it held when a revoke gave it back.
    last_contents: Option<Vec<u8>>,
    /// Where the next write goes.
    cursor: usize,
    /// The offsets and lengths of writes that were not sent.
    untouched: Vec<(usize, usize)>,
    /// Increments that may have been sent, and the values that the successful ones found.
    increments: u64,
    found: BTreeSet<u64>,
}

impl Exposure {
    fn contents(&self) -> Option<Vec<u8>> {
        let Some(region) = &self.region else { return self.last_contents.clone() };
        let mut bytes = vec![0; region.size()];
        region.read_at(0, &mut bytes).unwrap();
        Some(bytes)
    }

    /// Checks that nothing landed but what was sent.
    pub fn audit(&self) {
        let Some(contents) = self.contents() else { return };
        let len = contents.len();
        let never_written = [(COUNTER, len / 2 - COUNTER), (self.cursor, len - self.cursor)];
        for &(offset, len) in never_written.iter().chain(&self.untouched) {
            self.original.cut(offset, len).check(&contents[offset..][..len]);
        }
        let count = u64::from_ne_bytes(*contents.first_chunk().unwrap());
        assert!((self.found.len() as u64..=self.increments).contains(&count), "a wrong count");
    }
}

impl Run {
    pub fn expose(&mut self, at: usize) {
        let Some(connection) = self.any_connection(at) else { return };
        let len = self.size_up_to(self.limit(at, connection)).max(4 * COUNTER);
        let bytes = self.fresh_bytes(len);
        let Some(buf) = self.fill(at, bytes, false) else { return };
        let pending =
            Pending { ring: 1, body: Some(bytes), ..Pending::on(Task::Expose, connection) };
        self.submit(at, Op::expose(connection, buf, Rights::ALL), pending);
    }

    pub fn on_exposed(&mut self, at: usize, id: Id, region: Region, original: Bytes) {
        // `Relaxed`: the whole simulation is one thread.
        region.atomic(0).unwrap().store(0, Relaxed);
        let (connection, handle) = (region.connection(), region.handle());
        let exposure = Exposure {
            owner: at,
            region: Some(region),
            handle,
            original,
            last_contents: None,
            cursor: original.len / 2,
            untouched: Vec::new(),
            increments: 0,
            found: BTreeSet::new(),
        };
        self.exposures.insert(id, exposure);
        if self.is_random() {
            self.send(at, connection, 0, Some(id));
        }
    }

    pub fn retire_region(&mut self, at: usize) {
        let mut own = self.exposures.iter_mut().filter(|(_, it)| it.owner == at);
        let Some((&id, exposure)) = own.find(|(_, it)| it.region.is_some()) else { return };
        exposure.audit();
        if let Some(region) = exposure.region.take().filter(|_| self.rng.bool()) {
            let pending = Pending { ring: 1, ..Pending::new(Task::Revoke { exposure: id }) };
            self.submit(at, Op::revoke(region), pending);
        }
    }

    pub fn use_region(&mut self, at: usize) -> Option<Id> {
        let newest = self.peers[at].known.iter().rev().take(3);
        let &(connection, id) = self.rng.choice(newest)?;
        let Exposure { handle, original, cursor, increments, .. } = self.exposures[&id];
        let (op, pending) = match self.rng.u8(..6) {
            0 | 1 => {
                let len = self.size_up_to(original.len / 2 - COUNTER);
                let offset = self.rng.usize(COUNTER..=original.len / 2 - len);
                let (into, sink) = self.destination(at, len)?;
                let task = Task::Read { expected: original.cut(offset, len) };
                let pending = Pending { sink: Some(sink), ..Pending::on(task, connection) };
                (Op::read(connection, handle, offset as u64, into), pending)
            }
            2 | 3 => {
                let len = self.size_up_to(original.len - cursor);
                let (from, bytes) = self.body(at, len, false)?;
                self.exposures.get_mut(&id)?.cursor += bytes.len;
                let task = Task::Write { exposure: id, offset: cursor };
                let pending = Pending { body: Some(bytes), ..Pending::on(task, connection) };
                (Op::write(connection, handle, cursor as u64, from), pending)
            }
            4 => {
                let op = Op::flush(connection, handle, 0, original.len as u64, Flush::Visible);
                (op, Pending::on(Task::Flush { after: self.last_id }, connection))
            }
            _ => {
                self.exposures.get_mut(&id)?.increments += 1;
                let expected = self.one_in(2).then_some(increments);
                let op = match expected {
                    Some(word) => Op::compare_swap(connection, handle, 0, word, word + 1),
                    None => Op::fetch_add(connection, handle, 0, 1),
                };
                (op, Pending::on(Task::Increment { exposure: id, expected }, connection))
            }
        };
        let pending = self.on_data_ring(pending);
        self.submit(at, op, pending)
    }

    pub fn on_one_sided(&mut self, at: usize, pending: &Pending, completion: &mut Completion) {
        let not_sent = completion.result.as_ref().is_err_and(|it| it.outcome() == Outcome::NotSent);
        match (pending.task, &completion.result) {
            (Task::Read { expected }, Ok(Event::Done)) => {
                self.check_sink(pending.sink.as_ref().unwrap(), &completion.destination, expected);
            }
            (Task::Write { exposure, offset }, Ok(Event::Done)) => {
                if let Some((contents, bytes)) =
                    self.exposures[&exposure].contents().zip(pending.body)
                {
                    bytes.check(&contents[offset..][..bytes.len]);
                }
            }
            (Task::Flush { after }, Ok(Event::Done)) => {
                let mut earlier = self.peers[at].open.range(..=after).map(|(_, it)| it);
                let is_passed = |it: &&Pending| {
                    matches!(it.task, Task::Write { .. })
                        && (it.ring, it.connection) == (pending.ring, pending.connection)
                };
                assert!(earlier.find(is_passed).is_none(), "a flush passed a write");
            }
            (Task::Write { exposure, offset }, _) if not_sent => {
                let untouched = &mut self.exposures.get_mut(&exposure).unwrap().untouched;
                untouched.push((offset, pending.body.unwrap().len));
            }
            (Task::Increment { exposure, expected }, &Ok(Event::Value(word))) => {
                let found = &mut self.exposures.get_mut(&exposure).unwrap().found;
                let has_added = expected.is_none_or(|expected| expected == word);
                assert!(!has_added || found.insert(word), "two increments found {word}");
            }
            (Task::Increment { exposure, .. }, _) if not_sent => {
                self.exposures.get_mut(&exposure).unwrap().increments -= 1;
            }
            (Task::Revoke { exposure }, Ok(Event::Done)) => {
                let exposure = self.exposures.get_mut(&exposure).unwrap();
                exposure.last_contents = completion.body.as_deref().map(<[u8]>::to_vec);
                exposure.audit();
                self.reuse(at, completion.body.take().into());
            }
            (_, Err(_)) => {}
            _ => panic!("{pending:?} ended with {completion:?}"),
        }
    }
}
