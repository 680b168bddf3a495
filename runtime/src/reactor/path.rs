//! One path of a connection, as its reactor has it: its link, dialling it again, and what is told of it.

use super::dial::Dial;
use super::resources::{Env, Resources};
use super::watched_link::{Close, WatchedLink};
use crate::control::Manner;
use crate::error::{Error, ErrorKind, printable};
use crate::info::{ConnectionInfo, PathInfo, PathState};
use crate::layout::Header;
use crate::link::address::Address;
use crate::protocol::ConnIndex;
use crate::sys::nanos;

/// A path that is lost within this many `path_timeout`s of coming up waits longer each time. It may
/// pass its handshake and no large frame, and then each try stalls the connection.
const SHORT_LIFE: u64 = 4;
const MOST_FLAPS: u32 = 5;

/// Where a path stands with its links.
pub(super) enum Stage {
    /// The dialler dials it at this time.
    Idle(u64),
    Dialling,
    Linked(WatchedLink),
    /// Its device has yet to say that the link is closed.
    Fencing,
    /// It has, and the session has yet to hear.
    Closed,
}

pub(super) struct Path {
    pub stage: Stage,
    /// At the dialler.
    dial: Option<Dial>,
    pub info: PathInfo,
    up_since: u64,
    /// Short lives in a row.
    flaps: u32,
}

impl Path {
    pub(super) fn new(address: Option<Address>, standby: bool) -> Self {
        let peer = address.as_ref().map(Address::to_string).unwrap_or_default();
        let dial = |address| Dial::new(vec![address], Header::default(), Manner::Alone);
        let info = PathInfo { peer, standby, ..PathInfo::default() };
        Self { stage: Stage::Idle(0), dial: address.map(dial), info, up_since: 0, flaps: 0 }
    }

    pub(super) fn link(&mut self) -> Option<&mut WatchedLink> {
        if let Stage::Linked(link) = &mut self.stage { Some(link) } else { None }
    }

    pub(super) fn attach(&mut self, link: WatchedLink, info: &ConnectionInfo) {
        (self.info.peer, self.info.device) = (info.peer.clone(), info.device.clone());
        self.stage = Stage::Linked(link);
    }

    /// Whether the control plane knows its present dial by `key`.
    pub(super) fn awaits(&self, key: u64) -> bool {
        matches!(self.stage, Stage::Dialling) && self.dial.as_ref().is_some_and(|it| it.key == key)
    }

    pub(super) fn dial_if_due(
        &mut self,
        res: &mut Resources,
        env: &Env,
        conn: ConnIndex,
        affinity: u8,
    ) {
        if let (&Stage::Idle(due), Some(dial)) = (&self.stage, &mut self.dial)
            && due <= env.clock.now()
            && res.member.may_dial()
        {
            dial.manner = Manner::Joining(affinity);
            dial.start(res, env, conn);
            self.stage = Stage::Dialling;
        }
    }

    /// Its dial has failed, or its link is fenced.
    pub(super) fn rest(&mut self, res: &mut Resources, env: &Env) {
        let timeout = nanos(res.member.params.config.effective_path_timeout());
        let penalty = self.flaps.checked_sub(2).map_or(0, |more| timeout << more);
        let due = self.dial.as_mut().map_or(0, |dial| dial.back_off(res, env));
        self.stage = Stage::Idle(due + penalty);
    }

    /// Returns whether its device has yet to let go of the client's memory.
    pub(super) fn close(&mut self, res: &mut Resources, env: &mut Env, how: Close) -> bool {
        let is_fencing = match std::mem::replace(&mut self.stage, Stage::Idle(0)) {
            Stage::Linked(link) => link.close(res, env, how),
            Stage::Dialling => {
                if let Some(dial) = &self.dial {
                    dial.cancel(res, env);
                }
                false
            }
            Stage::Fencing => true,
            Stage::Idle(_) | Stage::Closed => false,
        };
        if is_fencing {
            self.stage = Stage::Fencing;
        }
        is_fencing
    }

    pub(super) fn note_up(&mut self, res: &Resources, env: &Env) {
        if self.info.state != PathState::Connecting {
            let (client, peer) = (res.member.params.id, printable(&self.info.peer));
            tracing::warn!(client, %peer, "a path is back");
        }
        (self.info.state, self.up_since) = (PathState::Up, env.clock.now());
        self.info.cause.clear();
        if let Some(dial) = &mut self.dial {
            dial.note_success();
        }
    }

    /// Returns whether that is news. It is logged if so, unless the connection `is_ending`.
    pub(super) fn note_down(
        &mut self,
        res: &Resources,
        env: &Env,
        error: &Error,
        is_ending: bool,
    ) -> bool {
        let state = match error.kind() {
            ErrorKind::UnknownConnection => PathState::WrongServer,
            _ => PathState::Down,
        };
        let before = std::mem::replace(&mut self.info.state, state);
        // A link's remedy is for a connection that has no other.
        let cause = error.to_string().replace("connect again", "the path is dialled again");
        if before == PathState::Up {
            let timeout = nanos(res.member.params.config.effective_path_timeout());
            let was_short = env.clock.now() - self.up_since < SHORT_LIFE * timeout;
            self.flaps = if was_short { MOST_FLAPS.min(self.flaps + 1) } else { 0 };
            self.info.losses += 1;
        }
        let (client, peer) = (res.member.params.id, printable(&self.info.peer));
        match before {
            _ if is_ending || before == state => {}
            PathState::Up => tracing::warn!(client, %peer, "lost a path: {cause}"),
            _ => tracing::warn!(client, %peer, "going on without a path: {cause}"),
        }
        std::mem::replace(&mut self.info.cause, cause) != self.info.cause || before != state
    }
}
