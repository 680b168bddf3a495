//! A secret on shm and tcp, against peers that are played here byte by byte. So these tests also
//! pin the format of its handshake.

use crate::strangers::greeting;
use crate::support::{End, Holdings, Link, Net, PATIENCE, Place, Setup, Side};
use crate::support::{secret, secret_text};
use hmac::{Hmac, KeyInit, Mac};
use rustix::net::{RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, recvmsg, sockopt};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use std::io::IoSliceMut;
use std::mem::MaybeUninit;
use std::net::{TcpListener, TcpStream};
use std::os::fd::OwnedFd;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use verbring::{ErrorKind, Op};

tests! {
    listener_gives_nothing_for_a_wrong_missing_replayed_or_reflected_proof,
    dialler_gives_nothing_for_a_wrong_missing_replayed_or_reflected_proof,
    handshakes_that_never_finish_keep_nobody_out,
    version_1_dialler_is_still_told_the_versions,
    random_nonces_leave_a_simulation_repeatable,
}

const PROVING: u8 = 128;
const CLAIM: u8 = 1;
const LISTENER: u8 = 2;
const DIALLER: u8 = 3;

fn shm_name(address: &str) -> SocketAddr {
    SocketAddr::from_abstract_name(address.replace("shm://", "verbring/shm/")).unwrap()
}

/// One end of a socket, which counts the fds that it is given.
struct Raw {
    socket: OwnedFd,
    transcript: Vec<u8>,
    fds: usize,
}

impl Raw {
    fn new(link: Link, socket: OwnedFd) -> Self {
        sockopt::set_socket_timeout(&socket, sockopt::Timeout::Recv, Some(PATIENCE)).unwrap();
        let transcript = [&[if link == Link::Shm { 1 } else { 2 }][..], &[0; 32]].concat();
        Self { socket, transcript, fds: 0 }
    }

    fn dial(address: &str) -> Self {
        match address.strip_prefix("tcp://") {
            Some(rest) => Self::new(Link::Tcp, TcpStream::connect(rest).unwrap().into()),
            None => {
                Self::new(Link::Shm, UnixStream::connect_addr(&shm_name(address)).unwrap().into())
            }
        }
    }

    fn say(&mut self, bytes: &[u8]) {
        assert_eq!(rustix::io::write(&self.socket, bytes), Ok(bytes.len()));
        self.transcript.extend(bytes);
    }

    /// `start`, and then a proof of it and all before.
    fn proved(&self, name: &str, role: u8, start: &[u8]) -> Vec<u8> {
        let mut mac = Hmac::<sha2::Sha256>::new_from_slice(secret_text(name).as_bytes()).unwrap();
        mac.update(&[b"verbring proof", &[role][..], &self.transcript, start].concat());
        [start, &mac.finalize().into_bytes()].concat()
    }

    /// A claim or a challenge.
    fn offer(&self, name: &str, role: u8, nonce: u8) -> Vec<u8> {
        self.proved(name, role, &[greeting(2, 2, PROVING), vec![nonce; 16]].concat())
    }

    /// That many bytes, or all until the other side hangs up.
    fn hear(&mut self, len: usize) -> Vec<u8> {
        let (mut bytes, mut heard) = (vec![0; len], 0);
        while heard < len {
            let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(8))];
            let mut control = RecvAncillaryBuffer::new(&mut space);
            let into = &mut [IoSliceMut::new(&mut bytes[heard..])];
            let got = recvmsg(&self.socket, into, &mut control, RecvFlags::CMSG_CLOEXEC);
            for message in control.drain() {
                if let RecvAncillaryMessage::ScmRights(fds) = message {
                    self.fds += fds.count();
                }
            }
            match got.map(|got| got.bytes) {
                Ok(0) | Err(rustix::io::Errno::CONNRESET) => break,
                got => heard += got.unwrap(),
            }
        }
        self.transcript.extend(&bytes[..heard]);
        bytes[..heard].into()
    }

    /// The other side says this and no more, and has passed no fd.
    #[track_caller]
    fn ends_with(mut self, last_words: &[u8]) {
        assert_eq!((&self.hear(4096)[..], self.fds), (last_words, 0));
    }
}

fn on_each_link(case: impl Fn(&Net, End<'_>)) {
    for link in [Link::Shm, Link::Tcp] {
        Net::run(Setup::new(link, Place::Thread), |net| {
            case(net, net.end_with(|config| config.secret = secret("right")))
        });
    }
}

fn listener_gives_nothing_for_a_wrong_missing_replayed_or_reflected_proof() {
    on_each_link(|net, server| {
        let listener = server.listen();
        let (before, wrong) = (Holdings::now(), greeting(2, 2, 9));
        let say = |bytes: &dyn Fn(&Raw) -> Vec<u8>| {
            let mut raw = Raw::dial(&listener.address);
            raw.say(&bytes(&raw));
            raw
        };
        let challenged = |nonce| {
            let mut raw = say(&|raw| raw.offer("right", CLAIM, nonce));
            let challenge = raw.hear(32);
            let expected = raw.proved("right", LISTENER, &[]);
            assert_eq!((&challenge[..16], raw.hear(32)), (&greeting(2, 2, PROVING)[..], expected));
            raw
        };
        let own = |raw: &Raw| raw.transcript[raw.transcript.len() - 64..].to_vec();
        say(&|_| greeting(2, 2, 0)).ends_with(&greeting(2, 2, 7));
        say(&|raw| raw.offer("wrong", CLAIM, 1)).ends_with(&wrong);

        // A good proof gets past the secret. On shm it is then refused for bringing no rings.
        let mut honest = challenged(2);
        let (overheard, challenge) =
            (honest.proved("right", DIALLER, &greeting(2, 2, 0)), own(&honest));
        say(&|raw| raw.offer("right", CLAIM, 2)).ends_with(&wrong);
        honest.say(&overheard);
        let verdict = honest.hear(16)[10];
        assert!(if net.setup.link == Link::Tcp {
            verdict == 0
        } else {
            (3..=5).contains(&verdict)
        });
        drop(honest);

        let mut replayed = challenged(2);
        replayed.say(&overheard);
        replayed.ends_with(&wrong);
        say(&|_| challenge.clone()).ends_with(&wrong);
        type Answer<'a> = &'a dyn Fn(&Raw) -> Vec<u8>;
        let answers: [Answer<'_>; 4] = [
            &|raw| raw.proved("wrong", DIALLER, &greeting(2, 2, 0)),
            &|raw| raw.proved("right", LISTENER, &greeting(2, 2, 0)),
            &|raw| [&greeting(2, 2, 0), &own(raw)[32..]].concat(),
            &own,
        ];
        for (nonce, answer) in (3..).zip(answers) {
            let mut raw = challenged(nonce);
            raw.say(&answer(&raw));
            raw.ends_with(&wrong);
        }
        before.await_return();
        assert!(!server.has(listener.ticket));
    });
}

fn dialler_gives_nothing_for_a_wrong_missing_replayed_or_reflected_proof() {
    on_each_link(|net, client| {
        let (address, socket): (_, OwnedFd) = if net.setup.link == Link::Tcp {
            let socket = TcpListener::bind("127.0.0.1:0").unwrap();
            (format!("tcp://{}", socket.local_addr().unwrap()), socket.into())
        } else {
            let address = client.any_address();
            (address.clone(), UnixListener::bind_addr(&shm_name(&address)).unwrap().into())
        };
        let claimed = || {
            let connect = client.submit(Op::connect(&address));
            let mut raw = Raw::new(net.setup.link, rustix::net::accept(&socket).unwrap());
            let start = raw.hear(32);
            let proof = raw.proved("right", CLAIM, &[]);
            assert_eq!((raw.hear(32), raw.fds), (proof.clone(), 0));
            (connect, raw, [start, proof].concat())
        };

        // A good proof earns the dialler's own, and on shm the rings, the hints and the pool.
        let (connect, mut honest, _) = claimed();
        let overheard = honest.offer("right", LISTENER, 1);
        honest.say(&overheard);
        honest.hear(16);
        let expected = honest.proved("right", DIALLER, &[]);
        assert_eq!(honest.hear(32), expected);
        assert_eq!(honest.fds, if net.setup.link == Link::Shm { 3 } else { 0 });
        drop(honest);
        assert_eq!(client.finish(connect).result.unwrap_err().kind(), ErrorKind::Refused);

        type Answer<'a> = &'a dyn Fn(&Raw, Vec<u8>) -> Vec<u8>;
        let answers: [Answer<'_>; 5] = [
            &|_, _| greeting(2, 2, 0),
            &|raw, _| raw.offer("wrong", LISTENER, 1),
            &|raw, _| raw.offer("right", CLAIM, 1),
            &|_, _| overheard.clone(),
            &|_, claim| claim,
        ];
        for answer in answers {
            let (connect, mut raw, claim) = claimed();
            raw.say(&answer(&raw, claim));
            let error = client.finish(connect).result.unwrap_err();
            assert_eq!(error.kind(), ErrorKind::PermissionDenied, "{error}");
            raw.ends_with(&[]);
        }
    });
}

/// More of them than the listener has room for, both before the honest peer and behind it.
fn handshakes_that_never_finish_keep_nobody_out() {
    let limit = getrlimit(Resource::Nofile);
    setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit }).unwrap();
    on_each_link(|net, client| {
        let server =
            net.end_with(|config| (config.secret, config.max_connections) = (secret("right"), 1));
        let listener = server.listen();
        let stall = |nth: usize| {
            let mut raw = Raw::dial(&listener.address);
            raw.say(&raw.offer("right", CLAIM, 7)[..[0, 1, 16, 63, 64][nth % 5]]);
            raw
        };
        let mut ahead = Vec::from_iter((0..600).map(stall));
        let connect = client.submit(Op::connect(&listener.address));
        let _behind = Vec::from_iter((0..100).map(stall));
        let accepted = server.accept(&listener);
        let dialled = client.finish(connect).connection;
        Side::new(client, dialled).ping(&Side::new(server, accepted));
        ahead.swap_remove(0).ends_with(&[]);
    });
    setrlimit(Resource::Nofile, limit).unwrap();
}

fn version_1_dialler_is_still_told_the_versions() {
    on_each_link(|_, server| {
        let mut raw = Raw::dial(&server.listen().address);
        raw.say(&greeting(1, 1, 0));
        raw.ends_with(&greeting(2, 2, 2));
    });
}

fn random_nonces_leave_a_simulation_repeatable() {
    let times = [(); 3].map(|()| {
        let mut time = None;
        Net::run(Setup::new(Link::Sim(verbring::sim::Profile::Mlx5), Place::Context), |net| {
            let (client, server) = net.pair_with(|config| config.secret = secret("right"));
            client.ping(&server);
            time = Some(net.now());
        });
        time
    });
    assert_eq!(times, [times[0]; 3]);
}
