//! Exits that no probe wants: they go back to the guest, or end the run with a crash.

use kvm_bindings::kvm_debugregs;

use super::Vcpu;
use crate::addr::{PhysAddr, VirtAddr};
use crate::error::{Context, Result};
use crate::vm::{Crash, Ending, Exit, exit};
use crate::x86::{self, Memory, tables};

const STRAY_WRITE: &str = "Past the end of RAM lie guestflow's tables and code, and the guest may write only its stacks.\n  \
    Look for a stray pointer or an overrun, or raise --memory. To change the IDT or GDT, load a copy.";
const EMULATED_STRAY_WRITE: &str = "KVM emulated the instruction, so the registers are those after it, unless it repeats.\n  \
    Look for a stray pointer or an overrun, or raise --memory.";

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
            Exit::CannotEmulate | Exit::Protected => self.cannot_run(exit, memory),
            Exit::Exception { vector, error_code } => {
                const FORBIDDEN_WRITE: u64 = 3;
                let is_write = vector == tables::PAGE_FAULT
                    && error_code.is_some_and(|code| code & FORBIDDEN_WRITE == FORBIDDEN_WRITE);
                let target = x86::paging::translate(&self.cpu, memory, VirtAddr(self.cpu.cr2)).filter(|_| is_write);
                match target.and_then(|addr| self.describe_stray_write(addr)) {
                    Some(cause) => self.crash(cause, Some(STRAY_WRITE)),
                    None => self.crash(exit::describe_vector(&self.cpu, vector, error_code), None),
                };
            }
            Exit::PortWrite { port, size, value } => self.write_port(port, &value.to_le_bytes()[..size]),
            Exit::RamWrite { addr, ref bytes } => match self.describe_stray_write(addr) {
                Some(cause) => _ = self.crash(cause, Some(EMULATED_STRAY_WRITE)),
                None => self.vm.ram.load(addr, bytes)?,
            },
            Exit::DiskRequests => self.vm.devices.serve_disk(memory, |addr, bytes| memory.write(addr, bytes))?,
            Exit::Tick | Exit::Held | Exit::Stop => {}
        }
        Ok(())
    }

    fn describe_stray_write(&self, addr: PhysAddr) -> Option<String> {
        self.vm.layout.off_limits(addr).map(|place| format!("stray write to physical {addr}, {place}"))
    }

    /// Any watched page that `exit` could be about is open by now, which leaves the sealed ones.
    fn cannot_run(&mut self, exit: &Exit, memory: &impl Memory) {
        let (instruction, _) = x86::fetch(&self.cpu, memory);
        let targets = match self.vector_under_way() {
            Some(_) => vec![self.cpu.stack_top().back(1)],
            None => x86::step::written(&instruction, &self.cpu),
        };
        let targets = targets.into_iter().filter_map(|addr| x86::paging::translate(&self.cpu, memory, addr));
        let stray =
            targets.filter(|addr| self.vm.ram.is_sealed(*addr)).find_map(|addr| self.describe_stray_write(addr));
        if !x86::paging::translate(&self.cpu, memory, self.cpu.pc()).is_some_and(|addr| self.vm.ram.contains(addr)) {
            self.crash(format!("the guest ran off to {}, where there is no RAM", self.cpu.pc()), None);
        } else if let Some(cause) = stray {
            self.crash(cause, Some(STRAY_WRITE));
        } else if *exit == Exit::Protected {
            let cause = "stray write past the end of RAM, or the host has no memory left for the guest";
            self.crash(cause.into(), Some(STRAY_WRITE));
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
