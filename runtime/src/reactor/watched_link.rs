//! A connection's link, from when the reactor starts to watch it until it is closed.

use super::resources::{Env, Queue, Resources};
use crate::control::Request;
use crate::error::Result;
use crate::link::data::{LinkHandle, Signal};
use crate::protocol::ConnIndex;
use crate::wire::Progress;
use rustix::event::epoll::EventFlags;

/// Stands for the connection of a link that is adopted only to be closed.
const NOBODY: u32 = u32::MAX;

/// The path that a device's event is for, unless its connection has just one link.
#[inline]
pub(super) fn path_of(connection: u32) -> Option<usize> {
    (connection as usize >> ConnIndex::BITS).checked_sub(1)
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Close {
    Orderly,
    /// Its last frames do not matter.
    Abort,
}

pub(super) struct WatchedLink {
    pub handle: LinkHandle,
    pub signal: Signal,
    /// Which of its connection's paths it is, if there are several.
    path: Option<u8>,
    /// What the poller watches its fd for.
    watched: EventFlags,
    /// In the poll set, if it signals by hint.
    pub key: Option<u32>,
    /// The endpoint's count of traffic, as last seen.
    activity: u64,
}

impl WatchedLink {
    /// [`Self::watch`] has to follow.
    pub(super) fn adopt(
        res: &mut Resources,
        env: &mut Env,
        mut handle: LinkHandle,
        conn: ConnIndex,
    ) -> Self {
        let source = res.source(Queue::Link(conn));
        let link = handle.get(&mut res.devices);
        let signal = link.signal();
        let key = (signal == Signal::Hint).then(|| env.poll_set.insert(source));
        link.adopt(conn.into(), key);
        Self { handle, signal, path: None, watched: EventFlags::empty(), key, activity: 0 }
    }

    /// Makes it a path, perhaps of another connection. [`Self::watch`] has to follow.
    pub(super) fn into_path(mut self, res: &mut Resources, conn: ConnIndex, path: usize) -> Self {
        let number = (path as u32 + 1) << ConnIndex::BITS | u32::from(conn);
        self.handle.get(&mut res.devices).adopt(number, None);
        Self { path: Some(path as u8), watched: EventFlags::empty(), ..self }
    }

    /// For a link that nobody wants any more.
    pub(super) fn discard(res: &mut Resources, env: &Env, mut handle: LinkHandle) {
        let link = handle.get(&mut res.devices);
        link.adopt(NOBODY, None);
        link.close();
        env.control.send(Request::Dispose(Box::new(handle)));
    }

    /// Has the poller watch the fd for whatever the link waits for now.
    pub(super) fn watch(&mut self, res: &mut Resources, env: &Env, conn: ConnIndex) -> Result<()> {
        let queue = self.path.map_or(Queue::Link(conn), |path| Queue::Path(conn, path));
        let token = res.source(queue).token();
        let link = self.handle.get(&mut res.devices);
        let flags =
            if link.awaits_writable() { EventFlags::IN | EventFlags::OUT } else { EventFlags::IN };
        match link.fd().filter(|_| std::mem::replace(&mut self.watched, flags) != flags) {
            Some(fd) => env.poller.watch(fd, token, flags),
            None => Ok(()),
        }
    }

    /// For when frames were taken outside a poll, or the link may have come to wait for room.
    #[inline]
    pub(super) fn forget_watch(&self, env: &mut Env) {
        if let Some(key) = self.key {
            env.poll_set.forget_watch(key);
        }
    }

    /// Keepalives alone, which do not count as `activity`, are not worth polling the fds for.
    pub(super) fn note_traffic(&mut self, env: &mut Env, activity: u64) {
        env.has_fd_traffic |= std::mem::replace(&mut self.activity, activity) != activity;
    }

    pub(super) fn unwatch(&mut self, res: &mut Resources, env: &mut Env) {
        if let Some(key) = self.key.take() {
            env.poll_set.remove(key);
        }
        if let Some(fd) = self.handle.get(&mut res.devices).fd() {
            env.poller.remove(fd);
        }
    }

    /// Returns whether its device has yet to let go of the client's memory.
    pub(super) fn close(mut self, res: &mut Resources, env: &mut Env, how: Close) -> bool {
        self.unwatch(res, env);
        let link = self.handle.get(&mut res.devices);
        let progress = if how == Close::Orderly { link.close() } else { link.abort() };
        let awaits_link_close = progress == Progress::Pending;
        if !awaits_link_close {
            env.control.send(Request::Dispose(Box::new(self.handle)));
        }
        awaits_link_close
    }
}
