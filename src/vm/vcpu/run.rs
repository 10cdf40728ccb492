//! The loop that serves the devices, and turns every other exit into an [`Event`].

use std::sync::atomic::Ordering::SeqCst;

use iced_x86::Instruction;
use kvm_bindings::{KVM_EXIT_INTERNAL_ERROR, KVM_EXIT_SHUTDOWN};

use super::Vcpu;
use super::run_page::Exit;
use crate::addr::PhysAddr;
use crate::bytes::little_endian;
use crate::error::{Result, bail};
use crate::vm::bus::Address;
use crate::vm::layout::{STUB_PORT, Stub};
use crate::vm::{Access, Blocked, Event, PatchSet, Vm, registers};
use crate::x86::{self, Cpu, Memory, flags, paging, tables};

const MARKER_PORT: u16 = 0x6766;

impl Vcpu<'_> {
    /// Runs the guest up to the next event.
    pub fn run(&mut self, patches: &mut impl PatchSet) -> Result<Event> {
        let stays = self.is_sent_astray(&patches.memory());
        self.stopped_msr = None;
        self.run_raw(false).map(|event| self.interpret(event, stays, patches))
    }

    /// The same in the middle of one instruction, where it does not give way to a hold.
    pub fn run_within_step(&mut self, patches: &mut impl PatchSet) -> Result<Event> {
        self.run_raw(true).map(|event| self.interpret(event, true, patches))
    }

    /// Gives what the host reports, in which a trap looks like something else.
    pub(in crate::vm) fn run_raw(&mut self, ignores_holds: bool) -> Result<Event> {
        let Vm { pause, control, .. } = self.vm;
        loop {
            self.page.set_immediate_exit(false);
            let is_held = !ignores_holds && (pause.is_held() || self.is_finishing);
            if self.has_stopped() {
                return Ok(Event::Stop);
            }
            // These go through KVM too, which first finishes any port or MMIO access that is half done.
            if is_held || self.is_loading || control.tick_due(self.index).load(SeqCst) {
                self.page.set_immediate_exit(true);
            }
            self.store();
            if let Some(event) = self.enter(is_held)? {
                return Ok(event);
            }
        }
    }

    fn enter(&mut self, is_held: bool) -> Result<Option<Event>> {
        let vm = self.vm;
        let event = match self.page.run(&self.fd) {
            Ok(Exit::Port { port, size, is_write: false, data }) => {
                self.is_loading |= self.accesses.read(vm, Address::Port(port), data, size);
                None
            }
            Ok(Exit::Port { port, size, data, .. }) if data.len() == size => {
                let value = little_endian(data) as u32;
                return Ok(self.write_port(port, size, value));
            }
            Ok(Exit::Port { port, size, data, .. }) => {
                data.chunks(size).filter_map(|item| self.accesses.write(vm, Address::Port(port), item)).last()
            }
            Ok(Exit::Mmio { addr, is_write: false, data })
                if vm.ram.contains(addr) && vm.ram.has_watched_reads(addr) =>
            {
                Some(Event::RamRead { addr, size: data.len() })
            }
            Ok(Exit::Mmio { addr, is_write: false, data }) => {
                if vm.ram.read(addr, data) {
                    self.is_loading |= vm.ram.logs_writes();
                } else {
                    self.accesses.read(vm, Address::Memory(addr), data, data.len());
                }
                None
            }
            Ok(Exit::Mmio { addr, data, .. }) if vm.ram.contains(addr) => {
                Some(Event::RamWrite { addr, bytes: data.into() })
            }
            Ok(Exit::Mmio { addr, data, .. }) => self.accesses.write(vm, Address::Memory(addr), data),
            Ok(Exit::Msr { index, written }) => return Ok(Some(self.access_msr(index, written))),
            Ok(Exit::Debug(debug)) if debug.exception == u32::from(tables::BREAKPOINT) => Some(Event::Breakpoint),
            Ok(Exit::Debug(debug)) => Some(Event::Debug { dr6: debug.dr6 }),
            Ok(Exit::Other(KVM_EXIT_INTERNAL_ERROR)) => {
                Some(Event::Blocked(Blocked { is_emulation_failure: true, ..Blocked::default() }))
            }
            Ok(Exit::Other(KVM_EXIT_SHUTDOWN)) => return Ok(Some(Event::TripleFault)),
            Ok(Exit::Other(reason)) => Some(self.give_up(reason)),
            Err(error) => match error.raw_os_error() {
                Some(libc::EINTR) if std::mem::take(&mut self.is_loading) => Some(Event::Loaded),
                Some(libc::EINTR) if vm.control.tick_due(self.index).swap(false, SeqCst) => Some(self.tick()?),
                Some(libc::EINTR) if is_held => {
                    self.is_finishing = false;
                    Some(Event::Held)
                }
                Some(libc::EINTR | libc::EAGAIN) => None,
                Some(libc::EFAULT | libc::EHWPOISON) => Some(Event::Blocked(Blocked::default())),
                _ => bail!("KVM_RUN failed: {error}"),
            },
        };
        Ok(self.accesses.or_accessed(event).inspect(|_| self.load()))
    }

    fn write_port(&mut self, port: u16, size: usize, value: u32) -> Option<Event> {
        let is_marker = (port, size) == (MARKER_PORT, 4);
        if is_marker || size > 1 && port < 0x100 {
            self.complete_out();
            return Some(if is_marker { Event::Marker(value) } else { Event::PortWrite { port, size, value } });
        } else if port == STUB_PORT {
            let cpu = registers::read(self.page.registers());
            if let Some(stub) = self.vm.layout.stub_at(&cpu, cpu.pc()) {
                self.load();
                return Some(self.reached_stub(stub));
            }
        }
        let event = self.accesses.write(self.vm, Address::Port(port), &value.to_le_bytes()[..size]);
        let event = self.accesses.or_accessed(event).inspect(|_| self.load());
        if matches!(event, None | Some(Event::Accessed)) && size > 1 {
            let of_rest = self.write_rest_of_string(port, size);
            return self.accesses.or_accessed(of_rest).or(event);
        }
        event
    }

    /// Hosts differ on whether rip has passed an `out` at its exit; after one empty KVM_RUN it has on all.
    pub(super) fn complete_out(&mut self) {
        self.page.set_immediate_exit(true);
        let _ = self.page.run(&self.fd);
        self.load();
    }

    /// Spares a `rep outs` at rip most of its exits.
    fn write_rest_of_string(&mut self, port: u16, size: usize) -> Option<Event> {
        let mut cpu = registers::read(self.page.registers());
        let ram = &*self.vm.ram;
        let items = x86::string_out::take_items(&mut cpu, ram, port, size, |page| !ram.has_watched_reads(page))?;
        self.complete_out();
        self.cpu.general = cpu.general;
        items.chunks(size).filter_map(|item| self.accesses.write(self.vm, Address::Port(port), item)).last()
    }

    fn reached_stub(&mut self, stub: Stub) -> Event {
        let Stub::Vector(vector) = stub else {
            self.has_returned = true;
            return Event::Stop;
        };
        let (cpu, ram) = (&mut self.cpu, &*self.vm.ram);
        let has_error_code = tables::has_error_code(cpu, vector);
        let error_code = has_error_code.then(|| paging::read_int(cpu, ram, cpu.stack_top(), 4)).flatten();
        if let Some(interrupted) = tables::interrupted(cpu, ram, has_error_code) {
            *cpu = interrupted;
        }
        Event::Exception { vector, error_code }
    }

    fn tick(&mut self) -> Result<Event> {
        self.vm.devices.console.flush_line();
        let is_idle = self.page.registers().regs.rflags & flags::IF == 0 && self.is_halted()?;
        self.vm.control.report_halt(self.index, is_idle, std::mem::replace(&mut self.was_idle, is_idle));
        self.ticks += 1;
        Ok(Event::Tick { number: self.ticks, is_idle })
    }

    /// Ends the run at an exit from which the vCPU cannot go on.
    fn give_up(&mut self, reason: u32) -> Event {
        self.load();
        self.crash(format!("KVM cannot run the vCPU in its present state (exit reason {reason})"), None);
        Event::Stop
    }

    /// Undoes what the host has made of a trap, and finds the pages that may have blocked an instruction.
    /// `stayed` says that the vCPU could get no further than the instruction at which it was entered.
    fn interpret(&mut self, event: Event, stayed: bool, patches: &mut impl PatchSet) -> Event {
        let is_stepping_itself = self.cpu.flag(flags::TF);
        if self.traps.rewind(&event, &mut self.cpu, &*self.vm.ram, patches) {
            if is_stepping_itself && matches!(event, Event::PortWrite { .. }) {
                self.cancel_exception();
            }
            return Event::Trap;
        }
        match event {
            Event::Debug { dr6 } if dr6 & 0xf != 0 && self.has_breakpoint_at(self.cpu.pc()) => Event::Trap,
            Event::Blocked(blocked) => Event::Blocked(self.explain(blocked.is_emulation_failure, &patches.memory())),
            Event::Tick { .. } if self.spins_on_descriptor(&patches.memory()) => {
                Event::Blocked(self.explain(false, &patches.memory()))
            }
            Event::TripleFault => {
                self.end_with_triple_fault(stayed, patches);
                Event::Stop
            }
            _ => event,
        }
    }

    /// KVM's emulator tries for ever to mark a descriptor on a protected page as accessed.
    fn spins_on_descriptor(&self, memory: &impl Memory) -> bool {
        let is_protected =
            |page: &PhysAddr| self.vm.ram.allowed(*page) != Access::All && !self.vm.ram.is_read_only(*page);
        self.vm.options.is_emulated
            && descriptor_pages(&x86::fetch(&self.cpu, memory).0, &self.cpu, memory).iter().any(is_protected)
            && self.is_halted().is_ok_and(|is_halted| !is_halted)
    }

    fn explain(&mut self, is_emulation_failure: bool, memory: &impl Memory) -> Blocked {
        let (vector, cpu) = (self.vector_under_way(), &self.cpu);
        let (instruction, _) = x86::fetch(cpu, memory);
        let length = instruction.len().max(self.traps.instruction.bytes().len()) as u64;
        let code = paging::pages(cpu, memory, [cpu.pc(), cpu.pc() + (length - 1)]);
        let mut data = paging::pages(cpu, memory, x86::step::accessed(&instruction, cpu));
        data.extend(descriptor_pages(&instruction, cpu, memory));
        // A host that emulates the guest reports a protected page as it does an instruction that it does not know.
        let is_protected = |page: &PhysAddr| self.vm.ram.allowed(*page) != Access::All;
        let by_protection = paging::translate(cpu, memory, cpu.pc()).is_some()
            && (!is_emulation_failure || code.iter().chain(&data).any(is_protected));
        Blocked { by_protection, code, data, vector, is_emulation_failure }
    }
}

/// The pages of the GDT, if `instruction` may write to that.
fn descriptor_pages(instruction: &Instruction, cpu: &Cpu, memory: &impl Memory) -> Vec<PhysAddr> {
    let ends = [cpu.gdt.base, cpu.gdt.base + cpu.gdt.limit.into()];
    paging::pages(
        cpu,
        memory,
        ends.into_iter().filter(|_| cpu.is_protected() && x86::step::loads_descriptor(instruction)),
    )
}
