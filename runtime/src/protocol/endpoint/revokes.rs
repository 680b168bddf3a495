//! Keeping a revoke within `grace`, after which the region's owner cuts the connection.

use super::Endpoint;
use crate::error::{ErrorKind, Result};
use crate::protocol::frame::FrameKind;
use crate::protocol::inbound::Inbound;
use crate::protocol::state::ClientState;

impl Endpoint {
    /// For a tick. Transfers get up to a quarter of `grace` to finish with a revoked region. Then those
    /// fail that have pieces left to ask for or to read. Returns whether any did.
    pub(super) fn hurry_revokes(&mut self, state: &mut ClientState, elapsed: u64) -> Result<bool> {
        let is_in_the_way = |&index: &u32| {
            let Inbound { kind, asked, reading, source, owner, dropped, .. } =
                &state.inbound[index];
            let is_revoked = match kind {
                FrameKind::PullRegion => self.initiator.is_revoked(source.transfer),
                FrameKind::Write => owner.is_some_and(|it| state.ops.detail(it).revoking),
                _ => false,
            };
            is_revoked && dropped.is_none() && (*asked < source.len || *reading != 0)
        };
        let in_the_way = || self.receiver.fetcher.transfers(&state.inbound).filter(is_in_the_way);
        let waited = in_the_way().next().map_or(0, |_| self.revoke_has_waited + elapsed);
        let grace = self.initiator.owners_grace.filter(|_| self.initiator.revoked != 0);
        if waited <= state.limits.grace.min(grace.unwrap_or(u64::MAX)) / 4 {
            self.revoke_has_waited = waited;
            return Ok(false);
        }
        for index in Vec::from_iter(in_the_way()) {
            self.transfers(state).give_up(index, ErrorKind::UnknownRegion)?;
        }
        self.revoke_has_waited = 0;
        Ok(true)
    }
}
