//! Many operations of one thread at once.

use super::{SharedRing, block_on};
use crate::front::dispatcher::{Claim, Dispatcher};
use crate::{Completion, Op, SubmitError};
use std::future::poll_fn;

/// Operations that leave together, and are waited for together. Dropping it cancels them.
///
/// ```
/// use verbring::{Client, Config, Mode, Op, blocking::SharedRing};
///
/// let ring = SharedRing::new(&Client::attach(Mode::Thread, Config::small())?)?;
/// let mut batch = ring.batch();
/// for len in [512, 4096] {
///     batch.push(Op::alloc(len))?;
/// }
/// assert_eq!(batch.wait()[1].body.as_ref().unwrap().len(), 4096);
/// # Ok::<(), verbring::Error>(())
/// ```
#[must_use = "dropping a batch cancels it"]
pub struct Batch<'a> {
    dispatcher: &'a Dispatcher,
    /// Each with whether it reconnects.
    claims: Vec<(Option<Claim<&'a Dispatcher>>, bool)>,
}

impl SharedRing {
    /// An empty batch.
    pub fn batch(&self) -> Batch<'_> {
        Batch { dispatcher: self.dispatcher(), claims: Vec::new() }
    }
}

impl Batch<'_> {
    /// Adds an operation, which leaves by the time of [`Self::wait`]. There may be more than the ring
    /// has slots for. One that is refused is not part of the batch.
    pub fn push(&mut self, op: Op<'_>) -> Result<(), SubmitError> {
        let reconnects = op.reconnects();
        self.dispatcher
            .start_for_outcome(op, false)
            .map(|claim| self.claims.push((claim, reconnects)))
    }

    /// Gives what [`SharedRing::run`] would for each, in the order that they were pushed. All replies are
    /// held until the last has come, so give calls destinations if theirs would not fit the receive arena together.
    pub fn wait(self) -> Vec<Completion> {
        self.dispatcher.flush();
        let wait = |(claim, reconnects): (Option<Claim<_>>, bool)| match claim {
            Some(mut claim) => {
                block_on(poll_fn(|task| claim.poll_outcome(reconnects, task.waker())))
            }
            None => Completion::default(),
        };
        self.claims.into_iter().map(wait).collect()
    }
}
