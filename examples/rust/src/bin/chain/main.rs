//! Chain replication on Tokio. A write enters at the head, passes through every node in the buffer that
//! it arrived in, and succeeds once the tail has it. Reads go to the tail.
//!
//! ```sh
//! chain node shm://tail &
//! chain node shm://head shm://tail &    # nodes start in any order, and drain on SIGTERM
//! chain check shm://head shm://tail     # writes 50 values, and reads them back
//! ```

#[cfg(test)]
mod simulation;

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;
use tokio::signal::unix::{SignalKind, signal};
use tokio::task::JoinSet;
use verbring::nonblocking::{Channel, Server, SharedRing};
use verbring::{Bytes, Call, Client, Config, HandlerResult, Mode, Reply};

type Result<T> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

/// A header is a key and a version. A write that timed out may still arrive after a later one, so the
/// highest version wins. Version 0 asks for a read.
fn header(key: u64, version: u64) -> [u8; 16] {
    (u128::from(version) << 64 | u128::from(key)).to_le_bytes()
}

fn parse(header: &[u8]) -> Result<(u64, u64)> {
    let both = u128::from_le_bytes(header.try_into().map_err(|_| "a header has 16 bytes")?);
    Ok((both as u64, (both >> 64) as u64))
}

struct Node {
    ring: SharedRing,
    next: Option<Channel>,
    /// By key: a version, and its value.
    store: Mutex<BTreeMap<u64, (u64, Bytes)>>,
}

impl Node {
    fn new(ring: &SharedRing, next: Option<&str>) -> Arc<Self> {
        let next = next.map(|address| Channel::new(ring, address));
        Arc::new(Self { ring: ring.clone(), next, store: Mutex::default() })
    }

    async fn serve(self: Arc<Self>, server: Server, shutdown: impl Future) -> verbring::Result<()> {
        server.concurrency(256).run(move |call| Arc::clone(&self).handle(call), shutdown).await
    }

    async fn handle(self: Arc<Self>, call: Call) -> HandlerResult {
        let (key, version) = parse(&call.header)?;
        if version == 0 {
            let stored = self.store.lock().unwrap().get(&key).cloned();
            let (version, value) = stored.ok_or("no such key")?;
            let mut body = self.ring.alloc_reply(value.len()).await?;
            body.copy_from_slice(&value);
            return Ok(Reply::new(&header(key, version), body));
        }
        // The store stands for a disk. Keeping the received buffer would hold its sender back.
        let value = Bytes::copy_from_slice(call.body.as_deref().unwrap_or_default());
        self.keep(key, version, value);
        if let Some(next) = &self.next {
            // This waits for a node that is restarting, until the caller's deadline.
            next.call(&call.header, call.body).await?;
        }
        Ok(Reply::default())
    }

    fn keep(&self, key: u64, version: u64, value: Bytes) {
        let mut store = self.store.lock().unwrap();
        let stored = store.entry(key).or_default();
        if version > stored.0 {
            *stored = (version, value);
        }
    }
}

async fn write(head: &Channel, key: u64, version: u64, value: &Bytes) -> verbring::Result<()> {
    head.call(&header(key, version), head.ring().share(value).await?).await.map(drop)
}

async fn read(node: &Channel, key: u64) -> Result<(u64, Bytes)> {
    let reply = node.call(&header(key, 0), None).await?;
    Ok((parse(&reply.header)?.1, reply.body.map(Bytes::from).unwrap_or_default()))
}

/// From nothing to 60 KiB.
fn sample(key: u64, version: u64) -> Bytes {
    vec![(key + 7 * version) as u8; (key + version) as usize % 6 * 12_288].into()
}

async fn check(head: Channel, tail: Channel) -> Result<()> {
    let mut checks = JoinSet::<Result<()>>::new();
    for key in 0..50 {
        let (head, tail) = (head.clone(), tail.clone());
        checks.spawn(async move {
            write(&head, key, 1, &sample(key, 1)).await?;
            let is_right = read(&tail, key).await? == (1, sample(key, 1));
            if is_right { Ok(()) } else { Err(format!("key {key} has another value").into()) }
        });
    }
    checks.join_all().await.into_iter().collect::<Result<()>>()?;
    println!("50 values written and read back");
    Ok(())
}

#[tokio::main]
async fn main() -> Result<()> {
    tracing_subscriber::fmt().with_writer(std::io::stderr).log_internal_errors(false).init();
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let attach = |config| SharedRing::new(&Client::attach(Mode::Thread, config)?);
    match arguments.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["node", address, ref next @ ..] if next.len() <= 1 => {
            let (ring, mut stop) = (attach(Config::default())?, signal(SignalKind::terminate())?);
            let server = Server::bind(&ring, address).await?;
            println!("listening on {}", server.addresses());
            Node::new(&ring, next.first().copied()).serve(server, stop.recv()).await?;
            println!("drained");
            Ok(())
        }
        ["check", head, tail] => {
            let ring = attach(Config::small())?;
            let to = |address| Channel::new(&ring, address).with_timeout(Duration::from_secs(120));
            check(to(head), to(tail)).await
        }
        _ => Err("usage: chain node ADDRESS [NEXT], or chain check HEAD TAIL".into()),
    }
}
