//! A server, and a hundred tasks that call it over one connection: `tokio-tasks tcp://127.0.0.1:0`.

use tokio::task::JoinSet;
use verbring::nonblocking::{Requests, SharedRing};
use verbring::{Client, Config, Event, Mode, Op};

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let address = std::env::args().nth(1).ok_or("usage: tokio-tasks ADDRESS")?;
    let ring = SharedRing::new(&Client::attach(Mode::Embedded, Config::default())?)?;
    let requests = ring.serve(&address).await?;
    let address = requests.addresses().to_owned();
    tokio::spawn(shout(ring.clone(), requests));

    let connection = ring.connect(&address).await?;
    let mut calls = JoinSet::new();
    for number in 0..100 {
        let (ring, body) = (ring.clone(), ring.pool().copy(format!("task {number}").as_bytes())?);
        calls.spawn(async move { ring.call(connection, b"", body).await });
    }
    for reply in calls.join_all().await {
        println!("{}", reply?.body.ok_or("an empty reply")?.escape_ascii());
    }
    Ok(())
}

/// Answers each request in capitals, in the buffer that it came in.
async fn shout(ring: SharedRing, mut requests: Requests) {
    while let Some(mut received) = requests.next().await {
        if let Ok(Event::Request(request)) = received.result {
            if let Some(body) = &mut received.body {
                body.make_ascii_uppercase();
            }
            _ = ring.answer(Op::reply(request).body(received.body));
        }
    }
}
