//! Guest memory as it would be without probes.

use super::Sites;
use crate::addr::PhysAddr;
use crate::vm::Ram;
use crate::x86::Memory;

/// Reads show the bytes under the patches. Writes to sealed memory, or that could change a probed instruction, are declined.
#[derive(Clone, Copy)]
pub(crate) struct View<'a> {
    pub ram: &'a Ram,
    pub sites: &'a Sites,
}

impl Memory for View<'_> {
    fn read(&self, addr: PhysAddr, bytes: &mut [u8]) -> bool {
        let is_ram = self.ram.read(addr, bytes);
        if is_ram && self.sites.is_watched(addr) {
            self.sites.unpatch(addr, bytes);
        }
        is_ram
    }

    fn write(&self, addr: PhysAddr, bytes: &[u8]) -> bool {
        let is_code = self.sites.is_watched(addr) && self.sites.overlaps_code(addr..addr + bytes.len() as u64);
        !is_code && !self.ram.is_sealed(addr) && self.ram.write(addr, bytes)
    }
}
