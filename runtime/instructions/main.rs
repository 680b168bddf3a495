//! The calls whose instructions `scripts/instructions` counts, between two embedded clients on one
//! thread. The arguments are names of cases, or their beginnings.
//!
//! Callgrind collects inside the `counted_` functions, and writes a profile at each [`report`].

mod clock;
mod link;
mod sides;

use link::Link;
use sides::{Caller, counted_client, counted_server, serve};
use std::process::ExitCode;
use verbring::{Result, Ring};

/// In rounds of a case's depth. At depth 1 that is twice and four times through 64 connections.
const WARM_UP_ROUNDS: usize = 128;
const REVIEWS: usize = 4;
const COUNTED_ROUNDS: usize = 256;
/// More turns for each call than any link needs.
const MOST_TURNS: usize = 1000;

struct Case {
    name: String,
    is_verbs: bool,
    /// The bytes of each request's body. Both directions have a 64-byte header.
    body: usize,
    depth: usize,
    connections: usize,
}

#[derive(Clone, Copy, PartialEq)]
enum Side {
    Client,
    Server,
}

fn cases() -> Vec<Case> {
    let mut cases = Vec::new();
    for (link, is_verbs) in [("verbs", true), ("shm", false)] {
        for (size, body) in [("64b", 0), ("4k", 4096)] {
            for (depth, connections) in [(1, 1), (1, 64), (32, 1), (32, 64)] {
                let name = format!("{link}-{size}-q{depth}-c{connections:02}");
                cases.push(Case { name, is_verbs, body, depth, connections });
            }
        }
    }
    cases
}

/// Takes turns until at least `calls` are answered, and returns how many were.
fn exchange(
    link: &mut Link,
    caller: &mut Caller,
    server: &mut Ring,
    calls: usize,
    counted: Option<Side>,
) -> Result<usize> {
    let mut answered = 0;
    for _ in 0..calls * MOST_TURNS {
        answered += match counted {
            Some(Side::Client) => counted_client(caller)?,
            _ => caller.call()?,
        };
        link.step();
        match counted {
            Some(Side::Server) => counted_server(server)?,
            _ => serve(server)?,
        }
        link.step();
        if answered >= calls {
            return Ok(answered);
        }
    }
    panic!("only {answered} of {calls} calls were answered");
}

#[inline(never)]
fn report(case: &Case, side: &str, calls: usize, requests: u64, doorbells: u64) {
    println!("{} {side} {calls} {requests} {doorbells}", case.name);
}

fn run(case: &Case) -> Result<()> {
    let (mut link, mut client, mut server) = Link::open(case.is_verbs)?;
    let connections = link.connect(&mut client, &mut server, case.connections)?;
    let mut caller = Caller::new(client, connections, case.depth, case.body);
    let _held = clock::hold();
    let [warm_up, counted] = [WARM_UP_ROUNDS, COUNTED_ROUNDS].map(|rounds| rounds * case.depth);
    // Which queues a reactor keeps polling depends on the set-up until it has reviewed them.
    for _ in 0..REVIEWS {
        link.tick();
        exchange(&mut link, &mut caller, &mut server, warm_up, None)?;
    }
    for (side, name) in [(Side::Client, "client"), (Side::Server, "server")] {
        let before = link.posts(side);
        let calls = exchange(&mut link, &mut caller, &mut server, counted, Some(side))?;
        let after = link.posts(side);
        report(case, name, calls, after.0 - before.0, after.1 - before.1);
    }
    Ok(())
}

fn main() -> Result<ExitCode> {
    let (names, mut cases) = (Vec::from_iter(std::env::args().skip(1)), cases());
    let is_named = |case: &Case, name: &String| case.name.starts_with(name);
    if let Some(name) = names.iter().find(|name| !cases.iter().any(|case| is_named(case, name))) {
        let known = Vec::from_iter(cases.into_iter().map(|case| case.name)).join(" ");
        eprintln!("instructions: no case's name begins with {name:?}; choose from {known}");
        return Ok(ExitCode::from(2));
    }
    cases.retain(|case| names.is_empty() || names.iter().any(|name| is_named(case, name)));
    cases.iter().try_for_each(run).map(|()| ExitCode::SUCCESS)
}
