//! Who is connected to the daemon, and whether there is room for one more.

use super::channel::Channel;
use crate::config::Config;
use crate::error::{Error, ErrorKind, Result};
use crate::stats::Stats;
use crate::sys::{fd_limit, lock};
use rustix::net::Shutdown;
use std::collections::BTreeMap;
use std::sync::{Arc, Condvar, Mutex};
use std::time::Duration;

/// Visitors that are not clients and may keep the daemon waiting. One more displaces the oldest.
const MAX_CALLERS: usize = 256;
/// Fds that are promised to no client: the reactors', and two for each caller.
const SPARE_FDS: usize = 2 * MAX_CALLERS + 64;
/// A client's fds besides its connections and rings: its channel, a few listeners and NICs.
const FDS_OF_A_CLIENT: usize = 12;
/// How long a newcomer waits for the room of clients that are on their way out.
const LEAVING: Duration = Duration::from_secs(5);

enum Standing {
    Caller,
    /// It can be heard no more.
    Displaced,
    /// A caller that has asked to attach, and so waits only for the daemon.
    Attaching,
    Client {
        fds: usize,
        id: Option<u64>,
        process: Option<u32>,
    },
}

struct Visitor {
    channel: Arc<Channel>,
    standing: Standing,
}

impl Visitor {
    fn fds(&self) -> Option<usize> {
        if let Standing::Client { fds, .. } = self.standing { Some(fds) } else { None }
    }
}

#[derive(Default)]
pub(super) struct ClientTable {
    /// In the order of their arrival.
    visitors: Mutex<BTreeMap<u64, Visitor>>,
    left: Condvar,
}

impl ClientTable {
    pub(super) fn enter(&self, channel: Arc<Channel>) -> Place<'_> {
        let mut visitors = lock(&self.visitors);
        let callers = visitors.values_mut().rev();
        let mut callers = callers.filter(|visitor| matches!(visitor.standing, Standing::Caller));
        if let Some(oldest) = callers.nth(MAX_CALLERS - 1) {
            // If its request has come, it is served all the same.
            oldest.channel.cut(Shutdown::Read);
            oldest.standing = Standing::Displaced;
        }
        let key = visitors.last_key_value().map_or(0, |(key, _)| key + 1);
        visitors.insert(key, Visitor { channel, standing: Standing::Caller });
        Place { client_table: self, key }
    }

    pub(super) fn cut_all(&self) {
        lock(&self.visitors).values().for_each(|visitor| visitor.channel.cut(Shutdown::Both));
    }

    /// Waits until the clients that have detached or died by now have given everything back.
    pub(super) fn await_leavers(&self) {
        let visitors = lock(&self.visitors);
        let clients = visitors.values().filter(|visitor| visitor.fds().is_some());
        let leavers: Vec<_> = clients
            .filter(|client| client.channel.is_over())
            .map(|client| Arc::clone(&client.channel))
            .collect();
        let is_leaver = |visitor: &Visitor| {
            visitor.fds().is_some() && leavers.iter().any(|one| Arc::ptr_eq(one, &visitor.channel))
        };
        drop(self.left.wait_timeout_while(visitors, LEAVING, |all| all.values().any(is_leaver)));
    }

    /// Reactors know nothing of processes.
    pub(super) fn name_processes(&self, mut stats: Stats) -> Stats {
        let process_of = |visitor: &Visitor| match visitor.standing {
            Standing::Client { id, process, .. } => id.zip(process),
            _ => None,
        };
        let all: BTreeMap<_, _> = lock(&self.visitors).values().filter_map(process_of).collect();
        for client in stats.reactors.iter_mut().flat_map(|reactor| &mut reactor.clients) {
            client.process = all.get(&client.id).copied();
        }
        stats
    }
}

/// One visitor's entry, for as long as its thread runs.
pub(super) struct Place<'a> {
    client_table: &'a ClientTable,
    key: u64,
}

impl Place<'_> {
    /// Keeps the visitor from being displaced, unless as many are attaching as there can be clients.
    pub(super) fn begin_attach(&self, max_clients: usize) {
        let mut visitors = lock(&self.client_table.visitors);
        let attaching = visitors.values().filter(|it| matches!(it.standing, Standing::Attaching));
        if attaching.count() < max_clients
            && let Some(Visitor { standing: standing @ Standing::Caller, .. }) =
                visitors.get_mut(&self.key)
        {
            *standing = Standing::Attaching;
        }
    }

    /// Counts the visitor as a client and promises it its fds, so that none can use up another's.
    pub(super) fn reserve(&self, config: &Config, max_clients: usize) -> Result<()> {
        let mut visitors = lock(&self.client_table.visitors);
        let fds = config.max_connections + config.max_rings + FDS_OF_A_CLIENT;
        let others = visitors.values().filter_map(Visitor::fds);
        let needed = SPARE_FDS + others.clone().sum::<usize>() + fds;
        let limit = fd_limit();
        let detail = if matches!(visitors[&self.key].standing, Standing::Displaced) {
            format!("over {MAX_CALLERS} programs are calling the daemon at once; try again")
        } else if others.count() >= max_clients {
            format!("the daemon has its {max_clients} clients; stop one, or raise `--max-clients`")
        } else if needed as u64 > limit {
            format!(
                "the daemon would need {needed} fds, and its limit is {limit}; lower \
                 `max_connections`, or raise its `ulimit -Hn`"
            )
        } else {
            let client = Standing::Client { fds, id: None, process: None };
            visitors.entry(self.key).and_modify(|visitor| visitor.standing = client);
            return Ok(());
        };
        Err(Error::new(ErrorKind::LimitReached, detail))
    }

    /// Takes back [`Self::reserve`].
    pub(super) fn release(&self) {
        let mut visitors = lock(&self.client_table.visitors);
        visitors.entry(self.key).and_modify(|visitor| visitor.standing = Standing::Attaching);
        self.client_table.left.notify_all();
    }

    pub(super) fn identify(&self, client: u64, its_process: Option<u32>) {
        if let Some(Visitor { standing: Standing::Client { id, process, .. }, .. }) =
            lock(&self.client_table.visitors).get_mut(&self.key)
        {
            (*id, *process) = (Some(client), its_process);
        }
    }
}

impl Drop for Place<'_> {
    fn drop(&mut self) {
        let visitor = lock(&self.client_table.visitors).remove(&self.key);
        self.client_table.left.notify_all();
        // A forked child of this process may have a copy of the socket.
        if let Some(visitor) = visitor {
            visitor.channel.cut(Shutdown::Both);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::os::fd::OwnedFd;
    use std::os::unix::net::UnixStream;

    #[test]
    fn a_visitor_that_was_displaced_is_refused_and_one_that_is_attaching_is_not_displaced() {
        let (table, (socket, _peer)) = (ClientTable::default(), UnixStream::pair().unwrap());
        let channel = Arc::new(Channel::new(OwnedFd::from(socket).into(), "client"));
        let enter = || table.enter(Arc::clone(&channel));
        let (attaching, slow) = (enter(), enter());
        attaching.begin_attach(9);
        let _crowd = [(); MAX_CALLERS + 1].map(|()| enter());
        slow.begin_attach(9);
        assert_eq!(attaching.reserve(&Config::small(), 9), Ok(()));
        assert!(slow.reserve(&Config::small(), 9).unwrap_err().to_string().contains("at once"));
    }
}
