//! `--verify` bites: a relay between the bench and its server spoils one payload.

use crate::support::*;
use std::time::Duration;
use verbring::{Client, Completion, Config, Connection, Event, Mode, Op, Region, Rights, Ring};

/// The payload that is spoiled, counting from 1.
const VICTIM: usize = 7;

#[derive(Clone, Copy, PartialEq)]
enum Harm {
    None,
    FlipInRequest,
    FlipInReply,
    FlipInHeader,
    /// Passes on the request before it once more.
    Stale,
    /// Exposes memory of its own, which holds the wrong bytes.
    WrongRegion,
}

struct Relay {
    front: Ring,
    back: Ring,
    server: Connection,
    harm: Harm,
    passed: usize,
    previous: Vec<u8>,
    region: Option<Region>,
}

impl Relay {
    fn with(&self, op: Op<'static>, payload: &[u8]) -> Op<'static> {
        op.body(self.back.pool().copy(payload).unwrap())
    }

    fn ask(&mut self, op: Op<'_>) -> Completion {
        self.back.submit(op).unwrap();
        self.back.wait().unwrap()
    }

    fn spoil(&self, mut payload: Vec<u8>, harm: Harm) -> Vec<u8> {
        if self.harm == harm && self.passed == VICTIM {
            *payload.last_mut().unwrap() ^= 1;
        }
        payload
    }

    fn pass_request(&mut self, op: Op<'static>, request: &Completion) -> Completion {
        self.passed += 1;
        let payload = request.body.as_deref().unwrap_or_default().to_vec();
        let previous = std::mem::replace(&mut self.previous, payload.clone());
        let is_stale = self.harm == Harm::Stale && self.passed == VICTIM;
        let payload = if is_stale { previous } else { self.spoil(payload, Harm::FlipInRequest) };
        let header = self.spoil(request.header.to_vec(), Harm::FlipInHeader);
        self.ask(self.with(op, &payload).header(&header))
    }

    fn handle(&mut self, event: &Completion, server_address: &str) {
        let (header, answer);
        let op = match event.result {
            Ok(Event::Incoming) => {
                answer = self.ask(Op::connect(server_address).header(&event.header));
                self.server = answer.connection;
                Op::accept(event.connection).header(&answer.header)
            }
            Ok(Event::Message) => {
                return drop(self.pass_request(Op::send(self.server).receipt(), event));
            }
            Ok(Event::Request(request)) if self.harm == Harm::WrongRegion => {
                let memory = self.back.pool().copy(&[1; 1 << 16]).unwrap();
                let exposed = self.ask(Op::expose(event.connection, memory, Rights::ALL));
                let Ok(Event::Exposed(region)) = exposed.result else { panic!("{exposed:?}") };
                header = self.region.insert(region).handle().to_bits().to_le_bytes();
                Op::reply(request).header(&header)
            }
            Ok(Event::Request(request)) => {
                answer = self.pass_request(Op::call(self.server), event);
                let body = answer.body.as_deref().unwrap_or_default().to_vec();
                let body = self.spoil(body, Harm::FlipInReply);
                self.with(Op::reply(request), &body).header(&answer.header)
            }
            _ => return,
        };
        self.front.submit(op).unwrap();
    }
}

fn run_through_relay(server_address: &str, op: &str, harm: Harm) -> Ended {
    let mut config = Config::default();
    (config.max_message, config.send_bytes, config.receive_bytes) = (1 << 20, 2 << 20, 2 << 20);
    config.small_buffers = 16;
    let client = Client::attach(Mode::Embedded, config).unwrap();
    let (mut front, back) = (client.ring().unwrap(), client.ring().unwrap());
    let address = fresh_address("shm");
    front.submit(Op::receive()).unwrap();
    front.submit(Op::listen(&address)).unwrap();
    front.wait().unwrap().result.unwrap();
    let server = Connection::NONE;
    let mut relay =
        Relay { front, back, server, harm, passed: 0, previous: Vec::new(), region: None };

    let options = format!("run {address} --op {op} -s 10000 -n 10 --warmup 0 --verify --json");
    let mut bench = Bench::start(&options);
    while bench.0.process.try_wait().unwrap().is_none() {
        if let Some(event) = relay.front.wait_for(Duration::from_millis(10)) {
            relay.handle(&event, server_address);
        }
    }
    bench.end()
}

#[test]
fn one_spoiled_payload_fails_the_run() {
    let _turn = take_turn();
    let (_server, address) = Bench::serve("shm", "");
    for op in ["call", "call --header 48", "send"] {
        run_through_relay(&address, op, Harm::None).success();
    }
    let harms = [
        ("call", Harm::FlipInRequest),
        ("call", Harm::FlipInReply),
        ("call", Harm::Stale),
        ("call --header 48", Harm::FlipInHeader),
        ("send", Harm::FlipInRequest),
        ("send", Harm::Stale),
        ("read", Harm::WrongRegion),
        ("cas", Harm::WrongRegion),
        ("fadd", Harm::WrongRegion),
    ];
    for (op, harm) in harms {
        let report = run_through_relay(&address, op, harm).failed_report();
        assert_eq!((&report["wrong"], &report["errors"]), (&1.into(), &1.into()), "{report}");
    }
}
