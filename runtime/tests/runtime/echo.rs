//! Two bare rings, for tests in which the test bed's own work would be counted.

use crate::support::{Expect, Link, Place, Setup};
use verbring::{Client, Completion, Config, Connection, Event, Mode, Op, PathState, Ring};

pub fn config() -> Config {
    Setup::new(Link::Shm, Place::Thread).config()
}

/// Waits on `ring`, keeping the reactors of both rings going.
pub type Wait = fn(ring: &mut Ring, other: &mut Ring) -> Completion;

pub const BLOCKING: Wait = |ring, _| ring.wait().unwrap();

/// For embedded clients. `other` must have nothing to complete, or leave it in its queue.
pub const POLLING: Wait = |ring, other| loop {
    if let Some(completion) = ring.complete() {
        return completion;
    }
    assert!(other.complete().is_none());
};

pub struct Echo {
    pub client: Ring,
    pub server: Ring,
    pub connection: Connection,
    pub accepted: Connection,
    /// Idle rings, which drive embedded reactors without taking completions.
    drivers: [Ring; 2],
    wait: Wait,
}

impl Echo {
    pub fn attach(link: Link, mode: &Mode, config: &Config) -> Self {
        let attach = || Client::attach(mode.clone(), config.clone()).unwrap();
        let wait = if *mode == Mode::Embedded { POLLING } else { BLOCKING };
        Self::new(link, &attach(), &attach(), wait)
    }

    pub fn new(link: Link, client: &Client, server: &Client, wait: Wait) -> Self {
        let mut echo = Self {
            client: client.ring().unwrap(),
            server: server.ring().unwrap(),
            connection: Connection::NONE,
            accepted: Connection::NONE,
            drivers: [client.ring().unwrap(), server.ring().unwrap()],
            wait,
        };
        echo.server.submit(Op::receive()).unwrap();
        let address = Setup::new(link, Place::Thread).any_address([127, 0, 0, 1].into());
        echo.server.submit(Op::listen(&address)).unwrap();
        let Ok(Event::Listening(address)) = echo.at_server().result else { panic!("no listener") };
        echo.client.submit(Op::connect(&address)).unwrap();
        echo.accepted = echo.at_server().incoming().connection;
        echo.on_server(Op::accept(echo.accepted)).connected();
        echo.connection = echo.at_client().connected().connection;
        echo
    }

    /// Goes on with a new connection, over two tcp paths.
    pub fn with_paths(mut self) -> Self {
        let listening = self.on_server(Op::listen("tcp://127.0.0.1:0,tcp://127.0.0.1:0"));
        let Ok(Event::Listening(addresses)) = listening.result else { panic!("no listener") };
        self.client.submit(Op::connect(&addresses).all_paths()).unwrap();
        self.accepted = self.at_server().incoming().connection;
        self.on_server(Op::accept(self.accepted)).connected();
        self.connection = self.at_client().connected().connection;
        let is_up = |ring: &Ring, connection| {
            let paths = ring.client().connection_info(connection).unwrap().paths;
            paths.iter().all(|path| path.state == PathState::Up)
        };
        while !(is_up(&self.client, self.connection) && is_up(&self.server, self.accepted)) {
            self.call(0);
        }
        self
    }

    pub fn at_client(&mut self) -> Completion {
        (self.wait)(&mut self.client, &mut self.drivers[1])
    }

    pub fn at_server(&mut self) -> Completion {
        (self.wait)(&mut self.server, &mut self.drivers[0])
    }

    pub fn on_client(&mut self, op: Op<'_>) -> Completion {
        self.client.submit(op).unwrap();
        self.at_client()
    }

    pub fn on_server(&mut self, op: Op<'_>) -> Completion {
        self.server.submit(op).unwrap();
        self.at_server()
    }

    /// One call, whose body comes back as the reply.
    pub fn call(&mut self, len: usize) {
        let body = self.client.pool().alloc(len).unwrap();
        self.client.submit(Op::call(self.connection).header(b"echo").body(body)).unwrap();
        let request = self.at_server();
        self.on_server(Op::reply(request.request()).body(request.body)).done();
        self.at_client().reply(len);
    }
}
