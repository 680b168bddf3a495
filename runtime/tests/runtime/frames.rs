//! Every kind of frame, written out, between the runtime and a peer that is played by hand. Peers
//! of other releases rely on these bytes.

use crate::strangers::{dial, greeting, hello};
use crate::support::{Bytes, Expect, Link, MAX_MESSAGE, Net, Place, Setup, Side};
use std::io::{Read, Write};
use std::net::TcpStream;
use std::time::Duration;
use verbring::{ErrorKind, Op, Outcome, Rights};

tests! {
    small_messages,
    large_messages,
    pushes,
    one_sided_operations,
    calls_that_get_no_reply,
    levels_and_lanes,
    timeouts,
    a_peer_that_names_no_keepalive_is_given_up,
}

/// A tick would put frames of its own into a scene.
pub fn needs_no_timers(test: &str) -> bool {
    test.starts_with(module_path!()) && !test.contains("keepalive")
}

const ACCEPT: u8 = 2;
const GOODBYE: u8 = 4;
const PING: u8 = 5;
const WANT_CREDIT: u8 = 6;
const RETURN_CREDIT: u8 = 7;
const CANCEL: u8 = 8;
const ANSWER: u8 = 9;
const TAKEN: u8 = 10;
const PULL: u8 = 11;
const PULL_REGION: u8 = 12;
const FRAGMENT: u8 = 13;
const SKIP: u8 = 14;
const GRANT: u8 = 15;
const REVOKE: u8 = 16;
const REVOKED: u8 = 17;
const NO_CREDIT: u8 = 20;
const DRAIN: u8 = 22;
const DRAINED: u8 = 23;
const REFUSE: u8 = 24;
const FAIL: u8 = 25;
const INVITE: u8 = 26;
const CALL: u8 = 32;
const REPLY: u8 = 33;
const SEND: u8 = 34;
const SEND_WITH_RECEIPT: u8 = 35;
const WRITE: u8 = 36;
const COMPARE_SWAP: u8 = 37;
const FETCH_ADD: u8 = 38;
const RENDEZVOUS: u8 = 0x80;
const IN_LANE: u8 = 0xc0;
const LEVEL_SHIFT: u32 = 25;
const UNPROMISED: u64 = 1 << 28;
const PUSHED: u64 = 1 << 63;
const HAS_TIMEOUT: u64 = 1 << 49;
const TAKES_TIMEOUTS: u64 = 2;

fn words(words: &[u64]) -> Vec<u8> {
    words.iter().flat_map(|word| word.to_le_bytes()).collect()
}

struct Frame {
    kind: u8,
    credits: u16,
    has_timeout: bool,
    id: u64,
    header: Vec<u8>,
    body: Vec<u8>,
}

struct Player(TcpStream);

impl Player {
    /// Most frames give one credit.
    fn say(&mut self, kind: u8, id: u64, header: &[u8], body: &[u8]) {
        let credits = u8::from(!matches!(kind, FRAGMENT | NO_CREDIT | ANSWER));
        let mut frame = vec![0, 0, 0, 0, kind, header.len() as u8, credits << 3, 0];
        frame.extend([&id.to_le_bytes(), header].concat());
        frame.resize(frame.len().next_multiple_of(8), 0);
        frame.extend(body);
        let len = frame.len() as u32;
        frame[..4].copy_from_slice(&len.to_le_bytes());
        frame.resize(frame.len().next_multiple_of(8), 0);
        self.0.write_all(&frame).unwrap();
    }

    fn read(&mut self, len: usize) -> Vec<u8> {
        let mut bytes = vec![0; len.next_multiple_of(8)];
        self.0.read_exact(&mut bytes).unwrap();
        bytes.truncate(len);
        bytes
    }

    fn next(&mut self) -> Frame {
        let head = self.read(16);
        let [len, id] = [0, 8].map(|at| u64::from_le_bytes(head[at..][..8].try_into().unwrap()));
        let header = self.read(head[5].into());
        let body = self.read(len as u32 as usize - 16 - header.len().next_multiple_of(8));
        let has_timeout = len & HAS_TIMEOUT != 0;
        Frame { kind: head[4], credits: (len >> 51) as u16, has_timeout, id, header, body }
    }

    /// Pings only carry credits.
    fn next_but_pings(&mut self) -> Frame {
        std::iter::repeat_with(|| self.next()).find(|frame| frame.kind != PING).unwrap()
    }

    #[track_caller]
    fn hear_any(&mut self, kind: u8) -> Frame {
        let frame = self.next_but_pings();
        assert_eq!(frame.kind, kind);
        frame
    }

    /// Returns the frame's id.
    #[track_caller]
    fn hear(&mut self, kind: u8, header: &[u8], body: &[u8]) -> u64 {
        let frame = self.hear_any(kind);
        assert_eq!((&frame.header[..], &frame.body[..]), (header, body));
        frame.id
    }
}

/// Opens a connection, plays a scene on it, and closes it.
fn play(scene: impl FnOnce(&Side<'_>, &mut Player)) {
    play_with(0, scene);
}

fn play_with(capabilities: u64, scene: impl FnOnce(&Side<'_>, &mut Player)) {
    Net::run(Setup::new(Link::Tcp, Place::Thread), |net| {
        let server = net.end();
        let listener = server.listen();
        let mut hello = hello(b"verbring", 2, 2, &[]);
        hello[56..64].copy_from_slice(&capabilities.to_le_bytes());
        let opening = [greeting(2, 2, 0), hello].concat();
        let mut peer = Player(dial(&listener.address, &opening));
        peer.0.set_nodelay(true).unwrap();
        let side = Side::new(server.clone(), server.accept(&listener));
        assert_eq!(peer.read(16), greeting(2, 2, 0));
        let magic = u64::from_le_bytes(*b"verbring");
        let accept = peer.hear_any(ACCEPT);
        assert_eq!(
            accept.body,
            words(&[magic, 2 | 2 << 32, MAX_MESSAGE as u64, 600_000_000_000, 32, 2, 64])
        );
        assert_eq!(accept.credits, 1);

        peer.say(WANT_CREDIT, 8, b"", b"");
        let ping = peer.next();
        assert_eq!((ping.kind, ping.credits), (PING, 8));
        peer.say(RETURN_CREDIT, 2, b"", b"");
        scene(&side, &mut peer);

        let close = side.submit(Op::close(side.connection));
        while peer.hear(DRAIN, b"", b"") == 1 {
            peer.say(DRAINED, 1, b"", b"");
        }
        peer.say(DRAINED, 2, b"", b"");
        peer.hear(GOODBYE, b"", b"");
        drop(peer);
        side.finish(close).done();
    });
}

fn small_messages() {
    play(|side, peer| {
        let (there, back) = (Bytes::new(5, 1), Bytes::new(11, 2));
        peer.say(CALL, 77, b"get", &there.to_vec());
        let request = side.receive().carrying(there);
        assert_eq!(&*request.header, b"get");
        side.run(Op::reply(request.request()).header(b"ok").body(side.buf(back))).done();
        assert_eq!(peer.hear(REPLY, b"ok", &back.to_vec()), 77);
        assert_eq!(side.connection_stats(side.connection).credit_window, 7);

        let call = side.submit(side.call().header(b"get").body(side.buf(there)));
        let id = peer.hear(CALL, b"get", &there.to_vec());
        peer.say(REPLY, id, b"ok", &back.to_vec());
        side.finish(call).carrying(back);

        let call = side.submit(side.call());
        let id = peer.hear(CALL, b"", b"");
        side.cancel(call);
        assert_eq!(peer.hear_any(CANCEL).id, id);

        side.run(side.send().header(b"note")).done();
        peer.hear(SEND, b"note", b"");
        peer.say(SEND_WITH_RECEIPT, 78, b"", &there.to_vec());
        side.receive().message().carrying(there);
        assert_eq!(peer.hear(ANSWER, b"", &words(&[0, 0])), 78);
    });
}

fn timeouts() {
    const HOUR: Duration = Duration::from_secs(3600);
    for capabilities in [0, TAKES_TIMEOUTS] {
        play_with(capabilities, |side, peer| {
            let (bytes, hour) = (Bytes::new(5, 1), HOUR.as_nanos() as u64);
            let call = side.submit(side.call().header(b"get").body(side.buf(bytes)).timeout(HOUR));
            let frame = peer.hear_any(CALL);
            let told = if capabilities == 0 { Vec::new() } else { words(&[hour]) };
            assert_eq!(
                (frame.has_timeout, frame.body),
                (capabilities != 0, [told, bytes.to_vec()].concat())
            );
            peer.say(REPLY, frame.id, b"", b"");
            side.finish(call).reply(0);

            for (id, timeout) in [(77, hour), (78, u64::MAX)] {
                let before = side.client.now();
                peer.0
                    .write_all(&words(&[24 | u64::from(CALL) << 32 | HAS_TIMEOUT, id, timeout]))
                    .unwrap();
                let request = side.receive();
                let at = |now: Duration| {
                    (now + Duration::from_nanos(timeout)).min(Duration::from_nanos(u64::MAX))
                };
                assert!(
                    (at(before)..=at(side.client.now())).contains(&request.deadline().unwrap())
                );
                side.run(Op::reply(request.request())).done();
                assert_eq!(peer.hear(REPLY, b"", b""), id);
            }
        });
    }
}

fn large_messages() {
    play(|side, peer| {
        let (there, back) = (Bytes::new(9001, 1), Bytes::new(9002, 2));
        let call = side.submit(side.call().header(b"put").body(side.buf(there)));
        let Frame { id, header, body, .. } = peer.hear_any(CALL | RENDEZVOUS);
        assert_eq!((&header[..], body), (&b"put"[..], words(&[id, 9001])));
        peer.say(PULL, id, b"", &words(&[1, 8000]));
        peer.hear(FRAGMENT, b"", &there.cut(1, 8000).to_vec());
        peer.say(ANSWER, id, b"", &words(&[0, 0]));

        peer.say(REPLY | RENDEZVOUS, id, b"", &words(&[55, 9002]));
        assert_eq!(peer.hear(PULL, b"", &words(&[0, 9002])), 55);
        assert_eq!(peer.hear(INVITE, b"", b""), 1);
        back.to_vec().chunks(9000).for_each(|piece| peer.say(FRAGMENT, 0, b"", piece));
        assert_eq!(peer.hear(TAKEN, b"", &words(&[0, 0])), 55);
        side.finish(call).carrying(back);
    });
}

fn pushes() {
    play(|side, peer| {
        let (bytes, longer) = (Bytes::new(8200, 1), Bytes::new(9000, 2));
        peer.say(INVITE, 1, b"", b"");
        peer.say(SEND | RENDEZVOUS, 55, b"", &words(&[55, 9000]));
        assert_eq!(peer.hear(PULL, b"", &words(&[0, 9000])), 55);
        assert_eq!(peer.hear(INVITE, b"", b""), 1);
        // A push goes before the pulls that it crosses, and its answer waits for a message or a tick.
        peer.say(CALL | RENDEZVOUS, 56, b"", &words(&[56, 8200 | PUSHED]));
        bytes.to_vec().chunks(8192).for_each(|piece| peer.say(FRAGMENT, 0, b"", piece));
        let request = side.receive().carrying(bytes).request();
        let reply = side.submit(Op::reply(request).body(side.buf(bytes)));
        let [rts, answer] = [peer.next_but_pings(), peer.next_but_pings()];
        let transfer = u64::from_le_bytes(*rts.body.first_chunk().unwrap());
        assert_eq!((rts.kind, rts.body), (REPLY | RENDEZVOUS, words(&[transfer, 8200 | PUSHED])));
        assert_eq!((answer.kind, answer.id), (ANSWER, 56));
        bytes.to_vec().chunks(8192).for_each(|piece| _ = peer.hear(FRAGMENT, b"", piece));
        peer.say(TAKEN, transfer, b"", &words(&[0, 0]));
        side.finish(reply).done();
        peer.say(FRAGMENT, 0, b"", &longer.to_vec());
        side.receive().carrying(longer);
        assert_eq!(peer.hear(ANSWER, b"", &words(&[0, 0])), 55);

        let call = side.submit(side.call().placing());
        let id = peer.hear(CALL, b"", b"");
        peer.say(INVITE, 0, b"", b"");
        peer.say(REPLY | RENDEZVOUS, id, b"", &words(&[57, 8200 | PUSHED]));
        bytes.to_vec().chunks(8192).for_each(|piece| peer.say(FRAGMENT, 0, b"", piece));
        assert_eq!(peer.hear(INVITE, b"", b""), 0);
        side.run(Op::decline(side.next(call).offer())).done();
        assert_eq!(peer.hear(TAKEN, b"", &words(&[0, 0])), 57);
        side.finish(call);

        let send = side.submit(side.send().body(side.buf(bytes)));
        let Frame { id, body, .. } = peer.hear_any(SEND | RENDEZVOUS);
        assert_eq!(body, words(&[id, 8200]));
        peer.say(ANSWER, id, b"", &words(&[0, 0]));
        side.finish(send).done();
    });
}

fn one_sided_operations() {
    play(|side, peer| {
        let region = side.run(Op::expose(side.connection, side.alloc(16), Rights::ALL)).exposed();
        let handle = region.handle().to_bits();
        assert_eq!(peer.hear(GRANT, b"", &words(&[0, 0, 16 | 7 << 32])), handle);
        let mut ask = |kind, header: &[u64], body: &[u64], answer: [u64; 2]| {
            peer.say(kind, 90, &words(header), &words(body));
            assert_eq!(peer.hear(ANSWER, b"", &words(&answer)), 90);
        };
        ask(WRITE, &[handle, 0], &[4, 5], [0, 0]);
        ask(COMPARE_SWAP, &[handle, 8, 5, 40], &[], [0, 5]);
        ask(FETCH_ADD, &[handle, 8, 2, 0], &[], [0, 40]);
        ask(FETCH_ADD, &[handle, 16, 2, 0], &[], [ErrorKind::OutOfRange as u64, 0]);
        peer.say(PULL_REGION, handle, b"", &words(&[0, 16]));
        peer.hear(FRAGMENT, b"", &words(&[4, 42]));
        peer.say(PULL_REGION, handle, b"", &words(&[1, 16]));
        assert_eq!(peer.hear(SKIP, b"", b""), ErrorKind::OutOfRange as u64);

        let revoke = side.submit(Op::revoke(region));
        assert_eq!(
            peer.hear(REVOKE, b"", &(side.client.config().grace.as_nanos() as u64).to_le_bytes()),
            handle
        );
        peer.say(REVOKED, handle, b"", b"");
        side.finish(revoke).done();
    });
}

fn calls_that_get_no_reply() {
    play(|side, peer| {
        peer.say(CALL, 77, b"", b"");
        side.run(Op::fail(side.receive().request()).header(b"no")).done();
        assert_eq!(peer.hear(FAIL, b"no", b""), 77);
        peer.say(CALL, 78, b"", b"");
        side.run(Op::reply(side.receive().request()).body(side.alloc(MAX_MESSAGE + 1)));
        assert_eq!(peer.hear(REFUSE, b"", &words(&[ErrorKind::TooLarge as u64, 1])), 78);

        let call = side.submit(side.call());
        let id = peer.hear(CALL, b"", b"");
        peer.say(REFUSE, id, b"", &words(&[ErrorKind::Closed as u64, 4]));
        side.finish(call).failed(ErrorKind::Closed, Outcome::NotSent);
    });
}

fn levels_and_lanes() {
    play(|side, peer| {
        let id = 77 | 2 << LEVEL_SHIFT | UNPROMISED;
        peer.say(CALL | IN_LANE, id, b"", &words(&[id, 0]));
        let request = side.receive().request();
        assert_eq!((request.level(), peer.hear(ANSWER, b"", &words(&[0, 0]))), (2, id));
        let reply = side.submit(Op::reply(request).body(side.alloc(1)));
        let transfer =
            u64::from_le_bytes(*peer.hear_any(REPLY | RENDEZVOUS).body.first_chunk().unwrap());
        peer.say(TAKEN, transfer, b"", &words(&[0, 0]));
        side.finish(reply).done();

        // More than it has credits for.
        let sends = [(); 8].map(|()| side.submit(side.send().within(request)));
        let mut frames = std::iter::repeat_with(|| peer.next());
        frames.find(|frame| frame.kind == WANT_CREDIT);
        peer.say(NO_CREDIT, 0, b"", b"");
        while let Some(send) =
            sends.iter().find(|&&send| side.run(Op::nop()).result.is_ok() && !side.has(send))
        {
            let Frame { id, body, .. } = peer.hear_any(SEND | IN_LANE);
            assert_eq!((id >> LEVEL_SHIFT & 7, body), (3, words(&[id, 0])));
            peer.say(ANSWER, id, b"", &words(&[0, 0]));
            side.net.until_completed(|| side.has(*send));
        }
        assert_eq!(side.connection_stats(side.connection).traffic.credit_stalls, 1);
    });
}

fn a_peer_that_names_no_keepalive_is_given_up() {
    Net::run(Setup::new(Link::Tcp, Place::Thread), |net| {
        let server = net.end();
        let listener = server.listen();
        let mut hello = hello(b"verbring", 2, 2, &[]);
        hello[40..48].fill(0);
        let _silent = dial(&listener.address, &[greeting(2, 2, 0), hello].concat());
        let inbox = server.watch(Op::receive());
        server.accept(&listener);
        assert_eq!(server.next(inbox).disconnected().kind(), ErrorKind::PeerLost);
    });
}
