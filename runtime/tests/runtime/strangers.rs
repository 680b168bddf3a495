//! Empty, short, foreign and wrong-version handshakes, at a listener and from one. The bytes are
//! written out here, so these tests also pin the formats.

use crate::support::{Expect, Link, Net, PATIENCE, Place, Setup, Side};
use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixStream};
use verbring::{ErrorKind, Op};

tests! {
    tcp_listener_turns_strangers_away,
    shm_listener_turns_strangers_away,
    later_version_is_accepted,
    dialler_says_what_answered_instead,
    version_1_listener_is_named,
}

pub fn greeting(oldest: u8, newest: u8, refusal: u8) -> Vec<u8> {
    [&b"verbring"[..], &[oldest, newest, refusal, 0], &[0; 4]].concat()
}

/// A `Hello` frame with one credit; `more` is what a later version might add.
pub fn hello(magic: &[u8; 8], oldest: u64, newest: u64, more: &[u64]) -> Vec<u8> {
    let terms =
        [u64::from_le_bytes(*magic), oldest | newest << 32, 65_536, 600_000_000_000, 4, 0, 64];
    let len = 16 + 8 * (terms.len() + more.len()) as u64;
    let head = [len | 1 << 32 | 1 << 51, 0];
    head.iter().chain(&terms).chain(more).flat_map(|word| word.to_le_bytes()).collect()
}

fn bad_greetings() -> [(Vec<u8>, Vec<u8>); 5] {
    [
        (Vec::new(), Vec::new()),
        (b"verb".to_vec(), Vec::new()),
        (b"GET / HTTP/1.1\r\n".to_vec(), Vec::new()),
        (greeting(1, 1, 0), greeting(2, 2, 2)),
        (greeting(3, 9, 0), greeting(2, 2, 2)),
    ]
}

/// All that arrives until the other side hangs up.
fn last_words(mut socket: impl Read) -> Vec<u8> {
    let mut heard = Vec::new();
    if let Err(error) = socket.read_to_end(&mut heard) {
        assert_eq!(error.kind(), std::io::ErrorKind::ConnectionReset);
    }
    heard
}

pub fn dial(address: &str, bytes: &[u8]) -> TcpStream {
    let mut socket = TcpStream::connect(address.trim_start_matches("tcp://")).unwrap();
    socket.set_read_timeout(Some(PATIENCE)).unwrap();
    socket.write_all(bytes).unwrap();
    socket
}

/// Afterwards the listener has reported none of the strangers, and still works.
fn with_listener(link: Link, strangers: impl FnOnce(&str)) {
    Net::run(Setup::new(link, Place::Thread), |net| {
        let (client, server) = (net.end(), net.end());
        let listener = server.listen();
        strangers(&listener.address);
        let (dialled, accepted) = client.connect(&server, &listener);
        Side::new(client, dialled).ping(&Side::new(server.clone(), accepted));
        assert!(!server.has(listener.ticket));
    });
}

fn tcp_listener_turns_strangers_away() {
    let mut silent = None;
    with_listener(Link::Tcp, |address| {
        silent = Some(dial(address, b""));
        for (bytes, answer) in bad_greetings() {
            let socket = dial(address, &bytes);
            if bytes.len() < 16 {
                socket.shutdown(Shutdown::Write).unwrap();
            }
            assert_eq!(last_words(socket), answer);
        }
        let mut short = hello(b"verbring", 2, 2, &[]);
        short[0] = 32;
        for frame in [hello(b"stranger", 2, 2, &[]), short, vec![0; 16], vec![0xff; 16]] {
            let socket = dial(address, &[greeting(2, 2, 0), frame].concat());
            assert_eq!(last_words(socket), greeting(2, 2, 0));
        }

        // The answer is a `Reject`, with the versions that this side speaks.
        let mut socket =
            dial(address, &[greeting(2, 2, 0), hello(b"verbring", 3, 9, &[])].concat());
        let mut answer = [0; 48];
        socket.read_exact(&mut answer).unwrap();
        assert_eq!((answer[20], &answer[32..]), (3, &b"verbring\x02\0\0\0\x02\0\0\0"[..]));
    });
}

fn shm_listener_turns_strangers_away() {
    with_listener(Link::Shm, |address| {
        let name = address.replace("shm://", "verbring/shm/");
        let mut without_memory = greeting(2, 2, 0);
        without_memory[12..].copy_from_slice(&rustix::process::geteuid().as_raw().to_le_bytes());
        for (bytes, answer) in
            bad_greetings().into_iter().chain([(without_memory, greeting(2, 2, 4))])
        {
            let name = SocketAddr::from_abstract_name(&name).unwrap();
            let mut socket = UnixStream::connect_addr(&name).unwrap();
            socket.set_read_timeout(Some(PATIENCE)).unwrap();
            socket.write_all(&bytes).unwrap();
            if bytes.len() < 16 {
                socket.shutdown(Shutdown::Write).unwrap();
            }
            assert_eq!(last_words(socket), answer);
        }
    });
}

fn later_version_is_accepted() {
    let mut socket = None;
    Net::run(Setup::new(Link::Tcp, Place::Thread), |net| {
        let server = net.end();
        let (listener, inbox) = (server.listen(), server.watch(Op::receive()));
        let bytes = [greeting(1, 9, 0), hello(b"verbring", 1, 9, &[7, 7])].concat();
        let socket = socket.insert(dial(&listener.address, &bytes));
        assert_eq!(server.info(server.accept(&listener)).max_message, 65_536);
        let mut answer = [0; 16 + 72];
        socket.read_exact(&mut answer).unwrap();
        assert_eq!((answer[16], answer[20]), (72, 2), "an `Accept` of seven words");
        socket.shutdown(Shutdown::Both).unwrap();
        server.next(inbox).disconnected();
    });
}

fn dialler_says_what_answered_instead() {
    let answers = [
        (Vec::new(), ErrorKind::Refused),
        (b"verb".to_vec(), ErrorKind::Refused),
        (b"SSH-2.0-Stranger".to_vec(), ErrorKind::Protocol),
        (greeting(3, 9, 0), ErrorKind::VersionMismatch),
        (greeting(2, 2, 1), ErrorKind::LimitReached),
    ];
    Net::run(Setup::new(Link::Tcp, Place::Thread), |net| {
        let (client, stranger) = (net.end(), TcpListener::bind("127.0.0.1:0").unwrap());
        let address = format!("tcp://{}", stranger.local_addr().unwrap());
        for (answer, kind) in answers {
            let connect = client.submit(Op::connect(&address));
            let (mut socket, mut heard) = (stranger.accept().unwrap().0, [0; 16]);
            socket.read_exact(&mut heard).unwrap();
            assert_eq!(heard[..], greeting(2, 2, 0));
            socket.write_all(&answer).unwrap();
            drop(socket);
            client.finish(connect).failed(kind, verbring::Outcome::NotSent);
        }
    });
}

fn version_1_listener_is_named() {
    Net::run(Setup::new(Link::Tcp, Place::Thread), |net| {
        let (client, older) = (net.end(), TcpListener::bind("127.0.0.1:0").unwrap());
        let connect = client.submit(Op::connect(&format!("tcp://{}", older.local_addr().unwrap())));
        let mut socket = older.accept().unwrap().0;
        socket.write_all(&greeting(1, 1, 2)).unwrap();
        let error = client.finish(connect).result.unwrap_err();
        let text = error.to_string();
        assert_eq!(error.kind(), ErrorKind::VersionMismatch);
        assert!(text.contains("version 1") && text.contains("version 2"), "{text}");
    });
}
