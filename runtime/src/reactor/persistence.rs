//! Handing flushes to the control plane, and answering them once the disk has.

use super::connections::Connections;
use super::resources::{Env, Resources};
use crate::control::{PersistJob, Request};
use crate::error::ErrorKind;
use crate::layout::LOCAL_CONNECTION;
use crate::memory::MemoryId;
use crate::protocol::{OpIndex, Persist, Stage};
use std::sync::Arc;

#[cold]
pub(super) fn start(res: &mut Resources, env: &Env) {
    for Persist { memory, bytes, asker: [handle, session, asked], id } in
        res.state.persists.unstarted.drain(..)
    {
        let (member, key) = (Arc::clone(&res.member), [handle, session, asked, id.into()]);
        let job = PersistJob { member, memory, bytes, key };
        job.send().unwrap_or_else(|job| env.control.send(Request::Persist(job)));
    }
}

pub(super) fn finish(
    res: &mut Resources,
    env: &mut Env,
    connections: &mut Connections,
    [handle, session, id, memory]: [u64; 4],
    is_persisted: bool,
) {
    res.state.persists.end(memory as MemoryId);
    let (ops, index) = (&mut res.state.ops, id as OpIndex);
    if handle != LOCAL_CONNECTION {
        let connection = connections.find(handle).into_iter();
        connection.for_each(|it| {
            it.with_open_endpoint(res, env, |end, _| end.on_persisted([session, id], is_persisted))
        });
    } else if is_persisted || ops[index].stage != Stage::Active {
        ops.unhold_and_succeed(index);
    } else {
        ops.unhold(index);
        ops.fail(index, ErrorKind::System);
    }
}
