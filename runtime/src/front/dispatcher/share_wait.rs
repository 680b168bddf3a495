//! A handler's allocation that has to wait for its caller's share, or that follows another. While it waits for
//! the share, a sleep stands in for it on the ring, so that it can time out, be cancelled, and end with the ring.

use super::Dispatcher;
use crate::front::reply_shares::ShareClaim;
use crate::front::scope::Scope;
use crate::sys::{lock, monotonic};
use crate::{Client, Completion, Error, ErrorKind, Op, SubmitError};
use std::future::poll_fn;
use std::task::{Poll, Waker};
use std::time::Duration;

const STALL: Duration = Duration::from_secs(1);

pub(super) struct ShareWait {
    claim: Option<ShareClaim>,
    /// Whether its handler has a buffer already. Handlers that each wait for another could fill the arena, and
    /// wait for ever.
    is_further: bool,
    due: Option<Duration>,
}

impl ShareWait {
    /// Charges a handler's allocation for its reply to the request. `None` if it can be run as it is.
    #[inline]
    pub(super) fn for_op(client: &Client, op: &Op<'_>) -> Option<Self> {
        let (len, timeout) = op.as_reply_allocation()?;
        client.pool().check_length(len).ok()?;
        let charge = Scope::charge().filter(|charge| charge.is_on(client))?;
        let (is_further, claim) = (charge.has_begun(), charge.add(len));
        let due = || (timeout != 0).then(|| client.now() + Duration::from_nanos(timeout));
        (is_further || claim.is_some()).then(|| Self { claim, is_further, due: due() })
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
            && let Some(ended) = self.await_share(dispatcher, claim, op.labels().0).await?
        {
            return Ok(ended);
        }
        let left = self.left(&dispatcher.client);
        let grace = (self.is_further && left.is_none()).then(|| dispatcher.client.config().grace);
        let done = dispatcher.run_as_it_is(op.timeout(left.or(grace))).await?;
        Ok(if grace.is_some() && has_timed_out(&done) { out_of_grace() } else { done })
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
            let sleep = Op::sleep(left().map_or(STALL, |left| left.min(STALL))).user_data(label);
            let mut sleep = dispatcher.start(sleep, true)?.expect("a sleep has a completion");
            let ended = poll_fn(|task| match claim.is_admitted(task.waker()) {
                true => Poll::Ready(None),
                false => sleep.poll_completion(task.waker()).map(Some),
            });
            let Some(ended) = ended.await else { return Ok(None) };
            if ended.result.is_err() && !has_timed_out(&ended) {
                return Ok(Some(ended));
            }
            if left() == Some(Duration::ZERO) {
                return Ok(Some(Completion::bare(0, Err(ErrorKind::TimedOut.into()))));
            }
            let is_arena_full = claim.insist();
            if claim.is_admitted(Waker::noop()) {
                return Ok(None);
            }
            stuck = if is_arena_full && self.is_further { stuck + STALL } else { Duration::ZERO };
            if self.due.is_none() && stuck >= dispatcher.client.config().grace {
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

fn has_timed_out(done: &Completion) -> bool {
    done.result.as_ref().is_err_and(|error| error.kind() == ErrorKind::TimedOut)
}

fn out_of_grace() -> Completion {
    let detail = "a handler's further buffer found the send arena full for `grace`; allocate a reply \
                  in one piece, or raise `send_bytes`";
    Completion::bare(0, Err(Error::new(ErrorKind::Exhausted, detail)))
}
