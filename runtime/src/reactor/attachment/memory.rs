//! Adding and removing the application's own memory. Each operation has one hold until the
//! control plane has finished with it.

use super::Attachment;
use crate::control::Request;
use crate::error::ErrorKind;
use crate::memory::{MAX_MEMORIES, Mapping, MemoryId, POOL};
use crate::protocol::{OpIndex, Stage};
use std::sync::Arc;

fn added_id(argument: u64) -> Result<MemoryId, ErrorKind> {
    let is_valid = argument != u64::from(POOL) && argument < MAX_MEMORIES as u64;
    is_valid.then_some(argument as MemoryId).ok_or(ErrorKind::InvalidInput)
}

impl Attachment {
    pub(super) fn add_memory(&mut self, index: OpIndex, id: u64) -> Result<(), ErrorKind> {
        let request = Request::AddMemory {
            member: Arc::clone(&self.member),
            key: index.into(),
            id: added_id(id)?,
        };
        self.ledger.ops[index].holds = 1;
        self.control.send(request);
        Ok(())
    }

    pub(super) fn memory_added(&mut self, key: u64, memory: Option<Arc<Mapping>>) {
        let index = key as OpIndex;
        let (id, is_wanted) = (
            self.ledger.ops[index].argument as MemoryId,
            self.ledger.ops[index].stage == Stage::Active,
        );
        match memory {
            Some(memory) if is_wanted => {
                self.ledger.memories.add(id, memory);
                self.ledger.ops.unhold_and_succeed(index);
            }
            Some(_) => self.control.send(Request::RemoveMemory {
                member: Arc::clone(&self.member),
                key,
                id,
                memory,
            }),
            None => {
                self.ledger.ops.unhold(index);
                if is_wanted {
                    self.ledger.ops.fail(index, ErrorKind::InvalidInput);
                }
            }
        }
    }

    pub(super) fn remove_memory(&mut self, index: OpIndex, id: u64) -> Result<(), ErrorKind> {
        if !self.ledger.memories.close(added_id(id)?) {
            return Err(ErrorKind::InvalidInput);
        }
        (self.ledger.ops[index].holds, self.ledger.ops[index].sent) = (1, true);
        self.removals.push(index);
        Ok(())
    }

    pub(super) fn finish_removals(&mut self) {
        if self.removals.is_empty() {
            return;
        }
        let (ops, memories) = (&self.ledger.ops, &mut self.ledger.memories);
        let live = ops.all().filter(|&index| ops[index].stage != Stage::Free);
        let in_use = live.fold(0, |in_use, index| in_use | ops[index].memories());
        self.removals.retain(|&index| {
            let id = ops[index].argument as MemoryId;
            let is_in_use = in_use >> id & 1 != 0;
            if !is_in_use {
                let (member, memory) = (Arc::clone(&self.member), memories.remove(id));
                self.control.send(Request::RemoveMemory { member, key: index.into(), id, memory });
            }
            is_in_use
        });
    }

    pub(super) fn memory_removed(&mut self, key: u64) {
        self.ledger.ops.unhold_and_succeed(key as OpIndex);
    }
}
