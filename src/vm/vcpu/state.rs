//! A vCPU, and what the caller of its loop may read and change between two runs.

use kvm_bindings::*;
use kvm_ioctls::VcpuFd;

use super::access_log::AccessLog;
use super::run_page::RunPage;
use crate::addr::{PhysAddr, VirtAddr};
use crate::error::{Context, Result, bail};
use crate::vm::trap::TrapDecoder;
use crate::vm::{Crash, Ending, Signal, Vm, interrupts, registers};
use crate::x86::{Cpu, Memory, flags, paging, tables};

/// It stays on the thread that made it.
pub(crate) struct Vcpu<'vm> {
    pub index: u32,
    /// The registers at the last event. Changes to general registers, rip, flags, segments and the interrupt shadow take
    /// effect when the vCPU runs again.
    pub cpu: Cpu,
    /// What KVM has, to find those changes.
    synced: Cpu,
    pub(super) vm: &'vm Vm,
    pub(super) fd: VcpuFd,
    pub(super) page: RunPage,
    pub(super) traps: TrapDecoder,
    pub(super) ticks: u64,
    pub(super) was_idle: bool,
    /// An [`Event::Loaded`](crate::vm::Event::Loaded) is due once KVM has completed the present instruction.
    pub(super) is_loading: bool,
    /// The same for an [`Event::Held`](crate::vm::Event::Held).
    pub(super) is_finishing: bool,
    pub accesses: AccessLog,
    /// The registers before an access to an MSR that has to run again, and the value if it writes.
    pub(super) stopped_msr: Option<(Cpu, Option<u64>)>,
    /// The image's entry point has returned.
    pub(super) has_returned: bool,
    /// It ends the run only when this is dropped, so that a debugger can look first.
    pub crash: Option<Box<Crash>>,
    debug: kvm_guest_debug,
    defers_interrupts: bool,
}

impl Drop for Vcpu<'_> {
    fn drop(&mut self) {
        self.crash.take().into_iter().for_each(|crash| self.vm.control.end(Ending::Crash(crash)));
        self.vm.pause.leave(self.index);
        self.vm.control.retire(self.index);
    }
}

impl<'vm> Vcpu<'vm> {
    pub(in crate::vm) fn new(vm: &'vm Vm, fd: VcpuFd, index: u32) -> Result<Self> {
        let page = RunPage::map(&fd, vm.fd.run_size()).context("cannot map the state of a vCPU")?;
        // SAFETY: a `Vcpu` is dropped on this thread, and takes the kicker away then.
        vm.pause.join(index, unsafe { page.kicker() });
        let traps = TrapDecoder::new(vm.options.trap);
        let debug = kvm_guest_debug { control: KVM_GUESTDBG_ENABLE, ..Default::default() };
        let (cpu, synced, ticks, was_idle, is_loading, defers_interrupts) = Default::default();
        let (is_finishing, accesses, stopped_msr, has_returned, crash) = Default::default();
        let mut vcpu = Self {
            has_returned,
            crash,
            is_finishing,
            accesses,
            stopped_msr,
            index,
            cpu,
            synced,
            vm,
            fd,
            page,
            traps,
            ticks,
            was_idle,
            is_loading,
            debug,
            defers_interrupts,
        };
        vcpu.set_debug_control(KVM_GUESTDBG_USE_SW_BP, true).map(|()| vcpu)
    }

    /// Ends the run with a crash at the current registers.
    pub(super) fn crash(&mut self, cause: String, advice: Option<&'static str>) {
        self.crash_as(Signal::Segmentation, cause, advice);
    }

    pub(super) fn crash_as(&mut self, signal: Signal, cause: String, advice: Option<&'static str>) {
        let (advice, cpu) = (advice.map(String::from), Some(self.cpu.clone()));
        self.end_with(Crash { cause, advice, vcpu: self.index, signal, cpu });
    }

    pub fn end_with(&mut self, crash: Crash) {
        self.crash.get_or_insert(crash.into());
    }

    /// Whether it will not run again.
    pub fn has_stopped(&self) -> bool {
        self.has_returned || self.crash.is_some() || self.vm.pause.has_ended()
    }

    /// The guest's handler that needs a patch of its own, if patches in ring 3 are to exit.
    pub fn user_trap_handler(&self, memory: &impl Memory) -> Option<PhysAddr> {
        let handler = self.traps.user_trap_handler(&self.cpu, memory);
        let handler = handler.filter(|addr| !self.vm.layout.is_vector_stub(&self.cpu, *addr))?;
        paging::translate(&self.cpu, memory, handler).filter(|addr| self.vm.ram.contains(*addr))
    }

    /// The vCPU stands in a handler because of a fault of the guest's own, which must not be taken for a patch's.
    pub fn mark_own_fault(&mut self) {
        self.traps.own_fault = Some((self.cpu.pc(), self.cpu.stack_top()));
    }

    /// A page that must not be protected now. A host that emulates ring 0 loses an interrupt whose frame it cannot push.
    pub fn page_needed_writable(&self, memory: &impl Memory) -> Option<PhysAddr> {
        let (cpu, is_emulated) = (&self.cpu, self.vm.options.is_emulated && self.cpu.ring() == 0);
        is_emulated.then(|| paging::translate(cpu, memory, cpu.stack_top().back(1)))?.map(PhysAddr::page)
    }

    /// Makes the next run end with [`Event::Held`](crate::vm::Event::Held), before it starts another instruction.
    pub fn stop_between_instructions(&mut self) {
        self.is_finishing = true;
    }

    /// Whether rip has been moved to another page since the last exit.
    pub(super) fn has_changed_page(&self) -> bool {
        self.cpu.pc().page() != self.synced.pc().page()
    }

    pub(super) fn load(&mut self) {
        self.cpu = registers::read(self.page.registers());
        self.synced.clone_from(&self.cpu);
    }

    pub(super) fn store(&mut self) {
        let (cpu, synced) = (&self.cpu, &self.synced);
        if (cpu.general, cpu.rip, cpu.rflags) != (synced.general, synced.rip, synced.rflags) {
            self.page.change(KVM_SYNC_X86_REGS).regs = registers::general(cpu);
        }
        if cpu.segments != synced.segments {
            registers::change_segments(cpu, &mut self.page.change(KVM_SYNC_X86_SREGS).sregs);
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
        let events = &mut self.page.change(KVM_SYNC_X86_EVENTS).events;
        // Pending NMIs and start-up IPIs may have changed since the exit, so ours must not overwrite them.
        events.flags = KVM_VCPUEVENT_VALID_SHADOW;
        events
    }

    pub(super) fn inject(&mut self, vector: u8) {
        let exception = &mut self.change_events().exception;
        (exception.injected, exception.nr, exception.has_error_code) = (1, vector, 0);
    }

    /// Drops the single-step trap that an instruction of ours has raised.
    pub(super) fn cancel_exception(&mut self) {
        let exception = &mut self.change_events().exception;
        (exception.injected, exception.pending) = (0, 0);
    }

    /// Moves rip, unless an exception has been raised and not yet delivered. New registers would make KVM forget it.
    pub fn divert(&mut self, to: VirtAddr) -> Result<()> {
        if self.cpu.rip != to.0 && !self.has_pending_exception()? {
            self.cpu.rip = to.0;
        }
        Ok(())
    }

    pub fn has_pending_exception(&mut self) -> Result<bool> {
        if self.cpu != self.synced {
            return Ok(false);
        }
        // KVM reports no pending #BP, but refuses to queue a second exception. One that it accepts, new registers undo.
        let second = kvm_guest_debug { control: self.debug.control | KVM_GUESTDBG_INJECT_BP, ..self.debug };
        match self.fd.set_guest_debug(&second) {
            Err(error) if error.errno() == libc::EBUSY => return Ok(true),
            queued => queued.context("KVM_SET_GUEST_DEBUG failed")?,
        }
        self.fd.set_regs(&registers::general(&self.cpu)).context("KVM_SET_REGS failed").map(|()| false)
    }

    /// The vector that the CPU was delivering at the exit, and will deliver before any instruction.
    pub fn vector_under_way(&mut self) -> Option<u8> {
        let events = &self.page.registers().events;
        let candidates = [
            (events.exception.injected, events.exception.nr),
            (events.nmi.injected, tables::NMI),
            (events.interrupt.injected, events.interrupt.nr),
        ];
        candidates.into_iter().find_map(|(injected, vector)| (injected != 0).then_some(vector))
    }

    pub fn vectors_in_service(&self) -> Vec<u8> {
        interrupts::in_service(&self.vm.fd, &self.fd)
    }

    /// Waits for an interrupt, as after `hlt`.
    pub fn halt(&self) -> Result<()> {
        self.set_mp_state(KVM_MP_STATE_HALTED)
    }

    pub(super) fn set_mp_state(&self, mp_state: u32) -> Result<()> {
        self.fd.set_mp_state(kvm_mp_state { mp_state }).context("KVM_SET_MP_STATE failed")
    }

    /// Keeps interrupts pending, unseen by the guest, or lets them through again.
    pub fn block_interrupts(&mut self, block: bool) -> Result<()> {
        self.set_debug_control(KVM_GUESTDBG_BLOCKIRQ, block || self.defers_interrupts)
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
        self.set_debug_control(KVM_GUESTDBG_USE_HW_BP, registers[7] != 0)
    }

    pub(super) fn has_breakpoint_at(&self, addr: VirtAddr) -> bool {
        let registers = &self.debug.arch.debugreg;
        (0..4).any(|slot| registers[7] >> (2 * slot) & 2 != 0 && registers[slot] == addr.0)
    }

    /// Sets or clears one `KVM_GUESTDBG_*` flag, and gives KVM the whole debug state.
    fn set_debug_control(&mut self, flag: u32, is_set: bool) -> Result<()> {
        self.debug.control = self.debug.control & !flag | if is_set { flag } else { 0 };
        self.fd.set_guest_debug(&self.debug).context("KVM_SET_GUEST_DEBUG failed")
    }

    pub(super) fn debug_registers(&self) -> Result<kvm_debugregs> {
        self.fd.get_debug_regs().context("KVM_GET_DEBUGREGS failed")
    }

    /// Whether the guest has breakpoints or watchpoints of its own switched on.
    pub fn guest_is_debugging(&self) -> Result<bool> {
        Ok(self.debug_registers()?.dr7 & 0xff != 0)
    }

    pub fn xmm(&self, index: usize) -> Option<u128> {
        self.saved_at(160 + 16 * index)
    }

    /// The top of the x87 stack.
    pub fn st0(&self) -> Option<u128> {
        self.saved_at(32)
    }

    /// The 16 bytes at `offset` in the XSAVE area.
    fn saved_at(&self, offset: usize) -> Option<u128> {
        // KVM_GET_FPU shows stale values for registers in their initial state; KVM_GET_XSAVE fills those in.
        let words = &self.fd.get_xsave().ok()?.region[offset / 4..][..4];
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

#[cfg(test)]
mod tests {
    /// A type that is `Send` has both implementations, so a call of `check` on it is ambiguous and does not compile.
    trait NotSend<Which> {
        fn check() {}
    }
    impl<T> NotSend<()> for T {}
    impl<T: Send> NotSend<u8> for T {}

    const _: [fn(); 2] = [<super::Vcpu<'_> as NotSend<_>>::check, <crate::vm::Hold<'_> as NotSend<_>>::check];
}
