//! Makes one call, and prints the reply: `echo-client shm://echo hello`.

use std::time::Duration;
use verbring::{Client, Config, Mode, Op};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let mut arguments = std::env::args().skip(1);
    let (Some(address), Some(text)) = (arguments.next(), arguments.next()) else {
        return Err("usage: echo-client ADDRESS TEXT".into());
    };
    let client = Client::attach(Mode::Thread, Config::small())?;
    let mut ring = client.ring()?;

    ring.submit(Op::connect(&address))?;
    let connected = ring.wait()?;
    connected.result.map_err(|error| error.to_string())?;

    let body = client.pool().copy(text.as_bytes())?;
    ring.submit(Op::call(connected.connection).body(body).timeout(Duration::from_secs(10)))?;
    let reply = ring.wait()?;
    reply.result?;
    println!("{}", reply.body.as_deref().unwrap_or_default().escape_ascii());

    ring.submit(Op::close(connected.connection))?;
    ring.wait()?.result?;
    Ok(())
}
