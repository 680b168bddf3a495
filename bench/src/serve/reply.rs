//! Replies to the calls that are measured.

use crate::case::BodyKind;
use crate::store::Store;
use crate::{pattern, touch};
use verbring::{ErrorKind, MAX_HEADER, Op, Request, Result, Ring, SharedBuf};

/// The most bytes outside the pool that replies hold at once. The rest wait.
const MAX_IN_REPLIES: usize = 256 << 20;

/// What a reply's payload holds.
#[derive(Clone, Copy)]
pub(super) enum Content {
    /// Bytes that nobody looks at.
    Blank,
    /// Bytes that are written afresh, from this seed.
    Fresh(u64),
    /// The pattern of this seed.
    Patterned(u64),
}

impl Content {
    #[inline(always)]
    fn write(self, payload: &mut [u8]) {
        match self {
            Self::Blank => {}
            Self::Fresh(seed) => touch::write(payload, seed),
            Self::Patterned(seed) => pattern::fill(payload, seed),
        }
    }
}

#[derive(Clone, Copy)]
pub(super) struct Reply {
    pub request: Request,
    /// Whether the request's header goes back, which leaves the body for the payload.
    pub echoes: bool,
    pub len: usize,
    pub content: Content,
    pub body: BodyKind,
}

impl Reply {
    /// `header` is the request's, and `blank` is what a blank body is sent from.
    #[inline(always)]
    pub(super) fn push(
        &self,
        ring: &mut Ring,
        header: &[u8],
        blank: Option<&SharedBuf>,
        store: &mut Store,
    ) -> Result<()> {
        let reply = Op::reply(self.request);
        if self.echoes && self.len == 0 {
            return Ok(ring.push(reply.header(header))?);
        }
        if !self.echoes && self.len <= MAX_HEADER {
            let mut payload = [0; MAX_HEADER];
            self.content.write(&mut payload);
            return Ok(ring.push(reply.header(&payload[..self.len]))?);
        }
        let reply = if self.echoes { reply.header(header) } else { reply };
        if self.body != BodyKind::Pool {
            return self.push_from(store, ring, reply);
        }
        if let Content::Blank = self.content {
            let body = blank.and_then(|blank| blank.slice(0..self.len));
            return Ok(ring.push(reply.body(body.ok_or(ErrorKind::UnknownConnection)?))?);
        }
        let mut body = ring.pool().alloc_reply(self.len)?;
        self.content.write(&mut body);
        Ok(ring.push(reply.body(body))?)
    }

    #[inline(never)]
    fn push_from(&self, store: &mut Store, ring: &mut Ring, reply: Op<'_>) -> Result<()> {
        if store.in_replies + self.len > MAX_IN_REPLIES {
            return Err(ErrorKind::Exhausted.into());
        }
        let body = store.body(self.body, self.len, true, |payload| self.content.write(payload))?;
        let user_data = super::recycled_as(self.body) | (self.len as u64) << super::LEN_SHIFT;
        ring.push(reply.body(body).user_data(user_data))?;
        store.in_replies += self.len;
        Ok(())
    }
}
