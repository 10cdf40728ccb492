//! Reading the kernel's memory through a stopped vCPU.

use std::ops::Range;

use iced_x86::Register;

use crate::addr::{PAGE_SIZE, PhysAddr, VirtAddr};
use crate::probe::patch::View;
use crate::x86::{Cpu, paging};

#[derive(Clone, Copy)]
pub(super) struct Stopped<'a> {
    pub vcpu: u32,
    pub cpu: &'a Cpu,
    pub memory: View<'a>,
}

impl Stopped<'_> {
    /// One of the first four arguments of the function that is being entered.
    pub fn argument(&self, index: usize) -> VirtAddr {
        VirtAddr(self.cpu.get([Register::RDI, Register::RSI, Register::RDX, Register::RCX][index]))
    }

    pub fn number(&self, addr: VirtAddr, size: usize) -> Option<u64> {
        paging::read_int(self.cpu, &self.memory, addr, size)
    }

    pub fn pointer(&self, addr: VirtAddr) -> Option<VirtAddr> {
        self.number(addr, 8).map(VirtAddr)
    }

    /// Where the 32-bit offset at `addr` leads, counted from itself.
    pub fn relative(&self, addr: VirtAddr) -> Option<VirtAddr> {
        Some(addr + self.number(addr, 4)? as i32 as u64)
    }

    /// Up to `length` bytes, as far as they are mapped.
    pub fn bytes(&self, addr: VirtAddr, length: usize) -> Vec<u8> {
        let mut bytes = vec![0; length];
        let readable = paging::read_some(self.cpu, &self.memory, addr, &mut bytes);
        bytes.truncate(readable);
        bytes
    }

    /// A C string of at most `limit` bytes.
    pub fn text(&self, addr: VirtAddr, limit: usize) -> String {
        String::from_utf8_lossy(self.bytes(addr, limit).split(|byte| *byte == 0).next().unwrap_or_default()).into()
    }

    pub fn physical(&self, addr: VirtAddr) -> Option<PhysAddr> {
        paging::translate(self.cpu, &self.memory, addr).filter(|addr| self.memory.0.ram.contains(*addr))
    }

    /// The sites within `code`, each with its address there.
    pub fn sites(&self, code: Range<VirtAddr>) -> Vec<(VirtAddr, PhysAddr)> {
        const MAX_LENGTH: u64 = 1 << 20;
        let (mut found, mut addr, mut left) = (Vec::new(), code.start, (code.end - code.start).min(MAX_LENGTH));
        while left > 0 {
            let length = left.min(PAGE_SIZE - addr.page_offset());
            if let Some(start) = self.physical(addr).filter(|start| self.memory.0.may_have_sites(*start)) {
                let sites = self.memory.0.sites(start..start + length);
                found.extend(sites.into_iter().map(|site| (addr + (site - start), site)));
            }
            (addr, left) = (addr + length, left - length);
        }
        found
    }
}
