//! The two applications. In each turn a side runs until its ring is dry.

use std::hint::black_box;
use verbring::{Completion, Connection, Event, MAX_HEADER, Op, Result, Ring};

pub struct Caller {
    ring: Ring,
    connections: Vec<Connection>,
    /// The index of the next call's connection.
    turn: usize,
    /// Calls to make besides one for each reply.
    unstarted: usize,
    body: usize,
}

impl Caller {
    pub fn new(ring: Ring, connections: Vec<Connection>, depth: usize, body: usize) -> Self {
        Self { ring, connections, turn: 0, unstarted: depth, body }
    }

    /// Reaps the replies, which it counts, and makes a call in place of each.
    #[inline(always)]
    pub fn call(&mut self) -> Result<usize> {
        let ring = &mut self.ring;
        let (mut replies, mut completion) = (0, Completion::default());
        while ring.complete_into(&mut completion) {
            black_box(&completion.header);
            replies += usize::from(matches!(completion.result, Ok(Event::Reply(0))));
        }
        let calls = replies + std::mem::take(&mut self.unstarted);
        let call = |connection| Op::call(connection).header(black_box(&[7; MAX_HEADER]));
        let mut next = || {
            self.turn = if self.turn + 1 < self.connections.len() { self.turn + 1 } else { 0 };
            self.connections[self.turn]
        };
        // A loop for each shape, so that choosing is not counted for every call.
        match (self.body, &self.connections[..]) {
            (0, &[connection]) => {
                for _ in 0..calls {
                    ring.push(call(connection))?;
                }
            }
            (0, _) => {
                for _ in 0..calls {
                    ring.push(call(next()))?;
                }
            }
            (len, _) => {
                for _ in 0..calls {
                    let body = ring.pool().alloc(len)?;
                    ring.push(call(next()).body(body))?;
                }
            }
        }
        ring.flush();
        Ok(replies)
    }
}

#[inline(always)]
pub fn serve(ring: &mut Ring) -> Result<()> {
    let mut completion = Completion::default();
    while ring.complete_into(&mut completion) {
        if let Ok(Event::Request(request)) = completion.result {
            ring.push(Op::reply(request).header(&completion.header))?;
        }
    }
    Ok(())
}

#[inline(never)]
pub fn counted_client(caller: &mut Caller) -> Result<usize> {
    caller.call()
}

#[inline(never)]
pub fn counted_server(ring: &mut Ring) -> Result<()> {
    serve(ring)
}
