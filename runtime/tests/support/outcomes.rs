//! Saying in one line what a completion must be.

use super::Bytes;
use verbring::{
    Buf, Buffers, Completion, Error, ErrorKind, Event, Offer, Outcome, Part, Region, Request,
};

/// Each method panics unless the completion is what its name says.
pub trait Expect {
    fn done(self) -> Self;
    fn connected(self) -> Self;
    fn incoming(self) -> Self;
    fn message(self) -> Self;
    fn reply(self, len: usize) -> Self;
    /// With this body from the peer.
    fn carrying(self, bytes: Bytes) -> Self;
    fn failed(self, kind: ErrorKind, outcome: Outcome) -> Self;
    fn request(&self) -> Request;
    fn offer(&self) -> Offer;
    /// Of a destination that is one buffer, of the pool or the heap.
    fn destination_bytes(&self) -> &[u8];
    /// The error of a final completion whose operation may have taken effect.
    fn cut_short(self) -> ErrorKind;
    fn value(self) -> u64;
    fn exposed(self) -> Region;
    fn disconnected(self) -> Error;
    /// The one buffer that came back as `sent`.
    fn sent_buf(self) -> Buf;
    /// The one buffer that came back as `destination`.
    fn destination_buf(self) -> Buf;
}

macro_rules! expect {
    ($completion:ident, $result:pat $(if $guard:expr)?) => {{
        let is_right = matches!(&$completion.result, $result $(if $guard)?);
        assert!(is_right, "expected {}, not {:?}", stringify!($result), $completion);
        $completion
    }};
}

impl Expect for Completion {
    #[track_caller]
    fn done(self) -> Self {
        expect!(self, Ok(Event::Done))
    }

    #[track_caller]
    fn connected(self) -> Self {
        expect!(self, Ok(Event::Connected))
    }

    #[track_caller]
    fn incoming(self) -> Self {
        expect!(self, Ok(Event::Incoming))
    }

    #[track_caller]
    fn message(self) -> Self {
        expect!(self, Ok(Event::Message))
    }

    #[track_caller]
    fn reply(self, len: usize) -> Self {
        expect!(self, Ok(Event::Reply(found)) if *found == len)
    }

    #[track_caller]
    fn carrying(self, bytes: Bytes) -> Self {
        assert_eq!(self.body.is_some(), bytes.len > 0, "expected {bytes:?} in {self:?}");
        bytes.check(self.body.as_deref().unwrap_or_default());
        self
    }

    #[track_caller]
    fn failed(self, kind: ErrorKind, outcome: Outcome) -> Self {
        let found = self.result.as_ref().err().map(|error| (error.kind(), error.outcome()));
        assert_eq!(found, Some((kind, outcome)), "{self:?}");
        self
    }

    #[track_caller]
    fn request(&self) -> Request {
        let Ok(Event::Request(request)) = self.result else { panic!("no request: {self:?}") };
        request
    }

    #[track_caller]
    fn offer(&self) -> Offer {
        let Ok(Event::Offer(offer)) = self.result else { panic!("no offer: {self:?}") };
        offer
    }

    #[track_caller]
    fn destination_bytes(&self) -> &[u8] {
        match self.destination.parts() {
            [Part::Buf(buf)] => buf,
            [Part::Heap(heap)] => heap,
            _ => panic!("no destination: {self:?}"),
        }
    }

    #[track_caller]
    fn cut_short(self) -> ErrorKind {
        let error = self.result.expect_err("the operation fails");
        assert_eq!((error.outcome(), self.more), (Outcome::Unknown, false), "{error}");
        error.kind()
    }

    #[track_caller]
    fn value(self) -> u64 {
        let Ok(Event::Value(value)) = self.result else { panic!("no value: {self:?}") };
        value
    }

    #[track_caller]
    fn exposed(self) -> Region {
        let Ok(Event::Exposed(region)) = self.result else { panic!("no region: {self:?}") };
        region
    }

    #[track_caller]
    fn disconnected(self) -> Error {
        let Ok(Event::Disconnected(why)) = self.result else { panic!("no disconnect: {self:?}") };
        why
    }

    #[track_caller]
    fn sent_buf(self) -> Buf {
        handed_back(self.sent)
    }

    #[track_caller]
    fn destination_buf(self) -> Buf {
        handed_back(self.destination)
    }
}

#[track_caller]
fn handed_back(buffers: Buffers) -> Buf {
    buffers.into_buf().expect("the buffer is handed back")
}
