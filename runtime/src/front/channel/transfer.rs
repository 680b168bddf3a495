//! One call or one-way message on a channel.

use super::link::Session;
use super::order::{Order, Place};
use super::{Channel, Shared, Way};
use crate::error::Reason;
use crate::front::dispatcher::{Claim, Dispatcher, defer};
use crate::sys::{NEVER, lock};
use crate::{Buffers, Completion, Error, ErrorKind, Op, Outcome, Result, SubmitError};
use std::future::poll_fn;
use std::mem::{self, ManuallyDrop};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::pin::Pin;
use std::task::{Context, Poll, Waker, ready};
use std::time::Duration;

impl Channel {
    /// A call, or else a one-way message.
    #[inline(always)]
    pub(in crate::front) fn transfer<'a, const IS_CALL: bool>(
        &'a self,
        header: &'a [u8],
        body: Buffers,
    ) -> Transfer<'a, IS_CALL> {
        let has_body = !body.parts().is_empty();
        let (body, stage) = (ManuallyDrop::new(body), ManuallyDrop::new(Stage::New));
        Transfer {
            channel: self,
            header,
            body,
            has_body,
            deadline: NEVER,
            patience: 0,
            session: 0,
            place: None,
            stage,
        }
    }
}

/// What a connection that was ending never took goes on the next. It is written out, since every call
/// would pay for the size of an `async fn` that can wait for a connection.
pub(in crate::front) struct Transfer<'a, const IS_CALL: bool> {
    channel: &'a Channel,
    header: &'a [u8],
    /// Empty while the ring has it.
    body: ManuallyDrop<Buffers>,
    has_body: bool,
    deadline: u64,
    /// While it waits for a connection, until when; between such waits, for how much longer; 0 before the first.
    patience: u64,
    /// The last that it was tried on.
    session: u64,
    /// Of a one-way message whose task may have others under way.
    place: Option<Place>,
    stage: ManuallyDrop<Stage<'a>>,
}

enum Stage<'a> {
    New,
    Connecting(Pin<Box<dyn Future<Output = Result<Way>> + Send + 'a>>),
    /// On a stand-in, which it keeps open.
    Diverted(Pin<Box<dyn Future<Output = Completion> + Send + 'a>>),
    Sent(Claim<&'a Dispatcher>),
    Refused(Box<Error>),
}

#[cfg(feature = "nonblocking")]
impl Transfer<'_, false> {
    /// Keeps it behind the earlier messages of this `task`.
    pub(in crate::front) fn in_order(mut self, task: u64) -> Self {
        if self.channel.shared.dispatcher.check().is_ok() {
            self.place = Some(lock(&self.channel.shared.link.state).order.join(task));
        }
        self
    }
}

impl<const IS_CALL: bool> Transfer<'_, IS_CALL> {
    #[inline(never)]
    fn start(&mut self, waker: &Waker) {
        self.deadline = self.channel.deadline(IS_CALL);
        match self.channel.shared.link.last_session() {
            Some(open) => {
                if let Err(error) = self.send(open, waker) {
                    *self.stage = Stage::Refused(defer(error, waker));
                }
            }
            None => self.await_next_session(false, waker),
        }
    }

    #[inline(always)]
    fn send(&mut self, (connection, session): Session, waker: &Waker) -> Result<()> {
        let left =
            (self.deadline != NEVER).then(|| self.deadline.saturating_sub(self.channel.now()));
        if left == Some(0) {
            self.channel.shared.dispatcher.client.count_timeout();
            return Err(ErrorKind::TimedOut.into());
        }
        let mut only_on = None;
        if let Some(place) = self.place.filter(|_| !IS_CALL) {
            let open = self.channel.session_on(connection);
            if !lock(&self.channel.shared.link.state).order.may_go(place, open, waker) {
                self.await_turn(place, (connection, session), waker);
                return Ok(());
            }
            only_on = Some(open);
        }
        let (header, body) = (self.header, &mut *self.body);
        let make = || {
            let op = if IS_CALL {
                Op::call(connection)
            } else {
                Op::send(connection).in_session(only_on)
            };
            op.header(header).timeout(left.map(Duration::from_nanos)).body(mem::take(body))
        };
        let claim = match self.channel.shared.dispatcher.transfer(make, waker) {
            Ok(claim) => claim,
            Err(refused) => return Err(self.take_back(refused)),
        };
        (self.session, *self.stage) = (session, Stage::Sent(claim));
        self.change_order(|order, place| order.note(place, only_on?));
        Ok(())
    }

    #[inline(always)]
    fn change_order(&self, change: impl FnOnce(&mut Order, Place) -> Option<Waker>) {
        let Shared { dispatcher, link, .. } = &*self.channel.shared;
        if let Some(place) = self.place.filter(|_| !IS_CALL && !dispatcher.has_forked()) {
            let next = change(&mut lock(&link.state).order, place);
            next.into_iter().for_each(Waker::wake);
        }
    }

    #[cold]
    fn take_back(&mut self, refused: SubmitError) -> Error {
        *self.body = refused.sent;
        refused.error
    }

    /// In the place of `poll`. A failure is a completion too, with the server's header and any body that is back.
    pub(in crate::front) fn poll_completion(&mut self, task: &mut Context<'_>) -> Poll<Completion> {
        let mut done = Completion::default();
        if let Err(error) = ready!(self.poll_rest(task, &mut done)) {
            done.result = Err(error);
            if done.sent.parts().is_empty() {
                done.sent = mem::take(&mut self.body);
            }
        }
        Poll::Ready(done)
    }

    /// Returns until when.
    fn begin_waiting(&mut self) -> u64 {
        self.patience = match (self.patience, self.deadline) {
            (left @ 1.., NEVER) => self.channel.now() + left,
            _ => self.channel.patience(self.deadline),
        };
        self.patience
    }

    #[cold]
    fn await_turn(&mut self, place: Place, open: Session, waker: &Waker) {
        let turn = self.channel.await_turn(place, open, self.begin_waiting());
        *self.stage = Stage::Connecting(Box::pin(turn));
        waker.wake_by_ref();
    }

    #[cold]
    fn await_next_session(&mut self, is_draining: bool, waker: &Waker) {
        // One-way messages have to keep their order.
        let way =
            self.channel.await_way(self.session, IS_CALL && is_draining, self.begin_waiting());
        *self.stage = Stage::Connecting(Box::pin(way));
        waker.wake_by_ref();
    }

    #[cold]
    fn divert(&mut self, mut stand_in: Channel, waker: &Waker) {
        let left = self.deadline.saturating_sub(self.channel.now());
        stand_in.timeout = (self.deadline != NEVER).then_some(Duration::from_nanos(left));
        let (header, body) = (self.header, mem::take(&mut *self.body));
        *self.stage = Stage::Diverted(Box::pin(async move {
            let mut call = stand_in.transfer::<true>(header, body);
            poll_fn(|task| call.poll_completion(task)).await
        }));
        waker.wake_by_ref();
    }

    /// Leaves a success in `done`.
    #[inline(never)]
    fn poll_rest(&mut self, task: &mut Context<'_>, done: &mut Completion) -> Poll<Result<()>> {
        match &mut *self.stage {
            Stage::New => self.start(task.waker()),
            Stage::Refused(error) => return Poll::Ready(Err(Error::clone(error))),
            Stage::Connecting(way) => match ready!(way.as_mut().poll(task))? {
                Way::Own(open) => {
                    self.patience = self.patience.saturating_sub(self.channel.now()).max(1);
                    self.send(open, task.waker())?
                }
                Way::StandIn(stand_in) => self.divert(stand_in, task.waker()),
            },
            Stage::Diverted(call) => {
                *done = ready!(call.as_mut().poll(task));
                return Poll::Ready(done.result.as_ref().map(drop).map_err(Error::clone));
            }
            Stage::Sent(claim) => {
                *done = ready!(claim.poll_completion(task.waker()));
                let Err(error) = &done.result else { return Poll::Ready(Ok(())) };
                let body_is_held = self.has_body && done.sent.parts().is_empty();
                if !is_turned_back(error) || body_is_held {
                    return Poll::Ready(Err(explain(error.clone(), &done.header)));
                }
                let is_draining = error.reason() == Reason::Draining;
                *self.body = mem::take(&mut done.sent);
                self.change_order(|order, place| order.note(place, 0));
                self.await_next_session(is_draining, task.waker());
            }
        }
        Poll::Pending
    }

    /// If this could unwind, every `await` would first have to copy its reply to where that could drop it.
    /// So a panic ends here, once the panic hook has reported it.
    #[cold]
    #[inline(never)]
    fn give_up(&mut self) {
        let drop_parts = || (*self.stage, *self.body) = (Stage::New, Buffers::None);
        mem::forget(catch_unwind(AssertUnwindSafe(drop_parts)));
    }
}

impl<const IS_CALL: bool> Drop for Transfer<'_, IS_CALL> {
    #[inline(always)]
    fn drop(&mut self) {
        // The ring has had the body of one that was sent.
        if !matches!(&*self.stage, Stage::Sent(claim) if claim.has_ended()) {
            self.give_up();
        }
        self.change_order(Order::leave);
    }
}

impl<const IS_CALL: bool> Future for Transfer<'_, IS_CALL> {
    type Output = Result<Completion>;

    #[inline(always)]
    fn poll(self: Pin<&mut Self>, task: &mut Context<'_>) -> Poll<Self::Output> {
        let this = self.get_mut();
        match &mut *this.stage {
            Stage::New => {
                this.start(task.waker());
                return Poll::Pending;
            }
            Stage::Sent(claim) => {
                if let Some(reply) = claim.plain_reply() {
                    return reply.take();
                }
            }
            Stage::Connecting(_) | Stage::Diverted(_) | Stage::Refused(_) => {}
        }
        if IS_CALL {
            std::hint::cold_path();
        }
        let mut done = Completion::default();
        ready!(this.poll_rest(task, &mut done))?;
        Poll::Ready(Ok(done.take()))
    }
}

fn is_turned_back(error: &Error) -> bool {
    use ErrorKind::{Closed, PeerLost, UnknownConnection, Unreachable};
    error.outcome() == Outcome::NotSent
        && matches!(error.kind(), Closed | PeerLost | UnknownConnection | Unreachable)
}

/// A handler's error comes as the `header`.
fn explain(error: Error, header: &[u8]) -> Error {
    if error.kind() != ErrorKind::Rejected || header.is_empty() {
        return error;
    }
    let detail = format!("the server failed the call: {}", String::from_utf8_lossy(header));
    Error::new(ErrorKind::Rejected, detail).with_outcome(error.outcome())
}
