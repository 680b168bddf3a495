//! One connection over several real sockets. The bytes of joining are written out here, so these
//! tests also pin that format.

use crate::strangers::{dial, greeting};
use crate::support::{
    Bytes, End, Expect, KIB, Link, Listener, MAX_MESSAGE, Net, Place, Relay, Setup, Side,
};
use std::io::{Read, Write};
use std::net::TcpStream;
use std::time::Duration;
use verbring::PathState::{Down, Up};
use verbring::{Config, ErrorKind, Op};

tests! {
    what_is_in_flight_on_a_cut_or_frozen_path_completes_on_the_other,
    sends_that_are_done_outlast_their_client,
    a_slow_path_is_given_little,
    a_close_does_not_wait_for_a_path_that_has_just_frozen,
    a_peer_that_freezes_amid_a_body_is_given_up_by_the_keepalive,
    a_guess_or_a_replay_joins_no_session,
    further_paths_reach_the_member_of_a_group_that_has_the_session,
    each_path_can_have_its_own_source_address,
}

const OPEN: u64 = 48;
const JOIN: u64 = 49;
const WELCOME: u64 = 50;
const CHALLENGE: u64 = 51;
const PROOF: u64 = 52;
const REFUSE: u64 = 53;

fn quick(config: &mut Config) {
    config.path_timeout = Duration::from_millis(300);
}

fn over_relays(net: &Net, tune: fn(&mut Config)) -> (Side<'_>, Side<'_>, Listener, [Relay; 2]) {
    let (client, server) = (net.end_with(tune), net.end_with(tune));
    let listener = server.listen();
    let relays = [0, 1].map(|_| Relay::to(&listener.address));
    let list = format!("{},{}", relays[0].address, relays[1].address);
    let (dialled, accepted) = client.connect_all_paths(&server, &listener, &list);
    (Side::new(client, dialled), Side::new(server, accepted), listener, relays)
}

fn what_is_in_flight_on_a_cut_or_frozen_path_completes_on_the_other() {
    let plain = [Place::Thread, Place::Embedded, Place::Daemon].map(|it| Setup::new(Link::Tcp, it));
    for setup in plain.into_iter().chain([Setup { tls: true, ..plain[0] }]) {
        Net::run(setup, |net| {
            let (a, b, _, relays) = over_relays(net, quick);
            for (path, harm) in
                [(0, Relay::cut as fn(&Relay)), (1, Relay::freeze), (0, Relay::freeze)]
            {
                let body = |nth: usize| Bytes::new([100, 5 * KIB, 200 * KIB][nth % 3], nth);
                let send = |nth: usize| a.submit(a.send().receipt().body(a.buf(body(nth))));
                let mut sends: Vec<_> = (0..12).map(send).collect();
                harm(&relays[path]);
                sends.extend((12..24).map(send));
                (0..24).for_each(|nth| _ = b.receive().message().carrying(body(nth)));
                sends.into_iter().for_each(|send| _ = a.finish(send).done());
                a.await_paths(a.connection, &[[Down, Up], [Up, Down]][path]);
                relays[path].mend();
                [&a, &b].iter().for_each(|side| side.await_paths(side.connection, &[Up, Up]));
                a.exchange(&b, MAX_MESSAGE, MAX_MESSAGE);
            }
        });
    }
}

/// TLS takes the least of a window at one go.
fn sends_that_are_done_outlast_their_client() {
    Net::run(Setup { tls: true, ..Setup::new(Link::Tcp, Place::Embedded) }, |net| {
        let (a, b, _, _relays) = over_relays(net, |config| config.path_timeout *= 600);
        let send_batch = || {
            let send = |nth| a.push(a.send().body(a.buf(Bytes::new(8000, nth))));
            Vec::from_iter((0..13).map(send)).into_iter().for_each(|it| _ = a.finish(it).done());
        };
        let take_batch =
            || (0..13).for_each(|nth| _ = b.receive().message().carrying(Bytes::new(8000, nth)));
        // These earn credit, and let the socket's buffers grow.
        for _ in 0..20 {
            send_batch();
            take_batch();
            a.ping(&b);
        }
        send_batch();
        drop(a);
        take_batch();
    });
}

/// The slow one could carry 200 kB a second, so this holds on any host that does a few MB.
fn a_slow_path_is_given_little() {
    Net::run(Setup::new(Link::Tcp, Place::Thread), |net| {
        let (a, b, _, relays) = over_relays(net, |config| config.path_timeout *= 60);
        relays[1].slow_down(Duration::from_millis(20));
        (0..20).for_each(|_| a.exchange(&b, MAX_MESSAGE, 0));
        let [fast, slow] = [0, 1].map(|path| b.info(b.connection).paths[path].counters);
        assert!(slow.bytes_received > 0 && slow.bytes_received < fast.bytes_received / 10);
        assert!(slow.receive_rate < 250_000, "{slow:?}");
    });
}

fn a_close_does_not_wait_for_a_path_that_has_just_frozen() {
    Net::run(Setup::new(Link::Tcp, Place::Thread), |net| {
        let (a, _, _, relays) = over_relays(net, |config| config.path_timeout *= 600);
        relays[1].freeze();
        a.run(Op::close(a.connection)).done();
    });
}

fn a_peer_that_freezes_amid_a_body_is_given_up_by_the_keepalive() {
    Net::run(Setup::new(Link::Tcp, Place::Thread), |net| {
        let (a, b, _, relays) =
            over_relays(net, |config| config.keepalive = Duration::from_secs(2));
        (0..4).for_each(|_| a.exchange(&b, MAX_MESSAGE, 0));
        relays.iter().for_each(|relay| relay.freeze_after(MAX_MESSAGE * 2 / 5));
        let landed = || b.connection_stats(b.connection).traffic.fragment_bytes;
        let (before, send) = (landed(), a.submit(a.send().body(a.alloc(MAX_MESSAGE))));
        net.until("the body has begun to land", || landed() > before);
        relays.iter().for_each(Relay::freeze);
        assert_eq!(b.receive().disconnected().kind(), ErrorKind::PeerLost);
        a.finish(send).result.unwrap_err();
    });
}

fn frame(kind: u64, id: u64, words: [u64; 4]) -> Vec<u8> {
    [48 | kind << 32, id].into_iter().chain(words).flat_map(u64::to_le_bytes).collect()
}

/// The kind and id of the next frame; `None` if the listener hangs up.
fn hear(socket: &mut TcpStream) -> Option<(u64, u64)> {
    let mut head = [0; 16];
    socket.read_exact(&mut head).ok()?;
    let [first, id] = [0, 8].map(|at| u64::from_le_bytes(head[at..][..8].try_into().unwrap()));
    socket.read_exact(&mut vec![0; first as u16 as usize - 16]).unwrap();
    Some((first >> 32, id))
}

fn ask(address: &str, first_frame: &[u8]) -> (TcpStream, Option<(u64, u64)>) {
    let mut socket = dial(address, &greeting(2, 2, 0));
    socket.read_exact(&mut [0; 16]).unwrap();
    socket.write_all(first_frame).unwrap();
    let answer = hear(&mut socket);
    (socket, answer)
}

fn a_guess_or_a_replay_joins_no_session() {
    Net::run(Setup::new(Link::Tcp, Place::Thread), |net| {
        let (a, b, listener, relays) = over_relays(net, |config| config.path_timeout *= 60);
        let index = b.connection.to_bits() & 0xffff;
        assert_eq!(relays[0].heard()[16..64], frame(OPEN, 0, [2, 0, 0, 0]));
        let overheard = relays[1].heard();
        let (claim, proof) = (&overheard[16..64], &overheard[64..112]);
        assert_eq!(claim[..16], frame(JOIN, 1 << 32 | 1 << 16 | index, [0; 4])[..16]);
        assert_eq!(proof[..16], frame(PROOF, 0, [0; 4])[..16]);

        let mut later = claim.to_vec();
        later[12] += 1;
        let guess = |id: u64| frame(JOIN, 9 << 32 | id, [1, 2, 3, 4]);
        let impossible = frame(OPEN, 0, [9, 0, 0, 0]);
        for first_frame in
            [claim.into(), later, guess(index), guess(7 << 16 | index), guess(0xffff), impossible]
        {
            assert_eq!(ask(&listener.address, &first_frame).1, Some((REFUSE, 1)));
        }
        assert_eq!(ask(&listener.address, &frame(OPEN, 1, [2, 1, 0, 0])).1.unwrap().0, WELCOME);
        assert!(b.info(b.connection).paths.iter().all(|path| path.losses == 0));
        a.ping(&b);

        // Whoever is dialled by mistake has a claim that the listener has never seen.
        let impostor = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
        let list = format!("{},tcp://{}", listener.address, impostor.local_addr().unwrap());
        let connect = a.submit(Op::connect(&list).all_paths());
        let accepted = b.accept(&listener);
        a.finish(connect).connected();
        let (mut victim, mut claim) = (impostor.accept().unwrap().0, [0; 48]);
        victim.read_exact(&mut [0; 16]).unwrap();
        victim.write_all(&greeting(2, 2, 0)).unwrap();
        victim.read_exact(&mut claim).unwrap();
        let (mut socket, answer) = ask(&listener.address, &claim);
        assert_eq!(answer, Some((CHALLENGE, 0)));
        socket.write_all(&frame(PROOF, 0, [1, 2, 0, 0])).unwrap();
        assert_eq!(hear(&mut socket), None);
        // Last, since the dialler then tells the listener that this attempt is over.
        victim.write_all(&frame(CHALLENGE, 0, [1, 2, 3, 4])).unwrap();
        assert_eq!(hear(&mut victim), None, "the dialler believed a wrong proof");
        b.await_paths(accepted, &[Up, Down]);
    });
}

fn further_paths_reach_the_member_of_a_group_that_has_the_session() {
    Net::run(Setup::new(Link::Tcp, Place::Thread), |net| {
        let (client, list) = (net.end(), "tcp://127.0.0.1:0,tcp://127.0.0.2:0,tcp://127.0.0.3:0");
        let listen = |end: &End<'_>| end.listen_with(Op::listen(list).group());
        let members = net.neighbours().map(|end| (listen(&end), end));
        for _ in 0..2 {
            let connect = client.submit(Op::connect(&members[0].0.address).all_paths());
            let chosen = || members.iter().find(|(listener, end)| end.has(listener.ticket));
            net.until_completed(|| chosen().is_some());
            let (listener, member) = chosen().unwrap();
            member.accept(listener);
            let connection = client.finish(connect).connected().connection;
            net.until("every path has joined", || {
                let paths = client.info(connection).paths;
                assert!(paths.iter().all(|path| path.cause.is_empty()), "{paths:?}");
                paths.iter().all(|path| path.state == Up)
            });
        }
    });
}

fn each_path_can_have_its_own_source_address() {
    Net::run(Setup::new(Link::Tcp, Place::Thread), |net| {
        let (client, server) = (net.end(), net.end());
        let listener = server.listen();
        let list =
            format!("{0}+from=127.0.0.5, {0} + Standby + from=127.0.0.6/8", listener.address);
        let (_, accepted) = client.connect_all_paths(&server, &listener, &list);
        let paths = server.info(accepted).paths;
        let seen = paths.iter().map(|path| (path.peer.rsplit_once(':').unwrap().0, path.standby));
        assert!(seen.eq([("tcp://127.0.0.5", false), ("tcp://127.0.0.6", true)]));
    });
}
