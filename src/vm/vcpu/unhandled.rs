//! Exits that no probe wants: they go back to the guest, or end the run with a crash.

use kvm_bindings::kvm_debugregs;

use super::Vcpu;
use crate::addr::VirtAddr;
use crate::error::{Context, Result};
use crate::vm::{Crash, Ending, Exit, exit};
use crate::x86::{self, Memory, tables};

impl Vcpu<'_> {
    pub(super) fn triple_fault(&mut self) -> Exit {
        const RESET_VECTOR: VirtAddr = VirtAddr(0xffff_fff0);
        self.load();
        // On AMD, KVM resets the vCPU before it tells us.
        let cpu = Some(self.cpu.clone()).filter(|cpu| cpu.pc() != RESET_VECTOR);
        let advice = Some(
            "An exception found no usable handler, and neither did the double fault.\n  \
             Check the guest's IDT, GDT, stack and page tables.",
        );
        self.vm.crew.end(Ending::Crash(Crash { cause: "triple fault".into(), advice, vcpu: self.index, cpu }.into()));
        Exit::Stop
    }

    /// Ends the run with a crash at the current registers.
    pub fn crash(&self, cause: String, advice: Option<&'static str>) -> Exit {
        self.vm.crew.end(Ending::Crash(Crash { cause, advice, vcpu: self.index, cpu: Some(self.cpu.clone()) }.into()));
        Exit::Stop
    }

    /// Does with `exit` what the machine would do if nobody traced it. `memory` shows the guest's own bytes.
    pub fn pass_on(&mut self, exit: &Exit, memory: &impl Memory) -> Result<()> {
        match *exit {
            Exit::Breakpoint => self.inject(tables::BREAKPOINT),
            Exit::Debug { dr6 } => {
                let registers = kvm_debugregs { dr6, ..self.debug_registers()? };
                self.fd.set_debug_regs(&registers).context("KVM_SET_DEBUGREGS failed")?;
                self.inject(tables::DEBUG);
            }
            Exit::CannotEmulate | Exit::Protected => self.cannot_run(memory),
            Exit::Exception { vector, error_code } => {
                self.crash(exit::describe_vector(&self.cpu, vector, error_code), None);
            }
            Exit::PortWrite { port, size, value } => self.write_port(port, &value.to_le_bytes()[..size]),
            Exit::RamWrite { addr, ref bytes } => self.vm.ram.load(addr, bytes)?,
            Exit::DiskRequests => self.vm.devices.serve_disk(memory, |addr, bytes| memory.write(addr, bytes))?,
            Exit::Tick | Exit::Held | Exit::Stop => {}
        }
        Ok(())
    }

    fn cannot_run(&mut self, memory: &impl Memory) {
        let (instruction, _) = x86::fetch(&self.cpu, memory);
        if !x86::paging::translate(&self.cpu, memory, self.cpu.pc()).is_some_and(|addr| self.vm.ram.contains(addr)) {
            self.crash(format!("the guest ran off to {}, where there is no RAM", self.cpu.pc()), None);
        } else if instruction.code() == iced_x86::Code::Int3 {
            self.cpu.rip = instruction.next_ip();
            self.inject(tables::BREAKPOINT);
        } else {
            let advice = "KVM had to emulate this instruction and does not know it. If `guestflow doctor`\n  \
                says that this host emulates ring 0, build the guest with -mgeneral-regs-only,\n  \
                run it with --ring 3, or use stock KVM, as scripts/rigs/on-kvm-amd does.\n  \
                Otherwise it touches a device, where only plain loads and stores work.";
            self.crash(format!("this host's KVM cannot run `{}`", x86::disassemble(&instruction)), Some(advice));
        }
    }
}
