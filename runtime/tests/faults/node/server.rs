//! Carrying out orders.

use super::books::{Books, Breach, POISON, Purpose, verify};
use super::load::Load;
use crate::order::{COUNTER, Order, REGION_LEN, Verb, region_bytes};
use crate::support::PATIENCE;
use std::collections::BTreeMap;
use verbring::{Buf, Buffers, Completion, Connection, Event, Op, Region, Request, Rights};

/// What is kept for one connection.
#[derive(Default)]
struct Guest {
    held: Vec<Option<Buf>>,
    region: Option<Region>,
    /// What was its region, overwritten.
    revoked: Option<Buf>,
    last_one_way: usize,
}

impl Guest {
    fn check(&self) {
        if let Some(region) = &self.region {
            let mut found = vec![0; REGION_LEN];
            region.read_at(0, &mut found).unwrap();
            verify(region_bytes(0, REGION_LEN), &found, region);
        }
        if self.revoked.as_ref().is_some_and(|buf| **buf != vec![POISON; buf.len()]) {
            Breach::WrongBytes.exit("a write landed after the revoke");
        }
    }
}

#[derive(Default)]
pub struct Server(BTreeMap<Connection, Guest>);

impl Server {
    pub fn check_regions(&self) {
        self.0.values().for_each(Guest::check);
    }

    pub fn clear(&mut self) {
        self.check_regions();
        self.0.clear();
    }

    pub fn handle(
        &mut self,
        books: &mut Books,
        load: &mut Load,
        purpose: Purpose,
        completion: Completion,
    ) {
        let Completion { connection, header, mut body, result, .. } = completion;
        let order = || Order::parse(&header).unwrap_or_else(|| Breach::WrongBytes.exit("a header"));
        match (result, purpose) {
            (Ok(Event::Listening(address)), _) => books.report.address = address,
            (Ok(Event::Incoming), _) => {
                _ = books.submit(Op::accept(connection), Purpose::Serve, None)
            }
            (Ok(Event::Connected), _) => _ = self.0.insert(connection, Guest::default()),
            (Ok(Event::Disconnected(_)), _) => _ = self.0.remove(&connection).inspect(Guest::check),
            (Ok(Event::Request(request)), _) => self.obey(books, load, request, order(), body),
            (Ok(Event::Reply(_)), Purpose::PassBack(request)) => {
                reply(books, request, &header, body.into())
            }
            (Err(_), Purpose::PassBack(request)) => reply(books, request, b"later", Buffers::None),
            (Ok(Event::Message), _) => {
                verify(order().bytes(), body.as_deref().unwrap_or_default(), order());
                let last = &mut self.0.get_mut(&connection).expect("it is open").last_one_way;
                if std::mem::replace(last, order().seed) >= order().seed {
                    Breach::WrongBytes.exit("a one-way message came twice or out of order");
                }
            }
            (Ok(Event::Exposed(region)), Purpose::Answer(request)) => {
                reply(books, request, &region.handle().to_bits().to_le_bytes(), Buffers::None);
                self.0.entry(connection).and_modify(|guest| guest.region = Some(region));
            }
            (Ok(Event::Done), Purpose::Answer(request)) => {
                body.as_mut().expect("the revoke gives the buffer back").fill(POISON);
                self.0.entry(connection).and_modify(|guest| guest.revoked = body);
                reply(books, request, &[], Buffers::None);
            }
            (Err(error), Purpose::Serve)
                if books.report.address.is_empty() && connection == Connection::NONE =>
            {
                assert_eq!(error.kind(), verbring::ErrorKind::Cancelled, "cannot listen: {error}");
            }
            _ => {}
        }
    }

    fn obey(
        &mut self,
        books: &mut Books,
        load: &mut Load,
        request: Request,
        order: Order,
        body: Option<Buf>,
    ) {
        let guest = self.0.get_mut(&request.connection()).expect("it is open");
        if order.verb != Verb::Fetch {
            verify(order.bytes(), body.as_deref().unwrap_or_default(), order);
        }
        let op = match order.verb {
            Verb::Echo => return reply(books, request, &[], body.into()),
            Verb::Hold => return guest.held.push(body),
            Verb::Fetch => match books.buf(order.bytes()) {
                Some(buf) => return reply(books, request, &[], buf.into()),
                None => None,
            },
            Verb::Expose => books.buf(region_bytes(0, COUNTER + 8)).map(|mut buf| {
                buf[COUNTER..].fill(0);
                Op::expose(request.connection(), buf, Rights::ALL)
            }),
            Verb::Revoke => guest.region.take().map(Op::revoke),
            Verb::Forward | Verb::ForwardTwice => {
                return forward(books, load.any_connection(), request, order, body);
            }
        };
        match op {
            Some(op) => _ = books.submit(op, Purpose::Answer(request), Some(PATIENCE)),
            None => reply(books, request, b"later", Buffers::None),
        }
    }
}

fn forward(
    books: &mut Books,
    to: Option<Connection>,
    request: Request,
    order: Order,
    body: Option<Buf>,
) {
    let verb = if order.verb == Verb::Forward { Verb::Echo } else { Verb::Forward };
    let header = Order { verb, ..order }.header();
    // With no timeout, so that a jam shows as a hang.
    let call = to.map(|to| Op::call(to).header(&header).body(body).within(request));
    if call
        .and_then(|call| books.submit(call, Purpose::PassBack(request), Some(PATIENCE)))
        .is_none()
    {
        reply(books, request, b"later", Buffers::None);
    }
}

fn reply(books: &mut Books, request: Request, header: &[u8], body: Buffers) {
    let reply = Op::reply(request).header(header).body(body).timeout(PATIENCE);
    books.submit(reply, Purpose::Serve, Some(PATIENCE));
}
