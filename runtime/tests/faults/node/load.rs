//! A load of every operation in every size, with every byte checked.

use super::Role;
use super::books::{Books, Breach, Purpose, verify};
use crate::order::{COUNTER, Order, REGION_LEN, Verb, region_bytes};
use crate::support::{Bytes, MAX_MESSAGE, PATIENCE, SMALL};
use std::time::{Duration, Instant};
use verbring::{Buffers, Completion, Connection, Event, Op, Part, RegionHandle};

/// Operations under way on each connection.
const DEPTH: usize = 6;
const REDIAL_AFTER: Duration = Duration::from_millis(100);

#[derive(Clone, Copy, Debug)]
pub enum Work {
    Connect,
    Call(Order),
    Read(Bytes),
    /// With how often this region's counter had been asked to rise, this time included.
    Count(u64),
    Other,
}

#[derive(Default)]
struct Target {
    addresses: String,
    has_all_paths: bool,
    connect: Option<u64>,
    dialled_at: Option<Instant>,
    connection: Option<Connection>,
    expose: Option<u64>,
    region: Option<RegionHandle>,
    counted: u64,
    in_flight: usize,
    successes: u64,
}

pub struct Load {
    targets: Vec<Target>,
    is_rough: bool,
    pause: Duration,
    /// `None` once it is stopped.
    next_burst: Option<Instant>,
    last_seed: usize,
    dice: fastrand::Rng,
}

impl Load {
    pub fn new(role: &Role) -> Self {
        let target = |addresses: &String| Target {
            addresses: addresses.clone(),
            has_all_paths: role.dial_all_paths.contains(addresses),
            ..Target::default()
        };
        Self {
            targets: role.dial.iter().chain(&role.dial_all_paths).map(target).collect(),
            is_rough: role.is_rough,
            pause: role.pause,
            next_burst: (!role.dial.is_empty()).then(Instant::now),
            last_seed: 0,
            dice: fastrand::Rng::with_seed(role.seed),
        }
    }

    pub fn stop(&mut self) {
        self.next_burst = None;
    }

    pub fn successes(&self) -> Vec<u64> {
        self.targets.iter().map(|target| target.successes).collect()
    }

    pub fn any_connection(&mut self) -> Option<Connection> {
        self.dice.choice(&self.targets)?.connection
    }

    /// Returns how long it has nothing more to do.
    pub fn top_up(&mut self, books: &mut Books) -> Duration {
        let now = Instant::now();
        let Some(next_burst) = self.next_burst else { return Duration::MAX };
        if now < next_burst {
            return next_burst - now;
        }
        for nth in 0..self.targets.len() {
            let target = &mut self.targets[nth];
            if !books.is_open(target.connect)
                && target.dialled_at.is_none_or(|at| now > at + REDIAL_AFTER)
            {
                let connect = Op::connect(&target.addresses).reconnect();
                let connect = if target.has_all_paths { connect.all_paths() } else { connect };
                target.connect = books.submit(connect, Purpose::Load(nth, Work::Connect), None);
                target.dialled_at = Some(now);
            }
            (target.in_flight..DEPTH).for_each(|_| _ = self.submit(books, nth));
        }
        self.next_burst = Some(now + self.pause);
        self.pause
    }

    fn submit(&mut self, books: &mut Books, nth: usize) -> Option<()> {
        let (target, dice) = (&mut self.targets[nth], &mut self.dice);
        let connection = target.connection?;
        let longest = dice.choice([0, 64, SMALL, SMALL + 8, 8 * SMALL, 8 * SMALL, MAX_MESSAGE])?;
        let len = if dice.bool() { longest } else { dice.usize(..=longest) };
        self.last_seed += 1;
        let (echo, fetch) =
            (Verb::Echo.of(len, self.last_seed), Verb::Fetch.of(len, self.last_seed));
        let offset = dice.usize(..=REGION_LEN.saturating_sub(len));
        let (at, there) = (offset as u64, region_bytes(offset, len.min(REGION_LEN)));
        let forward = Order { verb: dice.choice([Verb::Forward, Verb::ForwardTwice])?, ..echo };
        let headers = [echo.header(), fetch.header(), Verb::Expose.header(), forward.header()];
        let (call, send) = (Op::call(connection), Op::send(connection).header(&headers[0]));
        let room = |len: usize| books.ring.pool().alloc(len).ok();
        let (op, work) = match (dice.u8(..12), target.region) {
            (_, None) if !books.is_open(target.expose) => {
                (call.header(&headers[2]), Work::Call(Verb::Expose.of(0, 0)))
            }
            (0, Some(region)) => {
                (Op::read(connection, region, at, room(there.len)?), Work::Read(there))
            }
            (1, Some(region)) => {
                (Op::write(connection, region, at, books.buf(there)?), Work::Other)
            }
            (choice @ (2 | 3), Some(region)) => {
                let (word, before) = (COUNTER as u64, target.counted);
                target.counted += 1;
                let add = Op::fetch_add(connection, region, word, 1);
                let swap = Op::compare_swap(connection, region, word, before, before + 1);
                (if choice == 2 { add } else { swap }, Work::Count(target.counted))
            }
            (4, _) => (send.body(books.buf(echo.bytes())?), Work::Other),
            (5, _) => (send.receipt().body(books.buf(echo.bytes())?), Work::Other),
            (6, _) => (call.header(&headers[1]).destination(room(len)?), Work::Call(fetch)),
            (7, _) => {
                let half = |start, len| books.buf(echo.bytes().cut(start, len)).map(Part::from);
                let list = vec![half(0, len / 2)?, half(len / 2, len - len / 2)?];
                (call.header(&headers[0]).body(list), Work::Call(echo))
            }
            (8..=10, _) if self.is_rough => {
                (call.header(&headers[3]).body(books.buf(echo.bytes())?), Work::Call(forward))
            }
            _ => (call.header(&headers[0]).body(books.buf(echo.bytes())?), Work::Call(echo)),
        };
        let timeout = match self.is_rough {
            true => Duration::from_micros(dice.choice([200, 2000, 100_000, 2_000_000, 2_000_000])?),
            false => PATIENCE,
        };
        let ticket = books.submit(op.timeout(timeout), Purpose::Load(nth, work), Some(timeout))?;
        target.in_flight += 1;
        if matches!(work, Work::Call(Order { verb: Verb::Expose, .. })) {
            target.expose = Some(ticket);
        }
        if self.is_rough && dice.u8(..32) == 0 {
            books.submit(Op::cancel(ticket), Purpose::Serve, Some(Duration::ZERO));
        }
        Some(())
    }

    pub fn handle(&mut self, books: &mut Books, nth: usize, work: Work, completion: Completion) {
        let target = &mut self.targets[nth];
        let Completion { connection, result, header, body, destination, .. } = completion;
        if let Work::Connect = work {
            target.connection = matches!(result, Ok(Event::Connected)).then_some(connection);
            return target.region = None;
        }
        target.in_flight -= 1;
        let Ok(event) = result else { return books.report.failures += 1 };
        target.successes += 1;
        let found = body.or(Buffers::into_buf(destination));
        let found = found.as_deref().unwrap_or_default();
        match (work, event) {
            (Work::Call(_), _) if *header == *b"later" => {}
            (Work::Call(Order { verb: Verb::Expose, .. }), _) => {
                let handle = u64::from_le_bytes(header[..].try_into().unwrap());
                (target.region, target.counted) = (Some(RegionHandle::from_bits(handle)), 0);
            }
            (Work::Call(order), Event::Reply(len)) => {
                verify(order.bytes(), &found[..len], order);
                books.report.forwarded +=
                    u64::from(matches!(order.verb, Verb::Forward | Verb::ForwardTwice));
            }
            (Work::Read(bytes), _) => verify(bytes, found, work),
            (Work::Count(asked), Event::Value(before)) if before >= asked => {
                Breach::WrongBytes.exit("an atomic took effect twice");
            }
            _ => {}
        }
    }
}
