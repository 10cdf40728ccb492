//! Events that no probe wants: they go back to the guest or on to a device, or end the run with a crash.

use std::cell::Cell;

use kvm_bindings::kvm_debugregs;

use super::Vcpu;
use crate::addr::{PhysAddr, VirtAddr};
use crate::error::{Context, Result};
use crate::vm::bus::{Address, Dma};
use crate::vm::{Blocked, Event, Signal};
use crate::x86::{self, Cpu, Memory, tables};

const STRAY_WRITE: &str = "Past the end of RAM lie guestflow's tables and code, and the guest may write only its stacks.\n  \
    Look for a stray pointer or an overrun, or raise --memory. To change the IDT or GDT, load a copy.";
const EMULATED_STRAY_WRITE: &str = "KVM emulated the instruction, so the registers are those after it, unless it repeats.\n  \
    Look for a stray pointer or an overrun, or raise --memory.";

/// Makes a write within one page on the guest's behalf, even over probed code.
pub(crate) type Store<'a> = &'a dyn Fn(PhysAddr, &[u8]) -> Result<()>;

impl Vcpu<'_> {
    /// Does with `event` what the machine would do if nobody traced it, and gives a warning for the user if one is due.
    ///
    /// `memory` shows the guest's own bytes.
    pub fn forward(&mut self, event: &Event, memory: &impl Memory, store: Store<'_>) -> Result<Option<&'static str>> {
        match *event {
            Event::Breakpoint => self.inject(tables::BREAKPOINT),
            Event::Debug { dr6 } => {
                let registers = kvm_debugregs { dr6, ..self.debug_registers()? };
                self.fd.set_debug_regs(&registers).context("KVM_SET_DEBUGREGS failed")?;
                self.inject(tables::DEBUG);
            }
            Event::Blocked(ref blocked) => self.cannot_run(blocked, memory),
            Event::Exception { vector, error_code } => {
                const FORBIDDEN_WRITE: u64 = 3;
                let is_write = vector == tables::PAGE_FAULT
                    && error_code.is_some_and(|code| code & FORBIDDEN_WRITE == FORBIDDEN_WRITE);
                let target = x86::paging::translate(&self.cpu, memory, VirtAddr(self.cpu.cr2)).filter(|_| is_write);
                match target.and_then(|addr| self.describe_stray_write(addr)) {
                    Some(cause) => self.crash(cause, Some(STRAY_WRITE)),
                    None => {
                        self.crash_as(Signal::of_vector(vector), describe_vector(&self.cpu, vector, error_code), None)
                    }
                }
            }
            Event::PortWrite { port, size, value } => {
                if let Some(event) = self.accesses.write(self.vm, Address::Port(port), &value.to_le_bytes()[..size]) {
                    return self.forward(&event, memory, store);
                }
            }
            Event::RamWrite { addr, ref bytes } if !self.vm.ram.is_read_only(addr) => store(addr, bytes)?,
            Event::RamWrite { addr, .. } => {
                self.crash(self.describe_stray_write(addr).unwrap_or_default(), Some(EMULATED_STRAY_WRITE));
            }
            Event::Dma(device) => return self.transfer(device, memory, store),
            Event::RamRead { addr, size } => self.answer_read(addr, size, memory),
            Event::Msr => self.pass_msr()?,
            Event::Accessed | Event::Trap | Event::Loaded | Event::Marker(_) | Event::Tick { .. } | Event::Held => {}
            Event::TripleFault | Event::Stop => {}
        }
        Ok(None)
    }

    fn transfer(&self, device: Address, memory: &impl Memory, store: Store<'_>) -> Result<Option<&'static str>> {
        let (vm, warning) = (self.vm, Cell::new(None));
        let store = &|addr, bytes: &[u8]| {
            let is_stray = vm.layout.describe_reserved(addr).is_some();
            if is_stray {
                warning.set(Some("the guest asked the disk to write past the end of RAM, which failed"));
            }
            !is_stray && vm.ram.contains(addr) && store(addr, bytes).is_ok()
        };
        vm.devices.bus.transfer(device, &Dma { memory, store }).map(|()| warning.get())
    }

    fn describe_stray_write(&self, addr: PhysAddr) -> Option<String> {
        self.vm.layout.describe_reserved(addr).map(|place| format!("stray write to physical {addr}, {place}"))
    }

    /// No probed page is in the way by now, which leaves the VMM's read-only memory and KVM's own limits.
    fn cannot_run(&mut self, blocked: &Blocked, memory: &impl Memory) {
        let (instruction, _) = x86::fetch(&self.cpu, memory);
        let targets = match blocked.vector {
            Some(_) => vec![self.cpu.stack_top().back(1)],
            None => x86::step::written(&instruction, &self.cpu),
        };
        let targets = targets.into_iter().filter_map(|addr| x86::paging::translate(&self.cpu, memory, addr));
        let stray =
            targets.filter(|addr| self.vm.ram.is_read_only(*addr)).find_map(|addr| self.describe_stray_write(addr));
        if !x86::paging::translate(&self.cpu, memory, self.cpu.pc()).is_some_and(|addr| self.vm.ram.contains(addr)) {
            self.crash(format!("the guest ran off to {}, where there is no RAM", self.cpu.pc()), None);
        } else if let Some(cause) = stray {
            self.crash(cause, Some(STRAY_WRITE));
        } else if !blocked.is_emulation_failure {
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
            let cause = format!("this host's KVM cannot run `{}`", x86::disassemble(&instruction));
            self.crash_as(Signal::IllegalInstruction, cause, Some(advice));
        }
    }
}

/// The cause of a crash by a vector that the guest does not handle.
fn describe_vector(cpu: &Cpu, vector: u8, error_code: Option<u64>) -> String {
    match (tables::EXCEPTIONS.iter().find(|(known, _)| *known == vector), error_code) {
        (Some((tables::PAGE_FAULT, name)), Some(code)) => {
            let access = match code {
                _ if code & 16 != 0 => "executing",
                _ if code & 2 != 0 => "writing",
                _ => "reading",
            };
            let why = if code & 1 == 0 { "which is not mapped" } else { "which its page forbids" };
            format!("{name} {access} {:#x}, {why}", cpu.cr2)
        }
        (Some((_, name)), Some(code)) => format!("{name}, error code {code:#x}"),
        (Some((_, name)), None) if cpu.is_protected() || vector < 8 => (*name).into(),
        _ if cpu.is_protected() => format!("interrupt {vector:#x}, for which the guest has no handler"),
        _ => format!("interrupt {vector:#x} in real mode, and this machine has no BIOS"),
    }
}
