//! One server, many peers, one receive: `ping-pong rdma://192.0.2.1:0 200`.
//!
//! On a device that has one, all the server's connections draw on a single shared receive queue,
//! so its receive memory does not grow with their number times their depth. That is the default,
//! and the code is the same on a link that has no such queue.

use verbring::{Client, Config, Connection, Event, Mode, Op, Result, Ring};

const ROUNDS: u64 = 100;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let mut arguments = std::env::args().skip(1);
    let address = arguments.next().ok_or("usage: ping-pong ADDRESS [PEERS]")?;
    let peers = arguments.next().map_or(Ok(100), |peers| peers.parse())?;
    let mut config = Config::default();
    config.max_connections = peers;
    // The server's listen and receive take a slot each.
    config.ring_depth = peers + 2;

    let mut server = Client::attach(Mode::Embedded, config.clone())?.ring()?;
    server.submit(Op::listen(&address))?;
    let Event::Listening(address) = server.wait()?.result? else { unreachable!() };
    std::thread::spawn(move || {
        if let Err(error) = serve(server, peers) {
            eprintln!("the server failed: {error}");
            std::process::exit(1);
        }
    });

    let pongs = ping(Client::attach(Mode::Embedded, config)?.ring()?, &address, peers)?;
    println!("{pongs} pongs");
    Ok(())
}

fn serve(mut ring: Ring, peers: usize) -> Result<()> {
    let (mut accepted, mut sharing) = (0, 0);
    ring.submit(Op::receive())?;
    loop {
        let completion = ring.wait()?;
        match completion.result {
            // Only the listen and the receive have no connection. Any other failure is one peer's.
            Err(error) if completion.connection == Connection::NONE => return Err(error),
            Ok(Event::Request(ping)) => ring.submit(Op::reply(ping).header(b"pong"))?,
            Ok(Event::Incoming) => {
                let info = ring.client().connection_info(completion.connection);
                sharing += usize::from(info.is_ok_and(|info| info.shared_receive_queue));
                accepted += 1;
                if accepted == peers {
                    println!("{peers} peers, {sharing} of them on the shared receive queue");
                }
                ring.submit(Op::accept(completion.connection))?;
            }
            _ => {}
        }
    }
}

/// Plays all the peers. Each call's `user_data` is its round.
fn ping(mut ring: Ring, address: &str, peers: usize) -> Result<usize> {
    for _ in 0..peers {
        ring.push(Op::connect(address))?;
    }
    let mut pongs = 0;
    while ring.in_flight() > 0 {
        let completion = ring.wait()?;
        completion.result?;
        pongs += usize::from(*completion.header == *b"pong");
        if completion.user_data < ROUNDS {
            let call = Op::call(completion.connection).header(b"ping");
            ring.push(call.user_data(completion.user_data + 1))?;
        }
    }
    Ok(pongs)
}
