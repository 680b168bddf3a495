//! Handing flushes to the control plane, and answering them once the disk has.

use super::connections::Connections;
use super::resources::{Env, Resources};
use crate::control::{PersistJob, Request};
use crate::error::ErrorKind;
use crate::protocol::{Asker, Persist};
use std::sync::Arc;

#[cold]
pub(super) fn start(res: &mut Resources, env: &Env) {
    for Persist { memory, bytes, key } in res.state.persists.unstarted.drain(..) {
        let job = PersistJob { member: Arc::clone(&res.member), memory, bytes, key };
        job.send().unwrap_or_else(|job| env.control.send(Request::Persist(job)));
    }
}

pub(super) fn finish(
    res: &mut Resources,
    env: &mut Env,
    connections: &mut Connections,
    key: u64,
    is_persisted: bool,
) {
    match res.state.persists.end(key) {
        Asker::Local(index) if is_persisted => res.state.ops.unhold_and_succeed(index),
        Asker::Local(index) => res.state.ops.unhold_and_fail(index, ErrorKind::System),
        Asker::Peer { handle, session, id } => {
            if let Some(connection) = connections.find(handle) {
                connection.with_open_endpoint(res, env, |it, _| {
                    it.on_persisted(session, id, is_persisted)
                });
            }
        }
    }
}
