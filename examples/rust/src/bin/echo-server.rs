//! Answers every call with the header and body that it came with: `echo-server shm://echo`.

use verbring::{Client, Config, Event, Mode, Op};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let address = std::env::args().nth(1).ok_or("usage: echo-server ADDRESS")?;
    let mut ring = Client::attach(Mode::Embedded, Config::default())?.ring()?;
    const LISTEN: u64 = 1;
    ring.submit(Op::listen(&address).user_data(LISTEN))?;
    ring.submit(Op::receive())?;
    loop {
        let completion = ring.wait()?;
        let answer = match completion.result {
            // The body goes back in the buffer that it arrived in.
            Ok(Event::Request(request)) => {
                Op::reply(request).header(&completion.header).body(completion.body)
            }
            Ok(Event::Incoming) => Op::accept(completion.connection),
            Ok(Event::Listening(addresses)) => {
                println!("listening on {addresses}");
                continue;
            }
            Err(error) if completion.user_data == LISTEN => return Err(error.to_string().into()),
            _ => continue,
        };
        if let Err(refused) = ring.submit(answer) {
            eprintln!("cannot answer: {refused}");
        }
    }
}
