//! The daemon's side of one connection to its socket, on a thread of its own.

use super::House;
use super::channel::Channel;
use super::client_table::Place;
use super::credentials::without_credentials;
use super::message::{Answer, MAX_REQUEST, Request};
use crate::api::Host;
use crate::config::Config;
use crate::error::{Error, ErrorKind, Result};
use crate::host::{Admission, Port, RemoteClient};
use crate::memory::{FdKind, MAX_MEMORIES, Mapping, MemoryId, POOL};
use crate::sys::ParentFd;
use std::os::fd::AsFd;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

/// How long a visitor that is not a client gets for its request, and again for the answer.
const PATIENCE: Duration = Duration::from_secs(10);

/// A process that the daemon has let in.
#[derive(Clone, Copy)]
pub(super) struct PeerProcess {
    pub user: u32,
    pub process: Option<u32>,
    /// Root or the daemon's own user.
    pub is_trusted: bool,
}

pub(super) fn serve(house: &House, channel: &Channel, peer: PeerProcess, place: &Place<'_>) {
    let deadline = || Some(Instant::now() + PATIENCE);
    let answer = match channel.receive(MAX_REQUEST, deadline()).map(|(request, _)| request) {
        Ok(Request::Attach { config, credentials }) => match credentials
            .add_to(*config)
            .and_then(|config| admit(house, channel, config, peer, place))
        {
            Ok(admission) => return host(house, channel, admission),
            Err(_) if channel.check_alive().is_err() => return,
            Err(error) => {
                tracing::info!(user = peer.user, process = peer.process, %error, "refused a client");
                Err(error)
            }
        },
        Ok(Request::Stats {}) => house.stats().map(|mut stats| {
            for reactor in &mut stats.reactors {
                reactor.clients.retain(|client| peer.is_trusted || client.user == peer.user);
            }
            Answer::Stats(stats)
        }),
        Ok(Request::OfferMemory { .. } | Request::WithdrawMemory { .. }) => Err(out_of_turn()),
        Err(error) => Err(error),
    };
    _ = channel.send(&answer.unwrap_or_else(Answer::from), &[], deadline());
}

fn out_of_turn() -> Error {
    Error::new(ErrorKind::Protocol, "the request is out of turn; attach first, and only once")
}

fn admit(
    house: &House,
    channel: &Channel,
    asked: Config,
    peer: PeerProcess,
    place: &Place<'_>,
) -> Result<Admission> {
    let config = house.config.grant(asked)?;
    let remote = RemoteClient {
        user: peer.user,
        is_there: &|| house.check_running().and_then(|()| channel.check_alive()),
    };
    let attempt = || {
        place.reserve(&config, house.config.max_clients)?;
        house
            .with_runtime(|runtime| runtime.quietest().admit(config.clone(), Some(remote)))
            .inspect_err(|_| place.release())
    };
    place.begin_attach(house.config.max_clients);
    let admission = attempt().or_else(|_| {
        (remote.is_there)()?;
        // A program that is restarted must not be refused for the room that it had itself.
        house.client_table.await_leavers();
        attempt()
    })?;
    let client = admission.port.id();
    place.identify(client, peer.process);
    tracing::debug!(client, user = peer.user, process = peer.process, "attached a client");
    Ok(admission)
}

/// Returns once the client has gone, and the reactor has let go of all that it held.
fn host(house: &House, channel: &Channel, admission: Admission) {
    let Admission { attached, memfds, port, departure } = admission;
    let mut doorbells = attached.doorbells.into_iter();
    let first_doorbell =
        channel.doorbell.get_or_init(|| doorbells.next().expect("a client has a ring"));
    let greeted = {
        let (memfds, doorbells): (_, Vec<_>) = (memfds, doorbells.collect());
        let doorbells = [first_doorbell].into_iter().chain(&doorbells).map(AsFd::as_fd);
        let fds: Vec<_> = memfds.iter().flatten().map(AsFd::as_fd).chain(doorbells).collect();
        channel.send(
            &Answer::Attached {
                config: without_credentials(attached.config),
                now: crate::sys::monotonic(),
            },
            &fds,
            None,
        )
    };
    // Too many fds are in flight. They go with the first byte, so nothing was sent.
    if let Err(error) = &greeted
        && error.kind() == ErrorKind::LimitReached
    {
        tracing::warn!(client = port.id(), %error, "refused a client");
        _ = channel.send(&Answer::from(error.clone()), &[], Some(Instant::now() + PATIENCE));
    }
    let mut guest = Guest { house, port, added: Vec::new() };
    if let Err(error) = greeted.and_then(|()| guest.answer_all(channel)) {
        tracing::debug!(client = guest.port.id(), %error, "a client left");
    }
    // The reactor takes this for the client's own goodbye.
    first_doorbell.hang_up();
    drop((guest, attached.segment, attached.pool));
    _ = departure.recv();
}

struct Guest<'a> {
    house: &'a House,
    port: Port,
    /// What counts against the quota: an offer for as long as anything has it mapped.
    added: Vec<Weak<Mapping>>,
}

impl Guest<'_> {
    /// A client may stay frozen for as long as it likes, so nothing here has a deadline.
    fn answer_all(&mut self, channel: &Channel) -> Result<()> {
        loop {
            let (request, fds) = channel.receive(MAX_REQUEST, None)?;
            let answer = match (request, fds.as_deref()) {
                (Request::WithdrawMemory { id }, _) => {
                    self.port.withdraw_offer(id);
                    continue;
                }
                (_, Err(lost)) => Err(lost.clone()),
                (Request::Stats {}, _) => self.stats(),
                (Request::OfferMemory { id, kind }, Ok([fd])) => self.take_offer(id, fd, kind),
                _ => Err(out_of_turn()),
            };
            channel.send(&answer.unwrap_or_else(Answer::from), &[], None)?;
        }
    }

    fn stats(&self) -> Result<Answer> {
        Ok(Answer::Stats(self.house.client_table.name_processes(self.port.stats()?)))
    }

    fn take_offer(&mut self, id: MemoryId, fd: &ParentFd, kind: FdKind) -> Result<Answer> {
        if id == POOL || usize::from(id) >= MAX_MEMORIES {
            return Err(ErrorKind::InvalidInput.into());
        }
        if kind != FdKind::Memfd && !self.house.config.trust_files {
            return Ok(Answer::Declined {});
        }
        if Mapping::is_huge(fd.as_fd()) && !self.house.config.trust_huge_pages {
            let detail = "a hole punched in huge pages would kill the daemon; add ordinary pages, \
                          or start it with `--trust-huge-pages`";
            return Err(Error::new(ErrorKind::PermissionDenied, detail));
        }
        let mut memory = Mapping::of_fd(fd.as_fd(), kind)?;
        self.port.withdraw_offer(id);
        self.added.retain(|added| added.strong_count() > 0);
        let held: usize = self.added.iter().filter_map(Weak::upgrade).map(|old| old.len()).sum();
        self.house.config.check_added(held + memory.len())?;
        let sparse = "the daemon would pay for the memory's holes, unless `fallocate` fills them";
        if kind == FdKind::Memfd {
            memory.claim_holes(fd.as_fd()).map_err(|error| error.about(sparse))?;
        }
        let memory = Arc::new(memory);
        self.added.push(Arc::downgrade(&memory));
        self.port.hold_offer(id, memory);
        Ok(Answer::Done {})
    }
}
