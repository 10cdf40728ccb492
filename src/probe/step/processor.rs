//! What stepping needs of a vCPU.

use crate::addr::VirtAddr;
use crate::error::Result;
use crate::vm::{Event, PatchSet, Store, Vcpu};
use crate::x86::{Cpu, Memory};

/// Each method is that of [`Vcpu`]. Tests put a scripted one in its place.
pub(crate) trait Processor {
    fn cpu(&mut self) -> &mut Cpu;
    fn run_within_step(&mut self, patches: &mut impl PatchSet) -> Result<Event>;
    fn forward(&mut self, event: &Event, memory: &impl Memory, store: Store<'_>) -> Result<Option<&'static str>>;
    fn halt(&self) -> Result<()>;
    fn has_stopped(&self) -> bool;
    fn msr(&self, index: u32) -> Option<u64>;
    fn mark_own_fault(&mut self);
    fn end_msr(&mut self) -> Result<()>;
    fn block_interrupts(&mut self, block: bool) -> Result<()>;
    fn set_breakpoints(&mut self, addrs: Vec<VirtAddr>) -> Result<()>;
}

impl Processor for Vcpu<'_> {
    fn cpu(&mut self) -> &mut Cpu {
        &mut self.cpu
    }

    fn run_within_step(&mut self, patches: &mut impl PatchSet) -> Result<Event> {
        self.run_within_step(patches)
    }

    fn forward(&mut self, event: &Event, memory: &impl Memory, store: Store<'_>) -> Result<Option<&'static str>> {
        self.forward(event, memory, store)
    }

    fn halt(&self) -> Result<()> {
        self.halt()
    }

    fn has_stopped(&self) -> bool {
        self.has_stopped()
    }

    fn msr(&self, index: u32) -> Option<u64> {
        self.msr(index)
    }

    fn mark_own_fault(&mut self) {
        self.mark_own_fault();
    }

    fn end_msr(&mut self) -> Result<()> {
        self.end_msr()
    }

    fn block_interrupts(&mut self, block: bool) -> Result<()> {
        self.block_interrupts(block)
    }

    fn set_breakpoints(&mut self, addrs: Vec<VirtAddr>) -> Result<()> {
        self.set_breakpoints(addrs)
    }
}
