//! Calls an echo server with a 64-byte header, one call at a time, and prints the mean round trip
//! in nanoseconds: `round-trip shm://echo 500 ring` (or `tokio`) runs for 500 ms.
//! `examples/c/round-trip.c` is the same loop in C.

use std::time::{Duration, Instant};
use verbring::{Client, Completion, Config, Mode, Op, Result, tokio::SharedRing};

const HEADER: [u8; 64] = [7; 64];
/// Calls between looks at the clock.
const BATCH: u32 = 100;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let usage = "usage: round-trip ADDRESS MILLISECONDS ring|tokio";
    let [address, milliseconds, through] = arguments.as_slice() else { return Err(usage.into()) };
    let duration = Duration::from_millis(milliseconds.parse()?);
    let client = Client::attach(Mode::Embedded, Config::default())?;
    let mean = match through.as_str() {
        "ring" => through_ring(&client, address, duration)?,
        "tokio" => through_tokio(client, address.clone(), duration)?,
        _ => return Err(usage.into()),
    };
    println!("{mean:.1}");
    Ok(())
}

fn through_ring(client: &Client, address: &str, duration: Duration) -> Result<f64> {
    let mut ring = client.ring()?;
    ring.submit(Op::connect(address))?;
    let connected = ring.wait()?;
    connected.result?;
    let mut reply = Completion::default();
    let mut stopwatch = Stopwatch::new(duration);
    while stopwatch.wants_batch() {
        for _ in 0..BATCH {
            ring.submit(Op::call(connected.connection).header(&HEADER))?;
            ring.wait_into(&mut reply, None);
            reply.result.as_ref().map_err(Clone::clone)?;
            assert_eq!(reply.header.len(), HEADER.len());
        }
    }
    Ok(stopwatch.mean())
}

#[tokio::main(flavor = "current_thread")]
async fn through_tokio(client: Client, address: String, duration: Duration) -> Result<f64> {
    let calls = tokio::spawn(async move {
        let ring = SharedRing::new(&client)?;
        let connection = ring.connect(&address).await?;
        let mut stopwatch = Stopwatch::new(duration);
        while stopwatch.wants_batch() {
            for _ in 0..BATCH {
                assert_eq!(ring.call(connection, &HEADER, None).await?.header.len(), HEADER.len());
            }
        }
        Ok(stopwatch.mean())
    });
    calls.await.expect("no panic")
}

struct Stopwatch {
    duration: Duration,
    start: Instant,
    /// How many have been started. The first is the warm-up.
    batches: u32,
}

impl Stopwatch {
    fn new(duration: Duration) -> Self {
        Self { duration, start: Instant::now(), batches: 0 }
    }

    fn wants_batch(&mut self) -> bool {
        if self.batches == 1 {
            self.start = Instant::now();
        }
        let wants = self.batches <= 1 || self.start.elapsed() < self.duration;
        self.batches += u32::from(wants);
        wants
    }

    fn mean(&self) -> f64 {
        self.start.elapsed().as_nanos() as f64 / f64::from(self.batches - 1) / f64::from(BATCH)
    }
}
