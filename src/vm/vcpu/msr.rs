//! Carrying out an access to an MSR that the filter has stopped.
//!
//! KVM checks less, and for the TSC does something else, when the VMM reads or writes an MSR than when the guest does.
//! So for all but a few, the instruction is taken back and runs again with the filter lifted.

use iced_x86::Register::{EAX, ECX, EDX};
use kvm_bindings::{Msrs, kvm_msr_entry};

use super::Vcpu;
use super::access_log::{DeviceAccess, Target};
use crate::error::Result;
use crate::vm::Event;
use crate::x86::Cpu;
use crate::x86::msr::{FMASK, FS_BASE, KERNEL_GS_BASE, STAR, TSC_DEADLINE};

impl Vcpu<'_> {
    pub(super) fn access_msr(&mut self, index: u32, written: Option<u64>) -> Event {
        self.load();
        if !matches!(index, TSC_DEADLINE | STAR..=FMASK | FS_BASE..=KERNEL_GS_BASE) {
            let before = self.cpu.clone();
            self.page.answer_msr(Some(0));
            self.complete_out();
            self.cpu = before;
            self.stopped_msr = Some((self.cpu.clone(), written));
            return Event::Msr;
        }
        let outcome = written.map_or_else(|| self.msr(index), |value| self.set_msr(index, value).then_some(value));
        self.page.answer_msr(outcome);
        self.log_msr(index, written, outcome);
        Event::Accessed
    }

    pub(super) fn set_msr(&self, index: u32, data: u64) -> bool {
        let msrs = Msrs::from_entries(&[kvm_msr_entry { index, data, ..Default::default() }]);
        msrs.is_ok_and(|msrs| self.fd.set_msrs(&msrs) == Ok(1))
    }

    fn log_msr(&mut self, index: u32, written: Option<u64>, read: Option<u64>) {
        let (value, is_write) = (written.or(read), written.is_some());
        self.accesses.add(DeviceAccess { target: Target::Msr(index), size: 8, value, is_write, is_printed: false });
    }

    /// Lets the access of an [`Event::Msr`] through, within a step that has the other vCPUs held.
    pub(super) fn pass_msr(&mut self) -> Result<()> {
        self.vm.msr_filter.lift(true)
    }

    /// Ends that, once the step has led to the next instruction or to a handler.
    pub fn end_msr(&mut self) -> Result<()> {
        let Some((before, written)) = self.stopped_msr.take() else { return Ok(()) };
        let pair = |cpu: &Cpu| cpu.get(EDX) << 32 | cpu.get(EAX);
        let has_completed = self.cpu.stack_top() == before.stack_top();
        self.log_msr(before.get(ECX) as u32, written, has_completed.then(|| pair(&self.cpu)));
        self.vm.msr_filter.lift(false)
    }
}
