//! The memory that one-sided operations work on.

use crate::case::Operation;
use crate::hello::Hello;
use crate::pattern;
use std::time::Duration;
use verbring::{Client, Connection, Error, ErrorKind, Event, Op, Region, Result, Rights};

/// Bounds how long a stalled peer keeps the server from the others.
const DEADLINE: Duration = Duration::from_secs(5);

/// Regions keep slots of the ring that exposed them, so this borrows one that does not serve.
pub(super) fn expose(
    client: &Client,
    connection: Connection,
    hello: &Hello,
    op: Operation,
) -> Result<Region> {
    let mut memory = client.pool().alloc(hello.region_size.get() as usize)?;
    match op {
        Operation::Read => pattern::fill(&mut memory, !pattern::scramble(hello.first.get())),
        _ => memory.fill(0),
    }
    let mut ring = client.ring()?;
    ring.submit(Op::expose(connection, memory, Rights::ALL).timeout(DEADLINE))?;
    match ring.wait()?.result? {
        Event::Exposed(region) => Ok(region),
        _ => Err(ErrorKind::Protocol.into()),
    }
}

/// Fits a header.
pub(super) fn refusal(error: &Error) -> &'static str {
    match error.kind() {
        ErrorKind::Exhausted | ErrorKind::TooLarge | ErrorKind::RingFull => {
            "it has no room; lower --size, --depth or --connections"
        }
        _ => "it cannot expose memory; run `verbring doctor` there",
    }
}
