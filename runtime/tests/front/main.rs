//! The blocking and Tokio front ends.

mod blocking;
mod bytes;
#[cfg(feature = "nonblocking")]
mod channels;
#[cfg(feature = "nonblocking")]
mod gateways;
#[cfg(all(feature = "nonblocking", not(feature = "tokio")))]
mod glob;
#[cfg(feature = "nonblocking")]
mod servers;
#[cfg(feature = "tokio")]
mod stopping;
#[cfg(feature = "tokio")]
mod tokio;
#[cfg(feature = "nonblocking")]
mod turns;

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;
use verbring::{Client, Completion, Config, Event, Idle, Mode, Op, Request, Ring};

const MODES: [Mode; 2] = [Mode::Thread, Mode::Embedded];
const PATIENCE: Duration = Duration::from_secs(60);

/// Nothing spins, and no timer comes round to cover for a lost wake-up.
fn config() -> Config {
    let mut config = Config::default();
    (config.max_message, config.send_bytes, config.receive_bytes) = (1 << 20, 4 << 20, 4 << 20);
    (config.max_connections, config.small_buffers, config.idle) = (8, 512, Idle::Sleep);
    let minutes = Duration::from_secs(600);
    (config.keepalive, config.grace, config.handshake_timeout) = (minutes, minutes, minutes);
    config
}

fn shallow_config() -> Config {
    let mut config = config();
    config.ring_depth = 4;
    config
}

fn address() -> String {
    static NEXT: AtomicUsize = AtomicUsize::new(0);
    // Relaxed: only hands out distinct numbers.
    format!("shm://front-{}-{}", std::process::id(), NEXT.fetch_add(1, Relaxed))
}

/// The other side, on a plain ring. It accepts whoever comes while it is waited on.
struct Peer {
    ring: Ring,
    address: String,
}

impl Peer {
    fn listen() -> Self {
        let mut ring = Client::attach(Mode::Embedded, config()).unwrap().ring().unwrap();
        ring.submit(Op::listen(&address())).unwrap();
        let Ok(Event::Listening(address)) = ring.wait().unwrap().result else {
            panic!("no listener")
        };
        ring.submit(Op::receive()).unwrap();
        Self { ring, address }
    }

    /// `None` once the connection has ended.
    fn request(&mut self) -> Option<(Request, Completion)> {
        loop {
            let completion = self.ring.wait().unwrap();
            match completion.result {
                Ok(Event::Request(request)) => return Some((request, completion)),
                Ok(Event::Disconnected(_)) => return None,
                Ok(Event::Incoming) => self.ring.submit(Op::accept(completion.connection)).unwrap(),
                _ => {}
            }
        }
    }

    fn echo(&mut self, (request, asked): (Request, Completion)) {
        self.ring.submit(Op::reply(request).header(&asked.header).body(asked.body)).unwrap();
    }

    fn echo_until_disconnected(mut self) {
        while let Some(request) = self.request() {
            self.echo(request);
        }
    }

    /// Gives the address.
    fn spawn_echo() -> String {
        let peer = Self::listen();
        let address = peer.address.clone();
        std::thread::spawn(|| peer.echo_until_disconnected());
        address
    }
}
