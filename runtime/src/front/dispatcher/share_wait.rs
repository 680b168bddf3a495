//! A handler's allocation, while it waits for its caller's share. A sleep stands in for it on the ring, so
//! that it can time out, be cancelled, and end with the ring.

use super::Dispatcher;
use crate::front::reply_shares::ShareClaim;
use crate::front::scope::Scope;
use crate::sys::{lock, monotonic};
use crate::{Client, Completion, ErrorKind, Op, SubmitError};
use std::future::poll_fn;
use std::task::{Poll, Waker};
use std::time::Duration;

const STALL: Duration = Duration::from_secs(1);

pub(super) struct ShareWait {
    claim: ShareClaim,
    /// The application's `user_data`.
    label: u64,
    due: Option<Duration>,
}

impl ShareWait {
    /// Charges a handler's allocation for its reply to the request. `None` if it need not wait.
    #[inline]
    pub(super) fn for_op(client: &Client, op: &Op<'_>) -> Option<Self> {
        let (len, timeout) = op.as_reply_allocation()?;
        client.pool().check_length(len).ok()?;
        let claim = Scope::charge().filter(|charge| charge.is_on(client))?.add(len)?;
        let due = (timeout != 0).then(|| client.now() + Duration::from_nanos(timeout));
        Some(Self { claim, label: op.labels().0, due })
    }

    /// Gives what is left of the allocation's timeout, or else its completion.
    pub(super) async fn run(
        self,
        dispatcher: &Dispatcher,
    ) -> Result<Result<Option<Duration>, Completion>, SubmitError> {
        let left = || self.due.map(|due| due.saturating_sub(dispatcher.client.now()));
        let mut is_logged = false;
        loop {
            let sleep =
                Op::sleep(left().map_or(STALL, |left| left.min(STALL))).user_data(self.label);
            let mut sleep = dispatcher.start(sleep, true)?.expect("a sleep has a completion");
            let ended = poll_fn(|task| match self.claim.is_admitted(task.waker()) {
                true => Poll::Ready(None),
                false => sleep.poll_completion(task.waker()).map(Some),
            });
            let Some(ended) = ended.await else { return Ok(Ok(left())) };
            if ended.result.as_ref().is_err_and(|it| it.kind() != ErrorKind::TimedOut) {
                return Ok(Err(ended));
            }
            if left() == Some(Duration::ZERO) {
                return Ok(Err(Completion::bare(0, Err(ErrorKind::TimedOut.into()))));
            }
            self.claim.insist();
            if self.claim.is_admitted(Waker::noop()) {
                return Ok(Ok(left()));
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
