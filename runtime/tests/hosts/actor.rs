//! A process that uses the library as it is told: an order on each line of its input, and an answer
//! on each line of its output. It ends with its input.

use rustix::fs::{
    FallocateFlags, MemfdFlags, SealFlags, fallocate, fcntl_add_seals, ftruncate, memfd_create,
};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use std::os::fd::AsFd;
use std::path::PathBuf;
use std::sync::mpsc::{Receiver, channel};
use std::thread;
use verbring::blocking::SharedRing;
use verbring::{Client, Config, Daemon, DaemonConfig, Error, Event, Mode, Op, Result, Ring};

/// Over what fits a frame.
const ECHOED: usize = 40_000;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Place {
    Thread,
    Embedded,
    Daemon(PathBuf),
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Order {
    BeDaemon {
        socket: PathBuf,
        group: Option<u32>,
        cpus: Vec<usize>,
        unpinned: bool,
    },
    Attach(Place, Box<Config>),
    /// Echoes from then on. The answer is what was bound.
    Listen(String),
    /// The answer is the error with which the listener ends.
    AwaitEnd,
    /// Also makes a call. The answer is the `ConnectionInfo`.
    Connect(String),
    /// Starts to connect to each, and does not wait.
    Dial(Vec<String>),
    AddMemory {
        len: u64,
        is_filled: bool,
    },
    /// Adds a new, sparse file of this length in /dev/shm.
    AddFile(u64),
    /// Fills the whole send arena, and lets go of it.
    TouchPool,
    Stats,
    Pin(usize),
}

#[derive(Default)]
struct Cast {
    daemon: Option<Daemon>,
    client: Option<Client>,
    shared: Option<SharedRing>,
    ended: Option<Receiver<Error>>,
    dialling: Option<Ring>,
}

pub fn obey() {
    tracing_subscriber::fmt().with_writer(std::io::stderr).init();
    let mut cast = Cast::default();
    for line in std::io::stdin().lines() {
        let answer = cast.obey(serde_json::from_str(&line.unwrap()).unwrap());
        let answer = answer.map_err(|error| format!("{:?}: {error}", error.kind()));
        println!("{}", json!(answer));
    }
}

impl Cast {
    fn obey(&mut self, order: Order) -> Result<Value> {
        match order {
            Order::BeDaemon { socket, group, cpus, unpinned } => {
                let mut config = DaemonConfig::new(socket);
                (config.group, config.reactors.cpus, config.reactors.unpinned) =
                    (group, cpus, unpinned);
                self.daemon = Some(Daemon::start(config)?);
            }
            Order::Attach(place, config) => {
                (self.shared, self.client) = (None, None);
                let client = Client::attach(place.into(), *config)?;
                (self.shared, self.client) = (Some(SharedRing::new(&client)?), Some(client));
            }
            Order::Listen(address) => {
                let mut ring = self.client().ring()?;
                let bound = listen(&mut ring, &address)?;
                let (end, ended) = channel();
                thread::spawn(move || end.send(echo(&mut ring).unwrap_err()));
                self.ended = Some(ended);
                return Ok(json!(bound));
            }
            Order::AwaitEnd => return Err(self.ended.take().unwrap().recv().unwrap()),
            Order::Connect(address) => {
                let ring = self.shared.as_ref().unwrap();
                let connection = ring.connect(&address)?;
                let reply = ring.call(connection, b"", ring.pool().copy(&[7; ECHOED])?)?;
                assert!(reply.body.as_deref() == Some(&[7; ECHOED][..]));
                return Ok(json!(ring.client().connection_info(connection)?));
            }
            Order::Dial(addresses) => {
                let ring = self.dialling.insert(self.client().ring()?);
                addresses.iter().try_for_each(|address| ring.submit(Op::connect(address)))?;
                // Or else a dial from another ring could overtake these.
                ring.submit(Op::nop().user_data(1))?;
                while ring.wait()?.user_data != 1 {}
            }
            Order::AddMemory { len, is_filled } => {
                let fd = memfd_create("added", MemfdFlags::ALLOW_SEALING).unwrap();
                ftruncate(&fd, len).unwrap();
                if is_filled {
                    fallocate(&fd, FallocateFlags::empty(), 0, len).unwrap();
                }
                fcntl_add_seals(&fd, SealFlags::SHRINK).unwrap();
                self.shared.as_ref().unwrap().run(Op::add_memory(fd.as_fd()))?.result?;
            }
            Order::AddFile(len) => {
                let file = tempfile::tempfile_in("/dev/shm").unwrap();
                file.set_len(len).unwrap();
                self.shared.as_ref().unwrap().run(Op::add_file(file.as_fd()))?.result?;
            }
            Order::TouchPool => {
                let pool = self.shared.as_ref().unwrap().pool();
                drop(Vec::from_iter(std::iter::from_fn(|| pool.copy(&[7; 1 << 16]).ok())));
            }
            Order::Stats => {
                let of_daemon = self.daemon.as_ref().map(Daemon::stats);
                return Ok(json!(of_daemon.unwrap_or_else(|| self.client().stats())?));
            }
            Order::Pin(cpu) => verbring::pin_to_cpu(cpu)?,
        }
        Ok(Value::Null)
    }

    fn client(&self) -> &Client {
        self.client.as_ref().expect("it has attached")
    }
}

impl From<Place> for Mode {
    fn from(place: Place) -> Self {
        match place {
            Place::Thread => Self::Thread,
            Place::Embedded => Self::Embedded,
            Place::Daemon(socket) => Self::Daemon(socket),
        }
    }
}

const LISTEN: u64 = 1;

pub fn listen(ring: &mut Ring, address: &str) -> Result<String> {
    ring.submit(Op::listen(address).user_data(LISTEN))?;
    let Event::Listening(bound) = ring.wait()?.result? else { panic!("it is not listening") };
    Ok(bound)
}

/// Until the listener fails.
pub fn echo(ring: &mut Ring) -> Result<()> {
    // Only the first of a client's listeners gets to receive, and answers for all.
    ring.submit(Op::receive())?;
    loop {
        let done = ring.wait()?;
        match done.result {
            Ok(Event::Incoming) => ring.submit(Op::accept(done.connection))?,
            Ok(Event::Request(request)) => ring.submit(Op::reply(request).body(done.body))?,
            Err(error) if done.user_data == LISTEN => return Err(error),
            _ => {}
        }
    }
}
