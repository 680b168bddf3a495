//! The links of a connection that has several: driving its session over them, and fencing those
//! that it gives up.

use super::dial::Dial;
use super::path::{Path, Stage};
use super::resources::{Env, Resources};
use super::watched_link::{Close, WatchedLink};
use crate::control::{Linked, Member};
use crate::error::{Error, ErrorKind, Result};
use crate::info::{ConnectionInfo, PathInfo, PathState};
use crate::link::address::Address;
use crate::link::data::{Link, Signal};
use crate::multipath::{self, Claim, Fault, Opening, Refusal, Session};
use crate::protocol::{Arrivals, ClientState, ConnIndex, Endpoint, FrameWriter, State};
use crate::sys::limits::{self, check_heap};
use crate::wire::Sink;
use std::sync::Arc;

/// What a connection counts as towards `max_connections`, beyond itself.
pub(super) struct ConnectionQuota {
    member: Arc<Member>,
    count: usize,
}

impl ConnectionQuota {
    /// A session takes one, and each path but the first.
    pub(super) fn take(member: &Arc<Member>, count: usize) -> Option<Self> {
        let taken = (0..count).take_while(|_| member.add_connection()).count();
        Some(Self { member: Arc::clone(member), count: taken }).filter(|_| taken == count)
    }

    fn keep(&mut self, count: usize) {
        (count..self.count).for_each(|_| self.member.remove_connection());
        self.count = self.count.min(count);
    }
}

impl Drop for ConnectionQuota {
    fn drop(&mut self) {
        self.keep(0);
    }
}

pub(super) struct Paths {
    pub session: Session,
    handle: u64,
    paths: Box<[Path]>,
    /// At the listener, where a path has a place only while it has a link.
    places: Option<ConnectionQuota>,
    /// Whether [`Self::infos`] has changed, other than in its counters.
    pub has_changed: bool,
    /// Why the last path to be lost was.
    last_loss: Error,
    _room: limits::Claim,
}

impl Paths {
    fn new(
        res: &Resources,
        session: Session,
        handle: u64,
        paths: Box<[Path]>,
        places: Option<ConnectionQuota>,
    ) -> Result<Box<Self>> {
        let bytes = Session::footprint(paths.len(), res.member.params.config.max_regions);
        let _room = check_heap(bytes).and_then(|()| limits::Claim::new(bytes))?;
        let last_loss = ErrorKind::PeerLost.into();
        Ok(Box::new(Self { session, handle, paths, places, has_changed: false, last_loss, _room }))
    }

    /// At the dialler. Returns the number of the path whose link has to be [attached](Self::attach).
    pub(super) fn open(
        res: &Resources,
        env: &Env,
        handle: u64,
        dial: &Dial,
    ) -> Result<(Box<Self>, usize)> {
        let addresses = dial.addresses();
        let standbys = addresses.iter().map(|it| u64::from(it.is_standby) << it.rank).sum();
        let opening = Opening { count: addresses.len(), standbys, first: dial.reached() };
        let session = Session::open(&res.member.params.config, &env.clock, opening);
        let path = |address: Address| Path::new(Some(address.clone()), address.is_standby);
        Ok((
            Self::new(res, session, handle, addresses.into_iter().map(path).collect(), None)?,
            opening.first,
        ))
    }

    /// As [`Self::open`], at the listener.
    pub(super) fn welcome(
        res: &Resources,
        env: &Env,
        handle: u64,
        opening: Opening,
    ) -> Result<(Box<Self>, usize)> {
        let (params, places) =
            (&res.member.params, ConnectionQuota::take(&res.member, 1).ok_or(Refusal::Full)?);
        let name = (handle as ConnIndex, params.affinity());
        let session = Session::welcome(&params.config, &env.clock, opening, name)?;
        let paths =
            (0..opening.count).map(|path| Path::new(None, session.is_standby(path))).collect();
        Ok((Self::new(res, session, handle, paths, Some(places))?, opening.first))
    }

    fn conn(&self) -> ConnIndex {
        self.handle as ConnIndex
    }

    pub(super) fn attach(
        &mut self,
        res: &mut Resources,
        path: usize,
        link: WatchedLink,
        info: &ConnectionInfo,
    ) {
        self.paths[path].attach(link.into_path(res, self.handle as ConnIndex, path), info);
        res.state.schedule.due.push(self.conn());
    }

    /// At the listener. If it succeeds, the claim's link has to be attached, and brings its place along.
    pub(super) fn admit(
        &mut self,
        res: &mut Resources,
        env: &mut Env,
        claim: Claim,
    ) -> Result<(), Refusal> {
        if self.places.is_none() || !self.session.hear_claim(claim) {
            return Err(Refusal::Unknown);
        }
        res.state.schedule.due.push(self.conn());
        self.fence_lost(res, env, false);
        self.session.admit(claim)?;
        if let Some(places) = &mut self.places {
            places.count += 1;
        }
        Ok(())
    }

    /// The path whose present dial the control plane knows by `key`.
    pub(super) fn dialler_of(&self, key: u64) -> Option<usize> {
        self.paths.iter().position(|path| path.awaits(key))
    }

    pub(super) fn dialled(
        &mut self,
        res: &mut Resources,
        env: &mut Env,
        path: usize,
        result: Result<Linked>,
        identity: &str,
    ) {
        // Another server could relay the proofs, but not show the first one's certificate.
        let mut join = |info: &ConnectionInfo| match info.identity == identity {
            true => self.session.join(path),
            false => Err(Refusal::Unknown.into()),
        };
        let joined = result.and_then(|Linked { link, info }| match join(&info) {
            Ok(()) => Ok((WatchedLink::adopt(res, env, link, self.handle as ConnIndex), info)),
            Err(error) => {
                WatchedLink::discard(res, env, link);
                Err(error)
            }
        });
        match joined {
            Ok((link, info)) => self.attach(res, path, link, &info),
            Err(error) => {
                self.has_changed |= self.paths[path].note_down(res, env, &error, false);
                self.paths[path].rest(res, env);
                res.state.schedule.due.push(self.conn());
            }
        }
    }

    /// Dials the paths that are down and have rested.
    pub(super) fn dial(&mut self, res: &mut Resources, env: &Env) {
        let (conn, affinity) = (self.conn(), self.session.affinity());
        if !self.session.has_peer_left {
            self.paths.iter_mut().for_each(|path| path.dial_if_due(res, env, conn, affinity));
        }
    }

    /// Has `bring` hand what a path has to the session. Returns whether the path is still sound; an
    /// error ends the connection.
    pub(super) fn receive(
        &mut self,
        path: usize,
        endpoint: &mut Endpoint,
        state: &mut ClientState,
        bring: impl FnOnce(&mut WatchedLink, &mut dyn Sink) -> Result<()>,
    ) -> Result<bool> {
        state.schedule.due.push(self.conn());
        let Some(link) = self.paths.get_mut(path).and_then(Path::link) else { return Ok(false) };
        let mut protocol = Arrivals { endpoint, state };
        let mut arrivals = multipath::Arrivals::new(&mut self.session, path, &mut protocol);
        match (bring(link, &mut arrivals), arrivals.fault) {
            (Ok(()), _) => Ok(true),
            (Err(error), Fault::Session) => Err(error),
            (Err(error), Fault::Path) => {
                self.session.give_up(path, error);
                Ok(false)
            }
        }
    }

    /// Closes the links of the paths that were given up.
    fn fence_lost(&mut self, res: &mut Resources, env: &mut Env, is_parting: bool) {
        while let Some((number, error)) = self.session.take_failure() {
            let is_ending = is_parting || self.session.has_peer_left || !self.session.is_alive();
            let path = &mut self.paths[number];
            let was_in_use = path.info.state == PathState::Up || self.session.is_opening(number);
            self.has_changed |= path.note_down(res, env, &error, is_ending);
            if was_in_use {
                self.last_loss = error;
            }
            if !path.close(res, env, Close::Abort) {
                self.fenced(res, env, number);
            }
        }
    }

    fn fenced(&mut self, res: &mut Resources, env: &Env, path: usize) {
        self.session.fenced(path);
        self.paths[path].rest(res, env);
    }

    /// Its device has closed a path's link. Returns whether no link is left.
    pub(super) fn closed(&mut self, path: usize) -> bool {
        self.paths[path].stage = Stage::Closed;
        !self.paths.iter().any(|path| matches!(path.stage, Stage::Fencing | Stage::Linked(_)))
    }

    /// Lets the endpoint and the session do what they can, and sends what that made.
    pub(super) fn advance(
        &mut self,
        res: &mut Resources,
        env: &mut Env,
        endpoint: &mut Endpoint,
    ) -> Result<()> {
        let conn = self.conn();
        for number in 0..self.paths.len() {
            let path = &mut self.paths[number];
            if matches!(path.stage, Stage::Closed) {
                self.fenced(res, env, number);
            } else if path.info.state != PathState::Up && self.session.is_up(number) {
                path.note_up(res, env);
                self.has_changed = true;
            }
        }
        self.fence_lost(res, env, endpoint.state() == State::Parting);
        while let Some(tag) = self.session.pop_finished() {
            endpoint.on_finished(&mut res.state, tag)?;
        }
        // After a goodbye, hanging up is the answer, on whichever path.
        let is_answered = self.session.has_peer_left && endpoint.state() == State::Parting;
        if is_answered || !self.session.is_alive() {
            return Err(self.last_loss.clone());
        }
        if endpoint.needs_advance(&mut res.state) {
            endpoint.advance(&mut res.state, &mut FrameWriter::new(&mut self.session, conn))?;
        }
        if self.send(res, env, endpoint)? || self.session.has_output() {
            res.state.schedule.due.push(conn);
        }
        if let Some(places) = &mut self.places {
            let linked = self.paths.iter().filter(|path| !matches!(path.stage, Stage::Idle(_)));
            places.keep(linked.count().max(1));
        }
        Ok(())
    }

    /// Returns whether there is more to send at once.
    pub(super) fn send(
        &mut self,
        res: &mut Resources,
        env: &mut Env,
        endpoint: &Endpoint,
    ) -> Result<bool> {
        let (conn, session, mut has_more) = (self.handle as ConnIndex, &mut self.session, false);
        session.plan();
        for (number, path) in self.paths.iter_mut().enumerate() {
            if let Some(watched) = path.link() {
                let link: &mut dyn Link = watched.handle.get(&mut res.devices);
                has_more |= session.send(number, link)? | link.flush();
                if watched.signal == Signal::Fd {
                    watched.note_traffic(env, endpoint.activity() + session.activity());
                    watched.watch(res, env, conn).unwrap_or_else(|it| session.give_up(number, it));
                }
            }
            res.state.info.set_counters(self.handle, number, session.counters(number));
        }
        Ok(has_more)
    }

    /// For a client that is being dropped. Returns whether frames still wait for room; if not, the session is over.
    pub(super) fn send_rest(&mut self, res: &mut Resources) -> bool {
        for (number, path) in self.paths.iter_mut().enumerate() {
            let Some(link) = path.link().map(|link| link.handle.get(&mut res.devices)) else {
                continue;
            };
            while self.session.send_rest(number, link) {
                if !link.flush() {
                    return true;
                }
            }
        }
        self.say_bye(res);
        false
    }

    /// Best effort: tells the peer on every path that the session is over, and not just that path.
    fn say_bye(&mut self, res: &mut Resources) {
        for (number, path) in self.paths.iter_mut().enumerate() {
            if let Some(link) = path.link().map(|link| link.handle.get(&mut res.devices)) {
                self.session.say_bye(number, link);
                link.flush();
            }
        }
    }

    /// Returns whether a device has yet to let go of the client's memory.
    pub(super) fn close(&mut self, res: &mut Resources, env: &mut Env) -> bool {
        self.say_bye(res);
        self.paths
            .iter_mut()
            .fold(false, |is_fencing, path| path.close(res, env, Close::Orderly) | is_fencing)
    }

    pub(super) fn links(&mut self) -> impl Iterator<Item = &mut WatchedLink> {
        self.paths.iter_mut().filter_map(Path::link)
    }

    pub(super) fn count(&self) -> usize {
        self.paths.len()
    }

    pub(super) fn infos(&self) -> Vec<PathInfo> {
        let info = |(number, path): (usize, &Path)| PathInfo {
            counters: self.session.counters(number),
            ..path.info.clone()
        };
        self.paths.iter().enumerate().map(info).collect()
    }
}
