//! Offers, and placing or declining them.

use super::ledger::id_in;
use super::peer::{Pending, Task};
use super::{Id, Run};
use verbring::{Completion, ErrorKind, Event, Offer, Op};

impl Run {
    pub fn maybe_placing<'a>(&mut self, op: Op<'a>) -> Op<'a> {
        if self.one_in(3) { op.placing() } else { op }
    }

    pub fn on_offer(&mut self, at: usize, offer: Offer, completion: &Completion) {
        let route = self.peers[at].routes[&offer.connection()];
        let (kind, bytes) = self.ledger.offer(&completion.header, route);
        assert_eq!(offer.size(), bytes.len, "an offer has the wrong length");
        self.check_order(at, kind, completion);
        self.peers[at].offers.push((offer, id_in(&completion.header)));
    }

    pub fn answer_offers(&mut self, at: usize) {
        while self.peers[at].habits.answers && !self.peers[at].offers.is_empty() && !self.whim(4) {
            let nth = self.rng.usize(..self.peers[at].offers.len());
            let (offer, message) = self.peers[at].offers[nth];
            if self.answer_offer(at, offer, message).is_none() {
                return;
            }
            self.peers[at].offers.swap_remove(nth);
        }
    }

    fn answer_offer(&mut self, at: usize, offer: Offer, message: Id) -> Option<Id> {
        let pending =
            self.on_data_ring(Pending::on(Task::Place { message, offer }, offer.connection()));
        if self.whim(6) {
            return self.submit(at, Op::decline(offer), pending);
        }
        let len = offer.size() + self.rng.usize(..3);
        // The pool may be full of bodies that wait for this very answer.
        let (destination, sink) =
            self.destination(at, len).unwrap_or_else(|| self.heap_destination(len));
        self.submit(at, Op::place(offer, destination), Pending { sink: Some(sink), ..pending })
    }

    pub fn on_placed(
        &mut self,
        at: usize,
        pending: &Pending,
        (offer, message): (Offer, Id),
        completion: &Completion,
    ) {
        // Its destination was removed under it, which leaves the offer open.
        if let Err(error) = &completion.result
            && error.kind() == ErrorKind::InvalidInput
        {
            assert!(error.to_string().contains("was removed"), "{error}");
            return self.peers[at].offers.push((offer, message));
        }
        let (Some(sink), Ok(event)) = (&pending.sink, &completion.result) else { return };
        assert_eq!(id_in(&completion.header), message, "another message was placed");
        let (_, bytes) =
            self.ledger.deliver(&completion.header, self.peers[at].routes[&pending.connection]);
        self.check_sink(sink, &completion.destination, bytes);
        if let Event::Request(request) = event {
            self.peers[at].requests.push((*request, message));
        }
    }
}
