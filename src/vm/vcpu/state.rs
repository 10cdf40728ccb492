//! What the caller of a vCPU's loop may read and change between two runs.

use kvm_bindings::*;
use kvm_ioctls::SyncReg;

use super::Vcpu;
use crate::addr::VirtAddr;
use crate::error::{Context, Result, bail};
use crate::vm::registers;
use crate::x86::{Cpu, flags, tables};

impl Vcpu<'_> {
    pub(super) fn load(&mut self) {
        self.cpu = registers::read(self.fd.sync_regs_mut());
        self.synced.clone_from(&self.cpu);
    }

    pub(super) fn store(&mut self) {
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

    pub(super) fn inject(&mut self, vector: u8) {
        let exception = &mut self.change_events().exception;
        (exception.injected, exception.nr, exception.has_error_code) = (1, vector, 0);
    }

    /// Drops the single-step trap that an instruction of ours has raised.
    pub fn cancel_exception(&mut self) {
        let exception = &mut self.change_events().exception;
        (exception.injected, exception.pending) = (0, 0);
    }

    /// Moves rip, unless an exception has been raised and not yet delivered. New registers would make KVM forget it.
    pub fn divert(&mut self, to: VirtAddr) -> Result<()> {
        if self.cpu == self.synced && self.cpu.rip != to.0 {
            // KVM reports no pending #BP, but refuses to queue a second exception. One that it accepts, the move undoes.
            let second = kvm_guest_debug { control: self.debug.control | KVM_GUESTDBG_INJECT_BP, ..self.debug };
            match self.fd.set_guest_debug(&second) {
                Err(error) if error.errno() == libc::EBUSY => return Ok(()),
                queued => queued.context("KVM_SET_GUEST_DEBUG failed")?,
            }
        }
        self.cpu.rip = to.0;
        Ok(())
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

    pub(super) fn apply_debug(&self) -> Result<()> {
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
