//! Guest memory as it would be without probes.

use super::Patches;
use crate::addr::PhysAddr;
use crate::vm::PatchSet;
use crate::x86::{Cpu, Memory, paging};

/// Reads show the bytes under the patches. A write is declined if it could change a probed instruction or the VMM's memory.
#[derive(Clone, Copy)]
pub(crate) struct View<'a>(pub &'a Patches);

impl Memory for View<'_> {
    fn read(&self, addr: PhysAddr, bytes: &mut [u8]) -> bool {
        let is_ram = self.0.ram.read(addr, bytes);
        if is_ram && self.0.may_have_sites(addr) {
            self.0.unpatch(addr, bytes);
        }
        is_ram
    }

    fn write(&self, addr: PhysAddr, bytes: &[u8]) -> bool {
        let is_code = self.0.may_have_sites(addr) && self.0.overlaps_code(addr..addr + bytes.len() as u64);
        !is_code && !self.0.ram.is_read_only(addr) && self.0.ram.write(addr, bytes)
    }
}

/// For a vCPU within a step, whose temporary traps must not get into its cache. It has the hold.
impl PatchSet for View<'_> {
    fn memory(&self) -> impl Memory {
        *self
    }

    fn is_patched(&mut self, cpu: &Cpu, ip: u64) -> bool {
        paging::translate(cpu, self, cpu.code_address(ip)).is_some_and(|addr| self.0.is_patched(addr))
    }
}
