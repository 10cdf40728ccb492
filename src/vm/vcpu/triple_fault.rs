//! Ending the run at a triple fault, with as much of its cause as the host leaves to be found.

use super::Vcpu;
use crate::addr::VirtAddr;
use crate::vm::{Crash, PatchSet, Signal, registers};
use crate::x86::triple_fault::{self, Chain};
use crate::x86::{Cpu, Memory};

/// On AMD, KVM resets the vCPU before it tells us.
const RESET_VECTOR: VirtAddr = VirtAddr(0xffff_fff0);

const HOW_TO_FIND_IT: &str = "To find the cause, run again with -p '*+*' --mechanism trap, which stops at every instruction.\n  \
    That is slow: -p 'NAME+*' does it for the functions that you suspect.";

impl Vcpu<'_> {
    /// Whether the VMM has moved rip to where nothing can be fetched.
    pub(super) fn is_sent_astray(&self, memory: &impl Memory) -> bool {
        self.has_changed_page() && !triple_fault::can_fetch(&self.cpu, memory)
    }

    /// `self.cpu` still has the registers of the last event. `stayed` says that the vCPU cannot have got any further.
    pub(super) fn end_with_triple_fault(&mut self, stayed: bool, patches: &mut impl PatchSet) {
        let last = self.page.registers();
        // KVM leaves the number behind when it has injected an interrupt, and has 0 there at first.
        let (now, interrupt) = (registers::read(last), Some(last.events.interrupt.nr).filter(|vector| *vector != 0));
        let is_at_trap = patches.is_patched(&self.cpu, self.cpu.rip);
        let memory = &patches.memory();
        let with_chain = |cpu| (Chain::of(&cpu, memory, interrupt), cpu);
        let found = if now.pc() != RESET_VECTOR {
            Some(with_chain(now))
        } else if stayed {
            Some(with_chain(triple_fault::stranded(&self.cpu, memory).unwrap_or_else(|| self.cpu.clone())))
        } else {
            // Only an interrupt gets past a trap.
            Chain::of_interrupt(&self.cpu, memory, interrupt.filter(|_| is_at_trap)).zip(Some(self.cpu.clone()))
        };
        let (cause, advice) = match &found {
            Some((chain, cpu)) => self.describe(cpu, chain),
            None => ("whose cause this host hides: on AMD, KVM discards the registers".into(), HOW_TO_FIND_IT.into()),
        };
        let cpu = found.map(|(_, cpu)| cpu);
        let (cause, advice) = (format!("triple fault, {cause}"), Some(advice));
        self.end_with(Crash { cause, advice, vcpu: self.index, signal: Signal::Segmentation, cpu });
    }

    fn describe(&self, cpu: &Cpu, chain: &Chain) -> (String, String) {
        let mut lines = chain.failures();
        if lines.is_empty() {
            lines.push("guestflow finds nothing that keeps a double fault from its handler.".into());
        } else if cpu.is_protected() && cpu.idt.base.0 == self.vm.layout.idt().0 {
            lines.push("The guest has loaded no IDT: this one is guestflow's, for the mode and the tables that it started with.".into());
        }
        (chain.beginning(), lines.join("\n  "))
    }
}
