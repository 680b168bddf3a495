//! One-sided operations of a client on its own regions.

use super::ledger::Ledger;
use super::ops::OpIndex;
use crate::error::ErrorKind;
use crate::layout::{Opcode, rights};

impl Ledger {
    pub(crate) fn run_locally(&mut self, index: OpIndex) {
        if let Err(kind) = self.try_locally(index) {
            self.ops.fail(index, kind);
        }
    }

    fn try_locally(&mut self, index: OpIndex) -> Result<(), ErrorKind> {
        let op = &self.ops[index];
        let (place, buffers) = ([op.argument, op.operand], op.body);
        match op.opcode {
            // The copy is done on the spot, while the reactor's other clients wait.
            Opcode::Read | Opcode::Write if buffers.len > self.terms.max_message => {
                return Err(ErrorKind::TooLarge);
            }
            Opcode::Expose => {
                let serial = self.next_serial();
                if !self.local.insert(&mut self.ops, index, serial, usize::MAX) {
                    return Err(ErrorKind::LimitReached);
                }
                self.report_exposed(index);
            }
            Opcode::Read => {
                let (_, region) = self.local.access(&self.ops, place, buffers.len, rights::READ)?;
                self.memories.scatter(region, &buffers).map_err(|error| error.kind())?;
                self.ops.succeed(index);
            }
            Opcode::Write => {
                let (_, region) =
                    self.local.access(&self.ops, place, buffers.len, rights::WRITE)?;
                self.memories.gather(&buffers, region).map_err(|error| error.kind())?;
                self.ops.succeed(index);
            }
            Opcode::CompareSwap | Opcode::FetchAdd => {
                let before = self.local.atomic(&self.ops, op.opcode, &op.header.words)?;
                self.ops.complete_with_value(index, before);
            }
            _ => return Err(ErrorKind::UnknownConnection),
        }
        Ok(())
    }

    pub(crate) fn revoke_locally(&mut self, exposure: OpIndex) {
        self.local.remove(self.ops[exposure].operand);
        self.ops[exposure].lent = false;
        self.ops.unhold(exposure);
    }
}
