//! Adding and removing the application's own memory. Each operation has one hold until the
//! control plane has finished with it.

use super::resources::{Env, Resources};
use crate::control::Request;
use crate::error::ErrorKind;
use crate::layout::Opcode;
use crate::memory::{MAX_MEMORIES, Mapping, MemoryId, POOL};
use crate::protocol::{OpIndex, Stage};
use std::sync::Arc;

fn id_of(res: &Resources, index: OpIndex) -> Result<MemoryId, ErrorKind> {
    let id = res.state.ops.detail(index).argument;
    let is_valid = id != u64::from(POOL) && id < MAX_MEMORIES as u64;
    is_valid.then_some(id as MemoryId).ok_or(ErrorKind::InvalidInput)
}

pub(super) fn add(res: &mut Resources, env: &Env, index: OpIndex) -> Result<(), ErrorKind> {
    let (member, id) = (Arc::clone(&res.member), id_of(res, index)?);
    res.state.ops[index].holds = 1;
    env.control.send(Request::AddMemory { member, key: index.into(), id });
    Ok(())
}

pub(super) fn added(res: &mut Resources, env: &Env, key: u64, memory: Option<Arc<Mapping>>) {
    let (index, ops) = (key as OpIndex, &mut res.state.ops);
    let (id, is_wanted) =
        (ops.detail(index).argument as MemoryId, ops[index].stage == Stage::Active);
    match memory {
        Some(memory) if is_wanted => {
            res.state.memories.add(id, memory);
            ops.unhold_and_succeed(index);
        }
        Some(_) => env.control.send(Request::RemoveMemory {
            member: Arc::clone(&res.member),
            key,
            id,
            memory,
        }),
        None => ops.unhold_and_fail(index, ErrorKind::InvalidInput),
    }
}

/// A `RemoveMemory` that waits for the last use to end.
struct Removal {
    index: OpIndex,
    /// The operation that was last found to use the memory.
    user: OpIndex,
}

/// A `RemoveMemory` that only waits for an earlier one. It has no hold, so giving it up frees its slot.
struct Repetition {
    id: u64,
    earlier: u64,
}

#[derive(Default)]
pub(super) struct Removals {
    waiting: Vec<Removal>,
    repeated: Vec<Repetition>,
}

impl Removals {
    pub(super) fn is_empty(&self) -> bool {
        self.waiting.is_empty() && self.repeated.is_empty()
    }

    pub(super) fn start(&mut self, res: &mut Resources, index: OpIndex) -> Result<(), ErrorKind> {
        let (id, ops) = (id_of(res, index)?, &mut res.state.ops);
        let is_earlier = |&other: &OpIndex| {
            (ops[other].opcode, ops.detail(other).argument) == (Opcode::RemoveMemory, id.into())
                && ops[other].holds != 0
        };
        let earlier = ops.live().find(is_earlier);
        if res.state.memories.close(id) {
            ops[index].hand_off();
            self.waiting.push(Removal { index, user: index });
        } else if let Some(earlier) = earlier {
            ops[index].sent = true;
            self.repeated.push(Repetition { id: ops[index].id, earlier: ops[earlier].id });
        } else {
            ops.succeed(index);
        }
        Ok(())
    }

    #[cold]
    pub(super) fn finish(&mut self, res: &mut Resources, env: &Env) {
        self.repeated.retain(|&Repetition { id, earlier }| {
            let Some(index) = res.state.ops.find_active(id) else { return false };
            let waits = res.state.ops.find(earlier).is_some();
            if !waits {
                res.state.ops.succeed(index);
            }
            waits
        });
        let (ops, memories) = (&res.state.ops, &mut res.state.memories);
        let id = |index: OpIndex| ops.detail(index).argument as MemoryId;
        let is_unused = |Removal { index, user }: &mut Removal| {
            let uses = |op: &OpIndex| {
                ops[*op].stage != Stage::Free && ops[*op].memories >> id(*index) & 1 == 1
            };
            // This is asked after all work, so the search is made only once that user has ended.
            let found = Some(*user).filter(uses).or_else(|| ops.live().filter(uses).last());
            found.map(|found| *user = found).is_none() && !res.state.persists.uses(id(*index))
        };
        for Removal { index, .. } in self.waiting.extract_if(.., is_unused) {
            let (member, memory) = (Arc::clone(&res.member), memories.remove(id(index)));
            env.control.send(Request::RemoveMemory {
                member,
                key: index.into(),
                id: id(index),
                memory,
            });
        }
    }
}
