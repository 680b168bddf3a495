//! Calls an echo server in three ways, and prints the mean nanoseconds for a call:
//! `round-trip shm://echo 500` gives each 500 ms. Every call has a 64-byte header. They go one
//! at a time, then one at a time with a 4 KiB body, then 32 at a time.
//! `examples/c/round-trip.c` has the same loops in C.

use std::time::{Duration, Instant};
use verbring::{Client, Completion, Config, Connection, Mode, Op, Result, Ring};

const HEADER: [u8; 64] = [7; 64];
/// Calls between looks at the clock.
const LAP: u32 = 128;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let usage = "usage: round-trip ADDRESS MILLISECONDS";
    let [address, milliseconds] = arguments.as_slice() else { return Err(usage.into()) };
    let duration = Duration::from_millis(milliseconds.parse()?);
    let client = Client::attach(Mode::Embedded, Config::default())?;
    let mut ring = client.ring()?;
    ring.submit(Op::connect(address))?;
    let Completion { connection, result, .. } = ring.wait()?;
    result?;
    let small = through_ring::<0, 1>(&mut ring, connection, duration)?;
    let with_bodies = through_ring::<4096, 1>(&mut ring, connection, duration)?;
    let batched = through_ring::<0, 32>(&mut ring, connection, duration)?;
    println!("{small:.1} {with_bodies:.1} {batched:.1}");
    Ok(())
}

fn through_ring<const BODY_LEN: usize, const AT_A_TIME: u32>(
    ring: &mut Ring,
    connection: Connection,
    duration: Duration,
) -> Result<f64> {
    let mut reply = Completion::default();
    let mut stopwatch = Stopwatch::new(duration);
    while stopwatch.wants_lap() {
        for _ in 0..LAP / AT_A_TIME {
            for _ in 0..AT_A_TIME {
                let mut call = Op::call(connection).header(&HEADER);
                if BODY_LEN != 0 {
                    call = call.body(ring.pool().alloc(BODY_LEN)?);
                }
                ring.push(call)?;
            }
            ring.flush();
            for _ in 0..AT_A_TIME {
                ring.wait_into(&mut reply, None);
                reply.result.as_ref().map_err(Clone::clone)?;
                assert_eq!(reply.header.len(), HEADER.len());
                assert!(BODY_LEN == 0 || reply.body.as_ref().is_some_and(|b| b.len() == BODY_LEN));
            }
        }
    }
    Ok(stopwatch.mean())
}

struct Stopwatch {
    duration: Duration,
    start: Instant,
    /// How many have been started. The first is the warm-up.
    laps: u32,
}

impl Stopwatch {
    fn new(duration: Duration) -> Self {
        Self { duration, start: Instant::now(), laps: 0 }
    }

    fn wants_lap(&mut self) -> bool {
        if self.laps == 1 {
            self.start = Instant::now();
        }
        let wants = self.laps <= 1 || self.start.elapsed() < self.duration;
        self.laps += u32::from(wants);
        wants
    }

    fn mean(&self) -> f64 {
        self.start.elapsed().as_nanos() as f64 / f64::from(self.laps - 1) / f64::from(LAP)
    }
}
