//! One cell of the matrix: a link, a bulk path, and a place for the reactor.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr, TcpListener, ToSocketAddrs};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;
use verbring::sim::Profile;
use verbring::{Bulk, BulkPath, Config, Transport};

use super::{KIB, MIB};

/// Three pieces and a bit.
pub const MAX_MESSAGE: usize = 800 * KIB;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Link {
    Shm,
    Tcp,
    /// A real device, by one of its addresses.
    Rdma(IpAddr),
    Sim(Profile),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Place {
    Thread,
    Embedded,
    /// A `Context` that the test bed polls.
    Context,
    Daemon,
}

#[derive(Clone, Copy, Debug)]
pub struct Setup {
    pub link: Link,
    pub place: Place,
    pub bulk: Bulk,
    pub shared_receive_queue: bool,
    /// Mutual TLS, and a secret inside it.
    pub tls: bool,
    /// Whether listeners have two addresses, and `End::connect` uses both.
    pub all_paths: bool,
}

impl Setup {
    pub fn new(link: Link, place: Place) -> Self {
        Self {
            link,
            place,
            bulk: Bulk::Auto,
            shared_receive_queue: true,
            tls: false,
            all_paths: false,
        }
    }

    /// A small client, whose timers are too long to rescue anything.
    pub fn config(&self) -> Config {
        let mut config = Config::default();
        config.max_message = MAX_MESSAGE;
        (config.send_bytes, config.receive_bytes) = (3 * MIB, 2 * MIB);
        (config.max_connections, config.max_rings, config.ring_depth) = (8, 3, 64);
        (config.small_buffers, config.credits) = (128, 16);
        let long = Duration::from_secs(600);
        (config.keepalive, config.grace, config.handshake_timeout) = (long, long, long);
        self.choose_path(&mut config);
        #[cfg(feature = "tls")]
        if self.tls {
            (config.tls, config.secret) = (super::credentials::shared_tls(), super::secret("all"));
        }
        config
    }

    pub fn choose_path(&self, config: &mut Config) {
        (config.bulk, config.shared_receive_queue) = (self.bulk, self.shared_receive_queue);
    }

    pub fn transport(&self) -> Transport {
        match self.link {
            Link::Shm => Transport::Shm,
            Link::Tcp => Transport::Tcp,
            Link::Rdma(_) | Link::Sim(_) => Transport::Rdma,
        }
    }

    /// What connections must report.
    pub fn bulk_path(&self) -> BulkPath {
        match (self.link, self.bulk) {
            (Link::Tcp, _) | (_, Bulk::Fragments) => BulkPath::Fragments,
            // A daemon never passes a client's pool on.
            (Link::Shm, _) if self.place == Place::Daemon => BulkPath::Fragments,
            (Link::Shm, _) => BulkPath::SharedPool,
            (_, Bulk::PoolKey) => BulkPath::PoolKey,
            _ if self.has_windows() => BulkPath::Window,
            _ => BulkPath::Fragments,
        }
    }

    pub fn has_windows(&self) -> bool {
        matches!(self.link, Link::Rdma(_) | Link::Sim(Profile::Mlx5 | Profile::SoftRoce))
    }

    pub fn has_shared_receive_queue(&self) -> bool {
        let is_offered = matches!(
            self.link,
            Link::Rdma(_) | Link::Sim(Profile::Mlx5 | Profile::Hns | Profile::SoftRoce)
        );
        self.shared_receive_queue && is_offered
    }

    pub fn has_ece(&self) -> bool {
        self.link == Link::Sim(Profile::Mlx5)
    }

    pub fn is_simulated(&self) -> bool {
        matches!(self.link, Link::Sim(_))
    }

    /// Whether a peer can have a reactor in this process. A daemon's client may lack the right.
    pub fn can_freeze(&self) -> bool {
        !matches!((self.link, self.place), (Link::Rdma(_), Place::Daemon))
    }

    pub fn shares_reactors(&self) -> bool {
        matches!(self.place, Place::Thread | Place::Daemon)
    }

    /// Longer than a busy or emulated host stalls.
    pub fn shortest_safe_keepalive(&self) -> Duration {
        Duration::from_secs(2)
    }

    /// Simulated hosts have addresses of their own.
    pub fn host(&self) -> IpAddr {
        match self.link {
            Link::Rdma(host) => host,
            _ => Ipv4Addr::LOCALHOST.into(),
        }
    }

    /// An address to connect from; on loopback, not the one that would be chosen anyway.
    pub fn second_host(&self) -> IpAddr {
        if self.link == Link::Tcp { Ipv4Addr::new(127, 0, 0, 2).into() } else { self.host() }
    }

    pub fn ipv6_host(&self) -> Option<String> {
        match self.link {
            Link::Tcp => TcpListener::bind("[::1]:0").ok().map(|_| "::1".into()),
            Link::Rdma(_) => std::env::var("VERBRING_TEST_RDMA_IPV6").ok(),
            Link::Shm | Link::Sim(_) => None,
        }
    }

    pub fn host_name(&self) -> Option<String> {
        match self.link {
            Link::Tcp => "localhost:0".to_socket_addrs().ok().map(|_| "localhost".into()),
            Link::Rdma(_) => std::env::var("VERBRING_TEST_RDMA_NAME").ok(),
            Link::Shm | Link::Sim(_) => None,
        }
    }

    pub fn address(&self, host: &str, port: u16) -> String {
        format!("{}://{host}:{port}", self.transport())
    }

    pub fn any_address(&self, host: IpAddr) -> String {
        match (self.link, host) {
            (Link::Shm, _) => format!("shm://{}", unique_name()),
            (_, IpAddr::V6(host)) => self.address(&format!("[{host}]"), 0),
            (_, host) => self.address(&host.to_string(), 0),
        }
    }

    /// Tests that run at once share the ports of an IP address, so on loopback each takes its own. On a device it
    /// takes a port below those that the kernel hands out, which any dial could get while it is free.
    pub fn private_address(&self, host: IpAddr) -> String {
        if self.link != Link::Tcp {
            let any = self.any_address(host);
            let port = 10_000 + (97 * std::process::id() as usize + next_number()) % 20_000;
            let host = any.strip_suffix(":0").filter(|_| matches!(self.link, Link::Rdma(_)));
            return host.map_or(any.clone(), |host| format!("{host}:{port}"));
        }
        let [.., high, low] = std::process::id().to_be_bytes();
        let host = Ipv4Addr::new(127, high | 1, low, 1 + (next_number() % 254) as u8);
        self.address(&host.to_string(), 0)
    }
}

impl fmt::Display for Setup {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let place = format!("{:?}", self.place).to_lowercase();
        let link = match self.link {
            Link::Sim(profile) => format!("sim-{profile:?}").to_lowercase(),
            _ if self.tls => "tls-tcp".into(),
            _ => self.transport().to_string(),
        };
        let link = if self.all_paths { format!("paths-{link}") } else { link };
        write!(out, "{link}/{place}/{}", self.bulk_path())?;
        if self.transport() == Transport::Rdma {
            out.write_str(if self.has_shared_receive_queue() { "/srq" } else { "/no-srq" })?;
        }
        Ok(())
    }
}

fn next_number() -> usize {
    static NEXT: AtomicUsize = AtomicUsize::new(0);
    // Relaxed: only has to differ each time.
    NEXT.fetch_add(1, Relaxed)
}

pub fn unique_name() -> String {
    format!("test-{}-{}", std::process::id(), next_number())
}
