//! A handler's allocation that has to wait for its caller's share, or that follows another. While it waits for
//! the share, a sleep stands in for it on the ring, so that it can time out, be cancelled, and end with the ring.

use super::Dispatcher;
use crate::front::operations::Role;
use crate::front::reply_shares::{Charge, ShareClaim};
use crate::front::scope::Scope;
use crate::sys::{lock, monotonic};
use crate::{Client, Completion, Error, ErrorKind, Op, SubmitError};
use std::future::poll_fn;
use std::sync::Arc;
use std::task::{Poll, Waker};
use std::time::Duration;

const STALL: Duration = Duration::from_secs(1);

pub(super) struct ShareWait {
    claim: Option<ShareClaim>,
    /// If its handler has a buffer already, and it has no timeout. Handlers that each wait for a further one could
    /// fill the arena, and wait for ever.
    further: Option<Arc<Charge>>,
    due: Option<Duration>,
}

impl ShareWait {
    /// Charges a handler's allocation for its reply to the request. `None` if it can be run as it is.
    #[inline]
    pub(super) fn for_op(client: &Client, op: &Op<'_>) -> Option<Self> {
        let (len, timeout) = op.as_reply_allocation()?;
        client.pool().check_length(len).ok()?;
        let charge = Scope::charge().filter(|charge| charge.is_on(client))?;
        let further = (charge.has_begun() && timeout == 0).then(|| Arc::clone(&charge));
        let claim = charge.add(len);
        let due = || (timeout != 0).then(|| client.now() + Duration::from_nanos(timeout));
        (further.is_some() || claim.is_some()).then(|| Self { claim, further, due: due() })
    }

    fn left(&self, client: &Client) -> Option<Duration> {
        self.due.map(|due| due.saturating_sub(client.now()))
    }

    pub(super) async fn run(
        self,
        dispatcher: &Dispatcher,
        op: Op<'_>,
    ) -> Result<Completion, SubmitError> {
        if let Some(claim) = &self.claim
            && let Some(ended) = self.await_share(dispatcher, claim, op.label()).await?
        {
            return Ok(ended);
        }
        let op = op.timeout(self.left(&dispatcher.client));
        let mut allocation = dispatcher.start(op, true)?.expect("an allocation has a completion");
        loop {
            let (before, grace) = (self.progress(), dispatcher.client.config().grace);
            let sleep =
                before.map(|_| Dispatcher::submit(dispatcher, Op::sleep(grace), Role::Plain));
            let mut sleep = sleep.and_then(Result::ok);
            let done =
                poll_fn(|task| match (allocation.poll_completion(task.waker()), &mut sleep) {
                    (Poll::Pending, Some(sleep)) => sleep.poll_completion(task.waker()).map(Err),
                    (done, _) => done.map(Ok),
                });
            match done.await {
                Ok(done) => return Ok(done),
                Err(woken) if has_slept(&woken) && before == self.progress() => {
                    return Ok(out_of_grace());
                }
                Err(_) => {}
            }
        }
    }

    fn progress(&self) -> Option<u64> {
        self.further.as_deref().map(Charge::progress)
    }

    /// Gives the allocation's completion, if that ends meanwhile. `label` is its `user_data`.
    async fn await_share(
        &self,
        dispatcher: &Dispatcher,
        claim: &ShareClaim,
        label: u64,
    ) -> Result<Option<Completion>, SubmitError> {
        let left = || self.left(&dispatcher.client);
        let (mut is_logged, mut stuck) = (false, Duration::ZERO);
        loop {
            let before = self.progress();
            let sleep = Op::sleep(left().map_or(STALL, |left| left.min(STALL))).user_data(label);
            let mut sleep = dispatcher.start(sleep, true)?.expect("a sleep has a completion");
            let ended = poll_fn(|task| match claim.is_admitted(task.waker()) {
                true => Poll::Ready(None),
                false => sleep.poll_completion(task.waker()).map(Some),
            });
            let Some(ended) = ended.await else { return Ok(None) };
            if !has_slept(&ended) {
                return Ok(Some(ended));
            }
            if left() == Some(Duration::ZERO) {
                dispatcher.client.count_timeout();
                return Ok(Some(Completion::bare(0, Err(ErrorKind::TimedOut.into()))));
            }
            let is_arena_full = claim.insist();
            if claim.is_admitted(Waker::noop()) {
                return Ok(None);
            }
            let is_stuck = is_arena_full && before.is_some() && before == self.progress();
            stuck = if is_stuck { stuck + STALL } else { Duration::ZERO };
            if stuck >= dispatcher.client.config().grace {
                dispatcher.client.count_failure();
                return Ok(Some(out_of_grace()));
            }
            if !std::mem::replace(&mut is_logged, true) {
                let line = format_args!(
                    "a reply has waited {STALL:?} for its caller's share of the send arena; \
                     see what holds up that caller or its handlers, or raise `send_bytes`"
                );
                lock(&dispatcher.state).failures.warn(monotonic(), line);
            }
        }
    }
}

/// A sleep that found no slot times out.
fn has_slept(sleep: &Completion) -> bool {
    sleep.result.as_ref().err().is_none_or(|error| error.kind() == ErrorKind::TimedOut)
}

fn out_of_grace() -> Completion {
    let detail = "a handler's further buffer found the send arena full for `grace`; allocate a reply \
                  in one piece, or raise `send_bytes`";
    Completion::bare(0, Err(Error::new(ErrorKind::Exhausted, detail)))
}
