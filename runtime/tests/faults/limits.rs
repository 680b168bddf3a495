//! Peers that take more than their share. Most are played by hand over a loopback socket.

use crate::order::Verb;
use crate::peer::{Line, Peer};
use crate::support::{Expect, MAX_MESSAGE, MOMENT, Net, PATIENCE};
use std::io::{ErrorKind as Io, Read, Write};
use std::net::TcpStream;
use std::time::{Duration, Instant};
use verbring::{ErrorKind, Op, Outcome};

const GREETING: &[u8; 16] = b"verbring\x02\x02\0\0\0\0\0\0";
const HELLO: u8 = 1;
const PING: u8 = 5;
const ANSWER: u8 = 9;
const PULL: u8 = 11;
const FRAGMENT: u8 = 13;
const GRANT: u8 = 15;
const COPIED: u8 = 18;
const SEND: u8 = 34;
const BY_REFERENCE: u8 = 0x40;
const RENDEZVOUS: u8 = 0x80;

/// Each gives one credit.
fn frame(kind: u8, header_len: u8, id: u64, words: &[u64]) -> Vec<u8> {
    let head =
        [(16 + size_of_val(words) as u32).to_le_bytes(), [kind, header_len, 1 << 3, 0]].concat();
    head.into_iter().chain([id].iter().chain(words).flat_map(|word| word.to_le_bytes())).collect()
}

fn hello(versions: u64) -> Vec<u8> {
    let terms = [u64::from_le_bytes(*b"verbring"), versions, 1 << 30, 600_000_000_000, 64, 0, 64];
    [GREETING, &frame(HELLO, 0, 0, &terms)[..]].concat()
}

struct Impostor(TcpStream);

impl Impostor {
    fn saying(address: &str, bytes: &[u8]) -> Self {
        let mut socket = TcpStream::connect(address.trim_start_matches("tcp://")).unwrap();
        socket.set_read_timeout(Some(PATIENCE)).unwrap();
        socket.write_all(bytes).unwrap();
        Self(socket)
    }

    #[track_caller]
    fn await_hang_up(mut self) {
        let outcome = self.0.read_to_end(&mut Vec::new()).map_err(|error| error.kind());
        assert!(matches!(outcome, Ok(_) | Err(Io::ConnectionReset)), "still connected");
    }
}

pub fn one_connection_too_many_is_refused(net: &Net) {
    let (mut peer, end) = (Peer::server(net, |config| config.max_connections = 2), net.end());
    let lines = [(); 2].map(|()| Line::open(&end, &peer.address));
    let refusal = end.refuses(Op::connect(&peer.address), ErrorKind::LimitReached);
    assert!(refusal.error.to_string().contains("`max_connections`"));
    lines.iter().for_each(|line| line.echo(64, 0));
    lines.into_iter().for_each(Line::close);
    peer.settle();
    Line::open(&end, &peer.address).echo(64, 0);
}

/// Whether the buffer is a message that was given up, or a region that was revoked.
pub fn a_peer_that_never_lets_go_is_cut(net: &Net) {
    let grace = Duration::from_millis(500);
    let end = net.end_with(|config| config.grace = grace);
    let listener = end.listen();
    for is_region in [false, true] {
        let mut impostor = Impostor::saying(&listener.address, &hello(2 | 2 << 32));
        let line = Line { end: &end, to: end.accept(&listener) };
        let (ended, buf, started) = (line.await_end(), end.alloc(MAX_MESSAGE), Instant::now());
        if is_region {
            drop(end.run(Op::expose(line.to, buf, verbring::Rights::ALL)).exposed());
        } else {
            let done = end.run(Op::call(line.to).body(buf).timeout(MOMENT));
            assert!(done.failed(ErrorKind::TimedOut, Outcome::Unknown).sent.is_empty());
        }
        net.until("the connection is cut", || {
            _ = impostor.0.write_all(&frame(PING, 0, 0, &[]));
            end.has(ended)
        });
        assert!(started.elapsed() >= grace);
        assert!(end.finish(ended).disconnected().to_string().contains("`grace`"));
        net.until("the buffer is home", || end.client.pool().in_use() < MAX_MESSAGE);
        impostor.await_hang_up();
    }
}

/// No timer is short enough to play a part, so each is refused on sight.
pub fn each_excess_costs_the_connection(net: &Net) {
    let nine_offers = [[1, 9].as_slice(), &[0, 1 << 32].repeat(9)].concat();
    let excesses = [
        (
            "request to send that is over",
            frame(SEND | RENDEZVOUS, 0, 1, &[1, MAX_MESSAGE as u64 + 1]),
        ),
        ("request to send that is over", frame(SEND | RENDEZVOUS, 0, 1, &nine_offers)),
        ("impossible length", frame(SEND, 65, 1, &[0; 9])),
        ("impossible length", frame(SEND, 0, 1, &[0; 1025])),
        ("impossible length", vec![0xff; 16]),
        ("oversized frame", frame(SEND, 0, 1, &[0; 2000])),
        ("without credit", frame(SEND, 0, 1, &[0]).repeat(2)),
        ("too large pulls", frame(PULL, 0, 1, &[0, 1 << 20])),
        ("too many", frame(PULL, 0, 1, &[0, 8]).repeat(17)),
        ("not asked for", frame(FRAGMENT, 0, 0, &[0])),
        ("answer to nothing", frame(ANSWER, 0, 1, &[0, 0])),
        ("impossible grant", frame(GRANT, 0, 1 << 12 | 64, &[0, 0, 8])),
        ("copy of nothing", frame(COPIED, 0, 1, &[])),
        ("impossible reference", frame(SEND | BY_REFERENCE, 0, 1, &[0, 8])),
        ("second handshake", frame(HELLO, 0, 0, &[])),
    ];
    let (end, bystander) = (net.end(), Peer::server(net, |_| ()));
    let (listener, line) = (end.listen(), Line::open(&end, &bystander.address));
    for (cause, bytes) in excesses {
        let mut impostor = Impostor::saying(&listener.address, &hello(2 | 2 << 32));
        let receive = Line { end: &end, to: end.accept(&listener) }.await_end();
        impostor.0.write_all(&bytes).unwrap();
        let mut events = std::iter::repeat_with(|| end.next(receive));
        let error = events.find(|event| !event.more).unwrap().disconnected();
        assert!(
            error.kind() == ErrorKind::Protocol && error.to_string().contains(cause),
            "{error}"
        );
        impostor.await_hang_up();
        line.echo(64, 0);
    }
}

pub fn unfinished_handshakes_are_bounded(net: &Net) {
    let mut peer = Peer::server(net, |config| config.handshake_timeout = Duration::from_secs(2));
    let (end, address) = (net.end(), peer.address.clone());
    let line = Line::open(&end, &address);
    let openings: [&[u8]; 7] = [
        b"GET / HTTP/1.1\r\n\r\n",
        b"verbring\x01\x01\0\0\0\0\0\0",
        b"verbring\x03\x09\0\0\0\0\0\0",
        &hello(1 | 1 << 32),
        &hello(3 | 9 << 32),
        &hello(2 | 2 << 32)[..40],
        GREETING,
    ];
    openings
        .map(|bytes| Impostor::saying(&address, bytes))
        .into_iter()
        .for_each(Impostor::await_hang_up);
    // More than are let in at once, all silent: the oldest make way for a real client.
    let mut crowd: Vec<_> = (0..300).map(|_| Impostor::saying(&address, b"verb")).collect();
    line.echo(64, 0);
    let latecomer = Line::open(&end, &address);
    crowd.remove(0).await_hang_up();
    end.finish(latecomer.call(Verb::Echo, 0, 0)).reply(0);
    drop(crowd);
    [line, latecomer].into_iter().for_each(Line::close);
    peer.settle();
    peer.finish();
}
