//! Buffers to answer in. Gateways take turns at them, and none holds more than it leaves free, so one
//! that is slow or dead keeps no other waiting.

use super::workers::Job;
use crate::block::RawTag;
use crate::protocol::{MAX_DATA, Verb};
use anyhow::Result;
use std::collections::{HashMap, VecDeque};
use verbring::{Connection, ErrorKind, Pool};

/// Holds the report of a disk with the most nodes several times over.
const REPORT_ROOM: usize = 16 << 10;

pub(super) struct ReplyRoom {
    free: usize,
    /// The bytes of each gateway's replies, from their allocation until they have left.
    held: HashMap<Connection, usize>,
    /// The jobs that wait for a buffer, by gateway. The first has the next turn.
    starved: VecDeque<VecDeque<Job>>,
}

impl ReplyRoom {
    pub(super) fn new(send_bytes: usize) -> Self {
        Self { free: send_bytes, held: HashMap::new(), starved: VecDeque::new() }
    }

    pub(super) fn push(&mut self, job: Job) {
        let gateway = job.request.connection();
        match self.starved.iter_mut().find(|jobs| jobs[0].request.connection() == gateway) {
            Some(jobs) => jobs.push_back(job),
            None => self.starved.push_back([job].into()),
        }
    }

    /// The next job that can have its buffer now. An exhausted pool is back-pressure.
    pub(super) fn next(&mut self, pool: &Pool) -> Result<Option<Job>> {
        let may_have = |job: &Job| {
            let held = self.held.get(&job.request.connection());
            held.is_none_or(|held| held + 2 * reply_len(job) <= self.free)
        };
        let Some(turn) = self.starved.iter().position(|jobs| may_have(&jobs[0])) else {
            return Ok(None);
        };
        let len = reply_len(&self.starved[turn][0]);
        let reply = match pool.alloc_reply(len) {
            // A worker may have dropped a buffer that is still counted.
            Ok(_) if len > self.free => return Ok(None),
            Err(error) if error.kind() == ErrorKind::Exhausted => return Ok(None),
            reply => Some(reply?),
        };
        let mut jobs = self.starved.remove(turn).expect("it was found");
        let job = jobs.pop_front().expect("no queue is empty");
        self.starved.extend((!jobs.is_empty()).then_some(jobs));
        *self.held.entry(job.request.connection()).or_default() += len;
        self.free -= len;
        Ok(Some(Job { reply, room: len, ..job }))
    }

    /// For the `room` of a job whose answer has left.
    pub(super) fn give_back(&mut self, gateway: Connection, room: usize) {
        self.free += room;
        self.held.entry(gateway).and_modify(|held| *held -= room);
        if self.held.get(&gateway) == Some(&0) {
            self.held.remove(&gateway);
        }
    }
}

fn reply_len(Job { header, .. }: &Job) -> usize {
    match header.verb {
        Verb::Read => header.len.get() as usize,
        Verb::Tags => header.blocks().count() * size_of::<RawTag>(),
        Verb::List => MAX_DATA as usize,
        _ => REPORT_ROOM,
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::protocol::Header;
    use verbring::{Client, Config, Mode, Request};

    #[test]
    fn a_gateway_that_takes_no_replies_leaves_room_for_the_others() {
        let client = Client::attach(Mode::Embedded, Config::small()).unwrap();
        let mut room = ReplyRoom::new(client.config().send_bytes);
        for gateway in [1, 2].into_iter().flat_map(|it| [it; 100]) {
            let request = Request::from_bits([gateway, 0, 0]);
            let header = Header::new(Verb::List, 0..0);
            let (replica, body, sums, reply) = Default::default();
            room.push(Job { request, header, replica, body, sums, reply, room: 0 });
        }
        let (mut kept, mut served) = (Vec::new(), 0);
        while let Some(job) = room.next(client.pool()).unwrap() {
            if job.request.connection().to_bits() == 1 {
                kept.push(job);
            } else {
                room.give_back(job.request.connection(), job.room);
                served += 1;
            }
        }
        assert_eq!((kept.len(), served), (16, 100));
        room.give_back(kept[0].request.connection(), kept[0].room);
        assert!(room.next(client.pool()).unwrap().is_some());
    }
}
