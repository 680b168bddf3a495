//! A small and a large call over each transport, from one client to itself.

use super::Finding;
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;
use verbring::{Client, Config, ConnectionInfo, Error, ErrorKind, Event, Mode, Op, Result};

const PATIENCE: Duration = Duration::from_secs(15);
const LARGE: usize = 256 << 10;
/// Marks the end that dials.
const CALLER: u64 = 1;

pub(super) fn calls(rdma: &[IpAddr]) -> impl Iterator<Item = Finding> + use<> {
    let mut tries = vec![
        ("shm", format!("shm://doctor-{}", std::process::id()), "free -m; ulimit -a"),
        ("tcp", "tcp://127.0.0.1:0".into(), "sudo ip link set lo up"),
    ];
    tries.extend(rdma.iter().map(|&address| {
        let remedy =
            "sudo apt install ibverbs-providers; sudo prlimit --memlock=unlimited --pid $$";
        ("rdma", format!("rdma://{}", SocketAddr::new(address, 0)), remedy)
    }));
    tries.into_iter().map(|(transport, address, remedy)| match echo(&address) {
        Ok(ConnectionInfo { device, bulk_path, .. }) => {
            let on = if device.is_empty() { device } else { format!(" on {device}") };
            Finding::ok(transport, format!("calls come back intact{on}; bulk path {bulk_path}"))
        }
        Err(error) => Finding::fail(transport, error, remedy),
    })
}

fn echo(address: &str) -> Result<ConnectionInfo> {
    let mut config = Config::default();
    (config.max_message, config.send_bytes, config.receive_bytes) = (LARGE, 4 * LARGE, 4 * LARGE);
    (config.max_connections, config.max_rings, config.small_buffers) = (2, 1, 8);
    let mut ring = Client::attach(Mode::Thread, config)?.ring()?;
    let pattern: Vec<u8> = (0..LARGE).map(|at| (at % 251) as u8).collect();
    let mut expected = &pattern[..64];
    ring.submit(Op::receive())?;
    ring.submit(Op::listen(address))?;
    loop {
        let done = ring.wait_for(PATIENCE).ok_or(ErrorKind::TimedOut)?;
        match done.result? {
            Event::Listening(bound) => ring.submit(Op::connect(&bound).user_data(CALLER))?,
            Event::Incoming => ring.submit(Op::accept(done.connection))?,
            Event::Request(request) => ring.submit(Op::reply(request).body(done.body))?,
            Event::Disconnected(error) => return Err(error),
            Event::Reply(_) if done.body.as_deref() != Some(expected) => {
                return Err(Error::new(ErrorKind::Protocol, "a reply had wrong bytes"));
            }
            Event::Reply(LARGE) => return ring.client().connection_info(done.connection),
            event if done.user_data == CALLER => {
                if matches!(event, Event::Reply(_)) {
                    expected = &pattern;
                }
                let body = ring.pool().copy(expected)?;
                ring.submit(Op::call(done.connection).body(body).user_data(CALLER))?;
            }
            _ => {}
        }
    }
}
