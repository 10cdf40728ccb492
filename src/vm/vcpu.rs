//! One vCPU: its loop, and the state that the loop's caller may read and change.

use std::sync::atomic::{AtomicU8, Ordering::SeqCst};

use kvm_bindings::*;
use kvm_ioctls::{SyncReg, VcpuExit, VcpuFd};

use super::boot::{STUB_PORT, Stub};
use super::{Crash, Ending, Exit, Hold, MARKER_PORT, Vm, exit, registers};
use crate::addr::{PhysAddr, VirtAddr};
use crate::error::{Context, Result, bail};
use crate::x86::{self, Cpu, Memory, flags, tables};

pub(crate) struct Vcpu<'vm> {
    pub vm: &'vm Vm,
    pub index: u32,
    /// The registers at the last [`Exit`]. Changes to general registers, rip, flags, segments and the interrupt shadow
    /// take effect when the vCPU runs again.
    pub cpu: Cpu,
    /// What KVM has, to find those changes.
    synced: Cpu,
    fd: VcpuFd,
    debug: kvm_guest_debug,
    was_halted: bool,
    defers_interrupts: bool,
}

impl<'vm> Vcpu<'vm> {
    pub(super) fn new(vm: &'vm Vm, mut fd: VcpuFd, index: u32) -> Result<Self> {
        for registers in [SyncReg::Register, SyncReg::SystemRegister, SyncReg::VcpuEvents] {
            fd.set_sync_valid_reg(registers);
        }
        // SAFETY: the mapping belongs to `fd`, which outlives the `leave` in `drop`; a `Vcpu` stays on its thread.
        unsafe { vm.crew.join(index, &raw mut fd.get_kvm_run().immediate_exit) };
        let debug = kvm_guest_debug { control: KVM_GUESTDBG_ENABLE | KVM_GUESTDBG_USE_SW_BP, ..Default::default() };
        let vcpu = Self {
            vm,
            index,
            cpu: Cpu::default(),
            synced: Cpu::default(),
            fd,
            debug,
            was_halted: false,
            defers_interrupts: false,
        };
        vcpu.apply_debug().map(|()| vcpu)
    }

    /// Runs the guest up to the next exit that is not a device's. `before_entry` runs after any wait for another's hold.
    pub fn run(&mut self, hold: Option<&Hold<'_>>, before_entry: impl FnOnce(&mut Self) -> Result<()>) -> Result<Exit> {
        let crew = &self.vm.crew;
        if !crew.may_enter(hold.is_some()) {
            return Ok(Exit::Stop);
        }
        before_entry(self)?;
        self.store();
        loop {
            self.immediate_exit().store(0, SeqCst);
            let is_held = hold.is_none() && crew.is_held();
            if crew.has_ended() {
                return Ok(Exit::Stop);
            }
            // These go through KVM too, which first finishes any port or MMIO access that is half done.
            if is_held || crew.tick_due(self.index).load(SeqCst) {
                self.immediate_exit().store(1, SeqCst);
            }
            if let Some(exit) = self.enter(is_held)? {
                return Ok(exit);
            }
        }
    }

    fn enter(&mut self, is_held: bool) -> Result<Option<Exit>> {
        let vm = self.vm;
        let exit = match self.fd.run() {
            Ok(VcpuExit::IoIn(..) | VcpuExit::IoOut(..)) => return self.port_access(),
            Ok(VcpuExit::MmioRead(addr, bytes)) => {
                if !vm.ram.read(PhysAddr(addr), bytes) {
                    vm.devices.read_mmio(PhysAddr(addr), bytes);
                }
                return Ok(None);
            }
            Ok(VcpuExit::MmioWrite(addr, bytes)) if vm.ram.contains(PhysAddr(addr)) => {
                Exit::RamWrite { addr: PhysAddr(addr), bytes: bytes.into() }
            }
            Ok(VcpuExit::MmioWrite(addr, bytes)) => match vm.devices.write_mmio(PhysAddr(addr), bytes) {
                Some(exit) => exit,
                None => return Ok(None),
            },
            Ok(VcpuExit::Debug(debug)) if debug.exception == u32::from(tables::BREAKPOINT) => Exit::Breakpoint,
            Ok(VcpuExit::Debug(debug)) => Exit::Debug { dr6: debug.dr6 },
            Ok(VcpuExit::MemoryFault { .. }) => Exit::Protected,
            Ok(VcpuExit::InternalError) => Exit::CannotEmulate,
            Ok(VcpuExit::Shutdown) => return Ok(Some(self.triple_fault())),
            Ok(other) => {
                let cause = format!("KVM cannot run the vCPU in its present state ({other:x?})");
                self.load();
                return Ok(Some(self.crash(cause, None)));
            }
            Err(error) => match error.errno() {
                libc::EINTR if vm.crew.tick_due(self.index).swap(false, SeqCst) => return self.tick().map(Some),
                libc::EINTR if is_held => Exit::Held,
                libc::EINTR | libc::EAGAIN => return Ok(None),
                libc::EFAULT => Exit::Protected,
                _ => bail!("KVM_RUN failed: {error}"),
            },
        };
        self.load();
        Ok(Some(exit))
    }

    fn port_access(&mut self) -> Result<Option<Exit>> {
        let vm = self.vm;
        let run = self.fd.get_kvm_run();
        // SAFETY: after a port exit the union holds `io`, and KVM has put `count` items of `size` bytes at `data_offset`
        // within the vCPU's mapping, past the end of `kvm_run`.
        let (io, data) = unsafe {
            let io = run.__bindgen_anon_1.io;
            let start = std::ptr::from_mut(run).cast::<u8>().add(io.data_offset as usize);
            (io, std::slice::from_raw_parts_mut(start, usize::from(io.size) * io.count as usize))
        };
        let (port, size) = (io.port, usize::from(io.size));
        if u32::from(io.direction) == KVM_EXIT_IO_IN {
            data.chunks_mut(size).for_each(|item| vm.devices.read_port(port, item));
            return Ok(None);
        } else if size > 1 && io.count == 1 && (port < 0x100 || port == MARKER_PORT) {
            let value = data.iter().rev().fold(0, |value, byte| value << 8 | u32::from(*byte));
            // Hosts differ on whether rip has passed the `out` by now; after one empty KVM_RUN it has on all.
            self.immediate_exit().store(1, SeqCst);
            let _ = self.fd.run();
            self.load();
            return Ok(Some(Exit::PortWrite { port, size, value }));
        } else if port == STUB_PORT {
            let cpu = registers::read(self.fd.sync_regs_mut());
            if let Some(stub) = vm.layout.stub_at(&cpu, cpu.pc()) {
                self.load();
                return Ok(Some(self.reached_stub(stub)));
            }
        }
        data.chunks(size).for_each(|item| self.write_port(port, item));
        Ok(None)
    }

    pub fn write_port(&self, port: u16, bytes: &[u8]) {
        if let Some(ending) = self.vm.devices.write_port(port, bytes) {
            self.vm.crew.end(ending);
        }
    }

    fn reached_stub(&mut self, stub: Stub) -> Exit {
        let Stub::Vector(vector) = stub else { return Exit::Stop };
        // A long-mode frame starts from an aligned stack, which tells an exception from an interrupt of the same number.
        let has_error_code = if self.cpu.is_long_mode() {
            self.cpu.stack_top().0.is_multiple_of(16)
        } else {
            self.cpu.is_protected() && matches!(vector, 8 | 10..=14 | 17 | 21)
        };
        let error_code =
            has_error_code.then(|| x86::paging::read_int(&self.cpu, &self.vm.ram, self.cpu.stack_top(), 4)).flatten();
        if let Some(interrupted) = tables::interrupted(&self.cpu, &self.vm.ram, has_error_code) {
            self.cpu = interrupted;
        }
        Exit::Exception { vector, error_code }
    }

    fn tick(&mut self) -> Result<Exit> {
        self.load();
        self.vm.devices.serial.flush();
        let is_halted = !self.cpu.flag(flags::IF) && self.state()? != KVM_MP_STATE_RUNNABLE;
        self.vm.crew.report_halt(self.index, is_halted, std::mem::replace(&mut self.was_halted, is_halted));
        Ok(Exit::Tick)
    }

    fn state(&self) -> Result<u32> {
        Ok(self.fd.get_mp_state().context("KVM_GET_MP_STATE failed")?.mp_state)
    }

    /// Whether the last tick found the vCPU halted for good, or not yet started.
    pub fn is_dormant(&self) -> bool {
        self.was_halted
    }

    fn triple_fault(&mut self) -> Exit {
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

    fn immediate_exit(&mut self) -> &AtomicU8 {
        // SAFETY: the byte lives as long as `self.fd`, and other threads access it only atomically.
        unsafe { AtomicU8::from_ptr(&raw mut self.fd.get_kvm_run().immediate_exit) }
    }

    fn load(&mut self) {
        self.cpu = registers::read(self.fd.sync_regs_mut());
        self.synced.clone_from(&self.cpu);
    }

    fn store(&mut self) {
        let (cpu, synced) = (&self.cpu, &self.synced);
        if (cpu.general, cpu.rip, cpu.rflags) != (synced.general, synced.rip, synced.rflags) {
            self.fd.sync_regs_mut().regs = registers::general(cpu);
            self.fd.set_sync_dirty_reg(SyncReg::Register);
        }
        if cpu.segments != synced.segments {
            let sregs = &mut self.fd.sync_regs_mut().sregs;
            registers::write_segments(cpu, sregs);
            // KVM only ever sets these bits, and would deliver an interrupt of some earlier exit again.
            sregs.interrupt_bitmap = [0; 4];
            self.fd.set_sync_dirty_reg(SyncReg::SystemRegister);
        }
        if cpu.interrupt_shadow != synced.interrupt_shadow {
            // VMX accepts the shadow of `sti` only with interrupts on.
            let kind = if cpu.flag(flags::IF) { KVM_X86_SHADOW_INT_STI } else { KVM_X86_SHADOW_INT_MOV_SS };
            let shadow = if cpu.interrupt_shadow { kind as u8 } else { 0 };
            self.change_events().interrupt.shadow = shadow;
        }
        self.synced.clone_from(&self.cpu);
    }

    fn change_events(&mut self) -> &mut kvm_vcpu_events {
        self.fd.set_sync_dirty_reg(SyncReg::VcpuEvents);
        let events = &mut self.fd.sync_regs_mut().events;
        // Pending NMIs and start-up IPIs may have changed since the exit, so ours must not overwrite them.
        events.flags = KVM_VCPUEVENT_VALID_SHADOW;
        events
    }

    fn inject(&mut self, vector: u8) {
        let exception = &mut self.change_events().exception;
        (exception.injected, exception.nr, exception.has_error_code) = (1, vector, 0);
    }

    /// Drops the single-step trap that an instruction of ours has raised.
    pub fn cancel_exception(&mut self) {
        let exception = &mut self.change_events().exception;
        (exception.injected, exception.pending) = (0, 0);
    }

    /// The vector that the CPU was delivering at the exit, and will deliver before any instruction.
    pub fn vector_under_way(&mut self) -> Option<u8> {
        let events = &self.fd.sync_regs_mut().events;
        let candidates = [
            (events.exception.injected, events.exception.nr),
            (events.nmi.injected, tables::NMI),
            (events.interrupt.injected, events.interrupt.nr),
        ];
        candidates.into_iter().find_map(|(injected, vector)| (injected != 0).then_some(vector))
    }

    /// Waits for an interrupt, as after `hlt`.
    pub fn halt(&self) -> Result<()> {
        self.fd.set_mp_state(kvm_mp_state { mp_state: KVM_MP_STATE_HALTED }).context("KVM_SET_MP_STATE failed")
    }

    /// Keeps interrupts pending, unseen by the guest, or lets them through again.
    pub fn block_interrupts(&mut self, block: bool) -> Result<()> {
        let block = block || self.defers_interrupts;
        self.debug.control =
            self.debug.control & !KVM_GUESTDBG_BLOCKIRQ | if block { KVM_GUESTDBG_BLOCKIRQ } else { 0 };
        self.apply_debug()
    }

    /// As [`Self::block_interrupts`], for longer than a step.
    pub fn defer_interrupts(&mut self, defer: bool) -> Result<()> {
        self.defers_interrupts = defer;
        self.block_interrupts(defer)
    }

    /// Sets up to four execution breakpoints in the debug registers.
    pub fn set_breakpoints(&mut self, addrs: impl IntoIterator<Item = VirtAddr>) -> Result<()> {
        let mut registers = [0; 8];
        for (slot, addr) in (0..4).zip(addrs) {
            registers[slot] = addr.0;
            registers[7] |= 2 << (2 * slot);
        }
        if registers == self.debug.arch.debugreg {
            return Ok(());
        }
        self.debug.arch.debugreg = registers;
        self.debug.control =
            self.debug.control & !KVM_GUESTDBG_USE_HW_BP | if registers[7] != 0 { KVM_GUESTDBG_USE_HW_BP } else { 0 };
        self.apply_debug()
    }

    fn apply_debug(&self) -> Result<()> {
        self.fd.set_guest_debug(&self.debug).context("KVM_SET_GUEST_DEBUG failed")
    }

    fn debug_registers(&self) -> Result<kvm_debugregs> {
        self.fd.get_debug_regs().context("KVM_GET_DEBUGREGS failed")
    }

    /// Whether the guest has breakpoints or watchpoints of its own switched on.
    pub fn guest_is_debugging(&self) -> Result<bool> {
        Ok(self.debug_registers()?.dr7 & 0xff != 0)
    }

    pub fn xmm(&self, index: usize) -> Option<u128> {
        // KVM_GET_FPU shows stale values for registers in their initial state; KVM_GET_XSAVE fills those in.
        const FIRST_WORD: usize = 160 / 4;
        let words = &self.fd.get_xsave().ok()?.region[FIRST_WORD + 4 * index..][..4];
        Some(words.iter().rev().fold(0, |bits, word| bits << 32 | u128::from(*word)))
    }

    /// The registers at the very last exit, even if that was a device's.
    pub fn last_registers(&mut self) -> &Cpu {
        self.load();
        &self.cpu
    }

    /// What the CPU adds to the host's TSC in the guest.
    pub fn tsc_offset(&self) -> Result<u64> {
        vmm_sys_util::ioctl_iow_nr!(KVM_GET_DEVICE_ATTR, KVMIO, 0xe2, kvm_device_attr);
        let mut offset = 0u64;
        let (attr, addr) = (KVM_VCPU_TSC_OFFSET.into(), (&raw mut offset).expose_provenance() as u64);
        let request = kvm_device_attr { group: KVM_VCPU_TSC_CTRL, attr, addr, flags: 0 };
        // SAFETY: KVM reads `request`, and writes the eight bytes at `addr`, which outlive the call.
        if unsafe { vmm_sys_util::ioctl::ioctl_with_ref(&self.fd, KVM_GET_DEVICE_ATTR(), &request) } < 0 {
            bail!("cannot read the TSC offset, which needs Linux 5.16: {}", std::io::Error::last_os_error());
        }
        Ok(offset)
    }

    pub fn msr(&self, index: u32) -> Option<u64> {
        let mut msrs = Msrs::from_entries(&[kvm_msr_entry { index, ..Default::default() }]).ok()?;
        (self.fd.get_msrs(&mut msrs).ok()? == 1).then(|| msrs.as_slice()[0].data)
    }
}

impl Drop for Vcpu<'_> {
    fn drop(&mut self) {
        self.vm.crew.leave(self.index);
    }
}
