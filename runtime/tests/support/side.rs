//! One side of a connection, and the exchanges that most cases are made of.

use super::{Bytes, End, Expect, Ticket};
use std::ops::Deref;
use verbring::{Completion, Connection, Op, Region, Request, Rights};

pub struct Side<'net> {
    pub end: End<'net>,
    pub connection: Connection,
    /// The client's receive.
    pub inbox: Ticket,
}

impl<'net> Deref for Side<'net> {
    type Target = End<'net>;

    fn deref(&self) -> &End<'net> {
        &self.end
    }
}

impl<'net> Side<'net> {
    /// Connects two ends, and starts their receives.
    #[track_caller]
    pub fn join(client: End<'net>, server: End<'net>) -> (Self, Self) {
        let (dialled, accepted) = client.connect(&server, &server.listen());
        (Self::new(client, dialled), Self::new(server, accepted))
    }

    pub fn new(end: End<'net>, connection: Connection) -> Self {
        Self { inbox: end.start_receive(Op::receive()), end, connection }
    }

    /// The same client and receive, on another connection.
    pub fn on(&self, connection: Connection) -> Self {
        Self { end: self.end.clone(), connection, inbox: self.inbox }
    }

    pub fn call(&self) -> Op<'static> {
        Op::call(self.connection)
    }

    pub fn send(&self) -> Op<'static> {
        Op::send(self.connection)
    }

    #[track_caller]
    pub fn receive(&self) -> Completion {
        let completion = self.next(self.inbox);
        assert!(completion.more, "the receive ended with {completion:?}");
        completion
    }

    #[track_caller]
    pub fn answer(&self, request: Request, bytes: Bytes) {
        bytes.check(&self.run(Op::reply(request).body(self.buf(bytes))).done().sent_buf());
    }

    /// Makes a call, has `peer` answer it, and checks every byte.
    #[track_caller]
    pub fn exchange(&self, peer: &Side<'_>, request_len: usize, reply_len: usize) {
        let (question, answer) = (Bytes::new(request_len, 1), Bytes::new(reply_len, 2));
        let call = self.submit(self.call().body(self.buf(question)));
        let request = peer.receive().carrying(question).request();
        assert_eq!(request.connection(), peer.connection);
        peer.answer(request, answer);
        let reply = self.finish(call).reply(reply_len).carrying(answer);
        assert_eq!(reply.connection, self.connection);
        question.check(&reply.sent_buf());
    }

    /// Shows that the connection is up, and that nothing else was on its way.
    #[track_caller]
    pub fn ping(&self, peer: &Side<'_>) {
        self.exchange(peer, 5, 3);
    }

    /// Exposes bytes, and tells `peer` the handle.
    #[track_caller]
    pub fn expose(&self, peer: &Side<'_>, bytes: Bytes, rights: Rights) -> Region {
        self.announce(peer, Op::expose(self.connection, self.buf(bytes), rights))
    }

    /// As [`Self::expose`], for any operation that exposes.
    #[track_caller]
    pub fn announce(&self, peer: &Side<'_>, expose: Op<'_>) -> Region {
        let region = self.run(expose).exposed();
        if self.connection != Connection::LOCAL {
            let handle = region.handle().to_bits().to_le_bytes();
            self.run(self.send().header(&handle)).done();
            assert_eq!(*peer.receive().message().header, handle);
        }
        region
    }
}
