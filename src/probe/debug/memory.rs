//! Guest memory by the addresses that a debugger knows, without anything of guestflow's in it.

use std::sync::Arc;

use crate::addr::{PAGE_SIZE, PhysAddr, VirtAddr};
use crate::error::{Result, bail};
use crate::probe::patch::{Patches, View};
use crate::probe::places::Places;
use crate::symbols::Program;
use crate::vm::{Layout, Pause};
use crate::x86::{Cpu, Memory, cr0, paging};

#[derive(Clone)]
pub(crate) struct DebugMemory {
    pub patches: Arc<Patches>,
    pub places: Arc<Places>,
    pub layout: Arc<Layout>,
    pub pause: Arc<Pause>,
}

impl DebugMemory {
    /// The image, and the programs that have been found since, whose segments have their places in memory.
    pub fn programs(&self) -> Vec<Arc<Program>> {
        let found = self.places.modules().into_iter().filter(|program| !program.is_kernel_module());
        found.chain([self.places.program.clone()]).collect()
    }

    pub fn runs_linux(&self) -> bool {
        self.programs().iter().any(|program| program.is_linux())
    }

    /// The registers by which `cpu` would see all of Linux, whose user has other page tables if those are isolated.
    pub fn in_kernel(&self, cpu: &Cpu) -> Option<Cpu> {
        (cpu.cr3 & PAGE_SIZE != 0 && self.runs_linux()).then(|| Cpu { cr3: cpu.cr3 & !PAGE_SIZE, ..cpu.clone() })
    }

    fn is_visible(&self, addr: PhysAddr) -> bool {
        self.layout.is_guest_ram(addr) || self.layout.known_to_guest().iter().any(|range| range.contains(&addr))
    }

    /// Through the page tables of `cpu`. What those do not map yet, such as a kernel's higher half, is where it was loaded.
    pub fn locate(&self, cpu: &Cpu, addr: VirtAddr) -> Option<PhysAddr> {
        let translate = |cpu: &Cpu| paging::translate(cpu, &View(&self.patches), addr);
        let mapped = || translate(cpu).or_else(|| translate(&self.in_kernel(cpu)?));
        let loaded = || {
            let in_program = |program: &Arc<Program>| {
                program.image.segments.iter().find_map(|segment| Some(segment.phys + segment.offset_of(addr)?))
            };
            self.programs().iter().find_map(in_program).filter(|addr| !self.patches.is_freed(*addr))
        };
        let found = if cpu.cr0 & cr0::PG == 0 { loaded().or_else(mapped) } else { mapped().or_else(loaded) };
        found.filter(|found| self.is_visible(*found) && !self.layout.is_null(cpu, addr))
    }

    /// The `size` bytes from `start`, each piece within one page, as far as they are in RAM.
    pub fn pieces(&self, cpu: &Cpu, start: VirtAddr, size: u64) -> impl Iterator<Item = (PhysAddr, u64)> {
        paging::pieces(start, size).map_while(|(addr, size)| Some((self.locate(cpu, addr)?, size)))
    }

    /// Returns how many bytes it could read.
    pub fn read(&self, cpu: &Cpu, start: VirtAddr, bytes: &mut [u8]) -> usize {
        self.pieces(cpu, start, bytes.len() as u64).fold(0, |done, (addr, size)| {
            self.physical().read(addr, &mut bytes[done..][..size as usize]);
            done + size as usize
        })
    }

    pub fn physical(&self) -> impl Memory {
        View(&self.patches)
    }

    /// Writes all of `bytes` or none, also over probed code.
    pub fn write(&self, cpu: &Cpu, start: VirtAddr, mut bytes: &[u8]) -> Result<()> {
        let pieces = Vec::from_iter(self.pieces(cpu, start, bytes.len() as u64));
        let writable = pieces.iter().filter(|(addr, _)| !self.patches.ram.is_read_only(*addr));
        if writable.map(|(_, size)| *size as usize).sum::<usize>() != bytes.len() {
            bail!("{start} is not RAM that the guest could write");
        }
        pieces.into_iter().try_for_each(|(addr, size)| {
            let piece = bytes.split_off(..size as usize).unwrap_or_default();
            let is_data = View(&self.patches).write(addr, piece);
            if is_data { Ok(()) } else { self.patches.write_code(&self.pause.hold(), addr, piece) }
        })
    }
}
