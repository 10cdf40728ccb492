//! All the registers of a stopped vCPU, for a debugger or a core file.

use kvm_bindings::KVM_MP_STATE_RUNNABLE;

use super::Vcpu;
use crate::error::{Context, Result, bail};
use crate::vm::registers;
use crate::x86::{Cpu, msr};

/// The word of an XSAVE area whose bits say which parts of it count, and those for x87 and SSE.
const PARTS_IN_USE: (usize, u32) = (512 / 4, 0b11);

#[derive(Debug, Clone, PartialEq)]
pub(crate) struct Registers {
    pub cpu: Cpu,
    /// The x87 and SSE registers, as `fxsave` stores them.
    pub floats: [u8; 512],
    /// The base that `swapgs` would bring in.
    pub kernel_gs_base: u64,
    /// It waits for an interrupt, or to be started.
    pub is_halted: bool,
    /// KVM has discarded them, and these are from an earlier exit.
    pub are_lost: bool,
}

impl Vcpu<'_> {
    pub fn registers(&self) -> Result<Registers> {
        let (words, mut floats) = (self.fd.get_xsave().context("KVM_GET_XSAVE failed")?.region, [0; 512]);
        floats.as_chunks_mut().0.iter_mut().zip(words).for_each(|(bytes, word)| *bytes = word.to_le_bytes());
        Ok(Registers {
            cpu: self.cpu.clone(),
            floats,
            kernel_gs_base: self.msr(msr::KERNEL_GS_BASE).unwrap_or(0),
            is_halted: self.is_halted()?,
            are_lost: self.crash.as_ref().is_some_and(|crash| crash.cpu.is_none()),
        })
    }

    pub fn is_halted(&self) -> Result<bool> {
        Ok(self.fd.get_mp_state().context("KVM_GET_MP_STATE failed")?.mp_state != KVM_MP_STATE_RUNNABLE)
    }

    /// Changes those that differ. KVM checks them now, so a value that it refuses cannot fail the next run.
    pub fn set_registers(&mut self, new: &Registers) -> Result<()> {
        let old = self.registers()?;
        let system = |cpu: &Cpu| (cpu.segments, [cpu.cr0, cpu.cr2, cpu.cr3, cpu.cr4, cpu.cr8, cpu.efer]);
        if system(&new.cpu) != system(&old.cpu) {
            self.set_system_registers(&new.cpu)?;
        }
        if new.floats != old.floats {
            self.set_floats(&new.floats)?;
        }
        if new.kernel_gs_base != old.kernel_gs_base && !self.set_msr(msr::KERNEL_GS_BASE, new.kernel_gs_base) {
            bail!("KVM refuses this base");
        }
        self.cpu = new.cpu.clone();
        // A halt that outlasted a change of rip would keep the vCPU from the code that it was sent to.
        if old.is_halted && new.cpu.rip != old.cpu.rip { self.set_mp_state(KVM_MP_STATE_RUNNABLE) } else { Ok(()) }
    }

    fn set_system_registers(&mut self, cpu: &Cpu) -> Result<()> {
        let mut sregs = self.fd.get_sregs().context("KVM_GET_SREGS failed")?;
        registers::change_segments(cpu, &mut sregs);
        (sregs.cr0, sregs.cr2, sregs.cr3, sregs.cr4) = (cpu.cr0, cpu.cr2, cpu.cr3, cpu.cr4);
        (sregs.cr8, sregs.efer) = (cpu.cr8, cpu.efer);
        self.fd.set_sregs(&sregs).context("KVM refuses these registers")?;
        self.page.change(kvm_bindings::KVM_SYNC_X86_SREGS).sregs = sregs;
        Ok(())
    }

    fn set_floats(&self, floats: &[u8; 512]) -> Result<()> {
        let mut area = self.fd.get_xsave().context("KVM_GET_XSAVE failed")?;
        area.region.iter_mut().zip(floats.as_chunks().0).for_each(|(word, bytes)| *word = u32::from_le_bytes(*bytes));
        area.region[PARTS_IN_USE.0] |= PARTS_IN_USE.1;
        // SAFETY: KVM reads as much as KVM_GET_XSAVE has just written, which fails if the state is larger than `area`.
        unsafe { self.fd.set_xsave(&area) }.context("KVM refuses these registers")
    }

    /// Tells a guest that uses KVM's clock that it has been stopped, which quiets its watchdogs.
    pub fn excuse_stop(&self) {
        // It fails for any other guest.
        let _ = self.fd.kvmclock_ctrl();
    }
}
