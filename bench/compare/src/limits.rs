//! What the hardware and the kernel can do with nothing on top, timed as the bench times itself.

use crate::Result;
use crate::figures::{self, Figures, Metric};
use crate::subject::Setting;
use clap::Subcommand;
use io_uring::{IoUring, opcode};
use std::hint::{black_box, spin_loop};
use std::io::{self, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::thread;
use verbring::pin_to_cpu;
use verbring_bench::{Clock, Latencies};

/// Completions for each clock reading, as in the bench.
const BATCH: u64 = 16;
const ENTRIES: usize = 256;
const COPY: usize = 4 << 20;

#[derive(Subcommand)]
pub enum Limit {
    /// Two threads that echo 64-byte entries through a pair of rings
    Ring { depth: u8 },
    /// io_uring's nop, through a pinned SQPOLL thread
    Sqpoll { depth: u8 },
    /// A 64-byte echo over loopback TCP, both ends spinning
    RawSocket,
    /// The same, both ends blocking
    BlockingSocket,
    /// Copying 4 MiB between the same two buffers
    Memcpy,
}

impl Limit {
    pub fn run(&self, setting: &Setting) -> Result<Figures> {
        pin_to_cpu(setting.cpus[0])?;
        match *self {
            Self::Ring { depth } => ring(depth.max(1).into(), setting),
            Self::Sqpoll { depth } => sqpoll(depth.max(1).into(), setting),
            Self::RawSocket => socket(true, setting),
            Self::BlockingSocket => socket(false, setting),
            Self::Memcpy => memcpy(setting),
        }
    }
}

/// Something with operations in flight.
trait Pipeline {
    fn start(&mut self, count: u64) -> io::Result<()>;

    /// Waits for one operation to end, and takes up to `most`; returns how many.
    fn finish(&mut self, most: u64) -> io::Result<u64>;
}

/// Keeps `depth` operations in flight. The latencies mean something at depth 1 only.
fn measure(mut pipeline: impl Pipeline, depth: u64, setting: &Setting) -> Result<Figures> {
    let (clock, mut figures) = (Clock::default(), Figures::new());
    pipeline.start(depth)?;
    for time in [setting.warmup(), setting.time] {
        let (mut latencies, mut finished) = (Latencies::default(), 0);
        let began = clock.now();
        let (mut now, ends) = (began, began + time.as_nanos() as u64);
        while now < ends {
            let count = pipeline.finish(depth.min(BATCH))?;
            let before = std::mem::replace(&mut now, clock.now());
            pipeline.start(count)?;
            latencies.record(now.saturating_sub(before), 1);
            finished += count;
        }
        figures = if depth == 1 { figures::of_latencies(&latencies) } else { Figures::new() };
        figures.insert(Metric::Rate, finished as f64 * 1e9 / (now - began) as f64);
    }
    Ok(figures)
}

/// Runs `work` on the second CPU, until it or the process ends.
fn on_other_cpu(setting: &Setting, work: impl FnOnce() + Send + 'static) {
    let cpu = setting.cpus[1];
    thread::spawn(move || {
        pin_to_cpu(cpu).expect("the CPU is one of those allowed");
        work();
    });
}

/// A cache line whose first word, written last, counts the entries so far.
#[repr(align(64))]
struct Entry([AtomicU64; 8]);

struct Queue {
    entries: &'static [Entry; ENTRIES],
    position: u64,
}

impl Queue {
    /// Its two ends.
    fn new() -> [Self; 2] {
        let entries = &*Box::leak(Box::new(std::array::from_fn(|_| Entry(Default::default()))));
        [(); 2].map(|()| Self { entries, position: 0 })
    }

    /// The depth keeps the ring from filling.
    fn push(&mut self, words: [u64; 7]) {
        let [stamp, payload @ ..] = &self.entries[self.position as usize % ENTRIES].0;
        self.position += 1;
        // Relaxed, then Release: the stamp publishes the payload.
        payload.iter().zip(words).for_each(|(slot, word)| slot.store(word, Relaxed));
        stamp.store(self.position, Release);
    }

    fn pop(&mut self) -> Option<[u64; 7]> {
        let [stamp, payload @ ..] = &self.entries[self.position as usize % ENTRIES].0;
        // Acquire, then Relaxed: pairs with `push`.
        (stamp.load(Acquire) == self.position + 1).then(|| {
            self.position += 1;
            payload.each_ref().map(|word| word.load(Relaxed))
        })
    }
}

struct Rings {
    out: Queue,
    back: Queue,
}

impl Pipeline for Rings {
    fn start(&mut self, count: u64) -> io::Result<()> {
        (0..count).for_each(|number| self.out.push([number; 7]));
        Ok(())
    }

    fn finish(&mut self, most: u64) -> io::Result<u64> {
        while black_box(self.back.pop()).is_none() {
            spin_loop();
        }
        Ok(1 + (1..most).map_while(|_| black_box(self.back.pop())).count() as u64)
    }
}

fn ring(depth: u64, setting: &Setting) -> Result<Figures> {
    let ([out, mut requests], [mut replies, back]) = (Queue::new(), Queue::new());
    on_other_cpu(setting, move || {
        loop {
            requests.pop().map_or_else(spin_loop, |words| replies.push(words));
        }
    });
    measure(Rings { out, back }, depth, setting)
}

impl Pipeline for IoUring {
    fn start(&mut self, count: u64) -> io::Result<()> {
        let (nop, mut queue) = (opcode::Nop::new().build(), self.submission());
        for _ in 0..count {
            // SAFETY: a nop refers to no memory.
            unsafe { queue.push(&nop) }.map_err(io::Error::other)?;
        }
        drop(queue);
        // This enters the kernel only if the poller has gone to sleep.
        self.submit().map(drop)
    }

    fn finish(&mut self, most: u64) -> io::Result<u64> {
        let mut queue = self.completion();
        while queue.is_empty() {
            queue.sync();
        }
        queue.by_ref().take(most as usize).try_fold(0, |count, end| match end.result() {
            0 => Ok(count + 1),
            error => Err(io::Error::from_raw_os_error(-error)),
        })
    }
}

fn sqpoll(depth: u64, setting: &Setting) -> Result<Figures> {
    let mut builder = IoUring::builder();
    let ring =
        builder.setup_sqpoll(1000).setup_sqpoll_cpu(setting.cpus[1] as u32).build(ENTRIES as u32);
    let refused = |error| format!("io_uring with SQPOLL: {error}; run where it is allowed");
    measure(ring.map_err(refused)?, depth, setting)
}

impl Pipeline for TcpStream {
    fn start(&mut self, _: u64) -> io::Result<()> {
        self.write_all(&[0; 64])
    }

    fn finish(&mut self, _: u64) -> io::Result<u64> {
        let (mut message, mut filled) = ([0; 64], 0);
        while filled < message.len() {
            match self.read(&mut message[filled..]) {
                Ok(0) => return Err(io::ErrorKind::UnexpectedEof.into()),
                Ok(len) => filled += len,
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
                Err(error) => return Err(error),
            }
        }
        Ok(1)
    }
}

fn socket(spins: bool, setting: &Setting) -> Result<Figures> {
    let listener = TcpListener::bind("127.0.0.1:0")?;
    let client = TcpStream::connect(listener.local_addr()?)?;
    let (mut server, _) = listener.accept()?;
    for end in [&client, &server] {
        end.set_nodelay(true)?;
        end.set_nonblocking(spins)?;
    }
    on_other_cpu(
        setting,
        move || while server.finish(1).and_then(|one| server.start(one)).is_ok() {},
    );
    measure(client, 1, setting)
}

struct Copies([Vec<u8>; 2]);

impl Pipeline for Copies {
    fn start(&mut self, _: u64) -> io::Result<()> {
        Ok(())
    }

    fn finish(&mut self, _: u64) -> io::Result<u64> {
        let [from, to] = black_box(&mut self.0);
        to.copy_from_slice(from);
        Ok(1)
    }
}

fn memcpy(setting: &Setting) -> Result<Figures> {
    let figures = measure(Copies([vec![1; COPY], vec![2; COPY]]), 1, setting)?;
    Ok([(Metric::Bandwidth, figures[&Metric::Rate] * COPY as f64)].into())
}
